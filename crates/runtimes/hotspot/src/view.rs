//! One still moment of a JVM's heap.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use tospace_heap::{Decoder, Extent, HeapView, Object, Remembered, Role, RootSet, Shape, Space, Types, holding};
use tospace_job::Job;
use tospace_protocol::{Address, DumpFormat, Error, Field};
use tospace_target::{Memory, Thread};

use super::Result;
use super::bitmap::Bitmap;
use super::cards::card_table;
use super::classes::Class;
use super::collector::{Area, CollectionSet, Family, Heap, Usage};
use super::decoder::{Cache, CellDecoder};
use super::layout::forwarding_pointer;
use super::loaders::Loaders;
use super::remembered::Record;
use super::threads::{JavaThread, State, java_threads};

/// How far a collection has come in finding what lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// It has changed nothing yet.
    Begun,
    Midway,
    /// It knows all that lives, and has freed nothing yet.
    Decided,
}

/// What the heap looks like.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sight {
    #[default]
    Quiet,
    Copying(Progress),
    Marking(Progress),
    /// Nothing in it can be trusted, for the reason given.
    Opaque(&'static str),
}

/// Ranges, in address order, where only a bitmap tells objects from garbage.
type Doubts = Option<(Bitmap, Vec<Range<Address>>)>;

pub struct View {
    pub heap: Arc<Heap>,
    pub sight: Sight,
    pub threads: Vec<Thread>,
    pub areas: Vec<Area>,
    pub evacuated: CollectionSet,
    /// Left by decoders for the next ones.
    pub caches: Mutex<Vec<Cache>>,
    spaces: Vec<Space>,
    classes: RwLock<FxHashMap<Address, Arc<Class>>>,
    java_threads: OnceLock<Result<Vec<JavaThread>>>,
    has_thread_in_vm: OnceLock<bool>,
    doubts: OnceLock<Result<Doubts>>,
    loaders: OnceLock<Result<Loaders>>,
    extents: OnceLock<Vec<Extent>>,
}

impl View {
    pub fn new(heap: &Arc<Heap>, sight: Sight, threads: &[Thread]) -> Result<Self> {
        let is_copying = matches!(sight, Sight::Copying(_));
        let mut view = Self {
            heap: heap.clone(),
            sight,
            threads: threads.to_vec(),
            areas: join_runs(heap.collector.areas()?),
            evacuated: if is_copying { heap.collector.collection_set()? } else { CollectionSet::default() },
            caches: Mutex::default(),
            spaces: Vec::new(),
            classes: RwLock::default(),
            java_threads: OnceLock::new(),
            has_thread_in_vm: OnceLock::new(),
            doubts: OnceLock::new(),
            loaders: OnceLock::new(),
            extents: OnceLock::new(),
        };
        let space = |area: &Area| Space {
            name: area.name.into(),
            range: area.range.clone(),
            top: area.top,
            used: area.top - area.range.start,
            role: view.role(area),
        };
        view.spaces = view.areas.iter().map(space).collect();
        Ok(view)
    }

    pub fn role(&self, area: &Area) -> Role {
        let is_evacuated = self.evacuated.contains(area.range.start);
        match (self.sight, area.usage) {
            (Sight::Copying(Progress::Decided), _) if is_evacuated => Role::Vacated,
            _ if is_evacuated => Role::Condemned,
            (Sight::Copying(Progress::Midway), Usage::Spare | Usage::Survivor) => Role::Copies,
            (Sight::Copying(Progress::Decided), _) | (_, Usage::Free | Usage::Immortal) => Role::Settled,
            (_, Usage::Spare) if area.used().is_empty() && !matches!(self.sight, Sight::Opaque(_)) => Role::Vacated,
            (Sight::Marking(_) | Sight::Opaque(_), _) => Role::Condemned,
            _ => Role::Settled,
        }
    }

    /// The class at an address, which may be any number.
    pub fn class_at(&self, klass: Address) -> Option<Arc<Class>> {
        if let Some(class) = self.classes.read().get(&klass) {
            return Some(class.clone());
        }
        let class = self.heap.classes.read(klass).ok()?;
        self.classes.write().insert(klass, class.clone());
        Some(class)
    }

    pub fn java_threads(&self) -> Result<&[JavaThread]> {
        self.java_threads.get_or_init(|| java_threads(&self.heap, &self.threads)).as_deref().map_err(Clone::clone)
    }

    pub fn has_thread_in_vm(&self) -> Result<bool> {
        let (threads, is_in_vm) =
            (self.java_threads()?, |it: &JavaThread| matches!(it.state, State::Vm | State::Served));
        Ok(*self.has_thread_in_vm.get_or_init(|| threads.iter().any(is_in_vm)))
    }

    pub fn loaders(&self) -> Result<&Loaders> {
        self.loaders.get_or_init(|| Loaders::read(self)).as_ref().map_err(Clone::clone)
    }

