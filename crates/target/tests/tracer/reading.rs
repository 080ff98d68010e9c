use std::fs;

use tospace_target::{Address, Memory, Process, ProcessError, ReadError, Target};
use tospace_testkit::{eventually, tempdir};

use crate::awkward::{Awkward, program};

const LENGTH: u64 = 600 * 4096;

#[test]
fn gathers_in_any_order_and_at_any_spacing() {
    let subject = Awkward::attached();
    let mut random = fastrand::Rng::with_seed(1);
    for (count, is_sorted) in [(0, true), (1, true), (300, true), (5000, false), (100_000, true)] {
        let mut addresses: Vec<_> = (0..count).map(|_| subject.words + random.u64(..LENGTH / 8) * 8).collect();
        if is_sorted {
            addresses.sort();
        }
        let words = subject.tracer.process().words_at(&addresses).unwrap();
        assert!(words.into_iter().map(Address).eq(addresses));
    }
}

#[test]
fn a_read_fails_at_the_first_missing_byte() {
    let subject = Awkward::attached();
    let (process, end) = (subject.tracer.process(), subject.words + LENGTH);
    assert_eq!(process.bytes(end - 100, 200), Err(ReadError { address: end }));
    assert_eq!(process.words_at(&[end - 16, end - 4, end + 8]), Err(ReadError { address: end }));
    assert_eq!(process.words_at(&[Address(u64::MAX - 3)]), Err(ReadError { address: Address(u64::MAX - 3) }));
}

#[test]
fn gives_the_mapped_file_after_its_path_names_another() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a  program");
    tospace_testkit::output_of(std::process::Command::new("cp").arg(program()).arg(&path));
    let subject = Awkward::attached_to(&path);
    fs::remove_file(&path).unwrap();
    fs::write(&path, "another").unwrap();
    let process = subject.tracer.process();
    let mapping = process.mappings().unwrap().into_iter().find(|it| it.path.as_ref() == Some(&path)).unwrap();
    assert_eq!((*process.open_mapped(&mapping).unwrap()).as_ref(), fs::read(program()).unwrap());
}

#[test]
fn reads_and_pauses_a_process_whose_main_thread_has_exited() {
    let mut subject = Awkward::attached();
    subject.ask("leave");
    eventually("the main thread's end", || subject.statuses("State").iter().find(|it| it.starts_with('Z')).cloned());
    let process = Process::open(subject.main_thread().0).unwrap();
    assert_eq!(process.pointer(subject.words), Ok(subject.words));
    assert!(process.mappings().unwrap().iter().any(|mapping| mapping.range.contains(&subject.cell)));
    let paused: Vec<_> = subject.tracer.pause().unwrap().iter().map(|thread| thread.id).collect();
    assert_eq!((paused.len(), paused), (1, process.thread_ids().unwrap()));
}

#[test]
fn refuses_itself_and_what_does_not_exist() {
    assert!(matches!(Process::open(std::process::id()), Err(ProcessError::OwnProcess(_))));
    for id in [0, u32::MAX] {
        assert!(matches!(Process::open(id), Err(ProcessError::NoSuchProcess(_))));
    }
}
