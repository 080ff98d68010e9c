//! The lengths and entries of the JDK's collections.

mod arrays;
mod nodes;

use std::ops::ControlFlow;

use tospace_heap::{CollectionSize, HeapError, Object};

use crate::class::Structure;
use crate::reader::damaged;
use crate::{Basic, Objects, Reader, Result};

/// No program wraps a collection more often.
const MOST_WRAPPERS: usize = 64;

/// Why a visit of entries ended before the last.
pub enum Stop {
    Enough,
    Failed(HeapError),
}

impl From<HeapError> for Stop {
    fn from(error: HeapError) -> Self {
        Self::Failed(error)
    }
}

type Visited = Result<(), Stop>;
/// Takes the bits of a key, if there is one, and of a value.
type Visitor<'a> = &'a mut dyn FnMut(Option<u64>, u64) -> Visited;

/// Which part of each entry a view of a map has.
#[derive(Clone, Copy)]
enum Part {
    Whole,
    Keys,
    Values,
}

/// The collection that holds the entries of one that may be a wrapper, a view or a sublist.
struct Backing {
    object: Object,
    structure: Structure,
    part: Part,
    skipped: u64,
    /// Of a sublist.
    length: Option<u64>,
}

impl<O: Objects> Reader<O> {
    /// `None` if it, or what it wraps, is no collection that is known here.
    fn backing(&self, collection: &Object) -> Result<Option<Backing>> {
        let (mut object, mut part, mut skipped, mut length) = (*collection, Part::Whole, 0, None);
        for _ in 0..MOST_WRAPPERS {
            let Some(structure) = self.class(object.type_id)?.structure else { return Ok(None) };
            // Since JDK 21 a view of a `LinkedHashMap` may run backwards, which is not followed here.
            if self.member(&object, "reversed")?.is_some_and(|(_, bits)| bits != 0) {
                return Ok(None);
            }
            let inner = match structure {
                Structure::Wrapper(field) => self.follow(&object, field)?,
                Structure::Keys(field) | Structure::Values(field) => {
                    part = if matches!(structure, Structure::Keys(_)) { Part::Keys } else { Part::Values };
                    self.follow(&object, field)?
                }
                Structure::SubList => {
                    skipped += self.count(&object, "offset")?;
                    length = length.or(Some(self.count(&object, "size")?));
                    self.referent(self.any_member(&object, &["root", "this$0", "l"])?.1)?
                }
                _ => return Ok(Some(Backing { object, structure, part, skipped, length })),
            };
            // Its constructor has not set the field yet.
            let Some(inner) = inner else { return Ok(None) };
            object = inner;
        }
        Err(damaged(collection.address, "a collection wraps itself"))
    }

    pub(crate) fn is_collection(&self, object: &Object) -> Result<bool> {
        Ok(self.backing(object)?.is_some())
    }

    /// A count in a field, or in the atomic number that the field leads to. A race can leave one below zero.
    fn count(&self, object: &Object, name: &str) -> Result<u64> {
        let count = match self.any_member(object, &[name])? {
            (Basic::Reference, bits) => self.referent(bits)?.map_or(Ok(0), |atomic| self.integer(&atomic, "value"))?,
            _ => self.integer(object, name)?,
        };
        Ok(count.max(0) as u64)
    }

    pub(crate) fn collection_size(&self, collection: &Object) -> Result<Option<CollectionSize>> {
        let Some(Backing { object, structure, length, .. }) = self.backing(collection)? else { return Ok(None) };
        let wrapped = (object != *collection).then_some(object);
        if let Some(length) = length {
            return Ok(Some(CollectionSize { length, storage: None, wrapped }));
        }
        let storage = self.storage(&object, structure)?;
        let capacity = storage.map_or(0, |(_, capacity)| capacity);
        let is_weak = self.class(object.type_id)?.is("java.util.WeakHashMap");
        let length = match structure {
            Structure::Empty => 0,
            Structure::Single(..) => 1,
            Structure::Copies => self.count(&object, "n")?,
            Structure::Array(_, None) => capacity,
            Structure::Array(_, Some(count)) => self.count(&object, count)?.min(capacity),
            Structure::ArrayDeque => (self.integer(&object, "tail")? - self.integer(&object, "head")?)
                .rem_euclid(capacity.max(1) as i64) as u64,
            Structure::ArrayBlockingQueue | Structure::Hashtable => self.count(&object, "count")?,
            Structure::LinkedQueue(_, Some(count)) | Structure::Buckets(count) if !is_weak => {
                self.count(&object, count)?
            }
            Structure::LinkedList
            | Structure::LinkedHashMap
            | Structure::TreeMap
            | Structure::EnumMap
            | Structure::ProbedSet
            | Structure::ProbedMap => self.count(&object, "size")?,
            Structure::ConcurrentHashMap => self.concurrent_count(&object)?,
            _ => {
                let mut length = 0;
                self.collection_entries(&object, &mut |_, _| {
                    length += 1;
                    ControlFlow::Continue(())
                })?;
                length
            }
        };
        Ok(Some(CollectionSize { length, storage, wrapped }))
    }

