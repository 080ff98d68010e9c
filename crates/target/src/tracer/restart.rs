//! Keeping a stop from disturbing the wait that it interrupts.
//!
//! The kernel restarts most waits as they were. It continues a timed one through `restart_syscall`, which a seccomp
//! filter may forbid, and fails those that signal(7) lists with `EINTR`. Both kinds are made again as the call that they
//! were, where that is safer. `epoll_wait`, in which event loops keep their timers, is given the time that is left.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::Tracer;
use super::ptrace;
use super::seccomp::{Filters, Policy, Seccomp};
use super::sleep_time::{EPOLL_WAITS, Sleep};
use crate::arch::{Context, is_fourth_argument_dead};
use crate::process::Status;
use crate::{Address, Memory, ThreadId};

/// How a wait's arguments limit it.
#[derive(Clone, Copy)]
enum Timeout {
    /// There is none, or it is a point in time. To repeat the call is exact.
    NotRelative,
    /// To repeat the call starts it again. When it is over, the call returns `result`.
    Relative { length: Duration, result: i64 },
    /// It is relative, and not among the arguments, as a socket's is.
    Hidden,
}

/// `None` for a call that is not known to be safe to repeat.
fn timeout_of(context: &Context, memory: &dyn Memory) -> Option<Timeout> {
    let arguments = context.syscall_arguments();
    let milliseconds = |index: usize| match u64::try_from(arguments[index] as i32) {
        Ok(length) => Timeout::Relative { length: Duration::from_millis(length), result: 0 },
        Err(_) => Timeout::NotRelative,
    };
    let timespec = |index: usize, errno: i32| match memory.words(Address(arguments[index]), 2).as_deref() {
        _ if arguments[index] == 0 => Timeout::NotRelative,
        Ok(&[seconds, nanoseconds]) => Timeout::Relative {
            length: Duration::from_secs(seconds).saturating_add(Duration::from_nanos(nanoseconds)),
            result: -i64::from(errno),
        },
        _ => Timeout::Hidden,
    };
    // The kernel has written the time that is left, if the caller gave it a place.
    let sleep = |request: usize| timespec(request + usize::from(arguments[request + 1] != 0), 0);
    let is_wall_clock =
        [libc::CLOCK_REALTIME, libc::CLOCK_MONOTONIC, libc::CLOCK_BOOTTIME].contains(&(arguments[0] as i32));

    Some(match context.syscall_number() as libc::c_long {
        libc::SYS_futex if arguments[1] as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT => {
            timespec(3, libc::ETIMEDOUT)
        }
        libc::SYS_futex | libc::SYS_semop => Timeout::NotRelative,
        libc::SYS_poll => milliseconds(2),
        libc::SYS_nanosleep => sleep(0),
        libc::SYS_clock_nanosleep if is_wall_clock => sleep(2),
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait => milliseconds(3),
        libc::SYS_epoll_pwait2 => timespec(3, 0),
        libc::SYS_rt_sigtimedwait => timespec(2, libc::EAGAIN),
        libc::SYS_semtimedop => timespec(3, libc::EAGAIN),
        libc::SYS_io_getevents => timespec(4, 0),
        libc::SYS_clock_nanosleep
        | libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_recvmmsg
        | libc::SYS_accept
        | libc::SYS_accept4
        | libc::SYS_write
        | libc::SYS_writev
        | libc::SYS_sendto
        | libc::SYS_sendmsg
        | libc::SYS_sendmmsg => Timeout::Hidden,
        _ => return None,
    })
}

/// A wait with a relative timeout, which was made to start again.
struct Repeated {
    call: (u64, [u64; 6], Address),
    /// How often the thread had gone to sleep or stopped.
    switches: u64,
    /// By then the first timeout is surely over.
    deadline: Option<Instant>,
}

/// Frequent pauses must not keep a wait from ever timing out.
#[derive(Default)]
pub(super) struct RepeatedWaits {
    waits: FxHashMap<ThreadId, Repeated>,
    /// Of the threads that are about to be stopped.
    sleeps: FxHashMap<ThreadId, Sleep>,
    program_repeats_epoll: bool,
}

fn call_of(context: &Context) -> (u64, [u64; 6], Address) {
    (context.syscall_number(), context.syscall_arguments(), context.registers().sp())
}

fn is_epoll(context: &Context) -> bool {
    EPOLL_WAITS.contains(&(context.syscall_number() as libc::c_long))
}

