//! V8's spaces in the census, and JavaScript in backtraces.

use tospace_testkit::*;

use crate::shop::*;

matrix!(the_census_has_the_heap_that_v8_counts: node_20 "20", node_26 "26");
fn the_census_has_the_heap_that_v8_counts(build: &str) {
    let mut shop = Shop::start(build, &[], 100_000);
    shop.tell("full, full");
    let theirs: f64 = shop.subject.ask("committed").parse().unwrap();
    let census = shop.call("native.snapshot");
    let category = items(&census["categories"]).iter().find(|it| it["name"] == "managed heap").unwrap();
    let ours = category["committed"].as_f64().unwrap();
    assert!((0.8..1.25).contains(&(ours / theirs)), "{ours} and {theirs}: {census}");
}

matrix!(a_backtrace_goes_through_javascript_to_main);
fn a_backtrace_goes_through_javascript_to_main(build: &str) {
    let mut shop = Shop::start(build, &[], 1);
    shop.subject.send("hang");
    let innermost = format!("hang (shop.cjs:{})", line_of("shop.cjs", "hang"));
    let trace = eventually("the program to hang", || {
        Some(run(["backtrace", &shop.subject.arg()]).ok()).filter(|trace| trace.contains(&innermost))
    });
    let places =
        [&innermost, "obey (shop.cjs:", "emit (node:events:", "uv_run", "node::Start"].map(|name| trace.find(name));
    assert!(places.is_sorted() && places[0].is_some(), "{trace}");
}
