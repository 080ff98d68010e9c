//! Which bytes of each area hold cells: not the unused ends of the buffers of threads, nor those of GC workers.

use std::ops::{ControlFlow, Range};

use tospace_heap::walk::walk;
use tospace_heap::{CellKind, Extent, Parse, Role, vet_extents};
use tospace_job::Job;
use tospace_protocol::Address;

use super::decoder::CellDecoder;
use super::{Parsability, Progress, View};
use crate::Result;
use crate::collectors::{Area, Family, Usage};
use crate::threads::{
    JavaThread, State, allocates_in_eden, allocator_words, conservative_words, is_allocating, vm_thread,
};

/// No array that is scanned in parts is smaller.
const LONG_ARRAY: u64 = 128;
/// The bytes of the VM thread's stack in which it may keep the address of memory that it has just taken.
const ALLOCATION_FRAMES: usize = 512;
const UNINITIALIZED: Parse =
    Parse::Unknown("a stopped thread has allocated memory here, and has written no header yet");

impl View {
    pub fn find_extents(&self) -> Result<Vec<Extent>> {
        let (mut extents, target) = (Vec::new(), &**self.heap.vm.modules.target());
        if let Parsability::Unparsable(why) = self.parsability {
            // Objects may be on their way to any part of an area, even of a free one.
            let whole =
                |area: &Area| Extent { range: area.range.clone(), role: Role::Condemned, parse: Parse::Unknown(why) };
            return vet_extents(target, self.areas.iter().map(whole).collect());
        }
        if self.heap.family.is_concurrent() {
            return self.traced_extents();
        }
        self.marked_ranges()?;
        let mut buffers: Vec<_> = self.java_threads()?.iter().filter(|thread| !thread.tlab.start.is_null()).collect();
        buffers.sort_unstable_by_key(|thread| thread.tlab.start);
        // During a collection, the thread that asked for it has nothing yet.
        let threads = self.java_threads()?.iter().filter(|_| self.parsability == Parsability::Normal);
        let words = |java: &JavaThread| match java.thread.filter(|_| allocates_in_eden(&self.heap, java)) {
            Some(thread) => conservative_words(&self.heap.vm, &thread, 0),
            None => allocator_words(&self.heap.vm, java),
        };
        let mut allocated = Vec::new();
        for java in threads {
            let own = words(java);
            // The VM thread allocates for the thread that asked for a collection, and hands it the address later.
            if java.state == State::AfterCollection
                && !own.is_empty()
                && self.is_between_collections
                && let Ok(Some(thread)) = vm_thread(&self.heap, self.snapshot.threads())
            {
                allocated
                    .extend(conservative_words(&self.heap.vm, &thread, ALLOCATION_FRAMES).into_iter().map(Address));
            }
            allocated.extend(own.into_iter().map(Address));
        }
        for area in self.areas.iter().filter(|area| !area.used().is_empty()) {
            self.add_area(area, &buffers, &allocated, &mut extents)?;
        }
        if let Parsability::Copying(progress @ (Progress::Midway | Progress::Decided)) = self.parsability {
            extents = self.with_copies(vet_extents(target, extents)?, progress)?;
        }
        vet_extents(target, extents)
    }

