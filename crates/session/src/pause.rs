//! The guard that keeps the target stopped while a request reads it.

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tospace_heap::{Cycle, HeapView};
use tospace_protocol::{At, Error, ErrorKind};

use crate::attachment::TargetState;
use crate::engine::PausedBy;
use crate::request::Request;

/// How long a request waits for a collection to end before it answers for the middle of it.
const COLLECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// The same if no thread makes progress: a signal has stopped the process, or its collector hangs.
const STALL_TIMEOUT: Duration = Duration::from_millis(200);

/// Keeps the target stopped until it is dropped or finished. `View` is `()` for a request that needs no heap.
pub struct Pause<'a, View = Arc<dyn HeapView>> {
    pub view: View,
    request: &'a Request<'a>,
    state: Arc<TargetState>,
    by: PausedBy,
    since: Instant,
    /// Pauses that this request took before this one.
    earlier: Duration,
}

impl Request<'_> {
    /// Stops every thread. It works with no runtime.
    pub fn pause(&self) -> Result<Pause<'_, ()>, Error> {
        self.begin_pause(false)
    }

    fn begin_pause(&self, with_view: bool) -> Result<Pause<'_, ()>, Error> {
        let usable = |it: &Arc<TargetState>| it.check().is_ok() && (!with_view || it.view.get().is_some());
        let since = Instant::now();
        let (state, by) = match self.peer.own_pause.borrow().upgrade().filter(usable) {
            Some(state) => (state, PausedBy::ThisClient),
            None => {
                let job = self.job.clone();
                self.engine(move |engine, owner| engine.begin_request_pause(owner, job, with_view))?
            }
        };
        if by == PausedBy::ThisClient {
            self.peer.own_pause.replace(Arc::downgrade(&state));
        }
        Ok(Pause { view: (), request: self, state, by, since, earlier: Duration::ZERO })
    }

    /// Answers a question about the heap. If the target was resumed meanwhile, that is the error, whatever was read.
    pub fn with_heap<T>(&self, gc: Option<u64>, ask: impl FnOnce(&Pause) -> Result<T, Error>) -> Result<At<T>, Error> {
        let pause = self.pause_heap(gc)?;
        let answer = ask(&pause);
        pause.answer(answer)?.try_map(|answer| answer)
    }

    /// Stops every thread and gives the heap. `gc` is what the request passed back, if anything.
    pub fn pause_heap(&self, gc: Option<u64>) -> Result<Pause<'_>, Error> {
        let pause = self.pause_between_collections()?;
        let view = pause.state.view.get().expect("the engine made the view").clone()?;
        let pause = pause.with_view(view);
        gc.map_or(Ok(()), |gc| pause.check_gc(gc))?;
        Ok(pause)
    }

    /// Lets a collection end first, since addresses from the middle of one are stale at once. It cannot end while a
    /// client keeps the target paused.
    fn pause_between_collections(&self) -> Result<Pause<'_, ()>, Error> {
        let start = Instant::now();
        let (mut pause, mut last_progress, mut is_stalled) = (self.begin_pause(true)?, start, false);
        while pause.by.is_request()
            && pause.state.cycle.clone()?.in_collection()
            && start.elapsed() < COLLECTION_TIMEOUT
        {
            self.job.check()?;
            let (before, earlier) = (pause.state(), pause.duration());
            // A collector that made no progress may be waiting for a lock that one of the other threads holds.
            let _mutators_stopped =
                if is_stalled { None } else { self.engine(|engine, owner| Ok(engine.resume_collector(owner)))? };
            drop(pause);
            std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_micros(500), Duration::from_millis(20)));
            pause = self.begin_pause(true)?;
            pause.earlier = earlier;
            // Another request may have kept the target stopped meanwhile, which says nothing about the collector.
            let is_unchanged =
                pause.by == PausedBy::ThisRequest && pause.snapshot.threads() == before.snapshot.threads();
            last_progress = if is_unchanged { last_progress } else { Instant::now() };
            if is_stalled && last_progress.elapsed() > STALL_TIMEOUT {
                break;
            }
            is_stalled = is_unchanged;
        }
        Ok(pause)
    }
}

impl<'a, View> Pause<'a, View> {
    pub fn with_view<Other>(mut self, view: Other) -> Pause<'a, Other> {
        // The new guard is the one that ends the pause.
        let by = std::mem::replace(&mut self.by, PausedBy::ThisClient);
        Pause { view, request: self.request, state: self.state(), by, since: self.since, earlier: self.earlier }
    }

    /// What is known of this moment, which outlives the pause.
    pub fn state(&self) -> Arc<TargetState> {
        self.state.clone()
    }

    /// Whether the target stays stopped after this request, because the client paused it or it is a core.
    pub fn outlasts_request(&self) -> bool {
        self.by == PausedBy::ThisClient
    }

    fn duration(&self) -> Duration {
        self.earlier + if self.by == PausedBy::ThisRequest { self.since.elapsed() } else { Duration::ZERO }
    }

    /// Ends the pause and gives its length in milliseconds. It fails if the target was resumed before, so call it
    /// before trusting what was read.
    pub fn finish(self) -> Result<f64, Error> {
        if let Err(error) = self.check() {
            self.request.job.check()?;
            self.request.scope(|_| Ok(()))?;
            return Err(error);
        }
        let (since, earlier, by) = (self.since, self.earlier, self.by);
        drop(self);
        let duration = earlier + if by == PausedBy::ThisRequest { since.elapsed() } else { Duration::ZERO };
        Ok(duration.as_micros() as f64 / 1000.0)
    }
}

impl Pause<'_> {
    pub fn cycle(&self) -> Cycle {
        *self.state.cycle.as_ref().expect("there is no view without a cycle")
    }

    /// Ends the pause, and stamps an answer with its moment.
    pub fn answer<T>(self, answer: T) -> Result<At<T>, Error> {
        let gc = self.cycle().started;
        let mid_collection = self.cycle().in_collection().then(|| (gc, Arc::downgrade(&self.state)));
        self.request.peer.mid_collection_gc.replace(mid_collection);
        Ok(At { answer, gc, paused_ms: self.finish()? })
    }

    fn check_gc(&self, gc: u64) -> Result<(), Error> {
        let now = self.cycle().started;
        let last = self.request.peer.mid_collection_gc.borrow();
        let given_in = last.as_ref().filter(|(given, _)| *given == gc).map(|(_, state)| state.as_ptr());
        let cause = if gc != now {
            format!("the addresses are from collection {gc}, and the count is now {now}")
        } else if given_in.is_some_and(|state| state != Arc::as_ptr(&self.state)) {
            format!("the addresses are from the middle of collection {gc}, which has gone on since")
        } else {
            return Ok(());
        };
        let remedy = "objects may have moved. Find them again, or hold them with handles";
        Err(Error::new(ErrorKind::StaleGc, format!("{cause}, so {remedy}")))
    }
}

impl<View> Deref for Pause<'_, View> {
    type Target = TargetState;
    fn deref(&self) -> &TargetState {
        &self.state
    }
}

impl<View> Drop for Pause<'_, View> {
    fn drop(&mut self) {
        if self.by != PausedBy::ThisClient {
            let _ = self.request.engine(|engine, owner| {
                engine.end_request_pause(owner);
                Ok(())
            });
        }
    }
}
