//! The recorder's mapping of the shared memory, and its requests to tospace.

use core::hint::spin_loop;
use core::ptr::{NonNull, null_mut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use crate::layout::{
    self, FEW_RINGS, HAS_WORK, MAX_RINGS, MODE, OWNER, OWNER_DIED, PAGE_WORDS, RING_WORDS, RINGS, STALLED,
    WINDOW_WORDS, control, mode, state,
};
use crate::sys::{self, Call, PAGE};

/// The longest that a thread waits for a tospace that is alive and does not reply, in nanoseconds.
const TIMEOUT: u64 = 2_000_000_000;
/// A longer step of the clock means that the thread itself was stopped, and counts as this much.
const MAX_STEP: u64 = 200_000_000;

/// A page that a forked child finds zeroed, so that it never writes to its parent's rings.
#[repr(C, align(4096))]
struct Current(AtomicPtr<AtomicU64>);

static CURRENT: Current = Current(AtomicPtr::new(null_mut()));
static RUNS: AtomicU64 = AtomicU64::new(0);
/// An area is never unmapped, as a thread may still be inside a hook. Runs alternate between two addresses.
static ADDRESSES: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
/// It is the same for every run.
static RING_COUNT: AtomicUsize = AtomicUsize::new(0);

type ControlBlock = [AtomicU64; PAGE_WORDS];

#[repr(C)]
pub struct Ring {
    pub control: ControlBlock,
    pub window: [AtomicU64; WINDOW_WORDS],
    records: [AtomicU64; RING_WORDS],
}

impl Ring {
    #[inline(always)]
    pub fn control(&self, index: usize) -> &AtomicU64 {
        &self.control[index % PAGE_WORDS]
    }

    #[inline(always)]
    pub fn record(&self, position: u64) -> &AtomicU64 {
        &self.records[position as usize % RING_WORDS]
    }
}

/// The shared memory of one run.
#[derive(Clone, Copy)]
pub struct Area(NonNull<AtomicU64>);

impl Area {
    /// The area and its mode, or `None` where calls are to pass through.
    #[inline(always)]
    pub fn active() -> Option<(Self, u64)> {
        let area = Self(NonNull::new(CURRENT.0.load(Acquire))?);
        Some((area, area.mode())).filter(|&(_, mode)| mode != mode::OFF)
    }

    #[inline(always)]
    pub fn run(self) -> u64 {
        self.word(layout::RUN).load(Relaxed)
    }

    pub fn ring_count() -> usize {
        RING_COUNT.load(Relaxed)
    }

    /// Maps a file that tospace has prepared. The error is a value for [`layout::STATUS`].
    pub fn map(descriptor: usize) -> Result<Self, u64> {
        if Self::active().is_some_and(|(area, _)| area.has_owner()) {
            return Err(layout::status::TAKEN);
        }
        if Self::ring_count() == 0 {
            RING_COUNT.store(if sys::soft_limit(sys::RLIMIT_AS).is_some() { FEW_RINGS } else { MAX_RINGS }, Relaxed);
        }
        let bytes = layout::ring_start(Self::ring_count()) * 8;
        let address = &ADDRESSES[RUNS.load(Relaxed) as usize % 2];
        let earlier = address.load(Relaxed);
        // SAFETY: the calls concern only the recorder's own page and mappings. An earlier area is replaced in one step.
        let start = unsafe {
            Call::Madvise.checked([&raw const CURRENT as usize, PAGE, sys::MADV_WIPEONFORK])?;
            // It is inaccessible until it is unlocked, or `mlockall` would fill it.
            let start = Call::Mmap.checked([0, bytes, 0, sys::MAP_SHARED, descriptor, 0])?;
            Call::Munlock.make([start, bytes]);
            Call::Madvise.make([start, bytes, sys::MADV_DONTDUMP]);
            let placed = Call::Mprotect.checked([start, bytes, sys::READ | sys::WRITE]).and_then(|_| match earlier {
                0 => Ok(start),
                _ => Call::Mremap.checked([start, bytes, bytes, sys::MREMAP_FIXED, earlier]),
            });
            placed.inspect_err(|_| _ = Call::Munmap.make([start, bytes]))?
        };
        address.store(start, Relaxed);
        NonNull::new(start as *mut AtomicU64).map(Self).ok_or(0)
    }

    /// Makes the hooks record here.
    pub fn activate(self) {
        self.word(layout::AREA_POINTER).store(&raw const CURRENT as u64, Relaxed);
        self.word(layout::RUN).store(RUNS.fetch_add(1, Relaxed) + 1, Relaxed);
        CURRENT.0.store(self.0.as_ptr(), Release);
    }

    /// A word before the rings.
    #[inline(always)]
    pub fn word(self, index: usize) -> &'static AtomicU64 {
        // SAFETY: the area is never unmapped, and the index is kept inside it.
        unsafe { self.0.add(index.min(RINGS - 1)).as_ref() }
    }

    pub fn ring(self, index: usize) -> &'static Ring {
        // SAFETY: as above.
        unsafe { self.0.add(layout::ring_start(index.min(Self::ring_count() - 1))).cast().as_ref() }
    }

    #[inline(always)]
    fn mode(self) -> u64 {
        self.word(MODE).load(Relaxed)
    }

    /// If tospace has died, this switches the recorder off.
    #[inline(always)]
    pub fn has_owner(self) -> bool {
        let is_alive = self.word(OWNER).load(Relaxed) & OWNER_DIED == 0;
        if !is_alive {
            self.word(MODE).store(mode::OFF, Relaxed);
        }
        is_alive
    }

    pub fn notify(self) {
        self.word(HAS_WORK).store(1, SeqCst);
    }

    /// Spins, as sleeping is a system call. It gives up if tospace has gone, or is late.
    #[inline(always)]
    pub fn wait_until(self, mut is_done: impl FnMut() -> bool) {
        let (mut last, mut waited) = (None, 0);
        while !is_done() && self.may_wait() {
            let now = sys::now();
            waited += now.saturating_sub(last.replace(now).unwrap_or(now)).min(MAX_STEP);
            if waited > TIMEOUT {
                self.word(STALLED).store(1, Relaxed);
            }
            (0..4).for_each(|_| spin_loop());
        }
    }

    fn may_wait(self) -> bool {
        self.mode() != mode::OFF && self.has_owner() && self.word(STALLED).load(Relaxed) == 0
    }

    /// A request about the whole process. Only one thread makes any.
    pub fn process_request(self, request: u64) -> Option<u64> {
        // SAFETY: the words lie before the rings.
        self.request(unsafe { self.0.add(layout::PROCESS).cast().as_ref() }, request, 0)
    }

    /// Gives tospace's reply, if it comes in time.
    #[cold]
    pub fn request(self, block: &ControlBlock, request: u64, argument: u64) -> Option<u64> {
        if !self.may_wait() {
            return None;
        }
        let state = &block[control::STATE];
        block[control::REQUEST].store(request, Relaxed);
        block[control::ARGUMENT].store(argument, Relaxed);
        state.store(state::PENDING, Release);
        self.notify();
        self.wait_until(|| state.load(Acquire) == state::IDLE);
        loop {
            match state.compare_exchange(state::PENDING, state::IDLE, SeqCst, SeqCst) {
                Err(state::PATCHING) if self.has_owner() => spin_loop(),
                Err(state::IDLE) if self.mode() != mode::OFF => return Some(block[control::REPLY].load(Relaxed)),
                _ => return None,
            }
        }
    }
}
