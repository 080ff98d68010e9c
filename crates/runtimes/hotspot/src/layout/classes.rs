//! Classes: their names, the form of their instances, and the small numbers that stand for them.

use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use tospace_heap::{EdgeKind, Object, Slots, TypeId, Types, follow_list};
use tospace_protocol::Address;
use tospace_target::PageCache;

use super::barrier::{LoadBarrier, StackColours};
use super::fields::{Basic, Declared, Record, descriptor_name, java_name, parse_stream, parse_table};
use super::{Layout, WORD};
use crate::vm::{Vm, pointer_in, uint_in};
use crate::{Result, damaged};

/// What the JVM pads its heap with, since JDK 19.
const FILLERS: [&str; 3] =
    ["jdk.internal.vm.FillerObject", "jdk.internal.vm.FillerElement[]", "jdk.internal.vm.FillerArray"];

/// How the size and the references of an instance are found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    Plain,
    Array(Basic),
    /// A `java.lang.Class`, which holds its class's static fields after its own.
    Mirror,
    /// Frames of a virtual thread, after the fields.
    StackChunk,
}

#[derive(Debug)]
pub struct Class {
    pub id: TypeId,
    /// The JVM's `Klass`.
    pub klass: Address,
    /// As in Java source.
    pub name: Arc<str>,
    pub form: Form,
    /// The bytes of an instance's fields or an array's header, from the start of the object.
    pub size: u64,
    pub is_filler: bool,
    /// The one kind of `FinalReference`.
    pub is_finalizer: bool,
    pub superclass: Address,
    /// Its `ClassLoaderData`.
    pub loader_data: Address,
    slots: OnceLock<Vec<Slots>>,
    fields: OnceLock<Vec<Declared>>,
}

/// An unloaded class leaves its address to others, so the address alone does not name a class.
type Fingerprint = (Address, Arc<str>, u64, Address);

#[derive(Default)]
struct Known {
    by_id: Vec<Arc<Class>>,
    by_fingerprint: FxHashMap<Fingerprint, TypeId>,
}

/// Offsets in a `Klass` that every class needs.
#[derive(Clone, Copy)]
struct Offsets {
    size: usize,
    layout: u64,
    name: u64,
    superclass: u64,
    self_check: u64,
    secondary_cache: u64,
    loader: u64,
    symbol_length: u64,
    symbol_body: u64,
}

/// Every class that has been met in one JVM.
pub struct Classes {
    pub vm: Arc<Vm>,
    pub layout: Layout,
    offsets: Offsets,
    known: Arc<RwLock<Known>>,
    /// Only in a snapshot.
    barrier: Option<Box<dyn LoadBarrier>>,
}

impl Classes {
    pub fn new(vm: &Arc<Vm>) -> Result<Self> {
        let offsets = Offsets {
            size: vm.size_of("Klass")?.min(4096) as usize,
            layout: vm.offset("Klass::_layout_helper")?,
            name: vm.offset("Klass::_name")?,
            superclass: vm.offset("Klass::_super")?,
            self_check: vm.offset("Klass::_super_check_offset")?,
            secondary_cache: vm.offset("Klass::_secondary_super_cache")?,
            loader: vm.offset("Klass::_class_loader_data")?,
            symbol_length: vm.offset("Symbol::_length")?,
            symbol_body: vm.offset("Symbol::_body")?,
        };
        Ok(Self { vm: vm.clone(), layout: Layout::read(vm)?, offsets, known: Arc::default(), barrier: None })
    }

    /// The same classes, read through `vm`.
    pub fn over(&self, vm: &Arc<Vm>, barrier: Option<Box<dyn LoadBarrier>>) -> Arc<Self> {
        Arc::new(Self { vm: vm.clone(), known: self.known.clone(), barrier, ..*self })
    }

    #[inline]
    pub fn barrier(&self) -> Option<&dyn LoadBarrier> {
        self.barrier.as_deref()
    }

    /// The object that the bits of a field or an element lead to.
    #[inline]
    pub fn decode(&self, bits: u64) -> Option<Address> {
        self.resolve(self.layout.pointers.decode(bits)?.0)
    }

    /// The same for the word in a global handle, which is never compressed.
    #[inline]
    pub fn resolve(&self, word: u64) -> Option<Address> {
        self.barrier().map_or((word != 0).then_some(Address(word)), |barrier| barrier.resolve(word))
    }

