//! Each read-only heap method gives on a core what it gave on the live process.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use tospace_testkit::*;

use crate::corpse::{dump, gdb, install, open, open_with};

/// Every answer about the heap and about some objects of one type.
pub fn answers(server: &mut Server, type_name: &str) -> Vec<(&'static str, Value)> {
    let found = server.call("heap.find", json!({ "type": type_name }));
    let objects = items(&found["addresses"]);
    assert!(objects.len() >= 100, "{found}");
    let object = json!({ "address": objects[objects.len() / 2] });
    let inside: Vec<_> = objects.iter().map(|it| hex(address(it) + 8)).collect();
    let questions = [
        ("heap.state", json!({})),
        ("heap.histogram", json!({})),
        ("heap.verify", json!({})),
        ("heap.roots", json!({})),
        ("heap.retained", json!({ "limit": 20 })),
        ("heap.find", json!({ "type": type_name })),
        ("heap.statusAt", json!({ "addresses": inside })),
        ("object.read", object.clone()),
        ("heap.referrers", object.clone()),
        ("heap.pathToRoot", object.clone()),
        ("heap.holders", object),
    ];
    let ask = |(method, params)| {
        let mut answer = server.call(method, params);
        answer.as_object_mut().unwrap().retain(|member, _| member != "pausedMs" && member != "capture");
        (method, answer)
    };
    questions.into_iter().map(ask).collect()
}

#[track_caller]
fn assert_same(mut server: Server, type_name: &str, live: &[(&str, Value)], core: &Path) {
    for ((method, answer), (_, expected)) in answers(&mut server, type_name).iter().zip(live) {
        let (answer, expected) = (format!("{answer:#}"), format!("{expected:#}"));
        let difference = answer.lines().zip(expected.lines()).find(|(ours, theirs)| ours != theirs);
        assert!(answer == expected, "{method} on {core:?} and live: {difference:?}");
    }
}

/// Compares the three kinds of core with the process, which ends. Gives the dump and the answers.
fn compare(subject: Subject, folder: &Path, type_name: &str) -> (PathBuf, Vec<(&'static str, Value)>) {
    let live = answers(&mut Server::attached(subject.pid()), type_name);
    let (rss, ours) = (subject.rss(), dump(subject.arg(), &folder.join("dump")));
    let bytes = ours.metadata().unwrap().len();
    assert!(bytes * 10 <= rss * 12, "{bytes} bytes for an RSS of {rss}");
    let gcore = subject.gcore(folder);
    let kernel = subject.kernel_core(folder);
    for core in [&ours, &gcore, &kernel] {
        assert_same(open(core), type_name, &live, core);
    }
    (ours, live)
}

#[test]
fn the_test_vms() {
    for vm in [vms::semispace(), vms::generational()] {
        let folder = tempdir().unwrap();
        let executable = folder.path().join("bin").join(vm.executable.file_name().unwrap());
        install(&vm.executable, &executable);
        install(&vm.description, &executable.with_file_name(vm.description.file_name().unwrap()));
        let mut subject = Subject::ready(&mut dumpable(&Command::new(&executable), folder.path()));
        // Garbage makes the heap resident, as in any VM that has run for a while.
        subject.run("l = list(100000); gc(); gc(); l = list(1000); v = nodes(300); gc()");
        let (ours, live) = compare(subject, folder.path(), "Node");
        fs::remove_dir_all(executable.parent().unwrap()).unwrap();
        assert_same(open_with(json!({ "path": ours, "description": vm.description })), "Node", &live, &ours);
    }
}

#[test]
fn a_vm_in_the_middle_of_a_collection() {
    let folder = tempdir().unwrap();
    let mut subject = Subject::ready(&mut dumpable(&vms::semispace().command(&[]), folder.path()));
    subject.run("v = nodes(300)");
    let before = subject.address_of("v");
    subject.ask("slow_gc()");
    let ours = dump(subject.arg(), &folder.path().join("dump"));
    for core in [ours, subject.gcore(folder.path()), subject.kernel_core(folder.path())] {
        let mut server = open(&core);
        assert_eq!(server.call("heap.state", json!({}))["phase"], "analyzing");
        assert_eq!(items(&server.call("heap.find", json!({ "type": "Node" }))["addresses"]).len(), 300);
        let statuses = server.call("heap.statusAt", json!({ "addresses": [hex(before)] }));
        assert_eq!(statuses["statuses"][0]["object"], "forwarder");
    }
}

/// A JDK whose launcher, VM and class archives are copies that can be removed.
fn removable_jdk(version: u32, home: &Path) {
    let original = jdk_tool(version, "java").get_program().to_owned();
    let original = fs::canonicalize(original).unwrap().ancestors().nth(2).unwrap().to_owned();
    output_of(Command::new("cp").arg("-rs").arg(&original).arg(home));
    let archives = fs::read_dir(original.join("lib/server")).unwrap().map(|entry| entry.unwrap().file_name());
    let files = archives.map(|name| Path::new("lib/server").join(name));
    for file in files.chain(["bin/java", "lib/libjli.so"].map(PathBuf::from)) {
        fs::remove_file(home.join(&file)).unwrap();
        install(&original.join(&file), &home.join(&file));
    }
}

fn jvm(version: u32, collector: &str) {
    const ORDER: &str = "Shop$Order";
    let folder = tempdir().unwrap();
    let home = folder.path().join("jdk");
    removable_jdk(version, &home);
    // With no compiler, an idle JVM stays as it is. The other settings keep gcore's file small.
    let flags = [collector, "-Xint", "-Xmx32m", "-XX:CompressedClassSpaceSize=8m", "-XX:ReservedCodeCacheSize=8m"];
    let mut command = Command::new(home.join("bin/java"));
    command.args(java(version, &flags, "Shop").get_args());
    let mut subject = Subject::ready(dumpable(&command, folder.path()).env("MALLOC_ARENA_MAX", "1"));
    assert_eq!(subject.ask("young 1"), "ok");
    let maps = fs::read_to_string(format!("/proc/{}/maps", subject.pid())).unwrap();
    assert!(maps.contains(home.join("lib/server/libjvm.so").to_str().unwrap()));
    let main_stack = |server: &mut Server| {
        let threads = server.call("target.threads", json!({}));
        server.call("target.backtrace", json!({ "thread": threads["threads"][1]["id"] }))
    };
    let stack = main_stack(&mut Server::attached(subject.pid()));

    let (ours, live) = compare(subject, folder.path(), ORDER);
    let text = gdb(&home.join("bin/java"), &ours, &["thread apply all backtrace"]);
    assert!(text.contains("VMThread::run"), "{text}");
    let again = dump(folder.path().join("core"), &folder.path().join("again"));
    fs::remove_dir_all(&home).unwrap();
    for core in [&ours, &again] {
        assert_same(open(core), ORDER, &live, core);
    }
    let functions = |stack: &Value| items(&stack["frames"]).iter().map(|it| it["function"].clone()).collect::<Vec<_>>();
    assert_eq!(functions(&main_stack(&mut open(&ours))), functions(&stack));

    let refusal = run(["histogram".as_ref(), folder.path().join("core").as_os_str()]);
    assert!(refusal.status == Some(2) && refusal.stderr.contains("--sysroot"), "{refusal:?}");
}

#[test]
fn jdk_17_with_serial() {
    jvm(17, "-XX:+UseSerialGC");
}

#[test]
fn jdk_21_with_parallel() {
    jvm(21, "-XX:+UseParallelGC");
}

#[test]
fn jdk_25_with_g1() {
    jvm(25, "-XX:+UseG1GC");
}
