//! Which bytes of a live process are resident, by the kernel's `smaps` and `pagemap`.

use std::io;
use std::path::Path;
use std::sync::OnceLock;

use tospace_target::{Footprint, Pagemap, footprints};

use crate::{PAGE, Span, length, overlap};

/// One reading of the resident set. Figures for whole mappings are the kernel's, so they add up to `rss`.
pub(crate) struct Residency {
    pagemap: Pagemap,
    /// The mappings that have a resident page, in address order.
    areas: Vec<Area>,
    pub rss: u64,
    pub swapped: u64,
}

struct Area {
    span: Span,
    rss: u64,
    /// A bit for each page, read only if the mapping is asked about in parts.
    pages: OnceLock<Vec<u64>>,
}

impl Residency {
    pub fn read(proc_dir: &Path) -> io::Result<Self> {
        let (pagemap, all) = (Pagemap::open(proc_dir)?, footprints(proc_dir)?);
        let (rss, swapped) = (all.iter().map(|it| it.rss).sum(), all.iter().map(|it| it.swapped).sum());
        let area = |Footprint { range, rss, .. }| Area { span: range, rss, pages: OnceLock::new() };
        Ok(Self { pagemap, areas: all.into_iter().filter(|it| it.rss > 0).map(area).collect(), rss, swapped })
    }

    /// The resident bytes in any span.
    pub fn of(&self, span: &Span) -> u64 {
        let first = self.areas.partition_point(|area| area.span.end <= span.start);
        let touched = self.areas[first..].iter().take_while(|area| area.span.start < span.end);
        touched.map(|area| self.within(area, overlap(span, &area.span))).sum()
    }

    fn within(&self, area: &Area, part: Span) -> u64 {
        if part == area.span {
            return area.rss;
        }
        if area.rss == length(&area.span) || part.is_empty() {
            return length(&part);
        }
        let bits = area.pages.get_or_init(|| self.pages(area));
        let is_set = |page: u64| bits[(page / 64) as usize] >> (page % 64) & 1;
        let (from, to) = (part.start - area.span.start, part.end - area.span.start);
        let (first, last) = (from / PAGE, (to - 1) / PAGE);
        let count = |index: u64| {
            let low = if index == first / 64 { u64::MAX << (first % 64) } else { u64::MAX };
            let high = if index == last / 64 { u64::MAX >> (63 - last % 64) } else { u64::MAX };
            u64::from((bits[index as usize] & low & high).count_ones())
        };
        let whole: u64 = (first / 64..=last / 64).map(count).sum();
        whole * PAGE - is_set(first) * (from % PAGE) - is_set(last) * ((last + 1) * PAGE - to)
    }

    /// The zero page is present and not resident, and `pagemap` shows it like a page that is shared since a fork. So
    /// such pages count only as far as the mapping's own figure leaves enough for them.
    fn pages(&self, area: &Area) -> Vec<u64> {
        let count = length(&area.span) / PAGE;
        let mut bits = vec![0u64; count.div_ceil(64) as usize];
        let mut left = area.rss / PAGE;
        let mut mark = |page: u64| {
            bits[(page / 64) as usize] |= u64::from(left > 0) << (page % 64);
            left = left.saturating_sub(1);
            left
        };
        let mut shared_or_zero = Vec::new();
        // A process that has ended has no more pages.
        let _ = self.pagemap.present(&area.span, |address, is_resident| {
            let page = (address - area.span.start) / PAGE;
            shared_or_zero.extend((!is_resident).then_some(page));
            !is_resident || mark(page) > 0
        });
        for page in shared_or_zero {
            mark(page);
        }
        bits
    }
}
