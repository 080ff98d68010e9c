//! Handing each child of a launched program to a tracer of its own.
//!
//! ptrace ties a tracee to one thread, so the child is detached, and seized again by another. In between it sleeps in
//! pause(2) with every signal blocked. Unlike SIGSTOP, that does not show to its parent, and it changes no memory,
//! which the child of a vfork shares.

use std::path::Path;
use std::process::{self, Child};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::code::ProcMem;
use super::ptrace::{self, Request};
use super::seccomp::Seccomp;
use super::{Result, Tracer};
use crate::arch::{Context, SYSCALL};
use crate::process::Status;
use crate::{Address, Memory, Process, ProcessError, ThreadId};

/// A process that tospace may change at will, and that ends if tospace does.
pub(super) enum Launched {
    Spawned(Child),
    /// A descendant of a spawned one.
    Forked,
}

/// What becomes of a new child.
pub enum ForkHandler {
    /// It runs untraced.
    Release,
    /// This is given it, or why it cannot be followed. The parent stays stopped until that returns.
    Follow(Box<dyn FnMut(Forked)>),
}

type Forked = std::result::Result<Fork, &'static str>;

/// A new process that waits for its tracer. It is killed if this is dropped, since it would wait for ever.
pub struct Fork {
    /// `None` once it has a tracer.
    main: Option<ThreadId>,
    context: Context,
    mask: u64,
    /// Whether it runs in its parent's memory until its exec.
    pub shares_memory: bool,
}

impl Fork {
    /// Traces the process from the calling thread. It is paused where its fork returns, and counts as launched.
    pub fn adopt(mut self) -> Result<Tracer> {
        let main = self.main.expect("only this method takes the id");
        let mut tracer = Process::open(main.0).and_then(Tracer::attach)?;
        tracer.child = Some(Launched::Forked);
        tracer.seccomp.inherit();
        tracer.pause()?;
        tracer.set_context(main, self.context)?;
        ptrace::set_blocked_signals(main, self.mask).map_err(ProcessError::system("set a thread's signal mask"))?;
        self.main = None;
        Ok(tracer)
    }
}

impl Drop for Fork {
    fn drop(&mut self) {
        if let Some(main) = self.main {
            let _ = kill(Pid::from_raw(main.0 as i32), Signal::SIGKILL);
        }
    }
}

impl Tracer {
    /// Keeps every thread of a paused, launched program traced, through any exec, and gives its children to `handler`.
    /// With none, threads are traced only where a trap needs it, and children are not, as at first.
    pub fn follow_children(&mut self, handler: Option<ForkHandler>) {
        self.on_fork = handler;
    }

    /// Detaches from a new process at its first stop, and gives it to the handler if there is one.
    pub(super) fn hand_over(&mut self, child: ThreadId) {
        let fork = matches!(self.on_fork, Some(ForkHandler::Follow(_))).then(|| self.put_to_sleep(child));
        let _ = Request::Detach.send(child, 0);
        if let Some((ForkHandler::Follow(handler), fork)) = self.on_fork.as_mut().zip(fork) {
            handler(fork);
        }
    }

    fn put_to_sleep(&self, child: ThreadId) -> Forked {
        const ENDED: &str = "it was killed as it began";
        let context = ptrace::context(child).map_err(|_| ENDED)?;
        let call = context.pc() - SYSCALL.len() as u64;
        if self.process.bytes(call, SYSCALL.len()).is_ok_and(|code| code != SYSCALL) {
            return Err("it is not an x86-64 program");
        } else if self.seccomp(child, &[libc::SYS_pause]) != Seccomp::Allows {
            return Err("it has a seccomp filter");
        } else if ProcMem::open(Path::new(&format!("/proc/{child}"))).is_err() {
            return Err("it may not be traced");
        } else if !is_our_descendant(child) {
            return Err("one of its ancestors had ended");
        }
        let flags = match context.syscall_number() as libc::c_long {
            libc::SYS_fork => 0,
            libc::SYS_clone => context.syscall_arguments()[0],
            libc::SYS_clone3 => self.process.u64(Address(context.syscall_arguments()[0])).unwrap_or(u64::MAX),
            _ => libc::CLONE_VM as u64,
        };
        let mask = ptrace::blocked_signals(child).map_err(|_| ENDED)?;
        let asleep = context.entering(call, context.registers().sp()).with_syscall(libc::SYS_pause, [0; 6]);
        ptrace::set_blocked_signals(child, u64::MAX).and(ptrace::set_context(child, &asleep)).map_err(|_| ENDED)?;
        Ok(Fork { main: Some(child), context, mask, shares_memory: flags & libc::CLONE_VM as u64 != 0 })
    }
}

/// Yama lets only an ancestor seize a process.
fn is_our_descendant(child: ThreadId) -> bool {
    let parent = |&id: &u32| Status::of(id).ok().map(|status| status.number("PPid")).filter(|&parent| parent != 0);
    std::iter::successors(Some(child.0), parent).any(|id| id == process::id())
}
