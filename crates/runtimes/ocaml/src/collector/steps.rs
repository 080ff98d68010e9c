//! OCaml's collections, as steps of the reference machine. Nothing here reads the target.
//!
//! There are three kinds. A minor collection promotes every young survivor. A major cycle is incremental and moves
//! nothing, so it counts as a collection that takes no time, at the moment when marking ends. A compaction follows one.

use tospace_heap::{Fate, Generation, Generations, Observation, Step};
use tospace_protocol::Phase;

use super::position::{Minor, Position, Stage};
use crate::layout::block::colour;
use crate::layout::release::Series;
use crate::program::threads::Activity;

pub const YOUNG: Generation = Generation(0);
pub const OLD: Generation = Generation(1);

/// Where the fates of the condemned are to be read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Evidence {
    #[default]
    None,
    /// A young survivor has a header of zero, and its new address in its first field.
    Promoted,
    /// The colour of the dead, and what is known of the others.
    Marked { dead: u64, others: Fate },
    /// The colour of a block that OCaml 5 has moved, which has its new address in its first field.
    Evacuated(u64),
    /// OCaml 4 slides blocks and leaves no forwarding word, so their places are worked out beforehand.
    Planned,
}

/// A breakpoint of the major heap's that a thread has hit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MajorHit {
    /// OCaml 5 has ended its marking. `dead` is the colour of what it did not mark.
    Marked {
        dead: u64,
        compacts: bool,
    },
    /// OCaml 5 has copied every block that its compaction moves, and has given them the colour `moved`.
    Evacuated {
        moved: u64,
    },
    /// OCaml 4 is about to compact.
    CompactionStart,
    /// OCaml 4 has begun to rewrite pointers.
    Sliding,
    CompactionEnd,
}

/// All that one observation reads.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub position: Position,
    pub hit: Option<MajorHit>,
    pub activity: Activity,
    /// Whether some thread is at a breakpoint at which the heap parses.
    pub is_at_breakpoint: bool,
}

/// What is known of the collections so far.
#[derive(Default)]
pub struct Collections {
    /// `None` while the runtime is starting.
    pub seen: Option<Position>,
    /// The phase of a compaction whose start was seen.
    pub compaction: Option<Phase>,
    /// The colour of the dead at the last verdict that was seen in OCaml 5, and that verdict's number.
    pub dead_colour: Option<(u64, u64)>,
    pub evidence: Evidence,
}

impl Collections {
    pub fn advance(&mut self, series: Series, reading: Reading) -> Observation {
        let Reading { position: now, activity, .. } = reading;
        let mut seen = self.seen.unwrap_or(Position { minor: Minor::default(), ..now });

        // The major heap comes first: what it missed happened before this minor collection promoted anything.
        let mut steps = self.major_steps(series.is_multicore(), &mut seen, &reading);
        let minor = seen.minor.max(now.minor);
        let mut young = minor_steps(seen.minor, minor, now.forwarding_intact);
        young.retain(|step| *step != Step::Decide || !activity.any(Activity::CHANGING_MINOR));
        let asks_fates = |steps: &[Step]| steps.iter().any(|step| matches!(step, Step::Decide | Step::Reclaim));
        if asks_fates(&steps) && !young.is_empty() {
            // The minor collection before this one had no breakpoint, because nothing young was held.
            young.clear();
            steps.insert(0, missed(YOUNG, "minor collection"));
        } else if asks_fates(&young) {
            self.evidence = Evidence::Promoted;
        }
        steps.append(&mut young);
        seen.minor = minor;
        self.seen = Some(seen);

        let phase = match (minor.stage, self.compaction) {
            (Stage::Tracing, _) => Phase::Analyzing,
            (Stage::Traced, _) => Phase::Reclaiming,
            (Stage::Ended, Some(phase)) => phase,
            _ if activity.any(Activity::COMPACTING) && !reading.is_at_breakpoint => Phase::Reclaiming,
            _ => Phase::Mutating,
        };
        let counted = minor.number.wrapping_add(seen.markings).wrapping_add(seen.compactions);
        let started = counted.wrapping_add(self.compaction.is_some().into());
        Observation { phase, started, completed: counted.wrapping_sub((minor.stage != Stage::Ended).into()), steps }
    }

