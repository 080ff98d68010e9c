//! Parsing one group of blocks from end to end, past its slop.
//!
//! Slop is what is left of a closure that was overwritten or shrunk, or the padding before a pinned array. It ends where a
//! sound closure starts: one that has an info table, fits, points only to closures, and is followed by another. A number
//! in the slop may equal an info pointer and pass for that, but the true closure then starts inside the false one. Where
//! two candidates overlap so, a trace of the whole heap decides.
//!
//! The slop of a byte array is worse: it may never have been written, and then holds whole closures of an earlier nursery.
//! So what follows such an array is taken for closures only if it fills the block, and points where old closures may.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tospace_heap::{Cell, CellKind, HeapError};
use tospace_target::{Address, words_in};

use super::blocks::{Blocks, Group, Use};
use crate::layout::info::{HEAD, Info, Kind};
use crate::layout::rts::{BLOCK, WORD, number, untag};
use crate::program::closures::Closures;
use crate::program::types::PINNED;

/// Groups whose starts are kept.
const MOST_KEPT: usize = 4096;

/// What decides between slop and closures.
pub trait Traces {
    /// Whether the roots reach the closure at an address. The first call traces the whole heap.
    fn reaches(&self, address: Address) -> bool;

    /// Whether a closure is at an address in a group that is not walked.
    fn has_traced(&self, address: Address) -> bool;
}

/// Whether closures fill `bytes`, which end a block that is walked, and their pointers are plausible. It reads no more.
pub fn is_filled(closures: &mut Closures, blocks: &Blocks, traces: Option<&dyn Traces>, mut bytes: &[u8]) -> bool {
    while !bytes.is_empty() {
        let parsed = closures.parse(bytes).ok();
        let Some((info, (own, rest))) =
            parsed.and_then(|(info, size)| Some((info, bytes.split_at_checked(size as usize)?)))
        else {
            return false;
        };
        let is_plausible = |slot| {
            let target = untag(number::<8>(own, slot));
            match blocks.in_use(target) {
                Some(group) => !blocks.is_traced(group) || traces.is_none_or(|it| it.has_traced(target)),
                None => is_static(closures, blocks, target),
            }
        };
        if !counted_slots(&info).all(is_plausible) {
            return false;
        }
        let may_leave_slop = info.overwrites() || info.kind == Kind::SmallArray;
        let slop =
            words_in(rest).take_while(|&word| may_leave_slop && !closures.program.image.text.contains(&Address(word)));
        bytes = &rest[slop.count() * WORD as usize..];
    }
    true
}

fn is_static(closures: &mut Closures, blocks: &Blocks, address: Address) -> bool {
    !blocks.range.contains(&address) && closures.is_static(address)
}

/// The offsets of the pointers that an info table alone tells.
fn counted_slots(info: &Info) -> impl Iterator<Item = u64> + use<> {
    let (first, count) = info.payload().map_or((WORD, info.overwrites().into()), |first| (first, info.pointers()));
    (0..count).map(move |index| first + index * WORD)
}

/// The bytes of a group in which closures can start.
pub struct Parser<'a, 'p> {
    closures: &'a mut Closures<'p>,
    blocks: &'a Blocks,
    group: &'a Group,
    bytes: Vec<u8>,
    traces: Option<&'a dyn Traces>,
    /// Whether the rest of the block is known to have no byte array's slop.
    is_filled: bool,
}

impl<'a, 'p> Parser<'a, 'p> {
    /// Without `traces`, the first of two candidates is taken.
    pub fn new(
        closures: &'a mut Closures<'p>,
        blocks: &'a Blocks,
        group: &'a Group,
        traces: Option<&'a dyn Traces>,
    ) -> Result<Self, HeapError> {
        let has_many = matches!(group.usage, Use::Nursery | Use::Small);
        let length = (group.top - group.start).min(if has_many { 256 * BLOCK } else { BLOCK + HEAD as u64 });
        let bytes = closures.program.memory().bytes(group.start, length as usize)?;
        Ok(Self { closures, blocks, group, bytes, traces, is_filled: false })
    }

