//! Tracing generation 0, or the whole heap with the static closures.

use tospace_heap::{
    BadCell, Cell, CellKind, Decoder, EdgeKind, Encoding, HeapError, Object, Shape, Slots, Trace, TraceRoots, trace,
};
use tospace_target::{Address, Memory};

use super::GcState;
use super::blocks::Blocks;
use super::cells::Starts;
use super::roots::{Roots, entered_cafs};
use crate::layout::info::{HEAD, Info, Kind, closure_type};
use crate::layout::rts::{WORD, forwardee, number, untag};
use crate::program::Program;
use crate::program::closures::Closures;
use crate::program::stages::Stage;

pub const SHAPE: Shape = Shape {
    alignment: WORD,
    header_before: 0,
    head_bytes: HEAD,
    pointers: Encoding::PLAIN,
    decodes_slots: true,
    foreign_pointers: false,
};

/// What a trace or a walk reads.
#[derive(Clone, Copy)]
pub struct Heap<'a> {
    pub program: &'a Program,
    pub gc_state: &'a GcState,
    pub blocks: &'a Blocks,
    pub roots: &'a Roots,
}

impl Heap<'_> {
    /// With `all`, past generation 0 too. Weak pointers are followed, so that all that a closure points to is found.
    pub fn trace(self, memory: &dyn Memory, all: bool) -> Trace {
        let (roots, mut closures) = (self.roots, Closures::new(self.program));
        let mut from = TraceRoots {
            certain: roots.exact.iter().map(|word| word.target).collect(),
            uncertain: roots.scanned.iter().map(|word| word.target).collect(),
        };
        if !all {
            from.certain.extend(&roots.remembered);
        } else {
            from.certain.extend(&roots.srts);
            if self.gc_state.mutators.iter().any(|mutator| mutator.haskell.is_some()) {
                from.uncertain.extend(entered_cafs(&mut closures, self.blocks).unwrap_or_default());
            }
        }
        from.certain.retain(|&root| self.program.image.data.contains(&root) || self.blocks.in_use(root).is_some());
        let ranges = [self.program.image.data.clone(), self.blocks.range.clone()];
        let tracer =
            || Tracer { heap: self, all, closures: Closures::new(self.program), starts: Starts::default(), last: None };
        // A walker's worker may be the one to ask. If it helped, it could take up another task that waits for this trace.
        let run = || trace(memory, SHAPE, &ranges, from, tracer);
        let in_own_pool = || match rayon::ThreadPoolBuilder::new().build() {
            Ok(pool) => pool.install(run),
            Err(_) => run(),
        };
        std::thread::scope(|scope| scope.spawn(in_own_pool).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Appends the pointers that are a closure's own. Of one that `is_doubtful`, only those that `is_closure` accepts.
    #[inline]
    pub fn slots(
        &self,
        closures: &mut Closures,
        (start, info, head): (Address, &Info, &[u8]),
        is_doubtful: bool,
        is_closure: impl FnMut(&mut Closures, Address) -> bool,
        into: &mut Vec<Slots>,
    ) -> Result<(), HeapError> {
        match info.kind {
            Kind::Stack if self.roots.innermost_chunks.contains(&start) => Ok(()),
            // The key of one that has just been found dead is gone, and the header is yet to say so.
            Kind::Weak if self.gc_state.stage >= Stage::Traced && !self.roots.weak_pointers.contains(&start) => Ok(()),
            _ if is_doubtful => vetted_slots(closures, (start, info, head), is_closure, into),
            _ => closures.slots(start, info, head, into),
        }
    }

    pub fn is_being_written(&self, start: Address, info: &Info) -> bool {
        let is_young = || self.blocks.group(start).is_some_and(|group| group.generation == 0);
        !self.roots.in_hand.is_empty() && self.roots.is_being_written(start, info.kind, is_young())
    }
}

#[cold]
fn vetted_slots(
    closures: &mut Closures,
    (start, info, head): (Address, &Info, &[u8]),
    mut is_closure: impl FnMut(&mut Closures, Address) -> bool,
    into: &mut Vec<Slots>,
) -> Result<(), HeapError> {
    let (mut runs, words) = (Vec::new(), info.size(head, closures.program.image.way).unwrap_or(0) / WORD);
    if closures.slots(start, info, head, &mut runs).is_err() {
        runs = vec![Slots::strong(WORD, words.saturating_sub(1))];
    }
    for run in runs {
        let values = closures.program.memory().words(start + run.offset, run.count.min(words) as usize)?;
        let kept = values.into_iter().zip(0..).filter(|&(word, _)| is_closure(closures, untag(word)));
        into.extend(kept.map(|(_, index)| Slots { offset: run.offset + index * WORD, count: 1, ..run }));
    }
    Ok(())
}

struct Tracer<'a> {
    heap: Heap<'a>,
    all: bool,
    closures: Closures<'a>,
    starts: Starts,
    /// The table of the cell that was last parsed; `None` for a forwarder.
    last: Option<Info>,
}