    fn add_area(
        &self,
        area: &Area,
        buffers: &[&JavaThread],
        allocated: &[Address],
        extents: &mut Vec<Extent>,
    ) -> Result<()> {
        let (role, vm) = (self.role(area), &self.heap.vm);
        let mut add = |range, parse| extents.push(Extent { range, role, parse });
        // Others may have allocated after such memory, and nothing tells where it ends.
        let unless_allocated = |range: Range<Address>, parse| {
            if allocated.iter().any(|it| range.contains(it)) { UNINITIALIZED } else { parse }
        };
        // A thread in the JVM's own code may have taken the end of any area for an object without a header.
        let may_grow = area.top < area.range.end || area.usage == Usage::Humongous;
        let last = if may_grow && self.has_thread_in_vm()? { Parse::OpenEnded } else { Parse::Whole };
        match area.usage {
            Usage::Eden if self.heap.family == Family::Parallel && vm.flag("UseNUMA") => {
                add(area.used(), Parse::Unknown("with -XX:+UseNUMA, eden has holes that the JVM does not list"));
            }
            Usage::Eden => {
                let mut next = area.range.start;
                let first = buffers.partition_point(|thread| thread.tlab.start < next);
                for thread in buffers[first..].iter().take_while(|thread| thread.tlab.start < area.top) {
                    let bounds = [next, thread.tlab.start, thread.tlab.end, thread.tlab_end, area.top];
                    // Otherwise the thread is halfway through changing buffers.
                    if bounds.is_sorted() {
                        add(next..thread.tlab.start, unless_allocated(next..thread.tlab.start, Parse::Whole));
                        let parse = if thread.is_running() { Parse::OpenEnded } else { Parse::Whole };
                        let doubtful = self.uninitialized(thread)?;
                        add(thread.tlab.start..doubtful.start, parse);
                        add(doubtful, UNINITIALIZED);
                        next = thread.tlab_end;
                    }
                }
                let is_shared = !vm.flag("UseTLAB") && self.java_threads()?.iter().any(JavaThread::is_running);
                add(next..area.top, unless_allocated(next..area.top, if is_shared { Parse::OpenEnded } else { last }));
            }
            Usage::Humongous => {
                // A filler may follow the object, and some JDKs make it a plain array.
                let size = CellDecoder::new(self).cell_at(area.range.start).map_or(u64::MAX, |cell| cell.size);
                add(
                    area.range.start..area.range.start + size.min(area.top - area.range.start),
                    unless_allocated(area.used(), last),
                );
            }
            Usage::Continued => add(area.used(), Parse::Unknown("a thread is making a humongous object here")),
            Usage::Old if self.has_lost_its_marks(area) => {
                add(area.used(), Parse::Unknown("a full collection has taken over the marks that tell its garbage"));
            }
            Usage::Old if self.heap.family != Family::G1 => add(area.used(), last),
            _ => add(area.used(), Parse::Whole),
        }
        Ok(())
    }

    /// The part of a thread's buffer in which objects cannot be told from stale bytes, which may well parse. The known
    /// objects end where it starts, which is short of the top only if the thread could not be run to a safe point.
    fn uninitialized(&self, java: &JavaThread) -> Result<Range<Address>> {
        let top = java.tlab.end;
        // One that waits for its collection has taken nothing, and its stack has the addresses of its last objects.
        let may_allocate = || java.state != State::AfterCollection && is_allocating(&self.heap, java) == Ok(true);
        let Some(thread) = java.thread.filter(|_| may_allocate()) else { return Ok(top..top) };
        let (vm, job) = (&self.heap.vm, Job::default());
        let words =
            if java.state == State::Java { conservative_words(vm, &thread, 0) } else { allocator_words(vm, java) };
        let buffer = Extent { range: java.tlab.clone(), role: Role::Settled, parse: Parse::OpenEnded };
        let walked = walk(self, [&buffer], (&job, "finding a new object"), Vec::new, |cells, batch| {
            cells.extend(batch.entries.iter().map(|entry| (entry.start, matches!(entry.kind, CellKind::Forwarder(_)))));
            ControlFlow::Continue(())
        })?;
        let mut cells = walked.parts.concat();
        cells.extend(walked.unparsed.iter().map(|it| (it.range.start, true)));
        let first_stale = cells.iter().position(|&(_, is_stale)| is_stale);
        cells.truncate(first_stale.map_or(cells.len(), |index| index + 1));
        let Some(held) = cells.iter().rposition(|(start, _)| words.contains(&start.0)) else { return Ok(top..top) };
        let (start, is_last) = (cells[held].0, held + 1 == cells.len());
        Ok(match first_stale {
            None if is_last => top..top,
            // A thread that is known to owe a header has taken all of the rest.
            Some(_) if is_last || java.state == State::Java => start..start,
            _ => start..top,
        })
    }

    fn has_lost_its_marks(&self, area: &Area) -> bool {
        let has_one_bitmap = self.heap.vm.release.g1_bitmaps.is_none();
        self.parsability == Parsability::Marking(Progress::Midway) && has_one_bitmap && area.parsable > area.range.start
    }

