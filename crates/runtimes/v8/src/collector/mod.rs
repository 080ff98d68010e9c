//! Follows the scavenger and the mark-compact collector of every isolate.
//!
//! Isolates collect independently, and the engine has one cycle. So each breakpoint that decides fates is a whole
//! collection to it: a full collection is two, one that frees and one that moves.

mod cycle;
mod fates;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::{
    Breakpoint, Fate, Generation, Generations, HeapError, HeapScheme, HeapView, Identity, Interest, Moment,
    Observation, Step,
};
use tospace_protocol::{Completeness, Phase};
use tospace_symbols::Modules;
use tospace_target::{Address, Snapshot, Target, Thread, ThreadId};

use self::cycle::Cycle;
use self::fates::{Event, Owners};
use crate::frames::SafePoints;
use crate::heap::{self, Heap, Isolate, Sweeping};
use crate::layout::Layout;
use crate::objects::Objects;
use crate::program::Program;
use crate::view::{Catalogue, View};

/// Flags under which a live object may have no mark bit.
const UNFOLLOWED_FLAGS: [&str; 1] = ["black_allocated_pages"];

pub struct Scheme {
    program: Arc<Program>,
    catalogue: Arc<Catalogue>,
    /// As of the last pause.
    heaps: Vec<Heap>,
    lacking: Completeness,
    /// By `Heap`.
    cycles: FxHashMap<Address, Cycle>,
    /// Collections of workers that have ended, and one for each end.
    retired: u64,
    armed: Interest,
    /// Those of the last observation.
    events: Vec<(Address, Event)>,
    owners: Owners,
    can_follow: Result<(), HeapError>,
}

/// The heaps that can be read, the main thread's first, and why others cannot.
fn heaps(layout: &Layout, snapshot: &Snapshot) -> Result<(Vec<Heap>, Completeness), HeapError> {
    let (mut heaps, mut lacking) = (Vec::new(), Completeness::COMPLETE);
    for address in heap::registered(&layout.binary, snapshot)? {
        let isolate = Isolate::at(address, layout.offsets);
        match (isolate.collections(&layout.binary, snapshot), isolate.thread(snapshot, snapshot.threads())) {
            // No object of the program's exists yet, or any more.
            _ if !layout.has_heap(snapshot, &isolate) => {}
            (Ok(collections), _) if collections.is_torn_down() => {}
            (Ok(collections), Some(thread)) => {
                let name = if thread.0 == snapshot.pid() { "main".into() } else { format!("worker {thread}").into() };
                heaps.push(Heap { name, isolate, thread, collections });
            }
            (Ok(_), None) => lacking.lack(format_args!("no thread runs the isolate at {address}")),
            (Err(error), _) => lacking.lack(format_args!("the isolate at {address} cannot be read: {error}")),
        }
    }
    heaps.sort_by_key(|heap| (&*heap.name != "main", heap.thread));
    Ok((heaps, lacking))
}

impl Scheme {
    pub fn new(program: Arc<Program>) -> Self {
        let binary = &program.binary;
        let catalogue = Arc::new(Catalogue::new(binary.release.node, binary.constants.fields.function_shared));
        let can_follow = binary.collector.clone().and_then(|_| {
            match binary.first_set_flag(&**program.modules.target(), &UNFOLLOWED_FLAGS)? {
                Some(flag) => Err(HeapError::Unsupported(format!(
                    "tospace cannot follow objects under --{flag}: start Node without it"
                ))),
                None => Ok(()),
            }
        });
        let (heaps, cycles, events, owners, armed) = Default::default();
        Self {
            program,
            catalogue,
            heaps,
            lacking: Completeness::COMPLETE,
            cycles,
            retired: 0,
            armed,
            events,
            owners,
            can_follow,
        }
    }

    fn layout(&self) -> Result<Arc<Layout>, HeapError> {
        self.program
            .layout()?
            .ok_or_else(|| HeapError::Unsupported("Node has no heap yet: ask again when it has started".into()))
    }

    /// The live target through a cache, while `threads` are stopped.
    fn stopped(&self, threads: &[Thread]) -> (Arc<Snapshot>, Arc<Modules>) {
        let snapshot = Snapshot::new(self.program.modules.target().clone(), threads.to_vec());
        (snapshot.clone(), self.program.modules.over(&snapshot))
    }

    /// Forgets the heaps that `remains` does not hold of. Their objects are dead.
    fn retire(&mut self, remains: impl Fn(&Heap) -> bool) {
        for heap in self.heaps.extract_if(.., |heap| !remains(heap)) {
            self.retired += 1 + self.cycles.remove(&heap.isolate.heap).map_or(0, |cycle| u64::from(cycle.started));
            self.events.push((heap.isolate.heap, Event::TornDown));
        }
    }

