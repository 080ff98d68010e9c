//! The dune project of `docs/ocaml.md`, as a reader runs it.

use std::{env, fs};

use tospace_testkit::{Run, binary, ocaml, repo, tempdir};

#[test]
fn dune_test_fails_until_the_stub_is_mended() {
    let (project, manual) = (tempdir().unwrap(), fs::read_to_string(repo("docs/ocaml.md")).unwrap());
    for name in ["dune", "dune-project", "pairs.ml", "pairs_stubs.c"] {
        fs::copy(repo("test-vms/ocaml/pairs").join(name), project.path().join(name)).unwrap();
    }
    assert!(manual.contains(&fs::read_to_string(project.path().join("dune")).unwrap()));
    let dune_test = || {
        let ocamlopt = ocaml::tool("4.13", "ocamlopt");
        let mut dune = std::process::Command::new("dune");
        dune.envs(ocamlopt.get_envs().filter_map(|(name, value)| Some((name, value?))));
        let path = ocamlopt.get_envs().find(|(name, _)| *name == "PATH").unwrap().1.unwrap();
        let path = [binary().parent().unwrap().to_owned()].into_iter().chain(env::split_paths(path));
        Run::of(dune.env("PATH", env::join_paths(path).unwrap()).args(["test", "--root", "."]).current_dir(&project))
    };
    let failed = dune_test();
    let said = "a value that was not registered when its call at pairs_stubs.c:6 collected";
    assert!(failed.status == Some(1) && failed.stderr.contains(said) && manual.contains(said), "{failed:#?}");

    let stubs = project.path().join("pairs_stubs.c");
    let mended = fs::read_to_string(&stubs).unwrap().replace("    value pair", "    CAMLparam1(text);\n    value pair");
    fs::write(stubs, mended.replace("return pair;", "CAMLreturn(pair);")).unwrap();
    let passed = dune_test();
    assert!(passed.status == Some(0) && passed.stderr.contains("no damage found"), "{passed:#?}");
}
