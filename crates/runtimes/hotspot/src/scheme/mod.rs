//! Following collections: reads the JVM at each breakpoint and pause, and gives the readings to [`Cycle`].

mod breakpoints;
mod cycle;
mod fates;
mod followers;
#[cfg(test)]
mod tests;

use std::cell::{OnceCell, RefCell};
use std::sync::Arc;

use tospace_heap::{
    Breakpoint, Fate, Generation, HeapError, HeapScheme, HeapView, Identity, Interest, Moment, Observation, holding,
};
use tospace_protocol::{Address, Phase};
use tospace_runtime::Runtime;
use tospace_target::{Snapshot, Thread, ThreadId};

use self::breakpoints::{Breakpoints, Kind, Point, STARTED};
use self::cycle::{Cycle, MOVING, Reading};
use self::followers::{Follower, WHOLE_HEAP};
use crate::collectors::heap::Heap;
use crate::collectors::{Area, Counts, Family, YOUNG};
use crate::view::{Parsability, View};
use crate::vm::missing_symbol;
use crate::vm::releases::GcStage;
use crate::{HotSpot, Result, threads};

pub struct Scheme {
    hotspot: HotSpot,
    heap: OnceCell<Arc<Heap>>,
    breakpoints: OnceCell<Result<Breakpoints>>,
    vm_thread: Option<ThreadId>,
    /// The VM thread as it last hit a breakpoint, and the counts then.
    last_hit: Option<(Thread, Counts)>,
    /// The address of [`Point::MarkingReturns`], once a pause has found a full collection marking.
    marking_returns: Option<Address>,
    cycle: Cycle,
    /// Takes the place of `cycle` and `breakpoints` under a collector that they do not serve.
    follower: OnceCell<RefCell<Box<dyn Follower>>>,
    /// True once the heap of an unknown JDK has been found to have the nearest release's layout.
    conforms: bool,
}

impl Scheme {
    /// Fails if the JVM has a heap that cannot be read.
    pub fn new(hotspot: HotSpot) -> Result<Self> {
        let (heap, breakpoints, vm_thread, last_hit, marking_returns, cycle, follower) = Default::default();
        let mut scheme =
            Self { hotspot, heap, breakpoints, vm_thread, last_hit, marking_returns, cycle, follower, conforms: false };
        scheme.heap()?;
        // What can be armed is asked before anything is observed.
        if scheme.follower.get().is_some() {
            scheme.cycle.phase = Phase::Mutating;
        }
        Ok(scheme)
    }

    /// `None` while the JVM is starting.
    fn heap(&self) -> Result<Option<Arc<Heap>>> {
        if self.heap.get().is_none()
            && let Some(vm) = self.hotspot.vm()?
        {
            let heap = Arc::new(Heap::open(vm)?);
            if let Some(follower) = followers::for_heap(&heap)? {
                self.follower.get_or_init(|| follower.into());
            }
            self.heap.get_or_init(|| heap);
        }
        Ok(self.heap.get().cloned())
    }

    fn started_heap(&self) -> Result<Arc<Heap>> {
        self.heap()?
            .ok_or_else(|| HeapError::Unsupported("the JVM has no heap yet: ask again when it has started".into()))
    }

    fn known_breakpoints(&self, heap: &Heap) -> Result<&Breakpoints> {
        self.breakpoints.get_or_init(|| Breakpoints::find(heap)).as_ref().map_err(Clone::clone)
    }

    fn start_breakpoint(&self) -> Result<Breakpoint> {
        let library = &self.hotspot.library;
        let symbol = library.symbol(STARTED).ok_or_else(|| missing_symbol(library, STARTED))?;
        Ok(Breakpoint { address: symbol.address, thread: None })
    }

