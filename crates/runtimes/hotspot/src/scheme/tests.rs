//! [`Cycle`] on collections that were recorded from real JVMs, with pauses put in at every moment.
//!
//! The counts at each breakpoint are as read from the JDK named. The stages between them follow the order of the calls.

use tospace_heap::{Fate, Generation, Generations, Interest, Observation, Step};
use tospace_protocol::Phase;

use super::breakpoints::Kind;
use super::breakpoints::Point::{self, *};
use super::cycle::{Cycle, Reading};
use super::fates::Evidence;
use crate::collectors::{CollectionSet, Counts, Family, OLD, YOUNG};
use crate::view::Parsability;
use crate::vm::releases::GcStage::{self, *};

/// The stage that a pause would find, the counts then as `(young, full, sweeps)`, and the point about to be passed.
type Row = (GcStage, (u64, u64, u64), Option<Point>);

#[derive(Clone, Copy, Debug)]
struct Moment {
    stage: GcStage,
    counts: Counts,
    point: Option<Point>,
    /// Of the collection that it is in, or that has just ended.
    kind: Kind,
    is_mixed: bool,
}

struct Recording {
    family: Family,
    moments: Vec<Moment>,
}

impl Recording {
    /// Each collection's counts are relative to those before it.
    fn of(family: Family, counts_sweeps: bool, collections: &[(Kind, &[Row])]) -> Self {
        let mut last = Counts { sweeps: counts_sweeps.then_some(0), ..Counts::default() };
        let mut moments = vec![Moment { stage: Idle, counts: last, point: None, kind: Kind::Young, is_mixed: false }];
        for &(kind, rows) in collections {
            let (before, is_mixed) = (last, rows.iter().any(|row| row.2 == Some(MixedAhead)));
            for &(stage, (young, full, sweeps), point) in rows {
                let sweeps = before.sweeps.map(|it| it + sweeps);
                last = Counts { young: before.young + young, full: before.full + full, sweeps, declined: false };
                moments.push(Moment { stage, counts: last, point, kind, is_mixed });
            }
            moments.push(Moment { stage: Idle, counts: last, point: None, kind, is_mixed });
        }
        Self { family, moments }
    }

    /// The moments from `start` on at which a collection settles the fate of objects in `generation`.
    fn decisions(&self, generation: Generation, start: usize) -> Vec<usize> {
        let decides = |moment: &Moment| match (moment.kind, moment.point) {
            (Kind::Young, Some(Traced)) => generation == YOUNG || moment.is_mixed,
            (Kind::Full, Some(End)) => true,
            (Kind::Sweep, Some(SweepEnd)) => generation == OLD,
            _ => false,
        };
        (start..self.moments.len()).filter(|&index| decides(&self.moments[index])).collect()
    }
}

const NONE: (u64, u64, u64) = (0, 0, 0);
const A_YOUNG: (u64, u64, u64) = (1, 0, 0);
const A_FULL: (u64, u64, u64) = (0, 1, 0);

/// `at_choice` are the counts when it chooses old regions, if it does.
fn g1_young(at_choice: Option<(u64, u64, u64)>) -> Vec<Row> {
    let begin = [(Edge, NONE, Some(Begin))].into_iter().chain(at_choice.map(|it| (Edge, it, Some(MixedAhead))));
    let rest =
        [(Edge, None), (Copying, Some(Traced)), (Copying, None), (Freeing, None), (Edge, Some(End)), (Edge, None)];
    begin.chain(rest.map(|(stage, point)| (stage, A_YOUNG, point))).collect()
}

fn sweep(counted: (u64, u64, u64)) -> Vec<Row> {
    vec![(Sweeping, NONE, Some(SweepBegin)), (Sweeping, counted, Some(SweepEnd)), (Sweeping, counted, None)]
}

fn full(prologue: [Row; 2]) -> Vec<Row> {
    let marking = [(Marking, Some(Traced)), (Marking, None), (Compacting, Some(MarkingReturns))];
    let rest = marking.into_iter().chain([Some(Forwarded), Some(End), None].map(|point| (Compacting, point)));
    prologue.into_iter().chain(rest.map(|(stage, point)| (stage, A_FULL, point))).collect()
}

