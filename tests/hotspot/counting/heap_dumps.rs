//! The JVM's own HPROF files as targets, against `jcmd` and against the JVM that wrote them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use tospace_testkit::services::{Leak, Service};
use tospace_testkit::*;

use crate::counting::jcmd_histogram;
use crate::jvm::{Gc, Jvm, counts};

fn heap_dump(jvm: &Jvm, folder: &Path, options: &[&str]) -> PathBuf {
    let path = folder.join("heap");
    let _ = fs::remove_file(&path);
    let mut jcmd = jdk_tool(jvm.jdk, "jcmd");
    output_of(
        jcmd.args(["-J-Xint", "-J-XX:+UseSerialGC", &jvm.subject.arg(), "GC.heap_dump"]).args(options).arg(&path),
    );
    path
}

fn open(path: &Path) -> Server {
    let mut server = Server::start();
    assert_eq!(server.call("target.openCore", json!({ "path": path }))["file"], "HPROF");
    server
}

/// A dump has the JVM's padding as `int[]` and `Object`, and lacks the `Class` objects that are only in the shared archive.
fn comparable(mut rows: BTreeMap<String, (u64, u64)>) -> BTreeMap<String, (u64, u64)> {
    let is_blurred = |name: &str| ["int[]", "java.lang.Object", "java.lang.Class"].contains(&name);
    rows.retain(|name, _| !is_blurred(name) && !name.starts_with("jdk.internal.vm.Filler"));
    rows
}

fn a_jvm_and_its_dump_agree(jdk: u32, gc: Gc, flags: &[&str], options: &[&str]) {
    let (mut jvm, folder) = (Jvm::start(jdk, gc, &[&["-Xint", "-Xmx64m"], flags].concat()), tempdir().unwrap());
    jvm.tell("call Owners.build, crates 9");
    // Each command collects first. The JVM's attach listener and its cleaners allocate now and then.
    let (path, mut before) = (heap_dump(&jvm, folder.path(), options), jcmd_histogram(&jvm));
    eventually("a still heap", || {
        let (_, after) = (heap_dump(&jvm, folder.path(), options), jcmd_histogram(&jvm));
        (comparable(std::mem::replace(&mut before, after.clone())) == comparable(after)).then_some(())
    });
    let mut file = open(&path);
    let histogram = file.call("heap.histogram", json!({}));
    assert!(histogram["notes"][0].as_str().unwrap().contains("its addresses show"), "{}", histogram["notes"]);
    let (ours, theirs) = (comparable(counts(&histogram)), comparable(before));
    let differs = |name: &&String| ours.get(*name) != theirs.get(*name);
    let differing = ours.keys().chain(theirs.keys()).filter(differs).map(|it| (it, ours.get(it), theirs.get(it)));
    assert_eq!(Vec::from_iter(differing), []);

    for root in ["Owners.alone", "Owners.sharing", "Owners.weakly", "Owners.softly", "Owners.strongly", "Shop.orders"] {
        let retained = |server: &mut Server| {
            server.call("heap.retained", json!({ "root": root }))["objects"][0]["retained"].as_u64().unwrap()
        };
        assert_eq!(retained(&mut file), retained(&mut jvm.server), "{root}");
    }
    let plugin = file.call("heap.retained", json!({ "root": "Owners.plugin" }))["objects"][0]["retained"].take();
    assert!((400_000..420_000).contains(&plugin.as_u64().unwrap()), "a class's statics go with its loader: {plugin}");
    let first = |server: &mut Server| {
        let suspect = server.call("heap.leaks", json!({}))["suspects"][0].take();
        json!([suspect["kind"], suspect["type"], suspect["retained"].as_u64().unwrap(), suspect["root"]["name"]])
    };
    assert_eq!(first(&mut file), first(&mut jvm.server));
}

#[test]
fn jdk_8_parallel() {
    a_jvm_and_its_dump_agree(8, Gc::Parallel, &[], &[]);
}

#[test]
fn jdk_11_g1() {
    a_jvm_and_its_dump_agree(11, Gc::G1, &[], &[]);
}

#[test]
fn jdk_17_parallel_with_wide_class_pointers() {
    a_jvm_and_its_dump_agree(17, Gc::Parallel, &["-XX:-UseCompressedClassPointers", "-XX:-UseCompressedOops"], &[]);
}

#[test]
fn jdk_21_g1_gzipped() {
    a_jvm_and_its_dump_agree(21, Gc::G1, &[], &["-gz=1"]);
}

#[test]
fn jdk_25_serial_with_compact_headers() {
    a_jvm_and_its_dump_agree(25, Gc::Serial, &["-XX:+UseCompactObjectHeaders"], &[]);
}

#[test]
fn jdk_25_zgc_whose_dump_is_in_no_order() {
    a_jvm_and_its_dump_agree(25, Gc::Z, &[], &[]);
}

