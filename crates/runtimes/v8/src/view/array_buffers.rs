//! The backing stores of `ArrayBuffer`s, which lie outside the heap. A `Buffer` is a view of one.

use tospace_heap::{Claim, HeapError, Level, MallocBlocks, Object, OffHeap, TypeId};
use tospace_target::Memory;

use super::View;
use crate::layout::Kind;

pub struct ArrayBuffers<'a>(pub &'a View);

impl OffHeap for ArrayBuffers<'_> {
    fn may_own(&self, type_id: TypeId) -> bool {
        self.0.catalogue.get(type_id).kind == Kind::ArrayBuffer
    }

    /// One that is detached has no store, and neither has that of a small typed array whose elements are in the heap.
    fn claims(&self, buffer: &Object, _: &dyn MallocBlocks, into: &mut Vec<Claim>) -> Result<(), HeapError> {
        let (memory, fields) = (&self.0.snapshot, &self.0.layout.binary.constants.fields);
        let store = memory.pointer(buffer.address + fields.buffer_store)?;
        let bytes = if store.is_null() { 0 } else { memory.u64(buffer.address + fields.buffer_length)? };
        into.push(Claim::new("array buffer", Level::Allocation, store, bytes));
        Ok(())
    }

    fn borrows(&self, object: &Object) -> bool {
        self.0.catalogue.get(object.type_id).kind == Kind::ArrayBufferView
    }
}
