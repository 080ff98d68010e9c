//! One worker's way through a run of cells, and past the bytes that are none.

use std::ops::{ControlFlow, Range};

use tospace_job::Interrupted;
use tospace_protocol::{Address, Completeness};
use tospace_target::{PAGE, ReadError};

use super::batch::Scratch;
use super::scan::BATCH;
use super::{Batch, CONVINCING_RUN, Cause, Entry, Progress, Span, Unparsed, WINDOW, Window};
use crate::{BadCell, CellKind, Extent, HeapView, Parse, Scanner};

/// A guess starts this far before the place it is for, as a false run of cells soon falls in with the true one.
const RUN_UP: u64 = 4096;
/// How far a guess looks for a run of cells.
const SEARCH: u64 = 32 << 10;

pub(super) struct Cursor<'a> {
    view: &'a dyn HeapView,
    progress: &'a Progress<'a>,
    decoder: Box<dyn Scanner + 'a>,
    window: Window,
    /// For looking ahead without losing the window.
    probe: Window,
    scratch: Scratch,
    entries: Vec<Entry>,
}

impl<'a> Cursor<'a> {
    pub(super) fn new(view: &'a dyn HeapView, progress: &'a Progress<'a>) -> Self {
        let shape = view.shape();
        let (window, probe, scratch) = (Window::new(shape), Window::new(shape), Scratch::new(shape));
        Self { view, progress, decoder: view.decoder(), window, probe, scratch, entries: Vec::new() }
    }

    /// Visits the cells that start in a span, and gives the start of the first one past it.
    pub(super) fn walk(
        &mut self,
        span: Span<'_>,
        unparsed: &mut Vec<Unparsed>,
        completeness: &mut Completeness,
        mut visit: impl FnMut(&mut Batch<'_>) -> ControlFlow<()>,
    ) -> Result<ControlFlow<(), Address>, Interrupted> {
        let Span { extent, start: mut next, until } = span;
        if let Parse::Unknown(why) = extent.parse {
            unparsed.push(Unparsed { range: extent.range.clone(), cause: Cause::Unknown(why) });
            return Ok(ControlFlow::Continue(extent.range.end));
        }
        let (memory, end, head) = (self.view.memory(), extent.range.end, self.window.shape.head_bytes as u64);
        let wanted = BATCH.min(until.0.saturating_sub(next.0) as usize / 16 + 1);
        let blank = Entry { start: Address::NULL, size: 0, kind: CellKind::Filler };
        self.entries.resize(wanted.max(self.entries.len()), blank);
        let mut reach = WINDOW;
        while next < until {
            if !self.window.has_head(next, end) {
                let length = reach.min(until - next);
                self.progress.advance(length)?;
                reach = WINDOW.min(reach * 4);
                // What could be read is parsed first; the failure comes up again at the first cell that it touches.
                let _ = self.window.fill(memory, next, length + head, end);
            }
            let cause = if self.window.has_head(next, end) {
                let scanned = self.decoder.scan_cells(&self.window, next, until, &mut self.entries);
                let entries = &self.entries[..scanned.count];
                next = scanned.next;
                if let Some(last) = entries.last() {
                    // Where cells are large, most of a full window would go unread.
                    reach = if last.size >= WINDOW / 8 { PAGE } else { reach };
                    let (decoder, window, scratch) = (&mut *self.decoder, &self.window, &mut self.scratch);
                    if visit(&mut Batch { extent, entries, memory, decoder, window, scratch, completeness }).is_break()
                    {
                        return Ok(ControlFlow::Break(()));
                    }
                }
                scanned.bad.map(Cause::from)
            } else {
                Some(Cause::Unreadable)
            };
            if let Some(cause) = cause {
                let skipped = self.skip(extent, next, cause)?;
                next = skipped.range.end;
                unparsed.push(skipped);
            }
        }
        Ok(ControlFlow::Continue(next))
    }

    /// The bytes to leave out at a place that holds no cell. It depends on the heap alone, not on how a walk was split.
    #[cold]
    fn skip(&mut self, extent: &Extent, start: Address, cause: Cause) -> Result<Unparsed, Interrupted> {
        let end = extent.range.end;
        let from = start + self.window.shape.alignment;
        if extent.parse == Parse::OpenEnded && cause != Cause::Unreadable && self.view.may_be_allocating(start) {
            // What follows is either the new object's stale contents, or objects beyond damage. Nothing tells which.
            let cause = match self.search(extent, from..end, CONVINCING_RUN, false)? {
                Some(_) => Cause::Unknown("a header is missing here: either a thread is allocating, or it is damaged"),
                None => Cause::Uninitialized,
            };
            return Ok(Unparsed { range: start..end, cause });
        }
        let mut resumed = self.search(extent, from..end, self.decoder.convincing_run(), true)?;
        for _ in 0..self.decoder.doubtful_cells() {
            resumed = resumed.filter(|&cell| cell < end).and_then(|cell| self.after(extent, cell, false).ok()?.ok());
        }
        Ok(Unparsed { range: start..resumed.unwrap_or(end), cause })
    }

    /// A likely start for the first cell at or past `place`.
    pub(super) fn guess(&mut self, extent: &Extent, place: Address) -> Result<Option<Address>, Interrupted> {
        let from = place - RUN_UP.min(place - extent.range.start);
        let known = self.decoder.cell_before(place).filter(|cell| (extent.range.start..=place).contains(cell));
        let mut next = match known {
            Some(known) => Some(known),
            None => self.search(extent, from..extent.range.end.min(from + SEARCH), CONVINCING_RUN, true)?,
        };
        while let Some(start) = next.filter(|&start| start < place) {
            next = self.after(extent, start, false).ok().and_then(Result::ok);
        }
        Ok(next)
    }

    /// The first of `places` where `run` cells in a row start, or, if `short_tail`, fewer that end with the extent.
    fn search(
        &mut self,
        extent: &Extent,
        places: Range<Address>,
        run: usize,
        short_tail: bool,
    ) -> Result<Option<Address>, Interrupted> {
        let mut start = places.start;
        while start < places.end {
            self.progress.job.check()?;
            let mut next = match self.after(extent, start, false) {
                Ok(next) => next.ok(),
                Err(error) => {
                    start += (error.address - start).min(PAGE);
                    start += PAGE - start.0 % PAGE;
                    continue;
                }
            };
            let mut cells = 1;
            while let Some(cell) = next.filter(|&cell| cells < run && cell < extent.range.end) {
                next = self.after(extent, cell, true).ok().and_then(Result::ok);
                cells += 1;
            }
            if next.is_some() && (cells == run || short_tail) {
                return Ok(Some(start));
            }
            start += self.window.shape.alignment;
        }
        Ok(None)
    }

    /// The end of the cell at `start`. Looking `ahead` leaves the window where it is.
    fn after(&mut self, extent: &Extent, start: Address, ahead: bool) -> Result<Result<Address, BadCell>, ReadError> {
        let end = extent.range.end;
        let window = if ahead && !self.window.has_head(start, end) { &mut self.probe } else { &mut self.window };
        if !window.has_head(start, end) {
            let length = if ahead { PAGE / 8 } else { 4 * PAGE } + window.shape.head_bytes as u64;
            let outcome = window.fill(self.view.memory(), start, length, end);
            if !window.has_head(start, end) {
                outcome?;
            }
        }
        let mut entry = [Entry { start, size: 0, kind: CellKind::Filler }];
        let scanned = self.decoder.scan_cells(window, start, start + 1, &mut entry);
        Ok(scanned.bad.map_or(Ok(scanned.next), Err))
    }
}
