//! Small reads of a still target, served from lines that are each read once.

use rustc_hash::FxHashMap;
use tospace_target::{Address, Memory, ReadError};

use super::expression::little_endian;

/// A line lies within one page, and costs little more to read than one word.
const LINE: u64 = 2048;
const MOST_LINES: usize = 1024;

pub(super) struct Lines<'m> {
    memory: &'m dyn Memory,
    /// By address: as much of each line as could be read.
    lines: FxHashMap<Address, Vec<u8>>,
}

impl<'m> Lines<'m> {
    pub fn new(memory: &'m dyn Memory) -> Self {
        Self { memory, lines: FxHashMap::default() }
    }

    /// An unsigned number of at most 8 bytes.
    pub fn uint(&mut self, address: Address, width: usize) -> Result<u64, ReadError> {
        let offset = (address.0 % LINE) as usize;
        if offset + width > LINE as usize {
            return self.memory.uint(address, width);
        }
        if self.lines.len() == MOST_LINES {
            self.lines.clear();
        }
        let start = address - offset as u64;
        let line = self.lines.entry(start).or_insert_with(|| self.memory.bytes_up_to(start, LINE as usize));
        line.get(offset..offset + width).map(little_endian).ok_or(ReadError { address })
    }
}
