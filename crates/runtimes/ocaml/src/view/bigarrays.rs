//! The data of bigarrays, which lies outside the heap.

use tospace_heap::{Claim, HeapError, HeapView, Level, MallocBlocks, Object, OffHeap, TypeId, Types};
use tospace_target::Address;

use super::View;
use crate::layout::block::WORD;

/// Bytes in an element, by `caml_ba_kind`.
const ELEMENT_SIZES: [u64; 14] = [4, 8, 1, 1, 2, 2, 4, 8, 8, 8, 8, 16, 1, 2];
const MOST_DIMENSIONS: u64 = 16;
/// Flags of `caml_ba_managed`. With neither, the data is some C code's.
const MANAGED: u64 = 0x200;
const MAPPED_FILE: u64 = 0x400;

pub struct Bigarrays<'a>(pub &'a View);

impl OffHeap for Bigarrays<'_> {
    /// A mapped file has other operations, which may have the older identifier.
    fn may_own(&self, type_id: TypeId) -> bool {
        matches!(&*self.0.program.types.name(type_id), "custom _bigarr02" | "custom _bigarray")
    }

    /// A `caml_ba_array` follows the pointer to the operations. Arrays that share data have one proxy, and each of them
    /// keeps all of it.
    fn claims(&self, array: &Object, malloc: &dyn MallocBlocks, into: &mut Vec<Claim>) -> Result<(), HeapError> {
        let memory = self.0.memory();
        let damaged = || HeapError::Damaged { address: array.address, what: "this is no bigarray".into() };
        let fields = memory.words(array.address, (array.size / WORD - 1).min(5 + MOST_DIMENSIONS) as usize)?;
        let &[_, data, dimensions, flags, proxy, ref lengths @ ..] = &fields[..] else { return Err(damaged()) };
        let element = *ELEMENT_SIZES.get(flags as u8 as usize).ok_or_else(damaged)?;
        let lengths = lengths.get(..dimensions as usize).ok_or_else(damaged)?;
        let used = lengths.iter().try_fold(element, |bytes, &length| bytes.checked_mul(length)).ok_or_else(damaged)?;
        let mut claim = match flags & (MANAGED | MAPPED_FILE) {
            MANAGED => Claim::new("bigarray", Level::Allocation, Address(data), used),
            MAPPED_FILE => Claim::new("mapped file", Level::File, Address(data), used),
            _ => return Ok(()),
        };
        if proxy != 0 {
            let (start, mapped) = (memory.pointer(Address(proxy) + WORD)?, memory.u64(Address(proxy) + 2 * WORD)?);
            claim.range =
                if claim.level == Level::File { start..start + mapped } else { malloc.expect_block(start)? };
            claim.unused = (claim.range.end - claim.range.start).saturating_sub(used);
        }
        into.push(claim);
        Ok(())
    }
}
