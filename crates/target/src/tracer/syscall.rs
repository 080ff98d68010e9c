//! A system call made by one of the target's threads, which finds its own way back if tospace dies.

use std::io;

use super::binaries::Code;
use super::halt::interrupt;
use super::ptrace::{self, Request, signal_bit};
use super::resume::FAULTS;
use super::tracee::Errand;
use super::{Result, Tracer};
use crate::arch::stub::{self, Syscall};
use crate::process::Status;
use crate::{Address, Memory, ProcessError, Registers, Target, ThreadId};

/// The stops at system calls that signal handlers may cause before ours is reached.
const DETOURS: usize = 1000;

impl Tracer {
    /// Makes a thread that is standing still call the kernel, and gives the result, or minus the error number. The call
    /// must be one that does not block.
    ///
    /// The thread is left as it was. A fault that it was held at is dropped, so that the instruction runs again.
    pub fn syscall(&mut self, thread: ThreadId, number: libc::c_long, arguments: [u64; 6]) -> Result<i64> {
        let code = self.syscall_code(thread)?;
        let before = self.stop(thread)?.context;
        let call = Syscall::new(&before, code, number, arguments);
        // A coroutine's stack may end just below its pointer.
        let covered = self.process.bytes(call.frame_address(), call.frame.len())?;
        self.image.write(call.frame_address(), &call.frame)?;
        // Only a launched child may be left with a wrong mask.
        let mask = self.child.as_ref().and_then(|_| ptrace::blocked_signals(thread).ok());
        let set_mask = |extra| mask.map(|mask| ptrace::set_blocked_signals(thread, mask | extra));
        set_mask(!FAULTS);

        let tracee = self.tracee(thread)?;
        let kept = (tracee.passed.take(), std::mem::take(&mut tracee.hits), std::mem::replace(&mut tracee.held, true));
        if let Some(stop) = tracee.stop.as_mut().filter(|it| it.signal != 0 && signal_bit(it.signal) & FAULTS != 0) {
            stop.signal = 0;
        }
        let result = self.make(thread, &call);
        if result.is_ok() {
            self.set_context(thread, before)?;
            self.image.write(call.frame_address(), &covered)?;
        }
        set_mask(0);
        let tracee = self.tracee(thread)?;
        (tracee.passed, tracee.hits, tracee.held) = kept;
        result
    }

    fn make(&mut self, thread: ThreadId, call: &Syscall) -> Result<i64> {
        self.set_context(thread, call.context)?;
        for _ in 0..DETOURS {
            self.run_errand(thread, Errand::Syscall)?;
            if call.is_at(&self.stop(thread)?.context) {
                self.finish_syscall(thread)?;
                return Ok(self.thread(thread)?.registers.general[Registers::RESULT] as i64);
            }
        }
        Err(ProcessError::system("make a system call in the target")(io::Error::other("its signal handler goes on")))
    }

    /// Takes a thread from the entry of a system call to an interrupt just after it. From there, unlike from the call's
    /// own return, the kernel restarts what the thread was waiting in once its registers are put back.
    pub(super) fn finish_syscall(&mut self, thread: ThreadId) -> Result<()> {
        self.tracee(thread)?.stop = None;
        interrupt(thread);
        let _ = Request::Continue.send(thread, 0);
        self.serve_while(&[thread], |_, tracee| tracee.stop.is_none())
    }

    fn syscall_code(&mut self, thread: ThreadId) -> Result<Address> {
        let unable = |why| ProcessError::system("make a system call in the target")(io::Error::other(why));
        if self.stop(thread)?.by_job_control {
            return Err(ProcessError::JobStopped(thread));
        }
        if let Some(address) = self.syscall_code {
            return Ok(address);
        }
        if Status::of(thread).is_ok_and(|status| status.has_shadow_stack()) {
            return Err(unable("it uses a shadow stack"));
        }
        let code = stub::syscall_code();
        let mappings = self.process.mappings().map_err(ProcessError::system("list the target's mappings"))?;
        let length = code.len() as u64;
        let mut files = mappings.iter().rev().filter_map(|mapping| Code::of(&self.process, mapping));
        let address =
            files.find(|it| (length..4096).contains(&(it.range.end - it.end))).map(|it| it.range.end - length);
        let address = address.ok_or_else(|| unable("its code has no unused bytes"))?;
        self.image.write(address, code)?;
        Ok(*self.syscall_code.insert(address))
    }
}
