//! Likely owners: objects with a word that points to a malloc block which nothing is known to own.

use std::ops::Range;

use rangemap::RangeSet;
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use tospace_heap::{Claim, HeapError, Level, MallocBlocks, OffHeap};
use tospace_protocol::Address;
use tospace_target::words_in;

use super::claims::Shares;
use crate::{Analysis, bit};

pub(super) const KIND: &str = "malloc block";
/// The bytes in one read.
const PIECE: u64 = 256 << 10;
/// How far into its block an owner's pointer may lead, past a header or for alignment.
const MOST_OFFSET: u64 = 4096;

/// Rules out nearly every word that is not in some ranges, in one look at a table that fits the processor's cache.
struct Filter {
    bounds: Range<u64>,
    bits: Vec<u64>,
}

impl Filter {
    const GRANULE_BITS: u32 = 16;
    const SIZE: u64 = 1 << 20;

    fn new(ranges: &RangeSet<Address>) -> Self {
        let mut bits = vec![0u64; Self::SIZE as usize / 64];
        for Range { start, end } in ranges.iter() {
            let granules = start.0 >> Self::GRANULE_BITS..=(end.0 - 1) >> Self::GRANULE_BITS;
            for index in granules.take(Self::SIZE as usize).map(|granule| granule % Self::SIZE) {
                bits[index as usize / 64] |= 1 << (index % 64);
            }
        }
        let bounds = ranges.first().zip(ranges.last()).map_or(0..0, |(first, last)| first.start.0..last.end.0);
        Self { bounds, bits }
    }

    #[inline]
    fn may_hold(&self, word: u64) -> bool {
        word.wrapping_sub(self.bounds.start) < self.bounds.end - self.bounds.start
            && bit(&self.bits, ((word >> Self::GRANULE_BITS) % Self::SIZE) as usize)
    }
}

impl Analysis<'_> {
    /// Gives each block that is left to a reachable object that points to it, nearest to its start. It reads all the heap.
    pub(super) fn add_likely(
        &self,
        (runtime, malloc): (Option<&dyn OffHeap>, &dyn MallocBlocks),
        heaps: &[Range<Address>],
        shares: &mut Shares,
    ) -> Result<(), HeapError> {
        let (graph, memory, job) = (self.graph, self.view.memory(), self.job);
        // A runtime may take its heap from malloc.
        let mut excluded = shares.taken.clone();
        excluded.extend(self.view.spaces().iter().map(|space| space.range.clone()).filter(|it| !it.is_empty()));
        let filter = Filter::new(&heaps.iter().flat_map(|heap| excluded.gaps(heap)).collect());
        let pieces = self.view.extents()?.iter().flat_map(|extent| {
            let Range { start, end } = extent.range;
            (start.0.next_multiple_of(8)..end.0).step_by(PIECE as usize).map(move |at| at..end.0.min(at + PIECE))
        });
        let pieces = Vec::from_iter(pieces);
        let search = |buffer: &mut Vec<u8>, (index, piece): (usize, &Range<u64>)| {
            let (bytes, mut found) = (&mut buffer[..(piece.end - piece.start) as usize], Vec::new());
            // What cannot be read is a gap of the graph already.
            if job.advance("matching words with blocks", index as u64, pieces.len() as u64).is_err()
                || memory.read(Address(piece.start), bytes).is_err()
            {
                return found;
            }
            for (index, word) in words_in(bytes).enumerate().filter(|&(_, word)| filter.may_hold(word) && word % 8 == 0)
            {
                if let Some(block) = malloc.in_use_at(Address(word))
                    && word - block.start.0 <= MOST_OFFSET
                    && !excluded.overlaps(&block)
                    && let Some(node) = graph.around(Address(piece.start + 8 * index as u64))
                {
                    found.push((word - block.start.0, node, block));
                }
            }
            found
        };
        let buffer = || vec![0; PIECE as usize];
        let mut found: Vec<_> =
            pieces.par_iter().enumerate().with_min_len(16).map_init(buffer, search).flatten_iter().collect();
        job.check()?;
        found.sort_unstable_by_key(|&(offset, node, _)| (offset, node));
        // What else a known owner points to is its runtime's record of that memory.
        let known = FxHashSet::from_iter(shares.all.iter().map(|share| share.node));
        for (_, node, range) in found.into_iter().filter(|(_, node, _)| !known.contains(node)) {
            if !runtime.is_some_and(|it| it.borrows(&graph.object(node))) && self.is_reachable(node)? {
                shares.take(node, true, Claim::new(KIND, Level::Allocation, range.start, range.end - range.start));
            }
        }
        for reason in malloc.reasons() {
            shares.completeness.lack(format_args!("some likely owners may be missing: {reason}"));
        }
        Ok(())
    }
}
