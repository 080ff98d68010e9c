//! Each object once, even in mid-collection: histograms, growth and instances.

use std::ops::ControlFlow;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_job::Job;
use tospace_protocol::{Address, Found, Histogram, TypeCount};

use crate::by_type::ByType;
use crate::names::suggest;
use crate::view::holding;
use crate::walk::{Batch, Entry, walk};
use crate::{CellKind, Extent, HeapError, HeapView, Object, Parse, Role};

/// Rises when a saved histogram of an earlier version would be misread.
pub const HISTOGRAM_FORMAT: u32 = 1;

/// Picks one of the two cells of each moved object. [`Role::Copies`] gives the rule.
struct Counted<'a> {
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

/// Counts objects and bytes by type. Types of one name share a row.
pub fn histogram(view: &dyn HeapView, job: &Job) -> Result<Histogram, HeapError> {
    let counted = Counted::of(view)?;
    let walked = walk(view, counted.extents(), (job, "counting objects"), ByType::default, |totals, batch| {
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
    let mut totals = ByType::<(u64, u64)>::default();
    for (type_id, (count, bytes)) in walked.parts.iter().flat_map(ByType::entries) {
        let total = totals.slot(type_id);
        *total = (total.0 + count, total.1 + bytes);
    }
    let types = view.types();
    let rows = totals.entries().filter(|&(_, (count, _))| count > 0).map(|(type_id, (count, bytes))| TypeCount {
        type_name: types.name(type_id),
        count: count as i64,
        bytes: bytes as i64,
    });

    let (types, notes, format_version) = (sum_by_name(rows), view.notes(), Some(HISTOGRAM_FORMAT));
    Ok(Histogram { format_version, growth: None, types, notes, completeness: walked.completeness })
}

/// What `now` has more than `earlier`, most growth first. Types that did not change are left out.
pub fn growth(earlier: Histogram, mut now: Histogram) -> Histogram {
    let negated =
        |row: TypeCount| TypeCount { count: row.count.saturating_neg(), bytes: row.bytes.saturating_neg(), ..row };
    now.types = sum_by_name(now.types.into_iter().chain(earlier.types.into_iter().map(negated)));
    now.growth = Some(true);
    if let Some(gap) = earlier.completeness.gaps().first() {
        let reason = &gap.reason;
        now.completeness
            .lack(format_args!("growth may be overstated, as the earlier histogram is incomplete: {reason}"));
    }
    now
}

fn sum_by_name(rows: impl Iterator<Item = TypeCount>) -> Vec<TypeCount> {
    let mut sums = FxHashMap::<Arc<str>, (i64, i64)>::default();
    for row in rows {
        let (count, bytes) = sums.entry(row.type_name).or_default();
        (*count, *bytes) = (count.saturating_add(row.count), bytes.saturating_add(row.bytes));
    }
    let changed = sums.into_iter().filter(|&(_, sum)| sum != (0, 0));
    let mut rows: Vec<_> = changed.map(|(type_name, (count, bytes))| TypeCount { type_name, count, bytes }).collect();
    rows.sort_unstable_by(|one, other| other.bytes.cmp(&one.bytes).then_with(|| one.type_name.cmp(&other.type_name)));
    rows
}

#[derive(Default)]
struct Search {
    /// For each type met, whether it is the one.
    wanted: ByType<Option<bool>>,
    addresses: Vec<Address>,
}

/// The first `limit` instances of a type, in the order of the heap.
///
/// A name with no instance is an error if the runtime has no such type. Where the runtime cannot list its types, it
/// is an error only if it looks like a slip for a type that has instances.
pub fn find(view: &dyn HeapView, type_name: &str, limit: Option<u64>, job: &Job) -> Result<Found, HeapError> {
    let (counted, types, type_name) = (Counted::of(view)?, view.types(), type_name.trim());
    let limit = limit.map_or(usize::MAX, |limit| limit as usize);
    let walked = walk(view, counted.extents(), (job, "searching"), Search::default, |search, batch| {
        counted.objects(batch, |Object { address, type_id, .. }| {
            if *search.wanted.slot(type_id).get_or_insert_with(|| *types.name(type_id) == *type_name) {
                search.addresses.push(address);
            }
        });
        if search.addresses.len() < limit.max(1) { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    })?;

    if walked.parts.iter().all(|search| search.addresses.is_empty()) {
        let listed = types.names();
        let sure = listed.is_some();
        let names = listed.unwrap_or_else(|| {
            let met = walked.parts.iter().flat_map(|search| search.wanted.entries());
            let met: FxHashSet<_> = met.filter_map(|(type_id, met)| met.map(|_| type_id)).collect();
            met.into_iter().map(|type_id| types.name(type_id)).collect()
        });
        if !names.iter().any(|name| **name == *type_name) {
            let near = suggest(type_name, names.iter().map(AsRef::as_ref));
            if sure || (near.is_some() && walked.completeness.is_complete()) {
                let remedy = near.as_deref().unwrap_or("a histogram lists the types that have instances");
                let subject = if sure { "there is no type" } else { "no object has the type" };
                return Err(HeapError::UnknownType(format!("{subject} {type_name:?}: {remedy}")));
            }
        }
    }
    let addresses = walked.parts.into_iter().flat_map(|search| search.addresses).take(limit).collect();
    Ok(Found { addresses, handles: None, completeness: walked.completeness })
}