    /// The present address for a word in a frame of a colour.
    pub fn in_frame(&self, word: Address, colour: u64) -> Address {
        self.barrier().map_or(word, |barrier| barrier.resolve_uncoloured(word, colour))
    }

    /// Those of a `JavaThread`.
    pub fn stack_colours(&self, thread: Address) -> Result<StackColours> {
        self.barrier().map_or(Ok(StackColours::default()), |barrier| barrier.stack_colours(thread))
    }

    /// The object in the slot of an `OopHandle` or a `WeakHandle`, which may be null.
    pub fn in_handle(&self, slot: Address) -> Result<Option<Address>> {
        Ok(if slot.is_null() { None } else { self.resolve(self.vm.memory().u64(slot)?) })
    }

    pub fn by_id(&self, id: TypeId) -> Arc<Class> {
        self.known.read().by_id[id.0 as usize].clone()
    }

    /// The class that is at an address now. It costs two reads, and the address may be any number.
    pub fn read(&self, klass: Address) -> Result<Arc<Class>> {
        let (at, no_class) = (&self.offsets, || damaged(klass, "there is no class here"));
        if klass.is_null() || !klass.0.is_multiple_of(WORD) {
            return Err(no_class());
        }
        let bytes = self.vm.memory().bytes(klass, at.size)?;
        // A class lists itself among its supertypes, unless it is an interface or very deep.
        let self_check = uint_in(&bytes, at.self_check, 4);
        if self_check != at.secondary_cache && pointer_in(&bytes, self_check) != klass {
            return Err(no_class());
        }
        let name: Arc<str> = java_name(&self.symbol(pointer_in(&bytes, at.name))?).into();
        let helper = uint_in(&bytes, at.layout, 4);
        let (form, size) = match (helper as i32, &*name) {
            (..0, _) => (Form::Array(Basic::of_tag((helper >> 8) as u8).ok_or_else(no_class)?), helper >> 16 & 0xff),
            (_, "java.lang.Class") => (Form::Mirror, helper & !7),
            (_, "jdk.internal.vm.StackChunk") => (Form::StackChunk, helper & !7),
            _ => (Form::Plain, helper & !7),
        };
        let mut known = self.known.write();
        let Known { by_id, by_fingerprint } = &mut *known;
        let loader_data = pointer_in(&bytes, at.loader);
        let fingerprint = (klass, name.clone(), helper, loader_data);
        let id = by_fingerprint.entry(fingerprint).or_insert_with(|| {
            let (id, superclass) = (TypeId(by_id.len() as u32), pointer_in(&bytes, at.superclass));
            let (is_filler, slots, fields) = (FILLERS.contains(&&*name), OnceLock::new(), OnceLock::new());
            let is_finalizer = &*name == "java.lang.ref.Finalizer";
            by_id.push(Arc::new(Class {
                id,
                klass,
                name,
                form,
                size,
                is_filler,
                is_finalizer,
                superclass,
                loader_data,
                slots,
                fields,
            }));
            id
        });
        Ok(by_id[id.0 as usize].clone())
    }

    /// The text of one of the JVM's `Symbol`s.
    pub fn symbol(&self, symbol: Address) -> Result<String> {
        let (memory, body) = (self.vm.memory(), self.offsets.symbol_body as usize);
        let mut bytes = memory.bytes_up_to(symbol, 128);
        let end = body + uint_in(&bytes, self.offsets.symbol_length, 2) as usize;
        if end > bytes.len() {
            bytes = memory.bytes(symbol, end)?;
        }
        let text = simd_cesu8::mutf8::decode(&bytes[body..end]).ok().filter(|text| !text.is_empty());
        Ok(text.ok_or_else(|| damaged(symbol, "there is no name here"))?.into_owned())
    }

    /// Every `ClassLoaderData`, newest first. There is one for each hidden class, and they lie close together.
    pub fn loader_records(&self) -> Result<Vec<Address>> {
        let (mut cache, next) = (PageCache::new(self.vm.memory()), self.vm.offset("ClassLoaderData::_next")?);
        let first = self.vm.static_pointer("ClassLoaderDataGraph::_head")?;
        follow_list("the list of class loaders", first, |node| cache.pointer(node + next))
    }

