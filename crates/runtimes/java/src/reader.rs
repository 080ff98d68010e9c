//! Fields by name, and elements.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;
use tospace_heap::{HeapError, Object, TypeId};
use tospace_protocol::Address;

use crate::class::Class;
use crate::spelling::signed;
use crate::{Basic, Objects, Result};

/// Reads Java objects for one worker. Fields are those that the JDK's own code means by their names.
pub struct Reader<O> {
    pub objects: O,
    classes: RefCell<FxHashMap<TypeId, Rc<Class>>>,
    statics: RefCell<FxHashMap<(&'static str, &'static str), Option<u64>>>,
}

impl<O: Objects> Reader<O> {
    pub fn new(objects: O) -> Self {
        Self { objects, classes: RefCell::default(), statics: RefCell::default() }
    }

    pub(crate) fn class(&self, id: TypeId) -> Result<Rc<Class>> {
        if let Some(class) = self.classes.borrow().get(&id) {
            return Ok(class.clone());
        }
        let class = Rc::new(Class::read(&self.objects, id)?);
        self.classes.borrow_mut().insert(id, class.clone());
        Ok(class)
    }

    /// Whether an object is of this class or of a subclass.
    pub fn is_instance(&self, object: &Object, class: &str) -> bool {
        self.class(object.type_id).is_ok_and(|it| it.is(class))
    }

    /// A field's type and bits; `None` if this JDK has no such field.
    pub fn member(&self, object: &Object, name: &str) -> Result<Option<(Basic, u64)>> {
        let class = self.class(object.type_id)?;
        class.library_field(name).map(|field| Ok((field.basic, self.objects.bits(object, field)?))).transpose()
    }

    /// The first of these fields that this JDK has.
    pub(crate) fn any_member(&self, object: &Object, names: &[&str]) -> Result<(Basic, u64)> {
        names.iter().find_map(|name| self.member(object, name).transpose()).unwrap_or_else(|| {
            let (class, names) = (self.objects.class_name(object.type_id), names.join(" or "));
            Err(HeapError::Unsupported(format!("this JDK's {class} has no field {names}, which tospace expects")))
        })
    }

    pub fn integer(&self, object: &Object, name: &str) -> Result<i64> {
        self.any_member(object, &[name]).map(|(basic, bits)| signed(basic, bits))
    }

    /// The bits of a reference.
    pub(crate) fn reference(&self, object: &Object, name: &str) -> Result<u64> {
        self.any_member(object, &[name]).map(|(basic, bits)| if basic == Basic::Reference { bits } else { 0 })
    }

    /// The object that a field leads to; `None` for null.
    pub fn follow(&self, object: &Object, name: &str) -> Result<Option<Object>> {
        self.referent(self.reference(object, name)?)
    }

    /// As [`follow`](Self::follow), and `None` also if this JDK has no such field.
    pub fn follow_optional(&self, object: &Object, name: &str) -> Result<Option<Object>> {
        match self.member(object, name)? {
            Some((Basic::Reference, bits)) => self.referent(bits),
            _ => Ok(None),
        }
    }

    pub(crate) fn referent(&self, bits: u64) -> Result<Option<Object>> {
        let missing = || damaged(Address(bits), "a reference leads here, and there is no object");
        (bits != 0).then(|| self.objects.object_at(Address(bits)).ok_or_else(missing)).transpose()
    }

    /// An array's type of element, and its length.
    pub(crate) fn array(&self, array: &Object) -> Result<(Basic, u64)> {
        let element = self.class(array.type_id)?.element;
        let element = element.ok_or_else(|| damaged(array.address, "an array should be here"))?;
        Ok((element, self.objects.array_length(array, element)?))
    }

    /// The bits of the elements at those `indices` that the array has.
    pub fn elements(&self, array: &Object, indices: Range<u64>) -> Result<Vec<u64>> {
        let (element, length) = self.array(array)?;
        let indices = clamp(indices, length);
        let Some(size) = element.primitive_size() else { return self.objects.references(array, indices) };
        let bits = |bytes: &[u8]| bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte));
        Ok(self.objects.primitives(array, element, indices)?.chunks_exact(size as usize).map(bits).collect())
    }

    /// Zero for null, if `bits` lead to the object that a class of the JDK keeps in a static field to stand for null.
    pub(crate) fn unmask(&self, bits: u64, class: &'static str, field: &'static str) -> Result<u64> {
        // Finding a class by its name is slow, and nearly every object can be ruled out by its own.
        let Some(object) = self.objects.object_at(Address(bits)) else { return Ok(bits) };
        if !["java.lang.Object", "java.util.EnumMap$1"].contains(&&*self.class(object.type_id)?.name) {
            return Ok(bits);
        }
        Ok(if self.constant(class, field, None)? == Some(bits) { 0 } else { bits })
    }

    /// The bits of a final static field of one of the JDK's classes. Its id spares a search.
    pub(crate) fn constant(&self, class: &'static str, field: &'static str, id: Option<TypeId>) -> Result<Option<u64>> {
        if let Some(&known) = self.statics.borrow().get(&(class, field)) {
            return Ok(known);
        }
        let id = if id.is_some() { id } else { self.objects.classes_named(class)?.pop() };
        let bits = id.map(|id| self.objects.static_field(id, field)).transpose()?.flatten().map(|(_, bits)| bits);
        self.statics.borrow_mut().insert((class, field), bits);
        Ok(bits)
    }
}

pub(crate) fn clamp(range: Range<u64>, length: u64) -> Range<u64> {
    let end = range.end.min(length);
    range.start.min(end)..end
}

pub(crate) fn damaged(address: Address, what: &str) -> HeapError {
    HeapError::Damaged { address, what: what.into() }
}
