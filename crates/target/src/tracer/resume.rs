//! Resuming stopped threads, and stepping them over breakpoints.

use super::ptrace::{self, Request, signal_bit};
use super::tracee::ResumeMode;
use super::{Result, Tracer};
use crate::{Address, ProcessError, ThreadId};

/// The signals that an instruction raises. The kernel drops the handler of one that is blocked when it is raised.
pub(super) const FAULTS: u64 = signal_bit(libc::SIGSEGV)
    | signal_bit(libc::SIGBUS)
    | signal_bit(libc::SIGILL)
    | signal_bit(libc::SIGFPE)
    | signal_bit(libc::SIGTRAP)
    | signal_bit(libc::SIGSYS);

impl Tracer {
    /// Whether a thread has a reason to stay where it stops.
    pub(super) fn must_stay_stopped(&self, thread: ThreadId) -> bool {
        let Some(tracee) = self.tracees.get(&thread) else { return false };
        !tracee.hits.is_empty() || (tracee.mode.is_none() && (self.is_paused || tracee.held || self.has_event(thread)))
    }

    /// Whether a thread waits at an event that is yet to be reported.
    fn has_event(&self, thread: ThreadId) -> bool {
        self.events.iter().any(|event| event.waiting_thread() == Some(thread))
    }

    /// Whether a stopped thread would run if it were resumed.
    pub(super) fn can_run(&self, thread: ThreadId) -> bool {
        let tracee = self.tracees.get(&thread).filter(|tracee| tracee.hits.is_empty() && !self.has_event(thread));
        tracee.and_then(|tracee| tracee.stop).is_some_and(|stop| !stop.by_job_control)
    }

    pub(super) fn continue_all(&mut self) {
        [std::mem::take(&mut self.busiest), self.ids()]
            .concat()
            .into_iter()
            .for_each(|thread| self.continue_thread(thread));
    }

    /// Resumes a stopped thread, or detaches from it, unless it has a reason to stay.
    pub(super) fn continue_thread(&mut self, thread: ThreadId) {
        let Some(stop) = self.tracees.get(&thread).and_then(|tracee| tracee.stop) else { return };
        if self.must_stay_stopped(thread) {
            return;
        }
        if self.needs_step_over(thread) {
            if !self.step_over_queue.contains(&thread) {
                self.step_over_queue.push(thread);
            }
            return;
        }
        if let Some(detour) = self.trap_under(thread).and_then(|site| self.detours.of(site)) {
            let mut context = stop.context;
            context.set_pc(detour.copy());
            let _ = self.set_context(thread, context);
        }
        let is_needed = self.needs(thread);
        if is_needed {
            self.arm_or_report(thread);
        }
        let Some(tracee) = self.tracees.get_mut(&thread) else { return };
        (tracee.stop, tracee.passed, tracee.cloning) = (None, None, false);
        if tracee.signal.is_maskable() && tracee.is_armed() {
            tracee.signal.unblock(thread, &self.chooser);
        }
        // These fail only for a thread that was killed, which reports its end.
        let _ = match tracee.mode {
            None if !is_needed => {
                tracee.signal.restore_mask(thread);
                // The debug registers go first, or a hit could come with nobody there.
                tracee.slots.clear();
                Request::Detach.send(thread, stop.signal).map(|()| drop(self.tracees.remove(&thread)))
            }
            _ if stop.by_job_control => Request::Listen.send(thread, 0),
            _ => tracee.request().send(thread, stop.signal),
        };
    }

    /// The breakpoint instruction or stub's jump that a thread has hit and is still at.
    fn trap_under(&self, thread: ThreadId) -> Option<Address> {
        let tracee = self.tracees.get(&thread)?;
        let pc = tracee.stop?.context.pc();
        tracee.passed.filter(|&site| site == pc && (self.breakpoints.is_armed(site) || self.stubs.is_patched(site)))
    }

    fn breakpoint_under(&self, thread: ThreadId) -> Option<Address> {
        self.trap_under(thread).filter(|&site| self.breakpoints.is_armed(site) && self.can_run(thread))
    }

    /// Breakpoint instructions must be taken out for this thread to go on, and no other may slip through meanwhile.
    fn needs_step_over(&self, thread: ThreadId) -> bool {
        self.breakpoint_under(thread).is_some_and(|site| self.detours.of(site).is_none())
            || self.tracees.get(&thread).is_some_and(|it| it.vforked.is_some())
    }

