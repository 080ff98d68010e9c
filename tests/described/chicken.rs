//! CHICKEN Scheme: a collector that was written with no thought of tospace, and has no DWARF.

use tospace_testkit::vms::chicken;
use tospace_testkit::{Server, Subject, address, items, json, unhex};

use crate::{fields, hold, sorted, whereabouts};

fn addresses(line: &str) -> Vec<u64> {
    line.split(' ').map(unhex).collect()
}

fn start() -> (Subject, Server, Vec<u64>) {
    let mut shop = Subject::ready(&mut chicken().command(&["-:s256k", "-:hi1m"]));
    let (orders, server) = (addresses(&shop.line()), Server::attached(shop.pid()));
    (shop, server, orders)
}

fn heap_size(server: &mut Server) -> u64 {
    let state = server.call("heap.state", json!({}));
    let heap = items(&state["spaces"]).iter().find(|space| space["name"] == "heap").unwrap();
    address(&heap["end"]) - address(&heap["start"])
}

#[test]
fn records_have_their_names_and_fields() {
    let (_shop, mut server, orders) = start();
    let found = server.call("heap.find", json!({ "type": "order" }));
    assert_eq!(
        sorted(items(&found["addresses"]).iter().map(|it| it.as_str().unwrap())),
        sorted(orders.iter().map(|order| format!("{order:#x}")))
    );
    assert_eq!(fields(&mut server, orders[42]), ["tag=order", "[0]=42", "[1]=\"item 42\""]);
    let verified = server.call("heap.verify", json!({}));
    assert_eq!(verified["findings"], json!([]));
    assert!(verified["objects"].as_u64().unwrap() > 600);
}

#[test]
fn handles_follow_minor_major_and_resizing_collections() {
    let (mut shop, mut server, mut orders) = start();
    let handles = hold(&mut server, &orders);
    let mut sizes = Vec::new();
    for (letter, moves) in [("m", false), ("M", true), ("d", true), ("c", true), ("g", true), ("s", true), ("M", true)]
    {
        let forwarded = server.call("session.stats", json!({}))["forwarded"].take();
        orders = addresses(&shop.ask(letter));
        assert_eq!(whereabouts(&mut server, &handles), orders, "after {letter}");
        assert_eq!(server.call("session.stats", json!({}))["forwarded"] != forwarded, moves, "after {letter}");
        sizes.push(heap_size(&mut server));
    }
    assert_eq!(orders.iter().filter(|&&order| order == 0).count(), 100);
    assert!(sizes[4] > sizes[3] && sizes[5] < sizes[4], "the heap grew, and shrank: {sizes:?}");
}

#[test]
fn pauses_in_the_middle_of_its_collections_lose_no_handle() {
    let (mut shop, mut server, orders) = start();
    let handles = hold(&mut server, &orders);
    ["c", "g", "s"].into_iter().for_each(|letter| shop.send(letter));
    for _ in 0..60 {
        server.call("target.pause", json!({}));
        assert!(!whereabouts(&mut server, &handles).contains(&0));
        server.call("target.resume", json!({}));
    }
    let last = [shop.line(), shop.line(), shop.line()];
    assert_eq!(whereabouts(&mut server, &handles), addresses(&last[2]));
}
