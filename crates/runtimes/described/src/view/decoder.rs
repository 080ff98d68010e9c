//! Parses the cells of a described heap.

use rustc_hash::FxHashMap;
use tospace_heap::{BadCell, Cell, CellKind, Decoder, HeapError, Object, Slots, TypeId, WalkHints};
use tospace_target::{Address, Memory, PageCache};

use super::names::TypeNames;
use crate::description::{Elements, Objects, Scalar};
use crate::expression::{Context, Local};

/// The longest chain of forwarders that is followed.
pub(crate) const HOPS: usize = 8;
const NAME_BYTES: usize = 200;
const MEMO_BITS: u32 = 7;

/// Most cells are settled by their header alone, so the decoder remembers what each header that it has seen means.
pub(crate) struct Cells<'a> {
    parser: Parser<'a>,
    pages: PageCache<'a>,
    /// The bytes of a cell's first word that the `type` expression reads.
    header_bytes: usize,
    header_mask: u64,
    memo: [Option<(u64, Cell)>; 1 << MEMO_BITS],
}

struct Parser<'a> {
    objects: &'a Objects,
    names: &'a TypeNames,
    /// For a type whose name is read from the target: the id for each key.
    ids: FxHashMap<(usize, u64), Option<TypeId>>,
}

impl<'a> Cells<'a> {
    pub fn new(objects: &'a Objects, names: &'a TypeNames, memory: &'a dyn Memory) -> Self {
        let reach = objects.type_of.node.reach().max(objects.size.as_ref().map_or(0, |size| size.node.reach()));
        let header_bytes = reach.max(objects.forwarded.node.reach()).clamp(1, 8);
        Self {
            parser: Parser { objects, names, ids: FxHashMap::default() },
            pages: PageCache::new(memory),
            header_bytes,
            header_mask: u64::MAX >> (64 - 8 * header_bytes),
            memo: [None; 1 << MEMO_BITS],
        }
    }

    #[inline(never)]
    fn evaluate(&mut self, start: Address, head: &[u8], header: u64, place: usize) -> Result<Cell, BadCell> {
        let context = &mut Context::new(&mut self.pages);
        let cell = self.parser.cell(context, start + self.parser.objects.header_before, head)?;
        if context.reach <= self.header_bytes {
            self.memo[place] = Some((header, cell));
        }
        Ok(cell)
    }
}

impl Parser<'_> {
    fn cell<'c>(&mut self, context: &mut Context<'c, '_>, object: Address, head: &'c [u8]) -> Result<Cell, BadCell> {
        let objects = self.objects;
        let mut here = object;
        context.look_at(object, objects.header_before, head);
        // A forwarding word may have overwritten the header, so the copy speaks for a forwarder.
        for _ in 0..HOPS {
            let next = match objects.forwarded.attempt(context).ok_or(BadCell::Header)? {
                0 => here,
                _ => Address(objects.forwardee.attempt(context).ok_or(BadCell::Header)?),
            };
            if next == here {
                return match self.unforwarded(context)? {
                    Cell { size, kind: CellKind::Object(id) } if here != object => {
                        Ok(Cell { size, kind: CellKind::Forwarder(id) })
                    }
                    _ if here != object => Err(BadCell::Header),
                    cell => Ok(cell),
                };
            }
            here = next;
            context.reach = usize::MAX;
            context.look_at(here, objects.header_before, &[]);
        }
        Err(BadCell::Header)
    }

    fn unforwarded(&mut self, context: &mut Context<'_, '_>) -> Result<Cell, BadCell> {
        let objects = self.objects;
        objects.valid.attempt(context).filter(|&valid| valid != 0).ok_or(BadCell::Header)?;
        let id = objects.type_of.attempt(context).ok_or(BadCell::Header)?;
        let index = objects.kind_of(id).ok_or(BadCell::Header)?;
        let kind = &objects.kinds[index];
        context.set(Local::Type, id);

        let mut sizes = [&objects.size, &kind.size].into_iter().flatten().map(|size| size.attempt(context));
        let size = sizes.next().flatten().ok_or(BadCell::Size)?;
        let least = kind.fields.last().map_or(0, |field| field.offset + field.width + objects.header_before);
        if sizes.any(|other| other != Some(size)) || size < least.max(1) || size & (objects.alignment - 1) != 0 {
            return Err(BadCell::Size);
        } else if kind.filler {
            return Ok(Cell { size, kind: CellKind::Filler });
        } else if kind.fixed_name.is_some() {
            return Ok(Cell { size, kind: CellKind::Object(TypeId(index as u32)) });
        }
        let key = kind.key.attempt(context).ok_or(BadCell::Header)?;
        let named = || self.names.intern(index, kind.name.render(context, NAME_BYTES).ok()?.into());
        let id = self.ids.entry((index, key)).or_insert_with(named).ok_or(BadCell::Header)?;
        Ok(Cell { size, kind: CellKind::Object(id) })
    }
}

