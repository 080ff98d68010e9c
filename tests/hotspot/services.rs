//! Tomcat, H2 and Netty, healthy, under load and under other tools.

use std::collections::BTreeMap;
use std::process::Command;

use nix::sys::signal::Signal;
use tospace_testkit::services::{Leak, Program, Service, retransforming_agent, walking_agent};
use tospace_testkit::*;

use crate::jvm::word_at;

/// How many instances of `name` a complete histogram has.
#[track_caller]
pub fn count_of(histogram: &Value, name: &str) -> u64 {
    assert_eq!(histogram["complete"], true, "{histogram}");
    let rows = items(&histogram["types"]).iter().filter(|row| row["type"] == name);
    rows.map(|row| row["count"].as_u64().unwrap()).sum()
}

#[track_caller]
pub fn assert_sound(server: &mut Server) {
    let verified = server.call("heap.verify", json!({}));
    assert_eq!((&verified["findings"], &verified["complete"]), (&json!([]), &json!(true)), "{verified}");
}

fn planted_items_are_counted_under_load(program: Program, jdk: u32, gc: &str, leaks: &[(Leak, u64)]) {
    let mut service = Service::start(program, jdk, &[gc]);
    leaks.iter().for_each(|&(leak, count)| service.plant(leak, count as usize));
    service.collect();
    service.load(2, 5);
    eventually("some requests", || (service.served() > 20).then_some(()));
    let mut server = Server::attached(service.pid());
    let histogram = server.call("heap.histogram", json!({}));
    for (leak, count) in leaks {
        // H2 has a constant for the empty value.
        assert_eq!(count_of(&histogram, leak.item), count + u64::from(*leak == Leak::ROWS), "{leak:?}");
    }
    assert_sound(&mut server);
    service.calm();
}

#[test]
fn tomcat_is_counted_under_load() {
    let leaks = [
        (Leak::LOADERS, 2),
        (Leak::CACHE, 101),
        (Leak::SESSIONS, 22),
        (Leak::THREAD_LOCALS, 103),
        (Leak::LISTENERS, 104),
        (Leak::QUEUE, 105),
        (Leak::FINALIZERS, 106),
        (Leak::LOCAL, 107),
    ];
    planted_items_are_counted_under_load(Program::Tomcat, 21, "-XX:+UseG1GC", &leaks);
}

#[test]
fn netty_is_counted_under_load() {
    planted_items_are_counted_under_load(Program::Netty, 25, "-XX:+UseParallelGC", &[(Leak::MESSAGES, 100)]);
}

#[test]
fn h2_is_counted_under_load() {
    planted_items_are_counted_under_load(Program::H2, 17, "-XX:+UseSerialGC", &[(Leak::ROWS, 100)]);
}

/// Has gdb leave the JVM stopped where it enters `function`, and checks the heap there and in a core.
fn check_at(function: &str, service: &Service, leak: Leak, count: u64) {
    let mut gdb = Command::new("gdb");
    gdb.args(["-nx", "-batch", "-readnever", "-p", &service.arg()]);
    for command in
        ["handle SIGSEGV nostop noprint", &format!("break {function}"), "continue", "queue-signal SIGSTOP", "detach"]
    {
        gdb.args(["-ex", command]);
    }
    let said = output_of(&mut gdb);
    assert!(said.contains("hit Breakpoint 1"), "{said}");
    eventually("the stop", || is_suspended(service.pid()).then_some(()));
    let core = service.folder.path().join("dump").display().to_string();
    run(["dump", &service.arg(), &core]).ok();
    for target in [service.arg(), core] {
        assert_eq!(count_of(&run(["histogram", "--json", &target]).json(), leak.item), count);
        let verified = run(["verify", "--json", &target]).json();
        assert_eq!((&verified["findings"], &verified["complete"]), (&json!([]), &json!(true)), "{verified}");
    }
}

#[test]
fn a_jvmti_agents_walk_is_no_damage() {
    let cases =
        [(Leak::CACHE, "-XX:+UseG1GC"), (Leak::MESSAGES, "-XX:+UseSerialGC"), (Leak::CACHE, "-XX:+UseParallelGC")];
    for (leak, gc) in cases.into_iter().take(rounds(1, 3)) {
        let mut service = Service::start(leak.program, 17, &[gc, &walking_agent(), &retransforming_agent()]);
        service.plant(leak, 100);
        // Every reachable object is marked by then. Later JDKs mark in a table of their own.
        check_at("ObjectMarker::done", &service, leak, 100);
    }
}

