//! Every method through every frontend, on every runtime and kind of target.

mod programs;

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;

use tospace_testkit::bench::{median, seconds, wall};
use tospace_testkit::*;

use self::programs::{Program, Runtime, programs};
use crate::frontends::Client;

const FRONTENDS: [&str; 3] = ["command", "protocol", "DAP"];

/// Each can answer all that those before it can.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Source {
    File,
    Core,
    Live,
}

/// Seconds by method, for one target and one frontend.
type Times = BTreeMap<&'static str, Vec<f64>>;

/// Opens the target, calls each method that it can answer, and lets it go.
fn converse(
    client: &mut Client,
    program: &Program,
    (source, target): (Source, &str),
    folder: &Path,
    times: &mut Times,
) {
    let mut call = |method: &'static str, params: Value| {
        let mut result = Value::Null;
        times.entry(method).or_default().push(seconds(|| result = client.call(method, &params)));
        result
    };
    let pid = target.parse::<u32>().ok();
    let mut opened = match pid {
        Some(pid) => call("target.attach", json!({ "pid": pid })),
        None => call("target.openCore", json!({ "path": target })),
    };
    let capabilities = opened["capabilities"].take();
    let found = call("heap.find", json!({ "type": program.instances[0], "limit": 1000 }));
    // In Node the first may be a subclass's prototype, which lacks the field.
    let address = items(&found["addresses"]).last().unwrap().clone();
    let held = json!({ "handles": call("ref.make", json!({ "addresses": [address] }))["handles"].take() });
    call("heap.statusAt", json!({ "addresses": [address] }));
    call("heap.compare", json!({ "path": folder.join("histogram") }));
    for method in ["object.read", "heap.referrers", "heap.pathToRoot"] {
        call(method, json!({ "address": address }));
    }
    let plain =
        ["initialize", "session.stats", "heap.state", "heap.histogram", "heap.roots", "heap.retained", "heap.leaks"];
    let of_java = ["heap.loaders", "heap.waste"].into_iter().filter(|_| program.runtime == Runtime::Jvm);
    for method in plain.into_iter().chain(of_java) {
        call(method, json!({}));
    }
    if source >= Source::Core {
        let thread = call("target.threads", json!({}))["threads"][0]["id"].take();
        call("target.backtrace", json!({ "thread": thread }));
        call("memory.read", json!({ "address": address, "length": 64 }));
        call("heap.holders", json!({ "address": address }));
        for method in ["heap.verify", "native.snapshot", "native.owners", "native.baselines"] {
            call(method, json!({}));
        }
        for method in ["native.baseline", "native.diff", "native.drop"] {
            call(method, json!({ "name": "start" }));
        }
        call("heap.dump", json!({ "path": folder.join("dump") }));
        std::fs::remove_file(folder.join("dump")).unwrap();
    }
    if pid.is_some() {
        if capabilities["watchpoints"].as_u64() > Some(0) {
            let watch = json!({ "handle": held["handles"][0], "field": program.instances[1] });
            call("watch.add", watch.clone());
            call("watch.remove", watch);
            call("target.stopAt", json!({ "phases": ["reclaiming"] }));
        }
        call("target.pause", json!({}));
        call("target.resume", json!({}));
        call("native.track", json!({ "mode": "sampled" }));
        call("native.export", json!({ "path": folder.join("profile") }));
    }
    for method in ["ref.get", "ref.history", "ref.release"] {
        call(method, held.clone());
    }
    call("target.detach", json!({}));
    if let Some(command) = program.command.as_ref().filter(|_| pid.is_some()) {
        let args: Vec<_> = command.get_args().map(|arg| arg.to_str()).collect();
        call("target.launch", json!({ "program": command.get_program().to_str(), "args": args }));
        call("target.detach", json!({}));
    }
}

