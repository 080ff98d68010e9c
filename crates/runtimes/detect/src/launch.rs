//! Runs a new program up to the point where its heap exists.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use tospace_heap::{HeapError, Tracker};
use tospace_job::Job;
use tospace_protocol::{Address, Error, ErrorKind, Exited, Phase};
use tospace_symbols::Modules;
use tospace_target::own_memory::restore_oom_score;
use tospace_target::{AT_ENTRY, Event, EventHandler, Target, Thread, Tracer, Trap, TrapKind, run_event_loop};

use crate::detect;
use tospace_runtime::Runtime;

/// A runtime that its launcher loads with `dlopen`.
struct LateRuntime {
    launcher: &'static str,
    library: &'static str,
    /// A function that runs only once the library is relocated and initialised.
    entry: &'static str,
}

const LATE_RUNTIMES: &[LateRuntime] =
    &[LateRuntime { launcher: "libjli.so", library: "libjvm.so", entry: "JNI_CreateJavaVM" }];

/// A program in a pause. With no known runtime it is stopped at its entry point.
pub struct Launched {
    pub tracer: Tracer,
    pub modules: Arc<Modules>,
    pub runtime: Option<Arc<dyn Runtime>>,
    /// There is one if there is a runtime. It has observed this moment.
    pub tracker: Option<Result<Tracker, HeapError>>,
    pub threads: Vec<Thread>,
}

/// Runs a launch on this thread, until the program has a heap or the job is interrupted.
pub fn launch(command: Command, description: Option<&Path>, job: &Job) -> Result<Launched, Error> {
    let mut launching = Launching { launch: Launch::start(command, description)?, job };
    run_event_loop(&mut launching)?;
    launching.launch.finish()
}

struct Launching<'a> {
    launch: Launch,
    job: &'a Job,
}

impl EventHandler for Launching<'_> {
    fn tracer(&mut self) -> Option<&mut Tracer> {
        Some(self.launch.tracer())
    }

    fn job(&self) -> Option<&Job> {
        Some(self.job)
    }

    fn on_event(&mut self, event: Result<Event, Error>) -> Result<ControlFlow<()>, Error> {
        self.launch.on_event(event)
    }
}

/// A program that runs towards its heap. It can block for any time on the way, so its owner does the waiting.
///
/// A launch that fails leaves no program behind.
pub struct Launch {
    tracer: Tracer,
    description: Option<PathBuf>,
    modules: Arc<Modules>,
    goal: Goal,
    runtime: Option<Arc<dyn Runtime>>,
    tracker: Option<Result<Tracker, HeapError>>,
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

impl Launch {
    pub fn start(mut command: Command, description: Option<&Path>) -> Result<Self, Error> {
        restore_oom_score(&mut command);
        Self::after_exec(Tracer::launch(command)?, description)
    }

    /// Takes over a launched program that is paused at its exec.
    pub fn after_exec(tracer: Tracer, description: Option<&Path>) -> Result<Self, Error> {
        let (modules, description) = (Modules::new(tracer.process().clone()), description.map(Path::to_owned));
        let mut launch = Self { tracer, description, modules, goal: Goal::ProgramEntry, runtime: None, tracker: None };
        let _ = launch.run_to_entry().inspect_err(|_| launch.tracer.kill())?;
        Ok(launch)
    }

    pub fn tracer(&mut self) -> &mut Tracer {
        &mut self.tracer
    }

    /// Breaks when the program has gone as far as it should: call [`finish`](Self::finish) then.
    pub fn on_event(&mut self, event: Result<Event, Error>) -> Result<ControlFlow<()>, Error> {
        let outcome = event.and_then(|event| match event {
            Event::Hit { thread, .. } => self.on_hit(&thread),
            Event::Exec => {
                (self.modules, self.runtime, self.tracker) = (Modules::new(self.tracer.process().clone()), None, None);
                self.run_to_entry()
            }
            Event::Exited(exited) => Err(ended_early(&exited)),
            _ => Ok(ControlFlow::Continue(())),
        });
        outcome.inspect_err(|_| self.tracer.kill())
    }

