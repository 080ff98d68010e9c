//! Breakpoints in an attached process where `perf_event_open` is denied.
//!
//! A function's first instructions become a jump to a stub, which raises a signal that is ignored by default. If tospace
//! dies, the jump stays, and the stub switches itself off at the first hit that no tracer intercepts.

use libc::c_int;
use rustc_hash::FxHashMap;

use super::binaries::Code;
use super::detours::Detour;
use super::ptrace::{self, SignalInfo};
use super::{Event, Result, Tracer, Trap, TrapKind};
use crate::arch::Context;
use crate::arch::relocate::{self, JUMP_LENGTH, is_under_jump, jump};
use crate::arch::stub::{self, FRAME_WORDS, Switch};
use crate::{Address, Mapping, Memory, PAGE, ProcessError, Target, Thread, ThreadId};

/// How long a function is taken to be if it has no call frame information.
const FUNCTION_BYTES: u64 = 16 << 10;
/// How often a thread is let run to get it out of the way.
const MAX_BRIEF_RUNS: usize = 20;
const ACTION: &str = "set a breakpoint without perf_event_open";

#[derive(Default)]
pub(super) struct Stubs {
    /// Each site that jumps to its stub, with the thread that its switch names.
    patched: FxHashMap<Address, u32>,
    /// Zero until it is chosen.
    pub signal: c_int,
    /// Saves a look at `/proc` each time a trap moves.
    inner_ids: FxHashMap<ThreadId, u32>,
}

impl Stubs {
    pub fn is_patched(&self, site: Address) -> bool {
        self.patched.contains_key(&site)
    }

    pub fn is_armed(&self, site: Address) -> bool {
        self.patched.get(&site).is_some_and(|&thread| thread != 0)
    }

    pub fn stops_any_thread(&self) -> bool {
        self.patched.values().any(|&thread| thread == Switch::ANY_THREAD)
    }

    pub fn any_patched(&self) -> bool {
        !self.patched.is_empty()
    }

    pub fn may_have_sent(&self, info: SignalInfo) -> bool {
        (info.signal, info.code) == (self.signal, libc::SI_TKILL)
    }
}

impl Tracer {
    /// The refusal that the first breakpoint would meet under seccomp, where that can be told with no thread stopped.
    pub fn foreseen_refusal(&self) -> Option<ProcessError> {
        let needs_stub = self.child.is_none() && !self.stubs.any_patched() && self.watchpoints().is_err();
        (needs_stub && self.has_unknown_filter(self.main_thread()))
            .then_some(ProcessError::Seccomp { action: ACTION, answer: super::seccomp::Seccomp::Unknown })
    }

    /// Makes the stubs stop at `traps`, whose threads are traced, and at nothing else.
    ///
    /// After being `idle`, with no thread traced, another tospace may have taken a jump out.
    pub(super) fn switch_stubs(&mut self, traps: &[Trap], idle: bool) -> Result<()> {
        let mut wanted: FxHashMap<_, _> = self.stubs.patched.keys().map(|&site| (site, 0)).collect();
        for trap in traps {
            let inner = |id| *self.stubs.inner_ids.entry(id).or_insert_with(|| self.process.inner_thread_id(id));
            let thread = trap.thread.map_or(Switch::ANY_THREAD, inner);
            let named = wanted.entry(trap.address).or_default();
            *named = if [0, thread].contains(named) { thread } else { Switch::ANY_THREAD };
        }
        if !self.tracing_all && wanted.values().any(|&thread| thread == Switch::ANY_THREAD) {
            self.trace_all()?;
        }
        let is_intact = |site| self.stubs.is_patched(site) && (!idle || self.jump_is_in(site));
        let new: Vec<_> = traps.iter().map(|trap| trap.address).filter(|&site| !is_intact(site)).collect();
        if !new.is_empty() {
            self.with_all_paused(|tracer| new.iter().try_for_each(|&site| tracer.patch(site)))?;
        }
        wanted.retain(|site, thread| self.stubs.patched.get(site) != Some(thread));
        wanted.into_iter().try_for_each(|(site, thread)| self.switch(site, thread))
    }

    fn switch(&mut self, site: Address, thread: u32) -> Result<()> {
        let Some(detour) = self.detours.of(site) else { return Ok(()) };
        self.mem.write(detour.switch(), &Switch { thread, signal: self.stubs.signal }.bytes())?;
        self.stubs.patched.insert(site, thread);
        Ok(())
    }

    fn jump_is_in(&self, site: Address) -> bool {
        let expected = self.detours.of(site).and_then(|detour| jump(site, detour.stub).ok());
        expected.is_some_and(|expected| self.process.bytes(site, JUMP_LENGTH) == Ok(expected))
    }

