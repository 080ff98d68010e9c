//! Handling each stop that `waitid` reports.

use libc::c_int;

use super::ptrace::{self, Report, Request, SYSCALL_STOP, SignalInfo, signal_bit};
use super::stopping::interrupt;
use super::suspend::SuspendBlocker;
use super::tracee::{PtraceStop, ResumeMode, Tracee};
use super::{Event, Tracer, TrapKind};
use crate::arch::Context;
use crate::process::Status;
use crate::{Address, Thread, ThreadId};

impl Tracer {
    /// Deals with one report, if there is any.
    pub(super) fn handle_any_report(&mut self) -> bool {
        match ptrace::peek(None) {
            None => false,
            // That one hides all the reports behind it.
            Some((thread, report)) if self.is_already_handled(thread, report) => {
                self.ids().into_iter().any(|it| self.handle_report(it))
            }
            Some((thread, report)) => {
                self.on_report(thread, report);
                true
            }
        }
    }

    /// Deals with one thread's report, if there is any.
    pub(super) fn handle_report(&mut self, thread: ThreadId) -> bool {
        let report = ptrace::peek(Some(thread)).filter(|&(_, report)| !self.is_already_handled(thread, report));
        report.map(|(_, report)| self.on_report(thread, report)).is_some()
    }

    fn is_already_handled(&self, thread: ThreadId, report: Report) -> bool {
        let stop = self.tracees.get(&thread).and_then(|tracee| tracee.stop);
        self.exit.is_some() && thread == self.main_thread() || stop.and_then(|it| it.untaken_report()) == Some(report)
    }

    fn on_report(&mut self, thread: ThreadId, report: Report) {
        let Report::Stopped { signal, event } = report else { return self.on_end(thread, report) };
        if event == libc::PTRACE_EVENT_EXEC {
            // Until then, the kernel refuses every request for a thread whose id has changed.
            ptrace::take_stop(thread);
        }
        // A thread that SIGKILL has woken reports its end next.
        let Ok(context) = ptrace::context(thread) else { return };
        if event == libc::PTRACE_EVENT_EXEC {
            self.on_exec(thread);
        } else if !self.tracees.contains_key(&thread) {
            if !self.process.has_thread(thread) {
                return self.on_foreign_stop(thread, signal, event);
            }
            self.tracees.insert(thread, Tracee { cloning: true, ..Tracee::default() });
        }
        let by_job_control = event == libc::PTRACE_EVENT_STOP && signal != libc::SIGTRAP;
        let context = self.preserve_wait(thread, context);
        let mut stop = PtraceStop { context, signal: 0, by_job_control };
        let mut must_stay = false;
        match event {
            0 if signal == SYSCALL_STOP && self.mode(thread) == Some(ResumeMode::Syscall) => self.clear_mode(thread),
            0 if signal == SYSCALL_STOP && context.is_entering_syscall() && self.reports_syscalls(thread) => {
                let (number, arguments) = (context.syscall_number() as i64, context.syscall_arguments());
                self.events.push_back(Event::Syscall { thread, number, arguments });
            }
            0 if signal == SYSCALL_STOP => {
                if context.has_returned_from(libc::SYS_rt_sigprocmask) {
                    let tracee = self.tracees.entry(thread).or_default();
                    tracee.is_setting_mask = false;
                    tracee.signal.unblock(thread, &self.chooser);
                }
                return self.continue_transient(thread, 0);
            }
            0 => must_stay = self.on_signal(thread, &mut stop),
            // The signal of a hit that an interrupt has overtaken comes before the next instruction.
            libc::PTRACE_EVENT_STOP if !by_job_control && self.has_signal_of_ours(thread, context.pc()) => {
                return self.restart(thread, 0);
            }
            libc::PTRACE_EVENT_STOP => {
                self.leave_copy(thread, &mut stop.context, None);
                self.account(thread, &stop.context, false);
                self.review_signal(thread);
            }
            libc::PTRACE_EVENT_VFORK if self.breakpoints.any_armed() => {
                let child = ptrace::event_thread(thread).ok();
                self.tracees.entry(thread).or_default().vforked = child;
                self.step_over_queue.push(thread);
            }
            _ => {
                match event {
                    libc::PTRACE_EVENT_EXEC => {}
                    libc::PTRACE_EVENT_VFORK_DONE => self.end_vfork(thread),
                    _ => self.on_clone(thread),
                }
                return self.continue_transient(thread, 0);
            }
        }
        self.record_stop(thread, stop, must_stay);
    }

