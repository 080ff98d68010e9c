//! The cause of a leak: `leaks` and `loaders`.

use tospace_protocol::{self as protocol, *};

use super::graph::links;
use super::heap::{gaps, paused};
use super::owners::reachable;
use super::{Command, OneHeap, Rows, first};
use crate::context::{Context, Result};
use crate::text::{BOLD, DIM, PLAIN, WARNING, at, count, counted, or_blank, share, size};

/// Types that are listed for each suspect.
const CONTENTS: usize = 4;

/// Name what fills the heap, and the field that holds it
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace leaks 4242\n  tospace leaks core.4242 --verbose")]
pub struct Leaks {
    /// Add each suspect's whole path from its root, and more of its contents
    #[arg(long, short)]
    verbose: bool,
    #[command(flatten)]
    heap: OneHeap,
}

impl Command for Leaks {
    fn run(self, cx: &mut Context) -> Result {
        let answer = cx.ask::<methods::HeapLeaks>(LeaksParams { heap: self.heap.name, redact: false })?;
        cx.show(&answer, |text, leaks: At<protocol::Leaks>| {
            for (number, suspect) in (1..).zip(&leaks.suspects) {
                text.styled(BOLD, format_args!("{number}. {}", suspect.summary));
                text.line(format_args!(
                    "   {} at {}: {}",
                    suspect.type_name,
                    at(suspect.address, leaks.gc),
                    suspect.expression
                ));
                if self.verbose {
                    text.line(format_args!("   {}", suspect.root));
                    links(text, &suspect.path, leaks.gc, 5);
                }
                let row = |it: &TypeCount| ["   ".into(), size(it.bytes), count(it.count), it.type_name.to_string()];
                let shown = if self.verbose { usize::MAX } else { CONTENTS };
                text.table(["", ">", ">", ""], suspect.contents.iter().take(shown).map(row));
                text.blank();
            }
            if leaks.suspects.is_empty() {
                let heap = if leaks.completeness.is_complete() { "the heap" } else { "what could be read" };
                text.line(format_args!(
                    "no suspects: nothing in {heap} stands out. `compare` finds a leak that is still small"
                ));
            }
            reachable(text, &leaks, leaks.reachable, &leaks.off_heap);
            gaps(text, &leaks.completeness);
        })
    }
}

/// List the class loaders, with their classes, instances and retained sizes
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace loaders 4242")]
pub struct Loaders {
    #[command(flatten)]
    rows: Rows,
}

impl Command for Loaders {
    fn run(self, cx: &mut Context) -> Result {
        let answer = cx.ask::<methods::HeapLoaders>(LeaksParams::default())?;
        let limit = self.rows.limit(cx);
        cx.show(&answer, |text, found: At<protocol::Loaders>| {
            let row = |it: &ClassLoader| {
                let name = it.type_name.as_ref().map_or(BUILT_IN_LOADER.into(), |name| named(name, it.name.as_deref()));
                let (style, state) = match (it.reachable, it.closed) {
                    (false, _) => (DIM, " (unreachable)"),
                    (true, true) => (WARNING, " (closed)"),
                    (true, false) => (PLAIN, ""),
                };
                let why = or_blank(it.why.as_ref().map(|why| format!("  ← {why}")));
                let (part, address) =
                    (share(it.retained as f64, found.reachable as f64), it.address.map(|it| at(it, found.gc)));
                (
                    style,
                    [
                        size(it.retained),
                        part,
                        count(it.classes),
                        count(it.instances),
                        or_blank(address),
                        name + state + &why,
                    ],
                )
            };
            first(text, &found.loaders, limit, |text, loaders| {
                text.styled_table(
                    [">RETAINED", ">", ">CLASSES", ">INSTANCES", "ADDRESS", "LOADER"],
                    loaders.iter().map(row),
                );
            });
            let (loaders, classes) =
                (found.loaders.len() as u64, found.loaders.iter().map(|it| it.classes).sum::<u64>());
            text.styled(
                DIM,
                format_args!(
                    "{} with {} classes{}",
                    counted(loaders, "loader"),
                    count(classes),
                    paused(found.paused_ms, &found.capture)
                ),
            );
            gaps(text, &found.completeness);
        })
    }
}
