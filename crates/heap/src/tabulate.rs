//! Turns totals by type into the rows of a histogram, and two histograms into their difference.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_protocol::{
    Address, BUILT_IN_LOADER, Completeness, Grouping, Histogram, OwnerSize, ReachableOwners, TypeCount, named,
};

use crate::{HeapView, Libraries, TypeId, base_name, object_name};

/// The latest format of a saved histogram. One of all objects by type is still of version 1, whose readers it suits.
pub const HISTOGRAM_FORMAT: u32 = 2;

/// `totals` has each type's objects and bytes. `reachable` is given if they are only those that the roots keep alive.
pub fn tabulate(
    view: &dyn HeapView,
    totals: impl Iterator<Item = (TypeId, u64, u64)>,
    by: Grouping,
    reachable: Option<ReachableOwners>,
    mut completeness: Completeness,
) -> Histogram {
    let (types, libraries) = (view.types(), view.libraries());
    let libraries = libraries.as_deref();
    let mut by_name = FxHashMap::<Arc<str>, Vec<_>>::default();
    for total in totals.filter(|&(_, count, _)| count > 0) {
        by_name.entry(base_name(libraries, types.name(total.0))).or_default().push(total);
    }
    let needs_loader = |alike: &[_]| by == Grouping::Loader || by == Grouping::Type && alike.len() > 1;
    let needing = Vec::from_iter(by_name.values().filter(|alike| needs_loader(alike)).flatten().map(|total| total.0));
    let found = libraries.map_or(Ok(Vec::new()), |libraries| libraries.loaders(&needing));
    let found = found.inspect_err(|error| completeness.lack(format_args!("class loaders are not told apart: {error}")));
    let loader_of = FxHashMap::from_iter(needing.into_iter().zip(found.unwrap_or_default()));
    let mut labels = FxHashMap::<Option<Address>, Arc<str>>::default();
    let mut label = |loader: Option<Address>| {
        let spell = || {
            let object = libraries?.object_at(loader?)?;
            Some(named(&types.name(object.type_id), object_name(libraries?, &*types, &object).as_deref()).into())
        };
        labels.entry(loader).or_insert_with(|| spell().unwrap_or(BUILT_IN_LOADER.into())).clone()
    };
    let mut rows = Vec::new();
    for (name, alike) in by_name {
        let loaders = Vec::from_iter(alike.iter().map(|(type_id, ..)| loader_of.get(type_id).copied().flatten()));
        let is_shared = loaders.iter().any(|loader| *loader != loaders[0]);
        for ((_, count, bytes), loader) in alike.into_iter().zip(loaders) {
            let row = TypeCount::new(name.clone(), count, bytes);
            rows.push(match by {
                Grouping::Type if is_shared => TypeCount { loader, loader_name: Some(label(loader)), ..row },
                Grouping::Type => row,
                Grouping::Loader => TypeCount { type_name: label(loader), loader, ..row },
                Grouping::Package => {
                    TypeCount { type_name: name.rsplit_once('.').map_or("(none)", |it| it.0).into(), ..row }
                }
            });
        }
    }
    let by = Some(by).filter(|&by| by != Grouping::Type);
    let format_version = Some(if by.is_none() && reachable.is_none() { 1 } else { HISTOGRAM_FORMAT });
    let notes = view.notes().into_iter().chain(view.garbage_note().filter(|_| reachable.is_none())).collect();
    Histogram { format_version, growth: None, by, types: sum(rows), reachable, notes, completeness }
}

/// What `now` has more than `earlier`, most growth first. What did not change is left out.
///
/// Loaders move, and so cannot be matched: types of one name are one row. `libraries` are those of `now`.
pub fn growth(earlier: Histogram, mut now: Histogram, libraries: Option<&dyn Libraries>) -> Histogram {
    let signed = |sign: i64| {
        move |row: TypeCount| TypeCount {
            type_name: base_name(libraries, row.type_name),
            count: row.count.saturating_mul(sign),
            bytes: row.bytes.saturating_mul(sign),
            ..TypeCount::default()
        }
    };
    now.types = sum(now.types.into_iter().map(signed(1)).chain(earlier.types.into_iter().map(signed(-1))));
    if let (Some(now), Some(earlier)) = (&mut now.reachable, earlier.reachable) {
        let row = |sign: i64| {
            move |OwnerSize { holder, count, bytes }| TypeCount {
                type_name: String::into(holder),
                count: i64::saturating_mul(count, sign),
                bytes: i64::saturating_mul(bytes, sign),
                ..TypeCount::default()
            }
        };
        let rows = sum(now.owners.drain(..).map(row(1)).chain(earlier.owners.into_iter().map(row(-1))));
        let owner =
            |row: TypeCount| OwnerSize { holder: row.type_name.to_string(), count: row.count, bytes: row.bytes };
        now.owners = rows.into_iter().map(owner).collect();
    }
    now.growth = Some(true);
    if let Some(gap) = earlier.completeness.gaps().first() {
        let reason = &gap.reason;
        now.completeness
            .lack(format_args!("growth may be overstated, as the earlier histogram is incomplete: {reason}"));
    }
    now
}

/// Adds up the rows of one name and loader. Most bytes first.
fn sum(rows: impl IntoIterator<Item = TypeCount>) -> Vec<TypeCount> {
    let mut sums = FxHashMap::<_, TypeCount>::default();
    for row in rows {
        let sum = sums.entry((row.type_name.clone(), row.loader)).or_default();
        *sum =
            TypeCount { count: sum.count.saturating_add(row.count), bytes: sum.bytes.saturating_add(row.bytes), ..row };
    }
    let mut rows: Vec<_> = sums.into_values().filter(|row| (row.count, row.bytes) != (0, 0)).collect();
    rows.sort_unstable_by(|one, other| {
        (other.bytes, &one.type_name, one.loader).cmp(&(one.bytes, &other.type_name, other.loader))
    });
    rows
}
