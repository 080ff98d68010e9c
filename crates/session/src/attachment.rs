//! What workers may know of the target without asking the engine.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tospace_graph::Graph;
use tospace_heap::{Cycle, HandleFormat, HeapView, StartTable};
use tospace_native::Accounts;
use tospace_protocol::{Backtrace, Error, ErrorKind};
use tospace_runtime::Runtime;
use tospace_symbols::{ManagedFrames, Modules, unwind};
use tospace_target::{ProcessCopy, Snapshot, Target, Thread};

/// The target, for as long as it is attached.
pub struct Attachment {
    pub target: Arc<dyn Target>,
    pub modules: Arc<Modules>,
    pub description: Option<PathBuf>,
    /// A young process may load its runtime after the attach.
    pub runtime: OnceLock<Arc<dyn Runtime>>,
    pub spelling: HandleFormat,
    pub native: Accounts,
}

impl Attachment {
    pub fn new(modules: Arc<Modules>, description: Option<PathBuf>, spelling: HandleFormat) -> Self {
        let native = Accounts::new(modules.clone());
        Self { target: modules.target().clone(), modules, description, runtime: OnceLock::new(), spelling, native }
    }
}

/// One pause of the target, or the one moment of a core. What is worked out about it is kept here.
pub struct TargetState {
    pub attachment: Arc<Attachment>,
    pub snapshot: Arc<Snapshot>,
    /// They read the snapshot.
    pub modules: Arc<Modules>,
    /// Or why heap questions have no answer.
    pub cycle: Result<Cycle, Error>,
    /// Made when it is first asked for.
    pub view: OnceLock<Result<Arc<dyn HeapView>, Error>>,
    frames: OnceLock<Option<Arc<dyn ManagedFrames>>>,
    pub starts: StartTable,
    pub graph: Mutex<Option<Arc<Graph>>>,
}

impl TargetState {
    pub fn new(attachment: Arc<Attachment>, threads: Vec<Thread>, cycle: Result<Cycle, Error>) -> Self {
        let snapshot = Snapshot::new(attachment.target.clone(), threads);
        Self::of(attachment, snapshot, cycle)
    }

    /// The same moment, read from a copy that was made in it.
    pub fn over(&self, copy: Arc<ProcessCopy>) -> Self {
        Self::of(self.attachment.clone(), Snapshot::new(copy, self.snapshot.threads().to_vec()), self.cycle.clone())
    }

    /// The same moment and snapshot, with a view of a part of it.
    pub fn with_view(&self, view: Arc<dyn HeapView>) -> Self {
        Self { view: Ok(view).into(), ..Self::of(self.attachment.clone(), self.snapshot.clone(), self.cycle.clone()) }
    }

    fn of(attachment: Arc<Attachment>, snapshot: Arc<Snapshot>, cycle: Result<Cycle, Error>) -> Self {
        let (modules, (view, frames, starts, graph)) = (attachment.modules.over(&snapshot), Default::default());
        Self { attachment, snapshot, modules, cycle, view, frames, starts, graph }
    }

    /// The runtime's own frames. The first call also brings the modules up to date.
    pub fn frames(&self) -> Option<&dyn ManagedFrames> {
        let read = || {
            self.modules.refresh();
            self.attachment.runtime.get()?.frames(&self.modules)
        };
        self.frames.get_or_init(read).as_deref()
    }

    /// The stack of one of the threads. The target may resume before the result is called.
    pub fn backtrace(&self, thread: &Thread) -> impl FnOnce() -> Backtrace + use<'_> {
        let (modules, managed) = (&self.modules, self.frames());
        unwind(modules, thread, managed).describe(modules, managed)
    }

    /// Fails if the target has been resumed.
    pub fn check(&self) -> Result<(), Error> {
        let message = "the target was resumed during the request: it was detached, or the pause budget ran out";
        if self.snapshot.is_expired() { Err(Error::new(ErrorKind::PauseBudget, message)) } else { Ok(()) }
    }
}
