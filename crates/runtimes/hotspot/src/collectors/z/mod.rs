//! Generational ZGC: its generations, its pages and their live maps.

mod barrier;
pub mod forwarding;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use tospace_heap::HeapError;
use tospace_protocol::Address;
use tospace_target::PageCache;

use self::barrier::Barrier;
use super::{Area, Collector, Usage, unknown_build};
use crate::layout::WORD;
use crate::layout::barrier::LoadBarrier;
use crate::vm::{Vm, gather, uint_in};
use crate::{Result, damaged};

/// The tables of pages and of forwardings have an entry for so many bytes.
const GRANULE: u64 = 2 << 20;
/// Generations are numbered as the JVM numbers them.
const YOUNG: usize = 0;
const OLD: usize = 1;
/// In a generation: its pointer to the table of pages, and to the entries of its table of forwardings.
const PAGE_TABLE: u64 = 0x18;
const FORWARDING_TABLE: u64 = 0x28;
/// In a page.
const GENERATION_ID: u64 = 1;
/// A live map is cleared in so many parts, each when its first object is marked.
const SEGMENTS: u64 = 64;

/// What the JVM does not export. The first two are read from its code where that is at hand.
#[derive(Clone, Copy)]
struct Offsets {
    /// In a generation, followed by the number of its cycle.
    phase: u64,
    /// In a thread.
    watermark: u64,
    /// From a page's top to the cycle of its live map.
    live_map: u64,
}

const JDK_21: Offsets = Offsets { phase: 0xc90, watermark: 0x560, live_map: 8 };
const JDK_25: Offsets = Offsets { phase: 0xb50, watermark: 0x658, live_map: 16 };

/// Where a generation is in its cycle. It stays at `Relocate` until the next begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    Mark,
    MarkComplete,
    Relocate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Progress {
    pub cycle: u32,
    pub phase: Phase,
}

#[derive(Clone, Debug)]
pub struct Page {
    record: Address,
    pub range: Range<Address>,
    top: Address,
    pub generation: usize,
    /// Its generation's cycle when it was last allocated from. Only later cycles mark or relocate it.
    pub cycle: u32,
}

/// A page that is to be relocated, or is being.
pub struct Relocation {
    pub range: Range<Address>,
    pub generation: usize,
    /// True while its objects slide within it, for want of another page.
    pub is_in_place: bool,
}

#[derive(Clone)]
pub struct Zgc {
    vm: Arc<Vm>,
    pub reserved: Range<Address>,
    offsets: Offsets,
    generations: [Address; 2],
    pages: Address,
    forwardings: [Address; 2],
}

/// False for the ZGC of one generation, which JDK 17 has, and JDK 21 runs by default.
pub fn is_generational(vm: &Vm) -> bool {
    vm.major >= 24 || vm.flag("ZGenerational")
}

impl Zgc {
    pub fn open(vm: &Arc<Vm>, heap: Address) -> Result<Self> {
        let (memory, known) = (vm.memory(), if vm.major == 21 { JDK_21 } else { JDK_25 });
        let global = |name| -> Result<_> { Ok(memory.pointer(vm.symbol(name)?)?) };
        let (base, size) = (global("ZAddressHeapBase")?, global("ZAddressOffsetMax")?.0);
        let generations = [global("_ZN11ZGeneration6_youngE")?, global("_ZN11ZGeneration4_oldE")?];
        let table = heap + vm.offset("ZCollectedHeap::_heap")? + vm.offset("ZHeap::_page_table")?;
        if size > 1 << 47 || memory.pointer(generations[YOUNG] + PAGE_TABLE)? != table {
            return Err(unknown_build("ZGC's generations"));
        }
        let phase = vm.field_used_by("_ZNK11ZGeneration15phase_to_stringEv");
        let watermark = vm.field_used_by("_ZN17StackWatermarkSet13add_watermarkEP10JavaThreadP14StackWatermark");
        let forwardings = generations.map(|generation| memory.pointer(generation + FORWARDING_TABLE));
        Ok(Self {
            vm: vm.clone(),
            reserved: base..base + size,
            offsets: Offsets {
                phase: phase.unwrap_or(known.phase),
                watermark: watermark.unwrap_or(known.watermark),
                ..known
            },
            generations,
            pages: vm.pointer(table + vm.offset("ZPageTable::_map")?, "ZGranuleMapForPageTable::_map")?,
            forwardings: [forwardings[YOUNG]?, forwardings[OLD]?],
        })
    }

