//! The verifier: quiet on a healthy program wherever it is stopped, and exact on a damaged one.

use std::fs::File;
use std::os::unix::fs::FileExt;

use tospace_testkit::{Server, Value, address, hex, items, json, rounds, tempdir, unhex};

use crate::{ITEM, Shop, count, on_each_version};

on_each_version!(
    random_stops_raise_no_false_alarm,
    planted_damage_is_found,
    a_smashed_header_and_a_bad_root_are_found,
    an_ephemeron_keeps_its_data_only_while_its_key_lives
);

/// Changes a word of the program without tospace's help, and gives what it was.
fn change(shop: &Shop, word: u64, change: impl FnOnce(u64) -> u64) -> u64 {
    let memory = File::options().read(true).write(true).open(format!("/proc/{}/mem", shop.subject.pid())).unwrap();
    let mut old = [0; 8];
    memory.read_exact_at(&mut old, word).unwrap();
    memory.write_all_at(&change(u64::from_le_bytes(old)).to_le_bytes(), word).unwrap();
    u64::from_le_bytes(old)
}

fn findings(shop: &mut Shop) -> Vec<Value> {
    items(&shop.ask("heap.verify")["findings"]).iter().map(|it| json!([it["kind"], it["holder"]])).collect()
}

fn random_stops_raise_no_false_alarm(version: &str) {
    let mut shop = Shop::start(version);
    shop.order(&["make", "stock zoo", "toil", "toil thread"]);
    let (mut mutating, mut complete) = (0, 0);
    while mutating < rounds(25, 1000) {
        shop.ask("target.pause");
        let (phase, verified) = (shop.ask("heap.state")["phase"].take(), shop.ask("heap.verify"));
        assert_eq!(verified["findings"], json!([]), "while {phase}");
        let histogram = shop.ask("heap.histogram");
        assert!(histogram["complete"] == false || count(&histogram, ITEM) == 1000, "while {phase}");
        if phase == "mutating" && verified["complete"] == true && mutating % 8 == 0 {
            let item = shop.server.call("heap.find", json!({ "type": ITEM, "limit": 1 }))["addresses"][0].take();
            let label = change(&shop, address(&item) + 16, |label| label + 2);
            assert_eq!(findings(&mut shop), [json!(["interior-pointer", item])]);
            change(&shop, address(&item) + 16, |_| label);
        }
        shop.ask("target.resume");
        mutating += usize::from(phase == "mutating");
        complete += usize::from(phase == "mutating" && verified["complete"] == true);
    }
    assert!(complete * 100 >= mutating * 95, "{complete} of {mutating} were complete");
}

fn planted_damage_is_found(version: &str) {
    let mut shop = Shop::start(version);
    shop.order(&["minor", "make"]);
    let young = shop.printed("addresses");
    shop.order(&["major"]);
    let (old, inside) = (shop.printed("addresses"), |address: &str| hex(unhex(address) + 8));
    shop.order(&[&format!("poke 1 3 {}", young[999]), &format!("poke 2 2 {}", inside(&old[9])), "unbarred 3"]);
    let verified = shop.ask("heap.verify");
    let described = |it: &Value| format!("{} {} {}", it["kind"], it["holder"], it["field"]);
    let mut found: Vec<_> = items(&verified["findings"]).iter().map(described).collect();
    found.sort();
    let expected = [("free-pointer", 1, 3), ("interior-pointer", 2, 2), ("missing-barrier", 3, 3)];
    assert_eq!(found, expected.map(|(kind, id, field)| format!(r#""{kind}" "{}" "[{field}]""#, old[id])));

    let holders = shop.server.call("heap.holders", json!({ "address": young[999] }));
    assert!(
        items(&holders["holders"]).iter().any(|it| it["kind"] == "field" && address(&it["holder"]) == unhex(&old[1]))
    );
}

fn a_smashed_header_and_a_bad_root_are_found(version: &str) {
    let mut shop = Shop::start(version);
    shop.order(&["make", "keep", "major"]);
    let item = shop.printed("addresses").swap_remove(500);
    let roots = shop.ask("heap.roots")["roots"].take();
    let slot = items(&roots).iter().find(|root| root["name"] == "shop_kept").unwrap()["slot"].clone();
    change(&shop, address(&slot), |kept| kept + 8);
    change(&shop, unhex(&item) - 8, |header| header | 1 << 60);
    assert_eq!(findings(&mut shop), [json!(["bad-size", item]), json!(["bad-root", slot])]);
}

/// OCaml 4 allows a pointer to anything outside its heap.
#[test]
fn wild_pointers_and_roots_are_found_on_ocaml_5() {
    let (mut shop, folder) = (Shop::start("5.3"), tempdir().unwrap());
    shop.order(&["make", "keep", "major"]);
    let (old, roots) = (shop.printed("addresses"), shop.ask("heap.roots")["roots"].take());
    let slot = items(&roots).iter().find(|root| root["name"] == "shop_kept").unwrap()["slot"].clone();
    change(&shop, address(&slot), |_| 0x4141_4141_4141_4140);
    // One leads to no mapping, and one to a C variable, which has no header.
    shop.order(&["poke 1 3 0xdeadbeef000", &format!("poke 2 3 {}", hex(address(&slot) + 8))]);
    let mut expected = [json!(["bad-root", slot]), json!(["wild-pointer", old[1]]), json!(["wild-pointer", old[2]])];
    expected.sort_by_key(Value::to_string);
    let path = folder.path().join("core");
    shop.server.call("heap.dump", json!({ "path": path }));
    let mut core = Server::start();
    core.call("target.openCore", json!({ "path": path }));
    for server in [Server::attached(shop.subject.pid()), core] {
        shop.server = server;
        let mut found = findings(&mut shop);
        found.sort_by_key(Value::to_string);
        assert_eq!(found, expected);
    }
}

fn an_ephemeron_keeps_its_data_only_while_its_key_lives(version: &str) {
    let mut shop = Shop::start(version);
    shop.order(&["associate", "major"]);
    let data = shop.printed("associated");
    shop.order(&["forget 6"]);
    let is_alive = |address| {
        let why = shop.server.call("heap.pathToRoot", json!({ "address": address }));
        assert_eq!(why["complete"], true, "{why}");
        !why["root"].is_null()
    };
    let alive: Vec<_> = data.iter().map(is_alive).collect();
    shop.order(&["major"]);
    assert_eq!(alive, Vec::from_iter(shop.printed("associated").iter().map(|data| data != "0x0")));
    assert_eq!(alive.iter().filter(|&&alive| alive).count(), 4);
}
