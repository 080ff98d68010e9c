//! A copy of a live process at one moment, which can be read after the process has gone on, or ended.
//!
//! [`Copier`] makes it in a pause. With a [`WriteTracker`] most pages are copied before that, while the process runs,
//! and the pause is only for those that were written since.

mod copier;
mod sources;
mod store;
mod write_tracker;

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rangemap::RangeSet;
use rustc_hash::FxHashMap;

pub use self::copier::{Copier, Rates, Remainder};
use self::sources::{Backing, Source};
use self::store::Store;
pub use self::write_tracker::WriteTracker;
use crate::{Address, MappedFile, Mapping, Memory, Process, ReadError, Target, ThreadId, holding};

/// What `/proc` says of a thread.
struct ThreadFacts {
    name: Option<String>,
    inner_id: u32,
}

/// The memory, mappings and threads of a process, as they were in one pause.
pub struct ProcessCopy {
    process: Arc<Process>,
    /// In address order.
    sources: Vec<Source>,
    store: Store,
    /// The pages that are read from the store, in address order. The store may have others, of earlier moments.
    held: Vec<Range<Address>>,
    /// Pages that were in memory, and could not be read or were left out.
    unreadable: RangeSet<Address>,
    undumpable: RangeSet<Address>,
    threads: FxHashMap<ThreadId, ThreadFacts>,
    auxv: Vec<(u64, u64)>,
}

impl ProcessCopy {
    /// The parts of `range` that the process had in memory, other than a file's own pages.
    pub(crate) fn held(&self, range: &Range<Address>) -> Vec<Range<Address>> {
        let from = self.held.partition_point(|run| run.end <= range.start);
        let overlapping = self.held[from..].iter().take_while(|run| run.start < range.end);
        overlapping.map(|run| run.start.max(range.start)..run.end.min(range.end)).collect()
    }

    /// Whether the program had asked, just before the copy, that these pages be kept out of cores.
    pub(crate) fn is_undumpable(&self, range: &Range<Address>) -> bool {
        self.undumpable.overlaps(range)
    }

    /// Whether a read here is only a copy of our own memory.
    pub(crate) fn holds(&self, address: Address) -> bool {
        holding(&self.held, address, |run| run).is_some()
    }

    fn source_at(&self, address: Address) -> Option<&Source> {
        holding(&self.sources, address, |source| &source.mapping.range)
    }

    /// Reads as far as the bytes come from one place, and says how far that is.
    fn read_some(&self, address: Address, into: &mut [u8]) -> Result<usize, ReadError> {
        let missing = ReadError { address };
        let next = self.held.get(self.held.partition_point(|run| run.end <= address));
        let up_to = |end: Address| ((end - address) as usize).min(into.len());
        if let Some(run) = next.filter(|run| run.start <= address) {
            let readable = self.unreadable.gaps(&(address..run.end)).next().filter(|part| part.start == address);
            let length = up_to(readable.ok_or(missing)?.end);
            self.store.read(address, &mut into[..length]);
            return Ok(length);
        }
        let Source { mapping, backing, .. } = self.source_at(address).ok_or(missing)?;
        let length = up_to(next.map_or(mapping.range.end, |run| run.start.min(mapping.range.end)));
        let into = &mut into[..length];
        match backing {
            Backing::Zeros => into.fill(0),
            Backing::File(file) => {
                let offset = mapping.file_offset + (address - mapping.range.start);
                return file.read_at(offset, into).ok_or(missing);
            }
            Backing::Process => self.process.read(address, into)?,
            Backing::Nothing => return Err(missing),
        }
        Ok(length)
    }
}

impl Memory for ProcessCopy {
    fn read(&self, mut address: Address, mut into: &mut [u8]) -> Result<(), ReadError> {
        while !into.is_empty() {
            let read = self.read_some(address, into)?;
            address += read as u64;
            into = &mut into[read..];
        }
        Ok(())
    }
}

impl Target for ProcessCopy {
    fn pid(&self) -> u32 {
        self.process.pid()
    }

    fn is_live(&self) -> bool {
        true
    }

    fn as_copy(&self) -> Option<&ProcessCopy> {
        Some(self)
    }

    fn proc_dir(&self) -> Option<PathBuf> {
        self.process.proc_dir()
    }

    fn mappings(&self) -> io::Result<Vec<Mapping>> {
        Ok(self.sources.iter().map(|source| source.mapping.clone()).collect())
    }

    fn populated(&self, mapping: &Mapping) -> Vec<Range<Address>> {
        match self.source_at(mapping.range.start).map(|source| &source.backing) {
            Some(Backing::File(_) | Backing::Process) if !mapping.shared => vec![mapping.range.clone()],
            Some(Backing::Process) => self.process.populated(mapping),
            _ => self.held(&mapping.range),
        }
    }

    fn open_mapped(&self, mapping: &Mapping) -> io::Result<MappedFile> {
        match self.source_at(mapping.range.start).map(|source| &source.backing) {
            Some(Backing::File(file)) => Ok(file.clone()),
            _ if mapping.path.is_none() && self.held(&mapping.range) == [mapping.range.clone()] => {
                MappedFile::copy_of(self, &mapping.range)
            }
            _ => self.process.open_mapped(mapping),
        }
    }

    fn open_path(&self, path: &Path) -> io::Result<MappedFile> {
        self.process.open_path(path)
    }

    fn auxv(&self, key: u64) -> Option<u64> {
        self.auxv.iter().find(|(found, _)| *found == key).map(|(_, value)| *value)
    }

    fn thread_ids(&self) -> io::Result<Vec<ThreadId>> {
        let mut threads = Vec::from_iter(self.threads.keys().copied());
        threads.sort_unstable();
        Ok(threads)
    }

    fn thread_name(&self, thread: ThreadId) -> Option<String> {
        self.threads.get(&thread)?.name.clone()
    }

    fn inner_thread_id(&self, thread: ThreadId) -> u32 {
        self.threads.get(&thread).map_or(thread.0, |facts| facts.inner_id)
    }
}
