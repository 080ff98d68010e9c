//! Stopping a process's threads, and trapping them.
//!
//! Whatever moment tospace dies at, the kernel lets an attached process run on unharmed: its traps go with our
//! descriptors, and a signal that we were about to pass on is still delivered.

mod binaries;
mod call;
mod children;
mod code;
mod detours;
mod events;
mod faults;
mod guard;
mod lifecycle;
mod pending_detach;
mod perf;
pub(crate) mod ptrace;
mod reports;
mod restart;
mod resume;
mod seccomp;
mod signal;
mod sleep_time;
mod stopping;
mod stubs;
mod suspend;
mod syscall;
mod tracee;
mod trampolines;
mod traps;
mod wakeup;

use std::cell::OnceCell;
use std::collections::VecDeque;
use std::marker::PhantomData;
use std::process::Child;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use tospace_protocol::Exited;

pub use call::{Argument, CallStubs};

pub use children::{Fork, ForkHandler};
pub use events::Event;
pub use guard::{Held, PauseGuard};
pub use pending_detach::detach_pending;
pub use seccomp::Seccomp;
pub use wakeup::Waker;

use self::children::Launched;
use self::code::{Breakpoints, ProcMem};
use self::tracee::{PtraceStop, ResumeMode, Tracee};
use self::wakeup::Wakeup;
use crate::arch::Context;
use crate::{Address, Process, ProcessError, Registers, Target, Thread, ThreadId};

type Result<T> = std::result::Result<T, ProcessError>;

/// How often `wait` polls for what the kernel does not report: an exec by an untraced thread, and hits that caused no stop.
const AUDIT_INTERVAL: Duration = Duration::from_millis(250);

/// `run_briefly` lets threads run for the first of these, and doubles that for those that have not moved: up to the second,
/// or to the third for a thread that lacks a processor.
const BRIEF_RUN: Duration = Duration::from_micros(50);
const BLOCKED_RUN: Duration = Duration::from_millis(3);
const STARVED_RUN: Duration = Duration::from_millis(500);

/// A place at which threads stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Trap {
    pub address: Address,
    /// `None` for every thread, those that start later included.
    pub thread: Option<ThreadId>,
    pub kind: TrapKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TrapKind {
    /// Stops before the instruction at the address.
    Execute,
    /// Stops after an instruction that wrote any of these bytes. The kernel's own writes are not seen.
    Write { length: u8 },
}

impl Trap {
    fn covers(&self, thread: ThreadId) -> bool {
        self.thread.is_none_or(|only| only == thread)
    }
}

/// Controls one process. A thread of the process is traced only while it is paused, or a trap needs it.
///
/// ptrace ties a tracee to the thread that traces it, so a tracer stays on its thread, which has one at a time. That
/// thread must keep calling [`wait`](Self::wait) while traps are armed: until then, a thread with a signal stays stopped.
pub struct Tracer {
    process: Arc<Process>,
    /// The process, if we launched it.
    child: Option<Launched>,
    on_fork: Option<ForkHandler>,
    mem: ProcMem,
    wakeup: Wakeup,
    tracees: FxHashMap<ThreadId, Tracee>,
    /// Every thread without a resume mode stays where it stops.
    is_paused: bool,
    /// Every thread is traced, and stays so.
    tracing_all: bool,
    traps: Vec<Trap>,
    /// Those of `traps` that are in debug registers.
    hardware: Vec<Trap>,
    breakpoints: Breakpoints,
    detours: detours::Detours,
    stubs: stubs::Stubs,
    trampolines: trampolines::Slots,
    seccomp: seccomp::Policy,
    repeated_waits: restart::RepeatedWaits,
    /// Set from [`guard`](Self::guard) until the next resume of every thread.
    guarded: Option<Weak<guard::Token>>,
    /// The threads that the last [`resume_but`](Self::resume_but) did not resume.
    left_held: Vec<ThreadId>,
    /// In a pause of many threads: those to resume first, in order.
    busiest: Vec<ThreadId>,
    catches_faults: bool,
    perf_denial: OnceCell<Option<String>>,
    chooser: signal::SignalChooser,
    /// Threads with unreported hits, in order.
    hit_queue: VecDeque<ThreadId>,
    /// Threads that must step over a breakpoint, or finish a vfork, while all the others are stopped.
    step_over_queue: Vec<ThreadId>,
    events: VecDeque<Event>,
    exit: Option<Exited>,
    /// Counts the programs that the process has left.
    execs: u32,
    last_exec: lifecycle::LastExec,
    next_audit: Instant,
    /// How long a pause may take to stop every thread.
    max_pause: Duration,
    /// When the pause that is being made must give up.
    pause_deadline: Option<Instant>,
    /// Held while a thread of an attached process is traced.
    suspend_blocker: Option<suspend::SuspendBlocker>,
    not_send: PhantomData<*const ()>,
}

