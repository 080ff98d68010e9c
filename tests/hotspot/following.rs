//! Handles against the addresses that the JVM reports.

use std::os::unix::process::CommandExt;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tospace_testkit::*;

use crate::jvm::{Gc, Jvm, matrix};

/// A young generation that fills quickly.
const SMALL_YOUNG: &str = "-Xmn3m";
/// `System.gc()` runs a concurrent cycle, and mixed collections take every old region that has any garbage.
const CONCURRENT: [&str; 5] = [
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxTenuringThreshold=1",
    "-XX:G1HeapWastePercent=0",
    "-XX:+UnlockExperimentalVMOptions",
    "-XX:G1MixedGCLiveThresholdPercent=100",
];

/// JDK 17 would otherwise collect early, to keep its evacuations from failing.
const NOT_PREVENTIVE: [&str; 2] = ["-XX:+UnlockDiagnosticVMOptions", "-XX:-G1UsePreventiveGC"];
/// How the JVMs log a copy that found no room.
const FAILURES: [&str; 3] = ["Promotion failed", "To-space exhausted", "Evacuation Failure"];

/// Each round holds fresh young orders beside the older ones, and ends with a full collection.
fn follow(jvm: &mut Jvm, rounds: usize) {
    jvm.tell("crates 4, young 1, drop 1, restock, hash 3, lock 11");
    let (mut groups, mut crates) = (vec![jvm.hold("orders", 1)], jvm.hold("crates", 1));
    for round in 0..rounds {
        for young in [1, 1, 8] {
            jvm.tell(&format!("young {young}"));
            groups.iter_mut().chain([&mut crates]).for_each(|held| _ = jvm.check(held));
        }
        // The locked orders are never among these.
        jvm.tell(&format!("drop 10 {}, discard, full", 3 + round));
        groups.iter_mut().chain([&mut crates]).for_each(|held| assert_eq!(jvm.check(held), 0));
        jvm.tell("restock");
        groups.push(jvm.hold("orders", 1));
    }
    assert_eq!((jvm.stat("collected"), jvm.stat("lost")), (100 * rounds as u64 + 2, 0));
    assert!(jvm.stat("forwarded") > 0);
    assert!(jvm.logged("Pause Young") >= 10 * rounds && jvm.logged("Pause Full") >= rounds);
    jvm.assert_sound();
}

matrix!(through_young_and_full_collections from 8);
fn through_young_and_full_collections(jdk: u32, gc: Gc) {
    follow(&mut Jvm::start(jdk, gc, &[SMALL_YOUNG]), 5);
}

matrix!(in_other_layouts, parallel_8 8 Parallel, g1_11 11 G1);
fn in_other_layouts(jdk: u32, gc: Gc) {
    let based = ["-XX:HeapBaseMinAddress=70g", "-XX:-UsePerfData"];
    let layouts: [&[&str]; 2] = match jdk {
        8 | 11 => [
            &["-XX:-UsePerfData", "-XX:ObjectAlignmentInBytes=16"],
            &["-XX:-UseCompressedOops", "-XX:BiasedLockingStartupDelay=0"],
        ],
        17 => [&based, &["-XX:-UseCompressedOops", "-XX:-UseCompressedClassPointers", "-XX:+UseBiasedLocking"]],
        21 => [&["-XX:-UseCompressedOops"], &["-XX:ObjectAlignmentInBytes=32", "-XX:HeapBaseMinAddress=20g"]],
        _ => [&["-XX:+UseCompactObjectHeaders"], &["-XX:+UseCompactObjectHeaders", "-XX:-UseCompressedOops"]],
    };
    for flags in layouts {
        follow(&mut Jvm::start(jdk, gc, &[flags, &[SMALL_YOUNG]].concat()), 1);
    }
}

matrix!(young_garbage_dies_in_one_stop_and_old_objects_cost_none, g1_8 8 G1, g1_11 11 G1);
fn young_garbage_dies_in_one_stop_and_old_objects_cost_none(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, &["-Xmn8m"]);
    jvm.tell("young 1, drop 1, restock");
    assert_eq!(jvm.stat("stopsArmed"), 0);
    let mut held = jvm.hold("orders", 1);
    jvm.tell("drop 2, young 1");
    assert_eq!((jvm.check(&mut held), jvm.stat("stopsTaken")), (0, 1));
    jvm.tell("full");
    let stops = jvm.stat("stopsTaken");
    jvm.tell("young 5");
    // Nothing in JDK 8's G1 runs only ahead of a mixed collection.
    let young_stops = if (jdk, gc) == (8, Gc::G1) { 5 } else { 0 };
    assert_eq!((jvm.check(&mut held), jvm.stat("stopsTaken")), (0, stops + young_stops));
    jvm.tell("drop 4 1, full");
    assert_eq!((jvm.check(&mut held), jvm.stat("collected")), (0, 750));
}

