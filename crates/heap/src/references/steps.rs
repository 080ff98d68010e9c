//! The steps that a collection drives: condemn, decide, reclaim and missed.

use std::mem::take;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tospace_protocol::{Address, RefState, limits};

use super::fates::{BATCH, FateBatch, FateSource, FinalFate};
use super::map::{Entries, Entry, Map, sort};
use super::reference::{Epoch, Past, Reference, known};
use super::{HandleKey, Maps, Owner, References};
use crate::{Fate, Generations, Step};

/// With more handles than this, each object's history is only its last move, so that memory stays small.
const LONG_HISTORIES: usize = 100_000;

/// References that are fetched together: few enough that they stay in the first-level cache, and their pages in the TLB.
const PREFETCHED: usize = 128;

/// What a collection did to a held object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Moved { from: Address, to: Address },
    Died,
    Lost,
}

impl Change {
    fn is_end(&self) -> bool {
        !matches!(self, Self::Moved { .. })
    }
}

pub type Changes = FxHashMap<Owner, Vec<(HandleKey, Change)>>;

/// A collection that is over for the target, and not yet for the references.
pub(super) struct Outcome {
    /// Everything that was in the maps of the condemned generations, the survivors under their new addresses.
    entries: Entries,
    /// For those entries in turn.
    batches: Vec<FateBatch<FinalFate>>,
    /// Those that have survivors.
    pub generations: Generations,
}

impl References {
    /// Takes the steps of one observation, made when `gc` collections had started.
    pub fn take_steps(&mut self, steps: &[Step], gc: u64, runtime: &mut dyn FateSource) {
        self.begin_steps(steps, gc, runtime);
        self.settle();
    }

    /// The part of [`take_steps`](Self::take_steps) that needs the target stopped. Until [`settle`](Self::settle), only
    /// [`held`](Self::held) and [`in_collection`](Self::in_collection) are right.
    pub(crate) fn begin_steps(&mut self, steps: &[Step], gc: u64, runtime: &mut dyn FateSource) {
        self.settle();
        self.gc = gc;
        for (index, step) in steps.iter().enumerate() {
            self.settle();
            let ending = steps[index..].iter().find(|it| !matches!(it, Step::Condemn(_) | Step::Decide));
            match (step, ending == Some(&Step::Reclaim)) {
                (Step::Condemn(generations), is_ending) => self.condemn(*generations, is_ending),
                (Step::Decide, true) => {}
                (Step::Decide, false) => self.decide(runtime),
                (Step::Reclaim, _) => self.reclaim(runtime),
                (Step::Missed(generations, why), _) => self.miss(*generations, why),
            }
        }
    }

    /// What the collections that have ended since the last call did to each owner's handles. An owner that is
    /// `behind` is spared moves, and so may get an empty list.
    pub fn take_changes(&mut self, behind: &[Owner]) -> Changes {
        self.behind.extend(behind);
        self.settle();
        for owner in take(&mut self.behind) {
            // Those that were settled before this call.
            self.changes.entry(owner).and_modify(|changes| changes.retain(|(_, change)| change.is_end()));
        }
        take(&mut self.changes)
    }

    pub fn in_collection(&self) -> bool {
        !self.condemned.is_empty()
    }

    /// If the collection ends in the same observation, nobody can see the states in between.
    fn condemn(&mut self, generations: Generations, is_ending: bool) {
        for generation in generations.iter().filter(|&generation| !self.condemned.contains(generation)) {
            let maps = &mut self.maps[usize::from(generation.0)];
            std::mem::swap(&mut maps.to, &mut maps.from);
            // What a late attach found in from-space before this step is there already.
            for (address, reference) in take(&mut maps.to).iter() {
                maps.from.insert(address, &reference);
            }
            if !is_ending {
                let condemned = maps.from.iter().filter(|(_, it)| it.state.get() != RefState::Forwarder);
                condemned.for_each(|(_, reference)| reference.state.set(RefState::From));
            }
        }
        self.condemned = self.condemned.union(generations);
    }

    fn decide(&mut self, runtime: &mut dyn FateSource) {
        for generation in 0..self.maps.len() {
            let (mut entries, mut decided) = (self.maps[generation].from.take(), Entries::new());
            for batch in entries.chunks_mut(BATCH) {
                let held = batch.iter_mut().filter_map(|entry| Some((entry.1.upgrade()?, entry)));
                let undecided = Vec::from_iter(held.filter(|(reference, _)| known_fate(reference).is_none()));
                let answer = FateBatch::ask(&Vec::from_iter(undecided.iter().map(|(_, entry)| entry.0)), runtime);
                for ((reference, entry), &fate) in undecided.into_iter().zip(&answer.fates) {
                    self.apply(&reference, fate, &answer.why);
                    if reference.state.get() != RefState::From {
                        decided.push((reference.address.get(), take(&mut entry.1)));
                    }
                }
            }
            entries.retain(|(_, reference)| reference.strong_count() > 0);
            self.maps[generation].from.extend(entries);
            decided.retain(|(address, _)| !address.is_null());
            self.admit_all(decided, generation);
        }
    }

