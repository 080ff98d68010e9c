//! Walking the chunks of one heap, which may be changing or damaged.

use tospace_job::{Interrupted, Job};
use tospace_target::{Address, Memory};

use crate::malloc::inventory::Flaw;
use crate::{PAGE, Span};

pub(super) const PREVIOUS_IN_USE: u64 = 1;
pub(super) const MAPPED: u64 = 2;
const SECONDARY: u64 = 4;
pub(super) const FLAGS: u64 = 7;
/// The two words before a block: the size of the previous chunk if that is free, and this one's size and flags.
pub(super) const HEADER: u64 = 16;
const SMALLEST: u64 = 32;

const WINDOW: u64 = 256 << 10;
/// Past this size it is cheaper to read each header than the bytes between them.
const SPARSE: u64 = 8 << 10;
/// After damage, a walk goes on where this many chunks in a row make sense.
const CONVINCING: usize = 4;

/// A run of chunks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Heap {
    pub reserved: Span,
    pub chunks: Span,
    /// Where the free end began when the heap was found. The heap may have grown since.
    pub top: Address,
    /// True outside the main arena.
    pub secondary: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// In use, or in a thread's cache or a fastbin.
    Used,
    Free,
    /// The two or three bare headers that close a segment of the main arena.
    Fenceposts,
    /// Bytes that are no chunk.
    Flawed(Flaw),
}

/// Whether a header could be the first in fresh memory of the main arena.
pub(super) fn is_first_chunk((previous_size, head): (u64, u64)) -> bool {
    previous_size == 0 && head & 15 == PREVIOUS_IN_USE && head >= SMALLEST && head >> 47 == 0
}

/// Reads ahead, further as more small chunks follow one another.
pub(super) struct Walker<'a> {
    memory: &'a dyn Memory,
    heap: &'a Heap,
    start: Address,
    filled: usize,
    bytes: Vec<u8>,
    /// Chunks since the last large one.
    dense: u64,
}

impl<'a> Walker<'a> {
    pub fn new(memory: &'a dyn Memory, heap: &'a Heap) -> Self {
        Self { memory, heap, start: Address::NULL, filled: 0, bytes: Vec::new(), dense: 0 }
    }

    /// Shows `visit` spans that tile the heap, in order.
    pub fn run(mut self, job: &Job, mut visit: impl FnMut(Span, Kind)) -> Result<(), Interrupted> {
        let (mut at, end) = (self.heap.chunks.start, self.heap.chunks.end);
        while at < end {
            let (next, kind) = self.step(at, job)?;
            visit(at..next, kind);
            at = next;
            // The program moved the break itself, and the arena goes on beyond what it took.
            if kind == Kind::Fenceposts && at < end {
                at = self.next_run(next, job)?;
                visit(next..at, Kind::Flawed(Flaw::Foreign));
            }
        }
        Ok(())
    }

    /// The end of the first fenceposts.
    pub fn fenceposts(&mut self, job: &Job) -> Result<Option<Address>, Interrupted> {
        let mut at = self.heap.chunks.start;
        while at < self.heap.chunks.end {
            let (next, kind) = self.step(at, job)?;
            if kind == Kind::Fenceposts {
                return Ok(Some(next));
            }
            at = next;
        }
        Ok(None)
    }

    #[inline(always)]
    fn step(&mut self, at: Address, job: &Job) -> Result<(Address, Kind), Interrupted> {
        let (next, kind) = match self.chunk(at) {
            Some(found) => found,
            None => self.recover(at, job)?,
        };
        self.dense = if next - at > SPARSE { 0 } else { self.dense + 1 };
        if self.dense.is_multiple_of(4096) {
            job.check()?;
        }
        Ok((next, kind))
    }

