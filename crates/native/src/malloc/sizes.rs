//! A histogram of block sizes.

use tospace_protocol::{SizeClass, Tally};

/// There is a class for each multiple of 8 below 1 KiB, and eight for each doubling above.
#[derive(Debug)]
pub(crate) struct Sizes(Vec<Tally>);

impl Default for Sizes {
    fn default() -> Self {
        Self(vec![Tally::default(); Self::class(u64::MAX) + 1])
    }
}

impl Sizes {
    const EXACT: usize = 128;

    #[inline]
    pub fn class(size: u64) -> usize {
        if size < 1024 {
            return size as usize / 8;
        }
        let power = size.ilog2() as usize;
        Self::EXACT + (power - 10) * 8 + (size >> (power - 3)) as usize % 8
    }

    fn least(class: usize) -> u64 {
        match class.checked_sub(Self::EXACT) {
            None => class as u64 * 8,
            Some(step) => (8 + step as u64 % 8) << (step / 8 + 7),
        }
    }

    #[inline]
    pub fn add(&mut self, size: u64, count: i64) {
        self.0[Self::class(size)] += Tally { bytes: (size as i64).saturating_mul(count), count };
    }

    /// False if no such block was added, as can happen in a running process.
    pub fn remove(&mut self, size: u64) -> bool {
        let present = self.0[Self::class(size)].bytes >= size as i64;
        self.add(size, -i64::from(present));
        present
    }

    pub fn merge(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, part)| *sum += part);
    }

    pub fn total(&self) -> Tally {
        let mut total = Tally::default();
        self.0.iter().for_each(|&class| total += class);
        total
    }

    pub fn classes(&self) -> Vec<SizeClass> {
        let used = self.0.iter().enumerate().filter(|(_, tally)| tally.count > 0);
        let class = |(index, &Tally { bytes, count })| {
            let min = Self::least(index);
            SizeClass { min, max: Self::least(index + 1).saturating_sub(16).max(min), bytes, count }
        };
        used.map(class).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_lies_within_its_class() {
        for size in (8..1024).step_by(8).chain((1024..70_000).step_by(16)).chain([1 << 30, (1 << 40) - 16]) {
            let mut sizes = Sizes::default();
            sizes.add(size, 1);
            let class = sizes.classes()[0];
            assert!((class.min..=class.max).contains(&size), "{size} in {class:?}");
            assert!(class.max - class.min <= size / 8);
        }
    }
}
