//! The steps that a collection drives: condemn, decide, reclaim and missed.

use std::mem::take;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tospace_protocol::{Address, RefState, limits};

use super::reference::{Epoch, Reference, known};
use super::{HandleKey, Owner, References};
use crate::{Fate, Generation, Generations, HeapError, HeapScheme, Step};

/// With more handles than this, each object's history is only its last move, so that memory stays small.
const LONG_HISTORIES: usize = 100_000;

/// What a collection did to a held object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Moved { from: Address, to: Address },
    Died,
    Lost,
}

pub type Changes = FxHashMap<Owner, Vec<(HandleKey, Change)>>;

/// The two questions that the machine asks of a runtime. See [`HeapScheme`].
pub trait Verdicts {
    fn fates_of(&mut self, addresses: &[Address]) -> Result<Vec<Fate>, HeapError>;
    fn generations_of(&mut self, addresses: &[Address]) -> Result<Vec<Generation>, HeapError>;
}

impl Verdicts for Box<dyn HeapScheme> {
    fn fates_of(&mut self, addresses: &[Address]) -> Result<Vec<Fate>, HeapError> {
        self.fates(addresses)
    }

    fn generations_of(&mut self, addresses: &[Address]) -> Result<Vec<Generation>, HeapError> {
        self.generations(addresses)
    }
}

/// References beside their addresses, so that sorting follows no pointer.
pub(super) type Batch = Vec<(Address, Rc<Reference>)>;

/// Sorts a batch, and asks for one answer for each address.
fn ask<T>(
    batch: &mut Batch,
    question: impl FnOnce(&[Address]) -> Result<Vec<T>, HeapError>,
) -> Result<Vec<T>, Rc<str>> {
    if batch.is_empty() {
        return Ok(Vec::new());
    }
    batch.sort_unstable_by_key(|(address, _)| *address);
    let addresses: Vec<_> = batch.iter().map(|(address, _)| *address).collect();
    let answers = question(&addresses).map_err(|error| error.to_string())?;
    assert_eq!(answers.len(), batch.len(), "a runtime answers for every address");
    Ok(answers)
}

impl References {
    /// Takes the steps of one observation, made when `gc` collections had started.
    pub fn take_steps(&mut self, steps: &[Step], gc: u64, runtime: &mut dyn Verdicts) {
        self.begin_steps(steps, gc, runtime);
        self.settle();
    }

    /// The part of [`take_steps`](Self::take_steps) that needs the target still. Until [`settle`](Self::settle), handles
    /// and [`held`](Self::held) are right, but the survivors of a collection are in no map.
    pub(crate) fn begin_steps(&mut self, steps: &[Step], gc: u64, runtime: &mut dyn Verdicts) {
        self.settle();
        self.gc = gc;
        for (index, step) in steps.iter().enumerate() {
            self.settle();
            match step {
                Step::Condemn(generations) => self.condemn(*generations),
                Step::Decide if steps.get(index + 1) == Some(&Step::Reclaim) => {}
                Step::Decide => self.decide(runtime),
                Step::Reclaim => self.reclaim(runtime),
                Step::Missed(generations, why) => self.miss(*generations, why),
            }
        }
    }

    /// What the collections that have ended since the last call did to each owner's handles.
    pub fn take_changes(&mut self) -> Changes {
        self.settle();
        take(&mut self.changes)
    }

    pub fn in_collection(&self) -> bool {
        !self.condemned.is_empty()
    }

    fn condemn(&mut self, generations: Generations) {
        for generation in generations.iter().filter(|&generation| !self.condemned.contains(generation)) {
            let maps = &mut self.maps[usize::from(generation.0)];
            std::mem::swap(&mut maps.to, &mut maps.from);
            // What a late attach found in from-space before this step is there already.
            maps.from.extend(maps.to.drain());
            for reference in maps.from.values().filter(|it| it.state.get() != RefState::Forwarder) {
                reference.state.set(RefState::From);
            }
        }
        self.condemned = self.condemned.union(generations);
    }

