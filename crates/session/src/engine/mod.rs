//! The engine thread: it owns the tracing, the maps and the handles.

mod attached;
mod events;
mod pauses;
#[cfg(test)]
mod tests;
mod watches;

use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, TryRecvError, bounded, unbounded};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tospace_heap::Owner;
use tospace_job::{Interrupted, Job};
use tospace_protocol::{Error, ErrorKind, Phase};
use tospace_target::{Event, Tracer, Waker};

pub use self::attached::{Attached, Origin, Source};
pub use self::pauses::PausedBy;
use crate::outbox::Outbox;
use crate::resources::spawn;

/// How often a paused target, the clients that hold it, and a launch's job are looked at.
const TICK: Duration = Duration::from_millis(100);

type Command = Box<dyn FnOnce(&mut Engine) + Send>;

/// The way to the engine. The thread ends when the last clone is dropped.
#[derive(Clone)]
pub struct EngineHandle(Arc<Queue>);

struct Queue {
    commands: Option<Sender<Command>>,
    /// Ends the engine's wait for a live target.
    waker: Arc<Mutex<Option<Waker>>>,
}

impl Queue {
    fn wake(&self) {
        if let Some(waker) = &*self.waker.lock() {
            waker.wake();
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        self.commands = None;
        self.wake();
    }
}

impl EngineHandle {
    pub fn spawn() -> Result<Self, Error> {
        let (commands, queue) = unbounded();
        let waker = Arc::<Mutex<_>>::default();
        let shared = waker.clone();
        spawn("engine", move || {
            let clients = Clients::default();
            Engine { queue, attached: None, launch: None, clients, targets: 0, waker: shared }.run();
        })?;
        Ok(Self(Arc::new(Queue { commands: Some(commands), waker })))
    }

    /// Runs `work` on the engine thread, and waits for it.
    pub fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Engine) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, result) = bounded(1);
        let command: Command = Box::new(move |engine| {
            let outcome = work(engine);
            engine.enforce_limits();
            let _ = reply.send(outcome);
        });
        let _ = self.0.commands.as_ref().map(|commands| commands.send(command));
        self.0.wake();
        let died = |_| {
            Error::new(ErrorKind::Internal, "tospace has a fault, and has detached from the target: please report it")
        };
        result.recv().map_err(died)?
    }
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

pub struct Engine {
    queue: Receiver<Command>,
    attached: Option<Attached>,
    /// The request whose program has no heap yet.
    launch: Option<Arc<Job>>,
    clients: Clients,
    /// How many targets this session has had.
    targets: u32,
    waker: Arc<Mutex<Option<Waker>>>,
}

/// The target and one client, as a request sees them.
pub struct Scope<'a> {
    pub attached: &'a mut Attached,
    pub client: &'a mut Client,
    pub owner: Owner,
}

impl Engine {
    fn run(mut self) {
        let queue = self.queue.clone();
        loop {
            let timeout = self.sleep_limit();
            let command = match &mut self.attached {
                Some(attached) if attached.is_running() => match queue.try_recv() {
                    Err(TryRecvError::Empty) => {
                        attached.await_event(&mut self.clients, None);
                        Err(RecvTimeoutError::Timeout)
                    }
                    other => other.map_err(|_| RecvTimeoutError::Disconnected),
                },
                _ => timeout.map_or_else(|| Ok(queue.recv()?), |timeout| queue.recv_timeout(timeout)),
            };
            match command {
                Ok(command) => command(&mut self),
                Err(RecvTimeoutError::Timeout) => self.tick(),
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// Serves the other clients until the program that is being launched has an event.
    fn next_launch_event(&mut self, tracer: &mut Tracer, job: &Job) -> Result<Event, Error> {
        *self.waker.lock() = Some(tracer.waker());
        loop {
            job.check()?;
            if let Ok(command) = self.queue.try_recv() {
                command(self);
            } else if let Some(event) = tracer.wait(Some(TICK))? {
                return Ok(event);
            }
        }
    }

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
    pub fn open(&mut self, owner: Owner, source: Source, job: Arc<Job>) -> Result<&mut Attached, Error> {
        if self.launch.is_some() {
            let message = "this session is launching a program: call target.detach first";
            return Err(Error::new(ErrorKind::AlreadyAttached, message));
        }
        match self.attached.as_ref().filter(|attached| attached.check_alive().is_ok()) {
            Some(attached) if attached.is(&source) => return self.last_target(),
            Some(attached) => {
                let pid = attached.attachment.target.pid();
                let message = format!("this session already has the target {pid}: call target.detach first");
                return Err(Error::new(ErrorKind::AlreadyAttached, message));
            }
            None => self.detach(),
        }
        self.launch = Some(job.clone());
        let opened = Attached::open(source, self.targets, &mut |tracer| self.next_launch_event(tracer, &job));
        (self.launch, *self.waker.lock()) = (None, None);
        let attached = opened?;
        // If memory ran out, files that could not be mapped would seem missing from now on. A launch checks as it waits.
        if !attached.is_paused() {
            job.check()?;
        }
        self.targets += 1;
        *self.waker.lock() = attached.waker();
        if let Some(client) = self.clients.get_mut(&owner).filter(|_| attached.is_paused()) {
            client.pauses = 1;
        }
        Ok(self.attached.insert(attached))
    }

    /// Whether there was one. Its program is killed before the next command runs.
    pub fn cancel_launch(&mut self) -> bool {
        self.launch.as_ref().inspect(|job| job.interrupt(Interrupted::Cancelled)).is_some()
    }

    pub fn detach(&mut self) {
        self.cancel_launch();
        self.attached = None;
        *self.waker.lock() = None;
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
