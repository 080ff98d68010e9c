//! A process or a core: memory, threads, stops and breakpoints.

mod arch;
mod fake;
mod job;
mod memory;
mod target;

pub use arch::Registers;
pub use fake::FakeTarget;
pub use job::{Interrupted, Job};
pub use memory::{Memory, ReadError};
pub use target::{MappedFile, Mapping, Target, Thread, ThreadId};
pub use tospace_protocol::Address;
