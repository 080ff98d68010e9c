//! Native memory by owner, against each program's own books.

use tospace_testkit::services::{Leak, Program, Service};
use tospace_testkit::{java, ocaml, repo, runtime, tempdir};

use crate::*;

fn owners(target: &str) -> Value {
    let answer = run(["native", "owners", target, "--json"]).json();
    assert_eq!(answer["complete"], true, "{}", answer["gaps"]);
    answer
}

fn live_and_dumped(subject: &Subject, mut check: impl FnMut(&str)) {
    let folder = tempdir().unwrap();
    let core = folder.path().join("core").display().to_string();
    run(["dump", &subject.arg(), &core]).ok();
    [subject.arg(), core].iter().for_each(|target| check(target));
}

/// The count and the bytes of the rows that have these members.
fn sum(answer: &Value, members: Value) -> [i64; 2] {
    let fits = |row: &&Value| members.as_object().unwrap().iter().all(|(name, value)| row[name] == *value);
    ["count", "bytes"].map(|name| items(&answer["owners"]).iter().filter(fits).map(|row| number(&row[name])).sum())
}

fn natives(version: u32, collector: &str, orders: &[&str]) -> Subject {
    // No collection comes unasked.
    let flags = [&format!("-XX:+Use{collector}GC"), "-Xms256m", "-Xmx256m", "--sun-misc-unsafe-memory-access=allow"];
    let mut subject = Subject::ready(&mut java(version, &flags[..if version < 24 { 3 } else { 4 }], "Natives"));
    orders.iter().for_each(|order| assert_eq!(subject.ask(order), "ok"));
    subject
}

/// By zconf.h: a deflater takes 256 KiB and a few more, and an inflater 32 KiB and about 7.
const DEFLATER: i64 = 262 << 10;
const INFLATER: i64 = 39 << 10;

#[test]
fn the_jdks_buffers_and_streams_have_their_holders() {
    for (version, collector) in [(8, "Parallel"), (11, "G1"), (17, "Serial"), (21, "Shenandoah"), (25, "G1"), (25, "Z")]
    {
        let folder = tempdir().unwrap();
        let map = format!("map {} 7000000", folder.path().join("file").display());
        let orders =
            ["pages 190 100000", "views 5 4000", "streams 20 5000", "tables 30 50000", &map, "gc", "garbage 3 1000"];
        let mut subject = natives(version, collector, &orders);
        let [bytes, count] = numbers(&subject.ask("books"));
        live_and_dumped(&subject, |target| {
            let (found, jvm) = (owners(target), format!("{version} {collector}"));
            let held_by = |holder: &str| sum(&found, json!({ "holder": holder, "likely": false }));
            assert_eq!(held_by("Natives$Cache.pages"), [190, 19_000_000], "{jvm}: {found:#}");
            assert_eq!(sum(&found, json!({ "holder": "Natives.VIEWS" })), [5, 20_000], "{jvm}");
            assert_eq!(
                sum(&found, json!({ "holder": "Natives.mapped", "kind": "mapped file" })),
                [1, 7_000_000],
                "{jvm}"
            );
            for (holder, each) in [("Natives$Stream.deflater", DEFLATER), ("Natives$Stream.inflater", INFLATER)] {
                assert_eq!(held_by(holder)[0], 20, "{jvm}: {found:#}");
                assert_within(2, held_by(holder)[1], 20 * each, holder);
            }
            let tables = sum(&found, json!({ "type": "Natives$Table", "holder": "Natives.TABLES", "likely": true }));
            assert_eq!(tables[0], 30, "{jvm}: {found:#}");
            assert_within(1, tables[1], 1_500_000, "tables");
            // A concurrent collector's garbage cannot be read.
            if !["Z", "Shenandoah"].contains(&collector) {
                let buffers = json!({ "type": "java.nio.DirectByteBuffer", "kind": "direct buffer" });
                assert_eq!(sum(&found, buffers), [count, bytes], "{jvm}: {found:#}");
                assert_eq!(sum(&found, json!({ "kind": "direct buffer", "reachable": false })), [3, 3000], "{jvm}");
                let census = run(["native", "summary", target, "--json"]).json();
                assert_eq!(
                    category(&census, "direct memory")["malloc"],
                    json!({ "bytes": bytes, "count": count }),
                    "{jvm}"
                );
            }
        });
    }
}

#[test]
fn direct_memory_is_a_category_under_the_concurrent_collectors_too() {
    for (version, collector) in [(25, "Z"), (21, "Shenandoah")] {
        let mut subject = natives(version, collector, &["pages 19 100000", "gc"]);
        let [bytes, count] = numbers(&subject.ask("books"));
        // A counter that moves while it is read is left out of that census.
        let has_it = |it: &Value| !notes(it).contains("direct memory");
        let census =
            tospace_testkit::eventually("a census between collections", || Some(summary(&subject)).filter(has_it));
        assert_eq!(category(&census, "direct memory")["malloc"], json!({ "bytes": bytes, "count": count }));
    }
}

