//! G1: a table of regions, the collection set and the mark bitmaps.
//!
//! The last two are not exported, and their offsets differ between builds of one release, so they are found by shape.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tospace_heap::HeapError;
use tospace_protocol::Address;

use super::bitmap::Bitmap;
use super::cards::{block_start, card_shift};
use super::{Area, CollectionSet, Collector, Counts, Usage};
use crate::layout::WORD;
use crate::vm::perf_data;
use crate::vm::releases::{OffsetTable, Release};
use crate::vm::{Vm, gather, pointer_in, uint_in};
use crate::{Result, damaged};

const MOST_REGIONS: u64 = 1 << 22;
/// No `G1Allocator` is larger.
const ALLOCATOR_WORDS: usize = 48;
/// Young, full and concurrent pauses, as `jstat` counts them.
const PAUSES: [&str; 3] =
    ["sun.gc.collector.0.invocations", "sun.gc.collector.1.invocations", "sun.gc.collector.2.invocations"];

#[derive(Clone)]
pub struct G1 {
    vm: Arc<Vm>,
    heap: Address,
    reserved: Range<Address>,
    /// A pointer for each region, null until the region is first used.
    table: Address,
    regions: u64,
    region_shift: u32,
    card_shift: u32,
    tags: Vec<(u32, &'static str, Usage)>,
    pauses: Option<Vec<Address>>,
    offset_table: Arc<OnceLock<Option<Address>>>,
    marker: Arc<OnceLock<Result<Address>>>,
    /// The array of each region's part in a collection, and the size of an entry.
    attributes: Arc<OnceLock<Result<(Address, usize)>>>,
}

pub fn not_found(what: &str) -> HeapError {
    HeapError::Unsupported(format!("this build keeps G1's {what} where tospace cannot find it: {}", Release::known()))
}

impl G1 {
    pub fn open(vm: &Arc<Vm>, heap: Address, reserved: Range<Address>) -> Result<Self> {
        let table = heap + vm.offset("G1CollectedHeap::_hrm")? + vm.offset("G1HeapRegionManager::_regions")?;
        let regions = vm.pointer(table, "G1HeapRegionTable::_length")?.0;
        let region_shift = vm.int(table, "G1HeapRegionTable::_shift_by")?;
        if regions > MOST_REGIONS || region_shift > 32 || regions << region_shift != reserved.end - reserved.start {
            return Err(damaged(table, "the regions do not add up to the heap"));
        }
        let mut tags = Vec::from_iter(vm.release.g1_archives.iter().map(|&tag| (tag, "archive", Usage::Immortal)));
        for (tag, name, usage) in [
            ("FreeTag", "free", Usage::Free),
            ("EdenTag", "eden", Usage::Eden),
            ("SurvTag", "survivor", Usage::Survivor),
            ("StartsHumongousTag", "humongous", Usage::Humongous),
            ("ContinuesHumongousTag", "humongous", Usage::Continued),
        ] {
            tags.push((vm.constant(&format!("G1HeapRegionType::{tag}"))?, name, usage));
        }
        Ok(Self {
            vm: vm.clone(),
            heap,
            reserved,
            table: vm.pointer(table, "G1HeapRegionTable::_base")?,
            regions,
            region_shift,
            card_shift: card_shift(vm),
            tags,
            // A core may lack the counters, which are in a shared mapping.
            pauses: perf_data::counters(vm, PAUSES).ok().and_then(|found| found.into_iter().collect()),
            offset_table: Arc::default(),
            marker: Arc::default(),
            attributes: Arc::default(),
        })
    }

    fn range_of(&self, index: u64) -> Range<Address> {
        let start = self.reserved.start + (index << self.region_shift);
        start..start + (1 << self.region_shift)
    }

