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
        // A scavenge that is under way accounts for no full collection.
        let (young, full) = (watches(YOUNG), watches(COLLECTED) && !now.is_scavenging());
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

#[cfg(test)]
mod tests {
    use super::*;

    const AT: CollectorEntries = CollectorEntries {
        prologue: Address(1),
        scavenged: Address(2),
        marked: Address(3),
        evacuated: Address(4),
        epilogue: Address(5),
        left_trim: Address(6),
    };
    /// What Node 20 and 24 show at each breakpoint of a scavenge, a full collection and another scavenge: the state,
    /// the count of all collections, and that of full ones.
    const RECORDED: [(Address, [u32; 3]); 10] = [
        (AT.prologue, [0, 0, 0]),
        (AT.scavenged, [1, 1, 0]),
        (AT.epilogue, [0, 1, 0]),
        (AT.prologue, [0, 1, 0]),
        (AT.marked, [2, 2, 1]),
        (AT.evacuated, [2, 2, 1]),
        (AT.epilogue, [0, 2, 1]),
        (AT.prologue, [0, 2, 1]),
        (AT.scavenged, [1, 3, 1]),
        (AT.epilogue, [0, 3, 1]),
    ];
    const OLD: Generations = COLLECTED.without(YOUNG);

    /// Gives the events and what was missed. The thread is paused after each moment whose bit is in `pauses`, and passes
    /// the breakpoint of each in `unseen`.
    fn replay(armed: Interest, pauses: u32, unseen: u32) -> (Vec<Event>, Generations) {
        let (mut cycle, mut events) = (Cycle { is_followed: true, ..Cycle::default() }, Vec::new());
        let mut missed = Generations::NONE;
        for (index, (pc, [state, all, full])) in RECORDED.into_iter().enumerate() {
            let (now, breakpoints) = (Collections { state, all, full }, cycle.breakpoints(&AT, armed));
            assert!(breakpoints.len() <= 3, "a watchpoint needs the fourth register");
            if breakpoints.contains(&pc) && unseen >> index & 1 == 0 {
                missed = missed.union(cycle.missed(now, now.is_under_way(), armed));
                events.extend(cycle.hit(now, pc, &AT));
            }
            if pauses >> index & 1 == 1 || index + 1 == RECORDED.len() {
                missed = missed.union(cycle.missed(now, pc != AT.epilogue, armed));
                cycle.paused(now, pc != AT.epilogue, armed);
                assert_eq!(cycle.phase() == Phase::Mutating, pc == AT.epilogue, "at {index}");
            }
        }
        assert_eq!((cycle.started, cycle.completed()), (3, 3));
        (events, missed)
    }

    #[test]
    fn no_pause_hides_a_collection_or_repeats_one() {
        let all = vec![Event::Scavenged, Event::Marked, Event::Evacuated, Event::Scavenged];
        for pauses in 0..1 << RECORDED.len() {
            for armed in [Interest { held: YOUNG, phases: false }, Interest { held: OLD, phases: true }] {
                assert_eq!(replay(armed, pauses, 0), (all.clone(), Generations::NONE), "{armed:?}, {pauses:#b}");
            }
            // Old objects cost a scavenge no stop.
            let (events, missed) = replay(Interest { held: OLD, phases: false }, pauses, 0);
            assert_eq!((events, missed), (all[1..3].to_vec(), YOUNG), "{pauses:#b}");
        }
    }

    #[test]
    fn a_breakpoint_that_goes_unseen_loses_what_it_decides() {
        let armed = Interest { held: COLLECTED, phases: false };
        for (index, lost) in [(1, YOUNG), (4, COLLECTED), (5, COLLECTED), (8, YOUNG)] {
            for pauses in 0..1 << RECORDED.len() {
                let (_, missed) = replay(armed, pauses, 1 << index);
                assert_eq!(lost.without(missed), Generations::NONE, "{index}, {pauses:#b}");
            }
        }
        assert_eq!(replay(Interest::default(), 0, 0), (Vec::new(), COLLECTED));
    }
}
