//! A heap on hand-built memory, for the tests of everything that reads one.
//!
//! A cell's first word is `size << 32 | tag << 8 | kind`, and pointers lead just past it. Every word of a `Node` is a
//! slot, in which an odd number is an immediate. A forwarder's second word leads to its copy.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use tospace_protocol::{Address, Completeness, Root};
use tospace_target::{FakeTarget, Memory};

use crate::walk::Entry;
use crate::*;

pub const NODE: TypeId = TypeId(0);
pub const BYTES: TypeId = TypeId(1);
/// A key, and then a value.
pub const EPHEMERON: TypeId = TypeId(2);
pub const UNDECODABLE: TypeId = TypeId(3);
const NAMES: [&str; 4] = ["shop.Node", "Bytes", "Ephemeron", "Undecodable"];
/// Marks a weak pointer, in a heap that `decodes_slots`.
pub const WEAK_TAG: u64 = 2;
const OBJECT: u64 = 0xa0;
const FORWARDER: u64 = 0xa2;
const FILLER: u64 = 0xa4;
const GARBAGE: u64 = 0xa6;

pub fn header(size: u64, kind: CellKind) -> u64 {
    size << 32
        | match kind {
            CellKind::Object(TypeId(tag)) => u64::from(tag) << 8 | OBJECT,
            CellKind::Forwarder(TypeId(tag)) => u64::from(tag) << 8 | FORWARDER,
            CellKind::Filler => FILLER,
            CellKind::Garbage => GARBAGE,
        }
}

#[derive(Default)]
pub struct Toy {
    pub memory: FakeTarget,
    pub spaces: Vec<Space>,
    pub extents: Vec<Extent>,
    pub roots: Vec<Root>,
    /// Slots on record, if those of the space `old` that lead into `young` must be.
    pub remembered: Option<BTreeSet<Address>>,
    pub decodes_slots: bool,
    /// Every cell made, in order.
    pub cells: Vec<Entry>,
}

impl Toy {
    /// Adds a space, with an empty extent in which later cells are made.
    pub fn space(&mut self, name: &str, bytes: u64, role: Role) -> Address {
        let start = self.spaces.last().map_or(Address(0x10_0000), |last| last.range.end + 0x1000);
        self.memory.map(start, bytes as usize);
        self.spaces.push(Space { name: name.into(), range: start..start + bytes, top: start, used: 0, role });
        if role != Role::Vacated {
            self.extents.push(Extent { range: start..start, role, parse: Parse::Whole });
        }
        start
    }

    /// Makes a cell, and gives its object's address.
    pub fn cell(&mut self, kind: CellKind, words: &[u64]) -> Address {
        let extent = self.extents.last_mut().unwrap();
        let (start, size) = (extent.range.end, 8 + 8 * words.len() as u64);
        extent.range.end += size;
        self.memory.write_words(start, &[&[header(size, kind)], words].concat());
        self.cells.push(Entry { start, size, kind });
        start + 8
    }

    pub fn node(&mut self, slots: &[Address]) -> Address {
        self.cell(CellKind::Object(NODE), &slots.iter().map(|slot| slot.0).collect::<Vec<_>>())
    }

    pub fn root(&mut self, name: &str, address: Address) {
        self.roots.push(Root { kind: "global".into(), name: name.into(), address, ..Root::default() });
    }

    /// A sound heap. Some of its cells are larger than a window, and some hold runs of words that look like cells.
    #[cfg(test)]
    pub fn random(random: &mut fastrand::Rng) -> Self {
        let (mut toy, mut objects) = (Self::default(), vec![Address::NULL]);
        for _ in 0..random.usize(1..4) {
            let end = toy.space("space", 64 << 10, Role::Settled) + random.u64(0..56 << 10);
            while toy.extents.last().unwrap().range.end < end {
                let length = if random.u8(..60) == 0 { random.usize(100..900) } else { random.usize(1..8) };
                let decoy = header(8 * random.u64(1..4), CellKind::Object(BYTES));
                match random.u8(..10) {
                    0 => drop(toy.cell(CellKind::Filler, &vec![decoy; length - 1])),
                    1 => drop(toy.cell(CellKind::Garbage, &vec![16; length])),
                    2..5 => objects.push(toy.cell(CellKind::Object(BYTES), &vec![decoy; length])),
                    _ => {
                        let slots: Vec<_> = (0..length).map(|_| objects[random.usize(..objects.len())]).collect();
                        objects.push(toy.node(&slots));
                    }
                }
            }
        }
        toy
    }
}

fn word(head: &[u8], index: usize) -> u64 {
    u64::from_le_bytes(head.as_chunks().0[index])
}

pub(crate) struct Parser;

impl Decoder for Parser {
    fn cell(&mut self, _: Address, head: &[u8]) -> Result<Cell, BadCell> {
        let header = word(head, 0);
        let tag = TypeId(header as u32 >> 8);
        let kind = match header & 0xff {
            OBJECT if tag <= UNDECODABLE => CellKind::Object(tag),
            FORWARDER if tag <= UNDECODABLE => CellKind::Forwarder(tag),
            FILLER => CellKind::Filler,
            GARBAGE => CellKind::Garbage,
            _ => return Err(BadCell::Header),
        };
        Ok(Cell { size: header >> 32, kind })
    }

