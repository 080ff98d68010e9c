//! The heap as the engine's walker reads it, made from the records as it is read.
//!
//! A cell has the address and the size of its object. Its first word holds its type and its size in words. Its
//! references follow, and all else is zero: primitives are read from the file itself.

use tospace_heap::{BadCell, Cell, CellKind, Decoder, EdgeKind, Encoding, HeapError, Object, Slots, TypeId, WalkHints};
use tospace_java::Basic;
use tospace_protocol::Address;
use tospace_target::{Memory, ReadError};

use crate::classes::{Form, Static};
use crate::heap::Heap;
use crate::index::Run;
use crate::records::uint;

/// They take in `Reference.next`.
pub const HEAD_BYTES: usize = 64;
const FINALIZER: &str = "java.lang.ref.Finalizer";

/// The part of the image that is being read.
struct Piece<'a> {
    start: u64,
    bytes: &'a mut [u8],
}

impl Piece<'_> {
    #[inline(always)]
    fn put<const N: usize>(&mut self, address: u64, word: u64) {
        let (word, at) = (word.to_le_bytes(), address.wrapping_sub(self.start) as usize);
        match self.bytes.get_mut(at..).and_then(|rest| rest.first_chunk_mut::<N>()) {
            Some(place) => place.copy_from_slice(&word[..N]),
            None => self.put_part(at, &word[..N]),
        }
    }

    #[cold]
    fn put_part(&mut self, at: usize, word: &[u8]) {
        for (index, &byte) in word.iter().enumerate() {
            self.bytes.get_mut(at.wrapping_add(index)).into_iter().for_each(|place| *place = byte);
        }
    }

    #[inline(always)]
    fn put_header(&mut self, address: u64, type_id: TypeId, size: u64) {
        self.put::<8>(address, u64::from(type_id.0) << 40 | (size / 8));
    }

    fn end(&self) -> u64 {
        self.start.saturating_add(self.bytes.len() as u64)
    }
}

impl Heap {
    /// What a slot holds for an id. One that leads outside the heap may become null.
    #[inline(always)]
    fn slot<const WIDTH: usize>(&self, id: &[u8]) -> u64 {
        self.encode::<WIDTH>(uint(id))
    }

    #[inline(always)]
    fn encode<const WIDTH: usize>(&self, id: u64) -> u64 {
        let (address, Encoding { base, shift, .. }) = (self.index.address(id).0, self.pointers);
        if WIDTH == 8 {
            address
        } else {
            u32::try_from(address.wrapping_sub(base).rotate_right(shift.into())).unwrap_or(0).into()
        }
    }

    /// The references that a `java.lang.Class` holds: those that its cell has room for, and the rest.
    fn class_references(&self, type_id: TypeId, size: u64) -> (&[Static], &[Static]) {
        let (statics, width) = (&self.schema.classes[type_id].statics, self.schema.layout.reference);
        let references = &statics[..statics.partition_point(|field| field.basic == Basic::Reference)];
        references.split_at(references.partition_point(|field| field.offset + width <= size))
    }

    fn fill<const WIDTH: usize>(&self, piece: &mut Piece) {
        let end = piece.end();
        for run in self.index.runs_from(Address(piece.start)).iter().take_while(|run| run.start < end) {
            if run.objects > 0 {
                self.fill_run::<WIDTH>(run, piece);
                continue;
            }
            piece.put_header(run.start, self.schema.classes.mirror, run.end - run.start);
            for field in self.class_references(run.last, run.end - run.start).0 {
                piece.put::<WIDTH>(run.start + field.offset, self.encode::<WIDTH>(field.bits));
            }
        }
    }

    #[inline(always)]
    fn fill_run<const WIDTH: usize>(&self, run: &Run, piece: &mut Piece) {
        let (id_size, first_slot) = (self.outline.id_size, self.schema.layout.first_slot());
        for (object, class, record) in self.objects_in(run) {
            let address = object.address.0;
            piece.put_header(address, object.type_id, object.size);
            if class.form == Form::Array(Basic::Reference) {
                let start = address + class.size;
                let first = piece.start.saturating_sub(start) / WIDTH as u64;
                let end = piece.end().saturating_sub(start).div_ceil(WIDTH as u64);
                for (id, index) in record.data.chunks_exact(id_size).skip(first as usize).zip(first..end) {
                    piece.put::<WIDTH>(start + index * WIDTH as u64, self.slot::<WIDTH>(id));
                }
                continue;
            }
            for (&at, index) in class.references.iter().zip(0..) {
                let Some(id) = record.data.get(at as usize..at as usize + id_size) else { break };
                piece.put::<WIDTH>(address + first_slot + index * WIDTH as u64, self.slot::<WIDTH>(id));
            }
        }
    }
}