impl Tracer {
    /// Traces nothing yet.
    pub fn attach(process: Arc<Process>) -> Result<Self> {
        let mem = process.directory().and_then(|directory| ProcMem::open(&directory));
        let left = pending_detach::take(|thread| process.has_thread(thread));
        Ok(Self {
            mem: mem.map_err(|error| lifecycle::open_error(&process, error))?,
            process,
            child: None,
            on_fork: None,
            wakeup: Wakeup::new().map_err(ProcessError::system("listen for the target's stops"))?,
            tracees: left.into_iter().map(|thread| (thread, Tracee::default())).collect(),
            is_paused: false,
            tracing_all: false,
            traps: Vec::new(),
            hardware: Vec::new(),
            breakpoints: Breakpoints::default(),
            detours: detours::Detours::default(),
            stubs: stubs::Stubs::default(),
            trampolines: trampolines::Slots::default(),
            seccomp: seccomp::Policy::default(),
            repeated_waits: restart::RepeatedWaits::default(),
            guarded: None,
            busiest: Vec::new(),
            left_held: Vec::new(),
            catches_faults: false,
            suspend_blocker: None,
            perf_denial: OnceCell::new(),
            chooser: signal::SignalChooser::default(),
            hit_queue: VecDeque::new(),
            step_over_queue: Vec::new(),
            events: VecDeque::new(),
            exit: None,
            execs: 0,
            last_exec: lifecycle::LastExec::Reported,
            next_audit: Instant::now() + AUDIT_INTERVAL,
            max_pause: Duration::MAX,
            pause_deadline: None,
            not_send: PhantomData,
        })
    }

    pub fn process(&self) -> &Arc<Process> {
        &self.process
    }

    /// The launched process, for its pipes.
    pub fn child(&mut self) -> Option<&mut Child> {
        match &mut self.child {
            Some(Launched::Spawned(child)) => Some(child),
            _ => None,
        }
    }

    pub fn waker(&self) -> Waker {
        self.wakeup.waker()
    }

    /// Stops every thread, and gives them in the order of their ids. A failure ends the holds that
    /// [`resume_but`](Self::resume_but) left, so that no thread waits for a pause that did not come.
    pub fn pause(&mut self) -> Result<Vec<Thread>> {
        let was_paused = std::mem::replace(&mut self.is_paused, true);
        if !was_paused {
            self.repeated_waits.time_sleeps(|| self.process.tasks().unwrap_or_default());
        }
        let execs = self.execs;
        // No unwinder and no runtime knows a pc in a detour.
        let in_detour = |tracer: &Self, thread: &Thread| tracer.detours.around(thread.registers.pc()).is_some();
        self.pause_deadline = Instant::now().checked_add(self.max_pause).filter(|_| !was_paused);
        let outcome = self.stop_all();
        self.pause_deadline = None;
        let outcome = outcome.and_then(|()| self.run_while(in_detour)).map(drop);
        self.audit_stubs();
        self.notice_exec();
        if self.execs != execs || self.events.contains(&Event::Exec) {
            self.is_paused = self.child.is_some();
            self.continue_all();
            return Err(self.exited_error());
        }
        if outcome.is_err() && !was_paused {
            self.is_paused = false;
            for thread in std::mem::take(&mut self.left_held) {
                self.tracees.entry(thread).and_modify(|tracee| tracee.held = false);
            }
            self.continue_all();
        }
        outcome.map(|()| self.threads())
    }

    /// Resumes every thread, except those with a hit that `wait` has yet to report.
    pub fn resume(&mut self) -> Result<()> {
        self.resume_but(&[])
    }

    /// The same, but these threads, which are sorted, stay held until the next `resume`.
    pub fn resume_but(&mut self, held: &[ThreadId]) -> Result<()> {
        self.is_paused = false;
        held.clone_into(&mut self.left_held);
        self.guarded.take_if(|_| held.is_empty());
        self.tracing_all = self.needs_all_threads();
        self.tracees.iter_mut().for_each(|(thread, tracee)| tracee.held = held.binary_search(thread).is_ok());
        self.continue_all();
        self.suspend_blocker.take_if(|_| self.tracees.is_empty());
        self.run_step_overs()
    }

    /// Adds a thread that is held at a hit to those that [`resume_but`](Self::resume_but) left held.
    pub fn leave_held(&mut self, thread: ThreadId) {
        self.left_held.push(thread);
    }

    /// Stops one thread, until [`release`](Self::release).
    pub fn hold(&mut self, thread: ThreadId) -> Result<Thread> {
        self.notice_exec();
        self.repeated_waits.time_sleeps(|| vec![thread]);
        self.seize(&[thread])?;
        self.tracee(thread)?.held = true;
        if let Err(error) = self.stop_threads(&[thread]) {
            self.release(thread)?;
            return Err(error);
        }
        self.thread(thread)
    }

    /// Ends the hold on a thread. In a pause it goes on with the others.
    pub fn release(&mut self, thread: ThreadId) -> Result<()> {
        if let Some(tracee) = self.tracees.get_mut(&thread) {
            tracee.held = false;
            self.continue_thread(thread);
        }
        self.run_step_overs()
    }

