//! The entries of arrays, of `Map`, `Set`, `WeakMap` and `WeakSet`, and of objects that serve as dictionaries.

use std::ops::ControlFlow;

use tospace_heap::{CollectionEntry, HeapError, Value};
use tospace_target::Address;

use super::{ELEMENTS, ELEMENTS_FIELD, FIRST_OWN_FIELD, Objects, PROPERTIES_FIELD, Ref};
use crate::layout::Kind;

/// The bits of a double that mark a hole.
const HOLE_NAN: u64 = 0xfff7_ffff_fff7_ffff;
/// Entries that are read at once.
const BATCH: u64 = 4096;

pub fn hole() -> Value {
    Value::Text("<empty>".into())
}

/// An element of an array of doubles.
pub fn double(bits: u64) -> Value {
    if bits == HOLE_NAN { hole() } else { Value::Float(f64::from_bits(bits)) }
}

/// The entries of a backing store or a hash table, which lie side by side in it.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    pub store: Ref<'a>,
    first: Address,
    entry_words: u64,
    /// Entries that may be in use, from the first on.
    used: u64,
    pub length: u64,
    pub capacity: u64,
}

impl<'a> Objects<'a> {
    /// An array's backing store has no length but its capacity.
    pub fn table(&self, store: Ref<'a>) -> Result<Option<Table<'a>>, HeapError> {
        let element = |index: u64| store.address + ELEMENTS + 8 * index;
        let (prefix, entry_words) = match store.kind() {
            Kind::FixedArray | Kind::FixedDoubleArray => {
                let capacity = self.count(store.address + 8)?;
                return Ok(Some(Table {
                    store,
                    first: element(0),
                    entry_words: 1,
                    used: capacity,
                    length: capacity,
                    capacity,
                }));
            }
            Kind::OrderedHashMap | Kind::NameDictionary => (3, 3),
            Kind::OrderedHashSet | Kind::EphemeronHashTable => (0, 2),
            Kind::NumberDictionary => (1, 3),
            _ => return Ok(None),
        };
        let (length, deleted, size) = (self.count(element(0))?, self.count(element(1))?, self.count(element(2))?);
        // An ordered table has `size` buckets, and then twice as many entries in the order of their insertion.
        let is_ordered = matches!(store.kind(), Kind::OrderedHashMap | Kind::OrderedHashSet);
        let (prefix, used, capacity) =
            if is_ordered { (size, length + deleted, 2 * size) } else { (prefix, size, size) };
        if used > capacity || 3 + prefix + capacity * entry_words > self.count(store.address + 8)? {
            return Err(store.damaged("has more entries than room"));
        }
        Ok(Some(Table { store, first: element(3 + prefix), entry_words, used, length, capacity }))
    }

    /// The table in which a collection has its entries. An object with keys of both kinds has two.
    pub fn tables(&self, collection: Ref) -> Result<Vec<Table<'a>>, HeapError> {
        let table = |offset| {
            self.get(self.memory.u64(collection.address + offset)?)?.map_or(Ok(None), |store| self.table(store))
        };
        Ok(match collection.kind() {
            Kind::JsMap | Kind::JsSet | Kind::WeakMap | Kind::WeakSet => Vec::from_iter(table(FIRST_OWN_FIELD)?),
            Kind::Array => {
                let Some(mut table) = table(ELEMENTS_FIELD)? else { return Ok(Vec::new()) };
                if table.entry_words == 1 {
                    table.length = self.count(collection.address + FIRST_OWN_FIELD)?.min(table.capacity);
                    table.used = table.length;
                }
                vec![table]
            }
            _ => [table(PROPERTIES_FIELD)?, table(ELEMENTS_FIELD)?]
                .into_iter()
                .flatten()
                .filter(|it| it.capacity > 0)
                .collect(),
        })
    }

    /// `None` for an entry that is not in use. A hole in a backing store is an entry.
    fn entry(&self, table: &Table, words: &[u64]) -> Option<CollectionEntry> {
        let (key, value) = match table.store.kind() {
            Kind::FixedDoubleArray => (None, double(words[0])),
            Kind::FixedArray => (None, self.value(words[0]).unwrap_or_else(hole)),
            Kind::OrderedHashSet => (None, self.value(words[0])?),
            Kind::OrderedHashMap => (Some(self.value(words[0])?), self.value(words[1])?),
            // `undefined` is the key of an entry that was never used.
            _ => (Some(self.value(words[0]).filter(|key| !matches!(key, Value::Text(_)))?), self.value(words[1])?),
        };
        Some(CollectionEntry { key, value })
    }

    /// The entry that has the slot at an offset of a hash table.
    pub fn entry_at(&self, table: &Table, offset: u64) -> Result<Option<CollectionEntry>, HeapError> {
        let index = (table.store.address + offset - table.first) / (8 * table.entry_words);
        if index >= table.used {
            return Ok(None);
        }
        Ok(self
            .entry(table, &self.memory.words(table.first + 8 * table.entry_words * index, table.entry_words as usize)?))
    }

    /// Shows `each` the entries in use, each with its index.
    pub fn entries(
        &self,
        table: &Table,
        mut each: impl FnMut(u64, CollectionEntry) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>, HeapError> {
        for first in (0..table.used).step_by(BATCH as usize) {
            let count = BATCH.min(table.used - first) * table.entry_words;
            let words = self.memory.words(table.first + 8 * table.entry_words * first, count as usize)?;
            for (index, words) in (first..).zip(words.chunks(table.entry_words as usize)) {
                if self.entry(table, words).is_some_and(|entry| each(index, entry).is_break()) {
                    return Ok(ControlFlow::Break(()));
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}
