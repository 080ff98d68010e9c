//! The graph against petgraph, on hand-built heaps.

use std::collections::BTreeMap;

use petgraph::algo::{dijkstra, dominators};
use petgraph::graph::{DiGraph, NodeIndex};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tospace_job::Job;

use crate::*;
use tospace_heap::toy::{BYTES, EPHEMERON, Toy, UNDECODABLE, WEAK_TAG};
use tospace_heap::{CellKind, Role};

/// It lives as long as the tests do.
fn graph_of(toy: &Toy) -> Analysis<'_> {
    let job = Box::leak(Box::new(Job::default()));
    Analysis::new(Box::leak(Box::new(Capture::of(toy, job).unwrap().finish().unwrap())), toy, job)
}

/// A heap with these edges, and each node's address. `slots[n]` lists where node `n` points; `None` is null.
fn heap(slots: &[Vec<Option<usize>>]) -> (Toy, Vec<Address>) {
    let mut toy = Toy::default();
    let bytes: usize = slots.iter().map(|slots| 8 * slots.len() + 48).sum();
    toy.space("space", bytes as u64, Role::Settled);
    let make = |(index, slots): (usize, &Vec<_>)| {
        if index % 7 == 3 {
            toy.cell(CellKind::Filler, &[0]);
        }
        match slots.len() {
            0 => toy.cell(CellKind::Object(BYTES), &[0, 0]),
            count => toy.node(&vec![Address::NULL; count]),
        }
    };
    let addresses: Vec<_> = slots.iter().enumerate().map(make).collect();
    for (address, slots) in addresses.iter().zip(slots) {
        let words: Vec<_> = slots.iter().map(|slot| slot.map_or(0, |target| addresses[target].0)).collect();
        toy.memory.write_words(*address, &words);
    }
    (toy, addresses)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 300, ..ProptestConfig::default() })]

    #[test]
    fn answers_equal_petgraphs(seed: u64, count in 1..70usize, degree in 2..5usize, reach in 2..70usize) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut slots_of = |node: usize| -> Vec<_> {
            let slots = if random.u8(..40) == 0 { 600 } else { random.usize(..=degree) };
            let mut target = || (node + count + random.usize(..reach) - 1) % count;
            (0..slots).map(|slot| (slot < 4 || slot == 599).then(&mut target)).collect()
        };
        let slots: Vec<_> = (0..count).map(&mut slots_of).collect();
        let (mut toy, addresses) = heap(&slots);
        let mut oracle = DiGraph::<(), ()>::new();
        let nodes: Vec<NodeIndex> = (0..=count).map(|_| oracle.add_node(())).collect();
        for (from, slots) in slots.iter().enumerate() {
            oracle.extend_with_edges(slots.iter().flatten().map(|&to| (nodes[from], nodes[to])));
        }
        for root in std::iter::repeat_with(|| random.usize(..count)).take(1 + count % 3) {
            toy.root("root", addresses[root]);
            oracle.add_edge(nodes[count], nodes[root], ());
        }
        let graph = graph_of(&toy);

        let tree = dominators::simple_fast(&oracle, nodes[count]);
        let size = |node: usize| 8 + 8 * if slots[node].is_empty() { 2 } else { slots[node].len() as u64 };
        let mut retained = vec![0; count + 1];
        let mut by_type = BTreeMap::<bool, u64>::new();
        for (node, &index) in nodes[..count].iter().enumerate() {
            let above: Vec<_> = tree.dominators(index).into_iter().flatten().map(|it| it.index()).collect();
            above.iter().for_each(|&owner| retained[owner] += size(node));
            for is_bytes in [false, true] {
                if above.iter().any(|&owner| owner < count && slots[owner].is_empty() == is_bytes) {
                    *by_type.entry(is_bytes).or_default() += size(node);
                }
            }
        }
        let answer = graph.retained(&addresses, 0).unwrap();
        prop_assert_eq!(answer.reachable, retained[count]);
        for (node, object) in answer.objects.iter().enumerate() {
            let owner = tree.immediate_dominator(nodes[node]).and_then(|owner| addresses.get(owner.index()).copied());
            prop_assert_eq!((object.address, object.retained, object.owner), (addresses[node], retained[node], owner));
        }
        let largest = graph.largest(5, 1000).unwrap();
        prop_assert_eq!(Some(&largest.objects[0].retained), retained[..count].iter().max());
        prop_assert!(largest.objects.is_sorted_by_key(|object| std::cmp::Reverse(object.retained)));
        let types = largest.types.iter().map(|it| (&*it.type_name == "Bytes", it.retained));
        prop_assert_eq!(types.collect::<BTreeMap<_, _>>(), by_type);

        // The top level accounts for all but the smallest, and no level has more than the one above it.
        let top: u64 = largest.tree.iter().filter(|row| row.depth == 0).map(|row| row.retained).sum();
        prop_assert!(top <= retained[count] && top >= retained[count] - retained[count] / 50);
        for (index, row) in largest.tree.iter().enumerate() {
            let below = largest.tree[index + 1..].iter().take_while(|it| it.depth > row.depth);
            prop_assert!(below.filter(|it| it.depth == row.depth + 1).map(|it| it.retained).sum::<u64>() < row.retained);
        }

        let distances = dijkstra(&oracle, nodes[count], None, |_| 1);
        let merged = graph.merged_paths(&addresses).unwrap().instances.unwrap();
        prop_assert_eq!(merged.reachable, distances.len() as u64 - 1);
        prop_assert_eq!(merged.paths.iter().map(|path| path.bytes).sum::<u64>(), retained[count]);
        for (node, &address) in addresses.iter().enumerate() {
            let found = graph.path_to_root(address + 1).unwrap();
            let length: u64 = found.path.iter().map(|link| 1 + link.repeats.unwrap_or(0)).sum();
            prop_assert_eq!(length, distances.get(&nodes[node]).copied().unwrap_or(0));
            prop_assert_eq!(found.root.map(|root| root.address), found.path.first().map(|link| link.address));

            let fields = |(from, slots): (usize, &Vec<_>)| {
                let here = slots.iter().enumerate().filter(|&(_, &slot)| slot == Some(node));
                here.map(|(index, _)| (addresses[from], Some(format!("[{index}]")))).collect::<Vec<_>>()
            };
            let expected: Vec<_> = slots.iter().enumerate().flat_map(fields).collect();
            let referrers = graph.referrers(address).unwrap().referrers;
            prop_assert_eq!(referrers.into_iter().map(|link| (link.address, link.field)).collect::<Vec<_>>(), expected);
        }
    }
}

