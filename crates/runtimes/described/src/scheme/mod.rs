//! The collections of a described VM: its phase, where to stop, and the fate of an address.

mod count;
mod fates;
mod stops;

use std::slice::from_ref;
use std::sync::Arc;

use tospace_heap::{
    Breakpoint, Fate, Generation, Generations, HeapError, HeapScheme, HeapView, Identity, Interest, Moment,
    Observation, Step,
};
use tospace_symbols::Modules;
use tospace_target::{Address, Memory, PageCache, Snapshot, Thread, ThreadId};

use self::count::CollectionCount;
use crate::areas::{Areas, Stage};
use crate::description::{Call, Description, PERMANENT};
use crate::expression::Context;
use crate::threads::{Code, DEEPEST, SHALLOW, Stacks, Threads};
use crate::view::View;
use crate::view::names::TypeNames;

pub(crate) struct Scheme {
    description: Arc<Description>,
    names: Arc<TypeNames>,
    /// Those of the last observation.
    threads: Threads,
    stage: Stage,
    areas: Option<Arc<Areas>>,
    count: CollectionCount,
    /// The counter at the last observation.
    last_counter: Option<u64>,
    /// The counter at the last reclaim stop.
    counter_at_reclaim: Option<u64>,
    /// What the engine has been told to condemn, for the collection under way.
    condemned: Generations,
    /// Where the start function of the collection under way returns to, once that is known.
    exit: Option<Breakpoint>,
    /// The spaces at the last reclaim breakpoint, until a later look has found those that were to stay still in use.
    at_reclaim: Option<Arc<Areas>>,
    /// Whether stops are armed, so that no collection should pass unseen.
    armed: bool,
    /// Whether they are armed for every change of phase.
    sees_phases: bool,
    /// With no counter: the spaces when last seen outside a collection, unless a reclaim stop has come since.
    before_collection: Option<Arc<Areas>>,
    /// For a heap that is thread-local: the thread whose it is, once it exists.
    owner: Option<ThreadId>,
}

impl Scheme {
    pub fn new(description: Arc<Description>, modules: Arc<Modules>) -> Self {
        Self {
            names: Arc::new(TypeNames::new(description.clone())),
            description,
            threads: Threads { modules, list: Vec::new(), entered: None, blocks: Vec::new() },
            stage: Stage::Starting,
            areas: None,
            count: CollectionCount::default(),
            last_counter: None,
            counter_at_reclaim: None,
            condemned: Generations::NONE,
            exit: None,
            at_reclaim: None,
            armed: false,
            sees_phases: false,
            before_collection: None,
            owner: None,
        }
    }

    fn memory(&self) -> &dyn Memory {
        &**self.threads.modules.target()
    }

    fn context<'c, 'm>(&'c self, pages: &'c mut PageCache<'m>) -> Context<'c, 'm> {
        Context::new(pages, &self.threads.blocks)
    }

    /// Takes the threads that concern the heap. A thread-local one is that of the first thread which has one.
    fn take_threads(&mut self, threads: &[Thread]) -> Result<(), HeapError> {
        let storage = self.description.storage;
        if !self.description.is_thread_local {
            self.threads.set(threads.to_vec(), storage);
            return Ok(());
        }
        self.owner = self.owner.or_else(|| threads.iter().find(|thread| self.owns_heap(thread)).map(|it| it.id));
        let (own, others): (Vec<_>, Vec<_>) = threads.iter().partition(|thread| Some(thread.id) == self.owner);
        if let (Some(owner), []) = (self.owner, &own[..]) {
            return Err(HeapError::Unsupported(format!("the heap was that of thread {owner}, which has ended")));
        }
        // A thread with no heap of its own may have roots in this one.
        let guests = others.into_iter().filter(|thread| self.owner.is_some() && !self.owns_heap(thread));
        self.threads.set(own.iter().copied().chain(guests).collect(), storage);
        self.threads.list = own;
        Ok(())
    }

    fn owns_heap(&self, thread: &Thread) -> bool {
        let mut alone = self.threads.clone();
        alone.set(vec![*thread], self.description.storage);
        let (stacks, mut pages) = (alone.stacks(), PageCache::new(self.memory()));
        !alone.blocks.is_empty() && self.has_heap(&mut Context::new(&mut pages, &alone.blocks).with_stacks(&stacks))
    }

