//! A system call made by one of the target's threads, which gets back by itself if tospace dies.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use libc::c_long;
use nix::errno::Errno;

use super::ptrace::{self, Request, signal_bit};
use super::resume::FAULTS;
use super::seccomp::Seccomp;
use super::stopping::interrupt;
use super::tracee::ResumeMode;
use super::{Result, Tracer};
use crate::arch::Context;
use crate::arch::trampoline::Trampoline;
use crate::{Address, Memory, ProcessError, ThreadId};

/// The stops at system calls that signal handlers may cause before ours is reached.
const MAX_FOREIGN_STOPS: usize = 1000;
const ACTION: &str = "make a system call in the target";

/// Is shown the result of a call that opens a descriptor, which the thread then closes.
type BeforeClose<'a> = &'a mut dyn FnMut(&Tracer, i64);

impl Tracer {
    /// Makes a stopped thread call the kernel, and gives the result, or minus the error number. The call must be one
    /// that does not block. It is refused unless the thread's seccomp filters are known to allow it.
    ///
    /// The thread is left as it was, and its stack is not touched. A fault that it was held at is dropped, so that the
    /// instruction runs again.
    pub fn syscall(&mut self, thread: ThreadId, number: c_long, arguments: [u64; 6]) -> Result<i64> {
        self.inject(thread, number, arguments, None)
    }

    /// The same, with a failure of the call as an error. `action` completes "cannot …".
    pub(super) fn checked_syscall(
        &mut self,
        thread: ThreadId,
        number: c_long,
        arguments: [u64; 6],
        action: &'static str,
    ) -> Result<u64> {
        checked(self.syscall(thread, number, arguments)?).map_err(ProcessError::system(action))
    }

    /// Has a stopped thread open a descriptor, and takes it over. The target's own is closed even if tospace dies.
    pub fn take_descriptor(
        &mut self,
        thread: ThreadId,
        number: c_long,
        arguments: [u64; 6],
    ) -> Result<io::Result<OwnedFd>> {
        let mut taken = Err(Errno::ESRCH);
        let mut duplicate = |tracer: &Self, result| {
            // SAFETY: the call takes no pointer. The descriptor is new, so nothing else owns it.
            taken = checked(result).and_then(|theirs| unsafe {
                let ours = libc::syscall(libc::SYS_pidfd_getfd, tracer.process.pidfd().as_raw_fd(), theirs, 0);
                Errno::result(ours).map(|ours| OwnedFd::from_raw_fd(ours as i32))
            });
        };
        self.inject(thread, number, arguments, Some(&mut duplicate))?;
        Ok(taken.map_err(io::Error::from))
    }

    fn inject(
        &mut self,
        thread: ThreadId,
        number: c_long,
        arguments: [u64; 6],
        close: Option<BeforeClose>,
    ) -> Result<i64> {
        if self.stop(thread)?.by_job_control {
            return Err(ProcessError::JobStopped(thread));
        }
        self.abort_rseq(thread)?;
        let stop = self.stop(thread)?;
        let filters = self.filters(thread);
        filters.judge(number, arguments.map(Some)).require(ACTION)?;
        let mut trampoline = Trampoline::default();
        trampoline.syscall();
        let call_end = trampoline.position();
        if close.is_some() {
            filters.judge(libc::SYS_close, [None; 6]).require(ACTION)?;
            trampoline.close_result();
        }
        let close_end = trampoline.position();
        // A handler that ran now would not interrupt the wait that the thread is in, so signals are blocked meanwhile.
        // One that is already being delivered would go to the back of its queue.
        let is_fault = stop.signal != 0 && signal_bit(stop.signal) & FAULTS != 0;
        let can_block = || stop.signal == 0 && filters.judge(libc::SYS_rt_sigprocmask, [None; 6]) == Seccomp::Allows;
        let mask = (self.child.is_some() || can_block()).then(|| ptrace::blocked_signals(thread).ok()).flatten();
        mask.into_iter().for_each(|mask| trampoline.set_signal_mask(mask));
        let installed = self.install_trampoline(&trampoline.finish(&stop.context, thread))?;
        let (start, sp) = (installed.address, stop.context.registers().sp());

        self.set_context(thread, stop.context.entering(start, sp).with_syscall(number, arguments))?;
        let set_mask = |extra| mask.map(|mask| ptrace::set_blocked_signals(thread, mask | extra));
        set_mask(!FAULTS);
        let tracee = self.tracee(thread)?;
        let kept = (tracee.passed.take(), std::mem::take(&mut tracee.hits), std::mem::replace(&mut tracee.held, true));
        if let Some(stop) = tracee.stop.as_mut().filter(|_| is_fault) {
            stop.signal = 0;
        }
        let result = self.run_syscall(thread, start + call_end, sp).and_then(|result| {
            if let Some(before_close) = close {
                before_close(self, result);
                self.run_syscall(thread, start + close_end, sp)?;
            }
            set_mask(0);
            self.set_context(thread, stop.context)?;
            self.remove_trampoline(installed).map(|()| result)
        });
        let tracee = self.tracee(thread)?;
        (tracee.passed, tracee.hits, tracee.held) = kept;
        result
    }

