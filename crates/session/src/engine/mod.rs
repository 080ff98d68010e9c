//! The engine thread: it owns the tracing, the maps and the handles.

mod attached;
mod events;
mod launch;
mod pauses;
#[cfg(test)]
mod tests;
mod watches;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Sender, bounded};
use rustc_hash::FxHashMap;
use tospace_heap::Owner;
use tospace_job::Job;
use tospace_protocol::{Error, ErrorKind, Phase};
use tospace_target::{CommandQueue, Event, EventHandler, EventLoop, Tracer};

pub use self::attached::{Attached, Origin, Source};
use self::launch::PendingLaunch;
pub use self::pauses::PausedBy;
use crate::outbox::Outbox;
use crate::resources::spawn;

/// How often a paused target, and the clients that hold it, are looked at.
const TICK: Duration = Duration::from_millis(100);

/// The way to the engine. The thread ends when the last clone is dropped.
#[derive(Clone)]
pub struct EngineHandle(Arc<CommandQueue<Engine>>);

impl EngineHandle {
    pub fn spawn() -> Result<Self, Error> {
        let (events, queue) = EventLoop::with_queue();
        spawn("engine", move || events.run(&mut Engine::default()))?;
        Ok(Self(Arc::new(queue)))
    }

    /// Runs `work` on the engine thread, and waits for it.
    pub fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Engine) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, result) = bounded(1);
        self.0.send(move |engine| {
            let outcome = work(engine);
            engine.enforce_limits();
            let _ = reply.send(outcome);
        });
        result.recv().map_err(|_| engine_died())?
    }
}

pub fn engine_died() -> Error {
    Error::new(ErrorKind::Internal, "tospace has a fault, and has detached from the target: please report it")
}

/// One client's part in the target.
pub struct Client {
    outbox: Arc<Outbox>,
    /// From `target.pause`, and from stops.
    pauses: u64,
    /// The request for which the target is stopped.
    pausing_request: Option<Arc<Job>>,
    /// The request that waits for a collection to end, and the way to wake it.
    waiting_request: Option<(Arc<Job>, Sender<()>)>,
    pub stop_at: Vec<Phase>,
    /// Why its pauses were taken from it. Its next request fails with this.
    evicted: Option<Error>,
    /// `heap.collected` notifications dropped since the last one sent.
    skipped: u64,
}

type Clients = FxHashMap<Owner, Client>;

#[derive(Default)]
pub struct Engine {
    attached: Option<Attached>,
    /// There is none while there is a target.
    launch: Option<PendingLaunch>,
    clients: Clients,
    /// How many targets this session has had.
    targets: u32,
}

/// The target and one client, as a request sees them.
pub struct Scope<'a> {
    pub attached: &'a mut Attached,
    pub client: &'a mut Client,
    pub owner: Owner,
}

impl EventHandler for Engine {
    /// A paused target has no hits, so it is only polled, and commands come by the quicker way.
    fn tracer(&mut self) -> Option<&mut Tracer> {
        match &mut self.launch {
            Some(pending) => Some(pending.launch.tracer()),
            None => self.attached.as_mut().filter(|attached| attached.is_running())?.tracer.as_mut(),
        }
    }

    fn job(&self) -> Option<&Job> {
        self.launch.as_ref().map(|pending| &*pending.job)
    }

    fn on_event(&mut self, event: Result<Event, Error>) -> Result<ControlFlow<()>, Error> {
        match &mut self.attached {
            Some(attached) => attached.on_event(&mut self.clients, event),
            None => self.on_launch_event(event),
        }
        self.enforce_limits();
        Ok(ControlFlow::Continue(()))
    }

    fn timeout(&self) -> Option<Duration> {
        self.sleep_limit()
    }

    fn on_idle(&mut self) {
        if let Some(attached) = self.attached.as_mut().filter(|attached| attached.is_paused()) {
            attached.poll(&mut self.clients);
        }
        self.enforce_limits();
    }
}

impl Engine {
    pub fn join(&mut self, outbox: Arc<Outbox>) -> Owner {
        let owner = Owner::fresh();
        let client = Client {
            outbox,
            pauses: 0,
            pausing_request: None,
            waiting_request: None,
            stop_at: Vec::new(),
            evicted: None,
            skipped: 0,
        };
        self.clients.insert(owner, client);
        owner
    }

    pub fn leave(&mut self, owner: Owner) {
        self.clients.remove(&owner);
        if let Some(attached) = &mut self.attached {
            attached.forget(owner);
        }
    }

    /// The target, even one that has ended.
    pub fn last_target(&mut self) -> Result<&mut Attached, Error> {
        self.attached.as_mut().ok_or_else(|| no_target(self.launch.is_some()))
    }

    /// Fails unless there is a target that has not ended.
    pub fn scope(&mut self, owner: Owner) -> Result<Scope<'_>, Error> {
        let attached = self.attached.as_mut().ok_or_else(|| no_target(self.launch.is_some()))?;
        let client = self.clients.get_mut(&owner).expect("a client joins before its first request");
        attached.check_alive()?;
        client.evicted.take().map_or(Ok(Scope { attached, client, owner }), Err)
    }

    /// Makes `source` the session's target. Attaching again to the same process only joins it.
    pub fn open(&mut self, source: Source, job: &Job) -> Result<&mut Attached, Error> {
        if self.attached.as_ref().is_some_and(|attached| attached.check_alive().is_ok() && attached.is(&source)) {
            return self.last_target();
        }
        self.make_way()?;
        let attached = Attached::open(source, self.targets)?;
        // If memory ran out, files that could not be mapped would seem missing from now on.
        job.check()?;
        self.targets += 1;
        Ok(self.attached.insert(attached))
    }

    /// Fails if there is a launch, or a target that has not ended.
    fn make_way(&mut self) -> Result<(), Error> {
        let what = match self.attached.as_ref().filter(|attached| attached.check_alive().is_ok()) {
            Some(attached) => format!("already has the target {}", attached.attachment.target.pid()),
            None if self.launch.is_some() => "is launching a program".into(),
            None => {
                self.detach();
                return Ok(());
            }
        };
        Err(Error::new(ErrorKind::AlreadyAttached, format!("this session {what}: call target.detach first")))
    }

    pub fn detach(&mut self) {
        self.cancel_launch();
        self.attached = None;
        for client in self.clients.values_mut() {
            (client.pauses, client.pausing_request, client.evicted) = (0, None, None);
            client.stop_at.clear();
        }
    }
}

fn no_target(is_launching: bool) -> Error {
    if is_launching {
        return Error::new(
            ErrorKind::NoTarget,
            "there is no target yet: the program that is being launched has no heap",
        );
    }
    Error::new(ErrorKind::NoTarget, "there is no target: call target.attach, target.launch or target.openCore first")
}
