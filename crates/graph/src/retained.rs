//! Retained sizes: what would be freed with an object, by object and by type.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use tospace_job::Job;
use tospace_protocol::{Address, Retained, RetainedObject, RetainedType};

use crate::column::Column;
use crate::dominators::{Dominators, Rank};
use crate::off_heap::{OffHeapSizes, if_any};
use crate::owners::OwnerTree;
use crate::sizes::{Sizes, TypeTotals};
use crate::{Analysis, Graph, Node, bit};

use tospace_heap::{HeapError, TypeId};

/// The dominator tree, with sizes.
pub(crate) struct Ownership {
    pub tree: Dominators,
    sizes: Sizes,
    /// Most retained first.
    pub by_type: Vec<(TypeId, TypeTotals)>,
}

impl Ownership {
    fn of(graph: &Graph, job: &Job) -> Result<Self, HeapError> {
        let (tree, scratch) = Dominators::of(graph, job)?;
        let (sizes, by_type) = Sizes::of(graph, &tree, scratch, job)?;
        let mut by_type: Vec<_> = by_type.entries().filter(|(_, totals)| totals.count > 0).collect();
        by_type.sort_unstable_by_key(|&(type_id, totals)| (Reverse(totals.retained), type_id));
        Ok(Self { tree, sizes, by_type })
    }

    /// In bytes. Rank 0 has all that is reachable.
    #[inline]
    pub fn retained(&self, rank: usize) -> u64 {
        self.sizes.get(rank)
    }

    /// Whether several objects of its own type dominate a rank, as they do in a list or a tree.
    #[inline]
    pub fn is_nested(&self, rank: usize) -> bool {
        self.sizes.is_nested(rank)
    }

    /// The rank of every node, or 0 if it is unreachable.
    pub fn ranks(&self, nodes: usize) -> Result<Column<Rank>, HeapError> {
        let mut ranks = Column::zeroed(nodes)?;
        (1..self.tree.len).for_each(|rank| ranks[self.tree.node[rank] as usize] = rank as Rank);
        Ok(ranks)
    }

    /// The same for a few nodes, in no extra memory.
    pub fn ranks_of(&self, nodes: &[Node]) -> Vec<Rank> {
        let mut asked = vec![0u64; nodes.iter().max().map_or(0, |&last| last as usize / 64 + 1)];
        nodes.iter().for_each(|&node| asked[node as usize / 64] |= 1 << (node % 64));
        let is_asked = |&(_, &node): &(usize, &Node)| (node as usize) < asked.len() * 64 && bit(&asked, node as usize);
        let ranked = self.tree.node[..self.tree.len].par_iter().enumerate().skip(1).filter(is_asked);
        let found: FxHashMap<_, _> = ranked.map(|(rank, &node)| (node, rank as Rank)).collect();
        nodes.iter().map(|node| found.get(node).copied().unwrap_or(0)).collect()
    }

    /// The ranks that retain most, largest first. A dominator comes before what it dominates.
    fn largest(&self, limit: usize) -> Vec<Rank> {
        let (mut best, mut bar) = (BinaryHeap::new(), 0);
        for (rank, size) in (1..self.tree.len).map(|rank| (rank, self.retained(rank))) {
            if size > bar && !self.is_nested(rank) {
                best.push((Reverse(size), rank as Rank));
                if best.len() > limit {
                    bar = best.pop().map_or(0, |(Reverse(size), _)| size);
                }
            }
        }
        best.into_sorted_vec().into_iter().map(|(_, rank)| rank).collect()
    }

    /// For each listed rank, the index of its nearest listed dominator.
    fn owners(&self, listed: &[Rank]) -> Vec<Option<usize>> {
        let mut nearest: FxHashMap<Rank, Option<usize>> = listed.iter().copied().zip((0..).map(Some)).collect();
        nearest.insert(0, None);
        let owner = |&rank: &Rank| {
            let above = std::iter::successors(Some(rank), |&rank| Some(self.tree.idom[rank as usize])).skip(1);
            let steps = above.clone().take_while(|rank| !nearest.contains_key(rank)).count();
            let owner = nearest[&above.clone().nth(steps)?];
            // Waymarks, so that a long chain is climbed once.
            nearest.extend(above.take(steps).step_by(64).map(|rank| (rank, owner)));
            owner
        };
        listed.iter().map(owner).collect()
    }
}

