//! Where OCaml 4's compactor will put each block.
//!
//! It threads pointers through headers and then slides, which leaves no forwarding word to read. But its placement
//! depends on nothing but the order and sizes of the live blocks, so it is worked out here before it begins.

use std::ops::Range;

use tospace_heap::{Fate, HeapError};
use tospace_target::{Address, Memory, holding};

use crate::layout::block::{self, Header, WORD, colour};
use crate::layout::release::Series;
use crate::program::Program;

const WINDOW: u64 = 256 << 10;
/// From 4.14.2 on, blocks of more bytes than this have a cursor of their own.
const SMALL_BLOCK: u64 = 11 * WORD;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// The first chunk that has room.
    FirstFit,
    /// The first that has room, from the one that last took a block of this class: small or large.
    TwoCursors,
}

impl Placement {
    /// `None` for a 4.14 that has neither its full version nor its local symbols.
    pub fn of(program: &Program) -> Option<Self> {
        let patch = program.identity.version.strip_prefix("4.14.").map(|rest| rest.split(['+', '~']).next());
        let two = match (program.series, patch) {
            (Series::V4_13, _) => false,
            (_, Some(patch)) => !matches!(patch, Some("0" | "1")),
            (_, None) => program.module.has_symtab().then(|| program.find("compact_fl_small").is_some())?,
        };
        Some(if two { Self::TwoCursors } else { Self::FirstFit })
    }
}

/// Runs of live blocks that move together, in address order, each with its new start.
#[derive(Debug, Default)]
pub struct Plan(Vec<(Range<Address>, Address)>);

impl Plan {
    /// Reads the whole heap, whose `chunks` are in the runtime's order.
    pub fn new(memory: &dyn Memory, chunks: &[Range<Address>], placement: Placement) -> Result<Self, HeapError> {
        let (mut room, mut cursors) = (chunks.to_vec(), [0, 0]);
        let mut runs: Vec<(Range<Address>, Address)> = Vec::new();
        let mut place = |start: Address, bytes: u64| {
            let cursor = &mut cursors[usize::from(placement == Placement::TwoCursors && bytes > SMALL_BLOCK)];
            let fits = |bytes, from: usize| (from..room.len()).find(|&it| room[it].end - room[it].start >= bytes);
            *cursor = fits(if placement == Placement::FirstFit { 2 * WORD } else { bytes }, *cursor)?;
            let chunk = fits(bytes, *cursor)?;
            let to = room[chunk].start;
            room[chunk].start += bytes;
            match runs.last_mut().filter(|(run, at)| run.end == start && *at + (run.end - run.start) == to) {
                Some((run, _)) => run.end += bytes,
                None => runs.push((start..start + bytes, to)),
            }
            Some(())
        };
        let mut window = vec![0; WINDOW as usize];
        for chunk in chunks {
            let mut next = chunk.start;
            while next < chunk.end {
                let (base, length) = (next, WINDOW.min(chunk.end - next));
                memory.read(base, &mut window[..length as usize])?;
                while next - base < length {
                    let header = Header(block::word(&window, ((next - base) / WORD) as usize));
                    let live = header.0 != 0 && header.colour() == colour::WHITE;
                    if header.bytes() > chunk.end - next || live && place(next, header.bytes()).is_none() {
                        return Err(HeapError::Damaged {
                            address: next,
                            what: "a block has an impossible size".into(),
                        });
                    }
                    next += header.bytes();
                }
            }
        }
        runs.sort_unstable_by_key(|(run, _)| run.start);
        Ok(Self(runs))
    }

    pub fn fate(&self, address: Address) -> Fate {
        match holding(&self.0, address, |(run, _)| run) {
            Some((run, to)) => Fate::WillMove(*to + (address - run.start)),
            None => Fate::Dead,
        }
    }
}

#[cfg(test)]
mod tests {
    use tospace_target::FakeTarget;

    use super::*;

    /// Two chunks of 16 words. In the first, 4 are free and 12 live; in the second 5, 3 and 8 are all live.
    fn plan(placement: Placement) -> Plan {
        let (memory, first, second) = (FakeTarget::default(), Address(0x1000), Address(0x2000));
        memory.map(first, 0x2000);
        memory.write_words(first, &[3 << 10 | colour::BLUE, 0, 0, 0, 11 << 10]);
        memory.write_words(second, &[4 << 10, 1, 1, 1, 1, 2 << 10, 1, 1, 7 << 10]);
        Plan::new(&memory, &[first..first + 128, second..second + 128], placement).unwrap()
    }

    #[test]
    fn first_fit_goes_back_to_fill_an_earlier_chunk() {
        let plan = plan(Placement::FirstFit);
        let fates = [0x1008, 0x1028, 0x2008, 0x2030, 0x2048].map(|address| plan.fate(Address(address)));
        let moves = [0x1008, 0x2008, 0x1068, 0x2030].map(|address| Fate::WillMove(Address(address)));
        assert_eq!((fates[0], &fates[1..]), (Fate::Dead, &moves[..]));
    }

    #[test]
    fn a_cursor_never_goes_back() {
        assert_eq!(plan(Placement::TwoCursors).fate(Address(0x2030)), Fate::WillMove(Address(0x2030)));
    }
}
