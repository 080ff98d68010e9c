//! The memory that interpreted code sees: a private copy of the target's, and a scratch area.

use std::collections::hash_map::Entry;
use std::ops::Range;

use rustc_hash::FxHashMap;
use tospace_target::{Address, Memory, PAGE, ReadError};

/// Addresses from here on are zeroed scratch memory. They belong to the kernel, so no target uses them.
pub const SCRATCH: u64 = 0xffff_9000_0000_0000;
/// Pages that were only read are dropped beyond this many.
const MOST_PAGES: usize = 2048;

struct Page {
    bytes: Box<[u8]>,
    written: bool,
}

/// Copy-on-write pages. Nothing is ever written to the target.
pub struct Overlay<'m> {
    target: &'m dyn Memory,
    pages: FxHashMap<u64, Page>,
    watched: Range<u64>,
    reads: Vec<Range<u64>>,
}

impl<'m> Overlay<'m> {
    pub fn new(target: &'m dyn Memory) -> Self {
        Self { target, pages: FxHashMap::default(), watched: 0..0, reads: Vec::new() }
    }

    /// Records the reads that start in `range` from now on.
    pub fn watch(&mut self, range: Range<u64>) {
        self.watched = range;
        self.reads.clear();
    }

    /// The recorded reads, as offsets into the watched range, without repeats.
    pub fn reads(&self) -> &[Range<u64>] {
        &self.reads
    }

    /// Bounds the memory that many calls take.
    pub fn trim(&mut self) {
        if self.pages.len() > MOST_PAGES {
            self.pages.retain(|_, page| page.written);
        }
    }

    fn page(&mut self, address: u64) -> Result<&mut Page, ReadError> {
        let start = address & !(PAGE - 1);
        Ok(match self.pages.entry(start) {
            Entry::Occupied(page) => page.into_mut(),
            Entry::Vacant(place) => {
                let mut bytes = vec![0; PAGE as usize].into_boxed_slice();
                if start < SCRATCH {
                    self.target
                        .read(Address(start), &mut bytes)
                        .map_err(|_| ReadError { address: Address(address) })?;
                }
                place.insert(Page { bytes, written: false })
            }
        })
    }

    /// A little-endian number of up to 16 bytes.
    pub fn load(&mut self, address: u64, width: usize) -> Result<u128, ReadError> {
        if self.watched.contains(&address) {
            let offset = address - self.watched.start;
            let read = offset..offset + width as u64;
            if !self.reads.contains(&read) {
                self.reads.push(read);
            }
        }
        let (mut bytes, offset) = ([0; 16], (address % PAGE) as usize);
        let first = width.min(PAGE as usize - offset);
        bytes[..first].copy_from_slice(&self.page(address)?.bytes[offset..offset + first]);
        if first < width {
            bytes[first..width].copy_from_slice(&self.page(address.wrapping_add(first as u64))?.bytes[..width - first]);
        }
        Ok(u128::from_le_bytes(bytes))
    }

    pub fn store(&mut self, address: u64, width: usize, value: u128) -> Result<(), ReadError> {
        let (bytes, offset) = (value.to_le_bytes(), (address % PAGE) as usize);
        let (first, rest) = bytes[..width].split_at(width.min(PAGE as usize - offset));
        for (address, offset, part) in [(address, offset, first), (address.wrapping_add(first.len() as u64), 0, rest)] {
            if !part.is_empty() {
                let page = self.page(address)?;
                page.bytes[offset..offset + part.len()].copy_from_slice(part);
                page.written = true;
            }
        }
        Ok(())
    }

    pub fn word(&mut self, address: u64) -> Result<u64, ReadError> {
        Ok(self.load(address, 8)? as u64)
    }

    pub fn set_word(&mut self, address: u64, value: u64) -> Result<(), ReadError> {
        self.store(address, 8, value.into())
    }
}
