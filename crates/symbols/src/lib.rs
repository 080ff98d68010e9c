//! ELF symbols, DWARF and unwinding for a tospace target.

mod cfi;
mod debug_file;
mod describe;
mod elf;
mod module;
mod modules;
mod portable;
mod stack;
mod symbol_table;
mod unwind;

pub use describe::demangle;
pub use elf::Reader;
pub use module::{Module, Section, Symbol};
pub use modules::Modules;
pub use stack::{FrameRegisters, ManagedFrames, Stack, StackFrame, Step};
pub use unwind::{Unwinder, unwind};
