//! What is particular to x86-64.

mod access;
mod context;
mod liveness;
mod prologue;
pub(crate) mod relocate;
pub(crate) mod signal_frame;
pub(crate) mod stub;
pub(crate) mod trampoline;

pub(crate) use access::{LONGEST_INSTRUCTION, is_load};
pub(crate) use context::{AUDIT_ARCHITECTURE, BREAKPOINT, Context, DEBUG_REGISTERS, SYSCALL};
pub(crate) use liveness::is_fourth_argument_dead;
pub use prologue::Prologue;

use crate::Address;

pub(crate) const MACHINE: object::elf::Machine = object::elf::EM_X86_64;
/// The bytes in a base page.
pub const PAGE: u64 = 4096;
/// The size of the kernel's `elf_prstatus`, and where its registers start.
pub(crate) const PRSTATUS_SIZE: usize = 336;
pub(crate) const PRSTATUS_REGISTERS: usize = 112;

/// The words of the kernel's `user_regs_struct`.
type Saved = [u64; 27];
/// Where each general register is among them.
const SAVED_AT: [usize; 17] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16];
const SAVED_FS_BASE: usize = 21;

/// Whether at most a page of bytes are all zero.
pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    bytes == &[0; PAGE as usize][..bytes.len()]
}

/// A thread's general registers, indexed by their DWARF numbers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    pub general: [u64; 17],
    /// The base of thread-local storage.
    pub thread_pointer: Address,
}

impl Registers {
    pub const NAMES: [&str; 17] = [
        "rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
        "rip",
    ];
    pub const RESULT: usize = 0;
    pub const FRAME_POINTER: usize = 6;
    pub const STACK_POINTER: usize = 7;
    pub const PC: usize = 16;
    /// The bytes below the stack pointer that a function may use.
    pub const RED_ZONE: u64 = 128;
    /// Those that a C function keeps for its caller.
    pub const CALLEE_SAVED: [usize; 6] = [3, 6, 12, 13, 14, 15];
    /// Where a C function finds its integer arguments.
    pub const ARGUMENTS: [usize; 6] = [5, 4, 1, 2, 8, 9];

    pub(crate) fn from_saved(saved: &Saved) -> Self {
        Self { general: SAVED_AT.map(|index| saved[index]), thread_pointer: Address(saved[SAVED_FS_BASE]) }
    }

    /// The segment selectors are those of any 64-bit process.
    pub(crate) fn to_saved(self) -> Saved {
        let mut saved = Saved::default();
        SAVED_AT.into_iter().zip(self.general).for_each(|(index, value)| saved[index] = value);
        (saved[SAVED_FS_BASE], saved[17], saved[20]) = (self.thread_pointer.0, 0x33, 0x2b);
        saved
    }

    pub fn pc(&self) -> Address {
        Address(self.general[Self::PC])
    }

    pub fn sp(&self) -> Address {
        Address(self.general[Self::STACK_POINTER])
    }

    /// A C function's integer argument, at its entry. `index` is below 6.
    pub fn argument(&self, index: usize) -> u64 {
        self.general[Self::ARGUMENTS[index]]
    }
}
