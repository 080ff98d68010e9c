//! Parses the cells of a described heap.

use rustc_hash::FxHashMap;
use tospace_heap::{
    BadCell, Cell, CellKind, Decoder, EdgeKind, HeapError, KNOWN_HEAD, Object, Slots, TypeId, WalkHints,
};
use tospace_target::{Address, Memory, PageCache};

use super::names::TypeNames;
use super::slots::SlotFormat;
use crate::description::{Description, Elements, MOST, Objects, Scalar, Tag};
use crate::expression::{Context, Local};

/// The longest chain of forwarders that is followed.
pub(crate) const HOPS: usize = 8;
const NAME_BYTES: usize = 200;
const MEMO_BITS: u32 = 7;
/// Stray bytes often pass for a header that is shorter.
const TELLING_HEADER: usize = 2;

/// Most cells are settled by their header alone, so the decoder remembers what each header that it has seen means.
pub(crate) struct Cells<'a> {
    parser: Parser<'a>,
    pages: PageCache<'a>,
    format: SlotFormat<'a>,
    /// That of the pointers to the cell at hand.
    pub tag: Tag,
    /// The bytes of a cell's first word that the `type` expression reads.
    header_bytes: usize,
    header_mask: u64,
    memo: [Option<(u64, Tag, Cell)>; 1 << MEMO_BITS],
}

struct Parser<'a> {
    objects: &'a Objects,
    names: &'a TypeNames,
    /// For a type whose name is read from the target: the id for each key.
    ids: FxHashMap<(usize, u64), Option<TypeId>>,
}

impl<'a> Cells<'a> {
    pub fn new(
        description: &'a Description,
        names: &'a TypeNames,
        format: SlotFormat<'a>,
        memory: &'a dyn Memory,
    ) -> Self {
        let objects = &description.objects;
        let forwarded = Some(&objects.forwarded).filter(|_| !objects.by_tag);
        let deciding = [Some(&objects.type_of), objects.size.as_ref(), Some(&objects.slop), forwarded];
        let header_bytes = deciding.into_iter().flatten().map(|it| it.node.reach()).max().unwrap_or(0).min(8);
        Self {
            parser: Parser { objects, names, ids: FxHashMap::default() },
            pages: PageCache::new(memory),
            format,
            tag: Tag::SOLE,
            header_bytes,
            header_mask: u64::MAX.unbounded_shr(64 - 8 * header_bytes as u32),
            memo: [None; 1 << MEMO_BITS],
        }
    }

    /// The header in a cell's first word, and its place in the memo.
    #[inline]
    fn header(&self, word: [u8; 8]) -> (u64, usize) {
        let header = u64::from_le_bytes(word) & self.header_mask;
        let key = header.wrapping_add(self.tag.0.into());
        (header, (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - MEMO_BITS)) as usize)
    }

    #[inline]
    fn remembered(&self, (header, place): (u64, usize)) -> Option<Cell> {
        self.memo[place].filter(|&(known, tag, _)| known == header && tag == self.tag).map(|(.., cell)| cell)
    }

    #[inline(never)]
    fn evaluate(&mut self, start: Address, head: &[u8], (header, place): (u64, usize)) -> Result<Cell, BadCell> {
        let context = &mut self.format.context(&mut self.pages, self.tag);
        let cell = self.parser.cell(context, start + self.parser.objects.header_before, head)?;
        if context.reach <= self.header_bytes {
            self.memo[place] = Some((header, self.tag, cell));
        }
        Ok(cell)
    }

    #[inline]
    pub fn decode(&mut self, word: u64) -> Option<(Address, Tag)> {
        self.format.decode(word, &mut self.pages)
    }

    /// The pointers in an object's `external` slots.
    pub fn external(&mut self, object: &Object, head: &[u8]) -> Result<Vec<(Address, Tag)>, HeapError> {
        let Some(external) = &self.parser.names.kind(object.type_id).external else { return Ok(Vec::new()) };
        let context = &mut self.format.context(&mut self.pages, self.tag);
        self.parser.objects.enter(context, object, head);
        let count = external.slots.number(context)?;
        if count > MOST {
            return Err(external.slots.damaged(object.address, &format!("counts {count} slots, more than {MOST}")));
        }
        let first = if count == 0 { Address::NULL } else { external.at.address(context)? };
        let (width, mut found) = (u64::from(self.format.encoding.width), Vec::new());
        for slot in (0..count).map(|index| first + index * width) {
            let word = self.pages.uint(slot, width as usize)?;
            found.extend(self.decode(word));
        }
        Ok(found)
    }

    #[inline(never)]
    fn element_slots(
        &mut self,
        object: &Object,
        head: &[u8],
        elements: &Elements,
        kind: EdgeKind,
        into: &mut Vec<Slots>,
    ) -> Result<(), HeapError> {
        let (objects, context) = (self.parser.objects, &mut self.format.context(&mut self.pages, self.tag));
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
            into.extend(held.map(|index| Slots { offset: offset + index * elements.width, count: 1, kind }));
        }
        Ok(())
    }
}