    /// The end and the kind of the chunk at `at`, if it and its successor agree.
    #[inline(always)]
    fn chunk(&mut self, at: Address) -> Option<(Address, Kind)> {
        let left = self.heap.chunks.end - at;
        // A full secondary heap is closed by one or two headers that belong to no block.
        if at >= self.heap.top || (left <= SMALLEST && self.heap.secondary) {
            return Some((self.heap.chunks.end, Kind::Free));
        }
        let (_, head) = self.header(at)?;
        let size = head & !FLAGS;
        if size < SMALLEST || size > left || !size.is_multiple_of(16) || head & MAPPED != 0 {
            return self.fenceposts_at(at).map(|end| (end, Kind::Fenceposts));
        }
        let next = at + size;
        if size == left {
            return Some((next, Kind::Free));
        }
        let (footer, next_head) = self.header(next)?;
        if next_head & PREVIOUS_IN_USE == 0 {
            (footer == size).then_some((next, Kind::Free))
        } else if (head & SECONDARY != 0) == self.heap.secondary {
            (next_head >> 47 == 0).then_some((next, Kind::Used))
        } else {
            (left - size <= HEADER).then_some((next, Kind::Free))
        }
    }

    /// Fenceposts fill the end of a page.
    #[cold]
    fn fenceposts_at(&mut self, at: Address) -> Option<Address> {
        let end = Address(at.0.checked_next_multiple_of(PAGE)?);
        let fits = !self.heap.secondary && matches!(end - at, 32 | 48) && end <= self.heap.chunks.end;
        let is_bare = |at: u64| self.header(Address(at)).is_some_and(|(_, head)| head & !PREVIOUS_IN_USE == HEADER);
        (fits && (at.0..end.0).step_by(HEADER as usize).all(is_bare)).then_some(end)
    }

    /// Reads again, in case malloc was at work here, and then looks for the next run of chunks.
    #[cold]
    fn recover(&mut self, from: Address, job: &Job) -> Result<(Address, Kind), Interrupted> {
        for _ in 0..3 {
            self.filled = 0;
            if let Some(found) = self.chunk(from) {
                return Ok(found);
            }
        }
        let end = self.heap.chunks.end;
        // The heap has shrunk, or a core lacks the rest of it.
        let next = self.header(from).map(|(_, head)| from + (head & !FLAGS)).filter(|next| (from..end).contains(next));
        let is_cut = self.header(from).is_none() || next.is_some_and(|next| self.header(next).is_none());
        let flaw = if is_cut { Flaw::Unreadable } else { Flaw::Inconsistent };
        Ok((self.next_run(from, job)?, Kind::Flawed(flaw)))
    }

    /// Where the first run of chunks after `from` begins, or else the end of the heap.
    #[cold]
    fn next_run(&mut self, from: Address, job: &Job) -> Result<Address, Interrupted> {
        let end = self.heap.chunks.end;
        let mut probe = Walker::new(self.memory, self.heap);
        let mut at = from + 16;
        self.dense = u64::from(u32::MAX);
        while at < end {
            let Some((_, head)) = self.header(at) else { break };
            if (HEADER..=end - at + FLAGS).contains(&head) && probe.is_run(at) {
                self.filled = 0;
                return Ok(at);
            }
            if at.0.is_multiple_of(WINDOW) {
                job.check()?;
            }
            at += 16;
        }
        Ok(end)
    }

    /// Whether several chunks in a row, or all up to the end of a segment, agree.
    pub fn is_run(&mut self, mut at: Address) -> bool {
        for _ in 0..CONVINCING {
            match self.chunk(at) {
                None => return false,
                Some((next, kind)) if kind == Kind::Fenceposts || next == self.heap.chunks.end => break,
                Some((next, _)) => at = next,
            }
        }
        true
    }

    #[inline(always)]
    fn header(&mut self, at: Address) -> Option<(u64, u64)> {
        if at - self.start > self.filled as u64 || at - self.start + HEADER > self.filled as u64 {
            self.fill(at);
        }
        let header = u128::from_le_bytes(*self.bytes[..self.filled][(at - self.start) as usize..].first_chunk()?);
        Some((header as u64, (header >> 64) as u64))
    }

    /// A short read stays within its page, as the next may never have been touched.
    #[inline(never)]
    fn fill(&mut self, at: Address) {
        let pages = (self.dense / 16 * PAGE).min(WINDOW);
        let wanted = (pages + PAGE - at.0 % PAGE).min(self.heap.chunks.end - at) as usize;
        if self.bytes.len() < wanted {
            self.bytes.resize(wanted, 0);
        }
        self.start = at;
        self.filled = match self.memory.read(at, &mut self.bytes[..wanted]) {
            Ok(()) => wanted,
            Err(error) => ((error.address - at) as usize).min(wanted),
        };
    }
}

