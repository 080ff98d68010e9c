//! Where trampolines go: in the unused bytes that follow a file's code on its last page.
//!
//! A trampoline is taken out once its thread has left it. One that a killed tospace left may still be in use, so its
//! slot is reused only when no other is free, and its thread is known to be elsewhere.

use super::binaries::Code;
use super::{Result, Tracer};
use crate::arch::trampoline::{self, LENGTH};
use crate::{Address, Memory, PAGE, ProcessError, Target, ThreadId, words_in};

/// How far above a thread's stack pointer a signal handler's frame is looked for.
const STACK_BYTES: usize = 64 << 10;

/// The slot that was last used, with the bytes that it has when it is free.
#[derive(Default)]
pub(super) struct Slots {
    last: Option<(Address, Vec<u8>)>,
}

/// A trampoline in the target.
pub(super) struct Installed {
    pub address: Address,
    covered: Vec<u8>,
}

impl Tracer {
    pub(super) fn install_trampoline(&mut self, code: &[u8]) -> Result<Installed> {
        let is_unchanged = |(slot, free): &(Address, Vec<u8>)| self.process.bytes(*slot, LENGTH).as_ref() == Ok(free);
        // A launched child's slot is kept, as `check` makes calls by the thousand. Another's library may be unmapped.
        let last = self.trampolines.last.take().filter(|last| self.child.is_some() && is_unchanged(last));
        let (address, covered) = last.map_or_else(|| self.find_slot(), Ok)?;
        self.mem.write(address, code)?;
        Ok(Installed { address, covered })
    }

    /// No thread may be in it.
    pub(super) fn remove_trampoline(&mut self, Installed { address, covered }: Installed) -> Result<()> {
        self.mem.write(address, &covered)?;
        self.trampolines.last = Some((address, covered));
        Ok(())
    }

    /// The loader and the program come first, since nothing unmaps them.
    fn find_slot(&self) -> Result<(Address, Vec<u8>)> {
        let mut mappings = self.process.mappings().map_err(ProcessError::system("list the target's mappings"))?;
        let loader =
            self.process.auxv(libc::AT_BASE).and_then(|base| crate::Mapping::holding(&mappings, Address(base)));
        let loader = loader.and_then(|mapping| mapping.path.clone());
        mappings.sort_by_key(|mapping| mapping.path != loader);
        let files = mappings.iter().filter_map(|mapping| Code::of(&self.process, mapping));
        let slots = files.flat_map(|code| {
            let room = Some(code.range.end - code.end).filter(|&room| room < PAGE).unwrap_or(0);
            (1..=room / LENGTH as u64).map(move |index| code.range.end - index * LENGTH as u64)
        });
        let mut left = Vec::new();
        for slot in slots {
            let bytes = self.process.bytes(slot, LENGTH)?;
            match trampoline::owner(&bytes) {
                Some(owner) => left.push((slot, owner)),
                None => return Ok((slot, bytes)),
            }
        }
        let abandoned = left.into_iter().find(|&(slot, owner)| !self.may_be_in(owner, slot));
        abandoned
            .map(|(slot, _)| (slot, vec![0; LENGTH]))
            .ok_or(ProcessError::CannotCall("its code has no unused bytes"))
    }

    fn may_be_in(&self, thread: ThreadId, slot: Address) -> bool {
        match self.thread(thread) {
            Ok(thread) => self.resume_addresses(&thread).any(|pc| pc - slot < LENGTH as u64),
            Err(_) => self.process.has_thread(thread),
        }
    }

    /// Where a stopped thread may go on: its pc, and every word near the top of its stack.
    pub(super) fn resume_addresses(&self, thread: &crate::Thread) -> impl Iterator<Item = Address> + use<> {
        let stack = self.process.bytes_up_to(thread.registers.sp(), STACK_BYTES);
        Vec::from_iter(words_in(&stack).map(Address)).into_iter().chain([thread.registers.pc()])
    }
}
