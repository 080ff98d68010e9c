//! Counts, fields, roots and threads.

use std::collections::BTreeMap;

use tospace_testkit::{Run, Server, Value, ghc, items, json, run, tempdir, tospace};

use crate::{ITEM, QUIET, Shop, count, threaded_or_not};

threaded_or_not!(
    counts_are_the_programs_own_through_minor_and_major_collections,
    bytes_are_those_of_the_heap_profile,
    slop_and_compact_regions_are_passed_over,
    fields_show_what_the_program_stored,
    each_kind_of_root_holds_its_value,
    threads_say_what_they_wait_for,
    a_launched_program_stops_when_it_has_a_heap,
);

fn counts_are_the_programs_own_through_minor_and_major_collections(is_threaded: bool) {
    let mut shop = Shop::quiet(is_threaded, &[]);
    shop.order(&["major"]);
    // An item that is dropped once it is old is counted until a major collection.
    let steps =
        [("make", 0), ("drop 10", 0), ("minor", 0), ("minor", 0), ("drop 5", 100), ("minor", 100), ("major", 0)];
    for (order, garbage) in steps {
        shop.order(&[order]);
        let mut kept = shop.printed("addresses");
        kept.retain(|address| address != "0x0");
        let (all, found) = (shop.ask("heap.histogram"), shop.find(ITEM));
        let reachable = shop.server.call("heap.histogram", json!({ "reachable": true }));
        assert_eq!([&all["complete"], &reachable["complete"]], [true, true], "{order}");
        assert_eq!([count(&all, ITEM) - garbage, count(&reachable, ITEM)], [kept.len() as u64; 2], "{order}");
        assert!(kept.iter().all(|address| found.contains(address)), "{order}");
        assert!(shop.statuses(&kept).iter().all(|status| status["object"] == "live" && status["type"] == ITEM));
    }
}

const KINDS: [&str; 10] =
    ["THUNK", "FUN", "BLACKHOLE", "MUT_VAR", "MVAR", "TVAR", "MUT_ARR_PTRS", "TSO", "STACK", "WEAK"];

/// What a profile and a histogram both call a type. The profile tells thunks and functions by their layouts.
fn band(name: &str) -> &str {
    let name = name.strip_prefix(|it: char| it.is_lowercase()).map_or(name, |it| it.split_once(':').unwrap().1);
    KINDS.into_iter().find(|kind| name.starts_with(kind) && !name.ends_with("_QUEUE")).unwrap_or(name)
}

fn bytes_are_those_of_the_heap_profile(is_threaded: bool) {
    let folder = tempdir().unwrap();
    let mut shop = Shop::of(ghc::shop(is_threaded, &["-hT", "-i0"]).args(QUIET).current_dir(&folder), true);
    shop.order(&["make", "drop 3", "tokens", "park", "tree 5000", "thunks 400", "catalog 100"]);
    // The runtime takes its census at the end of each collection.
    shop.server.call("target.stopAt", json!({ "phases": ["mutating"] }));
    shop.subject.send("major");
    shop.server.notification("target.stopped");
    let histogram = shop.ask("heap.histogram");
    shop.server.call("target.stopAt", json!({ "phases": [] }));
    shop.ask("target.resume");
    assert_eq!(shop.subject.line(), "done");
    shop.order(&["flush"]);

    let profile = std::fs::read_to_string(folder.path().join("Shop.hp")).unwrap();
    let (mut theirs, mut ours) = (BTreeMap::<_, u64>::new(), BTreeMap::new());
    for (name, bytes) in profile.rsplit("BEGIN_SAMPLE").next().unwrap().lines().filter_map(|it| it.split_once('\t')) {
        *theirs.entry(band(name)).or_default() += bytes.parse::<u64>().unwrap();
    }
    for row in items(&histogram["types"]) {
        *ours.entry(band(row["type"].as_str().unwrap())).or_default() += row["bytes"].as_u64().unwrap();
    }
    // The profile takes a pinned block for one array, and has one band for the runtime's small records.
    let is_comparable = |name: &&str, _: &mut u64| name.contains('.') || KINDS.contains(name);
    theirs.retain(is_comparable);
    ours.retain(is_comparable);
    assert_eq!(ours, theirs);
    assert_eq!([theirs[ITEM], theirs["Main.Node"]], [666 * 32, 5000 * 32]);
}

