//! What is particular to x86-64.

mod context;
pub(crate) mod relocate;
pub(crate) mod stub;

pub(crate) use context::{BREAKPOINT, Context, DEBUG_REGISTERS};

use crate::Address;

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
    /// Where a C function finds its integer arguments.
    pub const ARGUMENTS: [usize; 6] = [5, 4, 1, 2, 8, 9];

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
