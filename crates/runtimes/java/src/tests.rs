//! Objects made by hand: the layouts of JDK 8, and damage.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use tospace_heap::{Libraries, Object, TypeId};
use tospace_protocol::Address;

use crate::{Basic, Declared, Objects, Reader, Result};

/// Each with its superclass and all its fields. Those in `NUMBERS` are of type `int`.
const CLASSES: [(&str, Option<u32>, &[&str]); 8] = [
    ("char[]", None, &[]),
    ("java.lang.String", None, &["value"]),
    ("java.util.Hashtable$Entry[]", None, &[]),
    ("java.util.Hashtable$Entry", None, &["key", "value", "next"]),
    ("java.util.Hashtable", None, &["table", "count"]),
    ("java.util.Properties", Some(4), &["table", "count", "defaults"]),
    ("java.util.TreeMap$Entry", None, &["key", "value", "left", "right"]),
    ("java.util.TreeMap", None, &["root", "size"]),
];
const NUMBERS: [&str; 2] = ["count", "size"];

/// The class and the fields or elements of each object. Addresses count from 1.
struct Made(Vec<(u32, Vec<u64>)>);

impl Made {
    fn words(&self, object: &Object) -> &[u64] {
        &self.0[object.address.0 as usize - 1].1
    }
}

impl Objects for Made {
    fn object_at(&self, address: Address) -> Option<Object> {
        let (class, _) = self.0.get((address.0 as usize).checked_sub(1)?)?;
        Some(Object { address, size: 16, type_id: TypeId(*class) })
    }

    fn class_name(&self, class: TypeId) -> Arc<str> {
        CLASSES[class.0 as usize].0.into()
    }

    fn superclass(&self, class: TypeId) -> Option<TypeId> {
        CLASSES[class.0 as usize].1.map(TypeId)
    }

    fn interfaces(&self, _: TypeId) -> Vec<Arc<str>> {
        Vec::new()
    }

    fn element_type(&self, class: TypeId) -> Option<Basic> {
        [Some(Basic::Char), None, Some(Basic::Reference)].get(class.0 as usize).copied().flatten()
    }

    fn fields(&self, class: TypeId) -> Result<Vec<Declared>> {
        let field = |(&name, offset): (&&str, u64)| {
            let basic = if NUMBERS.contains(&name) { Basic::Int } else { Basic::Reference };
            Declared { name: name.into(), type_name: "".into(), basic, offset, is_injected: false }
        };
        Ok(CLASSES[class.0 as usize].2.iter().zip(0..).map(field).collect())
    }

    fn bits(&self, object: &Object, field: &Declared) -> Result<u64> {
        Ok(self.words(object)[field.offset as usize])
    }

    fn array_length(&self, array: &Object, _: Basic) -> Result<u64> {
        Ok(self.words(array).len() as u64)
    }

    fn primitives(&self, array: &Object, _: Basic, indices: Range<u64>) -> Result<Vec<u8>> {
        Ok(self.references(array, indices)?.into_iter().flat_map(|unit| (unit as u16).to_le_bytes()).collect())
    }

    fn references(&self, array: &Object, indices: Range<u64>) -> Result<Vec<u64>> {
        Ok(self.words(array)[indices.start as usize..indices.end as usize].into())
    }

    fn mirrored(&self, _: &Object) -> Result<Option<TypeId>> {
        Ok(None)
    }

    fn loader(&self, _: TypeId) -> Result<Option<Address>> {
        Ok(None)
    }

    fn classes_named(&self, _: &str) -> Result<Vec<TypeId>> {
        Ok(Vec::new())
    }

    fn static_field(&self, _: TypeId, _: &str) -> Result<Option<(Basic, u64)>> {
        Ok(None)
    }
}

/// With the last object.
fn reader(objects: Vec<(u32, Vec<u64>)>) -> (Reader<Made>, Object) {
    let (last, reader) = (Address(objects.len() as u64), Reader::new(Made(objects)));
    let last = reader.object_at(last).unwrap();
    (reader, last)
}

#[test]
fn on_jdk_8_strings_have_chars_and_properties_are_a_hashtable() {
    let characters = "é😀".encode_utf16().map(u64::from).collect();
    let (reader, map) =
        reader(vec![(0, characters), (1, vec![1]), (3, vec![2, 2, 0]), (2, vec![0, 3]), (5, vec![4, 1, 0])]);
    assert_eq!(reader.text(&map, 80).unwrap().unwrap(), r#"{"é😀"="é😀"}"#);
    assert_eq!(reader.size(&map).unwrap().map(|size| (size.length, size.storage.unwrap().1)), Some((1, 2)));
}

#[test]
fn nodes_that_a_race_has_linked_in_a_cycle_are_damage() {
    let chain = vec![(3, vec![0, 0, 2]), (3, vec![0, 0, 3]), (3, vec![0, 0, 2]), (2, vec![1]), (4, vec![4, 3])];
    let [left, right] = [[1, 0], [0, 1]].map(|[left, right]| vec![(6, vec![0, 0, left, right]), (7, vec![1, 1])]);
    for (reader, map) in [chain, left, right].map(reader) {
        let error = reader.entries(&map, &mut |_| ControlFlow::Continue(())).unwrap_err();
        assert!(error.to_string().contains("as after a race"), "{error}");
    }
}
