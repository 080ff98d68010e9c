//! The machine code that tospace puts into a target. Each piece finishes by itself if tospace has died.

use std::arch::global_asm;
use std::slice;

use super::{Context, Registers};
use crate::Address;

/// How far past a stub its [`Switch`] lies.
pub(crate) const SWITCH_DISTANCE: u64 = 16 << 10;

/// The system calls that a stub makes, and those that map it.
pub(crate) const SYSCALLS: [i64; 5] =
    [libc::SYS_gettid, libc::SYS_rt_sigprocmask, libc::SYS_tkill, libc::SYS_mmap, libc::SYS_mprotect];

global_asm!(
    ".pushsection .rodata.tospace_stub, \"a\"",
    ".globl tospace_stub, tospace_stub_unblocked, tospace_stub_raised, tospace_stub_end",
    ".globl tospace_syscall, tospace_syscall_end",
    // If its switch names this thread, it sends the thread a signal that is ignored unless a tracer sees it.
    "tospace_stub:",
    "2:  lea rsp, [rsp - {red_zone}]",
    "    pushfq",
    "    cmp dword ptr [rip + 2b + {switch}], 0",
    "    je 5f",
    "    push rax; push rcx; push rdx; push rsi; push rdi; push r10; push r11",
    "    mov eax, {gettid}",
    "    syscall",
    "    mov ecx, [rip + 2b + {switch}]",
    "    cmp ecx, -1",
    "    je 3f",
    "    cmp ecx, eax",
    "    jne 4f",
    "3:  push rax",
    "    push qword ptr [rip + 2b + {switch} + 8]",
    "    mov edi, {unblock}; mov rsi, rsp; mov rdx, rsp; mov r10d, 8; mov eax, {sigprocmask}",
    "    syscall",
    "tospace_stub_unblocked:",
    "    mov edi, [rsp + 8]; mov esi, [rip + 2b + {switch} + 4]; mov eax, {tkill}",
    "    syscall",
    // A tracer takes the thread out of the stub here. So nobody listens, and the stub switches itself off.
    "tospace_stub_raised:",
    "    mov dword ptr [rip + 2b + {switch}], 0",
    "    mov edi, {setmask}; mov rsi, rsp; xor edx, edx; mov eax, {sigprocmask}",
    "    syscall",
    "    add rsp, 16",
    "4:  pop r11; pop r10; pop rdi; pop rsi; pop rdx; pop rcx; pop rax",
    "5:  popfq",
    "    lea rsp, [rsp + {red_zone}]",
    "tospace_stub_end:",
    "tospace_syscall:",
    "    syscall",
    "    pop rax; pop rdi; pop rsi; pop rdx; pop r10; pop r8; pop r9; pop rcx; pop r11",
    "    ret {red_zone}",
    "tospace_syscall_end:",
    ".popsection",
    red_zone = const Registers::RED_ZONE,
    switch = const SWITCH_DISTANCE,
    gettid = const libc::SYS_gettid,
    tkill = const libc::SYS_tkill,
    sigprocmask = const libc::SYS_rt_sigprocmask,
    unblock = const libc::SIG_UNBLOCK,
    setmask = const libc::SIG_SETMASK,
);

unsafe extern "C" {
    static tospace_stub: u8;
    static tospace_stub_unblocked: u8;
    static tospace_stub_raised: u8;
    static tospace_stub_end: u8;
    static tospace_syscall: u8;
    static tospace_syscall_end: u8;
}

fn between(start: *const u8, end: *const u8) -> &'static [u8] {
    // SAFETY: both are labels of the read-only section above, in this order.
    unsafe { slice::from_raw_parts(start, end.addr() - start.addr()) }
}

/// Code that stops a thread for its tracer, and then falls through with every register as it was.
pub(crate) fn code() -> &'static [u8] {
    between(&raw const tospace_stub, &raw const tospace_stub_end)
}

/// Where in [`code`] a thread stops if the signal was blocked and pending.
pub(crate) fn unblocked_at() -> u64 {
    between(&raw const tospace_stub, &raw const tospace_stub_unblocked).len() as u64
}

/// Where in [`code`] a thread stops otherwise.
pub(crate) fn raised_at() -> u64 {
    between(&raw const tospace_stub, &raw const tospace_stub_raised).len() as u64
}

/// The writable words that steer one stub.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Switch {
    /// The thread to stop, by the id that it knows itself by; zero for none.
    pub thread: u32,
    pub signal: libc::c_int,
}

impl Switch {
    pub const ANY_THREAD: u32 = u32::MAX;

    pub fn bytes(self) -> Vec<u8> {
        [&self.thread.to_le_bytes()[..], &self.signal.to_le_bytes(), &(1u64 << (self.signal - 1)).to_le_bytes()]
            .concat()
    }
}

/// The words that a stub has pushed when it stops.
pub(crate) const FRAME_WORDS: usize = 10;

/// Gives a thread that stopped in a stub the registers that it came with, but for its pc. Returns its signal mask.
pub(crate) fn unwind(context: &mut Context, frame: [u64; FRAME_WORDS]) -> u64 {
    let (r, mask) = (&mut context.0, frame[0]);
    [_, _, r.r11, r.r10, r.rdi, r.rsi, r.rdx, r.rcx, r.rax, r.eflags] = frame;
    r.rsp += FRAME_WORDS as u64 * 8 + Registers::RED_ZONE;
    r.orig_rax = u64::MAX;
    mask
}

/// Code that makes a system call, and then takes the thread back to where it was.
pub(crate) fn syscall_code() -> &'static [u8] {
    between(&raw const tospace_syscall, &raw const tospace_syscall_end)
}

/// A system call that a thread is made to make.
pub(crate) struct Syscall {
    /// The registers that start it.
    pub context: Context,
    /// What must lie at [`Self::frame_address`] first.
    pub frame: Vec<u8>,
}

impl Syscall {
    /// `code` is where [`syscall_code`] lies in the target.
    pub fn new(stopped: &Context, code: Address, number: libc::c_long, arguments: [u64; 6]) -> Self {
        let back = stopped.restarted().0;
        let words = [back.rax, back.rdi, back.rsi, back.rdx, back.r10, back.r8, back.r9, back.rcx, back.r11, back.rip];
        let mut r = stopped.0;
        [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9] = arguments;
        (r.rax, r.orig_rax, r.rip) = (number as u64, u64::MAX, code.0);
        r.rsp = r.rsp.wrapping_sub(Registers::RED_ZONE + size_of_val(&words) as u64);
        Self { context: Context(r), frame: words.iter().flat_map(|word| word.to_le_bytes()).collect() }
    }

    pub fn frame_address(&self) -> Address {
        Address(self.context.0.rsp)
    }

    /// Whether a thread is in this call or just past it, and not in one that a signal's handler makes.
    pub fn is_at(&self, now: &Context) -> bool {
        now.is_in_syscall() && (now.0.rip, now.0.rsp) == (self.context.0.rip + 2, self.context.0.rsp)
    }
}
