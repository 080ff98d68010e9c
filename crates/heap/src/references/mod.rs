//! The reference machine: one identity for each held object, kept through collections.
//!
//! Each generation has a weak map from address to reference for its to-space, and one for its from-space. Handles hold
//! references strongly, so a reference that nobody holds leaves its map.

mod fates;
mod handles;
mod map;
mod queries;
mod reference;
mod steps;
#[cfg(test)]
mod tests;

use std::rc::{Rc, Weak};

use rustc_hash::FxHashMap;
use tospace_protocol::{Address, RefState};

pub use self::fates::FateSource;
use self::handles::HandleTable;
pub use self::handles::{HandleFormat, HandleKey, Owner};
use self::map::Map;
pub use self::queries::{FormerOccupant, Held};
use self::reference::{Past, Reference};
use self::steps::Outcome;
pub use self::steps::{Change, Changes};
use crate::{Generation, Generations, Object, Role};

#[derive(Default)]
struct Maps {
    to: Map,
    from: Map,
}

/// An object that a client asks to hold.
#[derive(Clone, Copy, Debug)]
pub struct FoundObject {
    pub object: Object,
    pub role: Role,
    /// Set if the object is a forwarder.
    pub forwarded_to: Option<Address>,
    pub generation: Generation,
}

#[derive(Clone, Copy, Debug)]
pub struct Checkpoint(u32);

/// Running totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub forwarded: u64,
    pub collected: u64,
    pub forwarders_ended: u64,
    pub lost: u64,
}

/// Every reference into one heap, and the handles that hold them.
#[derive(Default)]
pub struct References {
    maps: [Maps; 8],
    handles: HandleTable,
    /// The generations of the collection under way.
    condemned: Generations,
    /// The count of collections started, as of the last step.
    gc: u64,
    /// For the collection under way: the old address of each copy whose forwarder has had a reference.
    origins: FxHashMap<Address, Address>,
    /// References that left the maps during the collection under way.
    ended: Vec<Weak<Reference>>,
    /// True if the collection under way has a forwarder, or a reference that will move.
    has_known_fates: bool,
    outcome: Option<Outcome>,
    changes: Changes,
    behind: Vec<Owner>,
    releases_since_sweep: usize,
    /// The generations whose maps may have expired entries.
    unswept: Generations,
    totals: Totals,
}

impl References {
    /// The owner's handle for an object. During a collection, follow it with [`Step::Decide`](crate::Step::Decide).
    pub fn hold(&mut self, owner: Owner, found: FoundObject) -> HandleKey {
        let FoundObject { object, role, forwarded_to, generation } = found;
        let reference = self.lookup(object.address, role == Role::Copies).unwrap_or_else(|| {
            let (state, generation) = match (role, forwarded_to) {
                (_, Some(_)) => (RefState::Forwarder, generation),
                // A copy waits in a condemned generation's to-space map, where the end of the collection finds it.
                (Role::Copies, _) if !self.condemned.is_empty() => {
                    (RefState::To, self.condemned.iter().next().unwrap_or(generation))
                }
                (Role::Condemned, _) => (RefState::From, generation),
                _ if self.condemned.contains(generation) => (RefState::From, generation),
                _ => (RefState::Live, generation),
            };
            let reference = Rc::new(Reference::new(state, object, self.gc));
            reference.past.set(if self.condemned.is_empty() { Past::Recorded } else { Past::MadeInCollection });
            if let (RefState::To, Some(&origin)) = (state, self.origins.get(&object.address)) {
                reference.learn_origin(origin);
            }
            if let Some(copy) = forwarded_to {
                reference.ahead.set(copy);
                self.has_known_fates = true;
                self.origins.insert(copy, object.address);
                if let Some(copy) = self.lookup(copy, true).filter(|copy| copy.state.get() == RefState::To) {
                    copy.learn_origin(object.address);
                }
            }
            let maps = &mut self.maps[usize::from(generation.0)];
            let map = if matches!(state, RefState::From | RefState::Forwarder) { &mut maps.from } else { &mut maps.to };
            map.insert(object.address, &reference);
            reference
        });
        self.handles.hold(owner, reference)
    }

    /// Another owner's handle for the object that a handle names.
    pub fn share(&mut self, owner: Owner, key: HandleKey, with: Owner) -> Option<HandleKey> {
        let reference = self.handles.get(owner, key)?.clone();
        Some(self.handles.hold(with, reference))
    }

    /// Ends a handle, if it is the owner's.
    pub fn release(&mut self, owner: Owner, key: HandleKey) {
        if self.handles.get(owner, key).is_none() {
            return;
        }
        self.handles.release(key);
        self.unswept = Generations::ALL;
        // An expired entry costs memory and iteration until it is swept. This keeps sweeps amortised.
        self.releases_since_sweep += 1;
        if self.releases_since_sweep > self.handles.len() {
            (self.releases_since_sweep, self.unswept) = Default::default();
            self.maps.iter_mut().flat_map(|maps| [&mut maps.to, &mut maps.from]).for_each(Map::sweep);
        }
    }

    pub fn release_all(&mut self, owner: Owner) {
        self.release_where(owner, |_, _| true);
    }

    /// This moment, for [`roll_back`](Self::roll_back).
    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint(self.handles.serial())
    }

    /// Ends the handles that the owner has got since a checkpoint. Those that it had, and asked for again, stay.
    pub fn roll_back(&mut self, owner: Owner, to: Checkpoint) {
        self.release_where(owner, |handles, key| handles.is_newer(key, to.0));
    }

    fn release_where(&mut self, owner: Owner, which: impl Fn(&HandleTable, HandleKey) -> bool) {
        let keys = self.handles.owned_by(owner).map(|(key, _)| key).filter(|&key| which(&self.handles, key));
        Vec::from_iter(keys).into_iter().for_each(|key| self.release(owner, key));
    }

    /// Whether [`hold`](Self::hold) would give a handle that the owner has already.
    pub fn is_held(&self, owner: Owner, object: Address, role: Role) -> bool {
        self.lookup(object, role == Role::Copies).is_some_and(|it| self.handles.oldest(owner, &it).is_some())
    }

    /// The generations that have references in them, or had until a death that is reported when the collection ends.
    pub fn held(&self) -> Generations {
        let is_held = |generation: &Generation| {
            let maps = &self.maps[usize::from(generation.0)];
            maps.to.iter().chain(maps.from.iter()).next().is_some()
        };
        let is_owed = self.ended.iter().any(|reference| reference.strong_count() > 0);
        let owed = if is_owed { self.condemned } else { Generations::NONE };
        let surviving = self.outcome.as_ref().map_or(Generations::NONE, |outcome| outcome.generations);
        Generations::ALL.iter().filter(is_held).fold(owed.union(surviving), Generations::with)
    }

    /// Makes room for `count` more handles in one step, since growing by doubling wastes up to half.
    pub fn reserve(&mut self, count: usize) {
        self.handles.reserve(count);
    }

    fn lookup(&self, address: Address, only_copies: bool) -> Option<Rc<Reference>> {
        let from = self.maps.iter().map(|maps| &maps.from).filter(|_| !only_copies);
        let maps = from.chain(self.maps.iter().map(|maps| &maps.to));
        maps.filter(|map| !map.is_empty()).find_map(|map| map.get(address))
    }
}
