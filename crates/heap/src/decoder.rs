//! The layout of a runtime's objects: their headers, sizes and references.

use std::ops::Range;

use tospace_protocol::Address;

use crate::HeapError;

/// A small number for a type, dense from 0, which a scheme never reuses for another type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TypeId(pub u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Object {
    pub address: Address,
    /// Of the whole cell.
    pub size: u64,
    pub type_id: TypeId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cell {
    pub size: u64,
    pub kind: CellKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CellKind {
    Object(TypeId),
    /// The old copy of a moved object; [`Decoder::forwardee`] says where it went. An object that forwards to itself,
    /// or that is yet to be moved, is an `Object`.
    Forwarder(TypeId),
    /// Padding or a free block.
    Filler,
    /// An object that the collector has found dead and not yet swept. Its fields mean nothing.
    Garbage,
}

/// Bytes that are no cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BadCell {
    Header,
    Size,
    /// No damage: a thread of the collector has taken the header for a moment.
    Busy,
    /// No proof of damage: the header is sound, and the decoder cannot work out the size.
    Unsupported,
}

/// What a reference does for the object that it leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EdgeKind {
    Strong,
    /// It keeps its target alive for now: until memory runs short, or until the target's finalizer has run.
    Soft,
    Weak,
    /// It keeps its target alive while all its keys are. They are in `keys` weak slots of the same object, of which the
    /// first lies `first_key` slots on from this one. A key that is no object of the heap counts as alive.
    Ephemeron {
        first_key: i32,
        keys: u32,
    },
}

/// Pointer slots that follow each other in an object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slots {
    /// From the object's address.
    pub offset: u64,
    pub count: u64,
    pub kind: EdgeKind,
}

impl Slots {
    #[inline]
    pub fn strong(offset: u64, count: u64) -> Self {
        Self { offset, count, kind: EdgeKind::Strong }
    }
}

/// Parses cells. `head` is the target's bytes from the cell's start: [`Shape::head_bytes`](crate::Shape::head_bytes) of
/// them at least, with zeros past the extent's end. They are untrusted, and may not be a cell at all. A decoder may read
/// the target on a miss in its caches, but should remember a failure too.
///
/// A decoder never hides a failure. The walker takes what was appended before it, and gives the answer a gap.
///
/// The walker's loop is compiled into each implementation, so mark `cell` `#[inline]` and keep its usual path short.
pub trait Decoder {
    fn cell(&mut self, start: Address, head: &[u8]) -> Result<Cell, BadCell>;

    /// The name and the bytes, eight at most, of the part of `head` that makes it no cell, unless that is its first word.
    fn bad_field(&mut self, _head: &[u8], _bad: BadCell) -> Option<(&'static str, Range<u64>)> {
        None
    }

    /// The address of the copy that a forwarder's cell leads to.
    fn forwardee(&mut self, start: Address, head: &[u8]) -> Option<Address>;

    /// Appends an object's pointer slots.
    fn slots(&mut self, object: &Object, head: &[u8], into: &mut Vec<Slots>) -> Result<(), HeapError>;

    /// Where the word in a slot leads, and how; `None` for an immediate. `kind` is the slot's own.
    /// Asked only under [`Shape::decodes_slots`](crate::Shape::decodes_slots).
    fn edge(&mut self, word: u64, kind: EdgeKind) -> Option<(Address, EdgeKind)> {
        Some((Address(word), kind))
    }

    /// Appends the objects that this one keeps alive through no slot, as an instance may its class.
    fn implicit_references(
        &mut self,
        _object: &Object,
        _head: &[u8],
        _into: &mut Vec<Address>,
    ) -> Result<(), HeapError> {
        Ok(())
    }

    /// Whether a pointer may rightly lead to `pointer`, inside `object`.
    fn allows_interior(&mut self, _object: &Object, _pointer: Address) -> bool {
        false
    }
}
