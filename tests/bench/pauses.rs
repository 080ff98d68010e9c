//! The longest gap in a JVM's 1 ms heartbeat while it is asked, and the work that it loses.

use std::process::Command;
use std::time::Duration;

use tospace_testkit::bench::{at_most, beside, median, peak_anonymous, seconds, time};
use tospace_testkit::*;

use crate::analysis::{JDK, MB, ask_seconds, shapes};

const RUNS: usize = 5;
const OBJECTS: usize = 20_000_000;

/// Medians, in seconds.
struct Cost {
    pause: f64,
    wall: f64,
    lost: f64,
}

pub fn batches(subject: &mut Subject) -> f64 {
    subject.ask("work").parse().unwrap()
}

/// Sets the worker's pace, and gives its batches in a second.
pub fn set_pace(subject: &mut Subject, pace: &str) -> f64 {
    subject.ask(pace);
    std::thread::sleep(Duration::from_millis(300));
    let before = batches(subject);
    let elapsed = seconds(|| std::thread::sleep(Duration::from_millis(500)));
    (batches(subject) - before) / elapsed
}

fn cost(subject: &mut Subject, rate: f64, runs: usize, command: &mut Command) -> Cost {
    let (mut walls, mut losses) = (Vec::new(), Vec::new());
    let pause = median(runs, || {
        subject.ask("pause");
        let before = batches(subject);
        let wall = seconds(|| output_of(command));
        losses.push((wall - (batches(subject) - before) / rate).max(0.0));
        walls.push(wall);
        ask_seconds(subject, "pause")
    });
    Cost { pause, wall: median(runs, || walls.pop().unwrap()), lost: median(runs, || losses.pop().unwrap()) }
}

/// Under a filter, as in a container.
pub fn denied(command: Command) -> Command {
    let mut confined = Command::new(cc("test-vms/safety/deny.c", &[]));
    confined.arg("perf").arg(command.get_program()).args(command.get_args());
    confined
}

fn row(work: &str, ours: &Cost, theirs: &Cost, goal: f64) {
    let work = format!("{work} (wall {}, work lost {}): pause", time(ours.wall), time(ours.lost));
    beside(&work, ours.pause, &format!("jcmd (work lost {})", time(theirs.lost)), theirs.pause, goal);
}

pub fn run() {
    let folder = tempdir().unwrap();
    let file = folder.path().join("dump.hprof");
    let file = file.to_str().unwrap();
    let page = folder.path().join("report.html");
    for collector in ["G1", "Parallel", "Serial", "Z"] {
        let mut subject = shapes(collector, "mixed", OBJECTS, if collector == "Z" { &["-Xmx3g"] } else { &[] });
        let pid = subject.arg();
        subject.ask("full");
        for pace in ["idle", "paced", "flat"] {
            let rate = set_pace(&mut subject, pace);
            let mut measure = |runs, mut command: Command| cost(&mut subject, rate, runs, &mut command);
            let jcmd = |arguments: &[&str]| {
                let mut command = jdk_tool(JDK, "jcmd");
                command.arg(&pid).args(arguments);
                command
            };
            let histogram = measure(3, jcmd(&["GC.class_histogram", "-all"]));
            // There is no goal flat out but to do no worse.
            let goal = |goal| if pace == "flat" { 1.0 } else { goal };
            let work = |name| format!("{name}, {collector}, 20M, {pace}");
            let runs = if pace == "flat" { 1 } else { RUNS };
            row(&work("Histogram"), &measure(RUNS, tospace(["histogram", &pid])), &histogram, goal(20.0));
            if collector == "Z" {
                continue;
            }
            let ours = measure(RUNS, denied(tospace(["histogram", &pid])));
            row(&work("Histogram with pre-copy denied"), &ours, &histogram, goal(4.0));

            let dump = measure(1, jcmd(&["GC.heap_dump", "-all", "-overwrite", file]));
            let questions = [
                ("Retained", vec!["retained", &pid]),
                ("HPROF dump", vec!["dump", &pid, file]),
                ("`leaks`", vec!["leaks", &pid]),
                ("`report`", vec!["report", &pid, page.to_str().unwrap()]),
            ];
            // How the snapshot is taken is the same for all four.
            for (name, arguments) in &questions[..if collector == "G1" { 4 } else { 2 }] {
                row(&work(name), &measure(runs, tospace(arguments)), &dump, goal(100.0));
            }
            let ours = measure(runs, denied(tospace(["retained", &pid])));
            row(&work("Retained with pre-copy denied"), &ours, &dump, goal(8.0));
        }
    }
}

pub fn threads() {
    let mut subject = shapes("G1", "threads", 2_000_000, &[]);
    let pid = subject.arg();
    let ours = cost(&mut subject, 1.0, 9, &mut tospace(["histogram", &pid]));
    let theirs = cost(&mut subject, 1.0, 9, jdk_tool(JDK, "jcmd").args([&pid, "GC.class_histogram", "-all"]));
    beside("Histogram, 1,000 threads: pause", ours.pause, "jcmd", theirs.pause, 2.0);
}

/// Pauses at 200M objects against those at 20M, and our own memory under a budget.
pub fn scale() {
    let pauses = [(OBJECTS, 200), (10 * OBJECTS, 1024)].map(|(objects, megabytes)| {
        let mut subject = shapes("G1", "mixed", objects, &[]);
        let pid = subject.arg();
        let mut bounded = tospace(["retained", &pid, "--max-memory", &format!("{megabytes}M")]);
        at_most(
            &format!("Retained, {}M: anonymous memory", objects / 1_000_000),
            peak_anonymous(&mut bounded) / MB,
            megabytes.into(),
            "MB",
        );
        ["histogram", "retained"].map(|question| cost(&mut subject, 1.0, RUNS, &mut tospace([question, &pid])).pause)
    });
    for (index, name) in ["Histogram", "Retained"].into_iter().enumerate() {
        let (small, large) = (pauses[0][index], pauses[1][index]);
        at_most(
            &format!("{name}: pause at 200M ({}) over 20M ({})", time(large), time(small)),
            large / small,
            3.0,
            "times",
        );
    }
}
