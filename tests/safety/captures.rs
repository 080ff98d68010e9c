//! Questions about a large heap are answered from a copy, or counted ahead, and are still of one moment.

use std::fs;
use std::process::Command;

use tospace_testkit::vms::semispace;
use tospace_testkit::{
    Server, Subject, Value, cc, eventually, items, java, json, ocaml, rounds, run, tempdir, tospace,
};

use crate::world::{deny, under};

const COINS: u64 = 200_000;
/// An object with one `long`, and an array of them, with compressed pointers.
const COIN_BYTES: u64 = 24;
const VAULT_BYTES: u64 = 16 + COINS * (4 + COIN_BYTES);
/// A budget that is never reached. With one, a pre-copy is not given up for the rate at which the program writes.
const AMPLE_MS: u64 = 600_000;

fn bank(version: u32, collector: &str) -> Subject {
    Subject::ready(&mut java(version, &["-Xms8m", "-Xmx256m", "-Xmn8m", &format!("-XX:+Use{collector}GC")], "Bank"))
}

/// As in a container, where there is no pre-copy.
fn confined(arguments: &[&str]) -> Command {
    under(&[deny(), nix::libc::SYS_userfaultfd.to_string().into()], &tospace(arguments))
}

fn attach(subject: &Subject, is_confined: bool, max_pause_ms: u64) -> Server {
    let mut server = Server::spawn(&mut if is_confined { confined(&["serve"]) } else { tospace(["serve"]) });
    server.call("target.attach", json!({ "pid": subject.pid(), "maxPauseMs": max_pause_ms }));
    server
}

fn count(histogram: &Value, name: &str) -> Value {
    assert_eq!(histogram["complete"], true, "{histogram}");
    items(&histogram["types"]).iter().find(|row| row["type"] == name).expect(name)["count"].clone()
}

#[test]
fn every_snapshot_of_a_running_jvm_has_all_its_coins() {
    for (version, collector) in [(17, "Serial"), (21, "Parallel"), (25, "G1")] {
        let mut bank = bank(version, collector);
        for (is_confined, methods) in [(false, ["pre-copy"; 2]), (true, ["copy", "pause"])] {
            let mut server = attach(&bank, is_confined, AMPLE_MS);
            for _ in 0..rounds(1, 35) {
                let retained = server.call("heap.retained", json!({ "root": "Bank.vault" }));
                let (capture, bytes) = (&retained["capture"], retained["objects"][0]["retained"].as_u64().unwrap());
                assert!(methods.iter().any(|method| capture["method"] == *method), "{capture}");
                assert_eq!(capture["reason"].to_string().contains("seccomp"), is_confined, "{capture}");
                assert!(retained["complete"] == true && VAULT_BYTES - bytes <= 2 * COIN_BYTES, "{bytes} {capture}");
                assert_eq!(count(&server.call("heap.histogram", json!({})), "Bank$Coin"), COINS);
            }
        }
        assert_eq!(bank.ask(""), COINS.to_string());
        let descriptors = fs::read_dir(format!("/proc/{}/fd", bank.pid())).unwrap();
        assert!(
            !descriptors.flat_map(|it| fs::read_link(it?.path())).any(|it| it.ends_with("anon_inode:[userfaultfd]"))
        );
    }
}

#[test]
fn a_heap_in_shared_memory_is_copied_too() {
    let mut bank = Subject::ready(&mut java(25, &["-Xmx256m", "-XX:+UseZGC"], "Bank"));
    let mut server = attach(&bank, false, AMPLE_MS);
    for _ in 0..rounds(1, 50) {
        let histogram = server.call("heap.histogram", json!({}));
        assert_eq!(
            (&histogram["capture"]["method"], count(&histogram, "Bank$Coin")),
            (&json!("pre-copy"), json!(COINS))
        );
    }
    assert_eq!(bank.ask(""), COINS.to_string());
}

#[test]
fn a_histogram_that_is_counted_ahead_equals_one_from_a_pause() {
    for (version, collector) in [(25, "Serial"), (17, "Parallel"), (21, "G1")] {
        let mut command =
            java(version, &["-Xms256m", "-Xmx256m", "-Xint", &format!("-XX:+Use{collector}GC")], "Shapes");
        let mut shapes = Subject::ready(command.args(["wide", "2200000"]));
        shapes.ask("full");
        let mut server = attach(&shapes, true, AMPLE_MS);
        let ahead = server.call("heap.histogram", json!({}));
        assert_eq!(
            (&ahead["capture"]["method"], count(&ahead, "Shapes$Link")),
            (&json!("count-ahead"), json!(2_200_000))
        );
        server.call("target.pause", json!({}));
        assert_eq!(server.call("heap.histogram", json!({}))["types"], ahead["types"]);
    }
}

