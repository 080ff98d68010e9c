//! A JVM's objects, for the reader of Java's libraries.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use tospace_heap::{ByType, CellKind, HeapView, Object, TypeId};
use tospace_java::{Basic, Declared, Objects, Reader};
use tospace_protocol::Address;
use tospace_target::{Memory, PageCache, ReadError, words_in};

use crate::Result;
use crate::layout::classes::{Class, Classes, Form};
use crate::layout::{LONGEST_HEAD, WORD};
use crate::view::View;
use crate::view::decoder::CellDecoder;
use crate::vm::{gather, uint_in};

/// A class file has room for no more.
const MOST_INTERFACES: u32 = 1 << 16;
/// The cache gives a word at a time. For more bytes than this, one read of the target costs less.
const LONGEST_CACHED: usize = 512;

pub struct HeapObjects<'a> {
    view: &'a View,
    classes: &'a Classes,
    memory: &'a dyn Memory,
    decoder: RefCell<CellDecoder<'a>>,
    pages: Option<RefCell<PageCache<'a>>>,
    /// Zero where it is not known yet. It spares most requests the lock of the table of classes.
    header_sizes: RefCell<ByType<u64>>,
}

impl View {
    /// For a few objects.
    pub fn java(&self) -> Reader<HeapObjects<'_>> {
        Reader::new(HeapObjects::new(self))
    }

    /// For many. It keeps the pages that it reads, where each field would cost a lock or a system call.
    pub fn java_with_cache(&self) -> Reader<HeapObjects<'_>> {
        let objects = HeapObjects::new(self);
        Reader::new(HeapObjects { pages: Some(PageCache::new(objects.memory).into()), ..objects })
    }
}

impl<'a> HeapObjects<'a> {
    fn new(view: &'a View) -> Self {
        let (classes, decoder) = (&*view.heap.classes, RefCell::new(CellDecoder::new(view)));
        Self { view, classes, memory: classes.vm.memory(), decoder, pages: None, header_sizes: RefCell::default() }
    }

    #[inline]
    fn read(&self, address: Address, into: &mut [u8]) -> Result<(), ReadError> {
        match &self.pages {
            Some(pages) if into.len() <= LONGEST_CACHED => {
                let mut pages = pages.borrow_mut();
                let (words, rest) = into.as_chunks_mut::<8>();
                let mut at = address;
                for word in words {
                    *word = pages.word(at)?.to_le_bytes();
                    at += WORD;
                }
                rest.copy_from_slice(&pages.uint(at, rest.len())?.to_le_bytes()[..rest.len()]);
                Ok(())
            }
            _ => self.memory.read(address, into),
        }
    }

    #[inline]
    fn uint(&self, address: Address, width: usize) -> Result<u64, ReadError> {
        match &self.pages {
            Some(pages) => pages.borrow_mut().uint(address, width),
            None => self.memory.uint(address, width),
        }
    }

    /// The bytes before an array's first element.
    fn header_size(&self, array: &Object) -> u64 {
        let mut sizes = self.header_sizes.borrow_mut();
        let size = sizes.slot(array.type_id);
        if *size == 0 {
            *size = self.classes.by_id(array.type_id).size;
        }
        *size
    }

    fn decoded(&self, basic: Basic, stored: u64) -> u64 {
        if basic == Basic::Reference { self.classes.decode(stored).map_or(0, |it| it.0) } else { stored }
    }

    fn bits_at(&self, owner: Address, field: &Declared) -> Result<u64> {
        let stored = self.uint(owner + field.offset, field.basic.size(&self.classes.layout) as usize)?;
        Ok(self.decoded(field.basic, stored))
    }

    fn read_interfaces(&self, class: &Class) -> Result<Vec<Address>> {
        let vm = &self.classes.vm;
        let array = vm.pointer(class.klass, "Klass::_secondary_supers")?;
        let length = vm.int(array, "Array<int>::_length")?.min(MOST_INTERFACES);
        Ok(self.memory.words(array + WORD, length as usize)?.into_iter().map(Address).collect())
    }
}

