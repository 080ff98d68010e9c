//! The global allocator: malloc, with large buffers counted against the budget and put in scratch files past it.
//!
//! Most allocations cannot fail. So one that has no room is granted all the same, and every job is interrupted, which
//! frees its memory and ends its pause. Where the kernel would refuse it, it gets a shared mapping, or a reserve is
//! unmapped to make room. [`rlimits`] sees to it that there is address space for that.

use std::alloc::{GlobalAlloc, Layout, System};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use memmap2::MmapMut;
use nix::sys::resource::Resource::{RLIMIT_AS, RLIMIT_DATA};
use nix::sys::signal::{SigHandler, Signal, signal};

use super::{budget, rlimits, scratch};
use crate::PAGE;

/// Smaller buffers go straight to malloc. All that this module itself allocates is smaller.
const LARGE: usize = 64 << 10;
/// How long a refused allocation waits for the interrupted jobs to free their memory.
const RETRIES: (usize, Duration) = (50, Duration::from_millis(10));

static HAS_BACKTRACES: AtomicBool = AtomicBool::new(false);

/// The buffers that are in scratch files, by address.
fn in_files() -> MutexGuard<'static, BTreeMap<usize, MmapMut>> {
    static IN_FILES: Mutex<BTreeMap<usize, MmapMut>> = Mutex::new(BTreeMap::new());
    lock(&IN_FILES)
}

static RESERVE: Mutex<Option<MmapMut>> = Mutex::new(None);

/// Unlike parking_lot's, the standard library's locks never allocate.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Allocator;

/// Makes freed buffers of several megabytes go back to the kernel. Left alone, glibc learns to keep up to 64 MB of them
/// for each thread, for as long as a server runs. It also reserves 64 MB of address space for each thread's arena.
pub fn tune_malloc() {
    HAS_BACKTRACES.store(std::env::var_os("RUST_BACKTRACE").is_some_and(|value| value != "0"), Relaxed);
    // Under a stated bound, a buffer that is taken off the budget must leave the resident set too.
    let mapped = if budget::has_max_memory() { LARGE as libc::c_int } else { 2 << 20 };
    let one_arena = budget::resource_limit(RLIMIT_AS).map(|_| (libc::M_ARENA_MAX, 1));
    for (setting, value) in
        [(libc::M_MMAP_THRESHOLD, mapped), (libc::M_TRIM_THRESHOLD, 2 * mapped)].into_iter().chain(one_arena)
    {
        // SAFETY: it takes two numbers, and changes the settings under malloc's own lock.
        unsafe { libc::mallopt(setting, value) };
    }
}

/// Under a resource limit, maps the reserve if it has been used. Call it before each job. Its pages are never touched.
pub fn keep_reserve() {
    static BYTES: LazyLock<Option<u64>> = LazyLock::new(|| {
        let data = budget::resource_limit(RLIMIT_DATA).map(|limit| limit / 16);
        data.into_iter().chain(budget::resource_limit(RLIMIT_AS).map(|limit| limit / 8)).min()
    });
    if let Some(bytes) = *BYTES {
        let mut reserve = lock(&RESERVE);
        // What malloc has kept of the last one may leave room for only a part.
        let map = || (0..4).find_map(|halvings| MmapMut::map_anon((bytes >> halvings) as usize).ok());
        *reserve = reserve.take().or_else(map);
    }
}

#[inline]
fn insist(allocate: impl Fn() -> *mut u8) -> *mut u8 {
    let block = allocate();
    if block.is_null() { retry_small(&allocate) } else { block }
}

#[cold]
fn retry_small(allocate: &dyn Fn() -> *mut u8) -> *mut u8 {
    let block = retry(allocate);
    // The standard library allocates to print a backtrace before it aborts, and deadlocks if that fails.
    if block.is_null() && HAS_BACKTRACES.load(Relaxed) {
        exit_out_of_memory(0);
    }
    block
}

/// If this fails too, a caller that cannot take a refusal aborts. That then ends the process with a message, and the
/// kernel resumes the target's threads.
#[cold]
fn retry(allocate: &dyn Fn() -> *mut u8) -> *mut u8 {
    tospace_job::interrupt_all_for_memory();
    for _ in 0..RETRIES.0 {
        *lock(&RESERVE) = None;
        let block = allocate();
        if !block.is_null() {
            return block;
        }
        std::thread::sleep(RETRIES.1);
    }
    // SAFETY: the handler makes only async-signal-safe calls.
    let _ = unsafe { signal(Signal::SIGABRT, SigHandler::Handler(exit_out_of_memory)) };
    std::ptr::null_mut()
}

