//! A snapshot of native memory, or a diff, for people.

use tospace_protocol::{
    Category, Census, Frame, MallocTotals, NativeKind, NativeLocation, SizeClass, Tally, Unreachable,
};

use super::first;
use crate::text::{self, BOLD, DIM, PLAIN, Text, or_blank};

/// The classes of block sizes that are listed, largest share first.
const SIZES: usize = 6;
/// How many innermost frames of a stack are listed, and how many callers of the application's first.
const STACK_PART: usize = 3;

#[derive(Clone, Copy)]
pub struct Layout {
    pub is_diff: bool,
    pub with_map: bool,
    /// How many call sites of each kind to list. With a limit, stacks are shortened too.
    pub sites: Option<usize>,
}

impl Layout {
    fn size(self, bytes: i64) -> String {
        if self.is_diff { text::signed(text::size, bytes) } else { text::size(bytes) }
    }

    fn count(self, number: i64) -> String {
        if self.is_diff { text::signed(text::count, number) } else { text::count(number) }
    }

    /// Zeros would hide the figures that matter.
    fn cell(self, bytes: Option<i64>) -> String {
        or_blank(bytes.filter(|&bytes| bytes != 0).map(|bytes| self.size(bytes)))
    }

    fn tally(self, tally: Option<Tally>) -> String {
        let tally = tally.filter(|&tally| tally != Tally::default());
        or_blank(tally.map(|Tally { bytes, count }| format!("{} in {}", self.size(bytes), self.count(count))))
    }
}

pub fn lay_out(text: &mut Text, snapshot: &Census, layout: Layout) {
    let headline = [
        snapshot.rss.map(|rss| format!("{} resident", layout.size(rss))),
        snapshot.swapped.filter(|&bytes| bytes != 0).map(|bytes| format!("{} swapped", layout.size(bytes))),
        Some(snapshot.threads)
            .filter(|&threads| threads != 0)
            .map(|threads| format!("threads: {}", layout.count(threads))),
        snapshot.classes.map(|classes| format!("classes: {}", layout.count(classes))),
    ];
    text.styled(BOLD, headline.into_iter().flatten().collect::<Vec<_>>().join(", "));
    categories(text, snapshot, layout);
    malloc(text, &snapshot.malloc, layout);
    snapshot.unreachable.iter().for_each(|blocks| unreachable(text, blocks, layout));
    if let Some(map) = snapshot.map.as_ref().filter(|_| layout.with_map) {
        text.blank();
        text.table(
            ["START", "END", "CATEGORY", ">COMMITTED", ">RESIDENT", "NAME"],
            map.iter().map(|it| {
                let (committed, resident) = (layout.cell(Some(it.committed)), layout.cell(it.resident));
                [
                    it.start.to_string(),
                    it.end.to_string(),
                    it.category.clone(),
                    committed,
                    resident,
                    or_blank(it.name.as_ref()),
                ]
            }),
        );
    }
    sites(text, snapshot, layout);
    snapshot.notes.iter().for_each(|note| text.note(note));
}

fn categories(text: &mut Text, snapshot: &Census, layout: Layout) {
    let unaccounted = Category {
        name: "unaccounted".into(),
        resident: snapshot.unaccounted,
        committed: snapshot.unaccounted_committed.unwrap_or(0),
        reserved: snapshot.unaccounted_reserved.unwrap_or(0),
        ..Category::default()
    };
    let share = |bytes: Option<i64>| {
        let of_rss = bytes.filter(|&bytes| bytes != 0 && !layout.is_diff).zip(snapshot.rss);
        or_blank(of_rss.map(|(part, whole)| text::share(part as f64, whole as f64)))
    };
    let rows = snapshot.categories.iter().chain([&unaccounted]).map(|it| {
        let [resident, committed, reserved] =
            [it.resident, Some(it.committed), Some(it.reserved)].map(|it| layout.cell(it));
        [
            it.name.clone(),
            resident,
            share(it.resident),
            committed,
            reserved,
            layout.tally(it.malloc),
            layout.tally(it.arena),
        ]
    });
    let rows: Vec<_> = rows.filter(|row| row[1..].iter().any(|cell| !cell.is_empty())).collect();
    let mut headings = ["CATEGORY", ">RESIDENT", ">SHARE", ">COMMITTED", ">RESERVED", ">MALLOC", ">ARENAS"];
    for (column, heading) in headings.iter_mut().enumerate() {
        if rows.iter().all(|row| row[column].is_empty()) {
            *heading = "";
        }
    }
    text.blank();
    text.styled_table(
        headings,
        rows.into_iter().map(|row| (if row[0] == unaccounted.name { DIM } else { PLAIN }, row)),
    );
}

fn malloc(text: &mut Text, malloc: &MallocTotals, layout: Layout) {
    let Some((bytes, blocks)) = malloc.in_use.zip(malloc.blocks) else { return };
    let free = or_blank(malloc.free.map(|free| format!(", {} free and not given back", layout.size(free))));
    text.blank();
    text.line(format_args!(
        "{} malloc{}: {} in {} blocks{free}",
        malloc.allocator,
        if malloc.complete == Some(false) { ", incomplete" } else { "" },
        layout.size(bytes),
        layout.count(blocks)
    ));
    let mut sizes = malloc.sizes.clone().unwrap_or_default();
    sizes.sort_by_key(|class| std::cmp::Reverse(class.bytes.unsigned_abs()));
    if !sizes.is_empty() {
        text.table([">BLOCK SIZE", ">BLOCKS", ">BYTES"], sizes.iter().take(SIZES).map(|it| size_row(it, layout)));
    }
}