    /// Workers copy into buffers of their own, which are not exported, so the copies are found by their forwarders.
    fn with_copies(&self, extents: Vec<Extent>, progress: Progress) -> Result<Vec<Extent>> {
        let (mut condemned, mut others): (Vec<_>, Vec<_>) =
            extents.into_iter().partition(|extent| self.evacuated.contains(extent.range.start));
        let mut copies = self.copies(&condemned)?;
        let is_decided = progress == Progress::Decided;
        if is_decided {
            condemned.clear();
            copies.iter_mut().for_each(|copy| copy.role = Role::Settled);
        } else {
            copies.retain(|copy| !self.evacuated.contains(copy.range.start));
        }
        for extent in &mut others {
            let Range { start, end } = extent.range;
            let first_copy = copies.get(copies.partition_point(|copy| copy.range.start < start));
            let first_copy = first_copy.map(|copy| copy.range.start).filter(|&copy| copy < end);
            let usage = tospace_heap::holding(&self.areas, start, |area| &area.range).map(|area| area.usage);
            match (usage, first_copy) {
                // The forwarders have been wiped already: the collection has either succeeded or failed.
                (Some(Usage::Spare), _) if condemned.is_empty() && !is_decided => extent.role = Role::Settled,
                (Some(Usage::Spare), None) if copies.is_empty() && !is_decided => {
                    extent.parse = Parse::Unknown("the collection is making its first copy, or undoing its work");
                    extent.role = Role::Settled;
                }
                (Some(Usage::Spare | Usage::Survivor), _) => extent.range.end = start,
                // A worker's buffer that holds no copy yet may come before the first.
                (_, Some(copy)) => (extent.range.end, extent.parse) = (copy, Parse::OpenEnded),
                (Some(Usage::Old), None) if !is_decided => extent.parse = Parse::OpenEnded,
                _ => {}
            }
        }
        // What a worker has taken and put no copy in still has the bytes of earlier objects, which may well parse.
        if !is_decided
            && let Some(start) = self.heap.collector.promotion_start()
            && let Some(extent) = others.iter_mut().find(|extent| extent.range.contains(&start))
        {
            let range = start..std::mem::replace(&mut extent.range.end, start);
            let parse = Parse::Unknown("the collector has taken this memory for copies that it has yet to make");
            others.push(Extent { range, role: Role::Copies, parse });
        }
        let mut extents = [condemned, others, copies].concat();
        extents.sort_unstable_by_key(|extent| extent.range.start);
        Ok(extents)
    }

    /// The runs of copies that the forwarders in `condemned` lead to, and of objects that forward to themselves.
    fn copies(&self, condemned: &[Extent]) -> Result<Vec<Extent>> {
        let job = Job::default();
        let walked = walk(self, condemned, (&job, "finding copies"), Vec::new, |copies, batch| {
            copies.extend(batch.entries.iter().filter_map(|entry| Some((batch.forwardee(entry)?, entry.size))));
            ControlFlow::Continue(())
        })?;
        let mut copies: Vec<(Address, u64)> = walked.parts.concat();
        copies.sort_unstable();
        let (mut decoder, mut runs) = (CellDecoder::new(self), Vec::<Extent>::new());
        let registers = || self.snapshot.threads().iter().flat_map(|thread| thread.registers.general);
        for (index, &(start, size)) in copies.iter().enumerate() {
            // G1 forwards an object before it copies it, so the last copy in a worker's buffer may still be stale bytes.
            let is_last = copies.get(index + 1).is_none_or(|next| next.0 != start + size);
            let may_be_stale = is_last && self.heap.family == Family::G1;
            let is_in_register = may_be_stale && registers().any(|value| Address(value) - start < size);
            let is_whole = self.parsability == Parsability::Copying(Progress::Decided)
                || (size < LONG_ARRAY && !may_be_stale)
                || (!is_in_register && decoder.cell_at(start).is_ok_and(|cell| cell.size == size));
            let parse = if is_whole { Parse::Whole } else { Parse::Unknown("the collector is still making this copy") };
            // No extent may reach from one area into the next.
            let starts_area = || self.areas.binary_search_by_key(&start, |area| area.range.start).is_ok();
            match runs.last_mut() {
                Some(run) if run.range.end == start && run.parse == parse && !starts_area() => run.range.end += size,
                Some(run) if run.range.end > start => {}
                _ => runs.push(Extent { range: start..start + size, role: Role::Copies, parse }),
            }
        }
        Ok(runs)
    }
}
