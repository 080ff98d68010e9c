//! Where every object starts, as one bit for each unit of alignment.

use std::ops::Range;

use tospace_protocol::Address;

use crate::Extent;

/// Extents this close share a zone. The pages of the bitmap between them are never touched, and so cost nothing.
const ZONE_GAP: u64 = 64 << 20;
/// Starts this many words of the bitmap apart do not share a run.
const RUN_GAP: u64 = 512;

/// A set of cell starts.
pub(crate) struct Starts {
    shift: u32,
    /// In address order.
    runs: Vec<Run>,
}

/// Words of the bitmap that follow each other.
struct Run {
    first: u64,
    words: Vec<u64>,
}

impl Starts {
    pub fn new(alignment: u64) -> Self {
        Self { shift: alignment.trailing_zeros(), runs: Vec::new() }
    }

    /// Adds starts, which are in address order and above those that are here.
    #[inline]
    pub fn extend(&mut self, starts: impl Iterator<Item = Address>) {
        let (mut index, mut word) = (0, 0);
        for start in starts {
            let bit = start.0 >> self.shift;
            if bit / 64 != index {
                self.add(index, word);
                (index, word) = (bit / 64, 0);
            }
            word |= 1 << (bit % 64);
        }
        self.add(index, word);
    }

    #[inline]
    fn add(&mut self, index: u64, word: u64) {
        match self.runs.last_mut() {
            _ if word == 0 => {}
            Some(run) if index - run.first == run.words.len() as u64 => run.words.push(word),
            Some(run) if index - run.first < run.words.len() as u64 + RUN_GAP => {
                run.words.resize((index - run.first) as usize + 1, 0);
                run.words[(index - run.first) as usize] |= word;
            }
            _ => self.runs.push(Run { first: index, words: vec![word] }),
        }
    }

    /// The union of sets whose starts lie in `extents`, in few enough runs for look-ups to be quick.
    pub fn join(alignment: u64, extents: &[Extent], parts: impl Iterator<Item = Self>) -> Self {
        let mut joined = Self::new(alignment);
        let index = |address: Address| (address.0 >> joined.shift) / 64;
        let zones = extents.chunk_by(|one, next| next.range.start - one.range.end <= ZONE_GAP);
        let zones = zones.map(|zone| index(zone[0].range.start)..index(zone[zone.len() - 1].range.end) + 1);
        let mut runs: Vec<_> = parts.flat_map(|part| part.runs).collect();
        runs.reverse();
        // Sized by the starts found, not by the extents, whose bounds may be damaged.
        let zone = |Range { start: first, end }| {
            let inside = runs.split_off(runs.partition_point(|run| run.first >= end));
            let length = inside.first().map(|last| (last.first - first) as usize + last.words.len())?;
            let mut words = vec![0; length];
            for run in inside {
                words[(run.first - first) as usize..].iter_mut().zip(run.words).for_each(|(all, some)| *all |= some);
            }
            Some(Run { first, words })
        };
        joined.runs = zones.filter_map(zone).collect();
        joined
    }

    #[inline]
    pub fn contains(&self, address: Address) -> bool {
        let bit = address.0 >> self.shift;
        let word = self.run_at(bit / 64).and_then(|run| run.words.get((bit / 64 - run.first) as usize));
        word.is_some_and(|word| word >> (bit % 64) & 1 == 1) && bit << self.shift == address.0
    }

    /// The last start at or before an address, unless it is far off.
    pub fn at_or_before(&self, address: Address) -> Option<Address> {
        let bit = address.0 >> self.shift;
        let run = self.run_at(bit / 64)?;
        let last = (bit / 64 - run.first) as usize;
        run.words.iter().enumerate().take(last + 1).rev().find_map(|(index, &word)| {
            let word = if index == last { word & u64::MAX >> (63 - bit % 64) } else { word };
            Some(Address(((run.first + index as u64) * 64 + u64::from(word.checked_ilog2()?)) << self.shift))
        })
    }

    #[inline]
    fn run_at(&self, index: u64) -> Option<&Run> {
        self.runs[..self.runs.partition_point(|run| run.first <= index)].last()
    }
}
