//! A JVM's heap in one snapshot.

pub mod chunks;
mod conformance;
pub mod decoder;
mod extents;
pub mod loaders;
mod traced;
mod values;

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use tospace_heap::{Extent, Role, Space, Trace, holding};
use tospace_protocol::Address;
use tospace_target::Snapshot;

use self::decoder::{Cache, CellDecoder};
use self::loaders::Loaders;
use crate::Result;
use crate::collectors::bitmap::Bitmap;
use crate::collectors::heap::Heap;
use crate::collectors::{Area, CollectionSet, Family, Usage};
use crate::frames::Frames;
use crate::layout::classes::Class;
use crate::threads::{JavaThread, Safepoint, State, java_threads, reports_out_of_memory, safepoint};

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
pub enum Parsability {
    #[default]
    Normal,
    Copying(Progress),
    Marking(Progress),
    /// Nothing in it can be trusted, for the reason given.
    Unparsable(&'static str),
}

/// Ranges, in address order, where only a bitmap tells objects from garbage.
type MarkedRanges = Option<(Bitmap, Vec<Range<Address>>)>;

pub struct View {
    pub heap: Arc<Heap>,
    pub parsability: Parsability,
    /// False at a collection's first and last moments too, when the heap parses as usual.
    pub is_between_collections: bool,
    pub snapshot: Arc<Snapshot>,
    pub areas: Vec<Area>,
    pub evacuated: CollectionSet,
    /// Left by decoders for the next ones.
    pub caches: Mutex<Vec<Cache>>,
    /// Unlike `areas`, one for each of G1's regions.
    pub spaces: Vec<Space>,
    classes: RwLock<FxHashMap<Address, Arc<Class>>>,
    java_threads: OnceLock<Result<Vec<JavaThread>>>,
    has_thread_in_vm: OnceLock<bool>,
    is_at_safepoint: OnceLock<bool>,
    marked_ranges: OnceLock<Result<MarkedRanges>>,
    loaders: OnceLock<Result<Loaders>>,
    frames: OnceLock<Result<Frames>>,
    extents: OnceLock<Vec<Extent>>,
    /// Under a concurrent collector, once the extents have been asked for.
    trace: OnceLock<Trace>,
}

impl View {
    pub fn new(
        heap: &Heap,
        parsability: Parsability,
        is_between_collections: bool,
        snapshot: &Arc<Snapshot>,
    ) -> Result<Self> {
        let heap = heap.over(snapshot)?;
        let is_copying = matches!(parsability, Parsability::Copying(_));
        let areas = heap.collector.areas()?;
        let mut view = Self {
            heap: heap.clone(),
            parsability,
            is_between_collections,
            snapshot: snapshot.clone(),
            areas: join_runs(areas.clone()),
            evacuated: if is_copying { heap.collector.collection_set()? } else { CollectionSet::default() },
            caches: Mutex::default(),
            spaces: Vec::new(),
            classes: RwLock::default(),
            java_threads: OnceLock::new(),
            has_thread_in_vm: OnceLock::new(),
            is_at_safepoint: OnceLock::new(),
            marked_ranges: OnceLock::new(),
            loaders: OnceLock::new(),
            frames: OnceLock::new(),
            extents: OnceLock::new(),
            trace: OnceLock::new(),
        };
        let space = |area: &Area| Space {
            name: area.name.into(),
            range: area.range.clone(),
            top: area.top,
            used: area.top - area.range.start,
            role: view.role(area),
        };
        view.spaces = areas.iter().map(space).collect();
        Ok(view)
    }

    pub fn role(&self, area: &Area) -> Role {
        let is_evacuated = self.evacuated.contains(area.range.start);
        match (self.parsability, area.usage) {
            (Parsability::Copying(Progress::Decided), _) if is_evacuated => Role::Vacated,
            _ if is_evacuated => Role::Condemned,
            (Parsability::Copying(Progress::Midway), Usage::Spare | Usage::Survivor) => Role::Copies,
            (Parsability::Copying(Progress::Decided), _) | (_, Usage::Free | Usage::Immortal) => Role::Settled,
            (_, Usage::Spare) if area.used().is_empty() && !matches!(self.parsability, Parsability::Unparsable(_)) => {
                Role::Vacated
            }
            (Parsability::Marking(_) | Parsability::Unparsable(_), _) => Role::Condemned,
            _ => Role::Settled,
        }
    }

