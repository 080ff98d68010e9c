//! Files in version 1 of each stored format, which tospace 0.1.0 wrote of the generational VM after
//! `chain = list(300)`. For the core the VM was linked statically with musl, and the vDSO's run path was blanked
//! afterwards. Never write them again with a later tospace.

use std::fs;

use tospace_testkit::vms::generational;
use tospace_testkit::*;

/// What that VM printed for `count()` and `address(chain)`.
const NODES: (u64, u64) = (300, 7200);
const CHAIN: &str = "0x7fdd5ae02c10";

fn stored(name: &str) -> String {
    repo("tests/cores/version1").join(name).display().to_string()
}

fn ask(command: &str, target: &str, args: &[&str]) -> Value {
    let description = stored("generational.tospace.toml");
    run([command, target, "--json", "--description", &description].iter().chain(args)).json()
}

#[track_caller]
fn assert_nodes(histogram: &Value, (count, bytes): (u64, u64)) {
    assert_eq!(histogram["complete"], true);
    let [row] = items(&histogram["types"]) else { panic!("{histogram}") };
    assert_eq!([&row["type"], &row["count"], &row["bytes"]], [&json!("Node"), &json!(count), &json!(bytes)]);
}

#[test]
fn a_compact_core_and_its_description() {
    let core = stored("compact.core.gz");
    assert_nodes(&ask("histogram", &core, &[]), NODES);
    let retained = ask("retained", &core, &["--root", "chain"]);
    assert_eq!(
        [&retained["objects"][0]["address"], &retained["objects"][0]["retained"]],
        [&json!(CHAIN), &json!(NODES.1)]
    );
    let verified = ask("verify", &core, &[]);
    assert_eq!([&verified["findings"], &verified["complete"]], [&json!([]), &json!(true)]);
    let stacks = run(["backtrace", &core]).ok();
    assert!(stacks.contains("__stdio_read (generational)"), "{stacks}");
}

#[test]
fn a_saved_histogram_and_a_baseline() {
    let vm = generational().start(&["--nursery", "16384", "chain = list(600)"]);
    for earlier in ["histogram.json", "compact.core.gz"] {
        assert_nodes(&ask("compare", &vm.arg(), &[&stored(earlier)]), NODES);
    }

    let baseline: Value = fs::read_to_string(stored("baseline.json")).unwrap().parse().unwrap();
    let now = run(["native", "summary", &vm.arg(), "--json"]).json();
    let diff = run(["native", "diff", &vm.arg(), &stored("baseline.json"), "--json"]).json();
    for member in ["/threads", "/malloc/inUse", "/malloc/blocks"] {
        let [before, now, diff] =
            [&baseline["snapshot"], &now, &diff].map(|it| it.pointer(member).unwrap().as_i64().unwrap());
        assert_eq!(diff, now - before, "{member}");
    }
}