    /// Every class that is loaded, array classes too.
    pub fn loaded(&self) -> Result<Vec<Address>> {
        let mut klasses = Vec::new();
        for loader in self.loader_records()? {
            klasses.extend(self.list(self.vm.pointer(loader, "ClassLoaderData::_klasses")?, "Klass::_next_link")?);
        }
        Ok(klasses)
    }

    /// False for a class that is still being defined, and for the scratch class that each redefinition leaves in its
    /// loader's list. Neither has instances.
    pub fn is_loaded(&self, klass: Address) -> Result<bool> {
        let (vm, is_array) = (&self.vm, (self.vm.memory().u32(klass + self.offsets.layout)? as i32) < 0);
        let state = klass + vm.offset("InstanceKlass::_init_state")?;
        Ok(is_array || u32::from(vm.memory().u8(state)?) >= vm.constant("InstanceKlass::loaded")?)
    }

    /// The nodes of a linked list.
    pub fn list(&self, first: Address, link: &str) -> Result<Vec<Address>> {
        let offset = self.vm.offset(link)?;
        follow_list("a list of classes or class loaders", first, |node| self.vm.memory().pointer(node + offset))
    }

    /// The `java.lang.Class` of a class, if it has one yet.
    pub fn mirror(&self, klass: Address) -> Result<Option<Address>> {
        self.in_handle(self.vm.slot(klass, "Klass::_java_mirror")?)
    }

    /// The class that a `java.lang.Class` stands for; none for a primitive type.
    pub fn mirrored(&self, mirror: Address) -> Result<Option<Arc<Class>>> {
        let klass = self.vm.memory().pointer(mirror + self.layout.mirrored_klass)?;
        (!klass.is_null()).then(|| self.read(klass)).transpose()
    }

    /// Those of a class's own fields that `wanted` picks, in the order of its source.
    pub fn declared(&self, klass: Address, wanted: impl Fn(&Record) -> bool) -> Result<Vec<Declared>> {
        let vm = &self.vm;
        let elements = |field, width: usize| -> Result<Vec<u8>> {
            let array = vm.pointer(klass, field)?;
            let length = vm.int(array, "Array<int>::_length")?.min(1 << 22) as usize;
            Ok(vm.memory().bytes(array + vm.offset("Array<u1>::_data")?, length * width)?)
        };
        let records = if vm.has("InstanceKlass::_fieldinfo_stream") {
            parse_stream(&elements("InstanceKlass::_fieldinfo_stream", 1)?)
        } else {
            Some(parse_table(&elements("InstanceKlass::_fields", 2)?))
        };
        let records = records.ok_or_else(|| damaged(klass, "the list of the class's fields is cut short"))?;
        let pool = vm.pointer(klass, "InstanceKlass::_constants")? + vm.size_of("ConstantPool")?;
        let resolve = |record: Record| {
            let symbols = if record.is_injected { vm.address("Symbol::_vm_symbols[0]")? } else { pool };
            let text = |index: u32| self.symbol(vm.memory().pointer(symbols + WORD * u64::from(index))?);
            let descriptor = text(record.descriptor)?;
            Ok(Declared {
                name: text(record.name)?.into(),
                type_name: descriptor_name(&descriptor).into(),
                basic: Basic::of_descriptor(&descriptor),
                offset: record.offset,
                is_injected: record.is_injected,
            })
        };
        records.into_iter().filter(wanted).map(resolve).collect()
    }

