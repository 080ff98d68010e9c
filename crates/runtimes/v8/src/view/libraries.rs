//! What JavaScript's own collections, strings and numbers mean.

use std::cell::{OnceCell, RefCell};
use std::ops::{ControlFlow, Range};

use rustc_hash::FxHashMap;
use tospace_heap::{
    CellKind, CollectionEntry, CollectionKind, CollectionSize, Decoder, HeapError, Libraries, Object, TypeId, TypeKind,
    Value,
};
use tospace_target::{Address, Memory};

use super::decoder::V8Decoder;

use super::{HEAD_BYTES, View};
use crate::layout::Kind;
use crate::objects::{ELEMENTS, FIRST_OWN_FIELD, PROPERTIES_FIELD, hole, is_library_function, pointer};

pub struct JavaScript<'v> {
    view: &'v View,
    decoder: RefCell<V8Decoder<'v>>,
    library_functions: OnceCell<FxHashMap<String, bool>>,
}

impl<'v> JavaScript<'v> {
    pub fn new(view: &'v View) -> Self {
        Self { view, decoder: RefCell::new(V8Decoder::new(view)), library_functions: OnceCell::new() }
    }

    fn slot_of(&self, object: &Object, name: &str) -> Result<Option<Address>, HeapError> {
        let (objects, its_type) = (self.view.objects(), self.view.catalogue.get(object.type_id));
        let offset = |fields: &[(u64, String)]| {
            let is_it = |field: &str| {
                field == name || its_type.kind == Kind::Context && field.strip_prefix("captured ") == Some(name)
            };
            fields.iter().find(|(_, field)| is_it(field)).map(|(offset, _)| *offset)
        };
        let own = match (offset(&its_type.fields), offset(&its_type.out_of_object)) {
            (Some(offset), _) => Some(object.address + offset),
            (_, Some(offset)) => {
                pointer(objects.memory.u64(object.address + PROPERTIES_FIELD)?).map(|array| array + offset)
            }
            _ if its_type.kind == Kind::Array && name == "length" => Some(object.address + FIRST_OWN_FIELD),
            _ if its_type.kind == Kind::EsModule => objects.exported_slot(objects.at(object.address)?, name)?,
            _ if its_type.is_dictionary => {
                objects.properties(objects.at(object.address)?)?.iter().find(|it| it.name == name).map(|it| it.slot)
            }
            _ => None,
        };
        if own.is_some() || its_type.kind != Kind::Function {
            return Ok(own);
        }
        Ok(self.view.captured(object.address)?.into_iter().find(|(it, _)| it == name).map(|(_, slot)| slot))
    }
}

