//! A weak map from address to reference that can give up its entries in address order at once.
//!
//! A collection takes every entry out and puts most back, in order, while the target waits. Hashing and sorting would
//! cost more than the collection, so the bulk lies in a sorted run, and only the latest entries are in a hash table.

use std::rc::{Rc, Weak};

use rustc_hash::FxBuildHasher;
use tospace_protocol::Address;
use weak_table::WeakValueHashMap;

use super::reference::Reference;

/// A reference beside its address, so that ordering follows no pointer.
pub(super) type Entry = (Address, Weak<Reference>);
pub(super) type Entries = Vec<Entry>;

/// The table joins the run when it has this many entries and an eighth of the run's, which keeps insertion amortised.
const LEAST_MERGE: usize = if cfg!(test) { 4 } else { 4096 };

/// No address is in both parts.
#[derive(Default)]
pub(super) struct Map {
    run: Entries,
    /// Fx, never an identity hash: objects a page apart would all collide.
    latest: WeakValueHashMap<Address, Weak<Reference>, FxBuildHasher>,
}

pub(super) fn sort(entries: &mut Entries) {
    entries.sort_unstable_by_key(|(address, _)| *address);
}

impl Map {
    fn index_in_run(&self, address: Address) -> Option<usize> {
        let is_within = self.run.first()?.0 <= address && address <= self.run.last()?.0;
        is_within.then(|| self.run.binary_search_by_key(&address, |(address, _)| *address).ok())?
    }

    /// True only if there is not even an expired entry.
    pub fn is_empty(&self) -> bool {
        self.run.is_empty() && self.latest.is_empty()
    }

    pub fn get(&self, address: Address) -> Option<Rc<Reference>> {
        self.index_in_run(address).map_or_else(|| self.latest.get(&address), |index| self.run[index].1.upgrade())
    }

    /// Gives the reference that had the address.
    pub fn insert(&mut self, address: Address, reference: &Rc<Reference>) -> Option<Rc<Reference>> {
        if let Some(index) = self.index_in_run(address) {
            return std::mem::replace(&mut self.run[index].1, Rc::downgrade(reference)).upgrade();
        }
        let displaced = self.latest.insert(address, reference.clone());
        if self.latest.len() >= LEAST_MERGE.max(self.run.len() / 8) {
            self.merge_latest();
        }
        displaced
    }

    pub fn remove(&mut self, address: Address) -> Option<Rc<Reference>> {
        match self.index_in_run(address) {
            Some(index) => std::mem::take(&mut self.run[index].1).upgrade(),
            None => self.latest.remove(&address),
        }
    }

    /// Adds sorted entries whose addresses have no reference here.
    pub fn extend(&mut self, entries: Entries) {
        if entries.len() < self.run.len() / 8 {
            // A few that join a large generation must not pay for all of it.
            let held = entries.into_iter().filter_map(|(address, reference)| Some((address, reference.upgrade()?)));
            held.for_each(|(address, reference)| drop(self.insert(address, &reference)));
        } else if !entries.is_empty() {
            self.merge_latest();
            self.merge(entries);
        }
    }

    /// Empties the map. The entries are sorted, and some may have expired.
    pub fn take(&mut self) -> Entries {
        self.merge_latest();
        std::mem::take(&mut self.run)
    }

    pub fn iter(&self) -> impl Iterator<Item = (Address, Rc<Reference>)> {
        let run = self.run.iter().filter_map(|(address, reference)| Some((*address, reference.upgrade()?)));
        self.latest.iter().map(|(&address, reference)| (address, reference)).chain(run)
    }

    /// Frees what expired entries take.
    pub fn sweep(&mut self) {
        self.merge_latest();
        self.run.retain(|(_, reference)| reference.strong_count() > 0);
        self.run.shrink_to_fit();
    }

    fn merge_latest(&mut self) {
        if !self.latest.is_empty() {
            let latest = std::mem::take(&mut self.latest).into_iter();
            let mut entries = Vec::from_iter(latest.map(|(address, reference)| (address, Rc::downgrade(&reference))));
            sort(&mut entries);
            self.merge(entries);
        }
    }

    /// A new entry takes the place of an expired one at its address. It works in place, and follows no pointer.
    fn merge(&mut self, entries: Entries) {
        let mut unmoved = self.run.len();
        if unmoved == 0 {
            self.run = entries;
            return;
        }
        // Growing by doubling would waste up to half.
        self.run.reserve_exact(entries.len());
        self.run.resize_with(unmoved + entries.len(), Entry::default);
        for (before, entry) in entries.into_iter().enumerate().rev() {
            while unmoved > 0 && self.run[unmoved - 1].0 > entry.0 {
                self.run.swap(unmoved - 1, unmoved + before);
                unmoved -= 1;
            }
            self.run[unmoved + before] = entry;
        }
        self.run.dedup_by(|new, old| {
            let is_same = new.0 == old.0;
            if is_same {
                std::mem::swap(new, old);
            }
            is_same
        });
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn agrees_with_a_strong_map_whose_entries_are_dropped() {
        let (mut map, mut model, mut random) = (Map::default(), BTreeMap::new(), fastrand::Rng::with_seed(1));
        let name = |reference: Option<Rc<Reference>>| reference.as_ref().map(Rc::as_ptr);
        for _ in 0..5000 {
            let (address, new) = (Address(random.u64(1..200)), Rc::<Reference>::default());
            match random.u8(..12) {
                0..5 => assert_eq!(name(map.insert(address, &new)), name(model.insert(address, new))),
                5 => assert_eq!(name(map.remove(address)), name(model.remove(&address))),
                6..10 => drop(model.remove(&address)),
                10 => {
                    let free = (address.0..200).step_by(random.usize(1..50)).map(Address);
                    let free = Vec::from_iter(free.filter(|address| !model.contains_key(address)));
                    map.extend(free.into_iter().map(|at| (at, Rc::downgrade(model.entry(at).or_default()))).collect());
                }
                _ => {
                    let entries = map.take();
                    assert!(entries.is_sorted_by(|one, next| one.0 < next.0));
                    map.extend(entries);
                }
            }
            assert_eq!(name(map.get(address)), name(model.get(&address).cloned()));
            assert_eq!(map.iter().count(), model.len());
        }
    }
}
