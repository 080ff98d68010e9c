use tospace_testkit::vms;

use crate::*;

const CHUNK: i64 = 32 << 10;

#[test]
fn a_vm_with_only_a_description_has_its_heap_named() {
    let mut vm = vms::semispace().start(&["--heap", "32M"]);
    vm.run("v = nodes(100000); gc()");
    let snapshot = summary(&vm);
    assert_accounted(&snapshot);
    let heap = category(&snapshot, "managed heap");
    assert!(number(&heap["reserved"]) >= 32 * MIB && number(&heap["resident"]) > 2 * 100_000 * 24, "{heap}");
}

#[test]
fn tags_name_regions_blocks_and_arenas() {
    let mut vm = vms::generational().start(&["--tags"]);
    vm.run("arena(1, 1); arena(1, 0); gc()");
    let mut server = tracking(&vm, "exact");
    vm.run("p = pair(1, 2); gc(); p.head = \"young\"; arena(0, 11); arena(1, 4); arena(0, 3)");
    let snapshot = snapshot(&mut server);
    let figure = |name, part: &str| ["bytes", "count"].map(|it| number(&category(&snapshot, name)[part][it]));
    assert_eq!([figure("compiler", "arena"), figure("symbols", "arena")], [[3 * CHUNK, 1], [4 * CHUNK, 1]]);
    // One of the fifteen chunks is older than the tracking.
    assert_eq!(figure("pooled free chunks", "malloc"), [7 * CHUNK, 14]);
    assert_eq!(figure("remembered set", "malloc"), [64 * 8, 1]);

    let old = &server.call("heap.state", json!({}))["spaces"];
    let old = items(old).iter().find(|space| space["name"].as_str().unwrap().contains("old")).unwrap();
    let bytes = tospace_testkit::address(&old["end"]) - tospace_testkit::address(&old["start"]);
    assert_eq!(category(&snapshot, "old space")["committed"], bytes);
    let site = items(&snapshot["regionSites"]).iter().find(|site| site["category"] == "old space").unwrap();
    assert!(functions(site).contains(&"map_space") && site["committed"] == bytes, "{site}");

    vm.run("arena(0, 0)");
    assert!(!crate::snapshot(&mut server)["categories"].to_string().contains("compiler"));
}
