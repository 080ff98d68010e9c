//! The census, recorder, baselines and diffs of native memory.

mod baseline;
mod census;
mod diff;
mod facts;
mod malloc;
mod pages;
mod residency;

pub use baseline::Baseline;
pub use census::census;
pub use facts::{Counter, Facts, Label, NativeFacts, category};
pub use malloc::malloc_blocks_around;

const PAGE: u64 = 4096;

type Span = std::ops::Range<tospace_target::Address>;

fn length(span: &Span) -> u64 {
    span.end.0.saturating_sub(span.start.0)
}

/// What two spans share, which may be empty.
fn overlap(one: &Span, other: &Span) -> Span {
    one.start.max(other.start)..one.end.min(other.end)
}
