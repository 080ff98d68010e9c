//! `heap.compare`: growth since a saved histogram, a core or a heap file.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use tospace_files::read_stored;
use tospace_graph::{Analysis, Capture};
use tospace_heap::{HISTOGRAM_FORMAT, HeapView, Tracker};
use tospace_job::Job;
use tospace_protocol::*;
use tospace_symbols::Modules;
use tospace_target::{Core, CoreError, Flaw, Snapshot};

use super::graph::graph;
use crate::capture::Work;
use crate::request::Request;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const COUNTS_GARBAGE: &str =
    "both sides include garbage, as the earlier histogram does: one from `histogram -o` has only what is reachable";

pub fn compare(request: &Request, params: CompareParams) -> Result<At<Histogram>, Error> {
    let path = &params.path;
    // The earlier one comes first, so that a bad file costs the target no pause.
    let description = request.attachment()?.description.clone();
    let earlier = if may_be_core(path) {
        of_heap(&params, description.as_deref(), &request.job)?
    } else {
        parse(&read_stored(path, "histogram", limits::HISTOGRAM_BYTES)?).map_err(|why| bad_file(path, &why))?
    };
    let work = if earlier.reachable.is_some() { Work::Graph } else { Work::Cells };
    request.with_capture(None, work, |pause| {
        let (view, job) = (&*pause.view, &*request.job);
        let mut now = match &earlier.reachable {
            Some(owners) => {
                Analysis::new(&*graph(request, pause)?, view, job).histogram(Grouping::Type, Some(owners.minimum))?
            }
            None => tospace_heap::histogram(view, job)?,
        };
        now.notes.extend((now.reachable.is_none() && !params.garbage).then(|| COUNTS_GARBAGE.into()));
        Ok(tospace_heap::growth(earlier, now, view.libraries().as_deref()))
    })
}

/// A pipe is never a core, and would lose the bytes that are looked at here.
fn may_be_core(path: &Path) -> bool {
    let mut start = Vec::new();
    let is_read = path.is_file() && File::open(path).and_then(|file| file.take(4096).read_to_end(&mut start)).is_ok();
    let text = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&start).trim_ascii_start();
    is_read && text.first().is_some_and(|&first| first != b'{')
}

fn bad_file(path: &Path, why: &str) -> Error {
    let remedy = "give a core, a heap file, or what `tospace histogram -o` saved";
    Error::new(ErrorKind::BadFile, format!("cannot compare with {}, as {why}: {remedy}", path.display()))
}

fn parse(text: &str) -> Result<Histogram, String> {
    #[derive(serde::Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Stamp {
        format_version: Option<u64>,
    }
    let stamp: Stamp = serde_json::from_str(text).map_err(|cause| format!("it is not whole JSON ({cause})"))?;
    if let Some(version) = stamp.format_version.filter(|&version| !(1..=HISTOGRAM_FORMAT.into()).contains(&version)) {
        return Err(format!("its format version is {version} and this tospace reads 1 to {HISTOGRAM_FORMAT}"));
    }
    match serde_json::from_str::<Histogram>(text) {
        Ok(histogram) if histogram.growth == Some(true) => Err("it is itself a comparison".into()),
        Ok(Histogram { by: Some(by), .. }) => Err(format!("it is by {by}, not by type")),
        Ok(histogram) => Ok(histogram),
        Err(cause) => Err(format!("it is no histogram ({cause})")),
    }
}

/// The histogram of a core or a heap file.
fn of_heap(params: &CompareParams, description: Option<&Path>, job: &Job) -> Result<Histogram, Error> {
    let view = match tospace_runtimes::open_file(&params.path, job)? {
        Some(file) => file.view,
        None => view_of_core(params, description)?,
    };
    if params.garbage {
        return Ok(tospace_heap::histogram(&*view, job)?);
    }
    let graph = Capture::of(&*view, job)?.finish()?;
    Ok(Analysis::new(&graph, &*view, job).histogram(Grouping::Type, None)?)
}

fn view_of_core(params: &CompareParams, description: Option<&Path>) -> Result<Arc<dyn HeapView>, Error> {
    let CompareParams { path, executable, sysroot, .. } = params;
    let core = Core::open(path, executable.as_deref(), sysroot.as_deref()).map_err(|error| match error {
        CoreError::Flawed { flaw: Flaw::NotElf, .. } => bad_file(path, "it is neither a core nor JSON in UTF-8"),
        error => error.into(),
    })?;
    let unknown = || Error::new(ErrorKind::NoRuntime, format!("no known runtime is in the core {}", path.display()));
    let runtime = tospace_runtimes::detect(&Modules::new(core.clone()), description)?.ok_or_else(unknown)?;
    let mut tracker = Tracker::new(runtime.scheme()?);
    tracker.observe_pause(core.threads())?;
    Ok(tracker.view(&Snapshot::new(core.clone(), core.threads().to_vec()))?)
}
