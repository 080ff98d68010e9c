//! The functions of the runtime and of the C library at which the probes stop.

use rustc_hash::FxHashMap;
use tospace_heap::HeapError;
use tospace_target::Address;

use crate::program::Program;

/// A function at which a probed call is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    /// It may collect.
    Allocates,
    /// `caml_alloc_shr`, which never collects, and leaves the fields as they were.
    AllocatesOld,
    /// Another thread, or a signal's handler, may collect.
    Blocks,
    Raises,
    /// It gives this argument to the kernel, for which a quarantine is an error and no fault.
    PassesBuffer(usize),
    /// After it, memory that is in quarantine would be put to other use.
    EndsQuarantine,
    EndOfMinor,
    /// It runs a module of a plugin that has just been loaded.
    RunsPlugin,
}

#[rustfmt::skip]
const HOOKS: &[(Hook, &[&str])] = &[
    (Hook::Allocates, &[
        "caml_alloc", "caml_alloc_small", "caml_alloc_tuple", "caml_alloc_some", "caml_alloc_string",
        "caml_alloc_initialized_string", "caml_alloc_sprintf", "caml_alloc_array", "caml_alloc_float_array",
        "caml_alloc_custom", "caml_alloc_custom_mem", "caml_alloc_final", "caml_alloc_shr_check_gc", "caml_alloc_1",
        "caml_alloc_2", "caml_alloc_3", "caml_alloc_4", "caml_alloc_5", "caml_alloc_6", "caml_alloc_7", "caml_alloc_8",
        "caml_alloc_9", "caml_copy_string", "caml_copy_string_array", "caml_copy_double", "caml_copy_int32",
        "caml_copy_int64", "caml_copy_nativeint", "caml_ba_alloc", "caml_ba_alloc_dims", "caml_input_value_from_block",
        "caml_callback", "caml_callback2", "caml_callback3", "caml_callbackN", "caml_callback_exn",
        "caml_callback2_exn", "caml_callback3_exn", "caml_callbackN_exn", "caml_callback_res", "caml_callback2_res",
        "caml_callback3_res", "caml_callbackN_res", "caml_failwith", "caml_failwith_value", "caml_invalid_argument",
        "caml_raise_with_arg", "caml_raise_with_args", "caml_raise_with_string", "caml_check_urgent_gc",
        "caml_process_pending_actions", "caml_minor_collection",
    ]),
    (Hook::AllocatesOld, &["caml_alloc_shr"]),
    (Hook::Blocks, &["caml_enter_blocking_section"]),
    (Hook::Raises, &["caml_raise_exception"]),
    (Hook::EndsQuarantine, &["caml_set_minor_heap_size", "caml_shutdown"]),
    (Hook::RunsPlugin, &["caml_natdynlink_run"]),
];

#[rustfmt::skip]
const LIBC_HOOKS: &[(Hook, &[&str])] = &[
    (Hook::PassesBuffer(0), &["open", "stat", "lstat", "access", "unlink", "mkdir", "rmdir", "chdir", "rename", "chmod"]),
    (Hook::PassesBuffer(1), &["read", "write", "pread", "pwrite", "recv", "recvfrom", "send", "sendto", "openat"]),
    (Hook::EndsQuarantine, &["fork"]),
];

impl Hook {
    /// Whether it is needed outside probed calls too.
    pub fn lasts(self) -> bool {
        matches!(self, Self::EndOfMinor | Self::EndsQuarantine | Self::RunsPlugin)
    }
}

/// A program that has no stubs, and can load none, needs only the end of a minor collection.
pub fn find(program: &Program, has_stubs: bool) -> Result<FxHashMap<Address, Hook>, HeapError> {
    let end =
        if program.series.is_multicore() { "caml_empty_minor_heap_domain_clear" } else { "caml_final_empty_young" };
    let mut hooks = FxHashMap::from_iter([(program.at(end)?, Hook::EndOfMinor)]);
    if has_stubs || program.find("caml_natdynlink_run").is_some() {
        for (module, table) in [(&program.module, HOOKS), (&program.libc(), LIBC_HOOKS)] {
            for (hook, names) in table {
                hooks.extend(names.iter().filter_map(|name| Some((module.symbol(name)?.address, *hook))));
            }
        }
    }
    Ok(hooks)
}
