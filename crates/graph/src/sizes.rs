//! One walk of the dominator tree, which adds up what each object and each type retains.

use rustc_hash::FxHashMap;
use tospace_heap::{ByType, HeapError};
use tospace_job::Job;

use crate::dominators::{Dominators, Rank, Scratch};
use crate::{Graph, bit};

/// An object that this many of its own type dominate is not listed among the largest: else a list would fill the list.
const NESTING: u32 = 4;
/// In place of a size that is kept aside.
const HUGE: u32 = if cfg!(test) { 40 } else { u32::MAX };
/// Of the running total, so many bits are kept with each rank that is open.
const LOW_BITS: u32 = if cfg!(test) { 4 } else { 32 };

#[derive(Clone, Copy, Default)]
pub(crate) struct TypeTotals {
    pub count: u64,
    pub bytes: u64,
    /// By the instances that no other instance dominates, so that no byte counts twice.
    pub retained: u64,
    /// The instances that the walk has entered and not left.
    open: u32,
}

/// What each rank retains, in four bytes.
pub(crate) struct Sizes {
    /// In units of the heap's alignment, by rank when flattened.
    units: Scratch,
    huge: FxHashMap<Rank, u64>,
    shift: u32,
    /// One bit for each rank: see [`NESTING`].
    nested: Vec<u64>,
}

/// The high bits of the running total at which each open rank was entered, as runs. They seldom change.
#[derive(Default)]
struct HighBits(Vec<(u64, u32)>);

impl HighBits {
    /// Gives the low bits.
    #[inline]
    fn push(&mut self, total: u64) -> u32 {
        self.0.pop_if(|(_, ranks)| *ranks == 0);
        match self.0.last_mut() {
            Some((high, ranks)) if *high == total >> LOW_BITS => *ranks += 1,
            _ => self.0.push((total >> LOW_BITS, 1)),
        }
        (total % (1 << LOW_BITS)) as u32
    }

    #[inline]
    fn pop(&mut self, low: u32) -> u64 {
        self.0.pop_if(|(_, ranks)| *ranks == 0);
        let (high, ranks) = self.0.last_mut().expect("a rank is open");
        *ranks -= 1;
        *high << LOW_BITS | u64::from(low)
    }
}

impl Sizes {
    /// `scratch` first holds each rank's first child and next sibling. The child's place then takes the total at which
    /// the rank was entered, and at last its size.
    pub fn of(
        graph: &Graph,
        tree: &Dominators,
        mut scratch: Scratch,
        job: &Job,
    ) -> Result<(Self, ByType<TypeTotals>), HeapError> {
        const CHILD: usize = 0;
        const SIBLING: usize = 1;
        let (idom, node, links) = (&tree.idom[..tree.len], &tree.node[..tree.len], &mut scratch[..tree.len]);
        links.fill([0, 0]);
        for rank in (1..tree.len).rev() {
            links[rank][SIBLING] = std::mem::replace(&mut links[idom[rank] as usize][CHILD], rank as Rank);
        }

        let (mut nested, mut huge) = (vec![0; tree.len.div_ceil(64)], FxHashMap::default());
        let mut pack = |rank: usize, units: u64| {
            if units >= HUGE.into() {
                huge.insert(rank as Rank, units);
            }
            units.min(HUGE.into()) as u32
        };
        let (mut by_type, mut entered) = (ByType::<TypeTotals>::default(), HighBits::default());
        let (mut rank, mut total, shift) = (links[0][CHILD] as usize, 0, graph.alignment.trailing_zeros());
        while rank != 0 {
            if rank.is_multiple_of(1 << 18) {
                job.advance("adding up sizes", 0, 0)?;
            }
            let (type_id, bytes) = graph.type_and_size(node[rank]);
            let (totals, child) = (by_type.slot(type_id), links[rank][CHILD] as usize);
            (totals.count, totals.bytes) = (totals.count + 1, totals.bytes + bytes);
            if totals.open >= NESTING {
                nested[rank / 64] |= 1 << (rank % 64);
            }
            if child != 0 {
                totals.open += 1;
                links[rank][CHILD] = entered.push(total);
                (rank, total) = (child, total + (bytes >> shift));
                continue;
            }
            totals.retained += if totals.open == 0 { bytes } else { 0 };
            links[rank][CHILD] = pack(rank, bytes >> shift);
            total += bytes >> shift;
            while links[rank][SIBLING] == 0 {
                rank = idom[rank] as usize;
                if rank == 0 {
                    break;
                }
                let units = total - entered.pop(links[rank][CHILD]);
                let totals = by_type.slot(graph.type_and_size(node[rank]).0);
                totals.open -= 1;
                totals.retained += if totals.open == 0 { units << shift } else { 0 };
                links[rank][CHILD] = pack(rank, units);
            }
            rank = links[rank][SIBLING] as usize;
        }
        links[0][CHILD] = pack(0, total);

        let words = links.as_flattened_mut();
        (0..tree.len).for_each(|rank| words[rank] = words[2 * rank + CHILD]);
        scratch.truncate(tree.len.div_ceil(2));
        Ok((Self { units: scratch, huge, shift, nested }, by_type))
    }

    /// In bytes.
    #[inline]
    pub fn get(&self, rank: usize) -> u64 {
        match self.units.as_flattened()[rank] {
            HUGE => self.huge[&(rank as Rank)] << self.shift,
            units => u64::from(units) << self.shift,
        }
    }

    #[inline]
    pub fn is_nested(&self, rank: usize) -> bool {
        bit(&self.nested, rank)
    }
}
