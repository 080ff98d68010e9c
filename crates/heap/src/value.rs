//! What a field or an element holds. It becomes JSON only in an answer.

use std::sync::Arc;

use tospace_protocol::{self as wire, Address};

/// Every JSON reader keeps an integer up to this size exact.
const EXACT_IN_JSON: u128 = 1 << 53;

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// The address of an object, or null in its place.
    Pointer(Option<Address>),
    Bool(bool),
    Integer(i128),
    Float(f64),
    /// A character, a raw word or the like, as the runtime's language spells it.
    Text(String),
}

impl Value {
    /// The object pointed to.
    pub fn target(&self) -> Option<Address> {
        if let Self::Pointer(target) = self { *target } else { None }
    }
}

impl From<Value> for serde_json::Value {
    fn from(value: Value) -> Self {
        match value {
            Value::Pointer(target) => target.map(|address| address.to_string()).into(),
            Value::Bool(flag) => flag.into(),
            Value::Integer(number) if number.unsigned_abs() <= EXACT_IN_JSON => (number as i64).into(),
            Value::Integer(number) => number.to_string().into(),
            Value::Float(number) if number.is_finite() => number.into(),
            Value::Float(number) => number.to_string().into(),
            Value::Text(text) => text.into(),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Field {
    /// `[3]` for an element.
    pub name: String,
    /// From the object's address.
    pub offset: i64,
    pub size: u64,
    pub value: Value,
    /// As declared.
    pub type_name: Option<Arc<str>>,
    /// What the value stands for, such as the function at an address of code.
    pub text: Option<String>,
}

impl From<Field> for wire::Field {
    fn from(Field { name, offset, size, value, type_name, text }: Field) -> Self {
        Self { name, offset, size, pointer: matches!(value, Value::Pointer(_)), value: value.into(), type_name, text }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_json_cannot_hold_exactly_becomes_a_string() {
        let values = [1 << 53, -(1 << 53) - 1].map(Value::Integer).into_iter().chain([0.5, f64::NAN].map(Value::Float));
        let spelled: serde_json::Value = values.chain([None, Some(Address(16))].map(Value::Pointer)).collect();
        assert_eq!(spelled, json!([9007199254740992i64, "-9007199254740993", 0.5, "NaN", null, "0x10"]));
    }
}
