//! Small scattered reads of a target that stands still.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::{Address, Memory, PAGE, ReadError, Target};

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

thread_local! {
    /// Of each thread's own, since others may be reading a later moment.
    static SCOPED: RefCell<Option<Pages>> = const { RefCell::new(None) };
}

/// A target's memory, for readers that are shared between pauses and so cannot own a [`PageCache`].
pub struct ScopedCache(pub Arc<dyn Target>);

impl ScopedCache {
    /// Keeps the pages of this thread's small reads until the result is dropped. Meanwhile the thread must read no
    /// other target, and wait for no worker, whose jobs it would take on.
    pub fn enter(&self) -> CacheScope {
        let is_outermost = self.0.is_live() && SCOPED.with_borrow(Option::is_none);
        if is_outermost {
            SCOPED.set(Some(Pages::keeping(512 << 10)));
        }
        CacheScope { is_outermost, thread: PhantomData }
    }
}

#[must_use]
pub struct CacheScope {
    is_outermost: bool,
    thread: PhantomData<*const ()>,
}

impl Drop for CacheScope {
    fn drop(&mut self) {
        if self.is_outermost {
            SCOPED.take();
        }
    }
}

impl Memory for ScopedCache {
    fn read(&self, address: Address, into: &mut [u8]) -> Result<(), ReadError> {
        let is_in_one_page = address.0 % PAGE + into.len() as u64 <= PAGE;
        let copy = |pages: &mut Option<Pages>| {
            let bytes = pages.as_mut().filter(|_| is_in_one_page)?.rest(&*self.0, address).get(..into.len())?;
            into.copy_from_slice(bytes);
            Some(())
        };
        SCOPED.with_borrow_mut(copy).map_or_else(|| self.0.read(address, into), Ok)
    }

    fn gather(&self, addresses: &[Address], width: usize, into: &mut [u8]) -> Result<(), ReadError> {
        self.0.gather(addresses, width, into)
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
