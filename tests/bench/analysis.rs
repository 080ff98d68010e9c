//! Histograms, verification and status, on heaps of `Shapes.java`.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use tospace_testkit::bench::{at_most, beside, median, peak_memory, seconds, wall};
use tospace_testkit::*;

pub const JDK: u32 = 25;
pub const MB: f64 = (1 << 20) as f64;
const RUNS: usize = 5;

pub fn shapes(collector: &str, shape: &str, objects: usize, flags: &[&str]) -> Subject {
    Subject::ready(&mut shapes_command(collector, shape, objects, flags))
}

pub fn shapes_command(collector: &str, shape: &str, objects: usize, flags: &[&str]) -> Command {
    let each = if objects > 20_000_000 { 56 } else { 72 };
    let size = if shape == "javac" { 512 } else { 64 + objects * each / (1 << 20) };
    let own = [format!("-XX:+Use{collector}GC"), format!("-Xms{size}m"), format!("-Xmx{size}m")];
    let flags: Vec<_> = own.iter().map(String::as_str).chain(flags.iter().copied()).collect();
    let mut command = java(JDK, &flags, "Shapes");
    command.args([shape, &objects.to_string()]);
    command
}

/// The compiler's heap has the size that it has.
pub fn label(shape: &str, objects: usize) -> String {
    if shape == "javac" { shape.into() } else { format!("{} {shape}", count(objects)) }
}

pub fn count(objects: usize) -> String {
    if objects < 1_000_000 { format!("{}k", objects / 1000) } else { format!("{}M", objects / 1_000_000) }
}

pub fn ask_seconds(subject: &mut Subject, question: &str) -> f64 {
    subject.ask(question).parse::<f64>().unwrap() / 1e9
}

/// The median wall time of a command, and the median of the pauses that the subject sees.
pub fn wall_and_pause(subject: &mut Subject, command: &mut Command) -> (f64, f64) {
    let mut walls = Vec::new();
    let pause = median(RUNS, || {
        subject.ask("pause");
        walls.push(seconds(|| output_of(command)));
        ask_seconds(subject, "pause")
    });
    (median(RUNS, || walls.pop().unwrap()), pause)
}

fn histogram_rows(collector: &str, shape: &str, objects: usize) -> Subject {
    let mut subject = shapes(collector, shape, objects, &[]);
    let pid = subject.arg();
    let ours = wall_and_pause(&mut subject, &mut tospace(["histogram", &pid]));
    let theirs = wall_and_pause(&mut subject, jdk_tool(JDK, "jcmd").args([&pid, "GC.class_histogram", "-all"]));
    let (work, goal) =
        (format!("Histogram, {collector}, {}", label(shape, objects)), if collector == "G1" { 2.0 } else { 1.0 });
    beside(&format!("{work}: wall"), ours.0, "jcmd", theirs.0, goal);
    beside(&format!("{work}: pause"), ours.1, "jcmd", theirs.1, goal);
    subject
}

fn histogram_memory(subject: &Subject, what: &str) {
    at_most(
        &format!("Histogram, {what}: memory"),
        peak_memory(&tospace(["histogram", &subject.arg()])) / MB,
        64.0,
        "MB",
    );
}

pub fn histogram() {
    for collector in ["G1", "Serial", "Parallel"] {
        histogram_rows(collector, "mixed", 20_000);
        histogram_memory(&histogram_rows(collector, "mixed", 20_000_000), &format!("{collector}, 20M mixed"));
    }
    for collector in ["Z", "Shenandoah"] {
        let mut subject = shapes(collector, "mixed", 20_000_000, &["-Xmx3g"]);
        subject.ask("full");
        let pid = subject.arg();
        let theirs = wall(RUNS, jdk_tool(JDK, "jcmd").args([&pid, "GC.class_histogram", "-all"]));
        let ours = wall(RUNS, &mut tospace(["histogram", &pid]));
        beside(&format!("Histogram, {collector}, 20M mixed: wall"), ours, "jcmd", theirs, 2.0);
    }
    for shape in ["list", "wide", "tangle"] {
        histogram_rows("G1", shape, 20_000_000);
    }
    for shape in ["mixed", "threads", "javac"] {
        histogram_rows("G1", shape, 2_000_000);
    }
    histogram_memory(&histogram_rows("G1", "classes", 2_000_000), "50,000 classes");
}

