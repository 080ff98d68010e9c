//! Where the collector is in its cycle, which steps are due, and where to stop next. It reads no memory itself.
//!
//! A young collection takes one stop, when it has traced: every survivor is forwarded, and nothing is wiped yet. A full
//! one gives deaths there, new addresses at a second stop, and is over at a third.

use tospace_heap::{Fate, Generations, Interest, Observation, Step};
use tospace_protocol::Phase;

use super::breakpoints::{Kind, Point};
use super::fates::Evidence;
use crate::Result;
use crate::collectors::{CollectionSet, Counts, Family, HUMONGOUS, OLD, YOUNG};
use crate::view::{Parsability, Progress};
use crate::vm::releases::GcStage;

pub const MOVING: &str = "a full collection is moving the objects";
const FREEING: &str = "a young collection is freeing the spaces that it has evacuated";
const SWEEPING: &str = "G1 is finishing a concurrent cycle";
const UNKNOWN_STAGE: &str = "a collection is under way, and this JVM does not show how far it has come";

/// What was read from the JVM at a breakpoint or in a pause.
pub struct Reading<'a> {
    pub family: Family,
    pub counts: Counts,
    /// True if a full collection of G1 is in `counts` before it begins.
    pub counts_full_early: bool,
    /// Called only while a young collection copies.
    pub collection_set: &'a dyn Fn() -> Result<CollectionSet>,
}

/// A collection whose references have been condemned, and not yet reclaimed.
#[derive(Clone, Copy, Debug)]
struct Open {
    kind: Kind,
    /// The last of its breakpoints that was hit; none if a pause found it under way.
    reached: Option<Point>,
}

#[derive(Clone, Copy, Debug)]
struct Hit {
    point: Point,
    counts: Counts,
    /// True if the collection that begins here is not in `counts` yet.
    is_uncounted: bool,
}

pub struct Cycle {
    pub phase: Phase,
    pub parsability: Parsability,
    /// True if the last observation was a pause that found the VM thread outside any collection.
    pub is_idle: bool,
    /// What gives the fates that the last observation's steps ask for.
    pub evidence: Evidence,
    /// What the armed breakpoints serve.
    armed: Interest,
    /// True if they let a young collection go by, unless it takes in old regions.
    skips_young: bool,
    /// The collections that have been followed, skipped, or reported as missed.
    accounted: Counts,
    open: Option<Open>,
    /// The collection set that a pause last found being evacuated, if breakpoints have been armed ever since.
    evacuating: Option<CollectionSet>,
    last_hit: Option<Hit>,
    /// True if a collection may have passed its first breakpoint, and has not been opened.
    is_imminent: bool,
}

impl Default for Cycle {
    fn default() -> Self {
        Self {
            phase: Phase::Starting,
            parsability: Parsability::Normal,
            is_idle: false,
            evidence: Evidence::Same(Fate::Undecided),
            armed: Interest::default(),
            skips_young: false,
            accounted: Counts::default(),
            open: None,
            evacuating: None,
            last_hit: None,
            is_imminent: false,
        }
    }
}

