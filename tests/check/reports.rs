//! What a run says besides its findings: stubs, suppressions, SARIF, and a program that fails.

use std::fs;
use std::process::Command;

use tospace_testkit::{Value, items, json, ocaml, repo, run, tempdir};

use crate::Checked;
use crate::stubs::build;

fn stubs(file: &str, names: &str) -> Command {
    let mut command = Command::new(build("4.13", file, "-O2"));
    command.args([names, "3"]);
    command
}

#[test]
fn a_clean_run_lists_the_stubs_that_were_probed_and_those_never_called() {
    let checked = Checked::of(&stubs("sound.c", "pair,set_quickly"), &[]);
    let source = fs::read_to_string(repo("test-vms/ocaml/stubs.ml")).unwrap();
    let mut declared: Vec<_> = source.split('"').filter(|word| word.starts_with("stub_")).collect();
    declared.sort_unstable();
    let is_called = |name: &&str| ["stub_pair", "stub_set_quickly"].contains(name);
    let calls = |name: &&str| if is_called(name) { 3 } else { 0 };
    let expected =
        declared.iter().map(|it| json!({ "name": it, "calls": calls(it), "probed": calls(it), "shipped": false }));
    let own = items(&checked.result["stubs"]).iter().filter(|stub| stub["shipped"] == false);
    assert_eq!(Vec::from_iter(own.cloned()), Vec::from_iter(expected));

    declared.retain(|name| !is_called(name));
    let lines = format!(
        "probed 2 stubs: stub_pair (3 calls), stub_set_quickly (3 calls)\nnever called {} stubs: {}\n",
        declared.len(),
        declared.join(", ")
    );
    assert!(checked.run.stderr.contains(&lines), "{}", checked.run.stderr);
    checked.clean();
}

#[test]
fn suppressed_findings_do_not_fail_a_run_and_are_marked_in_sarif() {
    let (folder, program) = (tempdir().unwrap(), stubs("buggy.c", "pair,copy"));
    let [known, sarif] = ["known.txt", "found.sarif"].map(|name| folder.path().join(name).display().to_string());
    let flags = ["--suppressions", &known, "--sarif", &sarif];
    fs::write(&known, "\u{feff}# Theirs.\r\nUnregistered-Value: stub_p*\r\n\r\nstub_gone\r\n").unwrap();
    let checked = Checked::of(&program, &flags);
    assert_eq!(checked.each("function"), ["stub_copy"]);
    assert_eq!(checked.result["unusedSuppressions"], json!(["stub_gone"]));

    let log: Value = serde_json::from_slice(&fs::read(&sarif).unwrap()).unwrap();
    let source = fs::read_to_string(repo("test-vms/ocaml/buggy.c")).unwrap();
    let summary = |result: &Value| {
        let place = &result["locations"][0]["physicalLocation"];
        assert!(place["artifactLocation"]["uri"].as_str().unwrap().ends_with("/buggy.c"), "{place}");
        let line = source.lines().nth(place["region"]["startLine"].as_u64().unwrap() as usize - 1).unwrap();
        json!([result["ruleId"], line.split_once("/* ").unwrap().1, result["suppressions"][0]["kind"]])
    };
    let expected = json!([
        ["stale-pointer", "copy: stale-pointer */", null],
        ["unregistered-value", "pair: unregistered-value */", "external"],
    ]);
    assert_eq!(items(&log["runs"][0]["results"]).iter().map(summary).collect::<Value>(), expected);

    // The line that a finding offers suppresses it.
    fs::write(&known, format!("stub_pair\n{}", checked.finding()["suppression"].as_str().unwrap())).unwrap();
    let passed = Checked::of(&program, &[&flags[..], &["--fail-fast"]].concat());
    assert!(passed.run.stderr.contains("suppressed 2 findings"), "{passed:#?}");
    assert!(passed.clean().ends_with("3 calls\n"));

    fs::write(&known, "\nunregistered: stub_pair").unwrap();
    let refused = run(["check", "--suppressions", &known, "--", "echo", "ran"]);
    assert!(
        refused.status == Some(2) && refused.stdout.is_empty() && refused.stderr.contains("known.txt:2: "),
        "{refused:#?}"
    );
}

#[test]
fn a_program_that_exits_with_an_error_fails_the_run() {
    let checked = Checked::of(&stubs("sound.c", "pair,unknown"), &[]);
    assert_eq!(json!([checked.run.status, checked.result["findings"]]), json!([2, []]));
    assert!(checked.run.stderr.contains("the program exited with status 2, which no finding explains"), "{checked:#?}");
}

#[test]
fn a_crash_gets_its_backtrace_in_a_child_too() {
    let source = fs::read_to_string(repo("test-vms/ocaml/stubs.ml")).unwrap();
    let line = source.lines().position(|line| line.contains(r#""crash""#)).unwrap() + 1;
    for (version, place) in ocaml::VERSIONS.into_iter().zip(["here", "fork", "here"]) {
        let checked = Checked::of(Command::new(build(version, "sound.c", "-O2")).args(["crash", "1", place]), &[]);
        let [crash] = items(&checked.result["crashes"]) else { panic!("{checked:#?}") };
        let frame = &crash["backtrace"]["frames"][0];
        // The integer 0 is the word 1.
        let seen = json!([checked.run.status, crash["signal"], crash["address"], frame["function"], frame["line"]]);
        assert_eq!(seen, json!([2, nix::libc::SIGSEGV, "0x1", "Stubs.call", line]), "{checked:#?}");
        assert!(checked.run.stderr.contains("#0  Stubs.call at "), "{checked:#?}");
    }
}
