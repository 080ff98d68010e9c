//! Parses cells by their maps.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::{
    BadCell, Cell, CellKind, Decoder, EdgeKind, HeapError, KNOWN_HEAD, Object, Slots, TypeId, WalkHints,
};
use tospace_target::{Address, Memory};

use super::View;
use super::naming::discriminator;
use crate::heap::page_of;
use crate::interpreter::Interpreter;
use crate::layout::{Kind, MapBits, Rule, Size};
use crate::objects::{ELEMENTS, pointer};

/// Entries in each cache of the walker's inner loop.
const CACHED: usize = 1024;
/// An `EphemeronHashTable`'s pairs follow its three counts.
const EPHEMERONS: u64 = ELEMENTS + 24;

/// Set in a weak pointer.
const WEAK_BIT: u64 = 2;

/// What a map says of its objects.
pub struct MapInfo {
    kind: Kind,
    bits: MapBits,
    pub rule: Arc<Rule>,
    discriminator: Option<u64>,
}

/// A map whose objects have a rule for their size.
#[derive(Clone, Copy, Default)]
struct KnownMap {
    map: u64,
    size: Size,
    /// 0 if `type_id` is the type of all.
    discriminator: u8,
    has_handle: bool,
    type_id: TypeId,
}

#[derive(Clone, Copy, Default)]
struct KnownType {
    map: u64,
    discriminant: u64,
    type_id: TypeId,
}

#[inline(always)]
fn place(word: u64) -> usize {
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 54) as usize % CACHED
}

#[inline(always)]
fn word(head: &[u8], offset: usize) -> u64 {
    head.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |word| u64::from_le_bytes(*word))
}

pub struct V8Decoder<'v> {
    view: &'v View,
    interpreter: Option<Interpreter<'v>>,
    /// `None` for a word that is no map.
    maps: FxHashMap<u64, Option<Arc<MapInfo>>>,
    known_maps: Box<[KnownMap; CACHED]>,
    known_types: Box<[KnownType; CACHED]>,
    /// The last page asked about that is known to be swept.
    swept: Address,
}

impl<'v> V8Decoder<'v> {
    pub fn new(view: &'v View) -> Self {
        // No word of a map is 2.
        let known_maps = Box::new([KnownMap { map: 2, ..KnownMap::default() }; CACHED]);
        let known_types = Box::new([KnownType::default(); CACHED]);
        Self { view, interpreter: None, maps: FxHashMap::default(), known_maps, known_types, swept: Address::NULL }
    }

    fn interpreter(&mut self) -> &mut Interpreter<'v> {
        self.interpreter.get_or_insert_with(|| Interpreter::new(&self.view.layout.binary.image, &*self.view.snapshot))
    }

    #[inline]
    pub fn map(&mut self, map: u64) -> Option<&Arc<MapInfo>> {
        if !self.maps.contains_key(&map) {
            let info = self.read_map(map).map(Arc::new);
            // Stray words of a damaged heap must not fill the memory.
            if info.is_none() && self.maps.len() > 1 << 20 {
                return None;
            }
            self.maps.insert(map, info);
        }
        self.maps[&map].as_ref()
    }

    #[cold]
    fn read_map(&mut self, map: u64) -> Option<MapInfo> {
        let (view, objects) = (self.view, self.view.objects());
        let address = pointer(map).filter(|&address| map % 8 == 1 && view.pages.holds(address))?;
        let meta_map = objects.at(address).ok().filter(|it| it.kind() == Kind::Map)?.map;
        objects.at(meta_map).ok().filter(|it| it.kind() == Kind::Map)?;
        let bits = MapBits::new(view.snapshot.u64(address + 8).ok()?);
        let kind = view.layout.class(bits)?.kind;
        let rule = view.layout.rule(self.interpreter(), map, bits, kind);
        Some(MapInfo { kind, bits, rule, discriminator: discriminator(&objects, kind) })
    }

    #[inline(always)]
    fn known(&self, head: &[u8]) -> Option<(TypeId, u64)> {
        let map = word(head, 0);
        let known = &self.known_maps[place(map)];
        if known.map != map || map == 2 {
            return None;
        }
        let mut type_id = known.type_id;
        if known.discriminator != 0 {
            let discriminant = word(head, known.discriminator.into());
            let known = &self.known_types[place(map ^ discriminant << 7)];
            type_id = (known.map == map && known.discriminant == discriminant).then_some(known.type_id)?;
        }
        Some((type_id, known.size.of(head)))
    }

    /// The run of dead bytes from `start` on, if that is in an unswept page and unmarked.
    #[cold]
    fn unswept(&mut self, start: Address) -> Option<Cell> {
        let Some(marks) = self.view.pages.unswept.get(&page_of(start)) else {
            self.swept = page_of(start);
            return None;
        };
        let end = self.view.pages.extent_end(start)?;
        let size = marks.next_marked(start).map_or(end, |marked| marked.min(end)) - start;
        (size > 0).then_some(Cell { size, kind: CellKind::Garbage })
    }

    #[inline(never)]
    fn uncached(&mut self, start: Address, head: &[u8]) -> Result<Cell, BadCell> {
        let (view, map) = (self.view, word(head, 0));
        let info = self.map(map).ok_or(BadCell::Header)?.clone();
        let size = match info.rule.size {
            Some(size) => size.of(head),
            None => match view.layout.body(self.interpreter(), start, head, info.bits, info.kind) {
                Ok(body) => body.size,
                Err(HeapError::Unsupported(_)) => return Err(BadCell::Unsupported),
                Err(_) => return Err(BadCell::Size),
            },
        };
        if info.kind == Kind::Filler {
            return Ok(Cell { size, kind: CellKind::Filler });
        }
        // Each module is a type of its own.
        let is_unique = info.kind == Kind::EsModule;
        let discriminant =
            if is_unique { start.0 } else { info.discriminator.map_or(0, |offset| word(head, offset as usize)) };
        let type_id = view.type_of(start, map, discriminant).map_err(|_| BadCell::Header)?;
        if let Some(size) = info.rule.size.filter(|size| size.base > 0 && !is_unique) {
            self.known_maps[place(map)] = KnownMap {
                map,
                size,
                discriminator: info.discriminator.unwrap_or(0) as u8,
                has_handle: info.rule.dispatch_handle.is_some(),
                type_id,
            };
        }
        if info.discriminator.is_some() {
            self.known_types[place(map ^ discriminant << 7)] = KnownType { map, discriminant, type_id };
        }
        Ok(Cell { size, kind: CellKind::Object(type_id) })
    }

    /// The objects that machine code embeds, which are the operands of its `movabs` instructions that lead into the heap.
    /// Optimised code holds maps, contexts and JavaScript's objects weakly, and baseline code only what its bytecode holds.
    fn embedded(&self, code: &Object, into: &mut Vec<Slots>) -> Result<(), HeapError> {
        let bytes = self.view.snapshot.uncached().bytes(code.address, code.size as usize)?;
        for at in memchr::memchr2_iter(0x48, 0x49, &bytes)
            .filter(|&at| bytes.get(at + 1).is_some_and(|opcode| opcode & 0xf8 == 0xb8))
        {
            let operand = word(&bytes, at + 2);
            let target = pointer(operand).filter(|&target| operand % 8 == 1 && self.view.pages.holds(target));
            if let Some(kind) = target.and_then(|target| self.view.objects().at(target).ok()).map(|it| it.kind()) {
                let is_weak = kind.is_receiver()
                    || matches!(kind, Kind::Map | Kind::Context | Kind::NativeContext | Kind::PropertyCell);
                into.push(Slots {
                    offset: at as u64 + 2,
                    count: 1,
                    kind: if is_weak { EdgeKind::Weak } else { EdgeKind::Strong },
                });
            }
        }
        Ok(())
    }
}

