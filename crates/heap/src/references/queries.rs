//! What handles and the maps can tell, without changing either.

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_protocol::{Address, HistoryEntry, ObjectStatus, RefState};

use super::reference::{Epoch, known};
use super::{HandleKey, Owner, References, Totals};
use crate::TypeId;

/// What a handle names now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Held {
    pub state: RefState,
    pub status: ObjectStatus,
    pub address: Option<Address>,
    pub type_id: TypeId,
    /// The old address, while the collection that moved the object lasts.
    pub forwarded_from: Option<Address>,
    /// Where a forwarder leads, or where a sliding collector is about to put the object.
    pub forwarded_to: Option<Address>,
    /// The owner's older handle of the same object.
    pub same_as: Option<HandleKey>,
    pub why_lost: Option<String>,
}

/// A held object that once lay at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FormerOccupant {
    pub key: HandleKey,
    /// From the object's address at the time.
    pub offset: u64,
    pub size: u64,
    /// The collection in which it left.
    pub left: u64,
}

impl References {
    /// `None` if the handle was released, or is another owner's.
    pub fn get(&self, owner: Owner, key: HandleKey) -> Option<Held> {
        let reference = self.handles.get(owner, key)?;
        let state = reference.state.get();
        Some(Held {
            state,
            status: reference.status(),
            address: known(reference.address.get()),
            type_id: reference.type_id,
            forwarded_from: (state == RefState::FromTo).then(|| reference.previous.get()),
            forwarded_to: known(reference.ahead.get()),
            same_as: self.handles.oldest(owner, reference).filter(|&oldest| oldest != key),
            why_lost: reference.why_lost(),
        })
    }

    pub fn history(&self, owner: Owner, key: HandleKey) -> Option<Vec<HistoryEntry>> {
        Some(self.handles.get(owner, key)?.history(self.gc))
    }

    /// For each address that one of the owner's objects has left: the last that began there, or else the last that lay
    /// around it. It costs one pass over the handles.
    pub fn former_occupants(
        &self,
        owner: Owner,
        addresses: &[Address],
        header_before: u64,
    ) -> FxHashMap<Address, FormerOccupant> {
        let (mut asked, mut occupants) = (addresses.to_vec(), FxHashMap::default());
        asked.sort_unstable();
        let rank = |occupant: &FormerOccupant| (occupant.offset == 0, occupant.left);
        for (key, reference) in self.handles.owned_by(owner) {
            let size = reference.size();
            reference.former_addresses(|origin, left: Epoch| {
                let from_origin = &asked[asked.partition_point(|&address| address < origin)..];
                let is_inside = |&&address: &&Address| address == origin || address - origin + header_before < size;
                for &address in from_origin.iter().take_while(is_inside) {
                    let occupant = FormerOccupant { key, offset: address - origin, size, left: left.widen(self.gc) };
                    let best = occupants.entry(address).or_insert(occupant);
                    if rank(&occupant) > rank(best) {
                        *best = occupant;
                    }
                }
            });
        }
        occupants
    }

    /// The address, state and status of every reference in the maps.
    pub fn mapped(&self) -> impl Iterator<Item = (Address, RefState, ObjectStatus)> {
        let entries = self.maps.iter().flat_map(|maps| maps.to.iter().chain(maps.from.iter()));
        entries.map(|(address, reference)| (address, reference.state.get(), reference.status()))
    }

    pub fn handle_count(&self) -> usize {
        self.handles.len()
    }

    pub fn totals(&self) -> Totals {
        self.totals
    }

    /// Says which invariant of the maps is broken, if any. Tests call it after every step.
    pub fn check_invariants(&self) -> Result<(), String> {
        let mut seen = FxHashSet::default();
        if !self.handles.has_right_counts() {
            return Err("the handles are miscounted".into());
        }
        for maps in &self.maps {
            let to = maps.to.iter().map(|entry| (entry, &[RefState::Live, RefState::To, RefState::FromTo][..]));
            let from = maps.from.iter().map(|entry| (entry, &[RefState::From, RefState::Forwarder][..]));
            for ((address, reference), allowed) in to.chain(from) {
                let state = reference.state.get();
                let fault = if !allowed.contains(&state) {
                    "is in the wrong map"
                } else if state != RefState::Live && !self.in_collection() {
                    "outlived its collection"
                } else if reference.address.get() != address {
                    "is mapped under another address"
                } else if !seen.insert(address) {
                    "is in two maps"
                } else if reference.handles.get().is_none() {
                    "has no holder"
                } else {
                    continue;
                };
                return Err(format!("the {state} reference at {address} {fault}"));
            }
        }
        Ok(())
    }
}
