//! Building the programs of `test-vms/ocaml`.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use crate::{built, output_of, repo, runtime};

pub const VERSIONS: [&str; 3] = ["4.13", "4.14", "5.3"];

/// `ocamlopt.opt`, `ocamlc` and so on, with the environment that conda's builds need.
pub fn tool(version: &str, name: &str) -> Command {
    let prefix = runtime(&format!("ocaml-{version}"));
    let mut command = Command::new(prefix.join("bin").join(name));
    let path = env::var_os("PATH").unwrap_or_default();
    command.env("PATH", env::join_paths([prefix.join("bin")].into_iter().chain(env::split_paths(&path))).unwrap());
    command.env("OCAMLLIB", prefix.join("lib/ocaml")).env("OCAML_PREFIX", &prefix).env("CONDA_PREFIX", &prefix);
    command
}

/// Links OCaml and C files of `test-vms/ocaml`, with warnings denied, and gives the executable. The last file names it.
/// `flags` go to `ocamlopt` before the files.
pub fn build(version: &str, files: &[&str], flags: &[&str]) -> PathBuf {
    let sources: Vec<_> = files.iter().map(|file| repo("test-vms/ocaml").join(file)).collect();
    let names: Vec<_> = sources.iter().map(|source| source.file_name().unwrap()).collect();
    let program = sources.last().unwrap().file_stem().unwrap();
    let compile = |out: &std::path::Path| {
        for (source, name) in sources.iter().zip(&names) {
            fs::copy(source, out.join(name)).unwrap();
        }
        let mut ocamlopt = tool(version, "ocamlopt.opt");
        ocamlopt.current_dir(out).args(["-g", "-warn-error", "+a", "-ccopt", "-g -Wall -Wextra -Werror"]);
        if version.starts_with('5') {
            ocamlopt.args(["-I", "+unix", "-I", "+str", "-I", "+dynlink"]);
        }
        output_of(ocamlopt.args(["-I", "+threads"]).args(flags).args(&names).arg("-o").arg(program));
    };
    built(&sources, (version, files, flags), compile).join(program)
}

/// Links a file of `test-vms/ocaml/bindings` with libraries of the system's own OCaml.
pub fn with_packages(file: &str, packages: &str) -> PathBuf {
    let source = repo("test-vms/ocaml/bindings").join(file);
    let program = source.file_stem().unwrap();
    let compile = |out: &std::path::Path| {
        fs::copy(&source, out.join(file)).unwrap();
        let mut ocamlfind = Command::new("ocamlfind");
        ocamlfind.current_dir(out).args([
            "ocamlopt",
            "-g",
            "-warn-error",
            "+a",
            "-thread",
            "-linkpkg",
            "-package",
            packages,
        ]);
        output_of(ocamlfind.args([file, "-o"]).arg(program));
    };
    built(std::slice::from_ref(&source), packages, compile).join(program)
}

/// The subject whose orders are in `shop.ml`.
pub fn shop(version: &str) -> PathBuf {
    let parallel = format!("{}/parallel.ml", &version[..1]);
    build(version, &["shop_stubs.c", &parallel, "shop.ml"], &["unix.cmxa", "threads.cmxa"])
}
