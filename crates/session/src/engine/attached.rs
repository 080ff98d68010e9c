//! The engine's state for one target.

use std::collections::BTreeMap;
use std::path::PathBuf;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tospace_heap::{HandleFormat, Owner, Tracker};
use tospace_protocol::{Capabilities, Error, ErrorKind, Exited, Phase, TargetInfo};
use tospace_runtime::HeapFile;
use tospace_runtimes::{Launched, detect};
use tospace_symbols::Modules;
use tospace_target::{Core, FakeTarget, PauseGuard, Process, Target, Tracer, Trap};

use super::watches::Watchpoint;
use crate::attachment::{Attachment, TargetState};

/// A target that is yet to be opened.
pub struct Source {
    pub origin: Origin,
    pub description: Option<PathBuf>,
}

pub enum Origin {
    Attach { process: Arc<Process>, max_pause: Option<Duration> },

    Core(Arc<Core>),
    File(HeapFile),
}

pub struct Attached {
    pub attachment: Arc<Attachment>,
    /// `None` for a core, and once the process has ended.
    pub(super) tracer: Option<Tracer>,
    /// Or why heap questions have no answer.
    pub(super) tracker: Result<Tracker, Error>,
    /// Present while every thread is stopped.
    pub(super) state: Option<Arc<TargetState>>,
    /// Held with `state`, so that a guard which a request drops cannot end the pause.
    pub(super) guard: Option<PauseGuard>,
    pub(super) paused_since: Instant,
    pub max_pause: Option<Duration>,
    pub(super) armed: Vec<Trap>,
    /// Why the breakpoints that are needed now could not be set.
    pub(super) arm_error: Option<Error>,
    /// Something was released, so fewer traps may do.
    pub(super) may_disarm: bool,
    pub(super) watchpoints: Vec<Watchpoint>,
    /// The phase and completed count that `target.stopAt` has last dealt with.
    pub(super) announced: (Phase, u64),
    pub(super) ended: Option<Exited>,
    pub stops_taken: u64,
}

impl Attached {
    pub(super) fn launched(launched: Launched, description: Option<PathBuf>, table: u32) -> Self {
        let Launched { tracer, modules, runtime, tracker, threads } = launched;
        let mut attached = Self::new(Attachment::new(modules, description, HandleFormat { table }), Some(tracer));
        if let (Some(runtime), Some(tracker)) = (runtime, tracker) {
            attached.tracer.iter_mut().for_each(|tracer| tracer.set_program_repeats_epoll(runtime.repeats_epoll()));
            attached.attachment.runtime.get_or_init(|| runtime);
            attached.tracker = tracker.map_err(Error::from);
        }
        let cycle = attached.tracker.as_ref().map(Tracker::cycle).map_err(Error::clone);
        attached.begin_pause(threads, cycle);
        attached
    }

    pub(super) fn open(Source { origin, description }: Source, table: u32) -> Result<Self, Error> {
        let new = |modules: Arc<Modules>, tracer| {
            Self::new(Attachment::new(modules, description.clone(), HandleFormat { table }), tracer)
        };
        let (mut attached, threads) = match origin {
            Origin::Attach { process, max_pause } => {
                let mut tracer = Tracer::attach(process.clone())?;
                tracer.set_max_pause(max_pause.unwrap_or(Duration::MAX));
                let mut attached = new(Modules::new(process), Some(tracer));
                attached.max_pause = max_pause;
                (attached, None)
            }
            Origin::Core(core) => (new(Modules::new(core.clone()), None), Some(core.threads().to_vec())),
            Origin::File(file) => {
                // There is no process behind it: no memory, mappings or threads.
                let mut attached = new(Modules::new(Arc::new(FakeTarget::default())), None);
                attached.tracker =
                    Ok(Tracker::new(attached.attachment.runtime.get_or_init(|| Arc::new(file)).scheme()?));
                (attached, Some(Vec::new()))
            }
        };
        match attached.recognise() {
            // A description that was asked for must work. Anything else only takes away the heap questions.
            Err(error) if description.is_some() => return Err(error),
            _ => {}
        }
        if let Some(threads) = threads {
            // What a core lacks is the likelier cause of a heap that cannot be found.
            if let Err(error) = &mut attached.tracker
                && matches!(error.kind, ErrorKind::NoRuntime | ErrorKind::Unreadable)
                && let Some(lack) = attached.attachment.modules.core_shortfall()
            {
                error.message = format!("{lack}. As it is, {}", error.message);
            }
            attached.observe_pause(threads);
        }
        Ok(attached)
    }

    fn new(attachment: Attachment, tracer: Option<Tracer>) -> Self {
        Self {
            attachment: Arc::new(attachment),
            tracer,
            tracker: Err(no_runtime()),
            state: None,
            guard: None,
            paused_since: Instant::now(),
            max_pause: None,
            armed: Vec::new(),
            arm_error: None,
            may_disarm: false,
            watchpoints: Vec::new(),
            announced: Default::default(),
            ended: None,
            stops_taken: 0,
        }
    }

