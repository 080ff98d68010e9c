//! The one walker: it streams extents through small buffers, on every core.
//!
//! The heap is dealt into tasks of equal size. A task that begins in the middle of an extent guesses where its first
//! cell starts. When the task before it has ended the guess is checked, and if it was wrong the task is run again. So
//! the outcome is always that of one walk from start to end.

mod batch;
mod cursor;
mod hints;
mod scan;
#[cfg(test)]
mod tests;
mod window;

use std::ops::{ControlFlow, Range};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rayon::prelude::*;
use tospace_job::{Interrupted, Job};
use tospace_protocol::{Address, Completeness, Gap};

pub use self::batch::{Batch, Pointer};
use self::cursor::Cursor;
pub use self::hints::{KNOWN_HEAD, Scanner, WalkHints};
pub use self::scan::Scanned;
pub use self::window::{Entry, Window};
use crate::{BadCell, Extent, HeapError, HeapView, Parse};

/// Bytes read at once: enough to hide the cost of the call, and few enough to stay in the second-level cache.
/// The odd kilobyte lets the last block of lanes fit, as each starts a little after the one before has ended.
const WINDOW: u64 = if cfg!(test) { 1 << 10 } else { 257 << 10 };
/// Less than this is not worth waking another thread for.
const LEAST_TASK: u64 = 4 * WINDOW;
/// Each task has a part of its own, so this bounds memory.
const MOST_TASKS: usize = 48;
/// So many cells in a row are taken for real ones, even where headers say little.
const CONVINCING_RUN: usize = 8;

/// The cells of an extent that start in `start..until`. One starts at `start`.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    pub extent: &'a Extent,
    pub start: Address,
    pub until: Address,
}

impl<'a> From<&'a Extent> for Span<'a> {
    fn from(extent: &'a Extent) -> Self {
        Self { extent, start: extent.range.start, until: extent.range.end }
    }
}

/// Bytes of an extent in which no cell was found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unparsed {
    pub range: Range<Address>,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Damage, at the start of the range.
    Bad(BadCell),
    Unreadable,
    Unknown(&'static str),
    /// Memory that a thread has taken for an object that is yet to exist. No answer lacks anything for it.
    Uninitialized,
}

impl From<BadCell> for Cause {
    fn from(bad: BadCell) -> Self {
        match bad {
            BadCell::Header | BadCell::Size => Self::Bad(bad),
            BadCell::Busy | BadCell::Unsupported => Self::Unknown(Self::Bad(bad).reason()),
        }
    }
}

impl Cause {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Bad(BadCell::Header) => "a header is damaged",
            Self::Bad(BadCell::Size) => "a header gives an impossible size",
            Self::Bad(BadCell::Busy) => "the collector is in the middle of forwarding an object here",
            Self::Bad(BadCell::Unsupported) => "tospace cannot work out the size of the object here",
            Self::Unreadable => "the bytes are not mapped, or the core lacks them",
            Self::Unknown(why) => why,
            Self::Uninitialized => "a thread is making an object here",
        }
    }
}

impl Unparsed {
    pub fn gap(&self) -> Gap {
        Gap { start: self.range.start, bytes: self.range.end - self.range.start, reason: self.cause.reason().into() }
    }
}

/// Both lists are in address order.
pub struct Walked<P> {
    pub parts: Vec<P>,
    pub unparsed: Vec<Unparsed>,
    /// The view's own gaps, what was not parsed, and the references that a visitor asked for in vain.
    pub completeness: Completeness,
}

/// Shows `visit` the cells of `spans`, which are in address order and disjoint.
///
/// Each part is made by `begin`, and sees a stretch of the heap in address order. A part may be shown false cells and
/// then be dropped, so `visit` must change nothing else. When `visit` breaks, its part is the last.
pub fn walk<'a, P: Send>(
    view: &dyn HeapView,
    spans: impl IntoIterator<Item = impl Into<Span<'a>>>,
    (job, stage): (&Job, &str),
    begin: impl Fn() -> P + Sync,
    visit: impl Fn(&mut P, &mut Batch<'_>) -> ControlFlow<()> + Sync,
) -> Result<Walked<P>, HeapError> {
    let spans: Vec<Span> = spans.into_iter().map(Into::into).filter(|span| span.start < span.until).collect();
    let total = spans.iter().map(|span| span.until - span.start).sum();
    let progress = Progress { job, stage, done: AtomicU64::new(0), total };
    let tasks = deal(spans, total, view.shape().alignment);
    let run = |cursor: &mut Cursor, task: &Task, start: Address| {
        let (unparsed, completeness) = (Vec::new(), Completeness::COMPLETE);
        let mut done = Done { start, part: begin(), unparsed, completeness, next: ControlFlow::Continue(start) };
        for (index, &span) in task.spans.iter().enumerate() {
            let span = if index == 0 { Span { start, ..span } } else { span };
            done.next =
                cursor.walk(span, &mut done.unparsed, &mut done.completeness, |batch| visit(&mut done.part, batch))?;
            if done.next.is_break() {
                break;
            }
        }
        Ok(done)
    };

    let mut ahead = if tasks.len() > 1 { run_ahead(view, &progress, &tasks, run)? } else { Vec::new() };
    let mut walked =
        Walked { parts: Vec::with_capacity(tasks.len()), unparsed: Vec::new(), completeness: view.completeness() };
    let (mut cursor, mut next) = (None, Address::NULL);
    for (index, task) in tasks.iter().enumerate() {
        let start = if task.continues { next } else { task.spans[0].start };
        let done = match ahead.get_mut(index).and_then(Option::take).filter(|done| done.start == start) {
            Some(done) => done,
            None => run(cursor.get_or_insert_with(|| Cursor::new(view, &progress)), task, start)?,
        };
        walked.parts.push(done.part);
        let missed = done.unparsed.iter().filter(|unparsed| unparsed.cause != Cause::Uninitialized);
        missed.for_each(|unparsed| walked.completeness.add(unparsed.gap()));
        walked.completeness.merge(done.completeness);
        walked.unparsed.extend(done.unparsed);
        let ControlFlow::Continue(end) = done.next else { break };
        next = end;
    }
    // If the pause ended early, the last bytes read were not of the snapshot.
    job.check()?;
    Ok(walked)
}

