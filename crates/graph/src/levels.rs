//! What `retained` shows: the tree of owners level by level, with like siblings as one row.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;
use tospace_heap::{HeapError, TypeKind};
use tospace_protocol::{RetainedObject, RetainedRow};

use crate::Node;
use crate::analysis::{Analysis, NameId};
use crate::dominators::Rank;
use crate::off_heap::if_any;
use crate::owners::{OwnerId, OwnerTree, TOP};
use crate::path::Detail;
use crate::retained::Ownership;

/// A path may take a search of the whole graph. In a large one, that is spared a row below one part in this many.
const PATH_PARTS: u64 = 100;
const SMALL_GRAPH: usize = 1 << 20;

/// Siblings of one type that are held by one field, or by one kind of root.
#[derive(Default)]
struct Siblings {
    name: NameId,
    field: Option<String>,
    count: u64,
    retained: u64,
    off_heap: u64,
    /// The one that retains most, on the heap and off it, with how much.
    largest: (u64, Rank),
    /// Those that are large enough to be opened.
    owners: Vec<OwnerId>,
}

impl Siblings {
    fn weight(&self) -> u64 {
        self.retained + self.off_heap
    }

    fn add(&mut self, count: u64, retained: u64, off_heap: u64, largest: (u64, Rank)) {
        (self.count, self.retained, self.off_heap) =
            (self.count + count, self.retained + retained, self.off_heap + off_heap);
        self.largest = if largest.0 > self.largest.0 { largest } else { self.largest };
    }
}

struct Level {
    siblings: Siblings,
    depth: u32,
    /// Indices of the levels below it that are shown, largest first.
    shown: Vec<usize>,
}

impl Analysis<'_> {
    /// The `limit` rows that retain most, each after its parent. The paths of the `listed` objects are not found again.
    pub(crate) fn levels(
        &self,
        ownership: &Ownership,
        tree: &OwnerTree,
        listed: &[RetainedObject],
        limit: usize,
    ) -> Result<Vec<RetainedRow>, HeapError> {
        // Of an object's roots, the first is the best.
        let roots: FxHashMap<_, _> = self.graph.roots.iter().rev().map(|(node, root)| (*node, root)).collect();
        let root_of = |node: Node| roots.get(&node).map(|root| root.anonymous().to_string());
        let top = Siblings { owners: vec![TOP], ..Siblings::default() };
        let mut levels = vec![Level { siblings: top, depth: 0, shown: Vec::new() }];
        let (mut waiting, mut opened) = (BinaryHeap::new(), 0);
        for _ in 0..limit {
            let (below, depth) =
                (self.children(ownership, tree, &levels[opened].siblings, root_of), levels[opened].depth);
            for siblings in
                below.into_iter().filter(|it| it.retained >= tree.minimum || it.off_heap >= tree.off_heap_minimum)
            {
                waiting.push((siblings.weight(), Reverse(siblings.largest.1), levels.len(), opened));
                levels.push(Level { siblings, depth: depth + 1, shown: Vec::new() });
            }
            let Some((_, _, next, parent)) = waiting.pop() else { break };
            levels[parent].shown.push(next);
            opened = next;
        }
        let (mut rows, mut stack) = (Vec::new(), Vec::from_iter(levels[0].shown.iter().rev()));
        while let Some(Level { siblings, depth, shown }) = stack.pop().map(|&index| &levels[index]) {
            rows.push(self.row(ownership, siblings, listed, depth - 1)?);
            stack.extend(shown.iter().rev());
        }
        Ok(rows)
    }

    fn row(
        &self,
        ownership: &Ownership,
        siblings: &Siblings,
        listed: &[RetainedObject],
        depth: u32,
    ) -> Result<RetainedRow, HeapError> {
        let node = ownership.tree.node[siblings.largest.1 as usize];
        let (object, is_alone) = (self.graph.object(node), siblings.largest.0 == siblings.weight());
        let is_small = siblings.weight() < ownership.retained(0) / PATH_PARTS;
        let why = match (depth, &siblings.field) {
            (0, root) if is_alone && (root.is_some() || !is_small || self.graph.len() < SMALL_GRAPH) => {
                match listed.iter().find(|it| it.address == object.address).and_then(|it| it.why.as_ref()) {
                    Some(why) => why.expression.clone(),
                    None => self.path(node, Detail::Instance)?.map(|path| path.expression()),
                }
            }
            (0, root) => root.clone(),
            _ => None,
        };
        Ok(RetainedRow {
            depth,
            type_name: self.spelled(siblings.name),
            name: is_alone.then(|| self.name_of(&object)).flatten(),
            field: siblings.field.clone().filter(|_| depth > 0),
            count: siblings.count,
            retained: siblings.retained,
            off_heap: if_any(siblings.off_heap),
            address: object.address,
            why,
        })
    }

    fn children(
        &self,
        ownership: &Ownership,
        tree: &OwnerTree,
        parents: &Siblings,
        root_of: impl Fn(Node) -> Option<String>,
    ) -> Vec<Siblings> {
        let node_of = |id: OwnerId| ownership.tree.node[tree.owner(id).rank as usize];
        // The third part of a key is an owner that has a row to itself.
        let mut rows = FxHashMap::<(NameId, Option<String>, Option<OwnerId>), Siblings>::default();
        for &id in &parents.owners {
            let parent = tree.owner(id);
            for &child in &parent.children {
                let owner = tree.owner(child);
                let field = match id {
                    TOP => root_of(node_of(child)),
                    _ if parent.info.is_container() || parent.cells > 1 => None,
                    _ => self.field_between(node_of(id), node_of(child)).filter(|it| !it.starts_with(['[', '<'])),
                };
                // A large class is known by its name, and an object that is most of its parent by its address.
                let is_distinct = owner.info.kind == TypeKind::Class && parents.owners.len() == 1;
                let is_alone = is_distinct && owner.retained >= 20 * tree.minimum
                    || 2 * owner.retained > parent.retained && parents.owners.len() == 1;
                let row = rows.entry((owner.info.name, field, is_alone.then_some(child))).or_default();
                row.add(owner.cells, owner.retained, owner.off_heap, (owner.retained + owner.off_heap, owner.rank));
                row.owners.push(child);
            }
            for group in parent.groups.iter().map(|&index| &tree.groups[index]) {
                rows.entry((group.name, None, None)).or_default().add(
                    group.count,
                    group.retained,
                    group.off_heap,
                    group.largest,
                );
            }
        }
        rows.into_iter().map(|((name, field, _), row)| Siblings { name, field, ..row }).collect()
    }
}
