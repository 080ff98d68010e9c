//! A quick look at what a stub can reach.
//!
//! It starts from registers that may hold anything and knows nothing of where objects start, so it only suspects.
//! A view of the whole heap has the last word.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;
use tospace_heap::HeapError;
use tospace_target::{Address, PageCache};

use super::call::Call;
use super::quarantine::Quarantines;
use crate::layout::block::{self, Header, WORD, colour};
use crate::program::Program;
use crate::program::domain::Domain;
use crate::view::roots::{C_GLOBALS, global_slots, local_slots};

/// What is put where a new block's fields will be. It is an integer, so the collector leaves it alone.
pub const UNSET: u64 = 0xd7d7_7057_ace0_d7d7;
/// How many blocks and fields an audit looks at: usually, and in calls 1, 2, 4, 8 and so on.
const USUAL: (usize, u64) = (48, 4 << 10);
const DEEP: (usize, u64) = (2 << 10, 1 << 20);
/// Of the slots that were last remembered, and of each list of global roots.
const MOST_SLOTS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Point {
    Entry,
    Allocation,
    /// With the result.
    Return(u64),
    /// With the exception.
    Raise(u64),
}

pub struct Occasion {
    pub point: Point,
    pub domain: Domain,
    pub young_ptr: Address,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Stale,
    Unremembered,
    /// In a block from this site.
    Unset(Address),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SuspectSlot {
    /// The result, or the exception.
    Outcome,
    /// A registered variable.
    Root(Address),
    Field(Address),
}

#[derive(Clone, Copy, Debug)]
pub struct Suspect {
    pub fault: Fault,
    pub place: SuspectSlot,
    pub value: Address,
}

struct Audit<'a> {
    program: &'a Program,
    quarantines: &'a Quarantines,
    call: &'a Call,
    at: &'a Occasion,
    pages: PageCache<'a>,
    queue: VecDeque<Address>,
    seen: FxHashSet<Address>,
    /// Sorted.
    remembered: Vec<u64>,
    suspects: Vec<Suspect>,
}

pub fn suspects(
    program: &Program,
    quarantines: &Quarantines,
    call: &Call,
    at: &Occasion,
) -> Result<Vec<Suspect>, HeapError> {
    let (pages, remembered) = (PageCache::new(program.memory()), at.domain.remembered(program.memory())?);
    let (queue, seen, suspects) = Default::default();
    let mut audit = Audit { program, quarantines, call, at, pages, queue, seen, remembered, suspects };
    audit.seed()?;
    audit.remembered.sort_unstable();
    let (blocks, mut fields) =
        if call.number.is_power_of_two() && at.point != Point::Allocation { DEEP } else { USUAL };
    for _ in 0..blocks {
        let Some(block) = audit.queue.pop_front() else { break };
        fields -= audit.scan(block, fields).unwrap_or(0);
    }
    Ok(audit.suspects)
}

impl Audit<'_> {
    /// A block that was not promoted out of a layer that is open counts too.
    fn is_young(&self, value: Address) -> bool {
        let is_open = || self.quarantines.layer_at(value).is_some_and(|layer| layer.is_open);
        (self.at.young_ptr..self.at.domain.ceiling).contains(&value)
            || is_open() && self.program.memory().u64(value - WORD).is_ok_and(|header| header != 0)
    }

    fn reach(&mut self, value: Address) {
        if !self.program.module.range().contains(&value) && self.seen.insert(value) {
            self.queue.push_back(value);
        }
    }

    /// Looks at a word that ought to be a value, and says whether it is a young one.
    fn value(&mut self, word: u64, place: SuspectSlot) -> bool {
        let Some(value) = block::pointer(word) else { return false };
        if self.at.domain.minor_heap().contains(&value) && !self.is_young(value) {
            self.suspects.push(Suspect { fault: Fault::Stale, place, value });
        } else {
            self.reach(value);
        }
        self.is_young(value)
    }

    fn seed(&mut self) -> Result<(), HeapError> {
        let (call, domain) = (self.call, &self.at.domain);
        if let Point::Return(outcome) | Point::Raise(outcome) = self.at.point
            && outcome != call.leftover
        {
            self.value(outcome, SuspectSlot::Outcome);
        }
        if call.knows_its_blocks(self.program, domain) {
            let young = self.at.young_ptr..domain.ceiling;
            let plausible = |it: &Address| !domain.minor_heap().contains(it) || young.contains(it);
            let arguments: Vec<_> = call.arguments.iter().copied().filter(plausible).collect();
            arguments.into_iter().for_each(|argument| self.reach(argument));
        }
        if self.at.point == Point::Allocation {
            for slot in local_slots(&mut self.pages, domain.local_roots(), call.local_roots)? {
                let word = self.pages.word(slot)?;
                self.value(word, SuspectSlot::Root(slot));
            }
        }
        for index in self.remembered.len().saturating_sub(MOST_SLOTS)..self.remembered.len() {
            let slot = Address(self.remembered[index]);
            let word = self.pages.word(slot)?;
            // What the barrier has seen is worth a look, and what that leads to is not the stub's.
            if block::pointer(word).is_some_and(|value| domain.minor_heap().contains(&value) && !self.is_young(value)) {
                self.value(word, SuspectSlot::Field(slot));
            }
        }
        for list in C_GLOBALS.into_iter().filter(|_| self.at.point != Point::Allocation) {
            // Another domain may be changing the list.
            let slots = global_slots(&mut self.pages, self.program.at(list)?, MOST_SLOTS).unwrap_or_default();
            for slot in slots {
                let Ok(word) = self.pages.word(slot) else { continue };
                if self.value(word, SuspectSlot::Root(slot))
                    && list == C_GLOBALS[2]
                    && !self.remembered.contains(&slot.0)
                {
                    self.suspects.push(Suspect {
                        fault: Fault::Unremembered,
                        place: SuspectSlot::Root(slot),
                        value: Address(word),
                    });
                }
            }
        }
        Ok(())
    }

    /// Looks at up to `most` fields of what may be a block, and says at how many.
    fn scan(&mut self, block: Address, most: u64) -> Option<u64> {
        let (header, young) = (Header(self.pages.word(block - WORD).ok()?), self.is_young(block));
        let is_free = !self.program.series.is_multicore() && header.colour() == colour::BLUE;
        let first = header.first_value(self.pages.word(block + WORD).unwrap_or(0));
        if is_free || header.tag() == block::tag::INFIX || header.fields() >> 32 != 0 {
            return None;
        }
        let (newer_than, young_site) = self.call.youngest;
        let made_at = match young {
            true => (block < newer_than).then_some(young_site),
            false => self.call.old_blocks.iter().find(|(it, _)| *it == block).map(|&(_, site)| site),
        };
        let count = (header.fields() - first).min(most);
        for slot in (first..first + count).map(|index| block + index * WORD) {
            let (word, place) = (self.pages.word(slot).ok()?, SuspectSlot::Field(slot));
            let fault = match made_at {
                Some(site) if word == UNSET => Fault::Unset(site),
                _ if self.value(word, place) && !young && self.remembered.binary_search(&slot.0).is_err() => {
                    Fault::Unremembered
                }
                _ => continue,
            };
            self.suspects.push(Suspect { fault, place, value: Address(word) });
        }
        Some(count)
    }
}