impl Decoder for V8Decoder<'_> {
    #[inline]
    fn cell(&mut self, start: Address, head: &[u8]) -> Result<Cell, BadCell> {
        if page_of(start) != self.swept
            && let Some(dead) = self.unswept(start)
        {
            return Ok(dead);
        }
        match self.known(head) {
            Some((type_id, size)) => Ok(Cell { size, kind: CellKind::Object(type_id) }),
            None => self.uncached(start, head),
        }
    }

    /// A heap is not parsed during a collection, so no cell is a forwarder.
    fn forwardee(&mut self, _: Address, _: &[u8]) -> Option<Address> {
        None
    }

    fn slots(&mut self, object: &Object, head: &[u8], into: &mut Vec<Slots>) -> Result<(), HeapError> {
        into.push(Slots::strong(0, 1));
        let view = self.view;
        let info = self.map(word(head, 0)).ok_or(HeapError::NoObject(object.address))?;
        match (info.kind, &info.rule.slots) {
            (Kind::EphemeronHashTable, _) => into.extend((EPHEMERONS..object.size).step_by(16).flat_map(|offset| {
                let value = EdgeKind::Ephemeron { first_key: -1, keys: 1 };
                [Slots { offset, count: 1, kind: EdgeKind::Weak }, Slots { offset: offset + 8, count: 1, kind: value }]
            })),
            (Kind::InstructionStream, _) => {
                // It starts with its `Code`, and from Node 22 on with its relocation data.
                into.push(Slots::strong(8, if view.layout.binary.release.node > 20 { 2 } else { 1 }));
                self.embedded(object, into)?;
            }
            (_, Some(slots)) => into.extend(slots),
            (kind, None) => {
                let bits = info.bits;
                into.extend(&view.layout.body(self.interpreter(), object.address, head, bits, kind)?.slots);
            }
        }
        Ok(())
    }

    #[inline]
    fn edge(&mut self, word: u64, kind: EdgeKind) -> Option<(Address, EdgeKind)> {
        Some((pointer(word)?, if word & WEAK_BIT == 0 { kind } else { EdgeKind::Weak }))
    }

    /// From Node 24 on, a function has its code in the dispatch table.
    #[inline]
    fn implicit_references(&mut self, object: &Object, head: &[u8], into: &mut Vec<Address>) -> Result<(), HeapError> {
        let map = word(head, 0);
        let known = &self.known_maps[place(map)];
        if known.map == map && !known.has_handle {
            return Ok(());
        }
        if let Some(offset) = self.map(map).and_then(|info| info.rule.dispatch_handle) {
            into.extend(self.view.dispatched(object.address, word(head, offset as usize) as u32)?);
        }
        Ok(())
    }
}

impl WalkHints for V8Decoder<'_> {
    #[inline(always)]
    fn known_object(&self, start: Address, head: &[u8; KNOWN_HEAD]) -> Option<(TypeId, u64)> {
        if page_of(start) == self.swept { self.known(head) } else { None }
    }

    fn bits_to_decode(&self) -> u64 {
        WEAK_BIT
    }

    fn has_fixed_slots(&mut self, type_id: TypeId) -> bool {
        let it = self.view.catalogue.get(type_id);
        // Strings and arrays of doubles vary in size, and have no slot but their maps.
        it.kind != Kind::WasmObject && it.bits.instance_size() > 0
            || matches!(it.kind, Kind::String | Kind::FixedDoubleArray)
    }
}
