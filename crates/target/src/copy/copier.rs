//! Making a [`ProcessCopy`].
//!
//! A page in the store is current if it was write-protected before it was read, and is still protected. Everything else
//! that is in use at the end is copied in the pause, so a mapping that was replaced, a read that failed, or a kernel
//! with no tracking at all costs time and nothing more.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use linux_raw_sys::general::{
    PAGE_IS_FILE, PAGE_IS_HUGE, PAGE_IS_PFNZERO, PAGE_IS_PRESENT, PAGE_IS_SWAPPED, PAGE_IS_WPALLOWED, PAGE_IS_WRITTEN,
};
use nix::errno::Errno;
use rangemap::RangeSet;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use tospace_job::Job;

use super::sources::{Lister, Pages, Source};
use super::store::Store;
use super::write_tracker::{WriteTracker, windows};
use super::{ProcessCopy, ThreadFacts};
use crate::process::{Query, Run, Status};
use crate::{Address, PAGE, Pagemap, Process, ProcessError, Target, Thread, ThreadId, footprints};

type Result<T> = std::result::Result<T, ProcessError>;

/// A round that copies less than this is the last.
const FEW_BYTES: u64 = 1 << 20;
/// Room that is kept ready for the pages that are new in the pause.
const SPARE_BYTES: u64 = 8 << 20;
const MAX_ROUNDS: usize = 12;
/// A sample is every so many spans of this size, which is that of a huge page.
const SAMPLE_SPAN: u64 = 2 << 20;
const SAMPLE_SPANS: u64 = 16;
const SAMPLE_TIME: Duration = Duration::from_millis(4);
/// The page tables of a larger process are walked on every core.
const PARALLEL_SCAN: u64 = 1 << 30;

/// Bytes per second.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    /// Pages that the process writes, each counted once.
    pub writing: f64,
    pub copying: f64,
}

/// What a pause has left to copy.
pub struct Remainder {
    sources: Vec<Source>,
    in_use: Vec<Range<Address>>,
    stale: Vec<Range<Address>>,
    /// The mappings that are known to be registered.
    registered: RangeSet<Address>,
    /// The bytes of private mappings of files, which every pause has to copy.
    in_files: u64,
}

impl Remainder {
    pub fn bytes(&self) -> u64 {
        total(&self.stale)
    }

    /// The part that another pass could copy ahead.
    pub fn avoidable_bytes(&self) -> u64 {
        self.bytes().saturating_sub(self.in_files)
    }
}

pub struct Copier {
    process: Arc<Process>,
    pagemap: Pagemap,
    /// Whether the kernel has `PAGEMAP_SCAN`, and no filter of ours might kill for it.
    can_scan: bool,
    lister: Lister,
    store: Store,
    /// The pages that were read after they were last protected.
    current: RangeSet<Address>,
    registered: Vec<(Range<Address>, Pages)>,
    resident: u64,
    /// Whole pages that are left out, as far as the last pause tells.
    unused: RangeSet<Address>,
    undumpable: RangeSet<Address>,
    threads: FxHashMap<ThreadId, ThreadFacts>,
    auxv: Vec<(u64, u64)>,
}

impl Copier {
    /// Reads what need not wait for a pause. A copy for a dump holds shared memory of any size.
    pub fn new(process: Arc<Process>, is_for_dump: bool) -> Result<Self> {
        let directory = process.directory().map_err(failed)?;
        let pagemap = Pagemap::open(&directory).map_err(failed)?;
        let probe = || pagemap.scan(&(Address(PAGE)..Address(2 * PAGE)), Query::default(), &mut Vec::new());
        let can_scan = !Status::is_confined() && probe().is_ok();
        let mut lister = Lister::new(is_for_dump);
        lister.list(&process).map_err(failed)?;
        let footprints = if is_for_dump { footprints(&directory).map_err(failed)? } else { Vec::new() };
        let undumpable = footprints.into_iter().filter(|it| it.undumpable).map(|it| it.range).collect();
        let threads = process.thread_ids().map_err(failed)?.into_iter().map(|id| (id, thread_facts(&process, id)));
        let (threads, auxv, resident) = (threads.collect(), process.auxiliary_vector(), process.private_bytes());
        let (store, current, registered, unused) = Default::default();
        Ok(Self {
            process,
            pagemap,
            can_scan,
            lister,
            store,
            current,
            registered,
            resident,
            unused,
            undumpable,
            threads,
            auxv,
        })
    }

