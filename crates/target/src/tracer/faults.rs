//! For a caller that takes access to memory away from a launched program: its faults, and its system calls, for which
//! such memory is an error and no fault.

use super::ptrace::{self, signal_bit};
use super::{Event, Result, Tracer};
use crate::arch::{LONGEST_INSTRUCTION, is_load};
use crate::process::Status;
use crate::{Address, Memory, Thread, ThreadId};

impl Tracer {
    /// Makes SIGSEGV, SIGBUS, SIGILL, SIGFPE and SIGABRT in a traced thread an [`Event::Fault`].
    pub fn catch_faults(&mut self, catches: bool) {
        self.catches_faults = catches;
    }

    /// Drops the signal of the fault that a thread is held at, so that the instruction runs again.
    pub fn dismiss_fault(&mut self, thread: ThreadId) -> Result<()> {
        if let Some(stop) = self.tracee(thread)?.stop.as_mut().filter(|stop| stop.signal != 0) {
            stop.signal = 0;
            ptrace::take_stop(thread);
        }
        Ok(())
    }

    /// Whether the instruction of a thread that has faulted at `address` only reads there.
    pub fn faulted_on_load(&self, thread: &Thread, address: Address) -> bool {
        is_load(&self.process.bytes_up_to(thread.registers.pc(), LONGEST_INSTRUCTION), &thread.registers, address)
    }

    /// Whether the program has a handler for a signal.
    pub fn has_handler(&self, signal: i32) -> bool {
        Status::of(self.main_thread()).is_ok_and(|status| status.mask("SigCgt") & signal_bit(signal) != 0)
    }

    /// Changes the protection of pages through a stopped thread.
    pub fn protect(&mut self, thread: ThreadId, pages: std::ops::Range<Address>, is_accessible: bool) -> Result<()> {
        let access = if is_accessible { libc::PROT_READ | libc::PROT_WRITE } else { libc::PROT_NONE };
        let arguments = [pages.start.0, pages.end - pages.start, access as u64, 0, 0, 0];
        self.checked_syscall(thread, libc::SYS_mprotect, arguments, "change the protection of the program's heap")
            .map(drop)
    }

    /// Makes each system call of the threads that are traced now an [`Event::Syscall`]. Turn it
    /// on in a pause.
    pub fn catch_syscalls(&mut self, catches: bool) {
        self.tracees.values_mut().for_each(|tracee| tracee.stops_at_syscalls = catches);
    }

    /// In a pause: forgets the faults and system calls that are yet to be reported. Their instructions run again.
    pub fn rewind_unreported(&mut self) -> Result<()> {
        for event in std::mem::take(&mut self.events) {
            match event {
                Event::Fault { thread, signal, .. } if signal != libc::SIGABRT => self.dismiss_fault(thread.id)?,
                Event::Syscall { thread, .. } => self.postpone_syscall(thread)?,
                other => self.events.push_back(other),
            }
        }
        Ok(())
    }

    /// Takes a thread that is held at the entry of a system call back to just before it, where it can make others.
    pub fn postpone_syscall(&mut self, thread: ThreadId) -> Result<()> {
        // A seccomp filter would also judge the number -1, with which a tracer can skip a call.
        self.seccomp(thread, &[libc::SYS_getpid]).require("postpone a system call")?;
        let context = self.stop(thread)?.context;
        self.set_context(thread, context.with_syscall_number(libc::SYS_getpid))?;
        self.finish_syscall(thread)?;
        self.set_context(thread, context.before_syscall())
    }
}
