//! Counts against V8's own snapshot, on programs that we did not write.

use std::path::Path;

use tospace_testkit::*;

use crate::shop::*;

/// What others read in a `.heapsnapshot`.
pub fn oracle(snapshot: &Path, retained_by: &[&str]) -> Value {
    serde_json::from_str(&output_of(node("22", &[], "oracle.cjs").arg(snapshot).args(retained_by))).unwrap()
}

fn counts_agree(build: &str, program: &str, typical: &str) {
    let folder = tempdir().unwrap();
    let snapshot = folder.path().join("own.heapsnapshot");
    let subject = Subject::ready(node(build, &[], "still.cjs").arg(program).arg(&snapshot));
    let ours = counts(&run(["histogram", &subject.arg(), "--json"]).json());
    let theirs = oracle(&snapshot, &[]);
    assert!(theirs["counts"][typical][0].as_u64() >= Some(50));
    let mut differences = Vec::new();
    for (name, row) in theirs["counts"].as_object().unwrap() {
        // V8 also calls contexts objects, and adds a remark to the global object's name.
        let (count, bytes) = ours.get(name).copied().unwrap_or_default();
        // The program makes a few plain objects after the snapshot, and V8 names a few by properties that their maps lack.
        let is_near =
            |theirs: u64| ["Object", "Array", "console", "Intl"].contains(&&**name) && count.abs_diff(theirs) <= 10;
        if !name.contains(" / ")
            && !name.starts_with("global")
            && *row != json!([count, bytes])
            && !is_near(row[0].as_u64().unwrap())
        {
            differences.push(format!("{name}: {count} in {bytes} bytes, and V8 has {row}"));
        }
    }
    assert_eq!(differences, [""; 0]);
    assert_sound(&run(["verify", &subject.arg(), "--json"]).json());
}

matrix!(express);
fn express(build: &str) {
    counts_agree(build, "express", "IncomingMessage");
}

matrix!(typescript: node_20 "20", node_22 "22", node_24 "24", node_26 "26");
fn typescript(build: &str) {
    counts_agree(build, "typescript", "NodeObject");
}
