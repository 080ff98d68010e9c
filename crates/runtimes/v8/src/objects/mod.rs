//! Reads single objects as JavaScript sees them.

mod collections;
mod functions;
mod modules;
mod properties;
mod scopes;
mod strings;

use tospace_heap::{HeapError, Value};
use tospace_target::{Address, Memory};

pub use self::collections::{double, hole};
pub use self::functions::{Sources, is_library_function};
pub use self::properties::{Location, TO_STRING_TAG};
pub use self::strings::Representation;
use crate::layout::{Class, Kind, Layout, MapBits};

/// Where the elements of a `FixedArray` and its like start.
pub const ELEMENTS: u64 = 16;
/// The fields of every object that has properties.
pub const PROPERTIES_FIELD: u64 = 8;
pub const ELEMENTS_FIELD: u64 = 16;
/// An array's length, or the table of a `Map` or `Set`.
pub const FIRST_OWN_FIELD: u64 = 24;

/// The address in a strong or a weak pointer.
#[inline]
pub fn pointer(word: u64) -> Option<Address> {
    // A cleared weak pointer is 3.
    (word & 1 == 1 && word != 3).then_some(Address(word & !3))
}

/// The value of a small integer.
pub fn smi(word: u64) -> Option<i64> {
    (word & 1 == 0).then_some(word as i64 >> 32)
}

/// An object whose map has been read.
#[derive(Clone, Copy)]
pub struct Ref<'a> {
    pub address: Address,
    pub map: Address,
    pub bits: MapBits,
    pub class: &'a Class,
}

impl Ref<'_> {
    pub fn kind(&self) -> Kind {
        self.class.kind
    }

    fn damaged(&self, what: &str) -> HeapError {
        HeapError::Damaged { address: self.address, what: format!("this {} {what}", self.class.name) }
    }
}

#[derive(Clone, Copy)]
pub struct Objects<'a> {
    pub layout: &'a Layout,
    pub memory: &'a dyn Memory,
}

impl<'a> Objects<'a> {
    pub fn at(&self, address: Address) -> Result<Ref<'a>, HeapError> {
        self.with_map(address, self.memory.u64(address)?)
    }

    pub fn with_map(&self, address: Address, map_word: u64) -> Result<Ref<'a>, HeapError> {
        let damaged = || HeapError::Damaged { address, what: "an object has no map".into() };
        let map = pointer(map_word).filter(|_| map_word % 8 == 1).ok_or_else(damaged)?;
        let bits = MapBits::new(self.memory.u64(map + 8)?);
        Ok(Ref { address, map, bits, class: self.layout.class(bits).ok_or_else(damaged)? })
    }

    /// The object that a word points to, if it is a pointer.
    pub fn get(&self, word: u64) -> Result<Option<Ref<'a>>, HeapError> {
        pointer(word).map(|address| self.at(address)).transpose()
    }

    /// The object that a slot points to, if it is of some kind.
    pub fn field(&self, slot: Address, kind: Kind) -> Result<Option<Ref<'a>>, HeapError> {
        Ok(self.get(self.memory.u64(slot)?)?.filter(|object| object.kind() == kind))
    }

    /// A small integer that cannot be negative, such as a length.
    pub fn count(&self, slot: Address) -> Result<u64, HeapError> {
        let count = smi(self.memory.u64(slot)?).and_then(|count| u64::try_from(count).ok());
        count.ok_or_else(|| HeapError::Damaged { address: slot, what: "a length is no small integer".into() })
    }

    /// A tagged word as a value of JavaScript. `None` for a hole, which stands for no value.
    pub fn value(&self, word: u64) -> Option<Value> {
        let Some(address) = pointer(word) else {
            return Some(smi(word).map_or(Value::Pointer(None), |number| Value::Integer(number.into())));
        };
        // A pointer that leads to no object is still shown.
        self.at(address).and_then(|object| self.unboxed(object)).unwrap_or(Some(Value::Pointer(Some(address))))
    }

    fn unboxed(&self, object: Ref) -> Result<Option<Value>, HeapError> {
        let float =
            |offset| Ok::<_, HeapError>(Some(Value::Float(f64::from_bits(self.memory.u64(object.address + offset)?))));
        Ok(match object.kind() {
            Kind::HeapNumber => float(8)?,
            Kind::Hole => None,
            Kind::Oddball => {
                match self.field(object.address + 16, Kind::String)?.map(|name| self.string(name, 16)).transpose()? {
                    Some(name) if name == "true" || name == "false" => Some(Value::Bool(name == "true")),
                    Some(name) if name == "null" => Some(Value::Pointer(None)),
                    Some(name) if name == "undefined" => Some(Value::Text(name)),
                    _ => None,
                }
            }
            // From Node 26 on a variable may be boxed, with a state that says where in the box its value is.
            Kind::ContextCell => match self.memory.u32(object.address + 24)? {
                2 => Some(Value::Integer((self.memory.u32(object.address + 32)? as i32).into())),
                3 => float(32)?,
                _ => match self.get(self.memory.u64(object.address + 8)?)? {
                    Some(inner) if inner.kind() != Kind::ContextCell => self.unboxed(inner)?,
                    _ => smi(self.memory.u64(object.address + 8)?).map(|number| Value::Integer(number.into())),
                },
            },
            _ => Some(Value::Pointer(Some(object.address))),
        })
    }
}
