//! The loops over a window that are compiled into each decoder.
//!
//! A cell's start is known only when the last one's size is, so a plain loop spends its time waiting for two loads.
//! Here a block of the window is cut into lanes that advance in step. As with tasks, a lane starts at a guess, and
//! counts only if the lane before it ends there.

use std::ops::Range;

use tospace_protocol::Address;

use super::{Entry, Window};
use crate::{BadCell, Cell, CellKind, Decoder, HeapError, KNOWN_HEAD, WalkHints};

const LANES: usize = 4;
const LANE_BYTES: usize = if cfg!(test) { 128 } else { 8192 };
const BLOCK: usize = LANES * LANE_BYTES;
const LANE_CELLS: usize = LANE_BYTES / 16;
/// How far a lane looks for its first cell.
const LANE_SEARCH: usize = LANE_BYTES / 16;
/// Entries in a batch: few enough to stay in the cache.
pub(super) const BATCH: usize = LANES * LANE_CELLS;

/// How far a scan got.
pub struct Scanned {
    pub(super) count: usize,
    /// Where the next cell starts.
    pub(super) next: Address,
    /// What is wrong with the bytes at `next`, if that is what ended the scan.
    pub(super) bad: Option<BadCell>,
}

#[inline]
pub(super) fn scan_cells<D: Decoder + WalkHints>(
    decoder: &mut D,
    window: &Window,
    from: Address,
    until: Address,
    into: &mut [Entry],
) -> Scanned {
    let bytes = window.from(from);
    let stop = (bytes.len() + 1).saturating_sub(window.shape.head_bytes.max(1)).min((until - from) as usize);
    let block = Block { bytes, from, room: window.extent_end - from, alignment: window.shape.alignment as usize };
    let lanes = bytes.first_chunk().filter(|_| stop >= BLOCK).map(|bytes| Lanes { bytes, from });
    let starts = lanes.and_then(|lanes| lanes.starts(decoder, block.alignment));
    let (Some(lanes), Some(starts), Some(into)) = (lanes, starts, into.first_chunk_mut()) else {
        return block.scan(decoder, 0..stop, into);
    };
    let ends = std::array::from_fn(|lane| starts.get(lane + 1).copied().unwrap_or(BLOCK));
    let (mut reached, mut rounds) = lanes.scan_in_step(decoder, starts, ends, into);
    // Only a lane's last cell can reach past the extent. The plain loop says what is wrong with it.
    if reached.iter().any(|&offset| offset as u64 > block.room) {
        (reached, rounds) = (starts, 0);
    }
    let mut scanned = Scanned { count: 0, next: from, bad: None };
    for lane in 0..LANES {
        if scanned.next != from + starts[lane] as u64 || scanned.bad.is_some() {
            break;
        }
        into.copy_within(lane * LANE_CELLS..lane * LANE_CELLS + rounds, scanned.count);
        let count = scanned.count + rounds;
        scanned = block.scan(decoder, reached[lane]..ends[lane], &mut into[count..(lane + 1) * LANE_CELLS]);
        scanned.count += count;
    }
    scanned
}

/// The bytes that the lanes share. Their fixed length spares the loop its bounds checks.
#[derive(Clone, Copy)]
struct Lanes<'a> {
    bytes: &'a [u8; BLOCK + KNOWN_HEAD],
    from: Address,
}

impl Lanes<'_> {
    #[inline(always)]
    fn known<D: Decoder + WalkHints>(self, decoder: &D, offset: usize) -> Option<Entry> {
        let start = self.from + offset as u64;
        let (type_id, size) = decoder.known_object(start, self.bytes[offset % BLOCK..].first_chunk()?)?;
        Some(Entry { start, size, kind: CellKind::Object(type_id) })
    }

    #[inline]
    fn starts<D: Decoder + WalkHints>(self, decoder: &D, alignment: usize) -> Option<[usize; LANES]> {
        let mut starts = [0; LANES];
        for (lane, start) in starts.iter_mut().enumerate() {
            // The first lane's start is no guess. Trying it first soon rules out a decoder that knows no cell.
            let reach = if lane == 0 { 1 } else { LANE_SEARCH };
            let mut offsets = (lane * LANE_BYTES..lane * LANE_BYTES + reach).step_by(alignment);
            *start = offsets.find(|&offset| self.known(decoder, offset).is_some())?;
        }
        Some(starts)
    }

    /// Advances all lanes until one of them ends or meets a cell that is not known. Gives where each got to, and how
    /// many cells each has.
    #[inline(never)]
    fn scan_in_step<D: Decoder + WalkHints>(
        self,
        decoder: &D,
        mut offsets: [usize; LANES],
        ends: [usize; LANES],
        into: &mut [Entry; BATCH],
    ) -> ([usize; LANES], usize) {
        for round in 0..LANE_CELLS {
            for lane in 0..LANES {
                let entry = if offsets[lane] < ends[lane] { self.known(decoder, offsets[lane]) } else { None };
                let Some(entry) = entry else {
                    (0..lane).for_each(|done| offsets[done] -= into[done * LANE_CELLS + round].size as usize);
                    return (offsets, round);
                };
                into[lane * LANE_CELLS + round] = entry;
                offsets[lane] += entry.size as usize;
            }
        }
        (offsets, LANE_CELLS)
    }
}

/// A window's bytes from the start of a cell. Offsets count from there.
#[derive(Clone, Copy)]
struct Block<'a> {
    bytes: &'a [u8],
    from: Address,
    /// Bytes to the extent's end.
    room: u64,
    alignment: usize,
}

impl Block<'_> {
    #[inline]
    fn fits(&self, offset: usize, cell: &Cell) -> bool {
        cell.size.wrapping_sub(1) < self.room - offset as u64 && cell.size & (self.alignment as u64 - 1) == 0
    }

    /// Parses the cells that start in a range, as far as `into` has room.
    #[inline(never)]
    fn scan<D: Decoder + WalkHints>(self, decoder: &mut D, range: Range<usize>, into: &mut [Entry]) -> Scanned {
        let (mut offset, mut count, mut bad) = (range.start, 0, None);
        while offset < range.end && count < into.len() {
            let start = self.from + offset as u64;
            match decoder.cell(start, &self.bytes[offset..]) {
                Ok(cell) if self.fits(offset, &cell) => {
                    into[count] = Entry { start, size: cell.size, kind: cell.kind };
                    offset += cell.size as usize;
                    count += 1;
                }
                outcome => {
                    bad = Some(outcome.err().unwrap_or(BadCell::Size));
                    break;
                }
            }
        }
        Scanned { count, next: self.from + offset as u64, bad }
    }
}

#[inline]
pub(super) fn scan_implicit<D: Decoder>(
    decoder: &mut D,
    window: &Window,
    entries: &[Entry],
    into: &mut Vec<(usize, Address)>,
) -> Result<(), HeapError> {
    let (mut found, mut outcome) = (Vec::new(), Ok(()));
    for (index, entry) in entries.iter().enumerate() {
        if let (CellKind::Object(_), Some(object)) = (entry.kind, entry.object(&window.shape)) {
            if let Err(error) = decoder.implicit_references(&object, window.from(entry.start), &mut found) {
                outcome = outcome.and(Err(error));
            }
            if !found.is_empty() {
                into.extend(found.drain(..).map(|address| (index, address)));
            }
        }
    }
    outcome
}
