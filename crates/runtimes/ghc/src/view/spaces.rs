//! Groups of blocks as spaces and extents, and how full the pinned ones are.

use std::sync::Arc;

use bytesize::ByteSize;
use rustc_hash::FxHashMap;
use tospace_heap::{Extent, Parse, Role, Space, Trace};

use crate::heap::blocks::{Blocks, Group, Use};
use crate::heap::reach::Heap;
use crate::layout::rts::{BLOCK, FIRST_BLOCK, MEGABLOCK, WORD};

/// Fewer bytes of pinned blocks than this are not worth a trace of the heap.
const MANY_PINNED: u64 = 1 << 20;

fn name(Group { generation, usage, .. }: Group) -> Arc<str> {
    match usage {
        Use::Nursery => "nursery".into(),
        Use::Small => format!("gen {generation}").into(),
        Use::Large | Use::LargePinned => format!("gen {generation} large").into(),
        Use::Pinned => format!("gen {generation} pinned").into(),
        Use::Compact => "compact regions".into(),
    }
}

/// They cover every megablock. Those named `free` also have the blocks of the runtime's own tables.
pub fn spaces(blocks: &Blocks) -> Vec<Space> {
    let key = |group: &Group| (group.generation, group.usage, group.role);
    let is_alike = |one: &Group, next: &Group| {
        let descriptors = if one.end.0.is_multiple_of(MEGABLOCK) { FIRST_BLOCK } else { 0 };
        one.end + descriptors == next.start && key(one) == key(next)
    };
    let (mut names, free_name) = (FxHashMap::default(), Arc::<str>::from("free"));
    let free =
        |start, end| Space { name: free_name.clone(), range: start..end, top: start, used: 0, role: Role::Settled };
    let (mut spaces, mut reached) = (Vec::new(), blocks.range.start);
    for run in blocks.groups.chunk_by(is_alike) {
        let (first, last) = (run[0], run[run.len() - 1]);
        spaces.push(free(std::mem::replace(&mut reached, last.end), first.start));
        spaces.push(Space {
            name: Arc::clone(names.entry((first.generation, first.usage)).or_insert_with(|| name(first))),
            range: first.start..last.end,
            top: run.iter().rfind(|group| group.top > group.start).map_or(first.start, |group| group.top),
            used: run.iter().map(|group| group.top - group.start).sum(),
            role: first.role,
        });
    }
    spaces.push(free(reached, blocks.range.end));
    spaces.retain(|space| !space.range.is_empty());
    spaces
}

/// Neighbouring groups of a generation share one, so that they are read at once. The rest of each block is filler.
pub fn extents(blocks: &Blocks) -> Vec<Extent> {
    let is_used = |group: &Group| group.top > group.start;
    let key = |group: &Group| (group.generation, group.role, is_used(group));
    let runs = blocks.groups.chunk_by(|one, next| one.end == next.start && key(one) == key(next));
    let extent =
        |run: &[Group]| Extent { range: run[0].start..run[run.len() - 1].top, role: run[0].role, parse: Parse::Whole };
    runs.filter(|run| is_used(&run[0])).map(extent).collect()
}

/// The collector keeps or frees a block of pinned arrays as a whole, so not even it knows which of them are dead.
pub fn pinned_note<'a>(heap: Heap, reachable: impl FnOnce() -> &'a Trace) -> Option<String> {
    let pinned = Vec::from_iter(heap.blocks.groups.iter().filter(|group| group.usage == Use::Pinned));
    let bytes = pinned.len() as u64 * BLOCK;
    let marks = &(bytes >= MANY_PINNED).then(reachable)?.marks;
    let arrays = pinned.iter().flat_map(|group| {
        std::iter::successors(marks.next(group.start..group.end), |&start| {
            (start + WORD < group.end).then(|| marks.next(start + WORD..group.end))?
        })
    });
    let lengths = heap.program.memory().words_at(&Vec::from_iter(arrays.map(|start| start + WORD))).ok()?;
    let live: u64 = lengths.iter().map(|length| 2 * WORD + length.min(&BLOCK).next_multiple_of(WORD)).sum();
    let size = |bytes| ByteSize(bytes).display().iec();
    Some(format!(
        "{} pinned blocks take {} and are {:.0}% full: the roots reach {} arrays there, of {}. One array keeps its whole block.",
        pinned.len(),
        size(bytes),
        100.0 * live as f64 / bytes as f64,
        lengths.len(),
        size(live),
    ))
}