/// Shows `visit` the cells of one span on this thread. None is a guess, so `visit` may act on them.
/// Gives the gaps for the references that `visit` asked for in vain.
pub fn walk_in_order(
    view: &dyn HeapView,
    span: Span<'_>,
    job: &Job,
    visit: impl FnMut(&mut Batch<'_>) -> ControlFlow<()>,
) -> Result<Completeness, HeapError> {
    let progress = Progress { job, stage: "walking", done: AtomicU64::new(0), total: 0 };
    let mut completeness = Completeness::COMPLETE;
    let _ = Cursor::new(view, &progress).walk(span, &mut Vec::new(), &mut completeness, visit)?;
    job.check()?;
    Ok(completeness)
}

#[derive(Default)]
struct Task<'a> {
    spans: Vec<Span<'a>>,
    /// True if the first span was cut from the previous task's last, so that no cell need start where it does.
    continues: bool,
}

struct Done<P> {
    start: Address,
    part: P,
    unparsed: Vec<Unparsed>,
    completeness: Completeness,
    next: ControlFlow<(), Address>,
}

struct Progress<'a> {
    job: &'a Job,
    stage: &'a str,
    done: AtomicU64,
    total: u64,
}

impl Progress<'_> {
    fn advance(&self, bytes: u64) -> Result<(), Interrupted> {
        let before = self.done.fetch_add(bytes, Relaxed);
        if (before + bytes) >> 22 == before >> 22 {
            return self.job.check();
        }
        self.job.advance(self.stage, (before + bytes).min(self.total), self.total)
    }
}

fn deal(spans: Vec<Span<'_>>, total: u64, alignment: u64) -> Vec<Task<'_>> {
    // Asking for the number of threads starts them.
    let tasks = if total < 2 * LEAST_TASK { 1 } else { MOST_TASKS.min(16 * rayon::current_num_threads()) };
    let share = total.div_ceil(tasks as u64).max(LEAST_TASK).next_multiple_of(alignment);
    let (mut tasks, mut task, mut room) = (Vec::new(), Task::default(), share);
    for mut span in spans {
        let parses = !matches!(span.extent.parse, Parse::Unknown(_));
        while parses && span.until - span.start > room + share / 4 {
            let cut = span.start + room.next_multiple_of(alignment);
            task.spans.push(Span { until: cut, ..span });
            tasks.push(std::mem::replace(&mut task, Task { spans: Vec::new(), continues: true }));
            (span.start, room) = (cut, share);
        }
        task.spans.push(span);
        room = room.saturating_sub(span.until - span.start);
        if room == 0 {
            tasks.push(std::mem::take(&mut task));
            room = share;
        }
    }
    tasks.extend((!task.spans.is_empty()).then_some(task));
    tasks
}

/// Runs tasks on every core, each from a guessed start if need be. Some may be left undone.
fn run_ahead<P: Send>(
    view: &dyn HeapView,
    progress: &Progress<'_>,
    tasks: &[Task<'_>],
    run: impl Fn(&mut Cursor, &Task, Address) -> Result<Done<P>, Interrupted> + Sync,
) -> Result<Vec<Option<Done<P>>>, Interrupted> {
    let next = AtomicUsize::new(0);
    let work = |_| {
        let (mut cursor, mut finished) = (Cursor::new(view, progress), Vec::new());
        for index in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)) {
            let Some(task) = tasks.get(index) else { break };
            let Span { extent, start, .. } = task.spans[0];
            let Some(start) = (if task.continues { cursor.guess(extent, start)? } else { Some(start) }) else {
                continue;
            };
            let done = run(&mut cursor, task, start)?;
            if done.next.is_break() {
                next.store(tasks.len(), Relaxed);
            }
            finished.push((index, done));
        }
        Ok(finished)
    };
    let workers = rayon::current_num_threads().min(tasks.len());
    let finished: Vec<_> = (0..workers).into_par_iter().map(work).collect::<Result<_, Interrupted>>()?;
    let mut ahead: Vec<_> = tasks.iter().map(|_| None).collect();
    for (index, done) in finished.into_iter().flatten() {
        ahead[index] = Some(done);
    }
    Ok(ahead)
}
