//! Every kind of core gives the bytes that the process had, or none.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use tospace_testkit::*;

use crate::corpse::*;

pub fn assert_true_to_life(server: &mut Server, facts: &Facts) {
    assert_holds(server, facts["motto"], "read-only bytes");
    assert_holds(server, facts["variable"], "as written");
    assert_holds(server, facts["relocated"], facts["variable"].to_le_bytes());
    assert_holds(server, facts["shared"], "shared");
    assert_holds(server, facts["sparse"], [&[1], &[0; 20_000][..]].concat());
    assert_holds(server, facts["sparse"] + (15 << 20), [0; 64]);
    assert_eq!(read(server, facts["secret"], 1), None, "the program keeps this page out of cores");
    assert_eq!(read(server, 0x1000, 1), None);
    assert_eq!(items(&server.call("target.threads", json!({}))["threads"]).len(), 5);
}

#[test]
fn every_kind_of_core_holds_what_the_process_held() {
    for flags in [&[][..], &["-no-pie"], &["-static"], &["-Wl,-z,noseparate-code"]] {
        let corpse = Corpse::start_with(flags, &[], |_| ());
        let (ours, gcore) = (corpse.dump(), corpse.subject.gcore(&corpse.folder));
        let kernel = corpse.subject.kernel_core(&corpse.folder);
        for core in [ours, gcore, kernel] {
            assert_true_to_life(&mut open(&core), &corpse.facts);
            assert_true_to_life(&mut open(&dump(&core, &corpse.folder.join("again"))), &corpse.facts);
        }
    }
}

#[test]
fn what_a_filter_left_out_comes_neither_from_zeros_nor_from_the_file() {
    let corpse = Corpse::start();
    corpse.set_filter("0x12");
    let gcore = corpse.subject.gcore(&corpse.folder);
    for core in [gcore, corpse.subject.kernel_core(&corpse.folder)] {
        let mut server = open(&core);
        assert_holds(&mut server, corpse.facts["shared"], "shared");
        assert_holds(&mut server, corpse.facts["motto"], "read-only bytes");
        for name in ["variable", "relocated", "sparse"] {
            assert_eq!(read(&mut server, corpse.facts[name], 1), None, "{name} in {core:?}");
        }
    }
}

fn halve(path: &Path) {
    File::options().write(true).open(path).unwrap().set_len(path.metadata().unwrap().len() / 2).unwrap();
}

#[test]
fn a_core_that_is_cut_short_gives_what_is_left_and_says_so() {
    let corpse = Corpse::start();
    let (ours, gcore) = (corpse.dump(), corpse.subject.gcore(&corpse.folder));
    let kernel = corpse.subject.kernel_core(&corpse.folder);
    for (core, keeps_data) in [(ours, false), (gcore, true), (kernel, true)] {
        halve(&core);
        let mut server = open(&core);
        assert_eq!(read(&mut server, corpse.facts["variable"], 10), keeps_data.then(|| b"as written".to_vec()));
        assert_eq!(read(&mut server, corpse.facts["shared"], 1), None);
        let message = server.refused("heap.histogram", json!({})).message;
        assert!(message.contains("cut short"), "{message}");
        assert_eq!(server.call("heap.dump", json!({ "path": corpse.folder.join("again") }))["complete"], false);
    }
}

#[test]
fn a_core_that_is_cut_short_while_it_is_open_is_refused() {
    let corpse = Corpse::start();
    let core = corpse.dump();
    let mut server = open(&core);
    halve(&core);
    let error = server.refused("target.threads", json!({}));
    assert!(error.kind == "bad-file" && error.message.contains(core.to_str().unwrap()), "{error:?}");
}

#[test]
fn compressed_cores_are_read_whole_in_parts_or_cut_short() {
    let corpse = Corpse::start();
    let bytes = fs::read(corpse.subject.kernel_core(&corpse.folder)).unwrap();
    let (front, back) = bytes.split_at(bytes.len() / 3);
    let parts = [("front", front), ("back", back)].map(|(name, bytes)| {
        fs::write(corpse.folder.join(name), bytes).unwrap();
        corpse.folder.join(name)
    });
    for tool in ["gzip", "zstd", "lz4"] {
        let pack = |part| Command::new(tool).args(["-1", "-c"]).arg(part).output().unwrap().stdout;
        let (mut packed, path) = (parts.iter().flat_map(pack).collect::<Vec<_>>(), corpse.folder.join(tool));
        fs::write(&path, &packed).unwrap();
        assert_true_to_life(&mut open(&path), &corpse.facts);

        fs::write(&path, &packed[..packed.len() - 300]).unwrap();
        assert_holds(&mut open(&path), corpse.facts["variable"], "as written");

        *packed.iter_mut().nth_back(if tool == "gzip" { 5 } else { 1 }).unwrap() ^= 1;
        fs::write(&path, &packed).unwrap();
        let error = Server::start().refused("target.openCore", json!({ "path": path }));
        assert!(error.kind == "bad-core" && error.message.contains("decompressed"), "{tool}: {error:?}");
    }
}

#[test]
fn what_is_not_a_core_is_refused_with_the_cause() {
    let folder = tempdir().unwrap();
    let (empty, pipe) = (folder.path().join("empty"), folder.path().join("pipe"));
    fs::write(&empty, "").unwrap();
    output_of(Command::new("mkfifo").arg(&pipe));
    let mut server = Server::start();
    for (path, cause) in [
        (build(&[]), "is a program or library"),
        (repo("Cargo.toml"), "is not a core"),
        (empty, "is not a core"),
        (pipe, "not a regular file"),
        (folder.path().join("missing"), "No such file"),
    ] {
        let message = server.refused("target.openCore", json!({ "path": path })).message;
        assert!(message.contains(cause) && message.contains(path.to_str().unwrap()), "{message}");
    }
}

#[test]
fn reserved_address_space_is_not_committed_in_any_core() {
    let corpse = Corpse::start();
    let committed = |mut server: Server| {
        let snapshot = server.call("native.snapshot", json!({}));
        // A live stack counts as committed only where it is resident, which a core does not record.
        items(&snapshot["categories"])
            .iter()
            .filter(|it| it["name"] != "thread stacks")
            .map(|it| it["committed"].as_u64().unwrap())
            .sum::<u64>()
    };
    let live = committed(Server::attached(corpse.subject.pid()));
    for core in [corpse.dump(), corpse.subject.gcore(&corpse.folder), corpse.subject.kernel_core(&corpse.folder)] {
        // Writers differ over the kernel's own few pages.
        assert!(committed(open(&core)).abs_diff(live) < 1 << 20, "{core:?}");
    }
}
