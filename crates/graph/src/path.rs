//! A route in the program's own terms: fields, statics and keys, without the internals of collections.

use std::ops::{ControlFlow, Range};

use tospace_heap::{CollectionEntry, CollectionKind, HeapError, Object, TypeKind, Value};
use tospace_protocol::{Address, Link, Root, RootPath};

use crate::analysis::{Analysis, TypeInfo};
use crate::search::Route;
use crate::{Node, Static};

/// A pattern of up to this many links is recognised when it repeats.
pub(crate) const LONGEST_PERIOD: usize = 8;
/// Fewer repeats than this are spelled out.
const FEWEST_FOLDED: usize = 16;
/// Past this, the middle of a path is left out even if it has no pattern.
const MOST_LINKS: usize = 1000;
/// A collection is searched this far for an element whose node does not give its key or index.
const MOST_ENTRIES: u64 = 10_000;
pub(crate) const KEY_LENGTH: usize = 60;
/// For an entry whose key is not given.
pub(crate) const ANY_ENTRY: &str = "[…]";
/// For the key of an entry, rather than its value.
pub(crate) const ANY_KEY: &str = ".<key>";

/// How much of the heap a path is to quote.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detail {
    /// Keys, indices and names, which tell one object from another.
    Instance,
    /// Only what the paths to many objects can share. That includes which thread-local variable it is.
    Pattern,
    /// Not even that, since it is a path to such a variable.
    Bare,
}

pub(crate) struct Step {
    pub node: Node,
    pub info: TypeInfo,
    pub link: Link,
    /// The static field by which this class points onward.
    pub static_field: Option<Root>,
}

pub(crate) struct Path {
    pub root: Root,
    pub steps: Vec<Step>,
}

impl Path {
    /// The last static field on the path, or else its root, and the index of the first step after it.
    pub fn anchor(&self) -> (&Root, usize) {
        let mut statics = self.steps.iter().enumerate().rev();
        statics.find_map(|(at, step)| Some((step.static_field.as_ref()?, at + 1))).unwrap_or((&self.root, 0))
    }

    pub fn is_soft(&self) -> bool {
        self.steps.iter().any(|step| step.link.soft == Some(true))
    }

    /// Such as `static Shop.orders["a"].lines[3]`.
    pub fn expression(&self) -> String {
        let (anchor, first) = self.anchor();
        let links = self.steps[first..].iter().map(|step| &step.link).filter(|link| link.internal.is_none());
        self.start(anchor.to_string()) + &links.map(Link::onward).collect::<String>()
    }

    /// The expression as far as step `end`, without what differs between like objects.
    pub fn pattern(&self, end: usize) -> String {
        let (anchor, first) = self.anchor();
        self.start(anchor.anonymous().to_string()) + &self.tail(first..end)
    }

    /// A root that has no name in the program's source is followed by the object that it holds.
    fn start(&self, label: String) -> String {
        match (self.anchor(), &self.steps[..]) {
            ((_, 0), [first, _, ..]) if !self.root.is_variable() && first.info.kind != TypeKind::Thread => {
                format!("{label}: {}", first.link.object())
            }
            _ => label,
        }
    }

    /// The fields of some steps, with any index as `[…]`, and a run of one field as one.
    pub fn tail(&self, steps: Range<usize>) -> String {
        let steps = self.steps.get(steps).unwrap_or_default().iter().filter(|step| step.link.internal.is_none());
        let field = |step: &Step| match (&step.link.key, step.link.field.as_deref().unwrap_or_default()) {
            (Some(key), _) if key == ANY_KEY || step.info.kind == TypeKind::ThreadLocalMap => key.clone(),
            (Some(_), _) => ANY_ENTRY.into(),
            (None, field) if field.starts_with('[') => ANY_ENTRY.into(),
            (None, field) => Link { field: Some(field.into()), ..Link::default() }.onward(),
        };
        let mut fields: Vec<_> = steps.map(|step| (step.info.name, field(step), step.info.is_container())).collect();
        fields.dedup_by(|next, run| next == run && !run.2);
        fields.into_iter().map(|(_, field, _)| field).collect()
    }

    pub fn links(&self) -> Vec<Link> {
        self.steps.iter().map(|step| step.link.clone()).collect()
    }
}

