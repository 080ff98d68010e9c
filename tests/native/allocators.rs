//! The census under each allocator, and under glibc in its unusual arrangements.

use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use tospace_testkit::{Subject, cc, items, output_of, rounds, run, tempdir};

use crate::*;

const SOURCE: &str = "test-vms/native/heaps.c";
const MUSL_SPECS: &str = "-specs=/usr/lib/x86_64-linux-musl/musl-gcc.specs";

/// A way to start the subject, the allocator that it then has, and the size that a block of 1,000 bytes takes.
pub struct Setup {
    pub command: Command,
    pub allocator: &'static str,
    pub block_size: i64,
}

pub fn glibc() -> Setup {
    Setup { command: Command::new(cc(SOURCE, &[])), allocator: "glibc", block_size: 1008 }
}

fn preloaded(allocator: &'static str, library: &str) -> Setup {
    let mut command = glibc().command;
    command.env("LD_PRELOAD", library);
    Setup { command, allocator, block_size: 1024 }
}

fn musl(flags: &[&str]) -> Setup {
    Setup { command: Command::new(cc(SOURCE, &[&[MUSL_SPECS], flags].concat())), allocator: "musl", block_size: 1008 }
}

pub fn every_allocator() -> [Setup; 6] {
    [
        glibc(),
        preloaded("jemalloc", JEMALLOC),
        preloaded("mimalloc", MIMALLOC),
        preloaded("tcmalloc", "libtcmalloc_minimal.so.4"),
        musl(&[]),
        musl(&["-static", "-s", "-DSTATIC"]),
    ]
}

fn blocks_of(snapshot: &Value, size: i64) -> i64 {
    let class = items(&snapshot["malloc"]["sizes"]).iter().find(|class| class["min"] == size);
    class.map_or(0, |class| number(&class["count"]))
}

/// Gives the number of blocks of 1,000 bytes that are left. Others wait in three threads' caches, and on the lists of
/// blocks that another thread freed.
fn fill(subject: &mut Subject) -> i64 {
    for order in ["keep 12000 1000", "thread keep 12000 1000", "thin 3", "thread thin 7"] {
        subject.ask(order);
    }
    let left = subject.ask("thin 100").parse().unwrap();
    for order in ["keep 5000 8", "keep 3000 200", "keep 100 20000", "keep 9 300000", "keep 1 20970000"] {
        subject.ask(order);
    }
    left
}

#[track_caller]
fn assert_complete(snapshot: &Value, allocator: &str) {
    assert_eq!(snapshot["malloc"]["allocator"], allocator);
    assert_eq!((&snapshot["malloc"]["complete"], &*notes(snapshot)), (&json!(true), "[]"), "{allocator}");
}

pub fn core_of(subject: &Subject, folder: &Path) -> String {
    output_of(Command::new("gcore").arg("-o").arg(folder.join("core")).arg(subject.arg()));
    folder.join(format!("core.{}", subject.pid())).to_str().unwrap().into()
}

#[test]
fn each_allocator_agrees_with_its_own_statistics_live_and_in_a_core() {
    for Setup { mut command, allocator, block_size } in every_allocator() {
        let (mut subject, folder) = (Subject::ready(&mut command), tempdir().unwrap());
        // With its threads running, the C library has made its own blocks.
        subject.ask("thread keep 1 8");
        let before = blocks_of(&summary(&subject), block_size);
        let left = fill(&mut subject);
        let live = summary(&subject);
        assert_complete(&live, allocator);
        assert_accounted(&live);
        assert_eq!(blocks_of(&live, block_size) - before, left, "{allocator}");
        assert_eq!(category(&live, "thread stacks")["regions"], 4, "{allocator}");

        let dead = run(["native", "summary", &core_of(&subject, folder.path()), "--json"]).json();
        assert_complete(&dead, allocator);
        assert_eq!(dead["malloc"]["sizes"], live["malloc"]["sizes"], "{allocator}");
        let own = subject.ask("in-use").parse().unwrap();
        assert_within(2, number(&live["malloc"]["inUse"]), own, allocator);
        for snapshot in [&live, &dead] {
            assert_within(2, number(&category(snapshot, "malloc in use")["committed"]), own, allocator);
        }
        assert_within(2, number(&category(&live, "malloc in use")["resident"]), own, allocator);
    }
}

#[test]
fn each_allocator_shows_freed_blocks_that_stay_resident() {
    for Setup { mut command, allocator, block_size } in every_allocator() {
        let mut subject = Subject::ready(&mut command);
        subject.ask("keep 30000 1000");
        let before = number(&summary(&subject)["malloc"]["free"]);
        // Every page keeps a block, so none can be given back.
        subject.ask("thin 2");
        assert_within(2, number(&summary(&subject)["malloc"]["free"]) - before, 15_000 * block_size, allocator);
    }
}

