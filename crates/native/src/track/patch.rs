//! Putting a jump to a stub at the entry of each hooked function, and taking it away.
//!
//! No pointer to a function changes, and calls through any are seen. tospace may be killed after any step: a stub is
//! whole before a thread is moved to it, and each jump is one write within a page. Stubs are never removed, since a
//! thread may be in one.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use rustc_hash::FxHashMap;
use tospace_protocol::{Address, Error};
use tospace_target::{Memory, Prologue, Registers, Target, Thread, Tracer, words_in};

use super::hooked::Function;
use super::layout::{
    AREA_POINTER, COUNTDOWN_OFFSET, HOOKS, MAX_STUB_REGIONS, STUB_REACH, STUB_REGION_BYTES, STUB_REGIONS,
};
use super::request::Request;
use super::signal_frames;
use super::stub::{Recorder, Stub};
use crate::length;

/// A slot of a stub region holds one stub, and in its last two words the function's first bytes and its address.
const SLOT_BYTES: usize = 192;
const JUMP_LENGTH: usize = Prologue::JUMP_LENGTH;
const MAX_FUNCTION_BYTES: u64 = 1 << 20;

/// Writes to the entries of functions.
#[derive(Default)]
pub struct Patches {
    /// The address, the bytes that are there, and the new ones.
    writes: Vec<(Address, Vec<u8>, Vec<u8>)>,
    /// Each instruction that a jump will overwrite, and its copy.
    moves: FxHashMap<Address, Address>,
    /// Whether a signal handler may have left its frame on the stack of a suspended coroutine.
    pub(super) swaps_contexts: bool,
}

fn regions(words: &[AtomicU64]) -> impl Iterator<Item = Address> {
    let listed = words[STUB_REGIONS..][..MAX_STUB_REGIONS].iter().map(|word| Address(word.load(SeqCst)));
    listed.filter(|&region| region != Address::NULL)
}

struct Slot {
    address: Address,
    /// Null if the slot is free.
    function: Address,
    overwritten: Vec<u8>,
}

fn slots(target: &dyn Target, words: &[AtomicU64]) -> Vec<Slot> {
    let mut slots = Vec::new();
    for region in regions(words) {
        let contents: Vec<_> = words_in(&target.bytes_up_to(region, STUB_REGION_BYTES)).collect();
        for (index, &[.., first, function]) in contents.as_chunks::<{ SLOT_BYTES / 8 }>().0.iter().enumerate() {
            let (address, overwritten) = (region + (index * SLOT_BYTES) as u64, first.to_le_bytes());
            slots.push(Slot { address, function: Address(function), overwritten: overwritten[..JUMP_LENGTH].into() });
        }
    }
    slots
}

/// `None` if the function is gone.
pub(super) fn is_hooked(target: &dyn Target, words: &[AtomicU64], function: &Function) -> Option<bool> {
    let entry = function.code.start;
    let to = Prologue::jump_target(&target.bytes(entry, JUMP_LENGTH).ok()?, entry);
    Some(to.is_some_and(|to| regions(words).any(|region| to - region < STUB_REGION_BYTES as u64)))
}

/// The writes that undo every jump.
pub(super) fn removal(target: &dyn Target, words: &[AtomicU64]) -> Patches {
    let undo = |Slot { address, function, overwritten }| {
        let jump = target.bytes(function, JUMP_LENGTH).ok()?;
        (Prologue::jump_target(&jump, function)? - address < SLOT_BYTES as u64).then_some((function, jump, overwritten))
    };
    let used = slots(target, words).into_iter().filter(|slot| slot.function != Address::NULL);
    Patches { writes: used.filter_map(undo).collect(), ..Patches::default() }
}

fn write_code(target: &dyn Target, pieces: &[(Address, Vec<u8>)]) -> Result<(), String> {
    let write = || {
        let memory = File::options().write(true).open(target.proc_dir().unwrap_or_default().join("mem"))?;
        pieces.iter().try_for_each(|(address, bytes)| memory.write_all_at(bytes, address.0))
    };
    write().map_err(|error| format!("its code cannot be written through /proc ({error})"))
}

