//! The census, recorder, baselines and diffs of native memory.

mod accounts;
mod baseline;
mod census;
mod diff;
mod export;
mod facts;
mod locate;
mod malloc;
mod module_data;
mod residency;
mod track;
mod unreachable;

pub use accounts::{Accounts, Kept};
pub use facts::{Counter, Facts, Generated, GeneratedCode, Label, NativeFacts, category};
pub use locate::{Locations, locate};
pub use malloc::{Block, Blocks, malloc_blocks};
pub use track::{Detect, Injector, Patches, Recording};
pub use unreachable::unreachable_blocks;

use tospace_target::{Mapping, PAGE};

type Span = std::ops::Range<tospace_target::Address>;

fn length(span: &Span) -> u64 {
    span.end.0.saturating_sub(span.start.0)
}

/// What two spans share, which may be empty.
fn overlap(one: &Span, other: &Span) -> Span {
    one.start.max(other.start)..one.end.min(other.end)
}

/// The mapped parts of a span, and whether each is accessible.
fn mapped_parts<'a>(mappings: &'a [Mapping], span: &'a Span) -> impl Iterator<Item = (Span, bool)> + 'a {
    let first = mappings.partition_point(|mapping| mapping.range.end <= span.start);
    let touched = mappings[first..].iter().take_while(|mapping| mapping.range.start < span.end);
    touched.map(|it| (overlap(&it.range, span), it.readable || it.writable || it.executable))
}
