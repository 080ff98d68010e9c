//! A graph together with the view that it was copied from, which names its objects.

use std::cell::RefCell;
use std::sync::Arc;

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use tospace_heap::{
    ByType, HeapError, HeapView, Libraries, MallocBlocks, Object, TypeId, TypeKind, UntypedCollections, base_name,
    object_name,
};
use tospace_job::Job;
use tospace_protocol::{Address, Link, Referrers};

use crate::{Graph, Node, WEAK};

/// The questions about a graph. It reads the view's snapshot for names and keys, and never walks the heap.
pub struct Analysis<'a> {
    pub(crate) graph: &'a Graph,
    pub(crate) view: &'a dyn HeapView,
    pub(crate) libraries: Option<Box<dyn Libraries + 'a>>,
    pub(crate) untyped: Option<Box<dyn UntypedCollections + 'a>>,
    /// With none, no answer has off-heap sizes.
    pub(crate) malloc: Option<&'a dyn MallocBlocks>,
    pub(crate) job: &'a Job,
    /// Whether paths leave out the keys of maps.
    pub(crate) redact: bool,
    types: RefCell<TypeTable>,
}

/// Stands for a type's base name. Types that share one, as those of several loaders do, are grouped as one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NameId(u32);

#[derive(Clone, Copy, Default)]
pub(crate) struct TypeInfo {
    pub name: NameId,
    pub kind: TypeKind,
}

#[derive(Default)]
struct TypeTable {
    known: ByType<Option<TypeInfo>>,
    names: Vec<Arc<str>>,
    by_name: FxHashMap<Arc<str>, NameId>,
}

impl TypeInfo {
    pub fn is_collection(self) -> bool {
        matches!(self.kind, TypeKind::Collection(_) | TypeKind::ThreadLocalMap)
    }

    /// Whether it has entries or elements rather than fields.
    pub fn is_container(self) -> bool {
        self.is_collection() || matches!(self.kind, TypeKind::CollectionPart | TypeKind::ObjectArray)
    }

    /// Whether an object is taken for part of the collection that the object before it is, or is part of.
    /// An array or a collection that a node or an array holds is an entry instead.
    #[inline]
    pub fn is_internal(self, before: impl FnOnce() -> Self) -> bool {
        self.kind == TypeKind::CollectionPart || self.is_container() && before().is_collection()
    }
}

impl<'a> Analysis<'a> {
    /// `view` is the one that `graph` was captured from.
    pub fn new(graph: &'a Graph, view: &'a dyn HeapView, job: &'a Job) -> Self {
        Self {
            graph,
            view,
            libraries: view.libraries(),
            untyped: view.untyped_collections(),
            malloc: None,
            job,
            redact: false,
            types: RefCell::default(),
        }
    }

    /// `malloc` has the blocks of the view's moment.
    pub fn with_malloc(self, malloc: &'a dyn MallocBlocks) -> Self {
        Self { malloc: Some(malloc), ..self }
    }

    /// With `redact`, no answer holds a map's key.
    pub fn redacting(self, redact: bool) -> Self {
        Self { redact, ..self }
    }

    #[inline]
    pub(crate) fn info(&self, type_id: TypeId) -> TypeInfo {
        let known = *self.types.borrow_mut().known.slot(type_id);
        known.unwrap_or_else(|| self.learn(type_id))
    }

    #[cold]
    fn learn(&self, type_id: TypeId) -> TypeInfo {
        let libraries = self.libraries.as_deref();
        let name = self.name_id(base_name(libraries, self.graph.types.name(type_id)));
        let kind = libraries.map(|it| it.kind(type_id)).unwrap_or_default();
        *self.types.borrow_mut().known.slot(type_id).insert(TypeInfo { name, kind })
    }

    pub(crate) fn name_id(&self, name: Arc<str>) -> NameId {
        let TypeTable { names, by_name, .. } = &mut *self.types.borrow_mut();
        *by_name.entry(name).or_insert_with_key(|name| {
            names.push(name.clone());
            NameId(names.len() as u32 - 1)
        })
    }

    #[inline]
    pub(crate) fn info_of(&self, node: Node) -> TypeInfo {
        self.info(self.graph.type_and_size(node).0)
    }

    pub(crate) fn spelled(&self, name: NameId) -> Arc<str> {
        self.types.borrow().names[name.0 as usize].clone()
    }

