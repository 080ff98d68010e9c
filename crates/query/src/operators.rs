//! Operators on numbers, truth values and text.

use std::cmp::Ordering;

use tospace_expression::{Binary, Unary};
use tospace_heap::Value;

/// For a message.
pub fn spell(value: &Value) -> String {
    match value {
        Value::Pointer(None) => "null".into(),
        Value::Pointer(Some(address)) => address.to_string(),
        Value::Bool(flag) => flag.to_string(),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => format!("{number:?}"),
        Value::Text(text) => format!("{:?}", text.chars().take(40).collect::<String>()),
    }
}

/// Null, zero and false are false.
pub fn is_true(value: &Value) -> bool {
    !matches!(value, Value::Pointer(None) | Value::Bool(false) | Value::Integer(0) | Value::Float(0.0))
}

fn float(value: &Value) -> Option<f64> {
    match value {
        Value::Integer(number) => Some(*number as f64),
        Value::Float(number) => Some(*number),
        // A runtime gives what is not finite as text.
        Value::Text(text) => text.parse().ok().filter(|number: &f64| !number.is_finite()),
        _ => None,
    }
}

/// The outer `None` is for values of different kinds, and the inner for those that have no order.
pub fn compare(left: &Value, right: &Value) -> Option<Option<Ordering>> {
    Some(match (left, right) {
        (Value::Pointer(left), Value::Pointer(right)) => (left == right).then_some(Ordering::Equal),
        (Value::Pointer(Some(address)), Value::Integer(number))
        | (Value::Integer(number), Value::Pointer(Some(address))) => {
            (i128::from(address.0) == *number).then_some(Ordering::Equal)
        }
        // A field that may hold any object holds another kind here.
        (Value::Pointer(_), _) | (_, Value::Pointer(_)) => None,
        (Value::Bool(left), Value::Bool(right)) => Some(left.cmp(right)),
        (Value::Integer(left), Value::Integer(right)) => Some(left.cmp(right)),
        (Value::Text(left), Value::Text(right)) => Some(left.cmp(right)),
        _ => float(left)?.partial_cmp(&float(right)?),
    })
}

/// `None` if the operator does not suit the value.
pub fn unary(operator: Unary, value: &Value) -> Option<Value> {
    Some(match (operator, value) {
        (Unary::Not, _) => Value::Bool(!is_true(value)),
        (Unary::Negate | Unary::Complement, Value::Pointer(None)) => Value::Pointer(None),
        (Unary::Negate, Value::Integer(number)) => Value::Integer(number.checked_neg()?),
        (Unary::Negate, Value::Float(number)) => Value::Float(-number),
        (Unary::Complement, Value::Integer(number)) => Value::Integer(!number),
        _ => return None,
    })
}

/// `None` if the operator does not suit the values, or the result is out of range.
pub fn binary(operator: Binary, left: &Value, right: &Value) -> Option<Value> {
    let ordered = |holds: fn(Ordering) -> bool| Some(Value::Bool(compare(left, right)?.is_some_and(holds)));
    match (operator, left, right) {
        (Binary::LogicalOr, ..) => Some(Value::Bool(is_true(left) || is_true(right))),
        (Binary::LogicalAnd, ..) => Some(Value::Bool(is_true(left) && is_true(right))),
        (Binary::Equal, ..) => ordered(Ordering::is_eq),
        (Binary::NotEqual, ..) => unary(Unary::Not, &ordered(Ordering::is_eq)?),
        (Binary::Less, ..) => ordered(Ordering::is_lt),
        (Binary::NotLess, ..) => ordered(Ordering::is_ge),
        (Binary::Greater, ..) => ordered(Ordering::is_gt),
        (Binary::NotGreater, ..) => ordered(Ordering::is_le),
        (_, Value::Pointer(None), _) | (_, _, Value::Pointer(None)) => Some(Value::Pointer(None)),
        (_, &Value::Integer(left), &Value::Integer(right)) => integers(operator, left, right).map(Value::Integer),
        _ => floats(operator, float(left)?, float(right)?).map(Value::Float),
    }
}

fn integers(operator: Binary, left: i128, right: i128) -> Option<i128> {
    match operator {
        Binary::Or => Some(left | right),
        Binary::Xor => Some(left ^ right),
        Binary::And => Some(left & right),
        Binary::ShiftLeft => left.checked_mul(2i128.checked_pow(right.try_into().ok()?)?),
        Binary::ShiftRight => left.checked_shr(right.try_into().ok()?),
        Binary::Add => left.checked_add(right),
        Binary::Subtract => left.checked_sub(right),
        Binary::Multiply => left.checked_mul(right),
        Binary::Divide => left.checked_div(right),
        Binary::Remainder => left.checked_rem(right),
        _ => None,
    }
}

fn floats(operator: Binary, left: f64, right: f64) -> Option<f64> {
    match operator {
        Binary::Add => Some(left + right),
        Binary::Subtract => Some(left - right),
        Binary::Multiply => Some(left * right),
        Binary::Divide => Some(left / right),
        Binary::Remainder => Some(left % right),
        _ => None,
    }
}