/// A heap that is walked stands beside G1's, and one that is traced beside ZGC's.
pub fn described_histogram() {
    const OBJECTS: usize = 20_000_000;
    let each_object = |subject: Subject| {
        let mut command = tospace(["histogram", "--json", &subject.arg()]);
        let histogram = Run::of(&mut command).json();
        wall(RUNS, &mut command)
            / items(&histogram["types"]).iter().map(|row| row["count"].as_f64().unwrap()).sum::<f64>()
    };
    let [walked, traced] = ["G1", "Z"].map(|collector| each_object(shapes(collector, "mixed", OBJECTS, &["-Xmx3g"])));
    let (nodes, lists) = (format!("v = nodes({OBJECTS})"), format!("lists {OBJECTS}"));
    let mut lisp = vms::lisp().command(&[&lists]);
    lisp.env("HEAP_MB", "512");
    for (vm, mut command, collector, theirs) in [
        ("semispace", vms::semispace().command(&["--heap", "1024M", &nodes]), "G1", walked),
        ("headerless", lisp, "ZGC", traced),
    ] {
        let work = format!("Histogram, the {vm} VM, 20M: each object");
        beside(&work, each_object(Subject::ready(&mut command)), &format!("a JVM with {collector}"), theirs, 0.5);
    }
}

pub fn core_histogram() {
    let (subject, folder) = (shapes("G1", "mixed", 1_000_000, &[]), tempdir().unwrap());
    let core = subject.gcore(folder.path());
    drop(subject);
    let mut ours = tospace(["histogram".as_ref(), core.as_os_str()]);
    let mut theirs = jdk_tool(JDK, "jhsdb");
    theirs.args(["jmap", "--histo", "--exe"]).arg(jdk_tool(JDK, "java").get_program()).arg("--core").arg(&core);
    beside("Histogram of a core, 1M mixed", wall(RUNS, &mut ours), "jhsdb jmap --histo", wall(1, &mut theirs), 200.0);
}

pub fn verify() {
    for (collector, shape) in [("G1", "mixed"), ("Serial", "mixed"), ("G1", "tangle"), ("G1", "list"), ("G1", "wide")] {
        verify_rows(collector, shape, 20_000_000);
    }
    for shape in ["classes", "threads", "javac"] {
        verify_rows("G1", shape, 2_000_000);
    }
}

fn verify_rows(collector: &str, shape: &str, objects: usize) {
    let folder = tempdir().unwrap();
    let log = folder.path().join("verify.log");
    let logging = format!("-Xlog:gc+verify:file={}", log.display());
    let flags = ["-XX:+UnlockDiagnosticVMOptions", "-XX:+VerifyBeforeGC", "-XX:VerifyGCType=full", &logging];
    let mut subject = shapes(collector, shape, objects, &flags);
    // Both verify the heap as a full collection leaves it. The JVM logs how long it took.
    subject.ask("full");
    let theirs = median(if objects > 20_000_000 { 1 } else { 3 }, || {
        subject.ask("full");
        let log = std::fs::read_to_string(&log).unwrap();
        let last = log.lines().rfind(|line| line.contains("Verifying Before GC") && line.ends_with("ms")).unwrap();
        last.rsplit(' ').next().unwrap().trim_end_matches("ms").parse::<f64>().unwrap() / 1e3
    });
    let work = format!("Verify, {collector}, {}", label(shape, objects));
    beside(&work, wall(RUNS, &mut tospace(["verify", &subject.arg()])), "-XX:+VerifyBeforeGC", theirs, 2.0);
    if shape == "mixed" || shape == "tangle" {
        verify_memory(&subject, &work);
    }
}

fn verify_memory(subject: &Subject, work: &str) {
    let histogram = run(["histogram", "--json", &subject.arg()]).json();
    let heap: f64 = items(&histogram["types"]).iter().map(|row| row["bytes"].as_f64().unwrap()).sum();
    let memory = peak_memory(&tospace(["verify", &subject.arg()]));
    at_most(&format!("{work}: memory"), memory / MB, 0.05 * heap / MB + 64.0, "MB");
}

/// Addresses spread evenly over the used part of the heap, in an order that helps no cache.
fn spread(subject: &Subject, count: u64) -> Vec<String> {
    let state = Server::attached(subject.pid()).call("heap.state", json!({}));
    let used: Vec<_> = items(&state["spaces"]).iter().map(|it| address(&it["start"])..address(&it["top"])).collect();
    let total: u64 = used.iter().map(|range| range.end - range.start).sum();
    let place = |index: u64| {
        let mut offset = (index.wrapping_mul(0x9e37_79b9_7f4a_7c15) % total) & !7;
        used.iter().find_map(|range| match offset.checked_sub(range.end - range.start) {
            Some(rest) => (offset = rest, None).1,
            None => Some(hex(range.start + offset)),
        })
    };
    (1..=count).filter_map(place).collect()
}

/// A client that leaves answers as bytes, so that the times are the server's.
struct Bare(std::process::Child, BufReader<std::process::ChildStdout>);

