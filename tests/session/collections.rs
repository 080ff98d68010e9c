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
