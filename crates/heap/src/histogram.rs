//! Each object once, even in mid-collection: histograms and instances.

use std::ops::ControlFlow;

use tospace_job::Job;
use tospace_protocol::{Completeness, Grouping, Histogram};

use crate::by_type::ByType;
use crate::view::holding;
use crate::walk::{Batch, Entry, walk};
use crate::{CellKind, Extent, HeapError, HeapView, Object, Parse, Role, TypeId, tabulate};

/// Picks one of the two cells of each moved object. [`Role::Copies`] gives the rule.
pub struct Counted<'a> {
    extents: &'a [Extent],
    has_forwarders: bool,
}

impl<'a> Counted<'a> {
    pub fn of(view: &'a dyn HeapView) -> Result<Self, HeapError> {
        let extents = view.extents()?;
        Ok(Self { extents, has_forwarders: extents.iter().any(|extent| extent.role == Role::Condemned) })
    }

    /// The extents to walk.
    pub fn extents(&self) -> impl Iterator<Item = &'a Extent> {
        self.extents.iter().filter(|extent| self.takes(extent))
    }

    fn takes(&self, extent: &Extent) -> bool {
        extent.role != Role::Copies || !self.has_forwarders
    }

    /// Shows `each` the objects that a batch stands for, at the addresses that they have now.
    #[inline]
    pub fn objects(&self, batch: &mut Batch<'_>, mut each: impl FnMut(Object)) {
        let header_before = batch.shape().header_before;
        for entry in batch.entries {
            if let CellKind::Object(type_id) = entry.kind {
                each(Object { address: entry.start + header_before, size: entry.size, type_id });
            } else if let Some(copy) = self.uncounted_copy(batch, entry) {
                each(copy);
            }
        }
    }

    #[cold]
    fn uncounted_copy(&self, batch: &mut Batch<'_>, entry: &Entry) -> Option<Object> {
        let shape = batch.shape();
        let old = entry.object(&shape)?;
        let address = batch.forwardee(entry).unwrap_or(old.address);
        let counted = holding(self.extents, address - shape.header_before, |extent| &extent.range)
            .is_some_and(|extent| self.takes(extent) && !matches!(extent.parse, Parse::Unknown(_)));
        (address == old.address || !counted).then_some(Object { address, ..old })
    }
}

/// Counts objects and bytes by type.
pub fn histogram(view: &dyn HeapView, job: &Job) -> Result<Histogram, HeapError> {
    histogram_by(view, Grouping::Type, job)
}

pub fn histogram_by(view: &dyn HeapView, by: Grouping, job: &Job) -> Result<Histogram, HeapError> {
    if let Some(known) = view.totals() {
        let totals = (0..).zip(known).map(|(index, &(count, bytes))| (TypeId(index), count, bytes));
        return Ok(tabulate(view, totals, by, None, view.completeness()));
    }
    let mut totals = Totals::default();
    let completeness = totals.count(view, view.extents()?, job)?;
    Ok(totals.tabulate(view, by, completeness))
}

/// Each type's objects and bytes.
#[derive(Default)]
pub(crate) struct Totals(ByType<(u64, u64)>);

impl Totals {
    pub fn tabulate(&self, view: &dyn HeapView, by: Grouping, completeness: Completeness) -> Histogram {
        let totals = self.0.entries().map(|(type_id, (count, bytes))| (type_id, count, bytes));
        tabulate(view, totals, by, None, completeness)
    }

    /// Adds the objects of `extents`, which are the view's or parts of them.
    pub fn count(&mut self, view: &dyn HeapView, extents: &[Extent], job: &Job) -> Result<Completeness, HeapError> {
        let counted = Counted::of(view)?;
        let extents = extents.iter().filter(|extent| counted.takes(extent));
        let walked = walk(view, extents, (job, "counting objects"), ByType::default, |totals, batch| {
            let mut add = |type_id, objects: usize, size| {
                let (count, bytes): &mut (u64, u64) = totals.slot(type_id);
                *count += objects as u64;
                *bytes += size;
            };
            match batch.entries {
                // Counted one by one, each of a run of one type would wait for the store of the last.
                all @ [first @ Entry { kind: CellKind::Object(type_id), .. }, .., last]
                    if all.iter().all(|entry| entry.kind == CellKind::Object(*type_id)) =>
                {
                    add(*type_id, all.len(), last.end() - first.start);
                }
                _ => counted.objects(batch, |object| add(object.type_id, 1, object.size)),
            }
            ControlFlow::Continue(())
        })?;
        for (type_id, (count, bytes)) in walked.parts.iter().flat_map(ByType::entries) {
            let total = self.0.slot(type_id);
            *total = (total.0 + count, total.1 + bytes);
        }
        Ok(walked.completeness)
    }
}

/// The first `limit` objects of the types that `wanted` picks, in the order of the heap.
pub fn instances(
    view: &dyn HeapView,
    wanted: impl Fn(TypeId) -> bool + Sync,
    limit: usize,
    job: &Job,
) -> Result<(Vec<Object>, Completeness), HeapError> {
    let (counted, begin) = (Counted::of(view)?, || (ByType::<Option<bool>>::default(), Vec::new()));
    let walked = walk(view, counted.extents(), (job, "searching"), begin, |(is_wanted, found), batch| {
        counted.objects(batch, |object| {
            if *is_wanted.slot(object.type_id).get_or_insert_with(|| wanted(object.type_id)) {
                found.push(object);
            }
        });
        if found.len() < limit { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;
    Ok((walked.parts.into_iter().flat_map(|(_, found)| found).take(limit).collect(), walked.completeness))
}
