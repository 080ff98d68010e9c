//! A target made of byte buffers, for tests on hand-built memory.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use parking_lot::RwLock;

use crate::{Address, MappedFile, Mapping, Memory, ReadError, Target, ThreadId};

/// Hand-built memory. It can be written while it is shared, as a running target's is.
#[derive(Debug, Default)]
pub struct FakeTarget {
    segments: RwLock<BTreeMap<Address, Vec<u8>>>,
}

impl FakeTarget {
    /// Maps `length` zero bytes.
    pub fn map(&self, start: Address, length: usize) {
        self.segments.write().insert(start, vec![0; length]);
    }

    /// # Panics
    /// If the bytes do not lie within one mapped segment.
    pub fn write(&self, address: Address, bytes: &[u8]) {
        let mut segments = self.segments.write();
        let (&start, segment) = segments.range_mut(..=address).next_back().expect("a mapped address");
        segment[(address - start) as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn write_words(&self, address: Address, words: &[u64]) {
        self.write(address, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
    }
}

impl Memory for FakeTarget {
    fn read(&self, mut address: Address, mut into: &mut [u8]) -> Result<(), ReadError> {
        let segments = self.segments.read();
        while !into.is_empty() {
            let rest = segments.range(..=address).next_back();
            let rest = rest.and_then(|(&start, bytes)| bytes.get((address - start) as usize..));
            let rest = rest.filter(|rest| !rest.is_empty()).ok_or(ReadError { address })?;
            let (part, later) = into.split_at_mut(rest.len().min(into.len()));
            part.copy_from_slice(&rest[..part.len()]);
            address += part.len() as u64;
            into = later;
        }
        Ok(())
    }
}

impl Target for FakeTarget {
    fn pid(&self) -> u32 {
        0
    }

    fn is_live(&self) -> bool {
        false
    }

    fn mappings(&self) -> io::Result<Vec<Mapping>> {
        let mapping = |(&start, bytes): (&Address, &Vec<u8>)| Mapping {
            range: start..start + bytes.len() as u64,
            readable: true,
            writable: true,
            ..Mapping::default()
        };
        Ok(self.segments.read().iter().map(mapping).collect())
    }

    fn open_mapped(&self, _: &Mapping) -> io::Result<MappedFile> {
        Err(io::ErrorKind::NotFound.into())
    }

    fn open_path(&self, _: &Path) -> io::Result<MappedFile> {
        Err(io::ErrorKind::NotFound.into())
    }

    fn auxv(&self, _: u64) -> Option<u64> {
        None
    }

    fn thread_ids(&self) -> io::Result<Vec<ThreadId>> {
        Ok(Vec::new())
    }

    fn thread_name(&self, _: ThreadId) -> Option<String> {
        None
    }
}
