//! What closures mean to a Haskell programmer: boxes, strings, arrays, and which types are the program's own.

use std::cell::RefCell;
use std::ops::Range;

use tospace_heap::{HeapError, Libraries, Object, TypeId, TypeKind, Types, Value};
use tospace_target::Address;

use super::fields;
use crate::heap::blocks::{Blocks, Use};
use crate::layout::info::Kind;
use crate::layout::members::Members;
use crate::layout::rts::WORD;
use crate::program::Program;
use crate::program::closures::Closures;
use crate::program::types::PINNED;

/// The hierarchies in which libraries put their modules.
const LIBRARIES: [&str; 7] = ["GHC.", "Data.", "Control.", "System.", "Foreign.", "Text.", "Network."];

pub struct Haskell<'a> {
    program: &'a Program,
    blocks: &'a Blocks,
    closures: RefCell<Closures<'a>>,
}

impl<'a> Haskell<'a> {
    pub fn new(program: &'a Program, blocks: &'a Blocks) -> Self {
        Self { program, blocks, closures: Closures::new(program).into() }
    }
}

impl Libraries for Haskell<'_> {
    /// The program sees the value of an evaluated thunk, and a static closure as it sees any other.
    fn object_at(&self, pointer: Address) -> Option<Object> {
        let closure = self.closures.borrow_mut().value(pointer.0).ok()?;
        let is_pinned =
            self.blocks.group(closure.address).is_some_and(|it| matches!(it.usage, Use::Pinned | Use::LargePinned));
        let type_id = if is_pinned { PINNED } else { closure.info.type_id };
        Some(Object {
            address: closure.address,
            size: closure.info.size(&closure.head, self.program.image.way)?,
            type_id,
        })
    }

    fn kind(&self, type_id: TypeId) -> TypeKind {
        match self.program.types.info(type_id).kind {
            Kind::Array | Kind::SmallArray => TypeKind::ObjectArray,
            Kind::Bytes => TypeKind::PrimitiveArray,
            Kind::Constructor if fields::unboxer(&self.program.types.name(type_id)).is_some() => TypeKind::Box,
            _ => TypeKind::Other,
        }
    }

    /// The free variables of a thunk or a function have no names to blame.
    fn is_library(&self, type_name: &str) -> bool {
        !type_name.contains('.')
            || type_name.contains(' ')
            || LIBRARIES.iter().any(|start| type_name.starts_with(start))
    }

    fn field(&self, object: &Object, name: &str) -> Result<Option<Value>, HeapError> {
        let Some(index) = Members::of(self.program.types.info(object.type_id)).index_of(name) else { return Ok(None) };
        let (fields, _) = fields::read(&mut self.closures.borrow_mut(), self.blocks, object, index..index + 1)?;
        Ok(fields.into_iter().next().map(|field| field.value))
    }

    fn scalar(&self, object: &Object, limit: usize) -> Result<Option<Value>, HeapError> {
        let found = fields::scalar(&mut self.closures.borrow_mut(), object.address, limit);
        // A string whose end has not been evaluated equals no other.
        let is_known = |(value, goes_on): &(Value, bool)| {
            !goes_on || matches!(value, Value::Text(text) if text.chars().count() == limit)
        };
        Ok(found.filter(is_known).map(|(value, _)| value))
    }

    fn bytes(&self, array: &Object, range: Range<u64>) -> Result<Option<(Vec<u8>, u64)>, HeapError> {
        if self.program.types.info(array.type_id).kind != Kind::Bytes {
            return Ok(None);
        }
        let length = self.program.memory().u64(array.address + WORD)?.min(array.size);
        let count = range.end.min(length).saturating_sub(range.start);
        Ok(Some((self.program.memory().bytes(array.address + 2 * WORD + range.start, count as usize)?, length)))
    }
}
