//! glibc's malloc. Each heap is a run of chunks, and each chunk's header leads to the next.

mod arena;
mod cached;
mod mapped;
mod walk;

use std::sync::Arc;

use rangemap::RangeSet;
use rayon::prelude::*;
use tospace_job::Interrupted;
use tospace_symbols::{Module, Modules};
use tospace_target::{Address, Mapping};

use self::arena::Arenas;
use self::mapped::Search;
use self::walk::{HEADER, Heap, Kind, Walker};
use super::allocator::Allocator;
use super::inventory::{Context, Framing, Inventory};
use crate::facts::{Label, category};
use crate::module_data::ModuleData;
use crate::{Span, length};

/// A block may use the first word of the next chunk's header.
const CHUNK: Framing = Framing { offset: HEADER as u8, overhead: 8 };
const MAPPED_CHUNK: Framing = Framing { offset: HEADER as u8, overhead: HEADER as u8 };
/// The search for segments gives up after this many runs of chunks that end in no fencepost.
const MOST_FALSE_STARTS: usize = 16;

/// The arenas of each copy of the library. `dlmopen` and `LD_AUDIT` load further copies.
struct Glibc(Vec<Arenas>);

/// `None` before the first call of malloc.
pub(super) fn find<'a>(
    modules: &Modules,
    libraries: impl Iterator<Item = &'a Arc<Module>>,
    mappings: &[Mapping],
) -> Option<Box<dyn Allocator>> {
    // The main arena and the parameters are in `.data`, so the rest is not read.
    let with_files: Vec<_> = mappings.iter().filter(|mapping| mapping.path.is_some()).cloned().collect();
    let find = |module: &Arc<Module>| {
        Arenas::find(&**modules.target(), &ModuleData::read(modules, module, &with_files), mappings)
    };
    let copies: Vec<_> = libraries.filter_map(find).collect();
    (!copies.is_empty()).then(|| Box::new(Glibc(copies)) as _)
}

impl Allocator for Glibc {
    fn framing(&self) -> Framing {
        CHUNK
    }

    fn walk(&self, context: &Context, out: &mut Inventory) -> Result<(), Interrupted> {
        let mut heaps: Vec<_> = self.0.iter().flat_map(|arenas| arenas.heaps.iter().cloned()).collect();
        let mut unknown: RangeSet<_> = context.unclaimed.iter().filter(|span| !span.is_empty()).cloned().collect();
        let known = heaps.iter().map(|heap| &heap.reserved).chain(out.regions.iter().map(|region| &region.range));
        known.filter(|span| !span.is_empty()).for_each(|span| unknown.remove(span.clone()));

        let expected = self.0.iter().try_fold(0u64, |sum, arenas| sum.checked_add(arenas.mapped_bytes?));
        let mut search = Search::new(context, &unknown);
        let mapped = search.run(expected, |page, header, limit| Ok(mapped::chunk(page, header, limit)))?;
        let found: u64 = mapped.iter().map(length).sum();
        let elsewhere = expected.unwrap_or(0).saturating_sub(found).min(1 << 47);
        if search.gave_up() {
            out.omissions.push("there is too much unnamed memory to search all of it for mapped chunks".into());
        }
        mapped.iter().for_each(|chunk| unknown.remove(chunk.clone()));
        heaps.extend(self.segments(context, unknown, out)?);
        heaps.sort_by_key(|heap| heap.chunks.start);

        let parts = heaps.par_iter().map(|heap| walk_heap(context, heap)).collect::<Result<Vec<_>, _>>()?;
        let mut candidates = Vec::new();
        for (heap, (part, caches)) in heaps.iter().zip(parts) {
            let name = if heap.secondary { "arena" } else { "main arena" };
            out.regions.push(Label::new(heap.reserved.clone(), category::MALLOC_IN_USE, name));
            out.merge(part);
            candidates.extend(caches);
        }
        let fastbins = self.0.iter().flat_map(|arenas| arenas.fastbins.iter().copied());
        for chunk in cached::chunks(context.memory, &heaps, fastbins, &candidates) {
            out.cached(chunk.start, length(&chunk));
        }
        out.framing = MAPPED_CHUNK;
        for chunk in mapped {
            out.used(chunk.start, length(&chunk), 1);
            out.regions.push(Label::new(chunk, category::MALLOC_IN_USE, "mapped chunk"));
        }
        out.mapped = Some(out.mapped.unwrap_or(0) + found + elsewhere);
        out.mapped_elsewhere += elsewhere;
        out.arenas = Some(out.arenas.unwrap_or(0) + self.0.iter().map(|arenas| arenas.count as u64).sum::<u64>());
        out.static_state.extend(self.0.iter().map(|arenas| arenas.main_state.clone()));
        out.omissions.extend(self.0.iter().flat_map(|arenas| arenas.omissions.iter().cloned()));
        Ok(())
    }
}