impl Tracer<'_> {
    #[inline]
    fn follows(&self, target: Address) -> bool {
        match self.heap.blocks.in_use(target) {
            Some(group) => self.all || group.generation == 0,
            None => self.all && self.heap.program.image.data.contains(&target),
        }
    }
}

impl Decoder for Tracer<'_> {
    #[inline]
    fn cell(&mut self, start: Address, head: &[u8]) -> Result<Cell, BadCell> {
        let header = number::<8>(head, 0);
        self.last = self.closures.info(header);
        let group = self.heap.blocks.group(start);
        // A stale pointer may lead to any word. What is accepted here must be a cell to the walker too.
        let (type_id, size) = match self.last {
            None if self.heap.gc_state.forwardee(header).is_some() => (Default::default(), WORD),
            Some(info) if group.is_none() || !info.is_static() => {
                (info.type_id, info.size(head, self.heap.program.image.way).ok_or(BadCell::Size)?)
            }
            _ => return Err(BadCell::Header),
        };
        match group {
            Some(group) if size > group.top - start => Err(BadCell::Size),
            _ => Ok(Cell { size, kind: CellKind::Object(type_id) }),
        }
    }

    fn forwardee(&mut self, _start: Address, head: &[u8]) -> Option<Address> {
        forwardee(number::<8>(head, 0))
    }

    #[inline]
    fn slots(&mut self, object: &Object, head: &[u8], into: &mut Vec<Slots>) -> Result<(), HeapError> {
        let Self { heap, all, closures, starts, last: Some(info) } = self else { return Ok(()) };
        let start = object.address;
        // An old array is always remembered, and its header says whether it has been written.
        let is_clean =
            matches!(info.closure_type, closure_type::MUT_ARR_PTRS_CLEAN | closure_type::SMALL_MUT_ARR_PTRS_CLEAN);
        let is_old = || heap.blocks.group(start).is_some_and(|group| group.generation > 0);
        if is_clean && !*all && is_old() && !heap.roots.in_hand.contains(&start) {
            return Ok(());
        }
        let is_closure = |closures: &mut Closures, target| starts.contains(closures, heap.blocks, target);
        heap.slots(closures, (start, info, head), heap.is_being_written(start, info), is_closure, into)
    }

    #[inline]
    fn edge(&mut self, word: u64, _kind: EdgeKind) -> Option<(Address, EdgeKind)> {
        self.follows(untag(word)).then(|| (untag(word), EdgeKind::Strong))
    }

    #[inline]
    fn implicit_references(&mut self, object: &Object, head: &[u8], into: &mut Vec<Address>) -> Result<(), HeapError> {
        match self.last {
            None => into.extend(forwardee(number::<8>(head, 0))),
            Some(info) if matches!(info.kind, Kind::Stack | Kind::ApStack) => {
                if self.all && !self.heap.roots.innermost_chunks.contains(&object.address) {
                    let frames = self.closures.stack(object.address, &info, head).map(|it| it.2).unwrap_or_default();
                    into.extend(frames.starts.iter().filter_map(|(_, frame)| frame.srt));
                }
            }
            Some(info) => into.extend(info.srt),
        }
        into.retain(|&target| self.follows(target));
        Ok(())
    }
}