    /// Brings a reference's state and address up to date. It touches no map.
    fn apply(&mut self, reference: &Rc<Reference>, fate: Fate, why_lost: &Rc<str>) {
        match fate {
            Fate::Undecided => {}
            Fate::WillMove(to) => {
                reference.ahead.set(to);
                self.has_known_fates = true;
            }
            Fate::Moved(to) if to != reference.address.get() => self.relocate(reference, to),
            // A copy that failed forwards to itself.
            Fate::Moved(_) | Fate::Stays => {
                reference.state.set(RefState::Live);
                reference.ahead.set(Address::NULL);
            }
            Fate::Dead => self.end(reference, None),
            Fate::Unknowable => self.end(reference, Some(why_lost)),
        }
    }

    /// Only asks and takes notes: a pass over a million references would cost the target more than its collection.
    fn reclaim(&mut self, runtime: &mut dyn FateSource) {
        let mut entries = self.drain(Generations::ALL, |maps| &mut maps.from);
        let close = |batch: &mut [Entry]| self.final_fates(batch, runtime).close(batch, runtime);
        let mut batches = Vec::from_iter(entries.chunks_mut(BATCH).map(close));
        let mut copies = self.drain(self.condemned, |maps| &mut maps.to);
        batches.push(FateBatch::of(vec![Fate::Stays; copies.len()]).close(&mut copies, runtime));
        entries.append(&mut copies);
        let mut generations = Generations::NONE;
        for ending in batches.iter().flat_map(|answer| &answer.fates) {
            if let FinalFate::In(generation) = ending {
                generations = generations.with(*generation);
            }
        }
        self.outcome = Some(Outcome { entries, batches, generations });
        self.close_collection();
    }

    fn final_fates(&self, batch: &[Entry], runtime: &mut dyn FateSource) -> FateBatch {
        let addresses = batch.iter().map(|(address, _)| *address);
        if !self.has_known_fates {
            return FateBatch::ask(&Vec::from_iter(addresses), runtime);
        }
        let known = Vec::from_iter(batch.iter().map(|(_, it)| it.upgrade().and_then(|it| known_fate(&it))));
        let open = addresses.zip(&known).filter(|(_, fate)| fate.is_none()).map(|(address, _)| address);
        let FateBatch { fates, why } = FateBatch::ask(&Vec::from_iter(open), runtime);
        let mut answers = fates.into_iter();
        FateBatch { fates: known.into_iter().filter_map(|fate| fate.or_else(|| answers.next())).collect(), why }
    }

    /// Applies the last collection's fates, and enters its survivors in the generations where they now are.
    pub(crate) fn settle(&mut self) {
        let Some(Outcome { mut entries, batches, generations }) = self.outcome.take() else { return };
        // The survivors of one generation keep their places in `entries`. Most often that is all of them.
        let (first, mut others) = (generations.iter().next().map(FinalFate::In), <[Entries; 8]>::default());
        let (mut rest, sole_owner) = (&mut entries[..], self.handles.sole_owner());
        let (mut references, mut moves, mut any_moved) = (Vec::new(), Vec::new(), false);
        let wants_moves = sole_owner.is_some_and(|owner| !self.behind.contains(&owner));
        moves.reserve_exact(if wants_moves { rest.len() } else { 0 });
        for (fates, why) in batches.iter().flat_map(|it| it.fates.chunks(PREFETCHED).map(|fates| (fates, &it.why))) {
            let batch = rest.split_off_mut(..fates.len()).expect("every entry has a fate");
            // In loops of their own, the processor waits for many scattered references and handles at once.
            references.extend(batch.iter().map(|(_, reference)| reference.upgrade().inspect(|it| it.prefetch())));
            if sole_owner.is_none() {
                references.iter().flatten().for_each(|reference| self.handles.prefetch(reference));
            }
            for ((entry, reference), &ending) in batch.iter_mut().zip(references.drain(..)).zip(fates) {
                let Some(reference) = reference else { continue };
                match ending {
                    FinalFate::In(generation) => {
                        self.apply(&reference, Fate::Moved(entry.0), why);
                        reference.state.set(RefState::Live);
                        if sole_owner.is_none() {
                            self.report(&reference);
                        } else if let Some(change) = take_change(&reference) {
                            any_moved = true;
                            moves.extend(reference.handles.get().filter(|_| wants_moves).map(|key| (key, change)));
                        }
                        others[usize::from(generation.0)].extend((Some(ending) != first).then(|| take(entry)));
                    }
                    FinalFate::Dead => self.end(&reference, None),
                    FinalFate::Unknowable => self.end(&reference, Some(why)),
                }
            }
        }
        if let Some(owner) = sole_owner.filter(|_| any_moved) {
            let changes = self.changes.entry(owner).or_default();
            moves.splice(..0, take(changes));
            *changes = moves;
        }
        let mut endings = batches.iter().flat_map(|answer| &answer.fates).copied();
        entries.retain(|_| endings.next() == first);
        entries.shrink_to_fit();
        if let Some(FinalFate::In(generation)) = first {
            others[usize::from(generation.0)] = entries;
        }
        others.into_iter().enumerate().for_each(|(generation, entries)| self.admit_all(entries, generation));
        self.report_ended();
    }

