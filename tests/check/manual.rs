//! The dune project of `docs/ocaml.md`, as a reader runs it.

use std::path::Path;
use std::{env, fs};

use tospace_testkit::{Run, binary, ocaml, repo, tempdir, tospace};

fn copy_to(project: &Path) {
    for name in ["dune", "dune-project", "pairs.ml", "pairs_stubs.c"] {
        fs::copy(repo("test-vms/ocaml/pairs").join(name), project.join(name)).unwrap();
    }
}

/// `tospace check -- dune test`.
fn check(project: &Path, flags: &[&str]) -> Run {
    let ocamlopt = ocaml::tool("4.13", "ocamlopt");
    let mut command = tospace(["check", "--", "dune", "test", "--root", "."]);
    command.envs(ocamlopt.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let path = ocamlopt.get_envs().find(|(name, _)| *name == "PATH").unwrap().1.unwrap();
    let path = [binary().parent().unwrap().to_owned()].into_iter().chain(env::split_paths(path));
    Run::of(command.env("PATH", env::join_paths(path).unwrap()).args(flags).current_dir(project))
}

#[test]
fn dune_test_fails_until_the_stub_is_mended() {
    let (project, manual) = (tempdir().unwrap(), fs::read_to_string(repo("docs/ocaml.md")).unwrap());
    copy_to(project.path());
    let failed = check(project.path(), &[]);
    let said = "a value that was not registered when its call at pairs_stubs.c:6 collected";
    assert!(failed.status == Some(1) && failed.stderr.contains(said) && manual.contains(said), "{failed:#?}");

    let stubs = project.path().join("pairs_stubs.c");
    let mended = fs::read_to_string(&stubs).unwrap().replace("    value pair", "    CAMLparam1(text);\n    value pair");
    fs::write(stubs, mended.replace("return pair;", "CAMLreturn(pair);")).unwrap();
    let passed = check(project.path(), &[]);
    let is_listed = passed.stderr.contains("probed 1 stub: pairs_tagged (") && !passed.stderr.contains("never called");
    assert!(passed.status == Some(0) && is_listed && passed.stderr.contains("no damage found"), "{passed:#?}");

    // dune remembers that the test has passed.
    let idle = check(project.path(), &[]);
    assert!(idle.status == Some(2) && idle.stderr.contains("only with --force"), "{idle:#?}");
    assert_eq!(check(project.path(), &["--force"]).status, Some(0));
}

#[test]
fn a_check_that_dune_runs_works_under_another() {
    let project = tempdir().unwrap();
    copy_to(project.path());
    let rules = project.path().join("dune");
    fs::write(&rules, fs::read_to_string(&rules).unwrap().replace("(run ", "(run tospace check -- ")).unwrap();
    let failed = check(project.path(), &[]);
    assert!(failed.status == Some(2) && failed.stderr.contains("unregistered-value: pairs_tagged"), "{failed:#?}");
}