    pub fn cached_extents(&self) -> Result<&[Extent]> {
        // Finding them may take a walk on every core, which must not wait for this lock.
        let found = if self.extents.get().is_none() { self.find_extents()? } else { Vec::new() };
        Ok(self.extents.get_or_init(|| found))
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
        let read = || {
            let mut threads = java_threads(&self.heap, self.snapshot.threads())?;
            let failed = threads.iter_mut().filter(|java| reports_out_of_memory(&self.heap.vm, java));
            failed.for_each(|java| java.state = State::OutOfMemory);
            Ok(threads)
        };
        self.java_threads.get_or_init(read).as_deref().map_err(Clone::clone)
    }

    pub fn has_thread_in_vm(&self) -> Result<bool> {
        let threads = self.java_threads()?;
        Ok(*self.has_thread_in_vm.get_or_init(|| threads.iter().any(|java| java.in_vm().is_some())))
    }

    /// Whether a VM operation that is no collection may have marked headers. Flight Recorder's search for paths to roots
    /// marks the objects that it has sampled, and up to JDK 18 a JVMTI agent's walk marks every object that it visits.
    /// Both leave the class in place, and restore the headers before their safepoint ends.
    pub fn may_have_tool_marks(&self) -> bool {
        let is_running = |java: &JavaThread| matches!(java.state, State::Java | State::Vm);
        let none_runs = || self.java_threads().is_ok_and(|threads| !threads.iter().any(is_running));
        let at_safepoint = || safepoint(&self.heap.vm).map_or_else(|_| none_runs(), |it| it == Safepoint::Synchronized);
        self.parsability == Parsability::Normal && *self.is_at_safepoint.get_or_init(at_safepoint)
    }

    pub fn frames(&self) -> Result<&Frames> {
        self.frames.get_or_init(|| Frames::new(&self.heap.classes)).as_ref().map_err(Clone::clone)
    }

    pub fn loaders(&self) -> Result<&Loaders> {
        self.loaders.get_or_init(|| Loaders::read(self)).as_ref().map_err(Clone::clone)
    }

    /// Whether an object without a mark in its header has been found dead.
    pub fn marks_in_headers(&self) -> bool {
        let Heap { family, vm, .. } = &*self.heap;
        self.parsability == Parsability::Marking(Progress::Decided)
            && (*family == Family::Serial || *family == Family::G1 && vm.release.g1_full.is_serial)
    }

    pub fn marked_ranges(&self) -> Result<&MarkedRanges> {
        let read = || {
            let is_decided = self.parsability == Parsability::Marking(Progress::Decided);
            let mortal = self.areas.iter().filter(|area| area.usage != Usage::Immortal);
            let marked =
                |area: &Area| area.range.start..if is_decided { area.top } else { area.parsable.min(area.top) };
            let ranges: Vec<_> = mortal.map(marked).filter(|range| !range.is_empty()).collect();
            let bitmap = match (ranges.is_empty(), is_decided) {
                (true, _) => None,
                (false, true) => self.heap.collector.full_marks()?,
                (false, false) => self.heap.collector.last_marks()?,
            };
            Ok(bitmap.map(|bitmap| (bitmap, ranges)))
        };
        self.marked_ranges.get_or_init(read).as_ref().map_err(Clone::clone)
    }

    /// See [`WalkHints::cell_before`](tospace_heap::WalkHints::cell_before).
    pub fn cell_before(&self, address: Address) -> Option<Address> {
        if let Some(trace) = self.trace.get() {
            // A damaged pointer may have had the middle of an object marked.
            return trace.marks.at_or_before(address).filter(|&start| CellDecoder::new(self).cell_at(start).is_ok());
        }
        // The form of the collector's table of object starts is not exported.
        let area = holding(&self.areas, address, |area| &area.range).filter(|_| self.heap.vm.is_known())?;
        if area.usage != Usage::Old || address >= area.top || !self.is_at_rest() || self.has_thread_in_vm().ok()? {
            return None;
        }
        self.heap.collector.object_before(area, address).filter(|start| (area.range.start..=address).contains(start))
    }

    /// Whether the collector's side tables agree with the heap.
    pub fn is_at_rest(&self) -> bool {
        matches!(
            self.parsability,
            Parsability::Normal | Parsability::Copying(Progress::Begun) | Parsability::Marking(Progress::Begun)
        )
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
