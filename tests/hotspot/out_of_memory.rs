//! The cores that `-XX:+CrashOnOutOfMemoryError` leaves, against the JVM's own crash report.

use tospace_testkit::services::{Leak, OutOfMemory};
use tospace_testkit::*;

use crate::hprof::Hprof;
use crate::jvm::stripped_jvm;
use crate::services::{assert_sound, count_of};

fn open(crashed: &OutOfMemory) -> Server {
    let mut server = Server::start();
    server.call("target.openCore", json!({ "path": crashed.core }));
    server
}

/// The failing thread's id, and the methods of its frames from the innermost, as the crash report has them.
fn failing_thread(report: &str) -> (u64, Vec<String>) {
    let current = report.lines().find(|line| line.starts_with("Current thread")).unwrap();
    let id = current.split("id=").nth(1).unwrap().split(',').next().unwrap().parse().unwrap();
    let frames =
        report.lines().skip_while(|line| !line.starts_with("Java frames:")).take_while(|line| !line.is_empty());
    let frames = frames.filter(|line| line.starts_with("j ") || line.starts_with("J "));
    let methods = frames.filter_map(|line| Some(line.split('(').next()?.rsplit(' ').next()?.to_owned()));
    // The name of a hidden class is spelled in several ways.
    (id, methods.filter(|method| !method.contains("0x")).collect())
}

/// The report lists no inlined methods, so ours may be more.
#[track_caller]
fn assert_in_order(theirs: &[String], ours: &[String]) {
    let mut rest = ours.iter();
    assert!(!theirs.is_empty() && theirs.iter().all(|method| rest.any(|it| it == method)), "{theirs:#?} {ours:#?}");
}

fn check(leak: Leak, jdk: u32, flags: &[&str]) -> OutOfMemory {
    let case = format!("{} on JDK {jdk} with {flags:?}", leak.name);
    let crashed = OutOfMemory::after(leak, jdk, flags, |service| {
        if leak != Leak::RECORDS {
            service.load(2, 5);
        }
    });
    let mut server = open(&crashed);
    // A few items may be on their way to the holder.
    let leaked = (count_of(&server.call("heap.histogram", json!({})), leak.item) - 3) * 4000;
    assert!(leaked > 16 << 20, "{case}: most of the heap of 32 MB is the leak, not {leaked} bytes");
    assert_sound(&mut server);

    let retained = run(["retained", "--json", crashed.arg()]).json();
    assert_eq!(retained["complete"], true, "{case}");
    let owners = Vec::from_iter(items(&retained["objects"]).iter().filter(|it| it["retained"].as_u64() > Some(leaked)));
    let roots = server.call("heap.roots", json!({}));
    let is_holder =
        |root: &&Value| root["conservative"] == false && root["name"].as_str().unwrap().contains(leak.holder);
    let is_held = |owner: &&Value| {
        items(&roots["roots"]).iter().filter(is_holder).any(|root| root["address"] == owner["address"])
    };
    // A frame may hold a part of the collection, such as its table. Then that part is the owner, by a path through the field.
    let (largest, field) = (&retained["objects"][0], leak.holder.rsplit('.').next().unwrap());
    assert!(owners.iter().any(is_held) || largest["why"].to_string().contains(field), "{case}: {retained:#}");
    assert_eq!(largest["why"]["root"]["conservative"], false, "{case}: {retained:#}");
    // H2's tree is copied on write, so no one object dominates the pages that two versions share.
    assert!(leak == Leak::ROWS || !owners.is_empty(), "{case}: {retained:#}");
    let leaks = server.call("heap.leaks", json!({}));
    let first = &leaks["suspects"][0];
    assert!(leaks["complete"] == true && first["summary"].as_str().unwrap().contains(leak.holder), "{case}: {leaks:#}");
    // The last inner page of H2's tree, with up to a fifth of the rows, may be in two versions and so apart from the rest.
    let least = if leak == Leak::ROWS { leaked / 2 } else { leaked * 9 / 10 };
    assert!(first["retained"].as_u64() > Some(least), "{case}: {leaked} bytes leaked: {first:#}");

    if leak == Leak::CACHE {
        let text = run(["retained", crashed.arg()]).ok();
        let largest = Vec::from_iter(text.lines().take(5)).concat();
        assert!(largest.contains("shop.Catalog") && largest.contains("CACHE"), "{case}: {text}");
    }

    let (thread, methods) = failing_thread(&crashed.report);
    let backtrace = server.call("target.backtrace", json!({ "thread": thread }));
    let function = |frame: &Value| Some(frame["function"].as_str()?.to_owned());
    let functions = Vec::from_iter(items(&backtrace["frames"]).iter().filter_map(function));
    let hprof = Hprof::dumped(&mut server);
    if crashed.report.contains("Java frames:") {
        assert_in_order(&methods, &functions);
        let has_methods = |frames: &&Vec<String>| methods.iter().all(|method| frames.contains(method));
        let trace = hprof.traces.values().find(has_methods);
        assert_in_order(&methods, trace.unwrap_or_else(|| panic!("{case}: {methods:#?}")));
    } else {
        // A compiler that resolves a string may be the first to find the heap full.
        assert!(functions.iter().any(|it| it.starts_with("report_java_out_of_memory")), "{case}: {functions:#?}");
    }
    if leak == Leak::RECORDS {
        assert!(hprof.frames_holding(address(&owners[0]["address"])).contains(&leak.holder), "{case}");
    }
    crashed
}

