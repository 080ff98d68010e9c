//! Handles, phases and watchpoints, through every kind of collection.

use tospace_testkit::{Value, items, json, rounds};

use crate::{ITEM, Shop, count, threaded_or_not};

threaded_or_not!(
    handles_follow_the_copying_collector,
    handles_follow_the_compactor_and_the_sweeper,
    handles_follow_while_the_program_collects_and_pauses_fall_anywhere,
    pinned_arrays_and_compact_regions_stay_until_they_die,
    collections_stop_at_each_phase,
    a_watchpoint_moves_with_its_closure,
);

/// The shop's 1,000 items, each with its handle.
struct Held {
    shop: Shop,
    handles: Value,
    addresses: Vec<String>,
}

impl Held {
    fn of(mut shop: Shop) -> Self {
        shop.order(&["minor", "make"]);
        let addresses = shop.printed("addresses");
        let handles = shop.server.call("ref.make", json!({ "addresses": addresses }))["handles"].take();
        Self { shop, handles, addresses }
    }

    /// Gives orders, checks every handle against the program, and says how many items moved and how many died.
    #[track_caller]
    fn after(&mut self, orders: &[&str]) -> (usize, usize) {
        self.shop.order(orders);
        let now = self.shop.printed("addresses");
        for (held, address) in refs(&mut self.shop, &self.handles).iter().zip(&now) {
            match address.as_str() {
                "0x0" => assert_eq!(held["status"], "dead", "after {orders:?}: {held}"),
                _ => assert_eq!([&held["status"], &held["address"]], ["live", address], "after {orders:?}: {held}"),
            }
        }
        let before = std::mem::replace(&mut self.addresses, now);
        let changed = || self.addresses.iter().zip(&before).filter(|(now, before)| now != before);
        let died = changed().filter(|(now, _)| *now == "0x0").count();
        (changed().count() - died, died)
    }
}

fn refs(shop: &mut Shop, handles: &Value) -> Vec<Value> {
    items(&shop.server.call("ref.get", json!({ "handles": handles }))["refs"]).to_vec()
}

fn handles_follow_the_copying_collector(is_threaded: bool) {
    for generations in ["-G1", "-G2", "-G3"] {
        let mut held = Held::of(Shop::quiet(is_threaded, &[generations]));
        assert_eq!(held.after(&["drop 10", "minor"]), (900, 100), "{generations}");
        held.after(&["minor", "minor"]);
        assert_eq!(held.after(&["drop 5", "major"]), (800, 100), "{generations}");
        assert_eq!(held.after(&["major", "minor", "drop 4", "major"]).1, 200, "{generations}");
        assert_eq!(held.shop.ask("session.stats")["lost"], 0);
        held.shop.assert_sound(generations);
    }
}

fn handles_follow_the_compactor_and_the_sweeper(is_threaded: bool) {
    for (flag, slides) in [("-c", true), ("-w", false)] {
        let mut held = Held::of(Shop::quiet(is_threaded, &[flag]));
        assert_eq!(held.after(&["thunks 500", "park", "major", "major"]), (1000, 0), "{flag}");
        let (moved, died) = held.after(&["drop 5", "major"]);
        assert!(died == 200 && (moved > 400) == slides, "{flag}: {moved} moved, and {died} died");
        assert_eq!(held.after(&["drop 2", "forget", "major", "major"]).1, 400, "{flag}");
        held.shop.assert_sound(flag);
        assert_eq!(count(&held.shop.ask("heap.histogram"), ITEM), 400, "{flag}");
    }
}

fn handles_follow_while_the_program_collects_and_pauses_fall_anywhere(is_threaded: bool) {
    let mut held = Held::of(Shop::start(is_threaded, &["-A4m"]));
    held.shop.order(&["toil", "toil"]);
    let started = |shop: &mut Shop| shop.ask("heap.state")["gcStarted"].as_u64().unwrap();
    let (first, mut pauses) = (started(&mut held.shop), 0);
    while pauses < rounds(40, 2000) || started(&mut held.shop) < first + 40 {
        held.shop.order(&["major"][..usize::from(pauses % 10 == 9)]);
        held.shop.ask("target.pause");
        held.shop.ask("heap.state");
        held.shop.ask("target.resume");
        pauses += 1;
    }
    assert_eq!(held.after(&["rest", "major", "major"]).1, 0);
}

