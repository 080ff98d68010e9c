//! A block's fields, and its value as OCaml would print it.

use std::ops::Range;

use tospace_heap::{Field, HeapError, HeapView, Object, Value};
use tospace_target::{Address, Memory};

use super::View;
use crate::layout::block::{self, Header, WORD, tag};
use crate::layout::names;

/// The name by which a custom block's table of operations goes, such as `_j` for `int64`.
pub fn identifier(memory: &dyn Memory, operations: Address) -> Option<String> {
    let name = memory.c_string(memory.pointer(operations).ok()?, 100).ok()?;
    (!name.is_empty() && name.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ')).then_some(name)
}

fn float(bits: u64) -> String {
    match f64::from_bits(bits) {
        f64::INFINITY => "infinity".into(),
        f64::NEG_INFINITY => "neg_infinity".into(),
        number if number.is_nan() => "nan".into(),
        number => format!("{number:?}"),
    }
}

pub fn read(view: &View, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64), HeapError> {
    let (memory, string) = (view.memory(), object.type_id == names::STRING);
    let (width, total) = if string {
        (1, block::string_length(memory, object.address, object.size)?)
    } else {
        (WORD, object.size / WORD - 1)
    };
    let indices = indices.start.min(total)..indices.end.clamp(indices.start.min(total), total);
    let bytes =
        memory.bytes(object.address + indices.start * width, ((indices.end - indices.start) * width) as usize)?;
    let header = Header(memory.u64(object.address - WORD)?);
    let first_value = match object.type_id {
        names::EPHEMERON => 1,
        names::CONTINUATION => total,
        _ => header.first_value(if total > 1 { memory.u64(object.address + WORD)? } else { 0 }),
    };
    let field = |(index, bytes): (u64, &[u8])| {
        let word = block::word(bytes, 0);
        let (value, type_name, text) = match object.type_id {
            names::STRING => (Value::Integer(bytes[0].into()), Some("char"), None),
            names::FLOAT | names::FLOAT_ARRAY => (Value::Float(f64::from_bits(word)), Some("float"), None),
            _ if index < first_value => {
                (Value::Text(Address(word).to_string()), Some("word"), view.program.name_at(Address(word)))
            }
            _ if word & 1 == 1 => (Value::Integer((word as i64 >> 1).into()), Some("int"), None),
            _ => (Value::Pointer(block::pointer(word)), None, None),
        };
        let (name, offset) = (format!("[{index}]"), (index * width) as i64);
        Field { name, offset, size: width, value, type_name: type_name.map(Into::into), text }
    };
    Ok((indices.zip(bytes.chunks_exact(width as usize)).map(field).collect(), total))
}

pub fn text(view: &View, object: &Object, limit: usize) -> Result<Option<String>, HeapError> {
    let memory = view.memory();
    Ok(match object.type_id {
        names::STRING => Some(block::string(memory, object.address, object.size, limit)?),
        names::FLOAT => Some(float(memory.u64(object.address)?)),
        _ if object.size == 3 * WORD && Header(memory.u64(object.address - WORD)?).tag() == tag::CUSTOM => {
            let number = memory.u64(object.address + WORD)? as i64;
            match identifier(view.memory(), memory.pointer(object.address)?).as_deref() {
                Some("_i") => Some(format!("{}l", number as i32)),
                Some("_j") => Some(format!("{number}L")),
                Some("_n") => Some(format!("{number}n")),
                _ => None,
            }
        }
        _ => None,
    })
}
