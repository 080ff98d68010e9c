//! Class loaders: their classes, what they retain, and which have outlived their use.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use tospace_heap::{ByType, HeapError, Libraries, TypeId, TypeKind};
use tospace_protocol::{ClassLoader, Loaders};

use crate::Node;
use crate::analysis::Analysis;
use crate::path::Detail;
use crate::retained::Ownership;

/// Loaders of one type that define the same class are taken for copies when there are this many.
const FEWEST_COPIES: usize = 3;

/// An index of [`LoaderTable::loaders`].
pub(crate) type LoaderId = u32;
/// The runtime's own loader, which is no object.
pub(crate) const BUILT_IN: LoaderId = 0;

#[derive(Default)]
pub(crate) struct Loader {
    pub node: Option<Node>,
    /// Without the classes of arrays.
    classes: Vec<TypeId>,
}

/// Why a loader should be gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Staleness {
    Closed,
    /// Others of its type define the same classes.
    Copy,
}

pub(crate) struct LoaderTable {
    pub loaders: Vec<Loader>,
    /// For each loader and each class object.
    of_node: FxHashMap<Node, LoaderId>,
    /// For each type that has a class object.
    of_type: ByType<LoaderId>,
}

impl LoaderTable {
    pub fn of(analysis: &Analysis, libraries: &dyn Libraries) -> Result<Self, HeapError> {
        let graph = analysis.graph;
        let nodes = analysis.nodes_of_kind(|kind| matches!(kind, TypeKind::Class | TypeKind::ClassLoader));
        let (classes, loaders): (Vec<_>, Vec<_>) =
            nodes.into_iter().partition(|&node| analysis.info_of(node).kind == TypeKind::Class);
        let (mut of_node, mut of_type): (FxHashMap<_, _>, _) =
            (loaders.iter().copied().zip(1..).collect(), ByType::default());
        let loaders = [None].into_iter().chain(loaders.into_iter().map(Some));
        let mut loaders: Vec<_> = loaders.map(|node| Loader { node, classes: Vec::new() }).collect();
        for class in classes {
            analysis.job.check()?;
            // A class object outlasts its class until it is swept, and is made a little before it.
            let Ok(Some(type_id)) = libraries.represented_type(&graph.object(class)) else { continue };
            let Ok(loader) = libraries.loader(type_id) else { continue };
            let id = loader.and_then(|loader| of_node.get(&graph.around(loader)?).copied()).unwrap_or(BUILT_IN);
            of_node.insert(class, id);
            *of_type.slot(type_id) = id;
            loaders[id as usize].classes.extend((!graph.types.name(type_id).ends_with("[]")).then_some(type_id));
        }
        Ok(Self { loaders, of_node, of_type })
    }

    /// The loader that an object is, or whose class or instance it is.
    #[inline]
    pub fn loader_of(&mut self, analysis: &Analysis, node: Node) -> LoaderId {
        let (type_id, _) = analysis.graph.type_and_size(node);
        match analysis.info(type_id).kind {
            TypeKind::Class | TypeKind::ClassLoader => self.of_node.get(&node).copied().unwrap_or(BUILT_IN),
            _ => *self.of_type.slot(type_id),
        }
    }

    /// The loaders that should be gone, reachable or not.
    pub fn stale(&self, analysis: &Analysis, libraries: &dyn Libraries) -> Vec<(LoaderId, Staleness)> {
        let (mut stale, mut copies) = (Vec::new(), FxHashMap::<_, Vec<_>>::default());
        for (id, loader) in (0..).zip(&self.loaders) {
            let Some(object) = loader.node.map(|node| analysis.graph.object(node)) else { continue };
            if libraries.is_closed(&object) == Ok(true) {
                stale.push((id, Staleness::Closed));
            } else if libraries.is_serving(&object) == Ok(false)
                && let Some(first) = loader.classes.iter().map(|&class| analysis.graph.types.name(class)).min()
            {
                copies.entry((analysis.info(object.type_id).name, first)).or_default().push((id, Staleness::Copy));
            }
        }
        stale.extend(copies.into_values().filter(|copies| copies.len() >= FEWEST_COPIES).flatten());
        stale.sort_unstable_by_key(|&(id, _)| id);
        stale
    }

    /// Each byte goes to the loader of the nearest object above it that has one other than the built-in.
    fn retained(&mut self, analysis: &Analysis, ownership: &Ownership) -> Result<Vec<u64>, HeapError> {
        let mut retained = vec![0; self.loaders.len()];
        ownership.label_downwards(analysis, |rank, inherited| {
            let node = ownership.tree.node[rank];
            let id = Some(self.loader_of(analysis, node)).filter(|&id| id != BUILT_IN).unwrap_or(inherited);
            retained[id as usize] += analysis.graph.type_and_size(node).1;
            id
        })?;
        Ok(retained)
    }
}

impl Analysis<'_> {
    /// Every class loader, those that retain most first.
    pub fn loaders(&self) -> Result<Loaders, HeapError> {
        let (ownership, completeness) = (self.graph.ownership(self.job)?, self.graph.completeness());
        let mut table = self.libraries.as_deref().map(|libraries| LoaderTable::of(self, libraries)).transpose()?;
        let (Some(table), Some(libraries)) = (table.as_mut().filter(|it| it.loaders.len() > 1), &self.libraries) else {
            return Err(HeapError::Unsupported("this heap has no class loaders: `histogram` lists its types".into()));
        };
        let mut loaders = Vec::new();
        for (retained, loader) in table.retained(self, &ownership)?.into_iter().zip(&table.loaders) {
            let object = loader.node.map(|node| self.graph.object(node));
            let path = loader.node.map(|node| self.path(node, Detail::Instance)).transpose()?.flatten();
            loaders.push(ClassLoader {
                address: object.map(|it| it.address),
                type_name: object.map(|it| self.graph.types.name(it.type_id)),
                name: object.and_then(|it| self.name_of(&it)),
                classes: loader.classes.len() as u64,
                retained,
                closed: object.is_some_and(|it| libraries.is_closed(&it) == Ok(true)),
                reachable: object.is_none() || path.is_some(),
                why: path.map(|path| path.expression()),
                ..ClassLoader::default()
            });
        }
        for (type_id, totals) in &ownership.by_type {
            let loader = &mut loaders[*table.of_type.slot(*type_id) as usize];
            (loader.instances, loader.bytes) = (loader.instances + totals.count, loader.bytes + totals.bytes);
        }
        loaders.sort_by_key(|loader| Reverse(loader.retained));
        Ok(Loaders { loaders, reachable: ownership.retained(0), completeness })
    }
}
