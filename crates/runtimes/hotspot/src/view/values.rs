//! An object's fields and elements.

use std::ops::Range;

use tospace_heap::{Field, Object};
use tospace_java::{Declared, Objects, value};
use tospace_protocol::Address;

use super::View;
use crate::Result;
use crate::layout::classes::Form;

impl View {
    pub fn read_fields(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64)> {
        let (classes, java) = (&self.heap.classes, self.java());
        let class = classes.by_id(object.type_id);
        if let Form::Array(basic) = class.form {
            let type_name = class.name.strip_suffix("[]").unwrap_or(&class.name).into();
            let mut element = Declared { name: "".into(), type_name, basic, offset: 0, is_injected: false };
            let elements = java.elements(object, indices.clone())?.into_iter().zip(indices);
            let field = |(bits, index): (u64, u64)| {
                element.offset = class.size + index * basic.size(&classes.layout);
                Field { name: format!("[{index}]"), ..self.field(&element, bits) }
            };
            return Ok((elements.map(field).collect(), java.objects.array_length(object, basic)?));
        }
        let mut declared: Vec<_> = classes.fields(&class)?.iter().filter(|field| !field.is_injected).cloned().collect();
        if class.form == Form::Mirror {
            declared.extend(classes.statics(object.address)?);
        }
        let read = |field: &Declared| Ok(self.field(field, java.objects.bits(object, field)?));
        let wanted = declared.iter().zip(0..).filter(|(_, index)| indices.contains(index));
        Ok((wanted.map(|(field, _)| read(field)).collect::<Result<_>>()?, declared.len() as u64))
    }

    fn field(&self, declared: &Declared, bits: u64) -> Field {
        Field {
            name: declared.name.to_string(),
            offset: declared.offset as i64,
            size: declared.basic.size(&self.heap.classes.layout),
            value: value(declared.basic, bits),
            type_name: Some(declared.type_name.clone()),
            text: None,
        }
    }

    /// The object that a field of one of the JDK's classes leads to.
    pub fn member_object(&self, address: Address, name: &str) -> Option<Object> {
        let java = self.java();
        java.follow_optional(&java.objects.object_at(address)?, name).ok()?
    }
}
