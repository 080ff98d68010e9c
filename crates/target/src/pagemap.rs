//! Which of a live process's pages are in use.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::Address;
use crate::arch::PAGE;

/// Bits of an entry.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_OR_SHARED: u64 = 1 << 61;
/// A guard region, which also has the bit for swap.
const GUARD: u64 = 1 << 58;

pub(crate) struct Pagemap(File);

impl Pagemap {
    pub fn open(proc_dir: &Path) -> io::Result<Self> {
        File::open(proc_dir.join("pagemap")).map(Self)
    }

    /// The pages that are in memory or in swap.
    pub fn in_use(&self, range: &Range<Address>) -> io::Result<Vec<Range<Address>>> {
        self.runs(range, GUARD)
    }

    /// The pages of a file's private mapping that the process has written.
    pub fn changed(&self, range: &Range<Address>) -> io::Result<Vec<Range<Address>>> {
        self.runs(range, GUARD | FILE_OR_SHARED)
    }

    fn runs(&self, range: &Range<Address>, unless: u64) -> io::Result<Vec<Range<Address>>> {
        const BATCH: u64 = 1 << 15;
        let wanted = |entry: u64| entry & (PRESENT | SWAPPED) != 0 && entry & unless == 0;
        let pages = range.start.0 / PAGE..range.end.0 / PAGE;
        let (mut entries, mut runs) = (Vec::new(), Vec::<Range<Address>>::new());
        for first in pages.clone().step_by(BATCH as usize) {
            entries.resize(BATCH.min(pages.end - first) as usize, [0; 8]);
            self.0.read_exact_at(entries.as_flattened_mut(), first * 8)?;
            for (page, _) in (first..).zip(&entries).filter(|(_, entry)| wanted(u64::from_le_bytes(**entry))) {
                let start = Address(page * PAGE);
                match runs.last_mut() {
                    Some(last) if last.end == start => last.end += PAGE,
                    _ => runs.push(start..start + PAGE),
                }
            }
        }
        Ok(runs)
    }
}