impl Libraries for JavaScript<'_> {
    fn object_at(&self, address: Address) -> Option<Object> {
        let mut head = self.view.pages.holds(address).then(|| self.view.snapshot.bytes_up_to(address, HEAD_BYTES))?;
        head.resize(HEAD_BYTES, 0);
        let cell = self.decoder.borrow_mut().cell(address, &head).ok()?;
        let CellKind::Object(type_id) = cell.kind else { return None };
        Some(Object { address, size: cell.size, type_id })
    }

    fn kind(&self, type_id: TypeId) -> TypeKind {
        let it = self.view.catalogue.get(type_id);
        match it.kind {
            Kind::Array => TypeKind::Collection(CollectionKind::List),
            Kind::JsMap | Kind::WeakMap => TypeKind::Collection(CollectionKind::Map),
            Kind::JsSet | Kind::WeakSet => TypeKind::Collection(CollectionKind::Set),
            Kind::Object if it.is_dictionary && &*it.name == "Object" => TypeKind::Collection(CollectionKind::Map),
            Kind::OrderedHashMap
            | Kind::OrderedHashSet
            | Kind::EphemeronHashTable
            | Kind::NameDictionary
            | Kind::NumberDictionary => TypeKind::CollectionPart,
            Kind::FixedArray => TypeKind::ObjectArray,
            Kind::FixedDoubleArray => TypeKind::PrimitiveArray,
            Kind::String => TypeKind::String,
            _ => TypeKind::Other,
        }
    }

    fn is_library(&self, type_name: &str) -> bool {
        let function = type_name.strip_prefix("scope of ").unwrap_or(type_name);
        ["v8::", "module node:", "bound function"].iter().any(|start| type_name.starts_with(start))
            || is_library_function(type_name)
            || self.library_functions.get_or_init(|| self.view.catalogue.library_functions()).get(function)
                == Some(&true)
    }

    fn module_of(&self, type_name: &str) -> Option<String> {
        type_name.strip_prefix("module ").or((type_name == "global").then_some("globalThis")).map(Into::into)
    }

    fn field_through(&self, owner: &Object, field: &str, part: &Object, onward: &str) -> Option<String> {
        let part_type = self.view.catalogue.get(part.type_id);
        let subscript = || onward.strip_prefix('[')?.strip_suffix(']');
        match (field, part_type.kind) {
            (_, Kind::ContextCell | Kind::PropertyCell) if onward == "<value>" => Some(field.into()),
            ("<properties>", Kind::PropertyArray) => {
                let offset = ELEMENTS + 8 * subscript()?.parse::<u64>().ok()?;
                let owner = self.view.catalogue.get(owner.type_id);
                owner.out_of_object.iter().find(|(at, _)| *at == offset).map(|(_, name)| name.clone())
            }
            ("<properties>", Kind::NameDictionary | Kind::GlobalDictionary) => {
                let name = subscript()?.trim_matches('"');
                let is_identifier = name.chars().all(|it| it.is_alphanumeric() || "_$#".contains(it));
                Some(if is_identifier { name } else { onward }.into())
            }
            (_, Kind::Internal) if &*part_type.class == "Cell" && !field.starts_with(['<', '[', '+']) => {
                Some(field.into())
            }
            ("<exports>", _) => {
                // A hash table has each cell after its name.
                let offset: u64 = onward.strip_prefix('+')?.parse().ok()?;
                self.view.objects().name_in(part.address + offset - 8).ok()?
            }
            ("<exported>" | "<imported>", Kind::FixedArray) => {
                let (objects, number) = (self.view.objects(), 1 + subscript()?.parse::<i64>().ok()?);
                objects
                    .module_variable(
                        objects.at(owner.address).ok()?,
                        if field == "<exported>" { number } else { -number },
                    )
                    .ok()?
            }
            ("<elements>", Kind::FixedArray) => subscript().map(|_| onward.into()),
            ("<context>" | "<outer scope>", Kind::Context) if self.module_of(&part_type.name).is_none() => {
                Some(onward.into())
            }
            _ => None,
        }
    }

    /// A property that is in a hash table.
    fn link_name(&self, holder: &Object, offset: u64) -> Option<String> {
        let objects = self.view.objects();
        let it = objects.at(holder.address).ok()?;
        let key = match it.kind() {
            Kind::NameDictionary => objects.entry_at(&objects.table(it).ok()??, offset).ok()??.key?.target()? + 1,
            Kind::GlobalDictionary => objects
                .memory
                .pointer(objects.field(it.address + offset, Kind::PropertyCell).ok()??.address + 8)
                .ok()?,
            _ => return None,
        };
        Some(format!("[{:?}]", objects.key(key.0).ok()??))
    }

    fn field(&self, object: &Object, name: &str) -> Result<Option<Value>, HeapError> {
        let objects = self.view.objects();
        if let Some(slot) = self.slot_of(object, name)? {
            return Ok(Some(objects.value(objects.memory.u64(slot)?).unwrap_or_else(hole)));
        }
        let length = match (self.view.catalogue.get(object.type_id).kind, name) {
            (Kind::String, "length") => Some(objects.string_length(objects.at(object.address)?)?),
            (Kind::JsMap | Kind::JsSet, "size") => self.size(object)?.map(|size| size.length),
            _ => None,
        };
        Ok(length.map(|length| Value::Integer(length.into())))
    }

    fn size(&self, collection: &Object) -> Result<Option<CollectionSize>, HeapError> {
        let TypeKind::Collection(kind) = self.kind(collection.type_id) else { return Ok(None) };
        let objects = self.view.objects();
        let (tables, mut length) = (objects.tables(objects.at(collection.address)?)?, 0);
        if kind == CollectionKind::Map && tables.iter().any(|table| table.store.kind() == Kind::FixedArray) {
            self.entries(collection, &mut |_| {
                length += 1;
                ControlFlow::Continue(())
            })?;
        } else {
            length = tables.iter().map(|table| table.length).sum();
        }
        // All empty arrays share one store.
        let largest = tables.iter().filter(|table| table.capacity > 0).max_by_key(|table| table.capacity);
        let storage = largest.and_then(|table| Some((self.object_at(table.store.address)?, table.capacity)));
        Ok(Some(CollectionSize { length, storage, wrapped: None }))
    }

    fn entries(
        &self,
        collection: &Object,
        each: &mut dyn FnMut(CollectionEntry) -> ControlFlow<()>,
    ) -> Result<(), HeapError> {
        let TypeKind::Collection(kind) = self.kind(collection.type_id) else { return Ok(()) };
        let objects = self.view.objects();
        for table in objects.tables(objects.at(collection.address)?)? {
            let show = |index: u64, entry: CollectionEntry| match (kind, entry) {
                (CollectionKind::Set, CollectionEntry { key: Some(value), .. }) => {
                    each(CollectionEntry { key: None, value })
                }
                (CollectionKind::Map, CollectionEntry { key: None, value }) if value == hole() => {
                    ControlFlow::Continue(())
                }
                (CollectionKind::Map, CollectionEntry { key: None, value }) => {
                    each(CollectionEntry { key: Some(Value::Integer(index.into())), value })
                }
                (_, entry) => each(entry),
            };
            if objects.entries(&table, show)?.is_break() {
                break;
            }
        }
        Ok(())
    }

    fn scalar(&self, object: &Object, limit: usize) -> Result<Option<Value>, HeapError> {
        let objects = self.view.objects();
        let it = objects.at(object.address)?;
        Ok(match it.kind() {
            Kind::String => Some(Value::Text(objects.string(it, limit as u64)?)),
            Kind::HeapNumber => objects.value((it.address + 1).0),
            _ => None,
        })
    }

    fn bytes(&self, array: &Object, range: Range<u64>) -> Result<Option<(Vec<u8>, u64)>, HeapError> {
        if self.kind(array.type_id) != TypeKind::PrimitiveArray {
            return Ok(None);
        }
        let total = array.size.saturating_sub(ELEMENTS);
        let length = range.end.min(total).saturating_sub(range.start);
        Ok(Some((self.view.snapshot.bytes(array.address + ELEMENTS + range.start, length as usize)?, total)))
    }
}
