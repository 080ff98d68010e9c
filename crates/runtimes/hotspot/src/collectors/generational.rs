//! Serial and Parallel: eden, two survivor spaces and one old space.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use tospace_protocol::Address;

use super::bitmap::Bitmap;
use super::cards;
use super::{Area, CollectionSet, Collector, Counts, Family, Usage};
use crate::layout::WORD;
use crate::vm::releases::StartArray;
use crate::vm::{Vm, gather, pointer_in};
use crate::{Result, damaged};

/// What a collector calls the fields that both have.
struct Names {
    /// In the young generation: eden, the survivor space in use and the spare one.
    young: [&'static str; 3],
    old: &'static str,
    /// In a space: bottom, top and end.
    bounds: [&'static str; 3],
}

const SERIAL: Names = Names {
    young: ["DefNewGeneration::_eden_space", "DefNewGeneration::_from_space", "DefNewGeneration::_to_space"],
    old: "TenuredGeneration::_the_space",
    bounds: ["ContiguousSpace::_bottom", "ContiguousSpace::_top", "ContiguousSpace::_end"],
};

const PARALLEL: Names = Names {
    young: ["PSYoungGen::_eden_space", "PSYoungGen::_from_space", "PSYoungGen::_to_space"],
    old: "PSOldGen::_object_space",
    bounds: ["MutableSpace::_bottom", "MutableSpace::_top", "MutableSpace::_end"],
};

pub const PARALLEL_BITMAP: &str = "_ZN17PSParallelCompact12_mark_bitmapE";

#[derive(Clone)]
pub struct Generational {
    vm: Arc<Vm>,
    family: Family,
    names: &'static Names,
    young: Address,
    old: Address,
    alignment: u64,
    card_shift: u32,
    start_table: Arc<OnceLock<Option<(StartArray, Address)>>>,
}

impl Generational {
    pub fn open(vm: &Arc<Vm>, family: Family, heap: Address, alignment: u64) -> Result<Self> {
        let (names, young, old) = if family == Family::Serial {
            (&SERIAL, vm.pointer(heap, "SerialHeap::_young_gen")?, vm.pointer(heap, "SerialHeap::_old_gen")?)
        } else {
            let young = vm.static_pointer("ParallelScavengeHeap::_young_gen")?;
            (&PARALLEL, young, vm.static_pointer("ParallelScavengeHeap::_old_gen")?)
        };
        Ok(Self {
            vm: vm.clone(),
            family,
            names,
            young,
            old,
            alignment,
            card_shift: cards::card_shift(vm),
            start_table: Arc::default(),
        })
    }

    /// The structures of eden, the two survivor spaces and the old space.
    fn spaces(&self) -> Result<Vec<Address>> {
        let mut fields = Vec::new();
        for field in self.names.young {
            fields.push(self.young + self.vm.offset(field)?);
        }
        fields.push(self.old + self.vm.offset(self.names.old)?);
        Ok(self.vm.memory().words_at(&fields)?.into_iter().map(Address).collect())
    }

    /// The table's form, and the address of its entry for the card at address zero.
    fn find_start_table(&self, old: &Area) -> Result<(StartArray, Address)> {
        let (vm, memory, first_card) = (&self.vm, self.vm.memory(), old.range.start.0 >> self.card_shift);
        if self.family == Family::Serial {
            let table = vm.pointer(self.old, "TenuredGeneration::_bts")?;
            let unbiased = || Ok(vm.pointer(table, "BlockOffsetSharedArray::_offset_array")? - first_card);
            let base =
                vm.pointer(table, "SerialBlockOffsetTable::_offset_base").or_else(|_| -> Result<_> { unbiased() });
            return Ok((StartArray::BlockOffsets, base?));
        }
        // Parallel's is not exported. It lies just before the old space, and its two pointers must agree.
        let space = self.old + vm.offset(self.names.old)?;
        let (first, base) = match vm.release.start_array {
            StartArray::LastInCard => (memory.pointer(space - 2 * WORD)?, memory.pointer(space - WORD)?),
            StartArray::BlockOffsets => {
                let table = memory.pointer(space - WORD)?;
                (
                    vm.pointer(memory.pointer(table)?, "PSVirtualSpace::_reserved_low_addr")?,
                    memory.pointer(table + WORD)?,
                )
            }
        };
        if base + first_card != first {
            return Err(damaged(space, "the table of object starts is not where it was expected"));
        }
        Ok((vm.release.start_array, base))
    }
}

impl Collector for Generational {
    fn over(&self, vm: &Arc<Vm>) -> Box<dyn Collector> {
        Box::new(Self { vm: vm.clone(), ..self.clone() })
    }

    fn areas(&self) -> Result<Vec<Area>> {
        let [bottom, top, end] = self.names.bounds.map(|field| self.vm.offset(field));
        let (offsets, spaces) = ([bottom?, top?, end?], self.spaces()?);
        let width = (offsets[0].max(offsets[1]).max(offsets[2]) + WORD) as usize;
        let bytes = gather(self.vm.memory(), spaces.iter().copied(), width)?;
        let bounds: Vec<_> = bytes.chunks_exact(width).map(|space| offsets.map(|at| pointer_in(space, at))).collect();
        // They are numbered by address, as `jstat` does, because their parts change with each collection.
        let survivors = if bounds[1] < bounds[2] { ["survivor0", "survivor1"] } else { ["survivor1", "survivor0"] };
        let parts =
            [("eden", Usage::Eden), (survivors[0], Usage::Survivor), (survivors[1], Usage::Spare), ("old", Usage::Old)];
        let mut areas = Vec::new();
        for (((name, usage), [bottom, top, end]), space) in parts.into_iter().zip(bounds).zip(spaces) {
            if bottom > top || top > end {
                return Err(damaged(space, format!("{name} runs from {bottom} to {end}, and is filled to {top}")));
            }
            areas.push(Area { name, usage, range: bottom..end, top, parsable: bottom });
        }
        areas.sort_by_key(|area| area.range.start);
        Ok(areas)
    }

    fn counts(&self, totals: Counts) -> Result<Counts> {
        // Where a generation counts for itself, the totals take a young and a full collection in one pause for one.
        let Ok(record) = self.vm.offset("Generation::_stat_record") else { return Ok(totals) };
        if self.family != Family::Serial {
            return Ok(totals);
        }
        let count = |generation| self.vm.int(generation + record, "Generation::StatRecord::invocations").map(u64::from);
        let (young, spaces) = (count(self.young)?, self.spaces()?);
        // Every young collection that runs swaps the survivor spaces.
        Ok(Counts {
            young,
            full: count(self.old)?,
            sweeps: None,
            declined: (spaces[1] < spaces[2]) != (young % 2 == 0),
        })
    }

    fn collection_set(&self) -> Result<CollectionSet> {
        let young = self.areas()?.into_iter().filter(|area| matches!(area.usage, Usage::Eden | Usage::Survivor));
        Ok(CollectionSet { ranges: young.map(|area| area.range).collect(), has_old: false })
    }

    fn full_marks(&self) -> Result<Option<Bitmap>> {
        if self.family == Family::Serial {
            return Ok(None);
        }
        // It starts with the range that it covers, and then comes the map of object starts.
        let starts = 2 + self.vm.release.bitmap_lead as usize;
        let words = self.vm.memory().words(self.vm.symbol(PARALLEL_BITMAP)?, starts + 1)?;
        Ok(Some(Bitmap { covers: Address(words[0]), shift: self.alignment.ilog2(), words: Address(words[starts]) }))
    }

    fn object_before(&self, area: &Area, address: Address) -> Option<Address> {
        /// How far back a run of cards with no object start in them is searched.
        const REACH: u64 = 4096;
        let (form, base) = (*self.start_table.get_or_init(|| self.find_start_table(area).ok()))?;
        let (memory, shift) = (self.vm.memory(), self.card_shift);
        if form == StartArray::BlockOffsets {
            return cards::block_start(memory, base, shift, address);
        }
        let (card, card_words) = (address.0 >> shift, (1 << shift) / WORD);
        let from = card.saturating_sub(REACH).max(area.range.start.0 >> shift);
        let entries = memory.bytes(base + from, (card - from + 1) as usize).ok()?;
        let starts = entries.iter().enumerate().filter(|&(_, &words)| u64::from(words) < card_words);
        let mut starts =
            starts.map(|(index, &words)| Address((from + index as u64) << shift) + u64::from(words) * WORD);
        starts.rfind(|&start| start <= address)
    }

    fn descriptors(&self) -> BTreeMap<String, Address> {
        [("youngGeneration".into(), self.young), ("oldGeneration".into(), self.old)].into()
    }
}