impl Objects for HeapObjects<'_> {
    fn object_at(&self, address: Address) -> Option<Object> {
        if !self.view.heap.reserved.contains(&address) {
            return None;
        }
        let mut head = [0; LONGEST_HEAD];
        // What is not there stays zero, which is no header.
        let _ = self.read(address, &mut head[..self.view.heap.classes.layout.head_bytes]);
        let cell = self.decoder.borrow_mut().cell_with(address, &head).ok()?;
        let (address, type_id) = match cell.kind {
            CellKind::Object(type_id) => (address, type_id),
            CellKind::Forwarder(type_id) => (self.view.stale_forwarding(address)?, type_id),
            CellKind::Filler | CellKind::Garbage => return None,
        };
        Some(Object { address, size: cell.size, type_id })
    }

    fn class_name(&self, class: TypeId) -> Arc<str> {
        self.classes.by_id(class).name.clone()
    }

    fn superclass(&self, class: TypeId) -> Option<TypeId> {
        Some(self.view.class_at(self.classes.by_id(class).superclass)?.id)
    }

    fn interfaces(&self, class: TypeId) -> Vec<Arc<str>> {
        let interfaces = self.read_interfaces(&self.classes.by_id(class)).unwrap_or_default();
        interfaces.into_iter().filter_map(|klass| Some(self.view.class_at(klass)?.name.clone())).collect()
    }

    fn element_type(&self, class: TypeId) -> Option<Basic> {
        if let Form::Array(element) = self.classes.by_id(class).form { Some(element) } else { None }
    }

    fn fields(&self, class: TypeId) -> Result<Vec<Declared>> {
        Ok(self.classes.fields(&self.classes.by_id(class))?.to_vec())
    }

    fn bits(&self, object: &Object, field: &Declared) -> Result<u64> {
        self.bits_at(object.address, field)
    }

    fn array_length(&self, array: &Object, element: Basic) -> Result<u64> {
        let layout = &self.classes.layout;
        let room = array.size.saturating_sub(self.header_size(array)) / element.size(layout);
        Ok(room.min(self.uint(array.address + layout.length_offset, 4)?))
    }

    fn primitives(&self, array: &Object, element: Basic, indices: Range<u64>) -> Result<Vec<u8>> {
        let size = element.size(&self.classes.layout);
        let start = array.address + self.header_size(array) + indices.start * size;
        let mut bytes = vec![0; ((indices.end - indices.start) * size) as usize];
        self.read(start, &mut bytes)?;
        Ok(bytes)
    }

    fn references(&self, array: &Object, indices: Range<u64>) -> Result<Vec<u64>> {
        let (bytes, width) =
            (self.primitives(array, Basic::Reference, indices)?, self.classes.layout.pointers.width.into());
        Ok(bytes.chunks_exact(width).map(|slot| self.decoded(Basic::Reference, uint_in(slot, 0, width))).collect())
    }

    fn mirrored(&self, mirror: &Object) -> Result<Option<TypeId>> {
        Ok(self.classes.mirrored(mirror.address)?.map(|class| class.id))
    }

    fn loader(&self, class: TypeId) -> Result<Option<Address>> {
        let vm = &self.classes.vm;
        self.classes.in_handle(vm.slot(self.classes.by_id(class).loader_data, "ClassLoaderData::_class_loader")?)
    }

    fn loaders(&self, classes: &[TypeId]) -> Result<Vec<Option<Address>>> {
        let vm = &self.classes.vm;
        let slots =
            vm.slots(classes.iter().map(|&it| self.classes.by_id(it).loader_data), "ClassLoaderData::_class_loader")?;
        let words = gather(vm.memory(), slots.iter().copied().filter(|slot| !slot.is_null()), 8)?;
        let mut words = words_in(&words);
        Ok(slots.iter().map(|slot| if slot.is_null() { None } else { self.classes.resolve(words.next()?) }).collect())
    }

    fn classes_named(&self, name: &str) -> Result<Vec<TypeId>> {
        let classes = self.classes.loaded()?.into_iter().filter_map(|klass| self.view.class_at(klass));
        Ok(classes.filter(|class| *class.name == *name).map(|class| class.id).collect())
    }

    fn static_field(&self, class: TypeId, name: &str) -> Result<Option<(Basic, u64)>> {
        let Some(mirror) = self.classes.mirror(self.classes.by_id(class).klass)? else { return Ok(None) };
        let field = self.classes.statics(mirror)?.into_iter().find(|field| *field.name == *name);
        field.map(|field| Ok((field.basic, self.bits_at(mirror, &field)?))).transpose()
    }
}
