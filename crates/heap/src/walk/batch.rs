//! What a visitor is shown: some neighbouring cells, and their pointers and bytes on request.

use std::ops::Range;

use tospace_protocol::{Address, Completeness};
use tospace_target::{Memory, ReadError};

use super::{Cause, Entry, Unparsed, WINDOW, Window};
use crate::{CellKind, EdgeKind, Extent, HeapError, Object, Scanner, Shape, Slots};

/// In place of the mask of a type that has not been met.
const UNASKED: u64 = 1 << 63;
/// In place of the mask of a type whose slots vary, are not strong, or lie too far in.
const NO_MASK: u64 = u64::MAX;

/// Cells that follow each other in one extent. There is at least one.
pub struct Batch<'a> {
    pub extent: &'a Extent,
    pub entries: &'a [Entry],
    pub(super) memory: &'a dyn Memory,
    pub(super) decoder: &'a mut dyn Scanner,
    pub(super) window: &'a Window,
    pub(super) scratch: &'a mut Scratch,
    /// Gets what could not be read or decoded, so that no visitor can leave it out of its answer.
    pub(super) completeness: &'a mut Completeness,
}

/// A slot that holds neither null nor an immediate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pointer {
    pub slot: Address,
    pub value: Address,
    pub kind: EdgeKind,
}

/// Buffers that a worker's batches share.
pub(super) struct Scratch {
    /// For the part of a cell that lies past the window.
    spill: Window,
    slots: Vec<Slots>,
    /// By type, a bit for each strong slot from the object's address on.
    masks: Vec<u64>,
}

