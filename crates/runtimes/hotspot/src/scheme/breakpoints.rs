//! The functions at which a collection can be observed. All of them run on the VM thread.

use tospace_heap::HeapError;
use tospace_protocol::Address;
use tospace_symbols::{Module, Symbol, unwind};
use tospace_target::Thread;

use crate::Result;
use crate::collectors::Family;
use crate::collectors::heap::Heap;
use crate::layout::WORD;
use crate::vm::arch;
use crate::vm::missing_symbol;
use crate::vm::releases::{GC_STAGES, GcStage, Release};
use crate::vm::renamed::RENAMED_FUNCTIONS;

/// Runs once, when the JVM has started.
pub const STARTED: &str = "_Z18set_init_completedv";

const G1_SWEEP: &str = "_ZN20VM_G1PauseConcurrent4doitE";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    /// A young or full collection is about to change the heap.
    Begin,
    /// It has found all that lives, with references and finalizers.
    Traced,
    /// Stands in for `Traced` in a full collection that a pause found marking, as that may have gone by. Its address is
    /// on the VM thread's stack.
    MarkingReturns,
    /// A full collection has chosen every new address, and moved nothing yet.
    Forwarded,
    /// A young or full collection has made its last change.
    End,
    /// A full collection is on its way. This and the next spare young collections a stop.
    FullAhead,
    /// G1 may add old regions to the young collection that is on its way.
    MixedAhead,
    /// G1's remark or cleanup pause.
    SweepBegin,
    SweepEnd,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// It copies: a young or a mixed collection.
    Young,
    Full,
    /// It frees old objects in place.
    Sweep,
}

pub struct Breakpoints {
    points: Vec<(Point, Address)>,
    /// The table of methods of the tracer that each kind of collection passes to its stops.
    tracers: [(Kind, Address); 2],
}

impl Breakpoints {
    /// Finds every stop, or says which one this JVM lacks.
    pub fn find(heap: &Heap) -> Result<Self> {
        let (vm, release) = (&heap.vm, heap.vm.release);
        if !vm.is_known() {
            let major = vm.major;
            return Err(HeapError::Unsupported(format!(
                "collections of JDK {major} cannot be followed: {}",
                Release::known()
            )));
        }
        if heap.family == Family::Parallel && vm.int_flag("UseParallelOldGC").is_some() && !vm.flag("UseParallelOldGC")
        {
            return Err(HeapError::Unsupported("collections cannot be followed with -XX:-UseParallelOldGC".into()));
        }
        let (full, forwarded, tracers) = match heap.family {
            Family::Serial => {
                (release.serial_full, release.serial_forwarded, ["_ZTV12DefNewTracer", "_ZTV15SerialOldTracer"])
            }
            Family::Parallel => (
                "_ZN17PSParallelCompact13marking_phaseE",
                "_ZN17PSParallelCompact7compactE",
                ["_ZTV22ParallelScavengeTracer", "_ZTV17ParallelOldTracer"],
            ),
            _ => (release.g1_full.ahead, release.g1_full.forwarded, ["_ZTV11G1NewTracer", release.g1_full.tracer]),
        };
        let mut points = vec![
            (Point::Begin, "_ZN13CollectedHeap20trace_heap_before_gcE"),
            (Point::Traced, "_ZNK8GCTracer25report_gc_reference_statsE"),
            (Point::End, "_ZN13CollectedHeap19trace_heap_after_gcE"),
            (Point::FullAhead, full),
            (Point::Forwarded, forwarded),
        ];
        if heap.family == Family::G1 {
            points.extend([(Point::SweepBegin, G1_SWEEP), (Point::SweepEnd, release.gc_active_end)]);
        }
        let names =
            points.iter().map(|&(_, name)| name).chain(tracers).chain([release.g1_full.caller, release.g1_mixed]);
        let found = Found::among(&vm.library, names.chain(release.g1_choosers.iter().copied()));
        if heap.family == Family::G1 {
            // G1 may rightly skip these two stops, so nothing would show at run time that one had been inlined.
            // A dump carries no code, and needs the stops only to know that the collector's frames can be told.
            if vm.modules.target().is_live() && !found.calls(release.g1_full.caller, forwarded) {
                return Err(missing_symbol(&vm.library, forwarded));
            }
            if release.g1_choosers.iter().all(|chooser| found.calls(chooser, release.g1_mixed)) {
                points.push((Point::MixedAhead, release.g1_mixed));
            }
            heap.collector.collection_set()?;
            heap.collector.full_marks()?;
        }
        // Objects point past the first two words of their table.
        let table = |name| found.get(name).map(|symbol| symbol.address + 2 * WORD);
        Ok(Self {
            tracers: [(Kind::Young, table(tracers[0])?), (Kind::Full, table(tracers[1])?)],
            points: points
                .into_iter()
                .map(|(point, name)| Ok((point, found.get(name)?.address)))
                .collect::<Result<_>>()?,
        })
    }

