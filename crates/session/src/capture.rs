//! Choosing how a question about the whole heap gets its snapshot, so that the target is stopped as briefly as is safe.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tospace_heap::walk::walk;
use tospace_heap::{CountAhead, HeapView};
use tospace_protocol::{Address, At, CaptureInfo, CaptureMethod, Error, ErrorKind, Grouping, Histogram};
use tospace_target::own_memory::check_room;
use tospace_target::{Copier, Process, ProcessError, Remainder, Target, WriteTracker};

use crate::attachment::TargetState;
use crate::pause::Pause;
use crate::request::Request;

/// A smaller heap is walked in about the time that a copy's two pauses take.
const SMALL_HEAP: u64 = 48 << 20;
/// Under `--max-pause`, only a heap that could be walked this slowly within it is small: bytes in a millisecond.
const SLOWEST_WALK: u64 = 2 << 20;
/// A pre-copy takes in the whole process, so it is not made for a heap that is a smaller part of that than this.
const LEAST_SHARE: u64 = 16;
/// With more than this left, as after a collection, the target is resumed for another pass.
const LARGE_REMAINDER: u64 = 8 << 20;
const MAX_PASSES: usize = 4;

/// What will be done with a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// A walk that reads each cell's header.
    Cells,
    /// A walk that follows pointers too, and the analysis of what it finds.
    Pointers,
    /// The heap is written to a file.
    Export,
    /// The whole process is written to a file. It need have no heap.
    Core,
}

impl Work {
    /// About how many times longer it takes than a raw copy of the same bytes.
    fn cost(self) -> u64 {
        match self {
            Self::Cells => 1,
            Self::Pointers => 6,
            Self::Export | Self::Core => 10,
        }
    }
}

impl Request<'_> {
    /// As [`pause_heap`](Self::pause_heap), but the result may read a copy, with the target resumed already. So it is of
    /// no use for making or resolving handles.
    pub fn capture(&self, gc: Option<u64>, work: Work) -> Result<Pause<'_>, Error> {
        self.capture_process(work)?.into_heap(gc)
    }

    /// As [`with_heap`](Self::with_heap), on a [`capture`](Self::capture).
    pub fn with_capture<T>(
        &self,
        gc: Option<u64>,
        work: Work,
        ask: impl FnOnce(&Pause) -> Result<T, Error>,
    ) -> Result<At<T>, Error> {
        let pause = self.capture(gc, work)?;
        let answer = ask(&pause);
        pause.answer(answer)?.try_map(|answer| answer)
    }

    /// A snapshot that never expires, however small the process: a copy of all of it, or a core.
    pub fn copy(&self) -> Result<Pause<'_, ()>, Error> {
        let pause = self.capture_process(Work::Core)?;
        if pause.snapshot.as_copy().is_some() || !pause.snapshot.is_live() {
            return Ok(pause);
        }
        let process = self.scope(|scope| Ok(scope.attached.tracer()?.process().clone()))?;
        let mut copier = Copier::new(process.clone(), true)?;
        let (remainder, reason) =
            (remainder_at(&mut copier, &pause)?, pause.capture().and_then(|capture| capture.reason));
        let capturer = Capturer { request: self, work: Work::Core, process, max_pause: None, paused_ms: 0.0 };
        capturer.finish_copy(copier, remainder, pause, CaptureMethod::Copy, reason)
    }

    pub fn capture_process(&self, work: Work) -> Result<Pause<'_, ()>, Error> {
        match Capturer::new(self, work)? {
            Some(capturer) => capturer.run(),
            None => stop(self, work),
        }
    }

    /// Counts what cannot change while the target runs, if the runtime has such cells.
    pub fn histogram(&self, by: Grouping) -> Result<At<Histogram>, Error> {
        let whole = |pause: Pause| {
            let counted = tospace_heap::histogram_by(&*pause.view, by, &self.job);
            pause.answer(counted)?.try_map(|counted| Ok(counted?))
        };
        let Some(mut capturer) = Capturer::new(self, Work::Cells)? else { return whole(self.pause_heap(None)?) };
        let (mut ahead, mut restarts) = (CountAhead::default(), 0);
        for pass in 0.. {
            let pause = self.pause_heap(None)?;
            if capturer.is_small(used_bytes(&*pause.view)) || !pause.ends_with_request() {
                return whole(capturer.label(pause, CaptureMethod::Pause, None));
            }
            let (is_continued, remainder) = ahead.remainder(&*pause.view, pause.cycle());
            restarts += usize::from(pass > 0 && !is_continued);
            let Some(remainder) = remainder.filter(|_| restarts < 2) else {
                capturer.resume(pause)?;
                break;
            };
            if remainder.stable_bytes() < LARGE_REMAINDER / 2 && remainder.bytes() < LARGE_REMAINDER
                || pass == MAX_PASSES
            {
                let counted = ahead.finish(&*pause.view, remainder, by, &self.job);
                return capturer
                    .label(pause, CaptureMethod::CountAhead, None)
                    .answer(counted)?
                    .try_map(|counted| Ok(counted?));
            }
            let view = pause.view.clone();
            capturer.resume(pause)?;
            ahead.count_stable(&*view, remainder, &self.job)?;
        }
        whole(capturer.run()?.into_heap(None)?)
    }

    /// A capture, and the addresses that `resolve` gives for handles at its moment.
    pub fn capture_resolving<T>(
        &self,
        gc: Option<u64>,
        work: Work,
        resolve: impl Fn() -> Result<T, Error>,
    ) -> Result<(Pause<'_>, T), Error> {
        for _ in 0..MAX_PASSES {
            let (pause, resolved) = (self.capture(gc, work)?, resolve());
            if pause.view.is_relocating() {
                break;
            }
            // Otherwise a held object moves only in a collection that the tracker observes.
            if self.scope(|scope| Ok(scope.attached.tracker()?.cycle()))? == pause.cycle() {
                return Ok((pause, resolved?));
            }
        }
        Ok((self.pause_heap(gc)?, resolve()?))
    }
}

