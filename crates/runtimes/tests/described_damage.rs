//! Damaged descriptions and damaged heaps of real VMs: an answer or an error, and never a panic or a hang.

use std::collections::BTreeSet;
use std::fs;
use std::sync::Arc;

use fastrand::Rng;
use tospace_heap::{Candidate, HeapError, Located, Marks, Owner, Tracker, histogram, read_object, status_at, verify};
use tospace_protocol::{Address, ErrorKind};
use tospace_runtimes::{Runtime, detect};
use tospace_symbols::Modules;
use tospace_target::{Job, Memory, Process, Thread, Tracer};
use tospace_testkit::vms::{generational, semispace};
use tospace_testkit::{rounds, tempdir};

const HEAP: &str = r#"v = nodes(8); gc(); v[2].data = pair("some text", 1.5); p = pair(v, vector(3))"#;

/// Asks every question. Gives whether the heap was found sound.
fn interrogate(
    runtime: &dyn Runtime,
    process: &Process,
    threads: &[Thread],
    at: &[Address],
) -> Result<bool, HeapError> {
    let (mut tracker, job, marks) = (Tracker::new(runtime.scheme()?), Job::default(), Marks::default());
    tracker.still(threads)?;
    let view = tracker.view(threads)?;
    let _ = (histogram(&*view, &job), view.roots(), view.descriptors(), status_at(&*view, &marks, process, at, &job));
    for located in marks.locate(&*view, at, &job)? {
        if let Located::Object { object, role } = located {
            let _ = read_object(&*view, &marks, object.address, 0, 10, &job);
            tracker.hold(Owner::fresh(), &[Candidate { object, role, forwarded_to: None }])?;
        }
    }
    tracker.traps(true)?;
    Ok(verify(&*view, &job)?.findings.is_empty())
}

fn damage(text: &str, random: &mut Rng) -> String {
    let mut words: Vec<_> = text.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_').collect();
    let odd = ["0", "-1 ", "1 << 63 ", "0xffffffff ", "&", "*", "(", "\"", "\n", "é", "object ", "i ", "{", "`", "::"];
    let mut lines: Vec<_> = text.split_inclusive('\n').map(String::from).collect();
    let (word, line, other) = (random.usize(..words.len()), random.usize(..lines.len()), random.usize(..lines.len()));
    match random.u8(..6) {
        0 => words[word] = odd[random.usize(..odd.len())],
        1 => words[word] = words[random.usize(..words.len())],
        2 => return lines.iter().enumerate().filter(|&(index, _)| index != line).map(|(_, it)| it.as_str()).collect(),
        // Most damage to the text is caught at once, so half of it keeps the syntax and changes a value.
        choice => {
            let Some((key, _)) = lines[line].split_once(" = ") else { return text.into() };
            let value = lines[other].split_once(" = ").filter(|_| choice == 3).map(|(_, value)| value.to_owned());
            lines[line] = format!("{key} = {}\n", value.unwrap_or_else(|| format!("'{}'", odd[random.usize(..4)])));
            return lines.concat();
        }
    }
    words.concat()
}

#[test]
fn damaged_descriptions() {
    let (vm, folder, mut random) = (generational(), tempdir().unwrap(), Rng::with_seed(1));
    let mut subject = vm.start(&[HEAP]);
    let at = ["v", "p", "v[2].data.head"].map(|name| Address(subject.address_of(name)));
    let process = Process::open(subject.pid()).unwrap();
    let (modules, mut tracer) = (Modules::new(process.clone()), Tracer::attach(process.clone()).unwrap());
    let (threads, text, path) =
        (tracer.pause().unwrap(), fs::read_to_string(&vm.description).unwrap(), folder.path().join("d"));
    let mut outcomes = BTreeSet::new();
    for _ in 0..rounds(300, 30_000) {
        fs::write(&path, damage(&text, &mut random)).unwrap();
        outcomes.insert(match detect(&modules, Some(&path)) {
            Ok(runtime) => format!("{:?}", interrogate(&*runtime.unwrap(), &process, &threads, &at).ok()),
            Err(error) => {
                assert_eq!(error.kind, ErrorKind::BadDescription);
                let line = error.message.strip_prefix(&format!("{}:", path.display())).unwrap().split(':').next();
                assert!((1..=text.lines().count() + 2).contains(&line.unwrap().parse().unwrap()), "{error}");
                "refused".into()
            }
        });
    }
    assert_eq!(outcomes, ["refused", "None", "Some(false)", "Some(true)"].map(String::from).into());
}

#[test]
fn damaged_heaps_and_collector_variables() {
    for vm in [semispace(), generational()] {
        let (mut subject, mut random) = (vm.start(&[HEAP]), Rng::with_seed(2));
        let at = ["v", "p", "v[2].data.head"].map(|name| Address(subject.address_of(name)));
        let process = Process::open(subject.pid()).unwrap();
        let mut tracer = Tracer::attach(process.clone()).unwrap();
        let runtime: Arc<dyn Runtime> = detect(&Modules::new(process.clone()), None).unwrap().unwrap();
        let (threads, mut tracker) = (tracer.pause().unwrap(), Tracker::new(runtime.scheme().unwrap()));
        tracker.still(&threads).unwrap();
        let view = tracker.view(&threads).unwrap();
        let mut words = Vec::new();
        for extent in view.extents().unwrap().iter().map(|extent| &extent.range) {
            words.extend((extent.start.0..extent.end.0).step_by(8).map(Address));
        }
        // Those of the collector's variables that are in use.
        let heap = view.descriptors()["heap"];
        words.extend((0..2500).map(|index| heap + 8 * index).filter(|&word| process.u64(word).is_ok_and(|it| it != 0)));

        let mut unsound = 0;
        for _ in 0..rounds(150, 20_000) {
            let (word, donor) = (words[random.usize(..words.len())], words[random.usize(..words.len())]);
            let old = process.u64(word).unwrap();
            let junk =
                [0, u64::MAX, random.u64(..), old ^ 1 << random.u8(..64), donor.0 | 1, process.u64(donor).unwrap()];
            tracer.write(word, &junk[random.usize(..junk.len())].to_le_bytes()).unwrap();
            unsound += usize::from(interrogate(&*runtime, &process, &threads, &at) != Ok(true));
            tracer.write(word, &old.to_le_bytes()).unwrap();
        }
        assert!(unsound > 30, "{unsound}");
        assert_eq!(interrogate(&*runtime, &process, &threads, &at), Ok(true));
    }
}
