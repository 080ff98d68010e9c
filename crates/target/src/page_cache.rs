//! Small scattered reads of a target that is stopped.

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{Address, Memory, PAGE, ReadError};

/// Whole pages, which cost little more to read than a word. When it is full it starts afresh.
struct Pages {
    /// By number: as much of each page as could be read.
    known: FxHashMap<u64, Vec<u8>>,
    most: usize,
}

impl Pages {
    fn keeping(bytes: u64) -> Self {
        Self { known: FxHashMap::default(), most: (bytes / PAGE) as usize }
    }

    /// The bytes from an address to the end of its page, as far as they are there.
    #[inline]
    fn rest(&mut self, memory: &dyn Memory, address: Address) -> &[u8] {
        let (number, offset) = (address.0 / PAGE, (address.0 % PAGE) as usize);
        if self.known.len() > self.most {
            self.known.clear();
        }
        let read = || memory.bytes_up_to(Address(number * PAGE), PAGE as usize);
        self.known.entry(number).or_insert_with(read).get(offset..).unwrap_or_default()
    }
}

/// Reads numbers by whole pages, and keeps those.
pub struct PageCache<'m> {
    memory: &'m dyn Memory,
    pages: Pages,
}

impl<'m> PageCache<'m> {
    /// Keeps up to 4 MiB, and allocates nothing yet.
    pub fn new(memory: &'m dyn Memory) -> Self {
        Self::keeping(4 << 20, memory)
    }

    /// Keeps up to `bytes`.
    pub fn keeping(bytes: u64, memory: &'m dyn Memory) -> Self {
        Self { memory, pages: Pages::keeping(bytes) }
    }

    /// As [`Memory::uint`].
    #[inline]
    pub fn uint(&mut self, address: Address, width: usize) -> Result<u64, ReadError> {
        match self.pages.rest(self.memory, address).first_chunk() {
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

/// Pages that several threads share: up to 4 MiB of them, under as many locks as keep the threads apart.
pub(crate) struct SharedPages([Mutex<Shard>; SHARDS]);

const SHARDS: usize = 16;

struct Shard {
    pages: Pages,
    misses: usize,
    /// The number of the page that was last read past the cache.
    passed: u64,
}

impl Shard {
    /// Once the reads have ranged over more than it holds, a page is kept only if it misses twice in a row.
    fn admits(&mut self, number: u64) -> bool {
        self.pages.known.contains_key(&number) || {
            self.misses += 1;
            self.misses <= self.pages.most || std::mem::replace(&mut self.passed, number) == number
        }
    }
}

impl Default for SharedPages {
    fn default() -> Self {
        let shard = |_| Mutex::new(Shard { pages: Pages::keeping((4 << 20) / SHARDS as u64), misses: 0, passed: 0 });
        Self(std::array::from_fn(shard))
    }
}

impl SharedPages {
    /// A read that is large, or crosses a page's end, goes past the cache.
    pub fn read(&self, memory: &dyn Memory, address: Address, into: &mut [u8]) -> Result<(), ReadError> {
        if into.len() as u64 <= (PAGE - address.0 % PAGE).min(PAGE / 2) {
            let mut shard = self.0[(address.0 / PAGE) as usize % SHARDS].lock();
            if shard.admits(address.0 / PAGE)
                && let Some(bytes) = shard.pages.rest(memory, address).get(..into.len())
            {
                into.copy_from_slice(bytes);
                return Ok(());
            }
        }
        memory.read(address, into)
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
        assert!(cache.pages.known.len() <= 3);
    }
}
