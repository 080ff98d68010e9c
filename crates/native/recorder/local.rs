//! A thread's own state: its choice of samples, its ring, and the bounds of its stack.

use core::arch::{asm, global_asm};
use core::cell::Cell;
use core::mem::offset_of;
use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::area::Ring;
use crate::layout::SAMPLE_INTERVAL;
use crate::sys;

static THREADS_SEEDED: AtomicU64 = AtomicU64::new(0);
static MAIN_STACK: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];

/// It starts as zeros.
pub struct Local {
    /// Bytes until the next sample. malloc's stub counts it down too.
    countdown: Cell<u64>,
    random: Cell<u64>,
    /// The run that the next two fields belong to.
    pub run: Cell<u64>,
    /// A ring that no other thread writes to.
    pub ring: Cell<Option<&'static Ring>>,
    /// How many times the thread has locked a shared ring.
    pub shared_writes: Cell<u64>,
    /// The stack that the thread was created with.
    stack: Cell<(u64, u64)>,
}

// Initial-exec storage: every other kind may call malloc at its first use.
global_asm!(
    ".pushsection .tbss,\"awT\",@nobits",
    ".balign 8",
    ".globl tospace_local",
    ".hidden tospace_local",
    "tospace_local: .zero {size}",
    ".popsection",
    size = const size_of::<Local>(),
);

/// The offset of a thread's `Local` from its thread pointer.
#[inline(always)]
fn offset() -> u64 {
    let offset;
    // SAFETY: this is the ABI's sequence for the variable above.
    unsafe {
        asm!("mov {}, qword ptr [rip + tospace_local@GOTTPOFF]", out(reg) offset, options(pure, nomem, nostack));
    }
    offset
}

pub fn countdown_offset() -> u64 {
    offset().wrapping_add(offset_of!(Local, countdown) as u64)
}

/// The kernel maps nothing of its own choice within the stack's limit, and the stack never shrinks.
pub fn find_main_stack() {
    let (top, size) = (sys::initial_stack_pointer(), sys::soft_limit(sys::RLIMIT_STACK).unwrap_or(u64::MAX));
    MAIN_STACK[0].store(top.saturating_sub(size.min(128 << 20)), Relaxed);
    MAIN_STACK[1].store(top, Relaxed);
}

/// The stack that glibc made for the calling thread, or was given for it. The main thread has none.
///
/// `struct pthread` lies at the top of that stack, and holds its start and its size in `stackblock` and
/// `stackblock_size`. Their offset differs between versions, so they are found by their values.
fn pthread_stack() -> Option<Range<u64>> {
    /// Words of the structure, past the thread's keys. It has 2,304 bytes or more in every version.
    const SEARCHED: Range<usize> = 0x600 / 8..0x800 / 8;
    let pointer = sys::thread_pointer();
    // SAFETY: the words are inside the structure.
    let word = |index: usize| unsafe { (pointer as *const u64).add(index).read_volatile() };
    let ends_here = |stack: &Range<u64>| stack.contains(&pointer) && stack.start != 0 && stack.end - pointer < 16 << 10;
    let found = SEARCHED.map(|index| word(index)..word(index).wrapping_add(word(index + 1))).find(ends_here)?;
    Some(found.start..pointer)
}

impl Local {
    #[inline(always)]
    pub fn get() -> &'static Self {
        // SAFETY: zeros are a valid `Local`, and as it is not `Sync` the reference cannot leave its thread.
        unsafe { &*(sys::thread_pointer().wrapping_add(offset()) as *const Self) }
    }

    /// The top of the stack that holds `sp`, unless that is a coroutine's or a signal handler's.
    #[inline(always)]
    pub fn stack_top(&self, sp: u64) -> Option<u64> {
        let (low, high) = self.stack.get();
        if (low..high).contains(&sp) { Some(high) } else { self.find_stack(sp) }
    }

    #[cold]
    fn find_stack(&self, sp: u64) -> Option<u64> {
        if self.stack.get().1 == 0 {
            let stack = pthread_stack().unwrap_or(MAIN_STACK[0].load(Relaxed)..MAIN_STACK[1].load(Relaxed));
            self.stack.set((stack.start, stack.end));
        }
        let (low, high) = self.stack.get();
        (low..high).contains(&sp).then_some(high)
    }

    /// Whether an allocation is a sample. Every byte has the same chance, whatever came before it.
    #[inline(always)]
    pub fn samples(&self, size: u64) -> bool {
        let left = self.countdown.get().saturating_sub(size.max(1));
        self.countdown.set(left);
        left == 0 && self.draw(size)
    }

    #[cold]
    fn draw(&self, size: u64) -> bool {
        let is_first = self.random.get() == 0;
        let seed = || sys::now() ^ sys::thread_pointer() ^ THREADS_SEEDED.fetch_add(1, Relaxed) << 40;
        let state = if is_first { seed() } else { self.random.get() }.wrapping_add(0x9e37_79b9_7f4a_7c16) | 1;
        self.random.set(state);
        let wide = u128::from(state) * u128::from(state ^ 0xe703_7ed1_a0b4_28db);
        let uniform = ((((wide >> 64) as u64 ^ wide as u64) >> 11) + 1) as f64 / (1u64 << 53) as f64;
        self.countdown.set((-logarithm(uniform) * SAMPLE_INTERVAL) as u64 + 1);
        !is_first || self.samples(size)
    }
}

/// The natural logarithm of a normal number, to five places. `core` has none.
fn logarithm(number: f64) -> f64 {
    let exponent = (number.to_bits() >> 52) as i64 - 1023;
    let mantissa = f64::from_bits(number.to_bits() & ((1 << 52) - 1) | 1023 << 52);
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let series = [7.0, 5.0, 3.0, 1.0].iter().fold(0.0, |sum, odd| sum * ratio * ratio + 1.0 / odd);
    exponent as f64 * core::f64::consts::LN_2 + 2.0 * ratio * series
}
