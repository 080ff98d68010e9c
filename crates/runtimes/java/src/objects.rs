//! All that this crate asks of a source of Java objects.

use std::ops::Range;
use std::sync::Arc;

use tospace_heap::{Object, TypeId};
use tospace_protocol::Address;

use crate::{Basic, Declared, Result};

/// A value is given as its *bits*: those of a primitive with zeros above them, or the address that a reference leads
/// to, which is zero for null. A [`Reader`](crate::Reader) asks about each class once.
pub trait Objects {
    /// The object that a reference leads to, or its copy; `None` if there is none.
    fn object_at(&self, address: Address) -> Option<Object>;

    /// As in Java source.
    fn class_name(&self, class: TypeId) -> Arc<str>;

    fn superclass(&self, class: TypeId) -> Option<TypeId>;

    /// The names of all that it implements, by inheritance too, where the source records them.
    fn interfaces(&self, class: TypeId) -> Vec<Arc<str>>;

    /// `None` for a class that is not an array's.
    fn element_type(&self, class: TypeId) -> Option<Basic>;

    /// The fields of an instance, those of superclasses first.
    fn fields(&self, class: TypeId) -> Result<Vec<Declared>>;

    /// The bits of one of the [`fields`](Self::fields) of the object's class.
    fn bits(&self, object: &Object, field: &Declared) -> Result<u64>;

    fn array_length(&self, array: &Object, element: Basic) -> Result<u64>;

    /// Primitive elements, each little-endian. The array has all of `indices`.
    fn primitives(&self, array: &Object, element: Basic, indices: Range<u64>) -> Result<Vec<u8>>;

    /// The bits of references. The array has all of `indices`.
    fn references(&self, array: &Object, indices: Range<u64>) -> Result<Vec<u64>>;

    /// The class that a `java.lang.Class` stands for; none for a primitive type.
    fn mirrored(&self, mirror: &Object) -> Result<Option<TypeId>>;

    /// The `ClassLoader` that defined a class; none for the boot loader.
    fn loader(&self, class: TypeId) -> Result<Option<Address>>;

    /// The same for many classes, where that is quicker than one by one.
    fn loaders(&self, classes: &[TypeId]) -> Result<Vec<Option<Address>>> {
        classes.iter().map(|&class| self.loader(class)).collect()
    }

    /// Each loaded class of this name.
    fn classes_named(&self, name: &str) -> Result<Vec<TypeId>>;

    /// A static field that the class itself declares, and its bits.
    fn static_field(&self, class: TypeId, name: &str) -> Result<Option<(Basic, u64)>>;
}
