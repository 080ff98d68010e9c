//! Requests that meet a collection, and addresses that are given out in the middle of one.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::*;
use crate::clients::Shared;

/// A JVM that is in a full collection nearly all the time.
fn collecting_jvm(environment: &[(&str, &std::path::Path)]) -> Subject {
    let mut shop = Subject::ready(java(21, &["-XX:+UseSerialGC", "-Xmx64m"], "Shop").envs(environment.iter().copied()));
    shop.run("parcels 200000");
    shop.send("full 1000000");
    shop
}

#[test]
fn a_pause_between_collections_waits_while_another_client_asks() {
    let (shop, shared, is_done) = (collecting_jvm(&[]), Shared::new(), AtomicBool::new(false));
    let phases = std::thread::scope(|scope| {
        let (mut other, pid, is_done) = (shared.client(shop.pid()), shop.pid(), &is_done);
        scope.spawn(move || {
            while !is_done.load(Relaxed) {
                other.call("heap.roots", json!({}));
                other.call("target.backtrace", json!({ "thread": pid }));
            }
        });
        let mut client = shared.client(shop.pid());
        let phase = |_| {
            client.try_call("target.pause", json!({ "betweenCollections": true }))?;
            let phase = client.try_call("heap.state", json!({}))?["phase"].take();
            client.try_call("target.resume", json!({})).map(|_| phase)
        };
        let phases: Result<Vec<_>, _> = (0..rounds(10, 200)).map(phase).collect();
        is_done.store(true, Relaxed);
        phases.unwrap()
    });
    assert!(phases.iter().all(|phase| phase == "mutating"), "{phases:?}");
}

#[test]
fn no_thread_stays_stopped_when_the_pause_after_a_collection_fails() {
    let (folder, library) = (tempdir().unwrap(), cc("test-vms/safety/stuck.c", &["-shared", "-fPIC", "-pthread"]));
    let flag = folder.path().join("flag");
    let shop = collecting_jvm(&[("LD_PRELOAD", &library), ("STUCK", &flag)]);
    let mut server = Server::attached(shop.pid());
    for _ in 0..rounds(2, 20) {
        let error = eventually("a pause that fails", || {
            std::fs::write(&flag, "").unwrap();
            server.try_call("heap.find", json!({ "root": "Shop.orders" })).err()
        });
        let _ = std::fs::remove_file(&flag);
        assert_eq!(error.kind, "thread-stuck");
        eventually("the release of every thread", || (traced_threads(shop.pid()) == 0).then_some(()));
    }
}

#[test]
fn an_address_from_the_middle_of_a_collection_is_refused_after_it_by_any_client() {
    let (mut vm, shared) = (vms::semispace().start(&["p = pair(7, nil)"]), Shared::new());
    let (mut client, socket) = (shared.client(vm.pid()), shared.socket());
    client.call("target.stopAt", json!({ "phases": ["reclaiming"] }));
    vm.send("gc()");
    client.notification("target.stopped");
    let found = client.call("heap.find", json!({ "type": "Pair" }));
    let read = json!({ "address": found["addresses"][0], "gc": found["stamp"] });
    let printed = run(["find", &socket, "Pair"]).ok();
    assert_eq!((&found["gc"], &client.call("object.read", read.clone())["type"]), (&json!(1), &json!("Pair")));
    run(["show", &socket, printed.trim()]).ok();

    client.call("target.stopAt", json!({ "phases": [] }));
    client.call("target.resume", json!({}));
    vm.line();
    let later = client.call("heap.find", json!({ "type": "Pair" }));
    assert_eq!((&later["gc"], &later["stamp"]), (&json!(1), &Value::Null));
    assert_eq!(client.refused("object.read", read).kind, "stale-gc");
    for target in [socket, vm.arg()] {
        let refused = run(["show", &target, printed.trim()]);
        assert!(refused.status == Some(2) && refused.stderr.contains("middle of collection 1"), "{refused:?}");
        run(["show", &target, &format!("{}@1", hex(vm.address_of("p")))]).ok();
    }
}

#[test]
fn the_state_the_statistics_and_handles_of_a_jvm_stop_no_thread() {
    for collector in ["-XX:+UseSerialGC", "-XX:+UseParallelGC", "-XX:+UseG1GC"] {
        let mut shop = Subject::ready(&mut java(21, &[collector, "-Xmx64m"], "Shop"));
        let mut server = Server::attached(shop.pid());
        let handles = server.call("heap.find", json!({ "root": "Shop.customer", "hold": true }))["handles"].take();
        shop.run("full");
        // The launcher's thread only waits for the JVM to end, so nothing but a pause wakes it.
        let wakes = || thread_statuses(shop.pid(), "voluntary_ctxt_switches").remove(0);
        let found = server.call("heap.find", json!({ "root": "Shop.customer" }));
        eventually("questions that wake no thread", || {
            let before = wakes();
            let held = server.call("ref.get", json!({ "handles": handles }));
            assert_eq!((&held["refs"][0]["address"], &held["gc"]), (&found["addresses"][0], &found["gc"]));
            assert_eq!(server.call("heap.state", json!({}))["gcCompleted"], found["gc"]);
            assert_eq!(server.call("session.stats", json!({}))["mapped"], 1);
            (wakes() == before).then_some(())
        });

        // A young collection takes no stop for an old object, and the count still follows it.
        shop.run("young");
        let counts = ["ref.get", "heap.find"].map(|method| {
            let params =
                if method == "ref.get" { json!({ "handles": handles }) } else { json!({ "root": "Shop.customer" }) };
            server.call(method, params)["gc"].as_u64()
        });
        assert!(counts[0] == counts[1] && counts[0] > found["gc"].as_u64(), "{counts:?}");
    }
}