impl RepeatedWaits {
    /// Call it before these threads are stopped, which wipes the record of when they went to sleep.
    pub fn time_sleeps(&mut self, threads: impl FnOnce() -> Vec<ThreadId>) {
        if !self.program_repeats_epoll {
            self.sleeps = threads().into_iter().filter_map(|thread| Some((thread, Sleep::of(thread)?))).collect();
        }
    }

    /// Call it right before the interrupt, so that the thread has no time to end its wait and begin another.
    pub fn confirm_sleep(&mut self, thread: ThreadId) {
        if self.sleeps.get(&thread).is_some_and(|sleep| !sleep.goes_on(thread)) {
            self.sleeps.remove(&thread);
        }
    }

    /// Notes that a wait of `length` is interrupted, and shortens it if it can. True if its time is known to be over.
    fn is_over(
        &mut self,
        thread: ThreadId,
        context: &mut Context,
        memory: &dyn Memory,
        status: &Status,
        length: Duration,
    ) -> bool {
        let switches = status.text("voluntary_ctxt_switches").parse().unwrap_or(0);
        // One more sleep and this stop. A call that had ended and was made anew would have slept twice.
        let is_same = |earlier: &Repeated| earlier.call == call_of(context) && earlier.switches + 2 == switches;
        let (now, sleep) = (Instant::now(), self.sleeps.remove(&thread).filter(|it| it.is_ended_by_stop(switches)));
        let start = sleep.map_or(now, |sleep| sleep.since);
        let deadline = self.waits.remove(&thread).filter(is_same).map_or(start.checked_add(length), |it| it.deadline);
        let left = deadline.map_or(length, |deadline| deadline.saturating_duration_since(now));
        if left.is_zero() {
            return true;
        }
        if left < length && is_epoll(context) && is_fourth_argument_dead(memory, context.pc()) {
            context.set_fourth_argument(left.as_nanos().div_ceil(1_000_000) as u64);
        }
        self.waits.insert(thread, Repeated { call: call_of(context), switches, deadline });
        false
    }

    /// The thread stopped again before it got back to its wait.
    fn count_stop(&mut self, thread: ThreadId, context: &Context) {
        match self.waits.get_mut(&thread) {
            Some(wait) if wait.call.2 == context.registers().sp() && context.sleeping_in() == Some(wait.call.0) => {
                wait.switches += 1
            }
            _ => drop(self.waits.remove(&thread)),
        }
    }
}

impl Tracer {
    /// Says that the program makes an `epoll_wait` that fails with `EINTR` again, with the time that is left. Pauses then
    /// leave that to it, which spares them a look at each thread.
    pub fn set_program_repeats_epoll(&mut self, repeats: bool) {
        self.repeated_waits.program_repeats_epoll = repeats;
    }

    /// Call it at each stop, before anything else. Gives the thread's registers as it leaves them.
    pub(super) fn preserve_wait(&mut self, thread: ThreadId, context: Context) -> Context {
        preserve_wait(thread, context, &*self.process, &mut self.repeated_waits)
    }
}

pub(super) fn preserve_wait(
    thread: ThreadId,
    mut context: Context,
    memory: &dyn Memory,
    repeated: &mut RepeatedWaits,
) -> Context {
    let is_disturbed = context.needs_restart_syscall() || context.fails_with_eintr();
    let Some(timeout) = is_disturbed.then(|| timeout_of(&context, memory)).flatten() else {
        repeated.count_stop(thread, &context);
        return context;
    };
    let mut result = None;
    if !matches!(timeout, Timeout::NotRelative) {
        let Ok(status) = Status::of(thread) else { return context };
        let can_be_left = if context.fails_with_eintr() {
            repeated.program_repeats_epoll && is_epoll(&context)
        } else {
            // No filter is taken on trust here, as there is a way that is safe under any.
            Filters::of(thread, &status, &Policy::default()).judge(libc::SYS_restart_syscall, [None; 6])
                == Seccomp::Allows
        };
        match timeout {
            _ if can_be_left => return context,
            Timeout::Relative { length, result: timed_out } => {
                result = repeated.is_over(thread, &mut context, memory, &status, length).then_some(timed_out);
            }
            _ => {}
        }
    }
    match result {
        Some(result) => context.set_result(result),
        None => context.repeat_syscall(),
    }
    let _ = ptrace::set_context(thread, &context);
    context
}
