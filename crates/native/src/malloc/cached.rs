//! Free chunks that their neighbours take for used: those in the fastbins and in each thread's cache.

use rustc_hash::FxHashSet;
use tospace_target::{Address, Memory, PageCache, holding};

use super::arena::Arenas;
use super::walk::{FLAGS, HEADER};
use crate::{Span, length};

/// The bins that hold one size each.
const SMALL_BINS: usize = 64;

/// For a chunk that has the size of `tcache_perthread_struct`: the bytes in each count, and the number of bins.
pub(super) fn cache_layout(chunk_size: u64) -> Option<(usize, usize)> {
    match chunk_size {
        0x250 => Some((1, 64)),
        0x290 => Some((2, 64)),
        0x300 => Some((2, 76)),
        _ => None,
    }
}

/// Every cached chunk, once. `candidates` are the used chunks that have a [`cache_layout`].
pub(super) fn chunks(memory: &dyn Memory, arenas: &Arenas, candidates: &[Span]) -> Vec<Span> {
    let mut lists = Lists { pages: PageCache::keeping(64 << 20, memory), arenas, seen: FxHashSet::default() };
    let mut found = Vec::new();
    for &(head, size) in &arenas.fastbins {
        found.extend(lists.follow(head, size, 0));
    }
    for candidate in candidates {
        found.extend(lists.thread_cache(candidate).unwrap_or_default());
    }
    found
}

struct Lists<'a> {
    pages: PageCache<'a>,
    arenas: &'a Arenas,
    seen: FxHashSet<Address>,
}

impl Lists<'_> {
    /// A block of the program's can have this size too. It is a cache if its lists are as long as its counts say.
    fn thread_cache(&mut self, chunk: &Span) -> Option<Vec<Span>> {
        let (width, bins) = cache_layout(length(chunk))?;
        let counts = chunk.start + HEADER;
        let entries = counts + (width * bins) as u64;
        let count = |bin: usize| self.pages.uint(counts + (bin * width) as u64, width).ok();
        let counts: Vec<u64> = (0..SMALL_BINS).map(count).collect::<Option<_>>()?;
        // The layout with large bins counts the room that is left.
        let capacity = counts.iter().copied().max().filter(|_| bins > SMALL_BINS);
        let (mut found, mut doubts) = (Vec::new(), 0);
        for (bin, &count) in (0..).zip(&counts) {
            let expected = capacity.map_or(count, |capacity| capacity - count) as usize;
            let head = Address(self.pages.word(entries + bin * 8).ok()?);
            let list = if expected == 0 { Vec::new() } else { self.follow(head - HEADER, 32 + bin * 16, HEADER) };
            if list.len() == expected && head.is_null() == (expected == 0) {
                found.extend(list);
                continue;
            }
            self.forget(&list);
            // A running thread changes a few bins while they are read.
            doubts += 1;
            if doubts > 8 {
                break;
            }
        }
        if doubts > found.len().min(8) {
            self.forget(&found);
            return None;
        }
        Some(found)
    }

    fn forget(&mut self, chunks: &[Span]) {
        for chunk in chunks {
            self.seen.remove(&chunk.start);
        }
    }

    /// A list of chunks of one size, whose links point `bias` bytes into the next chunk.
    fn follow(&mut self, mut chunk: Address, size: u64, bias: u64) -> Vec<Span> {
        let mut list = Vec::new();
        while self.is_in_heap(chunk)
            && self.pages.word(chunk + 8).is_ok_and(|head| head & !FLAGS == size)
            && let Ok(link) = self.pages.word(chunk + HEADER)
            && self.seen.insert(chunk)
        {
            list.push(chunk..chunk + size);
            // Since 2.32 a link is mixed with the number of its own page.
            let unmixed = Address(link ^ ((chunk + HEADER).0 >> 12)) - bias;
            chunk = if link != 0 && self.is_in_heap(unmixed) { unmixed } else { Address(link) - bias };
        }
        list
    }

    fn is_in_heap(&self, chunk: Address) -> bool {
        chunk.0.is_multiple_of(16) && holding(&self.arenas.heaps, chunk, |heap| &heap.chunks).is_some()
    }
}