extern "C" fn exit_out_of_memory(_signal: libc::c_int) {
    let _ = nix::unistd::write(std::io::stderr(), b"tospace: out of memory: raise `ulimit -v` or `ulimit -d`\n");
    // SAFETY: it ends the process, and runs no handler that could allocate.
    unsafe { libc::_exit(2) }
}

fn in_file(layout: Layout, map: fn(usize) -> Option<MmapMut>) -> Option<*mut u8> {
    let mut map = map(layout.size()).filter(|_| layout.align() as u64 <= PAGE)?;
    let block = map.as_mut_ptr();
    in_files().insert(block as usize, map);
    rlimits::add(layout.size());
    Some(block)
}

/// A mapping starts on a page, which malloc's blocks seldom do.
fn may_be_in_file(block: *mut u8, layout: Layout) -> bool {
    layout.size() >= LARGE && (block as u64).is_multiple_of(PAGE)
}

/// A large block of which `had` bytes are charged already. `into_file` is called if the block is a new file.
fn allocate_large(
    layout: Layout,
    had: usize,
    malloc: impl Fn() -> *mut u8,
    into_file: impl FnOnce(*mut u8),
) -> *mut u8 {
    let growth = layout.size().saturating_sub(had);
    if growth > 0 && !rlimits::has_address_space(growth) {
        tospace_job::interrupt_all_for_memory();
    }
    let mut block = if growth == 0 || budget::fits_in_memory(growth) { malloc() } else { std::ptr::null_mut() };
    if block.is_null() {
        let mut file = in_file(layout, scratch::map);
        if file.is_none() {
            block = malloc();
            if block.is_null() || !budget::allows(growth) {
                tospace_job::interrupt_all_for_memory();
            }
            file = block.is_null().then(|| in_file(layout, scratch::map_in_memory)).flatten();
        }
        if let Some(block) = file {
            into_file(block);
            return block;
        }
    }
    if block.is_null() {
        block = retry(&malloc);
    }
    if !block.is_null() {
        budget::charge(layout.size());
        budget::refund(had);
        rlimits::add(layout.size());
        rlimits::remove(had);
    }
    block
}

// SAFETY: a block is either `System`'s, or a whole mapping of its size that `in_files` keeps until it is freed. Every
// call of `System` passes on the caller's own arguments. Nothing here panics.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above.
        let malloc = || unsafe { System.alloc(layout) };
        if layout.size() < LARGE { insist(malloc) } else { allocate_large(layout, 0, malloc, |_| {}) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: see above. A new file reads as zeros.
        let calloc = || unsafe { System.alloc_zeroed(layout) };
        if layout.size() < LARGE { insist(calloc) } else { allocate_large(layout, 0, calloc, |_| {}) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let map = may_be_in_file(block, layout).then(|| in_files().remove(&(block as usize))).flatten();
        if layout.size() >= LARGE {
            rlimits::remove(layout.size());
        }
        if map.is_none() {
            if layout.size() >= LARGE {
                budget::refund(layout.size());
            }
            // SAFETY: see above.
            unsafe { System.dealloc(block, layout) }
        }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the new size.
        let resized = unsafe { Layout::from_size_align_unchecked(size, layout.align()) };
        // SAFETY: see above.
        let realloc = || unsafe { System.realloc(block, layout, size) };
        // SAFETY: the two blocks are distinct, and both hold the bytes that are copied.
        let move_to = |new: *mut u8| unsafe {
            new.copy_from_nonoverlapping(block, size.min(layout.size()));
            self.dealloc(block, layout);
        };
        let had = if layout.size() < LARGE { 0 } else { layout.size() };
        if had == 0 && size < LARGE {
            insist(realloc)
        } else if size < LARGE || may_be_in_file(block, layout) && in_files().contains_key(&(block as usize)) {
            // SAFETY: the size is not zero.
            let new = unsafe { self.alloc(resized) };
            if !new.is_null() {
                move_to(new);
            }
            new
        } else {
            allocate_large(resized, had, realloc, move_to)
        }
    }
}
