//! The heaps of all isolates in one snapshot.

mod array_buffers;
mod decoder;
mod fields;
mod libraries;
mod naming;
mod pages;
mod roots;
mod types;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use rustc_hash::FxHashMap;
use tospace_heap::{
    Decoder, Encoding, Extent, Field, HeapError, HeapView, Libraries, Object, OffHeap, RootSet, Scanner, Shape, Space,
    TypeId, Types, vet_extents,
};
use tospace_protocol::{Completeness, HeapInfo};
use tospace_symbols::Modules;
use tospace_target::{Address, Memory, Snapshot};

use self::decoder::V8Decoder;
use self::libraries::JavaScript;
use self::naming::Naming;
use self::pages::Pages;
pub use self::types::Catalogue;
use crate::frames::SafePoints;
use crate::heap::{Heap, Isolate, page_of};
use crate::layout::{Kind, Layout};
use crate::objects::{Objects, pointer};

const HEAD_BYTES: usize = 48;

pub struct View {
    layout: Arc<Layout>,
    snapshot: Arc<Snapshot>,
    modules: Arc<Modules>,
    /// The main thread's is first.
    heaps: Vec<Heap>,
    isolates: Vec<Isolate>,
    pages: Pages,
    extents: OnceLock<Result<Vec<Extent>, HeapError>>,
    catalogue: Arc<Catalogue>,
    naming: Naming,
    /// By map and discriminant.
    types: RwLock<FxHashMap<(u64, u64), TypeId>>,
    /// By heap.
    dispatch_tables: OnceLock<Vec<Result<Address, HeapError>>>,
}

impl View {
    pub fn new(
        layout: Arc<Layout>,
        modules: &Modules,
        snapshot: &Arc<Snapshot>,
        heaps: Vec<Heap>,
        lacking: Completeness,
        catalogue: Arc<Catalogue>,
    ) -> Result<Self, HeapError> {
        let modules = modules.over(snapshot);
        let safe_points = SafePoints::new(&layout, &modules);
        let unsettled = |heap: &Heap| {
            let thread = snapshot.threads().iter().find(|thread| thread.id == heap.thread);
            thread.filter(|thread| !safe_points.is_safe(thread, true)).map(|thread| thread.registers)
        };
        let mut pages = Pages::read(&layout, snapshot, &heaps, unsettled)?;
        pages.completeness.merge(lacking);
        let (extents, naming, types, dispatch_tables) = Default::default();
        let (snapshot, isolates) = (snapshot.clone(), heaps.iter().map(|heap| heap.isolate).collect());
        Ok(Self {
            layout,
            snapshot,
            modules,
            heaps,
            isolates,
            pages,
            extents,
            catalogue,
            naming,
            types,
            dispatch_tables,
        })
    }

    fn objects(&self) -> Objects<'_> {
        Objects { layout: &self.layout, memory: &*self.snapshot }
    }

    fn is_object(&self, address: Address) -> bool {
        self.objects().at(address).is_ok_and(|object| object.kind() != Kind::Filler)
    }

    fn type_of(&self, object: Address, map: u64, discriminant: u64) -> Result<TypeId, HeapError> {
        if let Some(&type_id) = self.types.read().get(&(map, discriminant)) {
            return Ok(type_id);
        }
        let objects = self.objects();
        let type_id =
            self.catalogue.intern(self.naming.type_of(&objects, &self.isolates, objects.with_map(object, map)?));
        Ok(*self.types.write().entry((map, discriminant)).or_insert(type_id))
    }

    /// The code to which an object's handle leads. An entry's second word has it above 16 other bits.
    fn dispatched(&self, object: Address, handle: u32) -> Result<Option<Address>, HeapError> {
        let Some(&heap) = self.pages.owners.get(&page_of(object)).filter(|_| handle != 0) else { return Ok(None) };
        let table = |isolate| self.layout.dispatch_table(&*self.snapshot, isolate);
        let table = self.dispatch_tables.get_or_init(|| self.isolates.iter().map(table).collect())[heap].clone()?;
        Ok(Some(Address(self.snapshot.u64(table + 16 * u64::from(handle >> 8) + 8)? >> 16 & !3)))
    }

    /// V8 leaves no filler behind a large object that it has trimmed.
    fn trimmed_extents(&self) -> Vec<Extent> {
        let (mut extents, mut decoder) = (self.pages.extents.clone(), V8Decoder::new(self));
        for Extent { range, .. } in extents.iter_mut().filter(|extent| self.pages.large.contains(&extent.range.start)) {
            let cell = self
                .snapshot
                .bytes(range.start, HEAD_BYTES)
                .ok()
                .and_then(|head| decoder.cell(range.start, &head).ok());
            range.end =
                cell.filter(|cell| cell.size > 0).map_or(range.end, |cell| range.end.min(range.start + cell.size));
        }
        extents
    }
}