    /// The functions of those `calls` that a thread has lately made.
    fn under_way(&self, calls: &[Call], stacks: &Stacks<'_>) -> Result<Vec<Code>, HeapError> {
        let mut pages = PageCache::new(self.memory());
        Call::matching(calls, &mut self.context(&mut pages).with_stacks(stacks), |it| {
            stacks.inside(from_ref(it), SHALLOW)
        })
    }

    fn is_starting(&self) -> Result<bool, HeapError> {
        Ok(!self.under_way(&self.description.collector.start, &self.threads.stacks())?.is_empty())
    }

    /// The stage, and the VM's count of collections, which was last read into `last_counter`.
    fn read_stage(&self, hit: Option<Address>) -> Result<(Stage, Option<u64>), HeapError> {
        let (description, collector, stacks) = (&*self.description, &self.description.collector, self.threads.stacks());
        let mut pages = PageCache::new(self.memory());
        let context = &mut self.context(&mut pages).with_stacks(&stacks);
        let is_hit = |function: &Code| Some(function.entry) == hit;
        let lacks_owner = description.is_thread_local && self.owner.is_none();
        if self.stage == Stage::Starting
            && (lacks_owner || !Call::any(&description.startup_stops, context, is_hit)? && !self.has_heap(context))
        {
            return Ok((Stage::Starting, None));
        }
        let counter = collector.counter.as_ref().map(|it| self.last_counter.map_or_else(|| it.number(context), Ok));
        let counter = counter.transpose()?;
        let was_open = matches!(self.stage, Stage::Opening | Stage::Analyzing);
        let analyzing = |context: &mut Context<'_, '_>| match &collector.analyzing {
            Some(analyzing) => analyzing.holds(context),
            None => Call::any(&collector.start, context, |it| stacks.inside(from_ref(it), DEEPEST)),
        };
        // A call that does not count is no sign that another collection has begun.
        let is_aside = matches!(self.stage, Stage::Traced | Stage::Reclaiming)
            && collector.reclaim.iter().any(|call| is_hit(&call.function));
        let is_at_start = self.stage == Stage::Opening && hit.is_none() && self.threads.entered.is_some();
        let stage = if Call::any(&collector.reclaim, context, is_hit)? {
            Stage::Traced
        } else if is_at_start || Call::any(&collector.start, context, is_hit)? && !(was_open && analyzing(context)?) {
            Stage::Opening
        } else if Call::any(&collector.end, context, is_hit)? || self.exit.is_some_and(|exit| Some(exit.address) == hit)
        {
            Stage::Mutating
        } else if is_aside || collector.reclaiming.holds(context)? {
            Stage::Reclaiming
        } else if analyzing(context)? {
            // The variables change some instructions after the reclaim stop.
            let counted_nothing = match counter {
                Some(_) => !collector.counts_early && self.counter_at_reclaim == counter,
                None => self.sees_phases && matches!(self.stage, Stage::Traced | Stage::Reclaiming),
            };
            let is_past =
                counted_nothing || Call::any(&collector.reclaim, context, |it| stacks.inside(from_ref(it), SHALLOW))?;
            if is_past { Stage::Reclaiming } else { Stage::Analyzing }
        } else if self.stage == Stage::Opening && self.is_starting()? {
            Stage::Opening
        } else {
            Stage::Mutating
        };
        Ok((stage, counter))
    }

    /// A VM that is starting may not have made the structures that lead to its spaces, so a fault means no.
    fn has_heap(&self, context: &mut Context<'_, '_>) -> bool {
        match &self.description.started_up {
            Some(done) => done.holds(context).unwrap_or(false),
            None => match Areas::read(&self.description, context, Stage::Mutating) {
                Ok(areas) => !areas.list.is_empty(),
                Err(_) => self.description.collector.counter.as_ref().is_some_and(|it| it.holds(context) == Ok(true)),
            },
        }
    }

    /// The spaces as of the last observation, read when first needed.
    fn areas(&mut self) -> Result<Arc<Areas>, HeapError> {
        if let Some(areas) = &self.areas {
            return Ok(areas.clone());
        }
        let (stacks, mut pages) = (self.threads.stacks(), PageCache::new(self.memory()));
        let areas = Areas::read(&self.description, &mut self.context(&mut pages).with_stacks(&stacks), self.stage)?;
        drop(stacks);
        Ok(self.areas.insert(Arc::new(areas)).clone())
    }

