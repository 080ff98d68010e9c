//! Every method through every frontend, on every runtime, live and on a core, on heaps of each size and shape.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use tospace_testkit::bench::{median, seconds, wall};
use tospace_testkit::*;

use crate::analysis::{count, shapes_command};
use crate::frontends::Client;

const SIZES: [usize; 3] = [20_000, 2_000_000, 20_000_000];
const FRONTENDS: [&str; 3] = ["command", "protocol", "DAP"];

struct Program {
    name: String,
    command: Command,
    objects: usize,
    /// It has instances of this type, which has this field.
    instances: [&'static str; 2],
}

impl Program {
    fn is_small(&self) -> bool {
        self.objects == SIZES[0]
    }

    fn runs(&self) -> usize {
        if self.objects > SIZES[1] { 1 } else { 3 }
    }
}

fn programs() -> Vec<Program> {
    let program = |name: &str, objects, command, instances| Program { name: name.into(), command, objects, instances };
    let vm = |objects: usize| {
        let (heap, make) = (format!("{}M", 4 + objects / 20_000), format!("v = nodes({objects})"));
        let command = vms::semispace().command(&["--heap", &heap, &make]);
        program(&format!("VM {}", count(objects)), objects, command, ["Node", "next"])
    };
    let ocaml = |objects: usize| {
        let mut command = Command::new(ocaml::build("5.3", &["large.ml"], &[]));
        command.arg(objects.to_string());
        program(&format!("OCaml {}", count(objects)), objects, command, ["block tag 0 size 7", "[0]"])
    };
    let jvm = |name: &str, shape, objects| {
        program(name, objects, shapes_command("G1", shape, objects, &[]), ["java.lang.String", "hash"])
    };
    let mixed = |objects| jvm(&format!("JVM {}", count(objects)), "mixed", objects);
    let shaped = ["list", "wide", "classes", "threads", "javac"].map(|shape| jvm(shape, shape, SIZES[1]));
    [SIZES.map(vm), SIZES.map(ocaml), SIZES.map(mixed)].into_iter().flatten().chain(shaped).collect()
}

/// Seconds by method, for one target and one frontend.
type Times = BTreeMap<&'static str, Vec<f64>>;

/// Opens the target, calls each method that it can answer, and lets it go.
fn converse(client: &mut Client, program: &Program, target: &str, folder: &Path, times: &mut Times) {
    let mut call = |method: &'static str, params: Value| {
        let mut result = Value::Null;
        times.entry(method).or_default().push(seconds(|| result = client.call(method, &params)));
        result
    };
    let pid = target.parse::<u32>().ok();
    match pid {
        Some(pid) => call("target.attach", json!({ "pid": pid })),
        None => call("target.openCore", json!({ "path": target })),
    };
    let address = call("heap.find", json!({ "type": program.instances[0], "limit": 1000 }))["addresses"][0].take();
    let thread = call("target.threads", json!({}))["threads"][0]["id"].take();
    let held = json!({ "handles": call("ref.make", json!({ "addresses": [address] }))["handles"].take() });
    call("target.backtrace", json!({ "thread": thread }));
    call("memory.read", json!({ "address": address, "length": 64 }));
    call("heap.statusAt", json!({ "addresses": [address] }));
    call("heap.compare", json!({ "path": folder.join("histogram") }));
    for method in ["object.read", "heap.holders", "heap.referrers", "heap.pathToRoot"] {
        call(method, json!({ "address": address }));
    }
    let plain = ["initialize", "heap.state", "heap.histogram", "heap.verify", "heap.roots", "heap.retained"];
    for method in plain.into_iter().chain(["session.stats", "native.snapshot", "native.baselines"]) {
        call(method, json!({}));
    }
    for method in ["native.baseline", "native.diff", "native.drop"] {
        call(method, json!({ "name": "start" }));
    }
    call("heap.dump", json!({ "path": folder.join("dump") }));
    std::fs::remove_file(folder.join("dump")).unwrap();
    if pid.is_some() {
        let watch = json!({ "handle": held["handles"][0], "field": program.instances[1] });
        call("watch.add", watch.clone());
        call("watch.remove", watch);
        call("target.stopAt", json!({ "phases": ["reclaiming"] }));
        call("target.pause", json!({}));
        call("target.resume", json!({}));
        call("native.track", json!({ "mode": "sampled" }));
        call("native.export", json!({ "path": folder.join("profile") }));
    }
    for method in ["ref.get", "ref.history", "ref.release"] {
        call(method, held.clone());
    }
    call("target.detach", json!({}));
    if pid.is_some() && program.is_small() {
        let args: Vec<_> = program.command.get_args().map(|arg| arg.to_str()).collect();
        call("target.launch", json!({ "program": program.command.get_program().to_str(), "args": args }));
        call("target.detach", json!({}));
    }
}