    /// Looks for a runtime, unless one is known.
    fn recognise(&mut self) -> Result<(), Error> {
        let Attachment { modules, description, runtime, .. } = &*self.attachment;
        if runtime.get().is_none() {
            modules.refresh();
            let found = detect(modules, description.as_deref()).inspect_err(|it| self.tracker = Err(it.clone()))?;
            if let Some(found) = found {
                self.tracer.iter_mut().for_each(|tracer| tracer.set_program_repeats_epoll(found.repeats_epoll()));
                self.tracker = runtime.get_or_init(|| found).scheme().map(Tracker::new).map_err(Error::from);
            }
        }
        Ok(())
    }

    pub fn tracker(&mut self) -> Result<&mut Tracker, Error> {
        if self.is_running() {
            self.recognise()?;
        }
        self.tracker.as_mut().map_err(|error| error.clone())
    }

    pub fn tracer(&mut self) -> Result<&mut Tracer, Error> {
        self.tracer.as_mut().ok_or_else(not_live)
    }

    pub(super) fn is(&self, source: &Source) -> bool {
        let same = |process: &Process| self.tracer.is_some() && process.pid() == self.attachment.target.pid();
        matches!(&source.origin, Origin::Attach { process, .. } if same(process))
    }

    /// Whether a live process is stopped.
    pub(super) fn is_paused(&self) -> bool {
        self.tracer.is_some() && self.state.is_some()
    }

    pub(super) fn is_running(&self) -> bool {
        self.tracer.is_some() && self.state.is_none()
    }

    pub fn stops_armed(&self) -> usize {
        self.armed.len()
    }

    pub fn check_alive(&self) -> Result<(), Error> {
        let Some(ended) = &self.ended else { return Ok(()) };
        let what = if ended.exec.is_some() { "now runs another program: attach to it again" } else { "has ended" };
        Err(Error::new(ErrorKind::TargetExited, format!("process {} {what}", self.attachment.target.pid())))
    }

    /// Whether collections can be followed; if not, why.
    pub fn check_follow(&mut self) -> Result<(), Error> {
        self.tracker()?;
        self.tracer()?;
        self.tracker()?.scheme().can_follow()?;
        Ok(self.tracer()?.can_trap()?)
    }

    pub fn info(&mut self) -> TargetInfo {
        let mut missing = BTreeMap::new();
        let mut note = |name: &str, error: Error| drop(missing.insert(name.into(), error.message));
        let heap = self.tracker().map_err(|error| note("heap", error)).is_ok();
        let foreseen = || Some(self.tracer.as_ref()?.foreseen_refusal()?.into());
        let armed = self.arm_error.clone().or_else(foreseen).map_or(Ok(()), Err);
        let follow = self.check_follow().and(armed).map_err(|error| note("follow", error)).is_ok();
        let watchpoints = self.watchpoint_room().map_err(|error| note("watchpoints", error)).unwrap_or(0) as u32;
        let Attachment { target, runtime, .. } = &*self.attachment;
        let identity = runtime.get().map(|runtime| runtime.identity());
        TargetInfo {
            pid: target.pid(),
            live: target.is_live(),
            file: runtime.get().and_then(|runtime| runtime.file_format()).map(Into::into),
            runtime: identity.as_ref().map(|it| it.runtime.clone()),
            version: identity.as_ref().map(|it| it.version.clone()).filter(|version| !version.is_empty()),
            collector: identity.map(|it| it.collector).filter(|collector| !collector.is_empty()),
            capabilities: Capabilities { heap, follow, watchpoints, missing },
        }
    }

    /// Ends a client's handles and watchpoints.
    pub(super) fn forget(&mut self, owner: Owner) {
        self.remove_watchpoints(|watchpoint| watchpoint.client == owner);
        if let Ok(tracker) = &mut self.tracker {
            tracker.references.release_all(owner);
        }
        self.may_disarm = true;
    }

    pub fn note_release(&mut self) {
        self.may_disarm = true;
    }

    /// Call it before any thread resumes, so that no worker trusts what it reads afterwards.
    pub(super) fn end_pause(&mut self) {
        if let Some(state) = self.state.take() {
            state.snapshot.expire();
        }
        self.guard = None;
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.end_pause();
    }
}

fn not_live() -> Error {
    Error::new(ErrorKind::NotLive, "a core or a heap file does not run: attach to a process for this")
}

fn no_runtime() -> Error {
    let message = "no known runtime is in this target, so it has no heap to ask about: a VM that tospace does not \
                   recognise needs a description";
    Error::new(ErrorKind::NoRuntime, message)
}
