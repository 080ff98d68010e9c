//! Following the collectors that do not move objects in one pause.
//!
//! While ZGC or Shenandoah relocates, the program runs and every question can be answered, so the engine is never in a
//! collection for long. Each stop, and each pause at which objects may have moved, is a whole collection to it: all handles
//! are condemned, and get their fates at once.

mod epsilon;
mod shenandoah;
mod z;

use std::sync::Arc;

use tospace_heap::{Breakpoint, Fate, Generation, Generations, HeapError, Moment, Observation, Step};
use tospace_protocol::Address;
use tospace_target::{Thread, ThreadId};

use crate::Result;
use crate::collectors::heap::Heap;
use crate::collectors::{self, Family};

/// All handles are in this one.
pub const WHOLE_HEAP: Generation = Generation(0);
const CONDEMN: Step = Step::Condemn(Generations::only(WHOLE_HEAP));

/// The part of a scheme that differs for these collectors.
pub trait Follower {
    /// Where to stop while objects are held. `phases` asks for a stop around all that the collector changes.
    fn breakpoints(&self, phases: bool) -> Result<Vec<Breakpoint>>;

    /// `was_armed` says that those breakpoints have been armed since the last observation.
    fn observe(&mut self, moment: &Moment<'_>, was_armed: bool) -> Result<Observation>;

    fn fates(&mut self, addresses: &[Address]) -> Result<Vec<Fate>>;

    /// These are the present addresses of held objects.
    fn note_held(&mut self, _addresses: &[Address]) -> Result<()> {
        Ok(())
    }

    fn not_at_safe_point(&self, _threads: &[Thread]) -> Result<Vec<ThreadId>> {
        Ok(Vec::new())
    }
}

/// None for the collectors that [`Cycle`](super::cycle::Cycle) follows.
pub fn for_heap(heap: &Arc<Heap>) -> Result<Option<Box<dyn Follower>>> {
    Ok(Some(match heap.family {
        Family::Epsilon => Box::new(epsilon::Epsilon(heap.clone())),
        Family::Shenandoah => Box::new(shenandoah::Cycles::new(heap)?),
        Family::Z => Box::new(z::Cycles::new(heap)?),
        _ => return Ok(None),
    }))
}

fn no_phases(heap: &Heap) -> HeapError {
    let name = collectors::name(&heap.vm);
    HeapError::Unsupported(format!(
        "{name} moves objects while the program runs, so a watchpoint would miss writes and there is no phase to stop at: \
         run the JVM with G1 for these"
    ))
}

fn missed() -> Step {
    Step::Missed(Generations::ALL, "a collection of the JVM went by without stopping".into())
}