#[test]
fn retained_leaks_and_the_page_have_off_heap_bytes() {
    let (subject, folder) = (natives(25, "G1", &["pages 300 100000", "streams 100 5000", "gc"]), tempdir().unwrap());
    let retained =
        |root| run(["retained", &subject.arg(), "--root", root, "--json"]).json()["objects"][0]["offHeap"].take();
    assert_within(2, number(&retained("Natives.OPEN")), 100 * (DEFLATER + INFLATER), "streams");
    assert_eq!([retained("Natives.CACHE"), retained("Natives.ENDED")], [json!(30_000_000), Value::Null]);
    let leaks = run(["leaks", &subject.arg(), "--json"]).json();
    let [first, second] = [0, 1].map(|index| &leaks["suspects"][index]);
    assert_eq!((&first["holder"], &first["offHeap"]), (&json!("Natives$Cache.pages"), &json!(30_000_000)), "{leaks:#}");
    assert_eq!(second["holder"], "Natives$Stream.deflater");
    let text = run(["retained", &subject.arg()]).ok();
    assert!(text.contains("OFF HEAP") && text.contains("28.6 MiB"), "{text}");
    let page = folder.path().join("page.html");
    run(["report", &subject.arg(), page.to_str().unwrap()]).ok();
    assert!(
        fs::read_to_string(page).unwrap().contains(r#""holder":"Natives$Cache.pages","count":300,"bytes":30000000"#)
    );
}

#[test]
fn nettys_buffers_and_chunks_equal_its_own_books() {
    // With the property, Netty takes its chunks from `Unsafe`, and they have no cleaners.
    for (version, flag) in
        [(25, "-Dio.netty.tryReflectionSetAccessible=false"), (11, "-Dio.netty.tryReflectionSetAccessible=true")]
    {
        let mut netty =
            Service::start(Program::Netty, version, &["-Xmx128m", "-Dio.netty.leakDetection.level=simple", flag]);
        netty.plant(Leak::BUFFERS, 5000);
        netty.collect();
        let [taken, chunks] = numbers(&netty.books());
        live_and_dumped(&netty.subject, |target| {
            let found = owners(target);
            let leak = json!({ "holder": Leak::BUFFERS.holder, "type": Leak::BUFFERS.item, "likely": false });
            assert_eq!((sum(&found, leak), &found["owners"][0]["bytes"]), ([5000, taken], &json!(taken)), "{found:#}");
            let pooled: i64 =
                ["pool", "pooled buffer"].map(|kind| sum(&found, json!({ "kind": kind }))[1]).iter().sum();
            assert_eq!(pooled, chunks, "{found:#}");
            let suspect = run(["leaks", target, "--json"]).json()["suspects"][0].take();
            assert_eq!((&suspect["holder"], &suspect["offHeap"]), (&json!(Leak::BUFFERS.holder), &json!(taken)));
        });
    }
}

#[test]
fn nettys_buffers_that_were_dropped_unreleased_are_a_suspect() {
    let mut netty = Service::start(Program::Netty, 21, &["-Xmx128m", "-Dio.netty.leakDetection.level=disabled"]);
    netty.plant(Leak { name: "dropped", ..Leak::BUFFERS }, 5000);
    netty.collect();
    let suspect = run(["leaks", &netty.arg(), "--json"]).json()["suspects"][0].take();
    assert!(suspect["summary"].as_str().unwrap().contains("without being released"), "{suspect:#}");
    assert_within(2, number(&suspect["offHeap"]), 5000 * 4096, "dropped buffers");
}

#[test]
fn bigarrays_have_their_holders() {
    for version in ocaml::VERSIONS {
        let folder = tempdir().unwrap();
        let program = ocaml::build(version, &["arrays.ml"], &["unix.cmxa"]);
        let mut subject = Subject::spawn(Command::new(program).arg(folder.path().join("file")));
        let [images, mapped] = numbers(&subject.line());
        live_and_dumped(&subject, |target| {
            let found = owners(target);
            let [header, all] = [0, 1].map(|index| &found["owners"][index]);
            assert_within(1, number(&header["bytes"]), 3_000_000, version);
            assert_eq!(number(&header["bytes"]) - number(&header["unused"]), 16);
            assert_eq!((&all["count"], &all["bytes"]), (&json!(40), &json!(images)), "{found:#}");
            assert!(all["holder"].as_str().unwrap().contains("Arrays"), "{found:#}");
            assert_eq!(sum(&found, json!({ "kind": "mapped file" })), [1, mapped]);
        });
    }
}

#[test]
fn nodes_buffers_equal_its_own_count() {
    for build in ["20", "22", "24", "26"] {
        let mut node = Command::new(runtime(&format!("node-{build}")).join("bin/node"));
        let mut subject =
            Subject::spawn(node.arg("--expose-gc").arg(repo("test-vms/node/uploads.cjs")).env_remove("NODE_OPTIONS"));
        let [uploads, all] = numbers(&subject.line());
        live_and_dumped(&subject, |target| {
            let found = owners(target);
            assert_eq!(sum(&found, json!({ "holder": "Upload.body" })), [300, uploads], "{found:#}");
            assert_within(1, sum(&found, json!({ "kind": "array buffer" }))[1], all, build);
        });
    }
}
