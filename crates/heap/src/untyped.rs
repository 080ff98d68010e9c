//! Collections that no type tells: the runtime's objects carry none, or the head of a tree is like its other nodes.

use std::ops::ControlFlow;

use crate::{CollectionEntry, CollectionKind, HeapError, Object, Value};

/// The collection of the runtime's library that an object is laid out as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LaidOutAs {
    pub name: &'static str,
    pub kind: CollectionKind,
    /// If the collection keeps count.
    pub length: Option<u64>,
}

/// Where a field of a collection's head or of one of its parts leads.
#[derive(Clone, Debug, PartialEq)]
pub enum Leads {
    Part,
    Key,
    /// To an element, or to the value of this key.
    Value(Option<Value>),
}

/// It has caches and no lock: make one for each worker, and keep it.
pub trait UntypedCollections {
    /// It checks the library's invariants on the object and on a bounded number of its parts.
    fn laid_out_as(&self, object: &Object) -> Option<LaidOutAs>;

    /// Shows `each` the entries in the order of the library's own iterator, until it breaks. There are none in an object
    /// that is laid out as no collection.
    fn entries(
        &self,
        collection: &Object,
        each: &mut dyn FnMut(CollectionEntry) -> ControlFlow<()>,
    ) -> Result<(), HeapError>;

    /// `part` is the head of such a collection, or was reached from it through parts.
    fn leads(&self, collection: &LaidOutAs, part: &Object, field: &str) -> Result<Leads, HeapError>;

    /// A map's key, as the language would print it, if it is a number or a string.
    fn spell(&self, key: &Value, limit: usize) -> Option<String>;

    /// It costs a visit to each entry, unless the collection keeps count.
    fn length(&self, collection: &Object, job: &tospace_job::Job) -> Result<Option<u64>, HeapError> {
        let Some(layout) = self.laid_out_as(collection) else { return Ok(None) };
        let mut count = 0;
        if layout.length.is_none() {
            self.entries(collection, &mut |_| {
                count += 1;
                if job.check().is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            })?;
            job.check()?;
        }
        Ok(layout.length.or(Some(count)))
    }
}
