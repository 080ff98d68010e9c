//! Looking up and listing malloc's blocks, whatever the allocator.

use std::ops::Range;

use rangemap::RangeSet;
use rustc_hash::FxHashSet;
use tospace_target::Address;

use super::inventory::{Inventory, Run};
use crate::Span;

/// A block in use, a freed one, or a run of free memory that freed blocks were merged into.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// What the program may use. It starts at the pointer that malloc returned, except that an allocation with a
    /// large alignment, and any of musl's, may start further in.
    pub range: Range<Address>,
    /// With the allocator's header, as the census counts it.
    pub size: u64,
    pub is_free: bool,
    /// Its place in address order, less than [`Blocks::count`].
    pub number: usize,
}

/// The blocks of a process at one time.
#[derive(Debug, Default)]
pub struct Blocks {
    pub allocator: String,
    /// Why some blocks, or all, are missing. Empty if none is.
    pub reasons: Vec<String>,
    /// The heaps as far as they were parsed, and the allocators' own structures.
    pub owned: RangeSet<Address>,
    /// An address in each block that is an allocator's own cache.
    pub(crate) internal: Vec<Address>,
    /// In address order, each after the number of its first block.
    runs: Vec<(usize, Run)>,
    bounds: Span,
    cached: FxHashSet<Address>,
}

impl Blocks {
    pub(super) fn new(allocator: &str, refusal: Option<String>, inventory: Inventory) -> Self {
        let reasons = refusal.into_iter().chain(inventory.reasons()).collect();
        let regions = inventory.regions.into_iter().map(|region| region.range).chain(inventory.static_state);
        let mut owned: RangeSet<_> = regions.filter(|span| !span.is_empty()).collect();
        inventory.flaws.into_iter().filter(|flaw| !flaw.0.is_empty()).for_each(|flaw| owned.remove(flaw.0));
        let mut runs: Vec<_> = inventory.runs.into_iter().map(|run| (0, run)).collect();
        runs.sort_unstable_by_key(|(_, run)| run.start);
        let (mut count, mut end) = (0, Address::NULL);
        for (first, run) in &mut runs {
            (*first, count) = (count, count + run.count as usize);
            end = end.max(first_byte(run) + run.size * run.count);
        }
        let bounds = runs.first().map_or(end, |(_, run)| run.start)..end;
        Self {
            allocator: allocator.into(),
            reasons,
            owned,
            internal: inventory.internal,
            runs,
            bounds,
            cached: inventory.cached.into_iter().collect(),
        }
    }

    /// How many blocks there are, used and free.
    pub fn count(&self) -> usize {
        self.runs.last().map_or(0, |(first, run)| first + run.count as usize)
    }

    /// The block whose [`range`](Block::range) holds an address.
    #[inline]
    pub fn at(&self, address: Address) -> Option<Block> {
        if !self.bounds.contains(&address) {
            return None;
        }
        let numbered @ (_, run) = self.runs[..self.runs.partition_point(|it| first_byte(&it.1) <= address)].last()?;
        let index = (address - first_byte(run)) / run.size;
        (index < run.count).then(|| self.block(numbered, index)).filter(|block| block.range.contains(&address))
    }

    /// In address order.
    pub fn in_use(&self) -> impl Iterator<Item = Block> {
        let used = self.runs.iter().filter(|(_, run)| !run.is_free);
        used.flat_map(|run| (0..run.1.count).map(|index| self.block(run, index))).filter(|block| !block.is_free)
    }

    #[inline]
    fn block(&self, (first, run): &(usize, Run), index: u64) -> Block {
        let start = first_byte(run) + index * run.size;
        let range = start..start + run.size.saturating_sub(run.framing.overhead.into());
        let is_free = run.is_free || self.cached.contains(&start);
        Block { range, size: run.size, is_free, number: first + index as usize }
    }
}

fn first_byte(run: &Run) -> Address {
    run.start + u64::from(run.framing.offset)
}