    /// The cells from one that starts at `from`. They end short of the group's top where it is damaged.
    pub fn cells(&mut self, from: Address) -> Vec<(Address, Cell)> {
        let (Group { top, usage, .. }, mut cells, mut next) = (*self.group, Vec::new(), from);
        let is_pinned = matches!(usage, Use::Pinned | Use::LargePinned);
        // Without traces a group is parsed only to vet some words, so all that is no closure is passed over.
        let is_lenient = self.traces.is_none();
        let mut may_be_slop = is_lenient;
        while next < top {
            let start = match self.closure(next) {
                _ if is_pinned => self.next_array(next),
                Some(_) => next,
                None if may_be_slop => self.slop_end(next),
                None => break,
            };
            if start > next {
                cells.push((next, Cell { size: start - next, kind: CellKind::Filler }));
            }
            let Some((info, size)) = self.closure(start) else { break };
            let is_alone = matches!(usage, Use::Large | Use::LargePinned);
            next = match usage {
                _ if info.overwrites() && !is_alone => self.slop_end(start + size),
                Use::Small if info.kind == Kind::Bytes && !self.blocks.is_traced(self.group) => {
                    self.array_end(start + size)
                }
                _ => start + size,
            };
            let type_id = if is_pinned { PINNED } else { info.type_id };
            cells.push((start, Cell { size: next - start, kind: CellKind::Object(type_id) }));
            if is_alone {
                cells.extend((next < top).then(|| (next, Cell { size: top - next, kind: CellKind::Filler })));
                break;
            }
            may_be_slop = is_lenient || info.shrinks();
        }
        cells
    }

    fn head(&self, start: Address) -> &[u8] {
        self.bytes.get((start - self.group.start) as usize..).unwrap_or_default()
    }

    /// A closure that fits.
    fn closure(&mut self, start: Address) -> Option<(Info, u64)> {
        let head = self.bytes.get((start - self.group.start) as usize..)?;
        self.closures.parse(head).ok().filter(|&(_, size)| start < self.group.top && size <= self.group.top - start)
    }

    fn places(&self, from: Address, until: Address) -> impl Iterator<Item = Address> + use<> {
        (from.0..until.min(self.group.start + self.bytes.len() as u64).0).step_by(WORD as usize).map(Address)
    }

    fn sound(&mut self, start: Address) -> Option<(Info, u64)> {
        let (info, size) = self.closure(start)?;
        for slot in counted_slots(&info) {
            let target = untag(number::<8>(self.head(start), slot));
            (self.blocks.range.contains(&target) || self.closures.is_static(target)).then_some(())?;
        }
        let is_header = |word| self.closures.program.points_to_code(word);
        // In the nursery the next closure may be yet to be written.
        let may_end =
            start + size == self.group.top || info.overwrites() || info.shrinks() || self.group.usage == Use::Nursery;
        (may_end || is_header(number::<8>(self.head(start + size), 0))).then_some((info, size))
    }

    /// Whether a candidate is to give way to one that starts inside it.
    fn is_false(&mut self, start: Address, size: u64, is_rival: impl Fn(&mut Self, Address) -> bool) -> bool {
        let Some(traces) = self.traces else { return false };
        self.places(start + WORD, start + size)
            .any(|rival| is_rival(self, rival) && traces.reaches(rival) && !traces.reaches(start))
    }

    fn slop_end(&mut self, from: Address) -> Address {
        let (mut places, top) = (self.places(from, self.group.top), self.group.top);
        let is_true = |&start: &Address| match self.sound(start) {
            // Arrays and stacks are full of stale closures, and the slop would have to supply their length too.
            Some((info, _)) if matches!(info.kind, Kind::Bytes | Kind::Stack) => true,
            Some((_, size)) => !self.is_false(start, size, |parser, rival| parser.sound(rival).is_some()),
            None => self.is_locked(start),
        };
        places.find(is_true).unwrap_or(top)
    }

