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

/// Waits for a subject that is [`dumpable`] in `folder` to crash, and gives the kernel's core.
pub(crate) fn core_in(mut subject: Subject, folder: &Path) -> PathBuf {
    let pid = subject.pid();
    crate::eventually("the core", || (!subject.is_running()).then_some(()));
    assert!(subject.finish().0.core_dumped(), "no core was written: see `ulimit -Hc`");
    let core = [folder.join("core"), folder.join(format!("core.{pid}"))].into_iter().find(|path| path.exists());
    core.expect("these tests need kernel.core_pattern to be `core`")
}

impl Subject {
    /// Has gdb write a core into `folder`. The subject runs on.
    pub fn gcore(&self, folder: &Path) -> PathBuf {
        output_of(Command::new("gcore").arg("-o").arg(folder.join("gcore")).arg(self.arg()));
        folder.join(format!("gcore.{}", self.pid()))
    }

    /// Aborts a subject that is [`dumpable`] in `folder`, and gives the kernel's core.
    pub fn kernel_core(self, folder: &Path) -> PathBuf {
        self.signal(Signal::SIGABRT);
        core_in(self, folder)
    }

    /// Waits for a subject that is [`dumpable`] in `folder` to crash by itself, and gives the kernel's core.
    pub fn crashed(self, folder: &Path) -> PathBuf {
        core_in(self, folder)
    }

    /// The resident set, in bytes.
    pub fn rss(&self) -> u64 {
        let statm = fs::read_to_string(format!("/proc/{}/statm", self.pid())).unwrap();
        statm.split(' ').nth(1).unwrap().parse::<u64>().unwrap() * 4096
    }
}
