//! Strings and numbers, which their tags tell.

use std::cell::RefCell;
use std::ops::Range;

use tospace_heap::{HeapError, HeapView, Libraries, Object, TypeId, TypeKind, Value, object_at};
use tospace_target::{Address, Memory};

use super::decoder::Blocks;
use super::{View, fields};
use crate::layout::block::{self, WORD};
use crate::layout::names;

pub struct Values<'a> {
    view: &'a View,
    decoder: RefCell<Blocks<'a>>,
}

impl<'a> Values<'a> {
    pub fn new(view: &'a View) -> Self {
        Self { view, decoder: RefCell::new(Blocks::new(view)) }
    }
}

impl Libraries for Values<'_> {
    fn object_at(&self, pointer: Address) -> Option<Object> {
        object_at(self.view, &mut *self.decoder.borrow_mut(), pointer)
    }

    fn kind(&self, type_id: TypeId) -> TypeKind {
        match type_id {
            names::STRING => TypeKind::String,
            names::FLOAT_ARRAY => TypeKind::PrimitiveArray,
            _ => TypeKind::Other,
        }
    }

    /// No field has a name.
    fn field(&self, _: &Object, _: &str) -> Result<Option<Value>, HeapError> {
        Ok(None)
    }

    fn scalar(&self, object: &Object, limit: usize) -> Result<Option<Value>, HeapError> {
        Ok(match object.type_id {
            names::STRING => fields::text(self.view, object, limit)?.map(Value::Text),
            names::FLOAT => Some(Value::Float(f64::from_bits(self.view.memory().u64(object.address)?))),
            // An `int32`, an `int64` or a `nativeint`, less its suffix.
            _ => fields::text(self.view, object, limit)?
                .and_then(|it| it[..it.len() - 1].parse().ok())
                .map(Value::Integer),
        })
    }

    fn bytes(&self, object: &Object, range: Range<u64>) -> Result<Option<(Vec<u8>, u64)>, HeapError> {
        // Neighbours share its pages.
        let memory = &*self.view.snapshot;
        let length = match object.type_id {
            names::STRING => block::string_length(memory, object.address, object.size)?,
            names::FLOAT_ARRAY => object.size - WORD,
            _ => return Ok(None),
        };
        let (start, end) = (range.start.min(length), range.end.min(length));
        Ok(Some((memory.bytes(object.address + start, end.saturating_sub(start) as usize)?, length)))
    }
}
