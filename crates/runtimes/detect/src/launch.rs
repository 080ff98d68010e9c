//! Runs a new program up to the point where its heap exists.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use tospace_heap::{HeapError, Tracker};
use tospace_protocol::{Address, Error, ErrorKind, Exited, Phase};
use tospace_symbols::Modules;
use tospace_target::own_memory::restore_oom_score;
use tospace_target::{AT_ENTRY, Event, Target, Thread, Tracer, Trap, TrapKind};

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

/// Waits for the program's next event, or fails if the launch is cancelled. The caller may do other work meanwhile,
/// since a program can block for any time before it has a heap.
type NextEvent<'a> = &'a mut dyn FnMut(&mut Tracer) -> Result<Event, Error>;

/// Why a run to a trap ended elsewhere.
enum NoHit {
    Exec,
    Failed(Error),
}

impl<E: Into<Error>> From<E> for NoHit {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// A launch that fails leaves no program behind.
pub fn launch(mut command: Command, description: Option<&Path>, next_event: NextEvent) -> Result<Launched, Error> {
    restore_oom_score(&mut command);
    let mut child = Child { tracer: Tracer::launch(command)?, next_event };
    loop {
        let modules = Modules::new(child.tracer.process().clone());
        match child.run_to_heap(&modules, description) {
            Ok((runtime, tracker)) => {
                let threads = child.tracer.pause()?;
                child.tracer.set_traps(&[])?;
                return Ok(Launched { tracer: child.tracer, modules, runtime, tracker, threads });
            }
            Err(NoHit::Exec) => {}
            Err(NoHit::Failed(error)) => {
                child.tracer.kill();
                return Err(error);
            }
        }
    }
}

type Found = (Option<Arc<dyn Runtime>>, Option<Result<Tracker, HeapError>>);

struct Child<'a> {
    tracer: Tracer,
    next_event: NextEvent<'a>,
}

impl Child<'_> {
    fn run_to_heap(&mut self, modules: &Arc<Modules>, description: Option<&Path>) -> Result<Found, NoHit> {
        if let Some(entry) = self.tracer.process().auxv(AT_ENTRY) {
            self.run_to_address(modules, Address(entry))?;
        }
        if let Some(late) = LATE_RUNTIMES.iter().find(|late| modules.named(late.launcher).is_some()) {
            self.run_to_library(modules, late)?;
        }
        let Some(runtime) = detect(modules, description)? else { return Ok((None, None)) };
        let mut tracker = runtime.scheme().map(Tracker::new);
        if let Ok(tracker) = &mut tracker {
            tracker.observe_pause(&self.tracer.pause()?)?;
            while tracker.cycle().phase == Phase::Starting {
                let Some(traps) = tracker.traps(true).ok().filter(|traps| !traps.is_empty()) else { break };
                tracker.hit(&self.run_to(&traps)?)?;
            }
            modules.refresh();
        }
        Ok((Some(runtime), Some(tracker)))
    }

    fn run_to_library(&mut self, modules: &Modules, late: &LateRuntime) -> Result<(), NoHit> {
        let find = |library, name| Some(modules.named(library)?.symbol(name)?.address);
        // The dynamic loader calls this empty function around every change to the list of libraries.
        let Some(hook) = find("ld-", "_dl_debug_state") else { return Ok(()) };
        loop {
            if let Some(entry) = find(late.library, late.entry) {
                return self.run_to_address(modules, entry);
            }
            self.run_to_address(modules, hook)?;
        }
    }

    fn run_to_address(&mut self, modules: &Modules, address: Address) -> Result<(), NoHit> {
        self.run_to(&[Trap { address, thread: None, kind: TrapKind::Execute }])?;
        modules.refresh();
        Ok(())
    }

    /// Resumes the program until a thread hits one of `traps`, and leaves that thread held there.
    fn run_to(&mut self, traps: &[Trap]) -> Result<Thread, NoHit> {
        self.tracer.pause()?;
        self.tracer.set_traps(traps)?;
        self.tracer.resume()?;
        loop {
            match (self.next_event)(&mut self.tracer)? {
                Event::Hit { thread, .. } => return Ok(thread),
                Event::Exec => return Err(NoHit::Exec),
                Event::Exited(exited) => return Err(ended_early(&exited).into()),
                _ => {}
            }
        }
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
