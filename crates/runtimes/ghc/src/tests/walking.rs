//! Counting closures among slop, padding and garbage.

use tospace_heap::{HeapView, histogram, verify};
use tospace_job::Job;
use tospace_protocol::FindingKind;
use tospace_target::{Address, Target, Thread, ThreadId};

use super::{ARR_WORDS, BLACKHOLE, CONSTR, Fake};
use crate::layout::rts::{BLOCK, WORD, bdescr, capability, generation};
use crate::program::state::Descriptor;

fn count(view: &dyn HeapView, name: &str) -> u64 {
    let counted = histogram(view, &Job::default()).unwrap();
    assert!(counted.completeness.is_complete(), "{:?}", counted.completeness);
    counted.types.iter().find(|row| &*row.type_name == name).map_or(0, |row| row.count as u64)
}

impl Fake {
    fn hold(&mut self, closures: &[Address]) {
        let table = self.variable(&Vec::from_iter(closures.iter().map(|it| it.0)));
        self.memory.write_words(self.at("stable_ptr_table"), &[table.0]);
        self.memory.write_words(self.at("SPT_size"), &[closures.len() as u64]);
    }
}

/// The slop of an evaluated thunk has its old free variables: pointers, and numbers that may equal a header.
#[test]
fn closures_are_told_from_any_slop() {
    for seed in 0..100 {
        let (mut fake, mut random) = (Fake::new(), fastrand::Rng::with_seed(seed));
        let (cell, evaluated) = (fake.info(CONSTR, (1, 1), "Cell"), fake.info(BLACKHOLE, (1, 0), ""));
        let nil = fake.info(CONSTR, (0, 1), "Nil");
        let (mut last, start, mut words, mut cells) = (fake.variable(&[nil]), fake.free[2], Vec::new(), 0);
        while words.len() < 500 {
            let here = start + words.len() as u64 * WORD;
            if random.bool() {
                words.extend([cell, last.0, random.u64(..)]);
                cells += 1;
            } else {
                words.extend([evaluated, last.0]);
                words.extend((0..random.usize(..3)).map(|_| last.0));
                words.extend((0..random.usize(..3)).map(|_| if random.bool() { cell } else { random.u64(..99) }));
            }
            last = here;
        }
        fake.old_block(0, &words);
        fake.hold(&[last]);
        let view = fake.view();
        assert_eq!(count(&*view, "Cell"), cells, "seed {seed}");
        assert_eq!(verify(&*view, &Job::default()).unwrap().findings, [], "seed {seed}");
    }
}

/// What was cut off an array may never have been written, and then has the closures of an earlier nursery.
#[test]
fn stale_closures_in_a_shrunk_array_are_slop_and_garbage_after_it_is_not() {
    for cut in 0..6 {
        let mut fake = Fake::new();
        let (array, cell) = (fake.info(ARR_WORDS, (0, 0), ""), fake.info(CONSTR, (1, 1), "Cell"));
        let (start, gone) = (fake.free[2], fake.free[2] + 9 * BLOCK);
        fake.memory.write_words(gone, &[cell]);
        let slop = &[cell, gone.0, 1, cell, gone.0, 2][cut..];
        let garbage = start + (3 + slop.len() as u64) * WORD;
        fake.old_block(0, &[&[array, 8, 0], slop, &[cell, start.0, 3, cell, start.0, 4, cell, garbage.0, 5]].concat());
        fake.hold(&[garbage + 3 * WORD]);
        let view = fake.view();
        assert_eq!(count(&*view, "Cell"), 3, "{cut}");
        assert_eq!(verify(&*view, &Job::default()).unwrap().findings, [], "{cut}");
    }
}

#[test]
fn pinned_arrays_are_told_from_their_padding() {
    let mut fake = Fake::new();
    let array = fake.info(ARR_WORDS, (0, 0), "");
    // The padding is what the block held before, here a header whose array would cover the next one.
    let words = [array, 8, 0, array, 24, 0, array, 16, 0, 0];
    let block = fake.old_block(bdescr::PINNED | bdescr::LARGE, &words);
    fake.hold(&[block, block + 6 * WORD]);
    let view = fake.view();
    assert_eq!(count(&*view, "ARR_WORDS (pinned)"), 2);
    assert_eq!(verify(&*view, &Job::default()).unwrap().findings, []);
}

