//! Findings, in the terms of the stub's source.

use tospace_heap::{HeapView, Located, locate};
use tospace_job::Job;
use tospace_protocol::{Culprit, Error, Finding, FindingKind, Frame};
use tospace_target::{Address, Thread};

use super::audit::{Fault, Occasion, Point, Suspect, SuspectSlot};
use super::call::Call;
use super::finalisers::Freed;
use super::quarantine::Quarantines;
use super::stubs::Stubs;
use crate::layout::block::WORD;
use crate::program::Program;
use crate::program::threads::native_frames;

pub const REGISTER_LOCAL: &str = "register every value that outlives an allocation, a callback or a blocking section \
    with CAMLparam or CAMLlocal, and take pointers into it (String_val, &Field) only afterwards";
pub const USE_BARRIER: &str = "store with Store_field or caml_modify, or with caml_initialize into a new block from \
    caml_alloc_shr; Field(b, i) = v is right only before the next allocation after caml_alloc_small";
pub const STAY_IN_BOUNDS: &str = "check the size that the block before it is given, and the stores into it";
const TAKE_AFTERWARDS: &str = "take pointers into a value (String_val, &Field) after the last allocation or callback, and \
    copy what a blocking section needs to C memory before it begins";
const REGISTER_OWNER: &str = "register the custom block that owns the memory with CAMLparam or CAMLlocal, even if the stub does not read it again";
const REGISTER_GLOBAL: &str =
    "register the C variable that keeps the value with caml_register_generational_global_root";
const USE_ROOT_BARRIER: &str = "set a generational root with caml_modify_generational_global_root";
const SET_FIELDS: &str =
    "set every field before the next allocation and before returning, or use caml_alloc, which does";
const USE_CAMLRETURN: &str = "leave a function that has CAMLparam by CAMLreturn, on every path";
const DROP_NOALLOC: &str = "remove [@@noalloc] from its external declaration";

pub struct Report<'a> {
    pub program: &'a Program,
    pub stubs: &'a Stubs,
    pub quarantines: &'a Quarantines,
    pub call: Option<&'a Call>,
}

