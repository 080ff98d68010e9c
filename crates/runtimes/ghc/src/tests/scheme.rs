//! The steps that fall due on recorded observations, and the fates of closures.

use tospace_heap::{Fate, Generation, Generations, HeapScheme, Interest, Observation, Step};
use tospace_protocol::Phase::{self, *};
use tospace_target::Address;

use super::{CONSTR, Fake};
use crate::layout::rts::{WAYS, WORD, bdescr, generation};
use crate::program::state::Descriptor;

const YOUNG: Generations = Generations::only(Generation(0));
const OLD: Generations = Generations::only(Generation(1));
const BOTH: Generations = YOUNG.union(OLD);

/// What gdb printed at the entry of each function, in a minor, a major, a minor and a major collection: `N`, the count of
/// each generation, and `stats.gcs`.
const RECORDED: [(&str, [u32; 4]); 14] = [
    ("collectFreshWeakPtrs", [0, 0, 0, 0]),
    ("gcStableNameTable", [0, 0, 0, 0]),
    ("stat_endGC", [0, 1, 0, 0]),
    ("prepareUnloadCheck", [1, 1, 0, 1]),
    ("collectFreshWeakPtrs", [1, 1, 0, 1]),
    ("gcStableNameTable", [1, 1, 0, 1]),
    ("stat_endGC", [1, 1, 1, 1]),
    ("collectFreshWeakPtrs", [0, 1, 1, 2]),
    ("gcStableNameTable", [0, 1, 1, 2]),
    ("stat_endGC", [0, 2, 1, 2]),
    ("prepareUnloadCheck", [1, 2, 1, 3]),
    ("collectFreshWeakPtrs", [1, 2, 1, 3]),
    ("gcStableNameTable", [1, 2, 1, 3]),
    ("stat_endGC", [1, 2, 2, 3]),
];

impl Fake {
    /// Puts the variables as they were at one of the recorded stops, and gives its function.
    fn reach(&self, index: usize) -> &'static str {
        let (function, values) = RECORDED[index];
        let counts = [0, 1].map(|number| self.generation(number) + generation::COLLECTIONS);
        for (address, value) in [self.at("N"), counts[0], counts[1], self.at("stats")].into_iter().zip(values) {
            self.memory.write(address, &value.to_le_bytes());
        }
        function
    }

    fn is_armed(&self, interest: Interest, function: &str) -> bool {
        self.scheme.breakpoints(interest).unwrap().iter().any(|it| it.address == self.at(function))
    }
}

/// What is observed at those of the recorded stops that the scheme asks for.
fn replay(interest: Interest) -> Vec<(Phase, u64, u64, Vec<Step>)> {
    let (mut fake, mut seen) = (Fake::new(), Vec::new());
    fake.pause(None);
    for index in 0..RECORDED.len() {
        let function = fake.reach(index);
        if fake.is_armed(interest, function) {
            let Observation { phase, started, completed, steps } = fake.hit(function);
            seen.push((phase, started, completed, steps));
        }
    }
    seen
}

fn missed(generations: Generations) -> Step {
    Step::Missed(generations, "a collection went by unobserved".into())
}

#[test]
fn a_young_closure_costs_one_stop_in_each_collection() {
    let expected = (1..).zip([YOUNG, BOTH, YOUNG, BOTH]);
    let expected =
        expected.map(|(gc, condemned)| (Reclaiming, gc, gc - 1, vec![Step::Condemn(condemned), Step::Reclaim]));
    assert_eq!(replay(Interest { held: YOUNG, phases: false }), Vec::from_iter(expected));
    assert_eq!(replay(Interest::default()), []);
}

#[test]
fn an_old_closure_costs_no_stop_in_a_minor_collection() {
    let major = |gc| {
        [
            (Mutating, gc - 1, gc - 1, vec![missed(YOUNG)]),
            (Reclaiming, gc, gc - 1, vec![Step::Condemn(BOTH), Step::Reclaim]),
        ]
    };
    assert_eq!(replay(Interest { held: OLD, phases: false }), [major(2), major(4)].concat());
}