#[test]
fn a_dump_answers_as_a_process_does_and_refuses_what_it_lacks() {
    let (mut jvm, folder) = (Jvm::start(21, Gc::Serial, &["-XX:ObjectAlignmentInBytes=16"]), tempdir().unwrap());
    jvm.tell("call Owners.build");
    let path = heap_dump(&jvm, folder.path(), &[]).display().to_string();
    let mut file = open(path.as_ref());
    assert_eq!(
        file.call("heap.find", json!({ "root": "Owners.alone" }))["addresses"][0],
        hex(jvm.address("Owners.alone"))
    );
    let text = file.call("object.evaluate", json!({ "expression": "Owners.secrets.text" }));
    assert!(text.to_string().contains("secret-string-content"), "{text}");
    let why = run(["why", &path, "--type", "Owners$Interpreted"]).ok();
    assert!(why.contains("Owners.keepInterpreted"), "{why}");
    let threads = file.call("target.threads", json!({ "detail": "names" }));
    let keeper = items(&threads["threads"]).iter().find(|thread| thread["name"] == "keeper").unwrap();
    let stack = file.call("target.backtrace", json!({ "thread": keeper["id"] }));
    assert!(items(&stack["frames"]).iter().any(|frame| frame["function"] == "Owners.keepInterpreted"), "{stack}");
    assert!(run(["loaders", &path]).ok().contains("Owners$PluginLoader"));
    assert_eq!(file.call("heap.waste", json!({}))["complete"], true);
    run(["report", &path, &format!("{path}.html")]).ok();

    for (method, params) in [
        ("memory.read", json!({ "address": hex(jvm.address("Owners.alone")), "length": 8 })),
        ("heap.verify", json!({})),
        ("native.snapshot", json!({})),
        ("heap.dump", json!({ "path": folder.path().join("core"), "format": "core" })),
    ] {
        let refusal = file.refused(method, params);
        assert!(refusal.kind == "unsupported" && refusal.message.contains("HPROF file has no"), "{refusal:?}");
    }

    jvm.tell("parcels 50");
    let growth = jvm.server.call("heap.compare", json!({ "path": path }));
    assert_eq!(items(&growth["types"]).iter().find(|row| row["type"] == "Shop$Parcel").unwrap()["count"], 50);

    let whole = fs::read(&path).unwrap();
    fs::write(folder.path().join("cut"), &whole[..whole.len() - 100_000]).unwrap();
    let cut = open(&folder.path().join("cut")).call("heap.leaks", json!({}));
    assert!(cut["complete"] == false && cut["gaps"][0]["reason"].as_str().unwrap().contains("cut short"), "{cut}");
}

#[test]
fn a_dump_that_changes_while_it_is_open_is_refused_until_it_is_opened_again() {
    let (jvm, folder) = (Jvm::start(21, Gc::Serial, &[]), tempdir().unwrap());
    let path = heap_dump(&jvm, folder.path(), &[]);
    let (whole, mut server) = (fs::read(&path).unwrap(), open(&path));
    for kept in [&whole[..0], &whole[..whole.len() - 1]] {
        fs::write(&path, kept).unwrap();
        let error = server.refused("heap.leaks", json!({}));
        assert!(error.kind == "bad-file" && error.message.contains("heap was cut short"), "{error:?}");
        fs::write(&path, &whole).unwrap();
        assert_eq!(server.refused("heap.histogram", json!({})).kind, "bad-file");
        server.call("target.detach", json!({}));
        server.call("target.openCore", json!({ "path": path }));
        assert_eq!(counts(&server.call("heap.histogram", json!({})))["Shop$Order"].0, 1000);
    }
}

#[test]
fn the_dump_of_a_service_that_ran_out_of_memory_names_the_leak() {
    let cases =
        [(Leak::CACHE, 21), (Leak::RECORDS, 17), (Leak::THREAD_LOCALS, 25), (Leak::MESSAGES, 25), (Leak::ROWS, 17)];
    for (leak, jdk) in cases.into_iter().take(rounds(2, 5)) {
        let flags = ["-XX:+HeapDumpOnOutOfMemoryError", "-XX:HeapDumpPath=heap.hprof", "-XX:+ExitOnOutOfMemoryError"];
        let Service { mut subject, folder, .. } = Service::start(leak.program, jdk, &flags);
        subject.send(&format!("plant {} {}", leak.name, i32::MAX));
        subject.skip_to("Heap dump file created");
        let leaks = open(&folder.path().join("heap.hprof")).call("heap.leaks", json!({}));
        let summary = leaks["suspects"][0]["summary"].as_str().unwrap();
        assert!(leaks["complete"] == true && summary.contains(leak.holder), "{}: {summary}", leak.holder);
    }
}
