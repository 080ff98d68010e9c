//! The native memory that would be freed with an object. Few objects have any, so only those are kept.

use std::collections::BTreeMap;

use tospace_heap::{ByType, HeapError, Level, TypeId};
use tospace_protocol::OffHeapTotal;

use super::Share;
use crate::Analysis;
use crate::dominators::Rank;
use crate::retained::Ownership;

/// What reachable objects are known to own, without mapped files.
#[derive(Default)]
pub(crate) struct OffHeapSizes {
    /// In the order of their ranks.
    pub shares: Vec<(Rank, Share)>,
    /// Each rank that dominates an owner or is one, in order, with the bytes of all those owners.
    retained: Vec<(Rank, u64)>,
    notes: Vec<String>,
}

impl OffHeapSizes {
    pub fn of(analysis: &Analysis, ownership: &Ownership) -> Result<Self, HeapError> {
        let Some((runtime, malloc)) = analysis.view.off_heap().zip(analysis.malloc) else { return Ok(Self::default()) };
        let types = ownership.by_type.iter().map(|&(type_id, _)| type_id).filter(|&it| runtime.may_own(it));
        let types = Vec::from_iter(types.map(|type_id| type_id.0 as usize));
        let Some(&last) = types.iter().max() else { return Ok(Self::default()) };
        let mut may_own = vec![false; last + 1];
        types.into_iter().for_each(|index| may_own[index] = true);
        let nodes = analysis.graph.nodes_marked(&may_own);
        let ranks = ownership.ranks_of(&nodes);
        let reachable = nodes.iter().zip(&ranks).filter(|&(_, &rank)| rank != 0).map(|(&node, _)| (node, true));
        let found = analysis.shares((&*runtime, malloc), reachable)?;
        let shares = found.all.into_iter().filter(|share| share.level != Level::File);
        let mut shares = Vec::from_iter(shares.map(|it| (ranks[nodes.partition_point(|&node| node < it.node)], it)));
        shares.sort_by_key(|&(rank, _)| rank);

        // A dominator's rank is below those that it dominates.
        let (mut waiting, mut retained) = (BTreeMap::<Rank, u64>::new(), Vec::new());
        shares.iter().for_each(|(rank, share)| *waiting.entry(*rank).or_default() += share.bytes);
        while let Some((rank, bytes)) = waiting.pop_last() {
            analysis.job.check()?;
            retained.push((rank, bytes));
            if rank != 0 {
                *waiting.entry(ownership.tree.idom[rank as usize]).or_default() += bytes;
            }
        }
        retained.reverse();
        Ok(Self { shares, retained, notes: found.completeness.gaps().iter().map(|gap| gap.reason.clone()).collect() })
    }

    pub fn at(&self, rank: Rank) -> u64 {
        self.retained.binary_search_by_key(&rank, |it| it.0).map_or(0, |index| self.retained[index].1)
    }

    /// The same, for ranks that are asked about in order.
    pub fn in_order(&self) -> impl FnMut(Rank) -> u64 {
        let mut rest = &self.retained[..];
        move |rank| {
            while let [(first, bytes), later @ ..] = rest
                && *first <= rank
            {
                rest = later;
                if *first == rank {
                    return *bytes;
                }
            }
            0
        }
    }

    /// What the instances of each type own themselves.
    pub fn by_type(&self, analysis: &Analysis) -> impl FnMut(TypeId) -> u64 + use<> {
        let mut sums = ByType::<u64>::default();
        self.shares.iter().for_each(|(_, it)| *sums.slot(analysis.graph.type_and_size(it.node).0) += it.bytes);
        move |type_id| *sums.slot(type_id)
    }

    pub fn total(&self) -> Option<OffHeapTotal> {
        let total = OffHeapTotal { bytes: self.at(0), notes: self.notes.clone() };
        (total != OffHeapTotal::default()).then_some(total)
    }
}

/// As answers give it.
pub(crate) fn if_any(bytes: u64) -> Option<u64> {
    (bytes > 0).then_some(bytes)
}
