//! Numbers objects from 0 in address order, at about one byte an object.

use std::ops::Range;

use tospace_protocol::Address;

use crate::Node;
use crate::column::Column;
use tospace_heap::HeapError;
use tospace_heap::{Run, Starts};

/// Runs fewer words apart than this share a zone, so that most heaps have one or two.
const ZONE_GAP: u64 = 1 << 16;

/// So many places share a hint.
const HINTED_PLACES: u64 = 1 << 15;
/// With more zones than this, as where a runtime scatters its pages, a hint is quicker than a search.
const FEW_ZONES: usize = 8;

/// A search costs more than a look at so many blocks.
const NEAR_BLOCKS: usize = 8;

/// Where the last look-up of an address ended.
#[derive(Default)]
pub(crate) struct Cursor {
    zone: usize,
    block: usize,
}

/// 32 places where a cell could start, beside the count of those that start before them: one cache miss a look-up.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Block {
    starts: u32,
    before: Node,
}

/// Blocks that cover places with no gap.
#[derive(Clone, Copy, Default)]
struct Zone {
    /// The first place that it covers.
    first: u64,
    first_block: usize,
    blocks: usize,
}

impl Zone {
    fn places(&self) -> Range<u64> {
        self.first..self.first + 32 * self.blocks as u64
    }

    /// The index of the block that covers a place.
    #[inline(always)]
    fn block_of(&self, place: u64) -> Option<usize> {
        let index = (place.wrapping_sub(self.first) / 32) as usize;
        (index < self.blocks).then(|| self.first_block + index)
    }
}

/// `hints` is a power of two.
#[inline]
fn hint_index(place: u64, hints: usize) -> usize {
    ((place / HINTED_PLACES).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize & hints.wrapping_sub(1)
}

fn hints(zones: &[Zone]) -> Vec<Zone> {
    if zones.len() <= FEW_ZONES {
        return Vec::new();
    }
    let places = |zone: &Zone| zone.places().step_by(HINTED_PLACES as usize).chain([zone.places().end - 1]);
    let length = (8 * zones.iter().flat_map(places).count()).next_power_of_two();
    let mut hints = vec![Zone::default(); length];
    zones.iter().for_each(|zone| places(zone).for_each(|place| hints[hint_index(place, length)] = *zone));
    hints
}

pub(crate) struct Numbering {
    shift: u32,
    header_before: u64,
    /// In address order. None is empty.
    zones: Vec<Zone>,
    /// Those of all zones, in one array so that it has large pages however small the zones are.
    blocks: Column<Block>,
    /// By a hash of a place, the zone that most likely covers it. Empty if zones are few.
    hints: Vec<Zone>,
    count: usize,
}

impl Numbering {
    /// There must be fewer starts than a [`Node`] can count.
    pub fn new(mut starts: Starts, alignment: u64, header_before: u64) -> Result<Self, HeapError> {
        starts.runs.retain(|run| !run.words.is_empty());
        let by_zone = || starts.runs.chunk_by(|one, next| next.first - one.end() < ZONE_GAP);
        let length = |runs: &[Run]| 2 * (runs[runs.len() - 1].end() - runs[0].first) as usize;
        let mut blocks = Column::<Block>::zeroed(by_zone().map(length).sum())?;
        let (mut zones, mut first_block, mut count) = (Vec::new(), 0, 0);
        for runs in by_zone() {
            for run in runs {
                let halves = bytemuck::cast_slice::<u64, u32>(&run.words);
                let places = &mut blocks[first_block + 2 * (run.first - runs[0].first) as usize..];
                places.iter_mut().zip(halves).for_each(|(block, &starts)| block.starts = starts);
            }
            zones.push(Zone { first: runs[0].first * 64, first_block, blocks: length(runs) });
            first_block += length(runs);
        }
        for block in blocks.iter_mut() {
            block.before = count;
            count += block.starts.count_ones();
        }
        let (shift, hints) = (alignment.trailing_zeros(), hints(&zones));
        Ok(Self { shift, header_before, zones, blocks, hints, count: count as usize })
    }

    pub fn len(&self) -> usize {
        self.count
    }

    /// How many objects lie below an address, and whether one lies at it.
    #[inline(always)]
    fn rank(&self, address: Address) -> (Node, bool) {
        let start = (address - self.header_before).0;
        let place = start >> self.shift;
        let hinted = self.hints.get(hint_index(place, self.hints.len())).and_then(|zone| zone.block_of(place));
        let block = match hinted {
            Some(index) => self.blocks[index],
            None => {
                let later = self.zones.partition_point(|zone| zone.first <= place);
                let Some(index) = self.zones[..later].last().and_then(|zone| zone.block_of(place)) else {
                    let next = self.zones.get(later).map(|zone| self.blocks[zone.first_block].before);
                    return (next.unwrap_or(self.count as Node), false);
                };
                self.blocks[index]
            }
        };
        let bit = 1 << (place % 32);
        let (below, here) = (block.before + (block.starts & (bit - 1)).count_ones(), block.starts & bit != 0);
        if place << self.shift == start { (below, here) } else { (below + Node::from(here), false) }
    }

    /// The object that has exactly this address.
    #[inline(always)]
    pub fn at(&self, address: Address) -> Option<Node> {
        let (below, here) = self.rank(address);
        here.then_some(below)
    }

    /// The last object whose cell starts at or before an address.
    pub fn at_or_before(&self, address: Address) -> Option<Node> {
        let (below, here) = self.rank(address + self.header_before);
        if here { Some(below) } else { below.checked_sub(1) }
    }

    pub fn address(&self, node: Node) -> Address {
        self.address_near(node, &mut Cursor::default())
    }

    /// It needs no search if `node` is a little after the last one that `cursor` was used for.
    #[inline]
    pub fn address_near(&self, node: Node, cursor: &mut Cursor) -> Address {
        let holds = |block: &Block| node.wrapping_sub(block.before) < block.starts.count_ones();
        match self.blocks[cursor.block..].iter().take(NEAR_BLOCKS).position(holds) {
            Some(steps) => cursor.block += steps,
            None => cursor.block = self.blocks.partition_point(|block| block.before <= node) - 1,
        }
        if cursor.block.wrapping_sub(self.zones[cursor.zone].first_block) >= self.zones[cursor.zone].blocks {
            cursor.zone = self.zones.partition_point(|zone| zone.first_block <= cursor.block) - 1;
        }
        let (zone, Block { starts, before }) = (&self.zones[cursor.zone], self.blocks[cursor.block]);
        let mut addresses = self.block_addresses(zone, cursor.block - zone.first_block, starts);
        addresses.nth((node - before) as usize).expect("a node of this graph")
    }

    /// Every object's address, by number.
    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.zones.iter().flat_map(move |zone| {
            let blocks = self.blocks[zone.first_block..][..zone.blocks].iter().enumerate();
            blocks.flat_map(move |(index, block)| self.block_addresses(zone, index, block.starts))
        })
    }

    fn block_addresses(&self, zone: &Zone, index: usize, starts: u32) -> impl Iterator<Item = Address> {
        let first = zone.first + index as u64 * 32;
        let left = std::iter::successors(Some(starts), |bits| Some(bits & bits.wrapping_sub(1)));
        let bits = left.take_while(|&bits| bits != 0).map(u32::trailing_zeros);
        bits.map(move |bit| Address((first + u64::from(bit)) << self.shift) + self.header_before)
    }
}