impl Report<'_> {
    /// The line at `pc`, in the program's own source and not in a header that was inlined there.
    fn source(&self, pc: Address) -> Frame {
        let is_header = |file: &String| file.ends_with(".h") && (file.contains("/caml/") || file.contains("/bits/"));
        let mut frames = self.program.modules.describe_inlined(pc);
        frames.swap_remove(frames.iter().position(|it| !it.file.as_ref().is_some_and(is_header)).unwrap_or(0))
    }

    fn name(&self, address: Address) -> String {
        self.program.name_at(address).unwrap_or_else(|| address.to_string())
    }

    /// A stub that ends with a jump to the allocator has no return address of its own.
    fn call_at(&self, stub: Address, site: Address) -> Address {
        if self.program.is_ocaml_code(site) || self.program.is_glue(site) { stub } else { site - 1 }
    }

    /// Such as ` at stubs.c:12`.
    fn at_line(&self, pc: Address) -> String {
        let Frame { file: Some(file), line: Some(line), .. } = self.source(pc) else { return String::new() };
        format!(" at {}:{line}", file.rsplit('/').next().unwrap_or(&file))
    }

    /// `culprit` is a stub, and the instruction to show.
    fn finding(
        &self,
        kind: FindingKind,
        culprit: Option<(Address, Address)>,
        message: String,
        remedy: &str,
    ) -> Finding {
        let Frame { file, line, .. } = culprit.map(|(_, pc)| self.source(pc)).unwrap_or_default();
        let (function, remedy) = (culprit.map(|(stub, _)| self.name(stub)), Some(remedy.to_owned()));
        Finding { kind, message, culprit: Some(Culprit::Program), function, file, line, remedy, ..Finding::default() }
    }

    fn about_call(&self, kind: FindingKind, site: Option<Address>, what: &str, remedy: &str) -> Finding {
        let stub = self.call.map(|call| call.stub);
        let who = stub.map_or_else(|| "the program".into(), |stub| self.name(stub));
        let culprit = stub.map(|stub| (stub, site.map_or(stub, |site| self.call_at(stub, site))));
        self.finding(kind, culprit, format!("{who} {what}"), remedy)
    }

    pub fn no_camlreturn(&self) -> Finding {
        let what = "returns with its local roots still registered, so the collector will scan a frame that is gone";
        self.about_call(FindingKind::BadRoot, None, what, USE_CAMLRETURN)
    }

    pub fn not_noalloc(&self, callee: Address) -> Finding {
        let what =
            format!("is declared noalloc, so its caller's values are not registered, and calls {}", self.name(callee));
        self.about_call(FindingKind::UnregisteredValue, self.call.map(|call| call.site), &what, DROP_NOALLOC)
    }

    /// `user` is the stub that did `what` with the value, and the instruction if that is known.
    fn stale(&self, value: Address, user: Option<(Address, Option<Address>)>, what: &str) -> Finding {
        let cause =
            self.quarantines.layer_at(value).and_then(|layer| layer.cause.as_ref()).map(|it| (it.stub, it.site));
        let collected = cause.map(|(stub, site)| (stub, self.call_at(stub, site)));
        let keeper = self.keeper(value, user.or(cause.map(|(stub, _)| (stub, None))).map(|(stub, _)| stub));
        let own = collected.filter(|&(stub, _)| keeper.is_none() && user.is_none_or(|(user, _)| user == stub));
        let (since, remedy) = match (own, &keeper) {
            (Some((stub, pc)), _) => {
                let owner = if user.is_some() { "its".into() } else { format!("{}'s", self.name(stub)) };
                (format!("that was not registered when {owner} call{} collected", self.at_line(pc)), REGISTER_LOCAL)
            }
            (None, Some((_, name))) => {
                (format!("that {name} kept through a collection, unregistered"), REGISTER_GLOBAL)
            }
            (None, None) => ("that C code kept through a collection, unregistered".into(), REGISTER_GLOBAL),
        };
        let culprit = user.map(|(stub, pc)| (stub, pc.or(own.map(|(_, pc)| pc)).unwrap_or(stub))).or(own);
        let who = user.map_or_else(|| "the program".into(), |(stub, _)| self.name(stub));
        let finding =
            self.finding(FindingKind::UnregisteredValue, culprit, format!("{who} {what} a value {since}"), remedy);
        let (holder, field) = keeper.unzip();
        Finding { value: Some(value), holder, field, ..finding }
    }

    /// A C variable of the stub's module that points at or shortly before `address`.
    fn keeper(&self, address: Address, stub: Option<Address>) -> Option<(Address, String)> {
        let module = stub.and_then(|stub| self.program.modules.at(stub)).unwrap_or_else(|| self.program.module.clone());
        let layer = &self.quarantines.layer_at(address)?.range;
        let near = layer.start.max(address - 4096)..=address + WORD;
        [".bss", ".data"].into_iter().filter_map(|name| module.section(name)).find_map(|section| {
            let words = self.program.memory().words(section.address, (section.size / WORD) as usize).ok()?;
            let slots = (0..).zip(words).filter(|&(_, word)| near.contains(&Address(word)));
            let named = |slot| Some((slot, module.symbol_at(slot)?.name.to_owned()));
            slots.filter_map(|(index, _)| named(section.address + index * WORD)).find(|(_, it)| !it.starts_with("caml"))
        })
    }

    /// The stub that a thread is running, and its innermost instruction that is not the runtime's or a library's.
    fn user(&self, thread: &Thread) -> Option<(Address, Option<Address>)> {
        let (program, (native, _)) = (self.program, native_frames(self.program, thread));
        let has_stubs =
            |pc| program.modules.at(pc).is_some_and(|it| self.stubs.all().any(|stub| it.range().contains(&stub)));
        let mut own =
            native.iter().map(|frame| frame.site()).filter(|&pc| has_stubs(pc) && !self.stubs.is_runtime(program, pc));
        let (innermost, start) = (own.next(), |pc| Some(program.modules.at(pc)?.symbol_at(pc)?.address));
        let outermost = || own.next_back().or(innermost).map(|pc| start(pc).unwrap_or(pc));
        let stub = self.call.map(|call| call.stub).filter(|_| !native.is_empty()).or_else(outermost);
        stub.map(|stub| (stub, innermost))
    }

    /// For a thread that has touched `address`, which is in quarantine. `block` is the one there, if it was promoted.
    pub fn stale_access(&self, thread: &Thread, address: Address, block: Option<Address>) -> Finding {
        let (user, cause) = (self.user(thread), self.quarantines.layer_at(address).and_then(|it| it.cause.as_ref()));
        let cause = cause.filter(|it| block.is_some_and(|block| it.registered.contains(&block.0)));
        let Some((cause, (stub, pc))) = cause.zip(user).filter(|(cause, (stub, _))| cause.stub == *stub) else {
            return self.stale(address, user, "uses");
        };
        let (call, what) = (self.call_at(stub, cause.site), if cause.blocks { "blocking section" } else { "call" });
        let message = format!(
            "{} uses a pointer into a value that it took before its {what}{}: the value is registered, but a \
             collection there moved it",
            self.name(stub),
            self.at_line(call)
        );
        let finding =
            self.finding(FindingKind::StalePointer, Some((stub, pc.unwrap_or(call))), message, TAKE_AFTERWARDS);
        Finding { value: Some(address), ..finding }
    }

    /// For a thread that has touched `address`, in memory that a finaliser has freed.
    pub fn freed_access(&self, thread: &Thread, address: Address, freed: &Freed) -> Finding {
        let (call, user) = (self.call_at(freed.stub, freed.site), self.user(thread));
        let (stub, pc) = user.map_or((freed.stub, call), |(stub, pc)| (stub, pc.unwrap_or(stub)));
        let owner =
            if user.is_some() && stub == freed.stub { "its".into() } else { format!("{}'s", self.name(freed.stub)) };
        let holder_type = freed.custom.as_ref().map(|name| format!("custom {name}"));
        let message = format!(
            "{} uses memory that a finaliser has freed: the {} that owns it was not registered when {owner} call{} collected",
            user.map_or_else(|| "the program".into(), |_| self.name(stub)),
            holder_type.as_deref().unwrap_or("custom block"),
            self.at_line(call)
        );
        let finding = self.finding(FindingKind::UseAfterFinalize, Some((stub, pc)), message, REGISTER_OWNER);
        Finding { value: Some(address), holder_type: holder_type.map(Into::into), ..finding }
    }

    /// For a result or an exception that is stale.
    pub fn outcome(&self, suspect: &Suspect, at: &Occasion) -> Finding {
        self.describe(suspect, if matches!(at.point, Point::Raise(_)) { "raises" } else { "returns" })
    }

    /// Leaves the suspects in roots and fields that the view bears out, and gives a finding for each holder of those.
    pub fn confirm(
        &self,
        view: &dyn HeapView,
        suspects: &mut Vec<Suspect>,
        at: &Occasion,
    ) -> Result<Vec<Finding>, Error> {
        let slot = |suspect: &Suspect| if let SuspectSlot::Field(slot) = suspect.place { slot } else { Address::NULL };
        let located = locate(view, &suspects.iter().map(slot).collect::<Vec<_>>(), &Job::default())?;
        let (remembered, types) = (view.remembered()?, view.types());
        // What is wrong at a stub's entry is not that stub's activity.
        let report = Report { call: self.call.filter(|_| at.point != Point::Entry), ..*self };
        let (mut findings, mut holders) = (Vec::new(), Vec::new());
        for (suspect, located) in std::mem::take(suspects).into_iter().zip(located) {
            let (slot, object) = match (suspect.place, located) {
                (SuspectSlot::Root(slot), _) if view.memory().pointer(slot) == Ok(suspect.value) => (slot, None),
                (SuspectSlot::Field(slot), Located::Object { object, .. }) => {
                    let lacks = || remembered.as_ref().is_some_and(|it| it.lacks(&object, slot, suspect.value));
                    let is_slot = crate::view::decoder::holds_value(view, &object, slot);
                    if !is_slot || suspect.fault == Fault::Unremembered && !lacks() {
                        continue;
                    }
                    (slot, Some(object))
                }
                _ => continue,
            };
            suspects.push(suspect);
            let holder = (suspect.fault, object.map_or(slot, |object| object.address));
            if holders.contains(&holder) {
                continue;
            }
            holders.push(holder);
            let Some(object) = object else {
                let name = self.program.name_at(slot);
                let finding = report.describe(&suspect, &format!("stores in {}", name.as_deref().unwrap_or("a root")));
                findings.push(Finding { holder: Some(slot), field: name, ..finding });
                continue;
            };
            let (field, holder_type) = (types.field_at(&object, slot - object.address), types.name(object.type_id));
            let place = format!("{} of the {holder_type} at {}", field.as_deref().unwrap_or_default(), object.address);
            let what = if matches!(suspect.fault, Fault::Unset(_)) { place } else { format!("stores in {place}") };
            let (holder, offset) = (Some(object.address), Some((slot - object.address) as i64));
            findings.push(Finding {
                holder,
                holder_type: Some(holder_type),
                offset,
                field,
                ..report.describe(&suspect, &what)
            });
        }
        Ok(findings)
    }

    fn describe(&self, suspect: &Suspect, what: &str) -> Finding {
        match suspect.fault {
            Fault::Stale => self.stale(suspect.value, self.call.map(|call| (call.stub, None)), what),
            Fault::Unset(site) => {
                let what = format!("leaves {what} unset, where the collector can see it");
                self.about_call(FindingKind::UninitializedBlock, Some(site), &what, SET_FIELDS)
            }
            Fault::Unremembered => {
                let remedy = if matches!(suspect.place, SuspectSlot::Root(_)) { USE_ROOT_BARRIER } else { USE_BARRIER };
                let what = format!("{what} a young value without the write barrier");
                Finding {
                    value: Some(suspect.value),
                    ..self.about_call(FindingKind::MissingBarrier, None, &what, remedy)
                }
            }
        }
    }
}
