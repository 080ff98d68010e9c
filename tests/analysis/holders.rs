//! Who still holds an address.

use std::fs;
use std::process::Command;

use tospace_testkit::vms::semispace;
use tospace_testkit::*;

use crate::{Memory, columns, orders, shop};

#[test]
fn every_order_holds_its_customer_in_compressed_form() {
    let mut shop = shop(21, "G1", &[]);
    shop.run("full");
    let (offset, customer) = (Memory::of(&shop).customer_offset(&mut shop), shop.ask("address customer"));
    let mut orders = orders(&mut shop);
    orders.sort_unstable();
    let found = Server::attached(shop.pid()).call("heap.holders", json!({ "address": customer }));
    let mut rows = columns(&found["holders"], &["type", "kind", "holder", "slot", "name"]);
    assert!(rows.iter().any(|row| row[0] == "java.lang.Class" && row[4].as_str().unwrap().contains("customer")));
    rows.retain(|row| row[0] == "Shop$Order");
    let expected =
        orders.iter().map(|&order| json!(["Shop$Order", "field", hex(order), hex(order + offset), "customer"]));
    assert_eq!((rows, &found["complete"]), (expected.collect(), &json!(true)));
}

#[test]
fn a_stale_address_is_found_in_a_field_a_register_a_frame_a_global_and_a_malloc_block() {
    let folder = tempdir().unwrap();
    let (pipe, core) = (folder.path().join("pipe"), folder.path().join("core").display().to_string());
    output_of(Command::new("mkfifo").arg(&pipe));
    let keeper = cc("test-vms/analysis/keeper.c", &["-shared", "-fPIC"]);
    let mut command = semispace().command(&[r#"p = pair(nil, "lost"); bug("field-not-scanned")"#]);
    let mut vm = Subject::ready(command.env("LD_PRELOAD", keeper).env("KEEPER_PIPE", &pipe));
    let stale = hex(vm.address_of("p.tail"));
    fs::write(&pipe, &stale).unwrap();
    let kept = vm.line();
    let ["kept", thread, global, block, local] = kept.split(' ').collect::<Vec<_>>()[..] else { panic!("{kept}") };
    let thread: u32 = thread.parse().unwrap();
    let waits = || fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap().contains(&stale).then_some(());
    eventually("the keeper to wait", waits);
    vm.run("gc()");

    let pair = vm.address_of("p");
    let expected = [
        json!(["field", hex(pair + 16), hex(pair), "tail", null]),
        json!(["register", null, null, "rdi", thread]),
        json!(["stack", local, null, "keep_on_stack", thread]),
        json!(["global", global, null, "kept_globally+0x8", null]),
        json!(["malloc", hex(unhex(block) + 24), block, "offset 24 of 40 bytes", null]),
    ];
    run(["dump", &vm.arg(), &core]).ok();
    for target in [vm.arg(), core] {
        let found = run(["holders", "--json", &target, &stale]).json();
        let rows = columns(&found["holders"], &["kind", "slot", "holder", "name", "thread"]);
        assert!(expected.iter().all(|row| rows.contains(row)), "{expected:?}\n{rows:?}");
        assert_eq!(rows.iter().filter(|row| row[0] == "field").count(), 1);
        assert_eq!(found["complete"], true);
    }
}
