//! Owners on a hand-built heap, in which a `Bytes` of three words claims a range at a level.

use std::ops::Range;

use tospace_heap::toy::{BYTES, Toy};
use tospace_heap::{CellKind, Level, MallocBlocks, Role};
use tospace_job::Job;
use tospace_protocol::Address;

use crate::{Analysis, Capture};

const NATIVE: u64 = 0x7000_0000;

struct Blocks(Vec<Range<Address>>);

impl MallocBlocks for Blocks {
    fn in_use_at(&self, address: Address) -> Option<Range<Address>> {
        self.0.iter().find(|block| block.contains(&address)).cloned()
    }

    fn is_walked(&self) -> bool {
        true
    }

    fn heaps(&self) -> Vec<Range<Address>> {
        self.0.clone()
    }

    fn reasons(&self) -> Vec<String> {
        Vec::new()
    }
}

fn owner(toy: &mut Toy, level: Level, offset: u64, bytes: u64) -> Address {
    toy.cell(CellKind::Object(BYTES), &[NATIVE + offset, bytes, level as u64])
}

fn ask<T>(toy: &Toy, blocks: &[Range<u64>], question: impl FnOnce(Analysis) -> T) -> T {
    let blocks = Blocks(blocks.iter().map(|it| Address(NATIVE + it.start)..Address(NATIVE + it.end)).collect());
    let job = Job::default();
    question(Analysis::new(&Capture::of(toy, &job).unwrap().finish().unwrap(), toy, &job).with_malloc(&blocks))
}

#[test]
fn a_byte_goes_to_the_innermost_claim_and_a_block_that_is_left_to_a_likely_owner() {
    let mut toy = Toy::default();
    toy.space("space", 4096, Role::Settled);
    let parts = [0, 100].map(|offset| owner(&mut toy, Level::Part, offset, 100));
    let held = [
        ("parts", toy.node(&parts)),
        ("pool", owner(&mut toy, Level::Pool, 0, 1000)),
        ("under the pool", owner(&mut toy, Level::Allocation, 0, 1000)),
        ("handle", toy.cell(CellKind::Object(BYTES), &[NATIVE + 0x2010])),
        ("view", toy.cell(CellKind::Object(BYTES), &[NATIVE + 8])),
    ];
    held.into_iter().for_each(|(name, address)| toy.root(name, address));
    owner(&mut toy, Level::Allocation, 0x1000, 30);
    owner(&mut toy, Level::Pool, 0x4000, 5000);
    toy.cell(CellKind::Object(BYTES), &[NATIVE + 0x3000]);

    let blocks = [0..1000, 0x1000..0x1020, 0x2000..0x2040, 0x3000..0x3040];
    let owners = ask(&toy, &blocks, |it| it.native_owners(true).unwrap().owners);
    let rows = Vec::from_iter(owners.iter().map(|it| (&*it.holder, it.count, it.bytes, it.likely)));
    let expected = [
        ("(its allocator)", 1, 800, false),
        ("parts", 2, 200, false),
        ("handle", 1, 64, true),
        ("(garbage)", 1, 30, false),
    ];
    assert_eq!(rows, expected);
}

#[test]
fn random_claims_add_up_to_the_bytes_that_they_cover() {
    for seed in 0..50 {
        let (mut random, mut toy, mut covered) = (fastrand::Rng::with_seed(seed), Toy::default(), [false; 600]);
        toy.space("space", 8192, Role::Settled);
        let mut list = Address::NULL;
        for _ in 0..random.usize(1..40) {
            let (offset, bytes) = (random.usize(..500), random.usize(1..100));
            covered[offset..][..bytes].fill(true);
            let level = [Level::Part, Level::Pool, Level::Allocation][random.usize(..3)];
            let item = owner(&mut toy, level, offset as u64, bytes as u64);
            list = toy.node(&[item, list]);
        }
        toy.root("list", list);
        let expected = covered.iter().filter(|&&it| it).count() as u64;
        ask(&toy, &[], |analysis| {
            assert_eq!(analysis.native_owners(true).unwrap().owners.iter().map(|it| it.bytes).sum::<u64>(), expected);
            let largest = analysis.largest(5, 100).unwrap();
            assert_eq!((largest.objects[0].off_heap, largest.tree[0].off_heap), (Some(expected), Some(expected)));
        });
    }
}

#[test]
fn a_small_holder_of_much_native_memory_is_the_first_row_and_a_suspect() {
    let mut toy = Toy::default();
    toy.space("space", 2 << 20, Role::Settled);
    let ballast = toy.cell(CellKind::Object(BYTES), &vec![0; 100_000]);
    let buffers = [0, 1, 2].map(|index| owner(&mut toy, Level::Allocation, index << 24, 1 << 24));
    let list = toy.node(&buffers);
    toy.root("ballast", ballast);
    toy.root("buffers", list);
    ask(&toy, &[], |analysis| {
        let tree = analysis.largest(10, 10).unwrap().tree;
        assert_eq!((tree[0].address, tree[0].off_heap), (list, Some(3 << 24)));
        let suspects = analysis.leaks().unwrap().suspects;
        let found = Vec::from_iter(suspects.iter().map(|it| (&*it.holder, it.items.count, it.off_heap)));
        assert_eq!(found, [("buffers", 3, Some(3 << 24))]);
    });
}
