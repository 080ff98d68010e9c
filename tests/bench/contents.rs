//! The thread dump beside jhsdb, and waste beside retained sizes.

use tospace_testkit::bench::{beside, wall};
use tospace_testkit::*;

use crate::analysis::{JDK, label, shapes};

pub fn threads() {
    let subject = shapes("G1", "threads", 20_000, &[]);
    let ours = wall(5, &mut tospace(["threads", &subject.arg()]));
    let theirs = wall(1, jdk_tool(JDK, "jhsdb").args(["jstack", "--pid", &subject.arg()]));
    beside("Thread dump of 1,000 threads", ours, "jhsdb jstack", theirs, 20.0);
}

pub fn waste() {
    for (shape, objects) in [("mixed", 20_000_000), ("javac", 2_000_000)] {
        let mut subject = shapes("G1", shape, objects, &[]);
        subject.ask("full");
        let [ours, retained] = ["waste", "retained"].map(|command| wall(3, &mut tospace([command, &subject.arg()])));
        beside(&format!("Waste, {}", label(shape, objects)), ours, "tospace retained", retained, 0.5);
    }
}
