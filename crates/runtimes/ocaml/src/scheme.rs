//! Reads where the collector is, names its breakpoints, and tells the fate of each block.

use std::sync::Arc;

use tospace_heap::{
    Breakpoint, Fate, Generation, HeapError, HeapScheme, HeapView, Identity, Interest, Moment, Observation,
};
use tospace_protocol::Phase;
use tospace_target::{Address, Snapshot, Thread, ThreadId};

use crate::collector::compaction::{Placement, Plan};
use crate::collector::position::{Breakpoints, Position, Stage, compaction_is_asked};
use crate::collector::steps::{Collections, Evidence, MajorHit, OLD, Reading, YOUNG};
use crate::layout::block::{self, Header, WORD};
use crate::layout::release::v5;
use crate::program::Program;
use crate::program::domain::Domain;
use crate::program::major;
use crate::program::threads::{Activity, ThreadState};
use crate::view::{GcState, View};

const STATIC: Generation = Generation(2);

pub struct Scheme {
    program: Arc<Program>,
    breakpoints: Breakpoints,
    collections: Collections,
    /// Where the compaction under way puts each block, if that could be worked out.
    plan: Option<Plan>,
    /// Those of the threads that were last shown.
    states: Arc<[ThreadState]>,
}

impl Scheme {
    pub fn new(program: Arc<Program>) -> Result<Self, HeapError> {
        let breakpoints = Breakpoints::of(&program)?;
        Ok(Self { program, breakpoints, collections: Collections::default(), plan: None, states: Arc::new([]) })
    }

    fn states(&mut self, threads: &[Thread]) -> Arc<[ThreadState]> {
        if !self.states.iter().map(|state| &state.thread).eq(threads) {
            let whole = self.breakpoints.whole();
            self.states = threads.iter().map(|thread| ThreadState::of(&self.program, thread, &whole)).collect();
        }
        self.states.clone()
    }

    fn colour(&self, which: u64) -> Result<u64, HeapError> {
        Ok(self.program.memory().u64(self.program.at("caml_global_heap_state")? + which)?)
    }

    fn read(&mut self, moment: &Moment<'_>) -> Result<Reading, HeapError> {
        let (states, breakpoints) = (self.states(moment.threads), &self.breakpoints);
        let pc = moment.hit.map(|thread| thread.registers.pc());
        let hit = match pc {
            None => None,
            _ if pc == breakpoints.compaction_start => Some(MajorHit::CompactionStart),
            Some(pc) if pc == breakpoints.compaction_end => Some(MajorHit::CompactionEnd),
            Some(pc) if !self.program.series.is_multicore() => {
                (pc == breakpoints.compaction_middle).then_some(MajorHit::Sliding)
            }
            Some(pc) if pc == breakpoints.marked => Some(MajorHit::Marked {
                dead: self.colour(v5::UNMARKED)?,
                compacts: compaction_is_asked(&self.program)?,
            }),
            Some(pc) if pc == breakpoints.compaction_middle => {
                Some(MajorHit::Evacuated { moved: self.colour(v5::MARKED)? })
            }
            Some(_) => None,
        };
        Ok(Reading {
            position: Position::read(&self.program, breakpoints, pc, &states)?,
            hit,
            activity: Activity::of_all(&states),
            is_at_breakpoint: moment.threads.iter().any(|thread| breakpoints.whole().contains(&thread.registers.pc())),
        })
    }

    /// What a view must know, beyond what it can read.
    fn gc_state(&mut self, threads: &[Thread]) -> Result<GcState, HeapError> {
        let Some(seen) = self.collections.seen else { return Ok(GcState::default()) };
        let states = self.states(threads);
        let stands_at = |stop| threads.iter().any(|thread| Some(thread.registers.pc()) == stop);
        let untouched = match seen.minor.stage {
            Stage::Tracing => {
                stands_at(Some(self.breakpoints.minor_start)) && !Activity::of_all(&states).any(Activity::PROMOTING)
            }
            _ => stands_at(self.breakpoints.compaction_start.or(Some(self.breakpoints.marked))),
        };
        // At its stop, a verdict has been given and the colours have yet to take their new meanings.
        let cycles = || self.program.read("caml_major_cycles_completed");
        let dead_colour =
            self.collections.dead_colour.filter(|&(_, verdict)| cycles().is_ok_and(|cycles| cycles < verdict));
        Ok(GcState {
            has_heap: true,
            states,
            minor: seen.minor.stage,
            compaction: self.collections.compaction,
            untouched,
            dead_colour: dead_colour.map(|(colour, _)| colour),
        })
    }
}

impl HeapScheme for Scheme {
    fn identity(&self) -> Identity {
        self.program.identity.clone()
    }

