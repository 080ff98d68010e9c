//! Healthy, busy targets that are stopped at random: no false alarm, and no fault missed.

use std::time::{Duration, Instant};

use tospace_testkit::vms::{generational, semispace};
use tospace_testkit::*;

use crate::{Memory, columns, pause_while_copying, references_to, shop};

/// A class whose instances stay as many, and a pointer field of theirs.
struct Stable {
    name: &'static str,
    count: u64,
    field: &'static str,
}

const ORDERS: Stable = Stable { name: "Shop$Order", count: 1000, field: "customer" };

/// Stops a target until so many stops outside collections, and so many inside, have given complete answers.
/// Outside, every answer must be.
fn stop_at_random(subject: &Subject, stable: &Stable, [outsides, insides]: [usize; 2]) {
    let (mut server, memory) = (Server::attached(subject.pid()), Memory::of(subject));
    let (mut inside, mut outside) = (0, 0);
    let start = Instant::now();
    for round in 0.. {
        assert!(start.elapsed() < PATIENCE * rounds(1, 20) as u32, "{outside} complete outside, {inside} inside");
        if outside == outsides && inside == insides {
            break;
        }
        // This only spreads the stops.
        std::thread::sleep(Duration::from_micros(round * 7919 % 3000));
        server.call("target.pause", json!({}));
        let in_collection = server.call("heap.state", json!({}))["phase"] != "mutating";
        let is_wanted = if in_collection { inside < insides } else { outside < outsides };
        if is_wanted {
            let verified = server.call("heap.verify", json!({}));
            assert_eq!(verified["findings"], json!([]), "round {round}: {}", server.call("heap.state", json!({})));
            match (has_right_count(&mut server, stable, round) && verified["complete"] == true, in_collection) {
                (true, true) => inside += 1,
                (true, false) => {
                    outside += 1;
                    plant_and_find(&mut server, &memory, stable);
                }
                (false, true) => {}
                (false, false) => panic!("round {round}: incomplete outside a collection: {}", verified["gaps"]),
            }
        }
        server.call("target.resume", json!({}));
    }
}

/// False if the histogram is incomplete.
fn has_right_count(server: &mut Server, stable: &Stable, round: u64) -> bool {
    let histogram = server.call("heap.histogram", json!({}));
    let row = items(&histogram["types"]).iter().find(|row| row["type"] == stable.name);
    let count = row.map_or(0, |row| row["count"].as_u64().unwrap());
    let has_gaps = histogram["complete"] == false && !items(&histogram["gaps"]).is_empty();
    assert!(count == stable.count || count < stable.count && has_gaps, "round {round}: {count}");
    histogram["complete"] == true
}

fn plant_and_find(server: &mut Server, memory: &Memory, stable: &Stable) {
    // Not the first, which may be the end of a list.
    let holder = server.call("heap.find", json!({ "type": stable.name, "limit": 9 }))["addresses"][8].clone();
    let object = server.call("object.read", json!({ "address": holder }));
    let field = items(&object["fields"]).iter().find(|field| field["name"] == stable.field).unwrap();
    let slot = address(&holder) + field["offset"].as_u64().unwrap();
    // In every encoding here this leads a little way into the same object.
    let sound = memory.set(slot, memory.get(slot) + 4);
    let findings = &server.call("heap.verify", json!({}))["findings"];
    memory.set(slot, sound);
    assert_eq!(columns(findings, &["kind", "holder", "field"]), [json!(["interior-pointer", holder, stable.field])]);
}

fn busy_jvm(collector: &str) {
    for jdk in [17, 25, 21].into_iter().take(rounds(2, 3)) {
        let mut shop = shop(jdk, collector, &["-Xmn6m"]);
        shop.run("churn 2");
        stop_at_random(&shop, &ORDERS, [rounds(3, 200), rounds(2, 100)]);
        shop.send("full 1000000");
        stop_at_random(&shop, &ORDERS, [0, rounds(2, 100)]);
    }
}

#[test]
fn a_jvm_under_serial() {
    busy_jvm("Serial");
}

#[test]
fn a_jvm_under_parallel() {
    busy_jvm("Parallel");
}

#[test]
fn a_jvm_under_g1() {
    busy_jvm("G1");
}

const NODES: Stable = Stable { name: "Node", count: 2000, field: "next" };
const KEPT: &str = "chain = list(2000)";

#[test]
fn the_semispace_vm() {
    for debug in [None, Some("--debug")] {
        let args: Vec<_> = debug.into_iter().chain(["--heap", "256K", KEPT, "churn(2)"]).collect();
        stop_at_random(&semispace().start(&args), &NODES, [rounds(10, 200), rounds(5, 100)]);
    }
}

#[test]
fn the_generational_vm() {
    let mut vm = generational().start(&["--nursery", "16384", KEPT, "churn()"]);
    stop_at_random(&vm, &NODES, [rounds(10, 200), rounds(5, 100)]);
    vm.send("gc(1000000)");
    stop_at_random(&vm, &NODES, [0, rounds(5, 100)]);
}

/// G1 forwards an object before it copies it. The test makes a finished copy look as it did at that moment.
#[test]
fn a_copy_that_a_worker_of_g1_has_yet_to_make_is_no_damage() {
    let mut shop =
        shop(21, "G1", &["-Xmn16m", "-XX:SurvivorRatio=2", "-XX:TargetSurvivorRatio=100", "-XX:+NeverTenure"]);
    shop.run("parcels 100000");
    shop.send("young 1000000");
    let (mut server, memory) = (Server::attached(shop.pid()), Memory::of(&shop));
    let last_copy = pause_while_copying(&mut server, "a copy at the end of a worker's buffer", last_copy);
    let class = memory.set(last_copy + 8, 0);
    // A view keeps its extents for the whole pause, so the question goes to a core.
    let folder = tempdir().unwrap();
    let core = folder.path().join("core").display().to_string();
    server.call("heap.dump", json!({ "path": core }));
    memory.set(last_copy + 8, class);
    let verified: Value = run(["verify", "--json", &core]).stdout.parse().unwrap();
    assert_eq!(verified["findings"], json!([]));
    assert!(items(&verified["gaps"]).iter().any(|gap| gap["start"] == hex(last_copy)), "{verified}");
}

/// A parcel that has been copied, and has no object after it.
fn last_copy(server: &mut Server) -> Option<u64> {
    const PARCEL: u64 = 24;
    let parcels = server.call("heap.find", json!({ "type": "Shop$Parcel" }))["addresses"].take();
    let parcels: std::collections::BTreeSet<_> = items(&parcels).iter().map(address).collect();
    let ends =
        parcels.iter().map(|parcel| parcel + PARCEL).filter(|end| !parcels.contains(end) && end % (1 << 20) > 64);
    let statuses =
        server.call("heap.statusAt", json!({ "addresses": ends.map(hex).collect::<Vec<_>>() }))["statuses"].take();
    let free = items(&statuses).iter().filter(|it| it["memory"] == "free");
    let lasts = Vec::from_iter(free.map(|it| hex(address(&it["address"]) - PARCEL)));
    let refs = references_to(server, json!(lasts));
    items(&refs).iter().find(|it| it["state"] == "to").map(|it| address(&it["address"]))
}