    /// With no counter, counts the collections that are seen. True if one may have passed its reclaim stop unseen.
    fn count_by_stops(&mut self, before: Stage) -> bool {
        let has_passed = match self.stage {
            Stage::Traced | Stage::Reclaiming => {
                self.before_collection = None;
                self.stage == Stage::Traced || !matches!(before, Stage::Traced | Stage::Reclaiming)
            }
            Stage::Mutating | Stage::Opening => {
                let now = self.areas().ok();
                let before = std::mem::replace(&mut self.before_collection, now.clone());
                before.zip(now).is_some_and(|(before, now)| now.shrank_since(&before))
            }
            Stage::Starting | Stage::Analyzing => false,
        };
        if has_passed {
            self.count.add_one();
        }
        before != Stage::Starting && (!self.armed || has_passed && self.stage != Stage::Traced)
    }

    /// The steps that bring the references up to `self.stage`.
    fn steps(&mut self, missed: bool) -> Result<Vec<Step>, HeapError> {
        let mut steps = Vec::new();
        if missed {
            steps.push(Step::Missed(movable(), "a collection passed its reclaim stop unobserved".into()));
            self.condemned = Generations::NONE;
        }
        match self.stage {
            Stage::Traced => self.at_reclaim = Some(self.areas()?),
            Stage::Mutating if !missed => steps.extend(self.undeclared_evacuation()),
            _ => {}
        }
        if missed {
            self.at_reclaim = None;
        }
        let due = match self.stage {
            Stage::Opening => movable(),
            // While the collector is changing its spaces nothing can be decided, and the reclaim stop will do it.
            Stage::Analyzing => self.areas().map_or(movable(), |areas| areas.condemned()),
            Stage::Traced => self.areas()?.condemned(),
            _ => Generations::NONE,
        };
        if self.condemned.union(due) != self.condemned {
            self.condemned = self.condemned.union(due);
            steps.push(Step::Condemn(due));
        }
        match self.stage {
            Stage::Opening => {}
            Stage::Analyzing => steps.extend(self.areas.is_some().then_some(Step::Decide)),
            // In any stage but `Traced`, the collector gave up before its reclaim stop, and every object stays.
            _ => steps.extend((!std::mem::take(&mut self.condemned).is_empty()).then_some(Step::Reclaim)),
        }
        Ok(steps)
    }

    /// A space that the last collection emptied although it was not condemned. Its objects were taken to stay.
    fn undeclared_evacuation(&mut self) -> Option<Step> {
        let (before, now) = (self.at_reclaim.take()?, self.areas().ok()?);
        let name = &before.staying().find(|area| !now.is_occupied(area.used.start))?.name;
        let why = format!("the collector emptied the space {name}, which the description does not call `condemned`");
        Some(Step::Missed(Generations::ALL, why))
    }
}

fn movable() -> Generations {
    Generations::ALL.iter().filter(|&generation| generation != PERMANENT).fold(Generations::NONE, Generations::with)
}

impl HeapScheme for Scheme {
    fn identity(&self) -> Identity {
        self.description.identity.clone()
    }

    fn can_follow(&self) -> Result<(), HeapError> {
        if self.description.collector.reclaim.is_empty() {
            let why = "the description names no place to stop: give [collector] a `reclaim` function";
            return Err(HeapError::Unsupported(why.into()));
        }
        if self.description.spaces.iter().any(|space| space.lacks_condemned) {
            let why = "a [[space]] has `vacant`, and does not say which collection empties it: give it `condemned`";
            return Err(HeapError::Unsupported(why.into()));
        }
        Ok(())
    }

    fn breakpoints(&self, interest: Interest) -> Result<Vec<Breakpoint>, HeapError> {
        let thread = self.owner;
        Ok(self
            .stops(interest)?
            .into_iter()
            .map(|stop| Breakpoint { thread: stop.thread.or(thread), ..stop })
            .collect())
    }

