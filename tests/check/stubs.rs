//! C stubs that break OCaml's rules, and their twins that keep them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tospace_testkit::{cc, items, ocaml, repo, run, runtime};

use crate::Checked;

/// A comment of `buggy.c`.
struct Bug {
    name: String,
    kind: String,
    line: usize,
}

fn bugs() -> Vec<Bug> {
    let marked = |(index, text): (usize, &str)| {
        let (name, kind) = text.strip_suffix(" */")?.split_once(" /* ")?.1.split_once(": ")?;
        Some(Bug { name: name.into(), kind: kind.into(), line: index + 1 })
    };
    let source = fs::read_to_string(repo("test-vms/ocaml/buggy.c")).unwrap();
    let bugs: Vec<_> = source.lines().enumerate().filter_map(marked).collect();
    assert_eq!(bugs.len(), 26);
    bugs
}

pub fn build(version: &str, stubs: &str, level: &str) -> PathBuf {
    ocaml::build(version, &[stubs, "stubs.ml"], &["unix.cmxa", "-ccopt", "-U_FORTIFY_SOURCE", "-ccopt", level])
}

/// Each of `bugs` has a finding, and there is no other.
#[track_caller]
fn assert_named(checked: &Checked, bugs: &[Bug]) {
    let mut expected: Vec<_> = bugs.iter().map(|bug| format!("stub_{}", bug.name)).collect();
    expected.sort();
    assert_eq!(checked.each("function"), expected, "{}", checked.run.stderr);
    for Bug { name, kind, line } in bugs {
        let finding =
            items(&checked.result["findings"]).iter().find(|it| it["function"] == format!("stub_{name}")).unwrap();
        assert_eq!([&finding["kind"], &finding["culprit"]], [kind, "program"], "{finding:#}");
        // These kinds name the stub's first instruction, which the compiler may have taken from a later line.
        let lines = *line..=line + if kind == "missing-barrier" || kind == "bad-root" { 4 } else { 0 };
        assert!(lines.contains(&(finding["line"].as_u64().unwrap() as usize)), "{finding:#}");
        assert!(finding["file"].as_str().unwrap().ends_with("buggy.c"), "{finding:#}");
        assert!(checked.run.stderr.contains(finding["remedy"].as_str().unwrap()), "{checked:#?}");
    }
}

/// Runs some bugs in one process, which compares every result with the right one.
#[track_caller]
fn assert_survived(command: &mut Command, bugs: &[Bug], calls: usize) {
    let names: Vec<_> = bugs.iter().map(|bug| bug.name.as_str()).collect();
    let checked = Checked::of(command.arg(names.join(",")).arg(calls.to_string()), &[]);
    assert_named(&checked, bugs);
    assert!(checked.run.stdout.ends_with(&format!("\n{calls} calls\n")), "{checked:#?}");
    assert_eq!(checked.result["exit"]["status"], 0);
}

fn only(names: &[&str]) -> Vec<Bug> {
    bugs().into_iter().filter(|bug| names.contains(&bug.name.as_str())).collect()
}

fn bugs_are_named(version: &str, level: &str) {
    let program = build(version, "buggy.c", level);
    // The first shows in call 47, and the others give a wrong result whether or not anything collects.
    let apart = ["rare", "half", "quick"];
    let together: Vec<_> = bugs().into_iter().filter(|bug| !apart.contains(&bug.name.as_str())).collect();
    assert_survived(&mut Command::new(&program), &together, 4);
    assert_survived(&mut Command::new(&program), &only(&["rare"]), 50);
    for name in &apart[1..] {
        let checked = Checked::of(Command::new(&program).args([name, "1"]), &[]);
        assert_named(&checked, &only(&[name]));
        assert_eq!(checked.result["exit"]["status"], 3, "{checked:#?}");
    }
}

fn twins_raise_nothing(version: &str, level: &str) {
    let program = build(version, "sound.c", level);
    let names: Vec<_> = bugs().into_iter().map(|bug| bug.name).collect();
    let printed = Checked::of(Command::new(&program).args([&names.join(","), "12"]), &[]).clean();
    assert!(printed.ends_with("12 calls\n"), "{printed}");
}

macro_rules! builds {
    ($($name:ident $version:literal $level:literal,)*) => {$(
        mod $name {
            #[test]
            fn bugs_are_named() {
                super::bugs_are_named($version, $level);
            }

            #[test]
            fn twins_raise_nothing() {
                super::twins_raise_nothing($version, $level);
            }
        }
    )*};
}

