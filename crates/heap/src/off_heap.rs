//! What a runtime's libraries mean for memory outside the heap: that a buffer or a stream owns some.

use std::ops::Range;

use tospace_protocol::Address;

use crate::{HeapError, Object, TypeId};

/// Reads objects as their library does. It has caches and no lock.
pub trait OffHeap {
    /// Whether [`claims`](Self::claims) is to be asked about the instances of a type. It is asked about every type.
    fn may_own(&self, type_id: TypeId) -> bool;

    /// Appends the native memory that an object owns: none, once it has been closed or released.
    fn claims(&self, object: &Object, malloc: &dyn MallocBlocks, into: &mut Vec<Claim>) -> Result<(), HeapError>;

    /// True if an address in this object is no sign that it owns what is there, as it is a view or outlives the memory.
    fn borrows(&self, _object: &Object) -> bool {
        false
    }
}

/// Native memory that an object owns.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Claim {
    /// What the memory is, such as `direct buffer`.
    pub kind: &'static str,
    pub range: Range<Address>,
    pub level: Level,
    /// Bytes of the range that it keeps and does not use. Of two that share a range, the one with fewer owns it.
    pub unused: u64,
    /// Bytes that go with the range, at addresses that were not looked for.
    pub elsewhere: u64,
}

impl Claim {
    pub fn new(kind: &'static str, level: Level, start: Address, bytes: u64) -> Self {
        Self { kind, range: start..start + bytes, level, unused: 0, elsewhere: 0 }
    }
}

/// Where claims overlap, a byte belongs to the one whose level comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Level {
    /// Taken from a pool or from another object, until it is released.
    Part,
    /// What an allocator hands out parts of. One that is unreachable has given its memory back.
    Pool,
    Allocation,
    /// A mapping of a file, whose pages the kernel can drop.
    File,
}

/// The blocks of the native allocators, at the moment of the view. The first question costs a walk of their heaps.
pub trait MallocBlocks: Sync {
    /// What the program may use of the block around an address, if that is in use.
    fn in_use_at(&self, address: Address) -> Option<Range<Address>>;

    /// True once that walk has been made.
    fn is_walked(&self) -> bool;

    /// Ranges that hold all the blocks.
    fn heaps(&self) -> Vec<Range<Address>>;

    /// Why some blocks, or all, are missing.
    fn reasons(&self) -> Vec<String>;

    /// The block that an object is known to point to.
    fn expect_block(&self, address: Address) -> Result<Range<Address>, HeapError> {
        self.in_use_at(address).ok_or_else(|| match self.reasons().into_iter().next() {
            Some(reason) => HeapError::Unsupported(reason),
            None => {
                HeapError::Damaged { address, what: "an object owns a malloc block here, and none is in use".into() }
            }
        })
    }
}
