//! Where each object's record is: runs of objects that follow each other both in the heap and in the file.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use tospace_heap::TypeId;
use tospace_job::{Interrupted, Job};
use tospace_protocol::{Address, Completeness};

use crate::classes::Classes;
use crate::layout::Layout;
use crate::outline::Outline;
use crate::records::{ClassRecord, RootRecord};

/// Finding one object parses half as many records. The index takes a byte for each object.
const RUN_OBJECTS: u32 = 32;
/// HotSpot cuts an array whose record would be longer than a segment can be, and leaves about this much of it.
const LONGEST_RECORD: usize = u32::MAX as usize - 64;
/// Where objects are put whose ids cannot serve as their addresses.
const FIRST_ADDRESS: u64 = 1 << 28;
/// No process has an address past this.
const HIGHEST: u64 = 1 << 57;
/// The graph numbers objects by a bitmap, which covers holes of up to this size.
const COVERED_HOLE: u64 = 32 << 20;

#[derive(Clone, Copy)]
pub struct Run {
    pub start: u64,
    pub end: u64,
    /// Of its first record in the file.
    pub offset: usize,
    /// 0 for the `java.lang.Class` of a class, which has no record of an instance.
    pub objects: u32,
    /// The class of its last object, or the class that it stands for.
    pub last: TypeId,
}

/// What one pass over the segments finds.
pub struct Scan {
    runs: Vec<Run>,
    /// Objects and bytes, by type.
    totals: Vec<(u64, u64)>,
    pub classes: Vec<ClassRecord>,
    pub roots: Vec<RootRecord>,
    /// Records that fit no class.
    strays: u64,
    pub completeness: Completeness,
}

pub struct Index {
    /// In address order, and disjoint.
    pub runs: Vec<Run>,
    /// Objects and bytes, by type.
    pub totals: Vec<(u64, u64)>,
    /// Unless ids are addresses: the id of each run, which is then one object. They are in order.
    ids: Option<Vec<u64>>,
}

impl Scan {
    /// Unless `ids_are_addresses`, each object is a run of its own.
    pub fn of(
        outline: &Outline,
        classes: &Classes,
        layout: &Layout,
        ids_are_addresses: bool,
        job: &Job,
    ) -> Result<Self, Interrupted> {
        let (done, longest) = (AtomicU64::new(0), if ids_are_addresses { RUN_OBJECTS } else { 1 });
        let advance = |bytes: usize| {
            job.advance("indexing the file", done.fetch_add(bytes as u64, Relaxed), outline.file.len() as u64)
        };
        let share = outline.segments.len().div_ceil(8 * rayon::current_num_threads());
        let parts = outline.segments.par_chunks(share).map(|segments| {
            let mut part = Self::new(classes);
            segments.iter().try_for_each(|it| part.add(outline, it, classes, layout, longest, &advance)).map(|()| part)
        });
        let mut whole = Self::new(classes);
        for part in parts.collect::<Result<Vec<_>, _>>()? {
            whole.runs.extend(part.runs);
            whole.totals.iter_mut().zip(part.totals).for_each(|(sum, it)| *sum = (sum.0 + it.0, sum.1 + it.1));
            whole.classes.extend(part.classes);
            whole.roots.extend(part.roots);
            whole.strays += part.strays;
            whole.completeness.merge(part.completeness);
        }
        if whole.strays > 0 {
            let count = whole.strays;
            whole.completeness.lack(format_args!("{count} objects are left out, as no class in the file fits them"));
        }
        Ok(whole)
    }

    fn new(classes: &Classes) -> Self {
        let (runs, totals, roots) = (Vec::new(), vec![(0, 0); classes.len()], Vec::new());
        Self { runs, totals, classes: Vec::new(), roots, strays: 0, completeness: Completeness::COMPLETE }
    }

