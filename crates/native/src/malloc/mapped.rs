//! Chunks that have a mapping of their own. Malloc keeps no list of them, and the kernel merges neighbouring mappings.

use tospace_target::{Address, Memory};

use super::walk::{FLAGS, HEADER, MAPPED};
use crate::residency::Residency;
use crate::{PAGE, Span};

/// The page starts that one read takes.
const BATCH: usize = 256;
/// Bounds the search where nothing says which pages were ever touched.
const MOST_PROBES: usize = 4 << 20;

/// Somewhere to look for chunks.
pub(super) struct Ground {
    /// Where one may start.
    pub starts: Span,
    /// Where it must end at the latest.
    pub limit: Address,
}

/// Looks at the start of each page, until the chunks add up to `expected` bytes.
pub(super) fn chunks(
    memory: &dyn Memory,
    grounds: &[Ground],
    residency: Option<&Residency>,
    expected: Option<u64>,
) -> Vec<Span> {
    let mut missing = expected.unwrap_or(u64::MAX);
    let mut found: Vec<Span> = Vec::new();
    let mut probes = 0;
    // A read would bring a swapped page back, but the header may be on one.
    let residency = residency.filter(|residency| residency.swapped == 0);
    let is_touched = |span: Span| residency.is_none_or(|residency| residency.of(&span) > 0);
    for ground in grounds.iter().filter(|ground| is_touched(ground.starts.clone())) {
        let mut at = ground.starts.start.max(found.last().map_or(Address::NULL, |last| last.end));
        let mut batch = 1;
        while missing > 0 && probes < MOST_PROBES {
            let pages = (at.0.next_multiple_of(PAGE)..ground.starts.end.0).step_by(PAGE as usize).map(Address);
            let pages: Vec<_> = pages.filter(|&page| is_touched(page..page + 1)).take(batch).collect();
            let Some(&last) = pages.last() else { break };
            probes += pages.len();
            let mut headers = vec![[0; HEADER as usize]; pages.len()];
            // What could not be read stays zero, which is no header.
            let _ = memory.gather(&pages, HEADER as usize, headers.as_flattened_mut());
            let chunk = pages.iter().zip(headers).find_map(|(&page, header)| parse(page, header, ground.limit));
            (at, batch) = chunk.as_ref().map_or((last + PAGE, BATCH), |chunk| (chunk.end, 1));
            missing = missing.saturating_sub(chunk.as_ref().map_or(0, crate::length));
            found.extend(chunk);
        }
    }
    found
}

/// The size is that of the mapping, or since 2.43 one header less.
fn parse(page: Address, header: [u8; HEADER as usize], limit: Address) -> Option<Span> {
    let header = u128::from_le_bytes(header);
    let (offset, head) = (header as u64, (header >> 64) as u64);
    let size = head & !FLAGS;
    let whole = size.checked_next_multiple_of(PAGE)?;
    let fits = offset <= 1 && head & FLAGS == MAPPED && size > 0 && whole - size <= HEADER && whole <= limit - page;
    fits.then(|| page..page + whole)
}
