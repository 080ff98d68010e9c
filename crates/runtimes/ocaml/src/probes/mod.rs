//! Makes a C stub's bugs show on its first calls.
//!
//! While a call is probed, each allocation that it makes is preceded by a minor collection. What that collection
//! vacates is put in quarantine, so a read through a stale value faults at its source line. Before each collection and
//! at the return, an audit of what the stub can reach finds stale values, missing barriers and unset fields.
//!
//! Only a use counts. A correct stub often has stale words in its frame, and never looks at them again.

mod audit;
mod call;
mod quarantine;
mod report;
mod stubs;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::HeapError;
use tospace_protocol::{Error, Finding, FindingKind};
use tospace_target::{Address, Registers, Thread};

use self::call::Call;
use self::quarantine::Quarantines;
use self::report::Report;
use self::stubs::Stubs;
use crate::layout::amd64;
use crate::layout::block::{WORD, tag};
use crate::program::Program;
use crate::program::domain::Domain;
use tospace_runtime::{Probes, Subject};

/// A verification costs about as much as the program spends on allocating this many words for each object in the heap,
/// counting [`IDLE_OBJECTS`] more for its fixed cost. So much must be allocated before the next.
const WORDS_PER_OBJECT: u64 = 48;
const IDLE_OBJECTS: u64 = 40_000;
/// One probed call in so many, and the first, is followed by a collection, for what a stub keeps between calls.
const COLLECT_AFTER: u64 = 3;

/// A function at which a probed call is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Hook {
    /// It may collect.
    Allocates,
    /// `caml_alloc_shr`, which never collects, and leaves the fields as they were.
    AllocatesOld,
    /// Another thread, or a signal's handler, may collect.
    Blocks,
    Raises,
    /// It gives this argument to the kernel, for which a quarantine is an error and no fault.
    PassesBuffer(usize),
    /// After it, memory that is in quarantine would be put to other use.
    EndsQuarantine,
    EndOfMinor,
}

#[rustfmt::skip]
const HOOKS: &[(Hook, &[&str])] = &[
    (Hook::Allocates, &[
        "caml_alloc", "caml_alloc_small", "caml_alloc_tuple", "caml_alloc_some", "caml_alloc_string",
        "caml_alloc_initialized_string", "caml_alloc_sprintf", "caml_alloc_array", "caml_alloc_float_array",
        "caml_alloc_custom", "caml_alloc_custom_mem", "caml_alloc_final", "caml_alloc_shr_check_gc", "caml_alloc_1",
        "caml_alloc_2", "caml_alloc_3", "caml_alloc_4", "caml_alloc_5", "caml_alloc_6", "caml_alloc_7", "caml_alloc_8",
        "caml_alloc_9", "caml_copy_string", "caml_copy_string_array", "caml_copy_double", "caml_copy_int32",
        "caml_copy_int64", "caml_copy_nativeint", "caml_ba_alloc", "caml_ba_alloc_dims", "caml_input_value_from_block",
        "caml_callback", "caml_callback2", "caml_callback3", "caml_callbackN", "caml_callback_exn",
        "caml_callback2_exn", "caml_callback3_exn", "caml_callbackN_exn", "caml_callback_res", "caml_callback2_res",
        "caml_callback3_res", "caml_callbackN_res", "caml_failwith", "caml_failwith_value", "caml_invalid_argument",
        "caml_raise_with_arg", "caml_raise_with_args", "caml_raise_with_string", "caml_check_urgent_gc",
        "caml_process_pending_actions", "caml_minor_collection",
    ]),
    (Hook::AllocatesOld, &["caml_alloc_shr"]),
    (Hook::Blocks, &["caml_enter_blocking_section"]),
    (Hook::Raises, &["caml_raise_exception"]),
    (Hook::EndsQuarantine, &["caml_set_minor_heap_size", "caml_shutdown"]),
];

#[rustfmt::skip]
const LIBC_HOOKS: &[(Hook, &[&str])] = &[
    (Hook::PassesBuffer(0), &["open", "stat", "lstat", "access", "unlink", "mkdir", "rmdir", "chdir", "rename", "chmod"]),
    (Hook::PassesBuffer(1), &["read", "write", "pread", "pwrite", "recv", "recvfrom", "send", "sendto", "openat"]),
    (Hook::EndsQuarantine, &["fork"]),
];

pub struct StubProbes {
    program: Arc<Program>,
    every_call: bool,
    stubs: Stubs,
    hooks: FxHashMap<Address, Hook>,
    /// Hooks that only a probed call needs are armed when one begins, and disarmed when they are hit in vain.
    armed: Vec<Address>,
    /// Innermost last.
    calls: Vec<Call>,
    quarantines: Quarantines,
    /// Words that are to be allocated before the next verification.
    debt: u64,
}