/// Whether a JVM takes a rare path depends on timing, so a test may start again with a new one. It gives the JVM's log if
/// that did not happen. What it asserts of tospace must hold in every attempt.
fn until_provoked(attempt: impl Fn() -> Result<(), String>) {
    let outcome = (1..10).fold(attempt(), |outcome, _| outcome.or_else(|_| attempt()));
    outcome.unwrap_or_else(|log| panic!("the JVM never took the path:\n{log}"));
}

matrix!(through_a_failed_promotion, g1_8 8 G1, serial_11 11 Serial);
fn through_a_failed_promotion(jdk: u32, gc: Gc) {
    until_provoked(|| {
        let compact = if gc == Gc::Parallel { "-XX:-UseCompactObjectHeaders" } else { "-XX:+UseCompactObjectHeaders" };
        let flags = [
            "-Xmn12m",
            "-XX:SurvivorRatio=22",
            "-XX:AdaptiveSizePolicyWeight=100",
            "-XX:PromotedPadding=0",
            "-XX:-ScavengeBeforeFullGC",
            "-XX:-UseAdaptiveSizePolicy",
            compact,
        ];
        let (orders, ballast) = if gc == Gc::G1 { (120_000, 21_000) } else { (180_000, 16_500) };
        let mut jvm = Jvm::with_orders(jdk, gc, &[&flags[..], &NOT_PREVENTIVE].concat(), orders);
        // A collector tries to promote only if what it has promoted of late would fit.
        jvm.tell(&format!("drop 1, young 3, ballast {ballast}, young 2, restock, hash 7"));
        let mut held = jvm.hold("orders", orders / 1000 + 1);
        jvm.tell("drop 10, young 1");
        jvm.check(&mut held);
        let first = jvm.server.notification("heap.collected");
        let accounted = items(&first["moved"]).len() + items(&first["died"]).len();
        if accounted == held.handles.len() {
            return Err(jvm.log());
        }
        assert!(FAILURES.iter().any(|text| jvm.logged(text) > 0));
        jvm.tell("drop 3, young 2");
        jvm.check(&mut held);
        jvm.assert_sound();
        jvm.tell("overflow, full");
        assert_eq!(jvm.check(&mut held), 0);
        Ok(())
    });
}

matrix!(through_remark_and_mixed_collections on G1 from 8);
fn through_remark_and_mixed_collections(jdk: u32, gc: Gc) {
    until_provoked(|| {
        let mut jvm = Jvm::with_orders(jdk, gc, &[&CONCURRENT[..], &[SMALL_YOUNG]].concat(), 100_000);
        jvm.tell("young 3");
        let mut held = jvm.hold("orders", 101);
        jvm.tell("drop 3, full");
        assert_eq!(jvm.check(&mut held), 0, "remark finds the old garbage");
        jvm.assert_sound();
        let at_remark = jvm.stat("collected");
        jvm.tell("drop 3 1, young 12");
        jvm.check(&mut held);
        if jvm.logged("(Mixed)") == 0 || jvm.logged("Pause Full") > 0 {
            return Err(jvm.log());
        }
        assert!(jvm.stat("forwarded") > 0 && jvm.stat("collected") > at_remark);
        jvm.assert_sound();
        Ok(())
    });
}

matrix!(questions_lose_no_old_object: g1_8 8 G1, g1_11 11 G1, g1_17 17 G1, g1_21 21 G1, g1_25 25 G1, serial_17 17 Serial, parallel_25 25 Parallel);
fn questions_lose_no_old_object(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, &[SMALL_YOUNG, "-XX:MaxTenuringThreshold=1"]);
    jvm.tell("full");
    let mut held = jvm.hold("orders", 10);
    jvm.tell("churn 1");
    let mut in_collection = 0;
    while in_collection < rounds(10, 300) {
        jvm.call("heap.state");
        jvm.call("target.pause");
        in_collection += usize::from(jvm.call("heap.state")["phase"] != "mutating");
        jvm.call("target.resume");
    }
    jvm.tell("calm");
    assert_eq!((jvm.check(&mut held), jvm.stat("lost")), (0, 0));
}