    /// In a pause, lets some threads run for a moment. Gives every thread, as `pause` does.
    pub fn run_briefly(&mut self, threads: &[ThreadId]) -> Result<Vec<Thread>> {
        let mut lagging: Vec<_> = threads.iter().filter_map(|&thread| self.thread(thread).ok()).collect();
        let (mut moment, mut run_times) = (BRIEF_RUN, FxHashMap::default());
        loop {
            lagging.retain(|before| self.can_run(before.id) && self.thread(before.id).is_ok_and(|now| now == *before));
            if lagging.is_empty() {
                break;
            }
            let ids: Vec<_> = lagging.iter().map(|thread| thread.id).collect();
            ids.iter().try_for_each(|&thread| self.resume_in(thread, ResumeMode::Continue))?;
            std::thread::sleep(moment);
            if moment > BLOCKED_RUN {
                let may_wait = moment < STARVED_RUN.min(self.max_pause / 4);
                let mut is_starved = |thread| {
                    // One that spins is runnable too, and may stop with the same registers.
                    let now = self.process.run_time(thread).unwrap_or(0);
                    let ran = Duration::from_nanos(now.saturating_sub(*run_times.entry(thread).or_insert(now)));
                    ran < BLOCKED_RUN / 2 && self.process.is_runnable(thread)
                };
                lagging.retain(|thread| may_wait && is_starved(thread.id));
            }
            self.tracees.values_mut().for_each(|tracee| tracee.mode = None);
            self.stop_all()?;
            moment *= 2;
        }
        Ok(self.threads())
    }

    /// Runs one instruction of a stopped thread, and gives the trap that it hit, if any. The hit of a breakpoint is a
    /// step of its own, which does not move the thread.
    ///
    /// A thread in mid-step does not survive its tracer, so this is for launched children and tests.
    pub fn step(&mut self, thread: ThreadId) -> Result<(Thread, Option<Trap>)> {
        self.thread(thread)?;
        if self.tracee(thread)?.hits.is_empty() {
            self.run_until_stop(thread, ResumeMode::Step)?;
        }
        Ok((self.thread(thread)?, self.tracee(thread)?.hits.pop_front()))
    }

    /// Runs a held thread to its next entry into a system call or return from one, or to a hit.
    pub fn next_syscall(&mut self, thread: ThreadId) -> Result<Thread> {
        self.run_until_stop(thread, ResumeMode::Syscall)?;
        self.thread(thread)
    }

    /// A stopped thread.
    pub fn thread(&self, id: ThreadId) -> Result<Thread> {
        Ok(Thread { id, registers: self.stop(id)?.context.registers() })
    }

    fn stop(&self, thread: ThreadId) -> Result<PtraceStop> {
        self.tracees.get(&thread).and_then(|tracee| tracee.stop).ok_or_else(|| self.no_such_thread(thread))
    }

    /// Changes the registers of a stopped thread.
    pub fn set_registers(&mut self, thread: ThreadId, registers: &Registers) -> Result<()> {
        let mut context = self.stop(thread)?.context;
        context.set_registers(registers);
        self.set_context(thread, context)
    }

    fn set_context(&mut self, thread: ThreadId, context: Context) -> Result<()> {
        let stop = self.tracee(thread)?.stop.as_mut().ok_or(ProcessError::NoSuchThread(thread))?;
        stop.context = context;
        ptrace::set_context(thread, &stop.context).map_err(ProcessError::system("set a thread's registers"))
    }

    /// Writes to the target, whatever the protection of the pages.
    pub fn write(&self, address: Address, bytes: &[u8]) -> Result<()> {
        self.mem.write(address, bytes)
    }

    /// Detaches from every thread that is not stuck, whatever it was held for.
    fn detach_all(&mut self) {
        let _ = self.set_traps(&[]);
        self.tracees.values_mut().for_each(|tracee| tracee.hits.clear());
        let _ = self.resume().and_then(|()| self.detach_unneeded());
    }

    fn threads(&self) -> Vec<Thread> {
        let mut threads: Vec<_> = self.tracees.keys().filter_map(|&id| self.thread(id).ok()).collect();
        threads.sort_unstable_by_key(|thread| thread.id);
        threads
    }

    fn ids(&self) -> Vec<ThreadId> {
        self.tracees.keys().copied().collect()
    }

    fn tracee(&mut self, thread: ThreadId) -> Result<&mut Tracee> {
        let error = self.no_such_thread(thread);
        self.tracees.get_mut(&thread).ok_or(error)
    }

    fn main_thread(&self) -> ThreadId {
        ThreadId(self.process.pid())
    }

    fn exited_error(&self) -> ProcessError {
        ProcessError::Exited(self.process.pid())
    }

    fn no_such_thread(&self, thread: ThreadId) -> ProcessError {
        if self.exit.is_some() { self.exited_error() } else { ProcessError::NoSuchThread(thread) }
    }
}

impl Drop for Tracer {
    /// A thread that is stuck in the kernel cannot be detached. See [`detach_pending`].
    fn drop(&mut self) {
        self.on_fork = None;
        let _ = self.set_traps(&[]);
        let _ = self.unpatch();
        self.events.clear();
        self.detach_all();
        if self.exit.is_none() {
            pending_detach::add(self.ids().into_iter().chain([self.main_thread()]));
        }
    }
}
