//! The values in OCaml frames, by the descriptors that the compiler made for each return address.

use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use tospace_heap::HeapError;
use tospace_target::{Address, PageCache};

use super::Program;
use crate::layout::block::{self, WORD};
use crate::layout::lists::{endless, follow};
use tospace_heap::MOST_LINKS;

/// The size of the frame by which C code called OCaml code.
const FROM_C: u16 = 0xffff;
/// In a fiber's `stack_info`. The handler lies at the stack's far end: three values, and then the parent fiber.
pub const HANDLER: u64 = 16;
const PARENT: u64 = 24;

pub struct Descriptor {
    size: u16,
    /// An even one is an offset in the frame, and an odd one the index of a saved register, shifted.
    live: Vec<u16>,
}

/// The descriptors that have been looked for.
#[derive(Default)]
pub struct Descriptors(Mutex<FxHashMap<Address, Option<Arc<Descriptor>>>>);

impl Descriptors {
    pub fn find(&self, program: &Program, pc: Address) -> Result<Option<Arc<Descriptor>>, HeapError> {
        if let Some(known) = self.0.lock().get(&pc) {
            return Ok(known.clone());
        }
        let memory = program.memory();
        let (table, mask) = if program.series.is_multicore() {
            let words = memory.words(program.at("current_frame_descrs")?, 2)?;
            (words[1], words[0] >> 32)
        } else {
            (program.read("caml_frame_descriptors")?, program.read("caml_frame_descriptors_mask")?)
        };
        let mut found = None;
        for probe in 0..=mask.min(MOST_LINKS as u64) {
            let entry = memory.pointer(Address(table) + (((pc.0 >> 3) + probe) & mask).wrapping_mul(WORD))?;
            if entry.is_null() {
                break;
            }
            if memory.pointer(entry)? == pc {
                let (size, count) = (memory.u16(entry + 8)?, memory.u16(entry + 10)?);
                let live = memory.bytes(entry + 12, 2 * usize::from(count))?;
                let live = live.as_chunks().0.iter().map(|offset| u16::from_le_bytes(*offset)).collect();
                found = Some(Arc::new(Descriptor { size, live }));
                break;
            }
        }
        self.0.lock().insert(pc, found.clone());
        Ok(found)
    }
}

/// A word of a stack that points to a block.
pub struct Slot {
    pub address: Address,
    pub value: Address,
    /// The return address of its frame; null for an effect handler.
    pub pc: Address,
}

/// The innermost frame of a run of OCaml frames.
#[derive(Clone, Copy)]
pub struct Top {
    pub sp: Address,
    pub pc: Address,
}

pub struct Walk<'a, 'b> {
    program: &'a Program,
    pages: &'a mut PageCache<'b>,
    pub slots: Vec<Slot>,
}

impl<'a, 'b> Walk<'a, 'b> {
    pub fn new(program: &'a Program, pages: &'a mut PageCache<'b>) -> Self {
        Self { program, pages, slots: Vec::new() }
    }

    fn slot(&mut self, address: Address, pc: Address) -> Result<(), HeapError> {
        let value = block::pointer(self.pages.word(address)?);
        self.slots.extend(value.map(|value| Slot { address, value, pc }));
        Ok(())
    }

    /// Scans frames up to where C code called them, and gives the stack pointer there.
    fn run(&mut self, Top { mut sp, mut pc }: Top, registers: Address) -> Result<Address, HeapError> {
        loop {
            let descriptor = self.program.descriptors.find(self.program, pc)?.filter(|found| found.size & !3 != 0);
            let what = || format!("the return address {pc} on an OCaml stack has no frame descriptor");
            let descriptor = descriptor.ok_or_else(|| HeapError::Damaged { address: sp, what: what() })?;
            if descriptor.size == FROM_C {
                return Ok(sp);
            }
            for &live in &descriptor.live {
                let live = u64::from(live);
                self.slot(if live & 1 == 0 { sp + live } else { registers + (live >> 1) * WORD }, pc)?;
            }
            sp += u64::from(descriptor.size & !3);
            pc = self.pages.pointer(sp - WORD)?;
        }
    }

    /// An OCaml 4 stack. Each callback left a link to the frames before it, further up.
    pub fn linked(&mut self, mut top: Top, mut registers: Address) -> Result<(), HeapError> {
        while !top.sp.is_null() {
            let link = self.run(top, registers)? + 2 * WORD;
            top = Top { sp: self.pages.pointer(link)?, pc: self.pages.pointer(link + WORD)? };
            registers = self.pages.pointer(link + 2 * WORD)?;
            if !top.sp.is_null() && top.sp < link {
                return Err(endless(link));
            }
        }
        Ok(())
    }

    /// An OCaml 5 fiber and its parents. One that is running needs its `top`.
    pub fn fibers(&mut self, first: Address, mut top: Option<Top>, saved: Address) -> Result<(), HeapError> {
        let parent = |fiber| self.pages.pointer(fiber + HANDLER).and_then(|it| self.pages.pointer(it + PARENT));
        for fiber in follow(first, parent)? {
            let (end, mut registers) = (self.pages.pointer(fiber + HANDLER)?, saved);
            let mut next = match top.take() {
                Some(top) => Some(top),
                None => self.pages.pointer(fiber).map_err(HeapError::from).and_then(|sp| self.top(sp, end))?,
            };
            while let Some(top) = next {
                let sp = self.run(top, registers)?;
                registers = self.pages.pointer(sp + 3 * WORD)?;
                next = self.top(sp + 4 * WORD, end)?;
            }
            (0..3).try_for_each(|handler| self.slot(end + handler * WORD, Address::NULL))?;
        }
        Ok(())
    }

    fn top(&mut self, saved: Address, end: Address) -> Result<Option<Top>, HeapError> {
        (saved < end).then(|| Top::saved_at(self.program, self.pages, saved)).transpose()
    }
}

impl Top {
    /// The frame that OCaml 5 left for C code or another fiber, from the stack pointer that it saved. The return
    /// address comes first, unless the program keeps frame pointers.
    pub fn saved_at(program: &Program, pages: &mut PageCache, saved: Address) -> Result<Self, HeapError> {
        let first = pages.pointer(saved)?;
        let sp = saved + if program.is_ocaml_code(first - 1) || program.is_glue(first) { WORD } else { 2 * WORD };
        Ok(Self { sp, pc: pages.pointer(sp - WORD)? })
    }
}
