//! Parsing cells.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::{
    BadCell, CHUNK, Cell, CellKind, Decoder, EdgeKind, KNOWN_HEAD, Marks, Object, Slots, TypeId, WalkHints,
};
use tospace_protocol::Address;

use super::chunks::Chunk;
use super::{Parsability, Progress, View};
use crate::Result;
use crate::collectors::bitmap::{Bitmap, Bits};
use crate::layout::classes::{Class, Form};
use crate::layout::fields::Basic;
use crate::layout::{LONGEST_HEAD, Layout, MARKED, WORD, forwarding_pointer};
use crate::vm::uint_in;

const LINES: usize = 1 << 13;
/// No two classes are closer than this power of two, so those that were loaded together do not share a line.
const CLASS_SPACING: u32 = 8;
/// Bytes of the heap whose marks are read at once.
const MARKS_REACH: u64 = 1 << 20;

/// All that the usual cell needs of its class. Its size is `size` plus `element` for each element, rounded down.
#[derive(Clone, Copy, Default)]
struct Line {
    key: u64,
    type_id: TypeId,
    size: u16,
    element: u16,
}

/// What the instances of a class keep alive through no slot.
#[derive(Clone, Copy, Default, PartialEq)]
struct ImplicitReferences {
    /// Its `java.lang.Class`, if it can be unloaded.
    mirror: Option<Address>,
    /// Whether some are class loaders, or stand in for one.
    may_hold_classes: bool,
    has_frames: bool,
}

impl ImplicitReferences {
    fn of(view: &View, class: &Class) -> Result<Self> {
        let (loaders, classes) = (view.loaders()?, &view.heap.classes);
        let is_permanent = loaders.permanent.contains(&class.loader_data);
        let mirror = if is_permanent { None } else { classes.mirror(class.klass)? };
        let (may_hold_classes, has_frames) = (loaders.holder_types.contains(&class.id), class.form == Form::StackChunk);
        Ok(Self { mirror, may_hold_classes, has_frames })
    }
}

/// A class, and its implicit references once they have been asked for.
type CachedClass = (Arc<Class>, Option<ImplicitReferences>);

/// One worker's memory of classes. It lasts as long as a view: between pauses a class can be unloaded, and another
/// loaded at its address.
pub struct Cache {
    lines: Box<[Line; LINES]>,
    by_key: FxHashMap<u64, Option<Arc<Class>>>,
    by_id: Vec<Option<CachedClass>>,
}

impl Default for Cache {
    fn default() -> Self {
        let mut lines = vec![Line::default(); LINES].into_boxed_slice();
        // The key zero belongs in this line, and must not be found there.
        lines[0].key = u64::MAX;
        let lines = lines.try_into().unwrap_or_else(|_| unreachable!("the length is that of the type"));
        Self { lines, by_key: FxHashMap::default(), by_id: Vec::new() }
    }
}

pub struct CellDecoder<'a> {
    view: &'a View,
    layout: Layout,
    line_shift: u32,
    /// Goes back to the view with the decoder.
    cache: Option<Cache>,
    /// The start and length of a range in which every cell has a header that can be trusted.
    trusted: (Address, u64),
    /// Outside that range, the marks that were read last.
    marks: Bits,
    /// What the view's trace has reached. All else is garbage.
    traced: Option<&'a Marks>,
}

impl Drop for CellDecoder<'_> {
    fn drop(&mut self) {
        self.view.caches.lock().extend(self.cache.take());
    }
}

impl<'a> CellDecoder<'a> {
    pub fn new(view: &'a View) -> Self {
        let mut decoder = Self::untraced(view);
        decoder.traced = view.trace.get().map(|trace| &trace.marks);
        decoder
    }

    /// One for the trace itself.
    pub fn untraced(view: &'a View) -> Self {
        let (layout, cache) = (view.heap.classes.layout, view.caches.lock().pop());
        let line_shift = CLASS_SPACING.saturating_sub(layout.klass_shift);

        Self { view, layout, line_shift, cache, trusted: (Address::NULL, 0), marks: Bits::default(), traced: None }
    }

    #[inline]
    fn cache(&mut self) -> &mut Cache {
        self.cache.get_or_insert_default()
    }

    #[inline]
    fn line_index(&self, key: u64) -> usize {
        (key >> self.line_shift) as usize % LINES
    }

    fn line(&mut self, key: u64) -> &mut Line {
        let index = self.line_index(key);
        &mut self.cache().lines[index]
    }

