//! The cells that the walker sees.

use std::ops::Range;

use tospace_heap::{
    BadCell, Cell, CellKind, Decoder, EdgeKind, HeapError, KNOWN_HEAD, Object, Slots, TypeId, WalkHints,
};
use tospace_target::Address;

use super::View;
use crate::heap::blocks::{Group, Use};
use crate::heap::cells::{Parser, Starts, is_filled};
use crate::heap::reach::Heap;
use crate::layout::info::Kind;
use crate::layout::rts::{BLOCK, WORD, forwardee, number, untag};
use crate::program::closures::Closures;
use crate::program::types::PINNED;

const KNOWN: usize = 1024;

/// The header of closures that all have one size, and leave no slop.
#[derive(Clone, Copy)]
struct Known {
    header: u64,
    size: u32,
    type_id: TypeId,
}

pub struct Cells<'a> {
    view: &'a View,
    heap: Heap<'a>,
    /// [`Blocks::walked`](crate::heap::blocks::Blocks::walked), and the address of its first block.
    walked: (&'a [u16], Address),
    known: Box<[Known; KNOWN]>,
    closures: Closures<'a>,
    starts: Starts,
    /// What the last parse of a group found.
    parsed: Vec<(Address, Cell)>,
    /// The end of a block that was last found to have no byte array's slop.
    filled: Range<Address>,
}

fn filler(size: u64) -> Cell {
    Cell { size, kind: CellKind::Filler }
}

impl<'a> Cells<'a> {
    pub fn new(view: &'a View, heap: Heap<'a>) -> Self {
        Self {
            view,
            heap,
            walked: (&heap.blocks.walked, heap.blocks.range.start),
            // No block has room for it.
            known: Box::new([Known { header: 0, size: u32::MAX, type_id: PINNED }; KNOWN]),
            closures: Closures::new(heap.program),
            starts: Starts::default(),
            parsed: Vec::new(),
            filled: Range::default(),
        }
    }

    /// The bytes in use in the block around an address, if it is one of small closures that is walked, or 0.
    #[inline(always)]
    fn used(&self, start: Address) -> u64 {
        self.walked.0.get(((start - self.walked.1) / BLOCK) as usize).map_or(0, |&used| used.into())
    }

    #[inline(always)]
    fn known(&self, start: Address, header: u64) -> Option<(TypeId, u64)> {
        let known = &self.known[(header / WORD) as usize % KNOWN];
        let size = u64::from(known.size);
        (known.header == header && start.0 % BLOCK + size <= self.used(start)).then_some((known.type_id, size))
    }

    #[inline(never)]
    fn unknown(&mut self, start: Address, head: &[u8]) -> Result<Cell, BadCell> {
        let group = self.heap.blocks.group(start).ok_or(BadCell::Header)?;
        if start >= group.top {
            return Ok(filler(group.end - start));
        }
        if self.heap.blocks.is_traced(group) {
            let marks = &self.view.traced(self.heap).marks;
            return match marks.next(start..group.top).unwrap_or(group.top) - start {
                0 => self.closure(group, start, head),
                size => Ok(Cell { size, kind: CellKind::Garbage }),
            };
        }
        let (outcome, info) = (self.closure(group, start, head), self.closures.info(number::<8>(head, 0)));
        match (outcome, info) {
            _ if group.usage != Use::Small => self.parse(group, group.start, start, outcome),
            (Ok(_), Some(info)) if info.overwrites() => self.parse(group, start, start, outcome),
            (Ok(Cell { size, .. }), Some(info))
                if info.kind == Kind::Bytes
                    && !self.is_filled(group, start + size, &head[head.len().min(size as usize)..]) =>
            {
                self.parse(group, start, start, outcome)
            }
            (Ok(Cell { size, .. }), Some(info)) if info.payload().is_some() => {
                let known = Known { header: info.address.0, size: size as u32, type_id: info.type_id };
                self.known[(known.header / WORD) as usize % KNOWN] = known;
                outcome
            }
            (Ok(_), _) => outcome,
            (Err(_), _) => self.parse(group, group.start, start, outcome),
        }
    }

    /// Whether `bytes` show that closures fill a block from some address on.
    fn is_filled(&mut self, group: &Group, from: Address, bytes: &[u8]) -> bool {
        let is_known = self.filled.contains(&from) || from == group.top;
        let is_filled = |rest| is_filled(&mut self.closures, self.heap.blocks, Some(self.view), rest);
        if !is_known && bytes.get(..(group.top - from) as usize).is_some_and(is_filled) {
            self.filled = from..group.top;
        }
        is_known || self.filled.contains(&from)
    }

