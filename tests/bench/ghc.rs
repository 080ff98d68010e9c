//! A histogram of a GHC program, beside one of a JVM.

use tospace_testkit::bench::{alone, beside, wall};
use tospace_testkit::*;

use crate::analysis::shapes;

/// An entry of the ledger is a node of a map, a key, a record, and a string of six or seven cells.
const ENTRIES: usize = 2_110_000;

/// The seconds that a histogram takes for each object, from start to exit.
fn per_object(subject: &Subject) -> f64 {
    let histogram = run(["histogram", "--json", &subject.arg()]).json();
    let objects: f64 = items(&histogram["types"]).iter().map(|row| row["count"].as_f64().unwrap()).sum();
    assert!(objects > 19e6, "{objects}");
    wall(9, &mut tospace(["histogram", &subject.arg()])) / objects
}

pub fn histogram() {
    let theirs = per_object(&shapes("G1", "mixed", 20_000_000, &[]));
    let mut shop = Subject::ready(&mut ghc::shop(false, &[]));
    shop.ask(&format!("ledger {ENTRIES}"));
    shop.ask("major");
    beside("GHC, 20M closures: `histogram`, for each object", per_object(&shop), "G1, 20M mixed", theirs, 1.0);
    alone("GHC, 20M closures: `verify`", wall(3, &mut tospace(["verify", &shop.arg()])));
    alone("GHC, 20M closures: `leaks`", wall(3, &mut tospace(["leaks", &shop.arg()])));
}