/// Writes a stub for each of the functions that is not hooked yet. No thread runs any of them afterwards.
pub(super) fn write_stubs<'a>(
    target: &dyn Target,
    words: &[AtomicU64],
    functions: impl IntoIterator<Item = &'a Function>,
) -> Result<Patches, String> {
    let missing: Vec<_> = functions.into_iter().filter(|it| is_hooked(target, words, it) != Some(true)).collect();
    let (mut patches, mut stubs) = (Patches::default(), Vec::new());
    let mut slots = if missing.is_empty() { Vec::new() } else { slots(target, words) };
    for function in missing {
        let entry = function.code.start;
        let failed = |why: &str| format!("{} in {} cannot be hooked: {why}", function.name, function.module.name());
        // A function that was hooked before gets the same stub, in the same slot.
        let is_near = |slot: &Slot| slot.address.0.abs_diff(entry.0) < STUB_REACH / 2 * 3;
        let usable = slots.iter_mut().filter(|slot| is_near(slot) && [entry, Address::NULL].contains(&slot.function));
        let slot = usable.min_by_key(|slot| slot.function != entry);
        let slot = slot.ok_or_else(|| failed("no free memory is within reach of it"))?;
        slot.function = entry;
        let slot = slot.address;

        let recorder = Recorder {
            hook: Address(words[HOOKS + function.hook as usize].load(SeqCst)),
            area_pointer: words[AREA_POINTER].load(SeqCst),
            countdown_offset: words[COUNTDOWN_OFFSET].load(SeqCst) as i32,
        };
        let Stub { mut code, entry: stub } = Stub::new(slot, function, &recorder);
        let body = target.bytes_up_to(entry, length(&function.code).clamp(20, MAX_FUNCTION_BYTES) as usize);
        let prologue = Prologue::copied_to(slot + code.len() as u64, &body, entry).map_err(failed)?;
        code.extend(prologue.copy);
        code.resize(SLOT_BYTES - 16, 0);
        code.extend(&body[..JUMP_LENGTH]);
        code.resize(SLOT_BYTES - 8, 0);
        code.extend(entry.0.to_le_bytes());
        stubs.push((slot, code));
        patches.writes.push((entry, body[..JUMP_LENGTH].into(), Prologue::jump(entry, stub).map_err(failed)?));
        patches.moves.extend(prologue.moves);
    }
    write_code(target, &stubs).map(|()| patches)
}

/// Hooks functions that no thread can run until `request` has its reply.
pub(super) fn hook_unstarted<'a>(
    target: &dyn Target,
    words: &[AtomicU64],
    functions: impl IntoIterator<Item = &'a Function>,
    request: &Request,
) -> Result<(), String> {
    let writes = write_stubs(target, words, functions)?.writes.into_iter();
    match writes.map(|(entry, _, jump)| (entry, jump)).collect::<Vec<_>>() {
        jumps if jumps.is_empty() => Ok(()),
        jumps if request.hold_for_patching() => write_code(target, &jumps),
        _ => Err("tospace took too long to hook its functions".into()),
    }
}

impl Patches {
    /// Stops every thread for the writes, unless there are none.
    pub fn apply_in_pause(&self, tracer: &mut Tracer) -> Result<(), Error> {
        if self.writes.is_empty() {
            return Ok(());
        }
        let (was_paused, threads) = (tracer.is_paused(), tracer.pause()?);
        let outcome = self.apply(tracer, &threads);
        if !was_paused {
            tracer.resume()?;
        }
        outcome
    }

    fn apply(&self, tracer: &mut Tracer, threads: &[Thread]) -> Result<(), Error> {
        if !self.moves.is_empty() {
            self.move_out(tracer, threads)?;
        }
        for (entry, old, new) in &self.writes {
            // Its library may have been unloaded since.
            if tracer.process().bytes(*entry, old.len()).is_ok_and(|now| now == *old) {
                tracer.write(*entry, new)?;
            }
        }
        Ok(())
    }

    /// Keeps the threads from going on in the middle of a jump: now, or when a signal handler returns.
    fn move_out(&self, tracer: &mut Tracer, threads: &[Thread]) -> Result<(), Error> {
        for &Thread { id, mut registers } in threads {
            if let Some(copy) = self.moves.get(&registers.pc()) {
                registers.general[Registers::PC] = copy.0;
                tracer.set_registers(id, &registers)?;
            }
        }
        let mut writes = Vec::new();
        signal_frames::find(tracer.process(), threads, self.swaps_contexts, &mut |frame| {
            writes.extend(self.moves.get(&frame.pc).map(|copy| (frame.slot, copy.0.to_le_bytes())));
        });
        Ok(writes.iter().try_for_each(|(slot, copy)| tracer.write(*slot, copy))?)
    }
}