    /// The closure or forwarder that starts with `head`.
    fn closure(&mut self, group: &Group, start: Address, head: &[u8]) -> Result<Cell, BadCell> {
        // Where the heap is walked, such a word is a pointer with the tag 1, in the slop of an array.
        let is_copy = |&copy: &Address| self.heap.blocks.is_traced(group) && self.heap.blocks.in_use(copy).is_some();
        let copy = forwardee(number::<8>(head, 0)).filter(is_copy);
        let copy = copy.map(|copy| self.closures.at(copy.0).map_err(|_| BadCell::Header)).transpose()?;
        let (info, size) = self.closures.parse(copy.as_ref().map_or(head, |copy| &copy.head))?;
        let is_pinned = matches!(group.usage, Use::Pinned | Use::LargePinned) && info.kind == Kind::Bytes;
        let type_id = if is_pinned { PINNED } else { info.type_id };
        let kind = if copy.is_some() { CellKind::Forwarder(type_id) } else { CellKind::Object(type_id) };
        if size <= group.top - start { Ok(Cell { size, kind }) } else { Err(BadCell::Size) }
    }

    /// The cell at `start` in a parse of its group that begins at `from`, which alone tells slop from damage.
    fn parse(
        &mut self,
        group: &Group,
        from: Address,
        start: Address,
        alone: Result<Cell, BadCell>,
    ) -> Result<Cell, BadCell> {
        let find = |cells: &[(Address, Cell)]| Some(cells[cells.binary_search_by_key(&start, |it| it.0).ok()?].1);
        if let Some(cell) = find(&self.parsed) {
            return Ok(cell);
        }
        let parser = Parser::new(&mut self.closures, self.heap.blocks, group, Some(self.view));
        self.parsed = parser.map_err(|_| BadCell::Unsupported)?.cells(from);
        find(&self.parsed).ok_or(alone.err().unwrap_or(BadCell::Header))
    }
}

impl Decoder for Cells<'_> {
    #[inline]
    fn cell(&mut self, start: Address, head: &[u8]) -> Result<Cell, BadCell> {
        match self.known(start, number::<8>(head, 0)) {
            Some((type_id, size)) => Ok(Cell { size, kind: CellKind::Object(type_id) }),
            None => self.unknown(start, head),
        }
    }

    fn forwardee(&mut self, _start: Address, head: &[u8]) -> Option<Address> {
        forwardee(number::<8>(head, 0))
    }

    /// What only a scanned word leads to may itself be stale, so its pointers count only where they lead to a closure.
    #[inline]
    fn slots(&mut self, object: &Object, head: &[u8], into: &mut Vec<Slots>) -> Result<(), HeapError> {
        let Self { view, heap, closures, starts, .. } = self;
        let (start, Some(info)) = (object.address, closures.info(number::<8>(head, 0))) else { return Ok(()) };
        let is_traced = || heap.blocks.group(start).is_some_and(|group| heap.blocks.is_traced(group));
        let is_uncertain = || is_traced() && view.traced(*heap).uncertain.binary_search(&start).is_ok();
        let is_doubtful = !heap.gc_state.mutators.is_empty() && (heap.is_being_written(start, &info) || is_uncertain());
        let is_closure = |closures: &mut Closures, target| starts.has_closure(closures, heap.blocks, *view, target);
        heap.slots(closures, (start, &info, head), is_doubtful, is_closure, into)
    }

    /// A static closure is no object. The CAFs that it leads to are roots.
    #[inline]
    fn edge(&mut self, word: u64, kind: EdgeKind) -> Option<(Address, EdgeKind)> {
        let target = untag(word);
        (self.heap.blocks.range.contains(&target) || !self.closures.is_static(target)).then_some((target, kind))
    }

    #[inline]
    fn implicit_references(&mut self, object: &Object, _head: &[u8], into: &mut Vec<Address>) -> Result<(), HeapError> {
        into.extend(self.heap.roots.kept_by_key.get(&object.address).into_iter().flatten());
        Ok(())
    }
}

impl WalkHints for Cells<'_> {
    #[inline(always)]
    fn known_object(&self, start: Address, head: &[u8; KNOWN_HEAD]) -> Option<(TypeId, u64)> {
        self.known(start, number::<8>(head, 0))
    }

    fn has_fixed_slots(&mut self, type_id: TypeId) -> bool {
        self.heap.gc_state.mutators.is_empty() && self.heap.program.types.info(type_id).payload().is_some()
    }

    fn cell_before(&self, address: Address) -> Option<Address> {
        Some(self.heap.blocks.group(address)?.start)
    }
}

/// For a heap that cannot be read, and so has no extents.
pub struct NoCells;

impl Decoder for NoCells {
    fn cell(&mut self, _start: Address, _head: &[u8]) -> Result<Cell, BadCell> {
        Err(BadCell::Unsupported)
    }

    fn forwardee(&mut self, _start: Address, _head: &[u8]) -> Option<Address> {
        None
    }

    fn slots(&mut self, _object: &Object, _head: &[u8], _into: &mut Vec<Slots>) -> Result<(), HeapError> {
        Ok(())
    }
}

impl WalkHints for NoCells {}