/// CI takes one JDK and collector for each program, and between them every JDK and collector.
fn on_every_jdk_and_collector(leak: Leak, first: usize) {
    let all = [17, 21, 25].into_iter().flat_map(|jdk| ["Serial", "Parallel", "G1"].map(|gc| (jdk, gc)));
    for (jdk, gc) in all.cycle().skip(first).take(rounds(1, 9)) {
        check(leak, jdk, &[&format!("-XX:+Use{gc}GC")]);
    }
}

#[test]
fn tomcat() {
    on_every_jdk_and_collector(Leak::CACHE, 5);
}

#[test]
fn tomcat_on_jdk_11() {
    check(Leak::CACHE, 11, &["-XX:+UseG1GC"]);
}

#[test]
fn tomcat_under_zgc() {
    check(Leak::CACHE, 25, &["-XX:+UseZGC"]);
}

#[test]
fn a_loop_under_shenandoah() {
    check(Leak::RECORDS, 21, &["-XX:+UseShenandoahGC"]);
}

#[test]
fn h2() {
    on_every_jdk_and_collector(Leak::ROWS, 1);
}

#[test]
fn netty() {
    on_every_jdk_and_collector(Leak::MESSAGES, 3);
}

#[test]
fn a_loop() {
    on_every_jdk_and_collector(Leak::RECORDS, 6);
}

#[test]
fn a_loop_that_is_compiled_keeps_its_list_in_a_register_or_a_slot() {
    let early = [
        "-Xbatch",
        "-XX:CompileThresholdScaling=0.02",
        "-XX:CompileCommand=quiet",
        "-XX:CompileCommand=compileonly,BatchService*::*",
    ];
    for (jdk, level, compiler) in [(21, 1, "c1"), (17, 4, "c2"), (25, 4, "c2")].into_iter().take(rounds(2, 3)) {
        let crashed = check(
            Leak::RECORDS,
            jdk,
            &[&early[..], &["-XX:+UseSerialGC", &format!("-XX:TieredStopAtLevel={level}")]].concat(),
        );
        let frame = format!(" {compiler} BatchService.fill(");
        assert!(
            crashed.report.lines().any(|line| line.starts_with("J ") && line.contains(&frame)),
            "{}",
            crashed.report
        );
    }
}

#[test]
fn with_no_symbol_table_the_whole_heap_is_still_counted() {
    let crashed = OutOfMemory::of(Leak::RECORDS, 21, &["-XX:+UseSerialGC", &stripped_jvm()]);
    let mut server = open(&crashed);
    assert!(count_of(&server.call("heap.histogram", json!({})), Leak::RECORDS.item) * 4000 > 26 << 20);
    let root = server.call("heap.retained", json!({}))["objects"][0]["why"]["root"].take();
    assert!(root["conservative"] == false && root["name"].as_str().unwrap().contains(Leak::RECORDS.holder), "{root}");
}
