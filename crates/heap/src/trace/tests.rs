use std::collections::BTreeSet;

use super::*;
use crate::toy::{BYTES, NODE, Parser, Toy, header};
use crate::{CellKind, HeapView, Role};

/// Its spaces must not share a chunk.
fn traced(toy: &Toy, certain: &[Address], uncertain: &[Address]) -> BTreeSet<Address> {
    let ranges = Vec::from_iter(toy.extents.iter().map(|extent| extent.range.clone()));
    let roots = TraceRoots { certain: certain.to_vec(), uncertain: uncertain.to_vec() };
    let Trace { marks, uncertain: doubtful, completeness } = trace(&toy.memory, toy.shape(), &ranges, roots, || Parser);
    assert!(completeness.is_complete());
    let starts = |range: &Range<Address>| {
        let (marks, end) = (&marks, range.end);
        std::iter::successors(marks.next(range.clone()), move |&start| marks.next(start + 1..end))
    };
    let starts = BTreeSet::from_iter(ranges.iter().flat_map(starts));
    assert!(doubtful.is_sorted() && certain.iter().all(|&root| !doubtful.contains(&(root - 8))));
    assert!(!certain.is_empty() || starts.iter().eq(&doubtful));
    for address in ranges.iter().flat_map(|range| (range.start.0..range.end.0).step_by(200)).map(Address) {
        let floor = marks.range_at(address).unwrap().start;
        assert_eq!(marks.at_or_before(address), starts.range(floor..=address).next_back().copied());
        assert_eq!(marks.contains(address), starts.contains(&address));
    }
    starts.into_iter().map(|start| start + 8).collect()
}

#[test]
fn finds_what_a_plain_search_finds_from_either_kind_of_root() {
    for seed in 0..20 {
        let (mut random, mut toy) = (fastrand::Rng::with_seed(seed), Toy::default());
        toy.space("heap", 256 << 10, Role::Settled);
        let length = |random: &mut fastrand::Rng| if random.u8(..200) == 0 { 1500 } else { random.usize(1..4) };
        let nodes = Vec::from_iter((0..1500).map(|_| {
            let length = length(&mut random);
            (toy.node(&vec![Address::NULL; length]), length)
        }));
        let mut edges = std::collections::BTreeMap::<_, Vec<_>>::new();
        for &(node, length) in &nodes {
            for slot in [0, length - 1].into_iter().take(length) {
                let target = nodes[random.usize(..nodes.len())].0;
                toy.memory.write_words(node + 8 * slot as u64, &[target.0]);
                edges.entry(node).or_default().push(target);
            }
        }
        let roots = [nodes[0].0, nodes[700].0];
        let (mut expected, mut pending) = (BTreeSet::new(), roots.to_vec());
        while let Some(node) = pending.pop() {
            if expected.insert(node) {
                pending.extend(&edges[&node]);
            }
        }
        assert_eq!(traced(&toy, &roots, &[]), expected, "seed {seed}");
        assert_eq!(traced(&toy, &[], &roots), expected, "seed {seed}");
    }
}

#[test]
fn an_uncertain_root_counts_only_if_all_that_it_reaches_is_sound() {
    let mut toy = Toy::default();
    toy.space("heap", 4096, Role::Settled);
    let decoy = toy.cell(CellKind::Object(BYTES), &[header(16, CellKind::Object(NODE)), 0]);
    let covering = toy.cell(CellKind::Garbage, &[header(64, CellKind::Object(BYTES))]) + 8;
    let live = toy.node(&[decoy]);
    let leaf = toy.node(&[live]);
    let wild = toy.node(&[Address(0x40)]);
    let stale = toy.node(&[leaf, wild]);
    let sound = toy.node(&[live]);
    let guesses = [decoy + 8, covering, stale, sound, sound + 4, Address(8)];
    assert_eq!(traced(&toy, &[live], &guesses), BTreeSet::from([decoy, live, sound]));
    // A certain pointer is marked even where no object is, for the walker to report.
    assert_eq!(traced(&toy, &[stale + 8], &[]), BTreeSet::from([stale + 8]));
}
