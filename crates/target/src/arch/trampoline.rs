//! The code by which a thread makes an injected system call, and gets back to where it was with no tracer to help it.
//!
//! It touches no stack and no flag: what it restores is in its own instructions.

use super::Context;
use crate::{Address, ThreadId};

/// The room that a trampoline takes.
pub(crate) const LENGTH: usize = 176;
/// A trampoline ends with a signal mask, the id of its thread, and this.
const MAGIC: [u8; 4] = *b"tsp1";
const MASK_AT: usize = LENGTH - 16;
const SYSCALL: [u8; 2] = [0x0f, 0x05];

/// Registers, by their numbers in an instruction.
const RAX: u8 = 0;
const RCX: u8 = 1;
const RDX: u8 = 2;
const RSP: u8 = 4;
const RSI: u8 = 6;
const RDI: u8 = 7;

/// Code under construction. Each step may be added once.
#[derive(Default)]
pub(crate) struct Trampoline {
    code: Vec<u8>,
    mask: u64,
}

impl Trampoline {
    /// Makes the system call that the registers describe.
    pub fn syscall(&mut self) {
        self.code.extend(SYSCALL);
    }

    /// Closes the descriptor that the call returned. An error number is no descriptor, so that fails harmlessly.
    pub fn close_result(&mut self) {
        // mov edi, eax
        self.code.extend([0x89, 0xc7]);
        self.load(RAX, libc::SYS_close as u64);
        self.syscall();
    }

    pub fn set_signal_mask(&mut self, mask: u64) {
        self.mask = mask;
        // lea rsi, [rip + distance]
        let distance = (MASK_AT - (self.code.len() + 7)) as u32;
        self.code.extend([0x48, 0x8d, 0x35].into_iter().chain(distance.to_le_bytes()));
        for (register, value) in [(RDI, libc::SIG_SETMASK as u64), (RDX, 0), (10, 8)] {
            self.load(register, value);
        }
        self.load(RAX, libc::SYS_rt_sigprocmask as u64);
        self.syscall();
    }

    /// The system calls so far end here.
    pub fn position(&self) -> u64 {
        self.code.len() as u64
    }

    /// Goes on in `next`, restarting a system call that was interrupted there.
    pub fn finish(mut self, next: &Context, owner: ThreadId) -> Vec<u8> {
        let r = next.restarted().0;
        let arguments = [(RDI, r.rdi), (RSI, r.rsi), (RDX, r.rdx), (10, r.r10), (8, r.r8), (9, r.r9)];
        for (register, value) in arguments.into_iter().chain([(RAX, r.rax), (RCX, r.rcx), (11, r.r11), (RSP, r.rsp)]) {
            self.load(register, value);
        }
        // jmp [rip]
        self.code.extend([0xff, 0x25, 0, 0, 0, 0].into_iter().chain(r.rip.to_le_bytes()));
        self.code.resize(MASK_AT, 0);
        [&self.code[..], &self.mask.to_le_bytes(), &owner.0.to_le_bytes(), &MAGIC].concat()
    }

    /// `mov`, in its short form if the value has 32 bits.
    fn load(&mut self, register: u8, value: u64) {
        let (is_wide, is_extended) = (value > u32::MAX.into(), register >= 8);
        self.code.extend((is_wide || is_extended).then_some(0x40 | u8::from(is_wide) << 3 | u8::from(is_extended)));
        self.code.push(0xb8 | register & 7);
        self.code.extend(&value.to_le_bytes()[..if is_wide { 8 } else { 4 }]);
    }
}

/// The thread that some bytes were written for, if they are a trampoline.
pub(crate) fn owner(bytes: &[u8]) -> Option<ThreadId> {
    Some(ThreadId(u32::from_le_bytes(*bytes.strip_suffix(&MAGIC)?.last_chunk()?)))
}

impl Context {
    /// The thread at the start of a trampoline, with the stack pointer that its signal handlers may use.
    pub fn entering(mut self, trampoline: Address, sp: Address) -> Self {
        (self.0.rip, self.0.rsp, self.0.orig_rax) = (trampoline.0, sp.0, u64::MAX);
        self
    }

    pub fn with_syscall(mut self, number: libc::c_long, arguments: [u64; 6]) -> Self {
        let r = &mut self.0;
        [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9] = arguments;
        r.rax = number as u64;
        self
    }
}

#[cfg(test)]
mod tests {
    use iced_x86::{Decoder, DecoderOptions, Mnemonic};

    use super::*;

    #[test]
    fn the_longest_trampoline_fits_and_decodes() {
        // SAFETY: the structure is all integers.
        let context = Context(unsafe { std::mem::transmute::<[u64; 27], libc::user_regs_struct>([1 << 40; 27]) });
        let mut trampoline = Trampoline::default();
        trampoline.syscall();
        trampoline.close_result();
        trampoline.set_signal_mask(7);
        let bytes = trampoline.finish(&context, ThreadId(9));
        assert_eq!((bytes.len(), owner(&bytes)), (LENGTH, Some(ThreadId(9))));
        let instructions: Vec<_> = Decoder::new(64, &bytes, DecoderOptions::NONE).into_iter().collect();
        let operand = |mnemonic| {
            let at = instructions.iter().find(|it| it.mnemonic() == mnemonic).unwrap().ip_rel_memory_address();
            crate::words_in(&bytes[at as usize..]).next()
        };
        assert_eq!((operand(Mnemonic::Lea), operand(Mnemonic::Jmp)), (Some(7), Some(1 << 40)));
    }
}