#[cfg(test)]
mod tests {
    use tospace_target::FakeTarget;

    use super::*;

    const BASE: Address = Address(0x10000);

    /// A heap of random chunks, and what is in it.
    fn heap(random: &mut fastrand::Rng) -> (FakeTarget, Heap, Vec<(Span, Kind)>) {
        let secondary = random.bool();
        let mut chunks: Vec<(Span, Kind)> = Vec::new();
        let mut at = BASE;
        for _ in 0..random.usize(20..300) {
            let size = 16 * if random.u8(..) < 8 { random.u64(2..3000) } else { random.u64(2..20) };
            let free = chunks.last().is_some_and(|last| last.1 == Kind::Used) && random.u8(..) < 80;
            chunks.push((at..at + size, if free { Kind::Free } else { Kind::Used }));
            at += size;
        }
        chunks.push((at..at + 64, Kind::Used));
        chunks.push((at + 64..at + 4096, Kind::Free));
        let span = BASE..at + 4096;
        let target = FakeTarget::default();
        target.map(BASE, (span.end - BASE) as usize);
        let mut previous = (0, PREVIOUS_IN_USE);
        for (span, kind) in &chunks {
            let size = span.end - span.start;
            let arena = if secondary && *kind == Kind::Used { SECONDARY } else { 0 };
            target.write_words(span.start, &[previous.0, size | previous.1 | arena]);
            previous = if *kind == Kind::Used { (random.u64(..), PREVIOUS_IN_USE) } else { (size, 0) };
        }
        (target, Heap { reserved: span.clone(), chunks: span, top: at + 64, secondary }, chunks)
    }

    fn walked(target: &FakeTarget, heap: &Heap) -> Vec<(Span, Kind)> {
        let mut found = Vec::new();
        Walker::new(target, heap).run(&Job::default(), |span, kind| found.push((span, kind))).unwrap();
        found
    }

    #[test]
    fn a_sound_heap_gives_its_chunks() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let (target, heap, chunks) = heap(&mut random);
            assert_eq!(walked(&target, &heap), chunks);
        }
    }

    #[test]
    fn a_wiped_header_costs_only_its_neighbours() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..50 {
            let (target, heap, mut chunks) = heap(&mut random);
            let victim = random.usize(1..chunks.len() - 1);
            target.write_words(chunks[victim].0.start, &[u64::MAX; 2]);
            let lost = chunks[victim - 1].0.start..chunks[victim].0.end;
            chunks.splice(victim - 1..=victim, [(lost, Kind::Flawed(Flaw::Inconsistent))]);
            assert_eq!(walked(&target, &heap), chunks);
        }
    }

    #[test]
    fn memory_that_is_missing_is_not_called_damaged() {
        let (whole, heap, chunks) = heap(&mut fastrand::Rng::with_seed(4));
        let (cut, kept) = (FakeTarget::default(), (chunks[10].0.start - BASE) as usize);
        cut.map(BASE, kept);
        cut.write(BASE, &whole.bytes(BASE, kept).unwrap());
        let missing = (chunks[9].0.start..heap.chunks.end, Kind::Flawed(Flaw::Unreadable));
        assert_eq!(walked(&cut, &heap), [&chunks[..9], &[missing]].concat());
    }

    #[test]
    fn any_damage_leaves_spans_that_tile_the_heap() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..200 {
            let (target, mut heap, chunks) = heap(&mut random);
            for _ in 0..random.usize(1..40) {
                let word = random.u64(..) >> random.u32(0..64);
                target.write_words(chunks[random.usize(..chunks.len())].0.start + random.u64(0..2) * 8, &[word]);
            }
            heap.chunks.end += random.u64(0..3) * 5000;
            let end = walked(&target, &heap)
                .into_iter()
                .try_fold(BASE, |at, (span, _)| (span.start == at && span.end > at).then_some(span.end));
            assert_eq!(end, Some(heap.chunks.end));
        }
    }
}
