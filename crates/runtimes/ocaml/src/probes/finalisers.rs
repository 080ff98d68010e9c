//! Catches a stub's use of memory that a finaliser has freed under it.
//!
//! A forced collection finalises the young custom blocks that the stub has not registered. If one frees memory that
//! the stub's registers or frames point into, that call is skipped, and those words are made to point into the kernel's
//! half of the address space. A word that is never used again does no harm there, and a use faults. The words are then
//! set back, to memory that is still there.

use std::ops::Range;
use std::sync::Arc;

use tospace_protocol::Error;
use tospace_target::{Address, Registers, Thread, ThreadId, Tracer};

use super::call::Call;
use super::repair::{rewrite_thread, stack_words};
use crate::layout::block::{Header, WORD};
use crate::program::Program;
use crate::program::domain::Domain;
use crate::view::fields::identifier;

const KERNEL_HALF: u64 = 0xffff_8000_0000_0000;
/// So many frees of one collection are looked at. The next has only the blocks that were made since.
const MOST_FREES: u32 = 1024;
/// No more memory than this is kept from being freed.
const MOST_KEPT: u64 = 256 << 20;
/// The bits of the size before a chunk of glibc's malloc that are flags.
const CHUNK_FLAGS: u64 = 7;

/// Memory that a finaliser meant to free.
pub struct Freed {
    range: Range<u64>,
    pub stub: Address,
    /// The return address of the stub's call that collected.
    pub site: Address,
    /// The identifier of the custom block, if the stub had that too.
    pub custom: Option<String>,
}

/// A forced collection that may run finalisers.
struct Watch {
    thread: ThreadId,
    stub: Address,
    site: Address,
    stub_sp: Address,
    /// The words that the stub has, and those in `customs`, which it can still read once they are put back in use.
    held: Vec<u64>,
    /// The young custom blocks that it points to.
    customs: Vec<Address>,
    frees: u32,
    has_freed: bool,
}

pub struct Finalisers {
    program: Arc<Program>,
    /// Only glibc's, whose chunks say how large they are.
    free: Option<Address>,
    munmap: Option<Address>,
    watches: Vec<Watch>,
    freed: Vec<Freed>,
    kept_bytes: u64,
}

impl Finalisers {
    pub fn new(program: Arc<Program>) -> Self {
        let libc = program.libc();
        let [free, munmap] = ["__libc_free", "munmap"].map(|name| Some(libc.exported(name)?.address));
        Self { program, free, munmap, watches: Vec::new(), freed: Vec::new(), kept_bytes: 0 }
    }

    pub fn stops(&self) -> impl Iterator<Item = Address> {
        let is_watching = self.watches.iter().any(|watch| watch.frees < MOST_FREES);
        self.free.into_iter().chain(self.munmap).filter(move |_| is_watching)
    }

    /// A thread is about to collect, for a probed call.
    pub fn watch(&mut self, thread: &Thread, call: &Call, domain: &Domain) -> Result<(), Error> {
        self.forget(thread.id);
        let memory = self.program.memory();
        let mut customs = domain.young_customs(memory)?;
        if customs.is_empty() || self.kept_bytes >= MOST_KEPT {
            return Ok(());
        }
        let stack = stack_words(memory, thread.registers.sp()..call.sp).map(|(_, word)| word);
        let mut held: Vec<_> =
            stack.chain(thread.registers.general).chain(call.arguments.iter().map(|it| it.0)).collect();
        held.sort_unstable();
        customs.retain(|block| [block.0, block.0 + WORD].iter().any(|word| held.binary_search(word).is_ok()));
        for &block in &customs {
            held.extend(memory.words(block, Header(memory.u64(block - WORD)?).fields() as u8 as usize)?);
        }
        let (thread, stub, site, stub_sp) = (thread.id, call.stub, call.site, call.sp);
        self.watches.push(Watch { thread, stub, site, stub_sp, held, customs, frees: 0, has_freed: false });
        Ok(())
    }

    pub fn forget(&mut self, thread: ThreadId) {
        self.watches.retain(|watch| watch.thread != thread);
    }

    /// False if the thread is at none of the stops.
    pub fn hit(&mut self, tracer: &mut Tracer, thread: &Thread) -> Result<bool, Error> {
        let (mut registers, memory) = (thread.registers, self.program.memory());
        let (pc, start) = (Some(registers.pc()), registers.argument(0));
        if pc != self.free && pc != self.munmap {
            return Ok(false);
        }
        self.watches.iter_mut().for_each(|watch| watch.frees += 1);
        let Some(watch) = self.watches.iter_mut().find(|watch| watch.thread == thread.id) else { return Ok(true) };
        let chunk = || memory.u64(Address(start) - WORD).map_or(0, |size| (size & !CHUNK_FLAGS).saturating_sub(WORD));
        let range = start..start.saturating_add(if pc == self.free { chunk() } else { registers.argument(1) });
        if watch.held.iter().any(|word| range.contains(word)) {
            let mut dead = watch.customs.iter().filter(|&&block| memory.u64(block - WORD).is_ok_and(|it| it != 0));
            let only = dead.next().filter(|_| dead.next().is_none());
            let custom = only.and_then(|&block| identifier(memory, memory.pointer(block).ok()?));
            (watch.has_freed, self.kept_bytes) = (true, self.kept_bytes.saturating_add(range.end - range.start));
            self.freed.push(Freed { range, stub: watch.stub, site: watch.site, custom });
            registers.general[Registers::PC] = memory.u64(registers.sp())?;
            registers.general[Registers::STACK_POINTER] += WORD;
            registers.general[Registers::RESULT] = 0;
            tracer.set_registers(thread.id, &registers)?;
        }
        Ok(true)
    }

    /// A thread has run its finalisers.
    pub fn after_minor(&mut self, tracer: &mut Tracer, thread: ThreadId) -> Result<(), Error> {
        let Some(watch) = self.watches.extract_if(.., |watch| watch.thread == thread).find(|it| it.has_freed) else {
            return Ok(());
        };
        let hide = |word| self.freed.iter().any(|it| it.range.contains(&word)).then_some(word | KERNEL_HALF);
        rewrite_thread(&self.program, tracer, thread, Some(watch.stub_sp), hide)
    }

    /// The memory that a word which was changed, or one near it, stands for.
    pub fn freed_at(&self, word: u64) -> Option<&Freed> {
        self.freed
            .iter()
            .rev()
            .find(|it| word & KERNEL_HALF == KERNEL_HALF && it.range.contains(&(word & !KERNEL_HALF)))
    }

    /// What such a word was.
    pub fn original(&self, word: u64) -> Option<u64> {
        self.freed_at(word).map(|_| word & !KERNEL_HALF)
    }
}
