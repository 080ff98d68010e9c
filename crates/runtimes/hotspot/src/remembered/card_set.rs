//! G1's set of the cards that point into a region.
//!
//! None of it is exported. Each structure is found by a pointer back to its owner, and refused if that is not there.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_protocol::Address;
use tospace_target::Memory;

use crate::collectors::g1::not_found;
use crate::collectors::heap::Heap;
use crate::layout::WORD;
use crate::vm::releases::{CardSets, CardTables};
use crate::vm::uint_in;
use crate::{Result, damaged};

/// No structure that is searched has so many words.
const SEARCHED: usize = 128;
const FULL: u64 = u64::MAX;

/// Where the set of a `G1HeapRegion` is.
pub fn of_region(heap: &Heap, region: Address) -> Result<Address> {
    let (vm, lost) = (&heap.vm, || not_found("card sets"));
    if !vm.is_known() {
        return Err(lost());
    }
    // The region's number lies between this pointer and its type.
    let own = vm.memory().pointer(region + (vm.offset("G1HeapRegion::_type")? - 4) / WORD * WORD - WORD)?;
    let words = searched(vm.memory(), own);
    let back = words.iter().position(|&word| word == region.0).filter(|&index| index > 0).ok_or_else(lost)?;
    let owner = match vm.release.g1_card_sets {
        CardSets::Tables(tables) => {
            let start = back.checked_sub(tables.region).filter(|&start| words[start] == heap.address.0);
            return start.map(|start| own + start as u64 * WORD).ok_or_else(lost);
        }
        CardSets::OfRegion => own,
        CardSets::OfGroup => Address(words[back - 1]),
    };
    // After its table of methods, a set has its allocator and its configuration. The allocator lies just before the
    // set, and has that configuration after its own table of methods.
    let words = searched(vm.memory(), owner);
    let places = (0..).map(|index| owner + index * WORD).zip(words.windows(6));
    let mut sets = places.filter(|(allocator, words)| (words[4], words[5]) == (allocator.0, words[1]));
    sets.next().map(|(allocator, _)| allocator + 4 * WORD).ok_or_else(lost)
}

fn searched(memory: &dyn Memory, start: Address) -> Vec<u64> {
    tospace_target::words_in(&memory.bytes_up_to(start, SEARCHED * WORD as usize)).collect()
}

/// Cards by their number from the start of the heap.
pub struct CardSet {
    heap: Address,
    shift: u32,
    /// 64 cards in an entry.
    bits: FxHashMap<u64, u64>,
    /// Runs that are in the set as a whole, in order.
    whole: Vec<Range<Address>>,
}

impl CardSet {
    pub fn read(heap: &Heap, address: Address, shift: u32) -> Result<Self> {
        let mut set = Self { heap: heap.reserved.start, shift, bits: FxHashMap::default(), whole: Vec::new() };
        let cards = (heap.reserved.end - heap.reserved.start) >> shift;
        let mut reader = Reader { memory: heap.vm.memory(), cards, seen: FxHashSet::default(), set: &mut set };
        match heap.vm.release.g1_card_sets {
            CardSets::Tables(tables) => reader.tables(heap, address, tables)?,
            CardSets::OfRegion | CardSets::OfGroup => reader.containers(address)?,
        }
        set.whole.sort_unstable_by_key(|run| run.start);
        Ok(set)
    }

    pub fn has(&self, address: Address) -> bool {
        let card = (address - self.heap) >> self.shift;
        self.bits.get(&(card / 64)).is_some_and(|bits| bits >> (card % 64) & 1 != 0)
            || tospace_heap::holding(&self.whole, address, |run| run).is_some()
    }
}

/// The sizes in JDK 21's and 25's set, whose hash table has a container for each span of the heap.
#[derive(Clone, Copy)]
struct Sizes {
    inline_bits: u64,
    /// The cards in a span.
    span: u64,
    /// The cards in each part of a span that has been split.
    part: u64,
}

struct Reader<'a> {
    memory: &'a dyn Memory,
    /// How many the heap has.
    cards: u64,
    /// The nodes of lists, which damage may have closed into a ring.
    seen: FxHashSet<Address>,
    set: &'a mut CardSet,
}