impl StubProbes {
    pub fn new(program: Arc<Program>, every_call: bool) -> Result<Self, HeapError> {
        if program.find("caml_failed_assert").is_some() {
            let name = program.module.name();
            let why = "which overwrites the minor heap: link it without -runtime-variant d";
            return Err(HeapError::Unsupported(format!("{name} has OCaml's debug runtime, {why}")));
        }
        let (stubs, libc) = (Stubs::find(&program, every_call)?, program.modules.named("libc.so"));
        let end =
            if program.series.is_multicore() { "caml_empty_minor_heap_domain_clear" } else { "caml_final_empty_young" };
        let mut hooks = FxHashMap::from_iter([(program.at(end)?, Hook::EndOfMinor)]);
        for (module, table) in [(&program.module, HOOKS), (libc.as_ref().unwrap_or(&program.module), LIBC_HOOKS)] {
            for (hook, names) in table.iter().filter(|_| !stubs.is_empty()) {
                hooks.extend(names.iter().filter_map(|name| Some((module.symbol(name)?.address, *hook))));
            }
        }
        let lasting = |(&address, hook): (&Address, &Hook)| hook.lasts().then_some(address);
        let (armed, quarantines) = (hooks.iter().filter_map(lasting).collect(), Quarantines::new(program.clone()));
        Ok(Self { program, every_call, stubs, hooks, armed, calls: Vec::new(), quarantines, debt: 0 })
    }

    fn report<'a>(&'a self, call: Option<&'a Call>) -> Report<'a> {
        Report { program: &self.program, stubs: &self.stubs, quarantines: &self.quarantines, call }
    }

    /// Takes out the thread's innermost call, if its stub is what the thread is running: not a callback from it.
    fn take_call(&mut self, thread: &Thread) -> Result<Option<(Call, Domain)>, HeapError> {
        let Some(index) = self.calls.iter().rposition(|call| call.thread == thread.id) else { return Ok(None) };
        let domain = Domain::read(&self.program, self.calls[index].state)?;
        Ok(self.calls[index].is_innermost(&self.program, &domain).then(|| (self.calls.remove(index), domain)))
    }

    fn audit(&self, subject: &mut dyn Subject, call: &Call, at: audit::Occasion) -> Result<Vec<Finding>, Error> {
        let suspects = audit::suspects(&self.program, call, &at)?;
        if suspects.is_empty() {
            return Ok(Vec::new());
        }
        self.report(Some(call)).confirmed(&*subject.view()?, &suspects, &at)
    }

    fn enter(&mut self, subject: &mut dyn Subject, thread: &Thread) -> Result<Vec<Finding>, Error> {
        let number = self.stubs.count_call(thread.registers.pc());
        let Some((call, domain)) = Call::begin(&self.program, thread, number)? else { return Ok(Vec::new()) };
        // A stub that ends with a jump to another makes no second call.
        if self.calls.iter().any(|it| it.thread == call.thread && it.is_innermost(&self.program, &domain)) {
            return Ok(Vec::new());
        }
        let findings = self.audit(subject, &call, call.occasion(domain, thread, audit::Point::Entry));
        if self.armed.len() < self.hooks.len() {
            let disarmed: Vec<_> = self.hooks.keys().filter(|hook| !self.armed.contains(hook)).copied().collect();
            self.armed.extend(disarmed);
        }
        self.calls.push(call);
        findings
    }

    fn leave(
        &mut self,
        subject: &mut dyn Subject,
        thread: &Thread,
        point: audit::Point,
    ) -> Result<Vec<Finding>, Error> {
        let Some((call, domain)) = self.take_call(thread)? else { return Ok(Vec::new()) };
        if matches!(point, audit::Point::Return(_)) && domain.local_roots() != call.local_roots {
            return Ok(vec![self.report(Some(&call)).no_camlreturn()]);
        }
        if call.number % COLLECT_AFTER == 1 {
            self.quarantines.request(subject.tracer(), &domain, None)?;
        }
        self.audit(subject, &call, call.occasion(domain, thread, point))
    }

    /// Gives `None` if the hook was hit in vain.
    fn at_hook(
        &mut self,
        subject: &mut dyn Subject,
        thread: &Thread,
        hook: Hook,
    ) -> Result<Option<Vec<Finding>>, Error> {
        let (registers, memory) = (&thread.registers, self.program.memory());
        match hook {
            Hook::EndOfMinor => {
                let state = match self.program.series.is_multicore() {
                    true => registers.argument(0),
                    false => self.program.read("Caml_state")?,
                };
                let domain = Domain::read(&self.program, Address(state))?;
                self.calls.iter_mut().for_each(|call| call.follow_minor(memory, &domain));
                let ended = self.quarantines.after_minor(subject.tracer(), thread.id, &domain)?;
                self.debt = if self.every_call && ended.is_natural { 0 } else { self.debt.saturating_sub(ended.words) };
                self.stubs.tick(ended.words);
            }
            Hook::EndsQuarantine => self.quarantines.lift_all(subject.tracer(), thread.id)?,
            Hook::Raises if self.calls.iter().any(|call| call.thread == thread.id) => {
                return self.leave(subject, thread, audit::Point::Raise(registers.argument(1))).map(Some);
            }
            Hook::PassesBuffer(index) => {
                return Ok(self.fault(thread, Address(registers.argument(index))).map(|it| vec![it]));
            }
            _ => {
                let site = memory.pointer(registers.sp())?;
                let Some((mut call, domain)) = self.take_call(thread)? else { return Ok(None) };
                let outcome = self.before_allocation(subject, thread, (&mut call, domain), hook, site);
                self.calls.push(call);
                return outcome;
            }
        }
        Ok(Some(Vec::new()))
    }

