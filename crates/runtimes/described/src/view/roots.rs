//! The roots that a description lists.

use std::cell::OnceCell;
use std::ops::ControlFlow;
use std::sync::Arc;

use tospace_heap::walk::walk;
use tospace_heap::{CellKind, HeapError, HeapView, RootSet};
use tospace_job::Job;
use tospace_protocol::{Completeness, Root};
use tospace_target::{Address, Mapping, PageCache, Registers, Thread};

use super::View;
use super::sparse::is_in_cell;
use crate::description::{MOST, RootRule, Tag};
use crate::expression::Context;

const NAME_BYTES: usize = 200;

/// Roots, and the tag of each.
pub(crate) struct Listed {
    pub set: RootSet,
    pub tags: Vec<Tag>,
}

impl Listed {
    pub fn none() -> Self {
        Self { set: RootSet { roots: Vec::new(), completeness: Completeness::COMPLETE }, tags: Vec::new() }
    }
}

pub(crate) fn all(view: &View) -> Result<RootSet, HeapError> {
    let mut set = listed(view, true)?.set;
    add_permanent(view, &mut set)?;
    Ok(set)
}

/// Those of `[[root]]`. Without `conservative`, the set is complete only if there is no such root to leave out.
pub(crate) fn listed(view: &View, conservative: bool) -> Result<Listed, HeapError> {
    let description = &view.description;
    let mut completeness = Completeness::COMPLETE;
    if description.roots.is_empty() {
        completeness.lack("the description lists no roots: give it a [[root]] table");
    } else if description.collector.unlisted_roots {
        completeness.lack("the description says that the VM has roots which it does not list");
    }
    let (stacks, mut pages) = (view.threads.stacks(), PageCache::new(view.memory()));
    let mut list = List { view, mappings: OnceCell::new(), roots: Vec::new(), tags: Vec::new(), budget: MOST };
    for rule in description.roots.iter().filter(|_| !view.spaces().is_empty()) {
        rule.repeat.each(&mut view.context(&mut pages).with_stacks(&stacks), MOST, |context| {
            let (kind, weak) = (rule.kind.clone(), rule.weak);
            let thread = context.thread.map(|thread| thread.0);
            let like = Root { kind, weak, thread, conservative: rule.conservative.holds(context)?, ..Root::default() };
            if like.conservative && !conservative {
                completeness.lack("conservative roots were left out");
            } else if rule.at.is_empty() {
                for thread in view.threads.list.iter().filter(|it| thread.is_none_or(|only| only == it.id.0)) {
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
    Ok(Listed { set: RootSet { roots: list.roots, completeness }, tags: list.tags })
}

struct List<'a> {
    view: &'a View,
    mappings: OnceCell<Vec<Mapping>>,
    roots: Vec<Root>,
    tags: Vec<Tag>,
    /// How many more slots may be read.
    budget: u64,
}

impl List<'_> {
    fn width(&self, rule: &RootRule) -> u64 {
        if rule.raw { 8 } else { self.view.pointers.width.into() }
    }

    fn decode(&self, rule: &RootRule, word: u64, pages: &mut PageCache<'_>) -> Option<(Address, Tag)> {
        if rule.raw { (word != 0).then_some((Address(word), rule.tag)) } else { self.view.format().decode(word, pages) }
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
        let (width, mut name) = (self.width(rule), None::<Arc<str>>);
        let extents =
            if like.conservative && self.view.is_sparse() { self.view.extents()? } else { &self.view.surveyed };
        for slot in (0..count).map(|index| first + index * width) {
            let word = context.pages.uint(slot, width as usize)?;
            let Some((address, tag)) = self.decode(rule, word, context.pages) else { continue };
            // The fields of an object that lies on a stack are its own.
            if like.conservative && (self.view.areas.at(address).is_none() || is_in_cell(extents, slot)) {
                continue;
            }
            let name = match &name {
                Some(name) => name,
                None => name.insert(rule.name.render(context, NAME_BYTES)?.into()),
            };
            self.roots.push(Root { name: name.clone(), address, slot: Some(slot), ..like.clone() });
            self.tags.push(tag);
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
        let (like, width) = (Root { name, thread: Some(thread.id.0), ..like.clone() }, self.width(rule));
        for word in thread.registers.general {
            if let Some((address, tag)) = self.decode(rule, word & u64::MAX >> (64 - 8 * width), context.pages) {
                self.roots.push(Root { address, ..like.clone() });
                self.tags.push(tag);
            }
        }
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