    fn add(
        &mut self,
        outline: &Outline,
        segment: &Range<usize>,
        classes: &Classes,
        layout: &Layout,
        longest: u32,
        advance: &dyn Fn(usize) -> Result<(), Interrupted>,
    ) -> Result<(), Interrupted> {
        const NO_RUN: Run = Run { start: 0, end: 0, offset: 0, objects: 0, last: TypeId(0) };
        let (mut cursor, mut run, mut reported) = (outline.cursor(segment.clone()), NO_RUN, segment.start);
        loop {
            let offset = segment.end - cursor.bytes.len();
            let record = cursor.object();
            let known = record.and_then(|record| Some((record, classes.of(&record)?)));
            if run.objects > 0 && known.is_none_or(|(record, _)| record.id != run.end || run.objects == longest) {
                self.runs.push(std::mem::replace(&mut run, NO_RUN));
                if offset - reported > 1 << 22 {
                    advance(offset - std::mem::replace(&mut reported, offset))?;
                }
            }
            if let Some((record, (type_id, class))) = known {
                let (size, total) = (class.size_of(&record, layout), &mut self.totals[type_id.0 as usize]);
                *total = (total.0 + 1, total.1 + size);
                if run.objects == 0 {
                    (run.start, run.offset) = (record.id, offset);
                }
                (run.end, run.objects, run.last) = (record.id.wrapping_add(size), run.objects + 1, type_id);
                if record.data.len() > LONGEST_RECORD {
                    self.completeness
                        .lack("the JVM cut an array of over 4 GiB short, as no HPROF record can be longer");
                }
            } else if record.is_some() {
                self.strays += 1;
            } else if cursor.other(&mut self.classes, &mut self.roots).is_none() {
                let is_the_cut = outline.is_cut_short && segment.end == outline.file.len();
                if offset < segment.end && !is_the_cut {
                    let lost = segment.end - offset;
                    self.completeness
                        .lack(format_args!("the file is damaged at byte {offset}: {lost} bytes are left out"));
                }
                return advance(segment.end - reported);
            }
        }
    }

    /// `None` if objects would overlap, or lie where no heap has them, with their ids for addresses.
    pub fn index_by_address(&mut self, classes: &mut Classes, layout: &Layout) -> Option<Index> {
        let mut index = self.sorted(classes, layout);
        let runs = &mut index.runs;
        // The size of a `java.lang.Class` is only a guess so far.
        runs.iter_mut()
            .filter(|run| run.objects == 0)
            .for_each(|run| run.end = run.start.wrapping_add(layout.alignment));
        let is_sane = |run: &Run| run.start.is_multiple_of(layout.alignment) && (1..run.end).contains(&run.start);
        let (mut used, mut covered, mut reached) = (0, 0, runs.first()?.start);
        for run in &*runs {
            if !is_sane(run) || run.start < reached || run.end > HIGHEST {
                return None;
            }
            (used, covered) = (used + (run.end - run.start), covered + COVERED_HOLE.min(run.start - reached));
            reached = run.end;
        }
        let is_in_reach = layout.reference == 8 || (reached - runs[0].start) / layout.alignment < u32::MAX.into();
        if !is_in_reach || covered > (4 << 30) + used.saturating_mul(256) {
            return None;
        }
        index.add_hidden_fields(classes);
        index.size_mirrors(classes, layout);
        Some(index)
    }

    /// Gives the objects addresses, in the order of their ids. Each must be a run of its own.
    pub fn index_by_id(&mut self, classes: &Classes, layout: &Layout) -> Index {
        let mut index = self.sorted(classes, layout);
        index.ids = Some(index.runs.iter().map(|run| run.start).collect());
        let mut next = FIRST_ADDRESS;
        for run in &mut index.runs {
            (run.start, run.end) = (next, next + run.end.wrapping_sub(run.start));
            next = run.end;
        }
        index.count_mirrors(classes);
        index
    }