    fn before_allocation(
        &mut self,
        subject: &mut dyn Subject,
        thread: &Thread,
        (call, domain): (&mut Call, Domain),
        hook: Hook,
        site: Address,
    ) -> Result<Option<Vec<Finding>>, Error> {
        let is_own = site == call.return_address || !self.stubs.is_runtime(&self.program, site);
        if std::mem::take(&mut call.is_resuming) || !is_own || !call.count_site(site) {
            return Ok(None);
        }
        if call.is_noalloc {
            return Ok(Some(vec![self.report(Some(call)).not_noalloc(thread.registers.pc())]));
        }
        if hook == Hook::AllocatesOld {
            call.awaits_block = (thread.registers.argument(1) as u8) < tag::ABSTRACT;
            return Ok(Some(Vec::new()));
        }
        self.quarantines.request(subject.tracer(), &domain, Some((call.stub, site)))?;
        let (young_ptr, occasion) = (domain.young_ptr(), call.occasion(domain, thread, audit::Point::Allocation));
        let findings = self.audit(subject, call, occasion)?;
        call.note_allocation(site, young_ptr);
        if hook == Hook::Blocks && !self.program.series.is_multicore() {
            self.collect_first(subject, thread)?;
            call.is_resuming = true;
        }
        Ok(Some(findings))
    }

    /// OCaml 4 does not look at requests on its way into a blocking section. So the thread, which stands at the entry
    /// of that function, calls the collector, and returns there by way of a `ret`, which keeps its stack aligned.
    fn collect_first(&self, subject: &mut dyn Subject, thread: &Thread) -> Result<(), Error> {
        let (mut registers, collector) = (thread.registers, self.program.at("caml_minor_collection")?);
        let Some(Some(ret)) = self.program.with_code(collector, amd64::ALLOCATION_REACH, |code| code.any_return())
        else {
            return Ok(());
        };
        let sp = registers.sp() - 2 * WORD;
        subject.tracer().write(sp, [ret, registers.pc()].map(|address| address.0.to_le_bytes()).as_flattened())?;
        (registers.general[Registers::STACK_POINTER], registers.general[Registers::PC]) = (sp.0, collector.0);
        Ok(subject.tracer().set_registers(thread.id, &registers)?)
    }
}

impl Hook {
    fn lasts(self) -> bool {
        matches!(self, Self::EndOfMinor | Self::EndsQuarantine)
    }
}

impl Probes for StubProbes {
    fn stops(&self) -> Vec<Address> {
        let mut breakpoints: Vec<_> = self.stubs.armed().chain(self.armed.iter().copied()).collect();
        for stop in self.calls.iter().flat_map(Call::breakpoints) {
            if !breakpoints.contains(&stop) {
                breakpoints.push(stop);
            }
        }
        breakpoints
    }

    fn hit(&mut self, subject: &mut dyn Subject, thread: &Thread) -> Result<Vec<Finding>, Error> {
        let (pc, result) = (thread.registers.pc(), thread.registers.general[Registers::RESULT]);
        if let Some(call) = self.calls.iter_mut().rfind(|call| call.thread == thread.id) {
            if call.awaits_block && pc == call.site {
                call.take_block(subject.tracer(), Address(result))?;
            }
            if pc == call.ends_at {
                return self.leave(subject, thread, audit::Point::Return(result));
            }
        }
        let Some(&hook) = self.hooks.get(&pc) else {
            return if self.stubs.is_armed(pc) { self.enter(subject, thread) } else { Ok(Vec::new()) };
        };
        let findings = self.at_hook(subject, thread, hook)?;
        // A call that never returned would make every later allocation seem its own, so that hook outlasts them all.
        let is_awaited = |call: &mut Call| hook == Hook::Raises || call.bears_idle_hit();
        if findings.is_none() && !self.calls.iter_mut().any(is_awaited) {
            self.armed.retain(|&armed| armed != pc);
        }
        Ok(findings.unwrap_or_default())
    }

    fn fault(&mut self, thread: &Thread, address: Address) -> Option<Finding> {
        self.report(self.calls.iter().rfind(|call| call.thread == thread.id)).stale_access(thread, address)
    }

    fn wants_verification(&self) -> bool {
        self.debt == 0
    }

    fn verified(&mut self, objects: u64) {
        self.debt = (objects + IDLE_OBJECTS) * WORDS_PER_OBJECT;
    }

    fn explain(&self, finding: &mut Finding) {
        let remedy = match finding.kind {
            FindingKind::MissingBarrier => report::USE_BARRIER,
            FindingKind::BadHeader | FindingKind::BadSize => report::STAY_IN_BOUNDS,
            _ => report::REGISTER_LOCAL,
        };
        finding.remedy = Some(format!("{remedy}; --every-call may name the stub"));
        // OCaml's collector is sound, but it does trust what C code has left outside the heap.
        finding.culprit = Some(tospace_protocol::Culprit::Program);
    }
}
