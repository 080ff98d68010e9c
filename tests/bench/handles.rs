//! Many handles, and handles through very many collections.

use tospace_testkit::bench::{at_most, median, seconds};
use tospace_testkit::*;

use crate::analysis::MB;

fn resident_bytes(pid: u32) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<f64>().unwrap() * 1024.0
}

fn descriptors(pid: u32) -> usize {
    std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

pub fn million() {
    million_made("in order", |_| {});
    million_made("at random", |addresses| fastrand::Rng::with_seed(1).shuffle(addresses));
}

fn million_made(order: &str, arrange: impl Fn(&mut [u64])) {
    const HANDLES: usize = 1_000_000;
    let mut vm = vms::semispace().start(&["--heap", "64M", &format!("v = nodes({HANDLES}); gc(2)")]);
    let alone = median(9, || seconds(|| vm.run("gc()")));
    let mut addresses = vm.addresses_in("v");
    arrange(&mut addresses);
    let mut server = Server::attached(vm.pid());
    server.call("heap.state", json!({}));
    let before = resident_bytes(server.pid());
    for some in addresses.chunks(10_000) {
        server.call("ref.make", json!({ "addresses": some.iter().copied().map(hex).collect::<Vec<_>>() }));
    }
    let held = resident_bytes(server.pid()) - before;
    let mut collect = || {
        let time = seconds(|| vm.run("gc()"));
        assert_eq!(items(&server.notification("heap.collected")["moved"]).len(), HANDLES);
        time
    };
    let (first, later) = (collect(), median(5, collect));
    let after = resident_bytes(server.pid()) - before;
    server.ignore("heap.collected");
    let in_a_row = seconds(|| vm.run("gc(20)")) / 20.0;
    let work = format!("1M handles made {order}");
    for (which, time) in [("the first collection", first), ("a later one", later), ("each of 20 in a row", in_a_row)] {
        at_most(&format!("{work}: {which}, of {:.1} ms alone", alone * 1e3), time / alone, 10.0, "times that");
    }
    at_most(&format!("{work}: memory"), held / HANDLES as f64, 150.0, "bytes each");
    at_most(&format!("{work}: memory after six collections"), after / HANDLES as f64, 150.0, "bytes each");
}

/// Four clients hold 10,000 objects, all of which move in each of 100,000 collections.
pub fn soak() {
    const ROUNDS: usize = 100;
    let mut vm = vms::semispace().start(&["--heap", "1M", "v = nodes(10000)"]);
    let folder = tempdir().unwrap();
    let socket = folder.path().join("socket");
    let server = Subject::spawn(tospace(["serve", &vm.arg(), "--socket"]).arg(&socket));
    let hold = |addresses: &[u64]| {
        let (mut client, addresses) =
            (Server::connect(&socket), addresses.iter().copied().map(hex).collect::<Vec<_>>());
        client.ignore("heap.collected");
        let handles = client.call("ref.make", json!({ "addresses": addresses }))["handles"].take();
        (client, handles)
    };
    let mut clients: Vec<_> = vm.addresses_in("v").chunks(2500).map(hold).collect();
    let (mut wrong, mut sizes) = (0, Vec::new());
    for _ in 0..ROUNDS {
        vm.run("gc(1000)");
        for ((client, handles), expected) in clients.iter_mut().zip(vm.addresses_in("v").chunks(2500)) {
            let refs = client.call("ref.get", json!({ "handles": handles }))["refs"].take();
            wrong +=
                items(&refs).iter().zip(expected).filter(|(held, true_one)| held["address"] != hex(**true_one)).count();
        }
        sizes.push((resident_bytes(server.pid()), descriptors(server.pid())));
    }
    assert_eq!(vm.ask("collections()"), "100000");
    let (early, late) = sizes.split_at(ROUNDS / 2);
    let most = |sizes: &[(f64, usize)]| sizes.iter().map(|size| size.0).fold(0.0, f64::max);
    at_most("10,000 handles, 100,000 collections: wrong or lost", wrong as f64, 0.0, "handles");
    at_most("The same: growth of memory in the second half", (most(late) - most(early)) / MB, 1.0, "MB");
    at_most("The same: growth of descriptors", late[late.len() - 1].1 as f64 - early[0].1 as f64, 0.0, "descriptors");
}
