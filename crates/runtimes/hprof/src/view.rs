//! What the engine asks of a view, answered by the parts of this crate.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use tospace_heap::{
    Extent, Field, HeapError, HeapView, Libraries, Object, RootSet, Scanner, Shape, Space, TypeId, Types,
};
use tospace_job::Job;
use tospace_protocol::{Address, Completeness, DumpFormat, Error, ErrorKind, ThreadDetail, Threads};
use tospace_target::Memory;

use crate::classes::Form;
use crate::heap::{Heap, Schema};
use crate::image::{HEAD_BYTES, ImageDecoder};

impl HeapView for Heap {
    fn memory(&self) -> &dyn Memory {
        self
    }

    fn shape(&self) -> Shape {
        Shape {
            alignment: self.schema.layout.alignment,
            header_before: 0,
            head_bytes: HEAD_BYTES,
            pointers: self.pointers,
            decodes_slots: false,
            foreign_pointers: false,
        }
    }

    fn spaces(&self) -> &[Space] {
        &self.spaces
    }

    fn extents(&self) -> Result<&[Extent], HeapError> {
        Ok(&self.extents)
    }

    fn decoder(&self) -> Box<dyn Scanner + '_> {
        Box::new(ImageDecoder(self))
    }

    fn completeness(&self) -> Completeness {
        self.completeness.clone()
    }

    fn totals(&self) -> Option<&[(u64, u64)]> {
        Some(&self.index.totals)
    }

    fn types(&self) -> Arc<dyn Types> {
        self.schema.clone()
    }

    fn fields(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64), HeapError> {
        self.read_fields(object, indices)
    }

    fn text(&self, object: &Object, limit: usize) -> Result<Option<String>, HeapError> {
        self.java().text(object, limit)
    }

    fn libraries(&self) -> Option<Box<dyn Libraries + '_>> {
        Some(Box::new(self.java()))
    }

    fn roots(&self) -> Result<RootSet, HeapError> {
        Ok(self.read_roots())
    }

    fn threads(&self, detail: ThreadDetail, job: &Job) -> Result<Threads, HeapError> {
        self.thread_dump(detail, job)
    }

    fn export(&self, format: DumpFormat, _: &File, _: bool, _: &Job) -> Option<Result<Completeness, Error>> {
        let message = "the target is an HPROF file already, which tospace can neither rewrite nor redact";
        (format == DumpFormat::Hprof).then(|| Err(Error::new(ErrorKind::Unsupported, message)))
    }

    fn descriptors(&self) -> BTreeMap<String, Address> {
        BTreeMap::new()
    }

    fn notes(&self) -> Vec<String> {
        self.notes.clone()
    }
}

impl Types for Schema {
    fn name(&self, type_id: TypeId) -> Arc<str> {
        self.classes[type_id].name.clone()
    }

    fn field_at(&self, object: &Object, offset: u64) -> Option<String> {
        let class = &self.classes[object.type_id];
        let covers = |start, basic| offset.wrapping_sub(start) < self.layout.width(basic);
        let name = match (class.form, self.mirrored.get(&object.address)) {
            (Form::Array(_), _) => return Some(format!("[{}]", offset.checked_sub(class.size)? / class.element_size)),
            (_, Some(&mirrored)) => &self.classes[mirrored].statics.iter().find(|it| covers(it.offset, it.basic))?.name,
            (_, None) => &class.members.iter().find(|it| covers(it.offset, it.declared.basic))?.declared.name,
        };
        Some(name.to_string())
    }

    fn implicit_name(&self, object: &Object) -> &'static str {
        if object.type_id == self.classes.mirror { "<constants>" } else { "<class>" }
    }

    fn names(&self) -> Option<Vec<Arc<str>>> {
        Some(self.classes.iter().map(|(_, class)| class.name.clone()).collect())
    }
}