    #[inline]
    fn size(&self, line: &Line, length: u64) -> u64 {
        (u64::from(line.size) + u64::from(line.element) * length) & self.layout.alignment.wrapping_neg()
    }

    fn class(&mut self, key: u64) -> Option<Arc<Class>> {
        let view = self.view;
        self.cache().by_key.entry(key).or_insert_with(|| view.class_at(view.heap.classes.layout.klass(key))).clone()
    }

    #[inline]
    fn class_by_id(&mut self, id: TypeId) -> &mut CachedClass {
        let (view, by_id) = (self.view, &mut self.cache().by_id);
        if by_id.len() <= id.0 as usize {
            by_id.resize(id.0 as usize + 1, None);
        }
        by_id[id.0 as usize].get_or_insert_with(|| (view.heap.classes.by_id(id), None))
    }

    pub fn head_at(&self, address: Address) -> [u8; LONGEST_HEAD] {
        let mut head = [0; LONGEST_HEAD];
        // What is not there stays zero, which is no header.
        let _ = self.view.heap.vm.memory().read(address, &mut head[..self.layout.head_bytes]);
        head
    }

    /// The cell at an address that is said to start one.
    pub fn cell_at(&mut self, address: Address) -> Result<Cell, BadCell> {
        self.cell_with(address, &self.head_at(address))
    }

    /// The same, if its head has been read.
    pub fn cell_with(&mut self, address: Address, head: &[u8; LONGEST_HEAD]) -> Result<Cell, BadCell> {
        if self.traced.is_some() { self.by_header(address, head) } else { self.cell(address, head) }
    }

    /// A cell by its class alone.
    fn by_class(&mut self, head: &[u8]) -> Result<Cell, BadCell> {
        let (key, length) = self.layout.key_and_length(head);
        if let line = *self.line(key)
            && line.key == key
        {
            return Ok(Cell { size: self.size(&line, length), kind: CellKind::Object(line.type_id) });
        }
        let class = self.class(key).ok_or(BadCell::Header)?;
        let size = match class.form {
            Form::Plain | Form::Array(_) => class.size,
            Form::Mirror => uint_in(head, self.layout.mirror_size, 4) * WORD,
            Form::StackChunk => {
                let stack = self.chunk_stack(&class, head).map_err(|_| BadCell::Header)?;
                class.size + stack + (stack / u64::from(self.layout.pointers.width)).div_ceil(64) * WORD
            }
        };
        let element = if let Form::Array(element) = class.form { element.size(&self.layout) as u16 } else { 0 };
        if size < class.size.max(1) {
            return Err(BadCell::Size);
        }
        if let (Form::Plain | Form::Array(_), false) = (class.form, class.is_filler)
            && let Ok(size) = u16::try_from(size + self.layout.alignment - 1)
        {
            *self.line(key) = Line { key, type_id: class.id, size, element };
        }
        let kind = if class.is_filler { CellKind::Filler } else { CellKind::Object(class.id) };
        Ok(Cell { size: self.layout.align(size + u64::from(element) * length), kind })
    }

    /// The bytes of frames in a stack chunk. A bit for each place that could hold a reference follows them.
    fn chunk_stack(&self, class: &Class, head: &[u8]) -> Result<u64> {
        Ok(uint_in(head, self.view.heap.classes.field_offset(class, "size")?, 4) * WORD)
    }

    #[inline(never)]
    fn unusual(&mut self, start: Address, head: &[u8]) -> Result<Cell, BadCell> {
        if start - self.trusted.0 >= self.trusted.1
            && let Some(end) = self.garbage_end(start).map_err(|_| BadCell::Header)?
        {
            return Ok(Cell { size: end - start, kind: CellKind::Garbage });
        }
        self.by_header(start, head)
    }

    fn by_header(&mut self, start: Address, head: &[u8]) -> Result<Cell, BadCell> {
        let mark = uint_in(head, 0, 8);
        if mark & self.layout.impossible_marks != 0 {
            return Err(BadCell::Header);
        }
        match (self.view.parsability, forwarding_pointer(mark)) {
            (Parsability::Marking(_), None) if self.view.marks_in_headers() => {
                Ok(Cell { kind: CellKind::Garbage, ..self.by_class(head)? })
            }
            (Parsability::Marking(Progress::Midway | Progress::Decided), _) | (_, None) => self.by_class(head),
            (_, Some(_)) if self.layout.forwardee(start, mark) == Some(start) => self.by_class(head),
            (_, Some(copy)) if !self.view.heap.reserved.contains(&copy) && self.view.may_have_tool_marks() => {
                self.by_class(head)
            }
            (_, Some(copy)) => self.forwarder(head, copy),
        }
    }

