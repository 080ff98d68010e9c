//! Handles: the strong holders of references, each with its owner.

use std::fmt::Write;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering};

use compact_str::{CompactString, ToCompactString};
use rustc_hash::FxHashMap;
use slotmap::{Key, KeyData, SlotMap};
use tospace_protocol::Handle;

use super::reference::Reference;

slotmap::new_key_type! {
    /// A handle, before it is spelled for a client.
    pub struct HandleKey;
}

/// A client or a watchpoint. One object has one handle for each owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Owner(u32);

impl Owner {
    /// An owner unlike any other.
    pub fn fresh() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// Spells the keys of one table as `h7`, `h7.1` once the slot is reused, and `h7.1.2` in a later table, so that a
/// handle to an earlier target is never taken for one to this target.
#[derive(Clone, Copy, Debug, Default)]
pub struct HandleFormat {
    pub table: u32,
}

impl HandleFormat {
    pub fn format(self, key: HandleKey) -> Handle {
        let bits = key.data().as_ffi();
        let (index, reuses) = (bits as u32, bits >> 33);
        let mut text = CompactString::const_new("h");
        text.push_str(&index.to_compact_string());
        let _ = match (reuses, self.table) {
            (0, 0) => Ok(()),
            (_, 0) => write!(text, ".{reuses}"),
            (_, table) => write!(text, ".{reuses}.{table}"),
        };
        Handle(text)
    }

    pub fn parse(self, handle: &Handle) -> Option<HandleKey> {
        let mut parts = handle.0.strip_prefix('h')?.split('.');
        let mut number = || parts.next().map_or(Some(0), |part| part.parse::<u32>().ok());
        let (index, reuses, table) = (number()?, number()?, number()?);
        let key = KeyData::from_ffi(u64::from(reuses) << 33 | u64::from(index));
        (table == self.table && parts.next().is_none()).then(|| key.into())
    }
}

struct Slot {
    reference: Rc<Reference>,
    owner: Owner,
    /// Orders two handles by age, modulo 2^32.
    serial: u32,
    /// The next handle of the same reference.
    next: Option<HandleKey>,
}

#[derive(Default)]
pub(super) struct HandleTable {
    slots: SlotMap<HandleKey, Slot>,
    serial: u32,
    /// How many handles each owner has. None has zero.
    counts: FxHashMap<Owner, usize>,
    /// The handles that have a `next`.
    linked: usize,
}

impl HandleTable {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn reserve(&mut self, count: usize) {
        self.slots.reserve(count);
    }

    pub fn get(&self, owner: Owner, key: HandleKey) -> Option<&Rc<Reference>> {
        self.slots.get(key).filter(|slot| slot.owner == owner).map(|slot| &slot.reference)
    }

    pub fn of(&self, reference: &Reference) -> impl Iterator<Item = (Owner, HandleKey)> {
        std::iter::successors(reference.handles.get(), |&key| self.slots[key].next)
            .map(|key| (self.slots[key].owner, key))
    }

    /// The owner of all handles, if no reference has two. A reference then tells its holder with no look at the table.
    pub fn sole_owner(&self) -> Option<Owner> {
        self.counts.keys().next().copied().filter(|_| self.counts.len() == 1 && self.linked == 0)
    }

    pub fn has_right_counts(&self) -> bool {
        self.linked == self.slots.values().filter(|slot| slot.next.is_some()).count()
            && self.counts.values().sum::<usize>() == self.len()
            && self.counts.iter().all(|(&owner, &count)| count > 0 && self.owned_by(owner).count() == count)
    }

    /// Brings a reference's first handle into the processor's cache.
    pub fn prefetch(&self, reference: &Reference) {
        std::hint::black_box(reference.handles.get().map(|key| self.slots.contains_key(key)));
    }

    pub fn owned_by(&self, owner: Owner) -> impl Iterator<Item = (HandleKey, &Rc<Reference>)> {
        self.slots.iter().filter(move |(_, slot)| slot.owner == owner).map(|(key, slot)| (key, &slot.reference))
    }

    /// The owner's oldest handle of a reference. It has several only after a merge.
    pub fn oldest(&self, owner: Owner, reference: &Reference) -> Option<HandleKey> {
        let age = |key: &HandleKey| self.serial.wrapping_sub(self.slots[*key].serial);
        self.of(reference).filter(|&(holder, _)| holder == owner).map(|(_, key)| key).max_by_key(age)
    }

    /// It tells the handles that are made after this call from the older ones.
    pub fn serial(&self) -> u32 {
        self.serial
    }

    pub fn is_newer(&self, key: HandleKey, than: u32) -> bool {
        self.serial.wrapping_sub(self.slots[key].serial) < self.serial.wrapping_sub(than)
    }

    pub fn hold(&mut self, owner: Owner, reference: Rc<Reference>) -> HandleKey {
        if let Some(key) = self.oldest(owner, &reference) {
            return key;
        }
        self.serial = self.serial.wrapping_add(1);
        *self.counts.entry(owner).or_default() += 1;
        self.linked += usize::from(reference.handles.get().is_some());
        self.slots.insert_with_key(|key| {
            let next = reference.handles.replace(Some(key));
            Slot { reference, owner, serial: self.serial, next }
        })
    }

    pub fn release(&mut self, key: HandleKey) {
        let Some(slot) = self.slots.get(key) else { return };
        let before = self.of(&slot.reference).map(|(_, other)| other).find(|&it| self.slots[it].next == Some(key));
        self.linked -= usize::from(before.or(slot.next).is_some());
        if *self.counts.entry(slot.owner).and_modify(|count| *count -= 1).or_default() == 0 {
            self.counts.remove(&slot.owner);
        }
        match before {
            Some(before) => self.slots[before].next = slot.next,
            None => slot.reference.handles.set(slot.next),
        }
        self.slots.remove(key);
    }

    /// Gives every handle of `from` to `into`: both turned out to be one object.
    pub fn merge(&mut self, from: &Reference, into: &Rc<Reference>) {
        let mut next = from.handles.take();
        self.linked += usize::from(next.and(into.handles.get()).is_some());
        while let Some(key) = next {
            let slot = &mut self.slots[key];
            slot.reference = into.clone();
            next = std::mem::replace(&mut slot.next, into.handles.replace(Some(key)));
        }
    }
}
