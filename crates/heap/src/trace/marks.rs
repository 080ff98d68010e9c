//! The mark bitmap of a trace, which all its workers share.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use rustc_hash::FxHashMap;
use tospace_protocol::Address;

/// Bytes of the heap that are marked and read together.
pub const CHUNK: u64 = if cfg!(test) { 8 << 10 } else { 256 << 10 };

/// A set of cell starts.
pub struct Marks {
    /// In the order of their ranges.
    chunks: Vec<Chunk>,
    by_number: FxHashMap<u64, usize>,
}

pub(super) struct Chunk {
    /// The whole range of which it is a part.
    pub range: Range<Address>,
    /// Its own part of that.
    part: Range<Address>,
    shift: u32,
    /// Made when its first cell is marked.
    bits: OnceLock<Bits>,
    /// True if some worker is yet to take its grey cells.
    is_queued: AtomicBool,
}

struct Bits {
    /// Only the worker that has taken the chunk writes these, so marking needs no locked instruction.
    marked: Box<[AtomicU64]>,
    /// Reached from another chunk, and yet to be marked.
    grey: Box<[AtomicU64]>,
}

impl Marks {
    pub(super) fn new(alignment: u64, ranges: &[Range<Address>]) -> Self {
        let (mut chunks, mut by_number, shift) = (Vec::new(), FxHashMap::default(), alignment.trailing_zeros());
        for range in ranges.iter().filter(|range| !range.is_empty()) {
            for number in range.start.0 / CHUNK..range.end.0.div_ceil(CHUNK) {
                let part = range.start.max(Address(number * CHUNK))..range.end.min(Address((number + 1) * CHUNK));
                by_number.insert(number, chunks.len());
                chunks.push(Chunk {
                    range: range.clone(),
                    part,
                    shift,
                    bits: OnceLock::new(),
                    is_queued: false.into(),
                });
            }
        }
        Self { chunks, by_number }
    }

    pub(super) fn chunk(&self, index: usize) -> &Chunk {
        &self.chunks[index]
    }

    #[inline]
    fn index(&self, address: Address) -> Option<usize> {
        self.by_number.get(&(address.0 / CHUNK)).copied()
    }

    /// The chunk in which a cell could start at an address.
    #[inline]
    pub(super) fn chunk_at(&self, start: Address) -> Option<&Chunk> {
        Some(&self.chunks[self.index(start)?]).filter(|chunk| chunk.has_room_for(start))
    }

    /// Makes a cell grey, unless it is marked. Gives its chunk, if that must now be queued.
    #[inline(always)]
    pub(super) fn shade(&self, start: Address) -> Option<usize> {
        let index = self.index(start)?;
        let chunk = Some(&self.chunks[index]).filter(|chunk| chunk.has_room_for(start))?;
        let ((word, bit), Bits { marked, grey }) = (chunk.place(start), chunk.bits());
        if marked[word].load(Relaxed) & bit != 0 {
            return None;
        }
        grey[word].fetch_or(bit, SeqCst);
        (!chunk.is_queued.load(SeqCst) && !chunk.is_queued.swap(true, SeqCst)).then_some(index)
    }

    pub(super) fn unmark(&self, start: Address) {
        if let Some(chunk) = self.chunk_at(start) {
            let (word, bit) = chunk.place(start);
            chunk.bits().marked[word].fetch_and(!bit, Relaxed);
        }
    }

    pub fn contains(&self, start: Address) -> bool {
        self.chunk_at(start).is_some_and(|chunk| {
            let (word, bit) = chunk.place(start);
            chunk.marked().get(word).is_some_and(|word| word.load(Relaxed) & bit != 0)
        })
    }

    /// The traced range around an address.
    pub fn range_at(&self, address: Address) -> Option<&Range<Address>> {
        Some(&self.chunks[self.index(address)?].range).filter(|range| range.contains(&address))
    }

