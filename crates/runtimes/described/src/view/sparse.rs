//! The objects of spaces in which they lie among other things, as on a C stack.
//!
//! No walk can find them, and a word that looks like a header proves nothing. An object is known to start where an exact
//! root, an object of another space, or an object found so far points. It costs one walk of the other spaces.

use std::collections::BTreeMap;
use std::ops::{ControlFlow, Range};

use tospace_heap::walk::walk;
use tospace_heap::{CellKind, Decoder, Extent, HeapError, HeapView, Object, Parse, holding};
use tospace_job::Job;
use tospace_target::{Address, PageCache};

use super::View;
use super::roots;
use crate::areas::{Area, Gaps};

/// Tracing ends here, and leaves the rest unknown.
const MOST_CELLS: usize = 1 << 22;

/// The view's extents, with the objects of its sparse spaces cut out of what is unknown there.
pub(crate) fn extents(view: &View) -> Result<Vec<Extent>, HeapError> {
    let sparse = |address| view.areas.at(address).filter(|area| area.gaps.is_some());
    let before = view.shape().header_before;
    let (mut pending, is_exact) = entrances(view, |object| sparse(object - before).is_some())?;

    let (shape, mut decoder, mut pages) = (view.shape(), view.cells(), PageCache::new(view.memory()));
    let (mut cells, mut slots) = (BTreeMap::<Address, Address>::new(), Vec::new());
    let width = u64::from(shape.pointers.width);
    while let Some(address) = pending.pop().filter(|_| cells.len() < MOST_CELLS) {
        let start = address - before;
        let Some(Area { used, .. }) = sparse(start).filter(|area| area.used.contains(&start)) else { continue };
        if !start.0.is_multiple_of(shape.alignment) || cells.contains_key(&start) {
            continue;
        }
        // The decoder reads what it needs past the first word.
        let Ok(head) = pages.uint(start, 8).map(u64::to_le_bytes) else { continue };
        let Some(cell) = decoder.cell(start, &head).ok().filter(|cell| cell.size <= used.end - start) else { continue };
        let (end, CellKind::Object(type_id)) = (start + cell.size, cell.kind) else { continue };
        // Only a stale pointer leads to a cell that overlaps another.
        if cells.range(..end).next_back().is_some_and(|(_, &other)| other > start) {
            continue;
        }
        cells.insert(start, end);
        slots.clear();
        let object = Object { address, size: cell.size, type_id };
        decoder.slots(&object, &head, &mut slots)?;
        for slot in slots.iter().flat_map(|run| (0..run.count).map(move |at| address + run.offset + at * width)) {
            pending.extend(decoder.decode(pages.uint(slot, width as usize)?).map(|(address, _)| address));
        }
        decoder.implicit_references(&object, &head, &mut pending)?;
    }

    let (mut extents, is_exact) = (Vec::new(), is_exact && cells.len() < MOST_CELLS);
    for extent in &view.surveyed {
        let Some(area) = sparse(extent.range.start) else {
            extents.push(extent.clone());
            continue;
        };
        let mut add = |range: Range<Address>, parse| match extents.last_mut() {
            _ if range.is_empty() || parse != Parse::Whole && is_exact && area.gaps == Some(Gaps::Free) => {}
            Some(last) if last.range.end == range.start && range.start > extent.range.start && last.parse == parse => {
                last.range.end = range.end;
            }
            _ => extents.push(Extent { range, role: extent.role, parse }),
        };
        let mut next = extent.range.start;
        for (&start, &end) in cells.range(extent.range.clone()) {
            add(next..start, extent.parse);
            add(start..end, Parse::Whole);
            next = end;
        }
        add(next..extent.range.end, extent.parse);
    }
    Ok(extents)
}

/// The `wanted` addresses that exact roots and the other spaces hold, and whether nothing else can hold one.
fn entrances(view: &View, wanted: impl Fn(Address) -> bool + Sync) -> Result<(Vec<Address>, bool), HeapError> {
    let others = view.surveyed.iter().filter(|it| view.areas.at(it.range.start).is_none_or(|area| area.gaps.is_none()));
    let begin = || (Vec::new(), true);
    let walked = walk(view, others, (&Job::default(), "finding objects"), begin, |(found, is_read), batch| {
        let open_end = (batch.extent.parse == Parse::OpenEnded).then_some(batch.extent.range.end);
        let before = batch.shape().header_before;
        batch.pointers(|_, holder, pointer| {
            if wanted(pointer.value) {
                // The fields of an object that is being made may be left from an earlier one.
                let is_born = open_end != Some(holder.address - before + holder.size);
                found.extend(is_born.then_some(pointer.value));
                *is_read &= is_born;
            }
        });
        if view.description.objects.has_external {
            let mut external = Vec::new();
            batch.implicit_references(&mut external);
            found.extend(external.into_iter().map(|(_, address)| address).filter(|&address| wanted(address)));
        }
        ControlFlow::Continue(())
    })?;
    let listed = roots::listed(view, false)?.set;
    let is_exact = listed.completeness.and(walked.completeness).is_complete()
        && walked.unparsed.is_empty()
        && walked.parts.iter().all(|part| part.1);
    // The last is followed first, and a root is less likely to be stale than a field of what may be garbage.
    let fields = walked.parts.into_iter().flat_map(|part| part.0);
    Ok((fields.chain(listed.roots.iter().map(|root| root.address).filter(|&it| wanted(it))).collect(), is_exact))
}

/// Whether a word is part of a cell that the view knows.
pub(crate) fn is_in_cell(extents: &[Extent], word: Address) -> bool {
    holding(extents, word, |extent| &extent.range).is_some_and(|extent| !matches!(extent.parse, Parse::Unknown(_)))
}
