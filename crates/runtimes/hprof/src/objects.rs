//! The values in objects, read from their records.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;

use tospace_heap::{Field, HeapError, Object, TypeId};
use tospace_java::{Basic, Declared, Objects, Reader, value};
use tospace_protocol::Address;

use crate::classes::{Class, Form};
use crate::heap::Heap;
use crate::index::Run;
use crate::records::{ObjectRecord, uint, width};

type Result<T> = std::result::Result<T, HeapError>;
/// An object and the data of its record, of which the `java.lang.Class` of a class has none.
type Found<'a> = (Object, &'a [u8]);

/// So many objects are remembered, since finding one takes a search and each of its fields asks again.
const RECENT: usize = 16;

pub struct FileObjects<'a> {
    heap: &'a Heap,
    recent: [Cell<Option<Found<'a>>>; RECENT],
}

impl Heap {
    pub fn java(&self) -> Reader<FileObjects<'_>> {
        Reader::new(FileObjects { heap: self, recent: Default::default() })
    }

    #[inline(always)]
    pub fn objects_in(&self, run: &Run) -> impl Iterator<Item = (Object, &Class, ObjectRecord<'_>)> {
        let (mut cursor, mut next) = (self.outline.cursor(run.offset..self.outline.file.len()), Address(run.start));
        let schema = &*self.schema;
        (0..run.objects).map_while(
            #[inline(always)]
            move |_| {
                let record = cursor.object()?;
                let (type_id, class) = schema.classes.of(&record)?;
                let object = Object { address: next, size: class.size_of(&record, &schema.layout), type_id };
                next += object.size;
                Some((object, class, record))
            },
        )
    }

    /// The object at exactly this address.
    pub fn find(&self, address: Address) -> Option<Found<'_>> {
        let run = self.index.runs_from(address).first().filter(|run| run.start <= address.0)?;
        if run.objects == 0 {
            let mirror = Object { address, size: run.end - run.start, type_id: self.schema.classes.mirror };
            return (run.start == address.0).then_some((mirror, &[]));
        }
        let (object, _, record) = self.objects_in(run).find(|(object, ..)| object.address >= address)?;
        (object.address == address).then_some((object, record.data))
    }

    /// Bits as the file has them, with an address in place of an id.
    fn decoded(&self, basic: Basic, bits: u64) -> u64 {
        if basic == Basic::Reference { self.index.address(bits).0 } else { bits }
    }

    pub fn read_fields(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64)> {
        let (java, class) = (self.java(), &self.schema.classes[object.type_id]);
        let field = |name: &str, basic, offset: u64, bits| Field {
            name: name.into(),
            offset: offset as i64,
            size: self.schema.layout.width(basic),
            value: value(basic, bits),
            type_name: (basic != Basic::Reference).then(|| basic.name().into()),
            text: None,
        };
        if let Form::Array(basic) = class.form {
            let elements = java.elements(object, indices.clone())?.into_iter().zip(indices);
            let element =
                |(bits, index)| field(&format!("[{index}]"), basic, class.size + index * class.element_size, bits);
            return Ok((elements.map(element).collect(), java.objects.array_length(object, basic)?));
        }
        let mut fields = Vec::new();
        if let Some(mirrored) = java.objects.mirrored(object)? {
            let statics = self.schema.classes[mirrored].statics.iter();
            fields.extend(statics.map(|it| field(&it.name, it.basic, it.offset, self.decoded(it.basic, it.bits))));
        } else {
            for member in &class.members {
                let declared = &member.declared;
                fields.push(field(&declared.name, declared.basic, member.offset, java.objects.bits(object, declared)?));
            }
        }
        let total = fields.len() as u64;
        Ok((fields.into_iter().zip(0..).filter(|(_, index)| indices.contains(index)).map(|it| it.0).collect(), total))
    }
}

