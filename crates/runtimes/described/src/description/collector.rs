//! `[collector]`: how to tell and count collections, and where to stop them.

use tospace_heap::HeapError;

use super::STATE;
use super::section::{Item, Outcome, Section};
use crate::expression::{Compiler, Context, Formula};
use crate::threads::Code;

/// A thread has room for this many stops, which must cover every way into one phase and out of it.
const MOST_STOPS: usize = 4;

/// One copy of a function, and which of its calls count.
#[derive(Clone)]
pub(crate) struct Call {
    pub function: Code,
    pub when: Option<Formula>,
    /// True for an inlined copy of a function that also stands by itself.
    is_extra: bool,
}

impl Call {
    fn read(item: Item<'_>, compiler: &Compiler<'_>) -> Outcome<Vec<Self>> {
        let (copies, when) = match item.table() {
            Ok(table) => {
                (table.allow("at when")?.need("at")?.function(compiler)?, table.formula("when", compiler, STATE)?)
            }
            Err(_) => (item.function(compiler)?, None),
        };
        let stands = copies.iter().any(|copy| !copy.is_inlined);
        let call = |function: Code| Self { is_extra: stands && function.is_inlined, function, when: when.clone() };
        Ok(copies.into_iter().map(call).collect())
    }

    fn list(section: Section<'_>, key: &str, compiler: &Compiler<'_>) -> Outcome<Vec<Self>> {
        Ok(section.list(key, |item| Self::read(item, compiler))?.concat())
    }

    pub(super) fn stops(section: Section<'_>, key: &str, compiler: &Compiler<'_>) -> Outcome<Vec<Self>> {
        let mut calls = Self::list(section, key, compiler)?;
        if calls.len() > MOST_STOPS {
            calls.retain(|call| !call.is_extra);
        }
        let inlined = calls.iter().filter(|call| call.function.is_inlined).count();
        let cause = if inlined > 0 { format!(", and {inlined} copies were inlined") } else { String::new() };
        let why = format!("the processor has room for {MOST_STOPS} stops only{cause}");
        section.refuse_if(calls.len() > MOST_STOPS, key, why).map(|()| calls)
    }

    /// Whether some call counts in both lists, whatever the VM's state.
    fn overlap(calls: &[Self], others: &[Self]) -> bool {
        let when = |call: &Self| call.when.as_ref().map(|when| when.node.clone());
        calls
            .iter()
            .any(|call| others.iter().any(|it| it.function.entry == call.function.entry && when(it) == when(call)))
    }

    /// The functions of those `calls` that `is_at`, in a call that counts.
    pub fn matching(
        calls: &[Self],
        context: &mut Context<'_, '_>,
        is_at: impl Fn(&Code) -> bool,
    ) -> Result<Vec<Code>, HeapError> {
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
        is_at: impl Fn(&Code) -> bool,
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
    /// Without one, the reclaim stops that are seen are counted.
    pub counter: Option<Formula>,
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
        let (completed, counter) = (section.formula("completed", compiler, STATE)?, section.get("counter"));
        section.refuse_if(completed.is_some(), "counter", "give either this or `completed`")?;
        let mut collector = Self {
            start: Call::stops(section, "start", compiler)?,
            reclaim: Call::stops(section, "reclaim", compiler)?,
            end: Call::stops(section, "end", compiler)?,
            returns: Call::stops(section, "returns", compiler)?,
            busy: Call::list(section, "busy", compiler)?,
            analyzing: section.formula("analyzing", compiler, STATE)?,
            reclaiming: section.formula_or("reclaiming", compiler, STATE, 0)?,
            counts_early: counter.is_some(),
            counter: completed.or(section.formula("counter", compiler, STATE)?),
            unlisted_roots: section.flag("unlisted_roots")?,
        };
        collector.fit_stops(section.get("end").or(section.get("returns")).is_some());
        collector.check(section).map(|()| collector)
    }

    /// Leaves out the inlined copies that cannot be served, of functions that also stand by themselves.
    fn fit_stops(&mut self, has_ends: bool) {
        self.returns.retain(|call| !call.is_extra);
        if !has_ends {
            self.start.retain(|call| !call.is_extra);
            self.returns.extend(self.start.iter().filter(|call| !call.function.is_inlined).cloned());
        }
        let ends = self.end.len() + usize::from(!self.returns.is_empty());
        if self.reclaim.len() + self.start.len().max(ends) > MOST_STOPS {
            for calls in [&mut self.start, &mut self.reclaim, &mut self.end] {
                calls.retain(|call| !call.is_extra);
            }
        }
    }

    fn check(&self, section: Section<'_>) -> Outcome<()> {
        let is_inlined = self.returns.iter().any(|call| call.function.is_inlined);
        section.refuse_if(is_inlined, "returns", "this function was inlined, and has no return: name an `end`")?;
        for (others, key, why) in [(&self.start, "start", "it is too early"), (&self.end, "end", "it is too late")] {
            let why = format!("this function is the `{key}` too, where {why} to tell what survives");
            section.refuse_if(Call::overlap(&self.reclaim, others), "reclaim", why)?;
        }
        section.refuse_if(Call::overlap(&self.start, &self.end), "end", "this function is the `start` too")?;
        let analyzing = self.analyzing.as_ref().map(|analyzing| &analyzing.node);
        for (key, node) in [("analyzing", analyzing), ("reclaiming", Some(&self.reclaiming.node))] {
            let is_always = node.and_then(|node| node.constant()).is_some_and(|value| value != 0);
            section.refuse_if(is_always, key, "this is always true, so the VM would never be mutating")?;
        }
        let is_same = analyzing.is_some_and(|node| node.constant().is_none() && *node == self.reclaiming.node);
        section.refuse_if(is_same, "reclaiming", "this is the same as `analyzing`, and the two phases never overlap")
    }

    /// Whether there is a stop at the end of every collection.
    pub fn has_ends(&self) -> bool {
        let returns = |start: &Call| !start.function.is_inlined || !self.returns.is_empty();
        !self.start.is_empty() && (!self.end.is_empty() || self.start.iter().all(returns))
    }
}
