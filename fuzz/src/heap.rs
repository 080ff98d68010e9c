//! Every question about a runtime and its heap.

use std::sync::Arc;

use tospace_graph::{Analysis, Capture};
use tospace_heap::*;
use tospace_job::Job;
use tospace_native::Accounts;
use tospace_protocol::{DumpFormat, Error, ErrorKind};
use tospace_runtime::Runtime;
use tospace_runtimes::detect;
use tospace_symbols::{Modules, unwind};
use tospace_target::{Address, Snapshot, Thread};

use crate::overlay::Questions;
use crate::{Outcome, Scratch};

fn threads(modules: &Modules) -> &[Thread] {
    modules.target().as_core().unwrap().threads()
}

fn still(runtime: &dyn Runtime, modules: &Modules) -> Result<(Tracker, Arc<dyn HeapView>), HeapError> {
    let mut tracker = Tracker::new(runtime.scheme()?);
    tracker.observe_pause(threads(modules))?;
    let view = tracker.view(&Snapshot::new(modules.target().clone(), threads(modules).to_vec()))?;
    Ok((tracker, view))
}

/// Objects of some of the types in a sound heap.
pub fn samples(modules: &Arc<Modules>) -> Vec<Address> {
    let (_, view) = still(&*detect(modules, None).unwrap().unwrap(), modules).unwrap();
    let types = histogram(&*view, &Job::default()).unwrap().types;
    let chosen = types.iter().take(10).chain(types.iter().skip(10).step_by(types.len() / 10 + 1));
    let types = view.types();
    let first = |name: &str| instances(&*view, |type_id| *types.name(type_id) == *name, 2, &Job::default()).unwrap().0;
    chosen.flat_map(|row| first(&row.type_name)).map(|object| object.address).collect()
}

/// The runtime is recognised anew each time, as it keeps what it has read of its tables.
pub fn questions(modules: Arc<Modules>) -> Questions {
    questions_of(modules, None)
}

/// A description is compiled once: that is slow, and does not depend on the heap.
pub fn described_questions(modules: Arc<Modules>) -> Questions {
    questions_of(modules.clone(), detect(&modules, None).unwrap())
}

fn questions_of(modules: Arc<Modules>, known: Option<Arc<dyn Runtime>>) -> Questions {
    let (samples, export) = (samples(&modules), Scratch::new());
    Box::new(move |turn| {
        let ask = || {
            let runtime = if known.is_some() { known.clone() } else { detect(&modules, None)? };
            let runtime = runtime.ok_or(Error::new(ErrorKind::NoRuntime, "none"))?;
            let frames = runtime.frames(&modules);
            for thread in threads(&modules).iter().take(3).filter(|_| turn == 0) {
                unwind(&modules, thread, frames.as_deref()).describe(&modules, frames.as_deref())();
            }
            let _ = runtime
                .native()
                .filter(|_| turn == 0)
                .map(|facts| Accounts::new(modules.clone()).snapshot(Some(facts), None, &Job::default()));
            Ok::<_, Error>(interrogate(&*runtime, &modules, &samples, &export, turn)?)
        };
        Outcome::of(ask())
    })
}

/// Gives whether the heap was found sound. A question that fails does not keep the others from being asked.
pub fn interrogate(
    runtime: &dyn Runtime,
    modules: &Modules,
    at: &[Address],
    export: &Scratch,
    turn: usize,
) -> Result<bool, HeapError> {
    let ((mut tracker, view), marks, job) = (still(runtime, modules)?, &StartTable::default(), &Job::default());
    let view = &*view;
    let inside: Vec<_> = at.iter().map(|&object| object + 8).collect();
    let _ = (view.descriptors(), status_at(view, marks, &**modules.target(), &inside, job));
    for located in marks.locate(view, at, job).unwrap_or_default() {
        if let Located::Object { object, role } = located {
            let _ = read_object(view, marks, object.address, 0, 20, job);
            let _ = tracker.hold(Owner::fresh(), &[Candidate { object, role, forwarded_to: None }]);
        }
    }
    let _ = tracker.traps(true);
    match turn {
        0 => {
            let _ = (
                roots(view, marks, job),
                holders(view, marks, &Needle::new(at[0], None, view.shape().pointers), &[], job),
            );
            Ok(histogram(view, job)?.completeness.is_complete())
        }
        1 => {
            let graph = Capture::of(view, job)?.finish()?;
            let analysis = Analysis::new(&graph, view, job);
            let _ =
                (analysis.largest(5, 5), analysis.merged_paths(&at[..1]), analysis.referrers(at[0]), analysis.leaks());
            Ok(graph.completeness().is_complete())
        }
        _ => {
            export.holding(&[]);
            match (turn == 2).then(|| view.export(DumpFormat::Hprof, &export.0, false, job)).flatten() {
                Some(exported) => Ok(exported.is_ok_and(|it| it.is_complete())),
                None => verify(view, job)
                    .map(|verified| verified.findings.is_empty() && verified.completeness.is_complete()),
            }
        }
    }
}
