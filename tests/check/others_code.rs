//! No false alarm, and no change of result, on code that is not ours.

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
