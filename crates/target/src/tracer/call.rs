//! Making a stopped thread call a function, in a way that survives the death of tospace.
//!
//! The function runs on a stack that is mapped for it, and returns into two signal frames there: the first calls a
//! routine that puts `errno` back, and the second restores everything else. Once one change of registers has committed
//! the call, the thread needs no tracer. A tracer that is still there restores the thread itself, which also keeps the
//! timeout of a system call that it was in, and unmaps the stack.

use libc::{MAP_ANONYMOUS, MAP_NORESERVE, MAP_PRIVATE, MAP_STACK, PROT_NONE, PROT_READ, PROT_WRITE};

use super::ptrace;
use super::resume::FAULTS;
use super::{Result, Tracer};
use crate::arch::signal_frame::{self, LARGEST_VECTOR_STATE, VECTOR_STATE};
use crate::process::Status;
use crate::{Address, Memory, PAGE, ProcessError, ThreadId};

/// The stack of a call, with its guard page. glibc takes up to 64 KB by `alloca` in one function.
const STACK_BYTES: u64 = 512 << 10;
/// What a call asks of the kernel once its stack is mapped, apart from what the function does.
const SYSCALLS: [i64; 4] = [libc::SYS_munmap, libc::SYS_rt_sigprocmask, libc::SYS_rt_sigreturn, libc::SYS_gettid];
const ACTION: &str = "call a function in the target";

/// What a call needs from the target's C library.
#[derive(Clone, Copy, Debug)]
pub struct CallStubs {
    signal_return: Address,
    /// `wmemcpy`, which is as wide as `errno`, and unlike `memcpy` is at its symbol.
    copy: Address,
    errno_offset: i64,
}