    pub(crate) fn name_of(&self, object: &Object) -> Option<String> {
        object_name(self.libraries.as_deref()?, &*self.graph.types, object)
    }

    pub(crate) fn field_name(&self, object: &Object, offset: Option<u64>) -> String {
        let read = offset.and_then(|offset| self.libraries.as_ref()?.link_name(object, offset));
        read.filter(|name| !(self.redact && name.starts_with('[')))
            .unwrap_or_else(|| self.graph.field_name(object, offset))
    }

    /// The field by which one node points to another, if it does. It costs a look at each edge before that one.
    pub(crate) fn field_between(&self, source: Node, target: Node) -> Option<String> {
        let (_, offset) = self.graph.slots(source).find(|slot| slot.0 == target)?;
        Some(self.edge_name(&self.graph.object(source), offset, target))
    }

    pub(crate) fn edge_name(&self, object: &Object, offset: Option<u64>, target: Node) -> String {
        let own =
            offset.is_none().then(|| self.graph.types.implicit_field(object, self.graph.numbering.address(target)));
        own.flatten().filter(|_| !self.redact).unwrap_or_else(|| self.field_name(object, offset))
    }

    /// Every node of the `wanted` kinds, in order.
    pub(crate) fn nodes_of_kind(&self, wanted: impl Fn(TypeKind) -> bool) -> Vec<Node> {
        self.nodes_of_type(|type_id| wanted(self.info(type_id).kind))
    }

    /// Every node of the `wanted` types, in order.
    pub(crate) fn nodes_of_type(&self, mut wanted: impl FnMut(TypeId) -> bool) -> Vec<Node> {
        let graph = self.graph;
        let type_of = |node: usize| graph.type_and_size(node as Node).0.0 as usize;
        let note = |mut present: Vec<bool>, nodes: std::ops::Range<usize>| {
            for index in nodes.map(type_of) {
                if index >= present.len() {
                    present.resize(index + 1, false);
                }
                present[index] = true;
            }
            present
        };
        let mut is_wanted = Vec::new();
        for present in graph.chunks().fold(Vec::new, note).collect::<Vec<_>>() {
            is_wanted.resize(is_wanted.len().max(present.len()), false);
            for (index, _) in present.into_iter().enumerate().filter(|&(_, is_present)| is_present) {
                is_wanted[index] = wanted(TypeId(index as u32));
            }
        }
        graph.nodes_marked(&is_wanted)
    }

    /// The objects that point to the one around `address`, weakly too, once for each field.
    pub fn referrers(&self, address: Address) -> Result<Referrers, HeapError> {
        const CHUNK: usize = 1 << 18;
        let (graph, node) = (self.graph, self.graph.node(address)?);
        let holders_in = |(chunk, targets): (usize, &[Node])| -> Vec<Node> {
            let edges = targets.iter().enumerate().filter(|&(_, &target)| target & !WEAK == node);
            edges.map(|(index, _)| graph.source(chunk * CHUNK + index)).collect()
        };
        let mut holders: Vec<_> = graph.targets.par_chunks(CHUNK).enumerate().flat_map_iter(holders_in).collect();
        holders.dedup();
        let mut referrers = Vec::new();
        for holder in holders {
            let object = graph.object(holder);
            let (address, type_name, name) = (object.address, graph.types.name(object.type_id), self.name_of(&object));
            let link = Link { address, type_name, name, ..Link::default() };
            let slots = graph.slots(holder).filter(|(target, _)| target & !WEAK == node);
            referrers
                .extend(slots.map(|(_, at)| Link { field: Some(self.edge_name(&object, at, node)), ..link.clone() }));
        }
        Ok(Referrers { referrers, completeness: graph.completeness() })
    }
}

impl Graph {
    fn chunks(&self) -> impl ParallelIterator<Item = std::ops::Range<usize>> {
        const CHUNK: usize = 1 << 16;
        let len = self.len();
        (0..len).into_par_iter().step_by(CHUNK).map(move |at| at..len.min(at + CHUNK))
    }

    /// In order, every node whose type's number is an index of `true`.
    pub(crate) fn nodes_marked(&self, types: &[bool]) -> Vec<Node> {
        let is_marked = |&node: &Node| types.get(self.type_and_size(node).0.0 as usize) == Some(&true);
        self.chunks().flat_map_iter(|nodes| nodes.map(|node| node as Node).filter(is_marked)).collect()
    }
}
