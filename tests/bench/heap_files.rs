//! An HPROF file of about 1 GB, beside hprof-slurp and hprof-analyzer.

use std::process::Command;

use tospace_testkit::bench::{at_most, beside, peak_anonymous, wall};
use tospace_testkit::*;

use crate::analysis::{JDK, MB, shapes};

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
    let [used, limit] = [&mut ours("leaks"), &mut analyzer].map(|command| peak_anonymous(command) / MB);
    at_most(&format!("`leaks` on {file}: anonymous memory, against hprof-analyzer's"), used, limit, "MB");
}
