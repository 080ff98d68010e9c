//! Every method through every frontend, on small heaps, where what the frontend and the attach cost shows most.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use tospace_testkit::bench::{alone, median, seconds, time, wall};
use tospace_testkit::*;

const RUNS: usize = 3;

struct Program {
    name: &'static str,
    command: Command,
    /// After this order it has 1,000 instances of the type, which has the field.
    order: &'static str,
    type_name: &'static str,
    field: &'static str,
}

fn programs() -> [Program; 3] {
    let program = |name, command, order, type_name, field| Program { name, command, order, type_name, field };
    [
        program("test VM", vms::semispace().command(&[]), "v = nodes(1000)", "Node", "next"),
        program("JVM", java(21, &["-Xmx64m"], "Shop"), "restock", "Shop$Order", "quantity"),
        program("OCaml", Command::new(ocaml::shop("5.3")), "make", "block tag 7 size 4", "[1]"),
    ]
}

enum Client {
    Protocol(Server),
    Dap(Server),
    Prompt(Subject),
}

impl Client {
    fn call(&mut self, method: &str, params: &Value) -> Value {
        match self {
            Self::Protocol(server) => server.call(method, params.clone()),
            Self::Prompt(repl) => {
                repl.send(&format!("call {method} '{params}'"));
                // A launched program shares the prompt's output.
                repl.skip_to("{").parse().unwrap()
            }
            Self::Dap(adapter) => {
                let request = json!({ "seq": 1, "type": "request", "command": method, "arguments": params });
                adapter.write_frame(&request.to_string());
                let mut response =
                    std::iter::repeat_with(|| adapter.frame()).find(|it| it["type"] == "response").unwrap();
                assert_eq!(response["success"], true, "{response}");
                response["body"].take()
            }
        }
    }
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
    let address = call("heap.find", json!({ "type": program.type_name }))["addresses"][0].take();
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
    if pid.is_some() {
        let watch = json!({ "handle": held["handles"][0], "field": program.field });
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
    if pid.is_some() {
        let args: Vec<_> = program.command.get_args().map(|arg| arg.to_str()).collect();
        call("target.launch", json!({ "program": program.command.get_program().to_str(), "args": args }));
        call("target.detach", json!({}));
    }
}

/// The whole command, from start to exit, for each method that has one.
fn commands(program: &Program, target: &str, folder: &Path) -> Times {
    let address = &run(["find", target, program.type_name, "-n", "1"]).ok().trim().to_owned();
    let [histogram, dump, baseline] =
        ["histogram", "dump", "baseline"].map(|name| folder.join(name).display().to_string());
    let lines: [(_, &[&str]); 19] = [
        ("heap.state", &["info", target]),
        ("heap.find", &["find", target, program.type_name]),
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
    let mut times: Times =
        lines.into_iter().map(|(method, line)| (method, vec![wall(RUNS, &mut tospace(line))])).collect();
    if target.parse::<u32>().is_ok() && program.name != "JVM" {
        let mut check = tospace(["check", "--"]);
        times.insert(
            "check.run",
            vec![wall(RUNS, check.arg(program.command.get_program()).args(program.command.get_args()))],
        );
    }
    times
}

/// One row for each method, on the target where it is slowest, slowest first. `tospace` is the whole command where
/// there is one, and else the line at the prompt.
pub fn methods() {
    let mut rows = Vec::new();
    for mut program in programs() {
        let (mut subject, folder) = (Subject::ready(&mut program.command), tempdir().unwrap());
        subject.ask(program.order);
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
            let [mut typed, protocol, dap] = clients.map(|mut client| {
                let mut times = Times::new();
                (0..RUNS).for_each(|_| converse(&mut client, &program, &target, folder.path(), &mut times));
                times
            });
            typed.extend(whole);
            for &method in typed.keys() {
                let middle = |times: &Times| {
                    let mut samples = times.get(method)?.clone();
                    Some(median(samples.len(), || samples.pop().unwrap()))
                };
                rows.push((method, format!("{}, {kind}", program.name), [&typed, &protocol, &dap].map(middle)));
            }
        }
    }
    let worst = |times: &[Option<f64>]| times.iter().flatten().copied().fold(0.0, f64::max);
    rows.sort_by(|one, other| worst(&other.2).total_cmp(&worst(&one.2)));
    for (index, (method, target, times)) in rows.iter().enumerate() {
        if rows[..index].iter().all(|row| row.0 != *method) {
            let [typed, protocol, dap] = times.map(|seconds| seconds.map_or("-".into(), time));
            let (_, best, least) = rows.iter().rfind(|row| row.0 == *method).unwrap();
            let least = time(worst(least));
            println!("| `{method}`: {target} | {typed} | protocol {protocol}, DAP {dap} | at best {least}: {best} | |");
        }
    }
}

/// What the frontends do beyond passing a result on.
pub fn own_work() {
    let shop = Subject::ready(java(21, &["-Xmx512m"], "Shop").arg("1000000"));
    let pid = shop.arg();
    alone("`tospace --version`", wall(21, &mut tospace(["--version"])));
    alone("`find`, 1M addresses as JSON", wall(RUNS, &mut tospace(["find", &pid, "Shop$Order", "--json"])));
    alone("`find`, 1M addresses as text", wall(RUNS, &mut tospace(["find", &pid, "Shop$Order"])));
    alone(
        "`show`, a table of 100,000 elements",
        wall(RUNS, &mut tospace(["show", &pid, "--root", "Shop.orders", "--count", "100000"])),
    );
    let folder = tempdir().unwrap();
    alone("`report`, 1M objects", wall(RUNS, tospace(["report", &pid]).arg(folder.path().join("report.html"))));

    let mut editor = Client::Dap(Server::spawn(&mut tospace(["dap"])));
    editor.call("attach", &json!({ "pid": shop.pid() }));
    editor.call("pause", &json!({}));
    let orders = editor.call("evaluate", &json!({ "expression": "Shop.orders" }))["variablesReference"].take();
    let page = json!({ "variablesReference": orders, "start": 500_000, "count": 100 });
    alone("DAP, a page of 100 objects", median(RUNS, || seconds(|| editor.call("variables", &page))));
}
