//! Cores, from gdb and from tospace.

use std::process::Command;

use tospace_testkit::{Server, items, json, output_of, rounds, tempdir};

use crate::{ITEM, Shop, count, on_each_version};

on_each_version!(a_core_answers_as_the_process_did, cores_of_a_busy_program_raise_no_false_alarm);

fn opened(path: &std::path::Path) -> Server {
    let mut server = Server::start();
    assert_eq!(server.call("target.openCore", json!({ "path": path }))["runtime"], "ocaml");
    server
}

fn a_core_answers_as_the_process_did(version: &str) {
    let (mut shop, folder) = (Shop::start(version), tempdir().unwrap());
    shop.order(&["make", "minor", "drop 2", "major", "stock zoo", "keep"]);
    let (zoo, path) = (shop.printed("zoo"), folder.path().join("core"));
    shop.server.call("heap.dump", json!({ "path": path }));
    let mut core = opened(&path);
    assert_eq!(count(&core.call("heap.histogram", json!({})), ITEM), 500);
    assert_eq!(core.call("object.read", json!({ "address": zoo[0] }))["text"], "café 42");
    assert_eq!(items(&core.call("heap.statusAt", json!({ "addresses": zoo }))["statuses"]), shop.statuses(&zoo));
    for (method, part) in [("heap.histogram", "types"), ("heap.roots", "roots"), ("heap.verify", "objects")] {
        assert_eq!(core.call(method, json!({}))[part], shop.ask(method)[part], "{method}");
    }
}

/// gdb stops a thread at any instruction, and nothing can let it run on.
fn cores_of_a_busy_program_raise_no_false_alarm(version: &str) {
    let folder = tempdir().unwrap();
    // gdb writes out all that is reserved, which by default is 128 minor heaps, and an arena for each thread.
    let mut command = Command::new(tospace_testkit::ocaml::shop(version));
    let mut shop = Shop::of(command.env("OCAMLRUNPARAM", "d=2").env("MALLOC_ARENA_MAX", "1"));
    shop.order(&["make", "toil"]);
    let (wanted, mut complete) = (rounds(2, 100), 0);
    for _ in 0..30 + 5 * wanted {
        let path = folder.path().join("core");
        let save = format!("gcore {}", path.display());
        output_of(Command::new("gdb").args(["-nx", "-batch", "-readnever", "-p", &shop.subject.arg(), "-ex", &save]));
        let mut core = opened(&path);
        assert_eq!(core.call("heap.verify", json!({}))["findings"], json!([]));
        let histogram = core.call("heap.histogram", json!({}));
        // A thread that was stopped while it changed the heap's shape leaves a gap. Such a core does not count.
        if histogram["complete"] == true {
            assert_eq!(count(&histogram, ITEM), 1000);
            complete += 1;
        }
        assert!(count(&histogram, ITEM) <= 1000);
        if complete == wanted {
            return;
        }
    }
    panic!("only {complete} cores gave a complete answer");
}
