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
use crate::owners::OwnerTree;
use crate::{Analysis, Graph, Node, bit};
use tospace_heap::ByType;
use tospace_heap::{HeapError, TypeId};

/// An object that this many of its own type dominate is not listed among the largest: else a list would fill the list.
const NESTING: u32 = 4;
/// Ranks that one worker takes at a time.
const CHUNK: usize = 1 << 18;

#[derive(Clone, Copy, Default)]
pub(crate) struct TypeTotals {
    pub count: u64,
    pub bytes: u64,
    /// By the instances that no other instance dominates, so that no byte counts twice.
    retained: u64,
}

/// The dominator tree, with sizes.
pub(crate) struct Ownership {
    pub tree: Dominators,
    sizes: Column<u64>,
    /// One bit for each rank: see [`NESTING`].
    nested: Vec<u64>,
    /// Most retained first.
    pub by_type: Vec<(TypeId, TypeTotals)>,
}

impl Ownership {
    fn of(graph: &Graph, job: &Job) -> Result<Self, HeapError> {
        let (tree, mut scratch) = Dominators::of(graph, job)?;
        job.advance("adding up sizes", 0, 0)?;
        let (idom, node) = (&tree.idom[..tree.len], &tree.node[..tree.len]);
        let mut sizes = Column::zeroed(tree.len)?;
        let ([repeated, nested], mut by_type) = rayon::join(
            || nesting(graph, idom, node, &mut scratch[..tree.len]),
            || add_up(graph, idom, node, &mut sizes),
        );
        job.check()?;

        let add = |mut sums: ByType<u64>, (chunk, sizes): (usize, &[u64])| {
            for (rank, size) in (chunk * CHUNK..).zip(sizes).filter(|&(rank, _)| rank != 0 && !bit(&repeated, rank)) {
                *sums.slot(graph.type_and_size(node[rank]).0) += size;
            }
            sums
        };
        for sums in sizes.par_chunks(CHUNK).enumerate().fold(ByType::default, add).collect::<Vec<_>>() {
            sums.entries().for_each(|(type_id, sum)| by_type.slot(type_id).retained += sum);
        }
        let mut by_type: Vec<_> = by_type.entries().filter(|(_, totals)| totals.count > 0).collect();
        by_type.sort_unstable_by_key(|&(type_id, totals)| (Reverse(totals.retained), type_id));
        Ok(Self { tree, sizes, nested, by_type })
    }

    /// Bytes by rank. Rank 0 has all that is reachable.
    pub fn retained(&self) -> &[u64] {
        &self.sizes
    }

    /// Whether several objects of its own type dominate a rank, as they do in a list or a tree.
    pub fn is_nested(&self, rank: usize) -> bool {
        bit(&self.nested, rank)
    }

    /// The rank of every node, or 0 if it is unreachable.
    pub fn ranks(&self, nodes: usize) -> Result<Column<Rank>, HeapError> {
        let mut ranks = Column::zeroed(nodes)?;
        (1..self.tree.len).for_each(|rank| ranks[self.tree.node[rank] as usize] = rank as Rank);
        Ok(ranks)
    }

