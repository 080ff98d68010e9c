//! A snapshot gives what the paused process gave, after that has been resumed, changed and killed.

use tospace_testkit::*;

use crate::runtimes::answers;

fn all_answers(server: &mut Server, type_name: &str, pid: u32) -> Vec<(&'static str, Value)> {
    let (mut all, folder) = (answers(server, type_name), tempdir().unwrap());
    let object = server.call("heap.find", json!({ "type": type_name }))["addresses"][0].take();
    let (core, copy) = (folder.path().join("core"), json!({ "address": object, "length": 16 }));
    assert_eq!(server.call("heap.dump", json!({ "path": core }))["complete"], true);
    assert_eq!(server.call("heap.compare", json!({ "path": core }))["types"], json!([]));
    // A runtime that has no class loaders or collections refuses in the same way both times.
    for method in ["heap.leaks", "heap.waste", "heap.loaders", "target.threads"] {
        all.push((
            method,
            server.try_call(method, json!({})).unwrap_or_else(|error| json!({ "refused": error.message })),
        ));
    }
    all.push(("object.evaluate", server.call("object.evaluate", json!({ "expression": object }))));
    all.push(("memory.read", server.call("memory.read", copy)));
    all.push(("target.backtrace", server.call("target.backtrace", json!({ "thread": pid }))));
    all.iter_mut().for_each(|(_, answer)| {
        answer.as_object_mut().unwrap().retain(|name, _| name != "pausedMs" && name != "capture")
    });
    all
}

fn outlives(mut subject: Subject, type_name: &str, change: &str) {
    let (pid, mut server) = (subject.pid(), Server::attached(subject.pid()));
    server.call("target.pause", json!({ "betweenCollections": true }));
    let paused = all_answers(&mut server, type_name, pid);
    server.call("target.snapshot", json!({}));
    assert_eq!(server.refused("target.resume", json!({})).kind, "not-live");
    server.call("target.releaseSnapshot", json!({}));
    server.call("target.resume", json!({}));

    server.call("target.snapshot", json!({}));
    assert_eq!(traced_threads(pid), 0);
    subject.ask(change);
    drop(subject);
    server.notification("target.exited");
    for ((method, answer), (_, expected)) in all_answers(&mut server, type_name, pid).iter().zip(&paused) {
        let (answer, expected) = (format!("{answer:#}"), format!("{expected:#}"));
        let difference = answer.lines().zip(expected.lines()).find(|(ours, theirs)| ours != theirs);
        assert!(answer == expected, "{method}: {difference:?}");
    }
    server.call("target.releaseSnapshot", json!({}));
    assert_eq!(server.refused("heap.state", json!({})).kind, "target-exited");
}

#[test]
fn a_jvm() {
    // With no compiler, an idle JVM stays as it is.
    outlives(Subject::ready(&mut java(21, &["-XX:+UseSerialGC", "-Xint", "-Xmx32m"], "Shop")), "Shop$Order", "full");
}

#[test]
fn a_described_vm() {
    outlives(vms::semispace().start(&["v = nodes(300)"]), "Node", "v = nil; gc(2)");
}

#[test]
fn an_ocaml_program() {
    let mut shop = Subject::ready(&mut std::process::Command::new(ocaml::shop("5.3")));
    shop.ask("make");
    outlives(shop, "block tag 7 size 4", "compact");
}

#[test]
fn a_report_on_a_vm_that_never_stops_collecting_is_of_one_moment() {
    let (vm, folder) = (vms::semispace().start(&["--heap", "256K", "v = nodes(300)", "churn(1)"]), tempdir().unwrap());
    let path = folder.path().join("page.html");
    run(["report", &vm.arg(), path.to_str().unwrap()]).ok();
    let page = std::fs::read_to_string(path).unwrap();
    let data: Value = serde_json::Deserializer::from_str(&page[page.find("{\"title\"").unwrap()..])
        .into_iter()
        .next()
        .unwrap()
        .unwrap();
    let counts = ["state", "histogram", "leaks", "retained", "verified"].map(|part| data[part]["gc"].as_u64().unwrap());
    assert_eq!(counts, [counts[0]; 5]);
    let objects: u64 = items(&data["histogram"]["types"]).iter().map(|row| row["count"].as_u64().unwrap()).sum();
    assert_eq!(data["verified"]["objects"], objects);
}
