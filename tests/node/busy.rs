//! Random stops of a process whose main thread and workers allocate and collect without rest.

use tospace_testkit::*;

use crate::shop::*;

matrix!(every_stop_counts_exactly_and_raises_no_alarm);
fn every_stop_counts_exactly_and_raises_no_alarm(build: &str) {
    let mut shop = Shop::start(build, &["--max-semi-space-size=1"], 1000);
    shop.tell("worker 777, worker 55, tell 0 busy, tell 1 busy, busy");
    for round in 0..rounds(4, 200) {
        // Each of the three heaps also has `RushOrder.prototype`.
        assert_eq!(shop.count("Order"), 1000 + 777 + 55 + 3, "round {round}");
        if round % rounds(4, 1) == 0 {
            assert_sound(&shop.call("heap.verify"));
        }
    }
    shop.tell("full");
}
