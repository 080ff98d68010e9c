//! An object's value as a Java programmer would print it.

use std::ops::ControlFlow;

use tospace_heap::{CollectionKind, Object, TypeKind};
use tospace_protocol::Address;

use crate::spelling::{primitive, quoted};
use crate::{Basic, Objects, Reader, Result};

impl<O: Objects> Reader<O> {
    /// The text of a string, a box, a constant, a class, an array or a collection, in about `limit` characters.
    pub fn text(&self, object: &Object, limit: usize) -> Result<Option<String>> {
        let class = self.class(object.type_id)?;
        let (mut list, mut outcome) = (List { text: String::new(), limit }, Ok(()));
        match (class.element, class.structure) {
            (Some(Basic::Byte), _) => return self.bytes_text(object, limit).map(Some),
            (Some(element), _) => {
                // No element takes fewer than three characters with its comma.
                for bits in self.elements(object, 0..limit as u64 / 3 + 2)? {
                    let text = if element == Basic::Reference {
                        self.element_text(bits, limit)?
                    } else {
                        primitive(element, bits)
                    };
                    if list.push(&text).is_break() {
                        break;
                    }
                }
            }
            (None, Some(_)) if self.is_collection(object)? => self.collection_entries(object, &mut |key, value| {
                let parts = key.into_iter().chain([value]).map(|bits| self.element_text(bits, limit));
                match parts.collect::<Result<Vec<_>>>() {
                    Ok(parts) => list.push(&parts.join("=")),
                    Err(error) => {
                        outcome = Err(error);
                        ControlFlow::Break(())
                    }
                }
            })?,
            _ => return self.scalar_text(object, limit),
        }
        let is_map = matches!(class.kind, TypeKind::Collection(CollectionKind::Map) | TypeKind::ThreadLocalMap);
        outcome.map(|()| Some(if is_map { format!("{{{}}}", list.text) } else { format!("[{}]", list.text) }))
    }

    /// Quoted if the bytes are UTF-8 with no control characters but white space, else in hexadecimal.
    fn bytes_text(&self, array: &Object, limit: usize) -> Result<String> {
        let length = self.array(array)?.1;
        let bytes = self.objects.primitives(array, Basic::Byte, 0..length.min(limit as u64))?;
        let more = |shown: usize| if (shown as u64) < length { "…" } else { "" };
        // The limit may cut a character in two.
        let whole = match std::str::from_utf8(&bytes) {
            Err(error) if error.error_len().is_none() && (bytes.len() as u64) < length => error.valid_up_to(),
            _ => bytes.len(),
        };
        Ok(match std::str::from_utf8(&bytes[..whole]) {
            _ if length == 0 => "[]".into(),
            Ok(text) if text.chars().all(|it| !it.is_control() || it.is_ascii_whitespace()) => {
                quoted(&Vec::from_iter(text.encode_utf16()), '"') + more(whole)
            }
            _ => {
                let shown = bytes.len().min(limit / 2);
                format!("hex {}{}", hex::encode(&bytes[..shown]), more(shown))
            }
        })
    }

    fn element_text(&self, bits: u64, limit: usize) -> Result<String> {
        let address = Address(bits);
        let Some(element) = self.objects.object_at(address) else {
            return Ok(if bits == 0 { "null".into() } else { address.to_string() });
        };
        let named = || format!("{}@{address}", self.objects.class_name(element.type_id));
        Ok(self.scalar_text(&element, limit)?.unwrap_or_else(named))
    }

    /// The text of anything but an array or a collection.
    fn scalar_text(&self, object: &Object, limit: usize) -> Result<Option<String>> {
        Ok(match self.class(object.type_id)?.kind {
            TypeKind::Class => {
                self.objects.mirrored(object)?.map(|id| format!("{}.class", self.objects.class_name(id)))
            }
            TypeKind::Box => self.member(object, "value")?.map(|(basic, bits)| primitive(basic, bits)),
            _ => match self.characters(object, limit)? {
                Some((units, is_cut)) => Some(quoted(&units, '"') + if is_cut { "…" } else { "" }),
                None => self.constant_name(object, limit)?,
            },
        })
    }

    pub(crate) fn constant_name(&self, object: &Object, limit: usize) -> Result<Option<String>> {
        let name = if self.is_instance(object, "java.lang.Enum") { self.follow(object, "name")? } else { None };
        name.map_or(Ok(None), |name| self.string(&name, limit))
    }

    /// The first `limit` UTF-16 units of a string or a builder, with no quotes and no escapes.
    pub fn string(&self, string: &Object, limit: usize) -> Result<Option<String>> {
        Ok(self.characters(string, limit)?.map(|(units, _)| String::from_utf16_lossy(&units)))
    }

    /// At most `limit` UTF-16 units of a string or a builder, and whether there are more.
    fn characters(&self, string: &Object, limit: usize) -> Result<Option<(Vec<u16>, bool)>> {
        let class = self.class(string.type_id)?;
        let is_text = class.kind == TypeKind::String || class.is("java.lang.AbstractStringBuilder");
        let Some(array) = (if is_text { self.follow(string, "value")? } else { None }) else { return Ok(None) };
        // Since JDK 9 the array has bytes: one for each character of Latin-1, or two of UTF-16.
        let (element, elements) = self.array(&array)?;
        let (width, elements_each) = match (element, self.member(string, "coder")?) {
            (Basic::Char, _) => (2, 1),
            (Basic::Byte, Some((_, 0))) => (1, 1),
            (Basic::Byte, _) => (2, 2),
            _ => return Ok(None),
        };
        let room = elements / elements_each;
        let length = self.member(string, "count")?.map_or(room, |(_, count)| count.min(room));
        let bytes = self.objects.primitives(&array, element, 0..length.min(limit as u64) * elements_each)?;
        let unit = |bytes: &[u8]| u16::from_le_bytes([bytes[0], bytes.get(1).copied().unwrap_or(0)]);
        Ok(Some((bytes.chunks_exact(width).map(unit).collect(), length > limit as u64)))
    }
}

/// Items with commas between them, and an ellipsis for those past the limit.
struct List {
    text: String,
    limit: usize,
}

impl List {
    fn push(&mut self, item: &str) -> ControlFlow<()> {
        self.text += if self.text.is_empty() { "" } else { ", " };
        let is_full = self.text.len() >= self.limit;
        self.text += if is_full { "…" } else { item };
        if is_full { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }
}