    /// The same for a few nodes, in no extra memory.
    fn ranks_of(&self, nodes: &[Node]) -> Vec<Rank> {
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
        for (rank, &size) in self.retained().iter().enumerate().skip(1) {
            if size > bar && !bit(&self.nested, rank) {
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

/// Fills the zeroed `sizes` with what each rank retains, and gives each type's count and own bytes.
fn add_up(graph: &Graph, idom: &[Rank], node: &[Node], sizes: &mut [u64]) -> ByType<TypeTotals> {
    let mut by_type = ByType::<TypeTotals>::default();
    for rank in (1..idom.len()).rev() {
        let (type_id, size) = graph.type_and_size(node[rank]);
        sizes[rank] += size;
        sizes[idom[rank] as usize] += sizes[rank];
        let totals = by_type.slot(type_id);
        totals.count += 1;
        totals.bytes += size;
    }
    by_type
}

/// Which ranks at least one, and at least [`NESTING`], objects of their own type dominate.
fn nesting(graph: &Graph, idom: &[Rank], node: &[Node], links: &mut [[Rank; 2]]) -> [Vec<u64>; 2] {
    const CHILD: usize = 0;
    const SIBLING: usize = 1;
    links.fill([0, 0]);
    for rank in (1..idom.len()).rev() {
        links[rank][SIBLING] = std::mem::replace(&mut links[idom[rank] as usize][CHILD], rank as Rank);
    }
    let [mut repeated, mut nested] = [(); 2].map(|()| vec![0u64; idom.len().div_ceil(64)]);
    let mut open = ByType::<u32>::default();
    let mut rank = links[0][CHILD] as usize;
    while rank != 0 {
        let above = open.slot(graph.type_and_size(node[rank]).0);
        repeated[rank / 64] |= u64::from(*above > 0) << (rank % 64);
        nested[rank / 64] |= u64::from(*above >= NESTING) << (rank % 64);
        if links[rank][CHILD] != 0 {
            *above += 1;
            rank = links[rank][CHILD] as usize;
            continue;
        }
        while rank != 0 && links[rank][SIBLING] == 0 {
            rank = idom[rank] as usize;
            if rank != 0 {
                *open.slot(graph.type_and_size(node[rank]).0) -= 1;
            }
        }
        rank = links[rank][SIBLING] as usize;
    }
    [repeated, nested]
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
        let ranks = ownership.ranks_of(&nodes);
        let mut retained = self.listing(&ownership, &nodes, &ranks);
        let tops = ranks.iter().zip(&retained.objects).filter(|&(&rank, object)| rank != 0 && object.owner.is_none());
        let tops: Vec<_> = tops.map(|(&rank, _)| rank).collect();
        retained.tree = self.levels(&ownership, &OwnerTree::below(self, &ownership, &tops)?, &[], rows)?;
        Ok(retained)
    }

    /// The objects and the types that retain most, with the path to each object that no listed one owns.
    pub fn largest(&self, limit: usize, rows: usize) -> Result<Retained, HeapError> {
        let ownership = self.graph.ownership(self.job)?;
        let (graph, job, mut listed) = (self.graph, self.job, None);
        // The searches for paths need no view, and so can run beside the pass that groups by type.
        let tree = rayon::in_place_scope(|scope| {
            scope.spawn(|_| listed = Some(graph.find_largest(&ownership, limit, job)));
            OwnerTree::whole(self, &ownership, None)
        })?;
        let (ranks, nodes) = listed.expect("the scope has ended")?;
        let mut retained = self.listing(&ownership, &nodes, &ranks);
        for (object, &node) in retained.objects.iter_mut().zip(&nodes).filter(|(object, _)| object.owner.is_none()) {
            object.why = Some(self.root_path(node)?);
        }
        let describe = |&(type_id, TypeTotals { count, bytes, retained })| RetainedType {
            type_name: self.graph.types.name(type_id),
            count,
            bytes,
            retained,
        };
        retained.types = ownership.by_type.iter().take(limit).map(describe).collect();
        retained.tree = self.levels(&ownership, &tree, &retained.objects, rows)?;
        Ok(retained)
    }

    fn listing(&self, ownership: &Ownership, nodes: &[Node], ranks: &[Rank]) -> Retained {
        let describe = |((&node, &rank), owner): ((&Node, &Rank), Option<usize>)| {
            let object = self.graph.object(node);
            RetainedObject {
                address: object.address,
                type_name: self.graph.types.name(object.type_id),
                name: self.name_of(&object),
                size: object.size,
                retained: if rank == 0 { 0 } else { ownership.retained()[rank as usize] },
                owner: owner.map(|index| self.graph.numbering.address(nodes[index])),
                why: None,
            }
        };
        Retained {
            objects: nodes.iter().zip(ranks).zip(ownership.owners(ranks)).map(describe).collect(),
            types: Vec::new(),
            tree: Vec::new(),
            reachable: ownership.retained()[0],
            completeness: self.graph.completeness(),
        }
    }
}
