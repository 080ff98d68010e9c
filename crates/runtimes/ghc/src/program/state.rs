//! The runtime's generations, capabilities and block descriptors.

use tospace_heap::HeapError;
use tospace_target::{Address, Memory};

use super::Program;
use super::closures::damaged;
use crate::layout::rts::{BLOCK, MEGABLOCK, WORD, bdescr, flags, number};

/// The runtime itself has no limit to generations or capabilities.
const MOST_RECORDS: u32 = 4096;

/// A copy of one of the runtime's structures.
pub struct Record {
    pub address: Address,
    bytes: Vec<u8>,
}

impl Record {
    pub fn read(memory: &dyn Memory, address: Address, size: u64) -> Result<Self, HeapError> {
        Ok(Self { address, bytes: memory.bytes(address, size as usize)? })
    }

    pub fn pointer(&self, offset: u64) -> Address {
        Address(self.number::<8>(offset))
    }

    pub fn number<const N: usize>(&self, offset: u64) -> u64 {
        number::<N>(&self.bytes, offset)
    }
}

impl Program {
    /// Youngest first.
    pub fn generations(&self) -> Result<Vec<Record>, HeapError> {
        let (first, size) = (self.pointer("generations")?, self.image.way.generation_size);
        let indices = 0..self.bounded(self.image.at("RtsFlags") + flags::GENERATIONS)?;
        indices.map(|index| Record::read(self.memory(), first + index * size, size)).collect()
    }

    pub fn capabilities(&self) -> Result<Vec<Record>, HeapError> {
        let (memory, table) = (self.memory(), self.pointer("capabilities")?);
        let read = |index| Record::read(memory, memory.pointer(table + index * WORD)?, self.image.way.capability_size);
        (0..self.bounded(self.image.at("n_capabilities"))?).map(read).collect()
    }

    fn bounded(&self, count: Address) -> Result<u64, HeapError> {
        match self.memory().u32(count)? {
            found @ 1..=MOST_RECORDS => Ok(found.into()),
            _ => Err(damaged(count, "it is no count of generations or capabilities")),
        }
    }
}

/// A block descriptor. Only that of a group's first block is kept up to date.
#[derive(Clone, Copy, Debug)]
pub struct Descriptor {
    pub start: Address,
    pub free: Address,
    pub link: Address,
    pub bitmap: Address,
    pub generation: u16,
    pub flags: u16,
    pub blocks: u64,
}

impl Descriptor {
    /// Where the descriptor of the block around an address is.
    #[inline]
    pub fn place(address: Address) -> Address {
        Address(address.0 / MEGABLOCK * MEGABLOCK + address.0 % MEGABLOCK / BLOCK * bdescr::SIZE)
    }

    pub fn read(memory: &dyn Memory, place: Address) -> Result<Self, HeapError> {
        Ok(Self::parse(&memory.bytes(place, bdescr::SIZE as usize)?))
    }

    #[inline]
    pub fn parse(bytes: &[u8]) -> Self {
        let pointer = |offset| Address(number::<8>(bytes, offset));
        Self {
            start: pointer(bdescr::START),
            free: pointer(bdescr::FREE),
            link: pointer(bdescr::LINK),
            bitmap: pointer(bdescr::BITMAP),
            generation: number::<2>(bytes, bdescr::GEN_NO) as u16,
            flags: number::<2>(bytes, bdescr::FLAGS) as u16,
            blocks: number::<4>(bytes, bdescr::BLOCKS),
        }
    }

    pub fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    pub fn end(&self) -> Address {
        self.start + self.blocks * BLOCK
    }

    pub fn is_free(&self) -> bool {
        self.free.0 == u64::MAX
    }
}
