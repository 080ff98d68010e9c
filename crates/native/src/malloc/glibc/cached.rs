//! Free chunks that their neighbours take for used: those in the fastbins and in each thread's cache.

use std::ops::RangeInclusive;

use rustc_hash::FxHashSet;
use tospace_target::{Address, Memory, PageCache, holding};

use super::walk::{FLAGS, HEADER, Heap};
use crate::{Span, length};

/// The bins that hold one size each. Since 2.42 there are also bins for each doubling of larger sizes.
const SMALL_BINS: usize = 64;
/// A running thread changes a few bins while they are read.
const MOST_MISMATCHES: usize = 8;

/// For a chunk that could be a `tcache_perthread_struct`: the bytes in each count, and the number of bins. A chunk is
/// 16 bytes larger than it need be if the rest was too small to split off, and 2.43 asks for 16 more than 2.42.
#[inline]
pub(super) fn cache_layout(chunk_size: u64) -> Option<(usize, usize)> {
    match chunk_size {
        0x250 | 0x260 => Some((1, 64)),
        0x290 | 0x2a0 => Some((2, 64)),
        0x300..=0x320 => Some((2, 76)),
        _ => None,
    }
}

/// Every cached chunk, once. `candidates` are the used chunks that have a [`cache_layout`].
pub(super) fn chunks(
    memory: &dyn Memory,
    heaps: &[Heap],
    fastbins: impl Iterator<Item = (Address, u64)>,
    candidates: &[Span],
) -> Vec<Span> {
    let mut lists = Lists { pages: PageCache::keeping(64 << 20, memory), heaps, seen: FxHashSet::default() };
    let mut found = Vec::new();
    for (head, size) in fastbins {
        found.extend(lists.follow(head, size..=size, 0));
    }
    for candidate in candidates {
        found.extend(lists.thread_cache(candidate).unwrap_or_default());
    }
    found
}

fn sizes_in(bin: usize) -> RangeInclusive<u64> {
    match bin.checked_sub(SMALL_BINS) {
        None => 32 + bin as u64 * 16..=32 + bin as u64 * 16,
        Some(doublings) => 1024 << doublings..=(2048 << doublings) - 1,
    }
}

struct Lists<'a> {
    pages: PageCache<'a>,
    heaps: &'a [Heap],
    seen: FxHashSet<Address>,
}

impl Lists<'_> {
    /// A block of the program's can have this size too. It is a cache if its lists are as long as its counts say.
    fn thread_cache(&mut self, chunk: &Span) -> Option<Vec<Span>> {
        let (width, bins) = cache_layout(length(chunk))?;
        let counts = chunk.start + HEADER;
        let entries = counts + (width * bins) as u64;
        let mut heads = Vec::new();
        for bin in 0..bins as u64 {
            let head = self.pages.pointer(entries + bin * 8).ok()?;
            heads.push(Some(head).filter(|&head| head.is_null() || self.is_in_heap(head))?);
        }
        heads.iter().find(|head| !head.is_null())?;
        let count = |bin: usize| Some(self.pages.uint(counts + (bin * width) as u64, width).ok()? as usize);
        let counts: Vec<_> = (0..bins).map(count).collect::<Option<_>>()?;
        let lists = heads.iter().enumerate().map(|(bin, &head)| self.follow(head - HEADER, sizes_in(bin), HEADER));
        let lists: Vec<_> = lists.collect();

        // Since 2.42 a count is of the room that is left, so count and length add up to the same in every bin.
        let mut capacities: Vec<_> = lists.iter().zip(&counts).map(|(list, count)| list.len() + count).collect();
        let capacity = *capacities.select_nth_unstable(bins / 2).1;
        let (mut found, mut mismatches) = (Vec::new(), 0);
        for ((list, count), head) in lists.into_iter().zip(counts).zip(heads) {
            let expected = if bins > SMALL_BINS { capacity.checked_sub(count) } else { Some(count) };
            if expected == Some(list.len()) && head.is_null() == list.is_empty() {
                found.extend(list);
            } else {
                self.forget(&list);
                mismatches += 1;
            }
        }
        if mismatches > found.len().min(MOST_MISMATCHES) {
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

    /// A list of chunks whose links point `bias` bytes into the next chunk.
    fn follow(&mut self, mut chunk: Address, sizes: RangeInclusive<u64>, bias: u64) -> Vec<Span> {
        let mut list = Vec::new();
        while self.is_in_heap(chunk)
            && let Some(size) =
                self.pages.word(chunk + 8).ok().map(|head| head & !FLAGS).filter(|it| sizes.contains(it))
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
        chunk.0.is_multiple_of(16) && holding(self.heaps, chunk, |heap| &heap.chunks).is_some()
    }
}

#[cfg(test)]
mod tests {
    use tospace_target::FakeTarget;

    use super::*;

    /// A cache in the layout of 2.42, whose bins hold up to 7 chunks.
    fn cached_with(length_of: impl Fn(usize) -> u64) -> (Vec<Span>, Vec<Span>) {
        let (target, cache) = (FakeTarget::default(), Address(0x100000));
        target.map(cache, 1 << 20);
        let (mut at, mut expected) = (cache + 0x300, Vec::new());
        for bin in 0..76 {
            let (size, mut head) = (*sizes_in(bin).start() + if bin < SMALL_BINS { 0 } else { 32 }, 0);
            for _ in 0..length_of(bin) {
                target.write_words(at + 8, &[size | 1, head ^ ((at + HEADER).0 >> 12)]);
                expected.push(at..at + size);
                (head, at) = ((at + HEADER).0, at + size);
            }
            target.write(cache + HEADER + bin as u64 * 2, &(7 - length_of(bin) as u16).to_le_bytes());
            target.write_words(cache + HEADER + 152 + bin as u64 * 8, &[head]);
        }
        let heap = Heap { reserved: cache..at, chunks: cache..at, top: at, secondary: false };
        let mut found = chunks(&target, &[heap], std::iter::empty(), &[cache..cache + 0x300]);
        found.sort_by_key(|chunk| chunk.start);
        (found, expected)
    }

    #[test]
    fn counts_of_free_slots_give_every_chunk_however_full_the_bins_are() {
        let fills: [fn(usize) -> u64; 3] = [
            |bin| if bin < SMALL_BINS { 7 } else { 0 },
            |bin| if bin < 67 { 1 + bin as u64 % 7 } else { 0 },
            |bin| u64::from(bin == 3),
        ];
        for fill in fills {
            let (found, expected) = cached_with(fill);
            assert_eq!(found, expected);
        }
    }
}
