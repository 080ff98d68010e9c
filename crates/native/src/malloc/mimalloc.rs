//! mimalloc 2.0.9. Segments are aligned to their size, and begin with a table that describes their pages.

use rustc_hash::FxHashSet;
use tospace_job::Interrupted;
use tospace_symbols::{Module, Modules};
use tospace_target::{Address, Mapping, PageCache, holding};

use super::allocator::{Allocator, Found, require_version};
use super::free_list::Slab;
use super::inventory::{Context, Flaw, Inventory};
use crate::module_data::ModuleData;
use crate::{Span, length};

const SEGMENT: u64 = 32 << 20;
const SLICE: u64 = 64 << 10;
/// `mi_segment_t` in words.
const PAGES_USED: usize = 26;
const COOKIE: usize = 27;
const SEGMENT_SLICES: usize = 28;
const INFO_SLICES: usize = 29;
const SLICES: usize = 33;
/// `mi_page_t` in words.
const PAGE_WORDS: usize = 10;
/// A page whose block is this large or larger has the block's size in its count of slices.
const HUGE_BLOCK: u64 = 2 << 30;
/// Blocks of up to 1 KiB begin this far into their page.
const SMALL_OFFSET: u64 = 384;
/// The offset in `mi_heap_t` of the blocks that other threads freed in its full pages.
const DELAYED_FREE: u64 = 2840;
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

struct Mimalloc {
    /// The values in the static data. Among them are the main heap's cookie, and the segments in the cache.
    values: FxHashSet<u64>,
}

/// What the walk of the segments leaves for later.
#[derive(Default)]
struct Pending {
    /// In address order.
    pages: Vec<(Span, Slab)>,
    heaps: FxHashSet<u64>,
    /// Lists of blocks that other threads have freed, and that their pages still count as used.
    lists: Vec<Address>,
}

pub(super) fn find(modules: &Modules, module: &Module, mappings: &[Mapping]) -> Found {
    // Secure and debug builds have larger page descriptors, and encode their free lists.
    let build = ["secure", "debug"].into_iter().find(|build| module.name().contains(build));
    let version = version(module).map(|version| build.map_or(version.clone(), |build| format!("{version} ({build})")));
    require_version("mimalloc", version, "2.0.9")?;
    let values = ModuleData::read(modules, module, mappings).words.into_iter().filter(|&word| word != 0).collect();
    Ok(Some(Box::new(Mimalloc { values })))
}

/// `mi_version` is one instruction, `mov $VERSION, %eax`.
fn version(module: &Module) -> Option<String> {
    let text = module.section(".text")?;
    let code = text.data.get((module.exported("mi_version")?.address - text.address) as usize..)?;
    let number = u32::from_le_bytes(*code.strip_prefix(&ENDBR64).unwrap_or(code).strip_prefix(&[0xb8])?.first_chunk()?);
    // Each release has added a digit as it needed one.
    let (major, minor) = [(100, 10), (1000, 100), (10_000, 100)][(number.max(100).ilog10() as usize - 2).min(2)];
    Some(format!("{}.{}.{}", number / major, number % major / minor, number % minor))
}

impl Allocator for Mimalloc {
    fn walk(&self, context: &Context, out: &mut Inventory) -> Result<(), Interrupted> {
        let (mut pending, mut end) = (Pending::default(), Address::NULL);
        for run in context.anonymous.iter() {
            let first = run.start.0.checked_next_multiple_of(SEGMENT).unwrap_or(u64::MAX);
            for start in (first..run.end.0).step_by(SEGMENT as usize).map(Address) {
                if start < end {
                    continue;
                }
                if let Some(span) = self.segment_at(context, start, run.end) {
                    context.job.check()?;
                    end = span.end;
                    segment(context, span, &mut pending, out);
                } else if self.values.contains(&start.0) && start + SEGMENT <= run.end {
                    out.heap(start..start + SEGMENT, "segments");
                    out.free_pages(start..start + SEGMENT, true);
                }
            }
        }
        let delayed =
            pending.heaps.iter().filter_map(|&heap| context.memory.pointer(Address(heap) + DELAYED_FREE).ok());
        let (mut seen, mut links) = (FxHashSet::default(), PageCache::new(context.memory));
        for mut block in delayed.chain(pending.lists) {
            context.job.check()?;
            while let Some((_, slab)) = holding(&pending.pages, block, |page| &page.0)
                && slab.index_of(block).is_some()
                && seen.insert(block)
            {
                out.cached(block, slab.size);
                block = links.pointer(block).unwrap_or_default();
            }
        }
        Ok(())
    }
}

