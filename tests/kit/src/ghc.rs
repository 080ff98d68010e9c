//! Building the programs of `test-vms/ghc` with Debian's GHC.

use std::path::PathBuf;
use std::process::Command;

use crate::{built, output_of, repo};

/// Compiles a program, with warnings denied, and gives the executable.
pub fn build(name: &str, flags: &[&str]) -> PathBuf {
    let sources = [repo(&format!("test-vms/ghc/{name}.hs"))];
    let compile = |out: &std::path::Path| {
        let mut ghc = Command::new("/usr/bin/ghc");
        ghc.current_dir(out).args(["-O", "-Wall", "-Werror", "-rtsopts", "-package-env", "-", "-outputdir", "."]);
        output_of(ghc.args(flags).arg(&sources[0]).args(["-o", name]));
    };
    built(&sources, ("ghc", flags), compile).join(name)
}

/// The subject whose orders are in `Shop.hs`. A threaded one has two capabilities, and does not collect when it is idle.
pub fn shop(is_threaded: bool, rts_flags: &[&str]) -> Command {
    let (flags, own): (&[&str], &[&str]) = if is_threaded { (&["-threaded"], &["-N2", "-I0"]) } else { (&[], &[]) };
    let mut command = Command::new(build("Shop", flags));
    command.arg("+RTS").args(own).args(rts_flags);
    command
}