    /// Says where the heap is, which matters only if it is in shared memory.
    pub fn set_heap(&mut self, ranges: impl IntoIterator<Item = Range<Address>>) {
        let pages = |it: Range<Address>| {
            Address(it.start.0 & !(PAGE - 1))..Address(it.end.0.saturating_add(PAGE - 1) & !(PAGE - 1))
        };
        self.lister.heap = ranges.into_iter().map(pages).filter(|range| !range.is_empty()).collect();
    }

    /// Leaves these ranges out, in place of those given before. In the copy they may be unreadable.
    pub fn set_unused(&mut self, ranges: impl IntoIterator<Item = Range<Address>>) {
        let pages = |it: Range<Address>| {
            Address(it.start.0.saturating_add(PAGE - 1) & !(PAGE - 1))..Address(it.end.0 & !(PAGE - 1))
        };
        self.unused = ranges.into_iter().map(pages).filter(|range| !range.is_empty()).collect();
    }

    /// For a copy that is made wholly in the pause: has its memory ready, with a margin for what is allocated till then.
    pub fn prepare(&mut self) -> Result<()> {
        let bytes = self.remainder()?.bytes();
        Ok(self.store.prepare(bytes + bytes / 32)?)
    }

    /// While the process runs: how long a pause would take to copy it all.
    pub fn rehearse(&mut self, job: &Job) -> Result<Duration> {
        let start = Instant::now();
        let remainder = self.remainder()?;
        self.store.copy(&self.process, &remainder.stale, job)?;
        Ok(start.elapsed())
    }

    /// In a pause: registers every mapping that can be tracked. `known` saves doing that again for most.
    pub fn track(&mut self, tracker: &WriteTracker, known: Option<Remainder>) -> Result<()> {
        let (sources, registered) = match known {
            Some(Remainder { sources, registered, .. }) => (sources, registered),
            None => (self.lister.list(&self.process).map_err(failed)?, RangeSet::new()),
        };
        self.registered.clear();
        for Source { mapping, pages, .. } in sources.into_iter().filter(|source| source.is_trackable) {
            if !registered.overlaps(&mapping.range) {
                self.current.remove(mapping.range.clone());
                match tracker.register(&mapping.range) {
                    Ok(()) => {}
                    Err(Errno::EBUSY) => return Err(ProcessError::TrackedByAnother),
                    Err(_) => continue,
                }
            }
            self.registered.push((mapping.range, pages));
        }
        Ok(())
    }

    /// While the process runs: copies a few of its pages, and sees how soon they are written.
    pub fn sample(&mut self, tracker: &mut WriteTracker, job: &Job) -> Result<Rates> {
        let step = (self.resident / SAMPLE_SPAN / SAMPLE_SPANS).max(1);
        let large = self.registered.iter().filter(|(range, _)| range.end - range.start >= 4 * SAMPLE_SPAN);
        let mut in_use = Vec::new();
        for (range, pages) in large.flat_map(|(range, pages)| windows(range).map(move |window| (window, *pages))) {
            let _ = self.pagemap.scan(&range, in_use_query(pages), &mut in_use);
        }
        let spans = in_use.iter().flat_map(|(run, _)| run.start.0.div_ceil(SAMPLE_SPAN)..run.end.0 / SAMPLE_SPAN);
        let spans =
            spans.step_by(step as usize).map(|span| Address(span * SAMPLE_SPAN)..Address((span + 1) * SAMPLE_SPAN));
        let spans: Vec<_> = spans.map(|span| (span, Pages::InUse)).collect();
        let start = Instant::now();
        let copied = self.copy_written(tracker, &spans, &RangeSet::new(), job)?;
        let copying = copied as f64 / start.elapsed().as_secs_f64();
        std::thread::sleep(SAMPLE_TIME.saturating_sub(start.elapsed()));
        let elapsed = start.elapsed().as_secs_f64();
        let written = self.copy_written(tracker, &spans, &RangeSet::new(), job)?;
        Ok(Rates { writing: (written * step) as f64 / elapsed, copying })
    }

