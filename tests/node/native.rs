//! V8's spaces in the census, and JavaScript in backtraces and call sites.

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
        Some(run(["backtrace", &shop.subject.arg()]).ok()).filter(|trace| trace.contains("FutexEmulation::Wait"))
    });
    let places =
        [&innermost, "obey (shop.cjs:", "emit (node:events:", "uv_run", "node::Start"].map(|name| trace.find(name));
    assert!(places.is_sorted() && places[0].is_some(), "{trace}");
}

matrix!(a_native_call_site_is_labelled_by_its_javascript);
fn a_native_call_site_is_labelled_by_its_javascript(build: &str) {
    let flags = ["--allow-natives-syntax", "--expose-gc", "--compact-on-every-full-gc", "--no-turbo-inlining"];
    let mut subject = Subject::ready(&mut node(build, &flags, "buffers.cjs"));
    let mut server = Server::attached(subject.pid());
    server.call("native.track", json!({ "mode": "exact" }));
    assert_eq!(subject.ask("120"), "ok");
    let census = server.call("native.snapshot", json!({}));
    for (name, size) in [("interpreted", 10_001), ("baseline", 20_002), ("optimised", 30_003)] {
        let title = |name| format!("{name} (buffers.cjs:{})", line_of("buffers.cjs", &format!("function {name}(")));
        let is_its = |site: &&Value| site["bytes"].as_u64() == site["count"].as_u64().map(|count| count * size);
        let mut count = 0;
        for site in items(&census["sites"]).iter().filter(is_its) {
            let label = site["applicationFrame"].as_u64().unwrap_or_else(|| panic!("{site}")) as usize;
            let functions = Vec::from_iter(items(&site["frames"]).iter().map(|frame| &frame["function"]));
            assert_eq!(functions[label..label + 3], [name, "each", "serve"].map(|name| json!(title(name))).each_ref());
            assert!(functions.contains(&&json!("uv_run")), "{site}");
            count += site["count"].as_u64().unwrap();
        }
        assert_eq!(count, 120, "{name}");
    }
}