    fn miss(&mut self, generations: Generations, why: &str) {
        let why = Rc::from(why);
        let mut lost = self.drain(generations.union(self.condemned), |maps| &mut maps.to);
        lost.append(&mut self.drain(Generations::ALL, |maps| &mut maps.from));
        for reference in lost.into_iter().filter_map(|(_, reference)| reference.upgrade()) {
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
        self.unswept = self.unswept.without(self.condemned);
        (self.origins, self.has_known_fates, self.condemned) = Default::default();
    }

    /// Empties one of the two maps of each generation. The entries are sorted, and none has expired: nothing follows
    /// the object of one that has, so its address may be anything by now.
    fn drain(&mut self, generations: Generations, side: fn(&mut Maps) -> &mut Map) -> Entries {
        let mut all = Map::default();
        for generation in generations.iter() {
            let map = side(&mut self.maps[usize::from(generation.0)]);
            if self.unswept.contains(generation) {
                map.sweep();
            }
            all.extend(map.take());
        }
        all.take()
    }

    /// Enters references in a to-space map.
    fn admit_all(&mut self, mut entries: Entries, generation: usize) {
        sort(&mut entries);
        let (maps, mut last) = (Vec::from_iter(self.maps.iter().map(|it| &it.to).filter(|it| !it.is_empty())), None);
        let is_taken = |&mut (address, _): &mut (Address, _)| {
            last.replace(address) == Some(address) || maps.iter().any(|map| map.get(address).is_some())
        };
        let latecomers = Vec::from_iter(entries.extract_if(.., is_taken).filter_map(|(_, it)| it.upgrade()));
        self.maps[generation].to.extend(entries);
        latecomers.into_iter().for_each(|reference| self.contest(reference, generation));
    }

    /// Enters a reference at an address that another has. Either they are one object, or the other is lost.
    fn contest(&mut self, reference: Rc<Reference>, generation: usize) {
        let address = reference.address.get();
        let reference = match self.maps.iter_mut().find_map(|maps| maps.to.remove(address)) {
            None => reference,
            Some(occupant) if self.is_new(&occupant) => self.merge(&occupant, reference),
            Some(occupant) if self.is_new(&reference) => self.merge(&reference, occupant),
            Some(occupant) => {
                self.end(&occupant, Some(&"the collector put another object at its address".into()));
                reference
            }
        };
        self.maps[generation].to.insert(address, &reference);
        self.unswept = Generations::ALL;
    }

    /// Whether a reference was made during this collection and has not moved, and so may be a second name for a copy.
    fn is_new(&self, reference: &Reference) -> bool {
        reference.past.get() == Past::MadeInCollection && reference.since.get() == Epoch::of(self.gc)
    }

    fn merge(&mut self, copy: &Reference, into: Rc<Reference>) -> Rc<Reference> {
        self.handles.merge(copy, &into);
        into
    }

    fn relocate(&mut self, reference: &Reference, to: Address) {
        reference.leave_for(to, self.gc, self.history_depth());
        reference.state.set(RefState::FromTo);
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
        let Some(change) = take_change(reference) else { return };
        for (owner, key) in self.handles.of(reference) {
            let is_wanted = change.is_end() || !self.behind.contains(&owner);
            self.changes.entry(owner).or_default().extend(is_wanted.then_some((key, change)));
        }
    }
}

/// What a reference's holders have yet to be told.
fn take_change(reference: &Reference) -> Option<Change> {
    reference.changed.take().then(|| match reference.state.get() {
        RefState::Dead => Change::Died,
        RefState::Lost => Change::Lost,
        _ => Change::Moved { from: reference.previous.get(), to: reference.address.get() },
    })
}

/// The fate of a condemned reference, if the runtime need not be asked for it again.
fn known_fate(reference: &Reference) -> Option<Fate> {
    match reference.state.get() {
        RefState::Forwarder => Some(Fate::Dead),
        _ => known(reference.ahead.get()).map(Fate::Moved),
    }
}
