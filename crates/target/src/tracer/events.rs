//! Waiting for what the target does.

use std::time::{Duration, Instant};

use tospace_protocol::Exited;

use super::{AUDIT_INTERVAL, Result, Tracer, Trap};
use crate::{Address, Thread, ThreadId};

/// What [`Tracer::wait`] returns.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The thread is held until [`Tracer::release`] or [`Tracer::resume`]. The others run on.
    Hit {
        thread: Thread,
        trap: Trap,
    },
    /// A thread passed a trap without stopping. `count` is zero where it cannot be known how often, or whether.
    Missed {
        trap: Trap,
        count: u64,
    },
    /// Ctrl-Z, which waits until nothing is traced. The caller should call [`Tracer::suspend`].
    Suspend,
    /// After [`Tracer::catch_faults`]: the thread is held as at a hit, and gets the signal when it goes on.
    Fault {
        thread: Thread,
        signal: i32,
        address: Address,
    },
    /// After [`Tracer::catch_syscalls`]: the thread is held as at a hit, and makes the call when it goes on.
    Syscall {
        thread: ThreadId,
        number: i64,
        arguments: [u64; 6],
    },
    /// The process runs another program, and no trap is armed. A launched child is now paused.
    Exec,
    Exited(Exited),
}

impl Event {
    /// The thread that stays stopped for as long as this is queued.
    pub(super) fn waiting_thread(&self) -> Option<ThreadId> {
        match *self {
            Self::Fault { thread, .. } => Some(thread.id),
            Self::Syscall { thread, .. } => Some(thread),
            _ => None,
        }
    }
}

impl Tracer {
    /// Passes signals on until there is an event. Gives `None` when the time is up, or a [`Waker`] was used.
    ///
    /// In a pause it gives no hit. Once the process has ended, it says so at every call.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Option<Event>> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut has_slept = false;
        loop {
            self.resume_if_unguarded()?;
            if let Some(event) = self.next_event()? {
                return Ok(Some(event));
            }
            let was_busy = self.handle_any_report();
            self.run_step_overs()?;
            self.notice_suspension();
            let now = Instant::now();
            if now >= self.next_audit {
                self.next_audit = now + AUDIT_INTERVAL;
                self.audit();
            }
            let is_late = deadline.is_some_and(|deadline| now >= deadline);
            if (is_late && (has_slept || was_busy)) || self.wakeup.take_wake() {
                return self.next_event();
            }
            if !was_busy && self.events.is_empty() {
                let until = deadline.map_or(self.next_audit, |deadline| deadline.min(self.next_audit));
                self.sleep(until.saturating_duration_since(now));
                has_slept = true;
            }
        }
    }

    fn next_event(&mut self) -> Result<Option<Event>> {
        self.events
            .retain(|it| !matches!(it, Event::Missed { trap, .. } if Some(*trap) == self.chooser.mask_breakpoint()));
        if let Some(event) = self.events.pop_front() {
            if event == Event::Exec && self.child.is_some() && !self.events.contains(&Event::Exec) {
                self.pause()?;
            }
            if let Some(thread) = event.waiting_thread() {
                self.tracees.entry(thread).and_modify(|tracee| tracee.held = true);
            }
            return Ok(Some(event));
        }
        while !self.is_paused {
            // A thread's next hit waits until the caller is done with its last.
            let is_ready = |id| self.tracees.get(id).is_none_or(|tracee| !tracee.held || tracee.hits.is_empty());
            let Some(place) = self.hit_queue.iter().position(is_ready) else { break };
            let Some(id) = self.hit_queue.remove(place) else { break };
            let Some(tracee) = self.tracees.get_mut(&id) else { continue };
            if let Some(trap) = tracee.hits.pop_front() {
                tracee.held = true;
                return Ok(Some(Event::Hit { thread: self.thread(id)?, trap }));
            }
        }
        Ok(self.exit.clone().map(Event::Exited))
    }
}
