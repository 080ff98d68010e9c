//! Choosing the pages that go into a dump.

use std::io;
use std::ops::Range;

use rustc_hash::FxHashSet;

use super::Dump;
use crate::arch::PAGE;
use crate::{Address, Core, Footprint, Mapping, Pagemap, ProcessCopy, footprints, holding};

/// Up to this size, a private mapping of a file that is part of the program's state is kept whole.
const WHOLE_FILE_LIMIT: u64 = 512 << 20;

/// Pages of one mapping that are to be copied, or are known to be zero.
#[derive(Clone, Debug)]
pub(super) struct Run<'a> {
    pub mapping: &'a Mapping,
    pub range: Range<Address>,
    pub zero: bool,
}

/// Which pages of a mapping are kept.
#[derive(Clone, Copy, PartialEq)]
enum Keep {
    /// Anonymous memory: the pages in use. The others are zero.
    Anonymous,
    /// The pages that differ from a file which the dump carries.
    Changed,
    /// The pages that count as the process's memory. The others are only a file's, and are unknown.
    Resident,
    Whole,
}

/// The runs in address order.
pub(super) fn runs<'a>(dump: &Dump, mappings: &'a [Mapping]) -> io::Result<Vec<Run<'a>>> {
    let source = match (dump.target.as_core(), dump.target.as_copy(), dump.target.proc_dir()) {
        (Some(core), ..) => Source::Core(core),
        (_, Some(copy), folder) => {
            Source::Copy { copy, footprints: folder.and_then(|folder| footprints(&folder).ok()).unwrap_or_default() }
        }
        (.., Some(folder)) => Source::Live { pagemap: Pagemap::open(&folder)?, footprints: footprints(&folder)? },
        (.., None) => return Err(io::Error::other("the process has ended")),
    };
    let written_files: FxHashSet<_> =
        mappings.iter().filter(|it| it.writable && !it.shared).map(|it| &it.path).collect();
    let mut runs = Vec::new();
    for mapping in mappings.iter().filter(|mapping| mapping.readable || !dump.target.is_live()) {
        let Range { start, end } = mapping.range;
        let module = dump.modules.iter().find(|module| module.range.contains(&start));
        let is_anonymous = mapping.path.is_none() && !mapping.shared;
        let keep = match module {
            _ if mapping.label.as_deref() == Some("[vdso]") => Keep::Whole,
            _ if is_anonymous => Keep::Anonymous,
            Some(module) if !mapping.writable && module.is_constant(&mapping.range) => Keep::Changed,
            _ if !mapping.shared && written_files.contains(&mapping.path) && end - start <= WHOLE_FILE_LIMIT => {
                Keep::Whole
            }
            _ => Keep::Resident,
        };
        // A module's first page identifies its file, to gdb too.
        let head = module.filter(|module| module.range.start == start).map(|_| start..start + PAGE);
        let needed = dump.needed.iter().cloned().chain(head).filter(|_| !is_anonymous);
        let mut whole: Vec<_> =
            needed.map(|range| pages_of(&range, &mapping.range)).filter(|it| !it.is_empty()).collect();
        whole.sort_by_key(|range| range.start);

        let mut reached = start;
        for range in whole.into_iter().chain(std::iter::once(end..end)) {
            for (part, keep) in [(reached..range.start, keep), (range.start.max(reached)..range.end, Keep::Whole)] {
                if !part.is_empty() {
                    source.select(mapping, part, keep, &mut runs)?;
                }
            }
            reached = reached.max(range.end);
        }
    }
    Ok(runs)
}

/// The pages of `bounds` that `range` touches.
fn pages_of(range: &Range<Address>, bounds: &Range<Address>) -> Range<Address> {
    let end = Address(range.end.0.saturating_add(PAGE - 1) & !(PAGE - 1));
    Address(range.start.0 & !(PAGE - 1)).max(bounds.start)..end.min(bounds.end)
}

enum Source<'a> {
    Live { pagemap: Pagemap, footprints: Vec<Footprint> },
    Copy { copy: &'a ProcessCopy, footprints: Vec<Footprint> },
    Core(&'a Core),
}

impl Source<'_> {
    /// Those of a process that are in use, or only the changed ones. A copy has no file's own pages.
    fn pages(&self, range: &Range<Address>, keep: Keep) -> io::Result<Vec<Range<Address>>> {
        match self {
            Self::Live { pagemap, .. } if keep == Keep::Changed => pagemap.changed(range),
            Self::Live { pagemap, .. } => pagemap.in_use(range),
            Self::Copy { copy, .. } => Ok(copy.held(range)),
            Self::Core(core) => Ok(core.changed(range)),
        }
    }

    fn select<'a>(
        &self,
        mapping: &'a Mapping,
        range: Range<Address>,
        keep: Keep,
        runs: &mut Vec<Run<'a>>,
    ) -> io::Result<()> {
        let mut add =
            |range: Range<Address>, zero| runs.extend((!range.is_empty()).then_some(Run { mapping, range, zero }));
        let footprint = match self {
            Self::Live { footprints, .. } => holding(footprints, mapping.range.start, |it| &it.range),
            Self::Copy { copy, footprints } => {
                // The program may have marked a secret at any time between the two readings.
                let later = holding(footprints, mapping.range.start, |it| &it.range);
                if copy.is_undumpable(&range) || later.is_some_and(|it| it.undumpable) {
                    return Ok(());
                }
                None
            }
            Self::Core(core) => {
                match keep {
                    Keep::Changed => self.pages(&range, keep)?.into_iter().for_each(|part| add(part, false)),
                    // A core does not say which pages were resident. Read-only files are the bulk of those that were not.
                    Keep::Resident if !mapping.writable => {}
                    _ => core.known(&range).into_iter().for_each(|(part, zero)| add(part, zero && keep != Keep::Whole)),
                }
                return Ok(());
            }
        };
        let untouched = footprint.is_some_and(|it| it.rss + it.swapped + it.huge == 0);
        match keep {
            _ if footprint.is_some_and(|it| it.undumpable) => {}
            Keep::Whole => add(range, false),
            Keep::Anonymous if untouched => add(range, true),
            _ if untouched => {}
            Keep::Changed | Keep::Resident => self.pages(&range, keep)?.into_iter().for_each(|part| add(part, false)),
            Keep::Anonymous => {
                let mut reached = range.start;
                for part in self.pages(&range, keep)? {
                    add(std::mem::replace(&mut reached, part.end)..part.start, true);
                    add(part, false);
                }
                add(reached..range.end, true);
            }
        }
        Ok(())
    }
}
