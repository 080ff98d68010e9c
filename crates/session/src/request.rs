//! What a handler works with: its client, its job, and pauses borrowed from the engine.

use std::cell::{Cell, RefCell};
use std::ops::Deref;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use tospace_heap::{Cycle, HeapView, Owner};
use tospace_job::Job;
use tospace_protocol::{At, Error, ErrorKind};

use crate::Session;
use crate::attachment::{Attachment, Standstill};
use crate::engine::{Engine, Loan, Scope};
use crate::outbox::Outbox;

/// How long a request waits for a collection to end before it answers for the middle of it.
const COLLECTION_PATIENCE: Duration = Duration::from_secs(10);
/// The same if nothing runs: a signal has stopped the process, or its collector hangs.
const STILL_PATIENCE: Duration = Duration::from_millis(200);

/// A connected client. Dropping it ends its pauses, handles and watchpoints.
pub struct Peer {
    session: Session,
    owner: Owner,
    /// The pause that this client holds, which its requests use without a trip to the engine.
    own_pause: RefCell<Weak<Standstill>>,
    /// The last `gc` given out in mid-collection, and the pause in which it stays good.
    passing_gc: RefCell<Option<(u64, Weak<Standstill>)>>,
    /// False while it cannot have a handle.
    pub made_handles: Cell<bool>,
}

impl Peer {
    pub fn join(session: &Session, outbox: Arc<Outbox>) -> Result<Self, Error> {
        let owner = session.engine.call(move |engine| Ok(engine.join(outbox)))?;
        let (own_pause, passing_gc, made_handles) = Default::default();
        Ok(Self { session: session.clone(), owner, own_pause, passing_gc, made_handles })
    }

    /// The client may have let go of its pause.
    pub fn forget_pause(&self) {
        self.own_pause.take();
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
        Self { peer, job }
    }

    /// Runs on the engine thread, and so must be quick.
    pub fn engine<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Engine, Owner) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let owner = self.peer.owner;
        self.peer.session.engine.call(move |engine| work(engine, owner))
    }

    /// Runs on the engine thread, with the target and this client's part in it.
    pub fn scope<T: Send + 'static>(
        &self,
        work: impl FnOnce(Scope<'_>) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        self.engine(move |engine, owner| work(engine.scope(owner)?))
    }

    /// The target, running or not.
    pub fn attachment(&self) -> Result<Arc<Attachment>, Error> {
        self.scope(|scope| Ok(scope.attached.attachment.clone()))
    }

    /// Holds every thread still until the result is dropped. It works with no runtime.
    pub fn paused(&self) -> Result<Paused<'_>, Error> {
        self.borrow(false)
    }

    fn borrow(&self, with_view: bool) -> Result<Paused<'_>, Error> {
        let usable = |it: &Arc<Standstill>| it.check().is_ok() && (!with_view || it.view.get().is_some());
        let since = Instant::now();
        let loan = match self.peer.own_pause.borrow().upgrade().filter(usable) {
            Some(standstill) => Loan { standstill, own: true, fresh: false },
            None => {
                let job = self.job.clone();
                self.engine(move |engine, owner| engine.lend(owner, job, with_view))?
            }
        };
        if loan.own {
            self.peer.own_pause.replace(Arc::downgrade(&loan.standstill));
        }
        Ok(Paused { request: self, loan, since, earlier: Duration::ZERO })
    }

    /// Answers a question about a still heap. If the target went on meanwhile, that is the error, whatever was read.
    pub fn with_heap<T>(&self, gc: Option<u64>, ask: impl FnOnce(&Still) -> Result<T, Error>) -> Result<At<T>, Error> {
        let still = self.still(gc)?;
        let answer = ask(&still);
        still.answer(answer)?.try_map(|answer| answer)
    }

    /// Holds the heap still until the result is dropped. `gc` is what the request passed back, if anything.
    ///
    /// A request that pauses on its own account lets a collection end first, since addresses from the middle of one
    /// are good for no time at all.
    pub fn still(&self, gc: Option<u64>) -> Result<Still<'_>, Error> {
        let start = Instant::now();
        let (mut paused, mut moved, mut is_stuck) = (self.borrow(true)?, start, false);
        while paused.loan.fresh && paused.cycle.clone()?.in_collection() && start.elapsed() < COLLECTION_PATIENCE {
            self.job.check()?;
            let (before, earlier) = (paused.standstill(), paused.duration());
            // A collector that stood still may have been waiting for a lock of one of the other threads.
            if !is_stuck {
                self.engine(|engine, owner| {
                    engine.let_collector_run(owner);
                    Ok(())
                })?;
            }
            drop(paused);
            std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_micros(500), Duration::from_millis(20)));
            paused = self.borrow(true)?;
            paused.earlier = earlier;
            let is_still = paused.snapshot.threads() == before.snapshot.threads();
            moved = if is_still { moved } else { Instant::now() };
            if is_stuck && moved.elapsed() > STILL_PATIENCE {
                break;
            }
            is_stuck = is_still;
        }
        let cycle = paused.cycle.clone()?;
        let view = paused.view.get().expect("the engine made the view").clone()?;
        let still = Still { paused, view, cycle };
        gc.map_or(Ok(()), |gc| still.check_gc(gc))?;
        Ok(still)
    }
}