    fn storage(&self, collection: &Object, structure: Structure) -> Result<Option<(Object, u64)>> {
        let (field, slots_each) = match structure {
            Structure::Array(field, _) => (field, 1),
            Structure::ArrayDeque | Structure::ProbedSet => ("elements", 1),
            Structure::ArrayBlockingQueue => ("items", 1),
            Structure::EnumMap => ("vals", 1),
            Structure::ProbedMap => ("table", 2),
            Structure::Buckets(_) | Structure::Hashtable | Structure::LinkedHashMap | Structure::ConcurrentHashMap => {
                ("table", 1)
            }
            _ => return Ok(None),
        };
        self.follow(collection, field)?.map(|array| Ok((array, self.array(&array)?.1 / slots_each))).transpose()
    }

    pub(crate) fn collection_entries(
        &self,
        collection: &Object,
        each: &mut dyn FnMut(Option<u64>, u64) -> ControlFlow<()>,
    ) -> Result<()> {
        let Some(Backing { object, structure, part, skipped, length }) = self.backing(collection)? else {
            return Ok(());
        };
        let (mut indices, end) = (0.., length.map_or(u64::MAX, |length| skipped + length));
        let visited = self.visit(&object, structure, &mut |key, value| {
            let flow = match (indices.next().unwrap_or(end), part) {
                (index, _) if index < skipped => ControlFlow::Continue(()),
                (index, _) if index >= end => ControlFlow::Break(()),
                (_, Part::Whole) => each(key, value),
                (_, Part::Keys) => each(None, key.unwrap_or(value)),
                (_, Part::Values) => each(None, value),
            };
            flow.continue_value().ok_or(Stop::Enough)
        });
        if let Err(Stop::Failed(error)) = visited { Err(error) } else { Ok(()) }
    }

    fn visit(&self, object: &Object, structure: Structure, each: Visitor<'_>) -> Visited {
        match structure {
            Structure::Single(key, value) => {
                each(key.map(|key| self.reference(object, key)).transpose()?, self.reference(object, value)?)
            }
            Structure::OneOrTwo => {
                let second = self.unmask(self.reference(object, "e1")?, "java.util.ImmutableCollections", "EMPTY")?;
                [self.reference(object, "e0")?, second]
                    .into_iter()
                    .filter(|&it| it != 0)
                    .try_for_each(|it| each(None, it))
            }
            Structure::Copies => {
                let element = self.reference(object, "element")?;
                (0..self.count(object, "n")?).try_for_each(|_| each(None, element))
            }
            Structure::EnumSet => self.visit_enum_set(object, each),
            Structure::LinkedList => self.visit_chain(self.follow(object, "first")?, "next", &mut |node| {
                each(None, self.reference(node, "item")?)
            }),
            Structure::LinkedQueue(first, _) => self.visit_queue(object, first, each),
            Structure::LinkedHashMap => self.visit_nodes(self.follow(object, "head")?, "after", each),
            Structure::TreeMap => self.visit_tree(object, each),
            Structure::SkipList => {
                let first = self.follow(object, "head")?.map(|index| self.follow(&index, "node")).transpose()?;
                self.visit_nodes(first.flatten(), "next", each)
            }
            _ => match self.storage(object, structure)? {
                Some((array, _)) => self.visit_storage(object, structure, &array, each),
                None => Ok(()),
            },
        }
    }
}
