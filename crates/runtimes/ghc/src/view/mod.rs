//! A GHC heap in one snapshot.

mod containers;
mod decoder;
mod fields;
mod libraries;
mod roots;
mod spaces;
mod threads;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use tospace_heap::{
    Extent, Field, HeapError, HeapView, Libraries, Object, Remembered, RootSet, Scanner, Shape, Space, Trace, Types,
    UntypedCollections, vet_extents,
};
use tospace_job::Job;
use tospace_protocol::{Completeness, ThreadDetail, Threads};
use tospace_target::{Address, Memory, Snapshot};

use self::containers::Containers;
use self::decoder::Cells;
use self::libraries::Haskell;
use crate::heap::GcState;
use crate::heap::blocks::Blocks;
use crate::heap::cells::Traces;
use crate::heap::reach::{Heap, SHAPE};
use crate::heap::roots::Roots;
use crate::layout::info::{Kind, closure_type};
use crate::layout::rts::forwardee;
use crate::program::Program;
use crate::program::closures::Closures;

pub struct View {
    program: Arc<Program>,
    snapshot: Arc<Snapshot>,
    has_heap: bool,
    gc_state: GcState,
    blocks: OnceLock<Result<Blocks, HeapError>>,
    spaces: OnceLock<Vec<Space>>,
    extents: OnceLock<Result<Vec<Extent>, HeapError>>,
    roots: OnceLock<Result<Roots, HeapError>>,
    young: OnceLock<Trace>,
    reachable: OnceLock<Trace>,
}

impl View {
    /// There is no `gc_state` before the program has a heap.
    pub fn new(program: Arc<Program>, gc_state: Option<GcState>, snapshot: &Arc<Snapshot>) -> Self {
        Self {
            program,
            snapshot: snapshot.clone(),
            has_heap: gc_state.is_some(),
            gc_state: gc_state.unwrap_or_default(),
            blocks: OnceLock::new(),
            spaces: OnceLock::new(),
            extents: OnceLock::new(),
            roots: OnceLock::new(),
            young: OnceLock::new(),
            reachable: OnceLock::new(),
        }
    }

    fn blocks(&self) -> Result<&Blocks, HeapError> {
        let read = || if self.has_heap { Blocks::read(&self.program, &self.gc_state) } else { Ok(Blocks::default()) };
        self.blocks.get_or_init(read).as_ref().map_err(Clone::clone)
    }

    fn heap(&self) -> Result<Heap<'_>, HeapError> {
        if self.gc_state.is_compacting {
            return Err(HeapError::InCollection("the compactor is rewriting headers and pointers".into()));
        }
        let (program, gc_state, blocks) = (&*self.program, &self.gc_state, self.blocks()?);
        let read = || if self.has_heap { Roots::read(program, blocks, gc_state) } else { Ok(Roots::default()) };
        Ok(Heap { program, gc_state, blocks, roots: self.roots.get_or_init(read).as_ref().map_err(Clone::clone)? })
    }

    /// All that the roots reach. It costs a trace of the whole heap.
    fn reachable(&self, heap: Heap) -> &Trace {
        self.reachable.get_or_init(|| heap.trace(self.memory(), true))
    }

    /// The closures of the groups that are not walked.
    fn traced(&self, heap: Heap) -> &Trace {
        if heap.blocks.traces_all {
            self.reachable(heap)
        } else {
            self.young.get_or_init(|| heap.trace(self.memory(), false))
        }
    }
}

impl Traces for View {
    fn reaches(&self, address: Address) -> bool {
        self.heap().is_ok_and(|heap| self.reachable(heap).marks.contains(address))
    }

    fn has_traced(&self, address: Address) -> bool {
        self.heap().is_ok_and(|heap| self.traced(heap).marks.contains(address))
    }
}

impl HeapView for View {
    fn memory(&self) -> &dyn Memory {
        self.snapshot.uncached()
    }

    fn shape(&self) -> Shape {
        SHAPE
    }

    fn spaces(&self) -> &[Space] {
        self.spaces.get_or_init(|| self.blocks().map(spaces::spaces).unwrap_or_default())
    }