/// A target that stands still until this is dropped or finished.
pub struct Paused<'a> {
    request: &'a Request<'a>,
    loan: Loan,
    since: Instant,
    /// Pauses that this request took before this one.
    earlier: Duration,
}

impl Paused<'_> {
    /// What is known of this moment, which outlives the pause.
    pub fn standstill(&self) -> Arc<Standstill> {
        self.loan.standstill.clone()
    }

    /// Whether the target stays still after this request, because the client paused it or it is a core.
    pub fn is_own(&self) -> bool {
        self.loan.own
    }

    fn duration(&self) -> Duration {
        self.earlier + if self.loan.fresh { self.since.elapsed() } else { Duration::ZERO }
    }

    /// Ends the pause and gives its length in milliseconds. It fails if the target did not stand still throughout, so
    /// call it before trusting what was read.
    pub fn finish(self) -> Result<f64, Error> {
        if let Err(error) = self.check() {
            self.request.job.check()?;
            self.request.scope(|_| Ok(()))?;
            return Err(error);
        }
        let (since, earlier, fresh) = (self.since, self.earlier, self.loan.fresh);
        drop(self);
        let duration = earlier + if fresh { since.elapsed() } else { Duration::ZERO };
        Ok(duration.as_micros() as f64 / 1000.0)
    }
}

impl Deref for Paused<'_> {
    type Target = Standstill;
    fn deref(&self) -> &Standstill {
        &self.loan.standstill
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        if !self.loan.own {
            let _ = self.request.engine(|engine, owner| {
                engine.take_back(owner);
                Ok(())
            });
        }
    }
}

/// A heap that stands still until this is dropped or finished.
pub struct Still<'a> {
    pub paused: Paused<'a>,
    pub view: Arc<dyn HeapView>,
    pub cycle: Cycle,
}

impl Still<'_> {
    /// Ends the pause, and stamps an answer with its moment.
    pub fn answer<T>(self, answer: T) -> Result<At<T>, Error> {
        let gc = self.cycle.started;
        let passing = self.cycle.in_collection().then(|| (gc, Arc::downgrade(&self.paused.loan.standstill)));
        self.paused.request.peer.passing_gc.replace(passing);
        Ok(At { answer, gc, paused_ms: self.paused.finish()? })
    }

    fn check_gc(&self, gc: u64) -> Result<(), Error> {
        let now = self.cycle.started;
        let passing = self.paused.request.peer.passing_gc.borrow();
        let given_in = passing.as_ref().filter(|(given, _)| *given == gc).map(|(_, pause)| pause.as_ptr());
        let cause = if gc != now {
            format!("the addresses are from collection {gc}, and the count is now {now}")
        } else if given_in.is_some_and(|pause| pause != Arc::as_ptr(&self.paused.loan.standstill)) {
            format!("the addresses are from the middle of collection {gc}, which has gone on since")
        } else {
            return Ok(());
        };
        let remedy = "objects may have moved. Find them again, or hold them with handles";
        Err(Error::new(ErrorKind::StaleGc, format!("{cause}, so {remedy}")))
    }
}
