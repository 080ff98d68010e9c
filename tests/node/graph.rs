//! Paths, retained sizes and damage.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;

use tospace_testkit::*;

use crate::shop::*;
use crate::snapshots::oracle;

matrix!(paths_and_retained_sizes_follow_the_program: node_22 "22", node_26 "26");
fn paths_and_retained_sizes_follow_the_program(build: &str) {
    let mut shop = Shop::start(build, &[], 300);
    shop.tell("attach, full");
    let receipt = field(&shop.sample("closure"), "captured buffer")["value"].clone();
    let why = shop.server.call("heap.pathToRoot", json!({ "address": receipt }));
    assert_eq!(why["complete"], true, "{why}");
    assert_eq!(why["expression"], r#"module shop.cjs → sessions["abc"].onClose → captured buffer"#);
    let named = run(["find", &shop.subject.arg(), "--root", r#"sessions["abc"].onClose"#, "--json"]).json();
    assert_eq!(named["addresses"], json!([shop.subject.ask("sample closure")]));
    let captured = run(["show", &shop.subject.arg(), r#"sessions["abc"].onClose.buffer"#, "--json"]).json();
    assert_eq!(captured["type"], "Receipt");
    let name = field(&shop.sample("customer"), "late")["value"].clone();
    let why = shop.server.call("heap.pathToRoot", json!({ "address": name }));
    assert_eq!(why["expression"], "module shop.cjs → samples.customer.late");

    // The attachment points back to its key, which only the program's array keeps alive.
    let attachment = shop.server.call("heap.find", json!({ "type": "Attachment" }))["addresses"][0].clone();
    assert!(shop.server.call("heap.pathToRoot", json!({ "address": attachment }))["root"].is_object());
    shop.tell("detach");
    assert_eq!(shop.server.call("heap.pathToRoot", json!({ "type": "Attachment" }))["root"], Value::Null);
    shop.tell("full");
    assert_eq!(shop.count("Attachment"), 0);
}

matrix!(retained_sizes_agree_with_another_tool: node_20 "20", node_26 "26");
fn retained_sizes_agree_with_another_tool(build: &str) {
    let (mut shop, folder) = (Shop::start(build, &[], 300), tempdir().unwrap());
    let snapshot = folder.path().join("own.heapsnapshot");
    shop.tell(&format!("chain 400, snapshot {}", snapshot.display()));
    let ours = shop.server.call("heap.retained", json!({ "type": "Chain" }));
    assert_eq!(ours["objects"][0]["retained"], oracle(&snapshot, &["Chain"])["retained"], "{ours}");

    let own = snapshot.to_str().unwrap();
    let read = run(["retained", own, "--type", "Chain", "--json"]).json();
    assert_eq!(read["objects"][0]["retained"], ours["objects"][0]["retained"]);
    assert_eq!(counts(&run(["histogram", own, "--json"]).json())["Order"].0, 301);
    assert!(run(["why", own, "--type", "Chain"]).ok().contains(".chain"));

    let exported = folder.path().join("exported.heapsnapshot");
    let dumped = run(["dump", &shop.subject.arg(), exported.to_str().unwrap(), "--json"]).json();
    assert_eq!((&dumped["format"], &dumped["complete"]), (&json!("heapsnapshot"), &json!(true)));
    let read = oracle(&exported, &["Chain"]);
    assert_eq!((&read["retained"], &read["counts"]["Order"][0]), (&ours["objects"][0]["retained"], &json!(301)));
    let by_memlab = output_of(node("22", &[], "memlab.cjs").arg(&exported).arg("Chain"));
    assert_eq!(by_memlab.trim(), read["retained"].to_string());
    let has_text = || std::fs::read_to_string(&exported).unwrap().contains("Zoë ☃");
    assert!(has_text());
    run(["dump", &shop.subject.arg(), exported.to_str().unwrap(), "--redact"]).ok();
    assert!(!has_text());
}

#[test]
fn waste_is_put_down_to_its_variable_and_a_report_has_it() {
    let (mut shop, folder) = (Shop::start("22", &[], 1), tempdir().unwrap());
    shop.tell("repeat 5000, full");
    let waste = shop.call("heap.waste")["items"][0].take();
    assert_eq!([&waste["kind"], &waste["count"]], [&json!("duplicate-strings"), &json!(4999)], "{waste}");
    assert_eq!([&waste["holder"], &waste["example"]], ["shop.cjs → keys", "\"the same text\""]);
    let page = folder.path().join("report.html");
    run(["report", &shop.subject.arg(), page.to_str().unwrap()]).ok();
    let page = std::fs::read_to_string(page).unwrap();
    assert!(page.contains("shop.cjs → keys") && !page.contains("the same text"));
}

#[test]
fn an_overwritten_property_is_found_and_named() {
    let mut shop = Shop::start("24", &[], 10);
    shop.tell("full");
    let rush = shop.sample("rush");
    let slot = address(&rush["address"]) + field(&rush, "lines")["offset"].as_u64().unwrap();
    let memory = OpenOptions::new().write(true).open(format!("/proc/{}/mem", shop.subject.pid())).unwrap();
    shop.call("target.pause");
    memory.write_all_at(&0x1001u64.to_le_bytes(), slot).unwrap();
    let verified = shop.call("heap.verify");
    let [finding] = items(&verified["findings"]) else { panic!("{verified}") };
    assert_eq!(
        [&finding["kind"], &finding["holder"], &finding["field"]],
        [&json!("wild-pointer"), &rush["address"], &json!("lines")]
    );
}
