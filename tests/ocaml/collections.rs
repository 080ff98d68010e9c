//! The standard library's collections, against what the program's own iterators give.

use std::process::Command;

use tospace_testkit::{Value, items, json, ocaml, run};

use crate::{Shop, on_each_version};

on_each_version!(entries_equal_what_the_program_prints, a_leak_is_named_by_its_collection, equal_strings_are_waste);

/// The subject's word for each, and ours.
const COLLECTIONS: [(&str, &str); 6] = [
    ("table", "Hashtbl"),
    ("numbered", "Hashtbl"),
    ("queue", "Queue"),
    ("map", "Map"),
    ("set", "Set"),
    ("pairs", "list"),
];

fn stock(version: &str) -> Shop {
    Shop::of(&mut Command::new(ocaml::build(version, &["stock.ml"], &[])))
}

fn spell(field: &Value) -> String {
    field.get("text").unwrap_or(&field["value"]).to_string().replace('"', "")
}

fn entries_equal_what_the_program_prints(version: &str) {
    let mut shop = stock(version);
    for ((word, name), count) in COLLECTIONS.into_iter().flat_map(|it| [(it, 2), (it, 700)]) {
        let printed = shop.printed(&format!("{word} {count}"));
        let read = shop.server.call("object.read", json!({ "address": printed[0], "count": 1000 }));
        assert_eq!(json!([read["laidOutAs"], read["length"], read["complete"]]), json!([name, count, true]), "{word}");
        let entry = |it: &Value| it.get("key").map_or(String::new(), |key| spell(key) + "=") + &spell(&it["value"]);
        assert_eq!(Vec::from_iter(items(&read["entries"]).iter().map(entry)), printed[1..], "{word}");

        // A path to a value goes by its key, and a key leads to its value.
        let Some((key, parcel)) = printed[count].split_once('=') else { continue };
        let subscript = if word == "numbered" { format!("[key {key}]") } else { format!("[{key:?}]") };
        let why = shop.server.call("heap.pathToRoot", json!({ "address": parcel }));
        assert!(why["expression"].as_str().unwrap().ends_with(&subscript), "{subscript}: {why}");
        if word != "numbered" {
            let found = shop.server.call("object.evaluate", json!({ "expression": printed[0].clone() + &subscript }));
            assert_eq!(found["value"]["value"], parcel);
        }
    }
    for other in shop.printed("others 0") {
        let read = shop.server.call("object.read", json!({ "address": other }));
        assert_eq!((read.get("laidOutAs"), read.get("entries")), (None, None), "{read}");
    }
}

fn a_leak_is_named_by_its_collection(version: &str) {
    let mut shop = stock(version);
    for (word, name) in COLLECTIONS {
        let (count, spelled) = if word == "set" { (50_000, "50,000") } else { (8000, "8,000") };
        let head = shop.printed(&format!("{word} {count}")).remove(0);
        let leaks = run(["leaks", &shop.subject.arg(), "--json"]).json();
        let [suspect] = items(&leaks["suspects"]) else { panic!("{word}: {leaks:#}") };
        let summary = suspect["summary"].as_str().unwrap();
        assert!(summary.starts_with(&format!("{spelled} entries (")), "{summary}");
        assert!(summary.contains(&format!(" in the {name} Stock.(")), "{summary}");
        assert_eq!(json!([suspect["address"], suspect["kind"], leaks["complete"]]), json!([head, "collection", true]));
    }
}

fn equal_strings_are_waste(version: &str) {
    let mut shop = stock(version);
    shop.printed("table 1000");
    // Each payload has 200 bytes, a word that ends it, and a header.
    let first = shop.ask("heap.waste")["items"][0].take();
    assert_eq!(json!([first["kind"], first["count"], first["bytes"]]), json!(["duplicate-strings", 999, 999 * 216]));
    assert!(first["holder"].as_str().unwrap().starts_with("Stock.("), "{first}");
}