#[test]
fn dumps_of_a_copy_hold_the_whole_heap() {
    let (bank, folder) = (bank(21, "G1"), tempdir().unwrap());
    for (is_confined, method) in [(false, "pre-copy"), (true, "copy")] {
        let (mut server, core) = (attach(&bank, is_confined, AMPLE_MS), folder.path().join("core"));
        for (format, path) in [("core", &core), ("hprof", &folder.path().join("hprof"))] {
            let dumped = server.call("heap.dump", json!({ "path": path, "format": format }));
            assert_eq!((&dumped["capture"]["method"], &dumped["complete"]), (&json!(method), &json!(true)), "{dumped}");
        }
        let core = core.to_str().unwrap();
        assert_eq!(count(&run(["histogram", core, "--json"]).json(), "Bank$Coin"), COINS);
        let retained = run(["retained", core, "--root", "Bank.vault", "--json"]).json();
        assert!(VAULT_BYTES - retained["objects"][0]["retained"].as_u64().unwrap() <= 2 * COIN_BYTES);
        assert!(run(["backtrace", core]).ok().contains("Bank.swap"));
    }
}

#[test]
fn other_runtimes_give_from_a_pre_copy_what_they_give_in_a_pause() {
    let large = ocaml::build("5.3", &["large.ml"], &[]);
    let subjects =
        [Subject::ready(Command::new(large).arg("600000")), semispace().start(&["--heap", "64M", "l = list(700000)"])];
    for subject in subjects {
        let mut server = attach(&subject, false, AMPLE_MS);
        let mut copied = server.call("heap.retained", json!({ "limit": 3 }));
        assert_eq!((&copied["capture"]["method"], &copied["complete"]), (&json!("pre-copy"), &json!(true)), "{copied}");
        server.call("target.pause", json!({}));
        let paused = server.call("heap.retained", json!({ "limit": 3 }));
        assert_eq!(
            [copied["objects"].take(), copied["reachable"].take()],
            [paused["objects"].clone(), paused["reachable"].clone()]
        );
    }
}

#[test]
fn a_small_heap_keeps_the_plain_pause() {
    let vm = semispace().start(&["l = list(1000)"]);
    assert_eq!(run(["retained", &vm.arg(), "--json"]).json()["capture"], json!({ "method": "pause" }));
}

#[test]
fn work_that_cannot_fit_the_pause_budget_is_refused_before_it_is_begun() {
    let mut vm = semispace().start(&["--heap", "128M", "l = list(3000000)"]);
    let refusal = |arguments: &[&str], budget| {
        let output = confined(&[arguments, &[&vm.arg(), "--max-pause", budget]].concat()).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(2) && message.contains("--max-pause"), "{message}");
        message
    };
    refusal(&["why", "--type", "Node"], "1ms");
    // On a busy machine, even the pause that finds the heap may overrun.
    eventually("the refusal", || refusal(&["histogram"], "10ms").contains("was not begun").then_some(()));
    assert_eq!(vm.ask("l.next.id"), "1");
}

#[test]
fn a_program_that_writes_faster_than_it_is_copied_gets_no_pre_copy() {
    let mut subject = Subject::ready(&mut Command::new(cc("test-vms/safety/rewriter.c", &[])));
    let mut server = Server::attached(subject.pid());
    // It is fast only while it has a processor.
    eventually("the choice", || {
        let capture = server.call("target.snapshot", json!({}))["capture"].take();
        (capture["method"] == "copy" && capture["reason"].to_string().contains("writes faster")).then_some(())
    });
    assert_eq!(subject.ask(""), "whole");
}

#[test]
fn with_no_room_for_the_graph_the_program_is_not_held_for_it() {
    let mut command = java(25, &["-Xms256m", "-Xmx256m", "-XX:+UseSerialGC"], "Shapes");
    let shapes = Subject::ready(command.args(["wide", "4000000"]));
    let mut server = Server::spawn(tospace(["serve", "--max-memory", "48M"]).env("TMPDIR", "/dev/shm"));
    server.call("target.attach", json!({ "pid": shapes.pid() }));
    let error = server.refused("heap.retained", json!({}));
    assert!(error.kind == "limit-exceeded" && error.message.contains("graph of 4"), "{error:?}");
    assert_eq!(count(&server.call("heap.histogram", json!({})), "Shapes$Link"), 4_000_000);
}

#[test]
fn free_space_of_the_heap_is_not_copied() {
    const MB: u64 = 1 << 20;
    let mut command = java(21, &["-Xms640m", "-Xmx640m", "-XX:+AlwaysPreTouch", "-XX:+UseG1GC"], "Shapes");
    let mut shapes = Subject::ready(command.args(["wide", "700000"]));
    shapes.ask("full");
    for (is_confined, method) in [(false, "pre-copy"), (true, "copy")] {
        let mut server = attach(&shapes, is_confined, AMPLE_MS);
        let retained = server.call("heap.retained", json!({ "root": "Shapes.root" }));
        assert_eq!((&retained["capture"]["method"], &retained["complete"]), (&json!(method), &json!(true)));
        assert_eq!(retained["objects"][0]["retained"], 16 + 700_000 * (4 + 24));
        let status = fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")).unwrap();
        assert!(peak.trim().parse::<u64>().unwrap() << 10 < 400 * MB, "{peak}");
    }
    let smaps = fs::read_to_string(format!("/proc/{}/smaps", shapes.pid())).unwrap();
    assert!(!smaps.lines().any(|line| line.starts_with("VmFlags:") && line.contains(" uw")));
}
