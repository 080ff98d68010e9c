//! OCaml programs under `tospace check`, and under valgrind's memcheck.

use std::fs;
use std::process::Command;

use tospace_testkit::bench::{beside, time, wall};
use tospace_testkit::{binary, ocaml, runtime, tempdir};

const GOAL: f64 = 10.0;

/// `program`, run by a tool.
fn under(mut tool: Command, program: &Command) -> Command {
    tool.arg(program.get_program()).args(program.get_args());
    tool.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
    tool.current_dir(program.get_current_dir().unwrap());
    tool
}

fn row(work: &str, program: &mut Command) {
    let (mut check, mut valgrind) = (Command::new(binary()), Command::new("valgrind"));
    check.args(["check", "--"]);
    valgrind.args(["--tool=memcheck", "--quiet"]);
    let (ours, theirs) = (wall(5, &mut under(check, program)), wall(1, &mut under(valgrind, program)));
    beside(&format!("`check` on {work} ({} alone)", time(wall(3, program))), ours, "memcheck", theirs, GOAL);
}

pub fn run() {
    let folder = tempdir().unwrap();
    for version in ["4.13", "5.3"] {
        for file in ["list.ml", "camlinternalFormat.ml"] {
            let source = runtime(&format!("ocaml-{version}")).join("lib/ocaml").join(file);
            fs::copy(source, folder.path().join("input.ml")).unwrap();
            let mut compiler = ocaml::tool(version, "ocamlopt.opt");
            compiler.current_dir(&folder).args(["-w", "-a", "-c", "input.ml"]);
            row(&format!("`ocamlopt.opt` {version} compiling `{file}`"), &mut compiler);
        }
        let mut stubs = Command::new(ocaml::build(version, &["sound.c", "stubs.ml"], &["unix.cmxa", "-ccopt", "-O2"]));
        row(&format!("200,000 calls of a stub, OCaml {version}"), stubs.current_dir(&folder).args(["pair", "200000"]));
        let mut libraries = Command::new(ocaml::build(version, &["libraries.ml"], &["unix.cmxa", "str.cmxa"]));
        libraries.current_dir(&folder).args(["2000", "."]);
        row(&format!("2,000 rounds of `Unix` and `Str`, OCaml {version}"), &mut libraries);
    }
}