impl CallStubs {
    /// `text` is the library's code, and where that is loaded.
    pub fn find(
        memory: &dyn Memory,
        text: (Address, &[u8]),
        errno_location: Address,
        wmemcpy: Address,
    ) -> Option<Self> {
        let offset = errno_location.offset(signal_frame::find_errno_offset(&memory.bytes(errno_location, 32).ok()?)?);
        let errno_offset = Some(memory.u64(offset).ok()? as i64).filter(|offset| (-1 << 30..0).contains(offset))?;
        Some(Self { signal_return: text.0 + signal_frame::find_signal_return(text.1)?, copy: wmemcpy, errno_offset })
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Argument<'a> {
    Number(u64),
    /// Passed as the address of a C string.
    Text(&'a str),
}

impl Tracer {
    /// Whether every thread is kept stopped.
    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// The number of the system call in which a stopped thread was asleep, if it was.
    pub fn sleeping_in(&self, thread: ThreadId) -> Option<u64> {
        self.tracees.get(&thread)?.stop?.context.sleeping_in()
    }

    /// Whether a stopped thread has nothing waiting for it that a call would disturb.
    pub fn can_call(&self, thread: ThreadId) -> bool {
        self.can_run(thread) && self.tracees.get(&thread).and_then(|it| it.stop).is_some_and(|stop| stop.signal == 0)
    }

    /// Makes a held or paused thread call a function, and leaves it as it was. Signals wait meanwhile.
    ///
    /// The caller vouches that the function may run at the place where the thread is stopped, and make its
    /// system calls. The function's own result is lost, so this gives the result of each system call that it made.
    pub fn call(
        &mut self,
        thread: ThreadId,
        stubs: &CallStubs,
        function: Address,
        given: &[Argument],
    ) -> Result<Vec<i64>> {
        if Status::of(thread).is_ok_and(|status| status.has_shadow_stack()) {
            return Err(ProcessError::CannotCall("its threads have shadow stacks"));
        }
        self.require_syscalls(thread, &SYSCALLS, ACTION)?;
        let (access, flags) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK | MAP_NORESERVE);
        let map = [0, STACK_BYTES, access as u64, flags as u64, u64::MAX, 0];
        let stack = self.checked_syscall(thread, libc::SYS_mmap, map, "map a stack in the target")?;
        let before = self.thread(thread)?;
        let results = self
            .checked_syscall(thread, libc::SYS_mprotect, [stack, PAGE, PROT_NONE as u64, 0, 0, 0], ACTION)
            .and_then(|_| self.call_on(Address(stack + STACK_BYTES), thread, stubs, function, given));
        // A thread that did not come back still needs the stack.
        if self.thread(thread).is_ok_and(|now| now == before) {
            let _ = self.syscall(thread, libc::SYS_munmap, [stack, STACK_BYTES, 0, 0, 0, 0]);
        }
        results
    }

    fn call_on(
        &mut self,
        mut top: Address,
        thread: ThreadId,
        stubs: &CallStubs,
        function: Address,
        given: &[Argument],
    ) -> Result<Vec<i64>> {
        let failed = |errno| ProcessError::system(ACTION)(errno);
        let tracee = self.tracee(thread)?;
        let (stop, passed) = (tracee.stop.ok_or(ProcessError::NoSuchThread(thread))?, tracee.passed);
        let registers = stop.context.registers();
        let blocked = ptrace::blocked_signals(thread).map_err(failed)?;
        let mut vectors = vec![0; LARGEST_VECTOR_STATE];
        exchange_vectors(libc::PTRACE_GETREGSET, thread, &mut vectors).map_err(failed)?;
        let area = signal_frame::vector_area(&vectors).ok_or(ProcessError::CannotCall("its processor lacks xsave"))?;
        let errno = registers.thread_pointer.offset(stubs.errno_offset);
        let errno_value = self.process.bytes(errno, 4)?;

        let mut push = |bytes: &[u8]| {
            top = Address((top - bytes.len() as u64).0 & !63);
            self.write(top, bytes).map(|()| top)
        };
        let mut arguments = Vec::new();
        for argument in given {
            arguments.push(match argument {
                Argument::Number(number) => *number,
                Argument::Text(text) => push(format!("{text}\0").as_bytes())?.0,
            });
        }
        let (saved_errno, area) = (push(&errno_value)?, push(&area)?);
        let last = signal_frame::frame_below(area);
        let first = signal_frame::frame_below(last);
        let restoring = stop.context.calling(stubs.copy, last, &[errno.0, saved_errno.0, 1]);
        self.write(last, &stop.context.resumed().signal_frame(stubs.signal_return, area, blocked))?;
        self.write(first, &restoring.signal_frame(stubs.signal_return, Address::NULL, blocked | !FAULTS))?;

        // No signal handler may run on our stack: a collector's would scan from there to the base of the thread's own.
        let calling = stop.context.calling(function, first, &arguments);
        self.set_context_and_mask(thread, calling, blocked | !FAULTS, registers.sp())?;
        let results = self.run_call(thread, stubs, first + 8)?;

        // At each of these steps the frames would still do the same.
        self.write(errno, &errno_value)?;
        exchange_vectors(libc::PTRACE_SETREGSET, thread, &mut vectors).map_err(failed)?;
        self.set_context_and_mask(thread, stop.context, blocked, registers.sp())?;
        self.tracee(thread)?.passed = passed;
        Ok(results)
    }

    /// Leaves the thread about to return into its frames, in the kind of stop that it was found in.
    fn run_call(&mut self, thread: ThreadId, stubs: &CallStubs, last_sp: Address) -> Result<Vec<i64>> {
        let mut results = Vec::new();
        let next = |tracer: &mut Self| {
            tracer.next_syscall(thread)?;
            let stop = tracer.tracee(thread)?.stop.filter(|_| tracer.can_run(thread));
            stop.map(|stop| stop.context).ok_or(ProcessError::CannotCall("the thread met a breakpoint on the way"))
        };
        let entry = loop {
            let entry = next(self)?;
            if entry.syscall_number() == libc::SYS_rt_sigreturn as u64 && entry.registers().sp() == last_sp {
                break entry;
            }
            results.push(next(self)?.result());
        };
        self.set_context(thread, entry.deferred(stubs.signal_return))?;
        self.finish_syscall(thread).map(|()| results)
    }
}

/// Reads or writes the vector registers. A read shortens `bytes` to their size.
fn exchange_vectors(request: libc::c_uint, thread: ThreadId, bytes: &mut Vec<u8>) -> nix::Result<()> {
    let mut buffer = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    // SAFETY: both requests take the number of a register set and an iovec, and stay within its length.
    unsafe { ptrace::raw(request, thread, VECTOR_STATE, &raw mut buffer as usize) }?;
    bytes.truncate(buffer.iov_len);
    Ok(())
}