impl Mimalloc {
    /// A segment's cookie is its address mixed with the main heap's cookie.
    fn segment_at(&self, context: &Context, start: Address, limit: Address) -> Option<Span> {
        let residency = context.residency.filter(|residency| residency.swapped == 0);
        if !context.writable.contains(&start) || residency.is_some_and(|it| it.of(&(start..start + 1)) == 0) {
            return None;
        }
        let header = context.memory.words(start, SLICES).ok()?;
        let end = start.checked_add(header[SEGMENT_SLICES].checked_mul(SLICE)?)?.min(limit);
        let is_segment = header[COOKIE] != 0 && self.values.contains(&(header[COOKIE] ^ start.0));
        (is_segment && header[INFO_SLICES] == 1 && end > start + SLICE).then_some(start..end)
    }
}

fn segment(context: &Context, span: Span, pending: &mut Pending, out: &mut Inventory) {
    let entries = (length(&span).min(SEGMENT) / SLICE) as usize;
    let mut at = span.start + SLICE;
    out.metadata(span.start..at, "segment header");
    out.heap(at..span.end, "segments");
    let Ok(words) = context.memory.words(span.start, SLICES + entries * PAGE_WORDS) else {
        return out.flaws.push((at..span.end, Flaw::Unreadable));
    };
    if words[PAGES_USED] == 0 {
        return out.free_pages(at..span.end, false);
    }
    let table = words[SLICES..].as_chunks::<PAGE_WORDS>().0;
    while let Some(descriptor) = table.get(((at - span.start) / SLICE) as usize).filter(|_| at < span.end) {
        // The first word has the count of slices, and in all but a page's first slice the way back to that one.
        let is_first = descriptor[0] != 0 && descriptor[0] >> 32 == 0;
        let slices = at..(at + if is_first { descriptor[0] * SLICE } else { SLICE }).min(span.end);
        if !is_first || page(context, &slices, descriptor, pending, out).is_none() {
            out.flaws.push((slices.clone(), Flaw::Inconsistent));
        }
        at = slices.end;
    }
}

fn page(
    context: &Context,
    span: &Span,
    &[_, counts, free, sizes, local_free, thread_free, heap, ..]: &[u64; PAGE_WORDS],
    pending: &mut Pending,
    out: &mut Inventory,
) -> Option<()> {
    let (capacity, used, size) = (counts >> 16 & 0xffff, sizes & 0xffff_ffff, sizes >> 32);
    // A free run in an abandoned segment is marked with 1 while it is being merged.
    if size <= 1 {
        out.free_pages(span.clone(), false);
        return Some(());
    }
    let start = span.start + if size <= 1024 { SMALL_OFFSET } else { 0 };
    let slab = Slab { start, size: if size < HUGE_BLOCK { size } else { length(span) }, count: capacity };
    if used > capacity || slab.size.checked_mul(capacity)? > span.end - start {
        return None;
    }
    slab.report(capacity - used, &[free, local_free], context, out);
    out.slack(span.start..start);
    out.slack(slab.end()..span.end);
    pending.pages.push((span.clone(), slab));
    pending.heaps.insert(heap);
    // The low bits say how other threads are to free.
    pending.lists.extend(Some(Address(thread_free & !3)).filter(|head| !head.is_null()));
    Some(())
}
