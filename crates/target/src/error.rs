//! Why a process cannot be read, stopped or followed.

use std::io;

use tospace_job::Interrupted;
use tospace_protocol::{Error, ErrorKind};

use crate::tracer::Seccomp;
use crate::{Address, ReadError, ThreadId};

/// A failure to reach or control a live process.
#[derive(Debug, thiserror::Error)]
pub enum ProcessError {
    #[error("there is no process {0}: check the id with ps, in the PID namespace where tospace runs")]
    NoSuchProcess(u32),
    #[error("process {0} has ended")]
    Exited(u32),
    #[error("process {0} is a kernel thread, which has no memory to inspect")]
    KernelThread(u32),
    #[error("process {0} is tospace itself, which cannot stop its own threads: give another process id")]
    OwnProcess(u32),
    #[error("process {pid} belongs to another user ({owner}): run tospace as that user and group, or as root")]
    OtherUser { pid: u32, owner: String },
    #[error(
        "process {pid} can only be inspected with CAP_SYS_PTRACE, because {why}: \
         run tospace as root with that capability (in a container, --cap-add=SYS_PTRACE)"
    )]
    MissingCapability { pid: u32, why: &'static str },
    #[error("Yama forbids inspecting process {pid}, as kernel.yama.ptrace_scope is {scope}: {remedy}")]
    Yama { pid: u32, scope: u32, remedy: &'static str },
    #[error("process {pid} is already traced by {name} (process {tracer}): detach that first, or ask a core")]
    AlreadyTraced { pid: u32, tracer: u32, name: String },
    #[error(
        "thread {thread} ({name}) did not stop, so the other threads were released: it waits in the kernel, \
         as in vfork or on a slow disk. Try again when it has moved on"
    )]
    ThreadStuck { thread: ThreadId, name: String },
    #[error("the target has no thread {0} that is stopped")]
    NoSuchThread(ThreadId),
    #[error("thread {0} cannot run, because the process is stopped: send it SIGCONT first")]
    JobStopped(ThreadId),
    #[error("{0}")]
    TrapsUnavailable(String),
    #[error(
        "cannot stop at {address} without perf_event_open, because {why}: \
         allow that call (kernel.perf_event_paranoid 2; in a container, CAP_PERFMON), or let tospace launch the program"
    )]
    NoStub { address: Address, why: &'static str },
    #[error("cannot run code in the process, as {0}")]
    CannotCall(&'static str),
    #[error("cannot {action}, because {}", .answer.reason())]
    Seccomp { action: &'static str, answer: Seccomp },
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
    #[error("another userfaultfd is registered with the target's memory")]
    TrackedByAnother,
    #[error("no debug register is left for {0}: a thread has four, so remove a watchpoint")]
    TooManyTraps(Address),
    #[error("cannot watch {length} bytes at {address}: the length must be 1, 2, 4 or 8, and divide the address")]
    BadWatch { address: Address, length: u8 },
    #[error("cannot write the target's memory at {0}")]
    Unwritable(Address),
    #[error(transparent)]
    Unreadable(#[from] ReadError),
    #[error("cannot run {program}: {source}")]
    Launch { program: String, source: io::Error },
    #[error("cannot {action}: {source}")]
    System { action: &'static str, source: io::Error },
}

impl ProcessError {
    /// For `map_err` on a system call. `action` completes "cannot …".
    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::System { action, source: source.into() }
    }
}

impl From<ProcessError> for Error {
    fn from(error: ProcessError) -> Self {
        use ProcessError::*;
        let kind = match error {
            NoSuchProcess(_) => ErrorKind::NoSuchProcess,
            Exited(_) => ErrorKind::TargetExited,
            OwnProcess(_) | BadWatch { .. } => ErrorKind::InvalidParams,
            OtherUser { .. } => ErrorKind::OtherUser,
            MissingCapability { .. } => ErrorKind::MissingCapability,
            Yama { .. } => ErrorKind::PtraceRestricted,
            AlreadyTraced { .. } => ErrorKind::AlreadyTraced,
            ThreadStuck { .. } | JobStopped(_) => ErrorKind::ThreadStuck,
            NoSuchThread(_) => ErrorKind::NoSuchThread,
            KernelThread(_) | TrapsUnavailable(_) | NoStub { .. } | CannotCall(_) => ErrorKind::Unsupported,
            Seccomp { .. } | TrackedByAnother => ErrorKind::Unsupported,
            Interrupted(why) => return why.into(),
            TooManyTraps(_) => ErrorKind::LimitExceeded,
            Unwritable(_) | Unreadable(_) => ErrorKind::Unreadable,
            Launch { .. } => ErrorKind::LaunchFailed,
            System { .. } => ErrorKind::Io,
        };
        Self::new(kind, error)
    }
}
