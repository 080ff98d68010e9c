//! Memory that a worker of G1 has taken for promotions, and has put no copy in yet.

use tospace_testkit::*;

use crate::{Memory, pause_while_copying, references_to, shop};

const REGION: u64 = 1 << 20;

/// A region that G1 reuses still has the bytes of its last objects. The test gives a worker some that hold an order.
#[test]
fn its_stale_bytes_add_no_object() {
    for jdk in [25, 8, 11, 17, 21].into_iter().take(rounds(1, 5)) {
        let (mut shop, mut server, top) = eventually("an old region with room", || with_half_a_region(jdk));
        shop.send("young 1000000");
        pause_while_copying(&mut server, "a list that is half copied", |it| is_half_copied(it).then_some(()));
        let (state, memory) = (server.call("heap.state", json!({})), Memory::of(&shop));
        let index = (top - address(&state["spaces"][0]["start"])) / REGION;
        let region = memory.word(address(&state["descriptors"]["regionTable"]) + index * 8);
        let field = (region..region + 256).step_by(8).find(|&field| memory.word(field) == top).unwrap();
        let order = address(&server.call("heap.find", json!({ "type": "Shop$Order" }))["addresses"][0]);
        let size = server.call("object.read", json!({ "address": hex(order) }))["size"].as_u64().unwrap();
        (0..size).step_by(4).for_each(|offset| _ = memory.set(top + offset, memory.get(order + offset)));
        memory.set(field, (top + size) as u32);
        // A view keeps its extents for the whole pause, so the question goes to a core.
        let folder = tempdir().unwrap();
        let core = folder.path().join("core");
        server.call("heap.dump", json!({ "path": core }));
        memory.set(field, top as u32);

        let mut server = Server::start();
        server.call("target.openCore", json!({ "path": core }));
        let verified = server.call("heap.verify", json!({}));
        assert_eq!(verified["findings"], json!([]));
        assert!(items(&verified["gaps"]).iter().any(|gap| gap["start"] == hex(top)), "JDK {jdk}: {verified}");
        let orders = server.call("heap.find", json!({ "type": "Shop$Order", "limit": 2000 }));
        assert!(!items(&orders["addresses"]).contains(&json!(hex(top))), "JDK {jdk}");
    }
}

/// A JVM whose collections copy a list and promote nothing, and the top of the old region that they keep for promotions.
fn with_half_a_region(jdk: u32) -> Option<(Subject, Server, u64)> {
    let sizes = ["-Xms64m", "-Xmx64m", "-Xmn16m", "-XX:SurvivorRatio=2", "-XX:TargetSurvivorRatio=100"];
    let mut shop = shop(jdk, "G1", &[&sizes[..], &["-XX:+NeverTenure"]].concat());
    // The first list overflows the survivors.
    ["parcels 450000", "young 1", "parcels 150000", "young 2"].into_iter().for_each(|order| shop.run(order));
    let mut server = Server::attached(shop.pid());
    let state = server.call("heap.state", json!({}));
    // The regions of the shared archive are the last.
    let has_room = |space: &&Value| space["name"] == "old" && space["used"].as_u64().unwrap() < REGION - 4096;
    let top = address(&items(&state["spaces"])[..48].iter().find(has_room)?["top"]);
    Some((shop, server, top))
}

/// Whether the collector has copied one parcel and not yet another.
fn is_half_copied(server: &mut Server) -> bool {
    let parcels = server.call("heap.find", json!({ "type": "Shop$Parcel", "limit": 1_000_000 }))["addresses"].take();
    let refs = references_to(server, items(&parcels).iter().step_by(1000).cloned().collect());
    ["to", "from"].iter().all(|state| items(&refs).iter().any(|it| it["state"] == *state))
}
