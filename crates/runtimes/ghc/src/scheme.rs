//! Reads where the collector is, names its breakpoints, and tells the fate of each closure.

use std::sync::Arc;

use tospace_heap::{
    Breakpoint, Fate, Generation, HeapError, HeapScheme, HeapView, Identity, Interest, Moment, Observation,
};
use tospace_protocol::Phase;
use tospace_target::{Address, Snapshot, Thread, ThreadId};

use crate::collector::compaction::Plan;
use crate::collector::fates;
use crate::collector::steps::{Collections, Reading};
use crate::heap::GcState;
use crate::layout::rts::generation;
use crate::program::Program;
use crate::program::stages::{Stage, Stages};
use crate::program::threads::{NativeThread, mutators};
use crate::view::View;

pub struct Scheme {
    program: Arc<Program>,
    identity: Identity,
    stages: Stages,
    /// `None` while there is no heap.
    collections: Option<Collections>,
    /// The head of `old_blocks`, if the oldest generation is being compacted or is about to be.
    compacted: Option<Address>,
    /// Made when a fate first needs it.
    plan: Option<Result<Plan, HeapError>>,
    /// Those that were last shown.
    threads: Vec<NativeThread>,
}

impl Scheme {
    pub fn new(program: Arc<Program>, identity: Identity) -> Result<Self, HeapError> {
        program.refuse_nonmoving()?;
        let odd = "GarbageCollect in this program is not that of a stock GHC runtime: build it with one";
        let stages = Stages::of(&program.image).ok_or_else(|| HeapError::Unsupported(odd.into()))?;
        Ok(Self::with_stages(program, identity, stages))
    }

    pub fn with_stages(program: Arc<Program>, identity: Identity, stages: Stages) -> Self {
        Self { program, identity, stages, collections: None, compacted: None, plan: None, threads: Vec::new() }
    }

    fn unwind(&mut self, threads: &[Thread]) {
        if !self.threads.iter().map(|known| &known.thread).eq(threads) {
            self.threads = threads.iter().map(|thread| NativeThread::of(&self.program, &self.stages, thread)).collect();
        }
    }

    fn stage(&self) -> Stage {
        self.collections.as_ref().map_or(Stage::Outside, |collections| collections.stage)
    }

    fn stop_at(&self, function: Option<&str>) -> Vec<Breakpoint> {
        Vec::from_iter(function.map(|name| Breakpoint { address: self.program.image.at(name), thread: None }))
    }
}

impl HeapScheme for Scheme {
    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn can_follow(&self) -> Result<(), HeapError> {
        let why = "the program has more than 8 generations, which tospace cannot follow: run it with a lower -G";
        match self.collections.is_some() && self.program.generations()?.len() > 8 {
            true => Err(HeapError::Unsupported(why.into())),
            false => Ok(()),
        }
    }

    fn breakpoints(&self, interest: Interest) -> Result<Vec<Breakpoint>, HeapError> {
        Ok(self.stop_at(self.collections.as_ref().map_or(Some("initGlobalStore"), |it| it.next_stop(interest))))
    }

    fn observe(&mut self, moment: &Moment<'_>) -> Result<Observation, HeapError> {
        if !self.program.has_heap()? {
            self.collections = None;
            return Ok(Observation { phase: Phase::Starting, ..Observation::default() });
        }
        // A program that was launched had not read its flags when it was recognised.
        if self.collections.is_none() {
            self.program.refuse_nonmoving()?;
        }
        self.unwind(moment.threads);
        let (program, generations) = (&self.program, self.program.generations()?);
        let hit = moment.hit.and_then(|thread| self.stages.at(thread.registers.pc()));
        let reading = Reading {
            stage: hit.into_iter().chain(self.threads.iter().map(|thread| thread.stage)).max().unwrap_or_default(),
            is_hit: hit.is_some(),
            oldest: program.count("N")? as usize,
            collections: generations.iter().map(|it| it.number::<4>(generation::COLLECTIONS) as u32).collect(),
            ended: program.count("stats")?,
        };
        // The list is emptied when the compactor is done, before the flags are set for the next collection.
        let (way, oldest) = (program.image.way, &generations[generations.len() - 1]);
        let compacts = reading.stage >= Stage::Traced && oldest.number::<4>(way.mark + 4) != 0;
        self.compacted = Some(oldest.pointer(way.old_blocks)).filter(|first| compacts && !first.is_null());
        self.plan = None;
        Ok(self.collections.get_or_insert_default().advance(reading))
    }

    fn fates(&mut self, addresses: &[Address]) -> Result<Vec<Fate>, HeapError> {
        if self.stage() != Stage::Reclaiming {
            return fates::so_far(self.program.memory(), addresses);
        }
        let plan =
            self.compacted.map(|first| self.plan.get_or_insert_with(|| Plan::new(&self.program, first)).as_ref());
        fates::at_last(&self.program, addresses, plan.transpose().map_err(Clone::clone)?)
    }

    fn generations(&mut self, addresses: &[Address]) -> Result<Vec<Generation>, HeapError> {
        fates::generations(self.program.memory(), addresses)
    }

    fn not_at_safe_point(&mut self, threads: &[Thread]) -> Result<Vec<ThreadId>, HeapError> {
        self.unwind(threads);
        let is_collecting = self.threads.iter().any(|thread| thread.stage != Stage::Outside);
        let unsafe_threads = self.threads.iter().filter(|it| !is_collecting && !it.is_at_safe_point(&self.program));
        Ok(unsafe_threads.map(|it| it.thread.id).collect())
    }

    fn collection_ends(&self) -> Vec<Breakpoint> {
        self.stop_at((self.stage().phase() != Phase::Mutating).then_some("stat_endGC"))
    }

    fn view(&mut self, snapshot: &Arc<Snapshot>) -> Result<Arc<dyn HeapView>, HeapError> {
        self.unwind(snapshot.threads());
        let (program, stage) = (self.program.over(self.program.modules.over(snapshot)), self.stage());
        let gc_state = match &self.collections {
            None => None,
            Some(collections) => Some(GcState {
                stage,
                oldest: collections.oldest as u16,
                is_compacting: stage == Stage::Reclaiming && self.compacted.is_some(),
                mutators: if stage == Stage::Outside { mutators(&program, &self.threads)? } else { Vec::new() },
            }),
        };
        Ok(Arc::new(View::new(program, gc_state, snapshot)))
    }
}
