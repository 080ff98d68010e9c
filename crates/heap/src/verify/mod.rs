//! All the damage to a heap.
//!
//! One walk notes where objects start and where pointers lead, in two bitmaps. If the second lies within the first, no
//! field is at fault. Only otherwise does a second walk look for the holders.

mod judge;
mod targets;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::ops::{ControlFlow, Range};

use rustc_hash::FxHashSet;
use tospace_job::Job;
use tospace_protocol::{Address, Completeness, Finding, FindingKind, Gap, Verified, limits};

use self::judge::Judge;
use self::targets::Targets;
use crate::starts::Starts;
use crate::walk::{Batch, Cause, Entry, Pointer, Unparsed, walk};
use crate::{CellKind, Extent, HeapError, HeapView, Object, Parse, Remembered, Role, RootSet};

/// What the first walk finds in one stretch.
struct Survey {
    starts: Starts,
    /// True if some pointer needs a closer look, whatever the bitmaps say.
    doubtful: bool,
    objects: u64,
    leftovers: Vec<(Entry, Option<Address>)>,
}

/// Checks every header, pointer field and exact root. Findings about cells come first, then roots, then fields.
///
/// It takes two bits of memory for each unit of the heap's alignment, which is 3% where that is 8 bytes.
pub fn verify(view: &dyn HeapView, job: &Job) -> Result<Verified, HeapError> {
    let (extents, alignment, remembered) = (view.extents()?, view.shape().alignment, view.remembered()?);
    let targets = Targets::new(alignment, extents);
    let begin = || Survey { starts: Starts::new(alignment), doubtful: false, objects: 0, leftovers: Vec::new() };
    // A part that is dropped leaves false targets behind, which costs the second walk and nothing else.
    let survey = || {
        walk(view, extents, (job, "checking the heap"), begin, |survey, batch| {
            survey.note_cells(batch);
            survey.note_pointers(view, &targets, remembered.as_deref(), batch);
            ControlFlow::Continue(())
        })
    };
    let (walked, roots) = rayon::join(survey, || exact_roots(view, extents));
    let walked = walked?;
    let Survey { starts, doubtful, objects, leftovers } = walked.parts.into_iter().fold(begin(), Survey::join);
    let doubtful = doubtful || !targets.lie_in(&starts);
    let judge = Judge::new(view, extents, starts, &walked.unparsed);

    let bad_cells = walked.unparsed.iter().filter_map(|unparsed| judge.bad_cell(unparsed));
    let leftovers = leftovers.into_iter().map(|(entry, to)| judge.leftover(&entry, to));
    let mut findings: Vec<_> = bad_cells.chain(leftovers).take(limits::FINDINGS + 1).collect();
    findings.extend(roots.roots.iter().filter_map(|root| judge.root(root)).take(limits::FINDINGS + 1));

    let checked =
        walk(view, if doubtful { extents } else { &[] }, (job, "finding holders"), Vec::new, |part, batch| {
            check_pointers(&judge, remembered.as_deref(), part, batch)
        })?;

    let mut completeness = walked.completeness.and(checked.completeness).and(roots.completeness);
    for extent in extents {
        if let Parse::Rewriting(why) = extent.parse {
            completeness.add(Unparsed { range: extent.range.clone(), cause: Cause::Unknown(why) }.gap());
        }
    }
    // A root may be a field of an object too.
    let bad_roots = findings.iter().filter(|finding| finding.kind == FindingKind::BadRoot);
    let root_slots: FxHashSet<_> = bad_roots.filter_map(|finding| finding.holder).collect();
    let is_root = |it: &Finding| it.holder.zip(it.offset).is_some_and(|(at, by)| root_slots.contains(&at.offset(by)));
    findings.extend(checked.parts.into_iter().flatten().filter(|finding| !is_root(finding)));
    if let Some(why) = remembered.as_ref().and_then(|it| it.doubt()) {
        completeness.lack(format_args!("some barriers were not checked: {why}"));
    }
    if let Some(first_left_out) = findings.get(limits::FINDINGS) {
        let reason = format!("only the first {} findings are listed", limits::FINDINGS);
        completeness.add(Gap { start: first_left_out.holder.unwrap_or_default(), bytes: 0, reason });
        findings.truncate(limits::FINDINGS);
    }
    Ok(Verified { findings, objects, completeness })
}