    fn decide(&mut self, runtime: &mut dyn Verdicts) {
        for generation in 0..self.maps.len() {
            let mut batch: Batch = self.maps[generation].from.iter().map(|(&address, it)| (address, it)).collect();
            batch.retain(|(_, reference)| is_undecided(reference));
            self.judge(&mut batch, runtime);
            for (address, reference) in batch.into_iter().filter(|(_, it)| it.state.get() != RefState::From) {
                self.maps[generation].from.remove(&address);
                self.admit(reference, generation);
            }
        }
    }

    /// Asks for the fates of a batch, and brings each reference's state and address up to date. It touches no map.
    fn judge(&mut self, batch: &mut Batch, runtime: &mut dyn Verdicts) {
        let (fates, why) = match ask(batch, |addresses| runtime.fates_of(addresses)) {
            Ok(fates) => {
                (fates, "it was first held after the collector had passed the point that tells its fate".into())
            }
            Err(why) => (vec![Fate::Unknowable; batch.len()], why),
        };
        for ((address, reference), fate) in batch.iter().zip(fates) {
            match fate {
                Fate::Undecided => {}
                Fate::WillMove(to) => reference.ahead.set(to),
                Fate::Moved(to) if to != *address => self.relocate(reference, to),
                // A copy that failed forwards to itself.
                Fate::Moved(_) | Fate::Stays => reference.state.set(RefState::Live),
                Fate::Dead => self.end(reference, None),
                Fate::Unknowable => self.end(reference, Some(&why)),
            }
        }
    }

    fn reclaim(&mut self, runtime: &mut dyn Verdicts) {
        let mut batch = self.drain(Generations::ALL, |maps| &mut maps.from);
        // In address order, references that were made together are neighbours in our own memory too.
        batch.sort_unstable_by_key(|(address, _)| *address);
        let mut decided: Batch = batch.extract_if(.., |(_, reference)| !is_undecided(reference)).collect();
        self.judge(&mut batch, runtime);
        batch.append(&mut decided);
        batch.append(&mut self.drain(self.condemned, |maps| &mut maps.to));
        batch.retain_mut(|(address, reference)| {
            match (reference.state.get(), known(reference.ahead.get())) {
                (RefState::From, Some(to)) if to != *address => self.relocate(reference, to),
                (RefState::From, Some(_)) => reference.ahead.set(Address::NULL),
                (RefState::From | RefState::Forwarder, _) => self.end(reference, None),
                _ => {}
            }
            *address = reference.address.get();
            !address.is_null()
        });
        match ask(&mut batch, |addresses| runtime.generations_of(addresses)) {
            Ok(generations) => self.survivors = (batch, generations),
            Err(why) => batch.iter().for_each(|(_, reference)| self.end(reference, Some(&why))),
        }
        self.close_collection();
    }

    /// Puts the survivors of a collection into the maps of the generations where they now are.
    pub(crate) fn settle(&mut self) {
        if self.survivors.0.is_empty() {
            return;
        }
        let (survivors, generations) = take(&mut self.survivors);
        for (index, maps) in self.maps.iter_mut().enumerate() {
            let count = generations.iter().filter(|generation| usize::from(generation.0) == index).count();
            // The table that the survivors came from is warm, and most often the right size.
            let emptied = take(&mut maps.from);
            if maps.to.is_empty() {
                maps.to = emptied;
                maps.to.shrink_to(count);
            }
            maps.to.reserve(count);
        }
        for ((_, reference), generation) in survivors.into_iter().zip(generations) {
            if let Some(reference) = self.admit(reference, generation.0.into()) {
                reference.state.set(RefState::Live);
                self.report(&reference);
            }
        }
        self.report_ended();
    }

