//! What `check` does with no probes: on the test VMs with their bugs switched on, and on a JVM.

use tospace_testkit::vms::{Vm, generational, semispace};
use tospace_testkit::{Server, java, json, run};

use crate::Checked;

/// The first finding's kind, culprit, and holder or field.
fn verdict(vm: &Vm, statements: &str) -> [String; 3] {
    let checked = Checked::of(&vm.command(&[statements]), &["--fail-fast"]);
    let finding = checked.finding();
    assert!(finding["remedy"].is_string() && !checked.run.stdout.contains("ready"), "{checked:#?}");
    assert!(checked.result["exit"].is_null(), "{checked:#?}");
    let place = [&finding["field"], &finding["holderType"]].into_iter().find_map(|it| it.as_str());
    [finding["kind"].as_str().unwrap(), finding["culprit"].as_str().unwrap(), place.unwrap_or("")].map(str::to_owned)
}

#[test]
fn every_collection_of_a_sound_vm_is_verified() {
    for vm in [semispace(), generational()] {
        let checked = Checked::of(&vm.command(&["v = nodes(1000); gc(); garbage(600000); gc(); collections()"]), &[]);
        let (collections, complete) = (checked.result["collections"].to_string(), checked.result["complete"].clone());
        assert_eq!((checked.clean().lines().next(), complete), (Some(collections.as_str()), json!(true)));
    }
}

#[test]
fn the_collector_is_blamed_for_what_a_collection_leaves() {
    for vm in [semispace(), generational()] {
        let [_, culprit, field] = verdict(&vm, r#"gc(); bug("field-not-scanned"); p = pair(nil, "lost"); gc(); gc()"#);
        assert_eq!([culprit, field], ["collector", "tail"]);
        let [kind, culprit, root] = verdict(&vm, r#"bug("forgotten-root"); cache(pair(1, 2)); gc()"#);
        assert_eq!([kind, culprit], ["bad-root", "collector"]);
        assert!(root.to_lowercase().contains("cache"), "{root}");
    }
}

#[test]
fn the_program_is_blamed_for_what_a_collection_finds() {
    for vm in [semispace(), generational()] {
        for statements in [
            r#"bug("overrun"); v = vector(2); p = pair(1, 2); v[2] = 0"#,
            r#"bug("wrong-size"); t = "some longer text"; u = pair(1, 2)"#,
        ] {
            let [kind, culprit, _] = verdict(&vm, &format!("gc(); {statements}; gc()"));
            assert!(
                ["bad-header", "bad-size"].contains(&&*kind) && culprit == "program",
                "{statements}: {kind}, {culprit}"
            );
        }
    }
    let statements = r#"p = pair(1, 2); minor(); bug("missing-barrier"); p.head = "young"; minor()"#;
    assert_eq!(verdict(&generational(), statements), ["missing-barrier", "program", "head"]);
}

#[test]
fn a_vm_goes_on_after_damage_and_each_place_is_named_once() {
    let statements = r#"bug("forgotten-root"); cache(pair(1, 2)); gc(); gc(); bug("field-not-scanned");
        p = pair(nil, "lost"); q = pair(nil, "too"); gc(); gc()"#;
    let checked = Checked::of(&semispace().command(&[&statements.replace('\n', "")]), &[]);
    assert_eq!(checked.each("field"), ["CACHE", "tail"]);
    assert!(checked.run.stdout.contains("ready") && checked.result["exit"]["status"] == 0, "{checked:#?}");
}

#[test]
fn a_jvm_is_verified_around_each_collection() {
    for collector in ["-XX:+UseSerialGC", "-XX:+UseParallelGC", "-XX:+UseG1GC"] {
        let checked = Checked::of(&java(21, &["-Xmx24m", "-Xmn4m", "-Xlog:gc", collector], "Litter"), &[]);
        let (collections, complete) = (checked.result["collections"].clone(), checked.result["complete"].clone());
        assert_eq!(
            (json!(checked.clean().matches(" Pause ").count()), json!(true)),
            (collections, complete),
            "{collector}"
        );
    }
}

#[test]
fn a_program_with_no_known_runtime_is_refused() {
    let refused = run(["check", "--", "true"]);
    assert!(refused.status == Some(2) && refused.stderr.contains("true has no runtime"), "{refused:#?}");
}

#[test]
fn a_check_is_cancelled_and_leaves_the_sessions_target_alone() {
    let (vm, mut subject) = (semispace(), semispace().start(&[]));
    let mut server = Server::attached(subject.pid());
    let id = server.send("check.run", json!({ "program": vm.executable, "args": ["gc(1000000000)"] }));
    server.notification("$/progress");
    server.write_frame(&json!({ "jsonrpc": "2.0", "method": "$/cancelRequest", "params": { "id": id } }).to_string());
    assert_eq!(server.response().unwrap_err().kind, "cancelled");
    subject.run("gc()");
    assert_eq!(server.call("heap.state", json!({}))["gcCompleted"], 1);
}
