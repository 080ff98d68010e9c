//! Damage that is planted in a stock JVM.

use tospace_testkit::*;

use crate::{COLLECTORS, Memory, columns, orders, shop};

#[test]
fn three_bad_pointers_and_a_smashed_header_give_four_findings_live_and_in_a_core() {
    for (jdk, collector) in COLLECTORS {
        let mut shop = shop(jdk, collector, &[]);
        shop.run("full");
        let memory = Memory::of(&shop);
        let (offset, mut orders) = (memory.customer_offset(&mut shop), orders(&mut shop));
        orders.sort_unstable();
        let mut server = Server::attached(shop.pid());
        assert_eq!(server.call("heap.verify", json!({}))["findings"], json!([]));
        let state = server.call("heap.state", json!({}));
        let has_room = |space: &&Value| address(&space["end"]) - address(&space["top"]) >= 1 << 20;
        let free = address(
            &items(&state["spaces"]).iter().filter(has_room).max_by_key(|it| it["used"].as_u64()).unwrap()["end"],
        ) - 64;

        let mut expected = vec![json!(["bad-header", hex(orders[500]), null, hex(0x4141_4141_4141_4141)])];
        for offset in [0, 4, 8] {
            memory.set(orders[500] + offset, 0x4141_4141);
        }
        let bad =
            [(100, orders[7] + 8, "interior-pointer"), (200, free, "free-pointer"), (900, 0x1000, "wild-pointer")];
        for (index, value, kind) in bad {
            memory.set(orders[index] + offset, value as u32);
            expected.push(json!([kind, hex(orders[index]), "customer", hex(value)]));
        }
        let folder = tempdir().unwrap();
        let core = folder.path().join("core").display().to_string();
        run(["dump", &shop.arg(), &core]).ok();
        for target in [shop.arg(), core] {
            let ran = run(["verify", "--json", &target]);
            let findings = &serde_json::from_str::<Value>(&ran.stdout).unwrap()["findings"];
            assert_eq!(
                (ran.status, columns(findings, &["kind", "holder", "field", "value"])),
                (Some(1), expected.clone())
            );
            assert!((orders[499]..orders[500]).contains(&address(&findings[0]["neighbour"])), "{findings}");
        }
    }
}

#[test]
fn smashed_headers_that_lie_close_together_are_each_found() {
    let mut shop = shop(21, "Serial", &[]);
    shop.run("full");
    let (memory, mut orders) = (Memory::of(&shop), orders(&mut shop));
    orders.sort_unstable();
    let smashed = [orders[500], orders[502], orders[505]];
    for order in smashed {
        memory.set(order + 8, 0);
    }
    let verified = Server::attached(shop.pid()).call("heap.verify", json!({}));
    assert_eq!(columns(&verified["findings"], &["kind", "holder"]), smashed.map(|it| json!(["bad-header", hex(it)])));
}

#[test]
fn a_bad_class_pointer_or_length_is_reported_with_its_own_offset_and_value() {
    let mut shop = shop(25, "Serial", &[]);
    shop.run("full");
    let (memory, order, array) = (Memory::of(&shop), orders(&mut shop)[500], unhex(&shop.ask("address orders")));
    for (object, offset, kind, field) in [(order, 8, "bad-header", "class pointer"), (array, 12, "bad-size", "length")]
    {
        let old = memory.set(object + offset, 0x7bad_0000);
        let verified = Server::attached(shop.pid()).call("heap.verify", json!({}));
        let found = columns(&verified["findings"], &["kind", "holder", "offset", "field", "value"]);
        assert_eq!(found[0], json!([kind, hex(object), offset, field, "0x7bad0000"]), "{verified}");
        memory.set(object + offset, old);
    }
}

#[test]
fn a_class_whose_pointer_map_is_damaged_makes_answers_incomplete() {
    let mut shop = shop(21, "Serial", &["-XX:-UseCompressedClassPointers"]);
    let (memory, order) = (Memory::of(&shop), orders(&mut shop)[0]);
    // The map is an offset and a count, for the three references that end an order. It comes after the class's tables.
    let (class, customer) = (memory.word(order + 8), memory.customer_offset(&mut shop));
    let map = (class + 256..class + 2048).step_by(8).find(|&at| memory.word(at) == 3 << 32 | (customer - 4)).unwrap();
    memory.set(map + 4, 1 << 20);
    let (mut server, customer) = (Server::attached(shop.pid()), hex(memory.get(order + customer).into()));
    for (method, params) in
        [("heap.retained", json!({})), ("heap.verify", json!({})), ("heap.referrers", json!({ "address": customer }))]
    {
        let answer = server.call(method, params);
        assert!(answer["complete"] == false && answer["gaps"].to_string().contains("Shop$Order"), "{method}: {answer}");
    }
}

#[test]
fn a_bad_static_field_is_one_finding() {
    let mut shop = shop(17, "G1", &[]);
    let customer = shop.ask("address customer");
    let mut server = Server::attached(shop.pid());
    let roots = server.call("heap.roots", json!({}));
    let root = items(&roots["roots"]).iter().find(|root| root["name"] == "Shop.customer").unwrap();
    assert_eq!(root["address"], customer);
    assert_eq!(u64::from(Memory::of(&shop).set(address(&root["slot"]), 0x1000)), unhex(&customer));
    let verified = server.call("heap.verify", json!({}));
    assert_eq!(columns(&verified["findings"], &["kind", "field"]), [json!(["bad-root", "Shop.customer"])]);
}
