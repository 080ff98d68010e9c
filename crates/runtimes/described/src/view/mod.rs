//! A described heap in one snapshot.

pub mod decoder;
pub mod names;
mod remembered;
mod roots;
mod slots;
mod sparse;
mod traced;

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxBuildHasher;
use tospace_heap::{
    Encoding, Extent, Field, HeapError, HeapView, Object, Remembered, RootSet, Scanner, Shape, Space, Types, Value,
};
use tospace_protocol::Completeness;
use tospace_target::{Address, Memory, PageCache, Snapshot};

use self::decoder::Cells;
use self::names::TypeNames;
use self::slots::SlotFormat;
use self::traced::{Reached, ReachedCells};
use crate::areas::Areas;
use crate::description::{Description, Scalar, Tag};
use crate::expression::Context;
use crate::threads::Threads;

/// Decoders are given this much of each cell. They read the target for what lies further in.
const HEAD_BYTES: usize = 64;
/// A fingerprint takes in so many bytes at each end of so many spaces.
const SAMPLE_BYTES: u64 = 64 << 10;
const SAMPLED_SPACES: usize = 4;

pub(crate) struct View {
    pub description: Arc<Description>,
    pub threads: Threads,
    snapshot: Arc<Snapshot>,
    names: Arc<TypeNames>,
    pub areas: Arc<Areas>,
    /// Whether a thread is inside one of the collector's `busy` functions.
    pub busy: bool,
    pub pointers: Encoding,
    spaces: Vec<Space>,
    /// The extents, with each sparse space as one that is unknown.
    pub surveyed: Vec<Extent>,
    with_sparse: OnceLock<Vec<Extent>>,
    reached: OnceLock<Reached>,
    /// What every answer lacks, apart from what a trace does.
    pub completeness: Completeness,
}

impl View {
    pub fn new(
        description: Arc<Description>,
        threads: Threads,
        names: Arc<TypeNames>,
        areas: Arc<Areas>,
        busy: bool,
        snapshot: &Arc<Snapshot>,
    ) -> Result<Self, HeapError> {
        let threads = Threads { modules: threads.modules.over(snapshot), ..threads };
        let target = threads.modules.target().clone();
        let mut pages = PageCache::new(&*target);
        let context = &mut Context::new(&mut pages, &threads.blocks);
        let (spaces, extents) = areas.survey(&description, context, busy)?;
        let extents = tospace_heap::vet_extents(&*target, extents)?;
        let base = if spaces.is_empty() { 0 } else { description.pointers.base.number(context)? };
        let pointers = Encoding { base, ..description.pointers.encoding };
        Ok(Self {
            description,
            threads,
            snapshot: snapshot.clone(),
            names,
            areas,
            busy,
            pointers,
            spaces,
            surveyed: extents,
            with_sparse: OnceLock::new(),
            reached: OnceLock::new(),
            completeness: Completeness::COMPLETE,
        })
    }

    pub fn context<'c, 'm>(&'c self, pages: &'c mut PageCache<'m>) -> Context<'c, 'm> {
        Context::new(pages, &self.threads.blocks)
    }

    /// For expressions about an object.
    fn context_of<'c, 'm>(&'c self, pages: &'c mut PageCache<'m>, object: &Object) -> Context<'c, 'm> {
        let objects = &self.description.objects;
        let tag = self.reached().and_then(|reached| reached.tag_at(object.address - objects.header_before));
        let mut context = self.format().context(pages, tag.unwrap_or(Tag::SOLE));
        objects.enter(&mut context, object, &[]);
        context
    }

