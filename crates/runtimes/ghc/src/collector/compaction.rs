//! Where the compactor will put each closure.
//!
//! It leaves no forwarding pointers. It slides the marked closures down the list of the oldest generation's blocks, and
//! starts the next block for one that does not fit, so the same pass over their sizes gives their places.

use rustc_hash::FxHashMap;
use tospace_heap::{HeapError, follow_list};
use tospace_target::{Address, Memory};

use crate::layout::rts::{BLOCK, WORD};
use crate::program::Program;
use crate::program::closures::{Closures, damaged};
use crate::program::state::Descriptor;

/// One block's part of the mark bitmap.
pub struct Marked {
    start: Address,
    bits: Vec<u8>,
}

impl Marked {
    pub fn read(memory: &dyn Memory, block: &Descriptor) -> Result<Self, HeapError> {
        Ok(Self { start: block.start, bits: memory.bytes(block.bitmap, (BLOCK / WORD / 8) as usize)? })
    }

    pub fn contains(&self, address: Address) -> bool {
        let index = ((address - self.start) / WORD) as usize;
        self.bits.get(index / 8).is_some_and(|byte| byte >> (index % 8) & 1 == 1)
    }
}

/// Where the next closure goes: the index of a block, and an offset in it.
type Free = (usize, u64);

pub struct Plan {
    /// Their starts, in the order of the list.
    blocks: Vec<Address>,
    /// By a block's start, where the compactor is when it gets there.
    arrivals: FxHashMap<Address, Free>,
}

impl Plan {
    /// It reads every block that has a marked closure. `first` is the descriptor at the head of `old_blocks`.
    pub fn new(program: &Program, first: Address) -> Result<Self, HeapError> {
        let mut descriptors = Vec::new();
        follow_list("the list of old blocks", first, |place| {
            Descriptor::read(program.memory(), place).inspect(|it| descriptors.push(*it)).map(|it| it.link)
        })?;
        let mut plan = Self { blocks: descriptors.iter().map(|it| it.start).collect(), arrivals: FxHashMap::default() };
        let (mut closures, mut free) = (Closures::new(program), (0, 0));
        for block in &descriptors {
            plan.arrivals.insert(block.start, free);
            free = plan.slide(&mut closures, block, free, |_, _| {})?;
        }
        Ok(plan)
    }

    /// The new address of each marked closure of a block.
    pub fn moves(&self, program: &Program, block: &Descriptor) -> Result<FxHashMap<Address, Address>, HeapError> {
        let free =
            self.arrivals.get(&block.start).ok_or_else(|| damaged(block.start, "a marked block is on no list"))?;
        let mut moves = FxHashMap::default();
        self.slide(&mut Closures::new(program), block, *free, |from, to| moves.extend([(from, to)]))?;
        Ok(moves)
    }

    fn slide(
        &self,
        closures: &mut Closures,
        block: &Descriptor,
        (mut index, mut offset): Free,
        mut each: impl FnMut(Address, Address),
    ) -> Result<Free, HeapError> {
        let memory = closures.program.memory();
        let marked = Marked::read(memory, block)?;
        let used = if marked.bits.iter().all(|&byte| byte == 0) { 0 } else { BLOCK.min(block.free - block.start) };
        let bytes = memory.bytes(block.start, used as usize)?;
        for from in (0..used / WORD).map(|word| block.start + word * WORD).filter(|&from| marked.contains(from)) {
            let head = &bytes[(from - block.start) as usize..];
            let (_, size) = closures.parse(head).map_err(|_| damaged(from, "what is marked here is no closure"))?;
            if offset + size > BLOCK {
                (index, offset) = (index + 1, 0);
            }
            each(
                from,
                *self.blocks.get(index).ok_or_else(|| damaged(from, "the marked closures do not fit"))? + offset,
            );
            offset += size;
        }
        Ok((index, offset))
    }
}