    /// Whether the VM thread has not moved since it last hit a breakpoint.
    fn is_at_last_hit(&self, threads: &[Thread], counts: Counts) -> bool {
        let position = |thread: &Thread| (thread.id, thread.registers.pc(), thread.registers.sp());
        self.last_hit
            .is_some_and(|(hit, then)| then == counts && threads.iter().any(|it| position(it) == position(&hit)))
    }

    /// None in a collection whose progress the JVM does not show. With it comes the address to which the stage returns.
    fn stage(&self, heap: &Heap, threads: &[Thread]) -> Result<(Option<GcStage>, Option<Address>)> {
        let is_flagged = heap.is_collecting()?;
        if !is_flagged && heap.lock_owner()?.is_null() {
            return Ok((Some(GcStage::Idle), None));
        }
        let vm_thread =
            self.known_breakpoints(heap).and_then(|_| threads::vm_thread(heap, threads)).unwrap_or_default();
        let (stage, caller) = vm_thread.and_then(|thread| breakpoints::stage(heap, &thread)).unzip();
        let stage = match (is_flagged, stage) {
            (false, None | Some(GcStage::Idle)) => Some(GcStage::Idle),
            (_, Some(GcStage::Sweeping)) => Some(GcStage::Sweeping),
            (false, _) | (_, Some(GcStage::Idle)) => Some(GcStage::Edge),
            (true, stage) => stage,
        };
        Ok((stage, caller))
    }

    fn identify(&self, heap: &Heap, thread: &Thread) -> Result<Option<(Point, Option<Kind>)>> {
        if self.marking_returns == Some(thread.registers.pc()) {
            return Ok(Some((Point::MarkingReturns, Some(Kind::Full))));
        }
        self.known_breakpoints(heap).map_or(Ok(None), |known| known.identify(heap, thread))
    }
}

impl HeapScheme for Scheme {
    fn identity(&self) -> Identity {
        self.hotspot.identity()
    }

    fn can_follow(&self) -> Result<()> {
        match (self.heap()?, self.follower.get()) {
            (_, Some(follower)) => follower.borrow().breakpoints(false).map(drop),
            (Some(heap), _) => self.known_breakpoints(&heap).map(drop),
            (None, _) => self.start_breakpoint().map(drop),
        }
    }

    fn breakpoints(&self, interest: Interest) -> Result<Vec<Breakpoint>> {
        let Some(heap) = self.heap.get().filter(|_| self.cycle.phase != Phase::Starting) else {
            return Ok(vec![self.start_breakpoint()?]);
        };
        if let Some(follower) = self.follower.get() {
            return follower.borrow().breakpoints(interest.phases);
        }
        let known = self.known_breakpoints(heap)?;
        let announces_old = heap.family != Family::G1 || known.address(Point::MixedAhead).is_some();
        let address = |point| if point == Point::MarkingReturns { self.marking_returns } else { known.address(point) };
        let addresses = self.cycle.points(interest, announces_old).into_iter().filter_map(address);
        Ok(addresses.map(|address| Breakpoint { address, thread: self.vm_thread }).collect())
    }

    fn set_armed(&mut self, interest: Interest, breakpoints: &[Breakpoint]) {
        if self.follower.get().is_some() && self.cycle.phase != Phase::Starting {
            return self.cycle.set_armed(interest, false);
        }
        let known = self.breakpoints.get().and_then(|known| known.as_ref().ok());
        let known = known.filter(|_| self.cycle.phase != Phase::Starting);
        let full_ahead = known.and_then(|known| known.address(Point::FullAhead));
        let skips_young = breakpoints.iter().any(|it| Some(it.address) == full_ahead);
        self.cycle.set_armed(if known.is_some() { interest } else { Interest::default() }, skips_young);
    }

