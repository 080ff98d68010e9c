//! Finding glibc's arenas and their heaps by their shape, since release builds name none of them.

use tospace_target::{Address, Mapping, Memory};

use super::walk::{FLAGS, Heap, is_first_chunk};
use crate::module_data::ModuleData;
use crate::{PAGE, Span, overlap};

/// `malloc_state` holds this many pairs of list heads. The last is never used.
const BINS: usize = 127;
/// Offsets from `bins`, which are the same in every version.
const TOP: i64 = -16;
const NEXT: u64 = BINS as u64 * 16 + 16;
/// The offset of `bins` since `have_fastchunks` was added, which is its greatest.
const LONGEST_HEAD: u64 = 112;
const FASTBINS: u64 = 10;
const NONCONTIGUOUS: u32 = 2;
/// A secondary heap is aligned to its greatest size: the usual one, or from 2.35 to 2.41 four huge pages.
const HEAP_SIZES: [u64; 3] = [64 << 20, 8 << 20, 4 << 30];
/// No process has a wider address, so no sum of the sizes of heaps overflows.
const ADDRESS_BITS: u32 = 57;
const MOST_ARENAS: usize = 1 << 14;
const MOST_HEAPS: usize = 1 << 16;

/// All that malloc has taken from the kernel, but for mapped chunks.
#[derive(Debug, Default)]
pub(super) struct Arenas {
    pub count: usize,
    /// `main_arena` itself.
    pub main_state: Span,
    pub heaps: Vec<Heap>,
    /// The main arena, if it is not one of `heaps`.
    pub segmented: Option<Segmented>,
    /// The first chunk and the chunk size of each fastbin that has one.
    pub fastbins: Vec<(Address, u64)>,
    /// Malloc's own count of the bytes in mapped chunks.
    pub mapped_bytes: Option<u64>,
    /// Which heaps could not be found, and why.
    pub omissions: Vec<String>,
}

/// A main arena that is not contiguous, because the break could not be moved or malloc was told not to move it.
#[derive(Debug)]
pub(super) struct Segmented {
    /// Where its first segment starts.
    pub first: Option<Address>,
    pub top: Span,
    /// The size of all its segments.
    pub bytes: u64,
}

/// What differs between versions of `malloc_state`.
#[derive(Clone, Copy)]
struct Layout {
    bins: u64,
    system_mem: u64,
}

impl Arenas {
    /// Searches the writable data of the C library. There is no arena before the first call of malloc.
    pub fn find(memory: &dyn Memory, data: &ModuleData, mappings: &[Mapping]) -> Option<Self> {
        let words = &data.words;
        let mut candidates = (0..words.len()).filter(|&index| is_bins(&words[index..], data.address_of(index)));
        let (layout, ring) = candidates.find_map(|index| ring(memory, data.address_of(index)))?;
        let mut this = Self { count: ring.len(), ..Self::default() };
        let (&main, others) = ring.split_last()?;
        let cause = "is damaged, cannot be read, or changed while it was read";
        if this.add_main(memory, layout, main).is_none() {
            this.omissions.push(format!("the top chunk of glibc's main arena {cause}, so that arena is left out"));
        }
        let heap_start = this.heaps.first().map(|heap| heap.reserved.start);
        for &arena in ring.iter().filter(|_| layout.bins > FASTBINS * 8) {
            let heads = memory.words((arena + layout.bins).offset(TOP) - FASTBINS * 8, FASTBINS as usize);
            let heads = heads.unwrap_or_default().into_iter().map(Address).zip((32..).step_by(16));
            this.fastbins.extend(heads.filter(|(head, _)| !head.is_null()));
        }
        // In `malloc_par`, counts of mappings come first, then the bytes in mapped chunks, their peak, and `sbrk_base`.
        let is_first = |base: Address| {
            let header = base.0.checked_next_multiple_of(16).and_then(|it| memory.words(Address(it), 2).ok());
            header.is_some_and(|header| is_first_chunk((header[0], header[1])))
        };
        this.main_state = main..main + layout.system_mem + 16;
        let parameters = words.windows(5).enumerate().find(|&(index, it)| {
            let (counts, base) = (it[0] | it[1], Address(it[4]));
            let fits = it[2] <= it[3] && (it[2] | it[3]) % PAGE == 0 && !base.is_null();
            let is_apart = || counts != 0 && !this.main_state.contains(&data.address_of(index + 4));
            fits && heap_start.map_or_else(|| is_apart() && is_first(base), |start| start == base)
        });
        this.mapped_bytes = parameters.map(|(_, it)| it[2]);
        if let Some(arena) = &mut this.segmented {
            arena.first = parameters.map(|(_, it)| Address(it[4]));
        }
        for &arena in others {
            if this.add_secondary(memory, layout, arena, mappings).is_none() {
                this.omissions.push(format!("the list of heaps of glibc's arena at {arena} {cause}"));
            }
        }
        Some(this)
    }

