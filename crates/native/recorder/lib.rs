//! The recorder: a library that tospace loads into a process, and that reports its allocations through shared memory.
//!
//! Its hooks make no system call, never allocate, and add nothing to a block. It is never unloaded: with no tospace it
//! passes calls through.

#![no_std]
#![allow(unsafe_code)]

mod area;
mod hooks;
#[allow(dead_code, reason = "tospace uses the rest")]
mod layout;
mod local;
mod preload;
mod ring;
mod stubs;
mod sys;
mod unwind;

use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;

use area::Area;
use layout::{CHILD, CLOCK, COUNTDOWN_OFFSET, HOOKS, PARENT, STATUS, request, status};
use preload::Environment;
use sys::Call;

// The constructor is an indirect function, whose resolver runs during relocation: before the constructor of any
// library. `-z initfirst` alone is not enough, since before glibc 2.34 it is libpthread that goes first.
core::arch::global_asm!(
    ".pushsection .text.tospace_constructor,\"ax\",@progbits",
    ".type tospace_constructor, @gnu_indirect_function",
    "tospace_constructor: jmp {}",
    ".popsection",
    ".pushsection .init_array,\"aw\",@init_array",
    ".balign 8",
    ".quad tospace_constructor",
    ".popsection",
    sym resolve_constructor,
);

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = on_exit;

extern "C" fn resolve_constructor() -> unsafe extern "C" fn(c_int, usize, Environment) {
    if let Some(environment) = preload::initial_environment() {
        // SAFETY: it is the process's own, and no thread has been created.
        unsafe { on_load(0, 0, environment) };
    }
    on_load
}

unsafe extern "C" fn on_load(_: c_int, _: usize, environment: Environment) {
    // SAFETY: glibc passes the environment. It has the variable only at the start of a program.
    let Some(descriptor) = (unsafe { preload::take(environment) }) else { return };
    // A static program passes the variables on to its children, which are not ours.
    if let Some(area) = open(descriptor).filter(|area| area.word(PARENT).load(Relaxed) == sys::parent_id()) {
        area.word(CHILD).store(sys::process_id(), Relaxed);
        if area.process_request(request::BEGIN).is_some() {
            start(area);
            area.process_request(request::HOOK);
        }
    }
}

/// Lets tospace take a last snapshot.
extern "C" fn on_exit() {
    if let Some((area, _)) = Area::active() {
        area.process_request(request::EXIT);
    }
}

/// Starts a run on the area behind a descriptor, which it closes. The outcome is left in the area's `STATUS`.
#[unsafe(no_mangle)]
pub extern "C" fn tospace_start(descriptor: usize) {
    if let Some(area) = open(descriptor) {
        start(area);
    }
}

fn open(descriptor: usize) -> Option<Area> {
    let area = Area::map(descriptor);
    // SAFETY: the descriptor is the recorder's to close, and the kernel reads the one word.
    unsafe {
        if let Err(why) = &area {
            Call::Pwrite.make([descriptor, &raw const *why as usize, 8, STATUS * 8]);
        }
        Call::Close.make([descriptor]);
    }
    area.ok()
}

fn start(area: Area) {
    sys::CLOCK.store(area.word(CLOCK).load(Relaxed) as usize, Relaxed);
    local::find_main_stack();
    stubs::map_regions(area);
    for (hook, address) in hooks::addresses() {
        area.word(HOOKS + hook as usize).store(address as u64, Relaxed);
    }
    area.word(COUNTDOWN_OFFSET).store(local::countdown_offset(), Relaxed);
    area.activate();
    area.word(STATUS).store(status::STARTED, Relaxed);
}

/// The recorder has no index, division or unwrapping that can fail.
#[cfg(embedded)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    sys::trap()
}