    /// The steps for the major heap, which bring `seen` up to date.
    fn major_steps(&mut self, multicore: bool, seen: &mut Position, reading: &Reading) -> Vec<Step> {
        let (old, now, mut steps) = (Generations::only(OLD), &reading.position, Vec::new());
        // In OCaml 5, another domain may get to the end before the first has counted the compaction.
        let ends = self.compaction.is_some() && reading.hit == Some(MajorHit::CompactionEnd);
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
        let sweeping = !multicore && !now.colours_intact && reading.activity.any(Activity::MAJOR_SLICE);
        if now.markings > seen.markings + u64::from(sweeping) {
            if now.colours_intact && now.markings == seen.markings + 1 && steps.is_empty() {
                self.evidence = Evidence::Marked { dead: colour::WHITE, others: Fate::Stays };
                steps.extend([Step::Condemn(old), Step::Reclaim]);
            } else {
                steps.push(missed(OLD, "major collection"));
            }
            seen.markings = now.markings;
        }

        let is_compacting = self.compaction == Some(Phase::Analyzing);
        match reading.hit {
            Some(MajorHit::Marked { dead, compacts }) => {
                seen.markings += 1;
                self.dead_colour = Some((dead, seen.markings));
                self.compaction = compacts.then_some(Phase::Analyzing);
                self.evidence = Evidence::Marked { dead, others: if compacts { Fate::Undecided } else { Fate::Stays } };
                steps.extend([Step::Condemn(old), if compacts { Step::Decide } else { Step::Reclaim }]);
            }
            Some(MajorHit::CompactionStart) => {
                (self.compaction, self.evidence) = (Some(Phase::Analyzing), Evidence::Planned);
                steps.extend([Step::Condemn(old), Step::Decide]);
            }
            Some(MajorHit::Sliding) if is_compacting => self.compaction = Some(Phase::Reclaiming),
            Some(MajorHit::Evacuated { moved }) if is_compacting => {
                (self.compaction, self.evidence) = (Some(Phase::Reclaiming), Evidence::Evacuated(moved));
                steps.push(Step::Reclaim);
            }
            _ => {}
        }
        steps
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

    /// Minor collections, ended markings, whether the colours still tell the dead, compactions, and the hit.
    type Recorded = (u64, u64, bool, u64, Option<MajorHit>);

    /// What was read of OCaml 4.14 in a pause, and at each breakpoint of `Gc.minor (); Gc.compact ()`.
    const FOUR: [Recorded; 6] = [
        (0, 0, false, 0, None),
        (1, 0, false, 0, None),
        (2, 1, true, 0, None),
        (2, 2, true, 0, None),
        (2, 2, false, 0, Some(MajorHit::CompactionStart)),
        (2, 2, false, 1, Some(MajorHit::CompactionEnd)),
    ];
    /// The same of OCaml 5.3.
    const FIVE: [Recorded; 7] = [
        (0, 0, false, 0, None),
        (1, 0, false, 0, None),
        (3, 0, false, 0, Some(MajorHit::Marked { dead: 256, compacts: false })),
        (5, 1, false, 0, Some(MajorHit::Marked { dead: 0, compacts: false })),
        (7, 2, false, 0, Some(MajorHit::Marked { dead: 512, compacts: true })),
        (7, 3, false, 0, Some(MajorHit::Evacuated { moved: 0 })),
        (7, 3, false, 1, Some(MajorHit::CompactionEnd)),
    ];

    fn replay<'a>(series: Series, recorded: impl IntoIterator<Item = &'a Recorded>) -> Vec<(Observation, Evidence)> {
        let mut collections = Collections::default();
        let advance = |&(number, markings, colours_intact, compactions, hit): &Recorded| {
            let minor = Minor { number, stage: Stage::Ended };
            let position = Position { minor, forwarding_intact: number > 0, markings, colours_intact, compactions };
            let reading = Reading { position, hit, activity: Activity::NOTHING, is_at_breakpoint: false };
            (collections.advance(series, reading), collections.evidence)
        };
        recorded.into_iter().map(advance).collect()
    }

    fn misses_old(observation: &Observation) -> bool {
        observation.steps.iter().any(|step| matches!(step, Step::Missed(missed, _) if missed.contains(OLD)))
    }

    #[test]
    fn each_recorded_collection_is_reclaimed_once_by_its_own_evidence() {
        let marked = |dead| Evidence::Marked { dead, others: Fate::Stays };
        let white = marked(colour::WHITE);
        for (series, recorded, expected) in [
            (Series::V4_14, &FOUR[..], [Evidence::Promoted, white, white, Evidence::Planned]),
            (Series::V5_3, &FIVE[..], [Evidence::Promoted, marked(256), marked(0), Evidence::Evacuated(0)]),
        ] {
            let seen = replay(series, recorded);
            let reclaims = seen.iter().filter(|(observation, _)| observation.steps.contains(&Step::Reclaim));
            assert_eq!(Vec::from_iter(reclaims.map(|&(_, evidence)| evidence)), expected);
            assert!(!seen.iter().any(|(observation, _)| misses_old(observation)));
            let (last, _) = seen.last().unwrap();
            assert_eq!((last.phase, last.started), (Phase::Mutating, last.completed));
        }
    }

    #[test]
    fn leaving_out_any_breakpoint_that_decides_old_blocks_is_a_miss() {
        for (series, recorded, deciding) in [(Series::V4_14, &FOUR[..], 2..5), (Series::V5_3, &FIVE[..], 2..6)] {
            for left_out in deciding {
                let seen = replay(series, recorded[..left_out].iter().chain(&recorded[left_out + 1..]));
                assert!(seen.iter().any(|(observation, _)| misses_old(observation)), "{series:?} {left_out}");
            }
        }
    }
}
