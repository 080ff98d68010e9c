//! One traced thread.

use std::collections::VecDeque;

use libc::c_int;
use nix::errno::Errno;

use super::perf::Slot;
use super::ptrace::{Report, Request, SignalInfo};
use super::signal::StopSignal;
use super::{Event, Trap, TrapKind};
use crate::arch::Context;
use crate::{Address, ThreadId};

/// A thread in a ptrace stop.
#[derive(Clone, Copy)]
pub(super) struct PtraceStop {
    pub context: Context,
    /// The program's own signal, to be delivered when the thread goes on, or zero.
    pub signal: c_int,
    /// The process is stopped by SIGSTOP or the like, and stays so when we let go.
    pub by_job_control: bool,
}

impl PtraceStop {
    /// What waitid goes on saying of this stop, which is not taken while it holds a signal.
    pub fn untaken_report(&self) -> Option<Report> {
        (self.signal != 0).then_some(Report::Stopped { signal: self.signal, event: 0 })
    }
}

/// How far a thread runs while the others may be held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ResumeMode {
    /// Until it is stopped again.
    Continue,
    /// One instruction, or into a signal's handler.
    Step,
    /// One instruction, or up to a signal, which is not delivered.
    StepOver,
    /// To the entry of a system call or the return from one.
    Syscall,
    /// Until its vfork's child has left its memory.
    Vfork,
}

impl ResumeMode {
    fn request(self) -> Request {
        match self {
            Self::Continue | Self::Vfork => Request::Continue,
            Self::Step | Self::StepOver => Request::Step,
            Self::Syscall => Request::Syscall,
        }
    }
}

#[derive(Default)]
pub(super) struct Tracee {
    /// `None` while it runs.
    pub stop: Option<PtraceStop>,
    /// It is held for the caller, who will release it.
    pub held: bool,
    pub mode: Option<ResumeMode>,
    /// Hits that the caller has not been given yet. They hold the thread too.
    pub hits: VecDeque<Trap>,
    /// The breakpoint at which it is stopped, and which it has already hit.
    pub passed: Option<Address>,
    /// It is stopped at a vfork, and this is the child.
    pub vforked: Option<ThreadId>,
    /// It has just cloned, or been cloned.
    pub cloning: bool,
    /// It has been taken out of a stub, whose signal may still come.
    pub expects_stub_signal: bool,
    /// It has passed the breakpoint on `sigprocmask`, and is stopped again when its system call returns.
    pub is_setting_mask: bool,
    /// The caller is to hear of its system calls.
    pub stops_at_syscalls: bool,
    pub slots: Vec<Slot>,
    pub signal: StopSignal,
}

impl Tracee {
    pub fn sent_by_slot(&self, info: SignalInfo) -> bool {
        self.signal.sender(info).is_some_and(|sender| self.slots.iter().any(|slot| slot.descriptor() == sender))
    }

    /// How it is to be resumed.
    pub fn request(&self) -> Request {
        let freely = if self.is_setting_mask || self.stops_at_syscalls { Request::Syscall } else { Request::Continue };
        self.mode.map_or(freely, ResumeMode::request)
    }

    pub fn is_armed(&self) -> bool {
        self.slots.iter().any(|slot| slot.is_on)
    }

    pub fn has_unseen_hits(&self) -> bool {
        self.slots.iter().any(|slot| slot.is_on && slot.unaccounted().is_ok_and(|hits| hits > 0))
    }

    /// Compares the kernel's counts with what was seen. The counts are the truth, as signals can merge, be overtaken or
    /// be blocked. `stands_at` says whether the thread is where the last hit of a trap left it.
    pub fn account(&mut self, events: &mut VecDeque<Event>, is_at: impl Fn(Trap) -> bool) {
        for slot in self.slots.iter_mut().filter(|slot| slot.is_on) {
            let (trap, mut count) = (slot.trap, slot.take_hits().unwrap_or(0));
            if count > 0 && is_at(trap) {
                count -= 1;
                self.hits.push_back(trap);
                if trap.kind == TrapKind::Execute {
                    self.passed = Some(trap.address);
                }
            }
            if count > 0 {
                events.push_back(Event::Missed { trap, count });
            }
        }
    }

    /// Makes the debug registers hold `traps`, with one system call for each that changes.
    pub fn load_debug_registers(
        &mut self,
        thread: ThreadId,
        traps: &[Trap],
        events: &mut VecDeque<Event>,
    ) -> Result<(), (Trap, Errno)> {
        let is_spare = |slot: &Slot| !slot.is_on || !traps.contains(&slot.trap);
        if self.stop.is_none() {
            for slot in self.slots.iter_mut().filter(|slot| slot.is_on && is_spare(slot)) {
                slot.disarm().map_err(|errno| (slot.trap, errno))?;
                // One hit may be on its way to a stop, and is no longer wanted.
                if let Ok(count @ 2..) = slot.take_hits() {
                    events.push_back(Event::Missed { trap: slot.trap, count });
                }
            }
        }
        for &trap in traps {
            if !self.slots.iter().any(|slot| slot.is_on && slot.trap == trap) {
                let armed = match self.slots.iter_mut().find(|slot| is_spare(slot)) {
                    Some(slot) => slot.arm(trap),
                    None => Slot::open(thread, trap, self.signal.number).map(|slot| self.slots.push(slot)),
                };
                armed.map_err(|errno| (trap, errno))?;
            }
        }
        let mut left_over = self.slots.iter_mut().filter(|slot| slot.is_on && is_spare(slot));
        left_over.try_for_each(|slot| slot.disarm().map_err(|errno| (slot.trap, errno)))
    }
}
