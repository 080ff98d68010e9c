//! The program counters that running signal handlers will return to.

use std::ops::Range;

use nix::sys::signal::Signal;
use rangemap::RangeSet;
use tospace_protocol::Address;
use tospace_symbols::Modules;
use tospace_target::{Mapping, Memory, Process, Target, Thread, words_in};

use crate::malloc::is_libc;

/// In a `struct sigcontext` the stack pointer, the program counter and the flags come before this code segment selector.
const USER_CS: u16 = 0x33;
const FRAME_WORDS: usize = 4;
const READ_BYTES: u64 = 1 << 20;
/// How much is searched of a stack whose end is not known: a coroutine's, or an alternate signal stack.
const FOREIGN_STACK_BYTES: u64 = 1 << 20;
/// Bounds the stacks that one thread's frames lead to.
const MOST_STACKS: usize = 16;
/// So much memory takes about a tenth of a second to search.
const SMALL_PROCESS_BYTES: u64 = 256 << 20;
const TIMER_SIGNALS: [Signal; 3] = [Signal::SIGALRM, Signal::SIGVTALRM, Signal::SIGPROF];

/// What looks like the registers that a signal has interrupted.
pub(super) struct SignalFrame {
    pub pc: Address,
    /// Where `pc` is saved.
    pub slot: Address,
    sp: Address,
}

pub(super) fn imports_swapcontext(modules: &Modules) -> bool {
    modules.all().iter().filter(|module| !is_libc(module)).any(|module| {
        module.section(".dynstr").is_some_and(|names| names.data.split(|&it| it == 0).any(|it| it == b"swapcontext"))
    })
}

/// Shows `each` the frames on every stack that a thread is on or will return to. The threads are stopped.
///
/// A timer's handler may also have switched to another coroutine, and left its frame on a stack that nothing shows. All
/// memory is searched for those, if that is quick or the program `swaps_contexts`.
pub(super) fn find(process: &Process, threads: &[Thread], swaps_contexts: bool, each: &mut dyn FnMut(&SignalFrame)) {
    let mappings = process.mappings().unwrap_or_default();
    if catches_timer(process) && (swaps_contexts || process.private_bytes() <= SMALL_PROCESS_BYTES) {
        let writable = mappings.iter().filter(|mapping| mapping.writable && !mapping.shared);
        writable.flat_map(|mapping| process.populated(mapping)).for_each(|range| search(process, range, each));
    }
    let mut searched = RangeSet::new();
    for thread in threads {
        let mut starts = vec![thread.registers.sp()];
        for _ in 0..MOST_STACKS {
            let Some(stack) = starts.pop().map(|sp| stack_from(sp, thread, &mappings)) else { break };
            for gap in Vec::from_iter(searched.gaps(&stack)) {
                searched.insert(gap.clone());
                search(process, gap.start..gap.end + 8 * (FRAME_WORDS as u64 - 1), &mut |frame| {
                    let is_elsewhere = !stack.contains(&frame.sp) && Mapping::holding(&mappings, frame.sp).is_some();
                    starts.extend(is_elsewhere.then_some(frame.sp));
                    each(frame);
                });
            }
        }
    }
}

fn catches_timer(process: &Process) -> bool {
    let status = procfs::process::Process::new(process.pid() as i32).and_then(|process| process.status());
    status.is_ok_and(|status| TIMER_SIGNALS.iter().any(|&signal| status.sigcgt >> (signal as i32 - 1) & 1 == 1))
}

/// The part of a stack that is in use. A thread's own ends at its thread pointer, and the first thread's with its mapping.
fn stack_from(sp: Address, thread: &Thread, mappings: &[Mapping]) -> Range<Address> {
    let (start, own_end) = (Address(sp.0 & !7), thread.registers.thread_pointer);
    start..match Mapping::holding(mappings, start) {
        Some(mapping) if (start..mapping.range.end).contains(&own_end) => own_end,
        Some(mapping) if mapping.label.as_deref() == Some("[stack]") => mapping.range.end,
        mapping => mapping.map_or(start, |mapping| mapping.range.end.min(start + FOREIGN_STACK_BYTES)),
    }
}

fn search(memory: &dyn Memory, range: Range<Address>, each: &mut dyn FnMut(&SignalFrame)) {
    for start in (range.start.0..range.end.0).step_by(READ_BYTES as usize).map(Address) {
        let length = (range.end - start).min(READ_BYTES + 8 * (FRAME_WORDS as u64 - 1));
        let words = Vec::from_iter(words_in(&memory.bytes_up_to(start, length as usize)));
        for (index, saved) in words.windows(FRAME_WORDS).enumerate().filter(|(_, saved)| saved[3] as u16 == USER_CS) {
            each(&SignalFrame { sp: Address(saved[0]), pc: Address(saved[1]), slot: start + (index as u64 + 1) * 8 });
        }
    }
}