/// Also gives the chunks in use that have the size of a thread's cache.
fn walk_heap<'a>(context: &'a Context<'a>, heap: &Heap) -> Result<(Inventory<'a>, Vec<Span>), Interrupted> {
    let (mut part, mut caches) = (Inventory::new(context), Vec::new());
    part.framing = CHUNK;
    Walker::new(context.memory, heap).run(context.job, |span, kind| match kind {
        Kind::Used => {
            part.used(span.start, span.end - span.start, 1);
            if cached::cache_layout(span.end - span.start).is_some() {
                caches.push(span);
            }
        }
        Kind::Free => part.free(span.start, span.end - span.start, 1),
        Kind::Fenceposts => part.slack(span),
        Kind::Flawed(flaw) => part.flaws.push((span, flaw)),
    })?;
    Ok((part, caches))
}

impl Glibc {
    /// The segments of the main arenas that are not contiguous. Nothing lists them. Each but the first begins a page,
    /// and each ends with fenceposts or with its arena's top chunk.
    fn segments(
        &self,
        context: &Context,
        mut unknown: RangeSet<Address>,
        out: &mut Inventory,
    ) -> Result<Vec<Heap>, Interrupted> {
        let arenas: Vec<_> = self.0.iter().filter_map(|arenas| arenas.segmented.as_ref()).collect();
        let top_within = |span: &Span| {
            arenas.iter().map(|arena| &arena.top).filter(|top| span.contains(&top.start)).min_by_key(|top| top.start)
        };
        let heap = |span: Span| {
            let top = top_within(&span).map_or(span.end, |top| top.start);
            Heap { chunks: Address(span.start.0.next_multiple_of(16))..span.end, reserved: span, top, secondary: false }
        };
        let mut false_starts = 0;
        let mut segment = |start: Address, limit: Address| {
            let top = top_within(&(start..limit));
            let bounds = heap(start..top.map_or(limit, |top| top.end));
            let mut walker = Walker::new(context.memory, &bounds);
            if false_starts > MOST_FALSE_STARTS || !walker.is_run(bounds.chunks.start) {
                return Ok(None);
            }
            let end = walker.fenceposts(context.job)?.or(top.map(|top| top.end));
            false_starts += usize::from(end.is_none());
            Ok(end.map(|end| start..end))
        };

        let mut spans = Vec::new();
        for start in arenas.iter().filter_map(|arena| arena.first) {
            let Some(run) = context.writable.get(&start) else { continue };
            spans.extend(segment(start, run.end)?.filter(|span| !span.is_empty()));
        }
        spans.iter().for_each(|span| unknown.remove(span.clone()));
        let expected = arenas.iter().fold(0u64, |sum, arena| sum.saturating_add(arena.bytes));
        let missing = |spans: &[Span]| expected.saturating_sub(spans.iter().map(length).sum());
        // A runtime may have named a block at the start of a segment, so look in named memory last.
        let mut named = context.writable.clone();
        let known = self.0.iter().flat_map(|arenas| &arenas.heaps).map(|heap| &heap.reserved);
        known.filter(|span| !span.is_empty()).for_each(|span| named.remove(span.clone()));
        for area in [&mut unknown, &mut named] {
            spans.iter().for_each(|span| area.remove(span.clone()));
            let found = Search::new(context, area).run(Some(missing(&spans)), |page, header, limit| {
                if walk::is_first_chunk(header) { segment(page, limit) } else { Ok(None) }
            })?;
            spans.extend(found);
        }
        if let missing @ 1.. = missing(&spans) {
            out.omissions
                .push(format!("glibc's main arena is not contiguous, and {missing} bytes of it were not found"));
        }
        Ok(spans.into_iter().map(heap).collect())
    }
}