    /// While the process runs: copies what it has written, until that is little or gets no less.
    pub fn catch_up(&mut self, tracker: &mut WriteTracker, job: &Job) -> Result<()> {
        let parts = self.registered.iter().flat_map(|(range, pages)| windows(range).map(|window| (window, *pages)));
        let (parts, mut last) = (Vec::from_iter(parts), u64::MAX);
        for _ in 0..MAX_ROUNDS {
            job.advance("copying memory", 0, 0)?;
            // An unused page is protected too. If it is written after that, it has come into use.
            let unused = std::mem::take(&mut self.unused);
            let copied = self.copy_written(tracker, &parts, &unused, job)?;
            self.store.prepare(SPARE_BYTES)?;
            if copied < FEW_BYTES || copied > last / 10 * 9 {
                break;
            }
            last = copied;
        }
        Ok(())
    }

    /// Protects the pages that are not protected, and then copies those that are not `unused`. Gives their size.
    fn copy_written(
        &mut self,
        tracker: &mut WriteTracker,
        parts: &[(Range<Address>, Pages)],
        unused: &RangeSet<Address>,
        job: &Job,
    ) -> Result<u64> {
        let huge = if tracker.can_collapse { 0 } else { PAGE_IS_HUGE };
        let protect = |(range, pages): &(Range<Address>, Pages)| {
            let (in_use, mut runs) = (in_use_query(*pages), Vec::new());
            let none_of = in_use.none_of | huge;
            let query = Query { all_of: PAGE_IS_WRITTEN, none_of, reported: PAGE_IS_HUGE, protects: true, ..in_use };
            (self.pagemap.scan(range, query, &mut runs).is_err(), runs)
        };
        let (scans, mut written) = (Vec::from_par_iter(parts.par_iter().map(protect)), Vec::new());
        for ((range, _), (has_failed, runs)) in parts.iter().zip(scans) {
            if has_failed {
                self.current.remove(range.clone());
            }
            if has_failed || !runs.is_empty() {
                tracker.protected.insert(range.clone());
            }
            for (run, states) in runs {
                tracker.huge.extend((states & PAGE_IS_HUGE != 0).then(|| run.clone()));
                written.extend(unused.gaps(&run));
                if unused.overlaps(&run) {
                    self.current.remove(run);
                }
            }
        }
        let unread = self.store.copy(&self.process, &written, job);
        // These pages are protected now, so nothing else would show that they were not copied.
        let unread = unread.inspect_err(|_| self.current.clear())?;
        self.current.extend(written.iter().cloned());
        unread.into_iter().for_each(|page| self.current.remove(page));
        Ok(total(&written))
    }

    /// In a pause: finds what is left to copy.
    pub fn remainder(&mut self) -> Result<Remainder> {
        let sources = self.lister.list(&self.process).map_err(failed)?;
        let mut spans = Vec::<(Range<Address>, Pages)>::new();
        // One scan covers neighbours that are alike, with the holes and guard pages between them.
        let mut may_join = false;
        for Source { mapping, pages, .. } in
            sources.iter().filter(|it| it.mapping.readable || it.mapping.path.is_some())
        {
            match spans.last_mut() {
                _ if *pages == Pages::None => {}
                Some((last, kind)) if may_join && kind == pages => last.end = mapping.range.end,
                _ => spans.push((mapping.range.clone(), *pages)),
            }
            may_join = *pages != Pages::None && self.can_scan;
        }
        let runs = if self.resident > PARALLEL_SCAN {
            let parts = spans.iter().flat_map(|(range, pages)| split(range).map(|part| (part, *pages)));
            Vec::from_iter(parts).par_iter().map(|(range, pages)| self.runs(range, *pages)).collect::<Result<Vec<_>>>()
        } else {
            spans.iter().map(|(range, pages)| self.runs(range, *pages)).collect()
        };

        let (mut in_use, mut stale, mut registered) = (RangeSet::new(), Vec::new(), RangeSet::new());
        let (mut runs, mut in_files) = (runs?.concat().into_iter().peekable(), 0);
        for source in sources.iter().filter(|source| source.mapping.readable) {
            let Range { start, end } = source.mapping.range;
            // A run may span mappings, and those that cannot be read may have pages too.
            while let Some((run, states)) = runs.peek().cloned().filter(|(run, _)| run.start < end) {
                let part = run.start.max(start)..run.end.min(end);
                if !part.is_empty() {
                    let is_protected = states & (PAGE_IS_WPALLOWED | PAGE_IS_WRITTEN) == PAGE_IS_WPALLOWED;
                    // A file's page that was dropped leaves a marker, which looks like a protected page in swap.
                    let may_be_marker = source.mapping.path.is_some() && states & PAGE_IS_SWAPPED != 0;
                    // In a private mapping, a write to such a page first faults in a copy of the file's page, which
                    // takes the marker's protection. The pause may come before the write is tried again.
                    let may_be_reverted = source.pages == Pages::Changed;
                    in_files += if may_be_reverted { part.end - part.start } else { 0 };
                    if is_protected && source.is_trackable && !may_be_marker && !may_be_reverted {
                        stale.extend(self.current.gaps(&part));
                    } else {
                        stale.push(part.clone());
                    }
                    if states & PAGE_IS_WPALLOWED != 0 && !registered.contains(&start) {
                        registered.insert(start..end);
                    }
                    in_use.insert(part);
                }
                if run.end > end {
                    break;
                }
                runs.next();
            }
            for required in self.lister.required(source) {
                stale.extend(in_use.gaps(&required));
                in_use.insert(required);
            }
        }
        stale.sort_unstable_by_key(|range| range.start);
        let stale = stale.iter().flat_map(|range| self.unused.gaps(range)).collect();
        Ok(Remainder { sources, in_use: in_use.into_iter().collect(), stale, registered, in_files })
    }

