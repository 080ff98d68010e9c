//! The frames by which a thread returns from a call that tospace made it run, with no tracer to help it.

use super::Context;
use crate::{Address, Registers};

/// The ways to write `rt_sigreturn()`, which the C library has for its signal handlers.
const SIGNAL_RETURNS: [&[u8]; 2] = [b"\x48\xc7\xc0\x0f\0\0\0\x0f\x05", b"\xb8\x0f\0\0\0\x0f\x05"];
/// `mov rax, [rip + …]`, by which `__errno_location` loads the variable's offset from the thread pointer.
const LOAD_RELATIVE: &[u8] = b"\x48\x8b\x05";
/// The register set that holds the vector registers, in the format of `xsave`.
pub const VECTOR_STATE: usize = 0x202;
pub const LARGEST_VECTOR_STATE: usize = 16 << 10;
/// A return address and a `ucontext_t`, rounded so that what follows is aligned alike.
const FRAME_BYTES: u64 = 40 * 8;

const DIRECTION_FLAG: u64 = 1 << 10;

pub fn find_signal_return(code: &[u8]) -> Option<u64> {
    SIGNAL_RETURNS.iter().find_map(|stub| memchr::memmem::find(code, stub)).map(|offset| offset as u64)
}

/// From the first bytes of `__errno_location`, the distance to the word that holds errno's offset.
pub fn find_errno_offset(code: &[u8]) -> Option<i64> {
    let operand = memchr::memmem::find(code, LOAD_RELATIVE)? + LOAD_RELATIVE.len();
    Some(operand as i64 + 4 + i64::from(i32::from_le_bytes(*code[operand..].first_chunk()?)))
}

/// The vector registers as a signal frame holds them. Parts in their first state are left out, as the kernel refuses a
/// size beyond what the thread has permission to use.
pub fn vector_area(state: &[u8]) -> Option<Vec<u8>> {
    const SOFTWARE_BYTES: usize = 464;
    const MAGIC: [u32; 2] = [0x4650_5853, 0x4650_5845];
    let in_use = u64::from_le_bytes(*state.get(512..)?.first_chunk()?) | 0b11;
    let end = |part| {
        // SAFETY: every x86-64 processor has the instruction.
        #[allow(unused_unsafe, reason = "it is safe since Rust 1.94")]
        let found = unsafe { std::arch::x86_64::__cpuid_count(0xd, part) };
        found.ebx + found.eax
    };
    let size = (2..63).filter(|part| in_use >> part & 1 != 0).map(end).fold(576, u32::max);
    let mut area = state.get(..size as usize)?.to_vec();
    let software = [MAGIC[0], size + 4, in_use as u32, (in_use >> 32) as u32, size, 0, 0, 0, 0, 0, 0, 0];
    area[SOFTWARE_BYTES..512].copy_from_slice(software.map(u32::to_le_bytes).as_flattened());
    area.extend(MAGIC[1].to_le_bytes());
    Some(area)
}

/// The place of a new frame below `top`, aligned as a function's return address is.
pub fn frame_below(top: Address) -> Address {
    Address((top - FRAME_BYTES).0 & !15) - 8
}

impl Context {
    /// The thread at the entry of a function, whose return address is at `sp`.
    pub fn calling(mut self, function: Address, sp: Address, arguments: &[u64]) -> Self {
        let mut registers = self.registers();
        Registers::ARGUMENTS.iter().zip(arguments).for_each(|(&place, &value)| registers.general[place] = value);
        registers.general[Registers::PC] = function.0;
        registers.general[Registers::STACK_POINTER] = sp.0;
        registers.general[Registers::RESULT] = 0;
        self.set_registers(&registers);
        self.0.orig_rax = u64::MAX;
        self.0.eflags &= !DIRECTION_FLAG;
        self
    }

    /// At the entry of `rt_sigreturn`: makes a harmless call in its place, and then comes back to try again.
    pub fn deferred(mut self, signal_return: Address) -> Self {
        (self.0.orig_rax, self.0.rip) = (libc::SYS_gettid as u64, signal_return.0);
        self
    }

    pub fn syscall_number(&self) -> u64 {
        self.0.orig_rax
    }

    /// A function that returns into this frame ends up in this context, with these signals blocked.
    pub fn signal_frame(&self, signal_return: Address, vector_area: Address, blocked: u64) -> Vec<u8> {
        /// The frame has vector state, and a stack segment to restore.
        const FLAGS: u64 = 0b111;
        /// The kernel ignores an alternate stack with invalid flags, and so keeps the thread's own.
        const NO_STACK: [u64; 3] = [0, 0x70, 0];
        let it = &self.0;
        let parts: [&[u64]; 7] = [
            &[signal_return.0, FLAGS, 0],
            &NO_STACK,
            &[it.r8, it.r9, it.r10, it.r11, it.r12, it.r13, it.r14, it.r15],
            &[it.rdi, it.rsi, it.rbp, it.rbx, it.rdx, it.rax, it.rcx, it.rsp, it.rip, it.eflags],
            &[it.cs | it.ss << 48, 0, 0, 0, 0, vector_area.0],
            &[0; 8],
            &[blocked],
        ];
        parts.concat().into_iter().flat_map(u64::to_le_bytes).collect()
    }
}