fn size_row(&SizeClass { min, max, bytes, count }: &SizeClass, layout: Layout) -> [String; 3] {
    let range = if min == max { text::count(min) } else { format!("{} to {}", text::count(min), text::count(max)) };
    [range, layout.count(count), layout.size(bytes)]
}

fn unreachable(text: &mut Text, blocks: &Unreachable, layout: Layout) {
    text.blank();
    if blocks.count == 0 {
        return text.line("every block in use has a pointer to it");
    }
    text.line(format_args!("nothing points to {} in {} blocks", layout.size(blocks.bytes), layout.count(blocks.count)));
    let mut classes: Vec<_> = blocks.sizes.iter().zip(&blocks.examples).collect();
    classes.sort_by_key(|(class, _)| std::cmp::Reverse(class.bytes));
    let rows = classes.into_iter().take(SIZES).map(|(class, example)| {
        let [range, count, bytes] = size_row(class, layout);
        [range, count, bytes, example.to_string()]
    });
    text.table([">BLOCK SIZE", ">BLOCKS", ">BYTES", "EXAMPLE"], rows);
}

/// What a native address lies in.
pub fn location(location: &NativeLocation, gc: u64) -> String {
    let &NativeLocation { kind, ref name, start, offset, size, free, thread, valid, object, ref type_name } = location;
    let (name, bytes) = (or_blank(name.as_ref()), text::count(size));
    let within = |what: String| if offset == 0 { what } else { format!("+{offset} in {what} at {start}") };
    match (kind, thread) {
        (NativeKind::Malloc, _) if free == Some(true) => within(format!("a free {name} malloc block of {bytes} bytes")),
        (NativeKind::Malloc, _) => within(format!("a {name} malloc block of {bytes} bytes")) + ", in use",
        (NativeKind::Handle, _) => {
            let handle = format!("a {name} handle{}", or_blank(thread.map(|thread| format!(" of thread {thread}"))));
            match object {
                Some(object) => {
                    format!("{handle}, valid: {} at {}", type_name.as_deref().unwrap_or("?"), text::at(object, gc))
                }
                None if valid == Some(true) => format!("{handle}, valid, whose object has been collected"),
                None => format!("{handle}, no longer valid"),
            }
        }
        (NativeKind::Stack, Some(thread)) => format!("the stack of thread {thread} {name}").trim_end().into(),
        (NativeKind::Stack, None) => "the stack of a thread that has ended".into(),
        (NativeKind::Symbol | NativeKind::Module, _) if offset == 0 => name,
        (NativeKind::Symbol | NativeKind::Module, _) => format!("{name}+{offset:#x}"),
    }
}

fn sites(text: &mut Text, snapshot: &Census, layout: Layout) {
    let Some(tracked) = &snapshot.tracked else { return };
    let total = layout.tally(Some(Tally { bytes: tracked.bytes, count: tracked.count }));
    let total = if total.is_empty() { "no".into() } else { total };
    text.blank();
    text.line(format_args!("tracked, {}: {total} blocks; peak {}", tracked.mode, layout.size(tracked.peak_bytes)));
    let blocks = snapshot.sites.iter().flatten().map(|site| {
        let figures = format!("{} in {} blocks, {}", layout.size(site.bytes), layout.count(site.count), site.category);
        (figures, &site.frames, site.application_frame)
    });
    let regions = snapshot.region_sites.iter().flatten().map(|site| {
        let (committed, reserved) = (layout.size(site.committed), layout.size(site.reserved));
        (
            format!("{committed} committed of {reserved} reserved, {}", site.category),
            &site.frames,
            site.application_frame,
        )
    });
    for sites in [blocks.collect::<Vec<_>>(), regions.collect()] {
        first(text, &sites, layout.sites, |text, shown| {
            for (figures, frames, application) in shown {
                let application = application.map(|index| index as usize).filter(|&index| index < frames.len());
                let label = or_blank(application.map(|index| format!(", from {}", text::frame(&frames[index]))));
                text.blank();
                text.styled(BOLD, format_args!("{figures}{label}"));
                if layout.sites.is_some() { short_stack(text, frames, application) } else { text.frames(frames) }
            }
        });
    }
}

/// The innermost frames, and those around the application's first.
fn short_stack(text: &mut Text, frames: &[Frame], application: Option<usize>) {
    let around = application.map_or(0..2 * STACK_PART, |index| index.saturating_sub(2)..index + 1 + STACK_PART);
    let depths: Vec<_> = (0..frames.len()).collect();
    let is_shown = |depth: &usize| *depth < STACK_PART || around.contains(depth);
    for run in depths.chunk_by(|one, next| is_shown(one) == is_shown(next)) {
        if is_shown(&run[0]) || run.len() == 1 {
            text.frames_from(run[0], &frames[run[0]..][..run.len()]);
        } else {
            text.styled(DIM, format_args!("  …   {} frames: --all lists them", run.len()));
        }
    }
}
