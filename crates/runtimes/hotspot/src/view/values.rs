//! An object's fields, and its value as a Java programmer would print it.

use std::fmt::{Debug, UpperExp, Write};
use std::ops::Range;

use tospace_heap::{CellKind, Field, HeapView, Object, Value};
use tospace_protocol::Address;

use super::View;
use super::decoder::CellDecoder;
use crate::Result;
use crate::layout::classes::{Class, Form};
use crate::layout::fields::{Basic, Declared};
use crate::vm::uint_in;

const BOXES: [&str; 8] = ["Boolean", "Character", "Float", "Double", "Byte", "Short", "Integer", "Long"];
const TEXTS: [&str; 3] = ["String", "StringBuilder", "StringBuffer"];

impl View {
    pub fn read_fields(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64)> {
        let classes = &self.heap.classes;
        let class = classes.by_id(object.type_id);
        if let Form::Array(basic) = class.form {
            let (length, size) = (self.length(object, &class, basic)?, basic.size(&classes.layout));
            let type_name = class.name.strip_suffix("[]").unwrap_or(&class.name).into();
            let mut element = Declared { name: "".into(), type_name, basic, offset: 0, is_injected: false };
            let elements = self.elements(object, &class, basic, indices.clone())?.into_iter().zip(indices);
            let field = |(bits, index): (u64, u64)| {
                element.offset = class.size + index * size;
                Field { name: format!("[{index}]"), ..self.field(&element, bits) }
            };
            return Ok((elements.map(field).collect(), length));
        }
        let mut declared: Vec<_> = classes.fields(&class)?.iter().filter(|field| !field.is_injected).cloned().collect();
        if class.form == Form::Mirror {
            declared.extend(classes.statics(object.address)?);
        }
        let read = |field: &Declared| Ok(self.field(field, self.bits(object, field)?));
        let wanted = declared.iter().zip(0..).filter(|(_, index)| indices.contains(index));
        Ok((wanted.map(|(field, _)| read(field)).collect::<Result<_>>()?, declared.len() as u64))
    }

    fn bits(&self, object: &Object, field: &Declared) -> Result<u64> {
        Ok(self.memory().uint(object.address + field.offset, field.basic.size(&self.heap.classes.layout) as usize)?)
    }

    fn length(&self, array: &Object, class: &Class, basic: Basic) -> Result<u64> {
        let layout = &self.heap.classes.layout;
        let room = array.size.saturating_sub(class.size) / basic.size(layout);
        Ok(room.min(self.memory().u32(array.address + layout.length_offset)?.into()))
    }

    /// The bits of the elements at those `indices` that the array has.
    fn elements(&self, array: &Object, class: &Class, basic: Basic, indices: Range<u64>) -> Result<Vec<u64>> {
        let (size, end) = (basic.size(&self.heap.classes.layout), indices.end.min(self.length(array, class, basic)?));
        let start = indices.start.min(end);
        let bytes = self.memory().bytes(array.address + class.size + start * size, ((end - start) * size) as usize)?;
        Ok(bytes.chunks_exact(size as usize).map(|element| uint_in(element, 0, element.len())).collect())
    }

    fn field(&self, declared: &Declared, bits: u64) -> Field {
        let layout = &self.heap.classes.layout;
        let value = match declared.basic {
            Basic::Reference => Value::Pointer(layout.pointers.decode(bits)),
            Basic::Boolean => Value::Bool(bits != 0),
            Basic::Char => Value::Text(String::from_utf16_lossy(&[bits as u16])),
            // By way of Java's spelling, a float gains no digits.
            basic @ (Basic::Float | Basic::Double) => {
                let text = primitive(basic, bits);
                text.parse().ok().filter(|number: &f64| number.is_finite()).map_or(Value::Text(text), Value::Float)
            }
            basic => {
                let spare = 64 - 8 * basic.size(layout);
                Value::Integer(((bits << spare) as i64 >> spare).into())
            }
        };
        Field {
            name: declared.name.to_string(),
            offset: declared.offset as i64,
            size: declared.basic.size(layout),
            value,

            type_name: Some(declared.type_name.clone()),
            text: None,
        }
    }

