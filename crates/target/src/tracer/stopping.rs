//! Seizing and interrupting threads, and waiting for their stops.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use tospace_job::Interrupted;

use super::ptrace::{self, Report, Request};
use super::suspend::SuspendBlocker;
use super::tracee::Tracee;
use super::{Result, Tracer};
use crate::process::{Status, refusal};
use crate::{ProcessError, Target, ThreadId};

/// How long a thread may stay in an uninterruptible wait before the others are released.
const STUCK_TIMEOUT: Duration = Duration::from_secs(1);
/// How long any other thread may take: it only lacks a processor, or is in a long system call.
const SLOW_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a wait lasts before we look for a cause in `/proc`.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How many threads are stopped last and resumed first.
const BUSY_THREADS: usize = 32;

impl Tracer {
    /// Makes a pause give up after `limit` on a thread that has not stopped, since the others are stopped meanwhile.
    pub fn set_max_pause(&mut self, limit: Duration) {
        self.max_pause = limit;
    }

    pub(super) fn options(&self) -> libc::c_int {
        let always = libc::PTRACE_O_TRACECLONE | libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACESYSGOOD;
        let forks = libc::PTRACE_O_TRACEFORK | libc::PTRACE_O_TRACEVFORK | libc::PTRACE_O_TRACEVFORKDONE;
        if self.child.is_some() { always | forks | libc::PTRACE_O_EXITKILL } else { always }
    }

    /// Traces these threads, without stopping them. Those that have ended are left out. True if any is new.
    pub(super) fn seize(&mut self, threads: &[ThreadId]) -> Result<bool> {
        let new: Vec<_> = threads.iter().filter(|thread| !self.tracees.contains_key(thread)).collect();
        let before = self.tracees.len();
        if !new.is_empty() && self.child.is_none() {
            self.suspend_blocker.get_or_insert_with(SuspendBlocker::new);
        }
        let _reaper = (!new.is_empty() && before + new.len() > 1).then(|| self.start_reaper());
        for &thread in new {
            match Request::Seize.send(thread, self.options()) {
                Err(Errno::ESRCH) => continue,
                Err(_) if has_ended(thread) => continue,
                // It is ours already if a traced thread has just started it.
                Err(_) if Request::Interrupt.send(thread, 0).is_err() => {
                    return Err(refusal(self.process.pid(), thread));
                }
                _ => self.tracees.insert(thread, Tracee::default()),
            };
        }
        Ok(self.tracees.len() > before)
    }

