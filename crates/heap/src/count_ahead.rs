//! A histogram that is counted mostly while the program runs.
//!
//! Where [`HeapView::has_stable_cells`], what lay in whole extents at one pause is still there at the next, unless a
//! collection has started. So it is counted in between, and the last pause counts only the cells that are new.

use std::ops::Range;

use tospace_job::Job;
use tospace_protocol::{Address, Completeness, Grouping, Histogram};

use crate::histogram::Totals;
use crate::{Cycle, Extent, HeapError, HeapView, Parse, Role};

#[derive(Default)]
pub struct CountAhead {
    /// The collections that had started when the counting began.
    started: Option<u64>,
    /// In address order, and disjoint. Each begins and ends between cells.
    counted: Vec<Range<Address>>,
    totals: Totals,
}

/// The parts of a view's extents that have not been counted.
pub struct Uncounted(Vec<Extent>);

impl Uncounted {
    pub fn bytes(&self) -> u64 {
        self.0.iter().map(|extent| extent.range.end - extent.range.start).sum()
    }

    /// The bytes that can be counted after the pause.
    pub fn stable_bytes(&self) -> u64 {
        self.stable().map(|extent| extent.range.end - extent.range.start).sum()
    }

    fn stable(&self) -> impl Iterator<Item = &Extent> {
        self.0.iter().filter(|extent| extent.parse == Parse::Whole)
    }
}

impl CountAhead {
    /// In a pause. Says whether the counts so far still hold, and gives what is left, unless this heap cannot be counted
    /// ahead now.
    pub fn remainder(&mut self, view: &dyn HeapView, cycle: Cycle) -> (bool, Option<Uncounted>) {
        let is_settled = |extents: &&[Extent]| extents.iter().all(|extent| extent.role == Role::Settled);
        let extents = (!cycle.in_collection() && view.has_stable_cells()).then(|| view.extents().ok()).flatten();
        let Some(extents) = extents.filter(is_settled) else { return (false, None) };
        match subtract(extents, &self.counted).filter(|_| self.started == Some(cycle.started)) {
            Some(rest) => (true, Some(Uncounted(rest))),
            None => {
                *self = Self { started: Some(cycle.started), ..Self::default() };
                (false, Some(Uncounted(extents.to_vec())))
            }
        }
    }

    /// After that pause, through its view. A collection may come meanwhile and leave anything there, so a count that
    /// fails is only dropped.
    pub fn count_stable(&mut self, view: &dyn HeapView, remainder: Uncounted, job: &Job) -> Result<(), HeapError> {
        let stable = Vec::from_iter(remainder.stable().cloned());
        match self.totals.count(view, &stable, job) {
            Ok(completeness) if completeness.is_complete() => {
                self.counted.extend(stable.into_iter().map(|extent| extent.range));
                self.counted.sort_unstable_by_key(|range| range.start);
            }
            _ => self.started = None,
        }
        Ok(job.check()?)
    }

    /// In the last pause.
    pub fn count_rest(
        &mut self,
        view: &dyn HeapView,
        remainder: Uncounted,
        job: &Job,
    ) -> Result<Completeness, HeapError> {
        self.started = None;
        self.totals.count(view, &remainder.0, job)
    }

    /// In that pause, or after it. It reads class loaders, so it holds only if no collection has started since.
    pub fn tabulate(&self, view: &dyn HeapView, by: Grouping, completeness: Completeness) -> Histogram {
        self.totals.tabulate(view, by, completeness)
    }
}

/// `None` unless all that was counted lies in extents that can be parsed.
fn subtract(extents: &[Extent], counted: &[Range<Address>]) -> Option<Vec<Extent>> {
    let (mut rest, mut covered) = (Vec::new(), 0);
    for extent in extents {
        let Range { mut start, end } = extent.range;
        let first = counted.partition_point(|range| range.end <= start);
        for range in counted[first..].iter().take_while(|range| range.start < end) {
            if !matches!(extent.parse, Parse::Whole | Parse::OpenEnded) {
                return None;
            }
            let part = range.start.max(start)..range.end.min(end);
            rest.push(Extent { range: start..part.start, ..*extent });
            covered += part.end - part.start;
            start = part.end;
        }
        rest.push(Extent { range: start..end, ..*extent });
    }
    rest.retain(|extent| !extent.range.is_empty());
    (covered == counted.iter().map(|range| range.end - range.start).sum::<u64>()).then_some(rest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_counted_must_still_lie_in_parsable_extents() {
        let range = |start, end| Address(start)..Address(end);
        let extent = |start, end, parse| Extent { range: range(start, end), role: Role::Settled, parse };
        let extents =
            [extent(0, 80, Parse::Whole), extent(80, 160, Parse::OpenEnded), extent(200, 240, Parse::Unknown(""))];
        let rest = subtract(&extents, &[range(8, 16), range(40, 96)]).unwrap();
        assert_eq!(
            Vec::from_iter(rest.into_iter().map(|it| it.range)),
            [range(0, 8), range(16, 40), range(96, 160), range(200, 240)]
        );
        assert_eq!(subtract(&extents, &[range(152, 168)]), None);
        assert_eq!(subtract(&extents, &[range(200, 208)]), None);
    }
}
