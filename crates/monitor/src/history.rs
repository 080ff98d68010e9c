//! Named figures over time. Its size has a bound, however many samples and names there are.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use tospace_protocol::{Point, Series, SeriesKind, Trend};

use crate::trend::{Rate, growth, rise};

/// With this many points, a figure's neighbours are merged.
const MOST_POINTS: usize = 128;
/// Of one kind. Past this the smallest are dropped.
const MOST_NAMES: usize = 1000;
/// A figure is kept from the time when it is this large.
const LEAST_KEPT: i64 = 32 << 10;
/// A rise that is not steady is worth a mention from this size on, and so many are mentioned.
const LEAST_UNSTEADY: i64 = 1 << 20;
const MOST_UNSTEADY: usize = 5;
/// Of each kind, the series of so many of the largest figures are given, besides those that grow.
const LARGEST: usize = 8;

/// The least rise that counts as growth. Pages come in batches, and the runtime's own use of malloc wanders.
fn least_growth(kind: SeriesKind) -> i64 {
    match kind {
        SeriesKind::Category => 1 << 20,
        SeriesKind::Malloc => 256 << 10,
        _ => 128 << 10,
    }
}

#[derive(Default)]
struct Figure {
    points: Vec<Point>,
    /// Each point has 2 to this power of samples, but the last may have room for more.
    merges: u32,
    room: u64,
    latest: i64,
}

fn merged(one: Point, next: Point) -> Point {
    Point { high: one.high.max(next.high), ..if next.low < one.low { next } else { one } }
}

impl Figure {
    fn push(&mut self, seconds: f64, bytes: i64) {
        let point = Point { seconds, low: bytes, high: bytes };
        self.latest = bytes;
        if let Some(last) = self.points.last_mut().filter(|_| self.room > 0) {
            (*last, self.room) = (merged(*last, point), self.room - 1);
            return;
        }
        if self.points.len() == MOST_POINTS {
            self.points = self.points.chunks(2).map(|pair| merged(pair[0], pair[1])).collect();
            self.merges += 1;
        }
        self.points.push(point);
        self.room = (1 << self.merges) - 1;
    }
}

#[derive(Default)]
pub struct History {
    kinds: BTreeMap<SeriesKind, BTreeMap<String, Figure>>,
}

impl History {
    /// Adds all the figures of a kind at a time, which is later than the last. Those of one name are added up, and one
    /// that is absent is 0.
    pub fn add<'a>(&mut self, kind: SeriesKind, seconds: f64, figures: impl IntoIterator<Item = (&'a str, i64)>) {
        let (known, mut sums) = (self.kinds.entry(kind).or_default(), BTreeMap::<&str, i64>::new());
        figures.into_iter().for_each(|(name, bytes)| *sums.entry(name).or_default() += bytes);
        known.iter_mut().for_each(|(name, figure)| figure.push(seconds, sums.remove(&**name).unwrap_or(0)));
        for (name, bytes) in sums.into_iter().filter(|&(_, bytes)| bytes >= LEAST_KEPT) {
            known.entry(name.into()).or_default().push(seconds, bytes);
        }
        if known.len() > MOST_NAMES {
            let mut all = Vec::from_iter(std::mem::take(known));
            all.sort_by_key(|(_, figure)| Reverse(figure.latest));
            known.extend(all.into_iter().take(MOST_NAMES));
        }
    }

    /// What grows steadily, and what has risen otherwise, of the figures that `is_judged`. Each fastest first.
    pub fn trends(&self, is_judged: impl Fn(SeriesKind, &str) -> bool) -> [Vec<Trend>; 2] {
        let (mut growing, mut unsteady) = (Vec::new(), Vec::new());
        for (&kind, figures) in self.kinds.iter().filter(|(kind, _)| **kind != SeriesKind::Total) {
            for (name, figure) in figures.iter().filter(|(name, _)| is_judged(kind, name)) {
                let trend = |Rate { per_second, seconds }| Trend {
                    name: name.clone(),
                    kind,
                    bytes_per_hour: (per_second * 3600.0) as i64,
                    bytes: figure.latest,
                    seconds,
                };
                match growth(&figure.points, least_growth(kind)) {
                    Some(rate) => growing.push(trend(rate)),
                    None => unsteady.extend(rise(&figure.points, LEAST_UNSTEADY).map(trend)),
                }
            }
        }
        [&mut growing, &mut unsteady].into_iter().for_each(|it| it.sort_by_key(|trend| Reverse(trend.bytes_per_hour)));
        // The whole heap is named only where no part of it is to blame.
        let parts = growing.iter().filter(|it| matches!(it.kind, SeriesKind::Type | SeriesKind::Owner));
        let explained = 2 * parts.map(|it| it.bytes_per_hour).max().unwrap_or(0);
        growing.retain(|it| it.kind != SeriesKind::Live || it.bytes_per_hour > explained);
        unsteady.truncate(MOST_UNSTEADY);
        [growing, unsteady]
    }

    /// The largest figures of each kind, largest first, and those of `trends`.
    pub fn series(&self, trends: &[Trend]) -> Vec<Series> {
        let mut series = Vec::new();
        for (&kind, figures) in &self.kinds {
            let mut figures = Vec::from_iter(figures);
            figures.sort_by_key(|(_, figure)| Reverse(figure.latest));
            for (rank, (name, figure)) in figures.into_iter().enumerate() {
                if rank < LARGEST || trends.iter().any(|it| it.kind == kind && it.name == *name) {
                    series.push(Series { name: name.clone(), kind, points: figure.points.clone() });
                }
            }
        }
        series
    }

    #[cfg(test)]
    pub(crate) fn points(&self) -> usize {
        self.kinds.values().flat_map(BTreeMap::values).map(|figure| figure.points.capacity()).sum()
    }
}