    fn observe(&mut self, moment: &Moment<'_>) -> Result<Observation> {
        let Some(heap) = self.heap()? else {
            return Ok(Observation { phase: Phase::Starting, ..Observation::default() });
        };
        if let Some(follower) = self.follower.get() {
            let observation = follower.borrow_mut().observe(moment, self.cycle.is_armed())?;
            let is_moving = observation.phase == Phase::Reclaiming;
            self.cycle.parsability = if is_moving { Parsability::Unparsable(MOVING) } else { Parsability::Normal };
            self.cycle.phase = observation.phase;
            return Ok(observation);
        }
        let (counts, collection_set) = (heap.counts()?, || heap.collector.collection_set());
        let counts_full_early = heap.vm.release.g1_full.is_counted_early && counts.sweeps.is_some();
        let jvm = Reading { family: heap.family, counts, counts_full_early, collection_set: &collection_set };
        if let Some(thread) = moment.hit
            && let Some((point, kind)) = self.identify(&heap, thread)?
        {
            self.last_hit = kind.map(|_| (*thread, counts));
            return self.cycle.at_breakpoint(&jvm, point, kind);
        }
        if self.vm_thread.is_none() && self.breakpoints.get().is_some_and(Result::is_ok) {
            self.vm_thread = threads::vm_thread(&heap, moment.threads)?.map(|thread| thread.id);
        }
        if self.is_at_last_hit(moment.threads, counts) {
            return Ok(self.cycle.observation(counts, Vec::new()));
        }
        let (stage, caller) = self.stage(&heap, moment.threads)?;
        if stage == Some(GcStage::Marking) {
            self.marking_returns = caller;
        }
        self.cycle.in_pause(&jvm, stage)
    }

    fn count_while_running(&self) -> Option<u64> {
        let heap =
            self.heap.get().filter(|heap| self.cycle.phase == Phase::Mutating && !heap.family.is_concurrent())?;
        // The counts come first, so that a collection that has raised them is either seen below or over.
        let counts = heap.counts().ok()?;
        let is_idle = !heap.is_collecting().ok()? && heap.lock_owner().ok()?.is_null();
        is_idle.then(|| self.cycle.observation(counts, Vec::new()).started)
    }

    fn fates(&mut self, addresses: &[Address]) -> Result<Vec<Fate>> {
        match self.follower.get() {
            Some(follower) => follower.borrow_mut().fates(addresses),
            None => self.cycle.evidence.fates(&*self.started_heap()?, addresses),
        }
    }

    fn generations(&mut self, addresses: &[Address]) -> Result<Vec<Generation>> {
        if let Some(follower) = self.follower.get() {
            return follower.borrow_mut().note_held(addresses).map(|()| vec![WHOLE_HEAP; addresses.len()]);
        }
        // A region of G1 whose evacuation fails turns old, and the breakpoints for young objects cover those too.
        let areas = self.started_heap()?.collector.areas_at(addresses)?;
        Ok(addresses
            .iter()
            .map(|&address| holding(&areas, address, |area| &area.range).map_or(YOUNG, Area::generation))
            .collect())
    }

    fn not_at_safe_point(&mut self, threads: &[Thread]) -> Result<Vec<ThreadId>> {
        let Some(heap) = self.heap()? else { return Ok(Vec::new()) };
        if let Some(follower) = self.follower.get() {
            let mut found = follower.borrow().not_at_safe_point(threads)?;
            if heap.family != Family::Epsilon {
                found.extend(threads::in_leaf_calls(&heap, threads)?);
            }
            found.sort_unstable();
            found.dedup();
            return Ok(found);
        }
        if self.is_at_last_hit(threads, heap.counts()?) {
            return Ok(Vec::new());
        }
        match self.stage(&heap, threads)?.0 {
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
        let view = View::new(&*self.started_heap()?, self.cycle.parsability, self.cycle.is_idle, snapshot)?;
        // In a collection, no object of an unknown JDK is parsed.
        if !self.conforms && !view.heap.vm.is_known() && view.parsability == Parsability::Normal {
            view.check_conformance()?;
            self.conforms = true;
        }
        Ok(Arc::new(view))
    }
}
