//! Old objects of a stock JVM that point to young ones, with and without the collector's knowledge.

use std::time::Duration;

use tospace_testkit::*;

use crate::{Memory, columns, orders, shop};

const CARD: u64 = 512;
const ELEMENTS: u64 = 16;

#[test]
fn a_store_that_skips_the_barrier_is_found() {
    for (jdk, collector) in [(25, "Serial"), (17, "Parallel"), (17, "G1"), (21, "G1"), (25, "G1")] {
        let mut shop = shop(jdk, collector, &[]);
        for order in ["full", "young 1", "parcels 1"] {
            shop.run(order);
        }
        let memory = Memory::of(&shop);
        let (offset, holder) = (memory.customer_offset(&mut shop), orders(&mut shop)[500]);
        let young = unhex(&shop.ask("address parcels"));
        memory.set(holder + offset, young as u32);
        let verified = Server::attached(shop.pid()).call("heap.verify", json!({}));
        let expected = json!(["missing-barrier", hex(holder), "Shop$Order", offset, hex(young)]);
        assert_eq!(columns(&verified["findings"], &["kind", "holder", "holderType", "offset", "value"]), [expected]);
    }
}

/// A JVM with old arrays, whose G1 refines every card as soon as it can.
fn ledger(jdk: u32, more: &[&str]) -> Subject {
    let eager: &[&str] = match jdk {
        17 => &[
            "-XX:-G1UseAdaptiveConcRefinement",
            "-XX:G1ConcRefinementRedZone=2",
            "-XX:G1ConcRefinementYellowZone=1",
            "-XX:G1ConcRefinementGreenZone=0",
            "-XX:G1ConcRSLogCacheSize=0",
        ],
        _ => &["-XX:G1RSetUpdatingPauseTimePercent=0"],
    };
    let mut shop = shop(jdk, "G1", &[eager, more].concat());
    // G1 learns from its first collections how many cards it may leave for the next.
    for order in ["call Ledger.open", "full", "call Ledger.post", "young 2", "call Ledger.post", "young 2"] {
        shop.run(order);
    }
    shop
}

/// Whether G1 has cleaned the first card of each page, so that only its card sets know of those pointers.
fn are_refined(memory: &Memory, server: &mut Server, pages: &[u64]) -> bool {
    let table = address(&server.call("heap.state", json!({}))["descriptors"]["cardTable"]);
    let words: Vec<_> = (0..16).map(|index| memory.word(table + 8 * index)).collect();
    // The table starts with the heap's range, and has both its first entry and the one for address zero.
    let base = words.iter().find(|&&word| word > 1 << 32 && words.contains(&(word + words[1] / CARD))).unwrap();
    pages.iter().all(|page| memory.get(base + page / CARD) as u8 == 0xff)
}

fn verify_at_rest(server: &mut Server) -> Value {
    let mut verified = server.call("heap.verify", json!({}));
    assert_eq!(verified["complete"], true, "{verified}");
    verified["findings"].take()
}

#[test]
fn every_form_of_card_set_tells_its_cards_from_their_neighbours() {
    for (jdk, coarse) in [(17, None), (17, Some("-XX:G1RSetRegionEntries=1")), (21, None), (25, None)] {
        // The program itself refines, as it stores, and no card is left marked by a collection.
        let flags = [&["-XX:G1ConcRefinementThreads=0", "-XX:MaxTenuringThreshold=0"], coarse.as_slice()].concat();
        let mut shop = ledger(jdk, &flags);
        shop.run("call Ledger.post");
        let pages: Vec<_> = shop.ask("addresses Ledger.pages").split(' ').map(unhex).collect();
        let young = unhex(&shop.ask("address Ledger.entry"));
        let (mut server, memory) = (Server::attached(shop.pid()), Memory::of(&shop));
        assert!(are_refined(&memory, &mut server, &pages[..6]), "JDK {jdk}");
        assert_eq!(verify_at_rest(&mut server), json!([]), "JDK {jdk}");
        if coarse.is_some() {
            continue;
        }
        // The program has stored into the cards before these, and into none of these.
        let offsets = [ELEMENTS + CARD, ELEMENTS + 1001 * CARD];
        let mut skipped: Vec<_> = pages[..5].iter().flat_map(|&page| offsets.map(|offset| (page, offset))).collect();
        skipped.sort_unstable();
        skipped.iter().for_each(|(page, offset)| assert_eq!(memory.set(page + offset, young as u32), 0));
        let expected: Vec<_> = skipped.iter().map(|&(page, by)| json!(["missing-barrier", hex(page), by])).collect();
        assert_eq!(columns(&verify_at_rest(&mut server), &["kind", "holder", "offset"]), expected, "JDK {jdk}");
    }
}

fn keeps_storing(mut shop: Subject) {
    shop.run("call Ledger.open");
    shop.run("call Ledger.trade");
    let (mut server, stops, mut gaps) = (Server::attached(shop.pid()), rounds(5, 200), Vec::new());
    for round in 0..stops {
        // This only spreads the stops.
        std::thread::sleep(Duration::from_micros(round as u64 * 7919 % 20_000));
        let verified = server.call("heap.verify", json!({}));
        assert_eq!(verified["findings"], json!([]), "round {round}");
        gaps.extend((verified["complete"] == false).then(|| verified["gaps"].clone()));
    }
    eprintln!("{} of {stops} answers had gaps, such as {:?}", gaps.len(), gaps.first());
    assert!(gaps.len() <= stops.div_ceil(20), "of {stops}: {gaps:#?}");
}

#[test]
fn stores_that_are_under_way_raise_no_alarm() {
    keeps_storing(shop(21, "Serial", &[]));
    keeps_storing(shop(25, "Parallel", &[]));
}

#[test]
fn cards_that_are_being_refined_raise_no_alarm() {
    for jdk in [17, 21, 25] {
        for refiners in ["-XX:G1ConcRefinementThreads=0", "-XX:G1ConcRefinementThreads=2"] {
            keeps_storing(ledger(jdk, &[refiners, "-Xms64m", "-Xmx64m", "-Xmn32m"]));
        }
    }
}