/// The whole command, from start to exit, for each method that has one.
fn commands(program: &Program, (source, target): (Source, &str), folder: &Path) -> Times {
    let address = &run(["find", target, program.instances[0], "-n", "1"]).ok().trim().to_owned();
    let [histogram, dump, baseline, page] =
        ["histogram", "dump", "baseline", "report.html"].map(|name| folder.join(name).display().to_string());
    let of_heaps: &[(_, &[&str])] = &[
        ("heap.state", &["info", target]),
        ("heap.find", &["find", target, program.instances[0], "-n", "1000"]),
        ("heap.statusAt", &["status", target, address]),
        ("object.read", &["show", target, address]),
        ("heap.histogram", &["histogram", target]),
        ("heap.compare", &["compare", target, &histogram]),
        ("heap.roots", &["roots", target]),
        ("heap.referrers", &["referrers", target, address]),
        ("heap.pathToRoot", &["why", target, address]),
        ("heap.retained", &["retained", target]),
        ("heap.leaks", &["leaks", target]),
        ("session.stats", &["stats", target]),
        ("report", &["report", target, &page]),
    ];
    let of_java: &[(_, &[&str])] = &[
        ("heap.loaders", &["loaders", target]),
        ("heap.waste", &["waste", target]),
        ("target.threads", &["threads", target]),
    ];
    let of_memory: &[(_, &[&str])] = &[
        ("memory.read", &["read", target, address]),
        ("heap.verify", &["verify", target]),
        ("heap.holders", &["holders", target, address]),
        ("heap.dump", &["dump", target, &dump]),
        ("target.backtrace", &["backtrace", target]),
        ("native.snapshot", &["native", "summary", target]),
        ("native.owners", &["native", "owners", target]),
        ("native.baseline", &["native", "baseline", target, &baseline]),
        ("native.diff", &["native", "diff", target, &baseline]),
    ];
    let lines = [(of_heaps, true), (of_java, program.runtime == Runtime::Jvm), (of_memory, source >= Source::Core)];
    let lines = lines.into_iter().filter(|&(_, applies)| applies).flat_map(|(lines, _)| lines);
    let once = |line: &[&str]| {
        // Replacing a file makes the file system flush.
        let _ = std::fs::remove_file(&dump);
        // Findings, such as suspects, give status 1.
        seconds(|| assert!(matches!(tospace(line).output().unwrap().status.code(), Some(0 | 1)), "{line:?}"))
    };
    let mut times: Times = lines.map(|&(method, line)| (method, vec![median(program.runs, || once(line))])).collect();
    let _ = std::fs::remove_file(&dump);
    if let Some(command) = program.command.as_ref().filter(|_| source == Source::Live) {
        let mut check = tospace(["check", "--"]);
        times.insert("check.run", vec![wall(program.runs, check.arg(command.get_program()).args(command.get_args()))]);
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
fn measure(program: Program) -> Vec<Sample> {
    let (pid, folder, mut samples) = (program.subject.arg(), tempdir().unwrap(), Vec::new());
    let [core, file, histogram] =
        ["core", "file", "histogram"].map(|name| folder.path().join(name).display().to_string());
    run(["dump", &pid, &core]).ok();
    run(["histogram", &core, "-o", &histogram]).ok();
    let has_file = program.file_format().map(|format| run(["dump", &pid, &file, "--format", format]).ok()).is_some();
    let targets = [(Source::Live, &*pid), (Source::Core, &*core)].into_iter();
    for target in targets.chain(has_file.then_some((Source::File, &*file))) {
        let whole = commands(&program, target, folder.path());
        let clients = [
            Client::Prompt(Subject::spawn(&mut tospace(["repl"]))),
            Client::Protocol(Server::spawn(tospace(["serve"]).stderr(Stdio::null()))),
            Client::Dap(Server::spawn(&mut tospace(["dap"]))),
        ];
        let mut times = clients.map(|mut client| {
            let mut times = Times::new();
            (0..program.runs).for_each(|_| converse(&mut client, &program, target, folder.path(), &mut times));
            times
        });
        times[0].extend(whole);
        for (frontend, times) in FRONTENDS.into_iter().zip(times) {
            samples.extend(times.into_iter().map(|(method, mut all)| Sample {
                method,
                program: program.name.clone(),
                way: format!("{frontend}, {:?}", target.0),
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
    let samples = Vec::from_iter(programs().flat_map(measure));
    table(&samples, |it| it.method, |it| &it.program);
    table(&samples, |it| it.method, |it| &it.way);
}
