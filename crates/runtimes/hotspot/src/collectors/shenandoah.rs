//! Shenandoah: a table of regions, forwarding pointers in the collection set, and the marking context.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tospace_heap::HeapError;
use tospace_protocol::Address;
use tospace_target::PageCache;

use super::{Area, Collector, Usage, unknown_build};
use crate::layout::barrier::LoadBarrier;
use crate::layout::{WORD, forwarding_pointer};
use crate::vm::{Vm, gather, pointer_in, uint_in};
use crate::{Result, damaged};

const MOST_REGIONS: u64 = 1 << 22;
/// The collection that a thread works on, when it works on none.
const NO_GC_ID: u32 = u32::MAX;
const CONTROL_THREADS: [&str; 2] = ["_ZTV23ShenandoahControlThread", "_ZTV35ShenandoahGenerationalControlThread"];

/// Each state of a region, with its name here and whether it is in the collection set.
const STATES: [(&str, &str, Usage, bool); 10] = [
    ("_empty_uncommitted", "free", Usage::Free, false),
    ("_empty_committed", "free", Usage::Free, false),
    ("_trash", "trash", Usage::Free, false),
    ("_regular", "regular", Usage::Old, false),
    ("_pinned", "regular", Usage::Old, false),
    ("_humongous_start", "humongous", Usage::Humongous, false),
    ("_pinned_humongous_start", "humongous", Usage::Humongous, false),
    ("_humongous_cont", "humongous", Usage::Continued, false),
    ("_cset", "cset", Usage::Old, true),
    ("_pinned_cset", "cset", Usage::Old, true),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Affiliation {
    Young,
    Old,
}

pub struct Region {
    pub area: Area,
    pub is_in_cset: bool,
    /// None unless the collector is generational.
    pub affiliation: Option<Affiliation>,
}

#[derive(Clone)]
pub struct Shenandoah {
    vm: Arc<Vm>,
    heap: Address,
    reserved: Range<Address>,
    /// The address of each region's record.
    regions: Arc<[Address]>,
    region_shift: u32,
    /// The JVM's number for each of [`STATES`].
    states: [u32; STATES.len()],
    /// A byte for each region, if the collector is generational.
    affiliations: Option<Address>,
    /// The count of cycles begun, and the control thread's word for the one under way.
    cycles: Address,
    current_cycle: Address,
    context: Address,
}

impl Shenandoah {
    pub fn open(vm: &Arc<Vm>, heap: Address, reserved: Range<Address>) -> Result<Self> {
        let (memory, table) = (vm.memory(), heap + vm.offset("ShenandoahHeap::_regions")?);
        let count = vm.pointer(heap, "ShenandoahHeap::_num_regions")?.0;
        let region_shift = vm.static_int("ShenandoahHeapRegion::RegionSizeBytesShift")?;
        if count > MOST_REGIONS
            || !(18..40).contains(&region_shift)
            || count << region_shift != reserved.end - reserved.start
        {
            return Err(damaged(table, "the regions do not add up to the heap"));
        }
        let mut states = [0; STATES.len()];
        for (number, (state, ..)) in states.iter_mut().zip(STATES) {
            *number = vm.constant(&format!("ShenandoahHeapRegion::{state}"))?;
        }

        // What is not exported is found among the heap's pointers: a thread by its methods, and the marking context by
        // the range that its bitmap covers.
        let pointers = memory.words(heap, vm.size_of("ShenandoahHeap")?.min(1 << 16) as usize / 8)?;
        let objects = pointers.into_iter().map(Address).filter(|&it| it.0.is_multiple_of(WORD) && it.0 >> 16 != 0);
        let objects = Vec::from_iter(objects.filter_map(|object| Some((object, memory.words(object, 3).ok()?))));
        let [plain, generational] = CONTROL_THREADS.map(|name| vm.symbol(name).ok().map(|table| (table + 2 * WORD).0));
        let control = objects.iter().find(|(_, words)| [plain, generational].contains(&Some(words[0])));
        let (control, methods) = control.ok_or_else(|| unknown_build("Shenandoah's control thread"))?;
        let covered = [reserved.start.0, (reserved.end - reserved.start) / WORD];
        let is_context = |(object, words): &&(Address, Vec<u64>)| {
            words[1..] == covered && memory.u64(*object + 4 * WORD) == Ok((2 * covered[1]) >> (words[0] % 8))
        };
        let context = objects.iter().find(is_context).ok_or_else(|| unknown_build("Shenandoah's marking context"))?.0;
        Ok(Self {
            vm: vm.clone(),
            heap,
            reserved,
            regions: memory.words(memory.pointer(table)?, count as usize)?.into_iter().map(Address).collect(),
            region_shift,
            states,
            affiliations: (Some(methods[0]) == generational).then(|| memory.pointer(table + WORD)).transpose()?,
            cycles: vm.symbol("_ZN4GCId8_next_idE")?,
            current_cycle: *control + vm.offset("NamedThread::_processed_thread")? + WORD,
            context,
        })
    }

    pub fn regions(&self) -> Result<Vec<Region>> {
        let vm = &self.vm;
        let (top, state) = (vm.offset("ShenandoahHeapRegion::_top")?, vm.offset("ShenandoahHeapRegion::_state")?);
        let width = (top.max(state) + WORD) as usize;
        let records = gather(vm.memory(), self.regions.iter().copied(), width)?;
        let affiliations = self.affiliations.map(|bytes| vm.memory().bytes(bytes, self.regions.len())).transpose()?;
        let region = |(index, record): (usize, &[u8])| {
            let start = self.reserved.start + ((index as u64) << self.region_shift);
            let range = start..start + (1 << self.region_shift);
            let known = self.states.iter().position(|&number| u64::from(number) == uint_in(record, state, 4));
            let (_, name, usage, is_in_cset) = STATES[known?];
            let top = if usage == Usage::Free { start } else { pointer_in(record, top) };
            let affiliation = [None, Some(Affiliation::Young), Some(Affiliation::Old)];
            let affiliation = *affiliation.get(affiliations.as_ref().map_or(0, |bytes| usize::from(bytes[index])))?;
            let name = match (name, affiliation) {
                ("regular", Some(Affiliation::Young)) => "young",
                ("regular", Some(Affiliation::Old)) => "old",
                _ => name,
            };
            let area =
                (start..=range.end).contains(&top).then_some(Area { name, usage, range, top, parsable: start })?;
            Some(Region { area, is_in_cset, affiliation })
        };
        let checked = |it: (usize, _)| region(it).ok_or_else(|| damaged(self.regions[it.0], "this is no region"));
        records.chunks_exact(width).enumerate().map(checked).collect()
    }

    /// The index of the region around an address, which may be any number.
    pub fn index(&self, address: Address) -> usize {
        ((address - self.reserved.start) >> self.region_shift) as usize
    }

    /// The number of cycles begun, and whether the last is under way.
    pub fn cycles(&self) -> Result<(u64, bool)> {
        let memory = self.vm.memory();
        Ok((memory.u32(self.cycles)?.into(), memory.u32(self.current_cycle)? != NO_GC_ID))
    }

    /// Whether the marking that has just ended found each object alive, or began before it was made.
    pub fn are_marked(&self, addresses: &[Address]) -> Result<Vec<bool>> {
        let (context, mut pages) = (self.vm.memory().words(self.context, 8)?, PageCache::new(self.vm.memory()));
        let (shift, bitmap, tops_at_mark_start) = (context[0] % 8, Address(context[3]), Address(context[6]));
        let is_marked = |&address: &Address| {
            // One bit is for a strong mark, and the next for one through a finalizer.
            let bit = ((address - self.reserved.start) / WORD * 2) >> shift;
            let is_new = address >= pages.pointer(tops_at_mark_start + self.index(address) as u64 * WORD)?;
            Ok(is_new || pages.word(bitmap + bit / 64 * WORD)? >> (bit % 64) & 3 != 0)
        };
        addresses.iter().map(is_marked).collect()
    }
}

impl Collector for Shenandoah {
    fn over(&self, vm: &Arc<Vm>) -> Box<dyn Collector> {
        Box::new(Self { vm: vm.clone(), ..self.clone() })
    }

    fn areas(&self) -> Result<Vec<Area>> {
        Ok(self.regions()?.into_iter().map(|region| region.area).collect())
    }

    fn load_barrier(&self) -> Result<Option<Box<dyn LoadBarrier>>> {
        let cset = self.regions()?.iter().map(|region| region.is_in_cset).collect();
        let (collector, is_in_cycle) = (self.clone(), self.cycles()?.1);
        Ok(Some(Box::new(Barrier { collector, cset, is_in_cycle, failure: OnceLock::new() })))
    }

    fn descriptors(&self) -> BTreeMap<String, Address> {
        let table = self.vm.pointer(self.heap, "ShenandoahHeap::_regions").map(|table| ("regionTable".into(), table));
        [("markingContext".into(), self.context)].into_iter().chain(table).collect()
    }
}

struct Barrier {
    collector: Shenandoah,
    /// By region.
    cset: Vec<bool>,
    is_in_cycle: bool,
    failure: OnceLock<HeapError>,
}

impl LoadBarrier for Barrier {
    #[inline]
    fn resolve(&self, reference: u64) -> Option<Address> {
        (reference != 0).then(|| self.forwardee(Address(reference)).unwrap_or(Address(reference)))
    }

    fn resolve_uncoloured(&self, address: Address, _colour: u64) -> Address {
        self.forwardee(address).unwrap_or(address)
    }

    #[inline]
    fn forwardee(&self, address: Address) -> Option<Address> {
        self.cset
            .get(self.collector.index(address))
            .filter(|&&is_in_cset| is_in_cset && address.0.is_multiple_of(WORD))?;
        let mark = self.collector.vm.memory().u64(address).map_err(|error| self.failure.set(error.into())).ok()?;
        forwarding_pointer(mark).filter(|copy| self.collector.reserved.contains(copy))
    }

    fn is_relocating(&self) -> bool {
        // A collection set outlasts a concurrent cycle that has been cancelled.
        self.is_in_cycle || self.cset.contains(&true)
    }

    fn failure(&self) -> Option<&HeapError> {
        self.failure.get()
    }
}