    fn forwarder(&mut self, head: &[u8], copy: Address) -> Result<Cell, BadCell> {
        if !self.view.heap.reserved.contains(&copy) {
            return Err(BadCell::Header);
        }
        let mut head = Cow::Borrowed(head.get(..self.layout.head_bytes).ok_or(BadCell::Header)?);
        if self.layout.compact {
            // The forwarding word took the place of the class.
            head.to_mut()[..8].copy_from_slice(&self.head_at(copy)[..8]);
        }
        let Cell { mut size, kind: CellKind::Object(id) } = self.by_class(&head)? else { return Err(BadCell::Header) };
        if self.class_by_id(id).0.form == Form::Array(Basic::Reference) {
            // A long array is scanned in parts, and the length in one of its copies counts them meanwhile.
            let copy = self.by_class(&self.head_at(copy)).ok().filter(|copy| copy.kind == CellKind::Object(id));
            size = size.max(copy.map_or(0, |copy| copy.size));
        }
        Ok(Cell { size, kind: CellKind::Forwarder(id) })
    }

    /// Where the next object starts, if a bitmap says that none starts at `start`.
    fn garbage_end(&mut self, start: Address) -> Result<Option<Address>> {
        if let Some(traced) = self.traced {
            return Ok(self.next_traced(traced, start).filter(|&end| end != start));
        }
        let Some((bitmap, marked_ranges)) = self.view.marked_ranges()? else {
            self.trusted = (Address::NULL, if self.view.marks_in_headers() { 0 } else { u64::MAX });
            return Ok(None);
        };
        let index = marked_ranges.partition_point(|range| range.end <= start);
        let next = marked_ranges.get(index).cloned().unwrap_or(Address(u64::MAX)..Address(u64::MAX));
        if start < next.start {
            let from = index.checked_sub(1).map_or(Address::NULL, |index| marked_ranges[index].end);
            self.trusted = (from, next.start - from);
            return Ok(None);
        }
        Ok(Some(self.next_mark(bitmap, start..next.end)?).filter(|&end| end != start))
    }

    fn next_traced(&mut self, traced: &Marks, start: Address) -> Option<Address> {
        if !self.marks.range().contains(&start) {
            let chunk = Address(start.0 / CHUNK * CHUNK);
            self.marks = Bits::new(chunk, self.layout.alignment.ilog2(), traced.words_around(start));
        }
        self.marks.next(start).or_else(|| {
            let end = traced.range_at(start)?.end;
            Some(traced.next(start..end).unwrap_or(end))
        })
    }

    fn next_mark(&mut self, bitmap: &Bitmap, mut range: Range<Address>) -> Result<Address> {
        while range.start < range.end {
            if !self.marks.range().contains(&range.start) {
                let part = range.start..range.end.min(range.start + MARKS_REACH);
                self.marks = bitmap.load(self.view.heap.vm.memory(), part)?;
            }
            match self.marks.next(range.start) {
                Some(mark) => return Ok(mark.min(range.end)),
                None => range.start = self.marks.range().end,
            }
        }
        Ok(range.end)
    }
}

