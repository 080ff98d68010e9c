//! ELF symbols, DWARF and unwinding for a tospace target.

mod debug_file;
mod elf;
mod module;
mod modules;
mod stack;
mod symbol_table;

pub use elf::Reader;
pub use module::{Module, Section, Symbol};
pub use modules::Modules;
pub use stack::{FrameRegisters, ManagedFrames, Stack, StackFrame, Step};
