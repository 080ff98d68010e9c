//! What a runtime supplies to the engine.

mod file;
mod probes;

use std::sync::Arc;

pub use file::{FileFormat, HeapFile};
pub use probes::{Probes, Subject};
use tospace_heap::{HeapError, HeapScheme, Identity};
use tospace_native::NativeFacts;
use tospace_symbols::{ManagedFrames, Modules};

/// A runtime that was recognised in a target.
pub trait Runtime: Send + Sync {
    fn identity(&self) -> Identity;

    /// A new scheme for its heap, or why heap questions are refused.
    fn scheme(&self) -> Result<Box<dyn HeapScheme>, HeapError>;

    /// Names and steps over the frames of its generated code, reading the memory that `modules` read.
    fn frames(&self, _modules: &Arc<Modules>) -> Option<Arc<dyn ManagedFrames>> {
        None
    }

    /// Whether its view says anything of [threads](tospace_heap::HeapView::threads). If not, listing them takes no pause.
    fn describes_threads(&self) -> bool {
        false
    }

    /// Whether its event loops make an `epoll_wait` that fails with `EINTR` again, with the time that is left.
    fn repeats_epoll(&self) -> bool {
        false
    }

    /// The name of the format, if this is a [`HeapFile`].
    fn file_format(&self) -> Option<&'static str> {
        None
    }

    /// Its own part in `check`, for a launched program whose heap has just come to exist. With `every_call`, native code
    /// is provoked on all its calls, and not ever more rarely.
    fn probes(&self, _every_call: bool) -> Result<Option<Box<dyn Probes>>, HeapError> {
        Ok(None)
    }

    /// Whether the program reads nothing that a collection has vacated before it writes there again. `check` then makes
    /// that memory unreadable between collections, unless it is part of a thread's stack.
    fn leaves_vacated_memory_alone(&self) -> bool {
        false
    }

    /// What it knows of its native memory. Without this, only its heap's spaces are named.
    fn native(&self) -> Option<Arc<dyn NativeFacts>> {
        None
    }
}
