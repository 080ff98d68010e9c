//! Native memory: the census, baselines, tracking, and the loading of the recorder.

mod allocators;
mod baselines;
mod blocks;
mod census;
mod handles;
mod injection;
mod jvm;
mod owners;
mod tags;
mod tracking;

use std::fs;
use std::process::Command;

use tospace_testkit::{Server, Subject, Value, cc, items, json, run};

const MIB: i64 = 1 << 20;
const JEMALLOC: &str = "libjemalloc.so.2";
const MIMALLOC: &str = "libmimalloc.so.2";

fn books() -> Command {
    Command::new(cc("test-vms/native/books.c", &[]))
}

#[track_caller]
fn number(value: &Value) -> i64 {
    value.as_i64().unwrap_or_else(|| panic!("not a number: {value}"))
}

fn numbers<const N: usize>(line: &str) -> [i64; N] {
    line.split(' ').map(|word| word.parse().unwrap()).collect::<Vec<_>>().try_into().unwrap()
}

fn summary(subject: &Subject) -> Value {
    run(["native", "summary", &subject.arg(), "--json"]).json()
}

#[track_caller]
fn category<'a>(snapshot: &'a Value, name: &str) -> &'a Value {
    let found = items(&snapshot["categories"]).iter().find(|category| category["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {:#}", snapshot["categories"]))
}

fn functions(site: &Value) -> Vec<&str> {
    items(&site["frames"]).iter().map(|frame| frame["function"].as_str().unwrap_or("?")).collect()
}

/// The sum of two figures over the sites that have a function in their stacks.
fn sum_under(sites: &Value, function: &str, fields: [&str; 2]) -> [i64; 2] {
    let under = || items(sites).iter().filter(|site| functions(site).contains(&function));
    fields.map(|field| under().map(|site| number(&site[field])).sum())
}

/// The bytes and the count of the live blocks that were allocated under a function.
fn held_under(snapshot: &Value, function: &str) -> [i64; 2] {
    sum_under(&snapshot["sites"], function, ["bytes", "count"])
}

fn tracking(subject: &Subject, mode: &str) -> Server {
    let mut server = Server::attached(subject.pid());
    server.call("native.track", json!({ "mode": mode }));
    server
}

fn snapshot(server: &mut Server) -> Value {
    server.call("native.snapshot", json!({}))
}

fn notes(snapshot: &Value) -> String {
    snapshot["notes"].to_string()
}

/// A field of one of the kernel's files about a process.
fn kernel_figure(pid: u32, file: &str, field: &str) -> i64 {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let rest = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':')).unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

#[track_caller]
fn assert_within(percent: i64, found: i64, expected: i64, what: &str) {
    assert!((found - expected).abs() * 100 <= expected.abs() * percent, "{what}: {found} is not near {expected}");
}

/// The categories add up to the resident set, and nearly all of it has a name.
#[track_caller]
fn assert_accounted(snapshot: &Value) {
    let named: i64 = items(&snapshot["categories"]).iter().map(|category| number(&category["resident"])).sum();
    let (rss, unaccounted) = (number(&snapshot["rss"]), number(&snapshot["unaccounted"]));
    assert_eq!(named + unaccounted, rss);
    assert!((0..rss / 50).contains(&unaccounted), "{unaccounted} of {rss} is unaccounted: {snapshot:#}");
}
