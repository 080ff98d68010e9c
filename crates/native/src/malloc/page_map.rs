//! The radix tree by which jemalloc and tcmalloc find the descriptor of the extent that holds a page.

use tospace_job::Interrupted;
use tospace_target::{Address, words_in};

use super::inventory::{Context, Flaw};
use crate::{Span, length, overlap};

const LEAF_BITS: u32 = 18;
/// How many descriptors one read takes.
const BATCH: usize = 4096;

/// A tree of two levels.
pub(super) struct PageMap {
    pub page_shift: u32,
    /// The bits of a leaf's entry that are the descriptor's address.
    pub mask: u64,
    /// Each leaf that exists, after its index in the root.
    pub leaves: Vec<(u64, Address)>,
}

/// A run of pages, and a copy of its descriptor.
pub(super) struct Extent<const WORDS: usize> {
    pub span: Span,
    pub descriptor: Address,
    pub words: [u64; WORDS],
}

impl PageMap {
    pub fn new(root: &[u64], page_shift: u32, mask: u64) -> Self {
        let leaves = (0..).zip(root).filter(|(_, leaf)| **leaf != 0).map(|(index, &leaf)| (index, Address(leaf)));
        Self { page_shift, mask, leaves: leaves.collect() }
    }

    /// The extents in address order. An extent's first page always leads to its descriptor; other entries may be stale.
    /// `span_of` gives the pages that a descriptor stands for.
    pub fn extents<const WORDS: usize>(
        &self,
        context: &Context,
        flaws: &mut Vec<(Span, Flaw)>,
        span_of: impl Fn(&[u64; WORDS]) -> Option<Span>,
    ) -> Result<Vec<Extent<WORDS>>, Interrupted> {
        let mut extents: Vec<Extent<WORDS>> = Vec::new();
        for batch in self.entries(context, flaws)?.chunks(BATCH) {
            context.job.check()?;
            let addresses: Vec<_> = batch.iter().map(|entry| entry.1).collect();
            let mut bytes = vec![0; batch.len() * WORDS * 8];
            let all_read = context.memory.gather(&addresses, WORDS * 8, &mut bytes).is_ok();
            for ((pages, descriptor), bytes) in batch.iter().zip(bytes.chunks_exact_mut(WORDS * 8)) {
                if !all_read && context.memory.read(*descriptor, bytes).is_err() {
                    flaws.push((pages.clone(), Flaw::Unreadable));
                    continue;
                }
                let mut words = [0; WORDS];
                words.iter_mut().zip(words_in(bytes)).for_each(|(into, word)| *into = word);
                let is_next = |span: &Span| extents.last().is_none_or(|last| last.span.end <= span.start);
                match span_of(&words).filter(|span| pages.contains(&span.start) && is_next(span)) {
                    Some(span) if context.holds(&span) => extents.push(Extent { span, descriptor: *descriptor, words }),
                    // A core leaves out reservations that were never touched.
                    Some(span) if span.start < span.end => {
                        let held = context.anonymous.get(&span.start).map(|run| overlap(run, &span));
                        extents.extend(held.map(|span| Extent { span, descriptor: *descriptor, words }));
                    }
                    _ if is_next(pages) => flaws.push((pages.clone(), Flaw::Inconsistent)),
                    _ => {}
                }
            }
        }
        Ok(extents)
    }

    /// Runs of mapped pages that lead to one descriptor.
    fn entries(&self, context: &Context, flaws: &mut Vec<(Span, Flaw)>) -> Result<Vec<(Span, Address)>, Interrupted> {
        let (page, mut entries) = (1 << self.page_shift, Vec::<(Span, Address)>::new());
        for &(index, leaf) in &self.leaves {
            let start = Address(index << (LEAF_BITS + self.page_shift));
            let covered = start..start + (page << LEAF_BITS);
            for part in context.anonymous.overlapping(&covered).map(|run| overlap(run, &covered)) {
                context.job.check()?;
                let first = (part.start - start).div_ceil(page);
                let Ok(words) = context.memory.words(leaf + first * 8, (length(&part) / page) as usize) else {
                    flaws.push((part, Flaw::Unreadable));
                    continue;
                };
                for (number, word) in (first..).zip(words).filter(|(_, word)| word & self.mask != 0) {
                    let (at, descriptor) = (start + number * page, Address(word & self.mask));
                    match entries.last_mut() {
                        Some((pages, last)) if *last == descriptor && pages.end == at => pages.end += page,
                        _ => entries.push((at..at + page, descriptor)),
                    }
                }
            }
        }
        Ok(entries)
    }
}
