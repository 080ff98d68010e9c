//! Pauses: counted for each client, lent to requests, and taken away from whoever holds one too long.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tospace_heap::{Cycle, Owner, Tracker};
use tospace_job::{Interrupted, Job};
use tospace_protocol::{Error, ErrorKind};
use tospace_target::{Thread, Tracer};

use super::{Attached, Client, Clients, Engine, Scope};
use crate::attachment::Standstill;

/// How often a paused target, and the clients that hold it, are looked at.
const TICK: Duration = Duration::from_millis(100);
/// A client that takes none of its replies for this long loses its pauses.
const DEAF: Duration = Duration::from_secs(5);

/// A pause, as a request gets it.
pub struct Loan {
    pub standstill: Arc<Standstill>,
    /// The client holds it anyway, or the target is a core, so there is nothing to give back.
    pub own: bool,
    /// The target was running until now.
    pub fresh: bool,
}

impl Client {
    fn holds_pause(&self) -> bool {
        self.pauses > 0 || self.borrower.is_some()
    }

    fn evict(&mut self, why: &str) {
        if let Some(job) = self.borrower.take() {
            job.interrupt(Interrupted::PauseBudget);
        }
        if std::mem::take(&mut self.pauses) > 0 {
            self.evicted = Some(Error::new(ErrorKind::PauseBudget, why));
        }
    }
}

impl Engine {
    /// Holds the target still for one request, until [`take_back`](Self::take_back).
    pub fn lend(&mut self, owner: Owner, job: Arc<Job>, with_view: bool) -> Result<Loan, Error> {
        let Scope { attached, client, .. } = self.scope(owner)?;
        if with_view {
            attached.tracker()?;
        }
        let (own, fresh) = (client.pauses > 0 || attached.tracer.is_none(), attached.is_running());
        let standstill = self.stand_still(owner)?;
        let Scope { attached, client, .. } = self.scope(owner)?;
        if with_view {
            standstill.view.get_or_init(|| {
                standstill.cycle.clone()?;
                Ok(attached.tracker()?.view(&standstill.snapshot)?)
            });
        }
        client.borrower = (!own).then_some(job);
        Ok(Loan { standstill, own, fresh })
    }

    pub fn take_back(&mut self, owner: Owner) {
        self.clients.entry(owner).and_modify(|client| client.borrower = None);
    }

    /// Ends a loan in mid-collection, and lets only the collector go on. The request must borrow again, which frees the
    /// other threads when it ends.
    pub fn let_collector_run(&mut self, owner: Owner) {
        self.take_back(owner);
        let Some(attached) = self.attached.as_mut().filter(|_| !self.clients.values().any(Client::holds_pause)) else {
            return;
        };
        if let (Ok(tracker), Some(standstill)) = (&attached.tracker, &attached.standstill) {
            let waiting = tracker.scheme().waiting(standstill.snapshot.threads()).unwrap_or_default();
            attached.go_on(&mut self.clients, |tracer| tracer.resume_but(&waiting));
        }
    }

    pub fn pause(&mut self, owner: Owner) -> Result<(), Error> {
        self.stand_still(owner)?;
        self.scope(owner)?.client.pauses += 1;
        Ok(())
    }

    pub fn resume(&mut self, owner: Owner) -> Result<(), Error> {
        let client = self.scope(owner)?.client;
        let not_paused = || Error::new(ErrorKind::NotPaused, "this client has not paused the target");
        client.pauses = client.pauses.checked_sub(1).ok_or_else(not_paused)?;
        Ok(())
    }

    /// Stops every thread. Unless a client then holds the pause, it ends with this command.
    pub fn stand_still(&mut self, owner: Owner) -> Result<Arc<Standstill>, Error> {
        self.scope(owner)?;
        let attached = self.attached.as_mut().expect("the scope has a target");
        attached.stand_still(&mut self.clients, None)
    }

