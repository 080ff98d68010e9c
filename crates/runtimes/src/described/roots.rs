//! The roots that a description lists.

use std::ops::ControlFlow;
use std::sync::Arc;

use tospace_heap::walk::walk;
use tospace_heap::{CellKind, Encoding, HeapError, HeapView, RootSet};
use tospace_protocol::Root;
use tospace_target::Job;

use super::description::{MOST, RootRule};
use super::expression::Context;
use super::lines::Lines;
use super::view::View;

const NAME_BYTES: usize = 200;

pub(super) fn list(view: &View) -> Result<RootSet, HeapError> {
    let description = &view.description;
    let mut set =
        RootSet { roots: Vec::new(), complete: !description.roots.is_empty() && !description.collector.unlisted_roots };
    let (mut lines, mut budget) = (Lines::new(view.memory()), MOST);
    for rule in description.roots.iter().filter(|_| !view.spaces().is_empty()) {
        rule.repeat.each(&mut Context::new(&mut lines), MOST, |context| {
            add_slots(rule, view.pointers, context, &mut budget, &mut set.roots)
        })?;
    }
    add_permanent(view, &mut set)?;
    Ok(set)
}

/// `budget` is how many more slots may be read.
fn add_slots(
    rule: &RootRule,
    pointers: Encoding,
    context: &mut Context<'_, '_>,
    budget: &mut u64,
    roots: &mut Vec<Root>,
) -> Result<(), HeapError> {
    let encoding = if rule.raw { Encoding::PLAIN } else { pointers };
    let (first, count) = (rule.at.address(context)?, rule.slots.number(context)?);
    let too_many = || rule.slots.damaged(first, &format!("brings the roots to more than {MOST}"));
    *budget = budget.checked_sub(count).ok_or_else(too_many)?;
    let mut name: Option<Arc<str>> = None;
    for slot in (0..count).map(|index| first + index * u64::from(encoding.width)) {
        let Some(address) = encoding.decode(context.lines.uint(slot, encoding.width.into())?) else { continue };
        let name = match &name {
            Some(name) => name,
            None => name.insert(rule.name.render(context, NAME_BYTES)?.into()),
        };
        roots.push(Root {
            kind: rule.kind.clone(),
            name: name.clone(),
            address,
            slot: Some(slot),
            thread: None,
            conservative: rule.conservative,
            weak: rule.weak,
        });
    }
    Ok(())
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
        set.complete &= walked.unparsed.is_empty();
        let root = |address| Root { kind: kind.clone(), name: area.name.clone(), address, ..Root::default() };
        set.roots.extend(walked.parts.into_iter().flatten().map(root));
    }
    Ok(())
}
