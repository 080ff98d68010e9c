//! The list of runtimes: which one is in a target, and how to run a new program until its heap exists.

mod build_tools;
mod launch;
mod startup;

use std::path::Path;
use std::sync::Arc;

pub use build_tools::BuildTool;
pub use launch::{Launch, Launched, ended_early};
pub use startup::Startup;
use tospace_heap::HeapError;
use tospace_job::Job;
use tospace_protocol::{Error, ErrorKind};
use tospace_runtime::{FileFormat, HeapFile, Runtime};
use tospace_symbols::Modules;

type Detector = fn(&Arc<Modules>) -> Result<Option<Arc<dyn Runtime>>, HeapError>;

/// The runtimes that are recognised with no description.
const DETECTORS: &[Detector] = &[
    tospace_hotspot::detect,
    tospace_ocaml::detect,
    tospace_v8::detect,
    tospace_ghc::detect,
    tospace_described::detect_bundled,
];

/// The heap files that can be targets.
const FORMATS: &[FileFormat] = &[tospace_hprof::FORMAT, tospace_heapsnapshot::FORMAT];

/// The heap in a file, if its content is of a known format. A core is not.
pub fn open_file(path: &Path, job: &Job) -> Result<Option<HeapFile>, Error> {
    let format_of = |start: &[u8]| FORMATS.iter().find(|format| (format.recognises)(start));
    let file = tospace_target::open_expanded(path, |start| format_of(start).is_some())?;
    let named = |error: Error| match error.kind {
        ErrorKind::BadFile | ErrorKind::Unsupported => Error::new(error.kind, format!("{} {error}", path.display())),
        _ => error,
    };
    file.and_then(|file| Some((format_of(&file)?.open)(file, job).map_err(named))).transpose()
}

/// The runtime in a target, if there is one that tospace knows or that `description` describes.
pub fn detect(modules: &Arc<Modules>, description: Option<&Path>) -> Result<Option<Arc<dyn Runtime>>, Error> {
    let described = description
        .map_or_else(|| tospace_described::detect(modules), |path| tospace_described::open(modules, path).map(Some))?;
    if described.is_some() {
        return Ok(described);
    }
    Ok(DETECTORS.iter().find_map(|detect| detect(modules).transpose()).transpose()?)
}