/// Stops the target between collections, if it has any.
fn stop<'a>(request: &'a Request, work: Work) -> Result<Pause<'a, ()>, Error> {
    match request.pause_between_collections() {
        Err(_) if work == Work::Core => request.pause(),
        pause => pause,
    }
}

fn used_bytes(view: &dyn HeapView) -> u64 {
    view.spaces().iter().fold(0, |sum, space| sum.saturating_add(space.used))
}

pub fn used_ranges(view: &dyn HeapView) -> impl Iterator<Item = Range<Address>> {
    view.spaces().iter().map(|space| space.range.start..space.top)
}

pub fn view_of(state: &TargetState) -> Option<&Arc<dyn HeapView>> {
    state.view.get()?.as_ref().ok()
}

/// A heap in shared memory may have moved into other mappings since the last pause.
fn remainder_at(copier: &mut Copier, paused: &TargetState) -> Result<Remainder, Error> {
    copier.set_heap(view_of(paused).into_iter().flat_map(|view| used_ranges(&**view)));
    Ok(copier.remainder()?)
}

/// One request's effort to get a snapshot of a running process.
struct Capturer<'a> {
    request: &'a Request<'a>,
    work: Work,
    process: Arc<Process>,
    max_pause: Option<Duration>,
    /// The pauses that have ended, in milliseconds.
    paused_ms: f64,
}

impl<'a> Capturer<'a> {
    /// `None` for a core, or in the client's own pause.
    fn new(request: &'a Request<'a>, work: Work) -> Result<Option<Self>, Error> {
        if request.peer.own_pause.borrow().strong_count() > 0 {
            return Ok(None);
        }
        let live = request.scope(|scope| {
            let process = scope.attached.tracer().ok().map(|tracer| tracer.process().clone());
            Ok(process.map(|process| (process, scope.attached.max_pause)))
        })?;
        Ok(live.map(|(process, max_pause)| Self { request, work, process, max_pause, paused_ms: 0.0 }))
    }

