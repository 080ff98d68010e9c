//! Makes a C stub's bugs show on its first calls.
//!
//! While a call is probed, each allocation that it makes is preceded by a minor collection. What that collection
//! vacates is put in quarantine, so a read through a stale value faults at its source line. Before each collection and
//! at the return, an audit of what the stub can reach finds stale values, missing barriers and unset fields.
//!
//! Only a use counts. A correct stub often has stale words in its frame, and never looks at them again.
//! After a finding, what the stub holds is repaired, and the program goes on.

mod audit;
mod call;
mod callees;
mod finalisers;
mod hooks;
mod quarantine;
mod repair;
mod report;
mod stubs;

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::HeapError;
use tospace_protocol::{Error, Finding, FindingKind, Stub};
use tospace_target::{Address, PageCache, Registers, Thread, Tracer};

use self::audit::{Fault, Occasion, Point, SuspectSlot};
use self::call::Call;
use self::finalisers::Finalisers;
use self::hooks::Hook;
use self::quarantine::{Cause, Quarantines, request_collection};
use self::repair::{Moves, remember, rewrite_thread};
use self::report::Report;
use self::stubs::Stubs;
use crate::layout::amd64;
use crate::layout::block::{WORD, tag};
use crate::layout::release::v4;
use crate::program::Program;
use crate::program::domain::Domain;
use crate::program::threads::{Activity, ThreadState};
use crate::view::roots::local_slots;
use tospace_runtime::{Probes, Subject};

