//! An HPROF file of about 1 GB, beside hprof-slurp and hprof-analyzer.

use std::process::{Command, Stdio};
use std::time::Duration;

use tospace_testkit::bench::{at_most, beside, wall};
use tospace_testkit::*;

use crate::analysis::{JDK, shapes};

/// The most anonymous memory that a run is seen to have. Pages of a mapped file belong to the kernel's cache.
fn own_memory(command: &mut Command) -> f64 {
    let (mut child, mut peak) = (command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap(), 0.0f64);
    while child.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", child.id())).unwrap_or_default();
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse::<f64>().ok());
        peak = peak.max(kib.unwrap_or(0.0) / 1024.0);
        std::thread::sleep(Duration::from_millis(5));
    }
    peak
}

pub fn hprof() {
    let (subject, folder) = (shapes("G1", "mixed", 20_000_000, &[]), tempdir().unwrap());
    let path = folder.path().join("heap.hprof");
    output_of(jdk_tool(JDK, "jcmd").args([&subject.arg(), "GC.heap_dump"]).arg(&path));
    drop(subject);
    let file = format!("a {:.1} GB HPROF file", path.metadata().unwrap().len() as f64 / 1e9);
    let ours = |command: &str| tospace([command.as_ref(), path.as_os_str()]);
    let rival = |name| Command::new(tools().join("optimised/bin").join(name));

    let slurping = wall(3, rival("hprof-slurp").arg(&path));
    beside(&format!("Histogram of {file}"), wall(3, &mut ours("histogram")), "hprof-slurp", slurping, 2.0);
    let mut analyzer = rival("hprof-analyzer");
    analyzer.arg(&path).arg(folder.path().join("report.md"));
    beside(&format!("`leaks` on {file}"), wall(3, &mut ours("leaks")), "hprof-analyzer", wall(1, &mut analyzer), 10.0);
    let [used, limit] = [&mut ours("leaks"), &mut analyzer].map(own_memory);
    at_most(&format!("`leaks` on {file}: anonymous memory, against hprof-analyzer's"), used, limit, "MiB");
}