    /// Where the next closure starts after a byte array. Up to the next that is alive, there are slop and then garbage.
    fn array_end(&mut self, end: Address) -> Address {
        let rest = self.bytes.get((end - self.group.start) as usize..).unwrap_or_default();
        self.is_filled = self.is_filled || is_filled(self.closures, self.blocks, self.traces, rest);
        let Some(traces) = self.traces.filter(|_| !self.is_filled) else { return end };
        let live = self.places(end, self.group.top).find(|&start| traces.reaches(start)).unwrap_or(self.group.top);
        let mut starts = Starts::default();
        self.places(end, live).find(|&start| self.is_garbage(start..live, traces, &mut starts)).unwrap_or(live)
    }

    /// Whether closures fill a range, and point only to closures.
    fn is_garbage(
        &mut self,
        Range { mut start, end }: Range<Address>,
        traces: &dyn Traces,
        starts: &mut Starts,
    ) -> bool {
        while start < end {
            let Some((info, size)) = self.closure(start).filter(|&(_, size)| size <= end - start) else { return false };
            let (mut slots, head) = (Vec::new(), &self.bytes[(start - self.group.start) as usize..]);
            let is_parsed = self.closures.slots(start, &info, head, &mut slots).is_ok();
            let mut offsets = slots.iter().flat_map(|run| (0..run.count).map(|index| run.offset + index * WORD));
            let is_closure = |offset| {
                let target = untag(number::<8>(head, offset));
                starts.has_closure(self.closures, self.blocks, traces, target)
                    || is_static(self.closures, self.blocks, target)
            };
            if !is_parsed || !offsets.all(is_closure) {
                return false;
            }
            start = match () {
                () if info.shrinks() => end,
                () if info.overwrites() => self.slop_end(start + size),
                () => start + size,
            };
        }
        true
    }

    /// Padding is shorter than the alignment of the array that it is for.
    fn next_array(&mut self, from: Address) -> Address {
        let array = |parser: &mut Self, start| Some(parser.closure(start).filter(|it| it.0.kind == Kind::Bytes)?.1);
        let (mut places, top) = (self.places(from, self.group.top), self.group.top);
        let is_true = |&start: &Address| {
            let could_be_padded = |rival: Address| rival - from < 1 << (rival + 2 * WORD).0.trailing_zeros();
            let is_rival = |parser: &mut Self, rival| could_be_padded(rival) && array(parser, rival).is_some();
            array(self, start).is_some_and(|size| !self.is_false(start, size, is_rival))
        };
        places.find(is_true).unwrap_or(top)
    }

    fn is_locked(&self, start: Address) -> bool {
        number::<8>(self.head(start), 0) == self.closures.program.image.at("stg_WHITEHOLE_info").0
    }
}

/// Tells whether a word that may be stale, or no pointer at all, leads to the start of a closure in the heap.
#[derive(Default)]
pub struct Starts(FxHashMap<Address, Vec<Address>>);

impl Starts {
    /// Whether the walker takes an address for a closure's.
    pub fn has_closure(
        &mut self,
        closures: &mut Closures,
        blocks: &Blocks,
        traces: &dyn Traces,
        address: Address,
    ) -> bool {
        match blocks.group(address) {
            Some(group) if blocks.is_traced(group) => traces.has_traced(address),
            _ => self.contains(closures, blocks, address),
        }
    }

    pub fn contains(&mut self, closures: &mut Closures, blocks: &Blocks, address: Address) -> bool {
        let Some(group) = blocks.in_use(address) else { return false };
        if group.usage == Use::Compact {
            return closures.at(address.0).is_ok_and(|closure| closure.address == address);
        }
        if self.0.len() == MOST_KEPT {
            self.0.clear();
        }
        let starts = self.0.entry(group.start).or_insert_with(|| {
            let cells = Parser::new(closures, blocks, group, None).map(|mut parser| parser.cells(group.start));
            cells
                .into_iter()
                .flatten()
                .filter(|(_, cell)| cell.kind != CellKind::Filler)
                .map(|(start, _)| start)
                .collect()
        });
        starts.binary_search(&address).is_ok()
    }
}
