//! What a runtime says about its collections.

use std::sync::Arc;

use tospace_protocol::{Address, Phase};
use tospace_target::{Snapshot, Thread, ThreadId, Trap, TrapKind};

use crate::{HeapError, HeapView};

/// The facts of one runtime's collector. It holds no bookkeeping of handles.
///
/// The engine thread calls it. At every hit of a breakpoint and at the start of every pause it calls [`observe`], takes the
/// steps that are due (which calls [`fates`] and [`generations`]), and arms what [`breakpoints`] now names. While nothing is
/// armed, collections go by unseen, so `observe` must work out the phase from the target alone.
///
/// [`observe`]: HeapScheme::observe
/// [`fates`]: HeapScheme::fates
/// [`generations`]: HeapScheme::generations
/// [`breakpoints`]: HeapScheme::breakpoints
pub trait HeapScheme {
    fn identity(&self) -> Identity;

    /// Whether collections can be followed here; if not, why.
    fn can_follow(&self) -> Result<(), HeapError>;

    /// Where to stop next, given what has been observed so far. A thread has room for four breakpoints and watchpoints in
    /// all, so name as few as will do, and none for a collection that cannot touch `interest`.
    ///
    /// While the phase is `starting`, these are the places at which the heap has just come to exist.
    fn breakpoints(&self, interest: Interest) -> Result<Vec<Breakpoint>, HeapError>;

    /// From now on these are armed, as [`breakpoints`](HeapScheme::breakpoints) named them for `interest`. With the
    /// default interest, none is.
    fn set_armed(&mut self, _interest: Interest, _breakpoints: &[Breakpoint]) {}

    /// Reads where the collector is, and names the steps that have fallen due since the last observation.
    fn observe(&mut self, moment: &Moment<'_>) -> Result<Observation, HeapError>;

    /// The count of collections, read while the program runs. `None` if one is under way, or if a [`view`] needs the
    /// threads' registers for its spaces. Otherwise a view of the running program, with no threads, must give right
    /// spaces, descriptors and type names as long as this count stays the same.
    ///
    /// [`view`]: HeapScheme::view
    fn count_while_running(&self) -> Option<u64> {
        None
    }

    /// The fate of each condemned address, as of the last observation. `addresses` is sorted.
    fn fates(&mut self, addresses: &[Address]) -> Result<Vec<Fate>, HeapError>;

    /// The generation that holds each live address once the collection under way, if any, has ended.
    /// If in doubt, name the one that is condemned more often. `addresses` is sorted.
    fn generations(&mut self, addresses: &[Address]) -> Result<Vec<Generation>, HeapError>;

    /// Threads that are not at a safe point: they were stopped in the middle of changing the heap's shape, such as
    /// taking a new allocation buffer. The engine lets them run briefly, a bounded number of times, before it asks for a view.
    fn not_at_safe_point(&mut self, _threads: &[Thread]) -> Result<Vec<ThreadId>, HeapError> {
        Ok(Vec::new())
    }

    /// In a collection: the threads that only wait for its end, sorted. The engine keeps them stopped while
    /// it lets the collection finish, so that they cannot start the next one before it looks again.
    fn waiting(&self, _threads: &[Thread]) -> Result<Vec<ThreadId>, HeapError> {
        Ok(Vec::new())
    }

    /// Where heaps are collected independently, each by its own thread: the place at which each collection under way has
    /// ended, and the program has yet to go on. While a request waits, the engine stops each thread there. The
    /// [`waiting`](HeapScheme::waiting) threads are then those of the other heaps, which would have run on.
    fn collection_ends(&self) -> Vec<Breakpoint> {
        Vec::new()
    }

    /// The heap in a snapshot of the moment that was last observed. It is called before the target resumes, and what it
    /// gives reads the snapshot alone. One is made for every pause, so it should leave costly work until it is asked.
    fn view(&mut self, snapshot: &Arc<Snapshot>) -> Result<Arc<dyn HeapView>, HeapError>;
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub runtime: String,
    pub version: String,
    pub collector: String,
}

/// Spaces that are condemned together, and so share a pair of reference maps. Numbered from 0 to 7.
///
/// Both halves of a semispace are one generation. A space that never moves is one that is never condemned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Generation(pub u8);

/// A set of generations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Generations(u8);

impl Generations {
    pub const NONE: Self = Self(0);
    pub const ALL: Self = Self(u8::MAX);

    pub const fn only(generation: Generation) -> Self {
        Self::NONE.with(generation)
    }

    pub const fn with(self, generation: Generation) -> Self {
        Self(self.0 | 1 << generation.0)
    }

    pub const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    pub const fn contains(self, generation: Generation) -> bool {
        self.0 & 1 << generation.0 != 0
    }

    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = Generation> {
        (0..8).map(Generation).filter(move |&generation| self.contains(generation))
    }
}

/// What the engine needs to see.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Interest {
    /// Generations with references in them. Breakpoints that only serve to decide fates are enough for these.
    pub held: Generations,
    /// Every change of phase, in every collection: for `target.stopAt`, watchpoints and `check`. The breakpoint that enters
    /// `analyzing` must come before the collector changes an object, and the one that enters `mutating` after the last.
    pub phases: bool,
}

/// An instruction at which to stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Breakpoint {
    pub address: Address,
    /// The one thread that can get there; `None` for any, those that start later included.
    pub thread: Option<ThreadId>,
}

impl From<Breakpoint> for Trap {
    fn from(Breakpoint { address, thread }: Breakpoint) -> Self {
        Self { address, thread, kind: TrapKind::Execute }
    }
}

/// The occasion of an observation.
#[derive(Clone, Copy, Debug)]
pub struct Moment<'a> {
    /// The thread that has just hit a breakpoint; its pc is that one's address. Each hit is shown once.
    /// A thread that a pause finds at a breakpoint's address has not hit it yet, and will when it goes on.
    pub hit: Option<&'a Thread>,
    /// Every thread, in a pause or a core. Empty at a hit, where the other threads run on.
    pub threads: &'a [Thread],
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Observation {
    pub phase: Phase,
    /// Collections started. Whenever objects may have moved between two observations, this or `completed` differs.
    pub started: u64,
    pub completed: u64,
    pub steps: Vec<Step>,
}

/// One step of the reference machine.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// A collection of these generations has begun; a superset will do. Due on a late attach too.
    Condemn(Generations),
    /// Some fates may be known by now.
    Decide,
    /// Decide once more, apply every "will move", and declare all that is still undecided dead.
    Reclaim,
    /// A collection of these generations, or a breakpoint that decides it, went by unobserved. It also ends the collection
    /// that was under way. The engine ignores generations in which nothing was held.
    Missed(Generations, String),
}

/// What a collection does with the object at a condemned address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Undecided,
    /// The copy exists, and the old address is now a forwarder.
    Moved(Address),
    /// The bytes will be there when the collection ends, and are not to be trusted until then.
    WillMove(Address),
    Stays,
    Dead,
    /// The breakpoint that would tell has gone by.
    Unknowable,
}
