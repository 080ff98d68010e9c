//! The roots that a description lists.

use std::cell::OnceCell;
use std::ops::ControlFlow;
use std::sync::Arc;

use tospace_heap::walk::walk;
use tospace_heap::{CellKind, Encoding, HeapError, HeapView, RootSet};
use tospace_job::Job;
use tospace_protocol::{Completeness, Root};
use tospace_target::{Address, Mapping, PageCache, Registers, Thread};

use super::View;
use super::sparse::is_in_cell;
use crate::description::{MOST, RootRule};
use crate::expression::Context;

const NAME_BYTES: usize = 200;

pub(crate) fn all(view: &View) -> Result<RootSet, HeapError> {
    let mut set = listed(view, true)?;
    add_permanent(view, &mut set)?;
    Ok(set)
}

/// Those of `[[root]]`. Without `conservative`, the set is complete only if there is no such root to leave out.
pub(crate) fn listed(view: &View, conservative: bool) -> Result<RootSet, HeapError> {
    let description = &view.description;
    let mut completeness = Completeness::COMPLETE;
    if description.roots.is_empty() {
        completeness.lack("the description lists no roots: give it a [[root]] table");
    } else if description.collector.unlisted_roots {
        completeness.lack("the description says that the VM has roots which it does not list");
    }
    let (stacks, mut pages) = (view.threads.stacks(), PageCache::new(view.memory()));
    let mut list = List { view, mappings: OnceCell::new(), roots: Vec::new(), budget: MOST };
    for rule in description.roots.iter().filter(|_| !view.spaces().is_empty()) {
        rule.repeat.each(&mut Context::new(&mut pages).with_stacks(&stacks), MOST, |context| {
            let (kind, weak) = (rule.kind.clone(), rule.weak);
            let like = Root { kind, weak, conservative: rule.conservative.holds(context)?, ..Root::default() };
            if like.conservative && !conservative {
                completeness.lack("conservative roots were left out");
            } else if rule.at.is_empty() {
                for thread in &view.threads.list {
                    if !list.add_thread(rule, context, &like, thread)? {
                        completeness.lack(format_args!("the stack pointer of thread {} is in no mapping", thread.id));
                    }
                }
            } else {
                for at in &rule.at {
                    let (first, count) = (at.address(context)?, rule.slots.number(context)?);
                    list.add_slots(rule, context, &like, first, count)?;
                }
            }
            Ok(())
        })?;
    }
    Ok(RootSet { roots: list.roots, completeness })
}

struct List<'a> {
    view: &'a View,
    mappings: OnceCell<Vec<Mapping>>,
    roots: Vec<Root>,
    /// How many more slots may be read.
    budget: u64,
}

impl List<'_> {
    fn encoding(&self, rule: &RootRule) -> Encoding {
        if rule.raw { Encoding::PLAIN } else { self.view.pointers }
    }

    fn add_slots(
        &mut self,
        rule: &RootRule,
        context: &mut Context<'_, '_>,
        like: &Root,
        first: Address,
        count: u64,
    ) -> Result<(), HeapError> {
        let too_many = || rule.slots.damaged(first, &format!("brings the roots to more than {MOST}"));
        self.budget = self.budget.checked_sub(count).ok_or_else(too_many)?;
        let (encoding, mut name) = (self.encoding(rule), None::<Arc<str>>);
        let extents = if like.conservative { self.view.extents()? } else { &[] };
        for slot in (0..count).map(|index| first + index * u64::from(encoding.width)) {
            let Some(address) = encoding.decode(context.pages.uint(slot, encoding.width.into())?) else { continue };
            // The fields of an object that lies on a stack are its own.
            if like.conservative && (self.view.areas.at(address).is_none() || is_in_cell(extents, slot)) {
                continue;
            }
            let name = match &name {
                Some(name) => name,
                None => name.insert(rule.name.render(context, NAME_BYTES)?.into()),
            };
            self.roots.push(Root { name: name.clone(), address, slot: Some(slot), ..like.clone() });
        }
        Ok(())
    }

    /// A thread's registers and its stack. False if its stack pointer is in no mapping.
    fn add_thread(
        &mut self,
        rule: &RootRule,
        context: &mut Context<'_, '_>,
        like: &Root,
        thread: &Thread,
    ) -> Result<bool, HeapError> {
        let name = rule.name.render(context, NAME_BYTES)?.into();
        let (like, encoding) = (Root { name, thread: Some(thread.id.0), ..like.clone() }, self.encoding(rule));
        let width = u64::from(encoding.width);
        let held =
            thread.registers.general.iter().filter_map(|word| encoding.decode(word & u64::MAX >> (64 - 8 * width)));
        self.roots.extend(held.map(|address| Root { address, ..like.clone() }));
        let mappings = self.mappings.get_or_init(|| self.view.threads.modules.target().mappings().unwrap_or_default());
        let sp = thread.registers.sp();
        let Some(stack) = Mapping::holding(mappings, sp).map(|it| it.range.clone()) else { return Ok(false) };
        let first = Address((sp - Registers::RED_ZONE).0 / width * width).max(stack.start);
        self.add_slots(rule, context, &like, first, (stack.end - first) / width).map(|()| true)
    }
}

/// Every object of a space with `roots = true`.
fn add_permanent(view: &View, set: &mut RootSet) -> Result<(), HeapError> {
    let (shape, kind) = (view.shape(), Arc::<str>::from("permanent"));
    for area in view.areas.list.iter().filter(|area| area.roots) {
        let extents = view.extents()?.iter().filter(|extent| area.range.contains(&extent.range.start));
        let walked = walk(view, extents, (&Job::default(), "listing roots"), Vec::new, |found, batch| {
            let objects = batch.entries.iter().filter(|entry| matches!(entry.kind, CellKind::Object(_)));
            found.extend(objects.map(|entry| entry.start + shape.header_before));
            ControlFlow::Continue(())
        })?;
        set.completeness.merge(walked.completeness);
        let root = |address| Root { kind: kind.clone(), name: area.name.clone(), address, ..Root::default() };
        set.roots.extend(walked.parts.into_iter().flatten().map(root));
    }
    Ok(())
}
