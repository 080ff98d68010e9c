//! CHICKEN Scheme: a collector that was written with no thought of tospace, and has no DWARF. Its description is bundled.

use std::fs::{self, File};

use tospace_testkit::vms::{Vm, chicken, chicken_static};
use tospace_testkit::{
    Run, Server, Subject, Value, address, eventually, hex, items, json, rounds, tempdir, tospace, unhex,
};

use crate::{fields, hold, sorted, status, whereabouts, why};

fn addresses(line: &str) -> Vec<u64> {
    line.split(' ').map(unhex).collect()
}

/// Runs each test on a program that uses the shared library, and on one that is linked statically.
macro_rules! both_ways {
    ($($test:ident),* $(,)?) => {
        mod shared {
            $(#[test] fn $test() { super::$test(&super::chicken()) })*
        }
        mod linked_statically {
            $(#[test] fn $test() { super::$test(&super::chicken_static()) })*
        }
    };
}

both_ways! {
    records_have_their_names_and_fields,
    its_roots_say_why_an_object_is_alive,
    the_roots_reach_all_that_a_major_collection_keeps,
    young_objects_on_the_c_stack_are_read_and_followed,
    a_core_has_the_same_roots_and_young_objects,
    a_forgotten_root_and_a_missing_barrier_are_named,
    a_watchpoint_goes_with_its_record,
    random_stops_raise_no_false_alarm,
    handles_follow_minor_major_and_resizing_collections,
    pauses_in_the_middle_of_its_collections_lose_no_handle,
}

fn start(vm: &Vm) -> (Subject, Server, Vec<u64>) {
    let mut shop = Subject::ready(&mut vm.command(&["-:s256k", "-:hi1m"]));
    let (orders, server) = (addresses(&shop.line()), Server::attached(shop.pid()));
    (shop, server, orders)
}

fn heap_size(server: &mut Server) -> u64 {
    let state = server.call("heap.state", json!({}));
    let heap = items(&state["spaces"]).iter().find(|space| space["name"] == "heap").unwrap();
    address(&heap["end"]) - address(&heap["start"])
}

fn records_have_their_names_and_fields(vm: &Vm) {
    let (_shop, mut server, orders) = start(vm);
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

fn its_roots_say_why_an_object_is_alive(vm: &Vm) {
    let (mut shop, mut server, orders) = start(vm);
    let kept = hold(&mut server, &[orders[1]]);
    let orders = addresses(&shop.ask("k"));
    assert_eq!(why(&mut server, orders[42]), ["global", "orders", "[42]"]);
    let kept = whereabouts(&mut server, &kept)[0];
    assert_eq!(why(&mut server, kept), ["foreign", "GC root"]);
    let roots = server.call("heap.roots", json!({}));
    assert_eq!(roots["complete"], true);
    for kind in ["global", "symbols", "literals", "foreign", "stack"] {
        assert!(items(&roots["roots"]).iter().any(|root| root["kind"] == kind), "{kind}");
    }
}

fn the_roots_reach_all_that_a_major_collection_keeps(vm: &Vm) {
    let (mut shop, mut server, _) = start(vm);
    server.call("target.stopAt", json!({ "phases": ["mutating"] }));
    shop.send("M");
    server.notification("target.stopped");
    let kept = server.call("heap.histogram", json!({}));
    let bytes: u64 = items(&kept["types"]).iter().map(|row| row["bytes"].as_u64().unwrap()).sum();
    let retained = server.call("heap.retained", json!({}));
    assert_eq!(json!([kept["complete"], retained["complete"], retained["reachable"]]), json!([true, true, bytes]));
}

fn young_objects_on_the_c_stack_are_read_and_followed(vm: &Vm) {
    let (mut shop, mut server, _) = start(vm);
    let young = addresses(&shop.ask("y")).split_off(290);
    let inside = status(&mut server, young[3] + 16);
    let parts = json!([inside["space"], inside["object"], inside["origin"], inside["type"]]);
    assert_eq!(parts, json!(["nursery", "live", hex(young[3]), "order"]));
    assert_eq!(fields(&mut server, young[3]), ["tag=order", "[0]=293", "[1]=\"item 293\""]);
    assert_eq!(why(&mut server, young[3]), ["global", "orders", "[293]"]);
    let state = server.call("heap.state", json!({}));
    let nursery = items(&state["spaces"]).iter().find(|space| space["name"] == "nursery").unwrap();
    assert_eq!(status(&mut server, address(&nursery["top"]))["object"], "unknown", "a C frame is no object");

    let handles = hold(&mut server, &young);
    let promoted = addresses(&shop.ask("m")).split_off(290);
    assert!(promoted != young && whereabouts(&mut server, &handles) == promoted);
    let doomed = hold(&mut server, &addresses(&shop.ask("y"))[297..298]);
    shop.ask("d");
    assert_eq!(whereabouts(&mut server, &doomed), [0]);
}

fn a_core_has_the_same_roots_and_young_objects(vm: &Vm) {
    let ((mut shop, mut live, _), folder) = (start(vm), tempdir().unwrap());
    let young = addresses(&shop.ask("y"))[295];
    let dump = folder.path().join("dump");
    live.call("heap.dump", json!({ "path": dump }));
    for path in [dump, shop.gcore(folder.path())] {
        let mut core = Server::start();
        core.call("target.openCore", json!({ "path": path }));
        assert_eq!(why(&mut core, young), ["global", "orders", "[295]"]);
        assert_eq!(core.call("heap.roots", json!({}))["complete"], true);
        assert_eq!(core.call("heap.verify", json!({}))["findings"], json!([]));
    }
}

fn a_forgotten_root_and_a_missing_barrier_are_named(vm: &Vm) {
    let (mut shop, mut server, _) = start(vm);
    let orders = addresses(&shop.ask("b"));
    let found = server.call("heap.verify", json!({}))["findings"].take();
    let [found] = items(&found) else { panic!("{found}") };
    assert_eq!(
        json!([found["kind"], found["holder"], found["field"]]),
        json!(["missing-barrier", hex(orders[4]), "[1]"])
    );

    let input = tempdir().unwrap();
    let check = |letters: &str| {
        let (path, result) = (input.path().join("input"), input.path().join("result"));
        fs::write(&path, letters).unwrap();
        let mut command = tospace(["check", "-o"]);
        command.arg(&result).arg("--").arg(&vm.executable).arg("-:hi8m").stdin(File::open(path).unwrap());
        Run::of(&mut command);
        serde_json::from_slice::<Value>(&fs::read(result).unwrap()).unwrap()
    };
    let sound = check("y\nm\nk\nd\n");
    assert_eq!(json!([sound["findings"], sound["complete"]]), json!([[], true]), "{sound}");
    for (letters, expected) in [("r\n", ["bad-root", "GC root"]), ("b\nm\n", ["missing-barrier", "[1]"])] {
        let found = check(letters)["findings"].take();
        assert_eq!(json!([found[0]["kind"], found[0]["field"]]), json!(expected), "{found}");
    }
}

fn a_watchpoint_goes_with_its_record(vm: &Vm) {
    let (mut shop, mut server, _) = start(vm);
    let handles = hold(&mut server, &addresses(&shop.ask("y"))[4..5]);
    server.call("watch.add", json!({ "handle": handles[0], "field": "[1]" }));
    for letter in ["m", "M", "g", "c", "v"] {
        shop.ask(letter);
        shop.send("i");
        assert_eq!(server.notification("target.stopped")["reason"], "watch", "after {letter}");
        let order = whereabouts(&mut server, &handles)[0];
        assert_eq!(fields(&mut server, order)[2], "[1]=7");
        server.call("target.resume", json!({}));
        assert_eq!(addresses(&shop.line())[4], order);
    }
}

fn random_stops_raise_no_false_alarm(vm: &Vm) {
    let (mut shop, mut server, _) = start(vm);
    shop.send("w");
    let (mut calm, mut collecting) = (0, 0);
    eventually("stops in and out of collections", || {
        server.call("target.pause", json!({}));
        let state = server.call("heap.state", json!({}));
        assert_eq!(server.call("heap.verify", json!({}))["findings"], json!([]), "{state}");
        if state["phase"] == "mutating" {
            assert_eq!(items(&server.call("heap.find", json!({ "type": "order" }))["addresses"]).len(), 300);
        }
        server.call("target.resume", json!({}));
        *(if state["phase"] == "mutating" { &mut calm } else { &mut collecting }) += 1;
        (calm >= rounds(10, 200) && collecting >= rounds(0, 10)).then_some(())
    });
}

fn handles_follow_minor_major_and_resizing_collections(vm: &Vm) {
    let (mut shop, mut server, mut orders) = start(vm);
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

fn pauses_in_the_middle_of_its_collections_lose_no_handle(vm: &Vm) {
    let (mut shop, mut server, orders) = start(vm);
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
