//! What a collection does with an object, read from the collector's own records.

use tospace_heap::{Fate, holding};
use tospace_protocol::Address;

use crate::collectors::bitmap::Bitmap;
use crate::collectors::generational::PARALLEL_BITMAP;
use crate::collectors::heap::Heap;
use crate::collectors::{Area, CollectionSet, Family, Usage};
use crate::layout::{MARKED, WORD, forwarding_pointer};
use crate::vm::releases::Sliding;
use crate::vm::uint_in;
use crate::{Result, damaged};

/// What can be told at this moment.
#[derive(Clone, Debug)]
pub enum Evidence {
    /// Every fate is this one.
    Same(Fate),
    /// A young collection's forwarding words. If `complete`, an object without one is dead.
    Copied { set: CollectionSet, complete: bool },
    /// The end of a young collection, for the objects that had no forwarding word when its copying was over.
    Evacuated(CollectionSet),
    /// A full collection's marks.
    Marked,
    /// A full collection's new addresses for the objects that it marked.
    Forwarded,
    /// G1's free regions, and the marks of its last concurrent cycle.
    Swept,
}

impl Evidence {
    pub fn fates(&self, heap: &Heap, addresses: &[Address]) -> Result<Vec<Fate>> {
        match self {
            Self::Same(fate) => Ok(vec![*fate; addresses.len()]),
            Self::Copied { set, complete } => copied(heap, addresses, set, *complete),
            Self::Evacuated(set) => evacuated(heap, addresses, set),
            Self::Marked => marked(heap, addresses),
            Self::Forwarded => {
                let fate = |(to, &from)| if to == from { Fate::Stays } else { Fate::WillMove(to) };
                Ok(destinations(heap, addresses)?.into_iter().zip(addresses).map(fate).collect())
            }
            Self::Swept => swept(heap, addresses),
        }
    }
}

/// Asks `answer` about the addresses that `matters` picks, and gives the others `otherwise`.
fn where_it_matters<T: Copy>(
    addresses: &[Address],
    matters: impl Fn(Address) -> bool,
    otherwise: T,
    answer: impl FnOnce(&[Address]) -> Result<Vec<T>>,
) -> Result<Vec<T>> {
    let picked: Vec<_> = addresses.iter().copied().filter(|&address| matters(address)).collect();
    let answers = if picked.is_empty() { Vec::new() } else { answer(&picked)? };
    let mut answers = picked.into_iter().zip(answers).peekable();
    Ok(addresses
        .iter()
        .map(|&address| answers.next_if(|(it, _)| *it == address).map_or(otherwise, |it| it.1))
        .collect())
}

fn copied(heap: &Heap, addresses: &[Address], set: &CollectionSet, complete: bool) -> Result<Vec<Fate>> {
    let (left, outside) = if complete { (Fate::Dead, Fate::Stays) } else { (Fate::Undecided, Fate::Undecided) };
    let fate = |address, mark| match heap.classes.layout.forwardee(address, mark) {
        Some(copy) if copy == address => Fate::Stays,
        Some(copy) => Fate::Moved(copy),
        None => left,
    };
    let by_marks = |addresses: &[Address]| {
        let marks = heap.vm.memory().words_at(addresses)?;
        Ok(addresses.iter().zip(marks).map(|(&address, mark)| fate(address, mark)).collect())
    };
    where_it_matters(addresses, |address| set.contains(address), outside, by_marks)
}

fn evacuated(heap: &Heap, addresses: &[Address], set: &CollectionSet) -> Result<Vec<Fate>> {
    if heap.family == Family::G1 {
        return where_it_matters(addresses, |address| !set.contains(address), Fate::Dead, |rest| swept(heap, rest));
    }
    // The pause may have come after the survivor spaces were swapped, so only the spaces that are empty now tell.
    // A failed promotion empties none: what it did not copy stays, for the full collection that follows to judge.
    match heap.collector.areas()?.iter().any(|area| area.usage == Usage::Eden && !area.used().is_empty()) {
        true => Ok(vec![Fate::Stays; addresses.len()]),
        false => swept(heap, addresses),
    }
}

fn area_of(areas: &[Area], address: Address) -> Option<&Area> {
    holding(areas, address, |area| &area.range)
}

fn marked(heap: &Heap, addresses: &[Address]) -> Result<Vec<Fate>> {
    let (memory, areas) = (heap.vm.memory(), heap.collector.areas_at(addresses)?);
    let is_mortal = |address| area_of(&areas, address).is_none_or(|area| area.usage != Usage::Immortal);
    let marks = where_it_matters(addresses, is_mortal, true, |addresses| match heap.collector.full_marks()? {
        Some(bitmap) => bitmap.marked(memory, addresses),
        None => Ok(memory.words_at(addresses)?.into_iter().map(|mark| mark & MARKED == MARKED).collect()),
    })?;
    Ok(marks.into_iter().map(|is_marked| if is_marked { Fate::Undecided } else { Fate::Dead }).collect())
}