impl Analysis<'_> {
    /// Why the object around `address` is alive.
    pub fn path_to_root(&self, address: Address) -> Result<RootPath, HeapError> {
        self.root_path(self.graph.node(address)?)
    }

    pub(crate) fn root_path(&self, goal: Node) -> Result<RootPath, HeapError> {
        let path = self.path(goal, Detail::Instance)?;
        Ok(RootPath {
            path: path.as_ref().map(Path::links).unwrap_or_default(),
            expression: path.as_ref().map(Path::expression),
            root: path.map(|path| path.root),
            instances: None,
            completeness: self.graph.completeness(),
        })
    }

    /// `None` if the goal is unreachable.
    pub(crate) fn path(&self, goal: Node, detail: Detail) -> Result<Option<Path>, HeapError> {
        let graph = self.graph;
        let Some(Route { root, nodes }) = graph.search(|search| search.route(graph, goal, self.job))? else {
            return Ok(None);
        };
        let step = |(index, left_out): (usize, usize)| {
            let (node, next) = (nodes[index], nodes.get(index + 1).copied());
            let object = graph.object(node);
            let info = self.info(object.type_id);
            let field = match next {
                // Finding the index would cost a look at each element.
                Some(_) if detail != Detail::Instance && graph.edges(node).len() > 1000 && info.is_container() => {
                    Some(ANY_ENTRY.into())
                }
                next => next.and_then(|next| self.field_between(node, next)),
            };
            let link = Link {
                address: object.address,
                type_name: graph.types.name(object.type_id),
                name: (detail == Detail::Instance || info.kind == TypeKind::Class)
                    .then(|| self.name_of(&object))
                    .flatten(),
                field,
                repeats: (left_out > 0).then_some(left_out as u64),
                soft: next.is_some_and(|next| graph.is_only_soft(node, next)).then_some(true),
                ..Link::default()
            };
            let held = next.and_then(|next| graph.statics.binary_search_by_key(&(node, next), Static::edge).ok());
            let static_field = held.map(|index| Root { weak: false, ..graph.statics[index].root.clone() });
            Step { node, info, link, static_field }
        };
        let alike = |one: usize, other: usize| graph.type_and_size(nodes[one]).0 == graph.type_and_size(nodes[other]).0;
        let mut steps: Vec<_> = fold(nodes.len(), alike).into_iter().map(step).collect();
        self.fold_collections(&mut steps, detail)?;
        self.fold_untyped(&mut steps, detail)?;
        self.fold_parts(&mut steps);
        Ok(Some(Path { root: graph.roots[root].1.clone(), steps }))
    }

    /// Marks the parts in which objects keep some of their fields, and takes a module's variable for a static.
    fn fold_parts(&self, steps: &mut [Step]) {
        let Some(libraries) = self.libraries.as_deref() else { return };
        let mut owner = 0;
        for at in 1..steps.len() {
            let (outer, part) = (&steps[owner], &steps[at]);
            let is_plain = |link: &Link| link.key.is_none() && link.repeats.is_none() && link.internal.is_none();
            let fields = outer.link.field.as_deref().zip(part.link.field.as_deref());
            let name = fields.filter(|_| is_plain(&outer.link) && is_plain(&part.link)).and_then(|(field, onward)| {
                libraries.field_through(&self.graph.object(outer.node), field, &self.graph.object(part.node), onward)
            });
            match name {
                Some(name) => (steps[owner].link.field, steps[at].link.internal) = (Some(name), Some(true)),
                None => owner = at,
            }
        }
        for at in 1..steps.len() {
            let Link { type_name, field, .. } = &steps[at - 1].link;
            let variable = field.as_ref().filter(|field| !field.starts_with(['<', '+']));
            if let Some((module, variable)) = libraries.module_of(type_name).zip(variable) {
                let (kind, name, address) =
                    ("module".into(), format!("{module} → {variable}").into(), steps[at].link.address);
                steps[at - 1].static_field = Some(Root { kind, name, address, ..Root::default() });
            }
        }
    }

    /// Marks the internals between each collection and an entry of it, and gives the collection's link the key.
    fn fold_collections(&self, steps: &mut [Step], detail: Detail) -> Result<(), HeapError> {
        let mut at = 0;
        while at < steps.len() {
            let end = internals_end(steps, at);
            if end > at + 1
                && end < steps.len()
                && let Some(key) = self.subscript(&steps[at..end], &steps[end], detail)?
            {
                steps[at].link.key = Some(key);
                steps[at + 1..end].iter_mut().for_each(|step| step.link.internal = Some(true));
            }
            at = end;
        }
        Ok(())
    }

    /// How the collection that `run` starts with holds `element`; `None` if that is no entry of it.
    fn subscript(&self, run: &[Step], element: &Step, detail: Detail) -> Result<Option<String>, HeapError> {
        let Some(libraries) = self.libraries.as_deref() else { return Ok(None) };
        let (kind, last) = (run[0].info.kind, &run[run.len() - 1]);
        let is_it = |value: &Value| value.target().and_then(|it| self.graph.around(it)) == Some(element.node);
        let holds = |entry: &CollectionEntry| is_it(&entry.value) || entry.key.as_ref().is_some_and(is_it);
        let field = last.link.field.as_deref().unwrap_or_default();
        // A node that cannot be read leaves the path as it is, in the names of the fields.
        let mut entry = match libraries.entry_in(&self.graph.object(last.node)) {
            Ok(Some(entry)) if holds(&entry) => Some(entry),
            Ok(None) if last.info.kind == TypeKind::CollectionPart || field.starts_with('[') => None,
            _ => return Ok(None),
        };
        let is_sequence = matches!(kind, TypeKind::Collection(CollectionKind::List | CollectionKind::Queue));
        if kind == TypeKind::Collection(CollectionKind::List) && run.len() == 2 && field.starts_with('[') {
            return Ok(Some(field.into()));
        }
        let mut index = 0;
        if detail == Detail::Instance && (is_sequence || entry.is_none()) {
            let mut look = |found: CollectionEntry| {
                entry = holds(&found).then_some(found);
                index += u64::from(entry.is_none());
                if entry.is_some() || index == MOST_ENTRIES {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            };
            entry = libraries.entries(&self.graph.object(run[0].node), &mut look).ok().and(entry);
        }
        Ok(Some(match (entry, kind) {
            (Some(_), _) if is_sequence && detail == Detail::Instance => format!("[{index}]"),
            (Some(CollectionEntry { key: Some(key), .. }), TypeKind::ThreadLocalMap) if detail != Detail::Bare => {
                format!("[{}]", self.thread_local_name(&key)?)
            }
            (Some(CollectionEntry { key: Some(key), value }), TypeKind::Collection(CollectionKind::Map)) => {
                match detail {
                    _ if !is_it(&value) => ANY_KEY.into(),
                    Detail::Instance if !self.redact => format!("[{}]", self.key_text(key)),
                    _ => ANY_ENTRY.into(),
                }
            }
            _ => ANY_ENTRY.into(),
        }))
    }

    fn key_text(&self, key: Value) -> String {
        let describe = |object: Object| {
            let text = self.view.text(&object, KEY_LENGTH).ok().flatten();
            text.unwrap_or_else(|| format!("{}@{}", self.graph.types.name(object.type_id), object.address))
        };
        match key {
            Value::Pointer(None) => "null".into(),
            Value::Pointer(Some(key)) => {
                self.graph.around(key).map_or(key.to_string(), |it| describe(self.graph.object(it)))
            }
            Value::Text(text) => text,
            other => serde_json::Value::from(other).to_string(),
        }
    }

    /// A thread-local variable goes by the field that holds it.
    fn thread_local_name(&self, variable: &Value) -> Result<String, HeapError> {
        let node = variable.target().and_then(|address| self.graph.around(address));
        let path = node.map(|node| self.path(node, Detail::Bare)).transpose()?.flatten();
        Ok(path.map_or("<unreachable>".into(), |path| self.holder(&path, path.steps.len() - 1).expression()))
    }
}

/// The end of the steps from `at` on that are a collection and its internals; `at + 1` for what is no collection.
pub(crate) fn internals_end(steps: &[Step], at: usize) -> usize {
    let inside = steps[at..].windows(2).take_while(|pair| pair[1].info.is_internal(|| pair[0].info));
    at + 1 + if steps[at].info.is_collection() { inside.count() } else { 0 }
}

/// The links of a path to show, each with the number that are left out after it. The first and last two always stay.
fn fold(length: usize, alike: impl Fn(usize, usize) -> bool) -> Vec<(usize, usize)> {
    let (mut shown, mut index) = (Vec::new(), 0);
    let tail = length.saturating_sub(2);
    while index < length {
        let repeats = |period: usize| (index + 1..tail).take_while(|&at| alike(at, at - period)).count();
        let mut runs = (1..=LONGEST_PERIOD.min(index + 1)).map(repeats);
        let mut left_out = runs.find(|&run| run >= FEWEST_FOLDED).unwrap_or(0);
        if shown.len() == MOST_LINKS / 2 {
            left_out = left_out.max((length - index).saturating_sub(MOST_LINKS / 2));
        }
        shown.push((index, left_out));
        index += 1 + left_out;
    }
    shown
}