impl Survey {
    fn note_cells(&mut self, batch: &mut Batch<'_>) {
        self.starts.add(batch.entries, |kind| matches!(kind, CellKind::Object(_) | CellKind::Forwarder(_)));
        let objects = batch.entries.iter().filter(|entry| matches!(entry.kind, CellKind::Object(_))).count();
        self.objects += objects as u64;
        let may_have_leftovers = objects < batch.entries.len() && batch.extent.role != Role::Condemned;
        if may_have_leftovers && self.leftovers.len() <= limits::FINDINGS {
            let leftovers = batch.entries.iter().filter(|entry| matches!(entry.kind, CellKind::Forwarder(_)));
            self.leftovers.extend(leftovers.map(|entry| (*entry, batch.forwardee(entry))));
        }
    }

    fn note_pointers(
        &mut self,
        view: &dyn HeapView,
        targets: &Targets,
        remembered: Option<&(dyn Remembered + '_)>,
        batch: &mut Batch<'_>,
    ) {
        if self.doubtful {
            return;
        }
        keep_trusted(batch);
        let (shape, own) = (batch.shape(), batch.extent.range.clone());
        let (is_known, mut adder, mut doubtful) = (self.starts.latest(), targets.adder(), false);
        batch.pointers(
            #[inline(always)]
            |_, holder, pointer| {
                // Most pointers lead to a neighbour, which saves a write to shared memory.
                let start = pointer.value - shape.header_before;
                if !is_known(start) && !adder.add(start) {
                    doubtful |= view.space_at(pointer.value).is_some() || !view.is_valid_foreign(pointer.value);
                } else if is_unrecorded(remembered, &own, holder, pointer) {
                    doubtful = true;
                }
            },
        );
        self.doubtful = doubtful;
    }

    fn join(mut self, mut later: Self) -> Self {
        self.starts.append(later.starts);
        self.leftovers.append(&mut later.leftovers);
        Self { doubtful: self.doubtful | later.doubtful, objects: self.objects + later.objects, ..self }
    }
}

/// Leaves in a batch only the cells whose pointers should be right.
fn keep_trusted(batch: &mut Batch<'_>) {
    let entries = batch.entries;
    batch.entries = match (batch.extent.parse, entries.split_last()) {
        (Parse::OpenEnded, Some((last, earlier))) if last.end() == batch.extent.range.end => earlier,
        (Parse::Rewriting(_), _) => &[],
        _ => entries,
    };
}

#[inline]
fn is_unrecorded(
    remembered: Option<&(dyn Remembered + '_)>,
    own: &Range<Address>,
    holder: &Object,
    pointer: Pointer,
) -> bool {
    remembered.is_some_and(|record| !own.contains(&pointer.value) && record.lacks(holder, pointer.slot, pointer.value))
}

/// The roots that should be right at this moment.
fn exact_roots(view: &dyn HeapView, extents: &[Extent]) -> RootSet {
    let unchecked = |why: &dyn Display| RootSet {
        roots: Vec::new(),
        completeness: Completeness::lacking(format_args!("the roots were not checked: {why}")),
    };
    // While objects slide, roots may already hold the addresses that they will have.
    let sliding = |extent: &Extent| match extent.parse {
        Parse::Rewriting(_) => true,
        Parse::Unknown(_) => extent.role == Role::Condemned,
        Parse::Whole | Parse::OpenEnded => false,
    };
    if extents.iter().any(sliding) {
        return unchecked(&"the collector is moving objects");
    }
    match view.roots() {
        Err(error) => unchecked(&error),
        Ok(mut set) => {
            set.roots.retain(|root| !root.conservative);
            set
        }
    }
}

fn check_pointers(
    judge: &Judge<'_>,
    remembered: Option<&(dyn Remembered + '_)>,
    findings: &mut Vec<Finding>,
    batch: &mut Batch<'_>,
) -> ControlFlow<()> {
    let own = batch.extent.range.clone();
    keep_trusted(batch);
    batch.pointers(|_, holder, pointer| {
        if !judge.is_object(pointer.value) {
            judge.field(holder, pointer, findings);
        } else if is_unrecorded(remembered, &own, holder, pointer) {
            judge.missing_barrier(holder, pointer, findings);
        }
    });
    if findings.len() > limits::FINDINGS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}
