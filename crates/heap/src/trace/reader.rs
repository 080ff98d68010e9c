//! Reads the cells of a trace, which come in no fixed order.

use std::ops::Range;

use tospace_protocol::Address;
use tospace_target::{Memory, PAGE, ReadError};

use super::CHUNK;
use crate::{CellKind, Decoder, EdgeKind, HeapError, Object, Shape, Slots};

/// Pages that one worker keeps.
const PAGES: u64 = 4 * CHUNK / PAGE;
/// After so many misses in a row in one chunk, all of it is read.
const MISSES: u32 = 3;

pub(super) enum Fault {
    NoObject,
    Undecoded(HeapError),
}

impl From<ReadError> for Fault {
    fn from(error: ReadError) -> Self {
        Self::Undecoded(error.into())
    }
}

/// A direct-mapped cache.
struct Pages<'a> {
    memory: &'a dyn Memory,
    bytes: Vec<u8>,
    numbers: [u64; PAGES as usize],
    /// The chunk of the last miss, and how many came in a row there.
    misses: (u64, u32),
}

impl Pages<'_> {
    /// The bytes from an address in `range` to the end of its page, with zeros past the range.
    #[inline]
    fn rest(&mut self, address: Address, range: &Range<Address>) -> Result<&[u8], ReadError> {
        let number = address.0 / PAGE;
        if self.numbers[(number % PAGES) as usize] != number {
            self.miss(address, range)?;
        }
        Ok(&self.bytes[(address.0 % (PAGES * PAGE)) as usize..((number % PAGES + 1) * PAGE) as usize])
    }

    #[cold]
    fn miss(&mut self, address: Address, range: &Range<Address>) -> Result<(), ReadError> {
        let chunk = address.0 / CHUNK;
        self.misses = (chunk, if self.misses.0 == chunk { self.misses.1.saturating_add(1) } else { 1 });
        if self.misses.1 == MISSES && self.fill(address, CHUNK, range).is_ok() {
            return Ok(());
        }
        self.fill(address, PAGE, range)
    }

    /// Reads the aligned `length` bytes around an address.
    fn fill(&mut self, address: Address, length: u64, range: &Range<Address>) -> Result<(), ReadError> {
        let base = Address(address.0 / length * length);
        let (start, end) = (base.max(range.start), (base + length).min(range.end));
        self.bytes.resize((PAGES * PAGE) as usize, 0);
        let place = (start.0 % (PAGES * PAGE)) as usize;
        let bytes = &mut self.bytes[place..][..(end.0.next_multiple_of(PAGE) - start.0) as usize];
        let (own, past) = bytes.split_at_mut((end - start) as usize);
        past.fill(0);
        let outcome = self.memory.read(start, own);
        for number in start.0 / PAGE..end.0.div_ceil(PAGE) {
            self.numbers[(number % PAGES) as usize] = if outcome.is_ok() { number } else { u64::MAX };
        }
        outcome
    }
}

pub(super) struct Reader<'a, D> {
    decoder: D,
    shape: Shape,
    pages: Pages<'a>,
    /// For a head that lies in two pages.
    head: Vec<u8>,
    slots: Vec<Slots>,
    implicit: Vec<Address>,
}

impl<'a, D: Decoder> Reader<'a, D> {
    pub fn new(memory: &'a dyn Memory, shape: Shape, decoder: D) -> Self {
        let pages = Pages { memory, bytes: Vec::new(), numbers: [u64::MAX; PAGES as usize], misses: (0, 0) };
        Self { decoder, shape, pages, head: Vec::new(), slots: Vec::new(), implicit: Vec::new() }
    }

    /// Parses a cell, and with `references` lists those too.
    #[inline(always)]
    fn parse(&mut self, start: Address, range: &Range<Address>, references: bool) -> Result<Object, Fault> {
        let Self { decoder, shape, pages, head: joined, slots, implicit } = self;
        let mut head = pages.rest(start, range)?;
        if head.len() < shape.head_bytes {
            head.clone_into(joined);
            while joined.len() < shape.head_bytes && range.contains(&(start + joined.len() as u64)) {
                let more = pages.rest(start + joined.len() as u64, range)?;
                joined.extend(more.iter().take(shape.head_bytes - joined.len()));
            }
            joined.resize(shape.head_bytes, 0);
            head = joined;
        }
        let cell = decoder.cell(start, head).map_err(|_| Fault::NoObject)?;
        let (CellKind::Object(type_id), true) = (cell.kind, cell.size.wrapping_sub(1) < range.end - start) else {
            return Err(Fault::NoObject);
        };
        let object = Object { address: start + shape.header_before, size: cell.size, type_id };
        if references {
            slots.clear();
            implicit.clear();
            decoder.slots(&object, head, slots).map_err(Fault::Undecoded)?;
            decoder.implicit_references(&object, head, implicit).map_err(Fault::Undecoded)?;
        }
        Ok(object)
    }

    /// The size of the object whose cell starts in `range` at `start`, if there is one.
    pub fn size(&mut self, start: Address, range: &Range<Address>) -> Option<u64> {
        Some(self.parse(start, range, false).ok()?.size)
    }

    /// Shows `each` where the references of that object lead.
    #[inline]
    pub fn scan(
        &mut self,
        start: Address,
        range: &Range<Address>,
        mut each: impl FnMut(Address, EdgeKind),
    ) -> Result<(), Fault> {
        let object = self.parse(start, range, true)?;
        let Self { decoder, shape, pages, slots, implicit, .. } = self;
        implicit.iter().for_each(|&target| each(target, EdgeKind::Strong));
        let width = u64::from(shape.pointers.width);
        for run in &*slots {
            // The decoder took these numbers from the target: keep them inside the cell.
            let room = object.size.saturating_sub(shape.header_before).saturating_sub(run.offset);
            let mut next = object.address + run.offset;
            let end = next + run.count.min(room >> width.trailing_zeros()) * width;
            let mut follow = |word: u64| {
                let edge = match word {
                    _ if !shape.decodes_slots => shape.pointers.decode(word).map(|target| (target, run.kind)),
                    0 => None,
                    _ => decoder.edge(word, run.kind),
                };
                edge.into_iter().for_each(|(target, kind)| each(target, kind));
            };
            while next < end {
                let bytes = pages.rest(next, range)?;
                let bytes = &bytes[..bytes.len().min((end - next) as usize)];
                match width {
                    4 => bytes.as_chunks().0.iter().for_each(|word| follow(u32::from_le_bytes(*word).into())),
                    _ => bytes.as_chunks().0.iter().for_each(|word| follow(u64::from_le_bytes(*word))),
                }
                next += bytes.len() as u64;
            }
        }
        Ok(())
    }
}