    /// The first start in part of a traced range.
    pub fn next(&self, part: Range<Address>) -> Option<Address> {
        let chunks = self.chunks[self.index(part.start)?..].iter().take_while(|chunk| chunk.part.start < part.end);
        let first_in = |chunk: &Chunk| {
            let from = (part.start.max(chunk.base()) - chunk.base()).div_ceil(1 << chunk.shift);
            let to = (part.end - chunk.base()).min(CHUNK).div_ceil(64 << chunk.shift);
            (from / 64..to).find_map(|index| {
                let mask = if index == from / 64 { u64::MAX << (from % 64) } else { u64::MAX };
                let word = chunk.marked().get(index as usize)?.load(Relaxed) & mask;
                (word != 0).then(|| chunk.address(index, word.trailing_zeros()))
            })
        };
        chunks.filter(|chunk| !chunk.marked().is_empty()).find_map(first_in).filter(|&start| start < part.end)
    }

    /// The last start at or before an address, in its range.
    pub fn at_or_before(&self, address: Address) -> Option<Address> {
        let (last, range) = (self.index(address)?, self.range_at(address)?);
        self.chunks[..=last].iter().rev().take_while(|chunk| chunk.range == *range).find_map(|chunk| {
            let bit = (address - chunk.base()).min(CHUNK - 1) >> chunk.shift;
            chunk.marked().iter().enumerate().take(bit as usize / 64 + 1).rev().find_map(|(index, word)| {
                let mask = if index as u64 == bit / 64 { u64::MAX >> (63 - bit % 64) } else { u64::MAX };
                Some(chunk.address(index as u64, (word.load(Relaxed) & mask).checked_ilog2()?))
            })
        })
    }

    /// A copy of the bits of the aligned [`CHUNK`] around an address, one for each unit of alignment. It is empty if
    /// nothing there is marked.
    pub fn words_around(&self, address: Address) -> Vec<u64> {
        let marked = self.index(address).map_or(&[][..], |index| self.chunks[index].marked());
        marked.iter().map(|word| word.load(Relaxed)).collect()
    }
}

impl Chunk {
    fn base(&self) -> Address {
        Address(self.part.start.0 / CHUNK * CHUNK)
    }

    fn address(&self, word: u64, bit: u32) -> Address {
        self.base() + ((word * 64 + u64::from(bit)) << self.shift)
    }

    #[inline]
    fn place(&self, start: Address) -> (usize, u64) {
        let bit = (start.0 % CHUNK) >> self.shift;
        (bit as usize / 64, 1 << (bit % 64))
    }

    #[inline]
    fn bits(&self) -> &Bits {
        let blank = || (0..(CHUNK >> self.shift).div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        self.bits.get_or_init(|| Bits { marked: blank(), grey: blank() })
    }

    fn marked(&self) -> &[AtomicU64] {
        self.bits.get().map_or(&[], |bits| &bits.marked)
    }

    #[inline]
    pub fn has_room_for(&self, start: Address) -> bool {
        self.part.contains(&start) && start.0.trailing_zeros() >= self.shift
    }

    /// Gives false if the cell was marked already.
    #[inline]
    pub fn mark(&self, start: Address) -> bool {
        let (word, bit) = self.place(start);
        let word = &self.bits().marked[word];
        let before = word.load(Relaxed);
        word.store(before | bit, Relaxed);
        before & bit == 0
    }

    /// Marks its grey cells, as each is asked for. One that turns grey meanwhile is either among them, or has the chunk queued again.
    pub fn take_grey(&self) -> impl Iterator<Item = Address> {
        self.is_queued.store(false, SeqCst);
        let words = (0..).zip(&self.bits().grey).filter(|(_, word)| word.load(SeqCst) != 0);
        words.flat_map(move |(index, word)| {
            let rest = |word: u64| Some(word).filter(|&word| word != 0);
            let words = std::iter::successors(rest(word.swap(0, SeqCst)), move |word| rest(word & (word - 1)));
            words.map(move |word| self.address(index, word.trailing_zeros())).filter(|&start| self.mark(start))
        })
    }
}
