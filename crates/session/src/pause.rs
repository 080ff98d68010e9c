//! The guard that keeps the target stopped while a request reads it.

use std::hash::BuildHasher;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crossbeam_channel::bounded;
use rustc_hash::FxBuildHasher;
use tospace_heap::{Cycle, HeapView};
use tospace_protocol::{At, CaptureInfo, Error, ErrorKind, Stamp};
use tospace_target::Target;

use crate::attachment::TargetState;
use crate::engine::PausedBy;
use crate::request::Request;

/// How long a request waits for a collection to end before it answers for the middle of it.
const COLLECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// The same if no thread makes progress: a signal has stopped the process, or its collector hangs.
const STALL_TIMEOUT: Duration = Duration::from_millis(200);

/// The least and the most time between two looks at a collection.
const POLL_INTERVALS: [Duration; 2] = [Duration::from_micros(500), Duration::from_millis(20)];

/// Keeps the target stopped until it is dropped or finished. `View` is `()` for a request that needs no heap.
pub struct Pause<'a, View = Arc<dyn HeapView>> {
    pub view: View,
    request: &'a Request<'a>,
    state: Arc<TargetState>,
    by: PausedBy,
    since: Instant,
    /// Pauses that this request took before this one.
    earlier: Duration,
    capture: Option<CaptureInfo>,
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
        Ok(Pause { view: (), request: self, state, by, since, earlier: Duration::ZERO, capture: None })
    }

    /// Answers a question about the heap in a pause.
    pub fn with_heap<T>(&self, gc: Option<u64>, ask: impl FnOnce(&Pause) -> Result<T, Error>) -> Result<At<T>, Error> {
        self.pause_heap(gc)?.ask(ask)
    }

    /// The same for a question that reads only the spaces, type names and handles. It stops no thread if the runtime
    /// can give those while the program runs, and no collection comes between.
    pub fn with_spaces<T>(&self, ask: impl Fn(&Pause) -> Result<T, Error>) -> Result<At<T>, Error> {
        let may_be_running = self.peer.own_pause.borrow().strong_count() == 0;
        if may_be_running && let Some((state, view)) = self.scope(|scope| Ok(scope.attached.read_running()))? {
            let (by, since) = (PausedBy::ThisClient, Instant::now());
            let running = Pause { view, request: self, state, by, since, earlier: Duration::ZERO, capture: None };
            let answer = ask(&running);
            if self.scope(|scope| Ok(scope.attached.cycle_while_running()))? == Some(running.cycle()) {
                return running.answer(answer?);
            }
        }
        self.with_heap(None, ask)
    }

    /// Stops every thread and gives the heap. `gc` is what the request passed back, if anything.
    pub fn pause_heap(&self, gc: Option<u64>) -> Result<Pause<'_>, Error> {
        self.pause_between_collections()?.into_heap(gc)
    }

    /// For a state that reads a copy, and so holds no thread.
    pub fn read_copy(&self, state: Arc<TargetState>) -> Pause<'_, ()> {
        let (by, since) = (PausedBy::ThisClient, Instant::now());
        Pause { view: (), request: self, state, by, since, earlier: Duration::ZERO, capture: None }
    }

    /// Lets a collection end first, since addresses from the middle of one are stale at once. It cannot end while a
    /// client keeps the target paused.
    pub fn pause_between_collections(&self) -> Result<Pause<'_, ()>, Error> {
        let start = Instant::now();
        let (mut pause, mut last_progress, mut is_stalled) = (self.begin_pause(true)?, start, false);
        let (mut latest, mut held_for) = ((0, start), Duration::ZERO);
        while pause.by.is_request()
            && pause.state.cycle.clone()?.in_collection()
            && start.elapsed() < COLLECTION_TIMEOUT
        {
            self.job.check()?;
            let (before, earlier, since) = (pause.state(), pause.duration(), Instant::now());
            held_for += pause.since.elapsed();
            // The wait grows with the age of one collection. A series of short ones is looked at often, to find a gap.
            let (completed, [least, most]) = (before.cycle.clone()?.completed, POLL_INTERVALS);
            latest = if completed == latest.0 { latest } else { (completed, since) };
            let interval = (latest.1.elapsed() / 4).clamp(least, most);
            let (wake, woken) = bounded(1);
            // A collector that made no progress may be waiting for a lock that one of the other threads holds.
            let pause_by_then = (!is_stalled).then_some(held_for + most);
            let wait = self.engine(move |engine, owner| engine.await_collection_end(owner, wake, pause_by_then))?;
            let _ = woken.recv_timeout(if wait.is_woken { most } else { interval });
            let is_blocked = !before.snapshot.threads().iter().any(|thread| wait.process.is_runnable(thread.id));
            let held = if wait.holds_mutators { since.elapsed() } else { Duration::ZERO };
            held_for = if wait.holds_mutators { held_for + held } else { Duration::ZERO };
            // The engine has ended this pause, and dropping its guard must not end the next.
            pause.by = PausedBy::ThisClient;
            pause = self.begin_pause(true)?;
            pause.earlier = earlier + held;
            // Another request may have kept the target stopped meanwhile, which says nothing about the collector.
            let is_unchanged = is_blocked
                && pause.by == PausedBy::ThisRequest
                && pause.snapshot.threads() == before.snapshot.threads();
            last_progress = if is_unchanged { last_progress } else { Instant::now() };
            if is_stalled && last_progress.elapsed() > STALL_TIMEOUT {
                break;
            }
            is_stalled = is_unchanged;
        }
        Ok(pause)
    }
}