    pub fn finish(self) -> Result<Launched, Error> {
        let Self { mut tracer, modules, runtime, tracker, .. } = self;
        let threads = tracer.pause().and_then(|threads| tracer.set_traps(&[]).map(|()| threads));
        let threads = threads.inspect_err(|_| tracer.kill())?;
        Ok(Launched { tracer, modules, runtime, tracker, threads })
    }

    fn run_to_entry(&mut self) -> Result<ControlFlow<()>, Error> {
        let no_entry = || Error::new(ErrorKind::LaunchFailed, "the program's auxiliary vector has no entry point");
        let entry = self.tracer.process().auxv(AT_ENTRY).ok_or_else(no_entry)?;
        self.run_to_address(Goal::ProgramEntry, Address(entry))
    }

    fn on_hit(&mut self, thread: &Thread) -> Result<ControlFlow<()>, Error> {
        if let (Goal::Heap, Some(Ok(tracker))) = (self.goal, &mut self.tracker) {
            tracker.hit(thread)?;
            return self.run_to_heap();
        }
        self.modules.refresh();
        let late = match self.goal {
            Goal::ProgramEntry => LATE_RUNTIMES.iter().find(|late| self.modules.named(late.launcher).is_some()),
            Goal::LoaderHook(late) => Some(late),
            Goal::RuntimeEntry | Goal::Heap => None,
        };
        if let Some((goal, address)) = late.and_then(|late| self.way_to_library(late)) {
            return self.run_to_address(goal, address);
        }
        self.runtime = detect(&self.modules, self.description.as_deref())?;
        self.tracker = self.runtime.as_ref().map(|runtime| runtime.scheme().map(Tracker::new));
        if let Some(Ok(tracker)) = &mut self.tracker {
            tracker.observe_pause(&self.tracer.pause()?)?;
        }
        self.run_to_heap()
    }

    fn way_to_library(&self, late: &'static LateRuntime) -> Option<(Goal, Address)> {
        let find = |library, name| Some(self.modules.named(library)?.symbol(name)?.address);
        // The dynamic loader calls this empty function around every change to the list of libraries.
        let hook = find("ld-", "_dl_debug_state")?;
        Some(find(late.library, late.entry).map_or((Goal::LoaderHook(late), hook), |it| (Goal::RuntimeEntry, it)))
    }

    fn run_to_heap(&mut self) -> Result<ControlFlow<()>, Error> {
        let starting = self.tracker.iter_mut().flatten().find(|tracker| tracker.cycle().phase == Phase::Starting);
        if let Some(traps) = starting.and_then(|tracker| tracker.traps(true).ok()).filter(|traps| !traps.is_empty()) {
            return self.run_to(Goal::Heap, &traps);
        }
        self.modules.refresh();
        Ok(ControlFlow::Break(()))
    }

    fn run_to_address(&mut self, goal: Goal, address: Address) -> Result<ControlFlow<()>, Error> {
        self.run_to(goal, &[Trap { address, thread: None, kind: TrapKind::Execute }])
    }

    fn run_to(&mut self, goal: Goal, traps: &[Trap]) -> Result<ControlFlow<()>, Error> {
        self.goal = goal;
        self.tracer.pause()?;
        self.tracer.set_traps(traps)?;
        self.tracer.resume()?;
        Ok(ControlFlow::Continue(()))
    }
}

fn ended_early(exited: &Exited) -> Error {
    let how = match (exited.status, exited.signal) {
        (Some(status), _) => format!("exited with status {status}"),
        (_, Some(signal)) => format!("was killed by signal {signal}"),
        _ => "ended".into(),
    };
    Error::new(ErrorKind::LaunchFailed, format!("the program {how} before it had a heap: check its arguments"))
}
