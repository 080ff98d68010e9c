//! Which of a live process's pages are in use.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::{Address, PAGE, words_in};

/// Bits of an entry.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_OR_SHARED: u64 = 1 << 61;
/// A guard region, which also has the bit for swap.
const GUARD: u64 = 1 << 58;
const EXCLUSIVE: u64 = 1 << 56;

/// A live process's `/proc/ID/pagemap`.
pub struct Pagemap(pub(super) File);

impl Pagemap {
    pub fn open(proc_dir: &Path) -> io::Result<Self> {
        File::open(proc_dir.join("pagemap")).map(Self)
    }

    /// The pages that are in memory or in swap.
    pub(crate) fn in_use(&self, range: &Range<Address>) -> io::Result<Vec<Range<Address>>> {
        self.runs(range, GUARD)
    }

    /// The pages of a file's private mapping that the process has written.
    pub(crate) fn changed(&self, range: &Range<Address>) -> io::Result<Vec<Range<Address>>> {
        self.runs(range, GUARD | FILE_OR_SHARED)
    }

    /// The pages that are mapped now, in order, each with whether it surely counts in the resident set. The others are
    /// the zero page, which does not, or are shared since a fork. It ends early if `each` says so.
    pub fn present(&self, range: &Range<Address>, mut each: impl FnMut(Address, bool) -> bool) -> io::Result<()> {
        self.each_entry(range, |page, entry| {
            entry & PRESENT == 0 || each(page, entry & (FILE_OR_SHARED | EXCLUSIVE) != 0)
        })
    }

    fn runs(&self, range: &Range<Address>, unless: u64) -> io::Result<Vec<Range<Address>>> {
        let mut runs = Vec::<Range<Address>>::new();
        self.each_entry(range, |page, entry| {
            match runs.last_mut() {
                _ if entry & (PRESENT | SWAPPED) == 0 || entry & unless != 0 => {}
                Some(last) if last.end == page => last.end += PAGE,
                _ => runs.push(page..page + PAGE),
            }
            true
        })?;
        Ok(runs)
    }

    /// Shows each page's entry, for as long as `goes_on`.
    fn each_entry(&self, range: &Range<Address>, mut goes_on: impl FnMut(Address, u64) -> bool) -> io::Result<()> {
        const BATCH: u64 = 1 << 15;
        let (pages, mut bytes) = (range.start.0 / PAGE..range.end.0 / PAGE, Vec::new());
        for first in pages.clone().step_by(BATCH as usize) {
            bytes.resize(BATCH.min(pages.end - first) as usize * 8, 0);
            self.0.read_exact_at(&mut bytes, first * 8)?;
            if !(first..).zip(words_in(&bytes)).all(|(page, entry)| goes_on(Address(page * PAGE), entry)) {
                break;
            }
        }
        Ok(())
    }
}
