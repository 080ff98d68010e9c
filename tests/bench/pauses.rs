//! The longest gap in a JVM's 1 ms heartbeat while it is asked, and the work that it loses.

use std::process::Command;
use std::time::Duration;

use tospace_testkit::bench::{at_most, beside, median, peak_anonymous, seconds, time};
use tospace_testkit::*;

use crate::analysis::{JDK, MB, ask_seconds, shapes};

const RUNS: usize = 3;
const OBJECTS: usize = 20_000_000;

/// Medians, in seconds.
struct Cost {
    pause: f64,
    wall: f64,
    lost: f64,
}

fn batches(subject: &mut Subject) -> f64 {
    subject.ask("work").parse().unwrap()
}

/// Sets the worker's pace, and gives its batches in a second.
fn set_pace(subject: &mut Subject, pace: &str) -> f64 {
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
fn denied(command: Command) -> Command {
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
    for collector in ["G1", "Parallel", "Serial"] {
        let mut subject = shapes(collector, "mixed", OBJECTS, &[]);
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
            let histogram = measure(RUNS, jcmd(&["GC.class_histogram", "-all"]));
            let dump = measure(1, jcmd(&["GC.heap_dump", "-all", "-overwrite", file]));
            let questions = [
                ("Histogram", vec!["histogram", &pid], &histogram, [20.0, 4.0]),
                ("Retained", vec!["retained", &pid], &dump, [100.0, 8.0]),
                ("HPROF dump", vec!["dump", &pid, file], &dump, [100.0, 8.0]),
            ];
            for (name, arguments, theirs, [goal, goal_if_denied]) in questions {
                // There is no goal flat out but to do no worse.
                let goals = if pace == "flat" { [1.0; 2] } else { [goal, goal_if_denied] };
                let work = format!("{name}, {collector}, 20M, {pace}");
                row(&work, &measure(RUNS, tospace(&arguments)), theirs, goals[0]);
                row(&format!("{work}, pre-copy denied"), &measure(RUNS, denied(tospace(&arguments))), theirs, goals[1]);
            }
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
