//! The recorder's hold on the shared memory, and its waits for tospace.

use core::ptr::{NonNull, null_mut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use crate::layout::{self, AREA_WORDS, DOORBELL, MODE, OWNER, OWNER_DIED, RING_WORDS, RINGS, STALLED, control};
use crate::sys::{self, Call, PAGE};

const BYTES: usize = AREA_WORDS * 8;
/// The longest that a thread waits for a tospace that is alive and does not answer, in nanoseconds.
const PATIENCE: u64 = 2_000_000_000;
/// How often a waiting thread looks whether tospace has died.
const GLANCE: u64 = 10_000_000;

/// A page that a forked child finds zeroed, so that it never writes to its parent's rings.
#[repr(C, align(4096))]
struct Current(AtomicPtr<AtomicU64>);

static CURRENT: Current = Current(AtomicPtr::new(null_mut()));
static RUNS: AtomicU64 = AtomicU64::new(0);
/// An area is never unmapped, as a thread may still be inside a hook. Runs take turns at two addresses.
static PLACES: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// The shared memory of one run.
#[derive(Clone, Copy)]
pub struct Area(NonNull<AtomicU64>);

impl Area {
    /// `None` where calls are to pass through.
    #[inline(always)]
    pub fn current() -> Option<Self> {
        NonNull::new(CURRENT.0.load(Acquire)).map(Self)
    }

    #[inline(always)]
    pub fn run(self) -> u64 {
        self.word(layout::RUN).load(Relaxed)
    }

    /// Maps a file that tospace has prepared. The error is a value for [`layout::STATUS`].
    pub fn map(descriptor: usize) -> Result<Self, u64> {
        if Self::current().is_some_and(|area| area.mode() != 0 && area.has_owner()) {
            return Err(layout::status::TAKEN);
        }
        let checked = |result: isize| usize::try_from(result).map_err(|_| result.unsigned_abs() as u64);
        let place = &PLACES[RUNS.load(Relaxed) as usize % 2];
        let earlier = place.load(Relaxed);
        // SAFETY: the calls concern only the recorder's own page and mappings. An earlier area is replaced in one step
        // by one that is all accessible.
        let start = unsafe {
            checked(Call::Madvise.make([&raw const CURRENT as usize, PAGE, sys::MADV_WIPEONFORK]))?;
            // Rings stay inaccessible until they are used, or `mlockall` would fill them all.
            let start = checked(Call::Mmap.make([0, BYTES, 0, sys::MAP_SHARED, descriptor, 0]))?;
            Call::Munlock.make([start, BYTES]);
            Call::Madvise.make([start, BYTES, sys::MADV_DONTDUMP]);
            let open = if earlier == 0 { RINGS * 8 } else { BYTES };
            let opened = checked(Call::Mprotect.make([start, open, sys::READ | sys::WRITE]));
            let placed = opened.and_then(|_| match earlier {
                0 => Ok(start),
                _ => checked(Call::Mremap.make([start, BYTES, BYTES, sys::MREMAP_FIXED, earlier])),
            });
            placed.inspect_err(|_| _ = Call::Munmap.make([start, BYTES]))?
        };
        place.store(start, Relaxed);
        NonNull::new(start as *mut AtomicU64).map(Self).ok_or(0)
    }

    /// Makes the hooks record here.
    pub fn activate(self) {
        self.word(layout::RUN).store(RUNS.fetch_add(1, Relaxed) + 1, Relaxed);
        CURRENT.0.store(self.0.as_ptr(), Release);
    }

    /// A word before the rings.
    #[inline(always)]
    pub fn word(self, index: usize) -> &'static AtomicU64 {
        // SAFETY: that part is accessible for good, and the index is kept inside it.
        unsafe { self.0.add(index.min(RINGS - 1)).as_ref() }
    }

    /// Makes a ring accessible.
    pub fn open_ring(self, index: usize) -> Option<&'static [AtomicU64; RING_WORDS]> {
        // SAFETY: the ring lies inside the mapping, and is lent only once it can be written.
        unsafe {
            let ring = self.0.add(RINGS + index % layout::MOST_RINGS * RING_WORDS);
            let opened = Call::Mprotect.make([ring.as_ptr() as usize, RING_WORDS * 8, sys::READ | sys::WRITE]) == 0;
            opened.then(|| ring.cast().as_ref())
        }
    }

    #[inline(always)]
    pub fn mode(self) -> u64 {
        self.word(MODE).load(Relaxed)
    }

    /// If tospace has died, this switches the recorder off and gives the memory back.
    #[inline(always)]
    pub fn has_owner(self) -> bool {
        let alive = self.word(OWNER).load(Relaxed) & OWNER_DIED == 0;
        if !alive {
            self.abandon();
        }
        alive
    }

    #[cold]
    fn abandon(self) {
        self.word(MODE).store(0, Relaxed);
        // SAFETY: it only zeroes the area, which every reader allows for. The first page goes on saying "off".
        unsafe { Call::Madvise.make([self.0.as_ptr() as usize + PAGE, BYTES - PAGE, sys::MADV_REMOVE]) };
    }

    pub fn ring_doorbell(self) {
        if self.word(DOORBELL).swap(1, SeqCst) == 0 {
            sys::wake(self.word(DOORBELL));
        }
    }

    /// Puts a question in a control block, and waits a limited time. True if it was answered.
    #[cold]
    pub fn ask(self, block: usize, question: u64) -> bool {
        let pending = self.word(block + control::PENDING);
        let may_wait = || self.mode() != 0 && self.has_owner() && self.word(STALLED).load(Relaxed) == 0;
        if !may_wait() {
            return false;
        }
        self.word(block + control::QUESTION).store(question, Relaxed);
        pending.store(1, Release);
        self.ring_doorbell();
        // A process that was stopped finds the time used up, so it is counted in glances too.
        let (deadline, mut glances) = (sys::now() + PATIENCE, 0);
        while pending.load(Acquire) != 0 && may_wait() {
            if glances > 10 && sys::now() > deadline {
                self.word(STALLED).store(1, Relaxed);
                return false;
            }
            sys::sleep_on(pending, GLANCE);
            glances += 1;
        }
        may_wait()
    }
}
