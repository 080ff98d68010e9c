//! Searching for what malloc mapped and keeps no list of. The kernel merges neighbouring mappings, so any page may be
//! the start of one.

use rangemap::RangeSet;
use tospace_job::Interrupted;
use tospace_target::{Address, Mapping};

use super::walk::{FLAGS, HEADER, MAPPED};
use crate::malloc::inventory::{Context, is_hugetlb};
use crate::{PAGE, Span, length, overlap};

/// The page starts that one read takes.
const BATCH: usize = 256;
/// Bounds the search where nothing says which pages were ever touched.
const MOST_PROBES: usize = 4 << 20;

/// A search of the first two words of each page in an area.
pub(super) struct Search<'a> {
    context: &'a Context<'a>,
    area: &'a RangeSet<Address>,
    probes: usize,
}

impl<'a> Search<'a> {
    pub fn new(context: &'a Context<'a>, area: &'a RangeSet<Address>) -> Self {
        Self { context, area, probes: 0 }
    }

    pub fn gave_up(&self) -> bool {
        self.probes >= MOST_PROBES
    }

    /// Goes on until the spans that `parse` gives add up to `expected` bytes. That is shown a page, its first two
    /// words, and the end of the writable memory around it.
    pub fn run(
        &mut self,
        expected: Option<u64>,
        mut parse: impl FnMut(Address, (u64, u64), Address) -> Result<Option<Span>, Interrupted>,
    ) -> Result<Vec<Span>, Interrupted> {
        let Self { context, area, .. } = *self;
        let mut missing = expected.unwrap_or(u64::MAX);
        let mut found: Vec<Span> = Vec::new();
        // A read would bring a swapped page back, but the header may be on one.
        let residency = context.residency.filter(|residency| residency.swapped == 0);
        // RSS leaves huge pages out. Their mappings are never merged, so only their first pages are read.
        let huge = context.mappings.iter().filter(|it| is_hugetlb(it)).map(|it: &Mapping| it.range.start);
        let huge: RangeSet<_> = huge.map(|start| start..start + 1).collect();
        let is_touched = |span: Span| residency.is_none_or(|it| it.of(&span) > 0) || huge.overlaps(&span);
        let parts =
            area.iter().flat_map(|span| context.writable.overlapping(span).map(|run| (overlap(run, span), run.end)));
        for (starts, limit) in parts {
            if missing == 0 || !is_touched(starts.clone()) {
                continue;
            }
            let mut at = starts.start.max(found.last().map_or(Address::NULL, |last| last.end));
            let mut batch = 1;
            while missing > 0 && !self.gave_up() {
                context.job.check()?;
                let pages = (at.0.next_multiple_of(PAGE)..starts.end.0).step_by(PAGE as usize).map(Address);
                let pages: Vec<_> = pages.filter(|&page| is_touched(page..page + 1)).take(batch).collect();
                let Some(&last) = pages.last() else { break };
                self.probes += pages.len();
                let mut headers = vec![[0; HEADER as usize]; pages.len()];
                // What could not be read stays zero, which is no header.
                let _ = context.memory.gather(&pages, HEADER as usize, headers.as_flattened_mut());
                let headers = headers.into_iter().map(u128::from_le_bytes).map(|it| (it as u64, (it >> 64) as u64));
                let mut parsed = pages.iter().zip(headers).map(|(&page, header)| parse(page, header, limit));
                let span = parsed.find_map(Result::transpose).transpose()?.filter(|span| !span.is_empty());
                (at, batch) = span.as_ref().map_or((last + PAGE, BATCH), |span| (span.end, 1));
                missing = missing.saturating_sub(span.as_ref().map_or(0, length));
                found.extend(span);
            }
        }
        Ok(found)
    }
}

/// A chunk with a mapping of its own. Its size is that of the mapping, or since 2.43 one header less.
pub(super) fn chunk(page: Address, (offset, head): (u64, u64), limit: Address) -> Option<Span> {
    let size = head & !FLAGS;
    let whole = size.checked_next_multiple_of(PAGE)?;
    let fits = offset <= 1 && head & FLAGS == MAPPED && size > 0 && whole - size <= HEADER && whole <= limit - page;
    fits.then(|| page..page + whole)
}
