//! Ctrl-Z. A traced thread would stay stopped at its next signal or hit for as long as tospace is suspended, so tospace
//! is suspended only while it traces no attached process. SIGSTOP cannot be deferred, so a timer undoes it.

use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Once};
use std::time::Duration;
use std::{mem, ptr};

use libc::c_int;
use nix::sys::signal::{SigEvent, SigSet, SigevNotify, SigmaskHow, Signal};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

use super::seccomp::own_filter_spares;
use super::{Event, Tracer};

/// The signals that suspend a process, and can be caught.
const SIGNALS: [Signal; 3] = [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU];
const SUSPENDING: i32 = -1;
/// How long SIGSTOP can keep tospace from the threads that it traces.
const LONGEST_STOP: Duration = Duration::from_secs(2);

/// The number of live `SuspendBlocker`s, or `SUSPENDING`.
static BLOCKERS: AtomicI32 = AtomicI32::new(0);
static REQUESTED: AtomicBool = AtomicBool::new(false);

/// The signals that we have taken over: those that are not ignored.
pub(super) fn signals() -> impl Iterator<Item = c_int> {
    static INSTALL: Once = Once::new();
    let handled = || SIGNALS.map(|signal| signal as c_int).into_iter().filter(|&signal| !is_ignored(signal));
    INSTALL.call_once(|| {
        for signal in handled() {
            let request = || {
                REQUESTED.store(true, SeqCst);
                suspend_if_free();
            };
            // SAFETY: the action only uses atomics and system calls that are safe in a handler.
            let _ = unsafe { signal_hook::low_level::register(signal, request) };
        }
    });
    handled()
}

/// Gives the action that it replaces.
fn swap_action(signal: c_int, action: Option<&libc::sigaction>) -> libc::sigaction {
    // SAFETY: zeroes are a valid sigaction, and a new one is the default or one that was in place before.
    unsafe {
        let mut old = mem::zeroed();
        libc::sigaction(signal, action.map_or(ptr::null(), ptr::from_ref), &mut old);
        old
    }
}

fn is_ignored(signal: c_int) -> bool {
    swap_action(signal, None).sa_sigaction == libc::SIG_IGN
}

fn is_requested() -> bool {
    REQUESTED.load(SeqCst)
}

/// Returns when tospace is continued.
fn suspend_if_free() {
    if !is_requested() || BLOCKERS.compare_exchange(0, SUSPENDING, SeqCst, SeqCst).is_err() {
        return;
    }
    let ours = swap_action(libc::SIGTSTP, None);
    swap_action(libc::SIGTSTP, Some(&libc::sigaction { sa_sigaction: libc::SIG_DFL, sa_flags: 0, ..ours }));
    let mask = SigSet::from(Signal::SIGTSTP).thread_swap_mask(SigmaskHow::SIG_UNBLOCK);
    let _ = nix::sys::signal::raise(Signal::SIGTSTP);
    let _ = mask.and_then(|mask| mask.thread_set_mask());
    swap_action(libc::SIGTSTP, Some(&ours));
    REQUESTED.store(false, SeqCst);
    BLOCKERS.store(0, SeqCst);
}

/// Defers a suspension for as long as it lives.
pub(super) struct SuspendBlocker {
    has_reported: bool,
    continue_timer: Option<Timer>,
}

/// A timer that sends tospace SIGCONT, which the kernel does even while tospace is stopped.
fn continue_timer() -> Option<Timer> {
    fn create() -> Option<Timer> {
        let event = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGCONT, si_value: 0 });
        let mut timer = Timer::new(ClockId::CLOCK_MONOTONIC, event).ok()?;
        start(&mut timer);
        Some(timer)
    }
    // The kernel does not repeat a timer whose signal is ignored, so there must be a handler.
    static IS_USABLE: LazyLock<bool> = LazyLock::new(|| {
        own_filter_spares(|| drop(create())) && signal_hook::flag::register(libc::SIGCONT, Arc::default()).is_ok()
    });
    IS_USABLE.then(create)?
}

fn start(timer: &mut Timer) {
    let _ = timer.set(Expiration::Interval(LONGEST_STOP.into()), TimerSetTimeFlags::empty());
}

impl SuspendBlocker {
    pub fn new() -> Self {
        while BLOCKERS.fetch_update(SeqCst, SeqCst, |count| (count != SUSPENDING).then_some(count + 1)).is_err() {
            std::thread::yield_now();
        }
        Self { has_reported: false, continue_timer: continue_timer() }
    }

    /// Keeps the timer from firing while tospace runs.
    pub fn postpone_continue(&mut self) {
        self.continue_timer.iter_mut().for_each(start);
    }
}

impl Drop for SuspendBlocker {
    fn drop(&mut self) {
        self.continue_timer = None;
        BLOCKERS.fetch_sub(1, SeqCst);
        suspend_if_free();
    }
}

impl Tracer {
    /// Disarms, lets every thread go, and returns when tospace is continued. It returns at once if a thread is stuck.
    pub fn suspend(&mut self) {
        self.detach_all();
        self.notice_suspension();
    }

    /// Ctrl-Z is not reported while the caller relies on a stopped thread.
    pub(super) fn notice_suspension(&mut self) {
        if self.tracees.is_empty() {
            self.suspend_blocker = None;
        }
        let is_free = || !self.is_paused && self.tracees.values().all(|tracee| tracee.stop.is_none());
        if let Some(suspend_blocker) =
            self.suspend_blocker.as_mut().filter(|it| is_requested() && !it.has_reported && is_free())
        {
            suspend_blocker.has_reported = true;
            self.events.push_back(Event::Suspend);
        }
    }
}
