//! A JDK that is not in the table of releases.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;

use tospace_testkit::*;

use crate::counting::assert_same_as_jcmd;
use crate::jvm::{Gc, Jvm, matrix, word_at};

matrix!(objects_are_believed_and_roots_are_doubted: serial_23 23 Serial, parallel_23 23 Parallel, g1_23 23 G1);
fn objects_are_believed_and_roots_are_doubted(jdk: u32, gc: Gc) {
    let mut jvm = Jvm::start(jdk, gc, &["-Xint", "-Xmn4m"]);
    jvm.tell("crates 2, young 1, drop 2, full, restock");
    assert_eq!(jvm.histogram()["Shop$Order"].0, 1000);
    assert_same_as_jcmd(&mut jvm);
    let missing = jvm.call("initialize")["target"]["capabilities"]["missing"]["follow"].take();
    assert!(missing.as_str().unwrap().contains("JDK 23"), "{missing}");
    drop(jvm.server);
    for command in ["retained", "threads"] {
        let answer: Value = run([command, &jvm.subject.arg(), "--json"]).json();
        assert!(answer["complete"] == false && answer["gaps"].to_string().contains("JDK 23"), "{}", answer["gaps"]);
    }
}

/// Where one of the JVM's static variables is.
fn static_address(pid: u32, symbol: &str) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
    let first = maps.lines().find(|line| line.ends_with("libjvm.so")).unwrap();
    let symbols = output_of(Command::new("nm").arg("-p").arg(&first[first.find('/').unwrap()..]));
    let line = symbols.lines().find(|line| line.ends_with(symbol)).unwrap();
    [first.split('-').next(), line.split(' ').next()]
        .map(|it| u64::from_str_radix(it.unwrap(), 16).unwrap())
        .iter()
        .sum()
}

#[test]
fn a_heap_that_differs_from_the_nearest_release_is_refused() {
    let differences = [
        ("_ZN15java_lang_Class13_klass_offsetE", "java.lang.Class"),
        ("_ZN22ThreadLocalAllocBuffer32_reserve_for_allocation_prefetchE", "allocation buffer"),
    ];
    for (symbol, reason) in differences {
        let subject = Subject::ready(&mut java(23, &["-Xmx32m", "-Xint", "-XX:+UseSerialGC"], "Shop"));
        subject.suspend_when_idle();
        let (pid, address) = (subject.pid(), static_address(subject.pid(), symbol));
        let memory = fs::File::options().write(true).open(format!("/proc/{pid}/mem")).unwrap();
        memory.write_all_at(&(word_at(pid, address) + 8).to_le_bytes(), address).unwrap();
        let error = Server::attached(pid).refused("heap.histogram", json!({}));
        assert!(error.kind == "unsupported" && error.message.contains("JDK 23"), "{error:?}");
        assert!(error.message.contains(reason), "{error:?}");
    }
}
