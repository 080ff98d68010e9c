//! Domains, each of which has a minor heap. OCaml 4 has one.

use std::ops::Range;

use tospace_heap::HeapError;
use tospace_target::{Address, Memory};

use super::Program;
use crate::layout::block::{self, WORD};
use crate::layout::lists::endless;
use crate::layout::release::{Series, v4, v5};
use tospace_heap::MOST_LINKS;

/// An entry of `all_domains`, and two offsets in it.
const ENTRY_BYTES: usize = 264;
const ENTRY_STATE: usize = 8;
const ENTRY_RUNNING: usize = 112;
/// In `caml_params`.
const MAX_DOMAINS: u64 = 160;
/// The runtime's own bound on that.
const MOST_DOMAINS: u64 = 4096;

/// In a table of the minor collector: where its next entry goes, and how far that may be.
pub const TABLE_PTR: u64 = 24;
pub const TABLE_LIMIT: u64 = 32;
const CUSTOM_ENTRY_WORDS: usize = 3;

/// The end of the part of a minor heap that `check` has left in use.
pub struct Ceiling {
    /// A domain's state outlives it, and its minor heap may be mapped anew.
    owner: (u32, Range<Address>),
    address: Address,
}

impl Ceiling {
    pub fn of(domain: &Domain, address: Address) -> Self {
        Self { owner: domain.owner(), address }
    }
}

/// A copy of a domain's state.
pub struct Domain {
    pub address: Address,
    /// False for one that is being made or has ended. It may still own part of the major heap.
    pub running: bool,
    /// Where the blocks of its minor heap end.
    pub ceiling: Address,
    series: Series,
    bytes: Vec<u8>,
}

impl Domain {
    pub fn read(program: &Program, address: Address) -> Result<Self, HeapError> {
        let length = if program.series.is_multicore() { v5::STATE_BYTES } else { v4::STATE_BYTES };
        let bytes = program.memory().bytes(address, length)?;
        let mut domain = Self { address, running: true, ceiling: Address::NULL, series: program.series, bytes };
        let lowered =
            program.ceilings.lock().get(&address).filter(|it| it.owner == domain.owner()).map(|it| it.address);
        domain.ceiling = lowered.unwrap_or(domain.minor_heap().end);
        Ok(domain)
    }

    fn owner(&self) -> (u32, Range<Address>) {
        (if self.series.is_multicore() { self.word(v5::UNIQUE_ID) as u32 } else { 0 }, self.minor_heap())
    }

    pub fn all(program: &Program) -> Result<Vec<Self>, HeapError> {
        if !program.series.is_multicore() {
            return Ok(vec![Self::read(program, Address(program.read("Caml_state")?))?]);
        }
        let memory = program.memory();
        let count = memory.u64(Address(program.read("caml_params")?) + MAX_DOMAINS)?.min(MOST_DOMAINS);
        let entries = memory.bytes(Address(program.read("all_domains")?), count as usize * ENTRY_BYTES)?;
        let read = |entry: &[u8]| {
            let state = block::pointer(block::word(&entry[ENTRY_STATE..], 0))?;
            Some(Self::read(program, state).map(|domain| Self { running: entry[ENTRY_RUNNING] != 0, ..domain }))
        };
        entries.chunks_exact(ENTRY_BYTES).filter_map(read).collect()
    }

    pub fn word(&self, offset: u64) -> u64 {
        block::word(&self.bytes, (offset / WORD) as usize)
    }

    pub fn pointer(&self, offset: u64) -> Address {
        Address(self.word(offset))
    }

    /// It is filled from its end downwards.
    pub fn minor_heap(&self) -> Range<Address> {
        self.pointer(self.series.layout().young_start)..self.pointer(self.series.layout().young_end)
    }

    /// Stale while a thread runs this domain's OCaml code, which keeps it in a register.
    pub fn young_ptr(&self) -> Address {
        self.pointer(self.series.layout().young_ptr)
    }

    pub fn local_roots(&self) -> Address {
        self.pointer(self.series.layout().local_roots)
    }

    pub fn is_emptied(&self) -> bool {
        self.young_ptr() == self.minor_heap().end
    }

    /// The table of the slots outside the minor heaps into which this domain has stored young values.
    pub fn ref_table(&self) -> Address {
        self.pointer(self.series.layout().ref_table)
    }

    /// The slots in that table.
    pub fn remembered(&self, memory: &dyn Memory) -> Result<Vec<u64>, HeapError> {
        table_words(memory, self.ref_table())
    }

    /// The young custom blocks that have a finaliser, or hold memory outside the heap.
    pub fn young_customs(&self, memory: &dyn Memory) -> Result<Vec<Address>, HeapError> {
        let table = if self.series.is_multicore() {
            self.ref_table() + v5::CUSTOM_TABLE
        } else {
            self.pointer(v4::CUSTOM_TABLE)
        };
        Ok(table_words(memory, table)?.into_iter().step_by(CUSTOM_ENTRY_WORDS).map(Address).collect())
    }
}

/// The used part of one of the minor collector's tables.
fn table_words(memory: &dyn Memory, table: Address) -> Result<Vec<u64>, HeapError> {
    let bounds = memory.words(table, 4)?;
    let (base, count) = (Address(bounds[0]), bounds[(TABLE_PTR / WORD) as usize].wrapping_sub(bounds[0]) / WORD);
    if count > 16 * MOST_LINKS as u64 {
        return Err(endless(table));
    }
    Ok(memory.words(base, count as usize)?)
}

/// Whether the domains of OCaml 5 are more than one in the collection under way.
pub fn shares_collection(program: &Program) -> Result<bool, HeapError> {
    Ok(program.series.is_multicore() && program.memory().u32(program.at("stw_request")? + v5::REQUEST_DOMAINS)? > 1)
}