#[test]
fn flight_recorders_search_for_roots_is_no_damage() {
    let cases: [(_, _, &[&str]); 3] = [
        (Leak::CACHE, 21, &["-XX:+UseSerialGC"]),
        (Leak::MESSAGES, 25, &["-XX:+UseG1GC", "-XX:+UseCompactObjectHeaders"]),
        (Leak::CACHE, 17, &["-XX:+UseParallelGC"]),
    ];
    for (leak, jdk, flags) in cases.into_iter().take(rounds(1, 3)) {
        let mut service = Service::start(leak.program, jdk, flags);
        service.plant(leak, 100);
        service.record();
        // The sampled objects are marked by then, and have the numbers of their paths in their headers.
        check_at("EventEmitter::write_events", &service, leak, 100);
    }
}

#[test]
fn a_finalizer_backlog_is_alive() {
    for (jdk, flag) in [(17, "-XX:+UseG1GC"), (25, "-XX:-UseCompressedOops")] {
        let mut service = Service::start(Program::Tomcat, jdk, &[flag]);
        service.plant(Leak::FINALIZERS, 1000);
        (0..2).for_each(|_| service.collect());
        let retained =
            run(["retained", "--json", &service.arg(), "--type", Leak::FINALIZERS.item, "--limit", "1000"]).json();
        let keeps_payload = |object: &&Value| object["retained"].as_u64().unwrap() > 4000;
        assert_eq!(
            (items(&retained["objects"]).iter().filter(keeps_payload).count(), &retained["complete"]),
            (1000, &json!(true))
        );
        let why = run(["why", &service.arg(), retained["objects"][500]["address"].as_str().unwrap()]).ok();
        assert!(why.contains("java.lang.ref.Finalizer"), "{why}");
    }
}

#[test]
fn follow_loses_nothing_on_a_loaded_tomcat_while_another_client_asks() {
    // Every concurrent cycle is followed by mixed collections that move all the old regions that they may.
    let flags = [
        "-XX:+UseG1GC",
        "-Xmn4m",
        "-XX:MaxTenuringThreshold=1",
        "-XX:InitiatingHeapOccupancyPercent=30",
        "-XX:-G1UseAdaptiveIHOP",
        "-XX:G1HeapWastePercent=0",
        "-XX:+UnlockExperimentalVMOptions",
        "-XX:G1MixedGCLiveThresholdPercent=100",
    ];
    let mut service = Service::start(Program::Tomcat, 21, &flags);
    service.plant(Leak::CACHE, 200);
    let (pid, socket) = (service.pid(), service.folder.path().join("socket").display().to_string());
    let _server = Subject::spawn(&mut tospace(["serve", &service.arg(), "--socket", &socket]));
    let mut asker = Server::connect(socket.as_ref());
    let mut follower =
        Subject::spawn(&mut tospace(["follow", "--json", &socket, "--type", Leak::CACHE.item, "--limit", "200"]));
    // Each handle's address, and the id that Tomcat's own memory has there.
    let (first, id_at) = (serde_json::from_str::<Value>(&follower.line()).unwrap(), |at| word_at(pid, at + 16));
    let entry = |it: &Value| (it["handle"].to_string(), (address(&it["address"]), id_at(address(&it["address"]))));
    let mut held = BTreeMap::from_iter(items(&first["refs"]).iter().map(entry));
    assert_eq!(held.len(), 200);

    let goal = service.collections() + rounds(40, 1000) as u64;
    service.load(2, 1);
    while service.collections() < goal {
        (0..50).for_each(|_| drop(asker.call("heap.state", json!({}))));
        assert_eq!(count_of(&asker.call("heap.histogram", json!({})), Leak::CACHE.item), 200);
    }
    service.calm();
    assert_sound(&mut asker);
    let found = asker.call("heap.find", json!({ "type": Leak::CACHE.item }));
    follower.signal(Signal::SIGINT);
    let lines = Vec::from_iter(follower.finish().1.iter().map(|line| serde_json::from_str::<Value>(line).unwrap()));
    let (statistics, collections) = lines.split_last().unwrap();
    for moved in collections.iter().flat_map(|collected| items(&collected["moved"])) {
        let (at, _) = held.get_mut(&moved["handle"].to_string()).unwrap();
        assert_eq!(std::mem::replace(at, address(&moved["to"])), address(&moved["from"]));
    }
    assert_eq!(json!([statistics["lost"], statistics["collected"]]), json!([0, 0]), "{statistics}");
    assert!(statistics["forwarded"].as_u64().unwrap() >= 200, "{statistics}");
    for (at, id) in held.into_values() {
        assert!(
            id_at(at) == id && items(&found["addresses"]).contains(&json!(hex(at))),
            "product {id} is not at {at:#x}"
        );
    }
}
