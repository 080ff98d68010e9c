//! Taking samples, at a pace that follows their cost.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use tospace_graph::Analysis;
use tospace_monitor::{FEWEST_SAMPLES, Pace};
use tospace_native::category;
use tospace_protocol::*;
use tospace_target::Cgroup;

use super::has_heap;
use super::record::Record;
use crate::capture::Work;
use crate::methods::graph::with_analysis;
use crate::methods::native;
use crate::outbox::Outbox;
use crate::request::Request;

const DEFAULT_EVERY: Duration = Duration::from_secs(10);
/// A run of a known length has at least so many samples, if they cost little.
const SAMPLES_IN_A_RUN: u32 = 24;
/// How many times their own time the waits are: by default, for the heap at a chosen pace, and for what was asked for.
const DEFAULT_FACTOR: u32 = 200;
const HEAP_FACTOR: u32 = 10;
const ASKED_FACTOR: u32 = 1;
/// The least default, for a run of a known length that would else have too few samples to be judged.
const SHORT_RUN_FACTOR: u32 = 50;
/// Of each list of a sample.
const ROWS: usize = 20;
/// What a sample counts for in a client's backlog.
const WEIGHT: usize = 256;

pub struct Sampler {
    start: Instant,
    end: Option<Instant>,
    pace: Pace,
    heap_pace: Pace,
    /// That of the first histogram, so that the same owners count in all.
    minimum: Option<u64>,
    cgroup: Cgroup,
    record: Arc<Mutex<Record>>,
    outbox: Arc<Outbox>,
}

/// The heap's bytes in use, and its count of collections.
pub fn heap_usage(request: &Request) -> Result<At<(Usage, u64)>, Error> {
    request.with_spaces(|pause| {
        Ok((Usage { used: pause.view.used_bytes(), limit: pause.view.limit() }, pause.cycle().completed))
    })
}

impl Sampler {
    pub fn new(
        request: &Request,
        directory: &Path,
        [every, heap_every, length]: [Option<Duration>; 3],
        record: Arc<Mutex<Record>>,
    ) -> Self {
        let default = length.map_or(DEFAULT_EVERY, |length| DEFAULT_EVERY.min(length / SAMPLES_IN_A_RUN));
        let pace = every.map_or(Pace::new(default, DEFAULT_FACTOR), |every| Pace::new(every, ASKED_FACTOR));
        let heap_pace = match heap_every {
            Some(every) => Pace::new(every, ASKED_FACTOR),
            None => Pace::new(Duration::ZERO, if every.is_some() { HEAP_FACTOR } else { DEFAULT_FACTOR }),
        };
        let longest = length.map_or(Duration::MAX, |length| length / (2 * FEWEST_SAMPLES as u32));
        let [pace, heap_pace] = [pace, heap_pace].map(|pace| pace.at_most(longest, SHORT_RUN_FACTOR));
        let (start, outbox) = (Instant::now(), request.peer.outbox.clone());
        let (end, cgroup) = (length.map(|length| start + length), Cgroup::of(directory));
        Self { start, end, pace, heap_pace, minimum: None, cgroup, record, outbox }
    }

    /// A part that fails is a note of its sample, and is tried again in the next.
    pub fn step(&mut self, request: &Request) -> Option<Instant> {
        let (start, time) = (Instant::now(), SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default());
        let container = self.cgroup.usage().map(|(used, limit)| Usage { used, limit: Some(limit) });
        let (time, seconds) = (time.as_millis() as f64 / 1000.0, (start - self.start).as_secs_f64());
        let mut sample = Sample { time, seconds, container, ..Sample::default() };
        let mut outcomes = vec![("no census", self.add_census(request, &mut sample))];
        let heap = has_heap(request).and_then(|()| heap_usage(request));
        self.pace.done(start, start.elapsed());
        let heap = heap.and_then(|At { answer: (usage, collections), paused_ms, .. }| {
            (sample.heap, sample.collections, sample.paused_ms) = (Some(usage), Some(collections), paused_ms);
            if start < self.heap_pace.due {
                return Ok(());
            }
            let (began, added) = (Instant::now(), self.add_live(request, &mut sample));
            self.heap_pace.done(start, began.elapsed());
            added
        });
        outcomes.push(("the heap is not sampled", heap));
        for (what, outcome) in outcomes {
            match outcome {
                Err(error)
                    if matches!(error.kind, ErrorKind::Cancelled | ErrorKind::TargetExited | ErrorKind::NoTarget) =>
                {
                    return None;
                }
                Err(error) if error.kind != ErrorKind::NoRuntime => sample.notes.push(format!("{what}: {error}")),
                _ => {}
            }
        }
        self.record.lock().add_totals(&sample);
        if !self.outbox.is_behind() {
            self.outbox.notify_later(WEIGHT, move || sample);
        }
        // The target runs for at least as long as this sample took.
        Some(self.pace.due.max(Instant::now() + start.elapsed())).filter(|&due| self.end.is_none_or(|end| due < end))
    }

    fn add_census(&self, request: &Request, sample: &mut Sample) -> Result<(), Error> {
        let census = native::snapshot(request, SnapshotParams { detail: Some(false), unreachable: false })?;
        let facts = request.attachment()?.runtime.get().and_then(|runtime| runtime.native());
        let resident =
            census.categories.iter().filter_map(|it| Some((it.name.clone(), it.resident.filter(|&it| it > 0)?)));
        sample.categories = resident.chain(census.unaccounted.map(|bytes| ("unaccounted".into(), bytes))).collect();
        sample.counted = census.categories.iter().filter_map(|it| Some((it.name.clone(), it.malloc?))).collect();
        (sample.rss, sample.swapped, sample.threads) = (census.rss, census.swapped, Some(census.threads));
        (sample.malloc_in_use, sample.malloc_free) = (census.malloc.in_use, census.malloc.free);
        self.record.lock().add_census(sample, &census, facts.map_or(category::MANAGED_HEAP, |it| it.heap_category()));
        sample.notes = census.notes;
        Ok(())
    }

    fn add_live(&mut self, request: &Request, sample: &mut Sample) -> Result<(), Error> {
        let (pause, seconds) = (request.capture(None, Work::Graph)?, self.start.elapsed().as_secs_f64());
        let count = |it: Analysis| Ok((it.histogram(Grouping::Type, self.minimum)?, it.native_owners(false)?));
        let At { answer: (histogram, off_heap), paused_ms, .. } =
            pause.ask(|pause| with_analysis(request, pause, count))?;
        let ReachableOwners { minimum, owners } = histogram.reachable.unwrap_or_default();
        let (bytes, objects) = histogram.types.iter().fold((0, 0), |sum, row| (sum.0 + row.bytes, sum.1 + row.count));
        let off_heap_owners = off_heap.owners.into_iter().filter(|it| it.reachable).collect();
        let mut live = LiveHeap { bytes, objects, types: histogram.types, owners, off_heap_owners };
        self.minimum.get_or_insert(minimum);
        self.record.lock().add_live(seconds, &live);
        live.types.truncate(ROWS);
        live.owners.truncate(ROWS);
        live.off_heap_owners.truncate(ROWS);
        (sample.live, sample.paused_ms) = (Some(live), sample.paused_ms + paused_ms);
        let gap = off_heap.completeness.gaps().first();
        sample.notes.extend(gap.map(|gap| format!("the live heap is incomplete: {}", gap.reason)));
        Ok(())
    }
}