fn slop_and_compact_regions_are_passed_over(is_threaded: bool) {
    let mut shop = Shop::quiet(is_threaded, &[]);
    shop.order(&["make", "thunks 3000", "shrink", "thunks 3000"]);
    for (order, nodes) in [("tree 70", 70), ("region 20000", 20_070), ("major", 20_070)] {
        shop.order(&[order]);
        shop.assert_sound(order);
        let histogram = shop.ask("heap.histogram");
        assert_eq!([count(&histogram, ITEM), count(&histogram, "Main.Node")], [1000, nodes], "{order}");
        let has_half = |row: &Value| row["type"].as_str().unwrap().starts_with("THUNK") && row["count"] == 3000;
        assert!(items(&histogram["types"]).iter().any(has_half), "{order}: {histogram}");
    }
}

fn fields_show_what_the_program_stored(is_threaded: bool) {
    let mut shop = Shop::quiet(is_threaded, &[]);
    shop.order(&["make", "restock 512 -70000"]);
    for order in ["yield", "major"] {
        shop.order(&[order]);
        let item = shop.printed("addresses").swap_remove(512);
        let fields = shop.server.call("object.read", json!({ "address": item }))["fields"].take();
        assert_eq!(
            json!([fields[0]["type"], fields[1]["text"], fields[2]["value"]]),
            json!(["MUT_VAR", "item 512", 512])
        );
        for condition in ["word0 == 512", "ptr1 == 'item 512'", "ptr0.var < 0"] {
            let found = shop.server.call("heap.find", json!({ "type": ITEM, "where": condition }));
            assert_eq!(found["addresses"], json!([item]), "{condition}");
        }
        let stock = &fields[0]["value"];
        assert_eq!(
            items(&shop.server.call("heap.referrers", json!({ "address": stock }))["referrers"])[0]["address"],
            item
        );
        let holders = shop.server.call("heap.holders", json!({ "address": item }));
        assert!(
            items(&holders["holders"]).iter().any(|it| it["kind"] == "field" && it["name"] == "[512]"),
            "{holders}"
        );
    }
}

fn each_kind_of_root_holds_its_value(is_threaded: bool) {
    let mut shop = Shop::quiet(is_threaded, &[]);
    shop.order(&["tokens", "catalog 300"]);
    let mut root = |type_name: &str, number: u32| {
        let condition = format!("word0 == {number}");
        let found = shop.server.call("heap.find", json!({ "type": type_name, "where": condition }))["addresses"].take();
        let why = shop.server.call("heap.pathToRoot", json!({ "address": found[0] }));
        assert_eq!(why["complete"], true, "{why}");
        why["root"].clone()
    };
    let kinds = [1, 2, 3, 4].map(|number| root("Main.Token", number)["kind"].take());
    assert_eq!(json!(kinds), json!(["stack", "stable-pointer", "stack", null]));
    let caf = root("Main.Entry", 300);
    assert_eq!([&caf["kind"], &caf["name"]], ["static", "Main.catalog"]);
    shop.order(&["major"]);
    assert_eq!(Vec::from_iter(shop.printed("weaks").iter().map(|value| value == "0x0")), [false, true]);
}

