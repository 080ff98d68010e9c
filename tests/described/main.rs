//! VMs that tospace knows only from a description. Every expected value is one that the VM printed.

mod bugs;
mod chicken;
mod demo;
mod descriptions;
mod following;
mod headerless;
mod keeping;
mod layouts;
mod status;
mod watching;

use tospace_testkit::{Server, Value, address, hex, items, json};

/// Holds the object at each address.
fn hold(server: &mut Server, addresses: &[u64]) -> Value {
    let addresses: Vec<_> = addresses.iter().copied().map(hex).collect();
    server.call("ref.make", json!({ "addresses": addresses }))["handles"].take()
}

/// Where each handle's object is, with 0 for one that is dead.
#[track_caller]
fn whereabouts(server: &mut Server, handles: &Value) -> Vec<u64> {
    let place = |held: &Value| match held["status"].as_str().unwrap() {
        "live" => address(&held["address"]),
        "dead" => 0,
        _ => panic!("{held}"),
    };
    items(&server.call("ref.get", json!({ "handles": handles }))["refs"]).iter().map(place).collect()
}

fn status(server: &mut Server, at: u64) -> Value {
    server.call("heap.statusAt", json!({ "addresses": [hex(at)] }))["statuses"][0].take()
}

/// The histogram, as the VMs' `count()` prints it but sorted.
#[track_caller]
fn census(server: &mut Server) -> Vec<String> {
    let histogram = server.call("heap.histogram", json!({}));
    assert_eq!(histogram["complete"], true, "{histogram}");
    let row = |row: &Value| format!("{}:{}:{}", row["type"].as_str().unwrap(), row["count"], row["bytes"]);
    sorted(items(&histogram["types"]).iter().map(row))
}

fn sorted(rows: impl IntoIterator<Item = impl Into<String>>) -> Vec<String> {
    let mut rows: Vec<String> = rows.into_iter().map(Into::into).collect();
    rows.sort();
    rows
}

/// `name=value` for each field of an object.
fn fields(server: &mut Server, at: u64) -> Vec<String> {
    let object = server.call("object.read", json!({ "address": hex(at) }));
    let field = |field: &Value| {
        let value = field["text"].as_str().map_or_else(|| field["value"].to_string().replace('"', ""), Into::into);
        format!("{}={value}", field["name"].as_str().unwrap())
    };
    items(&object["fields"]).iter().map(field).collect()
}

/// The root's kind and name, and then each field on the way.
fn why(server: &mut Server, at: u64) -> Vec<String> {
    let why = server.call("heap.pathToRoot", json!({ "address": hex(at) }));
    let fields = items(&why["path"]).iter().map(|link| &link["field"]);
    let words = [&why["root"]["kind"], &why["root"]["name"]].into_iter().chain(fields);
    words.filter_map(|word| word.as_str().map(Into::into)).collect()
}