impl Graph {
    pub(crate) fn ownership(&self, job: &Job) -> Result<Arc<Ownership>, HeapError> {
        let mut cached = self.ownership.lock();
        Ok(match &*cached {
            Some(ownership) => ownership.clone(),
            None => cached.insert(Arc::new(Ownership::of(self, job)?)).clone(),
        })
    }

    /// The ranks and nodes that retain most. The search has then reached each of them that only the roots dominate.
    fn find_largest(
        &self,
        ownership: &Ownership,
        limit: usize,
        job: &Job,
    ) -> Result<(Vec<Rank>, Vec<Node>), HeapError> {
        let ranks = ownership.largest(limit);
        let nodes: Vec<_> = ranks.iter().map(|&rank| ownership.tree.node[rank as usize]).collect();
        for (_, &node) in ranks.iter().zip(&nodes).filter(|&(&rank, _)| ownership.tree.idom[rank as usize] == 0) {
            self.search(|search| search.origin(self, node, job))?;
        }
        Ok((ranks, nodes))
    }
}

impl Analysis<'_> {
    /// The retained sizes of the objects around `addresses`, in their order, and `rows` rows of what they hold.
    /// One that nothing keeps alive retains 0.
    pub fn retained(&self, addresses: &[Address], rows: usize) -> Result<Retained, HeapError> {
        let nodes = addresses.iter().map(|&address| self.graph.node(address)).collect::<Result<Vec<_>, _>>()?;
        let ownership = self.graph.ownership(self.job)?;
        let (ranks, off_heap) = (ownership.ranks_of(&nodes), OffHeapSizes::of(self, &ownership)?);
        let mut retained = self.listing(&ownership, &off_heap, &nodes, &ranks);
        let tops = ranks.iter().zip(&retained.objects).filter(|&(&rank, object)| rank != 0 && object.owner.is_none());
        let tops: Vec<_> = tops.map(|(&rank, _)| rank).collect();
        retained.tree = self.levels(&ownership, &OwnerTree::below(self, &ownership, &tops, &off_heap)?, &[], rows)?;
        Ok(retained)
    }

    /// The objects and the types that retain most, with the path to each object that no listed one owns.
    pub fn largest(&self, limit: usize, rows: usize) -> Result<Retained, HeapError> {
        let ownership = self.graph.ownership(self.job)?;
        let (graph, job, mut listed) = (self.graph, self.job, None);
        // The searches for paths need no view, and so can run beside the pass that groups by type.
        let (tree, off_heap) = rayon::in_place_scope(|scope| {
            scope.spawn(|_| listed = Some(graph.find_largest(&ownership, limit, job)));
            let off_heap = OffHeapSizes::of(self, &ownership)?;
            OwnerTree::weighted(self, &ownership, None, &off_heap).map(|tree| (tree, off_heap))
        })?;
        let (ranks, nodes) = listed.expect("the scope has ended")?;
        let mut retained = self.listing(&ownership, &off_heap, &nodes, &ranks);
        for (object, &node) in retained.objects.iter_mut().zip(&nodes).filter(|(object, _)| object.owner.is_none()) {
            object.why = Some(self.root_path(node)?);
        }
        let mut owned_by = off_heap.by_type(self);
        let describe = |&(type_id, TypeTotals { count, bytes, retained, .. })| RetainedType {
            type_name: self.graph.types.name(type_id),
            count,
            bytes,
            retained,
            off_heap: if_any(owned_by(type_id)),
        };
        retained.types = ownership.by_type.iter().take(limit).map(describe).collect();
        retained.tree = self.levels(&ownership, &tree, &retained.objects, rows)?;
        Ok(retained)
    }

    fn listing(&self, ownership: &Ownership, off_heap: &OffHeapSizes, nodes: &[Node], ranks: &[Rank]) -> Retained {
        let describe = |((&node, &rank), owner): ((&Node, &Rank), Option<usize>)| {
            let object = self.graph.object(node);
            RetainedObject {
                address: object.address,
                type_name: self.graph.types.name(object.type_id),
                name: self.name_of(&object),
                size: object.size,
                retained: if rank == 0 { 0 } else { ownership.retained(rank as usize) },
                off_heap: if rank == 0 { None } else { if_any(off_heap.at(rank)) },
                owner: owner.map(|index| self.graph.numbering.address(nodes[index])),
                why: None,
            }
        };
        Retained {
            objects: nodes.iter().zip(ranks).zip(ownership.owners(ranks)).map(describe).collect(),
            types: Vec::new(),
            tree: Vec::new(),
            reachable: ownership.retained(0),
            off_heap: off_heap.total(),
            completeness: self.graph.completeness(),
        }
    }
}
