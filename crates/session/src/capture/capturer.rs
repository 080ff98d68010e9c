//! The choice among a pre-copy, a copy in the pause and the plain pause, and the steps of each.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tospace_graph::Capture;
use tospace_heap::HeapView;
use tospace_heap::walk::walk;
use tospace_protocol::{CaptureInfo, CaptureMethod, Error, ErrorKind};
use tospace_target::own_memory::check_room;
use tospace_target::{Copier, Process, ProcessError, Remainder, WriteTracker};

use super::{LARGE_REMAINDER, MAX_PASSES, Work, stop, used_ranges, view_of};
use crate::attachment::TargetState;
use crate::pause::Pause;
use crate::request::Request;

/// A smaller heap is walked in about the time that a copy's two pauses take.
const SMALL_HEAP: u64 = 48 << 20;
/// Under `--max-pause`, only a heap that could be walked this slowly within it is small: bytes in a millisecond.
const SLOWEST_WALK: u64 = 2 << 20;
/// A pre-copy takes in the whole process, so it is not made for a heap that is a smaller part of that than this.
const LEAST_SHARE: u64 = 16;

/// One request's effort to get a snapshot of a running process.
pub(super) struct Capturer<'a> {
    request: &'a Request<'a>,
    work: Work,
    process: Arc<Process>,
    max_pause: Option<Duration>,
    /// The pauses that have ended, in milliseconds.
    paused_ms: f64,
}

impl<'a> Capturer<'a> {
    /// `None` for a core, or in the client's own pause.
    pub fn new(request: &'a Request<'a>, work: Work) -> Result<Option<Self>, Error> {
        if request.peer.own_pause.borrow().strong_count() > 0 {
            return Ok(None);
        }
        let live = request.scope(|scope| {
            let process = scope.attached.tracer().ok().map(|tracer| tracer.process().clone());
            Ok(process.map(|process| (process, scope.attached.max_pause)))
        })?;
        Ok(live.map(|(process, max_pause)| Self { request, work, process, max_pause, paused_ms: 0.0 }))
    }

    /// Copies the whole process in a pause that has begun.
    pub fn copy_in(request: &'a Request<'a>, pause: Pause<'a, ()>) -> Result<Pause<'a, ()>, Error> {
        let process = request.scope(|scope| Ok(scope.attached.tracer()?.process().clone()))?;
        let mut copier = Copier::new(process.clone(), true)?;
        let this = Self { request, work: Work::Core, process, max_pause: None, paused_ms: 0.0 };
        let (remainder, reason) = (this.remainder_at(&mut copier, &pause)?, pause.capture().and_then(|it| it.reason));
        this.finish_copy(copier, remainder, pause, CaptureMethod::Copy, reason)
    }

    /// Tells the copier where the heap is in this pause.
    fn locate_heap(&self, copier: &mut Copier, paused: &TargetState) {
        let view = view_of(paused);
        copier.set_heap(view.into_iter().flat_map(|view| used_ranges(&**view)));
        let reservation =
            view.filter(|_| !matches!(self.work, Work::Damage | Work::Core)).and_then(|it| it.reservation());
        copier.set_unused(reservation.into_iter().flat_map(|it| it.unused));
    }

    fn remainder_at(&self, copier: &mut Copier, paused: &TargetState) -> Result<Remainder, Error> {
        self.locate_heap(copier, paused);
        Ok(copier.remainder()?)
    }

    pub fn is_small(&self, bytes: u64) -> bool {
        let within_budget =
            self.max_pause.map_or(u64::MAX, |budget| (budget.as_millis() as u64).saturating_mul(SLOWEST_WALK));
        bytes.saturating_mul(self.work.cost().min(3)) < SMALL_HEAP.min(within_budget)
    }

    pub fn resume<View>(&mut self, pause: Pause<'_, View>) -> Result<(), Error> {
        self.paused_ms += pause.finish()?;
        Ok(())
    }

    /// For a pause that ended with an answer, which has added it to those before.
    pub fn set_paused_ms(&mut self, paused_ms: f64) {
        self.paused_ms = paused_ms;
    }

    pub fn label<View>(
        &self,
        pause: Pause<'a, View>,
        method: CaptureMethod,
        reason: Option<String>,
    ) -> Pause<'a, View> {
        pause.captured(CaptureInfo { method, reason }, Duration::from_secs_f64(self.paused_ms / 1000.0))
    }

