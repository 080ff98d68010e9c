//! A core is read with the very files that its process had, and no others.

use std::fs::{self, File};
use std::time::{Duration, SystemTime};

use tospace_testkit::*;

use crate::corpse::*;
use crate::memory::assert_true_to_life;

const OTHER_MOTTO: &str = r#"-DMOTTO="different bytes""#;

#[test]
fn another_file_at_the_same_path_is_never_used() {
    for id in ["-Wl,--build-id", "-Wl,--build-id=none"] {
        let corpse = Corpse::start_with(&[id], &[], |_| ());
        let (ours, gcore) = (corpse.dump(), corpse.subject.gcore(&corpse.folder));
        let kernel = corpse.subject.kernel_core(&corpse.folder);
        assert_true_to_life(&mut open(&kernel), &corpse.facts);
        install(&build(&[id, OTHER_MOTTO]), &corpse.executable);
        File::open(&corpse.executable).unwrap().set_modified(SystemTime::now() + Duration::from_secs(1)).unwrap();
        assert_true_to_life(&mut open(&ours), &corpse.facts);

        let (mirror, flat) = (corpse.folder.join("mirror"), corpse.folder.join("flat"));
        install(&build(&[id]), &mirror.join(corpse.executable.strip_prefix("/").unwrap()));
        install(&build(&[id]), &flat.join("the corpse"));
        for core in [gcore, kernel] {
            let mut server = open(&core);
            assert_eq!(read(&mut server, corpse.facts["motto"], 1), None, "{id}");
            let message = server.refused("heap.histogram", json!({})).message;
            assert!(message.contains("the corpse") && message.contains("--sysroot"), "{message}");
            for (key, value) in [("sysroot", &mirror), ("sysroot", &flat), ("executable", &build(&[id]))] {
                assert_true_to_life(&mut open_with(json!({ "path": core, key: value })), &corpse.facts);
            }
        }
    }
}

#[test]
fn the_wrong_executable_is_refused() {
    let corpse = Corpse::start();
    let params = json!({ "path": corpse.subject.kernel_core(&corpse.folder), "executable": build(&[OTHER_MOTTO]) });
    let error = Server::start().refused("target.openCore", params);
    assert!(error.kind == "bad-core" && error.message.contains("build id"), "{error:?}");
}

#[test]
fn a_core_without_file_headers_needs_the_executable_named() {
    let corpse = Corpse::start();
    corpse.set_filter("0x3");
    let core = corpse.subject.kernel_core(&corpse.folder);
    assert_eq!(read(&mut open(&core), corpse.facts["motto"], 1), None);
    assert_true_to_life(&mut open_with(json!({ "path": core, "executable": corpse.executable })), &corpse.facts);
}

#[test]
fn a_program_that_was_deleted_while_it_ran_is_carried_by_a_dump() {
    let corpse = Corpse::start();
    fs::remove_file(&corpse.executable).unwrap();
    assert_true_to_life(&mut open(&corpse.dump()), &corpse.facts);
}

#[test]
fn a_damaged_program_file_never_breaks_the_server() {
    let corpse = Corpse::start();
    let (core, whole) = (corpse.subject.kernel_core(&corpse.folder), fs::read(&corpse.executable).unwrap());
    let (mut random, mut server) = (fastrand::Rng::with_seed(11), Server::start());
    for _ in 0..rounds(25, 500) {
        let mut bytes = whole.clone();
        for _ in 0..random.usize(1..400) {
            // The build id is left alone, and the section headers at the end get more than their share.
            let from = if random.u8(..8) == 0 { bytes.len() - 2500 } else { 1024 };
            let at = random.usize(from..bytes.len() - 8);
            let width = random.usize(1..=8);
            bytes[at..][..width].fill([0, 0xff, 0x7f, random.u8(..)][random.usize(..4)]);
        }
        fs::write(&corpse.executable, bytes).unwrap();
        server.call("target.openCore", json!({ "path": core }));
        for thread in ["plain", "in_vdso"] {
            let backtrace = server.call("target.backtrace", json!({ "thread": corpse.facts[thread] }));
            assert_eq!(backtrace["frames"][0]["module"], "libc.so.6");
        }
        server.call("heap.dump", json!({ "path": corpse.folder.join("dump") }));
        server.call("target.detach", json!({}));
    }
}