#[test]
fn each_allocator_is_counted_while_a_thread_allocates() {
    for Setup { mut command, allocator, block_size } in every_allocator() {
        let mut subject = Subject::ready(&mut command);
        for order in ["keep 30000 1000", "churn"] {
            subject.ask(order);
        }
        let mut server = Server::attached(subject.pid());
        for _ in 0..rounds(3, 100) {
            assert_within(2, number(&snapshot(&mut server)["malloc"]["inUse"]), 30_000 * block_size, allocator);
        }
    }
}

#[test]
fn an_unknown_version_is_refused_by_name_and_its_memory_has_a_row() {
    let folder = tempdir().unwrap();
    let library = folder.path().join(JEMALLOC);
    let mut bytes = fs::read(Path::new("/usr/lib/x86_64-linux-gnu").join(JEMALLOC)).unwrap();
    let at = bytes.windows(9).position(|text| text == b"5.3.0-0-g").unwrap();
    bytes[at..at + 5].copy_from_slice(b"7.1.4");
    fs::write(&library, bytes).unwrap();
    let mut subject = Subject::ready(&mut preloaded("jemalloc", library.to_str().unwrap()).command);
    subject.ask("keep 20000 1000");
    let live = summary(&subject);
    assert_eq!(live["malloc"], json!({ "allocator": "jemalloc", "complete": false, "inUse": null, "free": null }));
    assert!(notes(&live).contains("this is jemalloc 7.1.4"), "{}", notes(&live));
    let sizes = ["unaccounted", "unaccountedCommitted", "unaccountedReserved"].map(|name| number(&live[name]));
    assert!(sizes[0] > 20_000_000 && sizes.is_sorted(), "{sizes:?}");

    let core = core_of(&subject, folder.path());
    assert!(number(&run(["native", "summary", &core, "--json"]).json()["unaccountedCommitted"]) > 20_000_000);
    let text = run(["native", "summary", &core]).ok();
    assert!(text.lines().any(|line| line.starts_with("unaccounted") && line.contains("MiB")), "{text}");
}

#[test]
fn a_main_arena_that_is_not_contiguous_is_walked_whole() {
    // With huge pages, one secondary heap in eight is aligned as an ordinary one is.
    let huge = std::iter::repeat_n(("glibc.malloc.hugetlb=2", "keep 0 0"), rounds(3, 40));
    for (tunables, order) in huge.chain([("", "block-break"), ("", "sbrk 10000")]) {
        let (mut subject, folder) =
            (Subject::ready(glibc().command.env("GLIBC_TUNABLES", tunables)), tempdir().unwrap());
        subject.ask("keep 500 100");
        assert_eq!(subject.ask(order), "done");
        subject.ask("thin 1");
        let left = fill(&mut subject);
        let live = summary(&subject);
        assert_accounted(&live);
        for snapshot in [&live, &run(["native", "summary", &core_of(&subject, folder.path()), "--json"]).json()] {
            assert_complete(snapshot, "glibc");
            assert_eq!(blocks_of(snapshot, 1008), left, "{tunables} {order}");
            assert_within(1, number(&snapshot["malloc"]["inUse"]), subject.ask("in-use").parse().unwrap(), order);
        }
    }
}

#[test]
fn both_copies_of_libc_are_walked() {
    let mut subject = Subject::ready(&mut glibc().command);
    for order in ["keep 9000 1000", "keep 2 500000", "second-libc", "keep 7000 1000", "keep 3 500000"] {
        assert_eq!(subject.ask(order), "done");
    }
    let snapshot = summary(&subject);
    assert_complete(&snapshot, "glibc");
    assert_accounted(&snapshot);
    assert_eq!((blocks_of(&snapshot, 1008), number(&snapshot["malloc"]["mapped"])), (16_000, 5 * 503_808));
}

#[test]
fn redis_under_jemalloc_agrees_with_its_own_statistics() {
    let folder = tempdir().unwrap();
    let socket = folder.path().join("socket");
    // This is the server, whose name chooses what it does. The package of that name would start a service.
    let mut command = Command::new("redis-check-rdb");
    command.arg0("redis-server").args(["--port", "0", "--save", "", "--enable-debug-command", "yes", "--unixsocket"]);
    let mut redis = Subject::spawn(command.arg(&socket).current_dir(&folder));
    while UnixStream::connect(&socket).is_err() {
        redis.line();
    }
    let ask = |words: &[&str]| output_of(Command::new("redis-cli").arg("-s").arg(&socket).args(words));
    ask(&["debug", "populate", "200000", "small", "100"]);
    ask(&["debug", "populate", "10000", "large", "4000"]);
    ask(&["eval", "for i = 0, 9999, 3 do redis.call('del', 'large:' .. i) end", "0"]);
    let snapshot = summary(&redis);
    assert_complete(&snapshot, "jemalloc");
    assert_accounted(&snapshot);
    let statistics = ask(&["memory", "malloc-stats"]);
    let own = statistics.lines().find_map(|line| line.strip_prefix("Allocated: ")?.split(',').next()?.parse().ok());
    assert_within(2, number(&snapshot["malloc"]["inUse"]), own.unwrap(), "in use");
}
