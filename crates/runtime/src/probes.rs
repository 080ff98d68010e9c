//! A runtime's own part in `check`.

use std::sync::Arc;

use tospace_heap::HeapView;
use tospace_protocol::{Address, Error, Finding};
use tospace_target::{Thread, Tracer};

/// Provokes a launched program into showing its bugs, and names them. Probes may change the program at will.
///
/// The checker arms [`stops`](Self::stops) before the program goes on, each time. A finding ends the run.
pub trait Probes {
    /// Where any thread is to stop.
    fn stops(&self) -> Vec<Address>;

    /// A thread is held at one of the stops.
    fn hit(&mut self, subject: &mut dyn Subject, thread: &Thread) -> Result<Vec<Finding>, Error>;

    /// A thread is held at a fault. If there is no finding, it gets its signal.
    fn fault(&mut self, thread: &Thread, address: Address) -> Option<Finding>;

    /// Whether the next collection is to be verified.
    fn wants_verification(&self) -> bool;

    /// A verification of this many objects has found nothing.
    fn verified(&mut self, objects: u64);

    /// Adds the runtime's own remedy to a finding of the verifier.
    fn explain(&self, finding: &mut Finding);
}

/// The program that is being checked.
pub trait Subject {
    fn tracer(&mut self) -> &mut Tracer;

    /// Stops every thread until the hit has been dealt with.
    fn view(&mut self) -> Result<Arc<dyn HeapView>, Error>;
}
