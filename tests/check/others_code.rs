//! On code that is not ours: its known bugs, no false alarm, and no change of result.

use std::fs;
use std::process::Command;

use tospace_testkit::{ocaml, output_of, rounds, runtime, tempdir};

use crate::Checked;

#[test]
fn unix_and_str() {
    for version in ocaml::VERSIONS {
        let (program, folder) =
            (ocaml::build(version, &["libraries.ml"], &["unix.cmxa", "str.cmxa"]), tempdir().unwrap());
        let mut command = Command::new(program);
        command.arg(rounds(6, 3000).to_string()).arg(folder.path());
        assert_eq!(Checked::of(&command, &[]).clean(), output_of(&mut command), "{version}");
        let mut command = Command::new(command.get_program());
        command.arg(rounds(1, 20).to_string()).arg(folder.path());
        assert_eq!(Checked::of(&command, &["--every-call"]).clean(), output_of(&mut command), "{version}");
    }
}

#[test]
fn the_compiler() {
    for version in ocaml::VERSIONS {
        let folder = tempdir().unwrap();
        fs::copy(runtime(&format!("ocaml-{version}")).join("lib/ocaml/list.ml"), folder.path().join("lists.ml"))
            .unwrap();
        let mut command = ocaml::tool(version, "ocamlopt.opt");
        command.current_dir(&folder).args(["-w", "-a", "-c", "lists.ml"]);
        let object = || fs::read(folder.path().join("lists.o")).unwrap();
        Checked::of(&command, &[]).clean();
        let checked = object();
        output_of(&mut command);
        assert!(checked == object(), "{version}");
    }
}

#[test]
fn the_sqlite3_and_ssl_bindings_give_their_findings_in_one_run() {
    let checked = Checked::of(&Command::new(ocaml::with_packages("flawed.ml", "sqlite3,ssl")), &[]);
    let stubs =
        ["caml_sqlite3_create_function", "ocaml_ssl_ctx_load_verify_locations", "ocaml_ssl_ctx_set_cipher_list"];
    assert_eq!(checked.each("function"), stubs, "{}", checked.run.stderr);
    assert_eq!(checked.each("kind"), ["stale-pointer", "stale-pointer", "unregistered-value"]);
    assert!(checked.run.stdout == "41\n42\n43\n" && checked.result["exit"]["status"] == 0, "{checked:#?}");
}

#[test]
fn zarith_ctypes_cryptokit_lwt_pcre_and_zip_give_none() {
    let program = ocaml::with_packages("sound.ml", "zarith,ctypes.foreign,cryptokit,lwt.unix,pcre,zip");
    let (mut command, folder) = (Command::new(program), tempdir().unwrap());
    let checked = Checked::of(command.arg(rounds(2, 200).to_string()).arg(folder.path()), &[]);
    for stub in
        ["ml_z_powm", "ctypes_call", "caml_sha256_update", "lwt_unix_stat_job", "pcre_exec_stub", "camlzip_deflate"]
    {
        assert!(checked.probed(stub) > 0, "{stub}");
    }
    assert_eq!(checked.clean(), output_of(&mut command));
}