    fn observe_pause(&mut self, layout: &Arc<Layout>, threads: &[Thread]) -> Result<Generations, HeapError> {
        let (snapshot, modules) = self.stopped(threads);
        let (now, lacking) = heaps(layout, &snapshot)?;
        self.retire(|old| now.iter().any(|new| (new.isolate, new.thread) == (old.isolate, old.thread)));
        (self.heaps, self.lacking) = (now, lacking);
        let (safe_points, mut missed) = (SafePoints::new(layout, &modules), Generations::NONE);
        for heap in &self.heaps {
            let thread = threads.iter().find(|thread| thread.id == heap.thread).filter(|_| modules.target().is_live());
            // A thread at the last breakpoint may be yet to hit it.
            let awaits_end = self.armed.phases
                && self.cycles.get(&heap.isolate.heap).is_some_and(|cycle| cycle.phase() != Phase::Mutating);
            let at_epilogue = |thread: &Thread| {
                awaits_end && layout.binary.collector.as_ref().is_ok_and(|at| at.epilogue == thread.registers.pc())
            };
            let is_collecting = heap.collections.is_under_way()
                || thread.is_some_and(|it| safe_points.is_collecting(it) || at_epilogue(it));
            let cycle = self.cycles.entry(heap.isolate.heap).or_default();
            missed = missed.union(cycle.missed(heap.collections, is_collecting, self.armed));
            cycle.paused(heap.collections, is_collecting, self.armed);
        }
        Ok(missed)
    }

    fn observe_hit(&mut self, layout: &Layout, thread: &Thread) -> Result<Generations, HeapError> {
        let (binary, target) = (&*layout.binary, self.program.modules.target().clone());
        let (at, pc) = (binary.collector.clone()?, thread.registers.pc());
        // A page that a worker gave up may be about to receive this collection's copies.
        if self
            .heaps
            .iter()
            .skip(1)
            .any(|heap| self.cycles.get(&heap.isolate.heap).is_some_and(|cycle| cycle.is_followed))
        {
            let threads = target.thread_ids();
            let has_ended = |heap: &Heap| {
                threads.as_ref().is_ok_and(|threads| !threads.contains(&heap.thread))
                    || heap.isolate.collections(binary, &*target).is_ok_and(|it| it.is_torn_down())
            };
            self.retire(|heap| heap.thread == thread.id || !has_ended(heap));
        }
        let Some(heap) = self.heaps.iter_mut().find(|heap| heap.thread == thread.id) else {
            return Ok(Generations::NONE);
        };
        heap.collections = heap.isolate.collections(binary, &*target)?;
        let cycle = self.cycles.entry(heap.isolate.heap).or_default();
        let missed = cycle.missed(heap.collections, heap.collections.is_under_way(), self.armed);
        let from = Address(thread.registers.argument(1)) - 1;
        let trim = (pc == at.left_trim)
            .then(|| Event::LeftTrim { from, to: from + 8 * u64::from(thread.registers.argument(2) as u32) });
        self.events.extend(cycle.hit(heap.collections, pc, &at).or(trim).map(|event| (heap.isolate.heap, event)));
        Ok(missed)
    }
}

impl HeapScheme for Scheme {
    fn identity(&self) -> Identity {
        self.program.identity.clone()
    }

    fn can_follow(&self) -> Result<(), HeapError> {
        self.can_follow.clone()
    }

    fn breakpoints(&self, interest: Interest) -> Result<Vec<Breakpoint>, HeapError> {
        if self.heaps.is_empty() {
            return Ok(self.program.started.iter().map(|&address| Breakpoint { address, thread: None }).collect());
        }
        let at = self.program.binary.collector.clone()?;
        let of = |heap: &Heap| {
            let (addresses, thread) = (self.cycles[&heap.isolate.heap].breakpoints(&at, interest), Some(heap.thread));
            addresses.into_iter().map(move |address| Breakpoint { address, thread })
        };
        Ok(self.heaps.iter().flat_map(of).collect())
    }

    fn set_armed(&mut self, interest: Interest, _: &[Breakpoint]) {
        self.armed = interest;
    }

    fn observe(&mut self, moment: &Moment<'_>) -> Result<Observation, HeapError> {
        self.events.clear();
        let missed = match (self.program.layout()?, moment.hit) {
            (None, _) => Generations::NONE,
            (Some(layout), Some(thread)) if !self.heaps.is_empty() => self.observe_hit(&layout, thread)?,
            (Some(layout), Some(thread)) => self.observe_pause(&layout, &[*thread])?,
            (Some(layout), None) => self.observe_pause(&layout, moment.threads)?,
        };
        let mut steps = Vec::new();
        if !missed.is_empty() {
            steps.push(Step::Missed(missed, "a collection of V8's went by unobserved".into()));
        }
        if !self.events.is_empty() {
            let condemned = self.events.iter().fold(Generations::NONE, |all, (_, event)| all.union(event.condemns()));
            steps.extend([Step::Condemn(condemned), Step::Reclaim]);
        }
        let cycles = || self.heaps.iter().map(|heap| &self.cycles[&heap.isolate.heap]);
        let phases = [Phase::Analyzing, Phase::Reclaiming, Phase::Mutating];
        let phase =
            phases.into_iter().find(|&phase| cycles().any(|cycle| cycle.phase() == phase)).unwrap_or(Phase::Starting);
        let sum = |count: fn(&Cycle) -> u32| self.retired + cycles().map(|cycle| u64::from(count(cycle))).sum::<u64>();
        Ok(Observation { phase, started: sum(|cycle| cycle.started), completed: sum(Cycle::completed), steps })
    }

