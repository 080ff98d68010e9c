//! Keeps the references in step with a runtime's collector.

use std::sync::Arc;

use tospace_protocol::{Address, Error, Phase};
use tospace_target::{Snapshot, Thread, Tracer, Trap};

use crate::references::{FateSource, FoundObject, HandleKey, Owner, References};
use crate::{
    Breakpoint, Generations, HeapError, HeapScheme, HeapView, Interest, Moment, Object, Observation, Role, Step,
};

/// How often threads are run towards a safe point before a view is taken regardless, and says what it cannot parse.
const SAFE_POINT_TRIES: usize = 200;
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

/// An object or a forwarder that was found in a view.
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
    /// Why the traps that were last asked for are not armed.
    refusal: Option<String>,
}

impl Tracker {
    pub fn new(scheme: Box<dyn HeapScheme>) -> Self {
        Self { scheme, references: References::default(), cycle: Cycle::default(), refusal: None }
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

    /// Every thread is stopped: in a pause, after a single step, or in a core.
    pub fn observe_pause(&mut self, threads: &[Thread]) -> Result<Cycle, HeapError> {
        self.observe(&Moment { hit: None, threads }).inspect(|_| self.references.settle())
    }

    /// Lets the threads of a pause finish changing the heap's shape. Call it before [`observe_pause`](Self::observe_pause).
    pub fn run_to_safe_point(&mut self, tracer: &mut Tracer, threads: &mut Vec<Thread>) -> Result<(), Error> {
        let mut stalls = 0;
        for _ in 0..SAFE_POINT_TRIES {
            let unsafe_threads = self.scheme.not_at_safe_point(threads)?;
            if unsafe_threads.is_empty() || stalls == STALLS {
                break;
            }
            let mut after = tracer.run_briefly(&unsafe_threads)?;
            if after == *threads {
                // They had no processor, or wait for a thread that is stopped, or a signal has stopped the process.
                stalls += 1;
                after = tracer.run_briefly(&Vec::from_iter(threads.iter().map(|thread| thread.id)))?;
            }
            *threads = after;
        }
        Ok(())
    }

    fn observe(&mut self, moment: &Moment<'_>) -> Result<Cycle, HeapError> {
        let Observation { phase, started, completed, mut steps } = self.scheme.observe(moment)?;
        for step in &mut steps {
            if let (Step::Missed(_, why), Some(refusal)) = (step, &self.refusal) {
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

    /// What is needed now: nothing, unless an object is held or `phases` asks for every change of phase.
    pub fn needed_traps(&self, phases: bool) -> Result<Vec<Trap>, HeapError> {
        self.breakpoints(self.interest(phases)).map(as_traps)
    }

    /// The same, for a caller that goes on to arm them, or else calls [`disarmed`](Self::disarmed).
    pub fn traps(&mut self, phases: bool) -> Result<Vec<Trap>, HeapError> {
        let interest = self.interest(phases);
        let breakpoints = self.breakpoints(interest)?;
        self.refusal = None;
        self.scheme.set_armed(interest, &breakpoints);
        Ok(as_traps(breakpoints))
    }

    fn interest(&self, phases: bool) -> Interest {
        Interest { held: self.references.held(), phases }
    }

    fn breakpoints(&self, interest: Interest) -> Result<Vec<Breakpoint>, HeapError> {
        if interest == Interest::default() {
            return Ok(Vec::new());
        }
        self.scheme.can_follow()?;
        self.scheme.breakpoints(interest)
    }

    /// The traps could not be armed.
    pub fn disarmed(&mut self, why: &str) {
        self.refusal = Some(why.into());
        self.scheme.set_armed(Interest::default(), &[]);
    }

    /// The heap in a snapshot of the moment that was last observed.
    pub fn view(&mut self, snapshot: &Arc<Snapshot>) -> Result<Arc<dyn HeapView>, HeapError> {
        self.scheme.view(snapshot)
    }

    /// The owner's handle for each candidate, which must come from the present view.
    pub fn hold(&mut self, owner: Owner, candidates: &[Candidate]) -> Result<Vec<HandleKey>, HeapError> {
        let addresses: Vec<_> = candidates.iter().map(|candidate| candidate.object.address).collect();
        let generations = self.scheme.generations_of_any(&addresses)?;
        self.references.reserve(candidates.len());
        let hold = |(&Candidate { object, role, forwarded_to }, generation)| {
            self.references.hold(owner, FoundObject { object, role, forwarded_to, generation })
        };
        let keys = candidates.iter().zip(generations).map(hold).collect();
        if self.references.in_collection() {
            self.references.take_steps(&[Step::Decide], self.cycle.started, &mut self.scheme);
        }
        Ok(keys)
    }
}

fn as_traps(breakpoints: Vec<Breakpoint>) -> Vec<Trap> {
    breakpoints.into_iter().map(Trap::from).collect()
}
