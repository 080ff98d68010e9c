//! ELF symbols, DWARF and unwinding for a tospace target.

mod cfi;
mod debug_file;
mod describe;
mod declarations;
mod elf;
mod module;
mod modules;
mod portable;
mod stack;
mod symbol_table;
mod unwind;
mod types;

pub use describe::demangle;
pub use elf::Reader;
pub use module::{Module, Section, Symbol};
pub use modules::Modules;
pub use stack::{FrameRegisters, ManagedFrames, Stack, StackFrame, Step};
pub use unwind::{Unwinder, unwind};
pub use declarations::{Declaration, Declarations, ends_in};
pub use types::{Form, Layout, Member, TypeRef};