    fn format(&self) -> SlotFormat<'_> {
        SlotFormat { pointers: &self.description.pointers, encoding: self.pointers, blocks: &self.threads.blocks }
    }

    fn cells(&self) -> Cells<'_> {
        Cells::new(&self.description, &self.names, self.format(), self.memory())
    }

    fn is_sparse(&self) -> bool {
        self.areas.list.iter().any(|area| area.gaps.is_some())
    }

    /// For a heap that is traced.
    fn reached(&self) -> Option<&Reached> {
        if !self.description.objects.traced || self.reached.get().is_some() {
            return self.reached.get();
        }
        // Not under the cell's lock: a worker that waits for the trace may take up a task that asks again.
        let reached = Reached::trace(self);
        Some(self.reached.get_or_init(|| reached))
    }

    fn field(&self, pages: &mut PageCache<'_>, object: &Object, place: FieldLayout) -> Result<Field, HeapError> {
        let FieldLayout { name, offset, width, scalar } = place;
        let bits = pages.uint(object.address + offset, width as usize)?;
        let spare = 64 - 8 * width;
        let signed = (bits << spare) as i64 >> spare;
        let (value, type_name) = match scalar {
            Scalar::Unsigned(_) => (Value::Integer(bits.into()), scalar.name()),
            Scalar::Signed(_) => (Value::Integer(signed.into()), scalar.name()),
            Scalar::Float(4) => (Value::Float(f32::from_bits(bits as u32).into()), scalar.name()),
            Scalar::Float(_) => (Value::Float(f64::from_bits(bits)), scalar.name()),
            Scalar::Slot(_) => match self.description.pointers.integer {
                Some(integer) if bits & integer.tag_mask == integer.tag => {
                    (Value::Integer((signed >> integer.shift).into()), None)
                }
                _ => match self.format().decode(bits, pages) {
                    Some((address, _)) => (Value::Pointer(Some(address)), None),
                    None if bits == 0 || bits == self.pointers.tag => (Value::Pointer(None), None),
                    None => (Value::Integer(bits.into()), Some("immediate")),
                },
            },
        };
        Ok(Field { name, offset: offset as i64, size: width, value, type_name: type_name.map(Arc::from), text: None })
    }

    /// Where a cell's forwarding word leads, if that is into the heap. `head` may be empty.
    fn forwarding(&self, object: Address, head: &[u8]) -> Option<Address> {
        let (objects, mut pages) = (&self.description.objects, PageCache::new(self.memory()));
        let context = &mut self.context(&mut pages);
        context.look_at(object, objects.header_before, head);
        let to = objects.forwarding(context).filter(|_| head.is_empty() || context.reach <= head.len())?;
        let cell = to - objects.header_before;
        (self.areas.at(cell).is_some() && cell.0.is_multiple_of(objects.alignment)).then_some(to)
    }
}

/// A field or an element.
struct FieldLayout {
    name: String,
    offset: u64,
    width: u64,
    scalar: Scalar,
}

impl HeapView for View {
    fn memory(&self) -> &dyn Memory {
        self.snapshot.uncached()
    }

    fn shape(&self) -> Shape {
        Shape {
            alignment: self.description.objects.alignment,
            header_before: self.description.objects.header_before,
            head_bytes: HEAD_BYTES,
            pointers: self.pointers,
            decodes_slots: self.description.pointers.tags.is_some(),
            foreign_pointers: self.description.pointers.foreign,
        }
    }

    fn spaces(&self) -> &[Space] {
        &self.spaces
    }

    fn extents(&self) -> Result<&[Extent], HeapError> {
        if self.reached().is_some() || !self.is_sparse() {
            return Ok(&self.surveyed);
        } else if let Some(extents) = self.with_sparse.get() {
            return Ok(extents);
        }
        // As in `reached`, not under the cell's lock.
        let extents = sparse::extents(self)?;
        Ok(self.with_sparse.get_or_init(|| extents))
    }