    /// The regions with these indices, given the table's entry for each.
    fn read_areas(&self, indices: impl Iterator<Item = u64>, entries: Vec<u64>) -> Result<Vec<Area>> {
        let vm = &self.vm;
        let (top, tag) = (vm.offset("G1HeapRegion::_top")?, vm.offset("G1HeapRegion::_type")?);
        let parsable = tag + vm.release.g1_parsable;
        let width = (parsable + WORD) as usize;
        let bytes =
            gather(vm.memory(), entries.iter().filter(|&&entry| entry != 0).map(|&entry| Address(entry)), width)?;
        let mut regions = bytes.chunks_exact(width);
        let area = |(index, entry)| {
            let range = self.range_of(index);
            let free = Area { name: "free", usage: Usage::Free, top: range.start, parsable: range.start, range };
            let Some(region) = (entry != 0).then(|| regions.next()).flatten() else { return Ok(free) };
            let known = self.tags.iter().find(|(known, ..)| u64::from(*known) == uint_in(region, tag, 4));
            let (name, usage) = known.map_or(("old", Usage::Old), |&(_, name, usage)| (name, usage));
            if usage == Usage::Free {
                return Ok(free);
            }
            let parsable = if usage == Usage::Old { pointer_in(region, parsable) } else { free.parsable };
            // In JDK 8, the top of a humongous object's first region is the end of the object.
            let limit = if usage == Usage::Humongous { free.range.end } else { Address(u64::MAX) };
            let area = Area { name, usage, top: pointer_in(region, top).min(limit), parsable, ..free };
            if [area.top, area.parsable].iter().any(|mark| !(area.range.start..=area.range.end).contains(mark)) {
                return Err(damaged(
                    Address(entry),
                    format!("the marks of the region at {} lie outside it", area.range.start),
                ));
            }
            Ok(area)
        };
        indices.zip(entries).map(area).collect()
    }

    /// Where the region at an address keeps its pointer to the block offset table.
    fn offset_link(&self, address: Address) -> Option<Address> {
        Some(
            self.region_at(address).ok()??
                + self.vm.offset("G1HeapRegion::_top").ok()?
                + self.vm.release.g1_offset_table?.0,
        )
    }

    /// The table's entry for the card at address zero, by way of the region at an address.
    fn find_offset_table(&self, address: Address) -> Option<Address> {
        let memory = self.vm.memory();
        // The table starts with the range that it covers.
        let [start, _, entries] = memory.words(memory.pointer(self.offset_link(address)?).ok()?, 3).ok()?[..] else {
            return None;
        };
        let bias = if self.vm.release.g1_offset_table?.1 == OffsetTable::Biased { 0 } else { start >> self.card_shift };
        (start == self.reserved.start.0).then_some(Address(entries) - bias)
    }

    fn heap_words(&self) -> Result<Vec<u64>> {
        Ok(self.vm.memory().words(self.heap, self.vm.size_of("G1CollectedHeap")?.min(1 << 16) as usize / 8)?)
    }

    /// The `G1ConcurrentMark`: it points back to the heap from its second word, and has a bitmap.
    fn marker(&self) -> Result<Address> {
        let is_marker = |&candidate: &Address| {
            self.vm.memory().pointer(candidate + WORD) == Ok(self.heap) && self.bitmap_of(candidate, 0).is_ok()
        };
        let find = || self.heap_words()?.into_iter().map(Address).find(is_marker).ok_or_else(|| not_found("marker"));
        self.marker.get_or_init(find).clone()
    }

    /// Of two bitmaps, the finished one is the first.
    fn bitmap_of(&self, marker: Address, which: usize) -> Result<Bitmap> {
        let bitmap = match self.vm.release.g1_bitmaps {
            Some(pointers) => self.vm.memory().pointer(marker + pointers[which])?,
            None => marker + 2 * WORD,
        };
        let (first, lead) = (bitmap + self.vm.release.g1_bitmap_lead * WORD, self.vm.release.bitmap_lead);
        let covered = (self.reserved.end - self.reserved.start) / WORD;
        match self.vm.memory().words(first, 4 + lead as usize)?[..] {
            [start, words, shift, .., map]
                if (start, words) == (self.reserved.start.0, covered) && (shift as u32) < 8 =>
            {
                Ok(Bitmap { covers: self.reserved.start, shift: shift as u32 + WORD.ilog2(), words: Address(map) })
            }
            _ => Err(not_found("mark bitmap")),
        }
    }

    /// An array that is indexed like the table of regions, and has two to four bytes in an entry. Up to JDK 12 it has one
    /// byte, as another array has, so there its table of methods tells which it is.
    fn attributes(&self) -> Result<(Address, usize)> {
        let bias = self.reserved.start.0 >> self.region_shift;
        let array = |words: &[u64]| {
            let of_bytes = self.vm.symbol("_ZTV38G1InCSetStateFastTestBiasedMappedArray").map(|table| table + 2 * WORD);
            let [methods, base, length, biased, its_bias, shift] = *words else { return None };
            let is_alike = (length, its_bias, shift as u32) == (self.regions, bias, self.region_shift);
            if of_bytes == Ok(Address(methods)) { 1..=1 } else { 2..=4 }
                .find(|size| is_alike && base.wrapping_sub(biased) == bias * size)
                .map(|size| (Address(base), size as usize))
        };
        let find = || self.heap_words()?.windows(6).find_map(array).ok_or_else(|| not_found("collection set"));
        self.attributes.get_or_init(find).clone()
    }
}

impl Collector for G1 {
    fn over(&self, vm: &Arc<Vm>) -> Box<dyn Collector> {
        Box::new(Self { vm: vm.clone(), ..self.clone() })
    }

