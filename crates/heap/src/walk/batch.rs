//! What a visitor is shown: some neighbouring cells, and their pointers and bytes on request.

use std::ops::Range;

use tospace_protocol::Address;
use tospace_target::{Memory, ReadError};

use super::{Entry, WINDOW, Window};
use crate::{Decoder, Extent, Object, Shape, Slots};

/// Cells that follow each other in one extent. There is at least one.
pub struct Batch<'a> {
    pub extent: &'a Extent,
    pub entries: &'a [Entry],
    pub(super) memory: &'a dyn Memory,
    pub(super) decoder: &'a mut dyn Decoder,
    pub(super) window: &'a Window,
    pub(super) scratch: &'a mut Scratch,
}

/// A slot that holds neither null nor an immediate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pointer {
    pub slot: Address,
    pub value: Address,
    pub weak: bool,
}

/// Buffers that a worker's batches share.
pub(super) struct Scratch {
    /// For the part of a cell that lies past the window.
    spill: Window,
    slots: Vec<Slots>,
    ends: Vec<usize>,
}

impl Scratch {
    pub(super) fn new(shape: Shape) -> Self {
        Self { spill: Window::new(shape), slots: Vec::new(), ends: Vec::new() }
    }
}

impl Batch<'_> {
    pub fn shape(&self) -> Shape {
        self.window.shape
    }

    /// Where one of this batch's forwarders leads.
    pub fn forwardee(&mut self, entry: &Entry) -> Option<Address> {
        self.decoder.forwardee(entry.start, self.window.from(entry.start))
    }

    /// Replaces `into` with what this batch's objects keep alive through no slot, each with its entry's index.
    pub fn implied(&mut self, into: &mut Vec<(usize, Address)>) {
        into.clear();
        self.decoder.scan_implied(self.window, self.entries, into);
    }

    /// Shows `each` a range of one of this batch's cells, piece by piece.
    pub fn bytes(&mut self, range: Range<Address>, mut each: impl FnMut(Address, &[u8])) -> Result<(), ReadError> {
        match self.window.from(range.start).get(..(range.end - range.start) as usize) {
            Some(bytes) => {
                each(range.start, bytes);
                Ok(())
            }
            None => spill(self.memory, &mut self.scratch.spill, range, each),
        }
    }

    /// Shows `each` every pointer of every object, in the order of the entries, with its entry's index.
    /// Only the last entry can fail to be read.
    #[inline]
    pub fn pointers(&mut self, mut each: impl FnMut(usize, &Object, Pointer)) -> Result<(), ReadError> {
        match self.window.shape.pointers.width {
            4 => self.pointers_of::<4>(&mut each),
            _ => self.pointers_of::<8>(&mut each),
        }
    }

    #[inline]
    fn pointers_of<const WIDTH: usize>(
        &mut self,
        each: &mut impl FnMut(usize, &Object, Pointer),
    ) -> Result<(), ReadError> {
        let (window, shape) = (self.window, self.window.shape);
        let Scratch { spill: spilled, slots, ends } = self.scratch;
        slots.clear();
        ends.clear();
        self.decoder.scan_slots(window, self.entries, slots, ends);
        let mut first = 0;
        for (index, (entry, &end)) in self.entries.iter().zip(ends.iter()).enumerate() {
            for run in &slots[std::mem::replace(&mut first, end)..end] {
                let Some(object) = entry.object(&shape) else { break };
                // The decoder took these numbers from the target: keep them inside the cell.
                let room = entry.size.saturating_sub(shape.header_before).saturating_sub(run.offset);
                let length = run.count.min(room / WIDTH as u64) * WIDTH as u64;
                let start = object.address + run.offset;
                let mut decode = |start: Address, bytes: &[u8]| {
                    for (place, slot) in bytes.as_chunks::<WIDTH>().0.iter().enumerate() {
                        let mut word = [0; 8];
                        word[..WIDTH].copy_from_slice(slot);
                        if let Some(value) = shape.pointers.decode(u64::from_le_bytes(word)) {
                            let slot = start + (place * WIDTH) as u64;
                            each(index, &object, Pointer { slot, value, weak: run.weak });
                        }
                    }
                };
                match window.from(start).get(..length as usize) {
                    Some(bytes) => decode(start, bytes),
                    None => spill(self.memory, spilled, start..start + length, &mut decode)?,
                }
            }
        }
        Ok(())
    }
}

#[cold]
fn spill(
    memory: &dyn Memory,
    buffer: &mut Window,
    range: Range<Address>,
    mut each: impl FnMut(Address, &[u8]),
) -> Result<(), ReadError> {
    for start in (range.start.0..range.end.0).step_by(WINDOW as usize).map(Address) {
        let length = WINDOW.min(range.end - start);
        buffer.fill(memory, start, length, range.end)?;
        each(start, &buffer.from(start)[..length as usize]);
    }
    Ok(())
}
