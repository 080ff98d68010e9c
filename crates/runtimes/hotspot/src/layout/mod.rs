//! Object headers and references, as this JVM's flags have laid them out.

pub mod barrier;
pub mod classes;
pub mod fields;

use tospace_heap::{Encoding, Shape};
use tospace_protocol::Address;

use crate::vm::{Vm, uint_in};
use crate::{Result, damaged};

pub const WORD: u64 = 8;
/// The low bits of a mark word. Both are set in an object that a collection has marked or forwarded.
pub const MARKED: u64 = 3;
/// Where the class begins in a compact header.
const COMPACT_CLASS_SHIFT: u32 = 42;
/// Enough for the header of any object, and for the fields that give the size of a class or a stack chunk.
const USUAL_HEAD: usize = 64;
/// Up to JDK 14, the size of a class comes after all of its references.
pub const LONGEST_HEAD: usize = 256;
/// No part of a header starts this far in. Saying so spares the walker's loop its bounds checks.
const HEADER_REACH: u64 = 32;

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub alignment: u64,
    pub pointers: Encoding,
    /// True if the mark word holds the class too, so that forwarding overwrites it.
    pub compact: bool,
    pub length_offset: u64,
    /// Bits that no mark word has set.
    pub impossible_marks: u64,
    /// An object's class is named by a *key*: the word at `key_offset`, shifted and masked.
    pub key_offset: u64,
    key_shift: u32,
    key_mask: u64,
    klass_base: u64,
    pub klass_shift: u32,
    self_forwarded: u64,
    /// In a `java.lang.Class`: the class that it stands for, its own size in words, and how many statics are references.
    pub mirrored_klass: u64,
    pub mirror_size: u64,
    pub mirror_references: u64,
    /// The bytes of an object that a decoder needs.
    pub head_bytes: usize,
}

impl AsRef<Encoding> for Layout {
    fn as_ref(&self) -> &Encoding {
        &self.pointers
    }
}

impl Layout {
    pub fn read(vm: &Vm) -> Result<Self> {
        let mut pointers = Encoding::PLAIN;
        if vm.flag("UseCompressedOops") {
            let (base, shift) = compression(vm, "CompressedOops")?;
            pointers = Encoding { width: 4, base, shift: shift as u8, ..pointers };
        }
        let compact = vm.flag("UseCompactObjectHeaders");
        // A JVM without the flag always compresses them.
        let narrow = vm.flag("UseCompressedClassPointers") || vm.int_flag("UseCompressedClassPointers").is_none();
        let (klass_base, klass_shift) = if narrow { compression(vm, "CompressedKlassPointers")? } else { (0, 0) };
        let (key_offset, key_shift, key_mask, length_offset) = match (compact, narrow) {
            (true, _) => (0, COMPACT_CLASS_SHIFT, u64::MAX, 8),
            (false, true) => (8, 0, u32::MAX.into(), 12),
            (false, false) => (8, 0, u64::MAX, 16),
        };
        let alignment = vm.int_flag("ObjectAlignmentInBytes").map_or(WORD, u64::from);
        if !alignment.is_power_of_two() || !(WORD..=256).contains(&alignment) {
            return Err(damaged(vm.address("JVMFlag::flags")?, format!("objects are aligned to {alignment} bytes")));
        }
        let in_mirror = |field| vm.static_int(&format!("java_lang_Class::{field}")).map(u64::from);
        let (mirror_size, mirror_references) =
            (in_mirror("_oop_size_offset")?, in_mirror("_static_oop_field_count_offset")?);
        let head_bytes =
            (mirror_size.max(mirror_references) as usize + 4).next_multiple_of(USUAL_HEAD).min(LONGEST_HEAD);
        Ok(Self {
            alignment,
            pointers,
            compact,
            length_offset,
            // Other mark words hold a hash or a pointer.
            impossible_marks: if compact { 0 } else { u64::MAX << 56 },
            key_offset,
            key_shift,
            key_mask,
            klass_base,
            klass_shift,
            self_forwarded: vm.release.self_forwarded,
            mirrored_klass: in_mirror("_klass_offset")?,
            mirror_size,
            mirror_references,
            head_bytes,
        })
    }

    pub fn shape(&self) -> Shape {
        let Self { alignment, pointers, head_bytes, .. } = *self;
        Shape { alignment, header_before: 0, head_bytes, pointers, decodes_slots: false, foreign_pointers: false }
    }

    #[inline]
    pub fn key(&self, head: &[u8]) -> u64 {
        uint_in(head, self.key_offset % HEADER_REACH, 8) >> self.key_shift & self.key_mask
    }

    /// The key, and the length if the object is an array.
    #[inline(always)]
    pub fn key_and_length(&self, head: &[u8]) -> (u64, u64) {
        // The usual layout is worth a path with no shift and no mask.
        if self.length_offset == 12 {
            (uint_in(head, 8, 4), uint_in(head, 12, 4))
        } else {
            (self.key(head), self.length(head))
        }
    }

    pub fn klass(&self, key: u64) -> Address {
        Address(self.klass_base) + (key << self.klass_shift)
    }

    /// The length, if the object is an array.
    #[inline]
    pub fn length(&self, head: &[u8]) -> u64 {
        uint_in(head, self.length_offset % HEADER_REACH, 4)
    }

    #[inline]
    pub fn align(&self, bytes: u64) -> u64 {
        (bytes + self.alignment - 1) & !(self.alignment - 1)
    }

    /// Where a young collection has put the object with this mark word: its own address if the copy failed.
    pub fn forwardee(&self, object: Address, mark: u64) -> Option<Address> {
        if mark & self.self_forwarded != 0 { Some(object) } else { forwarding_pointer(mark) }
    }
}

pub fn forwarding_pointer(mark: u64) -> Option<Address> {
    (mark & MARKED == MARKED).then_some(Address(mark & !MARKED))
}

/// The base and the shift of compressed pointers.
fn compression(vm: &Vm, owner: &str) -> Result<(u64, u32)> {
    let field = format!("{owner}::_shift");
    match vm.static_int(&field)? {
        shift @ ..32 => Ok((vm.static_pointer(&format!("{owner}::_base"))?.0, shift)),
        shift => Err(damaged(vm.address(&field)?, format!("{field} is {shift}"))),
    }
}
