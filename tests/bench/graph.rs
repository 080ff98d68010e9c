//! Retained sizes, leaks and HPROF, beside a heap dump and hprof-analyzer, and beside jhsdb.

use std::path::Path;
use std::process::Command;

use tospace_testkit::bench::{alone, at_most, beside, median, peak_memory, seconds, time, wall};
use tospace_testkit::*;

use crate::analysis::{JDK, ask_seconds, label, shapes, wall_and_pause};

fn dump(target: &str, path: &Path, format: &str) -> Command {
    let mut command = tospace(["dump", target, "--format", format]);
    command.arg(path);
    command
}

pub fn retained() {
    let heaps = ["mixed", "list", "tangle"].map(|shape| [(shape, 2_000_000), (shape, 20_000_000)]);
    for (shape, objects) in heaps.into_iter().flatten().chain([("threads", 2_000_000), ("javac", 2_000_000)]) {
        let (mut subject, folder) = (shapes("G1", shape, objects, &[]), tempdir().unwrap());
        let (pid, work) = (subject.arg(), format!("Retained sizes, {}", label(shape, objects)));
        let [hprof, report, core] = ["heap.hprof", "report.md", "core"].map(|name| folder.path().join(name));
        subject.ask("full");
        let ours = wall_and_pause(&mut subject, &mut tospace(["retained", &pid]));

        subject.ask("pause");
        let dumping = wall(1, jdk_tool(JDK, "jcmd").args([&pid, "GC.heap_dump", "-all"]).arg(&hprof));
        let pause = ask_seconds(&mut subject, "pause");
        let analysing = wall(1, Command::new(tools().join("optimised/bin/hprof-analyzer")).arg(&hprof).arg(report));
        beside(&format!("{work}: wall"), ours.0, "jcmd, hprof-analyzer", dumping + analysing, 30.0);
        beside(&format!("{work}: pause"), ours.1, "jcmd", pause, 2.0);

        if objects > 2_000_000 {
            let (leaks, heap) = (wall_and_pause(&mut subject, &mut tospace(["leaks", &pid])).0, label(shape, objects));
            beside(&format!("`leaks`, {heap}: wall"), leaks, "jcmd, hprof-analyzer", dumping + analysing, 15.0);
            at_most(&format!("`leaks`, {heap}"), leaks / ours.0, 1.3, "times `retained`");
            output_of(&mut dump(&pid, &core, "core"));
            let memory = peak_memory(&tospace(["retained".as_ref(), core.as_os_str()]));
            at_most(&format!("{work}, of a core: memory"), memory / objects as f64, 50.0, "bytes an object");
        }
        if (shape, objects) == ("mixed", 20_000_000) {
            later_questions(&subject);
            alone("HPROF of a process, 20M mixed", wall(1, &mut dump(&pid, &hprof, "hprof")));
            let parquet = median(3, || wall(1, &mut dump(&pid, &tempdir().unwrap().path().join("tables"), "parquet")));
            at_most(&format!("Parquet, 20M mixed ({})", time(parquet)), parquet / ours.0, 2.0, "times `retained`");
        }
    }
}

fn later_questions(subject: &Subject) {
    let mut server = Server::attached(subject.pid());
    server.call("target.pause", json!({}));
    server.call("heap.retained", json!({}));
    let mut accounts = server.call("heap.find", json!({ "type": "Shapes$Account", "limit": 1000 }))["addresses"].take();
    let address = accounts[999].take();
    for (method, params) in [
        ("heap.pathToRoot", json!({ "address": address })),
        ("heap.referrers", json!({ "address": address })),
        ("heap.retained", json!({ "addresses": [address] })),
    ] {
        alone(&format!("`{method}` on that index"), median(5, || seconds(|| server.call(method, params.clone()))));
    }
}

pub fn hprof() {
    let (subject, folder) = (shapes("G1", "mixed", 2_000_000, &[]), tempdir().unwrap());
    output_of(Command::new("gcore").arg("-o").arg(folder.path().join("core")).arg(subject.arg()));
    let [core, hprof] = [format!("core.{}", subject.pid()), "heap.hprof".into()].map(|name| folder.path().join(name));
    drop(subject);
    let mut theirs = jdk_tool(JDK, "jhsdb");
    theirs.args(["jmap", "--binaryheap", "--dumpfile"]).arg(folder.path().join("theirs.hprof"));
    theirs.arg("--exe").arg(jdk_tool(JDK, "java").get_program()).arg("--core").arg(&core);
    let ours = median(3, || {
        // Each writes a new file: replacing one makes the file system flush.
        let time = wall(1, &mut dump(core.to_str().unwrap(), &hprof, "hprof"));
        std::fs::remove_file(&hprof).unwrap();
        time
    });
    beside("HPROF of a core, 2M mixed", ours, "jhsdb jmap --binaryheap", wall(1, &mut theirs), 100.0);
}
