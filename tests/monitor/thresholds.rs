//! A dump and a report, once, when the heap or the container passes a threshold.

use std::fs;

use crate::*;

fn files_in(folder: &TempDir) -> usize {
    fs::read_dir(folder).unwrap().count()
}

/// Waits for both files and for some samples more, and gives the last line.
fn dumped(mut monitor: Subject, folder: &TempDir) -> Value {
    eventually("the dump and the report", || (files_in(folder) == 2).then_some(()));
    (0..3).for_each(|_| drop(next(&mut monitor)));
    let last = interrupt(monitor);
    assert_eq!(files_in(folder), 2);
    last
}

#[test]
fn what_is_reachable_passes_the_heaps_threshold_and_garbage_does_not() {
    let (mut subject, folder) = (drip(&QUIET, [0, 0], 0.001), tempdir().unwrap());
    let arguments = ["--every", "500ms", "--heap-every", "1h", "--dump-at-heap", "5%", "--dump-to"];
    let mut monitor = Subject::spawn(monitor(&subject, &arguments).arg(folder.path()));
    let mut samples = std::iter::repeat_with(|| next(&mut monitor));
    samples.find(|it| it["heap"]["used"].as_u64() > Some(10 * MIB) && it["seconds"].as_f64() > Some(3.0));
    assert_eq!(files_in(&folder), 0);
    subject.ask("12000000");
    let last = dumped(monitor, &folder);
    assert_eq!((&last["passed"]["kind"], &last["passed"]["threshold"]), (&json!("heap"), &json!(10 * MIB)));
    assert_eq!(run(["leaks", last["dump"].as_str().unwrap(), "--json"]).json()["suspects"][0]["holder"], "Drip.BULK");
    assert!(fs::read_to_string(last["report"].as_str().unwrap()).unwrap().contains(r#""holder":"Drip.BULK""#));
}

#[test]
fn the_containers_threshold_is_of_the_limit_that_the_target_sees() {
    let (files, folder) = (tempdir().unwrap(), tempdir().unwrap());
    let set = |name: &str, text: &str| {
        fs::write(files.path().join("draft"), text).unwrap();
        fs::rename(files.path().join("draft"), files.path().join(name)).unwrap();
    };
    for (name, text) in
        [("memory.max", "1000000"), ("memory.current", "990000"), ("memory.stat", "inactive_file 200000")]
    {
        set(name, text);
    }
    // Only in the subject's own mount namespace do these files stand for its cgroup's.
    let script = r#"for group in $(awk '$3 ~ /^cgroup/ { print $2 }' /proc/mounts); do mount --bind "$0" $group; done; exec "$1""#;
    let mut contained = Command::new("unshare");
    contained
        .args((!nix::unistd::getuid().is_root()).then_some("--map-root-user"))
        .args(["--mount", "sh", "-ec", script]);
    let subject = Subject::ready(contained.arg(files.path()).arg(keeper().get_program()));
    let mut monitor =
        Subject::spawn(monitor(&subject, &["--every", "100ms", "--dump-at-memory", "90%"]).current_dir(&folder));
    (0..3).for_each(|_| assert_eq!(next(&mut monitor)["container"], json!({ "used": 790_000, "limit": 1_000_000 })));
    assert_eq!(files_in(&folder), 0);
    set("memory.stat", "inactive_file 10000");
    assert_eq!(dumped(monitor, &folder)["passed"], json!({ "kind": "memory", "bytes": 980_000, "threshold": 900_000 }));
}
