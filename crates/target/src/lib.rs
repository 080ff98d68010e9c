//! A process or a core: memory, threads, stops and breakpoints.

#![allow(unsafe_code)]

mod arch;
mod cgroup;
mod copy;
mod core;
mod dump;
mod error;
mod event_loop;
mod fake;
mod file_watch;
mod mapped_file;
mod memory;
pub mod own_memory;
mod page_cache;
mod process;
mod shared;
mod snapshot;
mod target;
mod tracer;

pub use arch::{PAGE, Prologue, Registers};
pub use cgroup::Cgroup;
pub use copy::{Copier, ProcessCopy, Rates, Remainder, WriteTracker};
pub use core::{Core, CoreError, Flaw, open_expanded};
pub use dump::{CarriedModule, Dump, DumpError, Written};
pub use error::ProcessError;
pub use event_loop::{CommandQueue, EventHandler, EventLoop, run_event_loop};
pub use fake::FakeTarget;
pub use file_watch::check_open_files;
pub use libc::{AT_BASE, AT_ENTRY, AT_RANDOM};
pub use mapped_file::MappedFile;
pub use memory::{Memory, ReadError, words_in};
pub use page_cache::PageCache;
pub use process::{Footprint, Pagemap, Process, footprints};
pub use shared::SharedMemory;
pub use snapshot::Snapshot;
pub use target::{Mapping, Target, Thread, ThreadId, holding, is_glibc};
pub use tospace_protocol::Address;
pub use tracer::{
    Argument, CallStubs, Event, Fork, ForkHandler, Held, PauseGuard, Seccomp, Tracer, Trap, TrapKind, Waker,
    detach_pending,
};