    fn sorted(&mut self, classes: &Classes, layout: &Layout) -> Index {
        let (mut runs, mirror_size) = (std::mem::take(&mut self.runs), classes[classes.mirror].size);
        runs.extend(classes.iter().filter(|(_, class)| class.id != 0).map(|(last, class)| {
            let size = layout.align(mirror_size + class.static_bytes(layout));
            Run { start: class.id, end: class.id.wrapping_add(size), offset: 0, objects: 0, last }
        }));
        runs.par_sort_unstable_by_key(|run| (run.start, run.offset));
        Index { runs, totals: std::mem::take(&mut self.totals), ids: None }
    }
}

impl Index {
    /// The distance from each run's end to the next one's start.
    fn holes(&self) -> impl Iterator<Item = u64> {
        self.runs.windows(2).map(|pair| pair[1].start - pair[0].end).chain([u64::MAX])
    }

    /// A class that may have fields which the file leaves out has them if a hole follows every one of its instances.
    fn add_hidden_fields(&mut self, classes: &mut Classes) {
        let mut followed = FxHashMap::<TypeId, (u64, u64)>::default();
        for (run, hole) in self.runs.iter().zip(self.holes()) {
            if run.objects > 0 && classes[run.last].most_hidden_bytes > 0 {
                let (instances, least) = followed.entry(run.last).or_insert((0, u64::MAX));
                (*instances, *least) = (*instances + 1, hole.min(*least));
            }
        }
        followed.retain(|&type_id, &mut (instances, least)| {
            instances == self.totals[type_id.0 as usize].0 && least <= classes[type_id].most_hidden_bytes
        });
        for (&type_id, &(instances, hidden)) in &followed {
            classes[type_id].size += hidden;
            self.totals[type_id.0 as usize].1 += instances * hidden;
        }
        for run in self.runs.iter_mut().filter(|run| run.objects > 0) {
            run.end += followed.get(&run.last).map_or(0, |&(_, hidden)| hidden);
        }
    }

    /// Without its static fields, every `java.lang.Class` has one size: the least that many of them have just room
    /// for. More may have the same dead object after them.
    fn size_mirrors(&mut self, classes: &Classes, layout: &Layout) {
        let mirrors = self.runs.iter().zip(self.holes()).enumerate().filter(|(_, (run, _))| run.objects == 0);
        let measure = |(index, (run, hole)): (usize, (&Run, u64))| {
            (index, hole.saturating_add(layout.alignment), classes[run.last].static_bytes(layout))
        };
        let (mirrors, mirror) = (Vec::from_iter(mirrors.map(measure)), &classes[classes.mirror]);
        let fitting =
            |base: &u64| mirrors.iter().filter(|&&(_, room, statics)| layout.align(base + statics) == room).count();
        let mut bases =
            (mirror.size.saturating_sub(layout.alignment)..=mirror.size + mirror.most_hidden_bytes).step_by(8);
        let most = bases.clone().map(|base| fitting(&base)).max().unwrap_or(0);
        let base = bases.find(|base| *base > 0 && fitting(base) > most / 4).unwrap_or(mirror.size);
        for &(index, room, statics) in &mirrors {
            self.runs[index].end = self.runs[index].start + layout.align(base + statics).min(room);
        }
        self.count_mirrors(classes);
    }

    fn count_mirrors(&mut self, classes: &Classes) {
        let total = &mut self.totals[classes.mirror.0 as usize];
        for run in self.runs.iter().filter(|run| run.objects == 0) {
            *total = (total.0 + 1, total.1 + (run.end - run.start));
        }
    }

    pub fn has_true_addresses(&self) -> bool {
        self.ids.is_none()
    }

    /// Where a reference leads. It is null for an id that the file lacks, unless ids are addresses.
    #[inline(always)]
    pub fn address(&self, id: u64) -> Address {
        Address(match &self.ids {
            Some(ids) if id != 0 => ids.binary_search(&id).map_or(0, |index| self.runs[index].start),
            _ => id,
        })
    }

    /// The runs that end past an address.
    pub fn runs_from(&self, address: Address) -> &[Run] {
        &self.runs[self.runs.partition_point(|run| run.end <= address.0)..]
    }
}
