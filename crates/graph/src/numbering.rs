//! Numbers objects from 0 in address order, at about one byte an object.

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

struct Zone {
    /// The first place that it covers.
    first: u64,
    blocks: Column<Block>,
}

impl Zone {
    fn places(&self) -> std::ops::Range<u64> {
        self.first..self.first + 32 * self.blocks.len() as u64
    }
}

/// `hints` is a power of two.
#[inline]
fn hint_index(place: u64, hints: usize) -> usize {
    ((place / HINTED_PLACES).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize & hints.wrapping_sub(1)
}

fn hints(zones: &[Zone]) -> Vec<u32> {
    if zones.len() <= FEW_ZONES {
        return Vec::new();
    }
    let places = |zone: &Zone| zone.places().step_by(HINTED_PLACES as usize).chain([zone.places().end - 1]);
    let length = (8 * zones.iter().flat_map(places).count()).next_power_of_two();
    let mut hints = vec![0; length];
    (0..).zip(zones).for_each(|(index, zone)| places(zone).for_each(|place| hints[hint_index(place, length)] = index));
    hints
}

pub(crate) struct Numbering {
    shift: u32,
    header_before: u64,
    /// In address order. None is empty.
    zones: Vec<Zone>,
    /// By a hash of a place, the index of the zone that most likely covers it. Empty if zones are few.
    hints: Vec<u32>,
    count: usize,
}

impl Numbering {
    /// There must be fewer starts than a [`Node`] can count.
    pub fn new(mut starts: Starts, alignment: u64, header_before: u64) -> Result<Self, HeapError> {
        let mut count = 0;
        let zone = |runs: &[Run]| {
            let first = runs[0].first;
            let mut blocks = Column::<Block>::zeroed(2 * (runs[runs.len() - 1].end() - first) as usize)?;
            for run in runs {
                let halves = bytemuck::cast_slice::<u64, u32>(&run.words);
                let places = &mut blocks[2 * (run.first - first) as usize..];
                places.iter_mut().zip(halves).for_each(|(block, &starts)| block.starts = starts);
            }
            for block in blocks.iter_mut() {
                block.before = count;
                count += block.starts.count_ones();
            }
            Ok(Zone { first: first * 64, blocks })
        };
        starts.runs.retain(|run| !run.words.is_empty());
        let zones = starts.runs.chunk_by(|one, next| next.first - one.end() < ZONE_GAP);
        let zones = zones.map(zone).collect::<Result<Vec<_>, HeapError>>()?;
        Ok(Self {
            shift: alignment.trailing_zeros(),
            header_before,
            hints: hints(&zones),
            zones,
            count: count as usize,
        })
    }

    pub fn len(&self) -> usize {
        self.count
    }

    /// How many objects lie below an address, and whether one lies at it.
    #[inline(always)]
    fn rank(&self, address: Address) -> (Node, bool) {
        let start = (address - self.header_before).0;
        let place = start >> self.shift;
        let hinted = self.hints.get(hint_index(place, self.hints.len())).map(|&index| &self.zones[index as usize]);
        let search = || self.zones[..self.zones.partition_point(|zone| zone.first <= place)].last();
        let Some(zone) = hinted.filter(|zone| zone.places().contains(&place)).or_else(search) else {
            return (0, false);
        };
        let Some(block) = zone.blocks.get(((place - zone.first) / 32) as usize) else {
            return (zone.blocks.last().map_or(0, |last| last.before + last.starts.count_ones()), false);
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
        let blocks = &self.zones[cursor.zone].blocks[cursor.block..];
        let holds = |block: &Block| node.wrapping_sub(block.before) < block.starts.count_ones();
        match blocks.iter().take(NEAR_BLOCKS).position(holds) {
            Some(steps) => cursor.block += steps,
            None => {
                cursor.zone = self.zones.partition_point(|zone| zone.blocks[0].before <= node) - 1;
                cursor.block = self.zones[cursor.zone].blocks.partition_point(|block| block.before <= node) - 1;
            }
        }
        let zone = &self.zones[cursor.zone];
        let Block { starts, before } = zone.blocks[cursor.block];
        self.block_addresses(zone, cursor.block, starts).nth((node - before) as usize).expect("a node of this graph")
    }

    /// Every object's address, by number.
    pub fn addresses(&self) -> impl Iterator<Item = Address> {
        self.zones.iter().flat_map(move |zone| {
            let blocks = zone.blocks.iter().enumerate();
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
