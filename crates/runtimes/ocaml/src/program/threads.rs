//! What a stopped thread is doing to the heap.
//!
//! OCaml has no safepoint flag to read. The thread's native frames, down to the first OCaml one, say whether its
//! domain's state is up to date and which of the heap's invariants hold.

use tospace_symbols::{StackFrame, Unwinder};
use tospace_target::{Address, Thread};

use super::Program;
use super::domain::shares_collection;
use crate::layout::amd64;
use crate::layout::release::v4;

const MOST_NATIVE_FRAMES: usize = 10_000;

/// A set of things that a thread is in the middle of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity(u16);

impl Activity {
    pub const NOTHING: Self = Self(0);
    /// The minor heap's cells do not parse.
    pub const CHANGING_MINOR: Self = Self(1);
    /// The major heap's do not.
    pub const CHANGING_MAJOR: Self = Self(2);
    /// Some block has fields that are not values yet.
    pub const INITIALIZING: Self = Self(4);
    /// A store has been made and is not yet remembered.
    pub const STORING: Self = Self(8);
    /// A stack or a list of roots is changing.
    pub const SWITCHING: Self = Self(16);
    /// C code may have the youngest block, with its fields still to be set.
    pub const RUNNING_C: Self = Self(32);
    pub const COLLECTING_MINOR: Self = Self(64);
    /// OCaml 5 has got past the start of a minor collection.
    pub const PROMOTING: Self = Self(128);
    pub const MAJOR_SLICE: Self = Self(256);
    pub const COMPACTING: Self = Self(512);
    /// The callers of this function are ready for a collection, so they are in the middle of nothing.
    const SAFE_POINT: Self = Self(1024);
    /// OCaml 4 may call its compactor from here by a jump, which leaves no frame that a stripped program can name.
    const MAY_COMPACT: Self = Self(2048);

    /// What is soon over, and spoils an answer.
    pub const NOT_AT_SAFE_POINT: Self =
        Self::CHANGING_MINOR.and(Self::CHANGING_MAJOR).and(Self::INITIALIZING).and(Self::STORING).and(Self::SWITCHING);