#[test]
fn maps_and_sets_have_their_entries_in_order() {
    let mut shop = Shop::quiet(false, &[]);
    shop.order(&["index 700 -3 12 900 -800 5 41", "major"]);
    let sorted = [-800, -3, 5, 12, 41, 700, 900].map(|key| key.to_string());
    let (pid, index) = (shop.subject.arg(), shop.find("Main.Index").remove(0));
    for (path, column) in [(r#".ptr0["all 7"]"#, "key"), (".ptr1", "value"), (".ptr2", "key")] {
        let shown = run(["show", "--json", &pid, &format!("{index}{path}")]).json();
        assert_eq!(shown["length"], 7, "{shown}");
        let spell = |field: &Value| field["text"].as_str().map_or_else(|| field["value"].to_string(), str::to_owned);
        assert_eq!(Vec::from_iter(items(&shown["entries"]).iter().map(|it| spell(&it[column]))), sorted, "{shown}");
    }
    let token = shop.server.call("heap.find", json!({ "type": "Main.Token", "where": "word0 == 900" }));
    let why = shop.server.call("heap.pathToRoot", json!({ "address": token["addresses"][0] }));
    assert!(why["expression"].as_str().unwrap().ends_with(r#".ptr0["all 7"][key 900]"#), "{why}");
}

fn threads_say_what_they_wait_for(is_threaded: bool) {
    let mut shop = Shop::quiet(is_threaded, &[]);
    shop.order(&["park"]);
    let dump = shop.server.call("target.threads", json!({ "detail": "stacks" }));
    let haskell = Vec::from_iter(items(&dump["threads"]).iter().filter(|thread| thread["virtual"] == true));
    let [.., deep, in_transaction, evaluating, blocked] = haskell[..] else { panic!("{dump}") };
    let stack = |thread: &Value| &dump["stacks"][thread["stack"].as_u64().unwrap() as usize];
    assert_eq!(
        [&deep["waitsFor"]["type"], &deep["waitsFor"]["address"]],
        [&json!("MVAR"), &evaluating["waitsFor"]["address"]]
    );
    // Besides those of the recursion it has the frames of `readMVar`, of `forkIO` and of the thread's end.
    assert!(stack(deep)["complete"] == true && (20_003..20_006).contains(&items(&stack(deep)["frames"]).len()));
    assert_eq!(stack(in_transaction)["frames"][0]["function"], "stg_atomically_waiting_frame");
    assert_eq!([&blocked["state"], &blocked["waitsFor"]["owner"]], [&json!("blocked"), &evaluating["id"]]);
}

fn a_launched_program_stops_when_it_has_a_heap(is_threaded: bool) {
    let (mut server, shop) = (Server::start(), ghc::shop(is_threaded, &[]));
    assert_eq!(server.call("target.launch", json!({ "program": shop.get_program().to_str() }))["runtime"], "ghc");
    assert_eq!(server.call("heap.state", json!({}))["phase"], "mutating");
    assert_eq!(server.call("heap.verify", json!({}))["findings"], json!([]));
}

#[test]
fn check_verifies_the_collections_of_a_whole_run() {
    let folder = tempdir().unwrap();
    let (orders, report) = (folder.path().join("orders"), folder.path().join("report.json"));
    std::fs::write(&orders, "make\ntokens\nminor\npark\nshrink\nthunks 100\nminor\nmajor\n").unwrap();
    for is_threaded in [false, true] {
        let (shop, mut check) = (ghc::shop(is_threaded, &[]), tospace(["check", "-o"]));
        check.arg(&report).arg("--").arg(shop.get_program()).args(shop.get_args());
        assert_eq!(Run::of(check.stdin(std::fs::File::open(&orders).unwrap())).ok().matches("done").count(), 8);
        let report: Value = std::fs::read_to_string(&report).unwrap().parse().unwrap();
        assert!(report["findings"] == json!([]) && report["collections"].as_u64() >= Some(7), "{report}");
    }
}

#[test]
fn the_rest_of_the_methods_answer() {
    let (mut shop, folder) = (Shop::quiet(true, &[]), tempdir().unwrap());
    shop.order(&["make", "pin 400 1", "major"]);
    let item = shop.printed("addresses").swap_remove(7);
    // The item, its `IORef`, and the six cells of `item 7`. Small numbers and characters are static.
    let retained = shop.server.call("heap.retained", json!({ "addresses": [item] }));
    assert_eq!(retained["objects"][0]["retained"], 32 + 16 + 6 * 24, "{retained}");
    // The bytes of the 400 arrays repeat after 256.
    let waste = shop.ask("heap.waste");
    assert!(items(&waste["items"]).iter().any(|it| it["kind"] == "duplicate-arrays" && it["count"] == 144), "{waste}");
    for file in ["heap.parquet", "heap.heapsnapshot"] {
        let path = folder.path().join(file);
        tospace_testkit::run(["dump", &shop.subject.arg(), path.to_str().unwrap()]).ok();
    }
    let snapshot = folder.path().join("heap.heapsnapshot");
    assert_eq!(count(&tospace_testkit::run(["histogram", "--json", snapshot.to_str().unwrap()]).json(), ITEM), 1000);
    let census = shop.ask("native.snapshot");
    let heap = items(&census["categories"]).iter().find(|it| it["name"] == "managed heap").unwrap();
    assert!(heap["committed"].as_u64() > Some(32 << 20), "each of two nurseries has 16 MiB: {heap}");
}
