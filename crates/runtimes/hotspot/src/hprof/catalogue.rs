//! The loaded classes, as an HPROF file declares them.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_heap::{HeapView, Object, TypeId};
use tospace_protocol::Address;

use super::records::{Buffer, dump, tag, type_tag};
use super::{Forwarders, NO_TRACE};
use crate::Result;
use crate::layout::classes::{Class, Form};
use crate::layout::fields::{Basic, Declared};
use crate::view::View;

/// Each distinct text once, as a record.
#[derive(Default)]
pub struct Names {
    ids: FxHashMap<String, u64>,
    pub records: Buffer,
}

impl Names {
    pub fn id(&mut self, text: &str) -> u64 {
        let next = self.ids.len() as u64 + 1;
        *self.ids.entry(text.into()).or_insert_with(|| {
            self.records.record(tag::UTF8, |record| _ = record.id(next).bytes(text.as_bytes()));
            next
        })
    }
}

/// One field of an instance.
#[derive(Clone, Copy)]
pub struct Member {
    pub offset: u32,
    pub width: u8,
    pub is_reference: bool,
}

pub struct Entry {
    pub class: Arc<Class>,
    /// Its `java.lang.Class`, which identifies it in the file.
    pub mirror: Address,
    loader: Option<Address>,
    own_fields: Vec<Declared>,
    /// Its own fields and then each superclass's, as an instance's record has them.
    pub members: Vec<Member>,
    pub record_bytes: u32,
}

pub struct Catalogue<'a> {
    pub forwarders: &'a Forwarders,
    pub names: Names,
    by_type: Vec<Option<Entry>>,
    mirrors: FxHashSet<u64>,
}

impl<'a> Catalogue<'a> {
    pub fn read(view: &View, forwarders: &'a Forwarders) -> Result<Self> {
        let (classes, mut entries) = (&view.heap.classes, FxHashMap::default());
        for loader in &view.loaders()?.all {
            for &klass in &loader.klasses {
                let (Some(mirror), class) = (classes.mirror(klass)?, classes.read(klass)?) else { continue };
                let has_fields = !matches!(class.form, Form::Array(_));
                let own_fields = if has_fields { classes.declared(klass, |it| !it.is_static)? } else { Vec::new() };
                let own_fields = own_fields.into_iter().filter(|field| !field.is_injected).collect();
                let entry =
                    Entry { class, mirror, loader: loader.object, own_fields, members: vec![], record_bytes: 0 };
                entries.insert(klass, entry);
            }
        }
        let members_of = |entry: &Entry| -> Vec<_> {
            let lineage = std::iter::successors(Some(entry), |entry| entries.get(&entry.class.superclass));
            let member = |field: &Declared| Member {
                offset: field.offset as u32,
                width: field.basic.size(&classes.layout) as u8,
                is_reference: field.basic == Basic::Reference,
            };
            lineage.take(entries.len()).flat_map(|entry| &entry.own_fields).map(member).collect()
        };
        let members: Vec<_> = entries.values().map(members_of).collect();
        let mirrors = entries.values().map(|entry| forwarders.id(entry.mirror)).collect();
        let mut by_type = Vec::new();
        for (entry, members) in entries.into_values().zip(members) {
            let index = entry.class.id.0 as usize;
            by_type.resize_with(by_type.len().max(index + 1), || None);
            let record_bytes = members.iter().map(|it| if it.is_reference { 8 } else { u32::from(it.width) }).sum();
            by_type[index] = Some(Entry { members, record_bytes, ..entry });
        }
        Ok(Self { forwarders, names: Names::default(), by_type, mirrors })
    }

    #[inline]
    pub fn get(&self, id: TypeId) -> Option<&Entry> {
        self.by_type.get(id.0 as usize)?.as_ref()
    }

    pub fn serial(id: TypeId) -> u32 {
        id.0 + 1
    }

    /// Whether an identifier is that of a class's record.
    pub fn is_class(&self, id: u64) -> bool {
        self.mirrors.contains(&id)
    }

