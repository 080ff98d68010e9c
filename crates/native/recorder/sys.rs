//! What is particular to Linux and glibc on x86-64.
//!
//! System calls are made directly, so `errno` never changes. Only start-up and an exec that tospace has approved make
//! any: a program may install a seccomp filter at any time.

use core::arch::asm;
use core::mem::transmute;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU64, AtomicUsize};

pub const PAGE: usize = 4096;
pub const READ: usize = 1;
pub const WRITE: usize = 2;
pub const EXECUTE: usize = 4;
pub const MAP_SHARED: usize = 1;
pub const MAP_PRIVATE_ANONYMOUS: usize = 0x22;
pub const MAP_FIXED: usize = 0x10;
/// With `MREMAP_MAYMOVE`, which it needs.
pub const MREMAP_FIXED: usize = 3;
pub const MADV_DONTDUMP: usize = 16;
pub const MADV_WIPEONFORK: usize = 18;
pub const RLIMIT_STACK: usize = 3;
pub const RLIMIT_AS: usize = 9;

/// The vDSO's `clock_gettime`, or zero if the process has none.
pub static CLOCK: AtomicUsize = AtomicUsize::new(0);

#[repr(usize)]
pub enum Call {
    Open = 2,
    Close = 3,
    Mmap = 9,
    Mprotect = 10,
    Munmap = 11,
    Pwrite = 18,
    Mremap = 25,
    Madvise = 28,
    Getpid = 39,
    Getppid = 110,
    Munlock = 150,
    ClockGettime = 228,
    Prlimit = 302,
}

impl Call {
    /// Gives the result, or an error number negated.
    ///
    /// # Safety
    /// The call must be sound with these arguments.
    pub unsafe fn make<const N: usize>(self, given: [usize; N]) -> isize {
        let argument = |index: usize| given.get(index).copied().unwrap_or(0);
        let result;
        // SAFETY: by the caller's promise; the kernel changes only the registers named.
        unsafe {
            asm!(
                "syscall",
                inlateout("rax") self as usize => result,
                in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
                in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
                lateout("rcx") _, lateout("r11") _,
                options(nostack),
            );
        }
        result
    }

    /// Gives the result, or an error number.
    ///
    /// # Safety
    /// As for [`make`](Self::make).
    pub unsafe fn checked<const N: usize>(self, given: [usize; N]) -> Result<usize, u64> {
        // SAFETY: by the caller's promise.
        let result = unsafe { self.make(given) };
        usize::try_from(result).map_err(|_| result.unsigned_abs() as u64)
    }
}

pub fn process_id() -> u64 {
    // SAFETY: it takes no argument.
    unsafe { Call::Getpid.make([]) as u64 }
}

pub fn parent_id() -> u64 {
    // SAFETY: it takes no argument.
    unsafe { Call::Getppid.make([]) as u64 }
}

/// `None` if there is no limit.
pub fn soft_limit(resource: usize) -> Option<u64> {
    let mut limits = [0u64; 2];
    // SAFETY: the kernel writes one `struct rlimit64`.
    unsafe { Call::Prlimit.make([0, resource, 0, &raw mut limits as usize]) };
    Some(limits[0]).filter(|&limit| limit != u64::MAX)
}

#[cfg(embedded)]
pub fn trap() -> ! {
    // SAFETY: it raises SIGILL.
    unsafe { asm!("ud2", options(noreturn)) }
}

/// The monotonic clock, in nanoseconds. The vDSO reads the coarse one with no system call and no `rdtsc`.
pub fn now() -> u64 {
    const CLOCK_MONOTONIC_COARSE: usize = 6;
    let mut time = [0u64; 2];
    // SAFETY: either writes one timespec.
    unsafe {
        match transmute::<usize, Option<extern "C" fn(usize, *mut [u64; 2]) -> i32>>(CLOCK.load(Relaxed)) {
            Some(clock_gettime) => _ = clock_gettime(CLOCK_MONOTONIC_COARSE, &raw mut time),
            None => _ = Call::ClockGettime.make([CLOCK_MONOTONIC_COARSE, &raw mut time as usize]),
        }
    }
    time[0] * 1_000_000_000 + time[1]
}

/// Keeps the compiler from using an equal value in its place.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: it does nothing.
    unsafe { asm!("/* {} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags)) };
    value
}

/// Starts to take a cache line from the processor that last read it.
#[inline(always)]
pub fn prepare_to_write(word: &AtomicU64) {
    // SAFETY: a prefetch changes nothing.
    unsafe { asm!("prefetchw [{}]", in(reg) word, options(nostack, preserves_flags, readonly)) };
}

/// The address of the thread's `struct pthread`. No two live threads have the same.
#[inline(always)]
pub fn thread_pointer() -> u64 {
    let pointer;
    // SAFETY: the ABI keeps the pointer in the first word that it points to.
    unsafe { asm!("mov {}, qword ptr fs:[0]", out(reg) pointer, options(pure, nomem, nostack, preserves_flags)) };
    pointer
}

unsafe extern "C" {
    static __libc_stack_end: u64;
}

/// The address of `argc` on the main thread's stack. It is zero while a program that has its own copy of the variable
/// is not yet relocated.
pub fn initial_stack_pointer() -> u64 {
    // SAFETY: only the loader writes it, before any thread is created.
    unsafe { __libc_stack_end }
}

/// The frame of a hook, which holds its caller's frame pointer and then the return address.
#[derive(Clone, Copy)]
pub struct HookFrame(*const [u64; 2]);

/// The registers that unwinding needs.
#[derive(Clone, Copy)]
pub struct Caller {
    pub pc: u64,
    pub sp: u64,
    pub fp: u64,
}

impl HookFrame {
    /// The frame of the function that this is inlined into.
    #[inline(always)]
    pub fn here() -> Self {
        let frame;
        // SAFETY: it only reads a register. Without `nostack` the compiler sets the frame up first.
        unsafe { asm!("mov {}, rbp", out(reg) frame, options(nomem, preserves_flags)) };
        Self(frame)
    }

    /// # Safety
    /// The hook must not have returned, or left by a tail call.
    #[inline(always)]
    pub unsafe fn caller(self) -> Caller {
        // SAFETY: the recorder is built with frame pointers.
        let [fp, pc] = unsafe { self.0.read_volatile() };
        Caller { pc, sp: self.0 as u64 + 16, fp }
    }
}

/// The address at which a hooked function runs without its hook.
///
/// A stub passes it in `xmm0`, so the integer arguments stay where they are, however many the function has.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Original(f64);

impl Original {
    /// # Safety
    /// The arguments must be right for the function.
    #[inline(always)]
    pub unsafe fn call(self, first: u64, second: u64, third: u64) -> u64 {
        // SAFETY: a function ignores the argument registers that it has no use for.
        unsafe { transmute::<u64, extern "C" fn(u64, u64, u64) -> u64>(self.0.to_bits())(first, second, third) }
    }

    /// # Safety
    /// As for [`call`](Self::call).
    #[inline(always)]
    pub unsafe fn call_with_six(self, [a, b, c, d, e, f]: [u64; 6]) -> u64 {
        // SAFETY: as above.
        unsafe {
            transmute::<u64, extern "C" fn(u64, u64, u64, u64, u64, u64) -> u64>(self.0.to_bits())(a, b, c, d, e, f)
        }
    }
}