    fn forwardee(&mut self, _: Address, head: &[u8]) -> Option<Address> {
        Some(Address(word(head, 1)))
    }

    fn slots(&mut self, object: &Object, _: &[u8], into: &mut Vec<Slots>) -> Result<(), HeapError> {
        match object.type_id {
            NODE => into.push(Slots::strong(0, object.size / 8 - 1)),
            EPHEMERON => into.extend([
                Slots { offset: 0, count: 1, kind: EdgeKind::Weak },
                Slots { offset: 8, count: 1, kind: EdgeKind::Ephemeron { first_key: -1, keys: 1 } },
            ]),
            UNDECODABLE => return Err(HeapError::Unsupported("its pointer map is gone".into())),
            _ => {}
        }
        Ok(())
    }

    fn edge(&mut self, word: u64, kind: EdgeKind) -> Option<(Address, EdgeKind)> {
        (word & 1 == 0).then_some((Address(word & !WEAK_TAG), if word & WEAK_TAG == 0 { kind } else { EdgeKind::Weak }))
    }
}

impl WalkHints for Parser {
    fn known_object(&self, start: Address, head: &[u8; KNOWN_HEAD]) -> Option<(TypeId, u64)> {
        let Ok(Cell { size, kind: CellKind::Object(type_id) }) = Parser.cell(start, head) else { return None };
        (size > 0 && size.is_multiple_of(8) && !start.0.is_multiple_of(37)).then_some((type_id, size))
    }

    fn has_fixed_slots(&mut self, type_id: TypeId) -> bool {
        type_id != NODE
    }
}

impl Types for Parser {
    fn name(&self, type_id: TypeId) -> Arc<str> {
        NAMES[type_id.0 as usize].into()
    }

    fn field_at(&self, _: &Object, offset: u64) -> Option<String> {
        Some(format!("[{}]", offset / 8))
    }
}

impl Remembered for &Toy {
    fn lacks(&self, holder: &Object, slot: Address, value: Address) -> bool {
        let is_in = |name: &str, address| self.spaces.iter().any(|it| *it.name == *name && it.range.contains(&address));
        is_in("old", holder.address) && is_in("young", value) && !self.remembered.as_ref().unwrap().contains(&slot)
    }
}

/// A `Bytes` of three words owns the range that the first two give, at the level that the third gives.
impl OffHeap for &Toy {
    fn may_own(&self, type_id: TypeId) -> bool {
        type_id == BYTES
    }

    fn claims(&self, object: &Object, _: &dyn MallocBlocks, into: &mut Vec<Claim>) -> Result<(), HeapError> {
        if object.size == 32 {
            let words = self.memory.words(object.address, 3)?;
            let level = [Level::Part, Level::Pool, Level::Allocation].get(words[2] as usize).copied();
            into.extend(level.map(|level| Claim::new("buffer", level, Address(words[0]), words[1])));
        }
        Ok(())
    }
}

impl HeapView for Toy {
    fn memory(&self) -> &dyn Memory {
        &self.memory
    }

    fn shape(&self) -> Shape {
        let pointers = Encoding { tag_mask: 1, ..Encoding::PLAIN };
        Shape {
            alignment: 8,
            header_before: 8,
            head_bytes: 16,
            pointers,
            decodes_slots: self.decodes_slots,
            foreign_pointers: false,
        }
    }

    fn spaces(&self) -> &[Space] {
        &self.spaces
    }

    fn extents(&self) -> Result<&[Extent], HeapError> {
        Ok(&self.extents)
    }

    fn decoder(&self) -> Box<dyn Scanner + '_> {
        Box::new(Parser)
    }

    fn types(&self) -> Arc<dyn Types> {
        Arc::new(Parser)
    }

    fn fields(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64), HeapError> {
        let total = object.size / 8 - 1;
        let field = |index| {
            let word = self.memory.pointer(object.address + 8 * index)?;
            let value = if object.type_id == NODE { Value::Pointer(Some(word)) } else { Value::Integer(word.0.into()) };
            Ok(Field {
                name: format!("[{index}]"),
                offset: 8 * index as i64,
                size: 8,
                value,
                type_name: None,
                text: None,
            })
        };
        Ok(((indices.start..indices.end.min(total)).map(field).collect::<Result<_, HeapError>>()?, total))
    }

    fn text(&self, object: &Object, _: usize) -> Result<Option<String>, HeapError> {
        Ok((object.type_id == BYTES).then(|| self.memory.c_string(object.address, 8)).transpose()?)
    }

    fn off_heap(&self) -> Option<Box<dyn OffHeap + '_>> {
        Some(Box::new(self))
    }

    fn roots(&self) -> Result<RootSet, HeapError> {
        Ok(RootSet { roots: self.roots.clone(), completeness: Completeness::COMPLETE })
    }

    fn remembered(&self) -> Result<Option<Box<dyn Remembered + '_>>, HeapError> {
        Ok(self.remembered.is_some().then(|| Box::new(self) as _))
    }

    fn descriptors(&self) -> BTreeMap<String, Address> {
        BTreeMap::new()
    }
}

/// Runs `test` on many sound heaps, the same ones each time.
#[cfg(test)]
pub fn random_heaps(mut test: impl FnMut(Toy, &mut fastrand::Rng)) {
    for seed in 0..60 {
        let mut random = fastrand::Rng::with_seed(seed);
        test(Toy::random(&mut random), &mut random);
    }
}
