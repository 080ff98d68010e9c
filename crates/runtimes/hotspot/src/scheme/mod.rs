//! Following collections: which stops to arm, and which steps each one makes due.
//!
//! A young collection takes one stop, when it has traced: every survivor is forwarded, and nothing is wiped yet. A full
//! one tells death there, new addresses at a second stop, and is over at a third.

mod breakpoints;
mod fates;

use std::cell::OnceCell;
use std::sync::Arc;

use tospace_heap::{
    Breakpoint, Fate, Generation, Generations, HeapError, HeapScheme, HeapView, Identity, Interest, Moment,
    Observation, Step, holding,
};
use tospace_protocol::{Address, Phase};
use tospace_target::{Snapshot, Thread, ThreadId};

use self::breakpoints::{Breakpoints, Kind, Point, STARTED};
use self::fates::Evidence;
use crate::collectors::heap::Heap;
use crate::collectors::{Area, Counts, Family, HUMONGOUS, OLD, YOUNG};
use crate::view::{Parsability, Progress, View};
use crate::vm::missing_symbol;
use crate::vm::releases::GcStage;
use crate::{HotSpot, Result, threads};
use tospace_runtime::Runtime;

const MOVING: &str = "a full collection is moving the objects";
const FREEING: &str = "a young collection is freeing the spaces that it has evacuated";
const SWEEPING: &str = "G1 is finishing a concurrent cycle";
const UNPLACED: &str = "a collection is under way, and this JVM does not show how far it has come";

/// A collection whose references have been condemned, and not yet reclaimed.
#[derive(Clone, Copy, Debug)]
struct Open {
    kind: Kind,
    /// The last of its stops that was seen; none if a pause found it under way.
    reached: Option<Point>,
}

/// The last stop that was hit.
#[derive(Clone, Copy, Debug)]
struct Hit {
    thread: Thread,
    point: Point,
    counts: Counts,
    /// True if the collection that begins here is not in `counts` yet.
    is_uncounted: bool,
}

pub struct Scheme {
    hotspot: HotSpot,
    heap: OnceCell<Arc<Heap>>,
    stops: OnceCell<Result<Breakpoints>>,
    vm_thread: Option<ThreadId>,
    /// What the armed stops serve.
    watched: Interest,
    /// True if they let a young collection go by, unless it takes in old regions.
    spares_young: bool,
    /// The collections that have been followed, or reported as missed.
    settled: Counts,
    open: Option<Open>,
    last_hit: Option<Hit>,
    /// True if a collection may have passed its first stop, and has not been opened.
    is_imminent: bool,
    phase: Phase,
    parsability: Parsability,
    evidence: Evidence,
}

impl Scheme {
    /// Fails if the JVM has a heap that cannot be read.
    pub fn new(hotspot: HotSpot) -> Result<Self> {
        let scheme = Self {
            hotspot,
            heap: OnceCell::new(),
            stops: OnceCell::new(),
            vm_thread: None,
            watched: Interest::default(),
            spares_young: false,
            settled: Counts::default(),
            open: None,
            last_hit: None,
            is_imminent: false,
            phase: Phase::Starting,
            parsability: Parsability::Normal,
            evidence: Evidence::Same(Fate::Undecided),
        };
        scheme.heap()?;
        Ok(scheme)
    }

    /// `None` while the JVM is starting.
    fn heap(&self) -> Result<Option<Arc<Heap>>> {
        if self.heap.get().is_none()
            && let Some(vm) = self.hotspot.vm()?
        {
            let heap = Arc::new(Heap::open(vm)?);
            self.heap.get_or_init(|| heap);
        }
        Ok(self.heap.get().cloned())
    }

    fn started_heap(&self) -> Result<Arc<Heap>> {
        self.heap()?
            .ok_or_else(|| HeapError::Unsupported("the JVM has no heap yet: ask again when it has started".into()))
    }

    fn known_stops(&self, heap: &Heap) -> Result<&Breakpoints> {
        self.stops.get_or_init(|| Breakpoints::find(heap)).as_ref().map_err(Clone::clone)
    }

