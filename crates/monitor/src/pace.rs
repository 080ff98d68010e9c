//! When work that costs the target something is next due.

use std::time::{Duration, Instant};

pub struct Pace {
    every: Duration,
    /// The time from one start to the next is at least this many times the work's own.
    factor: u32,
    /// A wait that is longer than this is cut to it, as far as this lesser factor allows.
    limit: (Duration, u32),
    last_cost: Option<Duration>,
    pub due: Instant,
}

impl Pace {
    /// It is due at once.
    pub fn new(every: Duration, factor: u32) -> Self {
        Self { every, factor, limit: (Duration::MAX, factor), last_cost: None, due: Instant::now() }
    }

    /// For a run that is too short for enough samples at the usual factor.
    pub fn at_most(self, longest: Duration, least_factor: u32) -> Self {
        Self { limit: (longest, least_factor.min(self.factor)), ..self }
    }

    /// The lesser of the last two costs counts, so that one long wait for the target leaves no long gap.
    pub fn done(&mut self, start: Instant, cost: Duration) {
        let usual = self.last_cost.replace(cost).map_or(cost, |last| last.min(cost));
        let (longest, least_factor) = self.limit;
        self.due = start + self.every.max(longest.clamp(usual * least_factor, usual * self.factor));
    }
}
