//! Objects from a trace of the roots, for a heap whose dead objects cannot be parsed.
//!
//! Reading the target costs most, so the trace goes by address: a worker takes a chunk of the heap, and scans all the
//! grey objects in it, and those that they lead to there, before it goes on to another.

mod marks;
mod reader;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rayon::prelude::*;
use tospace_protocol::{Address, Completeness};
use tospace_target::Memory;

pub use self::marks::{CHUNK, Marks};
use self::reader::{Fault, Reader};
use crate::{Decoder, EdgeKind, Shape};

/// Where a trace begins.
#[derive(Default)]
pub struct TraceRoots {
    /// Each is the address of a live object, or else the heap is damaged.
    pub certain: Vec<Address>,
    /// Words of a conservative scan, and weak roots.
    pub uncertain: Vec<Address>,
}

pub struct Trace {
    /// The cells that were reached. One that does not parse is among them, so that a walk reports it.
    pub marks: Marks,
    /// Those of them that only an uncertain root, or a reference that is not strong, leads to. They are sorted.
    pub uncertain: Vec<Address>,
    pub completeness: Completeness,
}

/// Finds the objects that the roots lead to. They lie in `ranges`, no two of which share an aligned [`CHUNK`].
///
/// An uncertain root, or a reference that is not strong, may lead to a dead object or to none. What it alone reaches counts
/// only if all of that is sound: each cell parses, overlaps no other, and has strong references only to such cells.
///
/// It takes two bits of memory for each unit of alignment. Each decoder must parse whatever it is shown.
pub fn trace<D: Decoder + Send>(
    memory: &dyn Memory,
    shape: Shape,
    ranges: &[Range<Address>],
    roots: TraceRoots,
    decoder: impl Fn() -> D,
) -> Trace {
    let marks = Marks::new(shape.alignment, ranges);
    let worker = || Worker {
        marks: &marks,
        reader: Reader::new(memory, shape, decoder()),
        header_before: shape.header_before,
        stack: Vec::new(),
        queued: Vec::new(),
        uncertain: Vec::new(),
        completeness: Completeness::COMPLETE,
    };
    let mut workers = Vec::from_iter(std::iter::repeat_with(worker).take(rayon::current_num_threads()));
    let mut round = Vec::from_iter(roots.certain.iter().filter_map(|&root| marks.shade(root - shape.header_before)));
    while !round.is_empty() {
        round.sort_unstable();
        let next = AtomicUsize::new(0);
        let work = |worker: &mut Worker<D>| {
            while let Some(&chunk) = round.get(next.fetch_add(1, Relaxed)) {
                worker.drain(chunk);
            }
        };
        // A long list has a round for each chunk that it passes through.
        if round.len() < 4 {
            work(&mut workers[0])
        } else {
            workers.par_iter_mut().for_each(work)
        }
        round = workers.iter_mut().flat_map(|worker| worker.queued.drain(..)).collect();
    }

    let (mut uncertain, mut completeness) = (roots.uncertain, Completeness::COMPLETE);
    for worker in &mut workers {
        uncertain.append(&mut worker.uncertain);
        completeness.merge(std::mem::replace(&mut worker.completeness, Completeness::COMPLETE));
    }
    let mut reached = Vec::new();
    while !uncertain.is_empty() {
        uncertain.sort_unstable();
        uncertain.dedup();
        reached.extend(uncertain.into_iter().flat_map(|root| workers[0].try_from(root - shape.header_before)));
        uncertain = std::mem::take(&mut workers[0].uncertain);
    }
    drop(workers);
    reached.sort_unstable();
    Trace { marks, uncertain: reached, completeness }
}

struct Worker<'a, D> {
    marks: &'a Marks,
    reader: Reader<'a, D>,
    header_before: u64,
    /// Marked cells that are yet to be scanned.
    stack: Vec<Address>,
    /// The chunks that it has given their first grey cell.
    queued: Vec<usize>,
    /// Where the references that are not strong lead.
    uncertain: Vec<Address>,
    completeness: Completeness,
}

impl<D: Decoder> Worker<'_, D> {
    fn drain(&mut self, index: usize) {
        let Self { marks, reader, stack, queued, uncertain, .. } = self;
        let (chunk, header_before) = (marks.chunk(index), self.header_before);
        for grey in chunk.take_grey() {
            stack.push(grey);
            while let Some(cell) = stack.pop() {
                let outcome = reader.scan(cell, &chunk.range, |target, kind| {
                    let start = target - header_before;
                    if kind != EdgeKind::Strong {
                        uncertain.push(target);
                    } else if chunk.has_room_for(start) {
                        stack.extend(chunk.mark(start).then_some(start));
                    } else {
                        queued.extend(marks.shade(start));
                    }
                });
                if let Err(Fault::Undecoded(error)) = outcome {
                    self.completeness.lack(format_args!("some objects may be missing: {error}"));
                }
            }
        }
    }

    /// Marks all that a cell leads to, or nothing, and gives the cells that it marked.
    fn try_from(&mut self, start: Address) -> Vec<Address> {
        if !self.marks.chunk_at(start).is_some_and(|chunk| chunk.mark(start)) {
            return Vec::new();
        }
        let (mut marked, uncertain) = (vec![start], self.uncertain.len());
        self.stack.push(start);
        while let Some(cell) = self.stack.pop() {
            if self.scan_if_sound(cell, &mut marked).is_none() {
                marked.iter().for_each(|&cell| self.marks.unmark(cell));
                self.uncertain.truncate(uncertain);
                self.stack.clear();
                return Vec::new();
            }
        }
        marked
    }

    fn scan_if_sound(&mut self, cell: Address, marked: &mut Vec<Address>) -> Option<()> {
        let Self { marks, reader, stack, uncertain, header_before, .. } = self;
        let range = &marks.chunk_at(cell)?.range;
        let end = cell + reader.size(cell, range)?;
        let before = if cell > range.start { marks.at_or_before(cell - 1) } else { None };
        let is_inside =
            before.is_some_and(|before| reader.size(before, range).is_some_and(|size| before + size > cell));
        if is_inside || marks.next(cell + 1..end).is_some() {
            return None;
        }
        let mut is_sound = true;
        let outcome = reader.scan(cell, range, |target, kind| {
            let start = target - *header_before;
            match marks.chunk_at(start) {
                _ if kind != EdgeKind::Strong => uncertain.push(target),
                Some(chunk) if chunk.mark(start) => {
                    stack.push(start);
                    marked.push(start);
                }
                Some(_) => {}
                None => is_sound = false,
            }
        });
        (outcome.is_ok() && is_sound).then_some(())
    }
}