    /// Arms what is needed now, so that a request can fail if that cannot be done. The target must stand still.
    pub fn arm(&mut self) -> Result<(), Error> {
        self.attached.as_mut().map_or(Ok(()), |attached| attached.arm(&self.clients))
    }

    /// Lets the target go on unless some client holds it, with no more armed than is needed.
    fn settle(&mut self) {
        let Some(attached) = &mut self.attached else { return };
        let may_disarm = std::mem::take(&mut attached.may_disarm) && attached.is_running();
        if may_disarm && attached.must_rearm(&self.clients) {
            // On failure the traps stay, and the first hit disarms them.
            let _ = attached.stand_still(&mut self.clients, None);
        }
        if attached.is_paused() && !self.clients.values().any(Client::holds_pause) {
            attached.go_on(&mut self.clients, Tracer::resume);
        }
    }

    /// How long the engine may sleep while the target is not running.
    pub(super) fn patience(&self) -> Option<Duration> {
        let has_pending_detach = tospace_target::detach_pending();
        let Some(attached) = self.attached.as_ref().filter(|attached| attached.is_paused()) else {
            return has_pending_detach.then_some(TICK);
        };
        let budget = attached.max_pause.map(|budget| budget.saturating_sub(attached.paused_since.elapsed()));
        Some(budget.map_or(TICK, |left| left.min(TICK)))
    }

    pub(super) fn tick(&mut self) {
        if let Some(attached) = self.attached.as_mut().filter(|attached| attached.is_paused()) {
            attached.await_event(&mut self.clients, Some(Duration::ZERO));
        }
        self.enforce_limits();
    }

    /// Takes pauses away from clients that are past the budget, or do not read.
    pub(super) fn enforce_limits(&mut self) {
        if let Some(attached) = self.attached.as_ref().filter(|attached| attached.is_paused()) {
            let overdue = attached.max_pause.is_some_and(|budget| attached.paused_since.elapsed() >= budget);
            for client in self.clients.values_mut() {
                if overdue {
                    client.evict("the pause budget ran out, so the target was resumed: raise --max-pause");
                } else if client.outbox.stalled_for() > DEAF {
                    client.evict("this client stopped reading its replies, so the target was resumed");
                }
            }
        }
        self.settle();
    }
}

impl Attached {
    /// `seen` is the observation of a hit at which the collector's thread is held, which needs no other.
    pub(super) fn stand_still(&mut self, clients: &mut Clients, seen: Option<Cycle>) -> Result<Arc<Standstill>, Error> {
        if let Some(standstill) = &self.standstill {
            return Ok(standstill.clone());
        }
        let _ = self.tracker();
        let Some(tracer) = &mut self.tracer else { return Err(self.check_alive().expect_err("a core stands still")) };
        let since = Instant::now();
        let mut threads = match tracer.pause() {
            Ok(threads) => threads,
            Err(error) => {
                self.await_event(clients, Some(Duration::ZERO));
                return self.check_alive().and(Err(error.into()));
            }
        };
        if let Ok(tracker) = &mut self.tracker {
            // Threads that cannot be calmed leave gaps in the view, which says so.
            let _ = tracker.run_to_safe_point(tracer, &mut threads);
        }
        let standstill = match seen {
            Some(cycle) => self.begin_standstill(threads, Ok(cycle)),
            None => self.observe_standstill(threads),
        };
        self.paused_since = since;
        self.publish(clients);
        Ok(standstill)
    }

    pub(super) fn observe_standstill(&mut self, threads: Vec<Thread>) -> Arc<Standstill> {
        let tracker = self.tracker.as_mut().map_err(|error| error.clone());
        let cycle = tracker.and_then(|tracker: &mut Tracker| Ok(tracker.observe_pause(&threads)?));
        self.begin_standstill(threads, cycle)
    }

    pub(super) fn begin_standstill(&mut self, threads: Vec<Thread>, cycle: Result<Cycle, Error>) -> Arc<Standstill> {
        self.standstill.insert(Arc::new(Standstill::new(self.attachment.clone(), threads, cycle))).clone()
    }
}