impl<'a> Pause<'a, ()> {
    /// It must have been taken between collections, which makes the view.
    pub fn into_heap(self, gc: Option<u64>) -> Result<Pause<'a>, Error> {
        let view = self.state.view.get().expect("the engine made the view").clone()?;
        let pause = self.with_view(view);
        gc.map_or(Ok(()), |gc| pause.check_gc(gc))?;
        Ok(pause)
    }
}

impl<'a, View> Pause<'a, View> {
    /// Notes how the snapshot was taken, and the pauses that this took before.
    pub fn captured(mut self, capture: CaptureInfo, earlier: Duration) -> Self {
        (self.capture, self.earlier) = (Some(capture), self.earlier + earlier);
        self
    }

    pub fn capture(&self) -> Option<CaptureInfo> {
        self.capture.clone()
    }

    /// Whether only requests keep the target stopped.
    pub fn ends_with_request(&self) -> bool {
        self.by.is_request()
    }

    pub fn with_view<Other>(mut self, view: Other) -> Pause<'a, Other> {
        // The new guard is the one that ends the pause.
        let by = std::mem::replace(&mut self.by, PausedBy::ThisClient);
        Pause {
            view,
            request: self.request,
            state: self.state(),
            by,
            since: self.since,
            earlier: self.earlier,
            capture: self.capture.take(),
        }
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
    /// Leaves only the heap of this name or thread in the view, if one is given.
    pub fn only(mut self, heap: Option<&str>) -> Result<Self, Error> {
        let Some(name) = heap.map(str::trim) else { return Ok(self) };
        let heaps = self.view.heaps();
        let index = heaps.iter().position(|it| it.name.eq_ignore_ascii_case(name) || name.parse() == Ok(it.thread));
        self.view = index.map(|index| self.view.only(index)).transpose()?.flatten().ok_or_else(|| {
            let known = Vec::from_iter(heaps.iter().map(|heap| &*heap.name)).join(", ");
            let remedy =
                if known.is_empty() { "this runtime has only one".into() } else { format!("there are {known}") };
            Error::new(ErrorKind::InvalidParams, format!("there is no heap {name:.60}: {remedy}"))
        })?;
        self.state = Arc::new(self.state.with_view(self.view.clone()));
        Ok(self)
    }

    /// Answers a question about the heap. If the target was resumed meanwhile, that is the error, whatever was read.
    pub fn ask<T>(self, ask: impl FnOnce(&Pause) -> Result<T, Error>) -> Result<At<T>, Error> {
        let answer = ask(&self);
        self.answer(answer)?.try_map(|answer| answer)
    }

    pub fn cycle(&self) -> Cycle {
        *self.state.cycle.as_ref().expect("there is no view without a cycle")
    }

    /// In the middle of a collection the count does not tell whether objects have moved, but the threads' registers do.
    /// So the stamp is the same for another client, another tospace, and a dump of this moment.
    fn stamp(&self) -> u64 {
        let registers = self.snapshot.threads().iter().map(|thread| thread.registers.general);

        let Cycle { started, .. } = self.cycle();
        let is_moving = self.cycle().in_collection() || self.view.is_relocating();
        let moment =
            if is_moving { Some(FxBuildHasher.hash_one(Vec::from_iter(registers))) } else { self.view.fingerprint() };
        moment.map_or(started, |moment| Stamp::join(started, 1 + moment % Stamp::MOMENTS))
    }

    /// Ends the pause, and stamps an answer with its moment.
    pub fn answer<T>(self, answer: T) -> Result<At<T>, Error> {
        let gc = if self.snapshot.is_live() { self.stamp() } else { self.cycle().started };
        self.request.peer.last_gc.set(gc);
        Ok(At { answer, gc, capture: self.capture(), paused_ms: self.finish()? })
    }

    fn check_gc(&self, gc: u64) -> Result<(), Error> {
        // A bare count may have come with this client's last answer, in the middle of that collection.
        let last = self.request.peer.last_gc.get();
        let gc = if Stamp::split(last).0 == gc && self.snapshot.is_live() { last } else { gc };
        let ((count, moment), now) = (Stamp::split(gc), self.cycle().started);
        let cause = if count != now {
            format!("the addresses are from collection {count}, and the count is now {now}")
        } else if moment != 0 && gc != self.stamp() {
            match self.view.fingerprint() {
                Some(_) => {
                    "the heap has changed since the addresses were given, and its collector keeps no count".into()
                }
                None => format!("the addresses are from the middle of collection {count}, which has gone on since"),
            }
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
