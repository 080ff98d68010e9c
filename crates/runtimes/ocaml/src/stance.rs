//! What a stopped thread is doing to the heap.
//!
//! OCaml has no safepoint flag to read. The thread's native frames, down to the first OCaml one, say whether its
//! domain's state is up to date and which of the heap's invariants hold.

use tospace_symbols::{StackFrame, Unwinder};
use tospace_target::{Address, Thread};

use super::amd64;
use super::program::Program;
use super::release::v4;

const MOST_NATIVE_FRAMES: usize = 10_000;

/// A set of things that a thread is in the middle of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Doing(u16);

impl Doing {
    pub const NOTHING: Self = Self(0);
    /// The minor heap's cells do not parse.
    pub const SHAPING_MINOR: Self = Self(1);
    /// The major heap's do not.
    pub const SHAPING_MAJOR: Self = Self(2);
    /// Some block has fields that are not values yet.
    pub const FILLING: Self = Self(4);
    /// A store has been made and is not yet remembered.
    pub const STORING: Self = Self(8);
    /// A stack or a list of roots is changing.
    pub const SWITCHING: Self = Self(16);
    /// C code may have the youngest block, with its fields still to be set.
    pub const RUNNING_C: Self = Self(32);
    pub const COLLECTING_MINOR: Self = Self(64);
    /// OCaml 5 has got past the start of a minor collection.
    pub const PROMOTING: Self = Self(128);
    pub const SLICING: Self = Self(256);
    pub const COMPACTING: Self = Self(512);
    /// The callers of this function are ready for a collection, so they are in the middle of nothing.
    const SAFE_POINT: Self = Self(1024);
    /// OCaml 4 may call its compactor from here by a jump, which leaves no frame that a stripped program can name.
    const MAY_COMPACT: Self = Self(2048);

    /// What is soon over, and spoils an answer.
    pub const PASSING: Self =
        Self::SHAPING_MINOR.and(Self::SHAPING_MAJOR).and(Self::FILLING).and(Self::STORING).and(Self::SWITCHING);

    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn any(self, of: Self) -> bool {
        self.0 & of.0 != 0
    }

    pub fn of_all(stances: &[Stance]) -> Self {
        stances.iter().fold(Self::NOTHING, |all, stance| all.and(stance.doing))
    }
}

/// The runtime's functions, by the start of their names. The first row that matches counts.
#[rustfmt::skip]
const FUNCTIONS: &[(Doing, &[&str])] = &[
    (Doing::COLLECTING_MINOR.and(Doing::PROMOTING).and(Doing::SAFE_POINT), &["caml_empty_minor_heap_promote"]),
    (Doing::COLLECTING_MINOR.and(Doing::SAFE_POINT), &["caml_stw_empty_minor_heap"]),
    (Doing::SLICING.and(Doing::SAFE_POINT), &["caml_major_collection_slice", "caml_finish_major_cycle"]),
    (Doing::MAY_COMPACT, &["caml_compact_heap_maybe", "caml_gc_compaction", "caml_gc_full_major", "caml_gc_major"]),
    (Doing::SHAPING_MAJOR.and(Doing::COMPACTING), &["caml_compact_heap", "do_compaction"]),
    (Doing::SAFE_POINT, &[
        "caml_empty_minor_heap", "caml_gc_dispatch", "caml_check_urgent_gc", "caml_handle_gc_interrupt",
        "caml_poll_gc_work", "caml_do_pending_actions", "caml_process_pending", "caml_enter_blocking_section",
        "caml_leave_blocking_section", "caml_minor_collection", "caml_read_fd", "caml_try_run_on_all_domains",
    ]),
    (Doing::SHAPING_MAJOR, &[
        "caml_alloc_shr", "caml_shared_try_alloc", "caml_sweep", "pool_sweep", "caml_cycle_heap",
        "caml_teardown_shared_heap",
    ]),
    (Doing::SHAPING_MINOR.and(Doing::SHAPING_MAJOR), &["intern_", "caml_input_val", "caml_obj_truncate"]),
    (Doing::SHAPING_MINOR.and(Doing::FILLING), &[
        "caml_alloc", "caml_make_vect", "caml_make_array", "caml_array_", "caml_uniform_array_", "caml_obj_",
        "caml_update_dummy", "caml_ephe", "caml_weak_",
    ]),
    (Doing::SHAPING_MINOR, &[
        "caml_garbage_collection", "caml_copy_double", "caml_floatarray_", "caml_make_float_vect", "caml_atomic_make",
        "caml_set_minor_heap_size", "caml_reallocate_minor_heap", "caml_add_float", "caml_sub_float",
        "caml_mul_float", "caml_div_float", "caml_neg_float", "caml_abs_float", "caml_float_of_int",
    ]),
    (Doing::STORING, &["caml_modify", "caml_initialize", "caml_atomic_"]),
    (Doing::SWITCHING, &[
        "caml_skiplist_", "caml_try_realloc_stack", "caml_continuation_", "caml_raise", "caml_callback",
        "caml_final_register", "caml_thread_remove",
    ]),
];

/// A thread in OCaml code, or in a `noalloc` call from it: its domain's state is stale.
pub struct Running {
    pub state: Address,
    /// The lowest block that is whole; `None` if the state has it after all.
    pub young_ptr: Option<Address>,
}

pub struct Stance {
    pub thread: Thread,
    pub doing: Doing,
    /// The innermost OCaml frame.
    pub frame: Option<StackFrame>,
    pub running: Option<Running>,
}