    fn start_stop(&self) -> Result<Breakpoint> {
        let library = &self.hotspot.library;
        let symbol = library.symbol(STARTED).ok_or_else(|| missing_symbol(library, STARTED))?;
        Ok(Breakpoint { address: symbol.address, thread: None })
    }

    /// Whether the VM thread still stands where it last hit a stop.
    fn is_at_last_hit(&self, threads: &[Thread], counts: Counts) -> bool {
        let place = |thread: &Thread| (thread.id, thread.registers.pc(), thread.registers.sp());
        self.last_hit
            .is_some_and(|hit| hit.counts == counts && threads.iter().any(|it| place(it) == place(&hit.thread)))
    }

    /// `None` in a collection whose progress the JVM does not show.
    fn place(&self, heap: &Heap, threads: &[Thread]) -> Result<Option<GcStage>> {
        let is_flagged = heap.is_collecting()?;
        if !is_flagged && heap.lock_owner()?.is_null() {
            return Ok(Some(GcStage::Idle));
        }
        let vm_thread = self.known_stops(heap).and_then(|_| threads::vm_thread(heap, threads)).unwrap_or_default();
        Ok(match (is_flagged, vm_thread.and_then(|thread| breakpoints::place(heap, &thread))) {
            (false, None | Some(GcStage::Idle)) => Some(GcStage::Idle),
            (_, Some(GcStage::Sweeping)) => Some(GcStage::Sweeping),
            (false, _) | (_, Some(GcStage::Idle)) => Some(GcStage::Edge),
            (true, place) => place,
        })
    }

    /// Reports the collections that went by unseen. One of each kind in `under_way` may be counted and not followed yet.
    fn account(&mut self, heap: &Heap, counts: Counts, under_way: &[Kind], steps: &mut Vec<Step>) {
        let excess = |now: u64, settled: u64, kinds: &[Kind]| {
            now.saturating_sub(settled).saturating_sub(kinds.iter().any(|kind| under_way.contains(kind)).into())
        };
        let young = excess(counts.young, self.settled.young, &[Kind::Young, Kind::Sweep]);
        let was_declined = young == 1 && counts.declined != self.settled.declined && !under_way.contains(&Kind::Young);
        let others = excess(counts.full, self.settled.full, &[Kind::Full])
            + excess(counts.sweeps.unwrap_or(0), self.settled.sweeps.unwrap_or(0), &[Kind::Sweep]);
        let is_watched = self.watched != Interest::default();
        let spares_old = heap.family != Family::G1 || self.spares_young;
        let missed = match (others, young) {
            (0, 0) => Generations::NONE,
            (0, _) if was_declined => Generations::NONE,
            (0, _) if spares_old => Generations::only(YOUNG).with(HUMONGOUS),
            _ => Generations::ALL,
        };
        if !missed.is_empty() {
            self.miss(missed, steps);
        }
        if !is_watched || others + young > 0 {
            self.settled = counts;
        }
    }

    fn miss(&mut self, generations: Generations, steps: &mut Vec<Step>) {
        steps.push(Step::Missed(generations, "a collection of the JVM went by without stopping".into()));
        self.open = None;
    }

    fn begin(&mut self, kind: Kind, reached: Option<Point>, steps: &mut Vec<Step>) {
        steps.push(Step::Condemn(if kind == Kind::Young { Generations::only(YOUNG) } else { Generations::ALL }));
        self.open = Some(Open { kind, reached });
    }

    /// Condemns what a young collection has taken in so far.
    fn copying(&mut self, heap: &Heap, complete: bool, steps: &mut Vec<Step>) -> Result<Evidence> {
        self.begin(Kind::Young, self.open.and_then(|open| open.reached), steps);
        let set = heap.collector.collection_set()?;
        steps.extend(set.has_old.then_some(Step::Condemn(Generations::only(OLD))));
        Ok(Evidence::Copied { set, complete })
    }

    fn reclaim(&mut self, evidence: Evidence, counts: Counts, steps: &mut Vec<Step>) {
        steps.push(Step::Reclaim);
        (self.evidence, self.settled, self.open) = (evidence, counts, None);
    }

