//! Signed differences between two snapshots.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use tospace_protocol::{Category, Census, Frame, MallocTotals, Region, RegionSite, Site, SizeClass, Tally, Tracked};

/// What makes two frames the same place. Code moves when it is compiled again, and between processes.
pub(crate) fn place(frame: &Frame) -> Frame {
    Frame { pc: frame.pc.filter(|_| frame.function.is_none()), ..frame.clone() }
}

/// `now` less `before`, largest growth first. What only one of them knows is left out.
pub(crate) fn diff(now: Census, before: &Census) -> Census {
    let (ours, theirs) = (now.malloc, &before.malloc);
    let malloc = MallocTotals {
        allocator: ours.allocator,
        complete: ours.complete.map(|complete| complete && theirs.complete != Some(false)),
        in_use: known(ours.in_use, theirs.in_use),
        free: known(ours.free, theirs.free).filter(|_| now.rss.is_some() == before.rss.is_some()),
        free_committed: known(ours.free_committed, theirs.free_committed),
        blocks: known(ours.blocks, theirs.blocks),
        mapped: known(ours.mapped, theirs.mapped),
        arenas: known(ours.arenas, theirs.arenas),
        sizes: ours.sizes.zip(theirs.sizes.as_deref()).map(|(now, before)| changes(now, before)),
    };
    let mut categories = changes(now.categories, &before.categories);
    if now.rss.is_none() || before.rss.is_none() {
        categories.iter_mut().for_each(|category| category.resident = None);
    }
    let then = before.tracked.clone().unwrap_or_default();
    // Sites that began after the baseline grew from nothing. A summary baseline does not say what they held.
    let sites_compare = before.sites.is_some() || before.tracked.is_none();
    Census {
        rss: known(now.rss, before.rss),
        unaccounted: known(now.unaccounted, before.unaccounted),
        unaccounted_reserved: known(now.unaccounted_reserved, before.unaccounted_reserved),
        unaccounted_committed: known(now.unaccounted_committed, before.unaccounted_committed),
        swapped: known(now.swapped, before.swapped),
        threads: now.threads.saturating_sub(before.threads),
        classes: known(now.classes, before.classes),
        malloc,
        unreachable: None,
        tracked: now.tracked.map(|now| Tracked {
            bytes: now.bytes.saturating_sub(then.bytes),
            count: now.count.saturating_sub(then.count),
            peak_bytes: now.peak_bytes.saturating_sub(then.peak_bytes),
            ..now
        }),
        // A record that was lost before the baseline still spoils what follows.
        lost_records: now.lost_records.max(before.lost_records),
        categories,
        map: now.map.zip(before.map.as_deref()).map(|(now, before)| changes(now, before)),
        sites: now.sites.filter(|_| sites_compare).map(|now| changes(now, before.sites.iter().flatten())),
        region_sites: (now.region_sites.filter(|_| sites_compare))
            .map(|now| changes(now, before.region_sites.iter().flatten())),
        notes: now.notes,
    }
}

fn known(now: Option<i64>, before: Option<i64>) -> Option<i64> {
    Some(now?.saturating_sub(before?))
}

/// A row of figures in a snapshot.
pub(crate) trait Row: Clone {
    type Key: Ord;
    /// Whether a row that did not change is still listed.
    const ALWAYS_LISTED: bool = false;

    fn key(&self) -> Self::Key;

    /// Adds `other`'s figures, multiplied by `sign`.
    fn add(&mut self, other: &Self, sign: i64);

    /// The figures, in the order of their weight in sorting.
    fn growth(&self) -> [i64; 4];
}

/// Sums the rows that have the same key, and puts the largest first.
pub(crate) fn merged<R: Row>(rows: impl IntoIterator<Item = R>) -> Vec<R> {
    let mut sums = BTreeMap::new();
    for row in rows {
        sums.entry(row.key()).and_modify(|sum: &mut R| sum.add(&row, 1)).or_insert(row);
    }
    let mut rows: Vec<R> = sums.into_values().filter(|row| R::ALWAYS_LISTED || row.growth() != [0; 4]).collect();
    rows.sort_by_key(|row| Reverse(row.growth()));
    rows
}