impl Decoder for CellDecoder<'_> {
    #[inline]
    fn cell(&mut self, start: Address, head: &[u8]) -> Result<Cell, BadCell> {
        match head.first_chunk().and_then(|head| self.known_object(start, head)) {
            Some((type_id, size)) => Ok(Cell { size, kind: CellKind::Object(type_id) }),
            None => self.unusual(start, head),
        }
    }

    fn bad_field(&mut self, head: &[u8], bad: BadCell) -> Option<(&'static str, Range<u64>)> {
        let (Layout { key_offset, length_offset, .. }, mark) = (self.layout, uint_in(head, 0, 8));
        if mark & self.layout.impossible_marks != 0 || forwarding_pointer(mark).is_some() {
            return None;
        }
        match (bad, self.class(self.layout.key(head)).map(|class| class.form)) {
            (BadCell::Header, None) if !self.layout.compact => Some(("class pointer", key_offset..length_offset)),
            (BadCell::Size, Some(Form::Array(_))) => Some(("length", length_offset..length_offset + 4)),
            _ => None,
        }
    }

    fn forwardee(&mut self, start: Address, head: &[u8]) -> Option<Address> {
        self.layout.forwardee(start, uint_in(head, 0, 8))
    }

    #[inline]
    fn slots(&mut self, object: &Object, head: &[u8], into: &mut Vec<Slots>) -> Result<()> {
        let (classes, layout) = (&self.view.heap.classes, &self.view.heap.classes.layout);
        let class = &self.class_by_id(object.type_id).0;
        let after_fields = |count: u64| {
            let room = object.size.saturating_sub(class.size) >> layout.pointers.width.trailing_zeros();
            Slots::strong(class.size, count.min(room))
        };
        match class.form {
            Form::Array(Basic::Reference) => into.push(after_fields(layout.length(head))),
            Form::Array(_) => {}
            form => {
                let first = into.len();
                into.extend_from_slice(classes.slots(class)?);
                // Once a collection has found the referent unreachable, it sets `next`, and keeps the referent until its
                // finalizer has run. Before that, whatever else refers to the referent is what holds it.
                if class.is_finalizer
                    && classes
                        .decode(uint_in(head, classes.field_offset(class, "next")?, layout.pointers.width.into()))
                        .is_some()
                {
                    let referent = classes.field_offset(class, "referent")?;
                    into[first..].iter_mut().filter(|it| it.offset == referent).for_each(|it| it.kind = EdgeKind::Soft);
                } else if form == Form::Mirror {
                    into.push(after_fields(uint_in(head, layout.mirror_references, 4)));
                } else if form == Form::StackChunk {
                    Chunk::new(self.view, object, head)?.add_slots(into)?;
                }
            }
        }
        Ok(())
    }

    #[inline]
    fn edge(&mut self, word: u64, kind: EdgeKind) -> Option<(Address, EdgeKind)> {
        let target = self.view.heap.classes.decode(word)?;
        // The collector clears a reference some time after it has found the referent dead.
        (kind == EdgeKind::Strong || self.traced.is_none_or(|traced| traced.contains(target))).then_some((target, kind))
    }

    #[inline]
    fn implicit_references(&mut self, object: &Object, head: &[u8], into: &mut Vec<Address>) -> Result<()> {
        let known = self.cache.as_ref().and_then(|cache| cache.by_id.get(object.type_id.0 as usize)?.as_ref()?.1);
        if known == Some(ImplicitReferences::default()) {
            Ok(())
        } else {
            self.add_implicit_references(object, head, into)
        }
    }
}

impl WalkHints for CellDecoder<'_> {
    #[inline(always)]
    fn known_object(&self, start: Address, head: &[u8; KNOWN_HEAD]) -> Option<(TypeId, u64)> {
        let (mark, (key, length)) = (uint_in(head, 0, 8), self.layout.key_and_length(head));
        let line = &self.cache.as_ref()?.lines[self.line_index(key)];
        if line.key != key || mark.wrapping_add(1) & MARKED == 0 || mark & self.layout.impossible_marks != 0 {
            return None;
        }
        if start - self.trusted.0 >= self.trusted.1 && !self.marks.has(start) {
            return None;
        }
        Some((line.type_id, self.size(line, length)))
    }

    fn cell_before(&self, address: Address) -> Option<Address> {
        self.view.cell_before(address)
    }

    fn convincing_run(&self) -> usize {
        // A compact header has fewer bits that must be right.
        if self.layout.compact { 3 } else { 1 }
    }

    fn has_fixed_slots(&mut self, type_id: TypeId) -> bool {
        let class = &self.class_by_id(type_id).0;
        !class.is_finalizer && !matches!(class.form, Form::Array(Basic::Reference) | Form::Mirror | Form::StackChunk)
    }
}

impl CellDecoder<'_> {
    #[inline(never)]
    fn add_implicit_references(&mut self, object: &Object, head: &[u8], into: &mut Vec<Address>) -> Result<()> {
        let view = self.view;
        let (class, known) = self.class_by_id(object.type_id);
        let implicit = match known {
            Some(implicit) => *implicit,
            None => *known.insert(ImplicitReferences::of(view, class)?),
        };
        into.extend(implicit.mirror);
        if implicit.may_hold_classes {
            into.extend(view.loaders()?.held_by(object.address));
        }
        if implicit.has_frames {
            let is_object = |guess| self.cell_at(guess).is_ok_and(|cell| matches!(cell.kind, CellKind::Object(_)));
            Chunk::new(view, object, head)?.add_held(is_object, into)?;
        }
        Ok(())
    }
}
