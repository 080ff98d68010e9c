//! Epsilon neither moves nor frees an object, so handles need no stop.

use std::sync::Arc;

use tospace_heap::{Breakpoint, Fate, Moment, Observation};
use tospace_protocol::{Address, Phase};
use tospace_target::{Thread, ThreadId};

use super::Follower;
use crate::collectors::heap::Heap;
use crate::{Result, threads};

pub struct Epsilon(pub Arc<Heap>);

impl Follower for Epsilon {
    fn breakpoints(&self, _phases: bool) -> Result<Vec<Breakpoint>> {
        Ok(Vec::new())
    }

    fn observe(&mut self, _moment: &Moment<'_>, _was_armed: bool) -> Result<Observation> {
        Ok(Observation { phase: Phase::Mutating, ..Observation::default() })
    }

    fn fates(&mut self, addresses: &[Address]) -> Result<Vec<Fate>> {
        Ok(vec![Fate::Stays; addresses.len()])
    }

    fn not_at_safe_point(&self, threads: &[Thread]) -> Result<Vec<ThreadId>> {
        threads::allocating(&self.0, threads)
    }
}