    fn set_armed(&mut self, interest: Interest, breakpoints: &[Breakpoint]) {
        (self.armed, self.sees_phases) = (!breakpoints.is_empty(), self.needs_phases(interest));
        self.exit = self.exit.or(breakpoints.iter().find(|breakpoint| self.is_return_address(breakpoint)).copied());
    }

    fn observe(&mut self, moment: &Moment<'_>) -> Result<Observation, HeapError> {
        self.take_threads(moment.hit.map_or(moment.threads, from_ref))?;
        // In a loop of like collections, a thread comes to a stop again with the very same registers.
        let counter = self.description.collector.counter.as_ref();
        let counter = counter.and_then(|it| it.attempt(&mut self.context(&mut PageCache::new(self.memory()))));
        let has_stayed = |thread: &Thread| moment.threads.contains(thread) && counter == self.last_counter;
        self.threads.entered = moment.hit.copied().or(self.threads.entered.filter(has_stayed));
        self.last_counter = counter;
        self.areas = None;
        let (stage, counter) = self.read_stage(moment.hit.map(|thread| thread.registers.pc()))?;
        let before = std::mem::replace(&mut self.stage, stage);
        if stage == Stage::Starting {
            return Ok(Observation { phase: stage.phase(), ..Observation::default() });
        }
        let counts_early = self.description.collector.counts_early;
        let missed = match counter {
            Some(counter) => self.count.advance(counter, counts_early, [before, stage], self.armed),
            None => self.count_by_stops(before),
        };
        match stage {
            Stage::Traced => self.counter_at_reclaim = counter,
            Stage::Mutating | Stage::Opening if before != stage => (self.exit, self.counter_at_reclaim) = (None, None),
            _ if missed => self.exit = None,
            _ => {}
        }
        let passed = self.count.passed();
        Ok(Observation {
            phase: stage.phase(),
            started: passed.saturating_add(matches!(stage, Stage::Opening | Stage::Analyzing).into()),
            completed: passed.saturating_sub(matches!(stage, Stage::Traced | Stage::Reclaiming).into()),
            steps: self.steps(missed)?,
        })
    }

    fn fates(&mut self, addresses: &[Address]) -> Result<Vec<Fate>, HeapError> {
        let areas = match self.stage {
            Stage::Traced => self.areas()?,
            Stage::Analyzing if self.areas.is_some() => self.areas()?,
            Stage::Opening | Stage::Analyzing => return Ok(vec![Fate::Undecided; addresses.len()]),
            _ => return Ok(vec![Fate::Stays; addresses.len()]),
        };
        self.read_fates(&areas, addresses)
    }

    fn generations(&mut self, addresses: &[Address]) -> Result<Vec<Generation>, HeapError> {
        let (areas, before) = (self.areas()?, self.description.objects.header_before);
        Ok(addresses.iter().map(|&it| areas.at(it - before).map_or(Generation(0), |area| area.generation)).collect())
    }

    fn not_at_safe_point(&mut self, threads: &[Thread]) -> Result<Vec<ThreadId>, HeapError> {
        let stacks = Stacks::new(&self.threads.modules, threads, None);
        let busy = self.under_way(&self.description.collector.busy, &stacks)?;
        // An allocator that has called the collector has left the heap whole for it.
        let unfinished = stacks.running(&busy, SHALLOW).filter(|&&thread| Some(thread) != self.threads.entered);
        Ok(unfinished.map(|thread| thread.id).collect())
    }

    fn view(&mut self, snapshot: &Arc<Snapshot>) -> Result<Arc<dyn HeapView>, HeapError> {
        let threads = snapshot.threads();
        if self.stage == Stage::Traced {
            // At the reclaim stop the spaces were read for the fates alone, with only one thread at hand.
            (self.stage, self.areas) = (Stage::Reclaiming, None);
        }
        self.take_threads(threads)?;
        let (areas, busy) = (self.areas()?, !self.not_at_safe_point(threads)?.is_empty());
        let mut view =
            View::new(self.description.clone(), self.threads.clone(), self.names.clone(), areas, busy, snapshot)?;
        if let Some(owner) = self.owner.filter(|&owner| threads.iter().any(|it| it.id != owner && self.owns_heap(it))) {
            view.completeness
                .lack(format_args!("this is the heap of thread {owner}, and other threads have their own"));
        }
        Ok(Arc::new(view))
    }
}