    fn at_stop(
        &mut self,
        heap: &Heap,
        thread: &Thread,
        point: Point,
        kind: Option<Kind>,
    ) -> Result<(Counts, Vec<Step>)> {
        let (mut steps, counts) = (Vec::new(), heap.counts()?);
        let is_uncounted = match point {
            Point::Begin => heap.family == Family::G1,
            Point::SweepBegin => counts.sweeps.is_some(),
            _ => false,
        };
        (self.evidence, self.is_imminent) = (Evidence::Same(Fate::Undecided), kind.is_none());
        let Some(kind) = kind else {
            let ahead = if point == Point::FullAhead { Kind::Full } else { Kind::Young };
            self.account(heap, counts, &[ahead], &mut steps);
            self.phase = Phase::Analyzing;
            return Ok((counts, steps));
        };
        self.last_hit = Some(Hit { thread: *thread, point, counts, is_uncounted });
        let mut under_way = Vec::from_iter(self.open.map(|open| open.kind));
        under_way.extend((point != Point::End).then_some(kind));
        self.account(heap, counts, &under_way, &mut steps);
        let reached = match self.open {
            Some(open) if open.kind == kind && point != Point::Begin => open.reached,
            // A young collection that a pause found may have been declined or over already, and has then done nothing.
            Some(Open { kind: Kind::Young, reached: None }) | None => None,
            Some(_) => {
                self.miss(Generations::ALL, &mut steps);
                None
            }
        };
        let unknowable = Evidence::Same(Fate::Unknowable);
        (self.phase, self.parsability) = match (point, kind) {
            (Point::Begin | Point::SweepBegin, _) => {
                self.begin(kind, Some(point), &mut steps);
                (
                    Phase::Analyzing,
                    if kind == Kind::Young { Parsability::Copying } else { Parsability::Marking }(Progress::Begun),
                )
            }
            (Point::Traced, Kind::Young) => {
                let evidence = self.copying(heap, true, &mut steps)?;
                // The survivor spaces are yet to be swapped.
                self.reclaim(evidence, Counts { declined: !counts.declined, ..counts }, &mut steps);
                (Phase::Reclaiming, Parsability::Copying(Progress::Decided))
            }
            (Point::Traced, _) => {
                self.begin(kind, Some(point), &mut steps);
                steps.push(Step::Decide);
                self.evidence = Evidence::Marked;
                (Phase::Reclaiming, Parsability::Marking(Progress::Decided))
            }
            (Point::Forwarded, _) => {
                self.begin(kind, Some(point), &mut steps);
                steps.push(Step::Decide);
                self.evidence = if reached == Some(Point::Traced) { Evidence::Forwarded } else { unknowable };
                (Phase::Reclaiming, Parsability::Unparsable(MOVING))
            }
            _ => {
                match (self.open, reached) {
                    (_, Some(Point::SweepBegin)) => self.reclaim(Evidence::Swept, counts, &mut steps),
                    // G1 skips the moving when there is nothing to move.
                    (_, Some(Point::Traced)) if heap.family == Family::G1 => {
                        self.reclaim(Evidence::Same(Fate::Stays), counts, &mut steps);
                    }
                    (Some(_), _) => self.reclaim(unknowable, counts, &mut steps),
                    // Humongous objects are freed after the tracing.
                    (None, _) if heap.family == Family::G1 => {
                        steps.push(Step::Condemn(Generations::only(HUMONGOUS)));
                        self.reclaim(Evidence::Swept, counts, &mut steps);
                    }
                    (None, _) => {}
                }
                (Phase::Mutating, Parsability::Normal)
            }
        };
        Ok((counts, steps))
    }

