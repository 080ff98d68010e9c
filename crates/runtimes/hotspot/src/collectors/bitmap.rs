//! A collector's mark bitmap, which has a bit for each place where an object can start.

use std::ops::Range;

use tospace_protocol::Address;
use tospace_target::Memory;

use crate::Result;
use crate::vm::gather;

#[derive(Clone, Copy, Debug)]
pub struct Bitmap {
    /// The address that the first bit stands for.
    pub covers: Address,
    /// The logarithm of the bytes that a bit stands for.
    pub shift: u32,
    pub words: Address,
}

impl Bitmap {
    fn bit(&self, address: Address) -> u64 {
        (address - self.covers) >> self.shift
    }

    pub fn marked(&self, memory: &dyn Memory, addresses: &[Address]) -> Result<Vec<bool>> {
        let bytes = gather(memory, addresses.iter().map(|&address| self.words + self.bit(address) / 8), 1)?;
        Ok(addresses.iter().zip(bytes).map(|(&address, byte)| byte >> (self.bit(address) % 8) & 1 != 0).collect())
    }

    /// A copy of the bits for a range, which the caller bounds.
    pub fn load(&self, memory: &dyn Memory, range: Range<Address>) -> Result<Bits> {
        let (first, end) = (self.bit(range.start) / 64, self.bit(range.end).div_ceil(64));
        let words = memory.words(self.words + first * 8, end.saturating_sub(first) as usize)?;
        Ok(Bits { start: self.covers + ((first * 64) << self.shift), shift: self.shift, words })
    }
}

/// Part of a bitmap. No bit outside it is set.
#[derive(Clone, Debug, Default)]
pub struct Bits {
    start: Address,
    shift: u32,
    words: Vec<u64>,
}

impl Bits {
    /// The first bit of `words` stands for `start`.
    pub fn new(start: Address, shift: u32, words: Vec<u64>) -> Self {
        Self { start, shift, words }
    }

    #[inline]
    pub fn has(&self, address: Address) -> bool {
        let bit = (address - self.start) >> self.shift;
        self.words.get((bit / 64) as usize).is_some_and(|word| word >> (bit % 64) & 1 != 0)
    }

    pub fn range(&self) -> Range<Address> {
        self.start..self.start + ((self.words.len() as u64 * 64) << self.shift)
    }

    /// The first marked address that is not before `from`.
    pub fn next(&self, from: Address) -> Option<Address> {
        let bit = from.0.saturating_sub(self.start.0) >> self.shift;
        let mut index = (bit / 64) as usize;
        let mut word = self.words.get(index)? & u64::MAX << (bit % 64);
        while word == 0 {
            index += 1;
            word = *self.words.get(index)?;
        }
        Some(self.start + ((index as u64 * 64 + u64::from(word.trailing_zeros())) << self.shift))
    }

    /// The marked addresses, from `from` on.
    pub fn iter(&self, from: Address) -> impl Iterator<Item = Address> {
        std::iter::successors(self.next(from), |&address| self.next(address + (1 << self.shift)))
    }
}

#[cfg(test)]
mod tests {
    use tospace_target::FakeTarget;

    use super::*;

    #[test]
    fn a_loaded_part_agrees_with_the_whole() {
        let (target, mut random) = (FakeTarget::default(), fastrand::Rng::with_seed(2));
        let bitmap = Bitmap { covers: Address(0x10_0000), shift: 4, words: Address(0x1000) };
        let words: Vec<_> =
            (0..8).map(|index| if index % 3 == 0 { 0 } else { random.u64(..) & random.u64(..) }).collect();
        target.map(bitmap.words, 64);
        target.write_words(bitmap.words, &words);
        let all: Vec<_> = (0..512).map(|bit| bitmap.covers + bit * 16).collect();
        let truth: Vec<_> = (0..512).map(|bit| words[bit / 64] >> (bit % 64) & 1 != 0).collect();
        assert_eq!(bitmap.marked(&target, &all).unwrap(), truth);
        for first in 0..512 {
            let bits = bitmap.load(&target, all[first]..all[511] + 16).unwrap();
            let expected: Vec<_> = (first..512).filter(|&bit| truth[bit]).map(|bit| all[bit]).collect();
            assert_eq!(bits.iter(all[first]).collect::<Vec<_>>(), expected);
            assert_eq!(bits.has(all[first]), truth[first]);
        }
    }
}
