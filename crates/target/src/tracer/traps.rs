//! Arming traps: in debug registers if possible; else as breakpoint instructions in a launched child, and as stubs in
//! an attached process.

use nix::errno::Errno;
use rustc_hash::FxHashMap;

use super::stopping::interrupt;
use super::{Event, Result, Tracer, Trap, TrapKind, perf};
use crate::arch::DEBUG_REGISTERS;
use crate::{ProcessError, ThreadId};

impl Tracer {
    /// Whether breakpoints can be set; if not, why.
    pub fn can_trap(&self) -> Result<()> {
        match self.watchpoints() {
            Err(denial) if !self.mem.is_writable() => Err(denial),
            _ => Ok(()),
        }
    }

    /// How many traps a thread's debug registers hold, or why there are none. Watchpoints always take one, and so do
    /// the breakpoints of an attached process.
    pub fn watchpoints(&self) -> Result<u32> {
        match self.perf_denial.get_or_init(perf::denial) {
            Some(denial) => Err(ProcessError::TrapsUnavailable(denial.clone())),
            None => Ok(DEBUG_REGISTERS as u32),
        }
    }

    /// Replaces the armed traps. It is cheap for what stays the same. After a failure the old set is armed.
    ///
    /// A thread's own breakpoints come first: a watchpoint for every thread that does not fit beside them is left off
    /// that one thread, which is taken to be the collector's.
    ///
    /// A breakpoint's hit that has not been given yet goes with the breakpoint.
    pub fn set_traps(&mut self, traps: &[Trap]) -> Result<()> {
        if traps == self.traps {
            return Ok(());
        }
        let before = self.traps.clone();
        let outcome = self.replace_traps(traps);
        if outcome.is_err() {
            let _ = self.replace_traps(&before);
        }
        let traps = &self.traps;
        let mut freed = Vec::new();
        for (&thread, tracee) in self.tracees.iter_mut().filter(|(_, tracee)| !tracee.hits.is_empty()) {
            tracee.hits.retain(|hit| hit.kind != TrapKind::Execute || traps.contains(hit));
            freed.push(thread);
        }
        freed.into_iter().for_each(|thread| self.continue_thread(thread));
        // Otherwise threads stay traced until the next round, so that a watchpoint that is taken out for each
        // collection does not cost a detach and an attach of them all.
        if self.traps.is_empty() {
            self.tracing_all = false;
            self.detach_unneeded()?;
        }
        outcome.and(self.run_step_overs())
    }

    fn replace_traps(&mut self, traps: &[Trap]) -> Result<()> {
        let hardware = self.choose_hardware(traps)?;
        let in_code: Vec<_> = traps.iter().copied().filter(|trap| !hardware.contains(trap)).collect();
        let uses_instructions = self.child.is_some() && !in_code.is_empty();
        if !self.tracing_all && (uses_instructions || traps.iter().any(|trap| trap.thread.is_none())) {
            self.trace_all()?;
        }
        self.seize(&traps.iter().filter_map(|trap| trap.thread).collect::<Vec<_>>())?;
        if self.child.is_some() {
            self.move_breakpoints(&in_code)?;
        } else {
            // Putting a jump in takes a pause, at whose end the threads that no trap needs are detached.
            self.traps.extend(&in_code);
            self.switch_stubs(&in_code, self.traps.len() == in_code.len())?;
        }
        traps.clone_into(&mut self.traps);
        let before = std::mem::replace(&mut self.hardware, hardware);
        let changed: Vec<_> = match before.iter().chain(&self.hardware).map(|trap| trap.thread).collect() {
            Some(threads) => threads,
            None => self.ids(),
        };
        changed.into_iter().try_for_each(|thread| self.arm(thread))
    }

    /// Makes the breakpoint instructions those of `traps`. Large sets mostly change at one place.
    fn move_breakpoints(&mut self, traps: &[Trap]) -> Result<()> {
        let old: Vec<_> = self.traps.iter().copied().filter(|trap| !self.hardware.contains(trap)).collect();
        let same = old.iter().zip(traps).take_while(|(old, new)| old == new).count();
        let (old, new) = (&old[same..], &traps[same..]);
        let same = old.iter().rev().zip(new.iter().rev()).take_while(|(old, new)| old == new).count();
        let (old, new) = (&old[..old.len() - same], &new[..new.len() - same]);
        for (done, &Trap { address, .. }) in new.iter().enumerate() {
            if !self.breakpoints.is_armed(address) {
                self.detours.check(address, &*self.process);
            }
            if let Err(error) = self.breakpoints.add(&self.mem, address) {
                new[..done].iter().for_each(|trap| self.breakpoints.remove(&self.mem, trap.address));
                return Err(error);
            }
        }
        old.iter().for_each(|trap| self.breakpoints.remove(&self.mem, trap.address));
        Ok(())
    }