impl Reader<'_> {
    fn add(&mut self, card: u64) {
        *self.set.bits.entry(card / 64).or_default() |= 1 << (card % 64);
    }

    fn add_whole(&mut self, first: u64, count: u64) {
        let start = self.set.heap + (first << self.set.shift);
        self.set.whole.push(start..start + (count << self.set.shift));
    }

    fn add_array(&mut self, first: u64, cards: &[u8]) {
        cards.chunks_exact(2).for_each(|card| self.add(first + uint_in(card, 0, 2)));
    }

    fn set_bits(&self, map: Address, count: u64) -> Result<impl Iterator<Item = u64> + use<>> {
        let words = self.memory.words(map, count.div_ceil(64) as usize)?;
        Ok((0..count).filter(move |bit| words[(bit / 64) as usize] >> (bit % 64) & 1 != 0))
    }

    fn add_bitmap(&mut self, first: u64, map: Address, count: u64) -> Result<()> {
        self.set_bits(map, count)?.for_each(|bit| self.add(first + bit));
        Ok(())
    }

    fn within(&self, holder: Address, number: u64, limit: u64) -> Result<u64> {
        (number <= limit).then_some(number).ok_or_else(|| damaged(holder, "a card set reaches past the heap"))
    }

    /// The words of a list's node, if there is one.
    fn node<const N: usize>(&mut self, node: Address) -> Result<Option<[u64; N]>> {
        if node.is_null() {
            return Ok(None);
        }
        if !self.seen.insert(node) || self.seen.len() as u64 > self.cards {
            return Err(damaged(node, "a list in a card set has no end"));
        }
        Ok(self.memory.words(node, N)?.try_into().ok())
    }

    /// Up to JDK 17: a bit for each region that is in the set as a whole, a list of bitmaps, and a table of short arrays.
    fn tables(&mut self, heap: &Heap, address: Address, at: CardTables) -> Result<()> {
        let (vm, words) = (&heap.vm, self.memory.words(address, at.sparse + 1)?);
        let span = (u64::from(vm.static_int("HeapRegion::GrainBytes")?) >> self.set.shift).clamp(1, self.cards);
        let regions = self.cards / span;
        let lead = vm.release.bitmap_lead as usize;
        for region in self.set_bits(Address(words[3 + lead]), self.within(address, words[4 + lead], regions)?)? {
            self.add_whole(region * span, span);
        }
        let mut next = Address(words[at.bitmaps.0]);
        while let Some([region]) = self.node(next)? {
            let first = (vm.pointer(Address(region), "G1HeapRegion::_bottom")? - self.set.heap) >> self.set.shift;
            self.add_bitmap(first, self.memory.pointer(next + (1 + lead as u64) * WORD)?, span)?;
            next = self.memory.pointer(next + at.bitmaps.1 * WORD)?;
        }
        let table = self.memory.words(Address(words[at.sparse]) + at.entries as u64 * WORD, 3)?;
        let (entries, used) = (Address(table[0]), self.within(address, table[2] & 0xffff_ffff, regions)? as usize);
        let room = vm.long_flag("G1RSetSparseRegionEntries").unwrap_or(0).min(span);
        if at.has_wide_cards {
            // An entry has its region and a link, and then a multiple of four cards.
            let size = 8 + 4 * (room as usize & !3).max(4);
            for entry in self.memory.bytes(entries, used * size)?.chunks_exact(size) {
                let cards = entry[8..].chunks_exact(4).map(|card| uint_in(card, 0, 4)).take_while(|&card| card < span);
                cards.for_each(|card| self.add(uint_in(entry, 0, 4) * span + card));
            }
            return Ok(());
        }
        // An entry has its region, a link and a count, and then an even number of cards.
        let room = room.next_multiple_of(2);
        let size = 12 + 2 * room as usize;
        for entry in self.memory.bytes(entries, used * size)?.chunks_exact(size) {
            let count = uint_in(entry, 8, 4).min(room) as usize;
            self.add_array(uint_in(entry, 0, 4) * span, &entry[12..][..2 * count]);
        }
        Ok(())
    }

    fn containers(&mut self, address: Address) -> Result<()> {
        let set = self.memory.words(address, 3)?;
        let configuration = self.memory.bytes(Address(set[1]), 24)?;
        let [inline_bits, span, part] = [0, 12, 20].map(|offset| uint_in(&configuration, offset, 4));
        let outer = self.memory.words(Address(set[2]), 5)?;
        let table = self.memory.words(Address(outer[4]), 3)?;
        let has_sizes = span.is_power_of_two() && part.is_power_of_two() && part <= span && span <= 1 << 16;
        if outer[1] != set[0] || !has_sizes || inline_bits > 16 || table[1] > 24 || table[2] != 1 << table[1] {
            return Err(not_found("card sets"));
        }
        for bucket in self.memory.words(Address(table[0]), table[2] as usize)? {
            // The low bits of a bucket are its lock.
            let mut next = Address(bucket & !3);
            while let Some([after, index, container]) = self.node(next)? {
                let first = self.within(next, (index & 0xffff_ffff) * span, self.cards)?;
                self.container(container, first, None, Sizes { inline_bits, span, part })?;
                next = Address(after);
            }
        }
        Ok(())
    }

    /// The low bits of a container tell its form. One that is not inline starts with two words of counts.
    /// `part` is its index, if it is one part of a split span. Only a bitmap counts from the start of its part.
    fn container(&mut self, container: u64, span_start: u64, part: Option<u64>, sizes: Sizes) -> Result<()> {
        let (first, count) = part.map_or((span_start, sizes.span), |part| (span_start + part * sizes.part, sizes.part));
        let (header, contents) = (Address(container & !3), Address(container & !3) + 2 * WORD);
        match container & 3 {
            _ if container == FULL => self.add_whole(first, count),
            0 => {
                for index in 0..container >> 2 & 7 {
                    let card = container.checked_shr((5 + index * sizes.inline_bits) as u32).unwrap_or(0);
                    self.add(span_start + card % (1 << sizes.inline_bits));
                }
            }
            1 => {
                // The top bit of the count is a lock.
                let length = u64::from(self.memory.u32(header + 12)? & u32::MAX >> 1);
                let cards = self.memory.bytes(contents, 2 * self.within(header, length, sizes.span)? as usize)?;
                self.add_array(span_start, &cards);
            }
            2 => self.add_bitmap(first, contents, count)?,
            _ if part.is_some() => return Err(damaged(header, "a part of a card set is split again")),
            _ => {
                for (part, container) in (0..).zip(self.memory.words(contents, (sizes.span / sizes.part) as usize)?) {
                    self.container(container, span_start, Some(part), sizes)?;
                }
            }
        }
        Ok(())
    }
}
