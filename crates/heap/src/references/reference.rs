//! The identity of one object: its state, its address, and where it has been.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;

use tospace_protocol::{Address, HistoryEntry, ObjectStatus, RefState};

use super::handles::HandleKey;
use crate::{Object, TypeId};

const SIZE_UNIT: u64 = 4;

/// The low bits of a collection count. A million references may exist, so each is kept to 56 bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Epoch(u32);

impl Epoch {
    pub fn of(gc: u64) -> Self {
        Self(gc as u32)
    }

    /// The whole count, given a later one.
    pub fn widen(self, now: u64) -> u64 {
        now.saturating_sub(u64::from((now as u32).wrapping_sub(self.0)))
    }
}

/// What few references need.
#[derive(Default)]
struct Rare {
    /// Addresses before `previous`, oldest first, each with the collection that put the object there.
    older: VecDeque<(Epoch, Address)>,
    why_lost: Option<Rc<str>>,
    /// If it does not fit [`Reference::short_size`].
    size: Option<u64>,
}

/// How much is known of where an object has been.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Past {
    #[default]
    Recorded,
    /// The reference was made during the collection `since`, and has not moved.
    MadeInCollection,
    /// Its oldest moves are no longer on record.
    Forgotten,
}

/// Its fields are cells, so that one update serves every holder.
#[derive(Default)]
pub(super) struct Reference {
    pub state: Cell<RefState>,
    /// Null once the object is dead or lost.
    pub address: Cell<Address>,
    /// Where a forwarder leads, or where a sliding collector will put the object. Otherwise null.
    pub ahead: Cell<Address>,
    /// The address before this one, or null.
    pub previous: Cell<Address>,
    /// The collection that gave it `address`, or ended it.
    pub since: Cell<Epoch>,
    previous_since: Cell<Epoch>,
    pub type_id: TypeId,
    /// The head of the list of its handles.
    pub handles: Cell<Option<HandleKey>>,
    /// It moved or ended, and its holders have yet to be told.
    pub changed: Cell<bool>,
    pub past: Cell<Past>,
    /// The size of its cell when it was first held, in units of [`SIZE_UNIT`], unless [`Rare`] has that.
    short_size: u8,
    rare: Cell<Option<Box<Rare>>>,
}

impl Reference {
    pub fn new(state: RefState, Object { address, size, type_id }: Object, gc: u64) -> Self {
        let short_size = u8::try_from(size / SIZE_UNIT).ok().filter(|_| size.is_multiple_of(SIZE_UNIT));
        Self {
            state: state.into(),
            address: address.into(),
            since: Epoch::of(gc).into(),
            type_id,
            short_size: short_size.unwrap_or(0),
            rare: short_size.is_none().then(|| Box::new(Rare { size: Some(size), ..Rare::default() })).into(),
            ..Self::default()
        }
    }

    pub fn size(&self) -> u64 {
        self.with_rare(|rare| rare.size).flatten().unwrap_or(u64::from(self.short_size) * SIZE_UNIT)
    }

    /// Brings it into the processor's cache. It may lie across two lines.
    #[inline]
    pub fn prefetch(&self) {
        std::hint::black_box((self.address.get(), self.state.get(), self.handles.get()));
    }

    pub fn status(&self) -> ObjectStatus {
        match self.state.get() {
            RefState::Live | RefState::From | RefState::To | RefState::FromTo => ObjectStatus::Live,
            RefState::Forwarder => ObjectStatus::Forwarder,
            RefState::Dead => ObjectStatus::Dead,
            RefState::Lost => ObjectStatus::Lost,
        }
    }

    /// Leaves its address for `to`, which is null at the object's end. `depth` bounds the addresses before `previous`.
    #[inline]
    pub fn leave_for(&self, to: Address, gc: u64, depth: usize) {
        let displaced = (self.previous_since.replace(self.since.get()), self.previous.replace(self.address.get()));
        self.address.set(to);
        self.ahead.set(Address::NULL);
        self.since.set(Epoch::of(gc));
        self.changed.set(true);
        if self.past.get() == Past::MadeInCollection {
            self.past.set(Past::Recorded);
        }
        if displaced.1.is_null() {
            return;
        }
        let mut rare = self.rare.take();
        if depth == 0 && rare.as_ref().is_none_or(|rare| rare.older.is_empty()) {
            self.past.set(Past::Forgotten);
        } else {
            let older = &mut rare.get_or_insert_default().older;
            older.push_back(displaced);
            if older.len() > depth {
                older.drain(..older.len() - depth);
                self.past.set(Past::Forgotten);
            }
        }
        self.rare.set(rare);
    }

    /// A copy learns where it came from, which is no move of a held object.
    pub fn learn_origin(&self, origin: Address) {
        self.state.set(RefState::FromTo);
        self.previous.set(origin);
        self.previous_since.set(self.since.get());
    }

    pub fn lose(&self, why: Rc<str>) {
        let mut rare = self.rare.take().unwrap_or_default();
        rare.why_lost = Some(why);
        self.rare.set(Some(rare));
        self.state.set(RefState::Lost);
    }

    fn with_rare<T>(&self, read: impl FnOnce(&Rare) -> T) -> Option<T> {
        let rare = self.rare.take();
        let value = rare.as_deref().map(read);
        self.rare.set(rare);
        value
    }

    pub fn why_lost(&self) -> Option<String> {
        self.with_rare(|rare| rare.why_lost.as_deref().map(String::from)).flatten()
    }

    /// Calls `visit` with each address that it has left, newest first, and the collection in which it left.
    pub fn former_addresses(&self, mut visit: impl FnMut(Address, Epoch)) {
        if !self.previous.get().is_null() {
            visit(self.previous.get(), self.since.get());
        }
        self.with_rare(|rare| {
            let mut left = self.previous_since.get();
            for &(since, address) in rare.older.iter().rev() {
                visit(address, std::mem::replace(&mut left, since));
            }
        });
    }

    pub fn history(&self, now: u64) -> Vec<HistoryEntry> {
        let mut places = self.with_rare(|rare| rare.older.clone()).unwrap_or_default();
        places.extend(known(self.previous.get()).map(|address| (self.previous_since.get(), address)));
        places.push_back((self.since.get(), self.address.get()));
        let last = places.len() - 1;
        let entry = |(index, (since, address)): (usize, (Epoch, Address))| HistoryEntry {
            gc: since.widen(now),
            address: known(address),
            gap: (index == 0 && self.past.get() == Past::Forgotten)
                || (index == last && self.state.get() == RefState::Lost),
        };
        places.into_iter().enumerate().map(entry).collect()
    }
}

const _: () = assert!(size_of::<Reference>() == 56);

pub(super) fn known(address: Address) -> Option<Address> {
    (!address.is_null()).then_some(address)
}
