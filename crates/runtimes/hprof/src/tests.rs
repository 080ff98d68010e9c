//! Files that are built by hand.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;

use tospace_heap::{HeapView, StartTable, histogram, instances, read_object};
use tospace_java::hprof::{dump, tag};
use tospace_job::Job;
use tospace_protocol::{Address, Error, ErrorKind};
use tospace_target::MappedFile;

const CLASSES: [&str; 4] = ["java/lang/Object", "Node", "[LNode;", "java/lang/Class"];
const HEAP: u64 = 0x10_0000;

/// Writes classes, and objects at the addresses that a JVM with these sizes would give them.
struct Writer {
    id_size: usize,
    /// Of a `Node`, of an array's header and of a reference.
    sizes: [u64; 3],
    next: u64,
    /// Added to each id, if ids are to be no addresses.
    skew: u64,
    records: Vec<Vec<u8>>,
    expected: BTreeMap<String, (u64, u64)>,
}

fn u4(number: usize) -> Vec<u8> {
    (number as u32).to_be_bytes().into()
}

impl Writer {
    fn new(id_size: usize, sizes: [u64; 3], skew: u64) -> Self {
        Self { id_size, sizes, next: HEAP, skew, records: Vec::new(), expected: BTreeMap::new() }
    }

    fn id(&self, id: u64) -> Vec<u8> {
        id.to_be_bytes()[8 - self.id_size..].into()
    }

    fn class_id(&self, index: usize) -> Vec<u8> {
        self.id(0x1000 * (index as u64 + 1))
    }

    fn object(&mut self, name: &str, size: u64, tag: u8, rest: &[Vec<u8>]) -> u64 {
        let (id, size) = (self.next + self.skew, size.next_multiple_of(8));
        self.records.push([vec![tag], self.id(id), u4(0), rest.concat()].concat());
        let total = self.expected.entry(name.into()).or_default();
        (*total, self.next) = ((total.0 + 1, total.1 + size), self.next + size);
        id
    }

    /// It has a reference `next` and an int `number`.
    fn node(&mut self, next: u64, number: usize) -> u64 {
        let rest = [self.class_id(1), u4(self.id_size + 4), self.id(next), u4(number)];
        self.object("Node", self.sizes[0], dump::INSTANCE, &rest)
    }

    fn nodes(&mut self, elements: &[u64]) -> u64 {
        let rest = [u4(elements.len()), self.class_id(2), elements.iter().flat_map(|&it| self.id(it)).collect()];
        self.object("Node[]", self.sizes[1] + self.sizes[2] * elements.len() as u64, dump::OBJECT_ARRAY, &rest)
    }

    fn bytes(&mut self, length: usize) -> u64 {
        self.object(
            "byte[]",
            self.sizes[1] + length as u64,
            dump::PRIMITIVE_ARRAY,
            &[u4(length), vec![8], vec![7; length]],
        )
    }

    fn random(mut self, random: &mut fastrand::Rng) -> Self {
        let mut last = 0;
        for number in 0..300 {
            match random.u8(..4) {
                0 => _ = self.bytes(random.usize(..40)),
                1 => _ = self.nodes(&vec![last; random.usize(..9)]),
                _ => last = self.node(last, number),
            }
        }
        self
    }

    /// With a segment for so many objects.
    fn file(&self, per_segment: usize) -> Vec<u8> {
        let record = |tag: u8, body: Vec<u8>| [vec![tag], u4(0), u4(body.len()), body].concat();
        let mut file = [b"JAVA PROFILE 1.0.2\0".into(), u4(self.id_size), vec![0; 8]].concat();
        for (id, text) in (1..).zip(CLASSES.iter().chain(&["next", "number", "classData"])) {
            file.extend(record(tag::UTF8, [self.id(id), text.as_bytes().into()].concat()));
        }
        let mut classes = Vec::new();
        for index in 0..CLASSES.len() {
            let name = self.id(index as u64 + 1);
            file.extend(record(tag::LOAD_CLASS, [u4(index), self.class_id(index), u4(0), name].concat()));
            let superclass = if index == 0 { self.id(0) } else { self.class_id(0) };
            let fields = match index {
                1 => [vec![0, 2], self.id(5), vec![2], self.id(6), vec![10]].concat(),
                3 => [vec![0, 1], self.id(7), vec![2]].concat(),
                _ => vec![0; 2],
            };
            let zeros = vec![0; 5 * self.id_size + 8];
            classes.extend([vec![dump::CLASS], self.class_id(index), u4(0), superclass, zeros, fields].concat());
        }
        let segments = [classes].into_iter().chain(self.records.chunks(per_segment).map(<[_]>::concat));
        file.extend(segments.flat_map(|body| record(tag::HEAP_DUMP_SEGMENT, body)));
        [file, record(tag::HEAP_DUMP_END, Vec::new())].concat()
    }
}

fn open(file: Vec<u8>) -> Result<std::sync::Arc<dyn HeapView>, Error> {
    Ok(crate::open(file.into(), &Job::default())?.view)
}

