//! Tomcat, H2 and Netty, healthy and under load.

use tospace_testkit::services::{Leak, Program, Service};
use tospace_testkit::*;

/// How many instances of `name` a complete histogram has.
#[track_caller]
pub fn count_of(histogram: &Value, name: &str) -> u64 {
    assert_eq!(histogram["complete"], true, "{histogram}");
    let rows = items(&histogram["types"]).iter().filter(|row| row["type"] == name);
    rows.map(|row| row["count"].as_u64().unwrap()).sum()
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
    let verified = server.call("heap.verify", json!({}));
    assert_eq!((&verified["findings"], &verified["complete"]), (&json!([]), &json!(true)), "{verified}");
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