    fn extents(&self) -> Result<&[Extent], HeapError> {
        let list = || {
            let heap = self.heap()?;
            self.traced(heap);
            vet_extents(&*self.snapshot, spaces::extents(heap.blocks))
        };
        self.extents.get_or_init(list).as_deref().map_err(Clone::clone)
    }

    fn decoder(&self) -> Box<dyn Scanner + '_> {
        match self.heap() {
            Ok(heap) => Box::new(Cells::new(self, heap)),
            Err(_) => Box::new(decoder::NoCells),
        }
    }

    /// The gaps of the trace are known once the extents have been asked for, as they are before any walk.
    fn completeness(&self) -> Completeness {
        match (self.blocks(), self.extents.get().and_then(|_| self.heap().ok())) {
            (Err(error), _) => Completeness::lacking(error),
            (_, Some(heap)) => heap.roots.completeness().and(self.traced(heap).completeness.clone()),
            (_, None) => Completeness::COMPLETE,
        }
    }

    fn forwarding_word(&self, word: u64) -> Option<Address> {
        self.gc_state.forwardee(word)
    }

    fn stale_forwarding(&self, object: Address) -> Option<Address> {
        let copy = forwardee(self.memory().u64(object).ok()?)?;
        self.blocks().ok()?.in_use(copy).map(|_| copy)
    }

    fn types(&self) -> Arc<dyn Types> {
        self.program.types.clone()
    }

    fn fields(&self, object: &Object, indices: Range<u64>) -> Result<(Vec<Field>, u64), HeapError> {
        fields::read(&mut Closures::new(&self.program), self.blocks()?, object, indices)
    }

    fn text(&self, object: &Object, limit: usize) -> Result<Option<String>, HeapError> {
        Ok(fields::text(&mut Closures::new(&self.program), object.address, limit))
    }

    fn libraries(&self) -> Option<Box<dyn Libraries + '_>> {
        Some(Box::new(Haskell::new(&self.program, self.blocks().ok()?)))
    }

    fn untyped_collections(&self) -> Option<Box<dyn UntypedCollections + '_>> {
        Some(Box::new(Containers::new(&self.program)))
    }

    fn roots(&self) -> Result<RootSet, HeapError> {
        let heap = self.heap()?;
        Ok(roots::list(heap, self.reachable(heap)))
    }

    fn threads(&self, detail: ThreadDetail, job: &Job) -> Result<Threads, HeapError> {
        threads::list(self.heap()?, detail, job)
    }

    fn remembered(&self) -> Result<Option<Box<dyn Remembered + '_>>, HeapError> {
        let heap = self.heap()?;
        Ok((!heap.blocks.traces_all).then(|| Box::new(heap) as _))
    }

    fn descriptors(&self) -> BTreeMap<String, Address> {
        let names = ["generations", "capabilities", "nurseries", "stable_ptr_table", "RtsFlags"];
        names.into_iter().map(|name| (name.into(), self.program.image.at(name))).collect()
    }

    fn notes(&self) -> Vec<String> {
        let Ok(heap) = self.heap() else { return Vec::new() };
        let counted = match heap.blocks.traces_all {
            true => "Only what the roots reach is counted.",
            false => "Of generation 0, only what the next minor collection would keep is counted.",
        };
        [counted.into()].into_iter().chain(spaces::pinned_note(heap, || self.reachable(heap))).collect()
    }
}

impl Remembered for Heap<'_> {
    fn lacks(&self, holder: &Object, _slot: Address, value: Address) -> bool {
        let generation = |address| self.blocks.group(address).map(|group| group.generation);
        let is_younger =
            generation(value).zip(generation(holder.address)).is_some_and(|(value, holder)| value < holder);
        // A store comes before its barrier. A thread has an `IORef` at hand meanwhile, but perhaps not the runtime's own closures.
        let may_be_storing = || {
            let info = self.program.types.info(holder.type_id);
            match (info.kind, info.closure_type) {
                (Kind::Constructor | Kind::Function, _) => false,
                (_, closure_type::MUT_VAR_CLEAN | closure_type::MUT_VAR_DIRTY) => {
                    self.roots.in_hand.contains(&holder.address)
                }
                _ => !self.gc_state.mutators.is_empty(),
            }
        };
        is_younger && !self.roots.remembered.contains(&holder.address) && !may_be_storing()
    }
}