    pub fn run(mut self) -> Result<Pause<'a, ()>, Error> {
        // A mapping can be registered with only one userfaultfd, and memory may have room for only one copy.
        static COPYING: Mutex<()> = Mutex::new(());
        let resident = self.process.private_bytes();
        if self.is_small(resident) {
            return Ok(self.label(stop(self.request, self.work)?, CaptureMethod::Pause, None));
        }
        let _alone = loop {
            match COPYING.try_lock_for(Duration::from_millis(50)) {
                Some(lock) => break lock,
                None => self.request.job.check()?,
            }
        };
        let mut copier = Copier::new(self.process.clone(), self.work == Work::Core)?;
        let has_room_for_all = check_room(resident as usize).is_ok();
        let denial = WriteTracker::check(&self.process).err();

        // Declared first, so that it is dropped after every pause has ended.
        let mut tracker;
        let pause = stop(self.request, self.work)?;
        let view = view_of(&pause).cloned();
        let bytes = view.as_deref().filter(|_| self.work != Work::Core).map_or(resident, <dyn HeapView>::used_bytes);
        if !pause.ends_with_request() || self.is_small(bytes) || view.is_none() && self.work != Work::Core {
            return Ok(self.label(pause, CaptureMethod::Pause, None));
        }
        self.locate_heap(&mut copier, &pause);
        // Only a walk of the page tables tells how much of the process is free space of the heap, which is not copied.
        let share = if denial.is_some() && self.work != Work::Cells { self.work.cost() } else { LEAST_SHARE };
        let is_in_doubt = !has_room_for_all || bytes < resident / share;
        let to_copy = if is_in_doubt { copier.remainder()?.bytes() } else { resident };
        let no_room = !has_room_for_all && check_room(to_copy as usize).is_err();
        let opened = match denial {
            _ if no_room => {
                Err("there is no room for a copy: raise --max-memory, or set TMPDIR to a folder on a disk".into())
            }
            _ if bytes < to_copy / LEAST_SHARE && self.max_pause.is_none() => {
                Err("the heap is a small part of the process".into())
            }
            Some(denial) => Err(denial),
            None => {
                let state = pause.state();
                self.request
                    .scope(move |scope| Ok(WriteTracker::open(scope.attached.tracer()?, state.snapshot.threads())))?
            }
        };
        let is_copy_shorter = !no_room && to_copy < bytes.saturating_mul(self.work.cost()) && self.work != Work::Cells;
        let may_refuse = self.max_pause.is_some() || no_room && self.work == Work::Graph;
        let reason = match opened {
            Err(reason) if !is_copy_shorter && !may_refuse => {
                return Ok(self.label(pause, CaptureMethod::Pause, Some(reason)));
            }
            Err(reason) => self.resume(pause).map(|()| reason)?,
            Ok(opened) => {
                tracker = opened;
                view.iter().filter_map(|view| view.reservation()).for_each(|it| tracker.set_unmoved(it.range));
                let registered = copier.track(&tracker, None);
                self.resume(pause)?;
                let reason = match registered.and_then(|()| copier.sample(&mut tracker, &self.request.job)) {
                    // Each first write to a page costs the program a fault, which would outweigh the pause.
                    Ok(rates) if rates.writing > rates.copying && self.max_pause.is_none() => {
                        "the program writes faster than its memory can be copied".into()
                    }
                    Ok(rates) => return self.pre_copy(copier, &mut tracker, rates.copying),
                    Err(error @ ProcessError::TrackedByAnother) => error.to_string(),
                    Err(error) => return Err(error.into()),
                };
                drop(tracker);
                reason
            }
        };
        self.without_pre_copy(is_copy_shorter.then_some(copier), view.as_deref(), reason)
    }

    fn pre_copy(mut self, mut copier: Copier, tracker: &mut WriteTracker, rate: f64) -> Result<Pause<'a, ()>, Error> {
        let mut last = u64::MAX;
        for pass in 1.. {
            copier.catch_up(tracker, &self.request.job)?;
            let pause = stop(self.request, self.work)?;
            let remainder = self.remainder_at(&mut copier, &pause)?;
            let (bytes, avoidable) = (remainder.bytes(), remainder.avoidable_bytes());
            // The rate was measured into memory that had yet to be faulted in.
            let needed = Duration::try_from_secs_f64(bytes as f64 / rate / 2.0).unwrap_or_default();
            let is_over_budget = self.max_pause.is_some_and(|budget| needed > budget);
            let may_shrink = avoidable > LARGE_REMAINDER && avoidable < last / 4 * 3;
            if pass == MAX_PASSES && is_over_budget {
                return Err(self.refusal(needed, "the program writes faster than its memory can be copied"));
            }
            if pass == MAX_PASSES || !(may_shrink || is_over_budget) || !pause.ends_with_request() {
                return self.finish_copy(copier, remainder, pause, CaptureMethod::PreCopy, None);
            }
            copier.track(tracker, Some(remainder))?;
            self.resume(pause)?;
            last = avoidable;
        }
        unreachable!("the last pass returns")
    }

    /// Makes a raw copy in the pause if there is a `copier`, and else leaves the target stopped for the work itself.
    /// `earlier` is a view from a pause that has ended.
    fn without_pre_copy(
        self,
        copier: Option<Copier>,
        earlier: Option<&dyn HeapView>,
        reason: String,
    ) -> Result<Pause<'a, ()>, Error> {
        let (job, mut needed) = (&*self.request.job, None);
        if let Some(mut copier) = copier {
            copier.prepare()?;
            needed = self.max_pause.map(|_| copier.rehearse(job)).transpose()?;
            if needed <= self.max_pause {
                let pause = stop(self.request, self.work)?;
                let remainder = self.remainder_at(&mut copier, &pause)?;
                return self.finish_copy(copier, remainder, pause, CaptureMethod::Copy, Some(reason));
            }
        }
        if let Some(view) = earlier.filter(|_| self.work == Work::Graph) {
            Capture::check_room(view, job)?;
        }
        // A walk may yet be the shorter, as it skips the contents of arrays.
        let may_walk = !matches!(self.work, Work::Export | Work::Core) || needed.is_none();
        if let Some((budget, view)) = self.max_pause.zip(earlier).filter(|_| may_walk) {
            needed = Some(self.time_walk(view, budget));
        }
        match needed.filter(|_| needed > self.max_pause) {
            Some(needed) => Err(self.refusal(needed, &reason)),
            None => Ok(self.label(stop(self.request, self.work)?, CaptureMethod::Pause, Some(reason))),
        }
    }

    /// The least that the work would take, from a walk of the running target that is given up past `budget`.
    fn time_walk(&self, view: &dyn HeapView, budget: Duration) -> Duration {
        let (start, extents) = (Instant::now(), view.extents().unwrap_or_default());
        let visit = |(): &mut (), _: &mut tospace_heap::walk::Batch<'_>| {
            if start.elapsed() > budget { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        let _ = walk(view, extents, (&self.request.job, "timing a walk"), || (), visit);
        start.elapsed() * self.work.cost().min(2) as u32
    }

    fn refusal(&self, needed: Duration, reason: &str) -> Error {
        let (needed, budget) = (needed.as_secs_f64() * 1000.0, self.max_pause.unwrap_or_default().as_millis());
        let message = format!(
            "this needs a pause of at least {needed:.1} ms, past the budget of {budget} ms, so it was not begun. A pre-copy \
             cannot shorten it, as {reason}. Raise --max-pause, or ask a core"
        );
        Error::new(ErrorKind::PauseBudget, message)
    }

    /// Copies the remainder, has the runtime make its view of the copy while the scheme is still at that moment, and
    /// resumes the target.
    fn finish_copy(
        mut self,
        copier: Copier,
        remainder: Remainder,
        pause: Pause<'a, ()>,
        method: CaptureMethod,
        reason: Option<String>,
    ) -> Result<Pause<'a, ()>, Error> {
        let paused = pause.state();
        let state = copier
            .finish(remainder, paused.snapshot.threads(), &self.request.job)
            .map_err(Error::from)
            .and_then(|copy| {
                self.request.scope(move |scope| {
                    paused.check()?;
                    let state = Arc::new(paused.over(Arc::new(copy)));
                    state.view.get_or_init(|| {
                        state.cycle.clone()?;
                        Ok(scope.attached.tracker()?.view(&state.snapshot)?)
                    });
                    Ok(state)
                })
            });
        // If the target was resumed meanwhile, that is the error.
        self.resume(pause)?;
        Ok(self.label(self.request.read_copy(state?), method, reason))
    }
}
