//! Objects that survive where they are, by a mark bit or a copy that failed, and a card table.

use tospace_testkit::vms::generational;
use tospace_testkit::{Server, eventually, hex, json, rounds};

use crate::{census, hold, sorted, whereabouts};

const OLD_AND_YOUNG: &str = "old = nodes(50); minor(); young = nodes(50); old[0].data = young[40]";

#[test]
fn marked_objects_and_those_that_forward_to_themselves_stay() {
    for barrier in [None, Some("--cards")] {
        let mut vm = generational().start(&Vec::from_iter(barrier.into_iter().chain([OLD_AND_YOUNG])));
        let mut server = Server::attached(vm.pid());
        let before = [vm.addresses_in("old"), vm.addresses_in("young")].concat();
        let handles = hold(&mut server, &before);
        vm.run("old[7] = nil; young[45] = nil; sweep(20)");
        let after = [vm.addresses_in("old"), vm.addresses_in("young")].concat();
        assert_eq!(whereabouts(&mut server, &handles), after);
        let stayed = |part: std::ops::Range<usize>| part.filter(|&index| before[index] == after[index]).count();
        assert_eq!([stayed(0..50), stayed(50..100)], [49, 30]);
        assert_eq!(census(&mut server), sorted(vm.ask("count()").split(' ')));
        let verified = server.call("heap.verify", json!({}));
        assert_eq!(json!([verified["findings"], verified["complete"]]), json!([[], true]));
        for collection in ["minor()", "sweep(0)", "gc()"] {
            vm.run(collection);
            assert_eq!(whereabouts(&mut server, &handles), [vm.addresses_in("old"), vm.addresses_in("young")].concat());
        }
    }
}

#[test]
fn collections_in_place_can_be_paused_anywhere() {
    let mut vm = generational().start(&["--cards", "l = list(3000)", OLD_AND_YOUNG]);
    let mut server = Server::attached(vm.pid());
    let handles = hold(&mut server, &[vm.addresses_in("old"), vm.addresses_in("young")].concat());
    let mut in_collection = 0;
    eventually("pauses in collections", || {
        vm.send(&["garbage(20); sweep(1)"; 30].join("; "));
        server.call("target.pause", json!({}));
        let state = server.call("heap.state", json!({}));
        assert_eq!(server.call("heap.verify", json!({}))["findings"], json!([]), "{state}");
        if state["phase"] != "reclaiming" {
            assert!(census(&mut server).iter().any(|row| row.starts_with("Node:3100:")), "{state}");
        }
        server.call("target.resume", json!({}));
        assert_eq!(vm.line(), "ok");
        in_collection += usize::from(state["phase"] != "mutating");
        (in_collection >= rounds(3, 200)).then_some(())
    });
    assert_eq!(whereabouts(&mut server, &handles), [vm.addresses_in("old"), vm.addresses_in("young")].concat());
}

#[test]
fn a_store_that_marks_no_card_is_named() {
    let mut vm = generational().start(&["--cards", r#"v = vector(100); minor(); v[0] = "recorded""#]);
    let mut server = Server::attached(vm.pid());
    assert_eq!(server.call("heap.verify", json!({}))["findings"], json!([]));
    vm.run(r#"bug("missing-barrier"); v[1] = "on the same card"; v[90] = "lost""#);
    let found = server.call("heap.verify", json!({}))["findings"].take();
    let parts = json!([found[0]["kind"], found[0]["holder"], found[0]["field"], found[1]]);
    assert_eq!(parts, json!(["missing-barrier", hex(vm.address_of("v")), "[90]", null]));
}
