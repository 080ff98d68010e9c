//! `target.stopAt`.

use super::*;

#[test]
fn a_collection_is_seen_phase_by_phase_with_its_forwarder() {
    let (mut vm, mut server) = vm("p = pair(1, 2); q = pair(3, 4)");
    let before = vm.address_of("p");
    let (kept, dropped) = (hold(&mut server, before), hold(&mut server, vm.address_of("q")));
    server.call("target.stopAt", json!({ "phases": ["analyzing", "reclaiming", "mutating"] }));
    vm.send("q = nil; gc(); address(p)");

    let mut stop = |phase: &str| {
        let stopped = server.notification("target.stopped");
        assert_eq!((&stopped["reason"], &stopped["phase"]), (&json!("phase"), &json!(phase)));
        assert!(is_paused(vm.pid()));
        assert_eq!(server.call("heap.state", json!({}))["phase"], phase);
        let held = [&kept, &dropped].map(|handle| get(&mut server, handle));
        server.call("target.resume", json!({}));
        held
    };
    let [first, second] = stop("analyzing");
    assert_eq!(
        (&first["state"], address(&first["address"]), &second["status"]),
        (&json!("from"), before, &json!("live"))
    );
    let [reclaiming, _] = stop("reclaiming");
    let [first, second] = stop("mutating");
    let after = vm.line();
    assert_eq!((&reclaiming["address"], &first["address"]), (&json!(after), &json!(after)));
    assert_eq!((&first["state"], &second["status"]), (&json!("live"), &json!("dead")));

    server.call("target.stopAt", json!({ "phases": [] }));
    vm.run("gc()");
    let stats = server.call("session.stats", json!({ "verbose": true }));
    assert_eq!([&stats["mapped"], &stats["forwarded"], &stats["collected"], &stats["states"]["live"]], [1, 2, 1, 1]);
    assert_eq!(server.notified("target.stopped"), [] as [Value; 0]);
}

#[test]
fn every_collection_of_a_jvm_is_stopped_at_once() {
    for collector in ["-XX:+UseSerialGC", "-XX:+UseParallelGC", "-XX:+UseG1GC"] {
        let mut shop = Subject::ready(&mut java(25, &[collector, "-Xmx64m"], "Shop"));
        shop.ask("collections");
        let before: u64 = shop.ask("collections").parse().unwrap();
        let mut server = Server::attached(shop.pid());
        server.call("target.stopAt", json!({ "phases": ["analyzing"] }));
        shop.send("young 3");
        shop.send("full");
        for count in 1..=4 {
            assert_eq!(server.notification("target.stopped")["gc"], before + count, "{collector}");
            server.call("target.resume", json!({}));
        }
        assert_eq!([shop.line(), shop.line()], ["ok", "ok"]);
        assert_eq!(shop.ask("collections"), (before + 4).to_string());
    }
}