fn recordings() -> [(&'static str, Recording); 3] {
    let g1 = |counts_sweeps, at_choice, sweeps: [_; 2], at_full_ahead| {
        let (young, mixed, [remark, cleanup]) = (g1_young(None), g1_young(Some(at_choice)), sweeps.map(sweep));
        let full = full([(Compacting, NONE, Some(Begin)), (Compacting, at_full_ahead, Some(FullAhead))]);
        let (young, mixed) = ((Kind::Young, &young[..]), (Kind::Young, &mixed[..]));
        let collections = [
            young,
            (Kind::Sweep, &remark),
            young,
            (Kind::Sweep, &cleanup),
            young,
            mixed,
            young,
            (Kind::Full, &full),
            young,
        ];
        Recording::of(Family::G1, counts_sweeps, &collections)
    };
    let young = [Some(Begin), Some(Traced), None, Some(End), None].map(|point| (Copying, A_YOUNG, point));
    let full = full([(Compacting, A_FULL, Some(FullAhead)), (Compacting, A_FULL, Some(Begin))]);
    let serial = [(Kind::Young, &young[..]), (Kind::Young, &young), (Kind::Full, &full), (Kind::Young, &young)];
    [
        ("G1, JDK 17 and 21", g1(true, A_YOUNG, [(0, 0, 1); 2], A_FULL)),
        ("G1, JDK 25, -XX:-UsePerfData", g1(false, NONE, [A_YOUNG, NONE], NONE)),
        ("Serial, JDK 25", Recording::of(Family::Serial, false, &serial)),
    ]
}

/// Does what the engine does for one held object, which stays in its generation.
struct Engine<'a> {
    recording: &'a Recording,
    cycle: Cycle,
    generation: Generation,
    armed: Vec<Point>,
    /// True while a request waits for the collection to end.
    waits: bool,
    is_condemned: bool,
    is_lost: bool,
    /// The moments at which the object's fate was read.
    decided: Vec<usize>,
}

impl<'a> Engine<'a> {
    /// Attaches at `start`. None if the heap cannot be parsed there, so that nothing can be held.
    fn attach(recording: &'a Recording, generation: Generation, start: usize) -> Option<Self> {
        let (cycle, armed, waits, is_condemned, is_lost, decided) = Default::default();
        let mut engine = Self { recording, cycle, generation, armed, waits, is_condemned, is_lost, decided };
        engine.observe(start, None);
        engine.arm();
        (!matches!(engine.cycle.parsability, Parsability::Unparsable(_))).then_some(Self { is_lost: false, ..engine })
    }

    fn observe(&mut self, index: usize, hit: Option<Point>) -> Observation {
        let Moment { stage, counts, kind, is_mixed, .. } = self.recording.moments[index];
        let collection_set = || Ok(CollectionSet { ranges: Vec::new(), has_old: is_mixed });
        let jvm = Reading {
            family: self.recording.family,
            counts,
            counts_full_early: false,
            collection_set: &collection_set,
        };
        let observation = match hit {
            Some(point @ (FullAhead | MixedAhead)) => self.cycle.at_breakpoint(&jvm, point, None),
            Some(point) => self.cycle.at_breakpoint(&jvm, point, Some(kind)),
            None => self.cycle.in_pause(&jvm, Some(stage)),
        };
        let observation = observation.unwrap();
        for step in &observation.steps {
            let is_unknowable = self.is_condemned && matches!(self.cycle.evidence, Evidence::Same(Fate::Unknowable));
            match step {
                Step::Condemn(generations) => self.is_condemned |= generations.contains(self.generation),
                Step::Decide => self.is_lost |= is_unknowable,
                Step::Missed(generations, _) => {
                    self.is_lost |= self.is_condemned || generations.contains(self.generation)
                }
                Step::Reclaim => {
                    // By its end a full collection has given every fate, and asks for none.
                    self.is_lost |= is_unknowable && kind != Kind::Full;
                    self.decided.extend(std::mem::take(&mut self.is_condemned).then_some(index));
                }
            }
        }
        self.waits &= observation.phase != Phase::Mutating;
        observation
    }