matrix!(old_objects_are_followed_without_the_jvms_counters on G1);
fn old_objects_are_followed_without_the_jvms_counters(jdk: u32, gc: Gc) {
    until_provoked(|| {
        let mut jvm =
            Jvm::with_orders(jdk, gc, &[&CONCURRENT[..], &[SMALL_YOUNG, "-XX:-UsePerfData"]].concat(), 100_000);
        jvm.tell("young 3");
        let mut held = jvm.hold("orders", 101);
        // No question comes between these collections.
        jvm.tell("drop 3, full, young 12");
        assert_eq!((jvm.check(&mut held), jvm.stat("lost")), (0, 0));
        if jvm.stat("forwarded") > 0 && jvm.logged("Pause Full") == 0 { Ok(()) } else { Err(jvm.log()) }
    });
}

matrix!(through_a_mixed_collection_that_runs_out_of_room: g1_11 11 G1, g1_17 17 G1, g1_21 21 G1, g1_25 25 G1);
fn through_a_mixed_collection_that_runs_out_of_room(jdk: u32, gc: Gc) {
    until_provoked(|| {
        let all_at_once =
            ["-XX:G1MixedGCCountTarget=1", "-XX:G1OldCSetRegionThresholdPercent=100", "-XX:G1ReservePercent=0"];
        let no_other_cycle = ["-XX:InitiatingHeapOccupancyPercent=100", "-XX:-G1UseAdaptiveIHOP"];
        let flags = [&CONCURRENT[..], &all_at_once, &no_other_cycle, &NOT_PREVENTIVE, &[SMALL_YOUNG]].concat();
        let mut jvm = Jvm::with_orders(jdk, gc, &flags, 200_000);
        jvm.tell("young 3, crates 6, drop 5, full");
        let mut held = jvm.hold("orders", 199);
        jvm.tell("drop 7");
        while jvm.logged("(Mixed)") + jvm.logged("Pause Full") == 0 {
            jvm.tell("young 1");
        }
        jvm.check(&mut held);
        let log = jvm.log();
        let mixed = log.lines().find(|line| line.contains("(Mixed)"));
        let number = mixed.and_then(|line| line.split(' ').find(|word| word.starts_with("GC(")));
        let has_failed =
            |number| log.lines().any(|line| line.contains(number) && FAILURES.iter().any(|it| line.contains(it)));
        if !number.is_some_and(has_failed) {
            return Err(log);
        }
        assert!(jvm.stat("collected") > 0);
        Ok(())
    });
}

matrix!(a_young_collection_frees_humongous_garbage on G1 from 8);
fn a_young_collection_frees_humongous_garbage(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, &[SMALL_YOUNG, "-XX:InitiatingHeapOccupancyPercent=100"]);
    jvm.tell("crates 4");
    let mut held = jvm.hold("crates", 2);
    let first = jvm.addresses("crates")[0];
    assert_eq!(jvm.statuses(&[first + (1 << 20)])[0]["origin"], hex(first));
    jvm.tell("discard, young 2");
    assert_eq!((jvm.check(&mut held), jvm.stat("collected"), jvm.logged("Pause Remark")), (0, 1, 0));
}

#[test]
fn a_pinned_region_stays_and_is_collected_later() {
    let mut jvm = Jvm::start(25, Gc::G1, &["-Xmn8m", "--enable-native-access=ALL-UNNAMED"]);
    jvm.tell(&format!("young 1, call Extras.pin {}", crate::jvm::jni_library().display()));
    let (before, mut held) = (jvm.addresses("Extras.guests"), jvm.hold("Extras.guests", 1));
    jvm.tell("young 2");
    jvm.check(&mut held);
    assert!(jvm.logged("Pinned") > 0 && jvm.addresses("Extras.guests") == before, "{}", jvm.log());
    jvm.assert_sound();
    jvm.tell("call Extras.unpin, young 3");
    jvm.check(&mut held);
    assert_ne!(jvm.addresses("Extras.guests"), before, "a young collection takes in the region, which is old by now");
}

matrix!(a_new_class_at_the_address_of_an_unloaded_one_has_its_own_name: g1_11 11 G1, serial_17 17 Serial, parallel_21 21 Parallel,
    g1_17 17 G1, g1_21 21 G1, g1_25 25 G1);