    /// Works out the phase from the JVM alone, in a pause.
    fn in_pause(&mut self, heap: &Heap, threads: &[Thread], counts: Counts) -> Result<Vec<Step>> {
        let (mut steps, place) = (Vec::new(), self.place(heap, threads)?);
        let is_collecting = place != Some(GcStage::Idle);
        if self.watched == Interest::default() && self.open.is_some() && (!is_collecting || counts != self.settled) {
            self.miss(Generations::ALL, &mut steps);
        }
        let open = Vec::from_iter(self.open.map(|open| open.kind));
        let under_way =
            if is_collecting && open.is_empty() { &[Kind::Young, Kind::Full, Kind::Sweep] } else { &open[..] };
        self.account(heap, counts, under_way, &mut steps);
        (self.evidence, self.is_imminent) = (Evidence::Same(Fate::Undecided), is_collecting);
        if !is_collecting {
            match self.open {
                Some(Open { kind: Kind::Young, reached: None }) if self.watched != Interest::default() => {
                    self.reclaim(Evidence::Same(Fate::Stays), counts, &mut steps);
                }
                Some(_) => self.miss(Generations::ALL, &mut steps),
                None => {}
            }
            (self.phase, self.parsability) = (Phase::Mutating, Parsability::Normal);
            return Ok(steps);
        }
        let same_count = |hit: &Hit| {
            (hit.counts.young, hit.counts.full, hit.counts.sweeps) == (counts.young, counts.full, counts.sweeps)
        };
        let passed = self.last_hit.filter(same_count).map(|hit| hit.point);
        let passed = self.open.map_or(passed, |open| open.reached);
        (self.phase, self.parsability) = match (place, passed) {
            (Some(GcStage::Sweeping), Some(Point::SweepEnd)) => (Phase::Mutating, Parsability::Normal),
            (Some(GcStage::Sweeping), _) => (Phase::Analyzing, Parsability::Unparsable(SWEEPING)),
            (Some(GcStage::Edge), Some(Point::Begin)) => (Phase::Analyzing, Parsability::Normal),
            (Some(GcStage::Edge), _) if self.open.is_some() => (self.phase, Parsability::Unparsable(UNPLACED)),
            (Some(GcStage::Edge | GcStage::Idle), _) | (_, Some(Point::End)) => (Phase::Mutating, Parsability::Normal),
            (Some(GcStage::Freeing), _) | (Some(GcStage::Copying), Some(Point::Traced)) => {
                (Phase::Reclaiming, Parsability::Unparsable(FREEING))
            }
            (Some(GcStage::Copying), _) => {
                self.evidence = self.copying(heap, false, &mut steps)?;
                steps.push(Step::Decide);
                (Phase::Analyzing, Parsability::Copying(Progress::Midway))
            }
            (Some(GcStage::Marking), _) if self.open.is_none_or(|open| open.reached != Some(Point::Traced)) => {
                self.begin(Kind::Full, self.open.and_then(|open| open.reached), &mut steps);
                (Phase::Analyzing, Parsability::Marking(Progress::Midway))
            }
            (Some(GcStage::Compacting), Some(Point::Begin)) => (Phase::Analyzing, Parsability::Unparsable(MOVING)),
            (Some(GcStage::Marking | GcStage::Compacting), _) => (Phase::Reclaiming, Parsability::Unparsable(MOVING)),
            (None, _) => (Phase::Analyzing, Parsability::Unparsable(UNPLACED)),
        };
        Ok(steps)
    }

    /// `is_announced` says that every collection of old objects has a stop of its own ahead of it.
    fn points(&self, Interest { held, phases }: Interest, is_announced: bool) -> Vec<Point> {
        use Point::*;
        match self.open {
            Some(Open { kind: Kind::Sweep, .. }) => vec![SweepEnd],
            Some(Open { reached: Some(Forwarded), .. }) => vec![End],
            Some(Open { reached: Some(Traced), .. }) => vec![Forwarded, End],
            Some(Open { kind: Kind::Young, reached: None }) if phases => vec![Begin, Traced, End],
            Some(_) => vec![Traced, End],
            None => {
                let every_collection = held != Generations::only(OLD) || !is_announced;
                let mut points = match (phases, self.is_imminent) {
                    (true, true) => vec![Begin, Traced],
                    (true, false) => vec![Begin],
                    _ if every_collection || self.is_imminent => vec![Traced],
                    _ => vec![FullAhead, MixedAhead],
                };
                let is_ending = self.is_imminent || self.phase != Phase::Mutating;
                points.extend(if phases { is_ending } else { held.contains(HUMONGOUS) }.then_some(End));
                points.push(SweepBegin);
                points
            }
        }
    }
}

impl HeapScheme for Scheme {
    fn identity(&self) -> Identity {
        self.hotspot.identity()
    }

    fn can_follow(&self) -> Result<()> {
        match self.heap()? {
            Some(heap) => self.known_stops(&heap).map(drop),
            None => self.start_stop().map(drop),
        }
    }

