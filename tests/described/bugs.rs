//! Each of the VMs' switchable bugs is named with its holder, and is not reported while it is switched off.

use tospace_testkit::vms::{Vm, generational, semispace};
use tospace_testkit::{Server, Subject, Value, hex, items, json, tempdir};

/// Runs `before`, and then `after` with the bug on. Gives the only finding.
fn finding(vm: &Vm, before: &str, bug: &str, after: &str) -> (Subject, Value) {
    let verify = |vm: &Subject| Server::attached(vm.pid()).call("heap.verify", json!({}));
    let healthy = verify(&vm.start(&[before, after]));
    assert_eq!(json!([healthy["findings"], healthy["complete"]]), json!([[], true]));
    let vm = vm.start(&[before, &format!("bug({bug:?})"), after]);
    let found = verify(&vm);
    let [finding] = items(&found["findings"]) else { panic!("{bug}: {found}") };
    (vm, finding.clone())
}

#[test]
fn a_forgotten_root() {
    for (vm, name) in [(semispace(), "CACHE"), (generational(), "heap.cache")] {
        let (_, found) = finding(&vm, "cache(pair(1, 2))", "forgotten-root", "gc()");
        assert_eq!(json!([found["kind"], found["field"]]), json!(["bad-root", name]));
    }
}

#[test]
fn a_field_that_is_not_scanned() {
    for (vm, kind) in [(semispace(), "stale-pointer"), (generational(), "free-pointer")] {
        let (mut vm, found) = finding(&vm, r#"p = pair(nil, "lost")"#, "field-not-scanned", "gc()");
        assert_eq!(
            json!([found["kind"], found["holder"], found["field"]]),
            json!([kind, hex(vm.address_of("p")), "tail"])
        );
    }
}

#[test]
fn a_missing_barrier() {
    let (mut vm, found) = finding(&generational(), "p = pair(1, 2); minor()", "missing-barrier", r#"p.head = "young""#);
    let expected = json!(["missing-barrier", hex(vm.address_of("p")), "head", hex(vm.address_of("p.head"))]);
    assert_eq!(json!([found["kind"], found["holder"], found["field"], found["value"]]), expected);
}

#[test]
fn a_wrong_size() {
    let after = r#"t = "sixteen letters."; p = pair(1, 2)"#;
    let (mut vm, found) = finding(&semispace(), "gc()", "wrong-size", after);
    assert_eq!(json!([found["kind"], found["holder"]]), json!(["bad-size", hex(vm.address_of("t"))]));
    // Nothing else tells this text's size, so the damage shows in what is then taken for the next header.
    let (mut vm, found) = finding(&generational(), "gc()", "wrong-size", after);
    assert_eq!(json!([found["kind"], found["neighbour"]]), json!(["bad-header", hex(vm.address_of("t"))]));
}

#[test]
fn an_overrun() {
    for vm in [semispace(), generational()] {
        let (mut vm, found) = finding(&vm, "v = vector(2); p = pair(1, 2); q = pair(3, 4)", "overrun", "v[2] = 0");
        let expected = json!(["bad-header", hex(vm.address_of("p")), hex(vm.address_of("v"))]);
        assert_eq!(json!([found["kind"], found["holder"], found["neighbour"]]), expected);
    }
}

#[test]
fn every_kind_of_damage_is_reported_in_one_pass_and_in_a_core() {
    let mut vm = semispace().start(&["v = nodes(100); gc()"]);
    let vacated = vm.addresses_in("v")[3];
    vm.run("gc()");
    let nodes = vm.addresses_in("v");
    let free = nodes[99] + (64 << 10);
    // A node has its header, its id, and then `next`.
    let pokes =
        [(10, 16, vacated), (20, 16, free), (30, 16, nodes[0] + 8), (40, 16, 4096), (60, 0, nodes[61] | 1), (80, 0, 0)];
    for (node, offset, word) in pokes {
        vm.run(&format!("poke(v[{node}], {offset}, {word})"));
    }
    let kinds =
        ["stale-pointer", "free-pointer", "interior-pointer", "wild-pointer", "leftover-forwarder", "bad-header"];
    let expected =
        kinds.iter().zip(pokes).map(|(kind, (node, ..))| json!([kind, hex(nodes[node]), hex(nodes[node - 1])]));
    let (mut core, folder) = (Server::start(), tempdir().unwrap());
    core.call("target.openCore", json!({ "path": vm.gcore(folder.path()) }));
    for mut server in [Server::attached(vm.pid()), core] {
        let found = server.call("heap.verify", json!({}))["findings"].take();
        let mut found: Vec<_> =
            items(&found).iter().map(|it| json!([it["kind"], it["holder"], it["neighbour"]])).collect();
        found.sort_by_key(|it| it[1].to_string());
        assert_eq!(found, Vec::from_iter(expected.clone()));
    }
}