fn pinned_arrays_and_compact_regions_stay_until_they_die(is_threaded: bool) {
    let mut shop = Shop::quiet(is_threaded, &[]);
    let before = shop.find("ARR_WORDS (pinned)");
    shop.order(&["pin 640 1", "region 5000", "major"]);
    // The first block and the last have arrays of the runtime's library too.
    let mut addresses = shop.find("ARR_WORDS (pinned)");
    addresses.retain(|address| !before.contains(address));
    let is_inner = |it: &String| shop.server.call("object.read", json!({ "address": it }))["fields"][0]["value"] == 200;
    let mut addresses = Vec::from_iter(addresses.into_iter().filter(is_inner));
    assert_eq!(addresses.len(), 2);
    addresses.extend(shop.find("Main.Node"));
    let handles = shop.server.call("ref.make", json!({ "addresses": addresses }))["handles"].take();
    shop.order(&["minor", "major"]);
    assert_eq!(json!(Vec::from_iter(refs(&mut shop, &handles).iter().map(|it| &it["address"]))), json!(addresses));
    shop.order(&["forget", "major"]);
    assert_eq!(refs(&mut shop, &handles).iter().filter(|it| it["status"] == "dead").count(), 5002);
}

fn collections_stop_at_each_phase(is_threaded: bool) {
    let mut held = Held::of(Shop::quiet(is_threaded, &[]));
    for order in ["minor", "major"] {
        held.shop.server.call("target.stopAt", json!({ "phases": ["analyzing", "reclaiming", "mutating"] }));
        held.shop.subject.send(order);
        for (phase, moved) in [("analyzing", false), ("reclaiming", true), ("mutating", true)] {
            assert_eq!(held.shop.server.notification("target.stopped")["phase"], phase);
            assert_eq!(held.shop.ask("heap.state")["phase"], phase);
            let first = refs(&mut held.shop, &held.handles).remove(0);
            assert_eq!((&first["status"], first["address"] != held.addresses[0]), (&json!("live"), moved), "{phase}");
            held.shop.assert_sound(phase);
            assert_eq!(count(&held.shop.ask("heap.histogram"), ITEM), 1000, "{phase}");
            if phase == "mutating" {
                held.shop.server.call("target.stopAt", json!({ "phases": [] }));
            }
            held.shop.ask("target.resume");
        }
        assert_eq!(held.shop.subject.line(), "done");
        assert_eq!(held.after(&[]), (1000, 0));
    }
}

fn a_watchpoint_moves_with_its_closure(is_threaded: bool) {
    let Held { mut shop, addresses, .. } = Held::of(Shop::quiet(is_threaded, &[]));
    let stock = shop.server.call("object.read", json!({ "address": addresses[501] }))["fields"][0]["value"].take();
    let handle = shop.server.call("ref.make", json!({ "addresses": [stock] }))["handles"][0].take();
    shop.server.call("watch.add", json!({ "handle": handle, "field": "var" }));
    for (stock, order) in [("1000", "yield"), ("2000", "minor"), ("3000", "major")] {
        shop.order(&[order, "restock 500 0", "restock 502 0"]);
        assert_eq!(shop.server.notified("target.stopped"), [] as [Value; 0]);
        shop.subject.send(&format!("restock 501 {stock}"));
        let stopped = shop.server.notification("target.stopped");
        assert!(
            stopped["reason"] == "watch" && stopped["frames"][0]["function"].to_string().contains("Main."),
            "{stopped}"
        );
        assert_eq!(shop.server.call("object.read", json!({ "handle": handle }))["fields"][0]["text"], stock);
        shop.ask("target.resume");
        assert_eq!(shop.subject.line(), "done");
    }
    shop.order(&["drop 3", "major"]);
    assert_eq!(shop.server.notification("watch.ended")["status"], "dead");
}
