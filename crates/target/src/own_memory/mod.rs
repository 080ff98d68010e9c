//! tospace's own memory: one budget for the process, and scratch files for what does not fit in it.
//!
//! [`Allocator`] applies the budget to every large buffer, and [`Pages`] to an array whose owner can take a refusal.

mod allocator;
mod budget;
mod oom_score;
mod rlimits;
mod scratch;

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::slice;

use bytemuck::Pod;
use memmap2::{Advice, MmapMut, RemapOptions};
use tospace_job::Interrupted;

pub use self::allocator::{Allocator, keep_reserve, tune_malloc};
pub use self::budget::{fits_in_memory, set_max_memory};
pub use self::oom_score::{raise_oom_score, restore_oom_score};
pub use self::rlimits::has_room_for_thread;

/// Fails unless so many bytes fit in the budget or in a scratch file.
pub fn check_room(bytes: usize) -> Result<(), Interrupted> {
    let fits = fits_in_memory(bytes) || scratch::folder_for(bytes).is_some() || budget::allows(bytes);
    if fits && rlimits::has_address_space(bytes) { Ok(()) } else { Err(Interrupted::OutOfMemory) }
}

/// Fails unless the resource limits leave room for work that allocates so many bytes at once, a quarter of them in small
/// blocks. Call it where a size comes from a request, and so is bounded by no buffer that exists.
pub fn check_limits(bytes: usize) -> Result<(), Interrupted> {
    let fits = rlimits::has_address_space(bytes) && rlimits::has_data_segment(bytes / 4);
    if fits { Ok(()) } else { Err(Interrupted::OutOfMemory) }
}

/// A zeroed array, in anonymous memory while the budget lasts and then in a scratch file. Anonymous pages that are never
/// touched take no memory, but count against the budget.
pub struct Pages<T = u8> {
    map: MmapMut,
    count: usize,
    is_in_memory: bool,
    element: PhantomData<T>,
}

impl<T: Pod> Pages<T> {
    pub fn zeroed(count: usize) -> Result<Self, Interrupted> {
        // First touching small pages, and missing the TLB on them, would be most of the cost of a large array.
        Self::advised(count, Advice::HugePage)
    }

    /// For an array of which only a few scattered elements may be written.
    pub fn sparse(count: usize) -> Result<Self, Interrupted> {
        Self::advised(count, Advice::NoHugePage)
    }

    fn advised(count: usize, advice: Advice) -> Result<Self, Interrupted> {
        const { assert!(align_of::<T>() as u64 <= crate::PAGE) };
        let length = count.checked_mul(size_of::<T>()).ok_or(Interrupted::OutOfMemory)?;
        if !rlimits::has_address_space(length) {
            return Err(Interrupted::OutOfMemory);
        }
        let anonymous = || {
            let map = MmapMut::map_anon(length.max(1)).ok()?;
            let _ = map.advise(advice);
            budget::charge(length);
            Some(Self { map, count, is_in_memory: true, element: PhantomData })
        };
        let in_file =
            || Some(Self { map: scratch::map(length.max(1))?, count, is_in_memory: false, element: PhantomData });
        let pages = fits_in_memory(length).then(anonymous).flatten().or_else(in_file);
        let pages = pages.or_else(|| budget::allows(length).then(anonymous).flatten());
        pages.inspect(|_| rlimits::add(length)).ok_or(Interrupted::OutOfMemory)
    }

    /// Frees all but the first `count` elements.
    pub fn truncate(&mut self, count: usize) {
        // SAFETY: the mapping only shrinks, so a file still covers it.
        if count < self.count && unsafe { self.map.remap((count * size_of::<T>()).max(1), RemapOptions::new()) }.is_ok()
        {
            let freed = (self.count - count) * size_of::<T>();
            rlimits::remove(freed);
            budget::refund(if self.is_in_memory { freed } else { 0 });
            self.count = count;
        }
    }

    pub fn is_in_memory(&self) -> bool {
        self.is_in_memory
    }
}

// The graph's inner loops index these, and would pay for a checked cast each time.
impl<T: Pod> Deref for Pages<T> {
    type Target = [T];
    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the mapping starts on a page and has room for `count`, and any bytes are a `Pod`.
        unsafe { slice::from_raw_parts(self.map.as_ptr().cast(), self.count) }
    }
}

impl<T: Pod> DerefMut for Pages<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above.
        unsafe { slice::from_raw_parts_mut(self.map.as_mut_ptr().cast(), self.count) }
    }
}

impl<T> Drop for Pages<T> {
    fn drop(&mut self) {
        rlimits::remove(self.count * size_of::<T>());
        if self.is_in_memory {
            budget::refund(self.count * size_of::<T>());
        }
    }
}
