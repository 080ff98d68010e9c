//! Runs a new program up to the point where its heap exists.

use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use tospace_heap::{HeapError, Tracker};
use tospace_protocol::{Address, Error, ErrorKind, Exited, Phase};
use tospace_symbols::Modules;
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

/// A program in a pause. With no known runtime it stands at its entry point.
pub struct Launched {
    pub tracer: Tracer,
    pub modules: Arc<Modules>,
    pub runtime: Option<Arc<dyn Runtime>>,
    /// There is one if there is a runtime. It has observed this moment.
    pub tracker: Option<Result<Tracker, HeapError>>,
    pub threads: Vec<Thread>,
}

/// Why a run to a trap ended elsewhere.
enum Detour {
    Exec,
    Failed(Error),
}

impl<E: Into<Error>> From<E> for Detour {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub fn launch(command: Command, description: Option<&Path>) -> Result<Launched, Error> {
    let mut tracer = Tracer::launch(command)?;
    loop {
        let modules = Modules::new(tracer.process().clone());
        match run_to_heap(&mut tracer, &modules, description) {
            Ok((runtime, tracker)) => {
                let threads = tracer.pause()?;
                tracer.set_traps(&[])?;
                return Ok(Launched { tracer, modules, runtime, tracker, threads });
            }
            Err(Detour::Exec) => {}
            Err(Detour::Failed(error)) => return Err(error),
        }
    }
}

type Found = (Option<Arc<dyn Runtime>>, Option<Result<Tracker, HeapError>>);

fn run_to_heap(tracer: &mut Tracer, modules: &Arc<Modules>, description: Option<&Path>) -> Result<Found, Detour> {
    if let Some(entry) = tracer.process().auxv(AT_ENTRY) {
        run_to_address(tracer, modules, Address(entry))?;
    }
    if let Some(late) = LATE_RUNTIMES.iter().find(|late| modules.named(late.launcher).is_some()) {
        run_to_library(tracer, modules, late)?;
    }
    let Some(runtime) = detect(modules, description)? else { return Ok((None, None)) };
    let mut tracker = runtime.scheme().map(Tracker::new);
    if let Ok(tracker) = &mut tracker {
        tracker.observe_pause(&tracer.pause()?)?;
        while tracker.cycle().phase == Phase::Starting {
            let Some(traps) = tracker.traps(true).ok().filter(|traps| !traps.is_empty()) else { break };
            tracker.hit(&run_to(tracer, &traps)?)?;
        }
        modules.refresh();
    }
    Ok((Some(runtime), Some(tracker)))
}

fn run_to_library(tracer: &mut Tracer, modules: &Modules, late: &LateRuntime) -> Result<(), Detour> {
    let find = |library, name| Some(modules.named(library)?.symbol(name)?.address);
    // The dynamic loader calls this empty function around every change to the list of libraries.
    let Some(hook) = find("ld-", "_dl_debug_state") else { return Ok(()) };
    loop {
        if let Some(entry) = find(late.library, late.entry) {
            return run_to_address(tracer, modules, entry);
        }
        run_to_address(tracer, modules, hook)?;
    }
}

fn run_to_address(tracer: &mut Tracer, modules: &Modules, address: Address) -> Result<(), Detour> {
    run_to(tracer, &[Trap { address, thread: None, kind: TrapKind::Execute }])?;
    modules.refresh();
    Ok(())
}

/// Lets a program that stands still run to one of `traps`, and leaves that thread held there.
fn run_to(tracer: &mut Tracer, traps: &[Trap]) -> Result<Thread, Detour> {
    tracer.pause()?;
    tracer.set_traps(traps)?;
    tracer.resume()?;
    loop {
        match tracer.wait(None)? {
            Some(Event::Hit { thread, .. }) => return Ok(thread),
            Some(Event::Exec) => return Err(Detour::Exec),
            Some(Event::Exited(exited)) => return Err(ended_early(&exited).into()),
            _ => {}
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
