//! OCaml's collections, as steps of the reference machine.
//!
//! There are three kinds. A minor collection promotes every young survivor. A major cycle is incremental and moves
//! nothing, so it counts as a collection that takes no time, at the moment when marking ends. A compaction follows one.

use std::sync::Arc;

use tospace_heap::{
    Breakpoint, Fate, Generation, Generations, HeapError, HeapScheme, HeapView, Identity, Interest, Moment,
    Observation, Step,
};
use tospace_protocol::Phase;
use tospace_target::{Address, Snapshot, Thread, ThreadId};

use super::block::{self, Header, WORD, colour};
use super::compaction::{Placement, Plan};
use super::domain::Domain;
use super::major;
use super::position::{Minor, Position, Stage, Stops, compaction_is_asked};
use super::program::Program;
use super::release::v5;
use super::stance::{Doing, Stance};
use super::view::{Scene, View};

const YOUNG: Generation = Generation(0);
const OLD: Generation = Generation(1);
const STATIC: Generation = Generation(2);

/// Where the fates of the condemned are to be read.
#[derive(Default)]
enum Evidence {
    #[default]
    None,
    /// A young survivor has a header of zero, and its new address in its first field.
    Promoted,
    /// The colour of the dead, and what is known of the others.
    Marked {
        dead: u64,
        others: Fate,
    },
    /// The colour of a block that OCaml 5 has moved, which has its new address in its first field.
    Evacuated(u64),
    Planned(Plan),
}

pub struct Scheme {
    program: Arc<Program>,
    stops: Stops,
    /// `None` while the runtime is starting.
    seen: Option<Position>,
    /// The phase of a compaction whose start was seen.
    compaction: Option<Phase>,
    /// The colour of the dead at the last verdict that was seen in OCaml 5, and that verdict's number.
    doomed: Option<(u64, u64)>,
    evidence: Evidence,
    /// Those of the threads that were last shown.
    stances: Arc<[Stance]>,
}

impl Scheme {
    pub fn new(program: Arc<Program>) -> Result<Self, HeapError> {
        let (stops, evidence) = (Stops::of(&program)?, Evidence::None);
        Ok(Self { program, stops, seen: None, compaction: None, doomed: None, evidence, stances: Arc::new([]) })
    }

    fn stances(&mut self, threads: &[Thread]) -> Arc<[Stance]> {
        if !self.stances.iter().map(|stance| &stance.thread).eq(threads) {
            let whole = self.stops.whole();
            self.stances = threads.iter().map(|thread| Stance::of(&self.program, thread, &whole)).collect();
        }
        self.stances.clone()
    }

    fn colour(&self, which: u64) -> Result<u64, HeapError> {
        Ok(self.program.memory().u64(self.program.at("caml_global_heap_state")? + which)?)
    }

    /// The steps for the major heap, which bring `seen` up to date.
    fn major_steps(
        &mut self,
        seen: &mut Position,
        now: &Position,
        hit: Option<Address>,
    ) -> Result<Vec<Step>, HeapError> {
        let (old, multicore) = (Generations::only(OLD), self.program.series.is_multicore());

        let mut steps = Vec::new();
        // In OCaml 5, another domain may get to the end before the first has counted the compaction.
        let ends = self.compaction.is_some() && hit == Some(self.stops.compaction_end);
        let compactions = now.compactions.max(seen.compactions + u64::from(ends));
        if compactions > seen.compactions {
            match (self.compaction.take(), compactions - seen.compactions) {
                (Some(Phase::Reclaiming), 1) if multicore => {}
                (Some(_), 1) if !multicore => steps.push(Step::Reclaim),
                _ => steps.push(missed(OLD, "compaction")),
            }
            seen.compactions = compactions;
        }
        // OCaml 4's sweeper counts its cycle just before it leaves its phase, and so seems to be in the next.
        let sweeping = !multicore && !now.colours_intact && Doing::of_all(&self.stances).any(Doing::SLICING);
        if now.verdicts > seen.verdicts + u64::from(sweeping) {
            if now.colours_intact && now.verdicts == seen.verdicts + 1 && steps.is_empty() {
                self.evidence = Evidence::Marked { dead: colour::WHITE, others: Fate::Stays };
                steps.extend([Step::Condemn(old), Step::Reclaim]);
            } else {
                steps.push(missed(OLD, "major collection"));
            }
            seen.verdicts = now.verdicts;
        }

        let Some(hit) = hit else { return Ok(steps) };
        if multicore && hit == self.stops.verdict {
            let (dead, compacts) = (self.colour(v5::UNMARKED)?, compaction_is_asked(&self.program)?);
            seen.verdicts += 1;
            self.doomed = Some((dead, seen.verdicts));
            self.compaction = compacts.then_some(Phase::Analyzing);
            self.evidence = Evidence::Marked { dead, others: if compacts { Fate::Undecided } else { Fate::Stays } };
            steps.extend([Step::Condemn(old), if compacts { Step::Decide } else { Step::Reclaim }]);
        } else if Some(hit) == self.stops.compaction_start {
            let plan =
                |placement| Plan::new(self.program.memory(), &major::chunks(&self.program).ok()?, placement).ok();
            self.evidence = Placement::of(&self.program).and_then(plan).map_or(Evidence::None, Evidence::Planned);
            self.compaction = Some(Phase::Analyzing);
            steps.extend([Step::Condemn(old), Step::Decide]);
        } else if hit == self.stops.compaction_middle && self.compaction == Some(Phase::Analyzing) {
            self.compaction = Some(Phase::Reclaiming);
            if multicore {
                self.evidence = Evidence::Evacuated(self.colour(v5::MARKED)?);
                steps.push(Step::Reclaim);
            }
        }
        Ok(steps)
    }

