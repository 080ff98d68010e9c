//! Handles through collections.

use tospace_testkit::vms::{Vm, generational, generational_with, semispace};
use tospace_testkit::{Server, Subject, address, eventually, hex, items, json, rounds};

use crate::{census, hold, sorted, whereabouts};

/// Runs each of `collections` in turn, and drops a node before each. Gives how often the handles' objects moved.
fn follow(vm: &mut Subject, collections: &[&str]) -> usize {
    let mut server = Server::attached(vm.pid());
    let mut before = vm.addresses_in("v");
    let (handles, mut moves) = (hold(&mut server, &before), 0);
    for (round, collection) in collections.iter().enumerate() {
        vm.run(&format!("v[{round}] = nil; garbage({}); {collection}", 7 * round));
        let (after, tracked) = (vm.addresses_in("v"), whereabouts(&mut server, &handles));
        for (index, (&truth, &tracked)) in after.iter().zip(&tracked).enumerate() {
            // A minor collection does not look at an old object, dropped or not.
            let expected = if truth == 0 && round > 0 && *collection == "minor()" { before[index] } else { truth };
            assert_eq!(tracked, expected, "v[{index}] after {collection} in round {round}");
        }
        moves += tracked.iter().zip(&before).filter(|&(&now, &then)| now != 0 && now != then).count();
        before = tracked;
    }
    let stats = server.call("session.stats", json!({}));
    let dead = before.iter().filter(|&&at| at == 0).count();
    assert_eq!(json!([stats["forwarded"], stats["collected"], stats["lost"]]), json!([moves, dead, 0]));
    assert_eq!(stats["gcCompleted"].to_string(), vm.ask("collections()"));
    moves
}

#[test]
fn handles_match_the_semispace_vm_with_and_without_overwriting() {
    for mode in [&["v = nodes(1000)"][..], &["--debug", "v = nodes(1000)"]] {
        assert_eq!(follow(&mut semispace().start(mode), &["gc()"; 10]), (990..1000).sum::<usize>());
    }
}

#[test]
fn handles_match_the_generational_vm_however_it_is_built() {
    let collections = ["minor()", "minor()", "gc()", "minor()", "gc()", "gc()", "gc()"];
    for flags in [&[][..], &["-gdwarf-4", "-O0", "-no-pie"], &["-gdwarf-2", "-gz"], &["-flto"]] {
        let moves = follow(&mut generational_with(flags).start(&["v = nodes(300)"]), &collections);
        assert_eq!(moves, 299 + 297 + 295 + 294 + 293, "{flags:?}");
    }
}

/// Pauses a churning VM wherever it is: each handle must name its node, and the heap must be whole.
fn pause_at_random(vm: &Vm, args: &[&str], churn: &str, id: &str) {
    let mut vm = vm.start(args);
    let mut server = Server::attached(vm.pid());
    let handles = hold(&mut server, &vm.addresses_in("v"));
    vm.run(churn);
    let (mut pauses, mut in_collection, mut collections) = (0, 0, 0);
    eventually("pauses in and out of collections", || {
        server.call("target.pause", json!({}));
        let state = server.call("heap.state", json!({}));
        for index in [0, 77, 199] {
            let node = server.call("object.read", json!({ "handle": handles[index] }));
            assert_eq!(items(&node["fields"]).iter().find(|it| it["name"] == id).unwrap()["value"], index);
        }
        assert!(census(&mut server).iter().any(|row| row.starts_with("Node:3200:")));
        assert_eq!(server.call("heap.verify", json!({}))["findings"], json!([]), "{state}");
        server.call("target.resume", json!({}));
        pauses += 1;
        in_collection += usize::from(state["phase"] != "mutating");
        collections = state["gcCompleted"].as_u64().unwrap();
        (pauses >= rounds(25, 200) && in_collection > 0 && collections > 20).then_some(())
    });
    vm.run("stop()");
    assert_eq!(whereabouts(&mut server, &handles), vm.addresses_in("v"));
}

#[test]
fn a_semispace_vm_with_several_threads_can_be_paused_anywhere() {
    pause_at_random(&semispace(), &["--heap", "128K", "--debug", "v = nodes(200); l = list(3000)"], "churn(3)", "id");
}

#[test]
fn a_generational_vm_can_be_paused_anywhere() {
    pause_at_random(&generational(), &["--nursery", "8192", "v = nodes(200); l = list(3000)"], "churn()", "id");
}

#[test]
fn one_who_attaches_in_mid_collection_sees_it_through() {
    let mut vm = semispace().start(&["--debug", "p = pair(node(1, nil, nil), 2); d = pair(3, 4)"]);
    let (root, child, dropped) = (vm.address_of("p"), vm.address_of("p.head"), vm.address_of("d"));
    let counted = vm.ask("d = nil; count()");
    vm.ask("slow_gc()");
    let mut server = Server::attached(vm.pid());
    server.call("target.pause", json!({}));
    assert_eq!(census(&mut server), sorted(counted.split(' ')));
    let copy = address(&crate::status(&mut server, root)["forwardedTo"]);
    let handles = hold(&mut server, &[copy, child, dropped, root]);
    let held = server.call("ref.get", json!({ "handles": handles }));
    let states: Vec<_> = items(&held["refs"]).iter().map(|held| held["state"].as_str().unwrap()).collect();
    assert_eq!(states, ["from-to", "from", "from", "forwarder"]);
    assert_eq!(held["refs"][0]["forwardedFrom"], hex(root));
    server.call("target.resume", json!({}));
    vm.run("");
    assert_eq!(whereabouts(&mut server, &handles), [vm.address_of("p"), vm.address_of("p.head"), 0, 0]);
}

#[test]
fn no_stop_is_armed_for_an_immortal_object() {
    let mut vm = semispace().start(&["i = immortal(pair(1, 2))"]);
    let mut server = Server::attached(vm.pid());
    let handles = hold(&mut server, &[vm.address_of("i")]);
    vm.run("gc(3)");
    assert_eq!(whereabouts(&mut server, &handles), [vm.address_of("i")]);
    let stats = server.call("session.stats", json!({}));
    assert_eq!(json!([stats["stopsArmed"], stats["stopsTaken"], stats["gcCompleted"]]), json!([0, 0, 3]));
}

#[test]
fn a_launched_vm_stops_at_each_phase() {
    for vm in [semispace(), generational()] {
        let mut server = Server::start();
        server.call("target.launch", json!({ "program": vm.executable, "args": ["p = pair(1, 2); gc(2)"] }));
        let state = server.call("heap.state", json!({}));
        assert_eq!(json!([state["phase"], state["gcStarted"]]), json!(["mutating", 0]));
        server.call("target.stopAt", json!({ "phases": ["analyzing", "reclaiming", "mutating"] }));
        for gc in 1..=2 {
            for (phase, completed) in [("analyzing", gc - 1), ("reclaiming", gc - 1), ("mutating", gc)] {
                server.call("target.resume", json!({}));
                assert_eq!(server.notification("target.stopped")["phase"], phase);
                let state = server.call("heap.state", json!({}));
                assert_eq!(
                    json!([state["phase"], state["gcStarted"], state["gcCompleted"]]),
                    json!([phase, gc, completed])
                );
                assert!(census(&mut server)[0].starts_with("Pair:1:"), "{phase}");
            }
        }
    }
}
