//! Runs a new program up to the point where its heap exists.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use tospace_heap::{HeapError, Tracker};
use tospace_protocol::{Error, ErrorKind, Exited};
use tospace_runtime::Runtime;
use tospace_symbols::Modules;
use tospace_target::own_memory::restore_oom_score;
use tospace_target::{Event, Thread, Tracer};

use crate::startup::Startup;

/// A program in a pause. With no known runtime it is stopped at its entry point.
pub struct Launched {
    pub tracer: Tracer,
    pub modules: Arc<Modules>,
    pub runtime: Option<Arc<dyn Runtime>>,
    /// There is one if there is a runtime. It has observed this moment.
    pub tracker: Option<Result<Tracker, HeapError>>,
    pub threads: Vec<Thread>,
}

/// A program that runs towards its heap. It can block for any time on the way, so its owner does the waiting.
///
/// A launch that fails leaves no program behind.
pub struct Launch {
    tracer: Tracer,
    description: Option<PathBuf>,
    startup: Startup,
}

impl Launch {
    pub fn start(mut command: Command, description: Option<&Path>) -> Result<Self, Error> {
        restore_oom_score(&mut command);
        let mut tracer = Tracer::launch(command)?;
        let mut startup = Startup::new(&tracer, description);
        let _ = startup.run_to_entry(&mut tracer).inspect_err(|_| tracer.kill())?;
        Ok(Self { tracer, description: description.map(Path::to_owned), startup })
    }

    pub fn tracer(&mut self) -> &mut Tracer {
        &mut self.tracer
    }

    /// Breaks when the program has gone as far as it should: call [`finish`](Self::finish) then.
    pub fn on_event(&mut self, event: Result<Event, Error>) -> Result<ControlFlow<()>, Error> {
        let outcome = event.and_then(|event| match event {
            Event::Hit { thread, .. } => self.startup.on_hit(&mut self.tracer, &thread),
            Event::Exec => {
                self.startup = Startup::new(&self.tracer, self.description.as_deref());
                self.startup.run_to_entry(&mut self.tracer)
            }
            Event::Exited(exited) => Err(ended_early(&exited)),
            _ => Ok(ControlFlow::Continue(())),
        });
        outcome.inspect_err(|_| self.tracer.kill())
    }

    pub fn finish(self) -> Result<Launched, Error> {
        let Self { mut tracer, startup: Startup { modules, runtime, tracker, .. }, .. } = self;
        let threads = tracer.pause().and_then(|threads| tracer.set_traps(&[]).map(|()| threads));
        let threads = threads.inspect_err(|_| tracer.kill())?;
        Ok(Launched { tracer, modules, runtime, tracker, threads })
    }
}

/// The error for a program that has ended before it had a heap.
pub fn ended_early(exited: &Exited) -> Error {
    let how = match (exited.status, exited.signal) {
        (Some(status), _) => format!("exited with status {status}"),
        (_, Some(signal)) => format!("was killed by signal {signal}"),
        _ => "ended".into(),
    };
    Error::new(ErrorKind::LaunchFailed, format!("the program {how} before it had a heap: check its arguments"))
}
