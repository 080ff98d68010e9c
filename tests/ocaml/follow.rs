//! Handles, phases and watchpoints, through every kind of collection.

use std::process::Command;

use tospace_testkit::{Value, items, json, ocaml, output_of, rounds, tempdir};

use crate::{Shop, on_each_version};

on_each_version!(
    handles_follow_every_kind_of_collection,
    handles_follow_when_the_domains_that_made_them_sleep,
    handles_follow_while_others_collect_and_pauses_fall_anywhere,
    a_minor_collection_stops_at_each_phase,
    a_compaction_stops_at_each_phase,
    a_watchpoint_moves_with_its_block,
    a_stale_address_leads_to_its_block,
);

/// The shop's 1,000 items, each with its handle.
struct Held {
    shop: Shop,
    handles: Value,
    addresses: Vec<String>,
}

impl Held {
    /// The items must be young.
    fn of(mut shop: Shop, make: &str) -> Self {
        shop.order(&["minor", make]);
        let addresses = shop.printed("addresses");
        let young = |status: &&Value| status["space"].as_str().unwrap().starts_with("minor");
        assert_eq!(shop.statuses(&addresses).iter().filter(young).count(), 1000);
        let handles = shop.server.call("ref.make", json!({ "addresses": addresses }))["handles"].take();
        Self { shop, handles, addresses }
    }

    /// Gives orders, checks every handle against the program, and says how many items moved and how many died.
    #[track_caller]
    fn after(&mut self, orders: &[&str]) -> (usize, usize) {
        self.shop.order(orders);
        let now = self.shop.printed("addresses");
        for (reference, address) in self.refs().iter().zip(&now) {
            match address.as_str() {
                "0x0" => assert_eq!(reference["status"], "dead", "after {orders:?}: {reference}"),
                _ => assert_eq!(
                    [&reference["status"], &reference["address"]],
                    ["live", address],
                    "{orders:?}: {reference}"
                ),
            }
        }
        let before = std::mem::replace(&mut self.addresses, now);
        let changed = || self.addresses.iter().zip(&before).filter(|(now, before)| now != before);
        let died = changed().filter(|(now, _)| *now == "0x0").count();
        (changed().count() - died, died)
    }

    fn refs(&mut self) -> Vec<Value> {
        items(&self.shop.server.call("ref.get", json!({ "handles": self.handles }))["refs"]).to_vec()
    }

    fn through_every_kind(&mut self) {
        assert_eq!(self.after(&["drop 10", "minor"]), (900, 100));
        assert_eq!(self.after(&["drop 5", "major"]), (0, 100));
        let (moved, died) = self.after(&["thin", "major", "drop 4", "compact"]);
        assert!(moved > 200 && died == 200, "{moved} moved, and {died} died");
        assert_eq!(self.shop.ask("session.stats")["lost"], 0);
    }
}

fn handles_follow_every_kind_of_collection(version: &str) {
    let mut held = Held::of(Shop::start(version), "make");
    held.through_every_kind();
    // The heap grows by many chunks, so that OCaml 4 compacts twice.
    assert_eq!(held.after(&["work 20000", "compact", "work 3000", "compact"]).1, 0);
}

/// In OCaml 5, a thread that blocks every signal collects for each of them.
fn handles_follow_when_the_domains_that_made_them_sleep(version: &str) {
    Held::of(Shop::start(version), "make 3").through_every_kind();
}

#[test]
fn a_stripped_ocaml_4_program_is_followed_by_the_symbols_that_it_exports() {
    let folder = tempdir().unwrap();
    for version in ["4.13", "4.14"] {
        let stripped = folder.path().join(version);
        output_of(Command::new("strip").arg(ocaml::shop(version)).arg("-o").arg(&stripped));
        Held::of(Shop::of(&mut Command::new(stripped)), "make").through_every_kind();
    }
}

fn handles_follow_while_others_collect_and_pauses_fall_anywhere(version: &str) {
    let mut held = Held::of(Shop::start(version), "make");
    held.shop.order(&["toil", "toil"]);
    let first = held.shop.ask("heap.state")["gcStarted"].as_u64().unwrap();
    let mut pauses = 0;
    while pauses < rounds(40, 2000) || held.shop.ask("heap.state")["gcStarted"].as_u64().unwrap() < first + 40 {
        held.shop.ask("target.pause");
        held.shop.ask("heap.state");
        held.shop.ask("target.resume");
        pauses += 1;
    }
    assert_eq!(held.after(&["compact", "rest"]), (1000, 0));
}