    fn decoder(&self) -> Box<dyn Scanner + '_> {
        match self.reached() {
            Some(reached) => Box::new(ReachedCells { cells: self.cells(), reached, view: self }),
            None => Box::new(self.cells()),
        }
    }

    fn completeness(&self) -> Completeness {
        let traced = self.reached.get().map_or(Completeness::COMPLETE, |reached| reached.completeness.clone());
        traced.and(self.completeness.clone())
    }

    fn may_be_allocating(&self, cell: Address) -> bool {
        let objects = &self.description.objects;
        !objects.traced && (self.busy || self.threads.may_write_to(&(cell..cell + objects.header_before + 1)))
    }

    /// A word that lies in a space is taken for an address, since its low bits may as well be an offset.
    fn decode_pointer(&self, word: u64) -> Option<Address> {
        self.description.pointers.tags.as_ref().filter(|_| self.areas.at(Address(word)).is_none())?;
        let (address, _) = self.format().decode(word, &mut PageCache::new(self.memory()))?;
        self.areas.at(address).map(|_| address)
    }

    fn fingerprint(&self) -> Option<u64> {
        if self.description.collector.counter.is_some() {
            return None;
        }
        let mut hasher = FxBuildHasher.build_hasher();
        self.areas.filled().for_each(|area| area.used.hash(&mut hasher));
        for used in self.areas.filled().take(SAMPLED_SPACES).map(|area| &area.used) {
            let length = SAMPLE_BYTES.min(used.end - used.start);
            [used.start, used.end - length].map(|at| self.memory().bytes_up_to(at, length as usize)).hash(&mut hasher);
        }
        Some(hasher.finish())
    }

    fn notes(&self) -> Vec<String> {
        let note = "only objects that the roots reach are counted, as no other can be parsed";
        Vec::from_iter(self.description.objects.traced.then(|| note.into()))
    }

    fn forwarding_word(&self, word: u64) -> Option<Address> {
        self.forwarding(Address::NULL, &word.to_le_bytes())
    }

    fn stale_forwarding(&self, object: Address) -> Option<Address> {
        self.forwarding(object, &[])
    }

    fn types(&self) -> Arc<dyn Types> {
        self.names.clone()
    }

    fn fields(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64), HeapError> {
        let (objects, kind) = (&self.description.objects, self.names.kind(object.type_id));
        let mut pages = PageCache::new(self.memory());
        let context = &mut self.context_of(&mut pages, object);
        let span = kind.elements.as_ref().and_then(|elements| objects.span(context, object, elements));
        let ((first, count), named) = (span.unwrap_or_default(), kind.fields.len() as u64);
        let total = named + count;
        let read = |index: u64| {
            let place = match (index.checked_sub(named), &kind.elements) {
                (Some(index), Some(elements)) => FieldLayout {
                    name: format!("[{index}]"),
                    offset: first + index * elements.width,
                    width: elements.width,
                    scalar: elements.scalar_at(context, index),
                },
                _ => {
                    let field = &kind.fields[index as usize];
                    FieldLayout {
                        name: field.name.clone(),
                        offset: field.offset,
                        width: field.width,
                        scalar: field.scalar,
                    }
                }
            };
            self.field(context.pages, object, place)
        };
        Ok(((indices.start..indices.end.min(total)).map(read).collect::<Result<_, _>>()?, total))
    }

    fn text(&self, object: &Object, limit: usize) -> Result<Option<String>, HeapError> {
        let Some(text) = &self.names.kind(object.type_id).text else { return Ok(None) };
        let mut pages = PageCache::new(self.memory());
        text.render(&mut self.context_of(&mut pages, object), limit).map(Some)
    }

    fn roots(&self) -> Result<RootSet, HeapError> {
        crate::view::roots::all(self)
    }

    fn remembered(&self) -> Result<Option<Box<dyn Remembered + '_>>, HeapError> {
        Ok(crate::view::remembered::Record::read(self)?.map(|record| Box::new(record) as _))
    }

    fn descriptors(&self) -> BTreeMap<String, Address> {
        let mut pages = PageCache::new(self.memory());
        let context = &mut self.context(&mut pages);
        let descriptors = self.description.descriptors.iter();
        descriptors.filter_map(|(name, place)| Some((name.clone(), Address(place.attempt(context)?)))).collect()
    }
}
