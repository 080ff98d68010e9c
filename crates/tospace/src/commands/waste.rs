//! `waste`.

use std::collections::BTreeMap;

use tospace_protocol::*;

use super::heap::gaps;
use super::{Command, OneHeap, Rows, first};
use crate::context::{Context, Result};
use crate::text::{BOLD, at, count, size};

/// Find duplicate strings and arrays, empty and sparse collections, and boxes
#[derive(clap::Args)]
#[command(after_help = "Example:\n  tospace waste 4242")]
pub struct Waste {
    #[command(flatten)]
    rows: Rows,
    #[command(flatten)]
    heap: OneHeap,
}

impl Command for Waste {
    fn run(self, cx: &mut Context) -> Result {
        let (answer, limit) =
            (cx.ask::<methods::HeapWaste>(WasteParams { heap: self.heap.name, redact: false })?, self.rows.limit(cx));
        cx.show(&answer, |text, waste| {
            let mut kinds = BTreeMap::<_, u64>::new();
            waste.items.iter().for_each(|item| *kinds.entry(item.kind).or_default() += item.bytes);
            text.styled(BOLD, format_args!("{} could be saved", size(waste.bytes)));
            text.table(
                [">", ""],
                kinds.into_iter().map(|(kind, bytes)| [format!("  {}", size(bytes)), kind.to_string()]),
            );
            text.blank();
            let row = |item: &WasteItem| {
                let example = item
                    .example
                    .clone()
                    .unwrap_or_else(|| format!("{} {}", item.type_name, at(item.address, waste.gc)));
                [size(item.bytes), count(item.count), item.kind.to_string(), item.holder.clone(), example]
            };
            first(text, &waste.items, limit, |text, items| {
                text.table([">SAVING", ">COUNT", "KIND", "HELD BY", "SUCH AS"], items.iter().map(row));
            });
            gaps(text, &waste.completeness);
        })
    }
}