impl Parser<'_> {
    fn cell<'c>(&mut self, context: &mut Context<'c, '_>, object: Address, head: &'c [u8]) -> Result<Cell, BadCell> {
        let objects = self.objects;
        let mut here = object;
        context.look_at(object, objects.header_before, head);
        if objects.slop.attempt(context).ok_or(BadCell::Header)? != 0 {
            return Ok(Cell { size: objects.alignment, kind: CellKind::Filler });
        } else if objects.by_tag {
            // Such a cell is parsed only between collections.
            return self.unforwarded(context);
        }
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
        let header = self.header(*head.first_chunk().ok_or(BadCell::Header)?);
        self.remembered(header).map_or_else(|| self.evaluate(start, head, header), Ok)
    }

    fn forwardee(&mut self, start: Address, head: &[u8]) -> Option<Address> {
        let (objects, context) = (self.parser.objects, &mut self.format.context(&mut self.pages, self.tag));
        context.look_at(start + objects.header_before, objects.header_before, head);
        objects.forwarding(context)
    }

    #[inline]
    fn slots(&mut self, object: &Object, head: &[u8], into: &mut Vec<Slots>) -> Result<(), HeapError> {
        let kind = self.parser.names.kind(object.type_id);
        kind.slots.iter().for_each(|&run| into.push(run));
        match &kind.elements {
            Some(elements @ Elements { scalar: Scalar::Slot(kind), .. }) => {
                self.element_slots(object, head, elements, *kind, into)
            }
            _ => Ok(()),
        }
    }

    #[inline]
    fn edge(&mut self, word: u64, kind: EdgeKind) -> Option<(Address, EdgeKind)> {
        Some((self.decode(word)?.0, kind))
    }

    #[inline]
    fn implicit_references(&mut self, object: &Object, head: &[u8], into: &mut Vec<Address>) -> Result<(), HeapError> {
        if self.parser.objects.has_external {
            into.extend(self.external(object, head)?.into_iter().map(|(address, _)| address));
        }
        Ok(())
    }
}

impl WalkHints for Cells<'_> {
    #[inline]
    fn known_object(&self, _: Address, head: &[u8; KNOWN_HEAD]) -> Option<(TypeId, u64)> {
        match self.remembered(self.header(*head.first_chunk()?))? {
            Cell { size, kind: CellKind::Object(id) } if size >> 56 == 0 && self.header_bytes >= TELLING_HEADER => {
                Some((id, size))
            }
            _ => None,
        }
    }

    fn has_fixed_slots(&mut self, type_id: TypeId) -> bool {
        !matches!(self.parser.names.kind(type_id).elements, Some(Elements { scalar: Scalar::Slot(_), .. }))
    }
}