    /// The fields of an instance, those of superclasses first.
    pub fn fields<'a>(&self, class: &'a Class) -> Result<&'a [Declared]> {
        if class.fields.get().is_none() && !matches!(class.form, Form::Array(_)) {
            let mut fields = Vec::new();
            for klass in self.list(class.klass, "Klass::_super")?.into_iter().rev() {
                fields.extend(self.declared(klass, |field| !field.is_static)?);
            }
            // This may be asked long after the pause in which the class was met.
            if self.read(class.klass)?.id != class.id {
                return Err(damaged(class.klass, format!("{} has been unloaded", class.name)));
            }
            class.fields.get_or_init(|| fields);
        }
        Ok(class.fields.get().map_or(&[], Vec::as_slice))
    }

    /// The offset of an instance field. A subclass cannot hide it.
    pub fn field_offset(&self, class: &Class, name: &str) -> Result<u64> {
        let field = self.fields(class)?.iter().find(|field| &*field.name == name);
        field.map(|field| field.offset).ok_or_else(|| damaged(class.klass, format!("{} has no {name}", class.name)))
    }

    /// The references among an instance's fields.
    pub fn slots<'a>(&self, class: &'a Class) -> Result<&'a [Slots]> {
        if class.slots.get().is_none() && !matches!(class.form, Form::Array(_)) {
            let slots = self.read_slots(class)?;
            class.slots.get_or_init(|| slots);
        }
        Ok(class.slots.get().map_or(&[], Vec::as_slice))
    }

    fn read_slots(&self, class: &Class) -> Result<Vec<Slots>> {
        let (vm, width) = (&self.vm, u64::from(self.layout.pointers.width));
        let bytes = vm.memory().bytes(class.klass, vm.size_of("InstanceKlass")?.min(4096) as usize)?;
        let int = |field| vm.offset(field).map(|offset| uint_in(&bytes, offset, 4));
        // The maps follow the class's tables of methods.
        let maps =
            class.klass + bytes.len() as u64 + WORD * (int("Klass::_vtable_len")? + int("InstanceKlass::_itable_len")?);
        let maps = vm.memory().words(maps, int("InstanceKlass::_nonstatic_oop_map_size")?.min(1 << 16) as usize)?;
        let mut slots: Vec<_> = maps.iter().map(|map| Slots::strong(map & 0xffff_ffff, map >> 32)).collect();
        if uint_in(&bytes, vm.offset("InstanceKlass::_reference_type")?, 1) != 0 {
            // A soft reference holds its object until memory runs short.
            let is_soft =
                |&klass: &Address| self.read(klass).is_ok_and(|it| &*it.name == "java.lang.ref.SoftReference");
            let is_soft = self.list(class.klass, "Klass::_super")?.iter().any(is_soft);
            let referent = if is_soft { EdgeKind::Soft } else { EdgeKind::Weak };
            for (field, kind) in [("referent", referent), ("discovered", EdgeKind::Weak)] {
                slots.push(Slots { offset: self.field_offset(class, field)?, count: 1, kind });
            }
            // JDK 8 leaves this one out of the map too.
            let next = self.field_offset(class, "next")?;
            if !slots.iter().any(|slots| (slots.offset..slots.offset + slots.count * width).contains(&next)) {
                slots.push(Slots::strong(next, 1));
            }
            slots.sort_by_key(|slots| slots.offset);
        }
        if slots.iter().any(|slots| slots.offset + slots.count * width > class.size) {
            return Err(damaged(class.klass, format!("a reference of {} lies past its end", class.name)));
        }
        Ok(slots)
    }

    /// The static fields that a `java.lang.Class` holds; none if that object is no longer at the address.
    pub fn statics(&self, mirror: Address) -> Result<Vec<Declared>> {
        match self.mirrored(mirror)? {
            Some(class) if !matches!(class.form, Form::Array(_)) && self.mirror(class.klass)? == Some(mirror) => {
                self.declared(class.klass, |field| field.is_static)
            }
            _ => Ok(Vec::new()),
        }
    }
}

impl Types for Classes {
    fn name(&self, type_id: TypeId) -> Arc<str> {
        self.by_id(type_id).name.clone()
    }

    fn field_at(&self, object: &Object, offset: u64) -> Option<String> {
        let class = self.by_id(object.type_id);
        let covering = |fields: &[Declared]| {
            let covers = |field: &&Declared| offset.wrapping_sub(field.offset) < field.basic.size(&self.layout);
            fields.iter().find(covers).map(|field| field.name.to_string())
        };
        match class.form {
            Form::Array(element) => Some(format!("[{}]", offset.checked_sub(class.size)? / element.size(&self.layout))),
            Form::Mirror if offset >= class.size => covering(&self.statics(object.address).ok()?),
            Form::StackChunk if offset >= class.size => Some(format!("stack[{}]", (offset - class.size) / WORD)),
            _ => covering(self.fields(&class).ok()?),
        }
    }

    fn implicit_name(&self, object: &Object) -> &'static str {
        match self.by_id(object.type_id).form {
            Form::Mirror => "<constants>",
            Form::StackChunk => "<frames>",
            Form::Plain | Form::Array(_) => "<class>",
        }
    }

    fn names(&self) -> Option<Vec<Arc<str>>> {
        Some(self.loaded().ok()?.into_iter().filter_map(|klass| Some(self.read(klass).ok()?.name.clone())).collect())
    }
}
