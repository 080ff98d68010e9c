//! Ctrl-Z. A traced thread would stand still at its next signal or hit for as long as tospace is suspended, so tospace
//! is suspended only while it traces no attached process.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};
use std::{mem, ptr};

use libc::c_int;
use nix::sys::signal::{SigSet, SigmaskHow, Signal};

use super::{Event, Tracer};

/// The signals that suspend a process, and can be caught.
const SIGNALS: [Signal; 3] = [Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU];
const SUSPENDING: i32 = -1;

/// The number of engagements, or `SUSPENDING`.
static ENGAGED: AtomicI32 = AtomicI32::new(0);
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
    if !is_requested() || ENGAGED.compare_exchange(0, SUSPENDING, SeqCst, SeqCst).is_err() {
        return;
    }
    let ours = swap_action(libc::SIGTSTP, None);
    swap_action(libc::SIGTSTP, Some(&libc::sigaction { sa_sigaction: libc::SIG_DFL, sa_flags: 0, ..ours }));
    let mask = SigSet::from(Signal::SIGTSTP).thread_swap_mask(SigmaskHow::SIG_UNBLOCK);
    let _ = nix::sys::signal::raise(Signal::SIGTSTP);
    let _ = mask.and_then(|mask| mask.thread_set_mask());
    swap_action(libc::SIGTSTP, Some(&ours));
    REQUESTED.store(false, SeqCst);
    ENGAGED.store(0, SeqCst);
}

/// Puts a suspension off for as long as it lives.
pub(super) struct Engagement {
    has_told: bool,
}

impl Engagement {
    pub fn new() -> Self {
        while ENGAGED.fetch_update(SeqCst, SeqCst, |count| (count != SUSPENDING).then_some(count + 1)).is_err() {
            std::thread::yield_now();
        }
        Self { has_told: false }
    }
}

impl Drop for Engagement {
    fn drop(&mut self) {
        ENGAGED.fetch_sub(1, SeqCst);
        suspend_if_free();
    }
}

impl Tracer {
    /// Disarms, lets every thread go, and returns when tospace is continued. It returns at once if a thread is stuck.
    pub fn suspend(&mut self) {
        self.let_go();
        self.notice_suspension();
    }

    /// Ctrl-Z is not told while the caller counts on a thread that stands still.
    pub(super) fn notice_suspension(&mut self) {
        if self.tracees.is_empty() {
            self.engagement = None;
        }
        let is_free = || !self.still && self.tracees.values().all(|tracee| tracee.stop.is_none());
        if let Some(engagement) = self.engagement.as_mut().filter(|it| is_requested() && !it.has_told && is_free()) {
            engagement.has_told = true;
            self.events.push_back(Event::Suspend);
        }
    }
}