    /// Seizing blocks while the process is in an exec, and the exec waits until the threads that it killed are reaped
    /// by their tracer. Until the result is dropped, another thread does that.
    fn start_reaper(&self) -> Sender<()> {
        let (keep_alive, done) = channel();
        let process = self.process.clone();
        let reap = move || {
            while done.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let threads = process.tasks().unwrap_or_default().into_iter().filter(|it| it.0 != process.pid());
                let ended = |&thread: &_| {
                    matches!(ptrace::peek(Some(thread)), Some((_, Report::Exited(_) | Report::Killed(_))))
                };
                threads.filter(ended).for_each(ptrace::reap);
            }
        };
        // Without the thread, only that rare meeting with an exec is lost.
        let _ = std::thread::Builder::new().name("reaper".into()).spawn(reap);
        keep_alive
    }

    /// Traces and stops every thread. The caller has set `is_paused`.
    pub(super) fn stop_all(&mut self) -> Result<()> {
        self.stop_in_order()?;
        loop {
            self.stop_threads(&self.ids())?;
            if self.are_all_stopped() {
                return Ok(());
            }
            // A listing that shows no new thread is whole too. The kernel's
            // listing can skip a thread while another ends, which its count reveals.
            let listed = self.process.tasks().unwrap_or_default();
            let count = Status::of(self.process.pid()).map_or(0, |status| status.number("Threads") as usize);
            let has_new = self.seize(&listed)?;
            let all_stopped = self.tracees.values().all(|tracee| tracee.stop.is_some());
            let all_known = listed.iter().all(|it| self.tracees.contains_key(it) || *it == self.main_thread());
            if self.exit.is_some() || (self.tracees.is_empty() && self.notice_exit()) {
                return Err(self.exited_error());
            }
            if !has_new && all_stopped && listed.len() == count && !self.tracees.is_empty() {
                // A thread that ended unseen may have started another after the listing.
                if all_known || self.process.tasks().is_ok_and(|again| again == listed) {
                    return Ok(());
                }
            }
            if !has_new {
                self.handle_any_report();
                std::thread::yield_now();
            }
        }
    }

    /// Each stop wakes a thread that sleeps, which adds up. So those that have run the least are stopped first and
    /// resumed last, and the busy ones wait only for each other.
    fn stop_in_order(&mut self) -> Result<()> {
        if self.are_all_stopped() {
            return Ok(());
        }
        let mut threads = self.process.tasks().unwrap_or_default();
        self.busiest.clear();
        if threads.len() > 2 * BUSY_THREADS {
            threads.sort_by_cached_key(|&thread| self.process.run_time(thread));
            self.busiest = threads.split_off(threads.len() - BUSY_THREADS);
            self.busiest.reverse();
        }
        // Seizing stops nothing, and is slow for many.
        self.seize(&[&threads[..], &self.busiest].concat())?;
        self.stop_threads(&threads)?;
        self.stop_threads(&self.busiest.clone())
    }

    /// Stopped threads start no others, so if the kernel counts no more than those, they are all.
    fn are_all_stopped(&self) -> bool {
        let count = || Status::of(self.process.pid()).map_or(0, |status| status.number("Threads") as usize);
        let stopped = self.tracees.values().filter(|tracee| tracee.stop.is_some()).count();
        stopped > 0 && stopped == self.tracees.len() && stopped == count() && self.exit.is_none()
    }

    /// Stops traced threads, which the caller has given a reason to stay.
    pub(super) fn stop_threads(&mut self, threads: &[ThreadId]) -> Result<()> {
        let runs = |tracee: &Tracee| tracee.stop.is_none();
        for &thread in threads.iter().filter(|it| self.tracees.get(it).is_some_and(runs)) {
            self.repeated_waits.confirm_sleep(thread);
            interrupt(thread);
        }
        self.wait_while(threads, |_, tracee| runs(tracee))
    }

    /// Detaches from the running threads that no trap needs.
    pub(super) fn detach_unneeded(&mut self) -> Result<()> {
        let is_spare = |tracer: &Self, thread, tracee: &Tracee| tracee.stop.is_none() && !tracer.needs(thread);
        let spare = self.tracees.iter().filter(|(thread, tracee)| is_spare(self, **thread, tracee));
        let spare: Vec<_> = spare.map(|(&thread, _)| thread).collect();
        self.stop_threads(&spare)
    }

    /// Handles every thread's reports for as long as any of these is `awaited`.
    pub(super) fn wait_while(&mut self, threads: &[ThreadId], awaited: impl Fn(&Self, &Tracee) -> bool) -> Result<()> {
        let start = Instant::now();
        let (mut waiting, mut next_poll) = (threads.to_vec(), POLL_INTERVAL);
        loop {
            // To ask about one thread costs the same however many there are; to ask about any does not.
            waiting.retain(|&thread| {
                let is_awaited = |tracer: &Self| tracer.tracees.get(&thread).is_some_and(|it| awaited(tracer, it));
                if is_awaited(self) {
                    self.handle_report(thread);
                }
                is_awaited(self)
            });
            if waiting.is_empty() {
                return Ok(());
            }
            if !self.handle_any_report() {
                self.sleep(POLL_INTERVAL);
            }
            let waited = start.elapsed();
            if waited >= next_poll {
                next_poll = waited + POLL_INTERVAL;
                waiting.iter().try_for_each(|&thread| self.check_progress(thread, waited))?;
            }
        }
    }

    /// Finds out why a thread has not stopped. A main thread's end is not reported while other threads live, and an
    /// exec gives its id to a thread that we may not be tracing.
    fn check_progress(&mut self, thread: ThreadId, waited: Duration) -> Result<()> {
        if self.handle_report(thread) || self.tracees.get(&thread).is_none_or(|tracee| tracee.stop.is_some()) {
            return Ok(());
        }
        let status = Status::of(thread).ok().filter(|status| !status.has_ended() && status.number("TracerPid") != 0);
        let is_late = self.pause_deadline.is_some_and(|deadline| Instant::now() > deadline);
        let stuck_timeout = if is_late { Duration::ZERO } else { STUCK_TIMEOUT };
        let is_uninterruptible = |status: &Status| status.text("State").starts_with('D');
        match status {
            None => self.forget(thread),
            Some(status) if waited > if is_uninterruptible(&status) { stuck_timeout } else { SLOW_TIMEOUT } => {
                return Err(ProcessError::ThreadStuck { thread, name: status.text("Name").to_owned() });
            }
            Some(_) if is_late => return Err(Interrupted::PauseBudget.into()),
            Some(_) => {}
        }
        Ok(())
    }

    pub(super) fn sleep(&mut self, limit: Duration) {
        if self.wakeup.sleep(self.exit.is_none().then(|| self.process.pidfd()), limit) {
            self.notice_exit();
        }
    }
}

/// It fails only for a thread that has ended, which is reported by itself.
pub(super) fn interrupt(thread: ThreadId) {
    let _ = Request::Interrupt.send(thread, 0);
}

fn has_ended(thread: ThreadId) -> bool {
    Status::of(thread).map_or(true, |status| status.has_ended())
}