    /// The object that a reference leads to, or its copy.
    fn referent(&self, bits: u64) -> Option<Object> {
        self.object_at(self.heap.classes.layout.pointers.decode(bits).filter(|it| self.heap.reserved.contains(it))?)
    }

    fn object_at(&self, address: Address) -> Option<Object> {
        let cell = CellDecoder::new(self).cell_at(address).ok()?;
        let (address, type_id) = match cell.kind {
            CellKind::Object(type_id) => (address, type_id),
            CellKind::Forwarder(type_id) => (self.stale_forwarding(address)?, type_id),
            CellKind::Filler | CellKind::Garbage => return None,
        };
        Some(Object { address, size: cell.size, type_id })
    }

    pub fn read_text(&self, object: &Object, limit: usize) -> Result<Option<String>> {
        let class = self.heap.classes.by_id(object.type_id);
        let Form::Array(basic) = class.form else { return self.scalar_text(object, limit) };
        // No element takes fewer than three characters with its comma.
        let (elements, mut text) = (self.elements(object, &class, basic, 0..limit as u64 / 3 + 2)?, String::from("["));
        for (index, bits) in elements.into_iter().enumerate() {
            text += if index == 0 { "" } else { ", " };
            if text.len() > limit {
                text.push('…');
                break;
            }
            text += &if basic == Basic::Reference { self.element_text(bits, limit)? } else { primitive(basic, bits) };
        }
        Ok(Some(text + "]"))
    }

    fn element_text(&self, bits: u64, limit: usize) -> Result<String> {
        let Some(address) = self.heap.classes.layout.pointers.decode(bits) else { return Ok("null".into()) };
        let Some(element) = self.referent(bits) else { return Ok(address.to_string()) };
        let named = || format!("{}@{address}", self.heap.classes.by_id(element.type_id).name);
        Ok(self.scalar_text(&element, limit)?.unwrap_or_else(named))
    }

    /// The text of anything but an array.
    fn scalar_text(&self, object: &Object, limit: usize) -> Result<Option<String>> {
        let classes = &self.heap.classes;
        let class = classes.by_id(object.type_id);
        let simple_name = class.name.strip_prefix("java.lang.").unwrap_or_default();
        if class.form == Form::Mirror {
            return Ok(classes.mirrored(object.address)?.map(|class| format!("{}.class", class.name)));
        }
        if BOXES.contains(&simple_name) {
            return Ok(self.member(object, "value")?.map(|(basic, bits)| primitive(basic, bits)));
        }
        if TEXTS.contains(&simple_name) {
            return Ok(self
                .characters(object, limit)?
                .map(|(units, is_cut)| quoted(&units, '"') + if is_cut { "…" } else { "" }));
        }
        if !self.is_enum(&class) {
            return Ok(None);
        }
        let name = self.member(object, "name")?.and_then(|(_, bits)| self.referent(bits));
        let name = name.map(|name| self.characters(&name, limit)).transpose()?.flatten();
        Ok(name.map(|(units, _)| String::from_utf16_lossy(&units)))
    }

    /// A constant with a body is of a subclass of its enum.
    fn is_enum(&self, class: &Class) -> bool {
        let supers = std::iter::successors(self.class_at(class.superclass), |class| self.class_at(class.superclass));
        supers.take(2).any(|class| &*class.name == "java.lang.Enum")
    }

    fn member(&self, object: &Object, name: &str) -> Result<Option<(Basic, u64)>> {
        let class = self.heap.classes.by_id(object.type_id);
        let field = self.heap.classes.fields(&class)?.iter().find(|field| &*field.name == name);
        field.map(|field| Ok((field.basic, self.bits(object, field)?))).transpose()
    }

