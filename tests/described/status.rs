//! What is at an address, in an object, and in the whole heap.

use tospace_testkit::vms::{generational, semispace};
use tospace_testkit::{Server, Value, address, hex, items, json, run};

use crate::{census, fields, sorted, status};

/// `memory object` of a status.
#[track_caller]
fn verdict(server: &mut Server, at: u64) -> String {
    let status = status(server, at);
    format!("{} {}", status["memory"].as_str().unwrap(), status["object"].as_str().unwrap())
}

fn space(server: &mut Server, at: u64) -> Value {
    let state = server.call("heap.state", json!({}));
    items(&state["spaces"])
        .iter()
        .find(|it| (address(&it["start"])..address(&it["end"])).contains(&at))
        .unwrap()
        .clone()
}

#[test]
fn every_kind_of_place_has_its_status_whether_or_not_freed_space_is_overwritten() {
    for mode in [&[][..], &["--debug"]] {
        let mut vm = semispace().start(mode);
        vm.run(r#"i = immortal("forever"); p = pair(node(1, nil, nil), 2)"#);
        let (root, child, immortal) = (vm.address_of("p"), vm.address_of("p.head"), vm.address_of("i"));
        let server = &mut Server::attached(vm.pid());
        let top = address(&space(server, root)["top"]);
        let outside = address(&server.call("heap.state", json!({}))["descriptors"]["heap"]);
        assert_eq!(verdict(server, root), "live live");
        assert!(root + 24 < top, "the rest of the allocation buffer is below the mark");
        assert_eq!(verdict(server, root + 24), "free dead");
        assert_eq!(verdict(server, top), "free dead");
        assert_eq!(verdict(server, immortal), "live live");
        assert_eq!(verdict(server, immortal + 24), "free dead");
        assert_eq!(verdict(server, outside), "none dead");
        assert!(status(server, outside)["space"].is_string());
        assert_eq!(verdict(server, 8), "none dead");
        let inside = status(server, root + 19);
        let parts = json!([inside["origin"], inside["offset"], inside["field"], inside["type"]]);
        assert_eq!(parts, json!([hex(root), 19, "tail", "Pair"]));

        vm.ask("slow_gc()");
        server.call("target.pause", json!({}));
        let copy = address(&status(server, root)["forwardedTo"]);
        assert_eq!(verdict(server, root), "live forwarder");
        assert_eq!(verdict(server, child), "live live");
        assert_eq!(verdict(server, top), "free dead");
        assert_eq!(verdict(server, copy), "live live");
        assert_eq!(verdict(server, copy + 24), "free dead");
        assert_eq!(status(server, copy | 1)["forwardingWordTo"], hex(copy));
        server.call("target.resume", json!({}));

        vm.run("");
        assert_eq!(vm.address_of("p"), copy);
        assert_eq!(verdict(server, copy), "live live");
        assert_eq!([root, child, top].map(|at| verdict(server, at)), ["dead dead"; 3]);
        assert_eq!(verdict(server, immortal), "live live");
    }
}

#[test]
fn a_word_that_looks_like_a_header_starts_no_object() {
    let mut vm = semispace().start(&["n = node(0, nil, nil)"]);
    let mut server = Server::attached(vm.pid());
    let pair = vm.ask("p = pair(1, 2); address(p)");
    let header = server.call("memory.read", json!({ "address": pair, "length": 8 }));
    let header = u64::from_str_radix(header["hex"].as_str().unwrap(), 16).unwrap().swap_bytes();
    let node = vm.address_of("n");
    vm.run(&format!("poke(n, 8, {header})"));
    let status = status(&mut server, node + 8);
    assert_eq!(json!([status["origin"], status["type"], status["field"]]), json!([hex(node), "Node", "id"]));
}

#[test]
fn a_header_before_the_address_belongs_to_its_object() {
    let mut vm = generational().start(&["a = pair(1, 2); n = node(5, nil, nil)"]);
    let (node, mut server) = (vm.address_of("n"), Server::attached(vm.pid()));
    let header = status(&mut server, node - 8);
    assert_eq!(json!([header["origin"], header["offset"], header["space"]]), json!([hex(node), -8, "nursery"]));
    assert_eq!(status(&mut server, node + 4)["field"], "data");
}

#[test]
fn fields_are_read_by_name_in_both_vms() {
    let program = r#"v = vector(3); v[0] = -5; v[2] = 0; p = pair("héllo", 2.5); n = node(-7, nil, v)"#;
    for vm in [semispace(), generational()] {
        let mut vm = vm.start(&[program]);
        let server = &mut Server::attached(vm.pid());
        assert_eq!(fields(server, vm.address_of("v")), ["[0]=-5", "[1]=null", "[2]=0"]);
        assert_eq!(fields(server, vm.address_of("p")), ["head=\"héllo\"", "tail=2.5"]);
        let data = format!("data={}", hex(vm.address_of("v")));
        assert_eq!(sorted(fields(server, vm.address_of("n"))), [&*data, "id=-7", "next=null"]);
        let path = server.call("heap.pathToRoot", json!({ "address": hex(vm.address_of("p.tail")) }));
        assert_eq!(json!([path["root"]["name"], path["path"][0]["field"]]), json!(["p", "tail"]));
    }
}

#[test]
fn an_immortal_object_is_a_root() {
    let mut vm = semispace().start(&[r#"i = immortal(pair("kept", nil)); gc()"#]);
    let text = vm.address_of("i.head");
    vm.run("i = nil");
    let path = Server::attached(vm.pid()).call("heap.pathToRoot", json!({ "address": hex(text) }));
    assert_eq!(json!([path["root"]["name"], path["path"][0]["field"]]), json!(["immortal", "head"]));
}

#[test]
fn the_histogram_is_the_vms_own_count() {
    let program =
        r#"l = list(200000); v = nodes(500); t = "text"; e = ""; z = vector(0); garbage(999); p = pair(1, 2)"#;
    for (vm, args) in
        [(semispace(), &["--heap", "16M", program, "churn(3); gc(2); stop()"][..]), (generational(), &[program])]
    {
        let mut vm = vm.start(args);
        // The VM's count retires the allocation buffers, so tospace goes first.
        let ours = census(&mut Server::attached(vm.pid()));
        assert_eq!(ours, sorted(vm.ask("count()").split(' ')));
    }
}

#[test]
fn the_command_line_needs_no_flag() {
    let mut vm = semispace().start(&["p = pair(1, 2)"]);
    let answer = run(["status", &vm.arg(), &hex(vm.address_of("p")), "--json"]).json();
    assert_eq!(json!([answer["statuses"][0]["object"], answer["statuses"][0]["type"]]), json!(["live", "Pair"]));
}
