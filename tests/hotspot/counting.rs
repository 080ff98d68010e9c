//! Histograms against the JVM's own, on still heaps and on busy ones.

mod heap_dumps;

use std::collections::BTreeMap;

use nix::sys::signal::Signal;
use tospace_testkit::*;

use crate::jvm::{Gc, Jvm, matrix};

/// `[[J` as `long[][]`, and a hidden class by its base name.
fn source_name(name: &str) -> String {
    let element = name.trim_start_matches('[');
    let primitives = ["Zboolean", "Bbyte", "Cchar", "Sshort", "Iint", "Jlong", "Ffloat", "Ddouble"];
    let spelled = match element.strip_suffix(';') {
        _ if element == name => name,
        Some(class) => &class[1..],
        None => &primitives.iter().find(|it| it.starts_with(element)).unwrap()[1..],
    };
    spelled.split('/').next().unwrap().to_owned() + &"[]".repeat(name.len() - element.len())
}

pub fn jcmd_histogram(jvm: &Jvm) -> BTreeMap<String, (u64, u64)> {
    let mut jcmd = jdk_tool(jvm.jdk, "jcmd");
    let text =
        output_of(jcmd.args(["-J-Xint", "-J-XX:+UseSerialGC", &jvm.subject.arg(), "GC.class_histogram", "-all"]));
    let mut rows = BTreeMap::<_, (u64, u64)>::new();
    for words in text.lines().map(|line| Vec::from_iter(line.split_whitespace())).filter(|words| words.len() >= 4) {
        if let (true, Ok(count), Ok(bytes)) =
            (words[0].ends_with(':'), words[1].parse::<u64>(), words[2].parse::<u64>())
        {
            let row = rows.entry(source_name(words[3])).or_default();
            *row = (row.0 + count, row.1 + bytes);
        }
    }
    rows
}

/// The JVM's own compilers and its attach listener allocate now and then, so the two are compared until `jcmd` has
/// given the same answer before and after.
pub fn assert_same_as_jcmd(jvm: &mut Jvm) -> BTreeMap<String, (u64, u64)> {
    let mut before = jcmd_histogram(jvm);
    let (mut ours, mut theirs) = eventually("a still heap", || {
        let (ours, after) = (jvm.histogram(), jcmd_histogram(jvm));
        (std::mem::replace(&mut before, after.clone()) == after).then_some((ours, after))
    });
    theirs.retain(|name, _| !name.starts_with("jdk.internal.vm.Filler"));
    if jvm.jdk <= 17 && jvm.gc != Gc::Shenandoah {
        // To count, the JVM pads the unused end of each thread's buffer with an array.
        let (ours, theirs) = (ours.remove("int[]").unwrap(), theirs.remove("int[]").unwrap());
        assert!(ours.0 <= theirs.0 && theirs.0 < ours.0 + 20, "{ours:?} {theirs:?}");
        assert!(jvm.call("heap.histogram")["notes"][0].as_str().unwrap().contains("int[]"));
    }
    let differing: Vec<_> = theirs.iter().filter(|(name, row)| ours.get(*name) != Some(row)).take(20).collect();
    assert_eq!((differing, ours.len()), (Vec::new(), theirs.len()));
    ours
}

matrix!(the_compiler_is_counted_as_jcmd_counts_it from 8);
fn the_compiler_is_counted_as_jcmd_counts_it(jdk: u32, gc: Gc) {
    let compact = if gc == Gc::Serial { "-XX:-UseCompactObjectHeaders" } else { "-XX:+UseCompactObjectHeaders" };
    let flags = ["-Xint", "-Xmn4m", "-XX:+ExplicitGCInvokesConcurrent", "-XX:MaxTenuringThreshold=1", compact];
    let mut jvm = Jvm::start(jdk, gc, &flags);
    jvm.tell("call Extras.compile, crates 2, young 2, drop 2, full, young 1, restock");
    assert!(assert_same_as_jcmd(&mut jvm).len() > 500);
    jvm.assert_sound();
}

matrix!(virtual_threads_hold_objects_in_their_stack_chunks: g1_21 21 G1, serial_25 25 Serial, parallel_25 25 Parallel);
fn virtual_threads_hold_objects_in_their_stack_chunks(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, &[]);
    jvm.tell("call Extras.park 200");
    for order in ["sell 1", "young 1", "full"] {
        jvm.tell(order);
        if order == "young 1" {
            assert!(assert_same_as_jcmd(&mut jvm)["jdk.internal.vm.StackChunk"].0 >= 200);
        }
        jvm.assert_sound();
        let receipt =
            jvm.server.call("heap.find", json!({ "type": "Shop$Receipt", "limit": 1 }))["addresses"][0].clone();
        let referrers = jvm.server.call("heap.referrers", json!({ "address": receipt }));
        let is_chunk = |link: &Value| link["type"] == "jdk.internal.vm.StackChunk";
        assert!(items(&referrers["referrers"]).iter().any(is_chunk), "after {order}: {referrers}");
    }
}

matrix!(a_jvm_that_allocates_flat_out_is_counted_exactly, serial_8 8 Serial, g1_8 8 G1, parallel_11 11 Parallel);
fn a_jvm_that_allocates_flat_out_is_counted_exactly(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, &["-Xmn3m"]);
    jvm.tell("parcels 5000, young 1, churn 2");
    for round in 0..rounds(8, 200) {
        let histogram = jvm.histogram();
        assert_eq!((histogram["Shop$Order"].0, histogram["Shop$Parcel"].0), (1000, 5000), "round {round}");
    }
    // A thread that a signal has stopped cannot run to a safe point, as in a core. Only complete answers count as rounds.
    let (mut left, mut attempts) = (rounds(2, 100), 0..rounds(100, 2000));
    while left > 0 {
        assert!(attempts.next().is_some(), "too few stops gave a complete answer");
        jvm.subject.signal(Signal::SIGSTOP);
        eventually("the stop", || is_suspended(jvm.subject.pid()).then_some(()));
        jvm.call("target.pause");
        let (phase, found) =
            (jvm.call("heap.state")["phase"].take(), jvm.server.call("heap.find", json!({ "type": "Shop$Order" })));
        if found["complete"] == true || phase == "mutating" {
            // The orders left eden long ago, so an allocation in progress hides none of them.
            assert_eq!(items(&found["addresses"]).len(), 1000, "{phase}: {}", found["gaps"]);
        }
        left -= usize::from(found["complete"] == true);
        assert_eq!(jvm.call("heap.verify")["findings"], json!([]));
        jvm.call("target.resume");
        jvm.subject.signal(Signal::SIGCONT);
        jvm.tell("sell 1");
    }
}
