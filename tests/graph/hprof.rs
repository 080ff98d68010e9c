//! HPROF files, as other tools read them.

use std::collections::BTreeMap;

use super::*;

/// Instances and bytes by class, but for what pads the heap, which the JVM's own dump counts as objects.
fn slurp(path: &Path) -> BTreeMap<String, [u64; 2]> {
    let report = path.with_extension("json");
    let mut slurp = Command::new(tools().join("bin/hprof-slurp"));
    output_of(slurp.args(["--json", "--top", "100000", "--output"]).arg(&report).arg(path));
    let report: Value = serde_json::from_slice(&std::fs::read(report).unwrap()).unwrap();
    let row = |row: &Value| {
        let numbers = ["instance_count", "allocation_size_bytes"].map(|key| row[key].as_u64().unwrap());
        (row["class_name"].as_str().unwrap().to_owned(), numbers)
    };
    let mut classes: BTreeMap<_, _> = items(&report["heap"]["top_allocated_classes"]).iter().map(row).collect();
    classes.retain(|name, _| !name.contains("Filler") && name != "int[]" && name != "java.lang.Object");
    classes
}

/// The JVM's own dump and ours, of one heap.
fn both_dumps(version: u32, jvm: &Subject, server: &mut Server, folder: &Path) -> [std::path::PathBuf; 2] {
    let [theirs, ours] = ["theirs.hprof", "ours.hprof"].map(|name| folder.join(name));
    // The first request starts the JVM's listener, which allocates.
    for _ in 0..2 {
        output_of(jdk_tool(version, "jcmd").args([&jvm.arg(), "GC.heap_dump", "-all", "-overwrite"]).arg(&theirs));
    }
    dump(server, &ours, "hprof", false);
    [theirs, ours]
}

#[test]
fn hprof_slurp_counts_what_it_counts_in_the_jvms_own_dump() {
    let configurations: [(u32, &[&str]); 3] = [
        (17, &["-XX:+UseParallelGC"]),
        (21, &["-XX:+UseSerialGC", "-XX:-UseCompressedOops"]),
        (25, &["-XX:+UseG1GC", "-XX:+UseCompactObjectHeaders"]),
    ];
    for (version, flags) in configurations {
        let ((mut jvm, mut server), folder) = (owners(version, flags), tempdir().unwrap());
        assert_eq!(jvm.ask("crates 3"), "ok");
        let [theirs, ours] = both_dumps(version, &jvm, &mut server, folder.path()).map(|path| slurp(&path));
        assert_eq!(ours["Shop$Order"][0], 1000);
        let differing = |name: &&String| theirs.get(*name) != ours.get(*name);
        let differences: Vec<_> =
            theirs.keys().chain(ours.keys()).filter(differing).map(|it| (it, theirs.get(it), ours.get(it))).collect();
        assert_eq!(differences, [], "JDK {version}");
    }
}

/// What VisualVM's library reads of the instances of some classes: the address, retained size and fields of each.
fn visualvm(path: &Path, classes: &[&str]) -> Vec<String> {
    const LIBRARY: &str = "/usr/share/visualvm/visualvm/modules/org-graalvm-visualvm-lib-jfluid-heap.jar";
    let source = [repo("tests/graph/Instances.java")];
    let reader = built(&source, "visualvm", |out| {
        output_of(jdk_tool(17, "javac").args(["-Xlint:all", "-Werror", "-cp", LIBRARY, "-d"]).arg(out).args(&source));
    });
    let mut java = jdk_tool(17, "java");
    java.args(["-XX:TieredStopAtLevel=1", "-cp", &format!("{LIBRARY}:{}", reader.display()), "Instances"]);
    let mut lines: Vec<_> = output_of(java.arg(path).args(classes)).lines().map(String::from).collect();
    lines.sort();
    lines
}

#[test]
fn visualvm_reads_the_same_values_and_retained_sizes() {
    let ((mut jvm, mut server), folder) = (owners(17, &["-XX:+UseG1GC"]), tempdir().unwrap());
    let classes = ["java.lang.String", "Shop$Order", "Owners$Box"];
    let [theirs, ours] = both_dumps(17, &jvm, &mut server, folder.path()).map(|path| visualvm(&path, &classes));
    assert_eq!((ours.len(), ours.iter().zip(&theirs).find(|(a, b)| a != b)), (theirs.len(), None));
    assert_eq!(ours.iter().filter(|line| line.contains(" Shop$Order ")).count(), 1000);
    // Not `softly`: VisualVM has a soft reference hold nothing.
    for name in ["alone", "sharing", "partner"] {
        let address = static_field(&mut jvm, name);
        let retained = &server.call("heap.retained", json!({ "addresses": [address] }))["objects"][0]["retained"];
        let line = theirs.iter().find(|line| line.starts_with(&format!("{address} "))).unwrap();
        assert!(line.contains(&format!(" retains {retained}:")), "{name} retains {retained}, not as in {line}");
    }
}

#[test]
fn a_redacted_dump_has_the_objects_and_none_of_their_contents() {
    let ((_jvm, mut server), folder) = (owners(25, &["-XX:+UseSerialGC"]), tempdir().unwrap());
    let numbers = [0x5ec2e7a22a7u64 * 1001, 0x5ec2e7f1e1d * 1001, 0x5ec2e7b0c5ed * 11, 0x5ec2e757a71c * 11];
    let mut markers: Vec<Vec<u8>> = numbers.iter().map(|number| number.to_be_bytes().into()).collect();
    markers.push(b"secret-string-content".into());
    server.call("target.pause", json!({}));
    let [plain, redacted] = [false, true].map(|redact| {
        let path = folder.path().join(format!("{redact}.hprof"));
        dump(&mut server, &path, "hprof", redact);
        let bytes = std::fs::read(&path).unwrap();
        let found = markers.iter().filter(|marker| memchr::memmem::find(&bytes, marker).is_some()).count();
        (found, slurp(&path))
    });
    assert_eq!((plain.0, redacted.0), (markers.len(), 0));
    assert_eq!(plain.1, redacted.1);
}

#[test]
fn a_runtime_with_no_hprof_refuses_and_leaves_no_file() {
    let (vm, folder) = (vms::semispace().start(&[]), tempdir().unwrap());
    let params = json!({ "path": folder.path().join("heap.hprof"), "format": "hprof" });
    assert_eq!(Server::attached(vm.pid()).refused("heap.dump", params).kind, "unsupported");
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}
