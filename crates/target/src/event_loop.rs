//! The loop of a thread that traces: it waits for the target, for commands from other threads, and for cancellation.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, TryRecvError, never, unbounded};
use parking_lot::Mutex;
use tospace_job::Job;
use tospace_protocol::Error;

use crate::{Event, Tracer, Waker};

/// How often a job is looked at. The allocator interrupts jobs, and cannot wake anybody.
const CANCEL_INTERVAL: Duration = Duration::from_millis(50);

/// What a thread does with its target's events.
pub trait EventHandler {
    /// The tracer to wait on. With none, the loop waits only for commands and for the timeout.
    fn tracer(&mut self) -> Option<&mut Tracer>;

    /// The job whose interruption ends the wait.
    fn job(&self) -> Option<&Job>;

    /// Deals with an event, and resumes what is to run. It is given an error if the wait failed, and for as long as the
    /// job is interrupted. An error that it returns ends the loop.
    fn on_event(&mut self, event: Result<Event, Error>) -> Result<ControlFlow<()>, Error>;

    /// The longest that the next wait may take.
    fn timeout(&self) -> Option<Duration> {
        None
    }

    /// Called after a wait that ended with no event and no command, which may be before the timeout.
    fn on_idle(&mut self) {}
}

/// Runs a loop that takes no commands, until the handler ends it.
pub fn run_event_loop(handler: &mut impl EventHandler) -> Result<(), Error> {
    EventLoop { commands: never(), waker: Arc::default() }.run(handler)
}

type Command<H> = Box<dyn FnOnce(&mut H) + Send>;

/// A loop that also runs commands on its handler.
pub struct EventLoop<H> {
    commands: Receiver<Command<H>>,
    /// Of the tracer that the loop waits on.
    waker: Arc<Mutex<Option<Waker>>>,
}

/// Sends commands to a loop. Dropping it ends the loop, after the commands that are queued.
pub struct CommandQueue<H> {
    commands: Option<Sender<Command<H>>>,
    waker: Arc<Mutex<Option<Waker>>>,
}

impl<H: EventHandler> EventLoop<H> {
    pub fn with_queue() -> (Self, CommandQueue<H>) {
        let ((sender, commands), waker) = (unbounded(), Arc::<Mutex<_>>::default());
        (Self { commands, waker: waker.clone() }, CommandQueue { commands: Some(sender), waker })
    }

    pub fn run(self, handler: &mut H) -> Result<(), Error> {
        loop {
            let event = match handler.job().map_or(Ok(()), Job::check) {
                Err(why) => Err(why.into()),
                Ok(()) => match self.wait(handler) {
                    Woken::Event(event) => event,
                    Woken::Command(command) => {
                        command(handler);
                        continue;
                    }
                    Woken::Idle => {
                        handler.on_idle();
                        continue;
                    }
                    Woken::Closed => return Ok(()),
                },
            };
            if handler.on_event(event)?.is_break() {
                return Ok(());
            }
        }
    }

    fn wait(&self, handler: &mut H) -> Woken<H> {
        let timeout = handler.timeout().into_iter().chain(handler.job().map(|_| CANCEL_INTERVAL)).min();
        let tracer = handler.tracer();
        // Set before the queue is looked at, so that a command which comes too late for that ends the wait.
        *self.waker.lock() = tracer.as_deref().map(Tracer::waker);
        let Some(tracer) = tracer else {
            return match timeout.map_or_else(|| Ok(self.commands.recv()?), |it| self.commands.recv_timeout(it)) {
                Ok(command) => Woken::Command(command),
                Err(RecvTimeoutError::Timeout) => Woken::Idle,
                Err(RecvTimeoutError::Disconnected) => Woken::Closed,
            };
        };
        match self.commands.try_recv() {
            Ok(command) => Woken::Command(command),
            Err(TryRecvError::Disconnected) => Woken::Closed,
            Err(TryRecvError::Empty) => {
                tracer.wait(timeout).map_err(Error::from).transpose().map_or(Woken::Idle, Woken::Event)
            }
        }
    }
}

enum Woken<H> {
    Event(Result<Event, Error>),
    Command(Command<H>),
    Idle,
    Closed,
}

impl<H> CommandQueue<H> {
    /// If the loop has ended, the command is dropped.
    pub fn send(&self, command: impl FnOnce(&mut H) + Send + 'static) {
        let _ = self.commands.as_ref().map(|commands| commands.send(Box::new(command)));
        self.wake();
    }

    fn wake(&self) {
        if let Some(waker) = &*self.waker.lock() {
            waker.wake();
        }
    }
}

impl<H> Drop for CommandQueue<H> {
    fn drop(&mut self) {
        self.commands = None;
        self.wake();
    }
}
