//! The recorder: a library that tospace loads into a process, and that reports its allocations through shared memory.
//!
//! It never allocates, prints, takes a lock or waits without a limit, and it adds nothing to a block. It is never
//! unloaded: with no tospace it passes calls through.

#![no_std]
#![allow(unsafe_code)]

mod area;
mod hooks;
#[allow(dead_code, reason = "tospace uses the rest")]
mod layout;
mod patch;
mod preload;
mod sys;
mod thread;
mod unwind;

use core::ffi::c_int;
use core::sync::atomic::Ordering::Relaxed;

use area::Area;
use layout::{CHILD, LIFE, PARENT, STATUS, UNPATCHED, question, status};
use sys::Call;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: unsafe extern "C" fn(c_int, usize, preload::Environment) = on_load;

#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = on_exit;

unsafe extern "C" fn on_load(_: c_int, _: usize, environment: preload::Environment) {
    // SAFETY: glibc passes the environment. It has the variable only at the start of a program.
    let Some(descriptor) = (unsafe { preload::take(environment) }) else { return patch::install(false) };
    // A static program passes the variables on to its children, which are not ours.
    if let Some(area) = open(descriptor).filter(|area| area.word(PARENT).load(Relaxed) == sys::parent_id()) {
        area.word(CHILD).store(sys::process_id(), Relaxed);
        patch::install(true);
        area.ask(LIFE, question::BEGINNING);
        start(area);
    }
}

/// Lets tospace take a last snapshot.
extern "C" fn on_exit() {
    if let Some(area) = Area::current() {
        area.ask(LIFE, question::ENDING);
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
    area.word(UNPATCHED).store(patch::INCOMPLETE.load(Relaxed).into(), Relaxed);
    area.word(STATUS).store(status::STARTED, Relaxed);
    area.activate();
}

/// The recorder has no index, division or unwrapping that can fail.
#[cfg(embedded)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    sys::trap()
}