    /// Every thread is stopped.
    fn patch(&mut self, site: Address) -> Result<()> {
        let refuse = |why| ProcessError::NoStub { address: site, why };
        let can_inject = |thread: &&Thread| self.stop(thread.id).is_ok_and(|stop| stop.signal == 0);
        let injector = self.threads().iter().find(can_inject).map_or(self.main_thread(), |thread| thread.id);
        if self.stubs.signal == 0 {
            self.stubs.signal = self.chooser.choose_ignored(injector);
        }
        // Each thread has filters of its own, and any thread that passes the site runs the stub.
        self.ids().into_iter().try_for_each(|thread| self.require_syscalls(thread, &stub::SYSCALLS, ACTION))?;
        let detour = self.make_detour(site, JUMP_LENGTH, injector)?;
        if self.may_branch_under_jump(&detour) {
            return Err(refuse("a branch may lead into the five bytes that a jump would take"));
        }
        // One write is all or nothing only within a page.
        if site.0 % PAGE > PAGE - JUMP_LENGTH as u64 {
            return Err(refuse("its first five bytes span two pages"));
        }
        let is_under_patch =
            |tracer: &Self, thread: &Thread| tracer.resume_addresses(thread).any(|pc| is_under_jump(site, pc));
        let overlaps = |other: &Detour| other.site < detour.end() && site < other.end();
        if self
            .stubs
            .patched
            .keys()
            .filter_map(|&other| self.detours.of(other))
            .any(|it| it.site != site && overlaps(it))
        {
            return Err(refuse("another stop is too close to it"));
        }
        if !self.run_while(is_under_patch)? {
            return Err(refuse("a thread stays within its first five bytes"));
        }
        self.switch(site, 0)?;
        self.mem.write(site, &jump(site, detour.stub).map_err(refuse)?)
    }

    /// A site is the entry of a function, or the place that a call returns to.
    fn may_branch_under_jump(&self, Detour { site, original, .. }: &Detour) -> bool {
        if relocate::first_length(original) >= JUMP_LENGTH {
            return false;
        }
        let mappings = self.process.mappings().unwrap_or_default();
        let Some(code) = Mapping::holding(&mappings, *site).and_then(|it| Code::of(&self.process, it)) else {
            return true;
        };
        let is_entry = || !relocate::ends_with_call(&self.process.bytes_up_to(*site - 8, 8));
        let function = code.function_around(*site).or_else(|| is_entry().then(|| *site..*site + FUNCTION_BYTES));
        let Some(function) = function else { return true };
        // The file has the branches that our other jumps now cover.
        let bytes = |range| code.bytes(range);
        relocate::branches_under_jump(bytes(&function), function.start, *site)
            || function.start != *site
                && relocate::any_long_branch_under_jump(bytes(&code.range), code.range.start, *site)
    }

    /// In a pause, lets the threads that are `misplaced` run until none is. False if some still are.
    pub(super) fn run_while(&mut self, misplaced: impl Fn(&Self, &Thread) -> bool) -> Result<bool> {
        for _ in 0..MAX_BRIEF_RUNS {
            let threads = self.threads().into_iter().filter(|thread| misplaced(self, thread));
            let ids: Vec<_> = threads.map(|thread| thread.id).collect();
            if ids.is_empty() {
                return Ok(true);
            }
            self.run_briefly(&ids)?;
        }
        Ok(false)
    }

    /// Gives the target its own code back.
    pub(super) fn unpatch(&mut self) -> Result<()> {
        if !self.stubs.any_patched() {
            return Ok(());
        }
        self.with_all_paused(|tracer| {
            for site in std::mem::take(&mut tracer.stubs.patched).into_keys() {
                if let Some(detour) = tracer.detours.of(site).filter(|_| tracer.jump_is_in(site)) {
                    tracer.mem.write(site, &detour.original[..JUMP_LENGTH])?;
                }
            }
            Ok(())
        })
    }

    /// If a signal has stopped a thread in a stub, puts it back at the site as it came, and notes the hit. A signal of
    /// the program's own that the stub let through is blocked again, and so goes back into its queue.
    pub(super) fn leave_stub(&mut self, thread: ThreadId, context: &mut Context) {
        let Some(detour) = self.detours.around(context.pc()) else { return };
        let (site, offset) = (detour.site, context.pc() - detour.stub);
        if ![stub::unblocked_at(), stub::raised_at()].contains(&offset) {
            return;
        }
        let frame = self.process.words(context.registers().sp(), FRAME_WORDS);
        let Some(frame) = frame.ok().and_then(|words| words.try_into().ok()) else { return };
        let _ = ptrace::set_blocked_signals(thread, stub::unwind(context, frame));
        self.tracees.entry(thread).or_default().expects_stub_signal |= offset == stub::raised_at();
        self.hit_in_code(thread, site, context);
    }

    /// Switches on again the stubs that a hit found no tracer for: one in a vfork's child, say.
    pub(super) fn audit_stubs(&mut self) {
        let is_off = |site| self.detours.of(site).is_some_and(|it| self.process.u32(it.switch()) == Ok(0));
        let executes = self.traps.iter().filter(|trap| trap.kind == TrapKind::Execute);
        let failed: Vec<_> =
            executes.filter(|it| self.stubs.is_armed(it.address) && is_off(it.address)).copied().collect();
        for trap in failed {
            let _ = self.switch(trap.address, self.stubs.patched[&trap.address]);
            self.events.push_back(Event::Missed { trap, count: 0 });
        }
    }
}