    fn areas(&self) -> Result<Vec<Area>> {
        self.read_areas(0..self.regions, self.vm.memory().words(self.table, self.regions as usize)?)
    }

    fn areas_at(&self, addresses: &[Address]) -> Result<Vec<Area>> {
        let indices = addresses.iter().map(|&address| (address - self.reserved.start) >> self.region_shift);
        let mut indices: Vec<_> = indices.filter(|&index| index < self.regions).collect();
        indices.dedup();
        let entries: Vec<_> = indices.iter().map(|index| self.table + index * WORD).collect();
        self.read_areas(indices.into_iter(), self.vm.memory().words_at(&entries)?)
    }

    fn counts(&self, totals: Counts) -> Result<Counts> {
        let Some(pauses) = &self.pauses else { return Ok(totals) };
        let counts = self.vm.memory().words_at(pauses)?;
        Ok(Counts { young: counts[0], full: counts[1], sweeps: Some(counts[2]), declined: false })
    }

    fn collection_set(&self) -> Result<CollectionSet> {
        const YOUNG: u8 = 0;
        const OLD: u8 = 1;
        let ((array, size), mut set) = (self.attributes()?, CollectionSet::default());
        let entries = self.vm.memory().bytes(array, self.regions as usize * size)?;
        // An entry of one byte counts from one.
        let parts = entries.chunks_exact(size).map(|entry| entry.get(1).copied().unwrap_or(entry[0].wrapping_sub(1)));
        for (index, part) in (0..).zip(parts).filter(|&(_, part)| matches!(part, YOUNG | OLD)) {
            set.ranges.push(self.range_of(index));
            set.has_old |= part == OLD;
        }
        Ok(set)
    }

    /// The heap points to its allocator, and that has an `OldGCAllocRegion` in it.
    fn promotion_start(&self) -> Option<Address> {
        let (memory, methods) = (self.vm.memory(), self.vm.symbol("_ZTV16OldGCAllocRegion").ok()? + 2 * WORD);
        let within = |allocator: Address| {
            let index = memory.words(allocator, ALLOCATOR_WORDS).ok()?.iter().position(|&word| word == methods.0)?;
            Some(allocator + index as u64 * WORD)
        };
        let promoter = self.heap_words().ok()?.into_iter().map(Address).find_map(within)?;
        let region = memory.pointer(promoter + WORD).ok().filter(|region| !region.is_null())?;
        // Between two regions it has a placeholder, which is not in the table.
        let index = memory.words(self.table, self.regions as usize).ok()?.iter().position(|&it| it == region.0)?;
        let used = memory.pointer(promoter + self.vm.release.g1_used_before).ok()?.0;
        (used >> self.region_shift == 0).then(|| self.range_of(index as u64).start + used)
    }

    fn full_marks(&self) -> Result<Option<Bitmap>> {
        (!self.vm.release.g1_full.is_serial).then(|| self.bitmap_of(self.marker()?, 1)).transpose()
    }

    fn last_marks(&self) -> Result<Option<Bitmap>> {
        self.bitmap_of(self.marker()?, 0).map(Some)
    }

    fn region_at(&self, address: Address) -> Result<Option<Address>> {
        let index = (address - self.reserved.start) >> self.region_shift;
        Ok(Some(self.vm.memory().pointer(self.table + index * WORD)?))
    }

    fn object_before(&self, area: &Area, address: Address) -> Option<Address> {
        let (memory, mut known) = (self.vm.memory(), address);
        if self.vm.release.g1_offset_table?.1 == OffsetTable::Lagging {
            known = known.min(memory.pointer(self.offset_link(address)? - 2 * WORD).ok()? - 1);
        }
        let base = (*self.offset_table.get_or_init(|| self.find_offset_table(address)))?;
        // Below that mark, an entry may lead to garbage, and is rewritten while the program runs.
        block_start(memory, base, self.card_shift, known).filter(|&found| found >= area.parsable)
    }

    fn descriptors(&self) -> BTreeMap<String, Address> {
        let marker = self.marker().map(|marker| ("concurrentMark".into(), marker));
        [("regionTable".into(), self.table)].into_iter().chain(marker).collect()
    }
}