impl Memory for Heap {
    fn read(&self, address: Address, into: &mut [u8]) -> Result<(), ReadError> {
        into.fill(0);
        let piece = &mut Piece { start: address.0, bytes: into };
        if self.pointers.width == 4 {
            self.fill::<4>(piece)
        } else {
            self.fill::<8>(piece)
        }
        Ok(())
    }
}

pub struct ImageDecoder<'a>(pub &'a Heap);

impl ImageDecoder<'_> {
    #[inline(always)]
    fn header(&self, head: &[u8]) -> Option<(TypeId, u64)> {
        let word = u64::from_le_bytes(*head.first_chunk()?);
        let (type_id, size) = (TypeId((word >> 40) as u32), (word & ((1 << 40) - 1)) * 8);
        ((type_id.0 as usize) < self.0.unloadable.len() && size > 0).then_some((type_id, size))
    }
}

impl Decoder for ImageDecoder<'_> {
    #[inline]
    fn cell(&mut self, _: Address, head: &[u8]) -> Result<Cell, BadCell> {
        self.header(head).map(|(type_id, size)| Cell { size, kind: CellKind::Object(type_id) }).ok_or(BadCell::Header)
    }

    fn forwardee(&mut self, _: Address, _: &[u8]) -> Option<Address> {
        None
    }

    fn slots(&mut self, object: &Object, head: &[u8], into: &mut Vec<Slots>) -> Result<(), HeapError> {
        let (schema, width) = (&*self.0.schema, self.0.schema.layout.reference);
        let (class, first) = (&schema.classes[object.type_id], into.len());
        match class.form {
            Form::Array(Basic::Reference) => {
                into.push(Slots::strong(class.size, object.size.saturating_sub(class.size) / width))
            }
            Form::Array(_) => {}
            _ if object.type_id == schema.classes.mirror => {
                into.push(Slots::strong(schema.layout.first_slot(), object.size / width));
            }
            _ => into.extend_from_slice(&class.slots),
        }
        // Once a collection has found the referent unreachable, it sets `next`, and keeps the referent until its
        // finalizer has run.
        if *class.name == *FINALIZER
            && let Some((next, referent)) = class.member("next").zip(class.member("referent"))
            && head.get(next.offset as usize..(next.offset + width) as usize).is_some_and(|slot| uint(slot) != 0)
        {
            into[first..].iter_mut().filter(|it| it.offset == referent.offset).for_each(|it| it.kind = EdgeKind::Soft);
        }
        Ok(())
    }

    #[inline]
    fn implicit_references(&mut self, object: &Object, _: &[u8], into: &mut Vec<Address>) -> Result<(), HeapError> {
        let (heap, index) = (self.0, object.type_id.0 as usize);
        into.extend(heap.unloadable[index]);
        if heap.is_loader[index] {
            into.extend(heap.defined.get(&object.address).into_iter().flatten());
        }
        if object.type_id == heap.schema.classes.mirror
            && let Some(&class) = heap.schema.mirrored.get(&object.address)
        {
            let addresses = heap.class_references(class, object.size).1.iter().map(|it| heap.index.address(it.bits));
            into.extend(addresses.filter(|address| !address.is_null()));
        }
        Ok(())
    }
}

impl WalkHints for ImageDecoder<'_> {
    fn has_fixed_slots(&mut self, type_id: TypeId) -> bool {
        let (classes, class) = (&self.0.schema.classes, &self.0.schema.classes[type_id]);
        type_id != classes.mirror && class.form != Form::Array(Basic::Reference) && *class.name != *FINALIZER
    }

    fn cell_before(&self, address: Address) -> Option<Address> {
        self.0.index.runs_from(address).first().map(|run| Address(run.start))
    }
}