fn a_minor_collection_stops_at_each_phase(version: &str) {
    let mut held = Held::of(Shop::start(version), "make 2");
    held.shop.server.call("target.stopAt", json!({ "phases": ["analyzing", "reclaiming", "mutating"] }));
    held.shop.subject.send("minor");
    for (phase, moved) in [("analyzing", false), ("reclaiming", true), ("mutating", true)] {
        assert_eq!(held.shop.server.notification("target.stopped")["phase"], phase);
        assert_eq!(held.shop.ask("heap.state")["phase"], phase);
        let first = held.refs().remove(0);
        assert_eq!((&first["status"], first["address"] != held.addresses[0]), (&json!("live"), moved), "{phase}");
        let verified = held.shop.ask("heap.verify");
        assert_eq!((&verified["findings"], &verified["complete"]), (&json!([]), &json!(true)), "{phase}: {verified}");
        if phase == "mutating" {
            held.shop.server.call("target.stopAt", json!({ "phases": [] }));
        }
        held.shop.ask("target.resume");
    }
    assert_eq!(held.shop.subject.line(), "done");
    assert_eq!(held.after(&[]), (1000, 0));
}

/// The handles are made at the stop where the compaction begins.
fn a_compaction_stops_at_each_phase(version: &str) {
    let mut shop = Shop::start(version);
    shop.order(&["make", "minor", "thin", "major"]);
    let addresses = shop.printed("addresses");
    shop.server.call("target.stopAt", json!({ "phases": ["analyzing", "reclaiming", "mutating"] }));
    shop.subject.send("compact");
    loop {
        let phase = shop.server.notification("target.stopped")["phase"].take();
        let state = shop.ask("heap.state");
        let minor = items(&state["spaces"]).iter().find(|space| space["name"] == "minor").unwrap();
        let backtrace = shop.server.call("target.backtrace", json!({ "thread": shop.subject.pid() })).to_string();
        if phase == "analyzing" && !backtrace.contains("minor_heap") {
            assert_eq!(minor["used"], 0);
            break;
        }
        shop.ask("target.resume");
    }
    let handles = shop.server.call("ref.make", json!({ "addresses": addresses }))["handles"].take();
    for phase in ["reclaiming", "mutating"] {
        shop.ask("target.resume");
        assert_eq!(shop.server.notification("target.stopped")["phase"], phase);
    }
    assert_eq!(shop.ask("heap.verify")["findings"], json!([]));
    shop.server.call("target.stopAt", json!({ "phases": [] }));
    shop.ask("target.resume");
    assert_eq!(shop.subject.line(), "done");
    assert!(Held { shop, handles, addresses }.after(&[]).0 > 200);
}

fn a_watchpoint_moves_with_its_block(version: &str) {
    let mut held = Held::of(Shop::start(version), "make");
    let handle = held.handles[501].clone();
    held.shop.server.call("watch.add", json!({ "handle": handle, "field": "[1]" }));
    for (stock, orders) in [(1, &[][..]), (2, &["minor"]), (3, &["thin", "major", "compact"])] {
        held.after(orders);
        held.shop.order(&["restock 500 0", "restock 502 0"]);
        assert_eq!(held.shop.server.notified("target.stopped"), [] as [Value; 0]);
        held.shop.subject.send(&format!("restock 501 {stock}"));
        let stopped = held.shop.server.notification("target.stopped");
        assert_eq!(stopped["reason"], "watch");
        assert_eq!(stopped["frames"][0]["function"], "Shop.restock");
        assert_eq!(held.shop.server.call("object.read", json!({ "handle": handle }))["fields"][1]["value"], stock);
        held.shop.ask("target.resume");
        assert_eq!(held.shop.subject.line(), "done");
    }
    held.shop.subject.send("elsewhere restock 501 4");
    let stopped = held.shop.server.notification("target.stopped");
    assert!(
        stopped["frames"][0]["function"] == "Shop.restock" && stopped["thread"] != held.shop.subject.pid(),
        "{stopped}"
    );
    held.shop.ask("target.resume");
    assert_eq!(held.shop.subject.line(), "done");
    held.after(&["drop 3", "major"]);
    assert_eq!(held.shop.server.notification("watch.ended")["status"], "dead");
}

fn a_stale_address_leads_to_its_block(version: &str) {
    let mut held = Held::of(Shop::start(version), "make");
    let young = held.addresses.clone();
    held.after(&["minor"]);
    let promoted = held.addresses.clone();
    held.after(&["thin", "major", "compact", "work 100"]);
    let item = (0..1000).find(|&item| held.addresses[item] != promoted[item]).unwrap();
    let (handle, places) = (&held.handles[item], [&young[item], &promoted[item], &held.addresses[item]]);
    let history =
        held.shop.server.call("ref.history", json!({ "handles": [handle] }))["histories"][0]["entries"].take();
    let history: Vec<_> = items(&history).iter().map(|entry| entry["address"].as_str().unwrap()).collect();
    assert_eq!([history[0], history[1], history[history.len() - 1]], places);
    let was = held.shop.statuses(&young[item..=item]).remove(0)["was"].take();
    assert_eq!(json!([was["handle"], was["address"]]), json!([handle, places[2]]));
}
