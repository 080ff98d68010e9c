//! The classes, traces and roots in HPROF files, against those in the JVM's own.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use tospace_testkit::services::retransforming_agent;
use tospace_testkit::*;

use crate::jvm::{Gc, Jvm, matrix};

/// What these tests need of a file whose identifiers have eight bytes.
#[derive(Default)]
pub struct Hprof {
    /// The name of each class that has a record in the heap dump.
    classes: Vec<String>,
    /// The methods of each thread's frames, by its serial number.
    pub traces: BTreeMap<u64, Vec<String>>,
    /// Each object, with its thread's serial number and its frame's depth.
    frame_roots: Vec<[u64; 3]>,
}

struct Bytes<'a>(&'a [u8]);

impl<'a> Bytes<'a> {
    fn take(&mut self, length: u64) -> Bytes<'a> {
        Bytes(self.0.split_off(..length as usize).unwrap())
    }

    fn numbers<const N: usize>(&mut self, widths: [u64; N]) -> [u64; N] {
        widths.map(|width| self.take(width).0.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn number(&mut self, width: u64) -> u64 {
        self.numbers([width])[0]
    }

    /// The size of the basic type whose tag comes next.
    fn width(&mut self) -> u64 {
        [0, 0, 8, 0, 1, 2, 4, 8, 1, 2, 4, 8][self.number(1) as usize]
    }
}

impl Hprof {
    pub fn dumped(server: &mut Server) -> Self {
        let folder = tempdir().unwrap();
        let path = folder.path().join("heap.hprof");
        assert_eq!(server.call("heap.dump", json!({ "path": path, "format": "hprof" }))["complete"], true);
        Self::read(&path)
    }

    fn by_jcmd(jvm: &Jvm) -> Self {
        let folder = tempdir().unwrap();
        let path = folder.path().join("heap.hprof");
        output_of(jdk_tool(jvm.jdk, "jcmd").args(["-J-Xint", &jvm.subject.arg(), "GC.heap_dump", "-all"]).arg(&path));
        Self::read(&path)
    }

    fn read(path: &Path) -> Self {
        let (file, mut hprof) = (std::fs::read(path).unwrap(), Self::default());
        let (mut rest, [mut texts, mut names, mut frames]) =
            (Bytes(&file[31..]), <[BTreeMap<u64, String>; 3]>::default());
        let mut by_serial = BTreeMap::new();
        while !rest.0.is_empty() {
            let [tag, _, length] = rest.numbers([1, 4, 4]);
            let mut record = rest.take(length);
            match tag {
                0x01 => drop(texts.insert(record.number(8), String::from_utf8_lossy(record.0).replace('/', "."))),
                0x02 => {
                    let [serial, id, _, name] = record.numbers([4, 8, 4, 8]);
                    by_serial.insert(serial, name);
                    names.insert(id, texts[&name].clone());
                }
                0x04 => {
                    let [id, method, _, _, class] = record.numbers([8, 8, 8, 8, 4]);
                    frames.insert(id, format!("{}.{}", texts[&by_serial[&class]], texts[&method]));
                }
                0x05 => {
                    let [_, thread, count] = record.numbers([4, 4, 4]);
                    hprof.traces.insert(thread, (0..count).map(|_| frames[&record.number(8)].clone()).collect());
                }
                0x0c | 0x1c => hprof.read_segment(record, &names),
                _ => {}
            }
        }
        hprof
    }

    fn read_segment(&mut self, mut rest: Bytes, names: &BTreeMap<u64, String>) {
        while !rest.0.is_empty() {
            let length = match rest.number(1) {
                0x03 => {
                    self.frame_roots.push(rest.numbers([8, 4, 4]));
                    0
                }
                0xff | 0x05 | 0x07 => 8,
                0x04 | 0x06 => 12,
                0x01 | 0x02 | 0x08 => 16,
                0x20 => {
                    // The constant pool is empty.
                    self.classes.push(names[&rest.take(66).number(8)].clone());
                    for _ in 0..rest.number(2) {
                        rest.take(8);
                        let width = rest.width();
                        rest.take(width);
                    }
                    rest.number(2) * 9
                }
                0x21 => rest.numbers([8, 4, 8, 4])[3],
                0x22 => rest.numbers([8, 4, 4, 8])[2] * 8,
                0x23 => rest.numbers([8, 4, 4])[2] * rest.width(),
                tag => panic!("no record has the tag {tag:#x}"),
            };
            rest.take(length);
        }
    }

    /// The methods of the frames that hold an object.
    pub fn frames_holding(&self, object: u64) -> Vec<&str> {
        let roots = self.frame_roots.iter().filter(|[id, ..]| *id == object);
        roots.filter_map(|[_, thread, depth]| Some(self.traces[thread].get(*depth as usize)?.as_str())).collect()
    }
}

matrix!(a_retransformed_class_is_there_once: serial_17 17 Serial, g1_25 25 G1);
fn a_retransformed_class_is_there_once(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, &[&retransforming_agent()]);
    let (theirs, ours) = (Hprof::by_jcmd(&jvm), Hprof::dumped(&mut jvm.server));
    for name in ["Retransformer", "java.lang.Thread", "java.lang.String", "java.util.HashMap"] {
        assert_eq!(
            [&theirs, &ours].map(|it| it.classes.iter().filter(|class| *class == name).count()),
            [1, 1],
            "{name}"
        );
    }
    let roots = jvm.call("heap.roots");
    let is_constant = |root: &&Value| root["name"] == "java.lang.String.CASE_INSENSITIVE_ORDER";
    assert_eq!(items(&roots["roots"]).iter().filter(is_constant).count(), 1);
}

matrix!(parked_virtual_threads_have_their_frames_and_roots: serial_21 21 Serial, g1_25 25 G1, z_25 25 Z);
fn parked_virtual_threads_have_their_frames_and_roots(jdk: u32, gc: Gc) {
    // With these the threads' frames are interpreted at first, and later compiled.
    let mut jvm = Jvm::start(jdk, gc, &["-Xbatch", "-XX:CompileThresholdScaling=0.3"]);
    jvm.tell("call Extras.park 200");
    // A stack chunk is read in another way once a collection has been through it.
    for order in ["sell 1", "full"] {
        jvm.tell(order);
        let found = jvm.server.call("heap.find", json!({ "type": "Shop$Receipt" }));
        let receipts = BTreeSet::from_iter(items(&found["addresses"]).iter().map(address));
        // Each receipt, with the depth to which a thread that holds it has recursed.
        let held = |hprof: Hprof| {
            let depth = |thread| hprof.traces[thread].iter().filter(|method| *method == "Extras.descend").count();
            let rooted = hprof.frame_roots.iter().filter(|[id, ..]| receipts.contains(id));
            BTreeSet::from_iter(rooted.map(|[id, thread, _]| (depth(thread), *id)))
        };
        let ours = held(Hprof::dumped(&mut jvm.server));
        assert!(ours.iter().map(|(depth, _)| *depth).eq((1..=20).flat_map(|depth| [depth; 10])), "{order}: {ours:?}");
        // JDK 21's own dump leaves virtual threads out.
        if jdk > 21 {
            assert_eq!(ours, held(Hprof::by_jcmd(&jvm)), "{order}");
        }
    }
}
