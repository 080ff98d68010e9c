//! The verifier: quiet on a healthy program wherever it is stopped, and exact on a damaged one.

use tospace_testkit::{address, hex, items, json, rounds, unhex};

use crate::{ITEM, Shop, count, on_each_version};

on_each_version!(random_stops_raise_no_false_alarm, planted_damage_is_found);

fn random_stops_raise_no_false_alarm(version: &str) {
    let mut shop = Shop::start(version);
    shop.order(&["make", "stock zoo", "toil", "toil thread"]);
    let (mut calm, mut complete) = (0, 0);
    while calm < rounds(25, 1000) {
        shop.ask("target.pause");
        let (phase, verified) = (shop.ask("heap.state")["phase"].take(), shop.ask("heap.verify"));
        assert_eq!(verified["findings"], json!([]), "while {phase}");
        let histogram = shop.ask("heap.histogram");
        assert!(histogram["complete"] == false || count(&histogram, ITEM) == 1000, "while {phase}");
        shop.ask("target.resume");
        calm += usize::from(phase == "mutating");
        complete += usize::from(phase == "mutating" && verified["complete"] == true);
    }
    assert!(complete * 100 >= calm * 95, "{complete} of {calm} were complete");
}

fn planted_damage_is_found(version: &str) {
    let mut shop = Shop::start(version);
    shop.order(&["minor", "make"]);
    let young = shop.printed("addresses");
    shop.order(&["major"]);
    let (old, inside) = (shop.printed("addresses"), |address: &str| hex(unhex(address) + 8));
    shop.order(&[&format!("poke 1 3 {}", young[999]), &format!("poke 2 2 {}", inside(&old[9])), "unbarred 3"]);
    let verified = shop.ask("heap.verify");
    let described = |it: &tospace_testkit::Value| format!("{} {} {}", it["kind"], it["holder"], it["field"]);
    let mut found: Vec<_> = items(&verified["findings"]).iter().map(described).collect();
    found.sort();
    let expected = [("free-pointer", 1, 3), ("interior-pointer", 2, 2), ("missing-barrier", 3, 3)];
    assert_eq!(found, expected.map(|(kind, id, field)| format!(r#""{kind}" "{}" "[{field}]""#, old[id])));

    let holders = shop.server.call("heap.holders", json!({ "address": young[999] }));
    assert!(
        items(&holders["holders"]).iter().any(|it| it["kind"] == "field" && address(&it["holder"]) == unhex(&old[1]))
    );
}
