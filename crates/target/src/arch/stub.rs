//! The stub that a patched function jumps to. It finishes by itself if tospace has died.

use std::arch::global_asm;
use std::slice;

use super::{Context, Registers};

/// How far past a stub its [`Switch`] lies.
pub(crate) const SWITCH_DISTANCE: u64 = 16 << 10;

/// The system calls that a stub makes.
pub(crate) const SYSCALLS: [i64; 3] = [libc::SYS_gettid, libc::SYS_rt_sigprocmask, libc::SYS_tkill];

global_asm!(
    ".pushsection .rodata.tospace_stub, \"a\"",
    ".globl tospace_stub, tospace_stub_unblocked, tospace_stub_raised, tospace_stub_end",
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
    // A tracer takes the thread out of the stub here. Without one, the stub switches itself off.
    "tospace_stub_raised:",
    "    mov dword ptr [rip + 2b + {switch}], 0",
    "    mov edi, {setmask}; mov rsi, rsp; xor edx, edx; mov eax, {sigprocmask}",
    "    syscall",
    "    add rsp, 16",
    "4:  pop r11; pop r10; pop rdi; pop rsi; pop rdx; pop rcx; pop rax",
    "5:  popfq",
    "    lea rsp, [rsp + {red_zone}]",
    "tospace_stub_end:",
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

/// The writable words that control one stub.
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
