//! A JVM's own heap dump.

use fastrand::Rng;
use tospace_graph::{Analysis, Capture};
use tospace_heap::{HeapView, StartTable, histogram, instances, read_object, roots};
use tospace_job::Job;
use tospace_protocol::{Error, ThreadDetail};
use tospace_testkit::{Subject, built, java, jdk_tool, output_of};

use crate::{Harness, Outcome, Scratch, mutate};

pub struct Hprof(Scratch);

impl Hprof {
    pub fn new() -> Self {
        Self(Scratch::new())
    }
}

/// Gives whether the file was found whole. A question that fails does not keep the others from being asked.
fn interrogate(view: &dyn HeapView, job: &Job) -> Result<bool, Error> {
    let starts = StartTable::default();
    let _ = (roots(view, &starts, job), view.threads(ThreadDetail::Objects, job));
    for object in instances(view, |_| true, usize::MAX, job)?.0.iter().step_by(500) {
        let _ = read_object(view, &starts, object.address, 0, 20, job);
    }
    let graph = Capture::of(view, job)?.finish()?;
    let analysis = Analysis::new(&graph, view, job);
    let _ = (analysis.leaks(), analysis.loaders(), analysis.waste());
    Ok(histogram(view, job)?.completeness.is_complete())
}

impl Harness for Hprof {
    fn seeds(&self) -> Vec<Vec<u8>> {
        let mut command = java(21, &["-Xmx16m", "-Xshare:off", "-XX:+UseSerialGC"], "Shop");
        let folder = built(&[], ("hprof", format!("{command:?}")), |folder| {
            let subject = Subject::ready(&mut command);
            output_of(jdk_tool(21, "jcmd").args([&subject.arg(), "GC.heap_dump"]).arg(folder.join("heap")));
        });
        vec![std::fs::read(folder.join("heap")).unwrap()]
    }

    /// Most of a small dump is names, and the heap comes last.
    fn damage(&self, input: &[u8], random: &mut Rng) -> Vec<u8> {
        let mut bytes = input.to_vec();
        let places =
            (0..random.usize(1..50)).map(|_| input.len() - 1 - (random.usize(..input.len()) >> random.u8(..3)));
        for place in Vec::from_iter(places) {
            let word = mutate::odd_word(random).to_be_bytes();
            bytes[place..].iter_mut().zip(&word[8 - (1 << random.u8(..4))..]).for_each(|(byte, new)| *byte = *new);
        }
        bytes.truncate(if random.u8(..8) == 0 { random.usize(..input.len()) } else { input.len() });
        bytes
    }

    fn run(&self, input: &[u8]) -> Outcome {
        let job = Job::default();
        match tospace_runtimes::open_file(&self.0.holding(input), &job) {
            Ok(Some(file)) => Outcome::of(interrogate(&*file.view, &job)),
            _ => Outcome::Refused,
        }
    }
}
