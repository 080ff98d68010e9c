//! ZGC and Shenandoah, which move objects while the program runs, and Epsilon, which never does.

use std::fs::OpenOptions;
use std::os::unix::fs::FileExt;

use tospace_testkit::*;

use crate::counting::{assert_same_as_jcmd, jcmd_histogram};
use crate::jvm::{Gc, Jvm, matrix, word_at};
use crate::services::{assert_sound, count_of};

const GENERATIONAL: &str = "-XX:ShenandoahGCMode=generational";
const COMPACT: &str = "-XX:+UseCompactObjectHeaders";

/// Makes one test of `$check(jdk, gc, flags)` for each concurrent collector.
macro_rules! collectors {
    ($check:ident) => {
        collectors!($check: z_21 21 Z [], z_25 25 Z [COMPACT], shenandoah_17 17 Shenandoah [],
            shenandoah_21 21 Shenandoah ["-XX:-UseCompressedOops"], shenandoah_25 25 Shenandoah [COMPACT],
            generational_25 25 Shenandoah [GENERATIONAL]);
    };
    ($check:ident: $($name:ident $jdk:literal $gc:ident [$($flag:expr),*]),*) => {
        mod $check {
            use super::*;
            $(#[test]
            fn $name() {
                $check($jdk, Gc::$gc, &[$($flag),*]);
            })*
        }
    };
}

/// A JVM that relocates every page or region that has any garbage.
fn eager(jdk: u32, gc: Gc, flags: &[&str]) -> Jvm {
    let eager = ["-Xms64m", "-Xmx64m", "-XX:ZFragmentationLimit=0", "-XX:ZYoungCompactionLimit=0"];
    let shenandoah = ["-XX:ShenandoahGarbageThreshold=0", "-XX:ShenandoahImmediateThreshold=100"];
    Jvm::start(jdk, gc, &[&eager[..], &shenandoah, flags].concat())
}

fn ask(jvm: &mut Jvm, method: &str, params: Value) -> Value {
    jvm.server.call(method, params)
}

/// The elements of `Shop.orders`, as the trace finds them.
fn traced_orders(jvm: &mut Jvm) -> Vec<Value> {
    let array = ask(jvm, "heap.find", json!({ "root": "Shop.orders" }))["addresses"][0].take();
    let read = ask(jvm, "object.read", json!({ "address": array, "count": 1000 }));
    items(&read["fields"]).iter().map(|field| field["value"].clone()).collect()
}

fn field_offset(jvm: &mut Jvm, object: u64, name: &str) -> u64 {
    let read = ask(jvm, "object.read", json!({ "address": hex(object) }));
    items(&read["fields"]).iter().find(|field| field["name"] == name).unwrap()["offset"].as_u64().unwrap()
}

/// Asks a question whose answer depends on addresses, until the JVM's have been the same before and after.
fn with_still_orders<T>(jvm: &mut Jvm, mut question: impl FnMut(&mut Jvm, &[u64]) -> T) -> (Vec<u64>, T) {
    eventually("a heap at rest", || {
        let before = jvm.addresses("orders");
        let answer = question(jvm, &before);
        (jvm.addresses("orders") == before).then_some((before, answer))
    })
}

matrix!(epsilon_is_one_space_in_which_nothing_moves: jdk_17 17 Epsilon, jdk_25 25 Epsilon);
fn epsilon_is_one_space_in_which_nothing_moves(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, &["-Xint"]);
    let mut held = jvm.hold("orders", 1);
    ask(&mut jvm, "watch.add", json!({ "handle": held.handles[3], "field": "quantity" }));
    jvm.subject.send("sell 3");
    assert_eq!(jvm.server.notification("target.stopped")["reason"], "watch");
    jvm.call("target.resume");
    assert_eq!(jvm.subject.line(), "ok");
    jvm.tell("drop 2, parcels 100");
    assert_eq!(jvm.check(&mut held), 500);
    assert_eq!(assert_same_as_jcmd(&mut jvm)["Shop$Order"].0, 1000);
    assert_eq!(items(&jvm.call("heap.state")["spaces"]).len(), 1);
    jvm.assert_sound();
}

collectors!(a_still_heap_is_counted_as_jcmd_counts_it_live_and_in_a_dump);
fn a_still_heap_is_counted_as_jcmd_counts_it_live_and_in_a_dump(jdk: u32, gc: Gc, flags: &[&str]) {
    let mut jvm = eager(jdk, gc, &[flags, &["-Xint"]].concat());
    jvm.tell("call Turnover.descend 50, crates 2, parcels 3000, drop 2");
    jvm.tell(if jdk >= 21 { "call Extras.park 20, full 2" } else { "full 2" });
    let counted = assert_same_as_jcmd(&mut jvm);
    assert_eq!((counted["Shop$Order"].0, counted["Turnover$Local"].0), (500, 99));
    jvm.assert_sound();

    let folder = tempdir().unwrap();
    let core = folder.path().join("core").display().to_string();
    run(["dump", &jvm.subject.arg(), &core]).ok();
    for target in [jvm.subject.arg(), core] {
        let json = |words: &[&str]| -> Value {
            serde_json::from_str(&run([&words[..1], &["--json", &target], &words[1..]].concat()).ok()).unwrap()
        };
        let found = json(&["find", "Shop$Parcel", "--limit", "5000"]);
        assert_eq!((items(&found["addresses"]).len(), &found["complete"]), (3000, &json!(true)));
        assert_eq!(json(&["verify"])["findings"], json!([]));
        assert!(json(&["leaks"])["suspects"][0].to_string().contains("Shop.crates"));
    }

    let threads = jvm.call("target.threads");
    let holder = items(&threads["threads"]).iter().find(|thread| thread["name"] == "holder").unwrap();
    assert_eq!(holder["holds"][0]["type"], "Turnover$Local", "{holder}");
}