    fn arm(&mut self) {
        let interest = Interest { held: Generations::only(self.generation), phases: self.waits };
        self.armed = self.cycle.points(interest, true);
        assert!(self.armed.len() <= 4, "a thread has room for four: {:?}", self.armed);
        self.cycle.set_armed(interest, self.armed.contains(&FullAhead));
    }

    /// Gives the number of breakpoints that were hit.
    fn run(&mut self, moments: std::ops::Range<usize>) -> usize {
        let hit = |&index: &usize| {
            let point = self.recording.moments[index].point.filter(|point| self.armed.contains(point));
            point.map(|point| (self.observe(index, Some(point)), self.arm())).is_some()
        };
        moments.filter(hit).count()
    }
}

/// Calls `check` with an engine for each recording, generation and moment of attaching, and each later moment.
fn for_each_pair_of_moments(mut check: impl FnMut(Engine, usize, usize, &str)) {
    for (name, recording) in recordings() {
        let count = recording.moments.len();
        for (start, later) in (0..count).flat_map(|start| (start..count).map(move |later| (start, later))) {
            for generation in [YOUNG, OLD] {
                let case =
                    format!("{name}: {generation:?} held from {start}, then {:?} at {later}", recording.moments[later]);
                Engine::attach(&recording, generation, start).into_iter().for_each(|it| check(it, start, later, &case));
            }
        }
    }
}

#[test]
fn no_pause_loses_an_object_or_hides_a_collection() {
    for waits in [false, true] {
        for_each_pair_of_moments(|mut engine, start, pause, case| {
            let count = engine.recording.moments.len();
            engine.run(start..pause);
            engine.waits = waits;
            engine.observe(pause, None);
            engine.arm();
            engine.run(pause..count - 1);
            assert_eq!(engine.observe(count - 1, None).phase, Phase::Mutating, "{case}");
            assert!(!engine.is_lost && !engine.is_condemned, "{case}");
            let decisions = engine.recording.decisions(engine.generation, start);
            assert!(decisions.iter().all(|index| engine.decided.contains(index)), "{case}: {:?}", engine.decided);
        });
    }
}

#[test]
fn a_collection_that_goes_by_with_nothing_armed_is_never_overlooked() {
    for_each_pair_of_moments(|mut engine, start, end, case| {
        // The engine itself gives up what is condemned when it disarms.
        let was_condemned = engine.is_condemned;
        engine.cycle.set_armed(Interest::default(), false);
        engine.observe(end, None);
        let is_counted = |&index: &usize| {
            engine.recording.moments[index].counts != engine.recording.moments[index - 2].counts
                || engine.recording.moments[index].kind != Kind::Sweep
        };
        let has_gone_by =
            engine.recording.decisions(engine.generation, start).iter().any(|it| *it < end && is_counted(it));
        assert!(!has_gone_by || engine.is_lost || was_condemned, "{case}");
    });
}

#[test]
fn old_objects_cost_a_young_collection_no_stop_and_young_ones_cost_it_one() {
    for (name, recording) in recordings() {
        let first_collection = 0..recording.moments.iter().skip(1).position(|moment| moment.stage == Idle).unwrap() + 1;
        let stops = |generation| Engine::attach(&recording, generation, 0).unwrap().run(first_collection.clone());
        assert_eq!([stops(OLD), stops(YOUNG)], [0, 1], "{name}");
    }
}

#[test]
fn a_young_collection_that_serial_counts_and_declines_loses_nothing() {
    let is_missed = |declined| {
        let (mut cycle, collection_set) = (Cycle::default(), || Ok(CollectionSet::default()));
        let jvm = |counts| Reading {
            family: Family::Serial,
            counts,
            counts_full_early: false,
            collection_set: &collection_set,
        };
        cycle.in_pause(&jvm(Counts::default()), Some(Idle)).unwrap();
        cycle.set_armed(Interest { held: Generations::only(YOUNG), phases: false }, false);
        let counts = Counts { young: 1, full: 1, sweeps: None, declined };
        let steps = cycle.at_breakpoint(&jvm(counts), Traced, Some(Kind::Full)).unwrap().steps;
        steps.iter().any(|step| matches!(step, Step::Missed(..)))
    };
    assert_eq!([is_missed(true), is_missed(false)], [false, true]);
}