    fn can_follow(&self) -> Result<(), HeapError> {
        Ok(())
    }

    fn breakpoints(&self, interest: Interest) -> Result<Vec<Breakpoint>, HeapError> {
        let (breakpoints, phases, multicore) = (&self.breakpoints, interest.phases, self.program.series.is_multicore());
        let (young, old) = (interest.held.contains(YOUNG), interest.held.contains(OLD) || phases);
        let wanted = match (self.collections.seen.map(|seen| seen.minor.stage), self.collections.compaction) {
            (None, _) => vec![(Some(breakpoints.start), true)],
            (_, Some(phase)) => vec![
                (Some(breakpoints.compaction_middle), phase == Phase::Analyzing && (phases || multicore && old)),
                (Some(breakpoints.compaction_end), old),
            ],
            (Some(stage), None) => vec![
                (Some(breakpoints.minor_start), phases && stage == Stage::Ended),
                (Some(breakpoints.minor_traced), phases && stage == Stage::Tracing),
                (Some(breakpoints.minor_end), if stage == Stage::Ended { young && !phases } else { young || old }),
                (Some(breakpoints.marked), old && stage == Stage::Ended),
                (breakpoints.compaction_start, old && stage == Stage::Ended),
            ],
        };
        let addresses = wanted.into_iter().filter_map(|(address, wanted)| address.filter(|_| wanted));
        Ok(addresses.map(|address| Breakpoint { address, thread: None }).collect())
    }

    fn observe(&mut self, moment: &Moment<'_>) -> Result<Observation, HeapError> {
        if self.collections.seen.is_none() && !self.program.has_heap()? {
            return Ok(Observation { phase: Phase::Starting, ..Observation::default() });
        }
        let reading = self.read(moment)?;
        if reading.hit == Some(MajorHit::CompactionStart) {
            let plan =
                |placement| Plan::new(self.program.memory(), &major::chunks(&self.program).ok()?, placement).ok();
            self.plan = Placement::of(&self.program).and_then(plan);
        }
        Ok(self.collections.advance(self.program.series, reading))
    }

    fn fates(&mut self, addresses: &[Address]) -> Result<Vec<Fate>, HeapError> {
        let by_head = |fate: &dyn Fn(Header, Address) -> Fate| {
            let starts: Vec<_> = addresses.iter().map(|&address| address - WORD).collect();
            let mut heads = vec![0; addresses.len() * 16];
            self.program.memory().gather(&starts, 16, &mut heads)?;
            let fate = |head: &[u8]| fate(Header(block::word(head, 0)), Address(block::word(head, 1)));
            Ok(heads.chunks_exact(16).map(fate).collect())
        };
        match self.collections.evidence {
            Evidence::None => Ok(vec![Fate::Unknowable; addresses.len()]),
            Evidence::Planned => {
                let fate = |&address| self.plan.as_ref().map_or(Fate::Unknowable, |plan| plan.fate(address));
                Ok(addresses.iter().map(fate).collect())
            }
            Evidence::Promoted => by_head(&|header, to| if header.0 == 0 { Fate::Moved(to) } else { Fate::Undecided }),
            Evidence::Marked { dead, others } => {
                by_head(&|header, _| if header.colour() == dead { Fate::Dead } else { others })
            }
            Evidence::Evacuated(moved) => {
                by_head(&|header, to| if header.colour() == moved { Fate::Moved(to) } else { Fate::Stays })
            }
        }
    }

    fn generations(&mut self, addresses: &[Address]) -> Result<Vec<Generation>, HeapError> {
        let minor_heaps: Vec<_> = Domain::all(&self.program)?.iter().map(Domain::minor_heap).collect();
        let generation = |address: &Address| match address {
            _ if minor_heaps.iter().any(|heap| heap.contains(address)) => YOUNG,
            _ if self.program.module.range().contains(address) => STATIC,
            _ => OLD,
        };
        Ok(addresses.iter().map(generation).collect())
    }

    fn not_at_safe_point(&mut self, threads: &[Thread]) -> Result<Vec<ThreadId>, HeapError> {
        if !self.program.has_heap()? {
            return Ok(Vec::new());
        }
        let states = self.states(threads);
        // A compaction takes too long to wait for.
        let unsafe_threads = states
            .iter()
            .filter(|it| it.activity.any(Activity::NOT_AT_SAFE_POINT) && !it.activity.any(Activity::COMPACTING));
        Ok(unsafe_threads.map(|state| state.thread.id).collect())
    }

    fn view(&mut self, snapshot: &Arc<Snapshot>) -> Result<Arc<dyn HeapView>, HeapError> {
        let gc_state = self.gc_state(snapshot.threads())?;
        Ok(Arc::new(View::new(&self.program, gc_state, snapshot)?))
    }
}
