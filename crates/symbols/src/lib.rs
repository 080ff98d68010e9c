//! ELF symbols, DWARF and unwinding for a tospace target.

mod cfi;
mod debug_file;
mod declarations;
mod describe;
mod elf;
mod from_memory;
mod functions;
mod line_tables;
mod module;
mod modules;
mod portable;
mod stack;
mod symbol_table;
mod thread_storage;
mod types;
mod unwind;

pub use declarations::{Declaration, Declarations, ends_in};
pub use describe::demangle;
pub use elf::Reader;
pub use functions::Inlined;
pub use module::{Module, Section, Symbol};
pub use modules::Modules;
pub use stack::{FrameLayout, FrameRegisters, ManagedFrames, Stack, StackFrame, Step};
pub use thread_storage::ThreadStorage;
pub use types::{Form, Layout, Member, TypeRef};
pub use unwind::{Unwinder, unwind};
