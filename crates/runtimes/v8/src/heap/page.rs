//! V8's pages, and their mark bits.

use std::ops::Range;

use tospace_heap::HeapError;
use tospace_target::{Address, Memory, Thread};

use crate::binary::Binary;

/// Every page is aligned to this. Only a large page, which holds one object, is longer.
pub const PAGE_SIZE: u64 = 256 << 10;
const FROM_PAGE: u64 = 8;
const TO_PAGE: u64 = 16;
/// Where the mark bits are in a page's record: one for each word of the page.
const BITMAP: u64 = 320;
const BITMAP_WORDS: usize = (PAGE_SIZE / 8 / 64) as usize;

#[inline]
pub fn page_of(address: Address) -> Address {
    Address(address.0 & !(PAGE_SIZE - 1))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sweeping {
    Done,
    /// The page holds dead objects, whose maps may be gone. Only its mark bits tell which are live.
    Pending,
    InProgress,
}

#[derive(Clone, Debug)]
pub struct Page {
    pub record: Address,
    /// Where objects may lie.
    pub area: Range<Address>,
    /// Null for a read-only page, which all isolates share.
    pub heap: Address,
    pub owner: Address,
    pub high_water_mark: Address,
    pub next: Address,
    pub sweeping: Sweeping,
}

impl Page {
    /// The page in whose first 256 KiB an address lies.
    pub fn around(binary: &Binary, memory: &dyn Memory, address: Address) -> Result<Self, HeapError> {
        let start = page_of(address);
        let record = binary.release.page.pointer.map_or(Ok(start), |offset| memory.pointer(start + offset))?;
        Self::read(binary, memory, record)
            .and_then(|page| if page.start() == start { Ok(page) } else { Err(damaged(record)) })
    }

    /// A read-only page's record is shorter, so its `next` and `sweeping` mean nothing.
    pub fn read(binary: &Binary, memory: &dyn Memory, record: Address) -> Result<Self, HeapError> {
        let (layout, bytes) = (&binary.release.page, memory.bytes_up_to(record, BITMAP as usize));
        if bytes.len() <= layout.owner {
            memory.bytes(record, BITMAP as usize)?;
        }
        let field =
            |offset: usize| Address(bytes.as_chunks().0.get(offset / 8).map_or(0, |word| u64::from_le_bytes(*word)));
        let area = field(layout.area_start)..field(layout.area_end);
        if area.start.is_null()
            || area.start > area.end
            || !area.start.0.is_multiple_of(8)
            || area.end - area.start > 1 << 34
        {
            return Err(damaged(record));
        }
        let sweeping = match field(layout.sweeping).0 {
            0 => Sweeping::Done,
            state if state == layout.being_swept => Sweeping::InProgress,
            _ => Sweeping::Pending,
        };
        let high_water_mark = page_of(area.start) + field(layout.high_water_mark).0;
        let (heap, owner, next) = (field(layout.heap), field(layout.owner), field(layout.next));
        Ok(Self { record, area, heap, owner, high_water_mark, next, sweeping })
    }

    pub fn start(&self) -> Address {
        page_of(self.area.start)
    }

    fn bitmap(&self) -> Range<Address> {
        self.record + BITMAP..self.record + BITMAP + 8 * BITMAP_WORDS as u64
    }

    pub fn marks(&self, memory: &dyn Memory) -> Result<MarkBits, HeapError> {
        Ok(MarkBits(memory.words(self.bitmap().start, BITMAP_WORDS)?))
    }

    /// The sweeper clears a page's mark bits, with `memset` or `rep stos`, just before it says that the page is done.
    pub fn is_being_cleared(&self, marks: &MarkBits, threads: &[Thread]) -> bool {
        let fills = |thread: &Thread| {
            (self.bitmap().start..=self.bitmap().end).contains(&Address(thread.registers.argument(0)))
        };
        self.sweeping == Sweeping::InProgress && (marks.is_empty() || threads.iter().any(fills))
    }
}

pub fn damaged(record: Address) -> HeapError {
    HeapError::Damaged { address: record, what: "it is not the record of one of V8's pages".into() }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Age {
    From,
    To,
    Old,
}

/// Which half of the young generation, if any, has the page of an address.
pub fn age(binary: &Binary, memory: &dyn Memory, address: Address) -> Result<Age, HeapError> {
    Ok(match memory.u64(page_of(address) + binary.release.page.flags)? {
        flags if flags & FROM_PAGE != 0 => Age::From,
        flags if flags & TO_PAGE != 0 => Age::To,
        _ => Age::Old,
    })
}

pub struct MarkBits(Vec<u64>);

impl MarkBits {
    fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    /// The first marked address of the page, from `address` on.
    pub fn next_marked(&self, address: Address) -> Option<Address> {
        let bit = (address.0 % PAGE_SIZE / 8) as usize;
        let first = self.0[bit / 64] & u64::MAX << (bit % 64);
        let words = std::iter::once(first).chain(self.0[bit / 64 + 1..].iter().copied());
        let (index, word) = (bit as u64 / 64..).zip(words).find(|&(_, word)| word != 0)?;
        Some(page_of(address) + 8 * (64 * index + u64::from(word.trailing_zeros())))
    }

    pub fn is_marked(&self, address: Address) -> bool {
        let bit = (address.0 % PAGE_SIZE / 8) as usize;
        self.0[bit / 64] >> (bit % 64) & 1 != 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_next_marked_address_is_the_first_that_a_search_bit_by_bit_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        let marks = MarkBits(
            (0..BITMAP_WORDS).map(|_| if random.u8(..9) == 0 { random.u64(..) & random.u64(..) } else { 0 }).collect(),
        );
        let page = Address(7 * PAGE_SIZE);
        for word in (0..PAGE_SIZE / 8).step_by(37) {
            let expected = (word..PAGE_SIZE / 8).map(|word| page + 8 * word).find(|&address| marks.is_marked(address));
            assert_eq!(marks.next_marked(page + 8 * word), expected);
        }
    }
}