fn a_new_class_at_the_address_of_an_unloaded_one_has_its_own_name(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, if gc == Gc::G1 { &CONCURRENT } else { &[] });
    for first in [1000, 2000, 3000] {
        jvm.tell(&format!("call Extras.invite {first}, full 2"));
        let mut held = jvm.hold("Extras.guests", 1);
        let names: Vec<_> = jvm.histogram().into_keys().filter(|name| name.contains("$Guest")).collect();
        assert_eq!(names, Vec::from_iter((first..first + 50).map(|number| format!("Extras$Guest{number}"))));
        jvm.tell("call Extras.dismiss, full 2");
        assert_eq!(jvm.check(&mut held), 0);
        let refs = jvm.server.call("ref.get", json!({ "handles": held.handles }));
        assert_eq!(refs["refs"][0]["type"], format!("Extras$Guest{first}"));
        jvm.assert_sound();
    }
    assert!(jvm.logged("unloading class Extras$Guest") >= 100);
}

matrix!(the_follow_command_prints_true_moves_and_deaths: serial_17 17 Serial, parallel_21 21 Parallel, g1_25 25 G1);
fn the_follow_command_prints_true_moves_and_deaths(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::with_orders(jdk, gc, &["-Xmn8m"], 2);
    jvm.tell("drop 1, young 1, restock");
    let before = jvm.addresses("orders");
    let mut follower = Subject::spawn(&mut tospace(["follow", &jvm.subject.arg(), "--type", "Shop$Order"]));
    follower.skip_to("following 2 objects");
    jvm.tell("drop 2, young 1");
    let moved = format!("Shop$Order moved {} -> {}@", hex(before[1]), hex(jvm.addresses("orders")[1]));
    let lines = [follower.line(), follower.line()];
    assert!(lines[0].contains(&moved) && lines[1].ends_with("Shop$Order died"), "{lines:?}");
    // A full collection tells of the last death at its first stop, and the command ends with that collection.
    jvm.tell("drop 1, full");
    let (status, lines) = follower.finish();
    assert!(status.success() && lines[0].ends_with("Shop$Order died"), "{lines:?}");
}

matrix!(a_missed_collection_loses_only_what_it_could_touch: parallel_8 8 Parallel, g1_11 11 G1, serial_17 17 Serial, parallel_25 25 Parallel, g1_21 21 G1);
fn a_missed_collection_loses_only_what_it_could_touch(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, &["-Xmn6m"]);
    jvm.tell("full, young 1, crates 1, drop 2, restock");
    // Ctrl-Z does nothing to a process in a group that has no shell.
    jvm.server = Server::spawn(tospace(["serve", &jvm.subject.arg()]).process_group(0));
    let (held, server) = (jvm.hold("orders", 1), Pid::from_raw(jvm.server.pid() as i32));
    // Only under G1 may a young collection take in old objects.
    for (order, old_survive) in [("young 1", gc != Gc::G1), ("full", false)] {
        kill(server, Signal::SIGTSTP).unwrap();
        eventually("the suspension", || is_suspended(jvm.server.pid()).then_some(()));
        jvm.tell(order);
        kill(server, Signal::SIGCONT).unwrap();
        let refs = jvm.server.call("ref.get", json!({ "handles": held.handles }))["refs"].take();
        for (index, (found, truth)) in items(&refs).iter().zip(jvm.addresses("orders")).enumerate() {
            let expected =
                if old_survive && index % 2 == 1 { json!(["live", hex(truth)]) } else { json!(["lost", null]) };
            assert_eq!(json!([found["status"], found["address"]]), expected, "{order}: {found}");
        }
    }
}

matrix!(far_apart_addresses_are_found_by_the_table_of_starts_whatever_wrote_it: g1_11 11 G1, g1_17 17 G1, g1_21 21 G1, g1_25 25 G1);
fn far_apart_addresses_are_found_by_the_table_of_starts_whatever_wrote_it(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::with_orders(jdk, gc, &[&CONCURRENT[..], &NOT_PREVENTIVE].concat(), 100_000);
    // Promotion, the scrubbing after a concurrent cycle, mixed collections, and evacuations that fail.
    let stages = ["young 3", "drop 3, full", "young 4", "restock, young 1, drop 7 1, overflow", "full, young 2"];
    for (first, orders) in stages.into_iter().cycle().take(rounds(5, 100)).enumerate() {
        jvm.tell(orders);
        let mut truth = jvm.addresses("orders");
        truth.sort_unstable();
        let truth = Vec::from_iter(truth.into_iter().filter(|&address| address != 0).skip(first).step_by(211));
        let statuses = jvm.statuses(&Vec::from_iter(truth.iter().map(|address| address + 40)));
        for (status, truth) in statuses.iter().zip(truth) {
            assert_eq!((&status["origin"], &status["type"]), (&json!(hex(truth)), &json!("Shop$Order")), "{orders}");
        }
    }
}
