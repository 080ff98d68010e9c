//! The classic leaks, live and in the core of a process that they have killed.

use std::process::Stdio;

use tospace_testkit::*;

use crate::shop::*;

/// The one suspect, which must have most of the payloads.
fn suspect(target: &str) -> Value {
    let mut leaks = run(["leaks", target, "--json"]).json();
    assert_eq!(leaks["complete"], true, "{}", leaks["gaps"]);
    assert_eq!(items(&leaks["suspects"]).len(), 1, "{leaks}");
    let suspect = leaks["suspects"][0].take();
    let payloads = items(&suspect["contents"]).iter().find(|row| row["type"] == "Payload");
    assert!(payloads.is_some_and(|row| row["count"].as_u64() > Some(1400)), "{suspect}");
    suspect
}

matrix!(a_program_with_no_leak_has_no_suspect: node_20 "20", node_24 "24");
fn a_program_with_no_leak_has_no_suspect(build: &str) {
    let subject = Subject::ready(node(build, &[], "leaks.cjs").args(["map", "10"]));
    assert_eq!(run(["leaks", &subject.arg(), "--json"]).json()["suspects"], json!([]));
}

#[test]
fn each_is_put_down_to_its_variable() {
    for (build, leak, holder, culprit) in [
        ("20", "map", "leaks.cjs → sessions", "Map"),
        ("22", "listeners", "leaks.cjs → bus", "onUpdate (leaks.cjs:"),
        ("24", "timers", "node:internal/timers → timerList", "poll (leaks.cjs:"),
        ("26", "closure", "function describe (leaks.cjs:", "captured previous, reached from module leaks.cjs → latest"),
        ("conda-24", "promises", "leaks.cjs → never", "Payload"),
    ] {
        let subject = Subject::ready(node(build, &[], "leaks.cjs").args([leak, "1500"]));
        let suspect = suspect(&subject.arg());
        assert!(suspect["holder"].as_str().unwrap().starts_with(holder), "{leak}: {suspect}");
        assert!(suspect.to_string().contains(culprit), "{leak}: {suspect}");
    }
}

matrix!(a_property_of_the_global_object_is_a_variable);
fn a_property_of_the_global_object_is_a_variable(build: &str) {
    let subject = Subject::ready(node(build, &[], "leaks.cjs").args(["global", "1500"]));
    assert_eq!(suspect(&subject.arg())["holder"], "globalThis → requests");
    assert_eq!(run(["show", "--json", &subject.arg(), "requests"]).json()["length"], 1500);
}

#[test]
fn a_string_that_is_appended_to_is_one_suspect_with_its_pieces_counted() {
    let subject = Subject::ready(node("22", &[], "leaks.cjs").args(["log", "100000"]));
    let first = run(["leaks", &subject.arg(), "--json"]).json()["suspects"][0].take();
    assert!(first["summary"].as_str().unwrap().ends_with("linked from leaks.cjs → log"), "{first}");
    assert!(first["items"]["count"].as_u64() >= Some(99_999), "{first}");
}

matrix!(the_core_of_an_abort_for_want_of_memory_names_the_leak);
fn the_core_of_an_abort_for_want_of_memory_names_the_leak(build: &str) {
    // The abort could catch a sweeper thread as it clears the mark bits of a page, which would be a gap.
    let flags = ["--max-old-space-size=20", "--no-concurrent-sweeping"];
    let (folder, mut command) = (tempdir().unwrap(), node(build, &flags, "leaks.cjs"));
    let subject = Subject::spawn(dumpable(command.arg("map"), folder.path()).stderr(Stdio::null()));
    let core = subject.crashed(folder.path());
    assert_eq!(suspect(core.to_str().unwrap())["holder"], "leaks.cjs → sessions");
}

matrix!(an_es_modules_variables_have_their_names: node_20 "20", node_22 "22", node_26 "26");
fn an_es_modules_variables_have_their_names(build: &str) {
    let subject = Subject::ready(&mut node(build, &[], "exports.mjs"));
    let leaks = run(["leaks", &subject.arg(), "--json"]).json();
    let holders = Vec::from_iter(items(&leaks["suspects"]).iter().map(|it| &it["holder"]));
    assert_eq!(holders, ["exports.mjs → cache", "exports.mjs → hidden"], "{leaks}");
    let mut server = Server::attached(subject.pid());
    let sum =
        server.call("object.evaluate", json!({ "expression": "cache.size + hidden.length + cache[7].data.length" }));
    assert_eq!(sum["value"]["value"], 1500 + 1000 + 500, "{sum}");
}
