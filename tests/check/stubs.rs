//! C stubs that break OCaml's rules, and their twins that keep them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use tospace_testkit::{ocaml, repo, run};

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
    assert_eq!(bugs.len(), 24);
    bugs
}

fn build(version: &str, stubs: &str, level: &str) -> PathBuf {
    ocaml::build(version, &[stubs, "stubs.ml"], &["unix.cmxa", "-ccopt", "-U_FORTIFY_SOURCE", "-ccopt", level])
}

fn bugs_are_named(version: &str, level: &str) {
    let program = build(version, "buggy.c", level);
    for Bug { name, kind, line } in bugs() {
        let checked = Checked::of(Command::new(&program).args([&name, "50"]), &[]);
        let finding = checked.finding();
        let named = [&finding["kind"], &finding["function"], &finding["culprit"]];
        assert_eq!(named, [&kind, &format!("stub_{name}"), "program"], "{finding:#}");
        // These kinds name the stub's first instruction, which the compiler may have taken from a later line.
        let lines = line..=line + if kind == "missing-barrier" || kind == "bad-root" { 4 } else { 0 };
        assert!(lines.contains(&(finding["line"].as_u64().unwrap() as usize)), "{finding:#}");
        assert!(finding["file"].as_str().unwrap().ends_with("buggy.c"), "{finding:#}");
        assert!(checked.run.stderr.contains(finding["remedy"].as_str().unwrap()), "{checked:#?}");
        let last_call = match name.as_str() {
            "rare" => "call 47",
            "publish" => "call 2",
            _ => "call 1",
        };
        assert_eq!(checked.run.stdout.lines().last(), Some(last_call), "{finding:#}");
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
    let refused = run(["check", "--", program.to_str().unwrap()]);
    assert!(refused.status == Some(2) && refused.stderr.contains("-runtime-variant d"), "{refused:#?}");
}