    fn add_main(&mut self, memory: &dyn Memory, layout: Layout, arena: Address) -> Option<()> {
        let read = || {
            let state = memory.words(arena, (layout.system_mem / 8) as usize + 1).ok()?;
            let (top, bytes) = (Address(state[(layout.bins / 8) as usize - 2]), *state.last()?);
            let end = top.checked_add(memory.u64(top + 8).ok()? & !FLAGS)?;
            let is_contiguous = (state[0] >> 32) as u32 & NONCONTIGUOUS == 0;
            let is_sound = end.0 % PAGE == 0 && end.0 >> ADDRESS_BITS == 0 && top < end && end - top <= bytes;
            (bytes == 0 || (is_sound && bytes <= end.0)).then_some((top..end, bytes, is_contiguous))
        };
        // The top of a running process moves between the two reads, so wait for two answers that agree.
        let answers: Vec<_> = (0..8).filter_map(|_| read()).collect();
        let start = |(top, bytes, _): &(Span, u64, bool)| top.end - *bytes;
        let agreed = answers.iter().find(|it| answers.iter().filter(|other| start(other) == start(it)).count() > 1)?;
        match agreed.clone() {
            (_, 0, _) => {}
            (top, bytes, false) => self.segmented = Some(Segmented { first: None, top, bytes }),
            (top, _, true) => {
                let chunks = Address(start(agreed).0.next_multiple_of(16))..top.end;
                self.heaps.push(Heap { reserved: start(agreed)..top.end, chunks, top: top.start, secondary: false });
            }
        }
        Some(())
    }

    fn add_secondary(
        &mut self,
        memory: &dyn Memory,
        layout: Layout,
        arena: Address,
        mappings: &[Mapping],
    ) -> Option<()> {
        let top = memory.u64((arena + layout.bins).offset(TOP)).ok()?;
        let owned = |size: &u64| memory.pointer(Address(top & !(size - 1))) == Ok(arena);
        // A smaller heap may be aligned as a larger is. Past `mprotect_size`, the true one has nothing writable.
        let fits = |size: &u64| {
            let start = Address(top & !(size - 1));
            let rest = start + memory.u64(start + 24).unwrap_or(0)..start + *size;
            rest.start <= rest.end && !mappings.iter().any(|it| it.writable && !overlap(&it.range, &rest).is_empty())
        };
        let candidates = || HEAP_SIZES.into_iter().filter(owned);
        let reservation = candidates().find(fits).or_else(|| candidates().next())?;
        // The arena itself follows the header of its first heap.
        let header = arena.0 % reservation;
        let mut start = Address(top & !(reservation - 1));
        while !start.is_null() {
            let &[owner, previous, size] = &memory.words(start, 3).ok()?[..] else { return None };
            let is_new = || self.heaps.len() < MOST_HEAPS && self.heaps.iter().all(|it| it.reserved.start != start);
            if owner != arena.0 || size > reservation || !start.0.is_multiple_of(reservation) || !is_new() {
                return None;
            }
            let first = if previous == 0 { header + layout.system_mem + 16 } else { header };
            let chunks = start + first.next_multiple_of(16)..start + size;
            let top = Some(Address(top)).filter(|top| chunks.contains(top)).unwrap_or(chunks.end);
            self.heaps.push(Heap { reserved: start..start.checked_add(reservation)?, chunks, top, secondary: true });
            start = Address(previous);
        }
        Some(())
    }
}

/// An empty bin points to itself, taken for the links of a chunk. Any other holds two chunks.
fn is_bins(words: &[u64], at: Address) -> bool {
    let is_empty = |bin: usize| words.get(bin * 2..bin * 2 + 2) == Some(&[(at + bin as u64 * 16 - 16).0; 2]);
    let is_linked = |bin: usize| words[bin * 2] != 0 && words[bin * 2 + 1] != 0;
    is_empty(BINS - 1) && !is_empty(BINS) && (0..BINS).all(is_linked)
}

/// Follows `next` from the main arena's bins, and gives every arena with the main one last. Where the ring closes
/// shows how much of the structure precedes `bins`.
fn ring(memory: &dyn Memory, main_bins: Address) -> Option<(Layout, Vec<Address>)> {
    // `attached_threads` came in before `system_mem`, and is never as large as a heap.
    let after_links = NEXT + 16;
    let system_mem = after_links + if memory.u64(main_bins + after_links).ok()? < 1 << 16 { 8 } else { 0 };
    [LONGEST_HEAD, LONGEST_HEAD - 8, 24].into_iter().find_map(|bins| {
        let main = main_bins - bins;
        let mut arenas = vec![memory.pointer(main_bins + NEXT).ok()?];
        while let Some(&last) = arenas.last().filter(|&&last| last != main) {
            if arenas.len() > MOST_ARENAS || last.0 % PAGE > 64 {
                return None;
            }
            arenas.push(memory.pointer(last + bins + NEXT).ok()?);
        }
        Some((Layout { bins, system_mem: bins + system_mem }, arenas))
    })
}

#[cfg(test)]
mod tests {
    use tospace_target::FakeTarget;

    use super::*;

    #[test]
    fn a_main_heap_must_hold_its_top_and_lie_where_a_process_has_memory() {
        let (arena, top, layout) = (Address(0x1000), Address(0x11000), Layout { bins: 112, system_mem: 2184 });
        let start = |top_size: u64, system_mem: u64| {
            let target = FakeTarget::default();
            [arena, top].into_iter().for_each(|start| target.map(start, PAGE as usize));
            target.write_words((arena + layout.bins).offset(TOP), &[top.0]);
            target.write_words(arena + layout.system_mem, &[system_mem]);
            target.write_words(top + 8, &[top_size | 1]);
            let mut arenas = Arenas::default();
            arenas.add_main(&target, layout, arena).map(|()| arenas.heaps[0].reserved.start)
        };
        assert_eq!(start(PAGE, 2 * PAGE), Some(Address(0x10000)));
        assert_eq!(start(1 << 40, 2 * PAGE), None);
        assert_eq!(start(1 << 63, (1 << 63) + PAGE), None);
    }
}