    pub fn progress(&self) -> Result<[Progress; 2]> {
        let of = |generation: Address| {
            let both = self.vm.memory().u64(generation + self.offsets.phase)?;
            let phase = [Phase::Mark, Phase::MarkComplete, Phase::Relocate].get(both as u32 as usize).copied();
            let phase = phase.ok_or_else(|| damaged(generation, "a generation is in no known phase"))?;
            Ok::<_, HeapError>(Progress { cycle: (both >> 32) as u32, phase })
        };
        Ok([of(self.generations[YOUNG])?, of(self.generations[OLD])?])
    }

    /// The generation that has a part at an address.
    pub fn generation_around(&self, part: Address) -> Option<usize> {
        self.generations.iter().position(|&generation| part - generation < self.offsets.phase)
    }

    fn granule(&self, address: Address) -> Option<u64> {
        self.reserved.contains(&address).then(|| (address - self.reserved.start) / GRANULE)
    }

    /// The records that a table has for the mapped parts of the heap, in address order. The whole table takes megabytes.
    fn records(&self, table: Address) -> Result<Vec<Address>> {
        let target = self.vm.modules.target();
        let mappings =
            target.mappings().map_err(|error| HeapError::Unsupported(format!("cannot list mappings: {error}")))?;
        let mut records = Vec::new();
        for range in mappings.into_iter().filter(|it| it.readable).map(|it| it.range) {
            if let (Some(first), Some(last)) = (self.granule(range.start), self.granule(range.end - 1)) {
                let entries =
                    self.vm.memory().words(table + first * WORD, (last + 1).saturating_sub(first) as usize)?;
                records.extend(entries.into_iter().filter(|&entry| entry != 0).map(Address));
            }
        }
        records.dedup();
        Ok(records)
    }

    /// The addresses of a `ZVirtualMemory`, which are offsets into the heap.
    fn range_in(&self, record: &[u8], at: u64) -> Option<Range<Address>> {
        let (start, second) = (self.reserved.start + uint_in(record, at, 8), uint_in(record, at + WORD, 8));
        let end = if self.vm.major == 21 { self.reserved.start + second } else { start + second };
        let is_sound = self.reserved.start <= start && start < end && end <= self.reserved.end;
        (is_sound && start.0.is_multiple_of(GRANULE) && end.0.is_multiple_of(GRANULE)).then_some(start..end)
    }

    fn read_pages(&self, records: Vec<Address>) -> Result<Vec<Page>> {
        let vm = &self.vm;
        let (range, top, cycle) =
            (vm.offset("ZPage::_virtual")?, vm.offset("ZPage::_top")?, vm.offset("ZPage::_seqnum")?);
        let width = (top + WORD) as usize;
        let bytes = gather(vm.memory(), records.iter().copied(), width)?;
        let page = |(bytes, &record): (&[u8], &Address)| {
            let (top, generation) =
                (self.reserved.start + uint_in(bytes, top, 8), uint_in(bytes, GENERATION_ID, 1) as usize);
            let range =
                self.range_in(bytes, range).filter(|it| (it.start..=it.end).contains(&top) && generation <= OLD);
            let range = range.ok_or_else(|| damaged(record, "this is no page"))?;
            Ok(Page { record, range, top, generation, cycle: uint_in(bytes, cycle, 4) as u32 })
        };
        bytes.chunks_exact(width).zip(&records).map(page).collect()
    }

