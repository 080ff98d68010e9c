//! Retained sizes of a Node process, beside V8's own heap snapshot; and of such a file, beside memlab.

use std::process::Command;

use tospace_testkit::bench::{alone, at_most, beside, median, seconds, wall};
use tospace_testkit::*;

use crate::pauses::denied;

/// An order is four objects, and Node has some 50,000 of its own.
const HEAPS: [(&str, usize); 2] = [("50,000", 0), ("5M", 1_250_000)];

pub fn node(flag: &str, program: &str) -> Command {
    let mut command = Command::new(runtime("node-22").join("bin/node"));
    // An idle Node collects after some seconds, which would move the objects that are being asked about.
    command.args(["--no-memory-reducer", flag]).arg(repo("test-vms/node").join(program));
    command.env("NODE_PATH", runtime("node-packages").join("node_modules"));
    command
}

pub fn shop(orders: usize) -> Subject {
    let addon = cc("test-vms/node/addresses.c", &["-shared", "-fPIC"]);
    let mut subject = Subject::ready(node("--expose-gc", "shop.cjs").arg(orders.to_string()).env("ADDON", addon));
    assert_eq!(["chain 1000", "full", "full"].map(|order| subject.ask(order)), ["ok"; 3]);
    subject
}

/// What `work` gives, and the longest that the program's timer waited meanwhile, in seconds.
fn with_pause<T>(subject: &mut Subject, work: impl FnOnce(&mut Subject) -> T) -> (T, f64) {
    subject.ask("pause");
    (work(subject), subject.ask("pause").parse::<f64>().unwrap() / 1e3)
}

pub fn retained() {
    for (objects, orders) in HEAPS {
        let (mut subject, folder) = (shop(orders), tempdir().unwrap());
        let (pid, work, before) = (subject.arg(), format!("Node 22, {objects} objects"), subject.rss());
        // Before the timer starts, which itself makes the program grow.
        let ours = wall(7, &mut tospace(["retained", &pid]));
        let growth = subject.rss().saturating_sub(before) as f64 / f64::from(1 << 20);
        alone(&format!("{work}: `histogram`"), wall(5, &mut tospace(["histogram", &pid])));
        alone(&format!("{work}: `leaks`"), wall(3, &mut tospace(["leaks", &pid])));
        let [pause, pause_if_denied] = [tospace(["retained", &pid]), denied(tospace(["retained", &pid]))]
            .map(|mut command| median(5, || with_pause(&mut subject, |_| output_of(&mut command)).1));

        let order = format!("snapshot {}", folder.path().join("own.heapsnapshot").display());
        let (_, blocked) = with_pause(&mut subject, |subject| subject.ask(&order));
        let goals = if orders == 0 { [1.0; 3] } else { [30.0, 1000.0, 200.0] };
        let rows = [("wall", ours), ("pause", pause), ("pause with pre-copy denied", pause_if_denied)];
        for ((what, ours), goal) in rows.into_iter().zip(goals) {
            beside(&format!("{work}: `retained`, {what}"), ours, "`v8.writeHeapSnapshot`", blocked, goal);
        }
        at_most(&format!("{work}: growth of its RSS"), growth, 0.1, "MiB");
    }
}

pub fn heap_snapshot() {
    for (objects, orders) in HEAPS {
        let folder = tempdir().unwrap();
        let path = folder.path().join("own.heapsnapshot").display().to_string();
        shop(orders).ask(&format!("snapshot {path}"));
        let mut retained = String::new();
        let memlab =
            seconds(|| retained = output_of(node("--max-old-space-size=8000", "memlab.cjs").args([&path, "Chain"])));
        let ours = run(["retained", &path, "--type", "Chain", "--json"]).json()["objects"][0]["retained"].to_string();
        assert_eq!(retained.trim(), ours);
        let megabytes = std::fs::metadata(&path).unwrap().len() / 1_000_000;
        let work = format!("`retained` on a `.heapsnapshot` of {objects} objects and {megabytes} MB");
        beside(&work, wall(3, &mut tospace(["retained", &path])), "memlab", memlab, 5.0);
    }
}
