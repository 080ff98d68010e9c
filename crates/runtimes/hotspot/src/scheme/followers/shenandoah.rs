//! Shenandoah's cycles, concurrent, degenerated and full. Every stop is on the VM thread, in one of the JVM's own pauses.

use std::sync::Arc;

use tospace_heap::{Breakpoint, Fate, Moment, Observation, Step};
use tospace_protocol::{Address, Phase};
use tospace_symbols::unwind;
use tospace_target::{Thread, ThreadId};

use super::{CONDEMN, Follower, missed, no_phases};
use crate::collectors::heap::Heap;
use crate::collectors::shenandoah::{Affiliation, Region, Shenandoah};
use crate::layout::{WORD, forwarding_pointer};
use crate::scheme::fates::Evidence;
use crate::{Result, threads};

/// The innermost frame that is one of these says whether objects may be sliding.
const STAGES: [(&str, bool); 3] =
    [("_ZN16ShenandoahFullGC16phase1_mark_heapE", false), ("_ZN16ShenandoahFullGC", true), ("_ZN8VMThread", false)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Point {
    /// A concurrent or degenerated cycle has marked, and freed nothing yet.
    Marked,
    /// It has evacuated its collection set, and is about to free it.
    Evacuated,
    /// A full collection has marked or, if the argument is false, has slid every object.
    SetMoving,
    /// It has chosen the new addresses.
    Forwarded,
}

const POINTS: [(Point, &str); 3] = [
    (Point::Evacuated, "_ZN14ShenandoahHeap25update_heap_region_statesEb"),
    (Point::SetMoving, "_ZN14ShenandoahHeap28set_full_gc_move_in_progressEb"),
    (Point::Forwarded, "_ZN22ShenandoahRootAdjusterC1EjN22ShenandoahPhaseTimings5PhaseE"),
];
const MARKED_HEAP: &str = "_ZN14ShenandoahHeap34prepare_regions_and_collection_setEb";
const MARKED_GENERATION: &str = "_ZN20ShenandoahGeneration34prepare_regions_and_collection_setEb";
const MARKED_OLD: &str = "_ZN23ShenandoahOldGeneration34prepare_regions_and_collection_setEb";
const GENERATIONS: [(&str, Affiliation); 2] =
    [("_ZTV25ShenandoahYoungGeneration", Affiliation::Young), ("_ZTV23ShenandoahOldGeneration", Affiliation::Old)];

/// What gives the fates that the last observation asked for.
enum CycleEvidence {
    /// Forwarding pointers in the collection set. If `complete`, an object there without one is dead.
    Copied {
        complete: bool,
    },
    /// Those, and then the marks of one generation or of all.
    Marked(Option<Affiliation>),
    Other(Evidence),
}

pub struct Cycles {
    heap: Arc<Heap>,
    collector: Shenandoah,
    points: Result<Vec<(Point, Address)>>,
    vm_thread: Option<ThreadId>,
    /// True from a full collection's first stop to its last.
    is_in_full: bool,
    /// As of the last observation: the cycles begun, and whether one was under way.
    cycles: (u64, bool),
    regions: Vec<Region>,
    evidence: CycleEvidence,
}

impl Cycles {
    pub fn new(heap: &Arc<Heap>) -> Result<Self> {
        let vm = &heap.vm;
        let marked = if vm.symbol(MARKED_OLD).is_ok() { &[MARKED_GENERATION, MARKED_OLD][..] } else { &[MARKED_HEAP] };
        let points = POINTS.into_iter().chain(marked.iter().map(|&name| (Point::Marked, name)));
        Ok(Self {
            heap: heap.clone(),
            collector: Shenandoah::open(vm, heap.address, heap.reserved.clone())?,
            points: points.map(|(point, name)| Ok((point, vm.symbol(name)?))).collect(),
            vm_thread: None,
            is_in_full: false,
            cycles: (0, false),
            regions: Vec::new(),
            evidence: CycleEvidence::Copied { complete: false },
        })
    }

    fn at_stop(&mut self, point: Point, thread: &Thread) -> Result<Step> {
        let (vm, registers) = (&self.heap.vm, &thread.registers);
        let is_raised = registers.argument(1) as u8 != 0;
        self.is_in_full = point == Point::Forwarded || point == Point::SetMoving && is_raised;
        self.evidence = match point {
            Point::Marked => {
                let methods = vm.memory().pointer(Address(registers.argument(0)))?;
                let own = GENERATIONS.iter().find(|(table, _)| vm.symbol(table) == Ok(methods - 2 * WORD));
                CycleEvidence::Marked(own.map(|&(_, generation)| generation))
            }
            Point::Evacuated => CycleEvidence::Copied { complete: true },
            Point::SetMoving if is_raised => CycleEvidence::Marked(None),
            Point::SetMoving => CycleEvidence::Other(Evidence::Same(Fate::Stays)),
            Point::Forwarded => CycleEvidence::Other(Evidence::Forwarded),
        };
        Ok(if point == Point::Forwarded { Step::Decide } else { Step::Reclaim })
    }

    /// Whether a full collection may be past its marking, by the stack of the VM thread.
    fn is_sliding(&self, threads: &[Thread]) -> Result<bool> {
        if !self.heap.is_collecting()? {
            return Ok(false);
        }
        let (vm, Some(thread)) = (&self.heap.vm, threads::vm_thread(&self.heap, threads)?) else { return Ok(true) };
        let stage = unwind(&vm.modules, &thread, None).frames.iter().find_map(|frame| {
            let function = vm.library.symbol_at(frame.site())?.name;
            STAGES.iter().find(|(name, _)| function.starts_with(name))
        });
        Ok(stage.is_none_or(|&(_, is_sliding)| is_sliding))
    }

    fn region(&self, address: Address) -> Option<&Region> {
        self.regions.get(self.collector.index(address))
    }

    /// Where each object is now; none if it is in the collection set and has not been copied.
    fn copies(&self, addresses: &[Address]) -> Result<Vec<Option<Address>>> {
        let is_in_cset = |address: &Address| self.region(*address).is_some_and(|region| region.is_in_cset);
        let condemned = Vec::from_iter(addresses.iter().copied().filter(is_in_cset));
        let mut marks = self.heap.vm.memory().words_at(&condemned)?.into_iter();
        Ok(addresses
            .iter()
            .map(|it| if is_in_cset(it) { forwarding_pointer(marks.next()?) } else { Some(*it) })
            .collect())
    }
}

impl Follower for Cycles {
    fn breakpoints(&self, phases: bool) -> Result<Vec<Breakpoint>> {
        let points = if phases { Err(no_phases(&self.heap)) } else { self.points.clone() }?;
        let is_next = |point| point == Point::SetMoving || (point == Point::Forwarded) == self.is_in_full;
        let next = points.into_iter().filter(|&(point, _)| is_next(point));
        Ok(next.map(|(_, address)| Breakpoint { address, thread: self.vm_thread }).collect())
    }

    fn observe(&mut self, moment: &Moment<'_>, was_armed: bool) -> Result<Observation> {
        let (cycles @ (started, is_in_cycle), mut steps) = (self.collector.cycles()?, Vec::new());
        if std::mem::replace(&mut self.cycles, cycles) != (started, false) && !was_armed {
            self.is_in_full = false;
            steps.push(missed());
        }
        if self.vm_thread.is_none() {
            self.vm_thread = threads::vm_thread(&self.heap, moment.threads)?.map(|thread| thread.id);
        }
        let stop =
            |thread: &Thread| self.points.iter().flatten().find(|it| it.1 == thread.registers.pc()).map(|it| it.0);
        let stop = moment.hit.and_then(|thread| Some((stop(thread)?, thread)));
        let is_sliding = stop.is_none() && (self.is_in_full || self.is_sliding(moment.threads)?);
        self.regions = if was_armed && !is_sliding { self.collector.regions()? } else { Vec::new() };
        if let Some((point, thread)) = stop {
            steps.extend([CONDEMN, self.at_stop(point, thread)?]);
        } else if self.regions.iter().any(|region| region.is_in_cset) {
            self.evidence = CycleEvidence::Copied { complete: false };
            steps.extend([CONDEMN, Step::Reclaim]);
        }
        let phase = if is_sliding || self.is_in_full { Phase::Reclaiming } else { Phase::Mutating };
        Ok(Observation { phase, started, completed: started.saturating_sub(is_in_cycle.into()), steps })
    }

    fn fates(&mut self, addresses: &[Address]) -> Result<Vec<Fate>> {
        let copies = match &self.evidence {
            CycleEvidence::Other(evidence) => return evidence.fates(&self.heap, addresses),
            _ => self.copies(addresses)?,
        };
        let places = Vec::from_iter(copies.iter().zip(addresses).map(|(copy, &address)| copy.unwrap_or(address)));
        let lives = match self.evidence {
            CycleEvidence::Marked(generation) => {
                let lives = |(&place, is_marked): (&Address, bool)| {
                    let region = self.region(place).filter(|region| place < region.area.top);
                    region.is_some_and(|it| is_marked || generation.is_some_and(|own| it.affiliation != Some(own)))
                };
                places.iter().zip(self.collector.are_marked(&places)?).map(lives).collect()
            }
            CycleEvidence::Copied { complete: true } => copies.iter().map(Option::is_some).collect(),
            _ => vec![true; places.len()],
        };
        Ok(places
            .into_iter()
            .zip(lives)
            .map(|(place, lives)| if lives { Fate::Moved(place) } else { Fate::Dead })
            .collect())
    }
}