impl Bare {
    fn paused(subject: &Subject) -> Self {
        let mut server = tospace(["serve"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(server.stdout.take().unwrap());
        let mut this = Self(server, output);
        this.time("target.attach", json!({ "pid": subject.pid() }));
        this.time("target.pause", json!({}));
        this
    }

    fn time(&mut self, method: &str, params: Value) -> f64 {
        let body = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }).to_string();
        let frame = format!("Content-Length: {}\r\n\r\n{body}", body.len());
        seconds(|| {
            self.0.stdin.as_mut().unwrap().write_all(frame.as_bytes()).unwrap();
            loop {
                let mut header = String::new();
                (0..2).for_each(|_| assert!(self.1.read_line(&mut header).unwrap() > 0));
                let mut answer = vec![0; header.trim().rsplit(' ').next().unwrap().parse().unwrap()];
                self.1.read_exact(&mut answer).unwrap();
                let start = String::from_utf8_lossy(&answer[..answer.len().min(60)]);
                assert!(!start.contains("\"error\""), "{}", String::from_utf8_lossy(&answer));
                if start.contains("\"result\"") {
                    break;
                }
            }
        })
    }

    fn each_status(&mut self, addresses: &[String]) -> f64 {
        let mut addresses = addresses.iter();
        median(addresses.len(), || self.time("heap.statusAt", json!({ "addresses": [addresses.next()] })))
    }
}

impl Drop for Bare {
    fn drop(&mut self) {
        self.0.stdin = None;
        self.0.wait().unwrap();
    }
}

pub fn status() {
    for (collector, shape) in [("G1", "mixed"), ("Serial", "mixed"), ("G1", "threads"), ("G1", "javac")] {
        status_rows(&shapes(collector, shape, 2_000_000, &[]), &format!("{collector}, {}", label(shape, 2_000_000)));
    }
}

fn status_rows(subject: &Subject, heap: &str) {
    let (pid, addresses) = (subject.arg(), spread(subject, 100_000));
    let clhsdb = || Subject::spawn(jdk_tool(JDK, "jhsdb").args(["clhsdb", "--pid", &pid]));
    let whatis = |clhsdb: &mut Subject, address: &str| {
        clhsdb.send(&format!("whatis {address}"));
        clhsdb.skip_to("hsdb> Address");
    };
    let once = || {
        let mut clhsdb = clhsdb();
        whatis(&mut clhsdb, &addresses[0]);
        clhsdb.send("quit");
        clhsdb.finish()
    };
    let ours = wall(RUNS, &mut tospace(["status", &pid, &addresses[0]]));
    beside(&format!("`tospace status`, {heap}"), ours, "jhsdb clhsdb", median(RUNS, || seconds(once)), 10.0);

    let (mut running, mut asked) = (clhsdb(), addresses.iter());
    let theirs = median(301, || seconds(|| whatis(&mut running, asked.next().unwrap())));
    running.send("quit");
    running.finish();
    let ours = median(3, || Bare::paused(subject).each_status(&addresses[..301]));
    beside(&format!("One `heap.statusAt` while paused, {heap}"), ours, "whatis", theirs, 10.0);
    let all = median(RUNS, || Bare::paused(subject).time("heap.statusAt", json!({ "addresses": addresses })));
    beside(&format!("Each of 100,000 addresses, {heap}"), all / 1e5, "whatis", theirs, 500.0);
}

pub fn backtraces() {
    let vm = vms::semispace().start(&[]);
    let one = wall(21, &mut tospace(["backtrace", &vm.arg(), &vm.arg()]));
    at_most("One backtrace of a small VM, with libc's debug file", one * 1e3, 15.0, "ms");
    for (shape, threads) in [("mixed", "a JVM's own threads"), ("threads", "1,000 threads")] {
        let subject = shapes("G1", shape, 20_000, &[]);
        let ours = wall(RUNS, &mut tospace(["backtrace", &subject.arg()]));
        let theirs = wall(1, jdk_tool(JDK, "jhsdb").args(["jstack", "--mixed", "--pid", &subject.arg()]));
        beside(&format!("Java and native frames of {threads}"), ours, "jhsdb jstack --mixed", theirs, 2.0);
    }
}

/// It needs 12 GB of free memory.
pub fn huge() {
    for collector in ["G1", "Serial"] {
        let subject = histogram_rows(collector, "mixed", 200_000_000);
        histogram_memory(&subject, &format!("{collector}, 200M mixed"));
        status_rows(&subject, &format!("{collector}, 200M mixed"));
        drop(subject);
        verify_rows(collector, "mixed", 200_000_000);
    }
}