    /// What a view must know, beyond what it can read.
    fn scene(&mut self, threads: &[Thread]) -> Result<Scene, HeapError> {
        let Some(seen) = self.seen else { return Ok(Scene::default()) };
        let stances = self.stances(threads);
        let stands_at = |stop| threads.iter().any(|thread| Some(thread.registers.pc()) == stop);
        let untouched = match seen.minor.stage {
            Stage::Tracing => stands_at(Some(self.stops.minor_start)) && !Doing::of_all(&stances).any(Doing::PROMOTING),
            _ => stands_at(self.stops.compaction_start.or(Some(self.stops.verdict))),
        };
        // At its stop, a verdict has been given and the colours have yet to take their new meanings.
        let cycles = || self.program.read("caml_major_cycles_completed");
        let doomed = self.doomed.filter(|&(_, verdict)| cycles().is_ok_and(|cycles| cycles < verdict));
        Ok(Scene {
            has_heap: true,
            stances,
            minor: seen.minor.stage,
            compaction: self.compaction,
            untouched,
            doomed: doomed.map(|(colour, _)| colour),
        })
    }
}

fn missed(generation: Generation, what: &str) -> Step {
    Step::Missed(Generations::only(generation), format!("a {what} went by with no stop"))
}

/// The steps for the minor heaps, between two observations.
fn minor_steps(before: Minor, now: Minor, forwarding_intact: bool) -> Vec<Step> {
    let young = Generations::only(YOUNG);
    // The collection that is the next to touch what is held.
    let next = before.number + u64::from(before.stage != Stage::Tracing);
    let begun = before.stage == Stage::Tracing;
    let mut steps = Vec::new();
    if now.number < next {
        return steps;
    }
    if now.number > next || now.stage != Stage::Tracing && !forwarding_intact {
        steps.push(missed(YOUNG, "minor collection"));
        steps.extend((now.stage == Stage::Tracing).then_some(Step::Condemn(young)));
    } else {
        steps.extend((!begun).then_some(Step::Condemn(young)));
        steps.push(if now.stage == Stage::Tracing { Step::Decide } else { Step::Reclaim });
    }
    steps
}

impl HeapScheme for Scheme {
    fn identity(&self) -> Identity {
        self.program.identity.clone()
    }

    fn can_follow(&self) -> Result<(), HeapError> {
        Ok(())
    }

    fn breakpoints(&self, interest: Interest) -> Result<Vec<Breakpoint>, HeapError> {
        let (stops, phases, multicore) = (&self.stops, interest.phases, self.program.series.is_multicore());
        let (young, old) = (interest.held.contains(YOUNG), interest.held.contains(OLD) || phases);
        let wanted = match (self.seen.map(|seen| seen.minor.stage), self.compaction) {
            (None, _) => vec![(Some(stops.start), true)],
            (_, Some(phase)) => vec![
                (Some(stops.compaction_middle), phase == Phase::Analyzing && (phases || multicore && old)),
                (Some(stops.compaction_end), old),
            ],
            (Some(stage), None) => vec![
                (Some(stops.minor_start), phases && stage == Stage::Ended),
                (Some(stops.minor_traced), phases && stage == Stage::Tracing),
                (Some(stops.minor_end), if stage == Stage::Ended { young && !phases } else { young || old }),
                (Some(stops.verdict), old && stage == Stage::Ended),
                (stops.compaction_start, old && stage == Stage::Ended),
            ],
        };
        let addresses = wanted.into_iter().filter_map(|(address, wanted)| address.filter(|_| wanted));
        Ok(addresses.map(|address| Breakpoint { address, thread: None }).collect())
    }