fn changes<'a, R: Row + 'a>(now: Vec<R>, before: impl IntoIterator<Item = &'a R>) -> Vec<R> {
    let negated = before.into_iter().map(|row| {
        let mut negated = row.clone();
        (0..2).for_each(|_| negated.add(row, -1));
        negated
    });
    merged(now.into_iter().chain(negated))
}

fn add<const N: usize>(sums: [&mut i64; N], parts: [i64; N], sign: i64) {
    sums.into_iter().zip(parts).for_each(|(sum, part)| *sum = sum.saturating_add(part.saturating_mul(sign)));
}

fn add_resident(sum: &mut Option<i64>, part: Option<i64>, sign: i64) {
    part.into_iter().for_each(|part| add([sum.get_or_insert(0)], [part], sign));
}

impl Row for Category {
    type Key = String;
    const ALWAYS_LISTED: bool = true;

    fn key(&self) -> String {
        self.name.clone()
    }

    fn add(&mut self, other: &Self, sign: i64) {
        let sums = [&mut self.reserved, &mut self.committed, &mut self.regions];
        add(sums, [other.reserved, other.committed, other.regions], sign);
        add_resident(&mut self.resident, other.resident, sign);
        for (sum, part) in [(&mut self.malloc, other.malloc), (&mut self.arena, other.arena)] {
            if let Some(part) = part {
                let Tally { bytes, count } = sum.get_or_insert_default();
                add([bytes, count], [part.bytes, part.count], sign);
            }
        }
    }

    fn growth(&self) -> [i64; 4] {
        let counted = [self.malloc, self.arena].iter().flatten().fold(0i64, |sum, it| sum.saturating_add(it.bytes));
        [self.resident.unwrap_or(self.committed), counted, self.committed, self.reserved]
    }
}

impl Row for SizeClass {
    type Key = u64;

    fn key(&self) -> u64 {
        self.min
    }

    fn add(&mut self, other: &Self, sign: i64) {
        add([&mut self.bytes, &mut self.count], [other.bytes, other.count], sign);
    }

    fn growth(&self) -> [i64; 4] {
        [self.bytes, self.count, 0, 0]
    }
}

impl Row for Region {
    type Key = (tospace_protocol::Address, String);

    fn key(&self) -> Self::Key {
        (self.start, self.category.clone())
    }

    fn add(&mut self, other: &Self, sign: i64) {
        add([&mut self.committed], [other.committed], sign);
        add_resident(&mut self.resident, other.resident, sign);
    }

    fn growth(&self) -> [i64; 4] {
        [self.resident.unwrap_or(0), self.committed, 0, 0]
    }
}

impl Row for Site {
    type Key = (Vec<Frame>, String);

    fn key(&self) -> Self::Key {
        (self.frames.iter().map(place).collect(), self.category.clone())
    }

    fn add(&mut self, other: &Self, sign: i64) {
        add([&mut self.bytes, &mut self.count], [other.bytes, other.count], sign);
    }

    fn growth(&self) -> [i64; 4] {
        [self.bytes, self.count, 0, 0]
    }
}

impl Row for RegionSite {
    type Key = (Vec<Frame>, String);

    fn key(&self) -> Self::Key {
        (self.frames.iter().map(place).collect(), self.category.clone())
    }

    fn add(&mut self, other: &Self, sign: i64) {
        add([&mut self.reserved, &mut self.committed], [other.reserved, other.committed], sign);
    }

    fn growth(&self) -> [i64; 4] {
        [self.committed, self.reserved, 0, 0]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn snapshot(sites: &[(&str, i64)]) -> Census {
        let site = |&(function, bytes): &(&str, i64)| Site {
            bytes,
            count: 1,
            frames: vec![Frame { function: Some(function.into()), ..Frame::default() }],
            ..Site::default()
        };
        Census { sites: Some(sites.iter().map(site).collect()), ..Census::default() }
    }

    #[test]
    fn sites_that_appear_and_vanish_are_listed_by_growth() {
        let before = snapshot(&[("gone", 50), ("same", 7), ("grew", 10)]);
        let sites = diff(snapshot(&[("same", 7), ("grew", 30), ("new", 90)]), &before).sites.unwrap();
        let found: Vec<_> =
            sites.iter().map(|it| (it.frames[0].function.as_deref().unwrap(), it.bytes, it.count)).collect();
        assert_eq!(found, [("new", 90, 1), ("grew", 20, 0), ("gone", -50, -1)]);
    }
}