impl HeapView for View {
    fn memory(&self) -> &dyn Memory {
        self.snapshot.uncached()
    }

    fn shape(&self) -> Shape {
        let pointers = Encoding { tag_mask: 3, tag: 1, ..Encoding::PLAIN };
        Shape {
            alignment: 8,
            header_before: 0,
            head_bytes: HEAD_BYTES,
            pointers,
            decodes_slots: true,
            foreign_pointers: false,
        }
    }

    fn spaces(&self) -> &[Space] {
        &self.pages.spaces
    }

    fn extents(&self) -> Result<&[Extent], HeapError> {
        self.extents
            .get_or_init(|| vet_extents(&*self.snapshot, self.trimmed_extents()))
            .as_deref()
            .map_err(Clone::clone)
    }

    fn decoder(&self) -> Box<dyn Scanner + '_> {
        Box::new(V8Decoder::new(self))
    }

    fn completeness(&self) -> Completeness {
        self.pages.completeness.clone()
    }

    fn stale_forwarding(&self, object: Address) -> Option<Address> {
        self.snapshot.u64(object).ok().filter(|&word| pointer(word).is_none() && word % 8 == 0).map(Address)
    }

    fn types(&self) -> Arc<dyn Types> {
        self.catalogue.clone()
    }

    fn fields(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64), HeapError> {
        self.fields_of(object, indices)
    }

    fn text(&self, object: &Object, limit: usize) -> Result<Option<String>, HeapError> {
        self.text_of(object, limit)
    }

    fn libraries(&self) -> Option<Box<dyn Libraries + '_>> {
        Some(Box::new(JavaScript::new(self)))
    }

    fn off_heap(&self) -> Option<Box<dyn OffHeap + '_>> {
        Some(Box::new(array_buffers::ArrayBuffers(self)))
    }

    fn roots(&self) -> Result<RootSet, HeapError> {
        let mut set = RootSet { roots: Vec::new(), completeness: Completeness::COMPLETE };
        for heap in &self.heaps {
            if let Err(error) = self.roots_of(heap, &mut set) {
                set.completeness
                    .lack(format_args!("some roots of the heap of {} cannot be listed: {error}", heap.name));
            }
        }
        Ok(set)
    }

    fn heaps(&self) -> Vec<HeapInfo> {
        let info = |heap: &Heap| {
            let spaces = self.pages.spaces.iter().filter(|space| {
                self.pages
                    .owners
                    .get(&page_of(space.range.start))
                    .is_some_and(|&owner| self.heaps[owner].name == heap.name)
            });
            let (collections, used) = (heap.collections.all.into(), spaces.map(|space| space.used).sum());
            HeapInfo { name: heap.name.clone(), thread: heap.thread.0, collections, used }
        };
        self.heaps.iter().map(info).collect()
    }

    fn heap_at(&self, address: Address) -> Option<Arc<str>> {
        let owner = self.pages.owners.get(&page_of(address)).filter(|_| self.heaps.len() > 1)?;
        Some(self.heaps[*owner].name.clone())
    }

    fn only(&self, heap: usize) -> Result<Option<Arc<dyn HeapView>>, HeapError> {
        let (layout, catalogue, heaps) = (self.layout.clone(), self.catalogue.clone(), vec![self.heaps[heap].clone()]);
        Ok(Some(Arc::new(Self::new(layout, &self.modules, &self.snapshot, heaps, Completeness::COMPLETE, catalogue)?)))
    }

    fn descriptors(&self) -> BTreeMap<String, Address> {
        let of = |heap: &Heap| {
            [("Isolate", heap.isolate.address), ("Heap", heap.isolate.heap)]
                .map(|(class, at)| (format!("{} {class}", heap.name), at))
        };
        self.heaps.iter().flat_map(of).collect()
    }

    fn notes(&self) -> Vec<String> {
        let workers = (self.heaps.len() > 1).then(|| {
            format!(
                "this counts the heaps of {} threads together: --heap picks one of those that `info` lists",
                self.heaps.len()
            )
        });
        workers.into_iter().collect()
    }
}