    pub const fn and(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn any(self, of: Self) -> bool {
        self.0 & of.0 != 0
    }

    pub fn of_all(states: &[ThreadState]) -> Self {
        states.iter().fold(Self::NOTHING, |all, state| all.and(state.activity))
    }
}

/// The runtime's functions, by the start of their names. The first row that matches counts.
#[rustfmt::skip]
const FUNCTIONS: &[(Activity, &[&str])] = &[
    (Activity::COLLECTING_MINOR.and(Activity::PROMOTING).and(Activity::SAFE_POINT), &["caml_empty_minor_heap_promote"]),
    (Activity::COLLECTING_MINOR.and(Activity::SAFE_POINT), &["caml_stw_empty_minor_heap"]),
    (Activity::MAJOR_SLICE.and(Activity::SAFE_POINT), &["caml_major_collection_slice", "caml_finish_major_cycle"]),
    (Activity::MAY_COMPACT, &["caml_compact_heap_maybe", "caml_gc_compaction", "caml_gc_full_major", "caml_gc_major"]),
    (Activity::CHANGING_MAJOR.and(Activity::COMPACTING), &["caml_compact_heap", "do_compaction"]),
    (Activity::SAFE_POINT, &[
        "caml_empty_minor_heap", "caml_gc_dispatch", "caml_check_urgent_gc", "caml_handle_gc_interrupt",
        "caml_poll_gc_work", "caml_do_pending_actions", "caml_process_pending", "caml_enter_blocking_section",
        "caml_leave_blocking_section", "caml_minor_collection", "caml_read_fd", "caml_try_run_on_all_domains",
    ]),
    (Activity::CHANGING_MAJOR, &[
        "caml_alloc_shr", "caml_shared_try_alloc", "caml_sweep", "pool_sweep", "caml_cycle_heap",
        "caml_teardown_shared_heap",
    ]),
    (Activity::CHANGING_MINOR.and(Activity::CHANGING_MAJOR), &["intern_", "caml_input_val", "caml_obj_truncate"]),
    (Activity::CHANGING_MINOR.and(Activity::INITIALIZING), &[
        "caml_alloc", "caml_make_vect", "caml_make_array", "caml_array_", "caml_uniform_array_", "caml_obj_",
        "caml_update_dummy", "caml_ephe", "caml_weak_",
    ]),
    (Activity::CHANGING_MINOR, &[
        "caml_garbage_collection", "caml_copy_double", "caml_floatarray_", "caml_make_float_vect", "caml_atomic_make",
        "caml_set_minor_heap_size", "caml_reallocate_minor_heap", "caml_add_float", "caml_sub_float",
        "caml_mul_float", "caml_div_float", "caml_neg_float", "caml_abs_float", "caml_float_of_int",
    ]),
    (Activity::STORING, &["caml_modify", "caml_initialize", "caml_atomic_"]),
    (Activity::SWITCHING, &[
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

pub struct ThreadState {
    pub thread: Thread,
    pub activity: Activity,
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

impl ThreadState {
    /// At any of `stops` the heap is whole, whatever the functions around it do next.
    pub fn of(program: &Program, thread: &Thread, breakpoints: &[Address]) -> Self {
        let (native, frame) = native_frames(program, thread);
        let pc = thread.registers.pc();
        let blocked = program.with_code(pc, 2, |code| code.holds(&amd64::SYSCALL)) == Some(true);
        let mut state = Self { thread: *thread, activity: Activity::NOTHING, frame, running: None };

        let mut safe = breakpoints.contains(&pc);
        for (depth, frame) in native.iter().enumerate().skip(safe.into()) {
            let symbol = program.module.symbol_at(frame.site());
            let name = symbol.map_or("", |symbol| symbol.name);
            let row = FUNCTIONS.iter().find(|(_, starts)| starts.iter().any(|start| name.starts_with(start)));
            let activity = row.map_or(Activity::NOTHING, |&(activity, _)| activity);
            let is_entering = depth == 0 && symbol.is_some_and(|symbol| symbol.address == pc) && is_interface(name);
            state.add(if safe || is_entering {
                Activity(activity.0 & !Activity::NOT_AT_SAFE_POINT.0)
            } else {
                activity
            });
            safe |= activity.any(Activity::SAFE_POINT);
            if depth == 0 {
                state.add(innermost(program, pc, name));
            }
        }
        if breakpoints.contains(&pc) {
            return state;
        }
        if !program.series.is_multicore() {
            state.add(slice_work(program, state.activity));
        }
        // Code that is in no file has no unwinding tables, and may have been called without saving the registers.
        if state.frame.is_none() && !blocked && native.last().is_none_or(|last| program.modules.at(last.pc).is_none()) {
            state.add(Activity::CHANGING_MINOR.and(Activity::SWITCHING));
        }
        if let Some(frame) = state.frame.clone().filter(|frame| is_running(program, frame)) {
            state.running = running(program, &frame);
            if state.running.is_none() {
                state.add(Activity::CHANGING_MINOR.and(Activity::SWITCHING));
            }
        } else if state.frame.is_some() && !safe && !blocked {
            state.add(Activity::RUNNING_C);
        }
        state
    }

    fn add(&mut self, activity: Activity) {
        self.activity = self.activity.and(activity);
    }
}

/// Whether stubs call this function to allocate, call back or raise. At its first instruction it has changed nothing.
fn is_interface(name: &str) -> bool {
    let starts = ["caml_alloc", "caml_copy_", "caml_callback", "caml_raise_with", "caml_input_value_from_block"];
    starts.iter().any(|start| name.starts_with(start)) && name != "caml_alloc_small_dispatch"
}

/// What matters only in the function that is running, and not in those that it calls.
fn innermost(program: &Program, pc: Address, name: &str) -> Activity {
    if program.is_glue(pc) {
        return Activity::CHANGING_MINOR.and(Activity::SWITCHING);
    }
    let forwarding = || {
        // Domains that share a collection mark a block as being copied, and its size is then nowhere to be read.
        let shared = shares_collection(program).unwrap_or(true);
        let start = program.module.symbol_at(pc).map_or(pc, |symbol| symbol.address);
        shared || program.with_code(pc, pc - start, |code| code.is_past_clearing(start, pc)) != Some(false)
    };
    match name.trim_start_matches("caml_") {
        name if ["oldify_one", "try_update_object_header"].iter().any(|it| name.starts_with(it)) && forwarding() => {
            Activity::CHANGING_MINOR
        }
        // OCaml 4 empties the minor heap some instructions before it counts the collection.
        "empty_minor_heap" | "final_empty_young" if !program.series.is_multicore() => Activity::SWITCHING,
        name if name.starts_with("thread_") => Activity::SWITCHING,
        _ => Activity::NOTHING,
    }
}

/// OCaml 4's sweeper and compactor are local functions, so they are told by the phase.
fn slice_work(program: &Program, activity: Activity) -> Activity {
    let phase = || program.read("caml_gc_phase").map(|word| word as u32);
    let sweeping = activity.any(Activity::MAJOR_SLICE) && phase() == Ok(v4::PHASE_SWEEP);
    let compacting =
        activity.any(Activity::MAY_COMPACT) && !program.module.has_symtab() && phase() == Ok(v4::PHASE_IDLE);
    if sweeping || compacting { Activity::CHANGING_MAJOR } else { Activity::NOTHING }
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
        let uninitialized = code.uninitialized_bytes(frame.pc, helpers)?;
        let collects = code.is_calling(frame.pc, program.find("caml_call_gc")?);
        (!collects).then_some(Running { state, young_ptr: Some(young_ptr + uninitialized) })
    })?
}
