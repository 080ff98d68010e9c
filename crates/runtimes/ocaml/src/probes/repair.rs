//! Undoing what a forced collection did to a stub with a bug, so that the program can go on.
//!
//! A layer of the quarantine is as the collection left it. A pointer to a block that was promoted is set to the copy. A
//! block that was not is whole, and still lies in the minor heap, so the next collection promotes it if it is in use.

use std::collections::BTreeMap;
use std::ops::Range;

use tospace_protocol::Error;
use tospace_target::{Address, Argument, Memory, PageCache, Registers, ThreadId, Tracer};

use super::quarantine::Quarantines;
use crate::layout::block::{self, Header, MOST_YOUNG_FIELDS, WORD};
use crate::program::Program;
use crate::program::domain::{Domain, TABLE_LIMIT, TABLE_PTR};
use crate::program::threads::native_frames;

/// No more of a stack than this is searched in one piece.
const MOST_STACK: u64 = 1 << 20;
/// Arguments on the stack lie within so many bytes above a return address.
const STACK_ARGUMENTS: u64 = 128;

/// The blocks that were promoted out of some layers.
#[derive(Default)]
pub struct Moves {
    layers: Vec<Range<Address>>,
    /// By old address: the end of the block, and its copy.
    blocks: BTreeMap<Address, (Address, Address)>,
}

impl Moves {
    /// Opens the layer that holds `address`, and those that its blocks lead to.
    pub fn open(
        &mut self,
        quarantines: &mut Quarantines,
        tracer: &mut Tracer,
        thread: ThreadId,
        address: Address,
    ) -> Result<(), Error> {
        let (mut wanted, mut fields) = (vec![address], Vec::new());
        while let Some(address) = wanted.pop() {
            if self.layers.iter().any(|cells| cells.contains(&address)) {
                continue;
            }
            let Some(cells) = quarantines.open(tracer, thread, address)?.filter(|it| !self.layers.contains(it)) else {
                continue;
            };
            let found = self.parse(&**tracer.process(), cells)?;
            let stale = found.into_iter().filter(|&(_, value)| quarantines.layer_at(value).is_some());
            let first = fields.len();
            fields.extend(stale);
            wanted.extend(fields[first..].iter().map(|&(_, value)| value));
        }
        fields.into_iter().try_for_each(|(slot, value)| self.update(tracer, slot, value).map(drop))
    }

    /// Notes the promoted blocks, and gives the pointers in the others, each with its slot.
    fn parse(&mut self, memory: &dyn Memory, cells: Range<Address>) -> Result<Vec<(Address, Address)>, Error> {
        let (words, mut copies) =
            (memory.words(cells.start, ((cells.end - cells.start) / WORD) as usize)?, PageCache::new(memory));
        let (mut index, mut pointers, address) = (0, Vec::new(), |index: usize| cells.start + index as u64 * WORD);
        while let [header, first, rest @ ..] = &words[index..] {
            let copy = block::pointer(*first).filter(|_| *header == 0);
            let header = Header(copy.map_or(*header, |copy| copies.word(copy - WORD).unwrap_or(0)));
            let end = index + 1 + header.fields().min(MOST_YOUNG_FIELDS + 1) as usize;
            if !(1..=MOST_YOUNG_FIELDS).contains(&header.fields()) || end > words.len() {
                break;
            }
            if let Some(copy) = copy {
                self.blocks.insert(address(index + 1), (address(end), copy));
            } else {
                let values = index + 1 + header.first_value(rest.first().copied().unwrap_or(0)) as usize..end;
                pointers.extend(values.filter_map(|field| Some((address(field), block::pointer(words[field])?))));
            }
            index = end;
        }
        self.layers.push(cells);
        Ok(pointers)
    }

    /// The old address of the promoted block that `address` is in, or is the header of.
    pub fn block_at(&self, address: Address) -> Option<Address> {
        self.blocks.range(..=address + WORD).next_back().filter(|(_, (end, _))| address < *end).map(|(&old, _)| old)
    }

    /// The same place in the copy.
    pub fn forward(&self, word: u64) -> Option<u64> {
        let (old, (end, copy)) = self.blocks.range(..=Address(word)).next_back()?;
        (word < end.0).then(|| copy.0 + (word - old.0))
    }

    /// Sets a slot that holds `value` to the copy. False if there is none.
    pub fn update(&self, tracer: &Tracer, slot: Address, value: Address) -> Result<bool, Error> {
        let copy = self.forward(value.0);
        copy.into_iter().try_for_each(|copy| tracer.write(slot, &copy.to_le_bytes()))?;
        Ok(copy.is_some())
    }
}

/// Does what the write barrier should have. `thread` is the domain's, and stands where it could have run that.
pub fn remember(
    program: &Program,
    tracer: &mut Tracer,
    thread: ThreadId,
    domain: &Domain,
    slot: Address,
) -> Result<(), Error> {
    let (table, memory) = (domain.ref_table(), program.memory());
    // The runtime allocates the table when it first needs it.
    if memory.pointer(table)? == Address::NULL
        && let Some((stubs, allocate)) = program.libc().call_stubs(memory).zip(program.find("caml_realloc_ref_table"))
    {
        tracer.call(thread, &stubs, allocate, &[Argument::Number(table.0)])?;
    }
    let next = memory.pointer(table + TABLE_PTR)?;
    if next < memory.pointer(table + TABLE_LIMIT)? {
        tracer.write(next, &slot.0.to_le_bytes())?;
        tracer.write(table + TABLE_PTR, &(next + WORD).0.to_le_bytes())?;
    }
    Ok(())
}

/// The words of a part of a stack, each with its address.
pub fn stack_words(memory: &dyn Memory, range: Range<Address>) -> impl Iterator<Item = (Address, u64)> + use<> {
    let count = if range.end - range.start <= MOST_STACK { (range.end - range.start) / WORD } else { 0 };
    let words = memory.words(range.start, count as usize).unwrap_or_default();
    (0..).map(move |index| range.start + index * WORD).zip(words)
}

/// Changes every word for which `map` has an answer in a stopped thread's registers and its innermost frames: those up
/// to the first of OCaml code, and those of the stub that was entered with `stub_sp`. `map` must not change its own answers.
pub fn rewrite_thread(
    program: &Program,
    tracer: &mut Tracer,
    thread: ThreadId,
    stub_sp: Option<Address>,
    map: impl Fn(u64) -> Option<u64>,
) -> Result<(), Error> {
    let mut thread = tracer.thread(thread)?;
    let ((native, ocaml), sp) = (native_frames(program, &thread), thread.registers.sp());
    let frames = native.iter().chain(&ocaml).filter_map(|frame| Some(frame.sp..frame.cfa?));
    let red_zone = sp - Registers::RED_ZONE..sp;
    for range in frames.chain([red_zone]).chain(stub_sp.map(|top| sp..top + STACK_ARGUMENTS)) {
        for (slot, word) in stack_words(program.memory(), range) {
            map(word).into_iter().try_for_each(|word| tracer.write(slot, &word.to_le_bytes()))?;
        }
    }
    thread.registers.general.iter_mut().for_each(|word| *word = map(*word).unwrap_or(*word));
    Ok(tracer.set_registers(thread.id, &thread.registers)?)
}
