//! Choosing how a question about the whole heap gets its snapshot, so that the target is stopped as briefly as is safe.

mod capturer;
mod histogram;

use std::ops::Range;
use std::sync::Arc;

use tospace_heap::HeapView;
use tospace_protocol::{Address, At, Error};
use tospace_target::Target;

use self::capturer::Capturer;
use crate::attachment::TargetState;
use crate::pause::Pause;
use crate::request::Request;

/// With more than this left, as after a collection, the target is resumed for another pass.
const LARGE_REMAINDER: u64 = 8 << 20;
const MAX_PASSES: usize = 4;

/// What will be done with a snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    /// A walk that reads each cell's header.
    Cells,
    /// A walk that follows pointers too.
    Pointers,
    /// The same, and a look at the free memory that damaged pointers lead to.
    Damage,
    /// The graph, and the analysis of it.
    Graph,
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
            Self::Pointers | Self::Damage | Self::Graph => 6,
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
        Capturer::copy_in(self, pause)
    }

    pub fn capture_process(&self, work: Work) -> Result<Pause<'_, ()>, Error> {
        match Capturer::new(self, work)? {
            Some(capturer) => capturer.run(),
            None => stop(self, work),
        }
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

pub fn used_ranges(view: &dyn HeapView) -> impl Iterator<Item = Range<Address>> {
    view.spaces().iter().map(|space| space.range.start..space.top)
}

pub fn view_of(state: &TargetState) -> Option<&Arc<dyn HeapView>> {
    state.view.get()?.as_ref().ok()
}
