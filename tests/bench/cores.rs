//! `tospace dump` beside gcore.

use std::fs;

use tospace_testkit::bench::{at_most, beside, median, seconds};
use tospace_testkit::*;

use crate::analysis::{count, shapes};

pub fn dump() {
    for objects in [20_000, 20_000_000] {
        let (subject, work) = (shapes("G1", "mixed", objects, &[]), format!("Dump, G1, {} mixed", count(objects)));
        let folder = tempdir().unwrap();
        let (path, rss) = (folder.path().join("dump"), subject.rss());
        let mut bytes = 0;
        // Each run writes a new file, as the file system flushes one that replaces another.
        let ours = median(3, || {
            let time = seconds(|| output_of(tospace(["dump", &subject.arg()]).arg(&path)));
            bytes = path.metadata().unwrap().len();
            fs::remove_file(&path).unwrap();
            time
        });
        let theirs = median(3, || {
            let scratch = tempdir().unwrap();
            seconds(|| subject.gcore(scratch.path()))
        });
        beside(&work, ours, "gcore", theirs, 5.0);
        at_most(&format!("{work}: size"), 100.0 * bytes as f64 / rss as f64, 120.0, "% of RSS");
    }
}
