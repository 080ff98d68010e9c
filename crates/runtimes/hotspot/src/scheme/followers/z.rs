//! ZGC's cycles, one for each generation, which overlap. Both stops are on the generation's driver thread, and every
//! other thread runs on.
//!
//! When a generation has marked, its live maps give the deaths, and its survivors are noted as condemned: the cycle may
//! relocate them. Only those are looked up in its forwarding tables, because a page's addresses are reused as soon as it is
//! empty. The tables last until the generation has marked again, which is a stop.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_heap::{Breakpoint, Fate, Moment, Observation, Step, holding};
use tospace_protocol::Address;
use tospace_target::{PageCache, Thread, ThreadId};

use super::{CONDEMN, Follower, missed, no_phases};
use crate::collectors::heap::Heap;
use crate::collectors::z::forwarding::{Forwardings, Lookup};
use crate::collectors::z::{Phase, Progress, Zgc};
use crate::{Result, threads};

/// Its argument is a part of the generation that has just marked.
const MARKED: &str = "_ZN5ZMark4freeEv";
/// A stop here only lets moves be reported when they happen.
const RELOCATED: &str = "_ZN9ZStatHeap15at_relocate_endERK19ZPageAllocatorStatsb";
const DRIVERS: [&str; 2] = ["_ZN7ZDriver6_minorE", "_ZN7ZDriver6_majorE"];
/// How often tables are read again while the other generation's workers add to them.
const MOST_PASSES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Note {
    /// That cycle of that generation may relocate it.
    Condemned { generation: usize, cycle: u32 },
    /// It was found dead before it was held.
    Dead,
}

pub struct Cycles {
    heap: Arc<Heap>,
    zgc: Zgc,
    drivers: Option<Vec<ThreadId>>,
    /// As of the last observation.
    progress: [Progress; 2],
    was_relocating: bool,
    is_paused: bool,
    /// The generation that it found at [`MARKED`].
    marked: Option<usize>,
    /// For each generation, the last cycle whose stop there was taken, or was not needed.
    accounted: [u32; 2],
    /// By the address that the engine has. The fates of one observation turn `earlier` into `notes`, which drops those of
    /// released objects.
    notes: FxHashMap<Address, Note>,
    earlier: FxHashMap<Address, Note>,
}

impl Cycles {
    pub fn new(heap: &Arc<Heap>) -> Result<Self> {
        let zgc = Zgc::open(&heap.vm, heap.address)?;
        let (drivers, was_relocating, is_paused, marked, accounted, notes, earlier) = Default::default();
        let (heap, progress) = (heap.clone(), zgc.progress()?);
        Ok(Self { heap, zgc, drivers, progress, was_relocating, is_paused, marked, accounted, notes, earlier })
    }

    fn find_drivers(&self, threads: &[Thread]) -> Result<Option<Vec<ThreadId>>> {
        let vm = &self.heap.vm;
        let drivers: Result<Vec<_>> = DRIVERS.iter().map(|name| Ok(vm.memory().pointer(vm.symbol(name)?)?)).collect();
        Ok(threads::kernel_threads(vm, &drivers?, threads)?.into_iter().map(|thread| Some(thread?.id)).collect())
    }

    fn is_due(&self, note: Note) -> bool {
        match note {
            Note::Condemned { generation, cycle } => {
                self.progress[generation] >= Progress { cycle, phase: Phase::Relocate }
            }
            Note::Dead => true,
        }
    }

    /// Looks up the objects whose relocation has begun. It ends with a pass that finds no new copy, so that no copy can be
    /// at the old address of another object.
    fn relocate(&self, objects: &mut [(Fate, Address, Option<Note>)]) -> Result<()> {
        for _ in 0..MOST_PASSES {
            let (tables, mut has_changed) = ([0, 1].map(|generation| Forwardings::of(&self.zgc, generation)), false);
            for (fate, address, note) in objects.iter_mut() {
                let found = match note.filter(|&note| self.is_due(note)) {
                    Some(Note::Condemned { generation, .. }) => tables[generation].find(*address)?,
                    Some(Note::Dead) => Lookup::Never,
                    None => continue,
                };
                match found {
                    Lookup::NotYet => continue,
                    Lookup::Unselected => {}
                    Lookup::Copied(copy) => (*fate, *address, has_changed) = (Fate::Moved(copy), copy, true),
                    Lookup::Never => *fate = Fate::Dead,
                }
                *note = None;
            }
            if !has_changed {
                break;
            }
        }
        Ok(())
    }

    /// Gives the verdict of the generation that has just marked.
    fn judge(&self, generation: usize, objects: &mut [(Fate, Address, Option<Note>)]) -> Result<()> {
        // An object that the other generation has condemned may have left its page.
        let is_judged = |(fate, _, note): &&mut (Fate, Address, Option<Note>)| {
            *fate != Fate::Dead
                && !matches!(*note, Some(Note::Condemned { generation: other, .. }) if other != generation)
        };
        let objects = Vec::from_iter(objects.iter_mut().filter(is_judged));
        let pages = self.zgc.pages_at(objects.iter().map(|object| object.1))?;
        let (cycle, mut cache) = (self.progress[generation].cycle, PageCache::new(self.heap.vm.memory()));
        for (fate, address, note) in objects {
            *note = None;
            match holding(&pages, *address, |page| &page.range) {
                None => *fate = Fate::Unknowable,
                Some(page) if page.generation != generation || page.cycle == cycle => {}
                Some(page) if self.zgc.is_marked(&mut cache, page, cycle, *address)? => {
                    *note = Some(Note::Condemned { generation, cycle });
                }
                Some(_) => *fate = Fate::Dead,
            }
        }
        Ok(())
    }
}