    /// The pages that hold any of these addresses, in address order.
    pub fn pages_at(&self, addresses: impl Iterator<Item = Address>) -> Result<Vec<Page>> {
        let mut entries = Vec::from_iter(addresses.filter_map(|it| Some(self.pages + self.granule(it)? * WORD)));
        entries.sort_unstable();
        entries.dedup();
        let mut records = self.vm.memory().words_at(&entries)?;
        records.retain(|&record| record != 0);
        records.dedup();
        self.read_pages(records.into_iter().map(Address).collect())
    }

    /// Whether `cycle`, which is the last marking of a page's generation and has ended, found an object alive.
    pub fn is_marked(&self, cache: &mut PageCache, page: &Page, cycle: u32, object: Address) -> Result<bool> {
        let map = page.record + self.vm.offset("ZPage::_top")? + self.offsets.live_map;
        let (segments, bitmap, bits) =
            (cache.word(map + 2 * WORD)?, cache.pointer(map + 4 * WORD)?, cache.word(map + 5 * WORD)?);
        if cache.uint(map, 4)? != u64::from(cycle) {
            return Ok(false);
        }
        let (offset, size) = (object - page.range.start, page.range.end - page.range.start);
        let bit = (u128::from(offset) * u128::from(bits) / u128::from(size)) as u64;
        let segment = bit.checked_div(bits / SEGMENTS).ok_or_else(|| damaged(map, "a live map has no bits"))?;
        Ok(segments >> (segment % SEGMENTS) & 1 != 0 && cache.word(bitmap + bit / 64 * WORD)? >> (bit % 64) & 1 != 0)
    }

    /// The pages that the relocations under way have not finished, in address order.
    pub fn relocations(&self) -> Result<Vec<Relocation>> {
        let (range, users) = (self.vm.offset("ZForwarding::_virtual")?, self.vm.offset("ZForwarding::_ref_count")?);
        let (mut found, width) = (Vec::new(), users.max(range) as usize + 16);
        for (generation, _) in self.progress()?.iter().enumerate().filter(|(_, it)| it.phase == Phase::Relocate) {
            let records = gather(self.vm.memory(), self.records(self.forwardings[generation])?, width)?;
            for record in records.chunks_exact(width) {
                // The count of a page's users is zero once it is finished, and negative while one worker has claimed it.
                let users = uint_in(record, users, 4) as i32;
                let range = self.range_in(record, range).filter(|_| users != 0);
                found.extend(range.map(|range| Relocation { range, generation, is_in_place: users < 0 }));
            }
        }
        found.sort_unstable_by_key(|it| it.range.start);
        Ok(found)
    }
}

impl Collector for Zgc {
    fn over(&self, vm: &Arc<Vm>) -> Box<dyn Collector> {
        Box::new(Self { vm: vm.clone(), ..self.clone() })
    }

    fn areas(&self) -> Result<Vec<Area>> {
        let (pages, relocations) = (self.read_pages(self.records(self.pages)?)?, self.relocations()?);
        let area = |Page { range, top, generation, .. }| {
            let is_sliding =
                tospace_heap::holding(&relocations, range.start, |it| &it.range).is_some_and(|it| it.is_in_place);
            let (usage, top) = if is_sliding { (Usage::Compacting, range.end) } else { (Usage::Old, top) };
            Area { name: ["young", "old"][generation], usage, top, parsable: range.start, range }
        };
        let areas = Vec::from_iter(pages.into_iter().map(area));
        match areas.windows(2).find(|pair| pair[0].range.end > pair[1].range.start) {
            Some(pair) => Err(damaged(self.pages, format!("two pages overlap at {}", pair[1].range.start))),
            None => Ok(areas),
        }
    }

    fn load_barrier(&self) -> Result<Option<Box<dyn LoadBarrier>>> {
        Ok(Some(Box::new(Barrier::read(self)?)))
    }

    fn descriptors(&self) -> BTreeMap<String, Address> {
        let [young, old] = self.generations;
        [("youngGeneration".into(), young), ("oldGeneration".into(), old), ("pageTable".into(), self.pages)].into()
    }
}
