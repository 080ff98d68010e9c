//! Pauses: counted for each client and request, and ended for whoever holds one too long.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::Sender;
use tospace_heap::{Cycle, HeapView, Owner, Tracker};
use tospace_job::{Interrupted, Job};
use tospace_protocol::{Error, ErrorKind, Phase};
use tospace_target::{PauseGuard, Process, Thread, Tracer, Trap};

use super::{Attached, Client, Clients, Engine, Scope, TICK};
use crate::attachment::TargetState;

/// A client that takes none of its replies for this long loses its pauses.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// Who had stopped the target when a request needed it stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PausedBy {
    /// Or the target is a core. There is nothing for the request to end.
    ThisClient,
    OtherClient,
    /// The target was running.
    ThisRequest,
    OtherRequest,
}

impl PausedBy {
    /// Whether the target resumes as soon as the requests in progress are done.
    pub fn is_request(self) -> bool {
        matches!(self, Self::ThisRequest | Self::OtherRequest)
    }
}

/// How the target runs while a request waits for a collection to end.
pub struct Wait {
    pub process: Arc<Process>,
    /// Whether breakpoints will wake the request.
    pub is_woken: bool,
    /// Whether threads stay stopped that the collection itself would not have stopped.
    pub holds_mutators: bool,
    /// The threads that stay stopped go on when this is dropped, or when the next pause ends.
    _guard: Option<PauseGuard>,
}

impl Client {
    fn holds_pause(&self) -> bool {
        self.pauses > 0 || self.pausing_request.is_some()
    }

    fn evict(&mut self, why: &str) {
        if let Some(job) = self.pausing_request.take() {
            job.interrupt(Interrupted::PauseBudget);
        }
        if std::mem::take(&mut self.pauses) > 0 {
            self.evicted = Some(Error::new(ErrorKind::PauseBudget, why));
        }
    }
}

impl Engine {
    /// Keeps the target stopped for one request, until [`end_request_pause`](Self::end_request_pause).
    pub fn begin_request_pause(
        &mut self,
        owner: Owner,
        job: Arc<Job>,
        with_view: bool,
    ) -> Result<(Arc<TargetState>, PausedBy), Error> {
        self.end_request_pause(owner);
        let is_paused_by_client = self.clients.values().any(|client| client.pauses > 0);
        let Scope { attached, client, .. } = self.scope(owner)?;
        if with_view {
            attached.tracker()?;
        }
        let by = match () {
            () if client.pauses > 0 || attached.tracer.is_none() => PausedBy::ThisClient,
            () if is_paused_by_client => PausedBy::OtherClient,
            () if attached.is_running() => PausedBy::ThisRequest,
            () => PausedBy::OtherRequest,
        };
        let state = self.stop_all(owner)?;
        let Scope { attached, client, .. } = self.scope(owner)?;
        if with_view {
            state.view.get_or_init(|| {
                state.cycle.clone()?;
                Ok(attached.tracker()?.view(&state.snapshot)?)
            });
        }
        client.pausing_request = (by != PausedBy::ThisClient).then_some(job);
        Ok((state, by))
    }

    pub fn end_request_pause(&mut self, owner: Owner) {
        self.clients.entry(owner).and_modify(|it| (it.pausing_request, it.waiting_request) = (None, None));
    }

    /// Ends a request's pause in mid-collection. It must begin another soon. If anybody stops the target between
    /// collections before that, the pause is kept for it and `wake` is told, so that no request takes every gap.
    ///
    /// Unless the pause is held, only the collector is resumed, so that the other threads cannot start another
    /// collection. All are resumed without `pause`, which is how long they will have been stopped when the request
    /// looks again, or if that is past the budget and they need not wait for the collection.
    pub fn await_collection_end(
        &mut self,
        owner: Owner,
        wake: Sender<()>,
        pause: Option<Duration>,
    ) -> Result<Wait, Error> {
        let client = self.scope(owner)?.client;
        client.waiting_request = client.pausing_request.take().map(|job| (job, wake));
        let is_held = self.clients.values().any(Client::holds_pause);
        let attached = self.attached.as_mut().expect("the scope has a target");
        let (process, is_woken) =
            (attached.tracer()?.process().clone(), !attached.collection_ends(&self.clients).is_empty());
        let (Ok(tracker), Some(state), Some(pause), false) = (&attached.tracker, &attached.state, pause, is_held)
        else {
            return Ok(Wait { process, is_woken, holds_mutators: false, _guard: None });
        };
        let are_independent = !tracker.scheme().collection_ends().is_empty();
        let mut waiting = tracker.scheme().waiting(state.snapshot.threads()).unwrap_or_default();
        if are_independent && attached.max_pause.is_some_and(|budget| pause > budget) {
            waiting.clear();
        }
        let _guard = attached.guard.clone();
        attached.resume(&mut self.clients, |tracer| tracer.resume_but(&waiting));
        Ok(Wait { process, is_woken, holds_mutators: are_independent && !waiting.is_empty(), _guard })
    }

    pub fn pauses_of(&self, owner: Owner) -> u64 {
        self.clients.get(&owner).map_or(0, |client| client.pauses)
    }

