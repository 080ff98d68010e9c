//! Where the collector is, and where to stop it.
//!
//! Every stop is a function that the runtime exports, so that a C compiler cannot have inlined it away.

use tospace_heap::HeapError;
use tospace_target::Address;

use crate::layout::release::{v4, v5};
use crate::program::Program;
use crate::program::domain::{Domain, shares_collection};
use crate::program::threads::{Activity, ThreadState};

#[derive(Clone, Copy, Debug)]
pub struct Breakpoints {
    /// The heap has just come to exist.
    pub start: Address,
    /// No block has been touched yet.
    pub minor_start: Address,
    /// Every survivor has been promoted.
    pub minor_traced: Address,
    /// The minor heaps are empty, and their forwarding words are still there.
    pub minor_end: Address,
    /// Marking has ended, and nothing has been swept. In OCaml 5 a compaction starts here.
    pub marked: Address,
    /// OCaml 4 only: no block has been touched yet.
    pub compaction_start: Option<Address>,
    /// In OCaml 5, every block has been copied and no pool has been freed.
    pub compaction_middle: Address,
    pub compaction_end: Address,
}

impl Breakpoints {
    pub fn of(program: &Program) -> Result<Self, HeapError> {
        let pick = |four, five| program.at(if program.series.is_multicore() { five } else { four });
        let compaction_start = (!program.series.is_multicore()).then(|| program.at("caml_fl_reset_and_switch_policy"));
        Ok(Self {
            start: program.at("caml_start_program")?,
            minor_start: pick("caml_oldify_local_roots", "caml_empty_minor_heap_promote")?,
            minor_traced: pick("caml_final_update_minor_roots", "caml_final_update_last_minor")?,
            minor_end: pick("caml_memprof_renew_minor_sample", "caml_empty_minor_heap_domain_clear")?,
            marked: pick("caml_final_update_clean_phase", "caml_cycle_heap_from_stw_single")?,
            compaction_start: compaction_start.transpose()?,
            compaction_middle: pick("caml_final_invert_finalisable_values", "caml_memprof_scan_roots")?,
            compaction_end: pick("caml_shrink_mark_stack", "caml_collect_gc_stats_sample_stw")?,
        })
    }

    /// The stops at which the heap's cells all parse.
    pub fn whole(&self) -> Vec<Address> {
        let mut whole = vec![self.minor_start, self.minor_traced, self.minor_end, self.marked, self.compaction_end];
        whole.extend([self.start].into_iter().chain(self.compaction_start));
        whole
    }
}

/// How far a minor collection has got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Tracing,
    Traced,
    #[default]
    Ended,
}

/// The latest minor collection. It only grows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Minor {
    pub number: u64,
    pub stage: Stage,
}

/// What the runtime's variables say.
#[derive(Clone, Copy, Debug, Default)]
pub struct Position {
    pub minor: Minor,
    /// True if nothing has been allocated since the latest minor collection.
    pub forwarding_intact: bool,
    /// Major cycles whose marking has ended.
    pub markings: u64,
    /// True if the colours still give the latest verdict on every block.
    pub colours_intact: bool,
    pub compactions: u64,
}

/// Whether OCaml 5 compacts after the verdict at whose stop it stands. Only `Gc.compact` asks for that.
pub fn compaction_is_asked(program: &Program) -> Result<bool, HeapError> {
    let (memory, request) = (program.memory(), program.at("stw_request")?);
    let finishes_cycle = memory.pointer(request + v5::REQUEST_CALLBACK)? == program.at("stw_finish_major_cycle")?;
    Ok(finishes_cycle && memory.u32(memory.pointer(request + v5::REQUEST_DATA)? + v5::FORCE_COMPACTION)? != 0)
}

impl Position {
    /// `hit` is the stop that a thread stands at. Without one, `states` are those of every thread.
    pub fn read(
        program: &Program,
        breakpoints: &Breakpoints,
        hit: Option<Address>,
        states: &[ThreadState],
    ) -> Result<Self, HeapError> {
        let mut domains = Domain::all(program)?;
        domains.retain(|domain| domain.running);
        let emptied = domains.iter().all(Domain::is_emptied);
        let forwarding_intact = emptied && states.iter().all(|state| state.running.is_none());
        let at_hit = match hit {
            Some(stop) if stop == breakpoints.minor_start => Some(Stage::Tracing),
            Some(stop) if stop == breakpoints.minor_traced => Some(Stage::Traced),
            _ => None,
        };
        let mut position = match domains.first().filter(|_| !program.series.is_multicore()) {
            Some(domain) => Self::of_four(program, domain, at_hit)?,
            None => Self::of_five(program, emptied, hit.map(|_| at_hit.unwrap_or(Stage::Ended)), states)?,
        };
        position.forwarding_intact = forwarding_intact || position.minor.stage == Stage::Traced;
        Ok(position)
    }

    fn of_four(program: &Program, domain: &Domain, at_hit: Option<Stage>) -> Result<Self, HeapError> {
        let ended = domain.word(v4::MINOR_COLLECTIONS);
        let minor = match domain.word(v4::IN_MINOR_COLLECTION) {
            0 => Minor { number: ended, stage: Stage::Ended },
            _ => {
                let stage = at_hit.unwrap_or(if domain.is_emptied() { Stage::Traced } else { Stage::Tracing });
                Minor { number: ended.wrapping_add(1), stage }
            }
        };
        let phase = program.read("caml_gc_phase")? as u32;
        let marked = matches!(phase, v4::PHASE_CLEAN | v4::PHASE_SWEEP);
        Ok(Self {
            minor,
            markings: domain.word(v4::MAJOR_COLLECTIONS).wrapping_add(marked.into()),
            colours_intact: phase == v4::PHASE_CLEAN,
            compactions: domain.word(v4::COMPACTIONS),
            ..Self::default()
        })
    }

    fn of_five(
        program: &Program,
        emptied: bool,
        at_hit: Option<Stage>,
        states: &[ThreadState],
    ) -> Result<Self, HeapError> {
        let tracing = || -> Result<bool, HeapError> {
            if !Activity::of_all(states).any(Activity::COLLECTING_MINOR) {
                return Ok(false);
            }
            let barrier_stands = || program.read("minor_gc_end_barrier").map(|futex| futex as u32 != 0);
            if shares_collection(program)? { barrier_stands() } else { Ok(!emptied) }
        };
        // The first counter grows when a collection is asked for, and the second when every domain has come to it.
        let minor = match at_hit {
            Some(stage) => Minor { number: program.read("caml_minor_collections_count")?, stage },
            None if tracing()? => {
                Minor { number: program.read("caml_minor_collections_count")?, stage: Stage::Tracing }
            }
            None => Minor { number: program.read("caml_minor_cycles_started")?, stage: Stage::Ended },
        };
        Ok(Self {
            minor,
            markings: program.read("caml_major_cycles_completed")?,
            compactions: program.read("caml_compactions_count")?,
            ..Self::default()
        })
    }
}