impl Objects {
    /// Gives `object`, `type` and `size` their values.
    #[inline]
    pub(crate) fn enter<'c>(&self, context: &mut Context<'c, '_>, object: &Object, head: &'c [u8]) {
        context.look_at(object.address, self.header_before, head);
        let id = self.type_of.attempt(context).unwrap_or_default();
        context.set(Local::Type, id);
        context.set(Local::Size, object.size);
    }

    /// Where the cell that `context` looks at leads, if it is a forwarder.
    pub(crate) fn forwarding(&self, context: &mut Context<'_, '_>) -> Option<Address> {
        self.forwarded.attempt(context).filter(|&forwarded| forwarded != 0)?;
        self.forwardee.attempt(context).map(Address)
    }

    /// The offset and number of an entered object's elements. They never reach past its cell.
    pub(crate) fn span(
        &self,
        context: &mut Context<'_, '_>,
        object: &Object,
        elements: &Elements,
    ) -> Option<(u64, u64)> {
        let offset = elements.offset.attempt(context)?;
        let room = object.size.checked_sub(self.header_before)?.checked_sub(offset)? / elements.width;
        Some((offset, elements.count.as_ref().map_or(Some(room), |count| count.attempt(context))?.min(room)))
    }
}

impl Elements {
    /// What an entered object's element holds. A slot that `when` rules out is a plain number.
    pub(crate) fn scalar_at(&self, context: &mut Context<'_, '_>, index: u64) -> Scalar {
        context.set(Local::Index, index);
        let ruled_out = self.when.as_ref().is_some_and(|when| when.attempt(context).is_none_or(|holds| holds == 0));
        if ruled_out { Scalar::Unsigned(self.width as u8) } else { self.scalar }
    }
}

impl Decoder for Cells<'_> {
    #[inline]
    fn cell(&mut self, start: Address, head: &[u8]) -> Result<Cell, BadCell> {
        let header = u64::from_le_bytes(*head.first_chunk().ok_or(BadCell::Header)?) & self.header_mask;
        let place = (header.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - MEMO_BITS)) as usize;
        match self.memo[place] {
            Some((known, cell)) if known == header => Ok(cell),
            _ => self.evaluate(start, head, header, place),
        }
    }

    fn forwardee(&mut self, start: Address, head: &[u8]) -> Option<Address> {
        let (objects, context) = (self.parser.objects, &mut Context::new(&mut self.pages));
        context.look_at(start + objects.header_before, objects.header_before, head);
        objects.forwarding(context)
    }

    #[inline]
    fn slots(&mut self, object: &Object, head: &[u8], into: &mut Vec<Slots>) -> Result<(), HeapError> {
        let (objects, kind) = (self.parser.objects, self.parser.names.kind(object.type_id));
        into.extend_from_slice(&kind.slots);
        let Some(elements @ &Elements { scalar: Scalar::Slot(kind), width, .. }) = kind.elements.as_ref() else {
            return Ok(());
        };
        let context = &mut Context::new(&mut self.pages);
        objects.enter(context, object, head);
        let unplaced = || HeapError::Damaged {
            address: object.address,
            what: "the description's `elements` cannot be placed in this object".into(),
        };
        let (offset, count) = objects.span(context, object, elements).ok_or_else(unplaced)?;
        if elements.when.is_none() {
            into.push(Slots { offset, count, kind });
        } else {
            let held = (0..count).filter(|&index| elements.scalar_at(context, index) == elements.scalar);
            into.extend(held.map(|index| Slots { offset: offset + index * width, count: 1, kind }));
        }
        Ok(())
    }
}

impl WalkHints for Cells<'_> {}
