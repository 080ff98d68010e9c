use std::process::Command;

use tospace_testkit::{Subject, cc, items, output_of, rounds, run, tempdir, unhex};

use crate::*;

/// The blocks of 1,000 bytes, with their headers.
fn kilobyte_blocks(snapshot: &Value) -> i64 {
    let class = items(&snapshot["malloc"]["sizes"]).iter().find(|class| class["min"] == 1008);
    class.map_or(0, |class| number(&class["count"]))
}

/// Blocks in the main arena, in several heaps of another, and in mappings of their own.
fn fill(subject: &mut Subject) {
    for order in
        ["leak 5000 1000", "leak 3000 40", "leak-in-threads 2 40000", "leak 7 300000", "leak-untouched 3 9000000"]
    {
        subject.ask(order);
    }
}

#[test]
fn malloc_agrees_with_mallinfo_and_all_adds_up_to_rss() {
    // mallinfo takes what is in a thread's cache for used.
    let mut subject = Subject::ready(books().env("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"));
    fill(&mut subject);
    subject.ask("thin 2");
    let [used, free, mapped] = numbers(&subject.ask("mallinfo"));
    let snapshot = summary(&subject);
    assert_accounted(&snapshot);
    assert_eq!(number(&snapshot["rss"]), kernel_figure(subject.pid(), "smaps_rollup", "Rss") * 1024);
    let malloc = &snapshot["malloc"];
    assert_eq!(
        (&malloc["allocator"], &malloc["arenas"], &snapshot["threads"]),
        (&json!("glibc"), &json!(2), &json!(1))
    );
    assert_eq!((number(&malloc["mapped"]), kilobyte_blocks(&snapshot)), (mapped, 42_500));
    // mallinfo counts the arenas' own headers as used.
    assert!((0..4096).contains(&(used - number(&malloc["inUse"]))), "{used}: {malloc}");
    assert!((free - number(&malloc["freeCommitted"])).abs() < 256, "{free}: {malloc}");
    assert_eq!(notes(&snapshot), "[]");
}

#[test]
fn cached_chunks_are_free() {
    let mut subject = Subject::ready(&mut books());
    subject.ask("leak 1 1000");
    let before = summary(&subject)["malloc"].take();
    for order in ["leak 5000 40", "leak 5 1000", "leak 9 500", "thin 0", "leak 1 1000"] {
        subject.ask(order);
    }
    assert_eq!(summary(&subject)["malloc"]["sizes"], before["sizes"]);
}

#[test]
fn a_leak_is_told_from_retention_and_from_untouched_blocks() {
    let mut subject = Subject::ready(&mut books());
    subject.ask("leak 1000 60000");
    let leaked = summary(&subject);
    assert_within(2, number(&category(&leaked, "malloc in use")["resident"]), 60_000_000, "in use");
    subject.ask("thin 50");
    let retained = summary(&subject);
    assert_within(2, number(&retained["malloc"]["free"]), 58_800_000, "free");
    assert_within(2, number(&retained["malloc"]["inUse"]), 1_200_000, "in use");
    assert_eq!(category(&retained, "malloc free")["resident"], retained["malloc"]["free"]);

    let mut idle = Subject::ready(&mut books());
    idle.ask("leak-untouched 1000 60000");
    let (first, second) = (summary(&idle), summary(&idle));
    assert_within(2, number(&category(&first, "malloc in use")["committed"]), 60_000_000, "committed");
    assert_within(10, number(&category(&first, "malloc in use")["resident"]), 1000 * 4096, "resident");
    assert_eq!(first, second, "the census changed the process");
}

#[test]
fn a_static_program_with_no_symbols_is_walked() {
    let mut subject = Subject::ready(&mut Command::new(cc("test-vms/native/books.c", &["-static", "-s", "-DSTATIC"])));
    fill(&mut subject);
    let snapshot = summary(&subject);
    assert_accounted(&snapshot);
    assert_eq!(kilobyte_blocks(&snapshot), 85_000);
}

#[test]
fn a_core_has_the_same_blocks_and_no_resident_sizes() {
    let (mut subject, folder) = (Subject::ready(&mut books()), tempdir().unwrap());
    for order in ["leak 5000 1000", "leak-in-threads 1 100", "leak 7 300000", "thin 3"] {
        subject.ask(order);
    }
    output_of(Command::new("gcore").arg("-o").arg(folder.path().join("core")).arg(subject.arg()));
    let core = folder.path().join(format!("core.{}", subject.pid()));
    let (dead, live) = (run(["native", "summary", core.to_str().unwrap(), "--json"]).json(), summary(&subject));
    for field in ["inUse", "freeCommitted", "sizes"] {
        assert_eq!(dead["malloc"][field], live["malloc"][field], "{field}");
    }
    assert_eq!([&dead["rss"], &dead["unaccounted"], &category(&dead, "thread stacks")["resident"]], [&Value::Null; 3]);
}

#[test]
fn threads_that_allocate_are_neither_stopped_nor_miscounted() {
    let mut subject = Subject::ready(&mut books());
    for order in ["leak-in-threads 1 30000", "churn 2"] {
        subject.ask(order);
    }
    let mut server = Server::attached(subject.pid());
    for _ in 0..20 {
        let snapshot = snapshot(&mut server);
        assert_eq!((number(&snapshot["threads"]), number(&category(&snapshot, "thread stacks")["regions"])), (3, 3));
        assert_within(2, number(&snapshot["malloc"]["inUse"]), 30_000 * 1008 + 300_000, "in use");
    }
    assert_eq!(kernel_figure(subject.pid(), "status", "TracerPid"), 0);
}

#[test]
fn the_map_names_the_region_of_a_block() {
    let mut subject = Subject::ready(&mut books());
    subject.ask("leak 2 500000");
    let block = unhex(&subject.ask("block 1"));
    let text = run(["native", "summary", &subject.arg(), "--detail"]).ok();
    let line = text.lines().find(|line| line.starts_with(&format!("{:#x} ", block - 16))).expect(&text);
    assert!(line.contains("malloc in use") && line.ends_with("mapped chunk"), "{line}");
}

#[test]
fn a_damaged_malloc_still_gives_figures_that_add_up() {
    let mut server = Server::start();
    for seed in 0..rounds(6, 200) {
        let mut subject = Subject::ready(&mut books());
        for order in ["leak 3000 40", "leak 500 640", "leak-in-threads 1 300", "thin 2"] {
            subject.ask(order);
        }
        server.call("target.attach", json!({ "pid": subject.pid() }));
        for step in 0..15 {
            subject.ask(&format!("scribble {}", seed * 100 + step));
            let snapshot = snapshot(&mut server);
            let parts =
                items(&snapshot["categories"]).iter().map(|it| &it["resident"]).chain([&snapshot["unaccounted"]]);
            assert_eq!(parts.map(|part| number(part).abs()).sum::<i64>(), snapshot["rss"], "{seed} {step}");
            assert!(snapshot["malloc"]["inUse"].as_i64() < Some(2 * MIB), "{seed} {step}: {}", snapshot["malloc"]);
        }
        server.call("target.detach", json!({}));
    }
}
