//! `native owners` beside `retained`, and what the monitor costs a JVM at work.

use std::time::Instant;

use tospace_testkit::bench::{at_most, beside, time, wall};
use tospace_testkit::*;

use crate::analysis::{JDK, ask_seconds, shapes};
use crate::pauses::{batches, set_pace};

pub fn owners() {
    let mut buffers = Subject::ready(&mut java(JDK, &["-Xmx2g"], "Natives"));
    buffers.ask("pages 200000 1000");
    for (heap, subject) in [("20M mixed", shapes("G1", "mixed", 20_000_000, &[])), ("200,000 direct buffers", buffers)]
    {
        let ours = wall(3, &mut tospace(["native", "owners", &subject.arg()]));
        let retained = wall(3, &mut tospace(["retained", &subject.arg()]));
        at_most(&format!("`native owners`, {heap} ({})", time(ours)), ours / retained, 1.5, "times `retained`");
    }
}

/// A run of the default pace would drown in the JVM's own drift. So the work that is lost is measured around each kind of
/// sample, and divided by the time from one to the next. The monitor leaves at least 200 times a sample's own time.
pub fn cost() {
    let mut subject = shapes("G1", "mixed", 20_000_000, &[]);
    subject.ask("full");
    let mut server = Server::attached(subject.pid());
    for pace in ["paced", "flat"] {
        let rate = set_pace(&mut subject, pace);
        subject.ask("pause");
        output_of(jdk_tool(JDK, "jcmd").args([&subject.arg(), "GC.class_histogram", "-all"]));
        let theirs = ask_seconds(&mut subject, "pause");
        // The work lost, the time taken and the longest pause.
        let mut measure = |work: &mut dyn FnMut()| {
            subject.ask("pause");
            let (before, start) = (batches(&mut subject), Instant::now());
            work();
            let (done, wall) = (batches(&mut subject) - before, start.elapsed().as_secs_f64());
            [(wall - done / rate).max(0.0), wall, ask_seconds(&mut subject, "pause")]
        };
        let mut live = || {
            server.call("monitor.start", json!({}));
            assert!(server.notification("monitor.sample")["live"].is_object());
            server.call("monitor.stop", json!({}));
        };
        let lives = [(); 3].map(|()| measure(&mut live));
        let [lost, wall] = [0, 1].map(|index| lives.iter().map(|it| it[index]).sum::<f64>() / 3.0);
        let [small_lost, small_wall, _] =
            measure(&mut || (0..20).for_each(|_| drop(server.call("native.snapshot", json!({})))));
        let share = lost / (200.0 * wall) + small_lost / (200.0 * small_wall).max(20.0 * 10.0);
        let work = format!("Monitor, G1, 20M, {pace}");
        let live = format!("a live heap takes {}, and loses {} of work", time(wall), time(lost));
        at_most(&format!("{work} ({live}): throughput lost"), 1000.0 * share, 5.0, "‰");
        beside(
            &format!("{work}: longest pause"),
            lives.iter().map(|it| it[2]).fold(0.0, f64::max),
            "jcmd",
            theirs,
            10.0,
        );
    }
}