    /// Records a stop, and lets the thread go on unless it has a reason to stay.
    fn record_stop(&mut self, thread: ThreadId, stop: PtraceStop, must_stay: bool) {
        let Some(tracee) = self.tracees.get_mut(&thread) else { return };
        tracee.passed = tracee.passed.filter(|&address| address == stop.context.pc());
        let has_hits = !tracee.hits.is_empty();
        if has_hits {
            tracee.mode = None;
            self.hit_queue.extend(tracee.hits.iter().map(|_| thread));
        }
        // A thread is kept at the delivery of its own signal only where it must not move at all.
        if stop.signal != 0 && !has_hits && !must_stay && tracee.passed.is_none() {
            return self.continue_transient(thread, stop.signal);
        }
        tracee.stop = Some(stop);
        if stop.signal == 0 {
            ptrace::take_stop(thread);
        }
        self.continue_thread(thread);
    }

    /// Lets a thread leave a stop that is not recorded. If it is to stay or be detached, it stops again before its
    /// next instruction.
    fn continue_transient(&mut self, thread: ThreadId, signal: c_int) {
        // A handler runs with a mask of its own.
        let may_block =
            signal != 0 && self.tracees.get(&thread).is_some_and(|it| it.signal.is_maskable() && it.is_armed());
        if self.must_stay_stopped(thread) || (may_block || !self.needs(thread)) && self.mode(thread).is_none() {
            interrupt(thread);
        }
        self.restart(thread, signal);
    }

    fn restart(&self, thread: ThreadId, signal: c_int) {
        let _ = self.tracees.get(&thread).map_or(Request::Continue, Tracee::request).send(thread, signal);
    }

    fn reports_syscalls(&self, thread: ThreadId) -> bool {
        self.tracees.get(&thread).is_some_and(|tracee| tracee.stops_at_syscalls && tracee.mode.is_none())
    }

    fn mode(&self, thread: ThreadId) -> Option<ResumeMode> {
        self.tracees.get(&thread)?.mode
    }

    /// True if the thread must not move, though the signal is its own.
    fn on_signal(&mut self, thread: ThreadId, stop: &mut PtraceStop) -> bool {
        let Ok(info) = ptrace::signal_info(thread) else { return false };
        let by_breakpoint = is_breakpoint_trap(info) && self.breakpoints.is_known(stop.context.pc() - 1);
        if by_breakpoint {
            self.hit_in_code(thread, stop.context.pc() - 1, &mut stop.context);
        }
        self.leave_stub(thread, &mut stop.context);
        self.leave_copy(thread, &mut stop.context, Some(info));
        let tracee = self.tracees.entry(thread).or_default();
        let by_stub = self.stubs.may_have_sent(info) && std::mem::take(&mut tracee.expects_stub_signal);
        let (mode, by_slot) = (tracee.mode, tracee.sent_by_slot(info));
        let has_hit = self.account(thread, &stop.context, by_slot);
        // The kernel sends this in place of a real-time signal for which it has no room.
        let is_overflow_signal = has_hit && (info.signal, info.code) == (libc::SIGIO, libc::SI_KERNEL);
        if by_breakpoint || by_stub || by_slot || is_overflow_signal {
            return false;
        }
        let is_step_trap = info.signal == libc::SIGTRAP && (1..libc::SI_KERNEL).contains(&info.code);
        if is_step_trap && matches!(mode, Some(ResumeMode::Step | ResumeMode::StepOver)) {
            self.clear_mode(thread);
            return false;
        }
        stop.signal = info.signal;
        if self.tracees.entry(thread).or_default().signal.yields_to(thread, info.signal, &mut self.chooser) {
            self.review_signal(thread);
        }
        let is_caught = self.catches_faults && (is_fault(info) || info.signal == libc::SIGABRT);
        if is_caught {
            let address = if is_fault(info) { info.address } else { Address::NULL };
            let thread = Thread { id: thread, registers: stop.context.registers() };
            self.events.push_back(Event::Fault { thread, signal: info.signal, address });
        }
        let must_stay = is_caught || mode == Some(ResumeMode::StepOver);
        if must_stay {
            self.clear_mode(thread);
        }
        must_stay
    }

    /// Puts a thread back at the breakpoint instruction or stub's jump that it has hit.
    pub(super) fn hit_in_code(&mut self, thread: ThreadId, site: Address, context: &mut Context) {
        context.rewind_to(site);
        let _ = ptrace::set_context(thread, context);
        let tracee = self.tracees.entry(thread).or_default();
        tracee.passed = Some(site);
        let here = self.traps.iter().filter(|trap| trap.address == site && trap.kind == TrapKind::Execute);
        tracee.hits.extend(here.filter(|trap| trap.covers(thread)));
    }