/// A thread's frames above its innermost OCaml frame, and that frame.
pub fn native_frames(program: &Program, thread: &Thread) -> (Vec<StackFrame>, Option<StackFrame>) {
    let mut native: Vec<StackFrame> = Vec::new();
    for mut frame in Unwinder::new(&program.modules, thread, None).take(MOST_NATIVE_FRAMES) {
        // OCaml 5 describes its switches of stack as signal frames, to get debuggers past them.
        frame.interrupted &= native.last().is_none_or(|callee| !program.is_glue(callee.pc));
        if program.is_ocaml_code(frame.site()) {
            return (native, Some(frame));
        }
        native.push(frame);
    }
    (native, None)
}

impl Stance {
    /// At any of `stops` the heap is whole, whatever the functions around it do next.
    pub fn of(program: &Program, thread: &Thread, stops: &[Address]) -> Self {
        let (native, frame) = native_frames(program, thread);
        let pc = thread.registers.pc();
        let blocked = program.with_code(pc, 2, |code| code.holds(&amd64::SYSCALL)) == Some(true);
        let mut stance = Self { thread: *thread, doing: Doing::NOTHING, frame, running: None };

        let mut safe = stops.contains(&pc);
        for (depth, frame) in native.iter().enumerate().skip(safe.into()) {
            let symbol = program.module.symbol_at(frame.site());
            let name = symbol.map_or("", |symbol| symbol.name);
            let row = FUNCTIONS.iter().find(|(_, starts)| starts.iter().any(|start| name.starts_with(start)));
            let doing = row.map_or(Doing::NOTHING, |&(doing, _)| doing);
            stance.add(if safe { Doing(doing.0 & !Doing::PASSING.0) } else { doing });
            safe |= doing.any(Doing::SAFE_POINT);
            if depth == 0 {
                stance.add(innermost(program, pc, name));
            }
        }
        if stops.contains(&pc) {
            return stance;
        }
        if !program.series.is_multicore() {
            stance.add(slice_work(program, stance.doing));
        }
        // Code that is in no file has no unwinding tables, and may have been called without saving the registers.
        if stance.frame.is_none() && !blocked && native.last().is_none_or(|last| program.modules.at(last.pc).is_none())
        {
            stance.add(Doing::SHAPING_MINOR.and(Doing::SWITCHING));
        }
        if let Some(frame) = stance.frame.clone().filter(|frame| is_running(program, frame)) {
            stance.running = running(program, &frame);
            if stance.running.is_none() {
                stance.add(Doing::SHAPING_MINOR.and(Doing::SWITCHING));
            }
        } else if stance.frame.is_some() && !safe && !blocked {
            stance.add(Doing::RUNNING_C);
        }
        stance
    }

    fn add(&mut self, doing: Doing) {
        self.doing = self.doing.and(doing);
    }
}

/// What matters only in the function that is running, and not in those that it calls.
fn innermost(program: &Program, pc: Address, name: &str) -> Doing {
    if program.is_glue(pc) {
        return Doing::SHAPING_MINOR.and(Doing::SWITCHING);
    }
    let forwarding = || {
        // Domains that share a collection mark a block as being copied, and its size is then nowhere to be read.
        let shared = super::position::shares_collection(program).unwrap_or(true);
        let start = program.module.symbol_at(pc).map_or(pc, |symbol| symbol.address);
        shared || program.with_code(pc, pc - start, |code| code.is_past_clearing(start, pc)) != Some(false)
    };
    match name.trim_start_matches("caml_") {
        name if ["oldify_one", "try_update_object_header"].iter().any(|it| name.starts_with(it)) && forwarding() => {
            Doing::SHAPING_MINOR
        }
        // OCaml 4 empties the minor heap some instructions before it counts the collection.
        "empty_minor_heap" | "final_empty_young" if !program.series.is_multicore() => Doing::SWITCHING,
        name if name.starts_with("thread_") => Doing::SWITCHING,
        _ => Doing::NOTHING,
    }
}

/// OCaml 4's sweeper and compactor are local functions, so they are told by the phase.
fn slice_work(program: &Program, doing: Doing) -> Doing {
    let phase = || program.read("caml_gc_phase").map(|word| word as u32);
    let sweeping = doing.any(Doing::SLICING) && phase() == Ok(v4::PHASE_SWEEP);
    let compacting = doing.any(Doing::MAY_COMPACT) && !program.module.has_symtab() && phase() == Ok(v4::PHASE_IDLE);
    if sweeping || compacting { Doing::SHAPING_MAJOR } else { Doing::NOTHING }
}

/// Every call that brings the domain's state up to date has a frame descriptor, and a `noalloc` call has none.
fn is_running(program: &Program, frame: &StackFrame) -> bool {
    frame.interrupted || program.descriptors.find(program, frame.pc).is_ok_and(|found| found.is_none())
}

fn running(program: &Program, frame: &StackFrame) -> Option<Running> {
    let state = Address(frame.registers[amd64::STATE]?);
    let young_ptr = Address(frame.registers[amd64::YOUNG_PTR]?);
    if !frame.interrupted {
        return Some(Running { state, young_ptr: Some(young_ptr) });
    }
    let helpers = ["caml_alloc1", "caml_alloc2", "caml_alloc3", "caml_allocN"].map(|name| program.find(name));
    program.with_code(frame.pc, amd64::ALLOCATION_REACH, |code| {
        if code.at(frame.pc).starts_with(&amd64::RELOAD_YOUNG_PTR) {
            return Some(Running { state, young_ptr: None });
        }
        let unborn = code.unborn_bytes(frame.pc, helpers)?;
        let collects = code.is_calling(frame.pc, program.find("caml_call_gc")?);
        (!collects).then_some(Running { state, young_ptr: Some(young_ptr + unborn) })
    })?
}
