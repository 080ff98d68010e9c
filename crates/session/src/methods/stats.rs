//! `session.stats`.

use std::collections::BTreeMap;

use tospace_heap::{Cycle, Identity, Space};
use tospace_protocol::*;

use crate::engine::Attached;
use crate::request::Request;

pub fn stats(request: &Request, StatsParams { verbose }: StatsParams) -> Result<Stats, Error> {
    let answer = request.with_spaces(|pause| {
        let (view, cycle) = (pause.view.clone(), pause.cycle());
        request.scope(move |scope| gather(scope.attached, view.spaces(), cycle, verbose))
    });
    match answer {
        // The totals outlive the target, so that a frontend can print them when it has ended.
        Err(error) if error.kind == ErrorKind::TargetExited => request.engine(move |engine, _| {
            let attached = engine.last_target()?;
            let cycle = attached.tracker()?.cycle();
            gather(attached, &[], cycle, verbose)
        }),
        answer => Ok(answer?.answer),
    }
}

fn gather(attached: &mut Attached, spaces: &[Space], cycle: Cycle, verbose: bool) -> Result<Stats, Error> {
    let (stops_armed, stops_taken) = (attached.stops_armed() as u64, attached.stops_taken);
    let tracker = attached.tracker()?;

    // Regions or chunks that share a name are one row.
    let mut rows = Vec::<SpaceStats>::new();
    let row_of = |space: &Space| {
        let index = rows.iter().position(|row| row.name == space.name).unwrap_or_else(|| {
            rows.push(SpaceStats { name: space.name.clone(), ..SpaceStats::default() });
            rows.len() - 1
        });
        let row = &mut rows[index];
        row.size += space.range.end - space.range.start;
        row.used += space.used;
        row.share = row.used as f64 / row.size.max(1) as f64;
        index
    };
    let row_of: Vec<_> = spaces.iter().map(row_of).collect();

    let mut states = BTreeMap::<RefState, u64>::new();
    for (address, state, status) in tracker.references.mapped() {
        *states.entry(state).or_default() += 1;
        let index = spaces.partition_point(|space| space.range.end <= address);
        if spaces.get(index).is_some_and(|space| space.range.contains(&address)) {
            *rows[row_of[index]].mapped.entry(status).or_default() += 1;
        }
    }

    let Identity { runtime, collector, .. } = tracker.scheme().identity();
    let totals = tracker.references.totals();
    Ok(Stats {
        scheme: format!("{runtime} {collector}"),
        phase: cycle.phase,
        gc_completed: cycle.completed,
        mapped: states.values().sum(),
        forwarded: totals.forwarded,
        collected: totals.collected,
        forwarders_ended: totals.forwarders_ended,
        lost: totals.lost,
        stops_armed,
        stops_taken,
        spaces: rows,
        states: verbose.then_some(states),
    })
}