/// Climbing dominators one at a time would take 5 billion steps here.
#[test]
fn a_long_list_whose_items_an_array_holds_too() {
    const CELLS: usize = 100_000;
    let mut slots: Vec<_> =
        (0..CELLS).map(|cell| vec![Some(CELLS + cell), Some(cell + 1).filter(|&it| it < CELLS)]).collect();
    slots.resize(2 * CELLS, Vec::new());
    slots.push((CELLS..2 * CELLS).map(Some).collect());
    let (mut toy, addresses) = heap(&slots);
    toy.root("list", addresses[0]);
    toy.root("array", addresses[2 * CELLS]);
    let graph = graph_of(&toy);

    let largest = graph.largest(6, 6).unwrap();
    let listed: Vec<_> = largest.objects.iter().map(|object| (object.address, object.retained)).take(5).collect();
    let cells = (0..4).map(|cell| (addresses[cell], 24 * (CELLS - cell) as u64));
    assert_eq!(listed, cells.chain([(addresses[2 * CELLS], 8 + 8 * CELLS as u64)]).collect::<Vec<_>>());

    let path = graph.path_to_root(addresses[CELLS - 1]).unwrap().path;
    let shown: Vec<_> = path.iter().map(|link| (link.address, link.field.as_deref(), link.repeats)).collect();
    let [first, before, last] = [0, CELLS - 2, CELLS - 1].map(|cell| addresses[cell]);
    assert_eq!(shown, [(first, Some("[1]"), Some(CELLS as u64 - 3)), (before, Some("[1]"), None), (last, None, None)]);
}

#[test]
fn an_exact_root_beats_a_nearer_conservative_one_and_a_weak_one_holds_nothing() {
    let (mut toy, addresses) = heap(&[vec![Some(1)], vec![], vec![], vec![], vec![]]);
    let scanned = Root { conservative: true, ..Root::default() };
    for address in [addresses[1], addresses[2], addresses[3] + 8] {
        toy.roots.push(Root { address, ..scanned.clone() });
    }
    toy.roots.push(Root { address: addresses[4], weak: true, ..Root::default() });
    toy.root("exact", addresses[0]);
    let graph = graph_of(&toy);
    let is_conservative = |node| graph.path_to_root(node).unwrap().root.map(|root| root.conservative);
    let found: Vec<_> = addresses.into_iter().map(is_conservative).collect();
    assert_eq!(found, [Some(false), Some(false), Some(true), None, None]);
}

#[test]
fn a_global_beats_a_nearer_frame_and_an_outer_frame_an_inner_one() {
    let (mut toy, addresses) = heap(&[vec![Some(1)], vec![], vec![Some(3)], vec![]]);
    for (name, node) in [("inner", 3), ("outer", 2), ("outermost", 1)] {
        toy.roots.push(Root { kind: "stack".into(), name: name.into(), address: addresses[node], ..Root::default() });
    }
    toy.root("table", addresses[0]);
    let graph = graph_of(&toy);
    let expressions = [1, 3].map(|node| graph.path_to_root(addresses[node]).unwrap().expression.unwrap());
    assert_eq!(expressions, ["global table[0]", "stack outer: shop.Node[0]"]);
}

