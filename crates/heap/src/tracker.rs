//! Keeps the references in step with a runtime's collector.

use std::sync::Arc;

use tospace_protocol::{Address, Error, Phase};
use tospace_target::{Thread, Tracer, Trap, TrapKind};

use crate::references::{HandleKey, Owner, References, Sighting, Verdicts};
use crate::{Generations, HeapError, HeapScheme, HeapView, Interest, Moment, Object, Observation, Role, Step};

/// How often restless threads are let run on before a view is taken regardless, and says what it cannot parse.
const NUDGES: usize = 200;
/// How many of those may leave them where they were.
const STALLS: usize = 4;

/// Where the collector stood at the last observation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cycle {
    pub phase: Phase,
    pub started: u64,
    pub completed: u64,
}

impl Cycle {
    pub fn in_collection(self) -> bool {
        matches!(self.phase, Phase::Analyzing | Phase::Reclaiming)
    }
}

/// An object or a forwarder that was found in a still heap.
#[derive(Clone, Copy, Debug)]
pub struct Candidate {
    pub object: Object,
    pub role: Role,
    pub forwarded_to: Option<Address>,
}

/// A scheme, and the references into its heap. Whoever owns the tracer shows it every hit and every pause, and arms
/// [`traps`](Self::traps) before the target goes on.
pub struct Tracker {
    scheme: Box<dyn HeapScheme>,
    pub references: References,
    cycle: Cycle,
    /// What the armed traps serve, or why those that were last asked for are not armed.
    armed: Result<Interest, String>,
}

impl Tracker {
    pub fn new(scheme: Box<dyn HeapScheme>) -> Self {
        Self { scheme, references: References::default(), cycle: Cycle::default(), armed: Ok(Interest::default()) }
    }

    pub fn scheme(&self) -> &dyn HeapScheme {
        &*self.scheme
    }

    pub fn cycle(&self) -> Cycle {
        self.cycle
    }

    /// A thread has hit one of the traps, and is held there.
    pub fn hit(&mut self, thread: &Thread) -> Result<Cycle, HeapError> {
        self.hit_briefly(thread).inspect(|_| self.references.settle())
    }

    /// Only the part of [`hit`](Self::hit) that needs the thread held, which is enough to choose [`traps`](Self::traps).
    /// No handle is right until the rest is done: let the thread go, and then call [`References::take_changes`].
    pub fn hit_briefly(&mut self, thread: &Thread) -> Result<Cycle, HeapError> {
        let cycle = self.observe(&Moment { hit: Some(thread), threads: &[] });
        // The stop will not come again, so nothing that it should have told can be trusted.
        cycle.inspect_err(|error| self.lose_all(&format!("a stop of the collector could not be read: {error}")))
    }

    /// Every thread stands still: in a pause, after a single step, or in a core.
    pub fn still(&mut self, threads: &[Thread]) -> Result<Cycle, HeapError> {
        self.observe(&Moment { hit: None, threads }).inspect(|_| self.references.settle())
    }

    /// Lets the threads of a pause finish changing the heap's shape. Call it before [`still`](Self::still).
    pub fn calm(&mut self, tracer: &mut Tracer, threads: &mut Vec<Thread>) -> Result<(), Error> {
        let mut stalls = 0;
        for _ in 0..NUDGES {
            let restless = self.scheme.restless(threads)?;
            if restless.is_empty() || stalls == STALLS {
                break;
            }
            let mut after = tracer.nudge(&restless)?;
            if after == *threads {
                // They had no processor, or wait for a thread that is stopped, or a signal has stopped the process.
                stalls += 1;
                after = tracer.nudge(&Vec::from_iter(threads.iter().map(|thread| thread.id)))?;
            }
            *threads = after;
        }
        Ok(())
    }

    fn observe(&mut self, moment: &Moment<'_>) -> Result<Cycle, HeapError> {
        let Observation { phase, started, completed, mut steps } = self.scheme.observe(moment)?;
        for step in &mut steps {
            if let (Step::Missed(_, why), Err(refusal)) = (step, &self.armed) {
                *why += &format!(", as no stop was set: {refusal}");
            }
        }
        self.cycle = Cycle { phase, started, completed };
        self.references.begin_steps(&steps, started, &mut self.scheme);
        Ok(self.cycle)
    }

    /// Declares every reference lost.
    pub fn lose_all(&mut self, why: &str) {
        self.references.take_steps(&[Step::Missed(Generations::ALL, why.into())], self.cycle.started, &mut self.scheme);
    }

    /// What to arm now: nothing, unless an object is held or `phases` asks for every change of phase.
    pub fn traps(&mut self, phases: bool) -> Result<Vec<Trap>, HeapError> {
        let interest = Interest { held: self.references.held(), phases };
        self.armed = Ok(interest);
        self.traps_for(interest)
    }

    /// What [`traps`](Self::traps) would give, for a caller that arms nothing.
    pub fn would_trap(&mut self, phases: bool) -> Result<Vec<Trap>, HeapError> {
        let traps = self.traps_for(Interest { held: self.references.held(), phases });
        // A scheme takes the stops that it named last to be armed.
        self.traps_for(self.armed.clone().unwrap_or_default()).and(traps)
    }

    fn traps_for(&mut self, interest: Interest) -> Result<Vec<Trap>, HeapError> {
        if interest == Interest::default() {
            self.scheme.disarmed();
            return Ok(Vec::new());
        }
        self.scheme.can_follow()?;
        let stops = self.scheme.stops(interest)?.into_iter();
        Ok(stops.map(|stop| Trap { address: stop.address, thread: stop.thread, kind: TrapKind::Execute }).collect())
    }

    /// The traps could not be armed.
    pub fn disarmed(&mut self, why: &str) {
        self.armed = Err(why.into());
        self.scheme.disarmed();
    }

    /// The heap as of the last observation. `threads` are all of them.
    pub fn view(&mut self, threads: &[Thread]) -> Result<Arc<dyn HeapView>, HeapError> {
        self.scheme.view(threads)
    }

    /// The owner's handle for each candidate, which must come from the present view.
    pub fn hold(&mut self, owner: Owner, candidates: &[Candidate]) -> Result<Vec<HandleKey>, HeapError> {
        let addresses: Vec<_> = candidates.iter().map(|candidate| candidate.object.address).collect();
        let generations = self.scheme.generations_of_any(&addresses)?;
        self.references.reserve(candidates.len());
        let hold = |(&Candidate { object, role, forwarded_to }, generation)| {
            self.references.hold(owner, Sighting { object, role, forwarded_to, generation })
        };
        let keys = candidates.iter().zip(generations).map(hold).collect();
        if self.references.in_collection() {
            self.references.take_steps(&[Step::Decide], self.cycle.started, &mut self.scheme);
        }
        Ok(keys)
    }
}
