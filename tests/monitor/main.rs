//! The monitor: what it says grows, the files that it keeps, and its thresholds.

mod files;
mod growth;
mod thresholds;

use std::process::Command;

use tospace_testkit::*;

const MIB: u64 = 1 << 20;
/// With no compiler at work, the JVM's own memory is flat from the start.
const QUIET: [&str; 4] = ["-Xint", "-XX:+UseSerialGC", "-Xms200m", "-Xmx200m"];

/// It leaks so many bytes a minute on the heap and off it, and warms up for so many seconds.
fn drip(flags: &[&str], [on_heap, off_heap]: [u64; 2], warm_up: f64) -> Subject {
    Subject::ready(java(21, flags, "Drip").args([on_heap.to_string(), off_heap.to_string(), warm_up.to_string()]))
}

/// A program in C that keeps blocks when it is told to.
fn keeper() -> Command {
    Command::new(cc("test-vms/native/heaps.c", &[]))
}

fn monitor(subject: &Subject, arguments: &[&str]) -> Command {
    tospace([&["monitor", &subject.arg(), "--json"], arguments].concat())
}

fn next(monitor: &mut Subject) -> Value {
    monitor.line().parse().unwrap()
}

/// Gives its last line.
fn interrupt(monitor: Subject) -> Value {
    monitor.signal(nix::sys::signal::Signal::SIGTERM);
    let (status, lines) = monitor.finish();
    assert!(status.success(), "{status}");
    lines.last().unwrap().parse().unwrap()
}
