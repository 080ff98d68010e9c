//! Random stops of a process whose main thread and workers allocate and collect without rest.

use tospace_testkit::*;

use crate::shop::*;

#[test]
fn each_worker_has_counts_of_its_own() {
    let mut shop = Shop::start("22", &[], 1000);
    shop.tell("worker 777, worker 55, tell 1 young 30");
    let heaps = shop.call("heap.state")["heaps"].take();
    let mut orders =
        |heap: &Value| counts(&shop.server.call("heap.histogram", json!({ "heap": heap["name"] })))["Order"].0;
    let mut found =
        Vec::from_iter(items(&heaps).iter().map(|heap| (orders(heap), heap["collections"].as_u64() >= Some(30))));
    found.sort_unstable();
    assert_eq!((&heaps[0]["name"], found), (&json!("main"), vec![(56, true), (778, false), (1001, false)]));
    assert!(
        shop.server.refused("heap.histogram", json!({ "heap": "other" })).message.contains("there are main, worker")
    );
}

/// A main thread and two workers, each of which has been given an order.
fn three_heaps(build: &str, order: &str) -> Shop {
    let mut shop = Shop::start(build, &[&format!("--max-semi-space-size={}", rounds(1, 16))], 1000);
    shop.tell(&format!("worker 777, worker 55, tell 0 {order}, tell 1 {order}, {order}"));
    shop
}

/// Each of the three heaps also has `RushOrder.prototype`.
const ORDERS: u64 = 1000 + 777 + 55 + 3;

matrix!(every_stop_counts_exactly_and_raises_no_alarm);
fn every_stop_counts_exactly_and_raises_no_alarm(build: &str) {
    let mut shop = three_heaps(build, &format!("busy {}", rounds(1000, 20_000)));
    for round in 0..rounds(2, 200) {
        assert_eq!(shop.count("Order"), ORDERS, "round {round}");
        if round % rounds(2, 1) == 0 {
            assert_sound(&shop.call("heap.verify"));
        }
    }
    shop.tell("tell 0 full, tell 1 full, full");
}

matrix!(heaps_that_do_nothing_but_collect_are_read: node_20 "20", node_26 "26");
fn heaps_that_do_nothing_but_collect_are_read(build: &str) {
    let mut shop = three_heaps(build, "thrash");
    for round in 0..rounds(2, 50) {
        assert_eq!(shop.count("Order"), ORDERS, "round {round}");
    }
    assert_eq!(traced_threads(shop.subject.pid()), 0);
    shop.tell("tell 0 full, tell 1 full, full");
}