    fn is_small(&self, bytes: u64) -> bool {
        let within_budget =
            self.max_pause.map_or(u64::MAX, |budget| (budget.as_millis() as u64).saturating_mul(SLOWEST_WALK));
        bytes.saturating_mul(self.work.cost().min(3)) < SMALL_HEAP.min(within_budget)
    }

    fn resume<View>(&mut self, pause: Pause<'_, View>) -> Result<(), Error> {
        self.paused_ms += pause.finish()?;
        Ok(())
    }

    fn label<View>(&self, pause: Pause<'a, View>, method: CaptureMethod, reason: Option<String>) -> Pause<'a, View> {
        pause.captured(CaptureInfo { method, reason }, Duration::from_secs_f64(self.paused_ms / 1000.0))
    }

    fn run(mut self) -> Result<Pause<'a, ()>, Error> {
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
        let no_room = check_room(resident as usize).is_err();
        let denial = WriteTracker::check(&self.process).err();

        // Declared first, so that it is dropped after every pause has ended.
        let mut tracker;
        let pause = stop(self.request, self.work)?;
        let view = view_of(&pause).cloned();
        let bytes = view.as_deref().filter(|_| self.work != Work::Core).map_or(resident, used_bytes);
        if !pause.ends_with_request() || self.is_small(bytes) || view.is_none() && self.work != Work::Core {
            return Ok(self.label(pause, CaptureMethod::Pause, None));
        }
        copier.set_heap(view.iter().flat_map(|view| used_ranges(&**view)));
        let opened = match denial {
            _ if no_room => {
                Err("there is no room for a copy: raise --max-memory, or set TMPDIR to a folder on a disk".into())
            }
            _ if bytes < resident / LEAST_SHARE && self.max_pause.is_none() => {
                Err("the heap is a small part of the process".into())
            }
            Some(denial) => Err(denial),
            None => {
                let state = pause.state();
                self.request
                    .scope(move |scope| Ok(WriteTracker::open(scope.attached.tracer()?, state.snapshot.threads())))?
            }
        };
        let is_copy_shorter = !no_room && resident < bytes.saturating_mul(self.work.cost()) && self.work != Work::Cells;
        let reason = match opened {
            Err(reason) if !is_copy_shorter && self.max_pause.is_none() => {
                return Ok(self.label(pause, CaptureMethod::Pause, Some(reason)));
            }
            Err(reason) => self.resume(pause).map(|()| reason)?,
            Ok(opened) => {
                tracker = opened;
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
            let remainder = remainder_at(&mut copier, &pause)?;
            let bytes = remainder.bytes();
            // The rate was measured into memory that had yet to be faulted in.
            let needed = Duration::try_from_secs_f64(bytes as f64 / rate / 2.0).unwrap_or_default();
            let is_over_budget = self.max_pause.is_some_and(|budget| needed > budget);
            let may_shrink = bytes > LARGE_REMAINDER && bytes < last / 4 * 3;
            if pass == MAX_PASSES && is_over_budget {
                return Err(self.refusal(needed, "the program writes faster than its memory can be copied"));
            }
            if pass == MAX_PASSES || !(may_shrink || is_over_budget) || !pause.ends_with_request() {
                return self.finish_copy(copier, remainder, pause, CaptureMethod::PreCopy, None);
            }
            copier.track(tracker, Some(remainder))?;
            self.resume(pause)?;
            last = bytes;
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
                let remainder = remainder_at(&mut copier, &pause)?;
                return self.finish_copy(copier, remainder, pause, CaptureMethod::Copy, Some(reason));
            }
        }
        // A walk may yet be the shorter, as it skips the contents of arrays.
        let may_walk = matches!(self.work, Work::Cells | Work::Pointers) || needed.is_none();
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