#[test]
fn a_young_closure_counts_if_a_root_or_the_remembered_set_leads_to_it() {
    let mut fake = Fake::new();
    let (number, cell) = (fake.info(CONSTR, (0, 1), "Number"), fake.info(CONSTR, (1, 0), "Cell"));
    let young = fake.block(0, bdescr::EVACUATED, &[number, 1, number, 2, number, 3]);
    fake.push(fake.generation(0) + generation::BLOCKS, young);
    let old = fake.old_block(0, &[cell, young.0 + 1, cell, young.0 + 2 * WORD + 1]);
    let remembered = fake.block(0, 0, &[old.0]);
    let lists = fake.program.capabilities().unwrap()[0].pointer(capability::MUT_LISTS);
    fake.push(lists + WORD, remembered);
    assert_eq!(count(&*fake.view(), "Number"), 1);

    fake.hold(&[young + 2 * WORD]);
    let view = fake.view();
    assert_eq!(count(&*view, "Number"), 2);
    let findings = verify(&*view, &Job::default()).unwrap().findings;
    let found = Vec::from_iter(findings.iter().map(|it| (it.kind, it.holder)));
    assert_eq!(found, [(FindingKind::MissingBarrier, Some(old + 2 * WORD))]);
}

#[test]
fn a_list_of_blocks_that_goes_round_is_damage() {
    let mut fake = Fake::new();
    let block = fake.old_block(0, &[]);
    fake.push(fake.generation(1) + generation::BLOCKS, block);
    assert!(fake.view().extents().unwrap_err().to_string().contains("a list of blocks"));
}

/// The collector takes several blocks at once, and then makes each a group of its own, from the first on.
#[test]
fn a_stale_descriptor_in_a_group_that_is_being_split_hides_no_block() {
    for (stale_free, stale_count) in [(u64::MAX, 3), (u64::MAX, 200), (0, 3)] {
        let mut fake = Fake::new();
        let number = fake.info(CONSTR, (0, 1), "Number");
        let [_done, stale, _last] = [(); 3].map(|()| Descriptor::place(fake.block(0, 0, &[])));
        fake.memory.write_words(stale + bdescr::FREE, &[stale_free]);
        fake.memory.write(stale + bdescr::BLOCKS, &[stale_count]);
        let copy = fake.block(1, bdescr::EVACUATED, &[number, 1]);
        let original = fake.block(0, 0, &[copy.0 + 1, 1]);
        fake.hold(&[original]);
        let view = fake.view_of(vec![fake.thread_at("gcStableNameTable")]);
        assert_eq!(verify(&*view, &Job::default()).unwrap().findings, []);
        assert_eq!((count(&*view, "Number"), &*view.space_at(copy).unwrap().name), (1, "gen 1"));
    }
}

/// A register leads to a dead closure, and that to a word which only looks like the start of one.
#[test]
fn what_a_stale_word_leads_to_is_no_damage() {
    const THUNK_STATIC: u32 = 21;
    for (choice, cells) in [2, 0, 0, 0].into_iter().enumerate() {
        let mut fake = Fake::new();
        let (cell, pair) = (fake.info(CONSTR, (1, 0), "Cell"), fake.info(CONSTR, (0, 2), "Pair"));
        let start = fake.free[2];
        let inner = [
            fake.info(CONSTR, (0, 1), "Number"),
            0x0101_0101_0101_0101,
            start.0 + 1,
            fake.info(THUNK_STATIC, (0, 0), ""),
        ][choice];
        fake.block(0, bdescr::EVACUATED, &[cell, start.0 + 2 * WORD, cell, start.0 + 5 * WORD, pair, inner, 0]);
        fake.push(fake.generation(0) + generation::BLOCKS, start);
        let mut thread = Thread { id: ThreadId(fake.memory.pid()), ..Thread::default() };
        thread.registers.general[0] = start.0;
        let view = fake.view_of(vec![thread]);
        assert_eq!(verify(&*view, &Job::default()).unwrap().findings, [], "{inner:#x}");
        assert_eq!(count(&*view, "Cell"), cells, "{inner:#x}");
    }
}