    fn fates(&mut self, addresses: &[Address]) -> Result<Vec<Fate>, HeapError> {
        let objects = Objects { layout: &*self.layout()?, memory: &**self.program.modules.target() };
        self.owners.fates(&objects, &self.events, addresses)
    }

    fn generations(&mut self, addresses: &[Address]) -> Result<Vec<Generation>, HeapError> {
        let objects = Objects { layout: &*self.layout()?, memory: &**self.program.modules.target() };
        let follow = |heap| self.cycles.get_mut(&heap).into_iter().for_each(|cycle| cycle.is_followed = true);
        self.owners.generations(&objects, &self.events, addresses, follow)
    }

    fn not_at_safe_point(&mut self, threads: &[Thread]) -> Result<Vec<ThreadId>, HeapError> {
        let Some(layout) = self.program.layout()? else { return Ok(Vec::new()) };
        let (snapshot, modules) = self.stopped(threads);
        let safe_points = SafePoints::new(&layout, &modules);
        let running = Vec::from_iter(threads.iter().filter(|thread| !safe_points.is_waiting(thread)));
        if running.is_empty() {
            return Ok(Vec::new());
        }
        let (heaps, _) = heaps(&layout, &snapshot)?;
        let runs_javascript = |thread: &Thread| heaps.iter().any(|heap| heap.thread == thread.id);
        let at_prologue =
            |thread: &Thread| layout.binary.collector.as_ref().is_ok_and(|at| at.prologue == thread.registers.pc());
        // The engine lets a collection end, and then asks again.
        let collects =
            |thread: &&Thread| runs_javascript(thread) && !at_prologue(thread) && safe_points.is_collecting(thread);
        if heaps.iter().any(|heap| heap.collections.is_under_way()) || running.iter().any(collects) {
            return Ok(Vec::new());
        }
        let mut unsafe_threads =
            Vec::from_iter(running.iter().filter(|it| !safe_points.is_safe(it, runs_javascript(it))).map(|it| it.id));
        if unsafe_threads.is_empty() && clears_mark_bits(&layout, &snapshot, &heaps) {
            unsafe_threads.extend(running.iter().map(|thread| thread.id));
        }
        Ok(unsafe_threads)
    }

    fn waiting(&self, _: &[Thread]) -> Result<Vec<ThreadId>, HeapError> {
        let is_idle = |heap: &&Heap| self.cycles[&heap.isolate.heap].phase() == Phase::Mutating;
        let mut threads = Vec::from_iter(self.heaps.iter().filter(is_idle).map(|heap| heap.thread));
        threads.sort_unstable();
        Ok(threads)
    }

    fn collection_ends(&self) -> Vec<Breakpoint> {
        let Ok(at) = &self.program.binary.collector else { return Vec::new() };
        let collected = self.heaps.iter().filter(|heap| self.cycles[&heap.isolate.heap].phase() != Phase::Mutating);
        collected.map(|heap| Breakpoint { address: at.epilogue, thread: Some(heap.thread) }).collect()
    }

    fn view(&mut self, snapshot: &Arc<Snapshot>) -> Result<Arc<dyn HeapView>, HeapError> {
        let (layout, catalogue) = (self.layout()?, self.catalogue.clone());
        let (heaps, lacking) = heaps(&layout, snapshot)?;
        if heaps.is_empty() {
            let why = lacking.gaps().first().map_or("it is starting or ending", |gap| &gap.reason);
            return Err(HeapError::Unsupported(format!("Node has no heap that can be read: {why}")));
        }
        Ok(Arc::new(View::new(layout, &self.program.modules, snapshot, heaps, lacking, catalogue)?))
    }
}

/// Whether a sweeper is at the one step in which a page can be read neither by its mark bits nor without them.
fn clears_mark_bits(layout: &Layout, snapshot: &Snapshot, heaps: &[Heap]) -> bool {
    let spaces =
        heaps.iter().flat_map(|heap| heap::spaces(&layout.binary, snapshot, &heap.isolate).unwrap_or_default());
    let mut pages =
        spaces.filter(|space| space.kind == heap::SpaceKind::Paged).flat_map(|space| space.pages).map(|(_, page)| page);
    pages.any(|page| {
        page.sweeping == Sweeping::InProgress
            && page.marks(snapshot).is_ok_and(|marks| page.is_being_cleared(&marks, snapshot.threads()))
    })
}
