//! What the engine asks of a view, answered by the parts of this crate.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use tospace_heap::{
    Extent, Field, HeapView, Libraries, Object, OffHeap, Remembered, Reservation, RootSet, Scanner, Shape, Space, Types,
};
use tospace_job::Job;
use tospace_protocol::{Address, Completeness, DumpFormat, Error, NativeLocation, ThreadDetail, Threads};
use tospace_target::{Memory, PAGE};

use crate::Result;
use crate::collectors::cards::card_table;
use crate::collectors::{Counts, Family};
use crate::layout::forwarding_pointer;
use crate::off_heap::NativeOwners;
use crate::remembered::Record;
use crate::view::Parsability;
use crate::view::View;
use crate::view::decoder::CellDecoder;

impl HeapView for View {
    fn memory(&self) -> &dyn Memory {
        self.snapshot.uncached()
    }

    fn shape(&self) -> Shape {
        Shape { decodes_slots: self.heap.family.is_concurrent(), ..self.heap.classes.layout.shape() }
    }

    fn spaces(&self) -> &[Space] {
        &self.spaces
    }

    fn extents(&self) -> Result<&[Extent]> {
        self.cached_extents()
    }

    fn has_stable_cells(&self) -> bool {
        // G1 frees regions at remark and cleanup, of which only its performance counters count both.
        let counts_every_pause = || self.heap.collector.counts(Counts::default()).is_ok_and(|it| it.sweeps.is_some());
        // With one bitmap, it overwrites dead objects with fillers while the program runs.
        let is_scrubbing = || self.heap.vm.release.g1_bitmaps.is_none() && !matches!(self.marked_ranges(), Ok(None));
        let is_stable = match self.heap.family {
            Family::G1 => counts_every_pause() && !is_scrubbing(),
            family => matches!(family, Family::Serial | Family::Parallel),
        };
        is_stable && self.parsability == Parsability::Normal
    }

    fn reservation(&self) -> Option<Reservation> {
        let range = self.heap.reserved.clone();
        // A head that is read at the last object reaches past it.
        let starts = [range.start].into_iter().chain(self.areas.iter().map(|area| area.top + PAGE));
        let ends = self.areas.iter().map(|area| area.range.start).chain([range.end]);
        let is_settled = self.parsability == Parsability::Normal && !self.is_relocating();
        let unused = starts.zip(ends).filter(|(start, end)| is_settled && start < end).map(|(start, end)| start..end);
        Some(Reservation { unused: unused.collect(), range })
    }

    fn limit(&self) -> Option<u64> {
        self.heap.vm.long_flag("MaxHeapSize")
    }

    fn decoder(&self) -> Box<dyn Scanner + '_> {
        Box::new(CellDecoder::new(self))
    }

    fn completeness(&self) -> Completeness {
        self.trace_completeness().and(self.unchecked_marks())
    }

    fn decode_pointer(&self, word: u64) -> Option<Address> {
        let barrier = self.heap.classes.barrier().filter(|_| self.heap.family == Family::Z)?;
        barrier.resolve(word).filter(|&address| address.0 != word)
    }

    fn is_relocating(&self) -> bool {
        self.heap.classes.barrier().is_some_and(|barrier| barrier.is_relocating())
    }

    fn forwarding_word(&self, word: u64) -> Option<Address> {
        forwarding_pointer(word).filter(|copy| copy.0.is_multiple_of(self.heap.classes.layout.alignment))
    }

    fn stale_forwarding(&self, object: Address) -> Option<Address> {
        match self.heap.classes.barrier().filter(|_| self.heap.family == Family::Z) {
            Some(barrier) => barrier.forwardee(object),
            None => self.forwarding_word(self.memory().u64(object).ok()?),
        }
    }

    fn types(&self) -> Arc<dyn Types> {
        self.heap.classes.clone()
    }

    fn fields(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64)> {
        self.read_fields(object, indices)
    }

    fn text(&self, object: &Object, limit: usize) -> Result<Option<String>> {
        self.java().text(object, limit)
    }

    fn libraries(&self) -> Option<Box<dyn Libraries + '_>> {
        Some(Box::new(self.java_with_cache()))
    }

    fn off_heap(&self) -> Option<Box<dyn OffHeap + '_>> {
        Some(Box::new(NativeOwners::new(self)))
    }

    fn handles_at(&self, addresses: &[Address]) -> Result<Vec<Option<NativeLocation>>> {
        self.jni_handles_at(addresses)
    }

    fn roots(&self) -> Result<RootSet> {
        self.read_roots()
    }

    fn threads(&self, detail: ThreadDetail, job: &Job) -> Result<Threads> {
        let dump = self.thread_dump(detail, job)?;
        Ok(Threads { completeness: dump.completeness.and(self.heap.vm.unless_known("frames and monitors")), ..dump })
    }

    fn remembered(&self) -> Result<Option<Box<dyn Remembered + '_>>> {
        Ok(if self.heap.family.has_cards() && self.is_at_rest() { Some(Box::new(Record::read(self)?)) } else { None })
    }

    fn export(&self, format: DumpFormat, file: &File, redact: bool, job: &Job) -> Option<Result<Completeness, Error>> {
        (format == DumpFormat::Hprof).then(|| crate::hprof::write(self, file, redact, job))
    }

    fn descriptors(&self) -> BTreeMap<String, Address> {
        let mut descriptors = self.heap.collector.descriptors();
        descriptors.insert("heap".into(), self.heap.address);
        let cards = card_table(&self.heap.vm).ok().filter(|_| self.heap.family.has_cards());
        descriptors.extend(cards.map(|table| ("cardTable".into(), table)));
        descriptors
    }

    fn notes(&self) -> Vec<String> {
        let note = "under this collector only the objects that the roots lead to are counted";
        Vec::from_iter(self.heap.family.is_concurrent().then(|| note.into()))
    }

    fn garbage_note(&self) -> Option<String> {
        let note = "this JDK pads its heap with plain int[] and java.lang.Object, so their counts include that padding";
        let pads = self.heap.vm.major < crate::vm::releases::FIRST_WITH_FILLER_CLASSES;
        (pads && !self.heap.family.is_concurrent()).then(|| note.into())
    }
}