impl Scratch {
    pub(super) fn new(shape: Shape) -> Self {
        Self { spill: Window::new(shape), slots: Vec::new(), masks: Vec::new() }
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

    /// The address of each forwarder, with that of its copy.
    pub fn forwarders(&mut self) -> impl Iterator<Item = (Address, Address)> {
        let forwarders = self.entries.iter().filter(|entry| matches!(entry.kind, CellKind::Forwarder(_)));
        forwarders.filter_map(|entry| Some((entry.start + self.shape().header_before, self.forwardee(entry)?)))
    }

    /// Replaces `into` with what this batch's objects keep alive through no slot, each with its entry's index.
    pub fn implicit_references(&mut self, into: &mut Vec<(usize, Address)>) {
        into.clear();
        if let Err(error) = self.decoder.scan_implicit(self.window, self.entries, into) {
            undecoded(self.completeness, &error);
        }
    }

    /// Shows `each` a range of one of this batch's cells, piece by piece.
    pub fn bytes(&mut self, range: Range<Address>, mut each: impl FnMut(Address, &[u8])) -> Result<(), ReadError> {
        let mut next = range.start;
        while next < range.end {
            let bytes = piece(self.memory, self.window, &mut self.scratch.spill, next..range.end)?;
            each(next, bytes);
            next += bytes.len() as u64;
        }
        Ok(())
    }

    /// Shows `each` every pointer of every object, in the order of the entries, with its entry's index.
    /// Those that cannot be read or decoded become a gap of the walk.
    #[inline]
    pub fn pointers(&mut self, mut each: impl FnMut(usize, &Object, Pointer)) {
        let outcome = match (self.window.shape.pointers.width, self.window.shape.decodes_slots) {
            (4, false) => self.pointers_of::<4, false>(&mut each),
            (_, false) => self.pointers_of::<8, false>(&mut each),
            (4, true) => self.pointers_of::<4, true>(&mut each),
            (_, true) => self.pointers_of::<8, true>(&mut each),
        };
        // Only the last entry can reach past the window.
        if let (Err(error), Some(last)) = (outcome, self.entries.last()) {
            self.completeness.add(Unparsed { range: error.address..last.end(), cause: Cause::Unreadable }.gap());
        }
    }

    #[inline]
    fn pointers_of<const WIDTH: usize, const BY_DECODER: bool>(
        &mut self,
        each: &mut impl FnMut(usize, &Object, Pointer),
    ) -> Result<(), ReadError> {
        let (window, shape, to_decode) = (self.window, self.window.shape, self.decoder.bits_to_decode());
        let edge = |decoder: &mut dyn Scanner, slot: &[u8; WIDTH], kind| {
            let mut word = [0; 8];
            word[..WIDTH].copy_from_slice(slot);
            match u64::from_le_bytes(word) {
                word if !BY_DECODER || word & to_decode == 0 => Some((shape.pointers.decode(word)?, kind)),
                word => decoder.edge(word, kind),
            }
        };
        let Scratch { spill: spilled, slots, masks } = self.scratch;
        for (index, entry) in self.entries.iter().enumerate() {
            let CellKind::Object(type_id) = entry.kind else { continue };
            let object = Object { address: entry.start + shape.header_before, size: entry.size, type_id };
            let mut mask = masks.get(type_id.0 as usize).copied().unwrap_or(UNASKED);
            if mask < UNASKED
                && let Some(words) = window.from(object.address).as_chunks::<WIDTH>().0.first_chunk::<64>()
            {
                while mask != 0 {
                    let place = mask.trailing_zeros() as usize;
                    mask &= mask - 1;
                    if let Some((value, kind)) = edge(self.decoder, &words[place], EdgeKind::Strong) {
                        each(index, &object, Pointer { slot: object.address + (place * WIDTH) as u64, value, kind });
                    }
                }
                continue;
            }
            slots.clear();
            match self.decoder.slots(&object, window.from(entry.start), slots) {
                Err(error) => undecoded(self.completeness, &error),
                Ok(()) if mask == UNASKED => learn(masks, self.decoder, &object, slots, &shape),
                Ok(()) => {}
            }
            for run in &*slots {
                // The decoder took these numbers from the target: keep them inside the cell.
                let room = entry.size.saturating_sub(shape.header_before).saturating_sub(run.offset);
                let start = object.address + run.offset;
                let (mut next, end) = (start, start + run.count.min(room / WIDTH as u64) * WIDTH as u64);
                while next < end {
                    let words = piece(self.memory, window, spilled, next..end)?.as_chunks::<WIDTH>().0;
                    for word in words {
                        if let Some((value, kind)) = edge(self.decoder, word, run.kind) {
                            each(index, &object, Pointer { slot: next, value, kind });
                        }
                        next += WIDTH as u64;
                    }
                }
            }
        }
        Ok(())
    }
}

#[cold]
fn undecoded(completeness: &mut Completeness, error: &HeapError) {
    completeness.lack(format_args!("the references of some objects were not followed: {error}"));
}

#[cold]
fn learn(masks: &mut Vec<u64>, decoder: &mut dyn Scanner, object: &Object, slots: &[Slots], shape: &Shape) {
    let width = u64::from(shape.pointers.width);
    let places = (object.size.saturating_sub(shape.header_before) / width).min(UNASKED.ilog2().into());
    let bits = |run: &Slots| {
        let fits = run.offset.is_multiple_of(width) && (run.offset / width).saturating_add(run.count) <= places;
        (fits && run.kind == EdgeKind::Strong).then(|| ((1 << run.count) - 1) << (run.offset / width))
    };
    let mask = slots.iter().try_fold(0, |mask, run| Some(mask | bits(run)?));
    let index = object.type_id.0 as usize;
    masks.resize(masks.len().max(index + 1), UNASKED);
    masks[index] = mask.filter(|_| decoder.has_fixed_slots(object.type_id)).unwrap_or(NO_MASK);
}

/// The bytes of a range, or of its first part if it is not in the window and is longer than one.
#[inline]
fn piece<'a>(
    memory: &dyn Memory,
    window: &'a Window,
    spill: &'a mut Window,
    range: Range<Address>,
) -> Result<&'a [u8], ReadError> {
    if let Some(bytes) = window.from(range.start).get(..(range.end - range.start) as usize) {
        return Ok(bytes);
    }
    let length = WINDOW.min(range.end - range.start);
    spill.fill(memory, range.start, length, range.end)?;
    Ok(&spill.from(range.start)[..length as usize])
}
