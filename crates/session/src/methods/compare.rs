//! `heap.compare`: growth since a saved histogram or a core.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use tospace_heap::{HISTOGRAM_FORMAT, Tracker};
use tospace_protocol::*;
use tospace_symbols::Modules;
use tospace_target::{Core, CoreError, Flaw, Job};

use crate::request::Request;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub fn compare(request: &Request, PathParams { path }: PathParams) -> Result<At<Histogram>, Error> {
    // The earlier one comes first, so that a bad file costs the target no pause.
    let description = request.attachment()?.description.clone();
    let unreadable = |cause: io::Error| Error::new(ErrorKind::Io, format!("cannot read {}: {cause}", path.display()));
    let mut file = BufReader::new(File::open(&path).map_err(unreadable)?);
    if file.fill_buf().map_err(unreadable)?.starts_with(BYTE_ORDER_MARK) {
        file.consume(BYTE_ORDER_MARK.len());
    }
    let earlier = match file.fill_buf().map_err(unreadable)?.trim_ascii_start().first() {
        Some(b'{') | None => saved(file).map_err(|why| bad_file(&path, &why))?,
        Some(_) => of_core(&path, description.as_deref(), &request.job)?,
    };
    super::heap::histogram(request, Empty {})?.try_map(|now| Ok(tospace_heap::growth(earlier, now)))
}

fn bad_file(path: &Path, why: &str) -> Error {
    let remedy = "give a core, or what `tospace histogram --json` printed";
    Error::new(ErrorKind::BadFile, format!("cannot compare with {}, as {why}: {remedy}", path.display()))
}

fn saved(file: impl Read) -> Result<Histogram, String> {
    let value: serde_json::Value = serde_json::from_reader(file.take(limits::HISTOGRAM_BYTES))
        .map_err(|cause| format!("it is not whole JSON of at most {} MiB ({cause})", limits::HISTOGRAM_BYTES >> 20))?;
    if let Some(version) = value.get("formatVersion").filter(|&version| version != HISTOGRAM_FORMAT) {
        return Err(format!("its format version is {version} and this tospace reads {HISTOGRAM_FORMAT}"));
    }
    match serde_json::from_value::<Histogram>(value) {
        Ok(histogram) if histogram.growth == Some(true) => Err("it is itself a comparison".into()),
        Ok(histogram) => Ok(histogram),
        Err(cause) => Err(format!("it is no histogram ({cause})")),
    }
}

fn of_core(path: &Path, description: Option<&Path>, job: &Job) -> Result<Histogram, Error> {
    let core = Core::open(path, None, None).map_err(|error| match error {
        CoreError::Flawed { flaw: Flaw::NotElf, .. } => bad_file(path, "it is neither a core nor JSON in UTF-8"),
        error => error.into(),
    })?;
    let unknown = || Error::new(ErrorKind::NoRuntime, format!("no known runtime is in the core {}", path.display()));
    let runtime = tospace_runtimes::detect(&Modules::new(core.clone()), description)?.ok_or_else(unknown)?;
    let mut tracker = Tracker::new(runtime.scheme()?);
    tracker.still(core.threads())?;
    Ok(tospace_heap::histogram(&*tracker.view(core.threads())?, job)?)
}
