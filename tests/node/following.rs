//! Handles and watchpoints, against the addresses that V8 gives the program.

use tospace_testkit::*;

use crate::shop::*;

/// Handles for the orders of the main thread or, with `tell 0 `, of a worker.
struct Held {
    prefix: &'static str,
    handles: Value,
}

/// The orders' addresses, and what `ask` gave while they held. Listing them may itself start a collection.
fn between_collections(shop: &mut Shop, prefix: &str, ask: impl Fn(&mut Server, &str) -> Value) -> (String, Value) {
    let order = format!("{prefix}addresses");
    eventually("a moment with no collection", || {
        let truth = shop.subject.ask(&order);
        let answer = ask(&mut shop.server, &truth);
        (shop.subject.ask(&order) == truth).then_some((truth, answer))
    })
}

impl Held {
    fn take(shop: &mut Shop, prefix: &'static str) -> Self {
        let (_, made) = between_collections(shop, prefix, |server, truth| {
            server.call("ref.make", json!({ "addresses": Vec::from_iter(truth.split(' ')) }))
        });
        assert!(items(&made["handles"]).iter().all(Value::is_string), "an order was not found");
        Self { prefix, handles: made["handles"].clone() }
    }

    /// Gives how many dropped orders are not yet found dead.
    #[track_caller]
    fn check(&self, shop: &mut Shop) -> usize {
        let (truth, refs) = between_collections(shop, self.prefix, |server, _| {
            server.call("ref.get", json!({ "handles": self.handles }))
        });
        let mut lingering = 0;
        for (found, truth) in items(&refs["refs"]).iter().zip(truth.split(' ')) {
            match (truth, found["status"].as_str().unwrap()) {
                ("0x0", "live") => lingering += 1,
                ("0x0", status) => assert_eq!(status, "dead", "{found}"),
                (_, status) => assert_eq!((status, &found["address"]), ("live", &json!(truth)), "{found}"),
            }
        }
        lingering
    }
}

fn stat(shop: &mut Shop, name: &str) -> u64 {
    shop.call("session.stats")[name].as_u64().unwrap()
}

matrix!(through_scavenges_and_compaction);
fn through_scavenges_and_compaction(build: &str) {
    let mut shop = Shop::start(build, &["--compact-on-every-full-gc"], 0);
    shop.tell("young 2, order 1000");
    let held = Held::take(&mut shop, "");
    shop.tell("drop 13, young 1");
    assert_eq!((held.check(&mut shop), stat(&mut shop, "collected")), (0, 77));
    for step in [11, 7, 5, 3, 2] {
        let before = shop.subject.ask("addresses");
        // V8 does not compact the page in which it allocates.
        eventually("a collection that moves them", || {
            shop.tell("young 4, churn 20000");
            held.check(&mut shop);
            shop.tell("young 6, forget, full");
            (shop.subject.ask("addresses") != before).then_some(())
        });
        shop.tell(&format!("drop {step}, full"));
        assert_eq!(held.check(&mut shop), 0);
    }
    assert_eq!(stat(&mut shop, "lost"), 0);
}

matrix!(through_collections_that_v8_starts_itself: node_22 "22", node_26 "26");
fn through_collections_that_v8_starts_itself(build: &str) {
    let mut shop = Shop::start(build, &["--max-semi-space-size=1", "--max-old-space-size=40"], 1000);
    let held = Held::take(&mut shop, "");
    for round in 0..rounds(3, 100) {
        shop.tell(&format!("drop {}, churn 150000", 40 + round));
        held.check(&mut shop);
    }
    assert!(stat(&mut shop, "collected") > 0 && stat(&mut shop, "lost") == 0);
}

matrix!(a_backing_store_that_shift_moves);
fn a_backing_store_that_shift_moves(build: &str) {
    // V8 copies the elements instead while a function is being compiled on another thread.
    let mut shop = Shop::start(build, &["--no-concurrent-recompilation"], 1);
    shop.tell("full, full");
    let first = shop.subject.ask("store");
    let handles = shop.server.call("ref.make", json!({ "addresses": [first] }))["handles"].clone();
    for orders in ["shift, shift", "young 1, shift", "full, shift"] {
        shop.tell(orders);
        let truth = shop.subject.ask("store");
        assert_eq!(shop.server.call("ref.get", json!({ "handles": handles }))["refs"][0]["address"], truth);
    }
    assert_ne!(shop.subject.ask("store"), first);
}

matrix!(in_a_worker_until_it_ends: node_20 "20", node_26 "26", conda_24 "conda-24");
fn in_a_worker_until_it_ends(build: &str) {
    let mut shop = Shop::start(build, &["--compact-on-every-full-gc"], 100);
    shop.tell("worker 200");
    let (main, worker) = (Held::take(&mut shop, ""), Held::take(&mut shop, "tell 0 "));
    shop.tell("tell 0 young 2, drop 2, tell 0 drop 4, young 1, tell 0 full, full, tell 0 full");
    assert_eq!([main.check(&mut shop), worker.check(&mut shop)], [0, 0]);
    shop.tell("terminate 0, full");
    assert_eq!(main.check(&mut shop), 0);
    let refs = shop.server.call("ref.get", json!({ "handles": worker.handles }));
    assert!(items(&refs["refs"]).iter().all(|it| it["status"] == "dead"), "{refs}");
}

matrix!(a_watchpoint_moves_with_its_object_and_names_the_writer: node_20 "20", node_24 "24");
fn a_watchpoint_moves_with_its_object_and_names_the_writer(build: &str) {
    let mut shop = Shop::start(build, &["--compact-on-every-full-gc"], 10);
    let handle = Held::take(&mut shop, "").handles[3].clone();
    let boxed = shop.server.refused("watch.add", json!({ "handle": handle, "field": "price" }));
    assert!(boxed.message.contains("kept in another object"), "{boxed:?}");
    shop.server.call("watch.add", json!({ "handle": handle, "field": "id" }));
    for (id, collection) in [(70, "young 1"), (71, "full"), (72, "young 2, full")] {
        shop.tell(collection);
        shop.subject.send(&format!("renumber 3 {id}"));
        let stopped = shop.server.notification("target.stopped");
        let writer = format!("renumber (shop.cjs:{})", line_of("shop.cjs", "renumber"));
        assert!(items(&stopped["frames"]).iter().any(|frame| frame["function"] == writer), "{stopped}");
        assert_eq!(field(&shop.server.call("object.read", json!({ "handle": handle })), "id")["value"], id);
        shop.call("target.resume");
        assert_eq!(shop.subject.line(), "ok");
    }
}

matrix!(check_verifies_at_every_collection_that_v8_logs: node_20 "20", conda_24 "conda-24");
fn check_verifies_at_every_collection_that_v8_logs(build: &str) {
    let node = runtime(&format!("node-{build}")).join("bin/node");
    let flags = ["--expose-gc", "--trace-gc", "-e", "gc({ type: 'minor' }); gc()"];
    let checked = Run::of(tospace(["check", "--"]).arg(node).args(flags));
    let output = checked.stdout + &checked.stderr;
    let logged = output.lines().filter(|line| line.contains("Scavenge") || line.contains("Mark-Compact")).count();
    assert!(logged >= 2 && output.contains(&format!("no damage found in {logged} collections")), "{output}");
}
