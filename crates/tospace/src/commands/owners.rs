//! `native owners`: native memory by the managed objects that own it.

use tospace_protocol::*;

use super::heap::{gaps, paused};
use super::{Command, Rows, first};
use crate::context::{Context, Result};
use crate::text::{DIM, PLAIN, Text, at, count, or_blank, size};

/// List the managed objects that own native memory, by the field that holds them
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  tospace native owners 4242\n  tospace native owners core.4242 --all")]
pub struct Owners {
    #[command(flatten)]
    rows: Rows,
}

impl Command for Owners {
    fn run(self, cx: &mut Context) -> Result {
        let answer = cx.ask::<methods::NativeOwners>(Empty {})?;
        let limit = self.rows.limit(cx);
        cx.show(&answer, |text, found: At<OffHeapOwners>| {
            let row = |it: &NativeOwner| {
                let unused = (it.unused > it.bytes / 100).then(|| format!(", {} unused", size(it.unused)));
                let kind = format!("{}{}{}", it.kind, if it.likely { ", likely" } else { "" }, or_blank(unused));
                let owner = format!("{}  ← {}", it.type_name, it.holder);
                let style = if it.likely || !it.reachable { DIM } else { PLAIN };
                (style, [size(it.bytes), count(it.count), kind, at(it.address, found.gc), owner])
            };
            if !found.owners.is_empty() {
                first(text, &found.owners, limit, |text, owners| {
                    text.styled_table([">OFF HEAP", ">COUNT", "KIND", "LARGEST", "OWNER"], owners.iter().map(row));
                });
            }
            let sum =
                |likely| size(found.owners.iter().filter(|it| it.likely == likely).map(|it| it.bytes).sum::<u64>());
            let paused = paused(found.paused_ms, &found.capture);
            text.styled(DIM, format_args!("{} has a known owner, and {} a likely one{paused}", sum(false), sum(true)));
            gaps(text, &found.completeness);
        })
    }
}

/// The last line of an answer about what is reachable, and what its off-heap sizes lack.
pub fn reachable<T>(text: &mut Text, answer: &At<T>, bytes: u64, off_heap: &Option<OffHeapTotal>) {
    let owned = or_blank(off_heap.as_ref().map(|total| format!(", which owns {} off the heap", size(total.bytes))));
    text.styled(DIM, format_args!("{} reachable{owned}{}", size(bytes), paused(answer.paused_ms, &answer.capture)));
    off_heap.iter().flat_map(|total| &total.notes).for_each(|note| text.note(note));
}