    pub(super) fn run_step_overs(&mut self) -> Result<()> {
        if self.step_over_queue.is_empty() || self.is_paused {
            return Ok(());
        }
        for thread in std::mem::take(&mut self.step_over_queue) {
            if let Some(site) = self.breakpoint_under(thread).filter(|&site| !self.detours.was_tried(site)) {
                // Without a detour the thread is stepped over the breakpoint, which is only slower.
                let _ = self.make_detour(site, 1, thread);
            }
            self.continue_thread(thread);
        }
        if self.step_over_queue.is_empty() {
            return Ok(());
        }
        self.with_traced_stopped(|tracer| {
            while let Some(thread) = tracer.step_over_queue.pop() {
                if tracer.tracees.get(&thread).is_some_and(|tracee| !tracee.held && tracee.hits.is_empty()) {
                    tracer.step_over(thread)?;
                }
            }
            Ok(())
        })
    }

    /// Does `work` while every thread is stopped.
    pub(super) fn with_all_paused(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.with_traced_stopped(|tracer| tracer.stop_all().and_then(|()| work(tracer)))
    }

    /// The same for the threads that are traced.
    fn with_traced_stopped(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let (was_paused, execs) = (std::mem::replace(&mut self.is_paused, true), self.execs);
        let outcome = self.stop_threads(&self.ids()).and_then(|()| work(self));
        if self.execs == execs {
            self.is_paused = was_paused;
        }
        self.continue_all();
        outcome
    }

    /// Takes a thread over its breakpoint or through its vfork. The others are stopped.
    fn step_over(&mut self, thread: ThreadId) -> Result<()> {
        if let Some(child) = self.tracee(thread)?.vforked.take() {
            // The child shares the parent's memory, and has no tracer to step it over breakpoints.
            self.breakpoints.known().for_each(|address| self.breakpoints.restore_original(&self.mem, address));
            self.detach_child(child);
            let outcome = self.resume_and_wait(thread, ResumeMode::Vfork);
            self.breakpoints.known().for_each(|address| self.breakpoints.reinsert(&self.mem, address));
            return outcome;
        }
        let Some(address) = self.breakpoint_under(thread) else { return Ok(()) };
        // A handler that ran first would return to the breakpoint, and hit it a second time.
        let Ok(mask) = ptrace::blocked_signals(thread) else { return Ok(()) };
        let _ = ptrace::set_blocked_signals(thread, mask | !FAULTS);
        self.breakpoints.restore_original(&self.mem, address);
        self.tracee(thread)?.passed = None;
        let outcome = self.resume_and_wait(thread, ResumeMode::StepOver);
        self.breakpoints.reinsert(&self.mem, address);
        let _ = ptrace::set_blocked_signals(thread, mask);
        outcome
    }

    /// Resumes a stopped thread in `mode`.
    pub(super) fn resume_in(&mut self, thread: ThreadId, mode: ResumeMode) -> Result<()> {
        if self.needs_step_over(thread) || (mode == ResumeMode::Step && self.breakpoint_under(thread).is_some()) {
            self.with_traced_stopped(|tracer| tracer.step_over(thread))?;
            if mode == ResumeMode::Step {
                return Ok(());
            }
        }
        if self.can_run(thread) {
            self.tracee(thread)?.mode = Some(mode);
            self.continue_thread(thread);
        }
        Ok(())
    }

    fn resume_and_wait(&mut self, thread: ThreadId, mode: ResumeMode) -> Result<()> {
        self.resume_in(thread, mode)?;
        let is_vfork = mode == ResumeMode::Vfork;
        loop {
            match self.wait_while(&[thread], |_, tracee| tracee.stop.is_none()) {
                Err(ProcessError::ThreadStuck { .. }) if is_vfork => {}
                outcome => {
                    self.clear_mode(thread);
                    return outcome;
                }
            }
        }
    }

    /// Runs a thread that is held or paused to the stop that ends `mode`.
    pub(super) fn run_until_stop(&mut self, thread: ThreadId, mode: ResumeMode) -> Result<()> {
        if self.tracee(thread)?.stop.is_some_and(|stop| stop.by_job_control) {
            return Err(ProcessError::JobStopped(thread));
        }
        self.resume_and_wait(thread, mode)
    }
}
