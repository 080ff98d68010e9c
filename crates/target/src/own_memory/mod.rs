//! tospace's own memory: one budget for the process, and scratch files for what does not fit in it.
//!
//! [`Allocator`] applies the budget to every large buffer, and [`Pages`] to an array whose owner can take a refusal.

mod allocator;
mod budget;
mod cgroup;
mod oom_score;
mod rlimits;
mod scratch;

use std::ops::{Deref, DerefMut};

use memmap2::{Advice, MmapMut};
use tospace_job::Interrupted;

pub use self::allocator::{Allocator, keep_reserve, tune_malloc};
pub use self::budget::{fits_in_memory, set_max_memory};
pub use self::oom_score::{raise_oom_score, restore_oom_score};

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

/// Zeroed bytes, in anonymous memory while the budget lasts and then in a scratch file. Anonymous pages that are never
/// touched take no memory, but count against the budget.
pub struct Pages {
    map: MmapMut,
    length: usize,
    is_in_memory: bool,
}

impl Pages {
    pub fn zeroed(length: usize) -> Result<Self, Interrupted> {
        if !rlimits::has_address_space(length) {
            return Err(Interrupted::OutOfMemory);
        }
        let anonymous = || {
            let map = MmapMut::map_anon(length.max(1)).ok()?;
            // First touching small pages, and missing the TLB on them, would be most of the cost of a large array.
            let _ = map.advise(Advice::HugePage);
            budget::charge(length);
            Some(Self { map, length, is_in_memory: true })
        };
        let in_file = || Some(Self { map: scratch::map(length.max(1))?, length, is_in_memory: false });
        let pages = fits_in_memory(length).then(anonymous).flatten().or_else(in_file);
        let pages = pages.or_else(|| budget::allows(length).then(anonymous).flatten());
        pages.inspect(|_| rlimits::add(length)).ok_or(Interrupted::OutOfMemory)
    }

    pub fn is_in_memory(&self) -> bool {
        self.is_in_memory
    }
}

impl Deref for Pages {
    type Target = [u8];
    #[inline]
    fn deref(&self) -> &[u8] {
        &self.map[..self.length]
    }
}

impl DerefMut for Pages {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map[..self.length]
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        rlimits::remove(self.length);
        if self.is_in_memory {
            budget::refund(self.length);
        }
    }
}