fn swept(heap: &Heap, addresses: &[Address]) -> Result<Vec<Fate>> {
    let areas = heap.collector.areas_at(addresses)?;
    let is_judged = |address| area_of(&areas, address).is_some_and(|area| address < area.parsable);
    let marks = where_it_matters(addresses, is_judged, true, |addresses| match heap.collector.last_marks()? {
        Some(bitmap) => bitmap.marked(heap.vm.memory(), addresses),
        None => Ok(vec![true; addresses.len()]),
    })?;
    let is_used = |address| area_of(&areas, address).is_some_and(|area| address < area.top);
    let fate = |(&address, is_marked)| if is_marked && is_used(address) { Fate::Stays } else { Fate::Dead };
    Ok(addresses.iter().zip(marks).map(fate).collect())
}

fn destinations(heap: &Heap, addresses: &[Address]) -> Result<Vec<Address>> {
    let (vm, memory) = (&heap.vm, heap.vm.memory());
    let sliding = if heap.family == Family::Parallel { vm.release.parallel_sliding } else { vm.release.sliding };
    let by_marks = |decode: &dyn Fn(Address) -> Address| {
        let destination = |(&address, mark)| forwarding_pointer(mark).map_or(address, decode);
        Ok(addresses.iter().zip(memory.words_at(addresses)?).map(destination).collect())
    };
    match sliding {
        Sliding::Pointer => by_marks(&|pointer| pointer),
        Sliding::Distance => {
            let base = memory.pointer(vm.symbol("_ZN16FullGCForwarding10_heap_baseE")?)?;
            // The bits above these keep the class of a compact header.
            let bits = memory.u32(vm.symbol("_ZN16FullGCForwarding13_num_low_bitsE")?)?.clamp(1, 64);
            by_marks(&|word| base + ((word.0 & u64::MAX >> (64 - bits)) >> 2).wrapping_mul(WORD))
        }
        Sliding::Summary => by_summary(heap, addresses),
    }
}

/// Parallel's plan for each region gives where its first live byte goes. The rest follow, without gaps.
fn by_summary(heap: &Heap, addresses: &[Address]) -> Result<Vec<Address>> {
    const REGION: u64 = 512 << 10;
    const PLAN_SIZE: u64 = 40;
    /// The other bits of the live size count the regions that its objects go to.
    const SIZE_MASK: u64 = (1 << 27) - 1;
    let (vm, memory, alignment) = (&heap.vm, heap.vm.memory(), heap.classes.layout.alignment);
    let summary = vm.symbol("_ZN17PSParallelCompact13_summary_dataE")?;
    let (covers, plans) = (memory.pointer(summary)?, memory.pointer(summary + 3 * WORD)?);
    let starts = heap.collector.full_marks()?.filter(|bitmap| bitmap.covers == covers);
    let starts = starts.ok_or_else(|| damaged(summary, "the summary and the bitmap cover different heaps"))?;
    // A second bitmap marks the last unit of each object.
    let ends = Bitmap {
        words: memory.pointer(vm.symbol(PARALLEL_BITMAP)? + (4 + 2 * vm.release.bitmap_lead) * WORD)?,
        ..starts
    };

    let mut destinations = Vec::with_capacity(addresses.len());
    for group in addresses.chunk_by(|&one, &other| (one - covers) / REGION == (other - covers) / REGION) {
        let index = (group[0] - covers) / REGION;
        let (region, plan) = (covers + index * REGION, memory.bytes(plans + index * PLAN_SIZE, PLAN_SIZE as usize)?);
        let target = Address(uint_in(&plan, 0, 8));
        // The end of an object that began in an earlier region, and the objects that begin in this one.
        let (partial, live) = (uint_in(&plan, 24, 4) * WORD, (uint_in(&plan, 28, 4) & SIZE_MASK) * WORD);
        if partial + live == REGION {
            destinations.extend(group.iter().map(|&address| target + (address - region)));
            continue;
        }
        let range = region..group[group.len() - 1];
        let (starts, ends) = (starts.load(memory, range.clone())?, ends.load(memory, range)?);
        let (mut objects, mut next) = (starts.iter(region).peekable(), target + partial);
        for &address in group {
            while let Some(start) = objects.next_if(|&start| start < address) {
                next +=
                    ends.next(start).ok_or_else(|| damaged(start, "a marked object has no end"))? - start + alignment;
            }
            destinations.push(next);
        }
    }
    Ok(destinations)
}
