//! Where to stop the collector next.

use tospace_heap::{Breakpoint, HeapError, Interest};
use tospace_target::Thread;

use super::Scheme;
use crate::areas::Stage;
use crate::description::{Call, PERMANENT};

fn entries<'a>(calls: impl IntoIterator<Item = &'a Call>) -> impl Iterator<Item = Breakpoint> {
    calls.into_iter().map(|call| Breakpoint { address: call.function.entry, thread: None })
}

fn holds_movable(interest: Interest) -> bool {
    interest.held.iter().any(|generation| generation != PERMANENT)
}

impl Scheme {
    /// With no counter, only the other stops can tell that a collection has missed its reclaim stop.
    pub(super) fn needs_phases(&self, interest: Interest) -> bool {
        let collector = &self.description.collector;
        interest.phases || collector.counter.is_none() && collector.has_ends() && holds_movable(interest)
    }

    pub(super) fn stops(&self, interest: Interest) -> Result<Vec<Breakpoint>, HeapError> {
        let (description, collector) = (&self.description, &self.description.collector);
        let (start, reclaim) = (entries(&collector.start), entries(&collector.reclaim));
        Ok(match self.stage {
            Stage::Starting if !description.startup_stops.is_empty() => entries(&description.startup_stops).collect(),
            Stage::Starting if collector.start.is_empty() => reclaim.collect(),
            Stage::Starting => start.collect(),
            _ if !self.needs_phases(interest) => reclaim.filter(|_| holds_movable(interest)).collect(),
            _ if collector.start.is_empty() => {
                let why = "the description does not say where a collection begins: give [collector] a `start` function";
                return Err(HeapError::Unsupported(why.into()));
            }
            _ if !collector.has_ends() => {
                let why = "the `start` function was inlined, so it has no return: give [collector] an `end` function";
                return Err(HeapError::Unsupported(why.into()));
            }
            // A thread that is already past the start stop would reach the reclaim stop unannounced.
            Stage::Mutating if self.is_starting()? => start.chain(reclaim).collect(),
            Stage::Mutating => start.collect(),
            Stage::Opening | Stage::Analyzing if collector.end.is_empty() => reclaim.chain(self.ends()?).collect(),
            // An end with no `when` may be called for other reasons before the reclaim stop.
            Stage::Opening | Stage::Analyzing => {
                reclaim.chain(entries(collector.end.iter().filter(|end| end.when.is_some()))).collect()
            }
            // The reclaim stop stays, for a collector that goes straight on to a wider collection.
            Stage::Traced | Stage::Reclaiming => match self.ends()? {
                ends if ends.is_empty() => reclaim.chain(start).collect(),
                ends => reclaim.chain(ends).collect(),
            },
        })
    }

    /// Where a collection ends: at the `end` functions, and where one of `returns` does.
    fn ends(&self) -> Result<Vec<Breakpoint>, HeapError> {
        let (collector, stacks) = (&self.description.collector, self.threads.stacks());
        let breakpoint = |(it, address): (&Thread, _)| Breakpoint { address, thread: Some(it.id) };
        let exit = match self.exit {
            None => stacks.way_out(&self.under_way(&collector.returns, &stacks)?).map(breakpoint),
            known => known,
        };
        Ok(entries(&collector.end).chain(exit).collect())
    }

    pub(super) fn is_return_address(&self, breakpoint: &Breakpoint) -> bool {
        let (description, collector) = (&self.description, &self.description.collector);
        let calls = [&description.startup_stops, &collector.start, &collector.reclaim, &collector.end];
        breakpoint.thread.is_some() && entries(calls.into_iter().flatten()).all(|it| it.address != breakpoint.address)
    }
}
