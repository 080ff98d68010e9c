//! The collections of a described VM: its phase, where to stop, and the fate of an address.

mod count;

use std::ops::Range;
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
use crate::threads::{DEEPEST, SHALLOW, Stacks, Threads};
use crate::view::View;
use crate::view::decoder::HOPS;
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
}

impl Scheme {
    pub fn new(description: Arc<Description>, modules: Arc<Modules>) -> Self {
        Self {
            names: Arc::new(TypeNames::new(description.clone())),
            description,
            threads: Threads { modules, list: Vec::new(), entered: None },
            stage: Stage::Starting,
            areas: None,
            count: CollectionCount::default(),
            last_counter: None,
            counter_at_reclaim: None,
            condemned: Generations::NONE,
            exit: None,
            at_reclaim: None,
            armed: false,
        }
    }

    fn memory(&self) -> &dyn Memory {
        &**self.threads.modules.target()
    }

    /// The functions of those `calls` that a thread has lately made.
    fn under_way(&self, calls: &[Call], stacks: &Stacks<'_>) -> Result<Vec<Range<Address>>, HeapError> {
        let mut pages = PageCache::new(self.memory());
        Call::matching(calls, &mut Context::new(&mut pages).with_stacks(stacks), |it| stacks.inside(it, SHALLOW))
    }

    fn is_starting(&self) -> Result<bool, HeapError> {
        Ok(!self.under_way(&self.description.collector.start, &self.threads.stacks())?.is_empty())
    }

    /// The stage, and the VM's count of collections, which was last read into `last_counter`.
    fn read_stage(&self, hit: Option<Address>) -> Result<(Stage, u64), HeapError> {
        let (description, collector, stacks) = (&*self.description, &self.description.collector, self.threads.stacks());
        let mut pages = PageCache::new(self.memory());
        let context = &mut Context::new(&mut pages).with_stacks(&stacks);
        let is_hit = |function: &Range<Address>| Some(function.start) == hit;
        if self.stage == Stage::Starting
            && !Call::any(&description.startup_stops, context, is_hit)?
            && !self.has_heap(context)
        {
            return Ok((Stage::Starting, 0));
        }
        let counter = self.last_counter.map_or_else(|| collector.counter.number(context), Ok)?;
        let was_open = matches!(self.stage, Stage::Opening | Stage::Analyzing);
        let analyzing = |context: &mut Context<'_, '_>| match &collector.analyzing {
            Some(analyzing) => analyzing.holds(context),
            None => Call::any(&collector.start, context, |it| stacks.inside(it, DEEPEST)),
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
            let counted_nothing = !collector.counts_early && self.counter_at_reclaim == Some(counter);
            let is_past = counted_nothing || Call::any(&collector.reclaim, context, |it| stacks.inside(it, SHALLOW))?;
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
            None => Areas::read(&self.description, context, Stage::Mutating)
                .map_or(self.description.collector.counter.holds(context).unwrap_or(false), |it| !it.list.is_empty()),
        }
    }

    /// The spaces as of the last observation, read when first needed.
    fn areas(&mut self) -> Result<Arc<Areas>, HeapError> {
        if let Some(areas) = &self.areas {
            return Ok(areas.clone());
        }
        let (stacks, mut pages) = (self.threads.stacks(), PageCache::new(self.memory()));
        let areas = Areas::read(&self.description, &mut Context::new(&mut pages).with_stacks(&stacks), self.stage)?;
        drop(stacks);
        Ok(self.areas.insert(Arc::new(areas)).clone())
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
            // In any stage but the verdict, the collector gave up before its reclaim stop, and every object stays.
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

    /// Follows forwarding words for as long as they lead into condemned spaces.
    fn fate<'a>(&self, areas: &Areas, context: &mut Context<'a, '_>, address: Address, head: &'a [u8]) -> Fate {
        let objects = &self.description.objects;
        let (mut here, mut head) = (address, head);
        for _ in 0..HOPS {
            context.look_at(here, objects.header_before, head);
            let next = match objects.forwarded.attempt(context) {
                Some(0) => match objects.stays.attempt(context) {
                    Some(0) => return Fate::Undecided,
                    stays => stays.map(|_| here),
                },
                forwarded => forwarded.and_then(|_| objects.forwardee.attempt(context)).map(Address),
            };
            match next {
                None => break,
                Some(next) if next == address => return Fate::Stays,
                Some(next) if next == here || !self.is_condemned(areas, next) => return Fate::Moved(next),
                Some(next) => (here, head) = (next, &[]),
            }
        }
        // Before the verdict, the collector may be half-way through writing the word.
        if self.stage == Stage::Traced { Fate::Unknowable } else { Fate::Undecided }
    }

    fn is_condemned(&self, areas: &Areas, object: Address) -> bool {
        let area = areas.at(object - self.description.objects.header_before);
        area.is_some_and(|area| area.condemned && area.opaque.is_none_or(|_| self.stage == Stage::Traced))
    }

    /// Where a collection ends: at the `end` functions, and where one of `returns` does.
    fn ends(&self) -> Result<Vec<Breakpoint>, HeapError> {
        let (collector, stacks) = (&self.description.collector, self.threads.stacks());
        let breakpoint = |(it, address): (&Thread, _)| Breakpoint { address, thread: Some(it.id) };
        let exit = match self.exit {
            None => stacks.way_out(&self.under_way(&collector.returns, &stacks)?).map(breakpoint),
            known => known,
        };
        Ok(entries(&collector.end).chain(exit).collect())
    }
}

