//! The test VMs. Each executable has its description beside it, so tospace needs no flag.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::build::files_beside;
use crate::{Subject, built, output_of, repo, unhex};

/// A built VM. Its statements are in `test-vms/NAME/README.md`.
pub struct Vm {
    pub executable: PathBuf,
    pub description: PathBuf,
}

impl Vm {
    fn build(name: &str, mut sources: Vec<PathBuf>, flags: &[&str], compile: impl FnOnce(&Path) -> Command) -> Self {
        let file_name = format!("{name}.tospace.toml");
        let description = repo("test-vms").join(name).join(&file_name);
        sources.push(description.clone());
        let folder = built(&sources, (name, flags), |out| {
            output_of(compile(&out.join(name)).args(flags));
            fs::copy(&description, out.join(&file_name)).unwrap();
        });
        Self { executable: folder.join(name), description: folder.join(file_name) }
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(&self.executable);
        command.args(args);
        command
    }

    /// Starts it, and waits until it is ready for statements.
    pub fn start(&self, args: &[&str]) -> Subject {
        Subject::ready(&mut self.command(args))
    }
}

/// The interpreter with a Cheney collector, in Rust.
pub fn semispace() -> Vm {
    let (main, args) = (repo("test-vms/semispace/src/main.rs"), repo("test-vms/semispace/rustc.args"));
    Vm::build("semispace", files_beside(&main, "rs").chain([args.clone()]).collect(), &[], |out| {
        let mut rustc = Command::new("rustc");
        rustc.arg(format!("@{}", args.display())).arg(&main).arg("-o").arg(out);
        rustc
    })
}

/// The interpreter with a nursery and an old space, in C.
pub fn generational() -> Vm {
    generational_with(&[])
}

/// The same, compiled with further flags.
pub fn generational_with(flags: &[&str]) -> Vm {
    let header = repo("test-vms/generational/vm.h");
    Vm::build("generational", files_beside(&header, "c").chain([header.clone()]).collect(), flags, |out| {
        let mut cc = Command::new("cc");
        cc.args(["-g", "-O2", "-Wall", "-Wextra", "-Werror", "-o"]).arg(out).args(files_beside(&header, "c"));
        cc
    })
}

/// The heap whose cells have no header, in C. Its commands are at the top of `lisp.c`.
pub fn lisp() -> Vm {
    lisp_with(&[])
}

/// The same, compiled with further flags.
pub fn lisp_with(flags: &[&str]) -> Vm {
    let source = repo("test-vms/lisp/lisp.c");
    Vm::build("lisp", vec![source.clone()], flags, |out| {
        let mut cc = Command::new("cc");
        cc.args(["-g", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"]).arg(out).arg(&source);
        cc
    })
}

/// A Scheme program on CHICKEN, whose collector is not ours. Its orders are at the top of `shop.scm`. No description
/// lies beside it, since tospace has its own.
pub fn chicken() -> Vm {
    chicken_with(&[])
}

/// The same, with the runtime in the executable.
pub fn chicken_static() -> Vm {
    chicken_with(&["-static"])
}

fn chicken_with(flags: &[&str]) -> Vm {
    let source = repo("test-vms/chicken/shop.scm");
    let folder = built(std::slice::from_ref(&source), ("csc", flags), |out| {
        // It passes the output's path to a shell unquoted.
        output_of(Command::new("csc").args(flags).args(["-O2", "-o", "chicken"]).arg(&source).current_dir(out));
    });
    let description = repo("crates/runtimes/described/bundled/chicken.tospace.toml");
    Vm { executable: folder.join("chicken"), description }
}

impl Subject {
    /// Has a VM run statements that print nothing.
    #[track_caller]
    pub fn run(&mut self, statements: &str) {
        assert_eq!(self.ask(statements), "ok", "{statements}");
    }

    /// The address of an expression's object, as the VM itself prints it.
    #[track_caller]
    pub fn address_of(&mut self, expression: &str) -> u64 {
        unhex(&self.ask(&format!("address({expression})")))
    }

    /// The addresses in the slots of an expression's object, with 0 for nil.
    #[track_caller]
    pub fn addresses_in(&mut self, expression: &str) -> Vec<u64> {
        self.ask(&format!("addresses({expression})")).split(' ').map(unhex).collect()
    }
}
