//! Values and objects.
//!
//! A value is nil (0), an integer (low bit set) or an object's address. An object starts with its header: the size in
//! bytes above bit 8, and the kind in bits 1 to 7. Once it is copied, the header is the copy's address plus one.

use std::ops::Range;

use crate::heap::Word;

pub const NIL: u64 = 0;

pub fn integer(number: i64) -> u64 {
    (number << 1 | 1) as u64
}

pub fn as_integer(value: u64) -> Option<i64> {
    (value & 1 == 1).then_some(value as i64 >> 1)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The unused end of an allocation buffer.
    Filler = 1,
    /// `head` and `tail`.
    Pair,
    /// A raw `id`, then `next` and `data`.
    Node,
    Vector,
    /// A raw length, then bytes.
    Text,
    Float,
}

impl Kind {
    pub const ALL: [Self; 6] = [Self::Filler, Self::Pair, Self::Node, Self::Vector, Self::Text, Self::Float];

    #[inline]
    pub fn header(self, size: u64) -> u64 {
        size << 8 | (self as u64) << 1
    }
}

#[derive(Clone, Copy)]
pub struct Object(pub u64);

impl Object {
    #[inline]
    pub fn of(value: u64) -> Option<Self> {
        (value != NIL && value & 1 == 0).then_some(Self(value))
    }

    /// Word 0 is the header.
    #[inline]
    pub fn word(self, index: u64) -> &'static Word {
        Word::at(self.0 + 8 * index)
    }

    #[inline]
    pub fn size(self) -> u64 {
        self.word(0).get() >> 8
    }

    #[inline]
    pub fn kind(self) -> Kind {
        let index = (self.word(0).get() as u8 >> 1).wrapping_sub(1);
        *Kind::ALL.get(index as usize).expect("the heap is corrupt: a header has no kind")
    }

    /// The indices of the words that hold values.
    #[inline]
    pub fn slots(self) -> Range<u64> {
        match self.kind() {
            Kind::Pair => 1..3,
            Kind::Node => 2..4,
            Kind::Vector => 1..self.size() / 8,
            Kind::Filler | Kind::Text | Kind::Float => 0..0,
        }
    }

    #[inline]
    pub fn copy_to(self, address: u64) {
        for index in 0..self.size() / 8 {
            Object(address).word(index).set(self.word(index).get());
        }
    }

    pub fn text(self) -> String {
        let bytes = (2..).flat_map(|index| self.word(index).get().to_le_bytes());
        String::from_utf8_lossy(&bytes.take(self.word(1).get() as usize).collect::<Vec<_>>()).into_owned()
    }
}
