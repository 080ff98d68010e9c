//! Watching for a threshold, more often than samples are taken.

use std::path::Path;
use std::time::{Duration, Instant};

use tospace_monitor::Pace;
use tospace_protocol::*;
use tospace_target::{Cgroup, PAGE};

use super::has_heap;
use super::sampler::heap_usage;
use crate::capture::Work;
use crate::methods::graph::with_analysis;
use crate::methods::invalid_params;
use crate::request::Request;

const MEMORY_EVERY: Duration = Duration::from_millis(200);
const HEAP_EVERY: Duration = Duration::from_secs(1);
/// As in a [`Pace`]: for a look at the heap's size, and for a count of what is reachable while the heap is that full.
const LOOK_FACTOR: u32 = 200;
const COUNT_FACTOR: u32 = 20;
const FULL_LOOKS: u64 = 3;

pub type Step = Box<dyn FnMut(&Request) -> Option<Instant> + Send>;

fn in_bytes(threshold: Threshold, limit: Option<u64>, no_limit: &str) -> Result<u64, Error> {
    match (threshold.bytes, threshold.percent) {
        (Some(bytes), None) => Ok(bytes),
        (None, Some(percent)) if percent > 0.0 && percent <= 100.0 => {
            let limit = limit.ok_or_else(|| {
                Error::new(ErrorKind::Unsupported, format!("{no_limit}: give the threshold as a size"))
            })?;
            Ok((limit as f64 * percent / 100.0) as u64)
        }
        _ => Err(invalid_params("a threshold is either a size, or a percentage above 0 and up to 100")),
    }
}

/// Garbage can fill a heap, so what is reachable is counted, but only if the heap stays that full for some looks.
pub fn heap(request: &Request, threshold: Threshold) -> Result<Step, Error> {
    has_heap(request)?;
    let threshold =
        in_bytes(threshold, heap_usage(request)?.answer.0.limit, "the limit of this runtime's heap is not known")?;
    let (mut looks, mut counts) = (Pace::new(HEAP_EVERY, LOOK_FACTOR), Pace::new(HEAP_EVERY, COUNT_FACTOR));
    let (outbox, mut looks_full) = (request.peer.outbox.clone(), 0u64);
    Ok(Box::new(move |request| {
        let start = Instant::now();
        let is_full = heap_usage(request).is_ok_and(|it| it.answer.0.used >= threshold);
        looks.done(start, start.elapsed());
        looks_full = if is_full { looks_full + 1 } else { 0 };
        if looks_full >= FULL_LOOKS && start >= counts.due {
            let count = request
                .with_capture(None, Work::Graph, |pause| with_analysis(request, pause, |it| it.reachable_bytes()));
            counts.done(start, start.elapsed());
            if let Some(bytes) = count.ok().map(|it| it.answer).filter(|&bytes| bytes >= threshold) {
                outbox.notify(ThresholdPassed { kind: ThresholdKind::Heap, bytes, threshold });
                return None;
            }
        }
        Some(looks.due)
    }))
}

pub fn memory(request: &Request, directory: &Path, threshold: Threshold) -> Result<Step, Error> {
    let (cgroup, statm, outbox) = (Cgroup::of(directory), directory.join("statm"), request.peer.outbox.clone());
    let threshold =
        in_bytes(threshold, cgroup.usage().map(|it| it.1), "no memory limit of the target's cgroup was found")?;
    let resident = move || Some(std::fs::read_to_string(&statm).ok()?.split(' ').nth(1)?.parse::<u64>().ok()? * PAGE);
    Ok(Box::new(move |_| match cgroup.usage().map(|it| it.0).or_else(&resident) {
        Some(bytes) if bytes >= threshold => {
            outbox.notify(ThresholdPassed { kind: ThresholdKind::Memory, bytes, threshold });
            None
        }
        _ => Some(Instant::now() + MEMORY_EVERY),
    }))
}
