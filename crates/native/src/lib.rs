//! The census, recorder, baselines and diffs of native memory.

mod accounts;
mod baseline;
mod census;
mod diff;
mod export;
mod facts;
mod malloc;
mod residency;
mod track;

pub use accounts::{Accounts, Kept};
pub use facts::{Counter, Facts, Generated, GeneratedCode, Label, NativeFacts, category};
pub use malloc::malloc_blocks_around;
pub use track::{Detect, Injector, Recording};

use tospace_target::PAGE;

type Span = std::ops::Range<tospace_target::Address>;

fn length(span: &Span) -> u64 {
    span.end.0.saturating_sub(span.start.0)
}

/// What two spans share, which may be empty.
fn overlap(one: &Span, other: &Span) -> Span {
    one.start.max(other.start)..one.end.min(other.end)
}
