//! The objects of a heap that cannot be walked, because its cells have no header or because anything may lie between them.
//!
//! A trace from the roots notes, for each cell that it reaches, the tag of the pointer that led there. With that table
//! a decoder can go through the heap in order. It takes a byte for each unit of alignment.

use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tospace_heap::{
    BadCell, CHUNK, Cell, CellKind, Decoder, EdgeKind, HeapError, HeapView, Object, Parse, Shape, Slots, TraceRoots,
    TypeId, WalkHints, holding, trace,
};
use tospace_protocol::Completeness;
use tospace_target::Address;

use super::decoder::Cells;
use super::{View, roots};
use crate::description::Tag;

/// In place of a tag, where no cell that was reached starts.
const NO_CELL: u8 = 0;
/// The units that are searched for the cell before an address.
const LOOK_BACK: usize = 64 << 10;

/// Numbers the places where a cell could start.
struct Units {
    /// Each extent, and the number of its first unit.
    extents: Vec<(Range<Address>, usize)>,
    shift: u32,
    count: usize,
}

pub(crate) struct Reached {
    units: Units,
    tags: Vec<u8>,
    /// If it is complete, all else is garbage.
    pub completeness: Completeness,
}

impl Units {
    fn of(view: &View) -> Self {
        let (shift, mut count) = (view.shape().alignment.trailing_zeros(), 0);
        let number = |range: Range<Address>| {
            let first = count;
            count += (range.end - range.start).div_ceil(1 << shift) as usize;
            (range, first)
        };
        let parsed = view.surveyed.iter().filter(|extent| !matches!(extent.parse, Parse::Unknown(_)));
        let extents = parsed.map(|extent| extent.range.clone()).map(number).collect();
        Self { extents, shift, count }
    }

    /// The unit that holds an address, and the extent that does.
    #[inline]
    fn around(&self, address: Address) -> Option<(usize, &(Range<Address>, usize))> {
        let extent @ (range, first) = match &self.extents[..] {
            [only] => Some(only).filter(|(range, _)| range.contains(&address)),
            extents => holding(extents, address, |(range, _)| range),
        }?;
        Some((first + ((address - range.start) >> self.shift) as usize, extent))
    }

    #[inline]
    fn at(&self, start: Address) -> Option<usize> {
        let (unit, (range, _)) = self.around(start)?;
        ((start - range.start).trailing_zeros() >= self.shift).then_some(unit)
    }

    /// The extents, with those that share a chunk of the trace as one.
    fn joined(&self) -> Vec<Range<Address>> {
        let runs = self.extents.chunk_by(|(one, _), (next, _)| (one.end.0 - 1) / CHUNK == next.start.0 / CHUNK);
        runs.map(|run| run[0].0.start..run[run.len() - 1].0.end).collect()
    }
}

impl Reached {
    /// Roots that cannot be listed become a gap.
    pub fn trace(view: &View) -> Self {
        let (units, before) = (Units::of(view), view.shape().header_before);
        let listed = if units.extents.is_empty() { Ok(roots::Listed::none()) } else { roots::listed(view, true) };
        let roots::Listed { set, tags: root_tags } = listed.unwrap_or_else(|error| {
            let mut listed = roots::Listed::none();
            listed.set.completeness.lack(format_args!("objects are found from the roots, and {error}"));
            listed
        });
        let tags = Vec::from_iter(std::iter::repeat_with(AtomicU8::default).take(units.count));
        let (guesses, mut roots) = (Mutex::default(), TraceRoots::default());
        let tracer = || Tracer { cells: view.cells(), view, units: &units, tags: &tags, guesses: &guesses, before };
        let first = tracer();
        for (root, tag) in set.roots.iter().zip(root_tags) {
            let is_certain = !root.conservative && !root.weak;
            if first.note(root.address, tag, is_certain) {
                if is_certain { &mut roots.certain } else { &mut roots.uncertain }.push(root.address);
            }
        }
        let has_guesses = !roots.uncertain.is_empty();
        let traced =
            trace(view.memory(), Shape { decodes_slots: true, ..view.shape() }, &units.joined(), roots, tracer);

        let (mut tags, guesses) = (Vec::from_iter(tags.into_iter().map(AtomicU8::into_inner)), guesses.into_inner());
        if has_guesses || !guesses.is_empty() {
            for (start, Tag(tag)) in guesses {
                units.at(start).filter(|&unit| tags[unit] == NO_CELL).into_iter().for_each(|unit| tags[unit] = tag);
            }
            // What a guess led to counts only if the trace kept it.
            for (range, first) in &units.extents {
                let starts = (range.start.0..range.end.0).step_by(1 << units.shift).map(Address);
                let noted = tags[*first..].iter_mut().zip(starts).filter(|(tag, _)| **tag != NO_CELL);
                noted.filter(|&(_, start)| !traced.marks.contains(start)).for_each(|(tag, _)| *tag = NO_CELL);
            }
        }
        let mut completeness = set.completeness.and(traced.completeness);
        if !units.extents.is_empty() && view.surveyed.len() > units.extents.len() {
            completeness.lack("objects are found by tracing, which cannot pass through a space that cannot be parsed");
        }
        Self { units, tags, completeness }
    }

