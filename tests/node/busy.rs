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

#[test]
fn questions_take_in_all_heaps_or_the_one_that_is_named() {
    let mut shop = Shop::start("24", &[], 10);
    shop.tell("worker 20000, tell 0 chain 3, tell 0 full");
    let (core, worker) = (tempdir().unwrap(), shop.call("heap.state")["heaps"][1].take());
    let (core, thread) = (core.path().join("core").display().to_string(), worker["thread"].to_string());
    run(["dump", &shop.subject.arg(), &core]).ok();
    let ask = |command: &[&str], heap: &[&str]| run([&command[..1], &[&core, "--json"], &command[1..], heap].concat());
    let (all, main, one) = (&[][..], &["--heap", " Main"][..], &["--heap", &thread][..]);

    let orders = [all, main, one].map(|heap| items(&ask(&["find", "Order"], heap).json()["addresses"]).len());
    assert_eq!(orders, [20_012, 11, 20_001]);
    let summary = ask(&["leaks"], all).json()["suspects"][0]["summary"].take();
    let place = format!("shop.cjs → orders, in the heap of {}", worker["name"].as_str().unwrap());
    assert!(summary.as_str().unwrap().ends_with(&place), "{summary}");
    assert_eq!(ask(&["leaks"], main).json()["suspects"], json!([]));
    assert_eq!(ask(&["why", "--type", "Chain"], one).json()["expression"], "module shop.cjs → samples.chain");
    assert!(ask(&["retained", "--type", "Chain"], main).stderr.contains("no instance of Chain"));
    assert!(ask(&["waste"], &["--heap", "other"]).stderr.contains("there are main, worker"));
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
