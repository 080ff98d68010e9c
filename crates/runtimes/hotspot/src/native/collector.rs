//! The Java heap, and the tables that each collector maps beside it.
//!
//! Few of those tables are exported, and their owners move between releases. So the collector's C++ objects are searched
//! for the few words by which each kind records its start and its size.

use std::ops::Range;

use rustc_hash::FxHashSet;
use tospace_native::{Facts, Label, category};
use tospace_protocol::Address;
use tospace_target::{Mapping, PAGE, words_in};

use super::{JAVA_HEAP, global, span};
use crate::Result;
use crate::collectors::cards::card_table;
use crate::collectors::{name, reserved};
use crate::vm::Vm;

/// The bytes that are searched of an object at each distance from the heap's own, which holds ZGC's in place.
const SEARCHED: [usize; 4] = [16 << 10, 2 << 10, 512, 128];
const MOST_OBJECTS: usize = 2000;
/// A chunk of G1's mark stack, in words.
const MARK_CHUNK: u64 = 1024;

fn mappings(vm: &Vm) -> Vec<Mapping> {
    vm.modules.target().mappings().unwrap_or_default()
}

pub fn java_heap(vm: &Vm, facts: &mut Facts) -> Result<()> {
    let label = |range| Label { range, category: JAVA_HEAP.into(), name: None };
    if !vm.flag("UseZGC") {
        return reserved(vm).map(|range| facts.labels.push(label(range)));
    }
    // ZGC maps parts of one memory file into its reservation, which is otherwise inaccessible.
    let is_file = |it: &Mapping| it.path.as_deref().is_some_and(|path| path.to_string_lossy().contains("java_heap"));
    let may_belong = |it: &Mapping| is_file(it) || (it.path.is_none() && !it.readable);
    let mappings = mappings(vm);
    let runs = mappings.chunk_by(|one, next| one.range.end == next.range.start && may_belong(one) && may_belong(next));
    let views: Vec<_> = runs
        .filter(|run| run.iter().any(is_file))
        .map(|run| run[0].range.start..run[run.len() - 1].range.end)
        .collect();
    if vm.has("ZGlobalsForVMStructs::_ZAddressGoodMask") || (vm.has("XHeap::_page_table") && !vm.flag("ZGenerational"))
    {
        let note = "this ZGC maps its heap three times, and the kernel counts each view that is in use as resident";
        facts.aliases.extend(views.iter().skip(views.len().div_ceil(3)).cloned());
        facts.notes.push(note.into());
    }
    facts.labels.extend(views.into_iter().map(label));
    Ok(())
}

