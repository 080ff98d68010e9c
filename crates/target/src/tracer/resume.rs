//! Letting stopped threads go on.

use super::ptrace::{self, Request, signal_bit};
use super::tracee::Errand;
use super::{Event, Result, Tracer};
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
    pub(super) fn stays(&self, thread: ThreadId) -> bool {
        let Some(tracee) = self.tracees.get(&thread) else { return false };
        let has_faulted =
            || self.events.iter().any(|it| matches!(it, Event::Fault { thread: at, .. } if at.id == thread));
        !tracee.hits.is_empty() || (tracee.errand.is_none() && (self.still || tracee.held || has_faulted()))
    }

    /// Whether an errand would move a stopped thread.
    pub(super) fn can_run(&self, thread: ThreadId) -> bool {
        let tracee = self.tracees.get(&thread).filter(|tracee| tracee.hits.is_empty());
        tracee.and_then(|tracee| tracee.stop).is_some_and(|stop| !stop.by_job_control)
    }

    pub(super) fn go_all(&mut self) {
        self.ids().into_iter().for_each(|thread| self.go(thread));
    }

    /// Resumes a stopped thread, or detaches from it, unless it has a reason to stay.
    pub(super) fn go(&mut self, thread: ThreadId) {
        let Some(stop) = self.tracees.get(&thread).and_then(|tracee| tracee.stop) else { return };
        if self.stays(thread) {
            return;
        }
        if self.must_go_alone(thread) {
            if !self.soloists.contains(&thread) {
                self.soloists.push(thread);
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
        if tracee.signal.is_exposed() && tracee.is_armed() {
            tracee.signal.unblock(thread, &self.chooser);
        }
        // These fail only for a thread that was killed, which reports its end.
        let _ = match tracee.errand {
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

    /// The breakpoint instruction or stub's jump that a thread has hit and still stands on.
    fn trap_under(&self, thread: ThreadId) -> Option<Address> {
        let tracee = self.tracees.get(&thread)?;
        let pc = tracee.stop?.context.pc();
        tracee.passed.filter(|&site| site == pc && (self.breakpoints.is_armed(site) || self.stubs.is_patched(site)))
    }

    fn breakpoint_under(&self, thread: ThreadId) -> Option<Address> {
        self.trap_under(thread).filter(|&site| self.breakpoints.is_armed(site) && self.can_run(thread))
    }

    /// Breakpoint instructions must be taken out for this thread to go on, and no other may slip through meanwhile.
    fn must_go_alone(&self, thread: ThreadId) -> bool {
        self.breakpoint_under(thread).is_some_and(|site| self.detours.of(site).is_none())
            || self.tracees.get(&thread).is_some_and(|it| it.vforked.is_some())
    }

    pub(super) fn run_soloists(&mut self) -> Result<()> {
        if self.soloists.is_empty() || self.still {
            return Ok(());
        }
        for thread in std::mem::take(&mut self.soloists) {
            if let Some(site) = self.breakpoint_under(thread).filter(|&site| !self.detours.was_tried(site)) {
                // Without a detour the thread is stepped over the breakpoint, which is only slower.
                let _ = self.make_detour(site, 1, thread);
            }
            self.go(thread);
        }
        if self.soloists.is_empty() {
            return Ok(());
        }
        self.with_all_still(|tracer| {
            while let Some(thread) = tracer.soloists.pop() {
                if tracer.tracees.get(&thread).is_some_and(|tracee| !tracee.held && tracee.hits.is_empty()) {
                    tracer.go_alone(thread)?;
                }
            }
            Ok(())
        })
    }

    /// Does `work` while every thread stands still.
    pub(super) fn with_all_paused(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        self.with_all_still(|tracer| tracer.halt_all().and_then(|()| work(tracer)))
    }

    /// The same for the threads that are traced.
    fn with_all_still(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let (was_still, execs) = (std::mem::replace(&mut self.still, true), self.execs);
        let outcome = self.halt(&self.ids()).and_then(|()| work(self));
        if self.execs == execs {
            self.still = was_still;
        }
        self.go_all();
        outcome
    }

    /// Takes a thread past what it must pass alone. The others stand still.
    fn go_alone(&mut self, thread: ThreadId) -> Result<()> {
        if let Some(child) = self.tracee(thread)?.vforked.take() {
            // The child shares the parent's memory, and has no tracer to step it over breakpoints.
            self.breakpoints.known().for_each(|address| self.breakpoints.lift(&self.image, address));
            self.set_free(child);
            let outcome = self.finish_errand(thread, Errand::Vfork);
            self.breakpoints.known().for_each(|address| self.breakpoints.lower(&self.image, address));
            return outcome;
        }
        let Some(address) = self.breakpoint_under(thread) else { return Ok(()) };
        // A handler that ran first would return to the breakpoint, and hit it a second time.
        let Ok(mask) = ptrace::blocked_signals(thread) else { return Ok(()) };
        let _ = ptrace::set_blocked_signals(thread, mask | !FAULTS);
        self.breakpoints.lift(&self.image, address);
        self.tracee(thread)?.passed = None;
        let outcome = self.finish_errand(thread, Errand::StepOver);
        self.breakpoints.lower(&self.image, address);
        let _ = ptrace::set_blocked_signals(thread, mask);
        outcome
    }

    /// Starts a stopped thread on an errand.
    pub(super) fn send_on(&mut self, thread: ThreadId, errand: Errand) -> Result<()> {
        if self.must_go_alone(thread) || (errand == Errand::Step && self.breakpoint_under(thread).is_some()) {
            self.with_all_still(|tracer| tracer.go_alone(thread))?;
            if errand == Errand::Step {
                return Ok(());
            }
        }
        if self.can_run(thread) {
            self.tracee(thread)?.errand = Some(errand);
            self.go(thread);
        }
        Ok(())
    }

    fn finish_errand(&mut self, thread: ThreadId, errand: Errand) -> Result<()> {
        self.send_on(thread, errand)?;
        let is_vfork = errand == Errand::Vfork;
        loop {
            match self.serve_while(&[thread], |_, tracee| tracee.stop.is_none()) {
                Err(ProcessError::ThreadStuck { .. }) if is_vfork => {}
                outcome => {
                    self.end_errand(thread);
                    return outcome;
                }
            }
        }
    }

    /// Runs a thread that is held or paused to the end of an errand.
    pub(super) fn run_errand(&mut self, thread: ThreadId, errand: Errand) -> Result<()> {
        if self.tracee(thread)?.stop.is_some_and(|stop| stop.by_job_control) {
            return Err(ProcessError::JobStopped(thread));
        }
        self.finish_errand(thread, errand)
    }
}
