//! Why the kernel refused us a process. It only says `EPERM`, so this repeats the checks that ptrace(2) lists.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::unistd::{Uid, User, getgid, getuid};

use super::Status;
use crate::{ProcessError, ThreadId};

const CAP_SYS_PTRACE: u64 = 1 << 19;

/// The reason for an `EPERM` on a thread of process `pid`.
pub(crate) fn refusal(pid: u32, thread: ThreadId) -> ProcessError {
    let (Ok(theirs), Ok(ours)) = (Status::of(thread), Status::of("self")) else {
        return ProcessError::Exited(pid);
    };
    let missing = |why| ProcessError::MissingCapability { pid, why };
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok().and_then(|it| it.trim().parse().ok());
    let yama = |scope, remedy| ProcessError::Yama { pid, scope, remedy };
    if ours.mask("CapEff") & CAP_SYS_PTRACE == 0 {
        let differs = |field, own| theirs.numbers(field).take(3).any(|id| id != own);
        if differs("Uid", getuid().as_raw()) || differs("Gid", getgid().as_raw()) {
            if getuid().is_root() {
                return missing("it belongs to another user, and this root lacks the capability");
            }
            return ProcessError::OtherUser { pid, owner: owner(&theirs) };
        }
        if theirs.mask("CapPrm") & !ours.mask("CapPrm") != 0 {
            return missing("it has capabilities that tospace lacks");
        }
        if fs::metadata(format!("/proc/{thread}/mem")).is_ok_and(|file| file.uid() != getuid().as_raw()) {
            return missing("it changed its user or made itself undumpable");
        }
        match scope {
            Some(1) => return yama(1, "run tospace as root, let tospace launch the program, or set that to 0"),
            Some(2) => return yama(2, "run tospace as root, or set that to 0"),
            _ => {}
        }
    }
    match (scope, theirs.number("TracerPid")) {
        (Some(3), _) => yama(3, "that holds until the machine restarts, so ask a core"),
        (_, 0) => missing("a seccomp filter, a security module or a user namespace stands in the way"),
        (_, tracer) => {
            // The kernel names a thread.
            let tracer = Status::of(tracer).map_or(tracer, |status| status.number("Tgid"));
            let status = Status::of(tracer).ok();
            let name = status.as_ref().map_or("a debugger", |status| status.text("Name")).to_owned();
            ProcessError::AlreadyTraced { pid, tracer, name }
        }
    }
}

fn owner(status: &Status) -> String {
    let (uid, gid) = (status.number("Uid"), status.number("Gid"));
    let name = User::from_uid(Uid::from_raw(uid)).ok().flatten().map(|user| user.name + ", ");
    format!("{}uid {uid}, gid {gid}", name.unwrap_or_default())
}