/// By the walker, so that the image is tested too.
fn counts(view: &dyn HeapView) -> BTreeMap<String, (u64, u64)> {
    let mut counts = BTreeMap::<String, (u64, u64)>::new();
    for object in instances(view, |_| true, usize::MAX, &Job::default()).unwrap().0 {
        let total = counts.entry(view.types().name(object.type_id).to_string()).or_default();
        *total = (total.0 + 1, total.1 + object.size);
    }
    let rows = histogram(view, &Job::default()).unwrap().types;
    assert_eq!(counts, rows.iter().map(|it| (it.type_name.to_string(), (it.count as u64, it.bytes as u64))).collect());
    counts.remove("java.lang.Class");
    counts
}

#[test]
fn sizes_follow_the_addresses_in_every_layout_and_order() {
    let layouts =
        [(8, [20, 16, 4]), (8, [24, 16, 8]), (8, [16, 12, 4]), (8, [28, 24, 8]), (8, [28, 20, 8]), (4, [16, 12, 4])];
    for (seed, (id_size, sizes)) in (0..18).zip(layouts.into_iter().cycle()) {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut writer = Writer::new(id_size, sizes, 0).random(&mut random);
        if seed >= 12 {
            random.shuffle(&mut writer.records);
        }
        let view = open(writer.file(random.usize(20..400))).unwrap();
        assert_eq!(counts(&*view), writer.expected, "{seed}: {:?}", view.notes());
        assert!(view.completeness().is_complete() && view.notes()[0].contains("its addresses show"));
    }
}

#[test]
fn ids_that_are_no_addresses_get_addresses_and_a_dangling_one_leads_nowhere() {
    for skew in [0, 1] {
        let mut writer = Writer::new(4, [16, 12, 4], skew);
        let first = writer.node(0x7fff_fff0, 41);
        writer.node(first, 42);
        let (view, job) = (open(writer.file(1)).unwrap(), Job::default());
        assert_eq!(view.notes()[0].contains("sizes assume 8-byte headers"), skew == 1);
        let nodes = instances(&*view, |it| &*view.types().name(it) == "Node", 2, &job).unwrap().0;
        assert_eq!(nodes[0].address == Address(first), skew == 0);
        let read = |index: usize| {
            read_object(&*view, &StartTable::default(), nodes[index].address, 0, 2, &job).unwrap().fields
        };
        assert_eq!((&read(0)[0].type_name, read(0)[1].value.as_u64()), (&None, Some(41)));
        assert_eq!(read(1)[0].value, nodes[0].address.to_string());
    }
}

#[test]
fn a_file_cut_anywhere_gives_its_whole_records_and_says_so() {
    let writer = Writer::new(8, [20, 16, 4], 0).random(&mut fastrand::Rng::with_seed(1));
    let file = writer.file(1000);
    let mut end = file.len() - 9;
    for (kept, record) in writer.records.iter().enumerate().rev().take(40) {
        let view = open(file[..end - 1].into()).unwrap();
        assert_eq!(counts(&*view).values().map(|it| it.0).sum::<u64>(), kept as u64);
        assert!(matches!(view.completeness().gaps(), [gap] if gap.reason.contains("cut short")));
        end -= record.len();
    }
    assert!(!open(file[..file.len() - 9].into()).unwrap().completeness().is_complete());
    assert_eq!(open(file[..60].into()).err().unwrap().kind, ErrorKind::BadFile);
}

#[test]
fn damage_costs_the_rest_of_one_segment() {
    let mut writer = Writer::new(8, [20, 16, 4], 0).random(&mut fastrand::Rng::with_seed(2));
    writer.records[105][0] = 0x77;
    let view = open(writer.file(10)).unwrap();
    assert_eq!(counts(&*view).values().map(|it| it.0).sum::<u64>(), 295);
    assert!(matches!(view.completeness().gaps(), [gap] if gap.reason.contains("damaged at byte")));
}

#[test]
fn an_array_of_three_gigabytes_is_read_to_its_end() {
    let (mut writer, length) = (Writer::new(8, [20, 16, 4], 0).random(&mut fastrand::Rng::with_seed(3)), 400_000_000);
    let array = writer.object("long[]", 16 + 8 * length as u64, dump::PRIMITIVE_ARRAY, &[u4(length), vec![11]]);
    let (record, start) = (writer.records.pop().unwrap(), writer.file(1000));
    let (start, end) = start.split_at(start.len() - 9);
    let start = [start, &[tag::HEAP_DUMP_SEGMENT], &u4(0), &u4(record.len() + 8 * length), &record].concat();
    // The file is sparse.
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().write_all_at(&start, 0).unwrap();
    file.as_file().write_all_at(&[&[42], end].concat(), (start.len() + 8 * length - 1) as u64).unwrap();
    let job = Job::default();
    let view = crate::open(MappedFile::open(file.path()).unwrap(), &job).unwrap().view;
    assert_eq!(counts(&*view), writer.expected);
    let read = read_object(&*view, &StartTable::default(), Address(array), length as u64 - 1, 5, &job).unwrap();
    assert_eq!((read.total, read.fields.len(), read.fields[0].value.as_u64()), (length as u64, 1, Some(42)));
}

#[test]
fn androids_variant_is_refused_by_name() {
    let error = open(b"JAVA PROFILE 1.0.3\0\0\0\0\x04\0\0\0\0\0\0\0\0".into()).err().unwrap();
    assert!(error.kind == ErrorKind::Unsupported && error.message.contains("Android"), "{error}");
}
