//! How far one isolate's collector has got, and whether any of its collections went by unseen.

use tospace_heap::{Generations, Interest};
use tospace_protocol::Phase;
use tospace_target::Address;

use super::fates::{COLLECTED, Event, STORES, YOUNG};
use crate::binary::CollectorEntries;
use crate::heap::Collections;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Stage {
    #[default]
    Idle,
    Begun,
    Marked,
    /// Every fate is known.
    Decided,
}

#[derive(Clone, Debug, Default)]
pub struct Cycle {
    stage: Stage,
    /// It counts a collection from its first breakpoint on, which comes just before V8 does.
    pub started: u32,
    /// The collections whose effects the references have had, or have been declared lost for.
    accounted: Collections,
    /// An object of this heap has been held.
    pub is_followed: bool,
}

fn overlap(one: Generations, other: Generations) -> bool {
    one.without(other) != one
}

impl Cycle {
    pub fn phase(&self) -> Phase {
        match self.stage {
            Stage::Idle => Phase::Mutating,
            Stage::Begun | Stage::Marked => Phase::Analyzing,
            Stage::Decided => Phase::Reclaiming,
        }
    }

    pub fn completed(&self) -> u32 {
        self.started.saturating_sub((self.stage != Stage::Idle).into())
    }

    /// At most three, so that a watchpoint has room.
    pub fn breakpoints(&self, at: &CollectorEntries, interest: Interest) -> Vec<Address> {
        let holds = |generations| self.is_followed && overlap(interest.held, generations);
        let deciding =
            [(at.scavenged, holds(YOUNG) || interest.phases), (at.marked, holds(COLLECTED) || interest.phases)];
        let wanted = match self.stage {
            Stage::Marked => vec![(at.evacuated, true)],
            Stage::Idle if interest.phases => vec![(at.prologue, true), (at.left_trim, holds(STORES))],
            Stage::Begun if interest.phases => [&deciding[..], &[(at.epilogue, true)]].concat(),
            Stage::Decided if interest.phases => vec![(at.epilogue, true)],
            _ => [&deciding[..], &[(at.left_trim, holds(STORES))]].concat(),
        };
        wanted.into_iter().filter(|(_, is_wanted)| *is_wanted).map(|(address, _)| address).collect()
    }

    /// The generations that an unseen collection may have touched since the last call. `armed` has been in force since then.
    /// `pending` is true if a collection is, or may be, under way.
    pub fn missed(&mut self, now: Collections, pending: bool, armed: Interest) -> Generations {
        let watches = |generations| self.is_followed && (armed.phases || overlap(armed.held, generations));
        let (young, full) = (watches(YOUNG), watches(COLLECTED));
        let missed = |is_watched, now: u32, accounted: &mut u32| {
            let is_missed = now > *accounted + u32::from(is_watched && pending);
            *accounted = if is_missed { now } else { *accounted };
            is_missed
        };
        let (young, full) =
            (missed(young, now.all, &mut self.accounted.all), missed(full, now.full, &mut self.accounted.full));
        match (self.is_followed, full, young) {
            (true, true, _) => COLLECTED,
            (true, false, true) => YOUNG,
            _ => Generations::NONE,
        }
    }

    /// All threads are stopped. `is_collecting` is true from the first breakpoint of a collection to shortly before its last.
    pub fn paused(&mut self, now: Collections, is_collecting: bool, armed: Interest) {
        let awaits_evacuation = self.stage == Stage::Marked && armed != Interest::default();
        self.stage = match self.stage {
            _ if !is_collecting => Stage::Idle,
            _ if awaits_evacuation => Stage::Marked,
            Stage::Decided if self.started == now.all && (armed.phases || now.is_under_way()) => Stage::Decided,
            _ => Stage::Begun,
        };
        self.started = self.started.max(now.all);
    }

    /// The isolate's thread has hit the breakpoint at `pc`.
    pub fn hit(&mut self, now: Collections, pc: Address, at: &CollectorEntries) -> Option<Event> {
        self.started = now.all + u32::from(pc == at.prologue);
        let (stage, event) = match pc {
            _ if pc == at.prologue => (Stage::Begun, None),
            _ if pc == at.scavenged => (Stage::Decided, Some(Event::Scavenged)),
            _ if pc == at.marked => (Stage::Marked, Some(Event::Marked)),
            _ if pc == at.evacuated => (Stage::Decided, Some(Event::Evacuated)),
            _ => (Stage::Idle, None),
        };
        self.stage = stage;
        if stage == Stage::Decided {
            self.accounted = now;
        }
        event
    }
}
