//! The tcmalloc of gperftools 2.10. A page map leads to every span, and free objects are on lists.

use rustc_hash::FxHashSet;
use tospace_job::Interrupted;
use tospace_symbols::{Module, Modules};
use tospace_target::{Address, Mapping, PageCache, holding};

use super::allocator::{Allocator, Found, require_version};
use super::free_list::Slab;
use super::inventory::{Context, Flaw, Inventory};
use super::page_map::{Extent, PageMap};
use crate::length;
use crate::module_data::{ModuleData, find_string};

const PAGE_SHIFT: u32 = 13;
const CLASSES: usize = 128;
/// `Span` in words.
const SPAN: usize = 6;
/// `PageHeap` in words: the root of its page map, a function pointer, two sets, and its lists of free spans.
const ROOT_LENGTH: usize = 1 << 17;
const FREE_LISTS: usize = ROOT_LENGTH + 13;
const FREE_LIST_COUNT: usize = 256;
/// `CentralFreeList` in words, and where its transfer cache and the count of that are.
const CENTRAL: usize = 152;
const TRANSFER_SLOTS: usize = 16;
const USED_SLOTS: usize = 144;
/// `ThreadCache` in words: a list for each class comes first.
const THREAD_LIST: usize = 4;
const NEXT_CACHE: usize = 518;
const THREAD_CACHES: &str = "_ZN8tcmalloc11ThreadCache13thread_heaps_E";
const METADATA_CHUNK: u64 = 8 << 20;
const MOST_THREADS: usize = 1 << 17;

/// `Span::location`.
const IN_USE: u64 = 0;
const RETURNED: u64 = 2;

struct Tcmalloc {
    map: PageMap,
    /// `class_to_size_`.
    sizes: Vec<u64>,
    /// The class and the first object of each batch in the transfer caches.
    batches: Vec<(usize, Address)>,
    thread_caches: Address,
}

pub(super) fn find(modules: &Modules, module: &Module, mappings: &[Mapping]) -> Found {
    let is_number = |text: &&str| text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let version = find_string(module, |text| Some(text.strip_prefix("gperftools ").filter(is_number)?.to_owned()));
    let is_debug = module.name().contains("_debug");
    require_version("tcmalloc", version.map(|it| if is_debug { it + " (debug)" } else { it }), "2.10")?;
    let words = ModuleData::read(modules, module, mappings).words;
    let missing = |what: &str| format!("tcmalloc's {what} was not found: it is damaged, or built with other options");

    let is_list_head = |span: &[u64]| span[..2] == [0, 0] && span[2] != 0 && span[3] != 0;
    let is_page_heap = |heap: &&[u64]| {
        module.range().contains(&Address(heap[ROOT_LENGTH])) && heap[FREE_LISTS..].chunks(SPAN).all(is_list_head)
    };
    let heap = words.windows(FREE_LISTS + FREE_LIST_COUNT * SPAN).find(is_page_heap).ok_or(missing("page heap"))?;

    let halves: Vec<_> = words.iter().filter(|&&word| word != 0).flat_map(|&it| [it & 0xffff_ffff, it >> 32]).collect();
    let table = halves.windows(CLASSES).find(|it| it[..5] == [0, 8, 16, 32, 48]).ok_or(missing("size map"))?;
    let classes = 1 + table.windows(2).take_while(|pair| pair[0] < pair[1] && pair[0] < 256 << 10).count();

    let is_central = |lists: &&[u64]| (1..classes).all(|class| lists[class * CENTRAL + 1] == class as u64);
    let central = words.windows(classes * CENTRAL).find(is_central).ok_or(missing("central cache"))?;
    let batches = central.chunks(CENTRAL).enumerate().flat_map(|(class, list)| {
        let slots = list[TRANSFER_SLOTS..USED_SLOTS].iter().step_by(2).take(list[USED_SLOTS] as u32 as usize);
        slots.map(move |&head| (class, Address(head)))
    });
    Ok(Some(Box::new(Tcmalloc {
        map: PageMap::new(&heap[..ROOT_LENGTH], PAGE_SHIFT, u64::MAX),
        sizes: table[..classes].to_vec(),
        batches: batches.collect(),
        thread_caches: module.symbol(THREAD_CACHES).ok_or(missing("list of thread caches"))?.address,
    })))
}

