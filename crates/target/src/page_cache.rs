//! Small scattered reads of a target that stands still.

use rustc_hash::FxHashMap;

use crate::{Address, Memory, PAGE, ReadError};

/// Reads whole pages, which cost little more than a word, and keeps them. When it is full it starts afresh.
pub struct PageCache<'m> {
    memory: &'m dyn Memory,
    /// By number: as much of each page as could be read.
    pages: FxHashMap<u64, Vec<u8>>,
    most_pages: usize,
}

impl<'m> PageCache<'m> {
    /// Keeps up to 4 MiB, and allocates nothing yet.
    pub fn new(memory: &'m dyn Memory) -> Self {
        Self::keeping(4 << 20, memory)
    }

    /// Keeps up to `bytes`.
    pub fn keeping(bytes: u64, memory: &'m dyn Memory) -> Self {
        Self { memory, pages: FxHashMap::default(), most_pages: (bytes / PAGE) as usize }
    }

    /// As [`Memory::uint`].
    #[inline]
    pub fn uint(&mut self, address: Address, width: usize) -> Result<u64, ReadError> {
        let (number, offset) = (address.0 / PAGE, (address.0 % PAGE) as usize);
        if self.pages.len() > self.most_pages {
            self.pages.clear();
        }
        let read = || self.memory.bytes_up_to(Address(number * PAGE), PAGE as usize);
        let rest = self.pages.entry(number).or_insert_with(read).get(offset..).unwrap_or_default();
        match rest.first_chunk() {
            Some(&word) if width >= 8 => Ok(u64::from_le_bytes(word)),
            Some(&word) => Ok(u64::from_le_bytes(word) & !(u64::MAX << (8 * width))),
            None => self.memory.uint(address, width),
        }
    }

    #[inline]
    pub fn word(&mut self, address: Address) -> Result<u64, ReadError> {
        self.uint(address, 8)
    }

    #[inline]
    pub fn pointer(&mut self, address: Address) -> Result<Address, ReadError> {
        self.word(address).map(Address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::FakeTarget;

    #[test]
    fn gives_what_the_memory_gives_across_pages_and_at_ragged_ends() {
        let (target, start, mut random) = (FakeTarget::default(), Address(PAGE + 100), fastrand::Rng::with_seed(1));
        let bytes: Vec<u8> = (0..4 * PAGE).map(|_| random.u8(..)).collect();
        target.map(start, bytes.len());
        target.write(start, &bytes);
        let mut cache = PageCache::keeping(2 * PAGE, &target);
        for (address, width) in (PAGE..6 * PAGE).map(Address).zip([1, 2, 4, 8, 0].into_iter().cycle()) {
            assert_eq!(cache.uint(address, width), target.uint(address, width), "{address} {width}");
        }
        assert!(cache.pages.len() <= 3);
    }
}