    /// `None` if this collector has no such point.
    pub fn address(&self, point: Point) -> Option<Address> {
        self.points.iter().find(|(it, _)| *it == point).map(|&(_, address)| address)
    }

    /// The point that a thread has hit, and the kind of collection if the point tells it.
    pub fn identify(&self, heap: &Heap, thread: &Thread) -> Result<Option<(Point, Option<Kind>)>> {
        let Some(&(point, _)) = self.points.iter().find(|(_, address)| *address == thread.registers.pc()) else {
            return Ok(None);
        };
        let by_tracer = |argument| -> Result<_> {
            let table = heap.vm.memory().pointer(Address(thread.registers.argument(argument)))?;
            Ok(self.tracers.iter().find(|(_, known)| *known == table).map(|&(kind, _)| kind))
        };
        let kind = match point {
            Point::Begin | Point::End => by_tracer(1)?,
            Point::Traced => by_tracer(0)?,
            Point::MarkingReturns | Point::Forwarded => Some(Kind::Full),
            Point::SweepBegin | Point::SweepEnd => Some(Kind::Sweep),
            Point::FullAhead | Point::MixedAhead => None,
        };
        Ok(Some((point, kind)))
    }
}

/// Symbols by the start of their names, from one pass over the table.
struct Found<'a> {
    library: &'a Module,
    symbols: Vec<Symbol<'a>>,
}

impl<'a> Found<'a> {
    fn among(library: &'a Module, names: impl Iterator<Item = &'static str>) -> Self {
        let mut symbols = library.symbols_starting_with(&Vec::from_iter(names.flat_map(spellings)));
        // A name with a dot is a part that the compiler split off.
        symbols.retain(|symbol| !symbol.name.contains('.'));
        Self { library, symbols }
    }

    fn get(&self, name: &'static str) -> Result<Symbol<'a>> {
        let found =
            spellings(name).find_map(|name| self.symbols.iter().find(|symbol| symbol.name.starts_with(name)).copied());
        found.ok_or_else(|| missing_symbol(self.library, name))
    }

    /// By the code in the library's file, which a core may lack and another debugger may have patched.
    fn calls(&self, caller: &'static str, callee: &'static str) -> bool {
        let (Ok(caller), Ok(callee), Some(text)) = (self.get(caller), self.get(callee), self.library.section(".text"))
        else {
            return false;
        };
        let code =
            text.data.get((caller.address - text.address) as usize..).and_then(|rest| rest.get(..caller.size as usize));
        code.is_some_and(|code| arch::calls(code, caller.address, callee.address))
    }
}

fn spellings(name: &'static str) -> impl Iterator<Item = &'static str> {
    [name].into_iter().chain(RENAMED_FUNCTIONS.iter().filter(move |(now, _)| *now == name).map(|&(_, former)| former))
}

/// The stage of a collection that the VM thread's stack shows, and the address to which that stage's function returns.
pub fn stage(heap: &Heap, vm_thread: &Thread) -> Option<(GcStage, Address)> {
    unwind(&heap.vm.modules, vm_thread, None).frames.windows(2).find_map(|frames| {
        let function = heap.vm.library.symbol_at(frames[0].site())?.name;
        GC_STAGES.iter().find(|(name, _)| function.starts_with(name)).map(|&(_, stage)| (stage, frames[1].pc))
    })
}