    /// The kernel aborts a restartable sequence in which a thread was stopped only if the thread goes on from there.
    fn abort_rseq(&mut self, thread: ThreadId) -> Result<()> {
        let mut context = self.stop(thread)?.context;
        // `rseq_cs` of `struct rseq`, and the last three words of `struct rseq_cs`.
        let section = ptrace::rseq_area(thread).and_then(|area| self.process.pointer(area + 8).ok());
        let words =
            section.filter(|&section| section != Address::NULL).and_then(|it| self.process.words(it + 8, 3).ok());
        match words.as_deref() {
            Some(&[start, length, abort]) if context.pc() - Address(start) < length => {
                context.set_pc(Address(abort));
                self.set_context(thread, context)
            }
            _ => Ok(()),
        }
    }

    /// Runs a thread through the system call that returns to `pc`, past any that a signal handler makes.
    fn run_syscall(&mut self, thread: ThreadId, pc: Address, sp: Address) -> Result<i64> {
        for _ in 0..MAX_FOREIGN_STOPS {
            self.run_until_stop(thread, ResumeMode::Syscall)?;
            let now = self.stop(thread)?.context;
            if now.is_in_syscall() && (now.pc(), now.registers().sp()) == (pc, sp) {
                self.finish_syscall(thread)?;
                return Ok(self.stop(thread)?.context.result());
            }
        }
        Err(ProcessError::CannotCall("a signal handler of the thread does not return"))
    }

    /// Takes a thread from the entry of a system call to an interrupt just after it. From there, unlike from the call's
    /// own return, the kernel restarts what the thread was waiting in once its registers are put back.
    pub(super) fn finish_syscall(&mut self, thread: ThreadId) -> Result<()> {
        self.tracee(thread)?.stop = None;
        interrupt(thread);
        let _ = Request::Continue.send(thread, 0);
        self.wait_while(&[thread], |_, tracee| tracee.stop.is_none())
    }

    /// Changes a stopped thread's registers and signal mask as one step: if tospace dies in between, a trampoline
    /// does the rest. `own_sp` is on the thread's own stack, where a handler may run.
    pub(super) fn set_context_and_mask(
        &mut self,
        thread: ThreadId,
        next: Context,
        mask: u64,
        own_sp: Address,
    ) -> Result<()> {
        let mut trampoline = Trampoline::default();
        trampoline.set_signal_mask(mask);
        let installed = self.install_trampoline(&trampoline.finish(&next, thread))?;
        self.set_context(thread, next.entering(installed.address, own_sp))?;
        ptrace::set_blocked_signals(thread, mask).map_err(ProcessError::system("set a thread's signal mask"))?;
        self.set_context(thread, next)?;
        self.remove_trampoline(installed)
    }
}

fn checked(result: i64) -> nix::Result<u64> {
    u64::try_from(result).map_err(|_| Errno::from_raw(result.wrapping_neg() as i32))
}
