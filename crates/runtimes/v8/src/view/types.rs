//! Types as users see them. Maps move and die, so a type is known by its names and not by an address.

use std::sync::Arc;

use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use tospace_heap::{Object, TypeId, Types};

use crate::layout::{Kind, MapBits};
use crate::objects::{ELEMENTS, ELEMENTS_FIELD, PROPERTIES_FIELD, is_library_function};

/// What some objects have in common. Many of these may share a name, as the hidden classes of one constructor do.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub name: Arc<str>,
    /// V8's own name for the instance type.
    pub class: Arc<str>,
    pub kind: Kind,
    pub bits: MapBits,
    /// Its properties are in a hash table, and its map has none.
    pub is_dictionary: bool,
    /// Properties or variables, after their offsets.
    pub fields: Vec<(u64, String)>,
    /// Properties, after their offsets in the property array.
    pub out_of_object: Vec<(u64, String)>,
}

impl Type {
    /// The name of a slot that JavaScript cannot see.
    fn internal_field(&self, offset: u64, catalogue: &Catalogue) -> Option<&'static str> {
        Some(match (self.kind, &*self.class, offset) {
            (_, _, 0) => "<map>",
            (Kind::Proxy, _, 16) => "<target>",
            (Kind::Proxy, _, 24) => "<handler>",
            (kind, _, PROPERTIES_FIELD) if kind.is_receiver() => "<properties>",
            (kind, _, ELEMENTS_FIELD) if kind.is_receiver() => "<elements>",
            (Kind::Array, _, 24) => "length",
            (Kind::JsMap | Kind::JsSet | Kind::WeakMap | Kind::WeakSet, _, 24) => "<table>",
            (Kind::Function, _, _) if offset == catalogue.function_shared => "<shared>",
            (Kind::Function, _, _) if offset == catalogue.function_shared + 8 => "<context>",
            (Kind::Function, _, _) if offset == catalogue.function_shared + 16 => "<feedback>",
            (Kind::Function, _, 56) => "<prototype or initial map>",
            (Kind::BoundFunction, _, 24) => "<bound function>",
            (Kind::BoundFunction, _, 32) => "<bound this>",
            (Kind::BoundFunction, _, 40) => "<bound arguments>",
            (Kind::ArrayBufferView, _, 24 | 32) => "<buffer>",
            (Kind::Context | Kind::NativeContext, _, 16) => "<scope info>",
            (Kind::Context | Kind::NativeContext, _, 24) => "<outer scope>",
            (Kind::ContextCell, _, 8) | (Kind::PropertyCell, _, 24) | (_, "Cell" | "FeedbackCell", 8) => "<value>",
            (Kind::Map, _, 24) => "<prototype>",
            (Kind::Map, _, 32) => "<constructor or back pointer>",
            (Kind::Map, _, 40) => "<descriptors>",
            (Kind::Script, _, 8) => "<source>",
            (Kind::Script, _, 16) => "<name>",
            (_, "ConsString", 16) => "<first>",
            (_, "ConsString", 24) => "<second>",
            (_, "SlicedString", 16) => "<parent>",
            (_, "ThinString", 16) => "<actual>",
            (_, "JSPromise", 24) => "<reactions or result>",
            (_, "JSWeakRef", 24) => "<target>",
            (_, "JSPrimitiveWrapper", 24) => "<value>",
            (_, "AccessorPair", 8) => "<getter>",
            (_, "AccessorPair", 16) => "<setter>",
            (_, "JSAsyncFunctionObject" | "JSAsyncGeneratorObject" | "JSGeneratorObject", _) => {
                [(24, "<function>"), (32, "<context>"), (40, "<this>"), (72, "<locals>")]
                    .into_iter()
                    .find(|it| it.0 == offset)?
                    .1
            }
            (_, "PromiseReaction", _) => {
                let first = if catalogue.node < 22 { 8 } else { 16 };
                *["<next>", "<on rejected>", "<on fulfilled>", "<promise>"]
                    .get(offset.checked_sub(first)? as usize / 8)?
            }
            _ => return None,
        })
    }

    pub fn field(&self, offset: u64, catalogue: &Catalogue) -> Option<String> {
        let offset = offset & !7;
        let own = self
            .fields
            .binary_search_by_key(&offset, |(offset, _)| *offset)
            .ok()
            .map(|index| self.fields[index].1.clone());
        let is_array = matches!(self.kind, Kind::FixedArray | Kind::FixedDoubleArray | Kind::PropertyArray);
        let element = || Some(format!("[{}]", offset.checked_sub(ELEMENTS).filter(|_| is_array)? / 8));
        own.or_else(|| self.internal_field(offset, catalogue).map(Into::into)).or_else(element)
    }
}

/// By number, and the other way round.
type Interned = (Vec<Arc<Type>>, FxHashMap<Arc<Type>, TypeId>);

/// Every type that a session has met.
pub struct Catalogue {
    node: u32,
    function_shared: u64,
    types: RwLock<Interned>,
}

impl Catalogue {
    pub fn new(node: u32, function_shared: u64) -> Self {
        Self { node, function_shared, types: RwLock::default() }
    }

    pub fn intern(&self, new: Type) -> TypeId {
        let (list, ids) = &mut *self.types.write();
        *ids.entry(Arc::new(new)).or_insert_with_key(|new| {
            list.push(new.clone());
            TypeId(list.len() as u32 - 1)
        })
    }

    /// For the name of each function that has been met, whether all functions of that name are Node's or V8's own.
    pub fn library_functions(&self) -> FxHashMap<String, bool> {
        let mut functions = FxHashMap::default();
        for it in self.types.read().0.iter().filter(|it| it.kind == Kind::Function) {
            if let Some((name, _)) = it.name.strip_prefix("function ").and_then(|title| title.split_once(" (")) {
                *functions.entry(name.into()).or_insert(true) &= is_library_function(&it.name);
            }
        }
        functions
    }

    pub fn get(&self, type_id: TypeId) -> Arc<Type> {
        self.types.read().0[type_id.0 as usize].clone()
    }
}

impl Types for Catalogue {
    fn name(&self, type_id: TypeId) -> Arc<str> {
        self.get(type_id).name.clone()
    }

    fn field_at(&self, object: &Object, offset: u64) -> Option<String> {
        self.get(object.type_id).field(offset, self)
    }

    fn implicit_name(&self, _: &Object) -> &'static str {
        "<code>"
    }
}
