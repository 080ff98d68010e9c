//! Follows one process through every program that it runs, and starts a thread for each of its children.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, fs, mem};

use parking_lot::Mutex;
use tospace_job::Job;
use tospace_protocol::{Error, ErrorKind, Exited};
use tospace_runtimes::{Startup, ended_early};
use tospace_target::{Event, EventHandler, Fork, ForkHandler, Target, Tracer, run_event_loop};

use crate::checker::Checker;
use crate::run::{Run, file_name};
use crate::vacated::{Pages, make_accessible};

/// How long after a failed step the program may take to report that it has ended. A large one on a busy machine is slow.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

enum State {
    /// Only its children and its next exec are of interest.
    Unchecked,
    Starting(Box<Startup>),
    Checking(Box<Checker>),
}

/// What the child of a fork has from its parent.
#[derive(Clone, Default)]
struct Inheritance {
    program: PathBuf,
    /// The launched program, or what it last became by an exec.
    launched: PathBuf,
    /// Whether the child is checked before any exec.
    is_checked: bool,
    protected: Arc<Mutex<Pages>>,
}

struct Process<'a> {
    run: &'a Arc<Run>,
    /// Only the launched process has the request's.
    request: Option<&'a Job>,
    tracer: Tracer,
    state: State,
    /// The handler of forks has it too.
    own: Arc<Mutex<Inheritance>>,
    exit: Option<Exited>,
}

/// Follows the launched program, which is paused at its exec. Gives how it ended, unless it was killed.
pub fn follow_launched(run: &Arc<Run>, tracer: Tracer, request: &Job) -> Option<Exited> {
    let mut process = Process::new(run, Some(request), tracer, Inheritance::default());
    let begun = process.on_exec();
    process.follow(begun)
}

/// Returns once the child has its tracer.
fn follow_fork(run: &Arc<Run>, fork: Fork, parent: &Inheritance) {
    let protected = Arc::new(Mutex::new(parent.protected.lock().clone()));
    let (inherited, shared) = (Inheritance { protected, ..parent.clone() }, run.clone());
    let (adopting, adopted) = mpsc::channel::<()>();
    run.spawn(move || {
        let (shares_memory, tracer) = (fork.shares_memory, fork.adopt());
        drop(adopting);
        match tracer {
            Ok(tracer) => {
                let mut process = Process::new(&shared, None, tracer, inherited);
                let begun = process.after_fork(shares_memory);
                process.follow(begun);
            }
            Err(error) => match Error::from(error) {
                killed if matches!(killed.kind, ErrorKind::TargetExited | ErrorKind::NoSuchProcess) => {}
                error => shared.results.lock().fail(error),
            },
        }
    });
    let _ = adopted.recv();
}

impl<'a> Process<'a> {
    fn new(run: &'a Arc<Run>, request: Option<&'a Job>, tracer: Tracer, inherited: Inheritance) -> Self {
        Self { run, request, tracer, state: State::Unchecked, own: Arc::new(Mutex::new(inherited)), exit: None }
    }

    fn follow(mut self, begun: Result<(), Error>) -> Option<Exited> {
        let outcome = match self.settle(begun) {
            Ok(ControlFlow::Continue(())) => run_event_loop(&mut self),
            ended => ended.map(drop),
        };
        if let Err(error) = outcome {
            self.end_early(error);
        }
        // Each process is killed by its own thread, so a parent may first see its children die, and exit because of that.
        let is_own_exit = !self.run.is_aborted();
        self.stop_checking();
        self.exit.filter(|_| is_own_exit)
    }

    /// The run is over, or this process cannot be followed.
    fn end_early(&mut self, error: Error) {
        // Only its parent needs to learn how a child has ended.
        if self.request.is_none() && error.kind == ErrorKind::TargetExited {
            return;
        }
        if self.run.job.check().is_ok() || error.kind != ErrorKind::Cancelled {
            self.run.results.lock().fail(error);
            self.run.abort();
        }
        if self.run.is_aborted() {
            return self.tracer.kill();
        }
        let name = self.name();
        if let State::Checking(checker) = &mut self.state {
            self.run.lack(format_args!("{name} outlived the program, and was checked only until that ended"));
            if checker.withdraw(&mut self.tracer).is_err() {
                self.tracer.kill();
            }
        }
    }

    fn name(&self) -> String {
        file_name(&self.own.lock().program)
    }

    fn stop_checking(&mut self) {
        self.own.lock().is_checked = false;
        if let State::Checking(checker) = mem::replace(&mut self.state, State::Unchecked) {
            checker.finish(self.exit.as_ref());
        }
    }

    /// A description is that of the programs which were named, or else of the launched one.
    fn is_described_by_default(&self) -> bool {
        let (params, own) = (&self.run.params, self.own.lock());
        params.description.is_some() && params.only.is_empty() && own.program == own.launched
    }

    fn startup(&self) -> Box<Startup> {
        let params = &self.run.params;
        let is_described = !params.only.is_empty() || self.is_described_by_default();
        Box::new(Startup::new(&self.tracer, params.description.as_deref().filter(|_| is_described)))
    }

