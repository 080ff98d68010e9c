//! Taking cores of subjects.

use std::fs;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use nix::sys::signal::Signal;

use crate::{Subject, output_of};

/// `command`, run in `folder` and allowed to leave a core there.
pub fn dumpable(command: &Command, folder: &Path) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", r#"ulimit -c unlimited && exec "$@""#, "sh"]).arg(command.get_program()).args(command.get_args());
    shell.current_dir(folder);
    shell
}

impl Subject {
    /// Has gdb write a core into `folder`. The subject runs on.
    pub fn gcore(&self, folder: &Path) -> PathBuf {
        output_of(Command::new("gcore").arg("-o").arg(folder.join("gcore")).arg(self.arg()));
        folder.join(format!("gcore.{}", self.pid()))
    }

    /// Aborts a subject that is [`dumpable`] in `folder`, and gives the kernel's core.
    pub fn kernel_core(mut self, folder: &Path) -> PathBuf {
        let pid = self.pid();
        self.signal(Signal::SIGABRT);
        crate::eventually("the core", || (!self.is_running()).then_some(()));
        assert!(self.finish().0.core_dumped(), "no core was written: see `ulimit -Hc`");
        let core = [folder.join("core"), folder.join(format!("core.{pid}"))].into_iter().find(|path| path.exists());
        core.expect("these tests need kernel.core_pattern to be `core`")
    }

    /// The resident set, in bytes.
    pub fn rss(&self) -> u64 {
        let statm = fs::read_to_string(format!("/proc/{}/statm", self.pid())).unwrap();
        statm.split(' ').nth(1).unwrap().parse::<u64>().unwrap() * 4096
    }
}