    /// The object that a named field of the object at an address leads to.
    pub fn member_object(&self, address: Address, name: &str) -> Option<Object> {
        let (basic, bits) = self.member(&self.object_at(address)?, name).ok()??;
        self.referent(bits).filter(|_| basic == Basic::Reference)
    }

    /// At most `limit` UTF-16 units of a string or a builder, and whether there are more.
    fn characters(&self, string: &Object, limit: usize) -> Result<Option<(Vec<u16>, bool)>> {
        let Some(array) = self.member(string, "value")?.and_then(|(_, bits)| self.referent(bits)) else {
            return Ok(None);
        };
        let class = self.heap.classes.by_id(array.type_id);
        // Latin-1 takes one byte for each character, and UTF-16 two.
        let width = if self.member(string, "coder")?.is_some_and(|(_, coder)| coder != 0) { 2 } else { 1 };
        if class.form != Form::Array(Basic::Byte) {
            return Ok(None);
        }
        let room = self.length(&array, &class, Basic::Byte)? / width as u64;
        let length = self.member(string, "count")?.map_or(room, |(_, count)| count.min(room)) as usize;
        let bytes = self.memory().bytes(array.address + class.size, length.min(limit) * width)?;
        Ok(Some((bytes.chunks_exact(width).map(|unit| uint_in(unit, 0, width) as u16).collect(), length > limit)))
    }
}

fn primitive(basic: Basic, bits: u64) -> String {
    match basic {
        Basic::Boolean => (bits != 0).to_string(),
        Basic::Char => quoted(&[bits as u16], '\''),
        Basic::Float => floating(f32::from_bits(bits as u32)),
        Basic::Double => floating(f64::from_bits(bits)),
        Basic::Byte => (bits as i8).to_string(),
        Basic::Short => (bits as i16).to_string(),
        Basic::Int => (bits as i32).to_string(),
        Basic::Long | Basic::Reference => (bits as i64).to_string(),
    }
}

/// As `Double.toString` gives it.
fn floating<F: Copy + Debug + UpperExp + Into<f64>>(number: F) -> String {
    let size = number.into().abs();
    if size.is_infinite() {
        return format!("{number:?}").replace("inf", "Infinity");
    }
    if size == 0.0 || size.is_nan() || (1e-3..1e7).contains(&size) {
        return format!("{number:?}");
    }
    let text = format!("{number:E}");
    if text.contains('.') { text } else { text.replace('E', ".0E") }
}

/// A literal of Java source, in which nothing can act on a terminal.
fn quoted(units: &[u16], quote: char) -> String {
    let mut text = String::from(quote);
    for unit in char::decode_utf16(units.iter().copied()) {
        let _ = match unit {
            Ok(plain) if plain == quote || plain == '\\' => write!(text, "\\{plain}"),
            Ok(control @ ('\n' | '\r' | '\t')) => write!(text, "{}", control.escape_default()),
            Ok(control) if control.is_control() => write!(text, "\\u{:04x}", u32::from(control)),
            Ok(plain) => text.write_char(plain),
            Err(half) => write!(text, "\\u{:04x}", half.unpaired_surrogate()),
        };
    }
    text.push(quote);
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_spelled_as_java_does() {
        let spelled = [1.0, -0.0, 0.001, 1e-4, 9_999_999.0, 1e7, -1.25e300, f64::NAN, f64::NEG_INFINITY].map(floating);
        assert_eq!(spelled, ["1.0", "-0.0", "0.001", "1.0E-4", "9999999.0", "1.0E7", "-1.25E300", "NaN", "-Infinity"]);
        assert_eq!(floating(0.1f32), "0.1");
    }

    #[test]
    fn literals_escape_quotes_controls_and_half_pairs() {
        let units: Vec<_> = "a\"'\\\n\u{1b}é😀".encode_utf16().chain([0xd800]).collect();
        assert_eq!(quoted(&units, '"'), r#""a\"'\\\n\u001bé😀\ud800""#);
    }
}
