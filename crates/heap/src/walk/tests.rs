use tospace_protocol::{MemoryStatus, ObjectStatus};
use tospace_target::Memory;

use super::*;
use crate::toy::{BYTES, NODE, Toy, header, random_heaps};
use crate::*;

fn cells(toy: &Toy) -> (Vec<Entry>, Vec<Unparsed>) {
    let visit = |cells: &mut Vec<Entry>, batch: &mut Batch| {
        cells.extend(batch.entries);
        ControlFlow::Continue(())
    };
    let walked = walk(toy, &toy.extents, (&Job::default(), ""), Vec::new, visit).unwrap();
    (walked.parts.concat(), walked.unparsed)
}

fn cells_by_one_cursor(toy: &Toy) -> (Vec<Entry>, Vec<Unparsed>) {
    let progress = Progress { job: &Job::default(), stage: "", done: AtomicU64::new(0), total: 0 };
    let (mut cursor, mut cells, mut unparsed) = (Cursor::new(toy, &progress), Vec::new(), Vec::new());
    for extent in &toy.extents {
        let visit = |batch: &mut Batch| {
            cells.extend(batch.entries);
            ControlFlow::Continue(())
        };
        assert!(cursor.walk(extent.into(), &mut unparsed, &mut toy.completeness(), visit).unwrap().is_continue());
    }
    (cells, unparsed)
}

fn counts(toy: &Toy) -> (Vec<(String, i64)>, bool) {
    let histogram = histogram(toy, &Job::default()).unwrap();
    (
        histogram.types.iter().map(|row| (row.type_name.to_string(), row.count)).collect(),
        histogram.completeness.is_complete(),
    )
}

fn nodes(count: usize) -> (Toy, Vec<Address>) {
    let mut toy = Toy::default();
    toy.space("space", 1 << 16, Role::Settled);
    let nodes = (0..count).map(|_| toy.node(&[Address::NULL; 2])).collect();
    (toy, nodes)
}

#[test]
fn finds_every_cell_and_no_decoy() {
    random_heaps(|toy, _| assert_eq!(cells(&toy), (toy.cells.clone(), Vec::new())));
}

#[test]
fn offers_every_pointer_even_of_cells_larger_than_a_window() {
    random_heaps(|toy, _| {
        let visit = |seen: &mut Vec<_>, batch: &mut Batch| {
            batch.pointers(|_, _, pointer| seen.push((pointer.slot, pointer.value)));
            ControlFlow::Continue(())
        };
        let seen = walk(&toy, &toy.extents, (&Job::default(), ""), Vec::new, visit).unwrap().parts.concat();
        let nodes = toy.cells.iter().filter(|cell| cell.kind == CellKind::Object(NODE));
        let slots = nodes.flat_map(|cell| (1..cell.size / 8).map(|index| cell.start + 8 * index));
        let expected = slots.map(|slot| (slot, toy.memory.pointer(slot).unwrap())).filter(|it| !it.1.is_null());
        assert_eq!(seen, expected.collect::<Vec<_>>());
    });
}

#[test]
fn on_a_damaged_heap_parallel_equals_serial_and_every_byte_is_accounted_for() {
    random_heaps(|mut toy, random| {
        for _ in 0..random.usize(..40).min(toy.cells.len()) {
            let junk = [random.u64(..), 0, u64::MAX, header(random.u64(..4096), CellKind::Object(NODE))];
            toy.memory.write_words(toy.cells[random.usize(..toy.cells.len())].start, &[junk[random.usize(..4)]]);
        }
        toy.extents[0].parse = if random.bool() { Parse::OpenEnded } else { Parse::Whole };
        toy.extents[0].range.end = toy.extents[0].range.end.max(toy.spaces[0].range.end - random.u64(..2) * 0xf000);
        let (cells, unparsed) = cells(&toy);
        let covered = cells.iter().map(|cell| cell.size).chain(unparsed.iter().map(|it| it.range.end - it.range.start));
        assert_eq!(covered.sum::<u64>(), toy.extents.iter().map(|it| it.range.end - it.range.start).sum::<u64>());
        assert_eq!((cells, unparsed), cells_by_one_cursor(&toy));
    });
}

#[test]
fn resumes_beyond_a_smashed_header() {
    let (toy, nodes) = nodes(1000);
    toy.memory.write_words(nodes[500] - 8, &[0xdead_beef]);
    assert_eq!(counts(&toy), (vec![("shop.Node".into(), 999)], false));
    assert_eq!(cells(&toy).1, [Unparsed { range: nodes[500] - 8..nodes[501] - 8, cause: Cause::Bad(BadCell::Header) }]);
}

#[test]
fn an_object_with_no_header_yet_is_no_gap() {
    let (mut toy, _) = nodes(100);
    toy.extents[0].range.end += 48;
    assert!(!counts(&toy).1);
    toy.extents[0].parse = Parse::OpenEnded;
    assert_eq!(counts(&toy), (vec![("shop.Node".into(), 100)], true));
}

#[test]
fn bytes_that_a_core_lacks_are_unknown() {
    let (mut toy, nodes) = nodes(100);
    toy.extents[0].range.end = toy.spaces[0].range.end + 0x800;
    toy.spaces[0].range.end += 0x800;
    let rest = toy.cells[99].end();
    toy.memory.write_words(rest, &[header(toy.spaces[0].range.end - 0x800 - rest, CellKind::Filler)]);
    let asked = [nodes[3], toy.spaces[0].range.end - 8];
    let statuses = status_at(&toy, &StartTable::default(), &toy.memory, &asked, &Job::default()).unwrap().statuses;
    assert_eq!(statuses[0].object, ObjectStatus::Live);
    assert_eq!((statuses[1].object, statuses[1].memory), (ObjectStatus::Unknown, MemoryStatus::Live));
    assert!(statuses[1].reason.as_ref().unwrap().contains("core lacks"));
}

