//! A request's params, whose addresses may have the `@` suffix that the commands print.

use serde_json::{Map, Value};
use tospace_protocol::methods::Method;
use tospace_protocol::{Error, Stamp};

use super::invalid_params;

/// The members that hold addresses, or a path that may start with one.
const ADDRESSES: [&str; 3] = ["address", "addresses", "expression"];

pub fn parse<M: Method>(text: &str) -> Result<M::Params, Error> {
    if !text.starts_with('{') {
        return Err(invalid_params(format!("the params of {} must be an object", M::NAME)));
    }
    let invalid = |error: serde_json::Error| invalid_params(format!("{}: {error}", M::NAME));
    // Only these pay for a tree.
    if !text.contains('@') {
        return serde_json::from_str(text).map_err(invalid);
    }
    let mut members = serde_json::from_str(text).map_err(invalid)?;
    gather_stamps(&mut members)?;
    serde_json::from_value(members.into()).map_err(invalid)
}

/// Takes the suffixes off the addresses, and passes what they say as `gc`.
fn gather_stamps(members: &mut Map<String, Value>) -> Result<(), Error> {
    let mut stamps = Vec::new();
    for (_, value) in members.iter_mut().filter(|(name, _)| ADDRESSES.contains(&name.as_str())) {
        let items = match value {
            Value::Array(items) => &mut items[..],
            one => std::slice::from_mut(one),
        };
        for item in items {
            let Value::String(text) = item else { continue };
            if let Some((bare, stamp)) = Stamp::take_from(text).map_err(invalid_params)? {
                *text = bare;
                stamps.push(stamp);
            }
        }
    }
    // A `gc` that is no number is refused later.
    let Some(stamp) = Stamp::common(stamps)? else { return Ok(()) };
    let gc = members.entry("gc").or_insert(Value::Null);
    if gc.is_null() || gc.is_u64() {
        // An answer's `gc` is the count alone, where its addresses are printed with the whole stamp.
        Stamp::common(gc.as_u64().filter(|&gc| gc != Stamp::split(stamp).0).into_iter().chain([stamp]))?;
        *gc = stamp.into();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use tospace_protocol::methods::{HeapStatusAt, ObjectEvaluate};
    use tospace_protocol::{Address, ErrorKind};

    use super::*;

    #[test]
    fn a_suffix_stands_for_gc() {
        let params = parse::<HeapStatusAt>(r#"{"addresses": ["0x10@3_7", "0x20", "0x30@3_7"], "gc": 3}"#).unwrap();
        assert_eq!((params.addresses, params.gc), ([16, 32, 48].map(Address).into(), Some(Stamp::join(3, 7))));
        let path = |text: &str| {
            let params = parse::<ObjectEvaluate>(&serde_json::json!({ "expression": text }).to_string()).unwrap();
            (params.expression, params.gc)
        };
        assert_eq!(path(r#"0x10@3.mail["a@4"]"#), (r#"0x10.mail["a@4"]"#.into(), Some(3)));
        assert_eq!(path(r#"0x10.mail["a@4"]"#), (r#"0x10.mail["a@4"]"#.into(), None));
    }

    #[test]
    fn suffixes_that_disagree_or_are_no_counts_are_refused() {
        let refusal = |text| parse::<HeapStatusAt>(text).unwrap_err().kind;
        assert_eq!(refusal(r#"{"addresses": ["0x10@3", "0x20@4"]}"#), ErrorKind::StaleGc);
        assert_eq!(refusal(r#"{"addresses": ["0x10@3"], "gc": 4}"#), ErrorKind::StaleGc);
        for text in
            [r#"{"addresses": ["0x10@"]}"#, r#"{"addresses": ["0x10@3x"]}"#, r#"{"addresses": ["0x1@68719476736"]}"#]
        {
            assert_eq!(refusal(text), ErrorKind::InvalidParams, "{text}");
        }
    }
}
