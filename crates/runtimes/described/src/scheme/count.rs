//! How many collections have passed their reclaim stop, and whether one passed it unseen.

use std::ops::RangeInclusive;

use crate::areas::Stage;

/// The VM's counter rises at some point of each collection, so in some stages it leaves a doubt of one.
#[derive(Debug, Default)]
pub(crate) struct CollectionCount {
    /// In the counter's terms. `None` before the first look.
    passed: Option<u64>,
    /// Collections that reached the reclaim stop, and that the counter leaves out.
    uncounted: u64,
    /// True if `passed` was picked from two values, with no stop to tell which.
    guessed: bool,
}

impl CollectionCount {
    pub fn passed(&self) -> u64 {
        self.passed.unwrap_or(0).saturating_add(self.uncounted)
    }

    /// For a VM with no counter: a collection has passed.
    pub fn add_one(&mut self) {
        self.uncounted += 1;
    }

    /// What `counter` allows, not counting a reclaim stop that is being taken.
    fn allowed(counter: u64, counts_early: bool, stage: Stage) -> RangeInclusive<u64> {
        match stage {
            Stage::Opening | Stage::Analyzing | Stage::Traced if counts_early => counter.saturating_sub(1)..=counter,
            Stage::Reclaiming => counter..=counter.saturating_add(1),
            _ => counter..=counter,
        }
    }

    /// Takes in an observation in `stage`, which follows one in `before`, with the reclaim stop `armed` in between or
    /// not. True if a collection passed that stop unseen.
    pub fn advance(&mut self, counter: u64, counts_early: bool, [before, stage]: [Stage; 2], armed: bool) -> bool {
        let (low, high) = Self::allowed(counter, counts_early, stage).into_inner();
        // Most of each stage comes after an early counter has risen, and before a late one has.
        let guess = if stage == Stage::Reclaiming && !counts_early { high } else { low };
        let was_open = matches!(before, Stage::Opening | Stage::Analyzing);
        let skipped_stop = stage == Stage::Reclaiming && !matches!(before, Stage::Traced | Stage::Reclaiming);
        // A guess may be one too low, which is no miss unless an analysis has ended with no verdict.
        let excused = self.guessed && (!was_open || matches!(stage, Stage::Analyzing | Stage::Traced));
        let (passed, missed) = match self.passed {
            None => (guess, false),
            Some(known) if skipped_stop => (known.saturating_add(1).clamp(guess, high), known < high),
            Some(known) if known < low => (guess, !excused || known + 1 < low),
            Some(known) if known > high => {
                self.uncounted = self.uncounted.saturating_add(known - high - u64::from(self.guessed));
                (high, false)
            }
            Some(known) => (known, false),
        };
        self.guessed = low < high && (self.guessed || !armed || self.passed != Some(passed));
        self.passed = Some(passed.saturating_add((stage == Stage::Traced).into()));
        missed
    }
}
