//! Retained sizes of a Node process, beside V8's own heap snapshot.

use std::process::Command;

use tospace_testkit::bench::{alone, at_most, beside, median, wall};
use tospace_testkit::*;

/// An order is four objects, and Node has some 50,000 of its own.
const HEAPS: [(&str, usize); 2] = [("50,000", 0), ("5M", 1_250_000)];

pub fn retained() {
    for (objects, orders) in HEAPS {
        let mut command = Command::new(runtime("node-22").join("bin/node"));
        command.arg("--expose-gc").arg(repo("test-vms/node/shop.cjs")).arg(orders.to_string());
        let mut subject = Subject::ready(command.env("ADDON", cc("test-vms/node/addresses.c", &["-shared", "-fPIC"])));
        let (pid, folder, work) = (subject.arg(), tempdir().unwrap(), format!("Node 22, {objects} objects"));
        let longest_pause = |subject: &mut Subject| subject.ask("pause").parse::<f64>().unwrap() / 1e3;
        subject.ask("full");
        subject.ask("full");
        let (before, mut pauses) = (subject.rss(), Vec::new());
        let ours = median(5, || {
            longest_pause(&mut subject);
            let time = wall(1, &mut tospace(["retained", &pid]));
            pauses.push(longest_pause(&mut subject));
            time
        });
        let pause = median(5, || pauses.pop().unwrap());
        let growth = subject.rss().saturating_sub(before) as f64 / f64::from(1 << 20);
        alone(&format!("{work}: `histogram`"), wall(5, &mut tospace(["histogram", &pid])));
        alone(&format!("{work}: `leaks`"), wall(3, &mut tospace(["leaks", &pid])));

        longest_pause(&mut subject);
        subject.ask(&format!("snapshot {}", folder.path().join("own.heapsnapshot").display()));
        let blocked = longest_pause(&mut subject);
        let (wall_goal, pause_goal) = if orders == 0 { (1.0, 1.0) } else { (30.0, 1000.0) };
        beside(&format!("{work}: `retained`, wall"), ours, "`v8.writeHeapSnapshot`", blocked, wall_goal);
        beside(&format!("{work}: `retained`, pause"), pause, "`v8.writeHeapSnapshot`", blocked, pause_goal);
        at_most(&format!("{work}: growth of its RSS"), growth, 1.0, "MiB");
    }
}
