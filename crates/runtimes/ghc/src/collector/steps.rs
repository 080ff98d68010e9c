//! From one reading of the collector's state to the next: the phase, the counts and the steps that are due.

use tospace_heap::{Generation, Generations, Interest, Observation, Step};
use tospace_protocol::Phase;

use crate::program::stages::Stage;

/// What one observation reads in the target.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub stage: Stage,
    pub is_hit: bool,
    /// `N`: the oldest generation of the collection under way, from [`Stage::Untouched`] on.
    pub oldest: usize,
    /// For each generation, the collections of which it was the oldest. One is counted while it reclaims.
    pub collections: Vec<u32>,
    /// `stats.gcs`, which counts a collection once it has ended.
    pub ended: u32,
}

#[derive(Default)]
pub struct Collections {
    /// As last observed. [`Stage::Traced`] gives way to [`Stage::Reclaiming`] once its breakpoint has been hit.
    pub stage: Stage,
    pub oldest: usize,
    /// For each generation, the collections whose fates were applied, or were missed. Empty at first.
    decided: Vec<u32>,
    /// The number of the last collection for which generations were condemned.
    condemned: Option<u64>,
    /// How far `stats.gcs` is behind. It starts again in the child of `forkProcess`.
    lag: u32,
}

fn through(oldest: usize) -> Generations {
    (0..=oldest.min(7) as u8).map(Generation).fold(Generations::NONE, Generations::with)
}

fn total(counts: &[u32]) -> u64 {
    counts.iter().copied().map(u64::from).sum()
}

impl Collections {
    pub fn advance(&mut self, Reading { mut stage, is_hit, oldest, mut collections, ended }: Reading) -> Observation {
        let (oldest, mut steps) = (oldest.min(collections.len() - 1), Vec::new());
        let ahead = (total(&collections) as u32).wrapping_sub(ended);
        let is_counted = match stage {
            Stage::Reclaiming => ahead.wrapping_sub(self.lag) == 1,
            Stage::Ended => true,
            _ => {
                self.lag = ahead;
                false
            }
        };
        // The thread of a hit stays at the breakpoint through the pause that follows.
        if stage == Stage::Traced && !is_hit && total(&self.decided) > total(&collections) {
            stage = Stage::Reclaiming;
        }
        collections[oldest] = collections[oldest].wrapping_add((stage == Stage::Reclaiming && !is_counted).into());
        if let Some(missed) = self.decided.iter().zip(&collections).rposition(|(decided, now)| now > decided) {
            steps.push(Step::Missed(through(missed), "a collection went by unobserved".into()));
        }
        let is_analyzing = stage.phase() == Phase::Analyzing;
        let started = total(&collections) + u64::from(is_analyzing);
        if is_analyzing && self.condemned.replace(started) != Some(started) {
            steps.push(Step::Condemn(through(oldest)));
        }
        if stage == Stage::Traced && is_hit {
            steps.push(Step::Reclaim);
            (stage, collections[oldest]) = (Stage::Reclaiming, collections[oldest].wrapping_add(1));
        } else if is_analyzing && stage != Stage::Untouched {
            steps.push(Step::Decide);
        }
        (self.stage, self.oldest, self.decided) = (stage, oldest, collections);
        let phase = stage.phase();
        Observation { phase, started, completed: started.saturating_sub((phase != Phase::Mutating).into()), steps }
    }

    /// The function at whose entry to stop next. A program collects its nursery some thousand times a second, so with only
    /// the oldest generation held it is one that a major collection alone calls.
    pub fn next_stop(&self, Interest { held, phases }: Interest) -> Option<&'static str> {
        let is_young_held = self.decided.len() < 2 || held.without(through(self.decided.len() - 2)) != held;
        Some(match self.stage.phase() {
            _ if held.is_empty() && !phases => return None,
            Phase::Analyzing => "gcStableNameTable",
            Phase::Reclaiming if phases => "stat_endGC",
            _ if phases => "collectFreshWeakPtrs",
            _ if is_young_held || self.stage == Stage::Entered => "gcStableNameTable",
            _ => "prepareUnloadCheck",
        })
    }
}
