//! Watchpoints that move with their objects.

use super::*;

/// Waits for a watchpoint's stop, and gives it with the watched field's value.
fn next_write(server: &mut Server, handle: &Value, field: &str) -> (Value, Value) {
    let stopped = server.notification("target.stopped");
    assert_eq!((&stopped["reason"], &stopped["watch"]["field"]), (&json!("watch"), &json!(field)));
    let object = server.call("object.read", json!({ "handle": handle }));
    let value = items(&object["fields"]).iter().find(|it| it["name"] == field).unwrap()["value"].clone();
    server.call("target.resume", json!({}));
    (stopped, value)
}

fn has_frame(stopped: &Value, function: &str) -> bool {
    items(&stopped["frames"]).iter().any(|frame| frame["function"].as_str().is_some_and(|it| it.contains(function)))
}

#[test]
fn a_watchpoint_is_silent_for_the_collector_and_ends_with_its_object() {
    let (mut vm, mut server) = vm("p = pair(1, \"moves too\")");
    let handle = hold(&mut server, vm.address_of("p"));
    assert_eq!(server.refused("watch.add", json!({ "handle": handle, "field": "tale" })).kind, "unknown-field");
    let watch = server.call("watch.add", json!({ "handle": handle, "field": "tail" }));
    for number in 1..=3 {
        vm.run("gc(); p.head = 5");
        vm.send(&format!("p.tail = {number}"));
        let (stopped, value) = next_write(&mut server, &handle, "tail");
        assert!(has_frame(&stopped, "interpreter"), "{stopped}");
        assert_eq!((value, vm.line()), (json!(number), "ok".into()));
    }

    server.call("watch.remove", json!({ "handle": handle, "offset": watch["offset"] }));
    vm.run("p.tail = 9");
    server.call("watch.add", json!({ "handle": handle, "offset": watch["offset"] }));
    server.call("ref.release", json!({ "handles": [handle] }));
    vm.run("p = nil; gc()");
    let ended = server.notification("watch.ended");
    assert_eq!((&ended["field"], &ended["status"]), (&json!("tail"), &json!("dead")));
    vm.run("garbage(1000); gc()");
    assert_eq!(server.call("session.stats", json!({}))["stopsArmed"], 0);
}

#[test]
fn as_many_fit_as_the_capabilities_say() {
    let (mut vm, mut server) = vm("v = vector(8)");
    let room = server.call("initialize", json!({}))["target"]["capabilities"]["watchpoints"].as_u64().unwrap();
    let handle = hold(&mut server, vm.address_of("v"));
    let element = |index| json!({ "handle": handle, "field": format!("[{index}]") });
    (0..room).for_each(|index| drop(server.call("watch.add", element(index))));
    assert_eq!(server.refused("watch.add", element(room)).kind, "limit-exceeded");
    vm.send(&format!("gc(); v[{}] = 4", room - 1));
    assert_eq!(next_write(&mut server, &handle, &format!("[{}]", room - 1)).1, 4);
}

#[test]
fn a_jvms_field_is_watched_through_collections_and_on_later_threads() {
    for (version, collector) in [(17, "-XX:+UseSerialGC"), (21, "-XX:+UseParallelGC"), (25, "-XX:+UseG1GC")] {
        let mut shop = Subject::ready(&mut java(version, &[collector, "-Xmx64m"], "Shop"));
        let mut server = Server::attached(shop.pid());
        let order = |shop: &mut Subject| unhex(shop.ask("addresses").split(' ').next().unwrap());
        let first_place = order(&mut shop);
        let handle = hold(&mut server, first_place);
        for field in ["price", "item", "customer", "quantity"] {
            server.call("watch.add", json!({ "handle": handle, "field": field }));
        }
        let mut writers = Vec::new();
        for (sold, (collect, sell)) in [("young 2", "sell 0"), ("full", "call Clerk.sell 0")].into_iter().enumerate() {
            assert_eq!(shop.ask(collect), "ok");
            shop.send(sell);
            let (stopped, quantity) = next_write(&mut server, &handle, "quantity");
            assert_eq!((quantity, shop.line()), (json!(2 + sold), "ok".into()));
            assert!(has_frame(&stopped, ["Shop.obey", "Clerk."][sold]), "{stopped}");
            writers.push(stopped["thread"].clone());
        }
        assert_ne!(writers[0], writers[1]);
        assert_ne!(order(&mut shop), first_place);
    }
}