/// The whole command, from start to exit, for each method that has one.
fn commands(program: &Program, target: &str, folder: &Path) -> Times {
    let address = &run(["find", target, program.instances[0], "-n", "1"]).ok().trim().to_owned();
    let [histogram, dump, baseline] =
        ["histogram", "dump", "baseline"].map(|name| folder.join(name).display().to_string());
    let lines: [(_, &[&str]); 19] = [
        ("heap.state", &["info", target]),
        ("heap.find", &["find", target, program.instances[0], "-n", "1000"]),
        ("heap.statusAt", &["status", target, address]),
        ("object.read", &["show", target, address]),
        ("memory.read", &["read", target, address]),
        ("heap.histogram", &["histogram", target]),
        ("heap.compare", &["compare", target, &histogram]),
        ("heap.verify", &["verify", target]),
        ("heap.roots", &["roots", target]),
        ("heap.holders", &["holders", target, address]),
        ("heap.referrers", &["referrers", target, address]),
        ("heap.pathToRoot", &["why", target, address]),
        ("heap.retained", &["retained", target]),
        ("heap.dump", &["dump", target, &dump]),
        ("session.stats", &["stats", target]),
        ("target.backtrace", &["backtrace", target]),
        ("native.snapshot", &["native", "summary", target]),
        ("native.baseline", &["native", "baseline", target, &baseline]),
        ("native.diff", &["native", "diff", target, &baseline]),
    ];
    let once = |line: &[&str]| {
        // Replacing a file makes the file system flush.
        let _ = std::fs::remove_file(&dump);
        wall(1, &mut tospace(line))
    };
    let mut times: Times =
        lines.into_iter().map(|(method, line)| (method, vec![median(program.runs(), || once(line))])).collect();
    let _ = std::fs::remove_file(&dump);
    if target.parse::<u32>().is_ok() && program.is_small() && !program.name.starts_with("JVM") {
        let mut check = tospace(["check", "--"]);
        times.insert(
            "check.run",
            vec![wall(program.runs(), check.arg(program.command.get_program()).args(program.command.get_args()))],
        );
    }
    times
}

/// The seconds that one method took in one way.
struct Sample {
    method: &'static str,
    program: String,
    way: String,
    seconds: f64,
}

/// A method's command is the whole command where there is one, and else its line at the prompt.
fn measure(mut program: Program) -> Vec<Sample> {
    let (subject, folder, mut samples) = (Subject::ready(&mut program.command), tempdir().unwrap(), Vec::new());
    let [core, histogram] = ["core", "histogram"].map(|name| folder.path().join(name).display().to_string());
    run(["dump", &subject.arg(), &core]).ok();
    run(["histogram", &core, "-o", &histogram]).ok();
    for (kind, target) in [("live", subject.arg()), ("core", core)] {
        let whole = commands(&program, &target, folder.path());
        let clients = [
            Client::Prompt(Subject::spawn(&mut tospace(["repl"]))),
            Client::Protocol(Server::spawn(tospace(["serve"]).stderr(Stdio::null()))),
            Client::Dap(Server::spawn(&mut tospace(["dap"]))),
        ];
        let mut times = clients.map(|mut client| {
            let mut times = Times::new();
            (0..program.runs()).for_each(|_| converse(&mut client, &program, &target, folder.path(), &mut times));
            times
        });
        times[0].extend(whole);
        for (frontend, times) in FRONTENDS.into_iter().zip(times) {
            samples.extend(times.into_iter().map(|(method, mut all)| Sample {
                method,
                program: program.name.clone(),
                way: format!("{frontend}, {kind}"),
                seconds: median(all.len(), || all.pop().unwrap()),
            }));
        }
    }
    samples
}

/// Prints the milliseconds of the slowest sample in each cell, and the slowest rows first.
fn table<'a>(samples: &'a [Sample], row: fn(&Sample) -> &str, column: fn(&Sample) -> &str) {
    let names = |name: fn(&Sample) -> &str| {
        let mut seen = std::collections::BTreeSet::new();
        samples.iter().map(name).filter(|name| seen.insert(*name)).collect::<Vec<&'a str>>()
    };
    let worst =
        |which: &dyn Fn(&Sample) -> bool| samples.iter().filter(|it| which(it)).map(|it| it.seconds).reduce(f64::max);
    let (mut rows, columns) = (names(row), names(column));
    rows.sort_by_cached_key(|&name| std::cmp::Reverse(worst(&|it| row(it) == name).map(f64::to_bits)));
    println!("| Method | {} |\n|---|{}", columns.join(" | "), "--:|".repeat(columns.len()));
    for name in rows {
        let cell = |&other: &&str| worst(&|it| (row(it), column(it)) == (name, other));
        let cells = columns.iter().map(|other| cell(other).map_or(String::new(), |it| format!("{:.0}", it * 1e3)));
        println!("| `{name}` | {} |", Vec::from_iter(cells).join(" | "));
    }
    println!();
}

pub fn run_all() {
    let samples = Vec::from_iter(programs().into_iter().flat_map(measure));
    table(&samples, |it| it.method, |it| &it.program);
    table(&samples, |it| it.method, |it| &it.way);
}
