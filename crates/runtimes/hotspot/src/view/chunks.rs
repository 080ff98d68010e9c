//! Stack chunks: the objects in which virtual threads keep their frames.

use std::ops::Range;

use tospace_heap::{Object, Slots};
use tospace_java::{Objects, Reader};
use tospace_protocol::Address;

use super::View;
use crate::Result;
use crate::collectors::bitmap::Bitmap;
use crate::frames::{Activation, ChunkFrames, ChunkSlot};
use crate::layout::WORD;
use crate::vm::uint_in;

/// Bounds the chain of one thread's chunks.
const MOST_CHUNKS: usize = 1 << 12;
/// The flag of a chunk whose references a collection has listed in a bitmap.
const HAS_BITMAP: u64 = 1 << 4;

impl View {
    /// A virtual thread's chunks, innermost first.
    pub fn chunks_of(&self, java: &Reader<impl Objects>, thread: Address) -> Vec<Object> {
        let follow = |object: &Object, field| java.follow(object, field).ok().flatten();
        let tail = java.objects.object_at(thread).and_then(|thread| follow(&follow(&thread, "cont")?, "tail"));
        std::iter::successors(tail, |chunk| follow(chunk, "parent")).take(MOST_CHUNKS).collect()
    }
}

pub struct Chunk<'a> {
    view: &'a View,
    address: Address,
    /// The used part of its stack. The innermost frame's frame pointer lies below that frame, and may be a reference.
    used: Range<Address>,
    /// From the innermost frame to the end of the outermost, if the JVM records the latter.
    frames: Option<Range<Address>>,
    bitmap: Option<Bitmap>,
    /// That of its frames, which ZGC keeps in place of the bitmap.
    colour: u64,
}

impl<'a> Chunk<'a> {
    pub fn new(view: &'a View, chunk: &Object, head: &[u8]) -> Result<Self> {
        let (classes, class) = (&view.heap.classes, view.heap.classes.by_id(chunk.type_id));
        let field = |name, width| classes.field_offset(&class, name).map(|at| uint_in(head, at, width));
        let (start, room) = (chunk.address + class.size, chunk.size.saturating_sub(class.size));
        let place = |name| field(name, 4).map(|words| start + room.min(words * WORD));
        let (sp, end) = (place("sp")?, place("size")?);
        let bitmap = Bitmap { covers: start, shift: classes.layout.pointers.width.ilog2(), words: end };
        Ok(Self {
            view,
            address: chunk.address,
            used: (sp - 2 * WORD).max(start).min(end)..end,
            // At first the JVM recorded the size of the outermost frame's arguments instead.
            frames: place("bottom")
                .or_else(|_| place("argsize").map(|it| end - (it - start)))
                .ok()
                .map(|bottom| sp..bottom),
            colour: if classes.barrier().is_some() { classes.vm.memory().u64(end)? } else { 0 },
            bitmap: (field("flags", 1)? & HAS_BITMAP != 0).then_some(bitmap),
        })
    }

    /// None if some frame has no map.
    pub fn frames(&self) -> Option<ChunkFrames> {
        self.view.frames().ok()?.in_chunk(self.frames.clone()?)
    }

    /// Innermost first. None if they cannot all be read.
    pub fn activations(&self) -> Option<Vec<Activation>> {
        let found = self.view.frames().ok()?.chunk_activations(self.frames.clone()?, self.bitmap.is_some())?;
        Some(found.into_iter().map(|(activation, _)| Activation { colour: self.colour, ..activation }).collect())
    }

    /// The references in its frames, once it has a bitmap.
    pub fn add_slots(&self, into: &mut Vec<Slots>) -> Result<()> {
        if let Some(bitmap) = &self.bitmap {
            let bits = bitmap.load(self.view.heap.vm.memory(), self.used.clone())?;
            let slots = bits.iter(self.used.start).take_while(|&slot| slot < self.used.end);
            into.extend(slots.map(|slot| Slots::strong(slot - self.address, 1)));
        }
        Ok(())
    }

    /// What its frames hold before it has a bitmap, when their slots differ in width. A word that no map covers counts
    /// if `is_object` says so.
    pub fn add_held(&self, mut is_object: impl FnMut(Address) -> bool, into: &mut Vec<Address>) -> Result<()> {
        if self.bitmap.is_some() {
            return Ok(());
        }
        let (heap, layout) = (&self.view.heap, &self.view.heap.classes.layout);
        let bytes = heap.vm.memory().bytes(self.used.start, (self.used.end - self.used.start) as usize)?;
        let wide = |slot: Address| Address(uint_in(&bytes, slot - self.used.start, 8));
        let narrow =
            |slot: Address| layout.pointers.decode(uint_in(&bytes, slot - self.used.start, 4)).unwrap_or_default();
        let mut add = |word: Address, is_exact: bool| {
            let address = heap.classes.in_frame(word, self.colour);
            let is_possible = heap.reserved.contains(&address) && address.0.is_multiple_of(layout.alignment);
            into.extend((is_possible && (is_exact || is_object(address))).then_some(address));
        };
        match self.frames() {
            Some(frames) => frames.slots.into_iter().for_each(|slot| match slot {
                ChunkSlot::Wide(slot) => add(wide(slot), true),
                ChunkSlot::Narrow(slot) => add(narrow(slot), true),
                ChunkSlot::Conservative(slot) => add(wide(slot), false),
            }),
            None => (self.used.start.0..self.used.end.0).step_by(WORD as usize).map(Address).for_each(|slot| {
                [wide(slot), narrow(slot), narrow(slot + 4)].into_iter().for_each(|guess| add(guess, false));
            }),
        }
        Ok(())
    }
}