impl Cycle {
    /// Where to stop next. `announces_old` says that a breakpoint can be put ahead of every collection of old objects.
    pub fn points(&self, Interest { held, phases }: Interest, announces_old: bool) -> Vec<Point> {
        use Point::*;
        match self.open {
            Some(Open { kind: Kind::Sweep, .. }) => vec![SweepEnd],
            Some(Open { reached: Some(Forwarded), .. }) => vec![End],
            Some(Open { reached: Some(Traced), .. }) => vec![Forwarded, End],
            Some(Open { kind: Kind::Young, reached: None }) if phases => vec![Begin, Traced, End],
            Some(Open { kind: Kind::Full, reached: None }) => vec![MarkingReturns, End],
            Some(_) => vec![Traced, End],
            None => {
                let every_collection = held != Generations::only(OLD) || !announces_old;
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

    /// `skips_young` says that [`Point::FullAhead`] is among the breakpoints that are now armed.
    pub fn set_armed(&mut self, interest: Interest, skips_young: bool) {
        (self.armed, self.skips_young) = (interest, skips_young);
        if !self.is_armed() {
            self.evacuating = None;
        }
    }

    pub fn is_armed(&self) -> bool {
        self.armed != Interest::default()
    }

    /// The state as last worked out, with `steps` due.
    pub fn observation(&self, counts: Counts, steps: Vec<Step>) -> Observation {
        let is_uncounted = self.last_hit.is_some_and(|hit| hit.is_uncounted && hit.counts == counts);
        let started = counts.young + counts.full + counts.sweeps.unwrap_or(0) + u64::from(is_uncounted);
        let completed = started.saturating_sub((self.phase != Phase::Mutating).into());
        Observation { phase: self.phase, started, completed, steps }
    }

    /// `kind` is none at the points ahead of a collection.
    pub fn at_breakpoint(&mut self, jvm: &Reading, point: Point, kind: Option<Kind>) -> Result<Observation> {
        let (mut steps, counts) = (Vec::new(), jvm.counts);
        (self.evidence, self.is_imminent, self.is_idle) = (Evidence::Same(Fate::Undecided), kind.is_none(), false);
        let Some(kind) = kind else {
            self.account(jvm, &[if point == Point::FullAhead { Kind::Full } else { Kind::Young }], &mut steps);
            self.phase = Phase::Analyzing;
            return Ok(self.observation(counts, steps));
        };
        let point = if point == Point::MarkingReturns { Point::Traced } else { point };
        let is_uncounted = match point {
            Point::Begin => jvm.family == Family::G1 && !(kind == Kind::Full && jvm.counts_full_early),
            Point::SweepBegin => counts.sweeps.is_some(),
            _ => false,
        };
        self.last_hit = Some(Hit { point, counts, is_uncounted });
        let mut under_way = Vec::from_iter(self.open.map(|open| open.kind));
        under_way.extend((point != Point::End).then_some(kind));
        self.account(jvm, &under_way, &mut steps);
        let reached = match self.open {
            Some(open) if open.kind == kind && point != Point::Begin => open.reached,
            // A young collection that a pause found may have been declined or over already, and has then done nothing.
            Some(Open { kind: Kind::Young, reached: None }) | None => None,
            Some(_) => {
                self.miss(Generations::ALL, &mut steps);
                None
            }
        };
        (self.phase, self.parsability) = match (point, kind) {
            (Point::Begin | Point::SweepBegin, _) => {
                self.begin(kind, Some(point), &mut steps);
                let parsability = if kind == Kind::Young { Parsability::Copying } else { Parsability::Marking };
                (Phase::Analyzing, parsability(Progress::Begun))
            }
            (Point::Traced, Kind::Young) => {
                let set = self.condemn_collection_set(jvm, &mut steps)?;
                // The survivor spaces are yet to be swapped.
                let counts = Counts { declined: !counts.declined, ..counts };
                self.reclaim(Evidence::Copied { set, complete: true }, counts, &mut steps);
                (Phase::Reclaiming, Parsability::Copying(Progress::Decided))
            }
            (Point::Traced, _) => {
                self.begin(kind, Some(point), &mut steps);
                self.decide(Evidence::Marked, &mut steps);
                (Phase::Reclaiming, Parsability::Marking(Progress::Decided))
            }
            (Point::Forwarded, _) => {
                self.begin(kind, Some(point), &mut steps);
                let knows_deaths = reached == Some(Point::Traced);
                self.decide(
                    if knows_deaths { Evidence::Forwarded } else { Evidence::Same(Fate::Unknowable) },
                    &mut steps,
                );
                (Phase::Reclaiming, Parsability::Unparsable(MOVING))
            }
            _ => {
                self.end(jvm, reached, &mut steps);
                (Phase::Mutating, Parsability::Normal)
            }
        };
        Ok(self.observation(counts, steps))
    }

    fn end(&mut self, jvm: &Reading, reached: Option<Point>, steps: &mut Vec<Step>) {
        let is_g1 = jvm.family == Family::G1;
        let evidence = match (self.open.map(|open| open.kind), reached, self.evacuating.take()) {
            (_, Some(Point::SweepBegin), _) => Evidence::Swept,
            // G1 skips the moving when there is nothing to move.
            (_, Some(Point::Traced), _) if is_g1 => Evidence::Same(Fate::Stays),
            // `Traced` was armed and not hit, so it had gone by when the pause read the forwarding words.
            (Some(Kind::Young), None, Some(set)) => {
                steps.extend(is_g1.then_some(Step::Condemn(Generations::only(HUMONGOUS))));
                Evidence::Evacuated(set)
            }
            (Some(_), ..) => Evidence::Same(Fate::Unknowable),
            // Humongous objects are freed after the tracing.
            (None, ..) if is_g1 => {
                steps.push(Step::Condemn(Generations::only(HUMONGOUS)));
                Evidence::Swept
            }
            (None, ..) => return,
        };
        self.reclaim(evidence, jvm.counts, steps);
    }

    /// `stage` is none in a collection whose progress the JVM does not show.
    pub fn in_pause(&mut self, jvm: &Reading, stage: Option<GcStage>) -> Result<Observation> {
        let (mut steps, counts, is_collecting) = (Vec::new(), jvm.counts, stage != Some(GcStage::Idle));
        // A collection that the last observation found may be accounted for already, so its count shows no miss.
        let has_gone_on = self.open.map_or(self.is_imminent, |_| !is_collecting || counts != self.accounted);
        if has_gone_on && !self.is_armed() {
            self.miss(Generations::ALL, &mut steps);
        }
        let under_way = match self.open {
            // An armed breakpoint is still ahead of whatever has begun. The young one that a pause found may be over.
            None | Some(Open { kind: Kind::Young, reached: None }) if is_collecting && self.is_armed() => {
                vec![Kind::Young, Kind::Full, Kind::Sweep]
            }
            open => Vec::from_iter(open.map(|open| open.kind)),
        };
        self.account(jvm, &under_way, &mut steps);
        (self.evidence, self.is_imminent) = (Evidence::Same(Fate::Undecided), is_collecting);
        self.is_idle = !is_collecting;
        if !is_collecting {
            match self.open {
                Some(Open { kind: Kind::Young, reached: None }) if self.is_armed() => {
                    self.reclaim(Evidence::Same(Fate::Stays), counts, &mut steps);
                }
                Some(_) => self.miss(Generations::ALL, &mut steps),
                None => {}
            }
            (self.phase, self.parsability) = (Phase::Mutating, Parsability::Normal);
            return Ok(self.observation(counts, steps));
        }
        let same_count = |hit: &Hit| Counts { declined: counts.declined, ..hit.counts } == counts;
        let passed = self.open.map_or(self.last_hit.filter(same_count).map(|hit| hit.point), |open| open.reached);
        (self.phase, self.parsability) = match (stage, passed) {
            (Some(GcStage::Sweeping), Some(Point::SweepEnd)) => (Phase::Mutating, Parsability::Normal),
            (Some(GcStage::Sweeping), _) => (Phase::Analyzing, Parsability::Unparsable(SWEEPING)),
            (Some(GcStage::Edge), Some(Point::Begin)) => (Phase::Analyzing, Parsability::Normal),
            (Some(GcStage::Edge), _) if self.open.is_some() => (self.phase, Parsability::Unparsable(UNKNOWN_STAGE)),
            (Some(GcStage::Edge | GcStage::Idle), _) | (_, Some(Point::End)) => (Phase::Mutating, Parsability::Normal),
            (Some(GcStage::Freeing), _) | (Some(GcStage::Copying), Some(Point::Traced)) => {
                (Phase::Reclaiming, Parsability::Unparsable(FREEING))
            }
            (Some(GcStage::Copying), _) => {
                let set = self.condemn_collection_set(jvm, &mut steps)?;
                self.evacuating = Some(set.clone());
                self.decide(Evidence::Copied { set, complete: false }, &mut steps);
                (Phase::Analyzing, Parsability::Copying(Progress::Midway))
            }
            (Some(GcStage::Marking), _) if self.open.is_none_or(|open| open.reached != Some(Point::Traced)) => {
                self.begin(Kind::Full, self.open.and_then(|open| open.reached), &mut steps);
                (Phase::Analyzing, Parsability::Marking(Progress::Midway))
            }
            (Some(GcStage::Compacting), Some(Point::Begin)) => (Phase::Analyzing, Parsability::Unparsable(MOVING)),
            (Some(GcStage::Marking | GcStage::Compacting), _) => (Phase::Reclaiming, Parsability::Unparsable(MOVING)),
            (None, _) => (Phase::Analyzing, Parsability::Unparsable(UNKNOWN_STAGE)),
        };
        Ok(self.observation(counts, steps))
    }

    /// Reports the collections that went by unseen. One of each kind in `under_way` may be counted and not followed yet.
    fn account(&mut self, jvm: &Reading, under_way: &[Kind], steps: &mut Vec<Step>) {
        let (counts, before, has) = (jvm.counts, self.accounted, |kind| under_way.contains(&kind));
        let excess = |now: u64, before: u64, is_under_way: bool| now.saturating_sub(before + u64::from(is_under_way));
        let young = excess(counts.young, before.young, has(Kind::Young) || has(Kind::Sweep) && counts.sweeps.is_none());
        let was_declined = young == 1 && counts.declined != before.declined && !has(Kind::Young);
        let others = excess(counts.full, before.full, has(Kind::Full))
            + excess(counts.sweeps.unwrap_or(0), before.sweeps.unwrap_or(0), has(Kind::Sweep));
        match (others, young) {
            (0, 0) => {}
            (0, _) if was_declined => {}
            (0, _) if jvm.family != Family::G1 || self.skips_young => {
                self.miss(Generations::only(YOUNG).with(HUMONGOUS), steps);
            }
            _ => self.miss(Generations::ALL, steps),
        }
        if !self.is_armed() || others + young > 0 {
            self.accounted = counts;
        } else if self.skips_young {
            // The last young collection, too, has either spared the old objects or is yet to hit a breakpoint. That
            // could not be told once other breakpoints are armed.
            self.accounted = Counts { young: counts.young, declined: counts.declined, ..before };
        }
    }

    fn miss(&mut self, generations: Generations, steps: &mut Vec<Step>) {
        steps.push(Step::Missed(generations, "a collection of the JVM went by without stopping".into()));
        (self.open, self.evacuating) = (None, None);
    }

    fn begin(&mut self, kind: Kind, reached: Option<Point>, steps: &mut Vec<Step>) {
        steps.push(Step::Condemn(if kind == Kind::Young { Generations::only(YOUNG) } else { Generations::ALL }));
        self.open = Some(Open { kind, reached });
    }

    /// Condemns what a young collection has taken in so far.
    fn condemn_collection_set(&mut self, jvm: &Reading, steps: &mut Vec<Step>) -> Result<CollectionSet> {
        self.begin(Kind::Young, self.open.and_then(|open| open.reached), steps);
        let set = (jvm.collection_set)()?;
        steps.extend(set.has_old.then_some(Step::Condemn(Generations::only(OLD))));
        Ok(set)
    }

    fn decide(&mut self, evidence: Evidence, steps: &mut Vec<Step>) {
        steps.push(Step::Decide);
        self.evidence = evidence;
    }

    fn reclaim(&mut self, evidence: Evidence, counts: Counts, steps: &mut Vec<Step>) {
        steps.push(Step::Reclaim);
        (self.evidence, self.accounted, self.open, self.evacuating) = (evidence, counts, None, None);
    }
}
