//! Values as a Java programmer would write them.

use std::fmt::{Debug, UpperExp, Write};

use tospace_heap::Value;
use tospace_protocol::Address;

use crate::Basic;

/// What the bits of a field or an element stand for. Those of a reference are an address, or zero.
pub fn value(basic: Basic, bits: u64) -> Value {
    match basic {
        Basic::Reference => Value::Pointer((bits != 0).then_some(Address(bits))),
        Basic::Boolean => Value::Bool(bits != 0),
        Basic::Char => Value::Text(String::from_utf16_lossy(&[bits as u16])),
        // By way of Java's spelling, a float gains no digits.
        Basic::Float | Basic::Double => {
            let text = primitive(basic, bits);
            text.parse().ok().filter(|number: &f64| number.is_finite()).map_or(Value::Text(text), Value::Float)
        }
        Basic::Byte | Basic::Short | Basic::Int | Basic::Long => Value::Integer(signed(basic, bits).into()),
    }
}

pub(crate) fn signed(basic: Basic, bits: u64) -> i64 {
    let spare = 64 - 8 * basic.primitive_size().unwrap_or(8);
    (bits << spare) as i64 >> spare
}

pub(crate) fn primitive(basic: Basic, bits: u64) -> String {
    match basic {
        Basic::Boolean => (bits != 0).to_string(),
        Basic::Char => quoted(&[bits as u16], '\''),
        Basic::Float => floating(f32::from_bits(bits as u32)),
        Basic::Double => floating(f64::from_bits(bits)),
        Basic::Byte | Basic::Short | Basic::Int | Basic::Long | Basic::Reference => signed(basic, bits).to_string(),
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
pub fn quoted(units: &[u16], quote: char) -> String {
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
