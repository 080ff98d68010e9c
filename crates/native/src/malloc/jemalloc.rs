//! jemalloc 5.3. A radix tree leads to every extent, and a slab's descriptor has a bitmap of its free regions.

use rustc_hash::FxHashSet;
use tospace_job::Interrupted;
use tospace_symbols::{Module, Modules};
use tospace_target::{Address, Mapping, Memory, holding, words_in};

use super::allocator::{Allocator, Found, require_version};
use super::inventory::{Context, Flaw, Inventory};
use super::page_map::{Extent, PageMap};
use crate::module_data::{ModuleData, find_string};
use crate::{PAGE, Span, length};

/// Blocks of metadata are aligned to a huge page, and are whole numbers of them.
const BASE_BLOCK: u64 = 2 << 20;
/// Where `base_t` lies in its first block, and its list of blocks in it.
const BASE: u64 = 192;
const BASE_BLOCKS: u64 = 160;
/// `rtree_t` in words: its base, a mutex, and the root.
const ROOT: usize = 15;
const ROOT_LENGTH: usize = 1 << 18;
const EDATA_MASK: u64 = (1 << 48) - 128;
/// `edata_t` in words.
const EDATA: usize = 16;
const BITMAP: usize = 8;
const SLAB_BIT: u64 = 1 << 12;
const MOST_REGIONS: u64 = 512;
/// The size classes that fit in an address space.
const CLASSES: usize = 160;
/// The statistics of `arena_t`, which its list of thread caches follows, are shorter than this.
const ARENA_HEAD: usize = 16 << 10;
/// The offset in `tcache_slow_t` of the pointer to its bins, and the size of a `cache_bin_t`.
const TCACHE_BINS: u64 = 32;
const CACHE_BIN: usize = 24;
const MOST_LINKS: usize = 1 << 17;

/// `extent_state_t`.
const ACTIVE: u64 = 0;
const RETAINED: u64 = 3;

struct Jemalloc {
    map: PageMap,
    /// `sz_index2size_tab`, which depends on how jemalloc was configured.
    sizes: Vec<u64>,
    /// The values in the static data that could point to an arena.
    pointers: Vec<Address>,
}

pub(super) fn find(modules: &Modules, module: &Module, mappings: &[Mapping]) -> Found {
    let version = find_string(module, |text| {
        let (version, commit) = text.split_once('-')?;
        let is_hash = |hash: &str| hash.len() == 40 && hash.bytes().all(|digit| digit.is_ascii_hexdigit());
        commit.split_once("-g").filter(|(_, hash)| is_hash(hash)).map(|_| version.to_owned())
    });
    require_version("jemalloc", version, "5.3.0")?;
    let (memory, words) = (&**modules.target(), ModuleData::read(modules, module, mappings).words);
    let is_table = |it: &&[u64]| it[0] == 8 && it[1] == 16 && it.is_sorted_by(|one, next| one < next);
    let Some(sizes) = words.windows(CLASSES).find(is_table) else {
        let is_unused = modules.target().is_live();
        return if is_unused { Ok(None) } else { Err("jemalloc's size classes are not in the core".into()) };
    };
    let trees = words.windows(ROOT + ROOT_LENGTH).filter(|tree| tree[0] % BASE_BLOCK == BASE);
    let map = trees.map(|tree| PageMap::new(&tree[ROOT..], 12, EDATA_MASK)).find(|map| is_tree(memory, map));
    let map = map.ok_or("jemalloc's tree of extents was not found: it is damaged, or built for another page size")?;
    let is_pointer = |word: &Address| word.0.is_multiple_of(64) && Mapping::holding(mappings, *word).is_some();
    let mut pointers: Vec<_> = words.iter().filter(|&&word| word != 0).map(|&word| Address(word)).collect();
    pointers.retain(is_pointer);
    pointers.sort_unstable();
    pointers.dedup();
    Ok(Some(Box::new(Jemalloc { map, sizes: sizes.to_vec(), pointers })))
}

/// Other static variables point to the first base too. Only the tree has leaves whose entries describe their own pages.
fn is_tree(memory: &dyn Memory, map: &PageMap) -> bool {
    let describes_itself = |&(index, leaf): &(u64, Address)| {
        (0..512).any(|page| {
            let entries = memory.words(leaf + page * PAGE, 512).unwrap_or_default();
            let mut used = (page * 512..).zip(entries).filter(|(_, entry)| *entry != 0).take(8);
            used.any(|(at, entry)| {
                memory.u64(Address(entry & EDATA_MASK) + 8).is_ok_and(|it| it >> 12 == index << 18 | at)
            })
        })
    };
    map.leaves.first().is_some_and(|first| first.0 > 0 && first.1.0.is_multiple_of(64))
        && map.leaves.iter().take(4).any(describes_itself)
}

