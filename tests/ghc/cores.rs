//! Cores, from tospace and from the kernel.

use std::path::Path;

use tospace_testkit::{Server, Subject, dumpable, ghc, items, json, rounds, tempdir};

use crate::{ITEM, Shop, count, threaded_or_not};

threaded_or_not!(a_dump_answers_as_the_process_did, the_kernels_cores_of_a_busy_program_raise_no_false_alarm);

fn opened(path: &Path) -> Server {
    let mut server = Server::start();
    assert_eq!(server.call("target.openCore", json!({ "path": path }))["runtime"], "ghc");
    server
}

fn a_dump_answers_as_the_process_did(is_threaded: bool) {
    let (mut shop, folder) = (Shop::quiet(is_threaded, &[]), tempdir().unwrap());
    shop.order(&["make", "drop 2", "major", "tokens", "park", "catalog 300", "pin 100 3"]);
    let (addresses, path) = (shop.printed("addresses"), folder.path().join("core"));
    shop.server.call("target.pause", json!({ "betweenCollections": true }));
    shop.server.call("heap.dump", json!({ "path": path }));
    let mut core = opened(&path);
    assert_eq!(count(&core.call("heap.histogram", json!({})), ITEM), 500);
    assert_eq!(core.call("object.read", json!({ "address": addresses[41] }))["fields"][1]["text"], "item 41");
    assert_eq!(
        items(&core.call("heap.statusAt", json!({ "addresses": addresses }))["statuses"]),
        shop.statuses(&addresses)
    );
    for (method, part) in
        [("heap.histogram", "types"), ("heap.roots", "roots"), ("heap.verify", "objects"), ("heap.leaks", "reachable")]
    {
        assert_eq!(core.call(method, json!({}))[part], shop.ask(method)[part], "{method}");
    }
}

/// A signal stops a thread at any instruction, and nothing can let it run on.
fn the_kernels_cores_of_a_busy_program_raise_no_false_alarm(is_threaded: bool) {
    let (wanted, mut complete) = (rounds(2, 100), 0);
    for _ in 0..30 + 2 * wanted {
        let folder = tempdir().unwrap();
        let mut subject = Subject::ready(&mut dumpable(&ghc::shop(is_threaded, &[]), folder.path()));
        ["make", "toil", "major", "yield"].iter().for_each(|order| assert_eq!(subject.ask(order), "done"));
        let mut core = opened(&subject.kernel_core(folder.path()));
        assert_eq!(core.call("heap.verify", json!({}))["findings"], json!([]));
        let histogram = core.call("heap.histogram", json!({}));
        // A thread that was stopped while it rewrote a stack leaves a gap. Such a core does not count.
        if histogram["complete"] == true {
            assert_eq!(count(&histogram, ITEM), 1000);
            complete += 1;
        }
        if complete == wanted {
            return;
        }
    }
    panic!("only {complete} cores gave a complete answer");
}