collectors!(a_jvm_that_allocates_flat_out_and_unloads_classes_is_counted_exactly);
fn a_jvm_that_allocates_flat_out_and_unloads_classes_is_counted_exactly(jdk: u32, gc: Gc, flags: &[&str]) {
    let mut jvm = eager(jdk, gc, flags);
    jvm.tell("parcels 5000, call Turnover.descend 200, call Turnover.start, churn 1");
    let types = ["Shop$Order", "Shop$Parcel", "Turnover$Local"];
    let theirs = jcmd_histogram(&jvm);
    let expected = types.map(|name| theirs[name]);
    // Gives whether objects were being relocated. The first time, the same is asked of a dump.
    let mut is_dumped = false;
    let mut stop = |unless_idle: bool| {
        jvm.server.call("target.pause", json!({ "betweenCollections": true }));
        let state = jvm.call("heap.state");
        let has_cset = items(&state["spaces"]).iter().any(|space| space["name"] == "cset");
        let has_stamp = !ask(&mut jvm, "ref.get", json!({ "handles": [] }))["stamp"].is_null();
        assert!(has_stamp || !has_cset, "an address from this moment must not pass later");
        let is_relocating = if gc == Gc::Z { has_stamp } else { has_cset };
        if is_relocating || !unless_idle {
            let histogram = jvm.histogram();
            assert_eq!(types.map(|name| histogram[name]), expected);
            jvm.assert_sound();
        }
        if is_relocating && !std::mem::replace(&mut is_dumped, true) {
            let (folder, mut other) = (tempdir().unwrap(), Server::start());
            ask(&mut jvm, "heap.dump", json!({ "path": folder.path().join("core"), "format": "core" }));
            other.call("target.openCore", json!({ "path": folder.path().join("core") }));
            let histogram = other.call("heap.histogram", json!({}));
            assert_eq!(types.map(|name| count_of(&histogram, name)), expected.map(|(count, _)| count));
            assert_sound(&mut other);
        }
        jvm.call("target.resume");
        is_relocating
    };
    for _ in 0..rounds(1, 200) {
        stop(false);
    }
    for _ in 0..rounds(1, 20) {
        eventually("a stop in mid-relocation", || stop(true).then_some(()));
    }
}

collectors!(stale_words_of_a_running_thread_add_no_object: z_21 21 Z [], z_25 25 Z [], shenandoah_25 25 Shenandoah []);
fn stale_words_of_a_running_thread_add_no_object(jdk: u32, gc: Gc, flags: &[&str]) {
    let mut jvm = eager(jdk, gc, flags);
    jvm.tell("call Turnover.descend 200, call Turnover.start, churn 1");
    let expected = jcmd_histogram(&jvm)["Turnover$Local"];
    for nanos in [0, 1000] {
        jvm.tell(&format!("call Turnover.nap {nanos}"));
        for _ in 0..rounds(2, 1500) {
            assert_eq!(jvm.histogram()["Turnover$Local"], expected);
        }
    }
}

collectors!(a_copy_of_a_busy_heap_is_of_one_moment: z_25 25 Z [], shenandoah_21 21 Shenandoah []);
fn a_copy_of_a_busy_heap_is_of_one_moment(jdk: u32, gc: Gc, flags: &[&str]) {
    // A heap that starts small has ZGC map more of its memory file as it goes.
    let mut jvm = eager(jdk, gc, &[flags, &["-Xms8m"]].concat());
    jvm.tell("parcels 5000, call Turnover.start, churn 1");
    for _ in 0..rounds(2, 40) {
        jvm.call("target.snapshot");
        jvm.tell("full 2");
        let histogram = jvm.histogram();
        assert_eq!((histogram["Shop$Order"].0, histogram["Shop$Parcel"].0), (1000, 5000));
        jvm.assert_sound();
        jvm.call("target.releaseSnapshot");
    }
}

collectors!(handles_stay_right_while_the_program_runs);
collectors!(handles_stay_right_through_pauses: degenerated_17 17 Shenandoah ["-XX:ShenandoahGCMode=passive"],
    failing_21 21 Shenandoah ["-XX:+ShenandoahOOMDuringEvacALot"], full_25 25 Shenandoah ["-XX:ShenandoahGCMode=passive", COMPACT],
    in_place_25 25 Z ["-XX:+ZStressRelocateInPlace"]);