    /// Whether an object without a mark in its header has been found dead.
    pub fn marks_in_headers(&self) -> bool {
        self.sight == Sight::Marking(Progress::Decided) && self.heap.family == Family::Serial
    }

    pub fn doubts(&self) -> Result<&Doubts> {
        let read = || {
            let is_decided = self.sight == Sight::Marking(Progress::Decided);
            let mortal = self.areas.iter().filter(|area| area.usage != Usage::Immortal);
            let doubt = |area: &Area| area.range.start..if is_decided { area.top } else { area.parsable.min(area.top) };
            let ranges: Vec<_> = mortal.map(doubt).filter(|range| !range.is_empty()).collect();
            let bitmap = match (ranges.is_empty(), is_decided) {
                (true, _) => None,
                (false, true) => self.heap.collector.full_marks()?,
                (false, false) => self.heap.collector.last_marks()?,
            };
            Ok(bitmap.map(|bitmap| (bitmap, ranges)))
        };
        self.doubts.get_or_init(read).as_ref().map_err(Clone::clone)
    }

    /// See [`Decoder::cell_before`].
    pub fn cell_before(&self, address: Address) -> Option<Address> {
        let area = holding(&self.areas, address, |area| &area.range)?;
        if area.usage != Usage::Old || address >= area.top || !self.is_at_rest() || self.has_thread_in_vm().ok()? {
            return None;
        }
        self.heap.collector.object_before(area, address).filter(|start| (area.range.start..=address).contains(start))
    }

    /// Whether the collector's side tables agree with the heap.
    fn is_at_rest(&self) -> bool {
        matches!(self.sight, Sight::Quiet | Sight::Copying(Progress::Begun) | Sight::Marking(Progress::Begun))
    }
}

/// Makes one area of each humongous object's regions, and of each run of free ones.
fn join_runs(mut areas: Vec<Area>) -> Vec<Area> {
    areas.dedup_by(|next, run| {
        let joins =
            matches!((run.usage, next.usage), (Usage::Free, Usage::Free) | (Usage::Humongous, Usage::Continued));
        if joins {
            run.top = if next.used().is_empty() { run.top } else { next.top };
            run.range.end = next.range.end;
        }
        joins
    });
    areas
}

impl HeapView for View {
    fn memory(&self) -> &dyn Memory {
        // The heap's own pages are not worth a place in a decoder's cache.
        &**self.heap.vm.modules.target()
    }

    fn shape(&self) -> Shape {
        self.heap.classes.layout.shape()
    }

    fn spaces(&self) -> &[Space] {
        &self.spaces
    }

    fn extents(&self) -> Result<&[Extent]> {
        // Finding them may take a walk on every core, which must not wait for this lock.
        let found = if self.extents.get().is_none() { self.find_extents()? } else { Vec::new() };
        Ok(self.extents.get_or_init(|| found))
    }

    fn decoder(&self) -> Box<dyn Decoder + '_> {
        Box::new(CellDecoder::new(self))
    }

    fn forwarding_word(&self, word: u64) -> Option<Address> {
        forwarding_pointer(word).filter(|copy| copy.0.is_multiple_of(self.heap.classes.layout.alignment))
    }

    fn stale_forwarding(&self, object: Address) -> Option<Address> {
        self.forwarding_word(self.memory().u64(object).ok()?)
    }

    fn types(&self) -> Arc<dyn Types> {
        self.heap.classes.clone()
    }

    fn fields(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64)> {
        self.read_fields(object, indices)
    }

    fn text(&self, object: &Object, limit: usize) -> Result<Option<String>> {
        self.read_text(object, limit)
    }

    fn roots(&self) -> Result<RootSet> {
        self.read_roots()
    }

    fn remembered(&self) -> Result<Option<Box<dyn Remembered + '_>>> {
        Ok(if self.is_at_rest() { Some(Box::new(Record::read(self)?)) } else { None })
    }

    fn export(&self, format: DumpFormat, file: &File, redact: bool, job: &Job) -> Option<Result<bool, Error>> {
        (format == DumpFormat::Hprof).then(|| super::hprof::write(self, file, redact, job))
    }

    fn descriptors(&self) -> BTreeMap<String, Address> {
        let mut descriptors = self.heap.collector.descriptors();
        descriptors.insert("heap".into(), self.heap.address);
        descriptors.extend(card_table(&self.heap.vm).map(|table| ("cardTable".into(), table)));
        descriptors
    }

    fn notes(&self) -> Vec<String> {
        let note = "this JDK pads its heap with plain int[] and java.lang.Object, so their counts include that padding";
        Vec::from_iter((self.heap.vm.major < super::releases::FIRST_WITH_FILLER_CLASSES).then(|| note.into()))
    }
}