impl Allocator for Jemalloc {
    fn walk(&self, context: &Context, out: &mut Inventory) -> Result<(), Interrupted> {
        let extents = self.map.extents(context, &mut out.flaws, |edata: &[u64; EDATA]| {
            let start = Address(edata[1] & !(PAGE - 1));
            Some(start..start.checked_add(edata[2] & !(PAGE - 1))?)
        })?;
        for extent in &extents {
            out.heap(extent.span.clone(), "extents");
            if self.extent(extent, out).is_none() {
                out.flaws.push((extent.span.clone(), Flaw::Inconsistent));
            }
        }
        let (bases, blocks) = self.bases(context);
        out.arenas = Some(out.arenas.unwrap_or(0) + bases);
        blocks.iter().for_each(|block| out.metadata(block.clone(), "base"));
        let mut seen = FxHashSet::default();
        for &arena in self.pointers.iter().filter(|&&pointer| holding(&blocks, pointer, |it| it).is_some()) {
            context.job.check()?;
            for bins in thread_caches(context.memory, arena, &mut seen) {
                out.internal.extend(context.memory.pointer(bins));
                for (block, size) in self.cached(context.memory, bins) {
                    let is_active = |extent: &Extent<EDATA>| state(extent) == ACTIVE && self.size(extent) == Some(size);
                    if holding(&extents, block, |it| &it.span).is_some_and(is_active) && seen.insert(block) {
                        out.cached(block, size);
                    }
                }
            }
        }
        Ok(())
    }
}

fn state(extent: &Extent<EDATA>) -> u64 {
    extent.words[0] >> 17 & 7
}

impl Jemalloc {
    fn size(&self, extent: &Extent<EDATA>) -> Option<u64> {
        self.sizes.get((extent.words[0] >> 20 & 0xff) as usize).copied()
    }

    fn extent(&self, extent: &Extent<EDATA>, out: &mut Inventory) -> Option<()> {
        let Extent { span, words, .. } = extent;
        if state(extent) != ACTIVE {
            out.free_pages(span.clone(), state(extent) == RETAINED);
            return Some(());
        }
        let size = self.size(extent)?;
        if words[0] & SLAB_BIT != 0 {
            let count = Some(length(span) / size).filter(|&count| count <= MOST_REGIONS)?;
            out.slab(span.start, size, count, |index| words[BITMAP + index as usize / 64] >> (index % 64) & 1 != 0);
            out.slack(span.start + count * size..span.end);
        } else {
            // A large block starts at a random cache line of its first page.
            let start = Address(words[1]);
            let end = start.checked_add(size).filter(|&end| end <= span.end)?;
            out.used(start, size, 1);
            out.slack(span.start..start);
            out.slack(end..span.end);
        }
        Some(())
    }

    /// The number of bases, of which each arena has one, and their blocks in address order. An arena lies in the first
    /// block of its base.
    fn bases(&self, context: &Context) -> (u64, Vec<Span>) {
        let mut firsts: Vec<_> = self.pointers.iter().map(|pointer| Address(pointer.0 & !(BASE_BLOCK - 1))).collect();
        firsts.dedup();
        let lists = firsts.into_iter().filter(|first| context.writable.contains(first)).filter_map(|first| {
            let (mut at, mut blocks) = (context.memory.pointer(first + BASE + BASE_BLOCKS).ok()?, Vec::new());
            while !at.is_null() && blocks.len() < 1024 {
                let &[size, next] = &context.memory.words(at, 2).ok()?[..] else { return None };
                let block = at..at.checked_add(size)?;
                blocks.push(Some(block).filter(|it| (at.0 | size) % BASE_BLOCK == 0 && context.holds(it))?);
                at = Address(next);
            }
            (blocks.last()?.start == first).then_some(blocks)
        });
        let lists: Vec<_> = lists.collect();
        let mut blocks = lists.concat();
        blocks.sort_by_key(|block| block.start);
        (lists.len() as u64, blocks)
    }

    /// The blocks in one thread's cache, with their sizes. Each bin is a stack of pointers that grows down, and the
    /// stacks follow one another. A bin keeps only the low 16 bits of its stack's bounds.
    fn cached(&self, memory: &dyn Memory, bins: Address) -> Vec<(Address, u64)> {
        let words: Vec<_> = words_in(&memory.bytes_up_to(bins, CLASSES * CACHE_BIN)).collect();
        let (mut found, mut previous_end) = (Vec::new(), None);
        for (&[head, _, bounds], &size) in words.as_chunks().0.iter().zip(&self.sizes) {
            let (full, empty) = ((bounds >> 16) as u16, (bounds >> 32) as u16);
            if head == 0 || previous_end.replace(empty).is_some_and(|end| end != full) {
                break;
            }
            let bytes = empty.wrapping_sub(head as u16).min(empty.wrapping_sub(full));
            let stack = memory.words(Address(head), usize::from(bytes / 8)).unwrap_or_default();
            found.extend(stack.into_iter().map(|block| (Address(block), size)));
        }
        found
    }
}

/// The bins of each thread cache that is not yet `seen`, if `arena` is one. `arena_t` has two lists side by side, which
/// link each `tcache_slow_t` by its first and its third word.
fn thread_caches(memory: &dyn Memory, arena: Address, seen: &mut FxHashSet<Address>) -> Vec<Address> {
    // `tcache_t` points to its `tcache_slow_t` just before its bins.
    let bins_of =
        |slow: Address| memory.pointer(slow + TCACHE_BINS).ok().filter(|&it| memory.pointer(it - 8) == Ok(slow));
    let words: Vec<_> = words_in(&memory.bytes_up_to(arena, ARENA_HEAD)).collect();
    let mut found = Vec::new();
    for pair in words.windows(2).filter(|pair| pair[0] != 0 && pair[0].wrapping_add(16) == pair[1]) {
        let mut slow = Address(pair[0]);
        while let Some(bins) = bins_of(slow).filter(|_| found.len() < MOST_LINKS && seen.insert(slow)) {
            found.push(bins);
            slow = memory.pointer(slow).unwrap_or_default();
        }
    }
    found
}
