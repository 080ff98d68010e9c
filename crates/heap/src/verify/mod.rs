//! All the damage to a heap. One walk finds where objects start, and a second checks every pointer against that.

mod judge;
#[cfg(test)]
mod tests;

use std::ops::ControlFlow;

use tospace_protocol::{Address, Finding, Gap, Verified, limits};
use tospace_target::Job;

use self::judge::Judge;
use crate::starts::Starts;
use crate::walk::{Batch, Cause, Entry, Unparsed, gaps, walk};
use crate::{CellKind, Extent, HeapError, HeapView, Parse, Remembered, Role};

/// What the first walk finds in one stretch.
struct Cells {
    starts: Starts,
    objects: u64,
    leftovers: Vec<(Entry, Option<Address>)>,
}

/// What the second walk finds in one stretch.
#[derive(Default)]
struct Pointers {
    findings: Vec<Finding>,
    unread: Vec<Unparsed>,
}

/// Checks every header, pointer field and exact root. Findings about cells come first, then roots, then fields.
///
/// It takes two bits of memory at most for each unit of the heap's alignment, which is 3% where that is 8 bytes.
pub fn verify(view: &dyn HeapView, job: &Job) -> Result<Verified, HeapError> {
    let (extents, alignment) = (view.extents()?, view.shape().alignment);
    let begin = || Cells { starts: Starts::new(alignment), objects: 0, leftovers: Vec::new() };
    let mut walked = walk(view, extents, (job, "checking headers"), begin, note_cells)?;
    let objects = walked.parts.iter().map(|cells| cells.objects).sum();
    let leftovers: Vec<_> = walked.parts.iter_mut().flat_map(|cells| cells.leftovers.drain(..)).collect();
    let starts = Starts::join(alignment, extents, walked.parts.into_iter().map(|cells| cells.starts));
    let judge = Judge::new(view, extents, starts, &walked.unparsed);

    let bad_cells = walked.unparsed.iter().filter_map(|unparsed| judge.bad_cell(unparsed));
    let leftovers = leftovers.into_iter().map(|(entry, to)| judge.leftover(&entry, to));
    let mut findings: Vec<_> = bad_cells.chain(leftovers).take(limits::FINDINGS + 1).collect();
    let unlisted_roots = check_roots(view, extents, &judge, &mut findings)?;

    let remembered = view.remembered()?;
    let trusted = extents.iter().filter(|extent| matches!(extent.parse, Parse::Whole | Parse::OpenEnded));
    let checked = walk(view, trusted, (job, "checking pointers"), Pointers::default, |part, batch| {
        check_pointers(&judge, remembered.as_deref(), part, batch)
    })?;

    let mut unchecked = walked.unparsed.clone();
    unchecked.extend(extents.iter().filter_map(|extent| match extent.parse {
        Parse::Rewriting(why) => Some(Unparsed { range: extent.range.clone(), cause: Cause::Unknown(why) }),
        _ => None,
    }));
    for part in checked.parts {
        findings.extend(part.findings);
        unchecked.extend(part.unread);
    }
    unchecked.sort_by_key(|unparsed| unparsed.range.start);
    let mut gaps = gaps(&unchecked);
    gaps.extend(unlisted_roots);
    if let Some(first_left_out) = findings.get(limits::FINDINGS) {
        let reason = format!("only the first {} findings are listed", limits::FINDINGS);
        gaps.push(Gap { start: first_left_out.holder.unwrap_or_default(), bytes: 0, reason });
        findings.truncate(limits::FINDINGS);
    }
    Ok(Verified { findings, complete: gaps.is_empty(), gaps, objects })
}

fn note_cells(cells: &mut Cells, batch: &mut Batch<'_>) -> ControlFlow<()> {
    let (mut objects, mut forwarders) = (0, 0);
    let pointed_to = batch.entries.iter().filter(|entry| {
        let (object, forwarder) = (matches!(entry.kind, CellKind::Object(_)), is_forwarder(entry));
        objects += u64::from(object);
        forwarders += u64::from(forwarder);
        object | forwarder
    });
    cells.starts.extend(pointed_to.map(|entry| entry.start));
    cells.objects += objects;
    if forwarders > 0 && batch.extent.role != Role::Condemned && cells.leftovers.len() <= limits::FINDINGS {
        let leftovers = batch.entries.iter().filter(|entry| is_forwarder(entry));
        cells.leftovers.extend(leftovers.map(|entry| (*entry, batch.forwardee(entry))));
    }
    ControlFlow::Continue(())
}

fn is_forwarder(entry: &Entry) -> bool {
    matches!(entry.kind, CellKind::Forwarder(_))
}

/// Gives a gap if the roots should have been there to check, and were not.
fn check_roots(
    view: &dyn HeapView,
    extents: &[Extent],
    judge: &Judge<'_>,
    findings: &mut Vec<Finding>,
) -> Result<Option<Gap>, HeapError> {
    // While objects slide, roots may already hold the addresses that they will have.
    let sliding = |extent: &Extent| match extent.parse {
        Parse::Rewriting(_) => true,
        Parse::Unknown(_) => extent.role == Role::Condemned,
        Parse::Whole | Parse::OpenEnded => false,
    };
    if extents.iter().any(sliding) {
        return Ok(None);
    }
    match view.roots() {
        Ok(set) => {
            let exact = set.roots.iter().filter(|root| !root.conservative);
            findings.extend(exact.filter_map(|root| judge.root(root)).take(limits::FINDINGS + 1));
            Ok(None)
        }
        Err(HeapError::Unsupported(_)) => Ok(None),
        Err(error @ HeapError::Interrupted(_)) => Err(error),
        Err(error) => Ok(Some(Gap { reason: format!("the roots were not checked: {error}"), ..Gap::default() })),
    }
}

fn check_pointers(
    judge: &Judge<'_>,
    remembered: Option<&(dyn Remembered + '_)>,
    part: &mut Pointers,
    batch: &mut Batch<'_>,
) -> ControlFlow<()> {
    let (extent, last) = (batch.extent, batch.entries[batch.entries.len() - 1]);
    if extent.parse == Parse::OpenEnded && last.end() == extent.range.end {
        batch.entries = &batch.entries[..batch.entries.len() - 1];
    }
    let (own, findings) = (extent.range.clone(), &mut part.findings);
    let outcome = batch.pointers(|_, holder, pointer| {
        if !judge.is_object(pointer.value) {
            judge.field(holder, pointer, findings);
        } else if !own.contains(&pointer.value)
            && remembered.is_some_and(|record| record.lacks(holder, pointer.slot, pointer.value))
        {
            judge.missing_barrier(holder, pointer, findings);
        }
    });
    if let Err(error) = outcome {
        part.unread.push(Unparsed { range: error.address..last.end(), cause: Cause::Unreadable });
    }
    if findings.len() > limits::FINDINGS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}