/// A verification costs about as much as the program spends on allocating this many words for each object in the heap,
/// counting [`IDLE_OBJECTS`] more for its fixed cost. So much must be allocated before the next.
const WORDS_PER_OBJECT: u64 = 48;
const IDLE_OBJECTS: u64 = 40_000;
/// One probed call in so many, and the first, is followed by a collection, for what a stub keeps between calls.
const COLLECT_AFTER: u64 = 3;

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
    finalisers: Finalisers,
    /// In the child of a fork, until its first collection: the minor heap has the gaps of the parent's quarantine.
    has_inherited_heap: bool,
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
        let stubs = Stubs::find(&program, every_call)?;
        let hooks = hooks::find(&program, !stubs.is_empty())?;
        let lasting = |(&address, hook): (&Address, &Hook)| hook.lasts().then_some(address);
        let (armed, quarantines) = (hooks.iter().filter_map(lasting).collect(), Quarantines::new(program.clone()));
        let (finalisers, (calls, has_inherited_heap, debt)) = (Finalisers::new(program.clone()), Default::default());
        Ok(Self { program, every_call, stubs, hooks, armed, calls, quarantines, finalisers, has_inherited_heap, debt })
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

    /// Finds what is wrong within a stub's reach, and repairs it.
    fn audit(&mut self, subject: &mut dyn Subject, call: &Call, at: Occasion) -> Result<Vec<Finding>, Error> {
        let mut suspects = audit::suspects(&self.program, &self.quarantines, call, &at)?;
        let (mut findings, mut moves) = (Vec::new(), Moves::default());
        // The registers come first, since a view may run the thread on.
        if let Some(outcome) = suspects.first().copied().filter(|it| it.place == SuspectSlot::Outcome) {
            findings.push(self.report(Some(call)).outcome(&suspects.remove(0), &at));
            moves.open(&mut self.quarantines, subject.tracer(), call.thread, outcome.value)?;
            rewrite_thread(&self.program, subject.tracer(), call.thread, Some(call.sp), |word| moves.forward(word))?;
        }
        if !suspects.is_empty() {
            findings.extend(self.report(Some(call)).confirm(&*subject.view()?, &mut suspects, &at)?);
        }
        let tracer = subject.tracer();
        for suspect in suspects.iter().filter(|it| !matches!(it.fault, Fault::Unset(_))) {
            let (SuspectSlot::Root(slot) | SuspectSlot::Field(slot)) = suspect.place else { continue };
            moves.open(&mut self.quarantines, tracer, call.thread, suspect.value)?;
            let is_local = at.point == Point::Allocation && suspect.place == SuspectSlot::Root(slot);
            if !moves.update(tracer, slot, suspect.value)? && !is_local && !at.domain.minor_heap().contains(&slot) {
                remember(&self.program, tracer, call.thread, &at.domain, slot)?;
            }
        }
        self.update_variables(tracer, &moves, &findings)?;
        Ok(findings)
    }

    /// Sets the C variables that findings name to the copies of what they kept.
    fn update_variables(&self, tracer: &Tracer, moves: &Moves, findings: &[Finding]) -> Result<(), Error> {
        let mut variables = findings.iter().filter(|it| it.holder_type.is_none()).filter_map(|it| it.holder);
        variables.try_for_each(|slot| moves.update(tracer, slot, self.program.memory().pointer(slot)?).map(drop))
    }

    /// For a thread that uses `address`, if that is in quarantine or has been freed under a stub. It can go on afterwards.
    fn on_use(&mut self, tracer: &mut Tracer, thread: &Thread, address: Address) -> Result<Option<Finding>, Error> {
        let index = self.calls.iter().rposition(|call| call.thread == thread.id);
        let (call, stub_sp) = (index.map(|index| &self.calls[index]), index.map(|index| self.calls[index].sp));
        if let Some((freed, original)) = self.finalisers.freed_at(address.0).zip(self.finalisers.original(address.0)) {
            let finding = self.report(call).freed_access(thread, Address(original), freed);
            rewrite_thread(&self.program, tracer, thread.id, stub_sp, |word| self.finalisers.original(word))?;
            // Otherwise the pointer is out of reach, and the instruction would fault for ever.
            return Ok((tracer.thread(thread.id)? != *thread).then_some(finding));
        }
        if self.quarantines.layer_at(address).is_none() {
            return Ok(None);
        }
        let mut moves = Moves::default();
        moves.open(&mut self.quarantines, tracer, thread.id, address)?;
        let finding = self.report(call).stale_access(thread, address, moves.block_at(address));
        // The collector follows forwarding words by itself.
        if !self.is_collecting(thread)? {
            rewrite_thread(&self.program, tracer, thread.id, stub_sp, |word| moves.forward(word))?;
            self.update_variables(tracer, &moves, std::slice::from_ref(&finding))?;
        }
        Ok(Some(finding))
    }

    fn is_collecting(&self, thread: &Thread) -> Result<bool, HeapError> {
        Ok(match self.program.series.is_multicore() {
            true => ThreadState::of(&self.program, thread, &[]).activity.any(Activity::COLLECTING_MINOR),
            false => Domain::all(&self.program)?.iter().any(|domain| domain.word(v4::IN_MINOR_COLLECTION) != 0),
        })
    }

    fn enter(&mut self, subject: &mut dyn Subject, thread: &Thread) -> Result<Vec<Finding>, Error> {
        // A stub that ends with a jump to another makes no second call, and is probed as a part of the first.
        let is_new = |(_, domain): &(Call, Domain)| {
            !self.calls.iter().any(|it| it.thread == thread.id && it.is_innermost(&self.program, domain))
        };
        let begun = Call::begin(&self.program, thread)?.filter(|_| !self.has_inherited_heap);
        let (is_probed, begun) = (begun.is_some(), begun.filter(is_new));
        let number = self.stubs.count_call(thread.registers.pc(), is_probed);
        let Some((mut call, domain)) = begun else { return Ok(Vec::new()) };
        call.number = number;
        let findings = self.audit(subject, &call, call.occasion(domain, Point::Entry));
        if self.armed.len() < self.hooks.len() {
            let disarmed: Vec<_> = self.hooks.keys().filter(|hook| !self.armed.contains(hook)).copied().collect();
            self.armed.extend(disarmed);
        }
        self.calls.push(call);
        findings
    }

    fn leave(&mut self, subject: &mut dyn Subject, thread: &Thread, point: Point) -> Result<Vec<Finding>, Error> {
        let Some((call, domain)) = self.take_call(thread)? else { return Ok(Vec::new()) };
        let (tracer, mut findings) = (subject.tracer(), Vec::new());
        self.finalisers.forget(thread.id);
        if matches!(point, Point::Return(_)) && domain.local_roots() != call.local_roots {
            findings.push(self.report(Some(&call)).no_camlreturn());
            tracer
                .write(domain.address + self.program.series.layout().local_roots, &call.local_roots.0.to_le_bytes())?;
        }
        let has_allocated_unawares = call.is_noalloc && call.young_ptr.is_none();
        if has_allocated_unawares {
            let mut registers = thread.registers;
            registers.general[amd64::YOUNG_PTR] = domain.young_ptr().0;
            tracer.set_registers(thread.id, &registers)?;
        } else if call.number % COLLECT_AFTER == 1 {
            self.quarantines.request(tracer, &domain, None)?;
        }
        findings.extend(self.audit(subject, &call, call.occasion(domain, point))?);
        Ok(findings)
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
                self.finalisers.after_minor(subject.tracer(), thread.id)?;
                self.has_inherited_heap = false;
                let ended = self.quarantines.after_minor(subject.tracer(), thread.id, &domain)?;
                self.debt = if self.every_call && ended.is_natural { 0 } else { self.debt.saturating_sub(ended.words) };
                self.stubs.tick(ended.words);
            }
            Hook::RunsPlugin => self.stubs.add_plugins(&self.program),
            Hook::EndsQuarantine => self.quarantines.lift_all(subject.tracer(), thread.id)?,
            Hook::Raises if self.calls.iter().any(|call| call.thread == thread.id) => {
                return self.leave(subject, thread, Point::Raise(registers.argument(1))).map(Some);
            }
            Hook::PassesBuffer(index) => {
                return Ok(self
                    .on_use(subject.tracer(), thread, Address(registers.argument(index)))?
                    .map(|it| vec![it]));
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
            if let Some(young_ptr) = call.young_ptr.take() {
                subject
                    .tracer()
                    .write(domain.address + self.program.series.layout().young_ptr, &young_ptr.0.to_le_bytes())?;
            }
            return Ok(Some(vec![self.report(Some(call)).not_noalloc(thread.registers.pc())]));
        }
        if hook == Hook::AllocatesOld {
            call.awaits_block = (thread.registers.argument(1) as u8) < tag::ABSTRACT;
            return Ok(Some(Vec::new()));
        }
        let mut pages = PageCache::new(self.program.memory());
        let slots = local_slots(&mut pages, domain.local_roots(), call.local_roots)?;
        let registered = slots.into_iter().map(|slot| pages.word(slot)).collect::<Result<_, _>>()?;
        let cause = Cause { stub: call.stub, site, blocks: hook == Hook::Blocks, registered };
        self.quarantines.request(subject.tracer(), &domain, Some(cause))?;
        self.finalisers.watch(thread, call, &domain)?;
        let young_ptr = domain.young_ptr();
        let findings = self.audit(subject, call, call.occasion(domain, Point::Allocation))?;
        call.note_allocation(site, young_ptr);
        if hook == Hook::Blocks && !self.program.series.is_multicore() && subject.tracer().thread(thread.id)? == *thread
        {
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

impl Probes for StubProbes {
    fn after_fork(&mut self, subject: &mut dyn Subject) -> Result<(), Error> {
        self.has_inherited_heap = true;
        let domains = Domain::all(&self.program)?;
        domains
            .iter()
            .filter(|it| it.running)
            .try_for_each(|it| request_collection(&self.program, subject.tracer(), it))
    }

    fn stops(&self) -> Vec<Address> {
        let mut breakpoints: Vec<_> = self.stubs.armed().chain(self.armed.iter().copied()).collect();
        for stop in self.calls.iter().flat_map(Call::breakpoints).chain(self.finalisers.stops()) {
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
                return self.leave(subject, thread, Point::Return(result));
            }
        }
        if self.finalisers.hit(subject.tracer(), thread)? {
            return Ok(Vec::new());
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

    fn fault(
        &mut self,
        subject: &mut dyn Subject,
        thread: &Thread,
        address: Address,
    ) -> Result<Option<Finding>, Error> {
        self.on_use(subject.tracer(), thread, address)
    }

    /// The verifier would take the blocks of an open layer for free memory.
    fn wants_verification(&self) -> bool {
        self.debt == 0 && !self.has_inherited_heap && !self.quarantines.any_open()
    }

    fn verified(&mut self, objects: u64) {
        self.debt = (objects + IDLE_OBJECTS) * WORDS_PER_OBJECT;
    }

    fn stubs(&self) -> Vec<Stub> {
        self.stubs.counts()
    }

    fn withdraw(&mut self, tracer: &mut Tracer, thread: &Thread) -> Result<(), Error> {
        self.quarantines.lift_all(tracer, thread.id)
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
