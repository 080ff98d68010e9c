//! Where every object starts, as one bit for each unit of alignment.

use tospace_protocol::Address;

use crate::CellKind;
use crate::walk::Entry;

/// Starts this many words of the bitmap apart do not share a run.
const RUN_GAP: u64 = 512;

/// A set of cell starts.
pub struct Starts {
    shift: u32,
    /// In address order, and disjoint.
    pub runs: Vec<Run>,
}

/// Words of the bitmap that follow each other.
pub struct Run {
    pub first: u64,
    pub words: Vec<u64>,
}

impl Starts {
    pub fn new(alignment: u64) -> Self {
        Self { shift: alignment.trailing_zeros(), runs: Vec::new() }
    }

    /// Adds a batch's cells of the `wanted` kinds, which lie above those that are here.
    #[inline]
    pub fn add(&mut self, entries: &[Entry], wanted: impl Fn(CellKind) -> bool) {
        let (shift, [first, .., last] | [first @ last]) = (self.shift, entries) else { return };
        let index = |entry: &Entry| (entry.start.0 >> shift) / 64;
        let run = self.runs.pop_if(|run| index(first) < run.end() + RUN_GAP);
        let mut run = run.unwrap_or(Run { first: index(first), words: Vec::new() });
        run.words.resize((index(last) - run.first) as usize + 1, 0);
        let (base, words) = (run.first, &mut run.words[..]);
        // The word is kept in hand, as loading it again would wait for the last store.
        let (mut place, mut word) = (index(first), words[(index(first) - base) as usize]);
        for entry in entries {
            let bit = u64::from(wanted(entry.kind)) << ((entry.start.0 >> shift) % 64);
            word = word & u64::from(std::mem::replace(&mut place, index(entry)) == index(entry)).wrapping_neg() | bit;
            words[(place - base) as usize] = word;
        }
        self.runs.push(run);
    }

    /// A quicker [`Starts::contains`] that knows only the last run.
    #[inline]
    pub fn latest(&self) -> impl Fn(Address) -> bool {
        let (first, words) = self.runs.last().map_or((0, &[][..]), |run| (run.first, &run.words[..]));
        let shift = self.shift;
        #[inline(always)]
        move |address| {
            // A misaligned address gets high bits, and so lies in no run.
            let bit = address.0.rotate_right(shift);
            words.get((bit / 64).wrapping_sub(first) as usize).is_some_and(|word| word >> (bit % 64) & 1 == 1)
        }
    }

    /// Adds a set that lies above this one.
    pub fn append(&mut self, mut later: Self) {
        if let (Some(last), Some(next)) = (self.runs.last_mut(), later.runs.first_mut())
            && last.end() > next.first
        {
            next.words[0] |= last.words.pop().unwrap_or(0);
        }
        self.runs.append(&mut later.runs);
    }

    #[inline]
    pub fn contains(&self, address: Address) -> bool {
        let bit = address.0 >> self.shift;
        let word = self.up_to(bit / 64).last().and_then(|run| run.words.get((bit / 64 - run.first) as usize));
        word.is_some_and(|word| word >> (bit % 64) & 1 == 1) && bit << self.shift == address.0
    }

    /// The last start at or before an address.
    pub fn at_or_before(&self, address: Address) -> Option<Address> {
        let bit = address.0 >> self.shift;
        self.up_to(bit / 64).iter().rev().find_map(|run| {
            (run.first..run.end().min(bit / 64 + 1)).rev().find_map(|index| {
                let mask = if index == bit / 64 { u64::MAX >> (63 - bit % 64) } else { u64::MAX };
                let last = (run.words[(index - run.first) as usize] & mask).checked_ilog2()?;
                Some(Address((index * 64 + u64::from(last)) << self.shift))
            })
        })
    }

    /// The runs that begin at or before a word.
    #[inline]
    fn up_to(&self, index: u64) -> &[Run] {
        &self.runs[..self.runs.partition_point(|run| run.first <= index)]
    }
}

impl Run {
    pub fn end(&self) -> u64 {
        self.first + self.words.len() as u64
    }
}