builds! {
    v4_13_o0 "4.13" "-O0",
    v4_13_o2 "4.13" "-O2",
    v4_14_o0 "4.14" "-O0",
    v4_14_o2 "4.14" "-O2",
    v5_3_o0 "5.3" "-O0",
    v5_3_o2 "5.3" "-O2",
}

#[test]
fn a_pointer_into_a_registered_value_is_not_called_unregistered() {
    let checked = Checked::of(Command::new(build("4.13", "buggy.c", "-O2")).args(["put,owned", "1"]), &[]);
    let [owned, put] = checked.each("message")[..] else { panic!("{checked:#?}") };
    assert!(
        put.contains("before its blocking section at buggy.c:") && put.contains("the value is registered"),
        "{put}"
    );
    assert!(owned.contains("the custom label that owns it was not registered"), "{owned}");
}

#[test]
fn the_stubs_of_a_plugin_are_probed() {
    for version in ocaml::VERSIONS {
        let mut host = Command::new(ocaml::build(
            version,
            &["host.ml"],
            &["-linkall", "-ccopt", "-rdynamic", "unix.cmxa", "dynlink.cmxa"],
        ));
        // conda's build of Dynlink needs these.
        host.envs(ocaml::tool(version, "ocamlopt").get_envs().filter_map(|(name, value)| Some((name, value?))));
        host.env(
            "PLUGIN",
            ocaml::build(version, &["buggy.c", "stubs.ml"], &["-shared", "-ccopt", "-fPIC -U_FORTIFY_SOURCE"]),
        );
        assert_survived(&mut host, &only(&["pair", "put", "set_quickly"]), 2);
    }
}

#[test]
fn the_stubs_of_a_shared_library_are_probed_noalloc_ones_too() {
    for version in ocaml::VERSIONS {
        let headers = format!("-I{}/lib/ocaml", runtime(&format!("ocaml-{version}")).display());
        let library = cc("test-vms/ocaml/buggy.c", &["-shared", "-fPIC", &headers]);
        let program = ocaml::build(version, &["stubs.ml"], &["unix.cmxa", "-cclib", library.to_str().unwrap()]);
        assert_survived(&mut Command::new(&program), &only(&["pair", "set_quickly", "owned"]), 2);
        assert_named(&Checked::of(Command::new(&program).args(["quick", "1"]), &[]), &only(&["quick"]));
    }
}

#[test]
fn a_bug_past_the_first_calls_is_found_on_every_call() {
    let mut command = Command::new(build("4.13", "buggy.c", "-O2"));
    command.args(["late", "300"]);
    assert!(Checked::of(&command, &[]).clean().ends_with("300 calls\n"));
    assert_eq!(Checked::of(&command, &["--every-call"]).finding()["function"], "stub_rare");
}

/// The minor heap fills up with quarantine several times over.
#[test]
fn every_call_of_a_sound_stub_raises_nothing() {
    for version in ocaml::VERSIONS {
        let mut command = Command::new(build(version, "sound.c", "-O2"));
        command.args(["names,put", "100"]).env("OCAMLRUNPARAM", "s=16k");
        assert!(Checked::of(&command, &["--every-call"]).clean().ends_with("100 calls\n"));
    }
}

#[test]
fn domains_and_threads_that_call_stubs_at_once_raise_nothing() {
    for version in ["4.14", "5.3"] {
        let files = ["sound.c", &format!("{}/parallel.ml", &version[..1]), "crowd.ml"];
        let program = ocaml::build(version, &files, &["unix.cmxa", "threads.cmxa"]);
        assert_eq!(Checked::of(&Command::new(program), &["--every-call"]).clean(), "all joined\n");
    }
}

#[test]
fn a_stripped_program_has_its_stub_named_with_no_line() {
    let folder = tospace_testkit::tempdir().unwrap();
    let stripped = folder.path().join("stubs");
    tospace_testkit::output_of(Command::new("strip").arg(build("4.13", "buggy.c", "-O2")).arg("-o").arg(&stripped));
    let checked = Checked::of(Command::new(stripped).args(["pair", "1"]), &[]);
    assert!(checked.finding()["function"] == "stub_pair" && checked.finding()["line"].is_null(), "{checked:#?}");
}

#[test]
fn the_debug_runtime_is_refused() {
    let program = ocaml::build("4.13", &["sound.c", "stubs.ml"], &["unix.cmxa", "-runtime-variant", "d"]);
    let refused = run(["check", "--", program.to_str().unwrap(), "pair", "1"]);
    assert!(refused.status == Some(2) && refused.stderr.contains("-runtime-variant d"), "{refused:#?}");
}