fn handles_stay_right_through_pauses(jdk: u32, gc: Gc, flags: &[&str]) {
    let jvm = follow(jdk, gc, flags);
    assert!(!flags[0].ends_with("passive") || jvm.logged("Pause Full") > 0, "{}", jvm.log());
    assert!(jdk != 17 || jvm.logged("Pause Degenerated") > 0, "{}", jvm.log());
}

fn handles_stay_right_while_the_program_runs(jdk: u32, gc: Gc, flags: &[&str]) {
    follow(jdk, gc, flags);
}

fn follow(jdk: u32, gc: Gc, flags: &[&str]) -> Jvm {
    let mut jvm = eager(jdk, gc, flags);
    let missing = &jvm.call("initialize")["target"]["capabilities"]["missing"];
    assert!(missing["watchpoints"].as_str().unwrap().contains("while the program runs"), "{missing}");
    let first = jvm.addresses("orders");
    let id = field_offset(&mut jvm, first[0], "id");
    jvm.tell("call Turnover.start, churn 1");
    let mut handles = Vec::new();
    for round in 0..rounds(4, 50) {
        // Each round takes hold of some afresh, at whatever point the collector has reached.
        jvm.server.call("target.pause", json!({ "betweenCollections": true }));
        let orders = traced_orders(&mut jvm);
        if round > 0 {
            let refs = ask(&mut jvm, "ref.get", json!({ "handles": handles }));
            for (index, (found, order)) in items(&refs["refs"]).iter().zip(&orders).enumerate() {
                assert_eq!((&found["status"], &found["address"]), (&json!("live"), order), "round {round}: {found}");
                assert_eq!(word_at(jvm.subject.pid(), address(order) + id), index as u64);
            }
            ask(
                &mut jvm,
                "ref.release",
                json!({ "handles": handles.iter().skip(round % 10).step_by(10).collect::<Vec<_>>() }),
            );
        }
        handles = items(&ask(&mut jvm, "ref.make", json!({ "addresses": orders }))["handles"]).to_vec();
        jvm.call("target.resume");
        jvm.tell("full 2, young 2");
    }
    // With no other thread to ask for collections, the heap fills up, which makes a passive Shenandoah degenerate.
    jvm.tell("calm, call Turnover.stop, drop 3, young 2, full 2");
    let (truth, refs) = with_still_orders(&mut jvm, |jvm, _| ask(jvm, "ref.get", json!({ "handles": handles })));
    for (found, &order) in items(&refs["refs"]).iter().zip(&truth) {
        let expected = if order == 0 { (json!("dead"), Value::Null) } else { (json!("live"), json!(hex(order))) };
        assert_eq!((found["status"].clone(), found["address"].clone()), expected, "{found}");
    }
    assert!(jvm.stat("forwarded") >= 1000, "the orders never moved");
    jvm
}

collectors!(planted_damage_is_found: z_25 25 Z [], shenandoah_21 21 Shenandoah ["-XX:-UseCompressedOops"]);
fn planted_damage_is_found(jdk: u32, gc: Gc, flags: &[&str]) {
    // No cycle may meet the damage, so none is started unless it is asked for.
    let idle = ["-Xint", "-XX:+ZCollectionIntervalOnly", "-XX:ShenandoahGCMode=passive"];
    let mut jvm = eager(jdk, gc, &[flags, &idle].concat());
    jvm.tell("full");
    let (orders, customer, pid) = (jvm.addresses("orders"), jvm.address("customer"), jvm.subject.pid());
    let offset = field_offset(&mut jvm, orders[0], "customer");
    let pointer = word_at(pid, orders[0] + offset);
    if gc == Gc::Z {
        let status = jvm.statuses(&[pointer]).remove(0);
        assert_eq!((&status["decodedTo"], &status["type"]), (&json!(hex(customer)), &json!("Shop$Customer")));
    }
    let holders = ask(&mut jvm, "heap.holders", json!({ "address": hex(customer) }));
    assert_eq!(items(&holders["holders"]).iter().filter(|it| it["type"] == "Shop$Order").count(), 1000);

    // An order that has just been stored has a pointer of the present colour.
    let array = jvm.address("orders");
    let element = word_at(pid, array + field_offset(&mut jvm, array, "[7]"));
    let step = if gc == Gc::Z { 8 << ((element & 0xf000).trailing_zeros() + 1) } else { 8 };
    let memory = OpenOptions::new().write(true).open(format!("/proc/{pid}/mem")).unwrap();
    let planted =
        [(orders[100] + offset, element + step), (orders[500], u64::MAX << 8), (orders[900] + offset, 0x7bad_0000)];
    planted.iter().for_each(|&(at, word)| memory.write_all_at(&word.to_le_bytes(), at).unwrap());
    let verified = jvm.call("heap.verify");
    let mut found =
        Vec::from_iter(items(&verified["findings"]).iter().map(|it| (it["kind"].to_string(), address(&it["holder"]))));
    found.sort();
    let expected = [("bad-header", 500), ("interior-pointer", 100), ("wild-pointer", 900)];
    assert_eq!(found, expected.map(|(kind, index)| (json!(kind).to_string(), orders[index])), "{verified}");
}