    /// Whether an object is written as an instance. Of the `java.lang.Class` objects, only a primitive type's is: a loaded
    /// class has a record of its own, and one that is only in the shared archive has none.
    #[inline]
    pub fn is_instance(&self, view: &View, entry: &Entry, address: Address) -> bool {
        let klass = || view.memory().pointer(address + view.heap.classes.layout.mirrored_klass);
        entry.class.form != Form::Mirror || klass().is_ok_and(Address::is_null)
    }

    pub fn is_written(&self, view: &View, object: &Object) -> bool {
        self.is_class(self.forwarders.id(object.address))
            || self.get(object.type_id).is_some_and(|entry| self.is_instance(view, entry, object.address))
    }

    /// Declares each class in `head`, and describes it in `segment`.
    pub fn write_classes(&mut self, view: &View, redact: bool, head: &mut Buffer, segment: &mut Buffer) -> Result<()> {
        let (classes, vm) = (&view.heap.classes, &view.heap.vm);
        let id = |object: Option<Address>| self.forwarders.id(object.unwrap_or_default());
        let entries = || self.by_type.iter().flatten();
        let object_class = entries().find(|entry| entry.class.superclass.is_null()).map(|entry| entry.mirror);
        for Entry { class, mirror, loader, own_fields, record_bytes, .. } in entries() {
            let (serial, own_id) = (Self::serial(class.id), id(Some(*mirror)));
            let name = self.names.id(&classes.symbol(vm.pointer(class.klass, "Klass::_name")?)?);
            head.record(tag::LOAD_CLASS, |record| _ = record.u4(serial).id(own_id).u4(NO_TRACE).id(name));

            let (superclass, statics) = match class.form {
                Form::Array(_) => (object_class, Vec::new()),
                _ if class.superclass.is_null() => (None, statics(view, class, *mirror)?),
                _ => (classes.mirror(class.superclass)?, statics(view, class, *mirror)?),
            };
            let [signers, domain] =
                ["signers", "protectionDomain"].map(|name| Some(view.member_object(*mirror, name)?.address));
            segment.u1(dump::CLASS).id(own_id).u4(NO_TRACE).id(id(superclass)).id(id(*loader));
            // Two reserved identifiers, and later an empty constant pool.
            segment.id(id(signers)).id(id(domain)).id(0).id(0).u4(*record_bytes).u2(0).u2(statics.len() as u16);
            for (name, basic, bits) in statics {
                segment.id(self.names.id(&name)).u1(type_tag(basic));
                match basic {
                    Basic::Reference => _ = segment.id(id(Some(Address(bits)))),
                    _ => segment.uint(if redact { 0 } else { bits }, basic.size(&classes.layout) as usize),
                }
            }
            segment.u2(own_fields.len() as u16);
            own_fields.iter().for_each(|field| _ = segment.id(self.names.id(&field.name)).u1(type_tag(field.basic)));
        }
        Ok(())
    }
}

/// Each static field's name, type and value, with a reference decoded. The class's resolved constants count as one.
fn statics(view: &View, class: &Class, mirror: Address) -> Result<Vec<(Arc<str>, Basic, u64)>> {
    let (classes, vm, mut statics) = (&view.heap.classes, &view.heap.vm, Vec::new());
    for field in classes.declared(class.klass, |field| field.is_static)? {
        let bits = vm.memory().uint(mirror + field.offset, field.basic.size(&classes.layout) as usize)?;
        let decoded = || classes.decode(bits).unwrap_or_default().0;
        statics.push((field.name, field.basic, if field.basic == Basic::Reference { decoded() } else { bits }));
    }
    let pool = vm.pointer(class.klass, "InstanceKlass::_constants")?;
    let handle = match vm.pointer(pool, "ConstantPool::_cache")? {
        _ if vm.has("ConstantPool::_resolved_references") => vm.pointer(pool, "ConstantPool::_resolved_references")?,
        cache if cache.is_null() => cache,
        cache => vm.pointer(cache, "ConstantPoolCache::_resolved_references")?,
    };
    if !handle.is_null() {
        statics.push((
            "<resolved_references>".into(),
            Basic::Reference,
            classes.in_handle(handle)?.unwrap_or_default().0,
        ));
    }
    Ok(statics)
}
