//! The list of runtimes: which one is in a target, and how to run a new program until its heap exists.

mod launch;

use std::path::Path;
use std::sync::Arc;

pub use launch::{Launched, launch};
use tospace_heap::HeapError;
use tospace_protocol::Error;
use tospace_runtime::Runtime;
use tospace_symbols::Modules;

type Detector = fn(&Arc<Modules>) -> Result<Option<Arc<dyn Runtime>>, HeapError>;

/// The runtimes that are recognised with no description.
const DETECTORS: &[Detector] = &[tospace_hotspot::detect, tospace_ocaml::detect, tospace_v8::detect];

/// The runtime in a target, if there is one that tospace knows or that `description` describes.
pub fn detect(modules: &Arc<Modules>, description: Option<&Path>) -> Result<Option<Arc<dyn Runtime>>, Error> {
    let described = description
        .map_or_else(|| tospace_described::detect(modules), |path| tospace_described::open(modules, path).map(Some))?;
    if described.is_some() {
        return Ok(described);
    }
    Ok(DETECTORS.iter().find_map(|detect| detect(modules).transpose()).transpose()?)
}