fn movable() -> Generations {
    Generations::ALL.iter().filter(|&generation| generation != PERMANENT).fold(Generations::NONE, Generations::with)
}

fn entries<'a>(calls: impl IntoIterator<Item = &'a Call>) -> impl Iterator<Item = Breakpoint> {
    calls.into_iter().map(|call| Breakpoint { address: call.function.start, thread: None })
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
        let (description, collector) = (&self.description, &self.description.collector);
        let held = interest.held.iter().any(|generation| generation != PERMANENT);
        let (start, reclaim) = (entries(&collector.start), entries(&collector.reclaim));
        Ok(match self.stage {
            Stage::Starting if !description.startup_stops.is_empty() => entries(&description.startup_stops).collect(),
            Stage::Starting if collector.start.is_empty() => reclaim.collect(),
            Stage::Starting => start.collect(),
            _ if !interest.phases => reclaim.filter(|_| held).collect(),
            _ if collector.start.is_empty() => {
                let why = "the description does not say where a collection begins: give [collector] a `start` function";
                return Err(HeapError::Unsupported(why.into()));
            }
            // A thread that is already past the start stop would reach the reclaim stop unannounced.
            Stage::Mutating if self.is_starting()? => start.chain(reclaim).collect(),
            Stage::Mutating => start.collect(),
            Stage::Opening | Stage::Analyzing if collector.end.is_empty() => reclaim.chain(self.ends()?).collect(),
            // An end with no `when` may be called for other reasons before the reclaim stop.
            Stage::Opening | Stage::Analyzing => {
                reclaim.chain(entries(collector.end.iter().filter(|end| end.when.is_some()))).collect()
            }
            // The reclaim stop stays, for a collector that goes straight on to a wider collection.
            Stage::Traced | Stage::Reclaiming => match self.ends()? {
                ends if ends.is_empty() => reclaim.chain(start).collect(),
                ends => reclaim.chain(ends).collect(),
            },
        })
    }

    fn set_armed(&mut self, _: Interest, breakpoints: &[Breakpoint]) {
        self.armed = !breakpoints.is_empty();
        // Only a return address is armed for one thread alone.
        self.exit = self.exit.or(breakpoints.iter().find(|breakpoint| breakpoint.thread.is_some()).copied());
    }

    fn observe(&mut self, moment: &Moment<'_>) -> Result<Observation, HeapError> {
        self.threads.list = moment.hit.map_or(moment.threads, std::slice::from_ref).to_vec();
        // In a loop of like collections, a thread comes to a stop again with the very same registers.
        let counter = self.description.collector.counter.attempt(&mut Context::new(&mut PageCache::new(self.memory())));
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
        let missed = self.count.advance(counter, counts_early, [before, stage], self.armed);
        match stage {
            Stage::Traced => self.counter_at_reclaim = Some(counter),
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
        let (objects, memory) = (&self.description.objects, self.memory());
        let condemned = addresses.iter().filter(|&&address| self.is_condemned(&areas, address));
        let cells: Vec<_> = condemned.map(|&address| address - objects.header_before).collect();
        let width = objects.forwarded.node.reach().max(objects.forwardee.node.reach()).max(1);
        let mut heads = vec![0; cells.len() * width];
        memory.gather(&cells, width, &mut heads)?;

        let mut pages = PageCache::new(memory);
        let context = &mut Context::new(&mut pages);
        let mut heads = cells.iter().zip(heads.chunks_exact(width)).peekable();
        let fate = |&address: &Address| {
            let cell = address - objects.header_before;
            match heads.next_if(|&(&start, _)| start == cell) {
                Some((_, head)) => self.fate(&areas, context, address, head),
                // A collection may yet widen to take in this space.
                None if self.stage != Stage::Traced => Fate::Undecided,
                None => areas.at(cell).map_or(Fate::Unknowable, |_| Fate::Stays),
            }
        };
        Ok(addresses.iter().map(fate).collect())
    }

    fn generations(&mut self, addresses: &[Address]) -> Result<Vec<Generation>, HeapError> {
        let (areas, before) = (self.areas()?, self.description.objects.header_before);
        Ok(addresses.iter().map(|&it| areas.at(it - before).map_or(Generation(0), |area| area.generation)).collect())
    }

    fn not_at_safe_point(&mut self, threads: &[Thread]) -> Result<Vec<ThreadId>, HeapError> {
        let stacks = Stacks::new(&self.threads.modules, threads, None);
        let busy = self.under_way(&self.description.collector.busy, &stacks)?;
        Ok(stacks.running(&busy, SHALLOW).map(|thread| thread.id).collect())
    }

    fn view(&mut self, snapshot: &Arc<Snapshot>) -> Result<Arc<dyn HeapView>, HeapError> {
        let threads = snapshot.threads();
        if self.stage == Stage::Traced {
            // The verdict's spaces were read for the fates alone, with only one thread at hand.
            (self.stage, self.areas) = (Stage::Reclaiming, None);
        }
        self.threads.list = threads.to_vec();
        let (areas, busy) = (self.areas()?, !self.not_at_safe_point(threads)?.is_empty());
        Ok(Arc::new(View::new(
            self.description.clone(),
            self.threads.clone(),
            self.names.clone(),
            areas,
            busy,
            snapshot,
        )?))
    }
}
