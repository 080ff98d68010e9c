//! Questions that only read.

use tospace_testkit::{Server, Value, address, hex, items, json, ocaml, unhex};

use crate::{ITEM, LOCAL, Shop, count, on_each_version};

on_each_version!(
    blocks_are_named_and_read,
    status_tells_young_old_free_and_interior,
    the_histogram_agrees_with_the_runtimes_own_count,
    every_kind_of_root_keeps_its_value,
    native_memory_has_the_heap_apart_from_malloc,
    a_launched_program_stands_before_its_first_collection,
);

fn blocks_are_named_and_read(version: &str) {
    let mut shop = Shop::start(version);
    for order in ["stock zoo", "minor"] {
        shop.order(&[order]);
        let zoo = shop.printed("zoo");
        let types: Vec<_> = shop.statuses(&zoo).iter().map(|status| status["type"].clone()).collect();
        let expected = [
            "string",
            "float",
            "float array",
            "custom _j",
            "closure Shop.discounted",
            "closure Shop.surcharged",
            "exception Shop.Sold_out",
            "exception Shop.Recalled of _",
            "exception Failure of _",
            "block tag 0 size 3",
            "block tag 0 size 5000",
            "string",
            "ephemeron",
            "lazy",
            "object",
            "closure Shop.even",
        ];
        assert_eq!(types, expected);

        let mut read = |index: usize| shop.server.call("object.read", json!({ "address": zoo[index] }));
        let texts = [0, 1, 3, 11].map(|index| read(index)["text"].clone());
        assert_eq!(texts, ["café 42", "42.5", "-42L", "constant"]);
        let values = |object: Value| items(&object["fields"]).iter().map(|it| it["value"].clone()).collect::<Vec<_>>();
        assert_eq!(values(read(2)), [42.0; 3]);
        assert_eq!(values(read(9)), [json!(42), json!(zoo[0]), json!(0)]);
        assert_eq!(read(10)["total"], 5000);
        assert_eq!(read(4)["fields"][0]["text"], "Shop.discounted");
    }
}

fn status_tells_young_old_free_and_interior(version: &str) {
    let mut shop = Shop::start(version);
    shop.order(&["minor", "make"]);
    let young = shop.printed("addresses");
    for status in shop.statuses(&young) {
        assert_eq!([&status["object"], &status["space"], &status["type"]], ["live", "minor", ITEM], "{status}");
    }
    let inside = shop.statuses(&[hex(unhex(&young[5]) + 16)]).remove(0);
    assert_eq!([&inside["origin"], &inside["field"]], [&young[5], "[2]"]);

    shop.order(&["minor"]);
    let old = shop.printed("addresses");
    let vacated = shop.statuses(&young[999..]).remove(0);
    assert_eq!([&vacated["object"], &vacated["memory"], &vacated["staleForwardingTo"]], ["dead", "free", &old[999]]);

    shop.order(&["drop 2", "major"]);
    for (id, status) in shop.statuses(&old).iter().enumerate() {
        assert_eq!(status["space"], "major");
        assert_eq!(status["object"] == "live" && status["type"] == ITEM, id % 2 == 1, "item {id}: {status}");
    }
}

fn the_histogram_agrees_with_the_runtimes_own_count(version: &str) {
    let mut shop = Shop::start(version);
    // The runtime counts the major heap alone, so static data is a constant excess.
    let mut excess = |orders: &[&str], items_left| {
        shop.order(orders);
        let counted: i64 = shop.printed("census")[1].parse().unwrap();
        let (histogram, state) = (shop.ask("heap.histogram"), shop.ask("heap.state"));
        assert_eq!((count(&histogram, ITEM), &histogram["complete"]), (items_left, &json!(true)));
        let all: i64 = items(&histogram["types"]).iter().map(|row| row["bytes"].as_i64().unwrap()).sum();
        let young = &items(&state["spaces"]).iter().find(|space| space["name"] == "minor").unwrap()["used"];
        all - young.as_i64().unwrap() - counted
    };
    let (before, after) = (excess(&[], 0), excess(&["make", "work 3000", "drop 4", "stock zoo"], 750));
    // The program may promote a few words while it prints its count.
    assert!((before - after).abs() < 200, "{before} and {after}");
}

fn every_kind_of_root_keeps_its_value(version: &str) {
    let mut shop = Shop::start(version);
    shop.order(&["make 2", "threads 2", "keep"]);
    assert!(shop.subject.ask("nest").starts_with("ready"));
    shop.order(&["major"]);
    let found = shop.server.call("heap.find", json!({ "type": LOCAL }));
    let why = |address: &Value| {
        let root = shop.server.call("heap.pathToRoot", json!({ "address": address }))["root"].take();
        let name = root["name"].as_str().unwrap_or_else(|| panic!("nothing holds {address}"));
        format!("{} {}", root["kind"].as_str().unwrap(), name.split(".(").next().unwrap())
    };
    let mut holders: Vec<_> = items(&found["addresses"]).iter().map(why).collect();
    holders.sort();
    let dozing = "stack Shop.doze";
    assert_eq!(holders, ["c-global shop_kept", "global Parallel", dozing, dozing, dozing, dozing]);

    let roots = shop.ask("heap.roots");
    assert_eq!(roots["complete"], true);
    let threads = items(&roots["roots"]).iter().filter(|root| root["name"] == "Shop.doze");
    assert_eq!(
        threads.map(|root| root["thread"].as_u64().unwrap()).collect::<std::collections::BTreeSet<_>>().len(),
        4
    );
    let locals = items(&roots["roots"]).iter().filter(|root| root["kind"] == "c-local");
    let mut texts = locals.map(|root| shop.server.call("object.read", json!({ "address": root["address"] })));
    assert!(texts.any(|object| object["text"] == "local to C"));
}

fn native_memory_has_the_heap_apart_from_malloc(version: &str) {
    let mut shop = Shop::start(version);
    shop.order(&["make", "work 6000"]);
    let live: i64 = shop.printed("census")[1].parse().unwrap();
    let snapshot = shop.ask("native.snapshot");
    let resident = |name: &str| {
        let category = items(&snapshot["categories"]).iter().find(|category| category["name"] == name);
        category.unwrap()["resident"].as_i64().unwrap()
    };
    assert!(resident("managed heap") > live + (2 << 20) && resident("malloc in use") < 1 << 20, "{snapshot}");
}

fn a_launched_program_stands_before_its_first_collection(version: &str) {
    let mut server = Server::start();
    let target = server.call("target.launch", json!({ "program": ocaml::shop(version) }));
    assert_eq!(target["runtime"], "ocaml");
    assert!(target["version"].as_str().unwrap().starts_with(&format!("{version}.")), "{target}");
    let state = server.call("heap.state", json!({}));
    assert_eq!((&state["phase"], &state["gcStarted"]), (&json!("mutating"), &json!(0)));
    let minor = items(&state["spaces"]).iter().find(|space| space["name"] == "minor").unwrap();
    assert_eq!(address(&minor["end"]) - address(&minor["start"]), 2 << 20);
    let verified = server.call("heap.verify", json!({}));
    assert_eq!((&verified["findings"], &verified["complete"]), (&json!([]), &json!(true)), "{verified}");
}