#[test]
fn every_change_of_phase_is_seen_if_that_is_asked() {
    let collection = |(gc, condemned)| {
        [
            (Analyzing, gc, gc - 1, vec![Step::Condemn(condemned)]),
            (Reclaiming, gc, gc - 1, vec![Step::Reclaim]),
            (Mutating, gc, gc, vec![]),
        ]
    };
    let expected = (1..).zip([YOUNG, BOTH, YOUNG, BOTH]).flat_map(collection);
    assert_eq!(replay(Interest { held: Generations::NONE, phases: true }), Vec::from_iter(expected));
}

#[test]
fn a_pause_at_the_deciding_stop_comes_before_its_hit_or_after_it() {
    let mut fake = Fake::new();
    let function = fake.reach(5);
    let before = fake.pause(Some(function));
    assert_eq!((before.phase, before.started, before.steps), (Analyzing, 2, vec![Step::Condemn(BOTH), Step::Decide]));
    assert_eq!(fake.hit(function).steps, [Step::Reclaim]);
    let after = fake.pause(Some(function));
    assert_eq!((after.phase, after.started, after.steps), (Reclaiming, 2, vec![]));
}

#[test]
fn collections_that_nothing_stopped_are_missed_up_to_their_oldest_generation() {
    let mut fake = Fake::new();
    fake.pause(None);
    for (index, touched) in [(3, YOUNG), (7, BOTH), (10, YOUNG)] {
        fake.reach(index);
        assert_eq!(fake.pause(None).steps, [missed(touched)], "{index}");
    }
}

#[test]
fn a_fate_is_in_the_header_or_in_the_flags_of_the_block() {
    let mut fake = Fake::new();
    let number = fake.info(CONSTR, (0, 1), "Number");
    let copy = fake.block(1, bdescr::EVACUATED, &[number, 1]);
    let small = fake.block(0, 0, &[copy.0 + 1, 1, number, 2]);
    let kept = fake.block(1, bdescr::LARGE | bdescr::EVACUATED, &[number, 3]);
    let dropped = fake.block(0, bdescr::LARGE, &[number, 4]);
    let addresses = [small, small + 2 * WORD, kept, dropped];
    fake.pause(Some(fake.reach(5)));
    let so_far = [Fate::Moved(copy), Fate::Undecided, Fate::Undecided, Fate::Undecided];
    assert_eq!(fake.scheme.fates(&addresses).unwrap(), so_far);
    fake.hit("gcStableNameTable");
    assert_eq!(fake.scheme.fates(&addresses).unwrap(), [Fate::Moved(copy), Fate::Undecided, Fate::Stays, Fate::Dead]);
    assert_eq!(fake.scheme.generations(&[copy, small, kept]).unwrap(), [1, 0, 1].map(Generation));
}

#[test]
fn the_compactor_slides_marked_closures_and_starts_a_block_for_one_that_does_not_fit() {
    let mut fake = Fake::new();
    let third = fake.info(CONSTR, (0, 169), "Third");
    let words = [[third; 170]; 3].concat();
    let (first, second) = (fake.block(1, bdescr::MARKED, &words), fake.block(1, bdescr::MARKED, &words));
    for (block, marked) in [(second, [0, 2]), (first, [1, 2])] {
        let mut bits = [0; 8];
        marked.into_iter().for_each(|index: usize| bits[index * 170 / 64] |= 1 << (index * 170 % 64));
        let bitmap = fake.variable(&bits);
        fake.memory.write_words(Descriptor::place(block) + bdescr::BITMAP, &[bitmap.0]);
        fake.push(fake.generation(1) + WAYS[0].old_blocks, block);
    }
    let nth = |block: Address, index: u64| block + index * 170 * WORD;
    let addresses = [first, second].map(|block| [0, 1, 2].map(|index| nth(block, index))).concat();
    fake.hit(fake.reach(5));
    let swept = [Fate::Dead, Fate::Stays, Fate::Stays, Fate::Stays, Fate::Dead, Fate::Stays];
    assert_eq!(fake.scheme.fates(&addresses).unwrap(), swept);

    fake.memory.write(fake.generation(1) + WAYS[0].mark + 4, &[1]);
    fake.hit(fake.reach(12));
    let slid = [None, Some(first), Some(nth(first, 1)), Some(nth(first, 2)), None, Some(second)];
    assert_eq!(fake.scheme.fates(&addresses).unwrap(), slid.map(|to| to.map_or(Fate::Dead, Fate::WillMove)));
}