    fn miss(&mut self, generations: Generations, why: &str) {
        let why = Rc::from(why);
        let mut lost = self.drain(generations.union(self.condemned), |maps| &mut maps.to);
        lost.append(&mut self.drain(Generations::ALL, |maps| &mut maps.from));
        for (_, reference) in lost {
            // A forwarder ends with its analysis, seen or not.
            self.end(&reference, (reference.state.get() != RefState::Forwarder).then_some(&why));
        }
        self.close_collection();
    }

    fn report_ended(&mut self) {
        take(&mut self.ended).iter().filter_map(|it| it.upgrade()).for_each(|reference| self.report(&reference));
    }

    fn close_collection(&mut self) {
        self.report_ended();
        self.origins = Default::default();
        self.condemned = Generations::NONE;
    }

    /// Empties one of the two maps of each generation.
    fn drain(&mut self, generations: Generations, side: fn(&mut super::Maps) -> &mut super::Map) -> Batch {
        let mut batch = Batch::new();
        for generation in generations.iter() {
            let map = side(&mut self.maps[usize::from(generation.0)]);
            batch.reserve(map.len());
            batch.extend(map.drain());
        }
        batch
    }

    /// Enters a reference in a to-space map, unless it has ended. Gives the reference that now has that address.
    fn admit(&mut self, reference: Rc<Reference>, generation: usize) -> Option<Rc<Reference>> {
        let address = known(reference.address.get())?;
        let occupant = self.maps[generation].to.insert(address, reference.clone()).or_else(|| {
            let others =
                self.maps.iter_mut().enumerate().filter(|(index, it)| *index != generation && !it.to.is_empty());
            others.into_iter().find_map(|(_, maps)| maps.to.remove(&address))
        });
        let reference = match occupant {
            None => return Some(reference),
            Some(occupant) if self.is_new(&occupant) => self.merge(&occupant, reference),
            Some(occupant) if self.is_new(&reference) => self.merge(&reference, occupant),
            Some(occupant) => {
                self.end(&occupant, Some(&"the collector put another object at its address".into()));
                reference
            }
        };
        self.maps[generation].to.insert(address, reference.clone());
        Some(reference)
    }

    /// Whether a reference was made during this collection and has not moved, and so may be a second name for a copy.
    fn is_new(&self, reference: &Reference) -> bool {
        reference.made_in_collection.get() && reference.since.get() == Epoch::of(self.gc)
    }

    fn merge(&mut self, copy: &Reference, into: Rc<Reference>) -> Rc<Reference> {
        self.handles.merge(copy, &into);
        into
    }

    fn relocate(&mut self, reference: &Reference, to: Address) {
        reference.leave_for(to, self.gc, self.history_depth());
        reference.state.set(RefState::FromTo);
        reference.made_in_collection.set(false);
        self.totals.forwarded += 1;
    }

    /// Declares a reference dead or, given a reason, lost. The caller takes it out of its map.
    fn end(&mut self, reference: &Rc<Reference>, why_lost: Option<&Rc<str>>) {
        reference.leave_for(Address::NULL, self.gc, self.history_depth());
        match (why_lost, reference.state.replace(RefState::Dead)) {
            (Some(why), _) => {
                reference.lose(why.clone());
                self.totals.lost += 1;
            }
            (None, RefState::Forwarder) => self.totals.forwarders_ended += 1,
            (None, _) => self.totals.collected += 1,
        }
        self.ended.push(Rc::downgrade(reference));
    }

    fn history_depth(&self) -> usize {
        if self.handles.len() > LONG_HISTORIES { 0 } else { limits::HISTORY - 2 }
    }

    fn report(&mut self, reference: &Reference) {
        if !reference.changed.take() {
            return;
        }
        let change = match reference.state.get() {
            RefState::Dead => Change::Died,
            RefState::Lost => Change::Lost,
            _ => Change::Moved { from: reference.previous.get(), to: reference.address.get() },
        };
        self.handles.of(reference).for_each(|(owner, key)| self.changes.entry(owner).or_default().push((key, change)));
    }
}

fn is_undecided(reference: &Reference) -> bool {
    reference.state.get() == RefState::From && reference.ahead.get().is_null()
}
