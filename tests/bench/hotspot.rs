//! What following costs a JVM that collects 200 times a second.

use tospace_testkit::bench::{at_most, median, seconds};
use tospace_testkit::*;

const RATE: f64 = 200.0;
const COLLECTIONS: u32 = 60;
/// Runs with and without handles take turns, so that drift in the machine's speed touches both alike.
const PAIRS: usize = 25;

fn shop(collector: &str, young_kilobytes: u64) -> Subject {
    let (collector, young) = (format!("-XX:+Use{collector}GC"), format!("-Xmn{young_kilobytes}k"));
    let flags = [
        &collector,
        &young,
        "-Xms512m",
        "-Xmx512m",
        "-XX:+AlwaysPreTouch",
        "-XX:+NeverTenure",
        "-XX:-UseAdaptiveSizePolicy",
    ];
    let mut shop = Subject::ready(&mut java(21, &flags, "Shop"));
    shop.ask("young 100");
    shop.ask("full");
    shop
}

fn collecting(shop: &mut Subject) -> f64 {
    seconds(|| shop.ask(&format!("young {COLLECTIONS}")))
}

/// How much longer ZGC takes to allocate and collect with 1,000 objects held, in per cent.
fn zgc_slowdown() -> f64 {
    let mut shop =
        Subject::ready(&mut java(25, &["-XX:+UseZGC", "-Xms256m", "-Xmx256m", "-XX:+AlwaysPreTouch"], "Shop"));
    let mut server = Server::attached(shop.pid());
    server.ignore("heap.collected");
    let mut work = || seconds(|| shop.ask("call Turnover.allocate 2000"));
    work();
    median(PAIRS, || {
        let alone = work();
        let handles = server.call("heap.find", json!({ "type": "Shop$Order", "hold": true }))["handles"].take();
        let followed = work();
        assert_eq!(server.call("ref.get", json!({ "handles": [handles[999]] }))["refs"][0]["status"], "live");
        server.call("ref.release", json!({ "handles": handles }));
        100.0 * (followed / alone - 1.0)
    })
}

pub fn run() {
    at_most("ZGC, allocating flat out in 256 MB, 1,000 objects held", zgc_slowdown(), 2.0, "% slower");
    for collector in ["Serial", "Parallel", "G1"] {
        // The rate is not quite inverse to the size of the young generation, so it takes a few trials.
        let tune = |kilobytes: u64, _| {
            let mut sample = shop(collector, kilobytes);
            let rate = f64::from(COLLECTIONS) / median(3, || collecting(&mut sample));
            ((kilobytes as f64 * rate / RATE) as u64).clamp(4 << 10, 256 << 10)
        };
        let mut shop = shop(collector, (0..3).fold(32 << 10, tune));
        let mut server = Server::attached(shop.pid());
        // The client reads every notification. Parsing them would take a core from the JVM, at no fault of the server.
        server.ignore("heap.collected");
        for (age, orders, goal) in [("young", ["drop 1", "restock"], 10.0), ("old", ["full", "young 1"], 1.0)] {
            orders.iter().for_each(|order| _ = shop.ask(order));
            let mut alone = 0.0;
            let slowdown = median(PAIRS, || {
                alone = collecting(&mut shop);
                let addresses = Vec::from_iter(shop.ask("addresses").split(' ').map(String::from));
                let handles = server.call("ref.make", json!({ "addresses": addresses }))["handles"].take();
                let followed = collecting(&mut shop);
                let last = server.call("ref.get", json!({ "handles": [handles[999]] }));
                assert_eq!(last["refs"][0]["address"].as_str(), shop.ask("addresses").rsplit(' ').next());
                server.call("ref.release", json!({ "handles": handles }));
                100.0 * (followed / alone - 1.0)
            });
            let rate = f64::from(COLLECTIONS) / alone;
            at_most(
                &format!("{collector}, {rate:.0} collections a second, 1,000 {age} objects held"),
                slowdown,
                goal,
                "% slower",
            );
        }
    }
}
