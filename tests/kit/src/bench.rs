//! Timing tospace beside a rival, and printing the rows of a Markdown table.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::output_of;

/// Seconds that `work` takes.
pub fn seconds<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    std::hint::black_box(work());
    start.elapsed().as_secs_f64()
}

/// The median of `runs` measurements.
pub fn median(runs: usize, measure: impl FnMut() -> f64) -> f64 {
    let mut samples: Vec<f64> = std::iter::repeat_with(measure).take(runs).collect();
    samples.sort_by(f64::total_cmp);
    samples[runs / 2]
}

/// The median wall time of a command that must succeed, from start to exit.
pub fn wall(runs: usize, command: &mut Command) -> f64 {
    median(runs, || seconds(|| output_of(command)))
}

/// The peak resident bytes of one run of a command, by GNU time.
pub fn peak_memory(command: &Command) -> f64 {
    let mut timed = Command::new("/usr/bin/time");
    timed.args(["-f", "%M"]).arg(command.get_program()).args(command.get_args()).stdout(Stdio::null());
    let report = String::from_utf8(timed.output().unwrap().stderr).unwrap();
    report.lines().last().unwrap().parse::<f64>().unwrap() * 1024.0
}

/// The most anonymous bytes that one run is seen to have. They are sampled, since the kernel keeps no peak of them.
pub fn peak_anonymous(command: &mut Command) -> f64 {
    let (mut child, mut peak) = (command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(), 0.0_f64);
    while child.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap();
        let kilobytes =
            status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok());
        peak = peak.max(kilobytes.unwrap_or(0.0));
        std::thread::sleep(Duration::from_millis(5));
    }
    assert!(child.wait().unwrap().success(), "{command:?}");
    peak * 1024.0
}

/// A time in the unit that suits it.
pub fn time(seconds: f64) -> String {
    let units = [(1.0, "s"), (1e-3, "ms"), (1e-6, "us")];
    let (scale, unit) = units.into_iter().find(|&(scale, _)| seconds.abs() >= scale).unwrap_or((1e-9, "ns"));
    let value = seconds / scale;
    format!("{value:.*} {unit}", if value < 10.0 { 1 } else { 0 })
}

pub fn heading() {
    println!("| Work | tospace | Beside | Result | Goal |\n|---|---|---|---|---|");
}

/// A row for two times. `goal` is how many times faster tospace should be.
pub fn beside(work: &str, ours: f64, rival: &str, theirs: f64, goal: f64) {
    let ratio = theirs / ours;
    let verdict = if ratio >= goal { "met" } else { "**short**" };
    println!("| {work} | {} | {rival}: {} | {ratio:.1}x | {goal}x, {verdict} |", time(ours), time(theirs));
}

/// A row for a figure that should be at most `limit`.
pub fn at_most(work: &str, figure: f64, limit: f64, unit: &str) {
    let verdict = if figure <= limit { "met" } else { "**short**" };
    println!("| {work} | {figure:.1} {unit} | | | {limit:.1} {unit}, {verdict} |");
}

/// A row for a time that has no rival.
pub fn alone(work: &str, ours: f64) {
    println!("| {work} | {} | | | |", time(ours));
}
