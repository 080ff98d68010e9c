//! What the threads of one run share.

use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{Builder, JoinHandle};

use parking_lot::Mutex;
use tospace_job::{Interrupted, Job};
use tospace_protocol::{Backtrace, CheckParams, Checked, Error, ErrorKind, Exited, Finding};
use tospace_runtimes::BuildTool;
use wildmatch::WildMatch;

use crate::results::Results;
use crate::suppressions::Suppressions;

pub struct Run {
    pub params: CheckParams,
    pub results: Mutex<Results>,
    /// It is interrupted when the run is over.
    pub job: Job,
    /// Whether the processes that are left then are killed. Otherwise they run on alone.
    is_aborted: AtomicBool,
    threads: Mutex<Vec<JoinHandle<()>>>,
    /// Why a build system that has run may have run no program.
    driver_advice: OnceLock<&'static str>,
}

pub fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl Run {
    pub fn new(params: &CheckParams) -> Result<Self, Error> {
        let suppressions = params.suppressions.as_deref().map(Suppressions::read).transpose()?.unwrap_or_default();
        let (results, (job, is_aborted, threads, driver_advice)) =
            (Mutex::new(Results::new(suppressions)), Default::default());
        Ok(Self { params: params.clone(), results, job, is_aborted, threads, driver_advice })
    }

    /// Whether an executable is among those that are to be checked.
    pub fn selects(&self, program: &Path, is_launched: bool) -> bool {
        let (only, name) = (&self.params.only, file_name(program));
        if !only.is_empty() {
            return only.iter().any(|pattern| WildMatch::new(&file_name(pattern.as_ref())).matches(&name));
        }
        match BuildTool::named(&name) {
            Some(BuildTool::Driver { advice }) => {
                self.driver_advice.get_or_init(|| advice);
                false
            }
            Some(BuildTool::Compiler) => is_launched,
            None => true,
        }
    }

    /// `backtrace` is asked only for a finding that is new.
    pub fn report(&self, program: &Path, finding: Finding, backtrace: impl FnOnce() -> Option<Backtrace>) {
        let is_suppressed = self.results.lock().add_finding(program, finding, backtrace);
        if self.params.fail_fast && !is_suppressed {
            self.abort();
        }
    }

    pub fn lack(&self, reason: impl ToString) {
        self.results.lock().completeness.lack(reason);
    }

    /// Has every process killed.
    pub fn abort(&self) {
        self.is_aborted.store(true, SeqCst);
        self.job.interrupt(Interrupted::Cancelled);
    }

    pub fn is_aborted(&self) -> bool {
        self.is_aborted.load(SeqCst)
    }

    /// Starts a thread that [`finish`](Self::finish) waits for.
    pub fn spawn(&self, work: impl FnOnce() + Send + 'static) {
        match Builder::new().name("check".into()).spawn(work) {
            Ok(thread) => {
                let finished: Vec<_> = self.threads.lock().extract_if(.., |it| it.is_finished()).collect();
                finished.into_iter().for_each(|thread| self.join(thread));
                self.threads.lock().push(thread);
            }
            Err(cause) => {
                let message = format!("cannot start a thread for a child process ({cause}): raise `ulimit -u`");
                self.results.lock().fail(Error::new(ErrorKind::LimitExceeded, message));
            }
        }
    }

    fn join(&self, thread: JoinHandle<()>) {
        if thread.join().is_err() {
            self.results.lock().fail(Error::new(ErrorKind::Internal, "tospace has a fault: please report it"));
        }
    }

    /// The launched program has ended, or has been killed.
    pub fn finish(&self, exit: Option<Exited>) -> Result<Checked, Error> {
        self.job.interrupt(Interrupted::Cancelled);
        let next = || self.threads.lock().pop();
        std::iter::from_fn(next).for_each(|thread| self.join(thread));
        let results = std::mem::replace(&mut *self.results.lock(), Results::new(Suppressions::default()));
        let has_failed = exit.as_ref().is_some_and(|exit| exit.status != Some(0));
        results.finish(exit, || self.nothing_checked(has_failed))
    }

    fn nothing_checked(&self, has_failed: bool) -> Error {
        let CheckParams { program, only, no_children, .. } = &self.params;
        let others = if *no_children { "" } else { ", and neither has any process that it started" };
        let message = match (&only[..], self.driver_advice.get()) {
            ([], Some(_)) if has_failed => "the build failed, and ran no program that tospace could check".into(),
            ([], Some(advice)) => format!("the build ran no program that has a runtime which tospace knows: {advice}"),
            ([], None) => {
                format!("{} has no runtime that tospace knows{others}: give a description of its VM", program.display())
            }
            (only, _) => {
                format!("no program named {} was run that has a runtime which tospace knows", only.join(" or "))
            }
        };
        Error::new(ErrorKind::NoRuntime, message)
    }
}
