//! What a runtime's libraries mean: that an object is a map with entries, a string or a class loader.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use tospace_protocol::Address;

use crate::{HeapError, Object, TypeId, Value};

/// What the instances of a type are for. A subtype has the kind of its supertype.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum TypeKind {
    #[default]
    Other,
    Collection(CollectionKind),
    /// A node of a collection, or an array that only collections have. A plain array of references, which a collection
    /// may keep its entries in too, is an `ObjectArray`.
    CollectionPart,
    ObjectArray,
    PrimitiveArray,
    /// Text that never changes.
    String,
    /// One number, character or truth value that never changes.
    Box,
    /// The object that stands for a type, and holds its static fields.
    Class,
    ClassLoader,
    Thread,
    /// One thread's map from thread-local variables to its values. It has a size and entries, as a collection has.
    ThreadLocalMap,
    /// A node of the list of objects that have a finalizer, or of the queue of those that wait for theirs to run.
    Finalizer,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CollectionKind {
    List,
    Set,
    Queue,
    Map,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CollectionSize {
    pub length: u64,
    /// The array that has a slot for each entry or bucket, if there is one, and how many entries it has slots for.
    pub storage: Option<(Object, u64)>,
    /// The collection that this one wraps, and whose length and storage these are.
    pub wrapped: Option<Object>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CollectionEntry {
    /// In a map.
    pub key: Option<Value>,
    pub value: Value,
}

/// Reads objects as their library does. It has caches and no lock: make one for each worker, and keep it.
///
/// Every default says "not one of those", so a runtime implements what it has.
pub trait Libraries {
    /// The object that a pointer read from the heap leads to, or its copy. It reads a header, and walks nothing.
    fn object_at(&self, pointer: Address) -> Option<Object>;

    fn kind(&self, _type_id: TypeId) -> TypeKind {
        TypeKind::Other
    }

    /// The names of all the other types that an instance has: superclasses, nearest first, and then interfaces.
    fn supertypes(&self, _type_id: TypeId) -> Vec<Arc<str>> {
        Vec::new()
    }

    /// The type that a [`TypeKind::Class`] stands for.
    fn represented_type(&self, _class: &Object) -> Result<Option<TypeId>, HeapError> {
        Ok(None)
    }

    /// The [`TypeKind::ClassLoader`] that defined a type; `None` for the runtime's own.
    fn loader(&self, _type_id: TypeId) -> Result<Option<Address>, HeapError> {
        Ok(None)
    }

    /// The same for many types, where that is quicker than one by one.
    fn loaders(&self, types: &[TypeId]) -> Result<Vec<Option<Address>>, HeapError> {
        types.iter().map(|&type_id| self.loader(type_id)).collect()
    }

    /// What the program calls a thread or a class loader: bare text from the heap.
    fn name(&self, _object: &Object) -> Result<Option<String>, HeapError> {
        Ok(None)
    }

    /// Whether a class loader has been closed, or its application stopped.
    fn is_closed(&self, _loader: &Object) -> Result<bool, HeapError> {
        Ok(false)
    }

    /// Whether a class loader is that of an application which is known to be running.
    fn is_serving(&self, _loader: &Object) -> Result<bool, HeapError> {
        Ok(false)
    }

    /// The name that a generated type shares with others of its template, if it is one.
    fn base_name(&self, _type_name: &str) -> Option<String> {
        None
    }

    /// Whether a type is part of the runtime's own library, so that its fields mean little to an application's author.
    fn is_library(&self, _type_name: &str) -> bool {
        false
    }

    /// The name of the supertype that declares a field, if the type inherits it.
    fn declaring_type(&self, _type_id: TypeId, _field: &str) -> Option<Arc<str>> {
        None
    }

    /// A name for the reference at an offset that takes the snapshot to find, such as that of a captured variable.
    /// It replaces [`Types::field_at`](crate::Types::field_at). One in brackets is taken for the heap's contents.
    fn link_name(&self, _holder: &Object, _offset: u64) -> Option<String> {
        None
    }

    /// The name of a module, if the fields of this type are its variables. A path starts at one as it does at a static.
    fn module_of(&self, _type_name: &str) -> Option<String> {
        None
    }

    /// If `owner` keeps some of its fields in `part`, to which its `field` leads: its own name for the part's `onward`.
    fn field_through(&self, _owner: &Object, _field: &str, _part: &Object, _onward: &str) -> Option<String> {
        None
    }

    /// The field that the program's source would mean by this name; `None` if the object has none.
    fn field(&self, object: &Object, name: &str) -> Result<Option<Value>, HeapError>;

    /// A static field of each loaded type of this name that has it, whether it holds a pointer or not.
    fn statics(&self, _type_name: &str, _field: &str) -> Result<Vec<Value>, HeapError> {
        Ok(Vec::new())
    }

    /// `None` for what is no collection. Counting a queue that keeps no count costs a visit to each node.
    fn size(&self, _collection: &Object) -> Result<Option<CollectionSize>, HeapError> {
        Ok(None)
    }

    /// Shows `each` a collection's entries in the order of the library's own iterator, until it breaks.
    fn entries(
        &self,
        _collection: &Object,
        _each: &mut dyn FnMut(CollectionEntry) -> ControlFlow<()>,
    ) -> Result<(), HeapError> {
        Ok(())
    }

    /// The entry that a [`TypeKind::CollectionPart`] holds, if it is a node with one.
    fn entry_in(&self, _part: &Object) -> Result<Option<CollectionEntry>, HeapError> {
        Ok(None)
    }

    /// What a box, a string or a named constant stands for, to compare with. Text is bare, and cut at `limit` characters.
    fn scalar(&self, _object: &Object, _limit: usize) -> Result<Option<Value>, HeapError> {
        Ok(None)
    }

    /// Those of the bytes at `range` that the elements of a [`TypeKind::PrimitiveArray`] have, and how many they have.
    /// A string may give its own too, followed by any that tell its encoding: they serve only to find equal strings.
    fn bytes(&self, _array: &Object, _range: Range<u64>) -> Result<Option<(Vec<u8>, u64)>, HeapError> {
        Ok(None)
    }
}
