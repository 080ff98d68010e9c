//! A reused buffer of target bytes, and the cells found in it.

use tospace_protocol::Address;
use tospace_target::{Memory, ReadError};

use crate::{CellKind, Object, Shape};

/// A copy of part of one extent.
pub struct Window {
    pub(super) shape: Shape,
    base: Address,
    /// The first `length` bytes are the target's, or the zeros that stand for what lies past the extent.
    buffer: Vec<u8>,
    length: usize,
    pub(super) extent_end: Address,
}

impl Window {
    pub(super) fn new(shape: Shape) -> Self {
        let nowhere = Address::NULL;
        Self { shape, base: nowhere, buffer: Vec::new(), length: 0, extent_end: nowhere }
    }

    /// Reads up to `length` bytes of the extent that ends at `extent_end`. Keeps what came before an unreadable byte.
    pub(super) fn fill(
        &mut self,
        memory: &dyn Memory,
        base: Address,
        length: u64,
        extent_end: Address,
    ) -> Result<(), ReadError> {
        let length = length.min(extent_end - base) as usize;
        let padded = length + if base + length as u64 == extent_end { self.shape.head_bytes } else { 0 };
        if self.buffer.len() < padded {
            self.buffer.resize(padded, 0);
        }
        self.buffer[length..padded].fill(0);
        let outcome = memory.read(base, &mut self.buffer[..length]);
        self.length = outcome.map_or_else(|error| ((error.address - base) as usize).min(length), |()| padded);
        (self.base, self.extent_end) = (base, extent_end);
        outcome
    }

    /// Whether the head of a cell at `start` is here, as part of the extent that ends at `extent_end`.
    pub(super) fn has_head(&self, start: Address, extent_end: Address) -> bool {
        self.extent_end == extent_end && self.from(start).len() >= self.shape.head_bytes.max(1)
    }

    /// The bytes from `address` on, of which there may be none.
    #[inline]
    pub(super) fn from(&self, address: Address) -> &[u8] {
        self.buffer[..self.length].get((address - self.base) as usize..).unwrap_or_default()
    }
}

/// A cell and its place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    pub start: Address,
    pub size: u64,
    pub kind: CellKind,
}

impl Entry {
    #[inline]
    pub fn end(&self) -> Address {
        self.start + self.size
    }

    /// The object that this cell is, or as a forwarder was.
    #[inline]
    pub fn object(&self, shape: &Shape) -> Option<Object> {
        let (CellKind::Object(type_id) | CellKind::Forwarder(type_id)) = self.kind else { return None };
        Some(Object { address: self.start + shape.header_before, size: self.size, type_id })
    }
}
