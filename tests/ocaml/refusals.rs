//! What is not supported is refused by name.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use tospace_testkit::{Server, Subject, json, ocaml, output_of, tempdir};

/// The message with which a heap question is refused.
fn refusal(command: &mut Command) -> String {
    let (subject, mut server) = (Subject::ready(command), Server::start());
    let target = server.call("target.attach", json!({ "pid": subject.pid() }));
    assert_eq!((&target["runtime"], &target["capabilities"]["heap"]), (&json!("ocaml"), &json!(false)));
    let error = server.refused("heap.histogram", json!({}));
    assert_eq!(error.kind, "unsupported");
    error.message
}

#[test]
fn bytecode() {
    let folder = tempdir().unwrap();
    let script = folder.path().join("waits.ml");
    fs::write(&script, r#"print_endline "ready"; ignore (read_line ())"#).unwrap();
    for version in ocaml::VERSIONS {
        output_of(ocaml::tool(version, "ocamlc.opt").current_dir(&folder).args(["waits.ml", "-o", "waits"]));
        let message = refusal(ocaml::tool(version, "ocamlrun").arg(folder.path().join("waits")));
        assert!(message.contains("bytecode") && message.contains("ocamlopt"), "{message}");
    }
}

#[test]
fn a_stripped_ocaml_5_program() {
    let folder = tempdir().unwrap();
    let stripped = folder.path().join("shop");
    output_of(Command::new("strip").arg(ocaml::shop("5.3")).arg("-o").arg(&stripped));
    let message = refusal(&mut Command::new(stripped));
    assert!(message.contains("shop is an OCaml program that was stripped"), "{message}");
}

#[test]
fn another_version() {
    let (folder, mut bytes) = (tempdir().unwrap(), fs::read(ocaml::shop("4.13")).unwrap());
    let place = bytes.windows(7).position(|text| text == b"4.13.1\0").unwrap();
    bytes[place..place + 4].copy_from_slice(b"4.12");
    let other = folder.path().join("shop");
    fs::write(&other, bytes).unwrap();
    fs::set_permissions(&other, fs::Permissions::from_mode(0o755)).unwrap();
    // A copy by another process, since a file that some thread's child still has open for writing cannot be run.
    output_of(Command::new("cp").arg(&other).arg(other.with_extension("exe")));
    let message = refusal(&mut Command::new(other.with_extension("exe")));
    assert!(message.contains("OCaml 4.12.1") && message.contains("4.13, 4.14 or 5.3"), "{message}");
}
