//! Where an object has been, and who had an address.

use super::*;

#[test]
fn a_stale_address_leads_to_its_object_even_when_the_memory_is_reused() {
    let (mut vm, mut server) = vm("garbage(100); p = pair(1, 2); q = pair(3, 4)");
    let (mut places, doomed) = (vec![vm.address_of("p")], vm.address_of("q"));
    let (handle, dead) = (hold(&mut server, places[0]), hold(&mut server, doomed));
    for _ in 0..2 {
        vm.run("q = nil; gc()");
        places.push(vm.address_of("p"));
    }
    vm.run("v = nodes(500)");

    let entries = server.call("ref.history", json!({ "handles": [handle, dead] }))["histories"].take();
    let entry = |(gc, &place): (usize, &u64)| json!({ "gc": gc, "address": hex(place), "gap": false });
    assert_eq!(items(&entries[0]["entries"]), places.iter().enumerate().map(entry).collect::<Vec<_>>());
    assert_eq!(entries[1]["entries"], json!([entry((0, &doomed)), { "gc": 1, "gap": false }]));

    let asked = [places[0], places[1], doomed, places[2]].map(hex);
    let statuses = server.call("heap.statusAt", json!({ "addresses": asked }))["statuses"].take();
    assert_eq!((&statuses[0]["object"], &statuses[1]["object"]), (&json!("live"), &json!("dead")));
    for (index, gc) in [(0, 1), (1, 2)] {
        assert_eq!(statuses[index]["was"], json!({ "handle": handle, "gc": gc, "address": hex(places[2]) }));
    }
    assert_eq!(statuses[2]["was"], json!({ "handle": dead, "gc": 1 }));
    assert_eq!(statuses[3].get("was"), None);
}
