//! Since when a thread has slept in `epoll_wait`. The kernel tells nobody how much of that call's timeout is left.
//!
//! `/proc/ID/sched` has the time at which a thread last ran, on a clock of its processor's own. That clock leaves out
//! interrupts and stolen time, so the sleep can only seem shorter than it is.

use std::fs;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;

use crate::ThreadId;

/// The scheduler's clock is not adjusted as that of timeouts is, by up to one part in 2,000.
const DRIFT_PARTS: u32 = 1000;

pub(super) const EPOLL_WAITS: [libc::c_long; 2] = [libc::SYS_epoll_wait, libc::SYS_epoll_pwait];

/// One sleep of a thread.
pub(super) struct Sleep {
    /// It began no later than this.
    pub since: Instant,
    schedule: Schedule,
}

#[derive(PartialEq)]
struct Schedule {
    last_ran: Duration,
    voluntary_switches: u64,
}

impl Schedule {
    fn of(id: impl std::fmt::Display) -> Option<Self> {
        let text = String::from_utf8_lossy(&fs::read(format!("/proc/{id}/sched")).ok()?).into_owned();
        let field =
            |name| text.lines().rev().find_map(|line| Some(line.strip_prefix(name)?.rsplit_once(':')?.1.trim()));
        // It is in milliseconds with six decimals, and zero after a migration.
        let last_ran = field("se.exec_start")?.replace('.', "").parse().ok().filter(|&time| time > 0)?;
        let voluntary_switches = field("nr_voluntary_switches")?.parse().ok()?;
        Some(Self { last_ran: Duration::from_nanos(last_ran), voluntary_switches })
    }
}

impl Sleep {
    /// `None` unless the thread sleeps in a timed `epoll_wait`, and the kernel shows since when.
    pub fn of(thread: ThreadId) -> Option<Self> {
        is_in_timed_wait(thread).then_some(())?;
        let schedule = Schedule::of(thread)?;
        let processor = procfs::process::Process::new(thread.0 as i32).and_then(|it| it.stat()).ok()?.processor?;
        let slept = clock_of(processor as usize)?.checked_sub(schedule.last_ran)?;
        Some(Self { since: Instant::now().checked_sub(slept - slept / DRIFT_PARTS)?, schedule })
    }

    /// Whether the thread has not woken yet.
    pub fn goes_on(&self, thread: ThreadId) -> bool {
        is_in_timed_wait(thread) && Schedule::of(thread).as_ref() == Some(&self.schedule)
    }

    /// Whether a stop ended it, given the thread's count of voluntary switches at that stop.
    pub fn is_ended_by_stop(&self, voluntary_switches: u64) -> bool {
        self.schedule.voluntary_switches + 1 == voluntary_switches
    }
}

fn is_in_timed_wait(thread: ThreadId) -> bool {
    let text = fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap_or_default();
    let mut words = text.split(' ');
    let is_epoll = words.next().and_then(|number| number.parse().ok()).is_some_and(|it| EPOLL_WAITS.contains(&it));
    let timeout = words.nth(3).and_then(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
    is_epoll && timeout.is_some_and(|timeout| timeout as i32 > 0)
}

/// A processor's clock shows only in the threads that run there, so this one does for a moment.
fn clock_of(processor: usize) -> Option<Duration> {
    let (this, mut only) = (Pid::from_raw(0), CpuSet::new());
    let allowed = sched_getaffinity(this).ok().filter(|allowed| allowed.is_set(processor) == Ok(true))?;
    only.set(processor).and_then(|()| sched_setaffinity(this, &only)).ok()?;
    // It makes the kernel bring the thread's times up to date.
    let _ = clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID);
    let schedule = Schedule::of("thread-self");
    let _ = sched_setaffinity(this, &allowed);
    Some(schedule?.last_ran)
}
