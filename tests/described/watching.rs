//! Watchpoints, history and holders where references are 32-bit offsets and spaces are mapped anew.

use tospace_testkit::vms::generational;
use tospace_testkit::{Server, hex, items, json};

use crate::{fields, hold, status};

#[test]
fn a_watchpoint_is_silent_for_every_kind_of_collection() {
    let mut vm = generational().start(&[r#"p = pair("moves too", 1)"#]);
    let mut server = Server::attached(vm.pid());
    let handles = hold(&mut server, &[vm.address_of("p")]);
    // The collector writes the forwarding word over this field, and later the new address of its text.
    server.call("watch.add", json!({ "handle": handles[0], "field": "head" }));
    for (round, collection) in ["sweep(0)", "minor()", "minor()", "gc()", "sweep(9)", "gc(2)"].iter().enumerate() {
        vm.run(&format!("{collection}; p.tail = 5"));
        let pair = vm.address_of("p");
        vm.send(&format!(r#"p.head = "round {round}""#));
        let stopped = server.notification("target.stopped");
        assert_eq!(json!([stopped["reason"], stopped["frames"][0]["function"]]), json!(["watch", "store"]));
        assert_eq!(fields(&mut server, pair)[0], format!(r#"head="round {round}""#));
        server.call("target.resume", json!({}));
        assert_eq!(vm.line(), "ok");
    }
    vm.run("p = nil; gc()");
    assert_eq!(server.notification("watch.ended")["status"], "dead");
}

#[test]
fn a_stale_address_leads_to_its_object_and_to_who_holds_it() {
    let mut vm = generational().start(&[r#"t = "text"; p = pair(nil, t); bug("field-not-scanned")"#]);
    let (young, mut server) = (vm.address_of("t"), Server::attached(vm.pid()));
    vm.run("minor()");
    let promoted = vm.address_of("t");
    assert_eq!(status(&mut server, young)["staleForwardingTo"], hex(promoted));
    let holders = server.call("heap.holders", json!({ "address": hex(young) }))["holders"].take();
    let fields: Vec<_> = items(&holders).iter().filter(|it| it["kind"] == "field").collect();
    assert_eq!(
        json!([fields[0]["holder"], fields[0]["name"], fields.len()]),
        json!([hex(vm.address_of("p")), "tail", 1])
    );

    let handles = hold(&mut server, &[promoted]);
    vm.run("p = nil; gc()");
    let was = json!({ "handle": handles[0], "gc": 2, "address": hex(vm.address_of("t")) });
    assert_eq!(status(&mut server, promoted)["was"], was);
}
