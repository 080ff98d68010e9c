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
        let has_room = |space: &&Value| address(&space["end"]) - address(&space["top"]) > 1 << 20;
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
