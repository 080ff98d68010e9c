//! The stops by which a new program gets from its exec to the point where its heap exists.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tospace_heap::{HeapError, Tracker};
use tospace_protocol::{Address, Error, ErrorKind, Phase};
use tospace_runtime::Runtime;
use tospace_symbols::Modules;
use tospace_target::{AT_ENTRY, Target, Thread, Tracer, Trap, TrapKind};

use crate::detect;

/// A runtime that its launcher loads with `dlopen`.
struct LateRuntime {
    launcher: &'static str,
    library: &'static str,
    /// A function that runs only once the library is relocated and initialised.
    entry: &'static str,
}

const LATE_RUNTIMES: &[LateRuntime] =
    &[LateRuntime { launcher: "libjli.so", library: "libjvm.so", entry: "JNI_CreateJavaVM" }];

/// What is known of a program so far. Its methods break once the program has a heap, or has reached its entry point with
/// no known runtime; until then they arm the next stop and resume it.
pub struct Startup {
    description: Option<PathBuf>,
    goal: Goal,
    pub modules: Arc<Modules>,
    pub runtime: Option<Arc<dyn Runtime>>,
    /// There is one if there is a runtime. It has observed the last stop.
    pub tracker: Option<Result<Tracker, HeapError>>,
}

/// Where the next hit will be.
#[derive(Clone, Copy)]
enum Goal {
    ProgramEntry,
    LoaderHook(&'static LateRuntime),
    RuntimeEntry,
    /// One of the scheme's own breakpoints.
    Heap,
}

impl Startup {
    pub fn new(tracer: &Tracer, description: Option<&Path>) -> Self {
        let (modules, description) = (Modules::new(tracer.process().clone()), description.map(Path::to_owned));
        Self { description, goal: Goal::ProgramEntry, modules, runtime: None, tracker: None }
    }

    /// For a program that is paused at its exec.
    pub fn run_to_entry(&mut self, tracer: &mut Tracer) -> Result<ControlFlow<()>, Error> {
        let no_entry = || Error::new(ErrorKind::LaunchFailed, "the program's auxiliary vector has no entry point");
        let entry = tracer.process().auxv(AT_ENTRY).ok_or_else(no_entry)?;
        self.run_to_address(tracer, Goal::ProgramEntry, Address(entry))
    }

    pub fn on_hit(&mut self, tracer: &mut Tracer, thread: &Thread) -> Result<ControlFlow<()>, Error> {
        if let (Goal::Heap, Some(Ok(tracker))) = (self.goal, &mut self.tracker) {
            tracker.hit(thread)?;
            return self.run_to_heap(tracer);
        }
        self.modules.refresh();
        let late = match self.goal {
            Goal::ProgramEntry => LATE_RUNTIMES.iter().find(|late| self.modules.named(late.launcher).is_some()),
            Goal::LoaderHook(late) => Some(late),
            Goal::RuntimeEntry | Goal::Heap => None,
        };
        match late.and_then(|late| self.way_to_library(late)) {
            Some((goal, address)) => self.run_to_address(tracer, goal, address),
            None => self.detect(tracer),
        }
    }

    /// For a program whose runtime is loaded, if it has one.
    pub fn detect(&mut self, tracer: &mut Tracer) -> Result<ControlFlow<()>, Error> {
        self.runtime = detect(&self.modules, self.description.as_deref())?;
        self.tracker = self.runtime.as_ref().map(|runtime| runtime.scheme().map(Tracker::new));
        if let Some(Ok(tracker)) = &mut self.tracker {
            tracker.observe_pause(&tracer.pause()?)?;
        }
        self.run_to_heap(tracer)
    }

    fn way_to_library(&self, late: &'static LateRuntime) -> Option<(Goal, Address)> {
        let find = |library, name| Some(self.modules.named(library)?.symbol(name)?.address);
        // The dynamic loader calls this empty function around every change to the list of libraries.
        let hook = find("ld-", "_dl_debug_state")?;
        Some(find(late.library, late.entry).map_or((Goal::LoaderHook(late), hook), |it| (Goal::RuntimeEntry, it)))
    }

    fn run_to_heap(&mut self, tracer: &mut Tracer) -> Result<ControlFlow<()>, Error> {
        let starting = self.tracker.iter_mut().flatten().find(|tracker| tracker.cycle().phase == Phase::Starting);
        if let Some(traps) = starting.and_then(|tracker| tracker.traps(true).ok()).filter(|traps| !traps.is_empty()) {
            return self.run_to(tracer, Goal::Heap, &traps);
        }
        self.modules.refresh();
        Ok(ControlFlow::Break(()))
    }

    fn run_to_address(&mut self, tracer: &mut Tracer, goal: Goal, address: Address) -> Result<ControlFlow<()>, Error> {
        self.run_to(tracer, goal, &[Trap { address, thread: None, kind: TrapKind::Execute }])
    }

    fn run_to(&mut self, tracer: &mut Tracer, goal: Goal, traps: &[Trap]) -> Result<ControlFlow<()>, Error> {
        self.goal = goal;
        tracer.pause()?;
        tracer.set_traps(traps)?;
        tracer.resume()?;
        Ok(ControlFlow::Continue(()))
    }
}
