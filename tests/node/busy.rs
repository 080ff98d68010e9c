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

matrix!(every_stop_counts_exactly_and_raises_no_alarm);
fn every_stop_counts_exactly_and_raises_no_alarm(build: &str) {
    let mut shop = Shop::start(build, &[], 1000);
    shop.tell("worker 777, worker 55");
    // With several busy heaps, a moment at which none is collected is slow to come on a loaded machine.
    ["tell 0 busy", "tell 1 busy", "busy"].iter().take(rounds(1, 3)).for_each(|order| shop.tell(order));
    for round in 0..rounds(2, 200) {
        // Each of the three heaps also has `RushOrder.prototype`.
        assert_eq!(shop.count("Order"), 1000 + 777 + 55 + 3, "round {round}");
        if round % rounds(2, 1) == 0 {
            assert_sound(&shop.call("heap.verify"));
        }
    }
    shop.tell("full");
}
