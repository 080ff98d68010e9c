//! Which pages of each mapping are copied, and where the others are read from.

use std::io;
use std::ops::Range;

use rangemap::RangeSet;
use rustc_hash::FxHashMap;

use crate::process::{FileId, files, maps};
use crate::{Address, MappedFile, Mapping, Process};

/// Shared memory that holds no heap is copied up to this size, or for a dump. The rest is data files, as a rule.
const SMALL_SHARED: u64 = 4 << 20;

/// The pages of a mapping that the copy holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pages {
    None,
    /// Those in memory or in swap.
    InUse,
    /// The same, less those that are a file's own.
    Changed,
}

/// What the other pages read as.
pub(super) enum Backing {
    Zeros,
    File(MappedFile),
    /// The live process, for shared memory, and a file that cannot be opened.
    Process,
    Nothing,
}

pub(super) struct Source {
    pub mapping: Mapping,
    pub pages: Pages,
    pub backing: Backing,
    /// Whether every write to it goes through its own page tables, and so can be tracked.
    pub is_trackable: bool,
}

/// Lists a process's mappings. The files behind them stay open from one listing to the next.
pub(super) struct Lister {
    pub heap: RangeSet<Address>,
    pub is_for_dump: bool,
    files: FxHashMap<FileId, Option<MappedFile>>,
}

impl Lister {
    pub fn new(is_for_dump: bool) -> Self {
        Self { heap: RangeSet::new(), is_for_dump, files: FxHashMap::default() }
    }

    pub fn list(&mut self, process: &Process) -> io::Result<Vec<Source>> {
        let directory = process.directory()?;
        let listed = maps::read(&directory)?;
        let shared: Vec<_> = listed.iter().filter(|(mapping, _)| mapping.shared && mapping.writable).cloned().collect();
        let has_alias = |mapping: &Mapping, id| {
            let is_alias =
                |other: &Mapping| other.range != mapping.range && overlap(&offsets(other), &offsets(mapping));
            shared.iter().any(|(other, other_id)| *other_id == id && is_alias(other))
        };
        let source = |(mapping, id): (Mapping, FileId)| {
            let mut file = || {
                let open = || files::behind(&directory, &mapping, mapping.path.as_ref()?, id);
                self.files.entry(id).or_insert_with(open).clone().map_or(Backing::Process, Backing::File)
            };
            let is_small = mapping.range.end - mapping.range.start <= SMALL_SHARED;
            let (pages, backing, is_trackable) = match mapping.label.as_deref() {
                _ if !mapping.readable => (Pages::None, Backing::Nothing, false),
                _ if mapping.shared && self.heap.overlaps(&mapping.range) => {
                    (Pages::InUse, Backing::Nothing, !has_alias(&mapping, id))
                }
                _ if mapping.shared && mapping.writable && (is_small || self.is_for_dump) => {
                    (Pages::InUse, Backing::Process, false)
                }
                _ if mapping.shared => (Pages::None, Backing::Process, false),
                _ if mapping.path.is_some() => (Pages::Changed, file(), mapping.writable),
                Some(label) if !matches!(label, "[heap]" | "[stack]") && !label.starts_with("[anon:") => {
                    (Pages::None, Backing::Nothing, false)
                }
                _ => (Pages::InUse, Backing::Zeros, true),
            };
            Source { mapping, pages, backing, is_trackable }
        };
        Ok(listed.into_iter().map(source).collect())
    }

    /// Pages that the copy must hold even if the process has not mapped them in: nothing else stands for them.
    pub fn required(&self, source: &Source) -> Vec<Range<Address>> {
        let range = &source.mapping.range;
        match source.pages {
            _ if source.mapping.label.as_deref() == Some("[vdso]") => vec![range.clone()],
            Pages::InUse if source.mapping.shared => {
                self.heap.overlapping(range).map(|part| part.start.max(range.start)..part.end.min(range.end)).collect()
            }
            _ => Vec::new(),
        }
    }
}

fn offsets(mapping: &Mapping) -> Range<u64> {
    mapping.file_offset..mapping.file_offset + (mapping.range.end - mapping.range.start)
}

fn overlap(one: &Range<u64>, other: &Range<u64>) -> bool {
    one.start < other.end && other.start < one.end
}
