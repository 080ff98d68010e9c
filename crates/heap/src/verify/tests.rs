use tospace_protocol::Completeness;
use tospace_protocol::FindingKind::{self, *};

use super::*;
use crate::toy::{NODE, Toy, header, random_heaps};

fn verified(toy: &Toy) -> Verified {
    verify(toy, &Job::default()).unwrap()
}

fn found(toy: &Toy) -> Vec<(FindingKind, Address)> {
    verified(toy).findings.iter().map(|finding| (finding.kind, finding.holder.unwrap_or_default())).collect()
}

fn nodes(toy: &mut Toy, name: &str, role: Role, count: usize) -> Vec<Address> {
    toy.space(name, 1 << 16, role);
    (0..count).map(|_| toy.node(&[Address::NULL; 2])).collect()
}

#[test]
fn a_sound_heap_with_fillers_and_garbage_raises_no_alarm() {
    random_heaps(|toy, _| {
        let objects = toy.cells.iter().filter(|cell| matches!(cell.kind, CellKind::Object(_))).count() as u64;
        assert_eq!(verified(&toy), Verified { findings: Vec::new(), objects, completeness: Completeness::COMPLETE });
    });
}

#[test]
fn finds_exactly_the_pointers_that_were_spoilt() {
    random_heaps(|toy, random| {
        let nodes = toy.cells.iter().filter(|cell| cell.kind == CellKind::Object(NODE));
        let mut expected = Vec::new();
        for cell in nodes {
            if random.u8(..20) == 0 {
                let (slot, target) =
                    (cell.start + 8 * random.u64(1..cell.size / 8), toy.cells[random.usize(..toy.cells.len())]);
                toy.memory.write_words(slot, &[target.start.0 + 2]);
                let kind = if matches!(target.kind, CellKind::Object(_)) { InteriorPointer } else { FreePointer };
                expected.push((kind, cell.start + 8));
            }
        }
        assert_eq!(found(&toy), expected);
    });
}

#[test]
fn junk_anywhere_ends_in_an_answer() {
    random_heaps(|toy, random| {
        for _ in 0..random.usize(..2000) {
            let junk = [random.u64(..), header(random.u64(..4096), CellKind::Forwarder(NODE)), u64::MAX - 1];
            let place = toy.spaces[0].range.start + random.u64(..0xfff8);
            toy.memory.write_words(place, &[junk[random.usize(..3)]]);
        }
        let Verified { findings, .. } = verified(&toy);
        assert!(findings.len() <= limits::FINDINGS);
    });
}

#[test]
fn names_every_kind_of_damage_in_one_pass() {
    let mut toy = Toy::default();
    let old = nodes(&mut toy, "old", Role::Settled, 200);
    let young = nodes(&mut toy, "young", Role::Settled, 2);
    let vacated = toy.space("from", 4096, Role::Vacated) + 8;
    toy.remembered = Some([old[6]].into());
    let values = [vacated, young[1] + 800, old[9] + 8, Address(0x40), young[0], young[0], old[50], old[150]];
    (1..).zip(values).for_each(|(index, value)| toy.memory.write_words(old[index], &[value.0]));
    toy.memory.write_words(old[50] - 8, &[0x4141]);
    toy.memory.write_words(old[100] - 8, &[header(1 << 20, CellKind::Object(NODE))]);
    toy.memory.write_words(old[150] - 8, &[header(24, CellKind::Forwarder(NODE)), old[0].0]);
    toy.root("sound", old[0]);
    toy.root("forgotten", vacated);
    let expected = [
        (BadHeader, old[50]),
        (BadSize, old[100]),
        (LeftoverForwarder, old[150]),
        (BadRoot, Address::NULL),
        (StalePointer, old[1]),
        (FreePointer, old[2]),
        (InteriorPointer, old[3]),
        (WildPointer, old[4]),
        (MissingBarrier, old[5]),
    ];
    assert_eq!(found(&toy), expected);
    let findings = verified(&toy).findings;
    assert_eq!((findings[0].value, findings[0].neighbour), (Some(Address(0x4141)), Some(old[49])));
    assert_eq!(findings[3].field.as_deref(), Some("forgotten"));
    let stale = &findings[4];
    assert_eq!((stale.field.as_deref(), stale.value, stale.neighbour), (Some("[0]"), Some(vacated), Some(old[0])));
}

#[test]
fn mid_collection_states_raise_no_alarm() {
    let mut toy = Toy::default();
    let from = nodes(&mut toy, "from", Role::Condemned, 3);
    let copies = nodes(&mut toy, "to", Role::Copies, 2);
    toy.memory.write_words(from[0] - 8, &[header(24, CellKind::Forwarder(NODE)), copies[0].0, 0x40]);
    toy.memory.write_words(copies[0], &[from[0].0, from[1].0]);
    toy.memory.write_words(copies[1], &[0x40]);
    toy.extents[1].parse = Parse::OpenEnded;
    assert!(found(&toy).is_empty() && verified(&toy).completeness.is_complete());

    toy.memory.write_words(from[2], &[0x40]);
    toy.root("adjusted", copies[1] + 800);
    toy.extents[0].parse = Parse::Rewriting("pointers are being adjusted");
    assert!(found(&toy).is_empty() && !verified(&toy).completeness.is_complete());
}

#[test]
fn findings_are_capped_and_the_answer_says_so() {
    let mut toy = Toy::default();
    let nodes = nodes(&mut toy, "space", Role::Settled, 2000);
    nodes.iter().for_each(|&node| toy.memory.write_words(node, &[0x40]));
    let Verified { findings, completeness, objects } = verified(&toy);
    assert_eq!((findings.len(), completeness.is_complete(), objects), (limits::FINDINGS, false, 2000));
    assert_eq!(completeness.gaps()[0].start, nodes[limits::FINDINGS]);
}