#[test]
fn locates_as_a_list_of_the_cells_does_with_marks_or_without() {
    random_heaps(|toy, random| {
        let (marks, end) = (StartTable::default(), toy.spaces.last().unwrap().range.end);
        let expected = |&address: &Address| {
            let cell = toy.cells.iter().find(|cell| (cell.start..cell.end()).contains(&address));
            match cell.map(|cell| (cell.kind, cell.object(&toy.shape()))) {
                Some((_, Some(object))) => Located::Object { object, role: Role::Settled },
                Some((CellKind::Garbage, _)) => Located::Garbage,
                _ if toy.spaces.iter().any(|space| space.range.contains(&address)) => Located::Free,
                _ => Located::Outside,
            }
        };
        for count in [1, 3, 1, 200, 1, 5, 30] {
            let asked: Vec<_> = (0..count).map(|_| Address(random.u64(0xf_ff00..end.0 + 0x100))).collect();
            let located = marks.locate(&toy, &asked, &Job::default()).unwrap();
            assert_eq!(located, asked.iter().map(expected).collect::<Vec<_>>());
        }
    });
}

/// Three nodes in mid-collection: one not copied, one copied, and one whose forwarding word is yet to be written.
fn mid_collection(copies: Role) -> (Toy, [Address; 4]) {
    let mut toy = Toy::default();
    toy.space("to", 4096, copies);
    let copy = toy.node(&[Address::NULL]);
    if copies == Role::Copies {
        toy.node(&[Address::NULL]);
    }
    toy.space("from", 4096, Role::Condemned);
    let old = toy.cell(CellKind::Forwarder(NODE), &[copy.0]);
    let addresses = [copy, old, toy.node(&[old]), toy.node(&[Address::NULL])];
    (toy, addresses)
}

fn first(toy: &Toy, wanted: TypeId, limit: usize) -> Vec<Address> {
    let (found, _) = instances(toy, |type_id| type_id == wanted, limit, &Job::default()).unwrap();
    found.iter().map(|object| object.address).collect()
}

#[test]
fn counts_each_object_once_in_mid_collection() {
    for copies in [Role::Copies, Role::Settled] {
        let (toy, [copy, _, one, other]) = mid_collection(copies);
        assert_eq!(counts(&toy), (vec![("shop.Node".into(), 3)], true));
        assert_eq!(first(&toy, NODE, usize::MAX), [copy, one, other]);
    }
}

#[test]
fn gives_each_row_of_the_status_table() {
    let (mut toy, [copy, old, waiting, _]) = mid_collection(Role::Copies);
    let vacated = toy.space("vacated", 4096, Role::Vacated);
    toy.memory.map(Address(0x1000), 16);
    let asked = [copy + 4, copy + 1000, waiting - 8, old, vacated, Address(0x1008), Address(0)];
    let statuses = status_at(&toy, &StartTable::default(), &toy.memory, &asked, &Job::default()).unwrap().statuses;
    let rows: Vec<_> = statuses.iter().map(|it| format!("{} {} {:?}", it.memory, it.object, it.space)).collect();
    let expected = [
        r#"live live Some("to")"#,
        r#"free dead Some("to")"#,
        r#"live live Some("from")"#,
        r#"live forwarder Some("from")"#,
        r#"dead dead Some("vacated")"#,
        r#"none dead Some("[anonymous]")"#,
        "none dead None",
    ];
    assert_eq!(rows, expected);
    assert_eq!(
        (statuses[0].origin, statuses[0].offset, statuses[0].field.as_deref()),
        (Some(copy), Some(4), Some("[0]"))
    );
    assert_eq!((statuses[2].origin, statuses[2].offset), (Some(waiting), Some(-8)));
    assert_eq!(statuses[3].forwarded_to, Some(copy));
}

#[test]
fn finds_the_first_instances_whatever_the_limit() {
    random_heaps(|toy, random| {
        let all = toy.cells.iter().filter(|cell| cell.kind == CellKind::Object(BYTES)).map(|cell| cell.start + 8);
        let limit = random.usize(..400);
        assert_eq!(first(&toy, BYTES, limit), all.take(limit).collect::<Vec<_>>());
    });
}

#[test]
fn suggests_near_names() {
    let (mut toy, nodes) = nodes(3);
    toy.root("Shop.orders", nodes[1]);
    let (marks, job) = (StartTable::default(), Job::default());
    assert_eq!(find_root(&toy, &marks, "Shop.orders", &job).unwrap().addresses, [nodes[1]]);
    assert!(find_root(&toy, &marks, "orders", &job).unwrap_err().to_string().ends_with("did you mean Shop.orders?"));
}

#[test]
fn reading_an_object_adds_the_type_and_text_of_what_it_points_to() {
    let (mut toy, nodes) = nodes(1);
    let text = toy.cell(CellKind::Object(BYTES), &[u64::from_le_bytes(*b"apple\0\0\0")]);
    let holder = toy.node(&[nodes[0], nodes[0], text]);
    let object = read_object(&toy, &StartTable::default(), holder, 1, 100, &Job::default()).unwrap();
    let seen: Vec<_> = object.fields.iter().map(|it| (it.type_name.as_deref(), it.text.as_deref())).collect();
    assert_eq!((object.total, seen), (3, vec![(Some("shop.Node"), None), (Some("Bytes"), Some("apple"))]));
}

#[test]
fn an_interrupted_walk_gives_no_answer() {
    let job = Job::default();
    job.interrupt(Interrupted::Cancelled);
    assert_eq!(histogram(&nodes(1000).0, &job), Err(Interrupted::Cancelled.into()));
}
