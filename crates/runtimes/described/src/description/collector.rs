//! `[collector]`: how to tell and count collections, and where to stop them.

use std::ops::Range;

use tospace_heap::HeapError;
use tospace_target::Address;

use super::STATE;
use super::section::{Item, Outcome, Section};
use crate::expression::{Compiler, Context, Formula};

/// A thread has room for this many stops, which must cover every way into one phase and out of it.
const MOST_STOPS: usize = 4;

/// A function, and which of its calls count.
pub(crate) struct Call {
    pub function: Range<Address>,
    pub when: Option<Formula>,
}

impl Call {
    fn read(item: Item<'_>, compiler: &Compiler<'_>) -> Outcome<Self> {
        let Ok(table) = item.table() else { return Ok(Self { function: item.function(compiler)?, when: None }) };
        let function = table.allow("at when")?.need("at")?.function(compiler)?;
        Ok(Self { function, when: table.formula("when", compiler, STATE)? })
    }

    pub(super) fn stops(section: Section<'_>, key: &str, compiler: &Compiler<'_>) -> Outcome<Vec<Self>> {
        let calls = section.list(key, |item| Self::read(item, compiler))?;
        if calls.len() > MOST_STOPS {
            return Err(section.need(key)?.mistake(format!("the processor has room for {MOST_STOPS} stops only")));
        }
        Ok(calls)
    }

    /// The functions of those `calls` that `is_at`, in a call that counts.
    pub fn matching(
        calls: &[Self],
        context: &mut Context<'_, '_>,
        is_at: impl Fn(&Range<Address>) -> bool,
    ) -> Result<Vec<Range<Address>>, HeapError> {
        let mut functions = Vec::new();
        for call in calls {
            if is_at(&call.function) && call.when.as_ref().map_or(Ok(true), |when| when.holds(context))? {
                functions.push(call.function.clone());
            }
        }
        Ok(functions)
    }

    pub fn any(
        calls: &[Self],
        context: &mut Context<'_, '_>,
        is_at: impl Fn(&Range<Address>) -> bool,
    ) -> Result<bool, HeapError> {
        Ok(!Self::matching(calls, context, is_at)?.is_empty())
    }
}

pub(crate) struct Collector {
    pub start: Vec<Call>,
    pub reclaim: Vec<Call>,
    pub end: Vec<Call>,
    /// Those whose return ends a collection.
    pub returns: Vec<Call>,
    pub busy: Vec<Call>,
    pub analyzing: Option<Formula>,
    pub reclaiming: Formula,
    pub counter: Formula,
    /// False if the counter rises only after the reclaim stop, and true if at any point of a collection.
    pub counts_early: bool,
    pub unlisted_roots: bool,
}

impl Collector {
    pub(super) fn read(section: Section<'_>, compiler: &Compiler<'_>) -> Outcome<Self> {
        section.allow("name start reclaim end returns busy analyzing reclaiming completed counter unlisted_roots")?;
        if section.get("start").or(section.get("analyzing")).is_none() {
            return Err(section.mistake("needs `start` or `analyzing`, to tell when a collection is under way"));
        }
        let (counter, counts_early) = match (section.get("completed"), section.get("counter")) {
            (Some(completed), None) => (completed, false),
            (None, Some(counter)) => (counter, true),
            _ => return Err(section.mistake("needs either `completed` or `counter`, to count collections")),
        };
        let returns = if section.get("end").or(section.get("returns")).is_some() { "returns" } else { "start" };
        Ok(Self {
            start: Call::stops(section, "start", compiler)?,
            reclaim: Call::stops(section, "reclaim", compiler)?,
            end: Call::stops(section, "end", compiler)?,
            returns: Call::stops(section, returns, compiler)?,
            busy: section.list("busy", |item| Call::read(item, compiler))?,
            analyzing: section.formula("analyzing", compiler, STATE)?,
            reclaiming: section.formula_or("reclaiming", compiler, STATE, 0)?,
            counter: counter.formula(compiler, STATE)?,
            counts_early,
            unlisted_roots: section.flag("unlisted_roots")?,
        })
    }
}
