//! What tracking adds to malloc, beside heaptrack and NMT, and the census beside jcmd.

use std::path::Path;
use std::process::Command;

use tospace_testkit::bench::{alone, at_most, beside, median, peak_memory, wall};
use tospace_testkit::{Server, Subject, cc, java, jdk_tool, json, tempdir, tospace};

/// Two runs differ by more than this, so a smaller cost cannot be told from it.
const RESOLUTION: f64 = 1e-9;

pub fn run() {
    malloc_pairs();
    java_pairs();
    census();
    allocators();
}

/// Seconds for one malloc and free, by the subject's own clock. The first round makes its stacks known.
fn pair(subject: &mut Subject, count: usize) -> f64 {
    let mut round = || subject.ask(&format!("pairs {count}")).parse::<f64>().unwrap();
    round();
    median(7, round)
}

fn tracked(subject: &mut Subject, mode: &str, count: usize) -> f64 {
    let mut server = Server::attached(subject.pid());
    server.call("native.track", json!({ "mode": mode }));
    let time = pair(subject, count);
    assert_eq!(server.call("native.snapshot", json!({ "detail": false }))["lostRecords"], 0);
    server.call("native.track", json!({ "mode": "off" }));
    time
}

fn malloc_pairs() {
    const COUNT: usize = 2_000_000;
    let (books, folder) = (cc("test-vms/native/books.c", &[]), tempdir().unwrap());
    let start = || Subject::ready(&mut Command::new(&books));
    let plain = pair(&mut start(), COUNT);
    let mut rival = Subject::ready(Command::new("heaptrack").arg("--raw").arg(&books).current_dir(&folder));
    let theirs = pair(&mut rival, COUNT / 2) - plain;
    rival.finish();
    for (mode, goal) in [("exact", 3.0), ("sampled", 10.0)] {
        let ours = (tracked(&mut start(), mode, COUNT) - plain).max(RESOLUTION);
        beside(&format!("Added to a malloc and free, 14 frames, {mode}"), ours, "`heaptrack --raw`", theirs, goal);
    }

    let peak = |pairs: usize| {
        let script = format!("echo pairs {pairs} | exec \"$0\" native track --exact -- \"$1\"");
        peak_memory(Command::new("sh").args(["-c", &script]).arg(tospace_testkit::binary()).arg(&books))
    };
    at_most(
        "Growth of tospace from 1M to 30M exact pairs",
        (peak(30_000_000) - peak(1_000_000)).max(0.0) / 1e6,
        2.0,
        "MB",
    );
}

fn java_pairs() {
    const COUNT: usize = 2_000_000;
    for version in [17, 25] {
        let start = |flags: &[&str]| Subject::ready(java(version, flags, "Zip").stderr(std::process::Stdio::null()));
        let mut subject = start(&[]);
        let plain = pair(&mut subject, COUNT);
        let ours = tracked(&mut subject, "exact", COUNT) - plain;
        let theirs = pair(&mut start(&["-XX:NativeMemoryTracking=detail"]), COUNT) - plain;
        beside(&format!("Added to `Unsafe` allocate and free, exact, JDK {version}"), ours, "NMT detail", theirs, 1.0);
    }
}

fn census() {
    let mut subject = Subject::ready(&mut Command::new(cc("test-vms/native/books.c", &[])));
    subject.ask("leak 1000000 100");
    let jvm = Subject::ready(&mut java(25, &["-XX:NativeMemoryTracking=summary"], "Zip"));
    let theirs = wall(5, jdk_tool(25, "jcmd").args([&jvm.arg(), "VM.native_memory", "summary"]));
    for (work, subject) in [("Census of 1M malloc blocks", &subject), ("Census of a JVM", &jvm)] {
        let ours = wall(9, &mut tospace(["native", "summary", &subject.arg()]));
        beside(work, ours, "`jcmd VM.native_memory summary`", theirs, 1.0);
    }
}

/// Each may take twice as long as glibc's. In the second round a third of the blocks have been freed.
fn allocators() {
    const SOURCE: &str = "test-vms/native/heaps.c";
    let times = |program: &Path, preload: &str| {
        let mut subject = Subject::ready(Command::new(program).env("LD_PRELOAD", preload));
        [&["keep 1000000 100"][..], &["keep 500000 100", "thin 3"]].map(|orders| {
            for order in orders {
                subject.ask(order);
            }
            wall(9, &mut tospace(["native", "summary", &subject.arg()]))
        })
    };
    let (program, with_musl) = (cc(SOURCE, &[]), cc(SOURCE, &["-specs=/usr/lib/x86_64-linux-musl/musl-gcc.specs"]));
    let glibc = times(&program, "");
    for (name, ours) in [
        ("jemalloc", times(&program, "libjemalloc.so.2")),
        ("mimalloc", times(&program, "libmimalloc.so.2")),
        ("tcmalloc", times(&program, "libtcmalloc_minimal.so.4")),
        ("musl", times(&with_musl, "")),
    ] {
        for (index, state) in ["", " among 500,000 freed"].into_iter().enumerate() {
            beside(&format!("Census of 1M blocks{state}, {name}"), ours[index], "under glibc", glibc[index], 0.5);
        }
    }
    let mut subject = Subject::ready(&mut Command::new(&program));
    subject.ask("keep 1000000 100");
    let time = wall(5, &mut tospace(["native", "summary", "--unreachable", &subject.arg()]));
    alone("Census of 1M blocks with `--unreachable`", time);
}