    /// Those of `traps` that go into debug registers.
    fn choose_hardware(&self, traps: &[Trap]) -> Result<Vec<Trap>> {
        for &Trap { address, kind, .. } in traps {
            match kind {
                TrapKind::Write { length }
                    if !matches!(length, 1 | 2 | 4 | 8) || address.0 % u64::from(length) != 0 =>
                {
                    return Err(ProcessError::BadWatch { address, length });
                }
                _ => {}
            }
        }
        self.fit(traps.iter()).or_else(|error| match error {
            ProcessError::TooManyTraps(_) if self.child.is_none() => Err(error),
            _ => self.fit(traps.iter().filter(|trap| trap.kind != TrapKind::Execute)),
        })
    }

    /// The distinct `traps`, with the watchpoints for every thread last, if the debug registers hold the others.
    fn fit<'a>(&self, traps: impl Iterator<Item = &'a Trap>) -> Result<Vec<Trap>> {
        let is_optional = |trap: &Trap| trap.thread.is_none() && trap.kind != TrapKind::Execute;
        let (mut chosen, mut watches, mut on_all, mut on_one) = (Vec::new(), 0, 0, FxHashMap::default());
        for trap in traps {
            if chosen.contains(trap) {
                continue;
            }
            *match trap.thread {
                Some(thread) => on_one.entry(thread).or_default(),
                None if is_optional(trap) => &mut watches,
                None => &mut on_all,
            } += 1;
            if on_all + on_one.values().copied().fold(watches, u32::max) > self.watchpoints()? {
                return Err(ProcessError::TooManyTraps(trap.address));
            }
            chosen.push(*trap);
        }
        chosen.sort_by_key(is_optional);
        Ok(chosen)
    }

    /// Only a pause makes sure that no thread is being started unseen.
    pub(super) fn trace_all(&mut self) -> Result<()> {
        self.with_all_paused(|tracer| {
            tracer.tracing_all = true;
            Ok(())
        })
    }

    pub(super) fn needs_all_threads(&self) -> bool {
        self.breakpoints.any_armed() || self.stubs.stops_any_thread() || self.traps.iter().any(|it| it.thread.is_none())
    }

    /// Whether a thread stays traced while it runs.
    pub(super) fn needs(&self, thread: ThreadId) -> bool {
        self.tracing_all || self.on_fork.is_some() || self.traps.iter().any(|trap| trap.covers(thread))
    }

    /// Brings a thread's debug registers up to date.
    fn arm(&mut self, thread: ThreadId) -> Result<()> {
        self.load_debug_registers(thread).map_err(|(trap, errno)| match errno {
            Errno::ENOSPC => ProcessError::TooManyTraps(trap.address),
            _ => ProcessError::system("set a debug register through perf_event_open")(errno),
        })
    }

    /// The same where there is no caller to tell. Nobody can know how many hits will go by.
    pub(super) fn arm_or_report(&mut self, thread: ThreadId) {
        if let Err((trap, _)) = self.load_debug_registers(thread) {
            self.events.push_back(Event::Missed { trap, count: 0 });
        }
    }

    fn load_debug_registers(&mut self, thread: ThreadId) -> std::result::Result<(), (Trap, Errno)> {
        let Some(tracee) = self.tracees.get_mut(&thread) else { return Ok(()) };
        let mut traps: Vec<_> = self.hardware.iter().copied().filter(|trap| trap.covers(thread)).collect();
        if tracee.signal.number == 0 && !traps.is_empty() {
            tracee.signal.set(thread, self.chooser.choose(&self.process, thread, tracee.cloning));
            // Only a stopped thread's mask can be changed.
            if tracee.stop.is_none() && tracee.signal.is_maskable() {
                interrupt(thread);
            }
        }
        traps.extend(self.chooser.mask_breakpoint().filter(|_| tracee.signal.is_maskable() && !traps.is_empty()));
        traps.truncate(DEBUG_REGISTERS);
        match tracee.load_debug_registers(thread, &traps, &mut self.events) {
            Err((_, Errno::ESRCH)) => Ok(()),
            outcome => outcome,
        }
    }

    /// Chooses a stopped thread's signal again, as the program may have blocked or caught it, or offer a better one.
    pub(super) fn review_signal(&mut self, thread: ThreadId) {
        let Some(tracee) = self.tracees.get_mut(&thread).filter(|tracee| tracee.signal.is_maskable()) else { return };
        let signal = self.chooser.choose(&self.process, thread, tracee.cloning);
        if signal != tracee.signal.number && tracee.slots.iter().all(|slot| slot.set_signal(signal).is_ok()) {
            tracee.signal.set(thread, signal);
            if !tracee.cloning && tracee.signal.is_maskable() {
                tracee.signal.unblock(thread, &self.chooser);
            }
        }
    }
}
