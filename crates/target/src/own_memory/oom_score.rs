//! Makes tospace, and not the target, the first choice of the kernel's OOM killer.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::OnceLock;

use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;

const PATH: &str = "/proc/self/oom_score_adj";

static INHERITED: OnceLock<Vec<u8>> = OnceLock::new();

/// Any process may raise its score, and lower it again to where it was. Without `/proc` there is nothing to do.
pub fn raise_oom_score() {
    if let Ok(inherited) = fs::read(PATH) {
        INHERITED.get_or_init(|| inherited);
        let _ = fs::write(PATH, "1000");
    }
}

/// Gives a program the score that tospace itself was started with.
pub fn restore_oom_score(command: &mut Command) {
    let Some(inherited) = INHERITED.get() else { return };
    let restore = move || {
        nix::unistd::write(open(PATH, OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::empty())?, inherited)?;
        Ok(())
    };
    // SAFETY: it makes three system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(restore) };
}