    /// The pages of a range that are in use, with their states if the kernel tells those.
    fn runs(&self, range: &Range<Address>, pages: Pages) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        if self.can_scan {
            let query =
                Query { reported: PAGE_IS_WPALLOWED | PAGE_IS_WRITTEN | PAGE_IS_SWAPPED, ..in_use_query(pages) };
            self.pagemap.scan(range, query, &mut runs).map_err(failed)?;
        } else {
            let found = if pages == Pages::Changed { self.pagemap.changed(range) } else { self.pagemap.in_use(range) };
            runs.extend(found.map_err(failed)?.into_iter().map(|run| (run, 0)));
        }
        Ok(runs)
    }

    /// In the same pause: copies the remainder.
    pub fn finish(mut self, remainder: Remainder, threads: &[Thread], job: &Job) -> Result<ProcessCopy> {
        let unreadable = self.store.copy(&self.process, &remainder.stale, job)?;
        // A process that was killed in the pause has no pages, and would read as zeros.
        if self.process.directory().is_err() {
            return Err(ProcessError::Exited(self.process.pid()));
        }
        let mut facts = |id| self.threads.remove(&id).unwrap_or_else(|| thread_facts(&self.process, id));
        let threads = threads.iter().map(|thread| (thread.id, facts(thread.id))).collect();
        let (Self { process, store, unused, undumpable, auxv, .. }, Remainder { sources, in_use: held, .. }) =
            (self, remainder);
        Ok(ProcessCopy {
            process,
            sources,
            store,
            held,
            unreadable: unreadable.into_iter().chain(unused).collect(),
            undumpable,
            threads,
            auxv,
        })
    }
}

fn failed(error: impl Into<std::io::Error>) -> ProcessError {
    ProcessError::system("copy the target's memory")(error)
}

fn thread_facts(process: &Process, thread: ThreadId) -> ThreadFacts {
    ThreadFacts { name: process.thread_name(thread), inner_id: process.inner_thread_id(thread) }
}

fn in_use_query(pages: Pages) -> Query {
    let none_of = PAGE_IS_PFNZERO | if pages == Pages::Changed { PAGE_IS_FILE } else { 0 };
    Query { any_of: PAGE_IS_PRESENT | PAGE_IS_SWAPPED, none_of, ..Query::default() }
}

/// At most 65 parts, as a range may be terabytes of empty address space.
fn split(range: &Range<Address>) -> impl Iterator<Item = Range<Address>> + use<> {
    let Range { start, end } = range.clone();
    let step = ((end - start) / 64).next_multiple_of(PARALLEL_SCAN / 2).max(PARALLEL_SCAN / 2);
    (start.0..end.0).step_by(step as usize).map(move |from| Address(from)..Address(from + step).min(end))
}

fn total(ranges: &[Range<Address>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}
