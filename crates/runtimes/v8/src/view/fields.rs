//! What `show` prints of an object.

use std::ops::Range;

use tospace_heap::{Decoder, Field, HeapError, Object, Value};
use tospace_target::{Address, Memory};

use super::decoder::V8Decoder;
use super::{HEAD_BYTES, View};
use crate::layout::Kind;
use crate::objects::{ELEMENTS, FIRST_OWN_FIELD, PROPERTIES_FIELD, Ref, double, hole, pointer};

impl View {
    /// A value that is kept outside the object has no size in it. If even its slot is, it has the offset `through`.
    fn field(&self, object: &Object, name: String, slot: Address, through: u64) -> Result<Field, HeapError> {
        let (objects, word, offset) = (self.objects(), self.snapshot.u64(slot)?, slot - object.address);
        let is_boxed = objects
            .get(word)
            .is_ok_and(|it| it.is_some_and(|it| matches!(it.kind(), Kind::HeapNumber | Kind::ContextCell)));
        let (offset, size) = if offset < object.size { (offset, if is_boxed { 0 } else { 8 }) } else { (through, 0) };
        Ok(Field {
            name,
            offset: offset as i64,
            size,
            value: objects.value(word).unwrap_or_else(hole),
            type_name: None,
            text: None,
        })
    }

    /// The names and slots of the variables in a closure's innermost scope.
    pub(super) fn captured(&self, function: Address) -> Result<Vec<(String, Address)>, HeapError> {
        let (objects, slot) = (self.objects(), function + self.layout.binary.constants.fields.function_context);
        let Some(context) = objects.field(slot, Kind::Context)? else { return Ok(Vec::new()) };
        let Some(scope) = objects.scope_in(context.address + ELEMENTS)? else { return Ok(Vec::new()) };
        Ok(objects.variables(&scope)?.into_iter().map(|(offset, name)| (name, context.address + offset)).collect())
    }

    /// An object of JavaScript has its properties, and a closure its captured variables. Then come the slots that V8 alone sees.
    pub(super) fn fields_of(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64), HeapError> {
        let (objects, its_type) = (self.objects(), self.catalogue.get(object.type_id));
        let it = objects.at(object.address)?;
        if it.kind() == Kind::FixedDoubleArray {
            return self.doubles(it, indices);
        }
        let mut named: Vec<(String, Address)> = Vec::new();
        if it.kind().is_receiver() {
            // An array's length, and a function's name, are accessors that V8 implements in C++.
            let is_native = |slot| {
                objects
                    .get(self.snapshot.u64(slot).unwrap_or(0))
                    .is_ok_and(|it| it.is_some_and(|it| &*it.class.name == "AccessorInfo"))
            };
            named.extend(
                objects.properties(it)?.into_iter().filter(|it| !is_native(it.slot)).map(|it| (it.name, it.slot)),
            );
        }
        if it.kind() == Kind::Function {
            named.extend(self.captured(it.address)?.into_iter().map(|(name, slot)| (format!("captured {name}"), slot)));
        }

        let (mut runs, mut head) = (Vec::new(), self.snapshot.bytes_up_to(object.address, HEAD_BYTES));
        head.resize(HEAD_BYTES, 0);
        V8Decoder::new(self).slots(object, &head, &mut runs)?;
        // The map is of least interest.
        runs.rotate_left(1);
        let end =
            if it.kind().is_receiver() && it.kind() != Kind::Proxy { it.bits.properties_start() } else { object.size };
        let runs =
            Vec::from_iter(runs.iter().map(|run| (run.offset, run.count.min(end.saturating_sub(run.offset) / 8))));
        let total = named.len() as u64 + runs.iter().map(|(_, count)| count).sum::<u64>();
        let internal = runs
            .iter()
            .flat_map(|&(first, count)| (0..count).map(move |index| (None, object.address + first + 8 * index)));
        let all = named.into_iter().map(|(name, slot)| (Some(name), slot)).chain(internal);
        let shown =
            all.take(indices.end.min(total) as usize).skip(indices.start.min(total) as usize).map(|(name, slot)| {
                let offset = slot - object.address;
                let name =
                    name.or_else(|| its_type.field(offset, &self.catalogue)).unwrap_or_else(|| format!("+{offset}"));
                let through = if name.starts_with("captured ") {
                    self.layout.binary.constants.fields.function_context
                } else {
                    PROPERTIES_FIELD
                };
                self.field(object, name, slot, through)
            });
        Ok((shown.collect::<Result<_, _>>()?, total))
    }

    fn doubles(&self, array: Ref, indices: Range<u64>) -> Result<(Vec<Field>, u64), HeapError> {
        let total = self.objects().count(array.address + 8)?;
        let element = |index| {
            let offset = ELEMENTS + 8 * index;
            let value = double(self.snapshot.u64(array.address + offset)?);
            Ok(Field { name: format!("[{index}]"), offset: offset as i64, size: 8, value, type_name: None, text: None })
        };
        Ok(((indices.start..indices.end.min(total)).map(element).collect::<Result<_, HeapError>>()?, total))
    }

    pub(super) fn text_of(&self, object: &Object, limit: usize) -> Result<Option<String>, HeapError> {
        let (objects, fields) = (self.objects(), &self.layout.binary.constants.fields);
        let it = objects.at(object.address)?;
        Ok(match it.kind() {
            Kind::String => {
                let more = if objects.string_length(it)? > limit as u64 { "…" } else { "" };
                Some(format!("{:?}{more}", objects.string(it, limit as u64)?))
            }
            Kind::Symbol => objects.key((it.address + 1).0)?,
            Kind::HeapNumber | Kind::Oddball | Kind::ContextCell => {
                objects.value((it.address + 1).0).and_then(|value| match value {
                    Value::Pointer(Some(_)) => None,
                    Value::Text(text) => Some(text),
                    value => Some(serde_json::Value::from(value).to_string()),
                })
            }
            Kind::BigInt => self.bigint(it)?,
            Kind::SharedFunctionInfo => Some(objects.function_title(it, &self.naming.sources)?),
            Kind::Script => Some(objects.file_name(it.address)?),
            Kind::Array => objects
                .value(self.snapshot.u64(it.address + FIRST_OWN_FIELD)?)
                .map(|length| format!("length {}", serde_json::Value::from(length))),
            Kind::JsMap | Kind::JsSet | Kind::WeakMap | Kind::WeakSet => {
                let table = pointer(self.snapshot.u64(it.address + FIRST_OWN_FIELD)?);
                table.and_then(|table| objects.count(table + ELEMENTS).ok()).map(|size| format!("size {size}"))
            }
            Kind::ArrayBuffer => Some(format!("{} bytes", self.snapshot.u64(it.address + fields.buffer_length)?)),
            Kind::ArrayBufferView => Some(format!("{} bytes", self.snapshot.u64(it.address + fields.view_length)?)),
            _ => None,
        })
    }

    /// In decimal if it has at most 128 bits. Its header holds the sign, and above that the number of digits.
    fn bigint(&self, it: Ref) -> Result<Option<String>, HeapError> {
        let header = self.snapshot.u32(it.address + 8)?;
        let (sign, length) = (if header & 1 == 0 { "" } else { "-" }, (header >> 1) as usize);
        if length > 2 {
            return Ok(Some(format!("a bigint of {length} words")));
        }
        let magnitude = self
            .snapshot
            .words(it.address + 16, length)?
            .iter()
            .rfold(0, |high, &digit| high << 64 | u128::from(digit));
        Ok(Some(format!("{sign}{magnitude}n")))
    }
}