    fn breakpoints(&self, interest: Interest) -> Result<Vec<Breakpoint>> {
        let Some(heap) = self.heap.get().filter(|_| self.phase != Phase::Starting) else {
            return Ok(vec![self.start_stop()?]);
        };
        let known = self.known_stops(heap)?;
        let is_announced = heap.family != Family::G1 || known.address(Point::MixedAhead).is_some();
        let addresses = self.points(interest, is_announced).into_iter().filter_map(|point| known.address(point));
        Ok(addresses.map(|address| Breakpoint { address, thread: self.vm_thread }).collect())
    }

    fn set_armed(&mut self, interest: Interest, breakpoints: &[Breakpoint]) {
        let known = self.stops.get().and_then(|known| known.as_ref().ok()).filter(|_| self.phase != Phase::Starting);
        let full_ahead = known.and_then(|known| known.address(Point::FullAhead));
        self.spares_young = breakpoints.iter().any(|it| Some(it.address) == full_ahead);
        self.watched = if known.is_some() { interest } else { Interest::default() };
    }

    fn observe(&mut self, moment: &Moment<'_>) -> Result<Observation> {
        let Some(heap) = self.heap()? else {
            return Ok(Observation { phase: Phase::Starting, ..Observation::default() });
        };
        let hit = match moment.hit {
            Some(thread) => {
                self.known_stops(&heap).map_or(Ok(None), |stops| stops.identify(&heap, thread))?.map(|it| (thread, it))
            }
            None => None,
        };
        let (counts, steps) = match hit {
            Some((thread, (point, kind))) => self.at_stop(&heap, thread, point, kind)?,
            None => {
                if self.vm_thread.is_none() && self.stops.get().is_some_and(Result::is_ok) {
                    self.vm_thread = threads::vm_thread(&heap, moment.threads)?.map(|thread| thread.id);
                }
                let counts = heap.counts()?;
                let is_unchanged = self.is_at_last_hit(moment.threads, counts);
                (counts, if is_unchanged { Vec::new() } else { self.in_pause(&heap, moment.threads, counts)? })
            }
        };
        let is_uncounted = self.last_hit.is_some_and(|hit| hit.is_uncounted && hit.counts == counts);
        let started = counts.young + counts.full + counts.sweeps.unwrap_or(0) + u64::from(is_uncounted);
        let completed = started.saturating_sub((self.phase != Phase::Mutating).into());
        Ok(Observation { phase: self.phase, started, completed, steps })
    }

    fn fates(&mut self, addresses: &[Address]) -> Result<Vec<Fate>> {
        self.evidence.fates(&*self.started_heap()?, addresses)
    }

    fn generations(&mut self, addresses: &[Address]) -> Result<Vec<Generation>> {
        // A region of G1 whose evacuation fails turns old, and the stops for young objects see to those too.
        let areas = self.started_heap()?.collector.areas_at(addresses)?;
        Ok(addresses
            .iter()
            .map(|&address| holding(&areas, address, |area| &area.range).map_or(YOUNG, Area::generation))
            .collect())
    }

    fn not_at_safe_point(&mut self, threads: &[Thread]) -> Result<Vec<ThreadId>> {
        let Some(heap) = self.heap()? else { return Ok(Vec::new()) };
        if self.is_at_last_hit(threads, heap.counts()?) {
            return Ok(Vec::new());
        }
        match self.place(&heap, threads)? {
            Some(GcStage::Idle) => threads::allocating(&heap, threads),
            // Neither edge takes long.
            Some(GcStage::Edge) => {
                let waiting = threads::waiting(&heap, threads)?;
                Ok(threads.iter().map(|thread| thread.id).filter(|id| waiting.binary_search(id).is_err()).collect())
            }
            _ => Ok(Vec::new()),
        }
    }

    fn waiting(&self, threads: &[Thread]) -> Result<Vec<ThreadId>> {
        threads::waiting(&*self.started_heap()?, threads)
    }

    fn view(&mut self, snapshot: &Arc<Snapshot>) -> Result<Arc<dyn HeapView>> {
        Ok(Arc::new(View::new(&*self.started_heap()?, self.parsability, snapshot)?))
    }
}
