//! A runtime's own part in `check`.

use std::sync::Arc;

use tospace_heap::HeapView;
use tospace_protocol::{Address, Error, Finding, Stub};
use tospace_target::{Thread, Tracer};

/// Provokes a launched program into showing its bugs, and names them. Probes may change the program at will.
///
/// The checker arms [`stops`](Self::stops) before the program goes on, each time. The program goes on after a finding
/// too, so the probes undo what their provocation did to it, as far as they can. They may give one finding many times.
pub trait Probes {
    /// The program is the child of a fork, and other probes have been at work in its parent.
    fn after_fork(&mut self, subject: &mut dyn Subject) -> Result<(), Error>;

    /// Where any thread is to stop.
    fn stops(&self) -> Vec<Address>;

    /// A thread is held at one of the stops.
    fn hit(&mut self, subject: &mut dyn Subject, thread: &Thread) -> Result<Vec<Finding>, Error>;

    /// A thread is held at a fault. If there is a finding the instruction runs again, and otherwise it gets its signal.
    fn fault(&mut self, subject: &mut dyn Subject, thread: &Thread, address: Address)
    -> Result<Option<Finding>, Error>;

    /// Whether the heap is to be verified where the next collection begins, or where the one under way ends.
    fn wants_verification(&self) -> bool;

    /// This many objects have been verified.
    fn verified(&mut self, objects: u64);

    /// Adds the runtime's own remedy to a finding of the verifier.
    fn explain(&self, finding: &mut Finding);

    /// Every stub that was found, called or not. The program may have ended.
    fn stubs(&self) -> Vec<Stub>;

    /// The program is to run on alone. It is paused, and `thread` is one of its threads.
    fn withdraw(&mut self, tracer: &mut Tracer, thread: &Thread) -> Result<(), Error>;
}

/// The program that is being checked.
pub trait Subject {
    fn tracer(&mut self) -> &mut Tracer;

    /// Stops every thread until the hit has been dealt with. A thread that is not at a safe point is run to one first.
    fn view(&mut self) -> Result<Arc<dyn HeapView>, Error>;
}