    #[inline]
    pub fn tag_at(&self, start: Address) -> Option<Tag> {
        Some(self.tags[self.units.at(start)?]).filter(|&tag| tag != NO_CELL).map(Tag)
    }

    /// The bytes from a place where no cell starts to the next where one does, or to the extent's end.
    fn gap_at(&self, start: Address) -> Option<u64> {
        let (unit, (range, _)) = self.units.around(start)?;
        let rest = &self.tags[unit..][..(range.end - start).div_ceil(1 << self.units.shift) as usize];
        let next = rest.iter().skip(1).position(|&tag| tag != NO_CELL);
        Some(next.map_or(range.end - start, |units| (units as u64 + 1) << self.units.shift))
    }
}

/// The decoder of the trace, which notes the tag of each pointer before the trace comes to its cell.
struct Tracer<'a> {
    cells: Cells<'a>,
    view: &'a View,
    units: &'a Units,
    tags: &'a [AtomicU8],
    /// By cell, the tags of conservative and weak pointers. They count only where no other pointer leads.
    guesses: &'a Mutex<FxHashMap<Address, Tag>>,
    before: u64,
}

impl Tracer<'_> {
    /// False if no cell can be there.
    #[inline]
    fn note(&self, object: Address, tag: Tag, is_certain: bool) -> bool {
        let Some(unit) = self.units.at(object - self.before) else { return false };
        if self.tags[unit].load(Relaxed) == NO_CELL {
            match is_certain {
                true => self.tags[unit].store(tag.0, Relaxed),
                false => drop(self.guesses.lock().entry(object - self.before).or_insert(tag)),
            }
        }
        true
    }

    /// A pointer that leads to no cell is kept unless it is rightly foreign, so that a guess which has one fails.
    #[inline]
    fn follow(&self, (object, tag): (Address, Tag), is_certain: bool) -> Option<Address> {
        let is_foreign = || self.view.description.pointers.foreign && self.view.areas.at(object).is_none();
        (self.note(object, tag, is_certain) || !is_foreign()).then_some(object)
    }
}

impl Decoder for Tracer<'_> {
    #[inline]
    fn cell(&mut self, start: Address, head: &[u8]) -> Result<Cell, BadCell> {
        self.cells.tag = match self.tags[self.units.at(start).ok_or(BadCell::Header)?].load(Relaxed) {
            NO_CELL => *self.guesses.lock().get(&start).ok_or(BadCell::Header)?,
            tag => Tag(tag),
        };
        self.cells.cell(start, head)
    }

    fn forwardee(&mut self, start: Address, head: &[u8]) -> Option<Address> {
        self.cells.forwardee(start, head)
    }

    /// The trace asks for the slots of the cell that it has just parsed.
    #[inline]
    fn slots(&mut self, object: &Object, head: &[u8], into: &mut Vec<Slots>) -> Result<(), HeapError> {
        self.cells.slots(object, head, into)
    }

    #[inline]
    fn edge(&mut self, word: u64, kind: EdgeKind) -> Option<(Address, EdgeKind)> {
        let pointer = self.cells.decode(word)?;
        Some((self.follow(pointer, kind == EdgeKind::Strong)?, kind))
    }

    #[inline]
    fn implicit_references(&mut self, object: &Object, head: &[u8], into: &mut Vec<Address>) -> Result<(), HeapError> {
        if self.view.description.objects.has_external {
            into.extend(self.cells.external(object, head)?.into_iter().filter_map(|it| self.follow(it, true)));
        }
        Ok(())
    }
}

