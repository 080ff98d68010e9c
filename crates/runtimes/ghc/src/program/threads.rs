//! What each of the kernel's threads is doing to the heap.

use std::ops::Range;

use tospace_heap::HeapError;
use tospace_symbols::{StackFrame, Unwinder};
use tospace_target::{Address, Registers, Thread};

use super::Program;
use super::stages::{Stage, Stages};
use super::state::Record;
use crate::layout::rts::{capability, register, untag};

const MOST_NATIVE_FRAMES: usize = 1000;
/// Haskell code spills registers from the top of the native stack on. So many bytes hold all but the rarest spills.
const SPILLS: u64 = 512;
const MOST_SCANNED: u64 = 256 << 10;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// Where a failed heap check leads. It makes the next block the current one, and only then empties it.
const NEXT_BLOCK: &str = "stg_gc_noregs";
/// The starts of the names of the runtime's functions that rewrite a stack, a list of threads or the nursery's bounds.
const REWRITING: [&str; 7] = [
    "threadStack",
    "threadPaused",
    "raiseAsync",
    "raiseException",
    "createThread",
    "setNumCapabilities",
    "stackSqueeze",
];

pub struct NativeThread {
    pub thread: Thread,
    pub stage: Stage,
    /// The frame of Haskell code, or else the outermost that could be found.
    last: StackFrame,
    is_in_system_call: bool,
    is_rewriting: bool,
    has_failed_check: bool,
}

impl NativeThread {
    pub fn of(program: &Program, stages: &Stages, thread: &Thread) -> Self {
        let around = program.memory().bytes_up_to(thread.registers.pc() - 2, 4);
        let is_in_system_call = around.chunks(2).any(|bytes| bytes == SYSCALL);
        let (mut stage, mut last, mut is_rewriting) = (None, StackFrame::default(), false);
        for frame in Unwinder::new(&program.modules, thread, Some(program)).take(MOST_NATIVE_FRAMES) {
            let symbol = program.image.module().and_then(|module| module.symbol_at(frame.site()));
            is_rewriting |= symbol.is_some_and(|symbol| REWRITING.iter().any(|start| symbol.name.starts_with(start)));
            (stage, last) = (stage.or(stages.at(frame.pc)), frame);
        }
        let innermost = program.image.module().and_then(|module| module.symbol_at(thread.registers.pc()));
        let has_failed_check = innermost.is_some_and(|symbol| symbol.name == NEXT_BLOCK);
        Self {
            thread: *thread,
            stage: stage.unwrap_or_default(),
            last,
            is_in_system_call,
            is_rewriting,
            has_failed_check,
        }
    }

    /// Whether it is in the middle of something that is soon over, and that leaves a gap in an answer.
    pub fn is_at_safe_point(&self, program: &Program) -> bool {
        let whitehole = program.image.at("stg_WHITEHOLE_info");
        let is_locked = |&word: &u64| program.memory().pointer(untag(word)) == Ok(whitehole);
        self.stage != Stage::Outside
            || self.is_in_system_call
            || !self.is_rewriting && !self.thread.registers.general.iter().any(is_locked)
    }

    fn holds(&self, program: &Program, capability: &Record) -> bool {
        if !program.image.way.is_threaded {
            return self.uses(capability) || self.thread.id.0 == program.modules.target().pid();
        }
        // A task starts with its `pthread_t`, which is its thread pointer.
        program.memory().pointer(capability.pointer(capability::RUNNING_TASK))
            == Ok(self.thread.registers.thread_pointer)
    }

    fn uses(&self, capability: &Record) -> bool {
        self.last.registers[register::BASE] == Some((capability.address + capability::REGISTERS).0)
    }
}

/// A thread that was stopped while it was changing the heap. No table says which of its words are pointers.
#[derive(Clone, Debug, Default)]
pub struct Mutator {
    pub thread: Thread,
    pub native_stack: Range<Address>,
    /// `None` in the scheduler, where the capability's own state is up to date.
    pub haskell: Option<Running>,
}

/// A Haskell thread whose stack pointer and allocation pointer are in registers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Running {
    pub tso: Address,
    /// The descriptor of the block in which it allocates.
    pub nursery: Address,
    /// Each is `None` if the native stack could not be unwound to the Haskell code.
    pub sp: Option<Address>,
    pub hp: Option<Address>,
    /// True if `hp` may still be in the block before `nursery`, whose descriptor may be from before the last collection.
    pub is_changing_blocks: bool,
}

pub fn mutators(program: &Program, threads: &[NativeThread]) -> Result<Vec<Mutator>, HeapError> {
    let mut mutators = Vec::new();
    for capability in program.capabilities()? {
        let tso = capability.pointer(capability::CURRENT_TSO);
        let is_in_haskell = capability.number::<1>(capability::IN_HASKELL) != 0 && !tso.is_null();
        let holders = threads.iter().filter(|thread| thread.holds(program, &capability));
        for holder in holders.filter(|holder| is_in_haskell || !holder.is_in_system_call) {
            let saved = |index: usize| holder.last.registers[index].filter(|_| holder.uses(&capability)).map(Address);
            let nursery = capability.pointer(capability::CURRENT_NURSERY);
            let start = holder.thread.registers.sp() - Registers::RED_ZONE;
            mutators.push(Mutator {
                thread: holder.thread,
                native_stack: start..start + (holder.last.sp + SPILLS - start).min(MOST_SCANNED),
                haskell: is_in_haskell.then(|| Running {
                    tso,
                    nursery,
                    sp: saved(register::SP),
                    hp: saved(register::HP),
                    is_changing_blocks: holder.has_failed_check && capability.number::<8>(capability::HP_ALLOC) == 0,
                }),
            });
        }
    }
    Ok(mutators)
}