impl<'a> FileObjects<'a> {
    fn find(&self, address: Address) -> Option<Found<'a>> {
        let recent = &self.recent[(address.0 / 8) as usize % RECENT];
        recent.get().filter(|(object, _)| object.address == address).or_else(|| {
            recent.set(self.heap.find(address));
            recent.get()
        })
    }

    fn data(&self, object: &Object) -> Result<&'a [u8]> {
        self.find(object.address).map(|(_, data)| data).ok_or(HeapError::NoObject(object.address))
    }

    /// Elements of `size` bytes each.
    fn bytes(&self, array: &Object, size: usize, indices: Range<u64>) -> Result<&'a [u8]> {
        let bytes = self.data(array)?.get(indices.start as usize * size..indices.end as usize * size);
        bytes.ok_or(HeapError::NoObject(array.address))
    }

    fn class(&self, class: TypeId) -> &'a Class {
        &self.heap.schema.classes[class]
    }
}

impl Objects for FileObjects<'_> {
    fn object_at(&self, address: Address) -> Option<Object> {
        self.find(address).map(|(object, _)| object)
    }

    fn class_name(&self, class: TypeId) -> Arc<str> {
        self.class(class).name.clone()
    }

    fn superclass(&self, class: TypeId) -> Option<TypeId> {
        self.class(class).superclass
    }

    fn interfaces(&self, _: TypeId) -> Vec<Arc<str>> {
        Vec::new()
    }

    fn element_type(&self, class: TypeId) -> Option<Basic> {
        if let Form::Array(element) = self.class(class).form { Some(element) } else { None }
    }

    fn fields(&self, class: TypeId) -> Result<Vec<Declared>> {
        Ok(self.class(class).members.iter().map(|member| member.declared.clone()).collect())
    }

    fn bits(&self, object: &Object, field: &Declared) -> Result<u64> {
        let (at, size) = (field.offset as usize, width(field.basic, self.heap.outline.id_size));
        match (self.data(object)?.get(at..at + size), &*field.name) {
            (Some(bytes), _) => Ok(self.heap.decoded(field.basic, uint(bytes))),
            (None, "classLoader") => {
                let loader = self.mirrored(object)?.map_or(0, |class| self.class(class).loader);
                Ok(self.heap.index.address(loader).0)
            }
            (None, name) => {
                Err(HeapError::Unsupported(format!("an HPROF file leaves out the field {name} of a class")))
            }
        }
    }

    fn array_length(&self, array: &Object, element: Basic) -> Result<u64> {
        Ok((self.data(array)?.len() / width(element, self.heap.outline.id_size)) as u64)
    }

    fn primitives(&self, array: &Object, element: Basic, indices: Range<u64>) -> Result<Vec<u8>> {
        let size = width(element, self.heap.outline.id_size);
        let mut bytes = self.bytes(array, size, indices)?.to_vec();
        if size > 1 {
            bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse);
        }
        Ok(bytes)
    }

    fn references(&self, array: &Object, indices: Range<u64>) -> Result<Vec<u64>> {
        let size = self.heap.outline.id_size;
        Ok(self.bytes(array, size, indices)?.chunks_exact(size).map(|id| self.heap.index.address(uint(id)).0).collect())
    }

    fn mirrored(&self, mirror: &Object) -> Result<Option<TypeId>> {
        Ok(self.heap.schema.mirrored.get(&mirror.address).copied())
    }

    fn loader(&self, class: TypeId) -> Result<Option<Address>> {
        Ok(Some(self.heap.index.address(self.class(class).loader)).filter(|loader| !loader.is_null()))
    }

    fn classes_named(&self, name: &str) -> Result<Vec<TypeId>> {
        Ok(self.heap.schema.classes.iter().filter(|(_, class)| *class.name == *name).map(|it| it.0).collect())
    }

    fn static_field(&self, class: TypeId, name: &str) -> Result<Option<(Basic, u64)>> {
        let field = self.class(class).statics.iter().find(|field| field.is_declared && *field.name == *name);
        Ok(field.map(|field| (field.basic, self.heap.decoded(field.basic, field.bits))))
    }
}
