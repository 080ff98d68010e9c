//! What is particular to Linux on x86-64. System calls are made directly, so `errno` never changes.

use core::arch::{asm, global_asm};
use core::sync::atomic::AtomicU64;

use crate::thread::Local;

pub const PAGE: usize = 4096;
pub const READ: usize = 1;
pub const WRITE: usize = 2;
pub const EXECUTE: usize = 4;
pub const MAP_SHARED: usize = 1;
pub const MAP_PRIVATE_ANONYMOUS: usize = 0x22;
pub const MAP_FIXED: usize = 0x10;
/// With `MREMAP_MAYMOVE`, which it needs.
pub const MREMAP_FIXED: usize = 3;
pub const MADV_REMOVE: usize = 9;
pub const MADV_DONTDUMP: usize = 16;
pub const MADV_WIPEONFORK: usize = 18;
/// The relocations that put a function's address in a word: `R_X86_64_64`, `GLOB_DAT` and `JUMP_SLOT`.
pub const ADDRESS_RELOCATIONS: [u32; 3] = [1, 6, 7];

const ESRCH: isize = -3;
const EFAULT: isize = -14;

#[repr(usize)]
pub enum Call {
    Open = 2,
    Close = 3,
    Mmap = 9,
    Mprotect = 10,
    Munmap = 11,
    Sigprocmask = 14,
    Pwrite = 18,
    Mremap = 25,
    Madvise = 28,
    Getpid = 39,
    Getppid = 110,
    Munlock = 150,
    Gettid = 186,
    Futex = 202,
    ClockGettime = 228,
    Tgkill = 234,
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
}

pub fn process_id() -> u64 {
    // SAFETY: it takes no argument.
    unsafe { Call::Getpid.make([]) as u64 }
}

pub fn parent_id() -> u64 {
    // SAFETY: it takes no argument.
    unsafe { Call::Getppid.make([]) as u64 }
}

pub fn thread_id() -> u64 {
    // SAFETY: it takes no argument.
    unsafe { Call::Gettid.make([]) as u64 }
}

pub fn has_ended(thread: u64) -> bool {
    // SAFETY: signal zero is never sent.
    unsafe { Call::Tgkill.make([process_id() as usize, thread as usize, 0]) == ESRCH }
}

#[cfg(embedded)]
pub fn trap() -> ! {
    // SAFETY: it raises SIGILL.
    unsafe { asm!("ud2", options(noreturn)) }
}

/// The monotonic clock, in nanoseconds.
pub fn now() -> u64 {
    let mut time = [0u64; 2];
    // SAFETY: the kernel writes one timespec.
    unsafe { Call::ClockGettime.make([1, &raw mut time as usize]) };
    time[0] * 1_000_000_000 + time[1]
}

pub fn wake(futex: &AtomicU64) {
    // SAFETY: FUTEX_WAKE touches no memory.
    unsafe { Call::Futex.make([futex.as_ptr() as usize, 1, 1]) };
}

/// Sleeps while the word is 1, for less than a second.
pub fn sleep_on(futex: &AtomicU64, nanoseconds: u64) {
    // SAFETY: FUTEX_WAIT reads the word and the timespec.
    unsafe { Call::Futex.make([futex.as_ptr() as usize, 0, 1, [0, nanoseconds].as_ptr() as usize]) };
}

/// The kernel reads the set before it rejects the operation.
pub fn is_readable(address: u64) -> bool {
    // SAFETY: with no valid operation the mask stays as it is.
    address != 0 && unsafe { Call::Sigprocmask.make([usize::MAX, address as usize, 0, 8]) } != EFAULT
}

/// The kernel adds zero to the word, atomically.
pub fn is_writable(address: usize) -> bool {
    const WAKE_OP_PRIVATE: usize = 5 | 128;
    const ADD_ZERO: usize = 1 << 28;
    // SAFETY: the word keeps its value, and nobody waits on it.
    unsafe { Call::Futex.make([address, WAKE_OP_PRIVATE, 0, 0, address, ADD_ZERO]) != EFAULT }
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

/// The calling thread's own state.
#[inline(always)]
pub fn local() -> &'static Local {
    let address: *const Local;
    // SAFETY: this is the ABI's sequence for the variable above. Zeros are a valid `Local`, and as it is not `Sync` the
    // reference cannot leave its thread.
    unsafe {
        asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + tospace_local@GOTTPOFF]",
            out(reg) address,
            options(pure, nomem, nostack),
        );
        &*address
    }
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

/// Defines a function that takes a path and then a list of arguments, and passes them to `$vector` as an array.
macro_rules! gather_arguments {
    ($name:ident, $vector:path) => {
        #[unsafe(naked)]
        pub unsafe extern "C" fn $name() {
            // With the return address out of the way, the arguments in registers join those on the stack.
            core::arch::naked_asm!(
                "pop rax",
                "push r9", "push r8", "push rcx", "push rdx", "push rsi",
                "mov rsi, rsp",
                "push rax",
                "call {}",
                "pop rcx",
                "add rsp, 40",
                "push rcx",
                "ret",
                sym $vector,
            )
        }
    };
}
pub(crate) use gather_arguments;