#[test]
fn a_list_that_is_held_by_both_ends_is_one_suspect() {
    const CELLS: usize = 100_000;
    let slots: Vec<_> = (0..CELLS).map(|at| vec![at.checked_sub(1), Some(at + 1).filter(|&it| it < CELLS)]).collect();
    let (mut toy, addresses) = heap(&slots);
    toy.root("first", addresses[0]);
    toy.root("last", addresses[CELLS - 1]);
    let suspects = graph_of(&toy).leaks().unwrap().suspects;
    assert!(matches!(&suspects[..], [it] if it.retained == 24 * CELLS as u64 && it.summary.contains("linked from")));
}

/// No one object dominates the items, so the dominator tree alone would not say who holds them.
#[test]
fn items_that_two_arrays_share_are_blamed_on_one_of_them() {
    const ITEMS: usize = 100_000;
    let mut slots = vec![Vec::new(); ITEMS];
    slots.extend([(); 2].map(|()| (0..ITEMS).map(Some).collect()));
    let (mut toy, addresses) = heap(&slots);
    toy.root("by_id", addresses[ITEMS]);
    toy.root("by_name", addresses[ITEMS + 1]);
    let suspects = graph_of(&toy).leaks().unwrap().suspects;
    let found: Vec<_> = suspects.iter().map(|it| (&*it.holder, it.items.count, it.retained)).collect();
    assert_eq!(found, [("by_id", ITEMS as i64, 24 * ITEMS as u64)]);
}

#[test]
fn in_mid_collection_a_forwarder_stands_for_its_copy() {
    let mut toy = Toy::default();
    toy.space("to", 256, Role::Copies);
    let copy = toy.cell(CellKind::Object(BYTES), &[0]);
    toy.space("from", 256, Role::Condemned);
    let old = toy.cell(CellKind::Forwarder(BYTES), &[copy.0]);
    let holder = toy.node(&[old]);
    toy.root("holder", holder);
    let answer = graph_of(&toy).retained(&[old, holder], 0).unwrap();
    let found: Vec<_> = answer.objects.iter().map(|object| (object.address, object.retained, object.owner)).collect();
    assert_eq!(found, [(copy, 16, Some(holder)), (holder, 32, None)]);
}

fn is_reachable(graph: &Analysis, address: Address) -> bool {
    graph.path_to_root(address).unwrap().root.is_some()
}

#[test]
fn an_ephemerons_value_lives_only_while_its_holder_and_its_key_do() {
    let mut toy = Toy::default();
    toy.space("space", 4096, Role::Settled);
    let [key, second_key, chained, kept_by_foreign_key, orphan, dead_key] =
        [(); 6].map(|()| toy.node(&[Address::NULL]));
    let cyclic = toy.node(&[dead_key]);
    let mut ephemeron = |key: Address, value: Address| toy.cell(CellKind::Object(EPHEMERON), &[key.0, value.0]);
    // The first is resolved only after the second.
    let pairs = [(second_key, chained), (key, second_key), (dead_key, cyclic), (Address(0x1000), kept_by_foreign_key)];
    let held = pairs.map(|(key, value)| ephemeron(key, value));
    ephemeron(key, orphan);
    let table = toy.node(&held);
    toy.root("table", table);
    toy.root("key", key);
    let graph = graph_of(&toy);
    let reachable =
        [second_key, chained, kept_by_foreign_key, orphan, dead_key, cyclic].map(|it| is_reachable(&graph, it));
    assert_eq!(reachable, [true, true, true, false, false, false]);
}

#[test]
fn a_decoder_may_tell_weak_edges_by_their_tag() {
    let mut toy = Toy { decodes_slots: true, ..Toy::default() };
    toy.space("space", 4096, Role::Settled);
    let [strong, weak] = [(); 2].map(|()| toy.node(&[Address::NULL]));
    let holder = toy.node(&[strong, weak + WEAK_TAG, Address(7)]);
    toy.root("holder", holder);
    let graph = graph_of(&toy);
    assert_eq!([strong, weak].map(|it| is_reachable(&graph, it)), [true, false]);
    assert_eq!(graph.referrers(weak).unwrap().referrers[0].address, holder);
}

#[test]
fn references_that_cannot_be_decoded_make_the_graph_and_the_verifier_incomplete() {
    let mut toy = Toy::default();
    toy.space("space", 4096, Role::Settled);
    let held = toy.node(&[Address::NULL]);
    let holder = toy.cell(CellKind::Object(UNDECODABLE), &[held.0]);
    toy.root("holder", holder);
    let why = graph_of(&toy).path_to_root(held).unwrap();
    for completeness in [why.completeness, tospace_heap::verify(&toy, &Job::default()).unwrap().completeness] {
        assert!(matches!(completeness.gaps(), [gap] if gap.reason.ends_with("its pointer map is gone")));
    }
}
