//! The maps and sets of the `containers` package. Each is a tree whose root is a node like any other.

use std::cell::RefCell;
use std::ops::ControlFlow;

use tospace_heap::{
    CollectionEntry, CollectionKind, HeapError, LaidOutAs, Leads, Object, Types, UntypedCollections, Value,
};

use super::fields;
use crate::layout::info::Kind;
use crate::layout::rts::{WORD, untag};
use crate::program::Program;
use crate::program::closures::{Closure, Closures};

/// No balanced tree that fits in memory is as deep, and neither is a trie of words.
const DEEPEST: usize = 128;

/// A constructor, whose pointers come before its words.
#[derive(Clone, Copy)]
enum Node {
    /// The key, the value and two subtrees; the size.
    Map,
    /// The element and two subtrees; the size.
    Set,
    /// Two subtrees; a prefix and a mask, which is negative if the second subtree has the negative keys.
    IntBranch,
    /// The value; the key.
    IntLeaf,
    Empty,
}

enum Visit {
    Subtree(u64, usize),
    Entry(CollectionEntry),
}

pub struct Containers<'a> {
    program: &'a Program,
    closures: RefCell<Closures<'a>>,
}

impl<'a> Containers<'a> {
    pub fn new(program: &'a Program) -> Self {
        Self { program, closures: Closures::new(program).into() }
    }

    /// `None` too for a release of the package that lays a constructor out in another way.
    fn node(&self, pointer: u64) -> Option<(Node, Closure)> {
        let closure = self.closures.borrow_mut().at(pointer).ok().filter(|it| it.info.kind == Kind::Constructor)?;
        let name = self.program.types.name(closure.info.type_id);
        let node = match (name.strip_prefix("Data.")?, closure.info.pointers(), closure.info.non_pointers()) {
            ("Map.Internal.Bin", 4, 1) => Node::Map,
            ("Set.Internal.Bin", 3, 1) => Node::Set,
            ("IntMap.Internal.Bin", 2, 2) => Node::IntBranch,
            ("IntMap.Internal.Tip", 1, 1) => Node::IntLeaf,
            ("Map.Internal.Tip" | "Set.Internal.Tip" | "IntMap.Internal.Nil", ..) => Node::Empty,
            _ => return None,
        };
        Some((node, closure))
    }
}

/// One of the first four.
fn field(closure: &Closure, index: u64) -> u64 {
    closure.word((1 + index) * WORD)
}

fn entry_of(node: Node, closure: &Closure) -> Option<CollectionEntry> {
    let pointer = |index| Value::Pointer(Some(untag(field(closure, index))));
    let (key, value) = match node {
        Node::Map => (Some(pointer(0)), pointer(1)),
        Node::Set => (None, pointer(0)),
        Node::IntLeaf => (Some(Value::Integer((field(closure, 1) as i64).into())), pointer(0)),
        Node::IntBranch | Node::Empty => return None,
    };
    Some(CollectionEntry { key, value })
}

impl UntypedCollections for Containers<'_> {
    fn laid_out_as(&self, object: &Object) -> Option<LaidOutAs> {
        let (node, closure) = self.node(object.address.0)?;
        let (name, kind, length) = match node {
            Node::Map => ("Map", CollectionKind::Map, self.program.memory().u64(closure.address + 5 * WORD).ok()),
            Node::Set => ("Set", CollectionKind::Set, Some(field(&closure, 3))),
            Node::IntBranch | Node::IntLeaf => ("IntMap", CollectionKind::Map, None),
            Node::Empty => return None,
        };
        Some(LaidOutAs { name, kind, length })
    }

    fn entries(
        &self,
        collection: &Object,
        each: &mut dyn FnMut(CollectionEntry) -> ControlFlow<()>,
    ) -> Result<(), HeapError> {
        let root = self.node(collection.address.0).map(|_| Visit::Subtree(collection.address.0, 0));
        let mut pending = Vec::from_iter(root);
        while let Some(visit) = pending.pop() {
            let (pointer, depth) = match visit {
                Visit::Subtree(pointer, depth) => (pointer, depth),
                Visit::Entry(entry) => match each(entry) {
                    ControlFlow::Continue(()) => continue,
                    ControlFlow::Break(()) => break,
                },
            };
            let broken = || HeapError::Damaged { address: untag(pointer), what: "it is no node of its tree".into() };
            let (node, closure) = self.node(pointer).filter(|_| depth < DEEPEST).ok_or_else(broken)?;
            let [lower, higher] = match node {
                Node::Map => [Some(2), Some(3)],
                Node::Set => [Some(1), Some(2)],
                Node::IntBranch if (field(&closure, 3) as i64) < 0 => [Some(1), Some(0)],
                Node::IntBranch => [Some(0), Some(1)],
                Node::IntLeaf | Node::Empty => [None; 2],
            }
            .map(|index| index.map(|index| Visit::Subtree(field(&closure, index), depth + 1)));
            pending.extend([higher, entry_of(node, &closure).map(Visit::Entry), lower].into_iter().flatten());
        }
        Ok(())
    }

    fn leads(&self, _collection: &LaidOutAs, part: &Object, field: &str) -> Result<Leads, HeapError> {
        Ok(match (self.node(part.address.0), field) {
            (Some((Node::Map, _)), "ptr0") => Leads::Key,
            (Some((node @ Node::Map, closure)), "ptr1") | (Some((node @ Node::IntLeaf, closure)), _) => {
                Leads::Value(entry_of(node, &closure).and_then(|entry| entry.key))
            }
            (Some((Node::Set, _)), "ptr0") | (None, _) => Leads::Value(None),
            _ => Leads::Part,
        })
    }

    fn spell(&self, key: &Value, limit: usize) -> Option<String> {
        let whole = |address| fields::scalar(&mut self.closures.borrow_mut(), address, limit).filter(|it| !it.1);
        match key.target().map_or(Some(key.clone()), |address| Some(whole(address)?.0))? {
            Value::Integer(number) => Some(number.to_string()),
            Value::Text(text) => Some(format!("{text:?}")),
            _ => None,
        }
    }
}
