//! The programs that build a project and run its tests, and are written for a runtime themselves.

/// Their stubs and collections would hide whether a run has checked any program of the project.
pub enum BuildTool {
    /// It runs other programs. `advice` says why it may have run none of the project's.
    Driver {
        advice: &'static str,
    },
    Compiler,
}

#[rustfmt::skip]
const COMPILERS: [&str; 10] = [
    "menhir", "ocamlc", "ocamldep", "ocamlfind", "ocamllex", "ocamlmklib", "ocamlobjinfo", "ocamlopt", "ocamlbuild", "odoc",
];

impl BuildTool {
    /// By the file name of its executable.
    pub fn named(name: &str) -> Option<Self> {
        match name.strip_suffix(".opt").or(name.strip_suffix(".byte")).unwrap_or(name) {
            "dune" => Some(Self::Driver { advice: "dune runs a test that has passed again only with --force" }),
            stem => COMPILERS.contains(&stem).then_some(Self::Compiler),
        }
    }
}
