//! Objects by JavaScript's names, against the addresses that V8 gives the program.

use std::collections::BTreeSet;

use tospace_testkit::*;

use crate::shop::*;

matrix!(objects_are_found_counted_and_shown);
fn objects_are_found_counted_and_shown(build: &str) {
    let mut shop = Shop::start(build, &[], 500);
    shop.tell("full, order 250, young 1, order 250");
    let info = shop.call("initialize")["target"].clone();
    assert_eq!(info["runtime"], "node");
    assert!(info["version"].as_str().unwrap().starts_with(&build[build.len() - 2..]), "{info}");

    let addresses: Vec<_> = shop.subject.ask("addresses").split(' ').map(unhex).collect();
    let found = shop.server.call("heap.find", json!({ "type": "Order" }));
    let found: BTreeSet<_> = items(&found["addresses"]).iter().map(address).collect();
    // The one more is `RushOrder.prototype`, as in V8's snapshots.
    assert!(found.is_superset(&addresses.iter().copied().collect()) && found.len() == 1001, "{}", found.len());

    let statuses = shop.server.call("heap.statusAt", json!({ "addresses": [hex(addresses[7] + 32), "0x1000"] }));
    let [inside, outside] = items(&statuses["statuses"]) else { panic!("{statuses}") };
    assert_eq!(
        [&inside["type"], &inside["field"], &inside["origin"]],
        [&json!("Order"), &json!("id"), &json!(hex(addresses[7]))]
    );
    assert_eq!(outside["memory"], "none");

    let values = |object: &Value, names: &[&str]| {
        Value::from_iter(names.iter().map(|name| field(object, name)["value"].clone()))
    };
    let rush = shop.sample("rush");
    assert_eq!(
        (&rush["type"], values(&rush, &["id", "price", "#secret"])),
        (&json!("RushOrder"), json!([-7, -6.5, 7]))
    );
    let customer = shop.sample("customer");
    assert_eq!(
        values(&customer, &["vip", "note", "age", "extra0", "extra11"]),
        json!([true, null, "undefined", 0, 11])
    );
    assert_eq!(
        [&field(&customer, "name")["text"], &field(&customer, "big")["text"]],
        ["\"Zoë ☃\"", "-1180591620717411303424n"]
    );
    let dictionary = shop.sample("dictionary");
    assert_eq!(
        (&dictionary["fields"][0]["name"], values(&dictionary, &["key1", "key9"])),
        (&json!("key1"), json!([1, 9]))
    );
    let closure = shop.sample("closure");
    assert_eq!(closure["type"], format!("function onClose (shop.cjs:{})", line_of("shop.cjs", "    onClose() {")));
    assert_eq!(field(&closure, "captured buffer")["type"], "Receipt");

    let entries = |object: Value| {
        let shown = |it: &Value| if it["text"].is_string() { it["text"].clone() } else { it["value"].clone() };
        Value::from_iter(items(&object["entries"]).iter().map(|it| json!([shown(&it["key"]), shown(&it["value"])])))
    };
    assert_eq!(entries(shop.sample("map")), json!([["\"one\"", 1], ["\"two\"", 2.5]]));
    assert_eq!(entries(shop.sample("set")), json!([[null, 3], [null, "\"four\""]]));
    assert_eq!(entries(shop.sample("holey")), json!([[null, 1], [null, "<empty>"], [null, "\"three\""]]));
    assert_eq!(entries(shop.sample("doubles")), json!([[null, 0.25], [null, 8.0]]));
    assert_eq!([&dictionary["length"], &shop.sample("large")["length"]], [1999, 100_000]);
    let cheap = shop.server.call("heap.find", json!({ "type": "Order", "where": "price < 3 && lines[0] > 0" }));
    assert_eq!(BTreeSet::from_iter(items(&cheap["addresses"]).iter().map(address)).len(), 2, "{cheap}");

    let text = "abcdefghijklmnopqrstuvwxyz".repeat(2);
    for (sample, kind, expected) in [
        ("sequential", "string", format!("{text:?}")),
        ("cons", "concatenated string", format!("\"{text}3\"")),
        ("sliced", "sliced string", format!("{:?}", &text[3..40])),
        ("external", "external string", format!("{:?}…", "x".repeat(10_000))),
    ] {
        let string = shop.sample(sample);
        assert_eq!([&string["type"], &string["text"]], [kind, &expected]);
    }
    // A collection replaces a thin string with what it stands for.
    let address = shop.subject.ask("thin");
    let thin = shop.server.call("object.read", json!({ "address": address }));
    assert_eq!([&thin["type"], &thin["text"]], ["thin string", "\"a thin string 3\""]);
    assert_sound(&shop.call("heap.verify"));
}

matrix!(a_page_that_is_not_swept_is_read_by_its_mark_bits);
fn a_page_that_is_not_swept_is_read_by_its_mark_bits(build: &str) {
    // If V8 has begun to mark again by the time the program hears of a collection, it has swept every page.
    eventually("pages that are not swept", || (unswept_orders(build) > 5000).then_some(()));
}

/// Has half the orders die, checks the rest, and gives how many of the dead are still in their pages.
fn unswept_orders(build: &str) -> usize {
    // Without sweeper threads, pages stay as the marker left them until the program needs their room.
    let mut shop = Shop::start(build, &["--no-concurrent-sweeping", "--no-compact"], 30_000);
    shop.tell("full, full");
    let before: Vec<_> = shop.subject.ask("addresses").split(' ').map(String::from).collect();
    shop.tell("drop 2, collect");
    assert_eq!(shop.count("Order"), 15_001);
    let statuses = shop.server.call("heap.statusAt", json!({ "addresses": before }));
    let unswept =
        items(&statuses["statuses"]).iter().step_by(2).filter(|it| it["object"] == "dead" && it["memory"] == "dead");

    assert!(items(&statuses["statuses"]).iter().skip(1).step_by(2).all(|it| it["type"] == "Order"));
    assert_sound(&shop.call("heap.verify"));
    unswept.count()
}

#[test]
fn a_heap_of_another_design_is_refused_by_name() {
    for (build, flag) in [("20", "--minor-mc"), ("24", "--minor-ms"), ("22", "--harmony-struct")] {
        let mut shop = Shop::start(build, &[flag], 1);
        let refusal = shop.server.refused("heap.histogram", json!({}));
        assert!(refusal.kind == "unsupported" && refusal.message.contains(flag), "{refusal:?}");
    }
}
