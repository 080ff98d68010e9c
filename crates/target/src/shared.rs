//! Memory that is shared with a target, which may write anything to it at any time.

use std::fs::File;
use std::io;
use std::slice;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::time::TimeSpec;

/// A memory file, seen as atomic words.
#[derive(Debug)]
pub struct SharedMemory {
    file: File,
    map: MmapRaw,
}

impl SharedMemory {
    /// Gives a new memory file its size and seals that, so that no access can fault.
    pub fn new(file: File, words: usize) -> io::Result<Self> {
        let bytes = words as u64 * 8;
        file.set_len(bytes)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW))?;
        if file.metadata()?.len() != bytes {
            return Err(io::Error::other("its size was changed"));
        }
        Ok(Self { map: MmapOptions::new().len(words * 8).map_raw(&file)?, file })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    #[inline]
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned and cannot shrink, and atomics allow for writes by others.
        unsafe { slice::from_raw_parts(self.map.as_ptr().cast(), self.map.len() / 8) }
    }

    /// Zeroes words, and gives their whole pages back to the system.
    pub fn discard(&self, words: std::ops::Range<usize>) {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        // It fails only for an empty range, or if the target has sealed the file against writes.
        let _ = fallocate(&self.file, mode, words.start as i64 * 8, words.len() as i64 * 8);
    }

    /// Sleeps while a futex is zero.
    pub fn sleep_on(&self, word: usize, limit: Duration) {
        let limit = TimeSpec::from(limit);
        // SAFETY: the kernel reads the word and the time.
        unsafe { libc::syscall(libc::SYS_futex, self.words()[word].as_ptr(), libc::FUTEX_WAIT, 0, limit.as_ref()) };
    }

    pub fn wake(&self, word: usize) {
        // SAFETY: waking touches no memory.
        unsafe { libc::syscall(libc::SYS_futex, self.words()[word].as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
    }

    /// Runs `work` while a word holds the calling thread's id. If the thread dies meanwhile, even by SIGKILL, the kernel
    /// replaces that with `FUTEX_OWNER_DIED`. The thread can use no robust mutex of the C library's afterwards.
    pub fn owning<T>(&self, word: usize, work: impl FnOnce() -> T) -> io::Result<T> {
        /// `struct robust_list_head`, and then its one entry. Links in shared memory would be the target's to change.
        type List = [AtomicU64; 4];
        struct Registration;
        impl Drop for Registration {
            fn drop(&mut self) {
                // SAFETY: with a null list the kernel reads nothing.
                unsafe { libc::syscall(libc::SYS_set_robust_list, 0, 24) };
            }
        }
        let (list, word) = (List::default(), &self.words()[word]);
        let (head, entry) = (list[0].as_ptr() as u64, list[3].as_ptr() as u64);
        for (place, value) in list.iter().zip([entry, (word.as_ptr() as u64).wrapping_sub(entry), 0, head]) {
            place.store(value, Ordering::SeqCst);
        }
        let _registration = Registration;
        // SAFETY: the list is well formed, and outlives its registration.
        Errno::result(unsafe { libc::syscall(libc::SYS_set_robust_list, head, 24) })?;
        word.store(nix::unistd::gettid().as_raw() as u64, Ordering::SeqCst);
        Ok(work())
    }
}
