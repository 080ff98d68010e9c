//! The reference machine: one identity for each held object, kept through collections.
//!
//! Each generation has a weak map from address to reference for its to-space, and one for its from-space. Handles hold
//! references strongly, so a reference that nobody holds leaves its map.

mod handles;
mod queries;
mod reference;
mod steps;
#[cfg(test)]
mod tests;

use std::rc::{Rc, Weak};

use rustc_hash::{FxBuildHasher, FxHashMap};
use tospace_protocol::{Address, RefState};
use weak_table::WeakValueHashMap;

use self::handles::HandleTable;
pub use self::handles::{HandleKey, Owner, Spelling};
pub use self::queries::Held;
use self::reference::Reference;
use self::steps::Batch;
pub use self::steps::{Change, Changes, Verdicts};
use crate::{Generation, Generations, Object, Role};

/// Fx, never an identity hash: objects a page apart would all collide.
type Map = WeakValueHashMap<Address, Weak<Reference>, FxBuildHasher>;

#[derive(Default)]
struct Maps {
    to: Map,
    from: Map,
}

/// An object that a client asks to hold.
#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    pub object: Object,
    pub role: Role,
    /// Set if the object is a forwarder.
    pub forwarded_to: Option<Address>,
    pub generation: Generation,
}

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
    /// Those of the last collection, each with its generation, until they are settled in the maps.
    survivors: (Batch, Vec<Generation>),
    changes: Changes,
    releases_since_sweep: usize,
    totals: Totals,
}

impl References {
    /// The owner's handle for an object. During a collection, follow it with [`Step::Decide`](crate::Step::Decide).
    pub fn hold(&mut self, owner: Owner, sighting: Sighting) -> HandleKey {
        let Sighting { object, role, forwarded_to, generation } = sighting;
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
            let reference = Rc::new(Reference::new(state, object.address, object.type_id, self.gc));
            reference.made_in_collection.set(!self.condemned.is_empty());
            if let (RefState::To, Some(&origin)) = (state, self.origins.get(&object.address)) {
                reference.learn_origin(origin);
            }
            if let Some(copy) = forwarded_to {
                reference.ahead.set(copy);
                self.origins.insert(copy, object.address);
                if let Some(copy) = self.lookup(copy, true).filter(|copy| copy.state.get() == RefState::To) {
                    copy.learn_origin(object.address);
                }
            }
            let maps = &mut self.maps[usize::from(generation.0)];
            let map = if matches!(state, RefState::From | RefState::Forwarder) { &mut maps.from } else { &mut maps.to };
            map.insert(object.address, reference.clone());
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
        // An expired entry costs memory and iteration until it is swept. This keeps sweeps amortised.
        self.releases_since_sweep += 1;
        if self.releases_since_sweep > self.handles.len() {
            self.releases_since_sweep = 0;
            for map in self.maps.iter_mut().flat_map(|maps| [&mut maps.to, &mut maps.from]) {
                map.remove_expired();
                map.shrink_to_fit();
            }
        }
    }

    pub fn release_all(&mut self, owner: Owner) {
        let keys: Vec<_> = self.handles.owned_by(owner).map(|(key, _)| key).collect();
        keys.into_iter().for_each(|key| self.release(owner, key));
    }

    /// The generations that have references in them, or had until a verdict that is reported when the collection ends.
    pub fn held(&self) -> Generations {
        let is_held = |generation: &Generation| {
            let maps = &self.maps[usize::from(generation.0)];
            maps.to.values().chain(maps.from.values()).next().is_some()
        };
        let is_owed = self.ended.iter().any(|reference| reference.strong_count() > 0);
        let owed = if is_owed { self.condemned } else { Generations::NONE };
        Generations::ALL.iter().filter(is_held).chain(self.survivors.1.iter().copied()).fold(owed, Generations::with)
    }

    /// Makes room for `count` more handles in one step, since growing by doubling wastes up to half.
    pub fn reserve(&mut self, count: usize) {
        self.handles.reserve(count);
    }

    fn lookup(&self, address: Address, only_copies: bool) -> Option<Rc<Reference>> {
        let from = self.maps.iter().map(|maps| &maps.from).filter(|_| !only_copies);
        let maps = from.chain(self.maps.iter().map(|maps| &maps.to));
        maps.filter(|map| !map.is_empty()).find_map(|map| map.get(&address))
    }
}
