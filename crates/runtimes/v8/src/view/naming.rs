//! Works out the type of an object from its map, and for a closure or a context from what it is an instance of.

use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use tospace_heap::{HeapError, Value};
use tospace_target::Address;

use super::types::Type;
use crate::heap::Isolate;
use crate::layout::Kind;
use crate::objects::{
    ELEMENTS, FIRST_OWN_FIELD, Location, Objects, Ref, Representation, Sources, TO_STRING_TAG, pointer,
};

/// What naming has read of one snapshot.
#[derive(Default)]
pub struct Naming {
    pub sources: Sources,
    by_prototype: RwLock<FxHashMap<Address, Option<Arc<str>>>>,
    /// The script of each module's top scope.
    modules: OnceLock<FxHashMap<Address, Address>>,
}

/// The offset of the word that tells objects of one map apart, if they have more than one type.
pub fn discriminator(objects: &Objects, kind: Kind) -> Option<u64> {
    match kind {
        Kind::Function => Some(objects.layout.binary.constants.fields.function_shared),
        Kind::Context => Some(ELEMENTS),
        _ => None,
    }
}

impl Naming {
    /// What cannot be read of an object's names does not keep it from being counted, under V8's name for it.
    pub fn type_of(&self, objects: &Objects, isolates: &[Isolate], object: Ref) -> Type {
        let (kind, class) = (object.kind(), object.class.name.clone());
        let name = format!("v8::{class}").into();
        let mut it = Type {
            name,
            class,
            kind,
            bits: object.bits,
            is_dictionary: false,
            fields: Vec::new(),
            out_of_object: Vec::new(),
        };
        if kind.is_receiver() {
            for (name, location) in objects.descriptors(object).unwrap_or_default() {
                match location {
                    Location::InObject(offset) => it.fields.push((offset, name)),
                    Location::OutOfObject(offset) => it.out_of_object.push((offset, name)),
                    Location::Shared(_) => {}
                }
            }
            it.fields.sort_unstable();
            it.is_dictionary = objects.is_dictionary(object) == Ok(true);
        }
        let name = match kind {
            Kind::String => {
                let (name, class) = match object.representation() {
                    Representation::Sequential => ("string", "SeqString"),
                    Representation::Cons => ("concatenated string", "ConsString"),
                    Representation::External => ("external string", "ExternalString"),
                    Representation::Sliced => ("sliced string", "SlicedString"),
                    Representation::Thin => ("thin string", "ThinString"),
                };
                it.class = class.into();
                Ok(name.into())
            }
            Kind::HeapNumber => Ok("number".into()),
            Kind::Symbol => Ok("symbol".into()),
            Kind::BigInt => Ok("bigint".into()),
            Kind::Proxy => Ok("Proxy".into()),
            Kind::BoundFunction => Ok("bound function".into()),
            Kind::Function => objects
                .shared(object)
                .and_then(|shared| objects.function_title(shared, &self.sources))
                .map(|title| format!("function {title}").into()),
            Kind::EsModule => {
                let Ok(Some(module)) = objects.es_module(object) else { return it };
                let Ok(Some(script)) = objects.script(module.shared) else { return it };
                let named = [
                    (8, "<exports>"),
                    (module.code, "<code>"),
                    (module.code + 8, "<exported>"),
                    (module.code + 16, "<imported>"),
                ];
                it.fields = named.map(|(offset, name)| (offset, name.into())).into();
                objects.file_name(script.address).map(|file| format!("module {file}").into())
            }
            Kind::Context => self.context(objects, isolates, object, &mut it.fields),
            _ if kind.is_receiver() => self.constructor(
                objects,
                object,
                it.fields.iter().chain(&it.out_of_object).any(|(_, name)| name == TO_STRING_TAG),
            ),
            _ => return it,
        };
        Type { name: name.unwrap_or(it.name), ..it }
    }

    fn constructor(&self, objects: &Objects, object: Ref, is_tagged: bool) -> Result<Arc<str>, HeapError> {
        // A prototype has a map to itself, and as a rule so has an object with a tag of its own, such as `Math`.
        let own = match objects.constructor_in_map(object)? {
            None if is_tagged || objects.is_prototype(object)? => objects.own_class_name(object, false)?,
            name => name,
        };
        if let Some(name) = own {
            return Ok(name.into());
        }
        let mut inherited = None;
        if let Some(prototype) = objects.prototype(object)? {
            let known = self.by_prototype.read().get(&prototype.address).cloned();
            inherited =
                known.map_or_else(|| objects.inherited_class_name(prototype).map(|name| name.map(Into::into)), Ok)?;
            self.by_prototype.write().insert(prototype.address, inherited.clone());
        }
        Ok(inherited.unwrap_or_else(|| {
            let name = match &*object.class.name {
                "JSArray" => "Array",
                "JSArgumentsObject" => "Arguments",
                "JSError" => "Error",
                "JSPrimitiveWrapper" => {
                    match objects.value(objects.memory.u64(object.address + FIRST_OWN_FIELD).unwrap_or(0)) {
                        Some(Value::Bool(_)) => "Boolean",
                        Some(Value::Pointer(_)) => "String",
                        _ => "Number",
                    }
                }
                "JSModuleNamespace" => "Module",
                "JSGlobalObject" | "JSGlobalProxy" => "global",
                _ => "Object",
            };
            name.into()
        }))
    }

    fn context(
        &self,
        objects: &Objects,
        isolates: &[Isolate],
        context: Ref,
        fields: &mut Vec<(u64, String)>,
    ) -> Result<Arc<str>, HeapError> {
        let Some(scope) = objects.scope_in(context.address + ELEMENTS)? else { return Ok("v8::Context".into()) };
        let modules = self.modules.get_or_init(|| {
            let scripts = isolates
                .iter()
                .filter_map(|isolate| pointer(objects.layout.root(objects.memory, isolate, "script_list")?));
            scripts.flat_map(|list| objects.module_scopes(list).unwrap_or_default()).collect()
        });
        *fields = objects.variables(&scope)?;
        if let Some(&script) = modules.get(&scope.address) {
            return Ok(format!("module {}", objects.file_name(script)?).into());
        }
        fields.iter_mut().for_each(|(_, name)| name.insert_str(0, "captured "));
        let Some(slots) = scope.is_function.then_some([scope.function_name, scope.inferred_name]) else {
            return Ok(if fields.is_empty() { "v8::Context" } else { "block scope" }.into());
        };
        let name = slots.into_iter().flatten().find_map(|slot| objects.name_in(slot).transpose()).transpose()?;
        Ok(format!("scope of {}", name.as_deref().unwrap_or("<anonymous>")).into())
    }
}
