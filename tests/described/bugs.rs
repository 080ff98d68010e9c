//! Each of the VMs' switchable bugs is named with its holder, and is not reported while it is switched off.

use tospace_testkit::vms::{Vm, generational, semispace};
use tospace_testkit::{Server, Subject, Value, hex, items, json};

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