    pub fn pause(&mut self, owner: Owner) -> Result<(), Error> {
        self.stop_all(owner)?;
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
    pub fn stop_all(&mut self, owner: Owner) -> Result<Arc<TargetState>, Error> {
        self.scope(owner)?;
        let attached = self.attached.as_mut().expect("the scope has a target");
        attached.stop_all(&mut self.clients, None)
    }

    /// Arms what is needed now, so that a request can fail if that cannot be done. The target must be paused.
    pub fn arm(&mut self) -> Result<(), Error> {
        self.attached.as_mut().map_or(Ok(()), |attached| attached.arm(&self.clients))
    }

    /// Resumes the target unless some client holds it, with no more armed than is needed.
    fn resume_unless_held(&mut self) {
        let Some(attached) = &mut self.attached else { return };
        let may_disarm = std::mem::take(&mut attached.may_disarm) && attached.is_running();
        if may_disarm && attached.must_rearm(&self.clients) {
            // On failure the traps stay, and the first hit disarms them.
            let _ = attached.stop_all(&mut self.clients, None);
        }
        if attached.state.as_ref().is_some_and(|state| !state.cycle.as_ref().is_ok_and(|cycle| cycle.in_collection())) {
            for client in self.clients.values_mut() {
                if let Some((job, wake)) = client.waiting_request.take() {
                    client.pausing_request = Some(job);
                    let _ = wake.try_send(());
                }
            }
        }
        if attached.is_paused() && !self.clients.values().any(Client::holds_pause) {
            attached.resume(&mut self.clients, Tracer::resume);
        }
    }

    /// How long the engine may sleep.
    pub(super) fn sleep_limit(&self) -> Option<Duration> {
        if self.launch.is_some() || self.attached.as_ref().is_some_and(Attached::is_running) {
            return None;
        }
        let has_pending_detach = tospace_target::detach_pending();
        let Some(attached) = self.attached.as_ref().filter(|attached| attached.is_paused()) else {
            return has_pending_detach.then_some(TICK);
        };
        let budget = attached.max_pause.map(|budget| budget.saturating_sub(attached.paused_since.elapsed()));
        Some(budget.map_or(TICK, |left| left.min(TICK)))
    }

    /// Takes pauses away from clients that are past the budget, or do not read.
    pub(super) fn enforce_limits(&mut self) {
        if let Some(attached) = self.attached.as_ref().filter(|attached| attached.is_paused()) {
            let overdue = attached.max_pause.is_some_and(|budget| attached.paused_since.elapsed() >= budget);
            for client in self.clients.values_mut() {
                if overdue {
                    client.evict("the pause budget ran out, so the target was resumed: raise --max-pause");
                } else if client.outbox.stalled_for() > READ_TIMEOUT {
                    client.evict("this client stopped reading its replies, so the target was resumed");
                }
            }
        }
        self.resume_unless_held();
    }
}

impl Attached {
    /// The traps at which a thread stays stopped for the requests that wait. They are set only in debug registers, so
    /// that a question which follows no object never changes the target's code.
    pub(super) fn collection_ends(&self, clients: &Clients) -> Vec<Trap> {
        let is_awaited = clients.values().any(|client| client.waiting_request.is_some());
        let has_registers = || self.tracer.as_ref().is_some_and(|tracer| tracer.watchpoints().is_ok());
        let ends = self.tracker.iter().filter(|_| is_awaited).flat_map(|it| it.scheme().collection_ends());
        ends.filter(|_| has_registers()).map(Trap::from).collect()
    }

    /// Where the collector of a running target stands, if that and the handles are known without a pause.
    pub fn cycle_while_running(&self) -> Option<Cycle> {
        let tracker = self.tracker.as_ref().ok().filter(|_| self.is_running())?;
        let (count, last) = (tracker.scheme().count_while_running()?, tracker.cycle());
        let now = Cycle { phase: Phase::Mutating, started: count, completed: count };
        // Only a pause can tell what a collection that took no stop did to the references.
        (last == now || !last.in_collection() && tracker.references.held().is_empty()).then_some(now)
    }

    /// A state with no threads, which reads the running process.
    pub fn read_running(&mut self) -> Option<(Arc<TargetState>, Arc<dyn HeapView>)> {
        let state = TargetState::new(self.attachment.clone(), Vec::new(), Ok(self.cycle_while_running()?));
        let view = self.tracker.as_mut().ok()?.view(&state.snapshot).ok()?;
        Some((Arc::new(state), view))
    }

    /// `seen` is the observation of a hit at which the collector's thread is held, which needs no other.
    pub(super) fn stop_all(&mut self, clients: &mut Clients, seen: Option<Cycle>) -> Result<Arc<TargetState>, Error> {
        if let Some(state) = &self.state {
            return Ok(state.clone());
        }
        let _ = self.tracker();
        let Some(tracer) = &mut self.tracer else {
            return Err(self.check_alive().expect_err("a core is always stopped"));
        };
        let since = Instant::now();
        let mut threads = match tracer.pause() {
            Ok(threads) => threads,
            Err(error) => {
                self.poll(clients);
                return self.check_alive().and(Err(error.into()));
            }
        };
        if let Ok(tracker) = &mut self.tracker {
            // Threads that reach no safe point leave gaps in the view, which says so.
            let _ = tracker.run_to_safe_point(tracer, &mut threads);
        }
        let state = match seen {
            Some(cycle) => self.begin_pause(threads, Ok(cycle)),
            None => self.observe_pause(threads),
        };
        self.paused_since = since;
        self.publish(clients);
        Ok(state)
    }

    pub(super) fn observe_pause(&mut self, threads: Vec<Thread>) -> Arc<TargetState> {
        let tracker = self.tracker.as_mut().map_err(|error| error.clone());
        let cycle = tracker.and_then(|tracker: &mut Tracker| Ok(tracker.observe_pause(&threads)?));
        self.begin_pause(threads, cycle)
    }

    pub(super) fn begin_pause(&mut self, threads: Vec<Thread>, cycle: Result<Cycle, Error>) -> Arc<TargetState> {
        self.guard = self.tracer.as_mut().map(Tracer::guard);
        self.state.insert(Arc::new(TargetState::new(self.attachment.clone(), threads, cycle))).clone()
    }
}
