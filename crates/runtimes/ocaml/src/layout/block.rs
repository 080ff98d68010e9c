//! OCaml's blocks: a header word, and then the fields that a value points to.

use tospace_target::{Address, Memory, ReadError};

pub const WORD: u64 = 8;
/// The most fields that a block in a minor heap has.
pub const MOST_YOUNG_FIELDS: u64 = 256;

pub mod tag {
    /// From OCaml 5 on; an ordinary constructor before.
    pub const CONTINUATION: u8 = 245;
    pub const LAZY: u8 = 246;
    pub const CLOSURE: u8 = 247;
    /// Objects, and the constructors of exceptions.
    pub const OBJECT: u8 = 248;
    /// The header of a function inside the closure that it shares with others.
    pub const INFIX: u8 = 249;
    pub const FORWARD: u8 = 250;
    /// The collector does not look inside blocks of this tag and above.
    pub const ABSTRACT: u8 = 251;
    pub const STRING: u8 = 252;
    pub const FLOAT: u8 = 253;
    pub const FLOAT_ARRAY: u8 = 254;
    pub const CUSTOM: u8 = 255;
}

/// OCaml 4's colours. OCaml 5 gives the first three new meanings in every cycle.
pub mod colour {
    pub const WHITE: u64 = 0;
    pub const BLUE: u64 = 2 << 8;
    pub const BLACK: u64 = 3 << 8;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header(pub u64);

impl Header {
    pub fn tag(self) -> u8 {
        self.0 as u8
    }

    /// In its place in the word.
    pub fn colour(self) -> u64 {
        self.0 & colour::BLACK
    }

    pub fn fields(self) -> u64 {
        self.0 >> 10
    }

    /// The block's size, with its header.
    pub fn bytes(self) -> u64 {
        (self.fields() + 1) * WORD
    }

    /// The index of the first field that the collector takes for a value. `second` is field 1.
    pub fn first_value(self, second: u64) -> u64 {
        match self.tag() {
            tag::CLOSURE => (second << 8 >> 9).min(self.fields()),
            tag::ABSTRACT.. => self.fields(),
            _ => 0,
        }
    }
}

/// The block that a value points to, unless it is an integer.
#[inline]
pub fn pointer(value: u64) -> Option<Address> {
    (value & 1 == 0 && value != 0).then_some(Address(value))
}

/// The word at an index of some bytes, or zero past their end.
#[inline]
pub fn word(bytes: &[u8], index: usize) -> u64 {
    bytes.as_chunks().0.get(index).map_or(0, |word| u64::from_le_bytes(*word))
}

/// The last byte of a string's block says how many more are padding. `size` includes the header.
pub fn string_length(memory: &dyn Memory, string: Address, size: u64) -> Result<u64, ReadError> {
    let room = size - WORD;
    Ok(room.saturating_sub(1 + u64::from(memory.u8(string + room - 1)?)))
}

/// A string's first `limit` bytes.
pub fn string(memory: &dyn Memory, string: Address, size: u64, limit: usize) -> Result<String, ReadError> {
    let length = string_length(memory, string, size)?;
    let bytes = memory.bytes(string, length.min(limit as u64) as usize)?;
    let more = if length > limit as u64 { "…" } else { "" };
    Ok(format!("{}{more}", String::from_utf8_lossy(&bytes)))
}