impl Follower for Cycles {
    fn breakpoints(&self, phases: bool) -> Result<Vec<Breakpoint>> {
        if phases {
            return Err(no_phases(&self.heap));
        }
        let stops = [self.heap.vm.symbol(MARKED)?].into_iter().chain(self.heap.vm.symbol(RELOCATED));
        let threads = self.drivers.as_ref().map_or(vec![None], |drivers| drivers.iter().copied().map(Some).collect());
        Ok(stops.flat_map(|address| threads.iter().map(move |&thread| Breakpoint { address, thread })).collect())
    }

    fn observe(&mut self, moment: &Moment<'_>, was_armed: bool) -> Result<Observation> {
        let (progress, mut steps) = (self.zgc.progress()?, Vec::new());
        let has_changed = std::mem::replace(&mut self.progress, progress) != progress || self.was_relocating;
        let has_skipped = progress.iter().zip(self.accounted).any(|(now, last)| now.cycle.saturating_sub(1) > last);
        if if was_armed { has_skipped } else { has_changed } {
            self.notes.clear();
            steps.push(missed());
        }
        if has_skipped || !was_armed {
            self.accounted = progress.map(|now| now.cycle.saturating_sub((now.phase == Phase::Mark).into()));
        }
        self.is_paused = moment.hit.is_none();
        if self.is_paused && self.drivers.is_none() {
            self.drivers = self.find_drivers(moment.threads)?;
        }
        self.was_relocating = !self.is_paused || !self.zgc.relocations()?.is_empty();

        let stop = moment.hit.filter(|thread| self.heap.vm.symbol(MARKED) == Ok(thread.registers.pc()));
        self.marked = stop.and_then(|thread| self.zgc.generation_around(Address(thread.registers.argument(0))));
        if let Some(generation) = self.marked {
            self.accounted[generation] = progress[generation].cycle;
        }
        if self.marked.is_some() || self.notes.values().any(|&note| self.is_due(note)) {
            self.earlier = std::mem::take(&mut self.notes);
            steps.extend([CONDEMN, Step::Reclaim]);
        }
        // A cycle counts from when it relocates, so that the count changes when addresses do. The first is number 2.
        let counted =
            |now: &Progress| u64::from(now.cycle).saturating_sub(if now.phase == Phase::Relocate { 1 } else { 2 });
        let started = progress.iter().map(counted).sum();
        Ok(Observation { phase: tospace_protocol::Phase::Mutating, started, completed: started, steps })
    }

    fn fates(&mut self, addresses: &[Address]) -> Result<Vec<Fate>> {
        let mut objects = Vec::from_iter(addresses.iter().map(|&it| (Fate::Stays, it, self.earlier.get(&it).copied())));
        self.relocate(&mut objects)?;
        if let Some(generation) = self.marked {
            self.judge(generation, &mut objects)?;
        }
        self.notes.extend(objects.iter().filter_map(|&(_, address, note)| Some((address, note?))));
        Ok(objects.into_iter().map(|(fate, ..)| fate).collect())
    }

    fn note_held(&mut self, addresses: &[Address]) -> Result<()> {
        if !self.is_paused {
            return Ok(());
        }
        let (pages, mut cache) = (self.zgc.pages_at(addresses.iter().copied())?, PageCache::new(self.heap.vm.memory()));
        // In the JVM's own pause, the number of a cycle changes before its phase does.
        let (is_changing, tables) = (self.heap.is_collecting()?, [0, 1].map(|it| Forwardings::of(&self.zgc, it)));
        for &address in addresses {
            let Some(page) = holding(&pages, address, |page| &page.range) else { continue };
            let (generation, Progress { cycle, phase }) = (page.generation, self.progress[page.generation]);
            if page.cycle == cycle {
                continue;
            }
            if phase != Phase::Mark && !is_changing && !self.zgc.is_marked(&mut cache, page, cycle, address)? {
                self.notes.entry(address).or_insert(Note::Dead);
            } else if phase != Phase::Relocate || tables[generation].find(address)? == Lookup::NotYet {
                self.notes.entry(address).or_insert(Note::Condemned { generation, cycle });
            }
        }
        Ok(())
    }

    fn not_at_safe_point(&self, threads: &[Thread]) -> Result<Vec<ThreadId>> {
        if !self.zgc.relocations()?.iter().any(|page| page.is_in_place) {
            // Until they are done, each word of those stacks has one of two colours.
            let owners = self.zgc.processing_stacks(&threads::addresses(&self.heap.vm)?)?;
            let owners = threads::kernel_threads(&self.heap.vm, &owners, threads)?;
            return Ok(owners.into_iter().flatten().map(|thread| thread.id).collect());
        }
        let java = threads::java_threads(&self.heap, threads)?.into_iter().filter_map(|java| Some(java.thread?.id));
        let java = FxHashSet::from_iter(java);
        Ok(threads.iter().map(|thread| thread.id).filter(|id| !java.contains(id)).collect())
    }
}
