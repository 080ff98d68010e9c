//! The cells that pointers lead to, as a bitmap that all workers share.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tospace_protocol::Address;

use crate::Extent;
use crate::starts::{Run, Starts};

/// Extents this close share a zone. No page is made for what lies between them unless a pointer leads there.
const ZONE_GAP: u64 = 1 << 30;
const PAGE_WORDS: u64 = 2048;
/// Bounds the table of an extent whose end is damaged. A terabyte of heap has half as many pages.
const MOST_PAGES: u64 = 2 << 20;

type Page = Box<[AtomicU64; PAGE_WORDS as usize]>;

pub(super) struct Targets {
    shift: u32,
    /// In address order.
    zones: Vec<Zone>,
}

/// The bits of some extents that lie close together.
struct Zone {
    first: u64,
    pages: Vec<OnceLock<Page>>,
}

impl Targets {
    pub fn new(alignment: u64, extents: &[Extent]) -> Self {
        let zone = |extents: &[Extent]| {
            let [first, last] =
                [extents[0].range.start, extents[extents.len() - 1].range.end].map(|at| at.0 / alignment / 64);
            let pages = ((last - first) / PAGE_WORDS + 1).min(MOST_PAGES);
            Zone { first, pages: (0..pages).map(|_| OnceLock::new()).collect() }
        };
        let zones = extents.chunk_by(|one, next| next.range.start - one.range.end <= ZONE_GAP).map(zone);
        Self { shift: alignment.trailing_zeros(), zones: zones.collect() }
    }

    /// What it adds is here once it has been dropped.
    #[inline]
    pub fn adder(&self) -> Adder<'_> {
        Adder { targets: self, first: 0, pages: &[], index: u64::MAX, word: None, bits: 0 }
    }

    fn zone_before(&self, index: u64) -> (u64, &[OnceLock<Page>]) {
        let zone = self.zones[..self.zones.partition_point(|zone| zone.first <= index)].last();
        zone.map_or((0, &[]), |zone| (zone.first, &zone.pages))
    }

    /// Whether each of these cells is in `starts`.
    pub fn lie_in(mut self, starts: &Starts) -> bool {
        for &Run { first, ref words } in &starts.runs {
            let before = self.zones.partition_point(|zone| zone.first <= first);
            let Some(zone) = self.zones[..before].last_mut() else { continue };
            for (index, word) in (first - zone.first..).zip(words) {
                if let Some(page) = zone.pages.get_mut((index / PAGE_WORDS) as usize).and_then(OnceLock::get_mut) {
                    *page[(index % PAGE_WORDS) as usize].get_mut() &= !word;
                }
            }
        }
        let mut pages = self.zones.iter().flat_map(|zone| &zone.pages).filter_map(OnceLock::get);
        pages.all(|page| page.iter().fold(0, |all, word| all | word.load(Relaxed)) == 0)
    }
}

/// Adds cell starts. Those of an array often lie in order, so it writes a word only when it goes on to another.
pub(super) struct Adder<'a> {
    targets: &'a Targets,
    /// The zone of the last start.
    first: u64,
    pages: &'a [OnceLock<Page>],
    /// The word of the last start, and the bits that it is owed.
    index: u64,
    word: Option<&'a AtomicU64>,
    bits: u64,
}

impl Adder<'_> {
    /// Gives false for a start that is misaligned or far from every extent.
    #[inline(always)]
    pub fn add(&mut self, start: Address) -> bool {
        let bit = start.0 >> self.targets.shift;
        if bit / 64 != self.index {
            self.flush();
            if (bit / 64).wrapping_sub(self.first) / PAGE_WORDS >= self.pages.len() as u64 {
                (self.first, self.pages) = self.targets.zone_before(bit / 64);
            }
            let index = (bit / 64).wrapping_sub(self.first);
            let blank = || Box::new([const { AtomicU64::new(0) }; PAGE_WORDS as usize]);
            let page = self.pages.get((index / PAGE_WORDS) as usize).map(|page| page.get_or_init(blank));
            (self.index, self.word) = (bit / 64, page.map(|page| &page[(index % PAGE_WORDS) as usize]));
        }
        self.bits |= 1 << (bit % 64);
        self.word.is_some() && bit << self.targets.shift == start.0
    }

    #[inline(always)]
    fn flush(&mut self) {
        let bits = std::mem::take(&mut self.bits);
        if let Some(word) = self.word {
            word.fetch_or(bits, Relaxed);
        }
    }
}

impl Drop for Adder<'_> {
    #[inline]
    fn drop(&mut self) {
        self.flush();
    }
}