pub fn tables(vm: &Vm, facts: &mut Facts) -> Result<()> {
    let (mappings, heap) = (mappings(vm), vm.static_pointer("Universe::_collectedHeap")?);
    let mut add = |range: Range<Address>| {
        let range = range.start..Address(range.end.0.checked_next_multiple_of(PAGE).unwrap_or(0));
        if range.start.0.is_multiple_of(PAGE) && is_anonymous(&mappings, &range) {
            facts.fallbacks.push(Label { range, category: category::GC.into(), name: None });
        }
    };
    let statics = ["_ZN17PSParallelCompact12_mark_bitmapE", "_ZN17PSParallelCompact13_summary_dataE"];
    let statics = statics.iter().filter_map(|name| vm.library.symbol(name)).filter(|_| vm.flag("UseParallelGC"));
    let objects = reachable(vm, &mappings, heap, statics.map(|symbol| (symbol.address, symbol.size as usize)));
    let windows = |width| objects.iter().flat_map(move |words| words.windows(width));
    let is_page = |word: u64| word != 0 && word.is_multiple_of(PAGE);

    let collector = name(vm);
    if matches!(collector, "G1" | "Serial" | "Parallel") {
        // Every kind of virtual space begins with its low and its high boundary.
        let most = reserved(vm).map(|heap| (heap.end - heap.start) / 16 + (4 << 20))?;
        let bounds = windows(2).filter(|it| is_page(it[0]) && is_page(it[1]) && it[1].wrapping_sub(it[0]) <= most);
        bounds.for_each(|it| add(Address(it[0])..Address(it[1])));
    }
    match collector {
        "Serial" | "Parallel" => {
            let table = card_table(vm)?;
            add(span(vm.pointer(table, "CardTable::_byte_map")?, vm.pointer(table, "CardTable::_byte_map_size")?.0));
        }
        "G1" => {
            let chunks = |flag| vm.long_flag(flag).unwrap_or(0).div_ceil(MARK_CHUNK).max(1);
            let (first, most) = (chunks("MarkStackSize"), chunks("MarkStackSizeMax"));
            let chunked = |start: u64, chunks: u64| span(Address(start), chunks.saturating_mul(MARK_CHUNK * 8));
            for words in windows(6) {
                match *words {
                    [limit, start, capacity, ..] if limit == most && is_page(start) && capacity <= most => {
                        add(chunked(start, capacity))
                    }
                    // Since JDK 22 it grows by buckets, each as large as all before it.
                    [least, limit, _, count @ ..64, _, buckets]
                        if least == first.next_power_of_two() && limit >= most =>
                    {
                        let starts = vm.memory().words(Address(buckets), count as usize).unwrap_or_default();
                        (0u32..)
                            .zip(starts)
                            .for_each(|(index, start)| add(chunked(start, least << index.saturating_sub(1))));
                    }
                    _ => {}
                }
            }
            let of_cache = |name| {
                global(vm, &format!("_ZN15G1FromCardCache{name}E"))
                    .or_else(|_| global(vm, &format!("_ZN13FromCardCache{name}E")))
            };
            add(span(Address(of_cache("6_cache")? & !(PAGE - 1)), of_cache("16_static_mem_size")?));
        }
        "Shenandoah" => {
            let regions = vm.memory().words(vm.pointer(heap, "ShenandoahHeap::_regions")?, 2)?;
            let count = vm.pointer(heap, "ShenandoahHeap::_num_regions")?.0;
            add(span(Address(regions[0]), regions[1].wrapping_sub(regions[0]).wrapping_mul(count)));
            // A bitmap is a start and a size in words, with one or two bits for each word of the heap.
            let words = reserved(vm).map(|heap| (heap.end - heap.start) / 8)?;
            let bitmaps = windows(2)
                .filter(|it| is_page(it[0]) && is_page(it[1] << 3) && (words / 64..words / 16).contains(&it[1]));
            bitmaps.for_each(|it| add(span(Address(it[0]), it[1] * 8)));
        }
        "ZGC" => {
            // A mark stack's space is a start, a top and the end of what is committed.
            let limit = vm.long_flag("ZMarkStackSpaceLimit").unwrap_or(0);
            let ends_reserved =
                |start: u64| Mapping::holding(&mappings, Address(start) + limit - 1).is_some_and(|it| !it.readable);
            let stacks = windows(3)
                .filter(|it| is_page(it[0]) && it.is_sorted() && it[2] - it[0] < limit && ends_reserved(it[0]));
            stacks.for_each(|it| add(span(Address(it[0]), limit)));
            // A granule map is its length and its start, with a word for each 2 MiB of addresses.
            let lengths =
                ["ZAddressOffsetMax", "XAddressOffsetMax"].map(|name| global(vm, name).map_or(0, |most| most >> 21));
            // The page allocator of JDK 25 has one with half words, before the page table.
            let page_table = vm.offset("ZCollectedHeap::_heap")? + vm.offset("ZHeap::_page_table")?;
            for (offset, map) in (0..).step_by(8).zip(objects[0].windows(2)) {
                let width = if offset < page_table && vm.has("ZPageAllocator::_partitions") { 4 } else { 8 };
                if map[0] != 0 && lengths.iter().any(|&length| [length, 2 * length].contains(&map[0])) {
                    add(span(Address(map[1]), map[0] * width));
                }
            }
        }
        _ => {}
    }
    Ok(())
}

/// Whether all of a range is mapped, and none of it to a file.
fn is_anonymous(mappings: &[Mapping], range: &Range<Address>) -> bool {
    let mut at = range.start;
    while let Some(mapping) = Mapping::holding(mappings, at).filter(|it| it.path.is_none() && at < range.end) {
        at = mapping.range.end;
    }
    at >= range.end && !range.is_empty()
}

/// The words of the objects that the heap's own leads to, nearest first.
fn reachable(
    vm: &Vm,
    mappings: &[Mapping],
    heap: Address,
    statics: impl Iterator<Item = (Address, usize)>,
) -> Vec<Vec<u64>> {
    let java_heap = reserved(vm).unwrap_or_default();
    // What malloc gives is aligned, and is seldom at the start of a page, where a read might touch a table.
    let may_be_object = |address: &Address| {
        let is_placed = address.0.is_multiple_of(8) && !address.0.is_multiple_of(PAGE) && !java_heap.contains(address);
        is_placed
            && Mapping::holding(mappings, *address).is_some_and(|it| it.writable && !it.executable && it.path.is_none())
    };
    let heap_bytes = if vm.flag("UseZGC") { SEARCHED[0] } else { SEARCHED[0] / 4 };
    let mut level: Vec<_> = [(heap, heap_bytes)].into_iter().chain(statics).collect();
    let (mut objects, mut seen) = (Vec::new(), FxHashSet::default());
    for next_bytes in SEARCHED[1..].iter().chain(&[0]) {
        let first = objects.len();
        for (address, bytes) in level {
            let bytes = vm.memory().bytes_up_to(address, bytes.min(SEARCHED[0]));
            objects.push(words_in(&bytes).collect::<Vec<_>>());
        }
        let pointers = objects[first..].iter().flatten().map(|&word| Address(word));
        let fresh = pointers.filter(|it| *next_bytes > 0 && may_be_object(it) && seen.insert(*it));
        level = fresh.take(MOST_OBJECTS).map(|address| (address, *next_bytes)).collect();
    }
    objects
}
