//! Stops at each phase, and what the heap looks like there.

use std::collections::BTreeSet;

use tospace_testkit::*;

use crate::jvm::{Gc, Jvm, matrix, word_at};

/// Of the `long` that comes first in an order, with the usual header.
const ID_OFFSET: u64 = 16;

fn stopped_at(jvm: &mut Jvm, phase: &str) -> u64 {
    let stopped = jvm.server.notification("target.stopped");
    assert_eq!((&stopped["phase"], &jvm.call("heap.state")["phase"]), (&json!(phase), &json!(phase)));
    stopped["gc"].as_u64().unwrap()
}

matrix!(each_phase_is_a_stop_at_which_each_object_counts_once, parallel_8 8 Parallel, g1_8 8 G1, g1_11 11 G1);
fn each_phase_is_a_stop_at_which_each_object_counts_once(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, &["-Xmn6m", "-XX:-ScavengeBeforeFullGC", "-XX:+UseCompactObjectHeaders"]);
    jvm.tell("drop 1, young 1, full, restock");
    jvm.server.call("target.stopAt", json!({ "phases": ["analyzing", "reclaiming", "mutating"] }));
    for (order, dropped, before, after) in [("young 1", 0, 1000, 750), ("full", 1, 750, 500)] {
        jvm.tell(&format!("drop 4 {dropped}"));
        let old = jvm.addresses("orders");
        jvm.subject.send(order);
        let number = stopped_at(&mut jvm, "analyzing");
        assert_eq!(jvm.histogram()["Shop$Order"].0, before);
        jvm.assert_sound();
        let handle = jvm.server.call("ref.make", json!({ "addresses": [hex(old[3])] }))["handles"][0].clone();
        for phase in ["reclaiming", "mutating"] {
            jvm.call("target.resume");
            assert_eq!(stopped_at(&mut jvm, phase), number);
            assert_eq!(jvm.histogram()["Shop$Order"].0, after, "{order}, {phase}");
        }
        jvm.assert_sound();
        jvm.call("target.resume");
        assert_eq!(jvm.subject.line(), "ok");
        let now = jvm.server.call("ref.get", json!({ "handles": [handle] }));
        assert_eq!(now["refs"][0]["address"], hex(jvm.addresses("orders")[3]));
    }
}

matrix!(holding_from_any_moment_gives_no_wrong_answer, g1_8 8 G1, parallel_11 11 Parallel);
fn holding_from_any_moment_gives_no_wrong_answer(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, &["-Xmn12m", "-XX:InitialTenuringThreshold=15", "-XX:TargetSurvivorRatio=100"]);
    jvm.tell("parcels 20000");
    let (mut random, mut caught, mut round) = (fastrand::Rng::with_seed(jdk.into()), 0, 0);
    while caught < rounds(3, 60) {
        round += 1;
        jvm.tell("drop 1, full, restock");
        jvm.subject.send(if round % 2 == 0 { "young 4" } else { "full 3" });
        // Only the timing is left to chance: whatever moment this finds must give the right answers.
        std::thread::sleep(std::time::Duration::from_micros(random.u64(..6000)));
        jvm.call("target.pause");
        let phase = jvm.call("heap.state")["phase"].clone();
        let found = jvm.server.call("heap.find", json!({ "type": "Shop$Order", "hold": true }));
        assert_eq!(jvm.call("heap.verify")["findings"], json!([]), "{phase}");
        // An order's id is its index in the array.
        let id = |order| word_at(jvm.subject.pid(), address(order) + ID_OFFSET) as usize;
        let ids = Vec::from_iter(items(&found["addresses"]).iter().map(id));
        jvm.call("target.resume");
        assert_eq!(jvm.subject.line(), "ok");
        let (refs, truth) =
            (jvm.server.call("ref.get", json!({ "handles": found["handles"] })), jvm.addresses("orders"));
        for (held, &id) in items(&refs["refs"]).iter().zip(&ids) {
            assert_eq!(json!([held["status"], held["address"]]), json!(["live", hex(truth[id])]), "{phase}: {held}");
        }
        // Only a moment whose heap cannot be parsed may give fewer, and it does not count.
        if phase == "mutating" || found["complete"] == true {
            assert_eq!((&found["complete"], BTreeSet::from_iter(&ids).len(), ids.len()), (&json!(true), 1000, 1000));
            caught += usize::from(phase != "mutating");
        }
        jvm.server.call("ref.release", json!({ "handles": found["handles"] }));
    }
}

matrix!(a_watchpoint_moves_with_its_object: serial_17 17 Serial, parallel_21 21 Parallel, g1_25 25 G1);
fn a_watchpoint_moves_with_its_object(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, &["-Xmn3m"]);
    let held = jvm.hold("orders", 5);
    jvm.server.call("watch.add", json!({ "handle": held.handles[1], "field": "quantity" }));
    jvm.tell("young 3, sell 6, drop 2, full");
    jvm.subject.send("sell 5");
    assert_eq!(jvm.server.notification("target.stopped")["reason"], "watch");
    let order = jvm.server.call("object.read", json!({ "handle": held.handles[1] }));
    assert_eq!((&order["fields"][1]["name"], &order["fields"][1]["value"]), (&json!("quantity"), &json!(7)));
}

matrix!(a_launched_jvm_is_paused_once_it_has_a_heap: serial_17 17 Serial, g1_21 21 G1, parallel_25 25 Parallel,
    shenandoah_17 17 Shenandoah, z_25 25 Z);
fn a_launched_jvm_is_paused_once_it_has_a_heap(jdk: u32, gc: Gc) {
    let (program, mut server) = (runtime(&format!("jdk-{jdk}")).join("bin/java"), Server::start());
    let args = [&format!("-XX:+Use{gc:?}GC"), "-Xmx32m", "--dry-run", "-m", "jdk.jartool/sun.tools.jar.Main"];
    let info = server.call("target.launch", json!({ "program": program, "args": args }));
    let name = if gc == Gc::Z { "ZGC".into() } else { format!("{gc:?}") };
    assert_eq!((&info["collector"], &info["capabilities"]["follow"]), (&json!(name), &json!(true)));
    let found = server.call("heap.find", json!({ "type": "java.lang.Thread", "hold": true }));
    assert!(found["complete"] == true && !items(&found["handles"]).is_empty(), "{found}");
    assert_eq!(server.call("heap.verify", json!({}))["findings"], json!([]));
    server.call("target.resume", json!({}));
    assert_eq!(server.notification("target.exited")["status"], 0);
}
