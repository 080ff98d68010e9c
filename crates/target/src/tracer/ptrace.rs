//! ptrace and waitid with signals as numbers, since nix's `Signal` has no real-time ones.

use std::{mem, ptr};

use libc::{c_int, c_uint, siginfo_t};
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::unistd::Pid;

use crate::arch::Context;
use crate::{Address, ThreadId};

/// What waitid says of a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Report {
    /// `event` is a `PTRACE_EVENT_*`, or zero at the delivery of `signal`.
    Stopped {
        signal: c_int,
        event: c_int,
    },
    Exited(c_int),
    Killed(c_int),
}

/// The `signal` of a stop at a system call, under `PTRACE_O_TRACESYSGOOD`.
pub(crate) const SYSCALL_STOP: c_int = libc::SIGTRAP | 0x80;

fn pid(thread: ThreadId) -> Pid {
    Pid::from_raw(thread.0 as i32)
}

/// # Safety
/// `address` and `data` must be what `request` takes, and valid where it takes a pointer.
pub(crate) unsafe fn raw(request: c_uint, thread: ThreadId, address: usize, data: usize) -> nix::Result<usize> {
    // SAFETY: by the caller's promise.
    Errno::result(unsafe { libc::syscall(libc::SYS_ptrace, request, thread.0, address, data) }).map(|it| it as usize)
}

/// The requests that take a number and no pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Request {
    Seize = libc::PTRACE_SEIZE,
    SetOptions = libc::PTRACE_SETOPTIONS,
    Interrupt = libc::PTRACE_INTERRUPT,
    Continue = libc::PTRACE_CONT,
    Step = libc::PTRACE_SINGLESTEP,
    Syscall = libc::PTRACE_SYSCALL,
    Listen = libc::PTRACE_LISTEN,
    Detach = libc::PTRACE_DETACH,
}

impl Request {
    /// `data` is the options, or the signal to deliver.
    pub fn send(self, thread: ThreadId, data: c_int) -> nix::Result<()> {
        // SAFETY: none of these requests takes a pointer.
        unsafe { raw(self as c_uint, thread, 0, data as usize) }.map(drop)
    }
}

pub(crate) fn context(thread: ThreadId) -> nix::Result<Context> {
    ptrace::getregs(pid(thread)).map(Context)
}

pub(crate) fn set_context(thread: ThreadId, context: &Context) -> nix::Result<()> {
    ptrace::setregs(pid(thread), context.0)
}

/// The other thread that a clone, fork or exec event speaks of.
pub(crate) fn event_thread(thread: ThreadId) -> nix::Result<ThreadId> {
    ptrace::getevent(pid(thread)).map(|id| ThreadId(id as u32))
}

pub(crate) const fn signal_bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

pub(crate) fn blocked_signals(thread: ThreadId) -> nix::Result<u64> {
    let mut mask = 0u64;
    // SAFETY: the kernel writes the 8 bytes that are named.
    unsafe { raw(libc::PTRACE_GETSIGMASK, thread, 8, &raw mut mask as usize) }.map(|_| mask)
}

pub(crate) fn set_blocked_signals(thread: ThreadId, mask: u64) -> nix::Result<()> {
    // SAFETY: the kernel reads the 8 bytes that are named.
    unsafe { raw(libc::PTRACE_SETSIGMASK, thread, 8, &raw const mask as usize) }.map(drop)
}

/// The thread's `struct rseq`, if it has registered one. Linux tells since 5.13.
pub(crate) fn rseq_area(thread: ThreadId) -> Option<Address> {
    const GET_RSEQ_CONFIGURATION: c_uint = 0x420f;
    let mut configuration = [0u64; 3];
    // SAFETY: the kernel writes at most the bytes that are named.
    unsafe { raw(GET_RSEQ_CONFIGURATION, thread, size_of_val(&configuration), &raw mut configuration as usize) }
        .ok()?;
    Some(Address(configuration[0])).filter(|&area| area != Address::NULL)
}

/// Where a signal came from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SignalInfo {
    pub signal: c_int,
    pub code: c_int,
    /// Meaningful if `code` says that a descriptor sent the signal.
    pub descriptor: c_int,
    /// Meaningful for a fault.
    pub address: Address,
}

/// A `siginfo_t`, whose `si_fd` libc does not expose.
type RawInfo = [c_int; 32];

impl From<RawInfo> for SignalInfo {
    fn from(raw: RawInfo) -> Self {
        let address = Address(u64::from(raw[4] as u32) | (raw[5] as u64) << 32);
        Self { signal: raw[0], code: raw[2], descriptor: raw[6], address }
    }
}

/// The signal that is being delivered.
pub(crate) fn signal_info(thread: ThreadId) -> nix::Result<SignalInfo> {
    let mut info: RawInfo = [0; 32];
    // SAFETY: the kernel writes one siginfo_t, of 128 bytes.
    unsafe { raw(libc::PTRACE_GETSIGINFO, thread, 0, &raw mut info as usize) }.map(|_| info.into())
}

/// `None` stands for any thread that the calling thread traces.
pub(crate) fn wait(thread: Option<ThreadId>, flags: c_int) -> nix::Result<Option<(ThreadId, Report)>> {
    let (kind, id, scope) = match thread {
        Some(thread) => (libc::P_PID, thread.0, libc::__WALL),
        // Tracees match either way, and `__WCLONE` leaves out the calling thread's ordinary children.
        None => (libc::P_ALL, 0, libc::__WCLONE | libc::__WNOTHREAD),
    };
    // SAFETY: zeroes are a valid siginfo_t, and waitid fills in the members of a SIGCHLD or leaves them so.
    let (id, code, status) = unsafe {
        let mut info: siginfo_t = mem::zeroed();
        Errno::result(libc::waitid(kind, id, ptr::from_mut(&mut info), flags | scope))?;
        (info.si_pid(), info.si_code, info.si_status())
    };
    let report = match code {
        libc::CLD_EXITED => Report::Exited(status),
        libc::CLD_KILLED | libc::CLD_DUMPED => Report::Killed(status),
        _ => Report::Stopped { signal: status & 0xff, event: status >> 8 },
    };
    Ok((id != 0).then_some((ThreadId(id as u32), report)))
}

/// Looks at a report and leaves it there. The kernel delivers the signal of such a stop if the tracer dies, and drops
/// that of a stop that was taken.
pub(crate) fn peek(thread: Option<ThreadId>) -> Option<(ThreadId, Report)> {
    wait(thread, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT).ok().flatten()
}

/// Takes the report of a stop, so that it is not given again.
pub(crate) fn take_stop(thread: ThreadId) {
    let _ = wait(Some(thread), libc::WSTOPPED | libc::WNOHANG);
}

/// Lets the kernel forget a thread that has ended.
pub(crate) fn reap(thread: ThreadId) {
    let _ = wait(Some(thread), libc::WEXITED | libc::WNOHANG);
}
