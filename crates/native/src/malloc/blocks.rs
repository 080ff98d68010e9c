//! Looking up and listing malloc's blocks, whatever the allocator.

use std::ops::Range;

use rustc_hash::FxHashSet;
use tospace_target::Address;

use super::inventory::{Inventory, Run};

/// A block in use, a freed one, or a run of free memory that freed blocks were merged into.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    /// What the program may use. It starts at the pointer that malloc returned, except that an allocation with a
    /// large alignment, and any of musl's, may start further in.
    pub range: Range<Address>,
    /// With the allocator's header, as the census counts it.
    pub size: u64,
    pub is_free: bool,
}

/// The blocks of a process at one time.
#[derive(Debug, Default)]
pub struct Blocks {
    pub allocator: String,
    /// Why some blocks, or all, are missing. Empty if none is.
    pub reasons: Vec<String>,
    /// In address order.
    runs: Vec<Run>,
    cached: FxHashSet<Address>,
}

impl Blocks {
    pub(super) fn new(allocator: &str, refusal: Option<String>, inventory: Inventory) -> Self {
        let reasons = refusal.into_iter().chain(inventory.reasons()).collect();
        let mut runs = inventory.runs;
        runs.sort_unstable_by_key(|run| run.start);
        Self { allocator: allocator.into(), reasons, runs, cached: inventory.cached.into_iter().collect() }
    }

    /// The block whose [`range`](Block::range) holds an address.
    pub fn at(&self, address: Address) -> Option<Block> {
        let run = self.runs[..self.runs.partition_point(|run| first_byte(run) <= address)].last()?;
        let index = (address - first_byte(run)) / run.size;
        (index < run.count).then(|| self.block(run, index)).filter(|block| block.range.contains(&address))
    }

    /// In address order.
    pub fn in_use(&self) -> impl Iterator<Item = Block> {
        let used = self.runs.iter().filter(|run| !run.is_free);
        used.flat_map(|run| (0..run.count).map(|index| self.block(run, index))).filter(|block| !block.is_free)
    }

    fn block(&self, run: &Run, index: u64) -> Block {
        let start = first_byte(run) + index * run.size;
        let range = start..start + run.size.saturating_sub(run.framing.overhead.into());
        Block { range, size: run.size, is_free: run.is_free || self.cached.contains(&start) }
    }
}

fn first_byte(run: &Run) -> Address {
    run.start + u64::from(run.framing.offset)
}