    fn observe(&mut self, moment: &Moment<'_>) -> Result<Observation, HeapError> {
        if self.seen.is_none() && !self.program.has_heap()? {
            return Ok(Observation { phase: Phase::Starting, ..Observation::default() });
        }
        let stances = self.stances(moment.threads);
        let (doing, hit) = (Doing::of_all(&stances), moment.hit.map(|thread| thread.registers.pc()));
        let now = Position::read(&self.program, &self.stops, hit, &stances)?;
        let mut seen = self.seen.unwrap_or(Position { minor: Minor::default(), ..now });

        // The major heap comes first: what it missed happened before this minor collection promoted anything.
        let mut steps = self.major_steps(&mut seen, &now, hit)?;
        let minor = seen.minor.max(now.minor);
        let mut young = minor_steps(seen.minor, minor, now.forwarding_intact);
        young.retain(|step| *step != Step::Decide || !doing.any(Doing::SHAPING_MINOR));
        let asks_fates = |steps: &[Step]| steps.iter().any(|step| matches!(step, Step::Decide | Step::Reclaim));
        if asks_fates(&steps) && !young.is_empty() {
            // The minor collection before this one had no stop, because nothing young was held.
            young.clear();
            steps.insert(0, missed(YOUNG, "minor collection"));
        } else if asks_fates(&young) {
            self.evidence = Evidence::Promoted;
        }
        steps.append(&mut young);
        seen.minor = minor;
        self.seen = Some(seen);

        let at_rest = |thread: &Thread| self.stops.whole().contains(&thread.registers.pc());
        let phase = match (minor.stage, self.compaction) {
            (Stage::Tracing, _) => Phase::Analyzing,
            (Stage::Traced, _) => Phase::Reclaiming,
            (Stage::Ended, Some(phase)) => phase,
            _ if doing.any(Doing::COMPACTING) && !moment.threads.iter().any(at_rest) => Phase::Reclaiming,
            _ => Phase::Mutating,
        };
        let counted = minor.number.wrapping_add(seen.verdicts).wrapping_add(seen.compactions);
        let started = counted.wrapping_add(self.compaction.is_some().into());
        Ok(Observation { phase, started, completed: counted.wrapping_sub((minor.stage != Stage::Ended).into()), steps })
    }

    fn fates(&mut self, addresses: &[Address]) -> Result<Vec<Fate>, HeapError> {
        let by_head = |fate: &dyn Fn(Header, Address) -> Fate| {
            let starts: Vec<_> = addresses.iter().map(|&address| address - WORD).collect();
            let mut heads = vec![0; addresses.len() * 16];
            self.program.memory().gather(&starts, 16, &mut heads)?;
            let fate = |head: &[u8]| fate(Header(block::word(head, 0)), Address(block::word(head, 1)));
            Ok(heads.chunks_exact(16).map(fate).collect())
        };
        match self.evidence {
            Evidence::None => Ok(vec![Fate::Unknowable; addresses.len()]),
            Evidence::Planned(ref plan) => Ok(addresses.iter().map(|&address| plan.fate(address)).collect()),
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
        let stances = self.stances(threads);
        // A compaction takes too long to wait for.
        let restless = stances.iter().filter(|it| it.doing.any(Doing::PASSING) && !it.doing.any(Doing::COMPACTING));
        Ok(restless.map(|stance| stance.thread.id).collect())
    }

    fn view(&mut self, snapshot: &Arc<Snapshot>) -> Result<Arc<dyn HeapView>, HeapError> {
        let scene = self.scene(snapshot.threads())?;
        Ok(Arc::new(View::new(&self.program, scene, snapshot)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn steps(before: (u64, Stage), now: (u64, Stage), intact: bool) -> String {
        let minor = |(number, stage)| Minor { number, stage };
        let initial = |step: &Step| format!("{step:?}").remove(0);
        minor_steps(minor(before), minor(now), intact).iter().map(initial).collect()
    }

    #[test]
    fn one_stop_at_the_end_follows_a_minor_collection() {
        assert_eq!(steps((4, Stage::Ended), (5, Stage::Ended), true), "CR");
        assert_eq!(steps((5, Stage::Ended), (5, Stage::Ended), true), "");
    }

    #[test]
    fn each_stage_takes_its_step_once() {
        assert_eq!(steps((4, Stage::Ended), (5, Stage::Tracing), false), "CD");
        assert_eq!(steps((5, Stage::Tracing), (5, Stage::Tracing), false), "D");
        assert_eq!(steps((5, Stage::Tracing), (5, Stage::Traced), true), "R");
        assert_eq!(steps((5, Stage::Traced), (5, Stage::Ended), true), "");
    }

    #[test]
    fn nothing_is_guessed_once_forwarding_words_may_be_gone() {
        assert_eq!(steps((4, Stage::Ended), (5, Stage::Ended), false), "M");
        assert_eq!(steps((4, Stage::Ended), (6, Stage::Ended), true), "M");
        assert_eq!(steps((5, Stage::Tracing), (6, Stage::Tracing), false), "MC");
    }
}