/// The decoder of walks, after the trace.
pub(crate) struct ReachedCells<'a> {
    pub cells: Cells<'a>,
    pub reached: &'a Reached,
    pub view: &'a View,
}

impl ReachedCells<'_> {
    fn turn_to(&mut self, object: &Object) {
        let start = object.address - self.view.description.objects.header_before;
        self.cells.tag = self.reached.tag_at(start).unwrap_or(Tag::SOLE);
    }

    /// Whether a pointer with this tag would make another thing of the cell that it leads to.
    #[cold]
    fn disagrees(&mut self, start: Address, tags: [Tag; 2]) -> bool {
        let mut head = self.view.memory().bytes_up_to(start, self.view.shape().head_bytes);
        head.resize(self.view.shape().head_bytes, 0);
        let [one, other] = tags.map(|tag| {
            self.cells.tag = tag;
            self.cells.cell(start, &head)
        });
        one != other
    }
}

impl Decoder for ReachedCells<'_> {
    #[inline]
    fn cell(&mut self, start: Address, head: &[u8]) -> Result<Cell, BadCell> {
        let Some(tag) = self.reached.tag_at(start) else {
            let size = self.reached.completeness.is_complete().then(|| self.reached.gap_at(start)).flatten();
            return size.map(|size| Cell { size, kind: CellKind::Garbage }).ok_or(BadCell::Unsupported);
        };
        self.cells.tag = tag;
        self.cells.cell(start, head)
    }

    fn forwardee(&mut self, start: Address, head: &[u8]) -> Option<Address> {
        self.cells.forwardee(start, head)
    }

    #[inline]
    fn slots(&mut self, object: &Object, head: &[u8], into: &mut Vec<Slots>) -> Result<(), HeapError> {
        self.turn_to(object);
        self.cells.slots(object, head, into)
    }

    /// A pointer with the wrong tag leads to no object, so its word is given as it is.
    #[inline]
    fn edge(&mut self, word: u64, kind: EdgeKind) -> Option<(Address, EdgeKind)> {
        let (objects, (object, tag)) = (&self.view.description.objects, self.cells.decode(word)?);
        let start = object - objects.header_before;
        let other = self.reached.tag_at(start).filter(|&known| objects.by_tag && known != tag);
        Some((
            if other.is_some_and(|known| self.disagrees(start, [known, tag])) { Address(word) } else { object },
            kind,
        ))
    }

    #[inline]
    fn implicit_references(&mut self, object: &Object, head: &[u8], into: &mut Vec<Address>) -> Result<(), HeapError> {
        if self.view.description.objects.has_external {
            self.turn_to(object);
        }
        self.cells.implicit_references(object, head, into)
    }
}

impl WalkHints for ReachedCells<'_> {
    fn has_fixed_slots(&mut self, type_id: TypeId) -> bool {
        self.cells.has_fixed_slots(type_id)
    }

    fn cell_before(&self, address: Address) -> Option<Address> {
        let Reached { units, tags, .. } = self.reached;
        let (unit, (range, first)) = units.around(address)?;
        let back = tags[*first..=unit].iter().rev().take(LOOK_BACK).position(|&tag| tag != NO_CELL)?;
        Some(range.start + (((unit - back - first) as u64) << units.shift))
    }

    /// The table knows where each cell starts.
    fn convincing_run(&self) -> usize {
        1
    }
}
