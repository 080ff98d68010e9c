//! Collections that keep their entries, or their buckets, in an array.

use std::ops::Range;

use tospace_heap::Object;

use super::{Visited, Visitor};
use crate::class::Structure;
use crate::reader::clamp;
use crate::{Basic, Objects, Reader, Result};

/// Elements that are read at once. It is even, so that no key is parted from its value.
const CHUNK: u64 = 1024;

impl<O: Objects> Reader<O> {
    pub(super) fn visit_storage(
        &self,
        object: &Object,
        structure: Structure,
        array: &Object,
        each: Visitor<'_>,
    ) -> Visited {
        let all = 0..self.array(array)?.1;
        let mut ring = |first: u64| {
            let length = self.collection_size(object)?.map_or(0, |size| size.length);
            let wrapped = (first + length).saturating_sub(all.end);
            self.visit_slots(array, first..first + length, &mut |_, element| each(None, element))?;
            self.visit_slots(array, 0..wrapped.min(first), &mut |_, element| each(None, element))
        };
        match structure {
            Structure::Array(..) => ring(0),
            Structure::ArrayDeque => ring(self.count(object, "head")?),
            Structure::ArrayBlockingQueue => ring(self.count(object, "takeIndex")?),
            Structure::ProbedSet => {
                self.visit_slots(array, all, &mut |_, element| if element == 0 { Ok(()) } else { each(None, element) })
            }
            Structure::ProbedMap => {
                let mut key = 0;
                self.visit_slots(array, all, &mut |index, slot| match std::mem::replace(&mut key, slot) {
                    key if key != 0 && index % 2 == 1 => {
                        each(Some(self.unmask(key, "java.util.IdentityHashMap", "NULL_KEY")?), slot)
                    }
                    _ => Ok(()),
                })
            }
            Structure::EnumMap => {
                let keys = self.constants(object, "keyUniverse")?;
                self.visit_slots(array, all, &mut |index, value| match keys.get(index as usize) {
                    Some(&key) if value != 0 => each(Some(key), self.unmask(value, "java.util.EnumMap", "NULL")?),
                    _ => Ok(()),
                })
            }
            Structure::Hashtable => {
                all.step_by(CHUNK as usize).collect::<Vec<_>>().into_iter().rev().try_for_each(|start| {
                    let mut buckets = self.elements(array, start..start + CHUNK)?.into_iter().rev();
                    buckets.try_for_each(|bucket| self.visit_nodes(self.referent(bucket)?, "next", each))
                })
            }
            Structure::ConcurrentHashMap => self.visit_slots(array, all.clone(), &mut |index, bucket| {
                self.visit_concurrent_bucket(bucket, index, all.end, each)
            }),
            _ if self.is_instance(object, "java.lang.ThreadLocal$ThreadLocalMap") => {
                self.visit_slots(array, all, &mut |_, slot| match self.referent(slot)? {
                    // The value of a variable that has been collected stays until the thread clears it.
                    Some(entry) => each(Some(self.reference(&entry, "referent")?), self.reference(&entry, "value")?),
                    None => Ok(()),
                })
            }
            _ => self.visit_slots(array, all, &mut |_, bucket| self.visit_nodes(self.referent(bucket)?, "next", each)),
        }
    }

    /// Shows `each` the index and the bits of the elements at those `indices` that the array has.
    fn visit_slots(&self, array: &Object, indices: Range<u64>, each: &mut dyn FnMut(u64, u64) -> Visited) -> Visited {
        let indices = clamp(indices, self.array(array)?.1);
        indices.clone().step_by(CHUNK as usize).try_for_each(|start| {
            let chunk = self.elements(array, start..indices.end.min(start + CHUNK))?;
            (start..).zip(chunk).try_for_each(|(index, bits)| each(index, bits))
        })
    }

    /// The constants of an enum, of which a class file has room for fewer than 2^16.
    fn constants(&self, object: &Object, field: &str) -> Result<Vec<u64>> {
        self.follow(object, field)?.map_or(Ok(Vec::new()), |array| self.elements(&array, 0..1 << 16))
    }

    pub(super) fn visit_enum_set(&self, set: &Object, each: Visitor<'_>) -> Visited {
        let words = match self.any_member(set, &["elements"])? {
            (Basic::Reference, _) => self.constants(set, "elements")?,
            (_, word) => vec![word],
        };
        let has = |index: usize| words.get(index / 64).is_some_and(|word| word >> (index % 64) & 1 == 1);
        let constants = self.constants(set, "universe")?.into_iter().enumerate();
        constants.filter(|&(index, _)| has(index)).try_for_each(|(_, constant)| each(None, constant))
    }

    /// Threads that contend for a `ConcurrentHashMap`'s count add to cells of their own.
    pub(super) fn concurrent_count(&self, map: &Object) -> Result<u64> {
        let mut count = self.integer(map, "baseCount")?;
        for cell in self.constants(map, "counterCells")? {
            count = count.wrapping_add(self.referent(cell)?.map_or(Ok(0), |cell| self.integer(&cell, "value"))?);
        }
        Ok(count.max(0) as u64)
    }
}