impl Allocator for Tcmalloc {
    fn walk(&self, context: &Context, out: &mut Inventory) -> Result<(), Interrupted> {
        let spans = self.map.extents(context, &mut out.flaws, |&[start, pages, ..]: &[u64; SPAN]| {
            let address = |page: u64| page.checked_mul(1 << PAGE_SHIFT).map(Address);
            Some(address(start)?..address(start.checked_add(pages)?)?)
        })?;
        for span in &spans {
            out.heap(span.span.clone(), "spans");
            if self.span(context, span, out).is_none() {
                out.flaws.push((span.span.clone(), Flaw::Inconsistent));
            }
        }

        let (mut lists, mut caches) = (self.batches.clone(), FxHashSet::default());
        let mut cache = context.memory.pointer(self.thread_caches).unwrap_or_default();
        while let Ok(words) = context.memory.words(cache, NEXT_CACHE + 1)
            && caches.len() < MOST_THREADS
            && caches.insert(cache)
        {
            lists.extend((1..self.sizes.len()).map(|class| (class, Address(words[class * THREAD_LIST]))));
            cache = Address(words[NEXT_CACHE]);
        }
        let (mut seen, mut links) = (FxHashSet::default(), PageCache::keeping(64 << 20, context.memory));
        for (class, mut object) in lists {
            context.job.check()?;
            while let Some(span) = holding(&spans, object, |it| &it.span).filter(|span| class_of(span) == class)
                && let Some(slab) = self.slab(span).filter(|slab| slab.index_of(object).is_some())
                && seen.insert(object)
            {
                out.cached(object, slab.size);
                object = links.pointer(object).unwrap_or_default();
            }
        }

        let leaves = self.map.leaves.iter().map(|leaf| leaf.1);
        metadata(context, spans.iter().map(|span| span.descriptor).chain(leaves).chain(caches).collect(), &spans, out);
        Ok(())
    }
}

fn class_of(span: &Extent<SPAN>) -> usize {
    (span.words[5] >> 16 & 0xff) as usize
}

fn location(span: &Extent<SPAN>) -> u64 {
    span.words[5] >> 24 & 3
}

impl Tcmalloc {
    /// The objects of a span that is divided into small ones.
    fn slab(&self, span: &Extent<SPAN>) -> Option<Slab> {
        let size = *self.sizes.get(class_of(span)).filter(|&&size| size > 0 && location(span) == IN_USE)?;
        Some(Slab { start: span.span.start, size, count: length(&span.span) / size }).filter(|it| it.count < 1 << 16)
    }

    fn span(&self, context: &Context, span: &Extent<SPAN>, out: &mut Inventory) -> Option<()> {
        match (location(span), class_of(span)) {
            (IN_USE, 0) => out.used(span.span.start, length(&span.span), 1),
            (IN_USE, _) => {
                let (slab, handed_out) = (self.slab(span)?, span.words[5] & 0xffff);
                slab.report(slab.count.checked_sub(handed_out)?, &[span.words[4]], context, out);
                out.slack(slab.end()..span.span.end);
            }
            (location, _) => out.free_pages(span.span.clone(), location == RETURNED),
        }
        Some(())
    }
}

/// Nothing lists the chunks of metadata. Each is filled from its start, so it begins at the first structure in it.
fn metadata(context: &Context, mut structures: Vec<Address>, spans: &[Extent<SPAN>], out: &mut Inventory) {
    structures.sort_unstable();
    let mut end = Address::NULL;
    for structure in structures {
        let Some(run) = context.writable.get(&structure).filter(|_| structure >= end) else { continue };
        let start = Address(structure.0 >> PAGE_SHIFT << PAGE_SHIFT).max(run.start);
        let next_span = spans.get(spans.partition_point(|it| it.span.start < start)).map(|it| it.span.start);
        end = (start + METADATA_CHUNK).min(run.end).min(next_span.unwrap_or(run.end));
        out.metadata(start..end, "spans, caches and page map");
    }
}