    /// Another tospace must be able to trace its own children.
    fn follow_children(&mut self, program: &Path) {
        let is_tospace = env::current_exe().is_ok_and(|ours| ours.file_name() == program.file_name());
        let (run, own) = (self.run.clone(), self.own.clone());
        let on_fork = move |fork: Result<Fork, &str>| match (fork, own.lock().clone()) {
            (Ok(fork), parent) => follow_fork(&run, fork, &parent),
            (Err(why), parent) => {
                run.lack(format_args!("a child of {} was not checked: {why}", file_name(&parent.program)))
            }
        };
        let handler =
            if self.run.params.no_children { ForkHandler::Release } else { ForkHandler::Follow(Box::new(on_fork)) };
        self.tracer.follow_children((!is_tospace).then_some(handler));
    }

    fn on_exec(&mut self) -> Result<(), Error> {
        self.stop_checking();
        self.tracer.catch_faults(false);
        let program = fs::read_link(format!("/proc/{}/exe", self.tracer.process().pid())).unwrap_or_default();
        let launched = if self.request.is_some() { program.clone() } else { self.own.lock().launched.clone() };
        *self.own.lock() = Inheritance { program: program.clone(), launched, ..Inheritance::default() };
        self.follow_children(&program);
        if !self.run.selects(&program, self.request.is_some()) {
            return Ok(self.tracer.resume()?);
        }
        let mut startup = self.startup();
        let progress = startup.run_to_entry(&mut self.tracer);
        self.advance(startup, progress, false)
    }

    fn after_fork(&mut self, shares_memory: bool) -> Result<(), Error> {
        let Inheritance { program, is_checked, protected, .. } = self.own.lock().clone();
        self.follow_children(&program);
        let protected = mem::take(&mut *protected.lock());
        if shares_memory || !is_checked {
            self.stop_checking();
            return Ok(self.tracer.resume()?);
        }
        let thread = self.tracer.pause()?[0].id;
        make_accessible(&mut self.tracer, thread, &protected)?;
        let mut startup = self.startup();
        let progress = startup.detect(&mut self.tracer);
        self.advance(startup, progress, true)
    }

    /// Begins to check the program, once its startup is over.
    fn advance(
        &mut self,
        startup: Box<Startup>,
        progress: Result<ControlFlow<()>, Error>,
        is_fork: bool,
    ) -> Result<(), Error> {
        let Inheritance { program, protected, .. } = self.own.lock().clone();
        let checker = match progress {
            Ok(ControlFlow::Continue(())) => {
                self.state = State::Starting(startup);
                return Ok(());
            }
            Ok(ControlFlow::Break(())) => Checker::new(self.run.clone(), program, *startup, protected),
            Err(error) => Err(error),
        };
        match checker {
            Ok(Some(mut checker)) => {
                self.own.lock().is_checked = checker.can_follow_forks();
                let begun = checker.begin(&mut self.tracer, is_fork);
                self.state = State::Checking(Box::new(checker));
                return begun;
            }
            Ok(None) => {}
            Err(why) if why.kind == ErrorKind::Unsupported => self.run.results.lock().refuse(&self.name(), why),
            Err(error) if error.kind == ErrorKind::BadDescription && self.is_described_by_default() => {
                let hint = format!("if {} only starts the VM, name that with --only", self.name());
                return Err(Error::new(error.kind, format!("{error}; {hint}")));
            }
            Err(error) => return Err(error),
        }
        self.tracer.set_traps(&[])?;
        Ok(self.tracer.resume()?)
    }

    fn handle(&mut self, event: Event) -> Result<(), Error> {
        let job = self.request.unwrap_or(&self.run.job);
        match (event, &mut self.state) {
            (Event::Exited(exit), state) => {
                if matches!(state, State::Starting(startup) if startup.runtime.is_some() || self.request.is_some()) {
                    self.run.results.lock().refuse(&self.name(), ended_early(&exit));
                }
                self.exit = Some(exit);
                Ok(())
            }
            (Event::Exec, _) => self.on_exec(),
            (event, State::Checking(checker)) => checker.on_event(&mut self.tracer, event, job),
            (Event::Hit { thread, .. }, _) => match mem::replace(&mut self.state, State::Unchecked) {
                State::Starting(mut startup) => {
                    let progress = startup.on_hit(&mut self.tracer, &thread);
                    self.advance(startup, progress, false)
                }
                _ => Ok(self.tracer.resume()?),
            },
            _ => Ok(self.tracer.resume()?),
        }
    }

    /// Says whether the process is still to be waited for after a step.
    fn settle(&mut self, step: Result<(), Error>) -> Result<ControlFlow<()>, Error> {
        if let Err(error) = step {
            // Another thread may end the program, or replace it, while one is held. An event tells how.
            let is_users = matches!(error.kind, ErrorKind::Cancelled | ErrorKind::BadDescription);
            let deadline = Instant::now() + if is_users { Duration::ZERO } else { EXIT_TIMEOUT };
            while let Some(left) = deadline.checked_duration_since(Instant::now()) {
                match self.tracer.wait(Some(left)) {
                    Ok(Some(event @ (Event::Exited(_) | Event::Exec))) => return self.on_event(Ok(event)),
                    Ok(_) => {}
                    Err(_) => break,
                }
            }
            return Err(error);
        }
        Ok(if self.exit.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
    }
}

impl EventHandler for Process<'_> {
    fn tracer(&mut self) -> Option<&mut Tracer> {
        Some(&mut self.tracer)
    }

    fn job(&self) -> Option<&Job> {
        self.request.filter(|_| self.run.job.check().is_ok()).or(Some(&self.run.job))
    }

    fn on_event(&mut self, event: Result<Event, Error>) -> Result<ControlFlow<()>, Error> {
        let step = self.handle(event?);
        self.settle(step)
    }
}
