//! What a handler works with: its client, its job, and the way to the engine.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Weak};

use tospace_heap::Owner;
use tospace_job::Job;
use tospace_protocol::{Error, ErrorKind};

use crate::Session;
use crate::attachment::{Attachment, TargetState};
use crate::engine::{Engine, Scope};
use crate::methods::Monitor;
use crate::outbox::Outbox;

/// A connected client. Dropping it ends its pauses, handles, watchpoints and monitor.
pub struct Peer {
    session: Session,
    owner: Owner,
    /// The pause that this client holds, which its requests use without a trip to the engine.
    pub own_pause: RefCell<Weak<TargetState>>,
    /// The count or stamp that came with its last answer.
    pub last_gc: Cell<u64>,
    /// False while it cannot have a handle.
    pub made_handles: Cell<bool>,
    pub snapshot: RefCell<Option<ClientSnapshot>>,
    pub outbox: Arc<Outbox>,
    pub monitor: RefCell<Option<Monitor>>,
}

/// A copy of the target that answers all of one client's questions, in place of the target.
pub struct ClientSnapshot {
    pub state: Arc<TargetState>,
    /// Its `target` is the copy.
    pub attachment: Arc<Attachment>,
}

impl Peer {
    pub fn join(session: &Session, outbox: Arc<Outbox>) -> Result<Self, Error> {
        let joining = outbox.clone();
        let owner = session.engine.call(move |engine| Ok(engine.join(joining)))?;
        let (own_pause, last_gc, made_handles, snapshot, monitor) = Default::default();
        Ok(Self { session: session.clone(), owner, own_pause, last_gc, made_handles, snapshot, outbox, monitor })
    }

    /// Another client of the same session, for work on another thread. It is sent nothing.
    pub fn another(&self) -> Result<Self, Error> {
        let outbox = Outbox::new(Box::new(std::io::sink()));
        outbox.close();
        Self::join(&self.session, Arc::new(outbox))
    }

    /// Runs on the engine thread, even while the client has a snapshot.
    pub fn engine<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Engine, Owner) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let owner = self.owner;
        self.session.engine.call(move |engine| work(engine, owner))
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let owner = self.owner;
        let _ = self.session.engine.call(move |engine| {
            engine.leave(owner);
            Ok(())
        });
    }
}

pub struct Request<'a> {
    pub peer: &'a Peer,
    pub job: Arc<Job>,
}

impl<'a> Request<'a> {
    pub fn new(peer: &'a Peer, job: Arc<Job>) -> Self {
        if let Some(snapshot) = &*peer.snapshot.borrow() {
            peer.own_pause.replace(Arc::downgrade(&snapshot.state));
        }
        Self { peer, job }
    }

    /// Runs on the engine thread, and so must be quick.
    pub fn engine<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Engine, Owner) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        if self.peer.snapshot.borrow().is_some() {
            let message =
                "this needs the live target, and the client has a snapshot: call target.releaseSnapshot first";
            return Err(Error::new(ErrorKind::NotLive, message));
        }
        self.peer.engine(work)
    }

    /// Runs on the engine thread, with the target and this client's part in it.
    pub fn scope<T: Send + 'static>(
        &self,
        work: impl FnOnce(Scope<'_>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.engine(move |engine, owner| work(engine.scope(owner)?))
    }

    /// The target, running or not, or the client's snapshot of it.
    pub fn attachment(&self) -> Result<Arc<Attachment>, Error> {
        if let Some(snapshot) = &*self.peer.snapshot.borrow() {
            return Ok(snapshot.attachment.clone());
        }
        self.scope(|scope| Ok(scope.attached.attachment.clone()))
    }
}