    /// Moves a thread from either end of a detour's copy to the same place in the original.
    fn leave_copy(&mut self, thread: ThreadId, context: &mut Context, signal: Option<SignalInfo>) {
        match self.detours.around(context.pc()) {
            Some(detour) if context.pc() == detour.back => context.set_pc(detour.end()),
            Some(detour) if context.pc() == detour.copy() => {
                context.set_pc(detour.site);
                // A fault's handler must see the instruction's own address.
                let has_hit = self.breakpoints.is_armed(detour.site) || self.stubs.is_armed(detour.site);
                let passed = (has_hit && !signal.is_some_and(is_fault)).then_some(detour.site);
                self.tracees.entry(thread).or_default().passed = passed;
            }
            _ => return,
        }
        let _ = ptrace::set_context(thread, context);
    }

    /// Turns the debug registers' new counts into hits and misses. True if there was a hit.
    fn account(&mut self, thread: ThreadId, context: &Context, by_slot: bool) -> bool {
        let Some(tracee) = self.tracees.get_mut(&thread) else { return false };
        let (signal, hits) = (tracee.signal.number, tracee.hits.len());
        let is_unblocked = || by_slot || ptrace::blocked_signals(thread).is_ok_and(|it| it & signal_bit(signal) == 0);
        tracee.account(&mut self.events, |trap| match trap.kind {
            TrapKind::Execute => trap.address == context.pc(),
            // A signal that was blocked comes late, at the system call that unblocks it.
            TrapKind::Write { .. } => !context.is_in_syscall() && is_unblocked(),
        });
        let has_hit = tracee.hits.len() > hits;
        if let Some(mask_breakpoint) =
            self.chooser.mask_breakpoint().filter(|mask_breakpoint| tracee.hits.contains(mask_breakpoint))
        {
            tracee.hits.retain(|&hit| hit != mask_breakpoint);
            tracee.is_setting_mask = true;
        }
        has_hit
    }

    /// Whether a signal of ours is pending, and would be delivered. `/proc` is only asked where there is a sign of one.
    fn has_signal_of_ours(&self, thread: ThreadId, pc: Address) -> bool {
        let Some(tracee) = self.tracees.get(&thread) else { return false };
        let by_slot = (tracee.signal.is_maskable() || tracee.has_unseen_hits()).then_some(tracee.signal.number);
        let by_breakpoint = self.breakpoints.is_known(pc - 1).then_some(libc::SIGTRAP);
        let by_stub = (tracee.expects_stub_signal || self.detours.around(pc).is_some()).then_some(self.stubs.signal);
        let suspects = [by_slot, by_breakpoint, by_stub].into_iter().flatten().filter(|&signal| signal != 0);
        let suspects = suspects.fold(0, |set, signal| set | signal_bit(signal));
        suspects != 0 && Status::of(thread).is_ok_and(|it| it.mask("SigPnd") & !it.mask("SigBlk") & suspects != 0)
    }

    pub(super) fn clear_mode(&mut self, thread: ThreadId) {
        self.tracees.entry(thread).and_modify(|tracee| tracee.mode = None);
    }

    fn end_vfork(&mut self, thread: ThreadId) {
        if self.tracees.get(&thread).is_some_and(|tracee| tracee.mode == Some(ResumeMode::Vfork)) {
            self.clear_mode(thread);
        }
    }

    /// Drops a thread that has ended.
    pub(super) fn forget(&mut self, thread: ThreadId) {
        if let Some(mut tracee) = self.tracees.remove(&thread) {
            // One hit may have been on its way when the process was killed.
            let is_killed = tracee.slots.iter().filter_map(|slot| slot.unaccounted().ok()).sum::<u64>() == 1
                && !tracee.signal.is_maskable();
            tracee.account(&mut self.events, |_| is_killed);
        }
    }

    /// Polls for what the kernel does not report, and detaches from threads that are no longer needed.
    pub(super) fn audit(&mut self) {
        self.notice_exec();
        self.audit_stubs();
        self.suspend_blocker.iter_mut().for_each(SuspendBlocker::postpone_continue);
        self.tracing_all = self.needs_all_threads();
        for (&thread, tracee) in self.tracees.iter().filter(|(_, tracee)| tracee.stop.is_none()) {
            if tracee.has_unseen_hits() || !self.needs(thread) {
                interrupt(thread);
            }
        }
    }
}

fn is_breakpoint_trap(info: SignalInfo) -> bool {
    (info.signal, info.code) == (libc::SIGTRAP, libc::SI_KERNEL)
}

/// Whether an instruction raised the signal.
fn is_fault(info: SignalInfo) -> bool {
    matches!(info.signal, libc::SIGSEGV | libc::SIGBUS | libc::SIGILL | libc::SIGFPE) && info.code > 0
}
