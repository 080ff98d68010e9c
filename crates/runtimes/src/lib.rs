//! What tospace knows of HotSpot, OCaml and described VMs.

mod hotspot;
mod launch;

mod described;
mod ocaml;
mod probes;

use std::path::Path;
use std::sync::Arc;

pub use launch::{Launched, launch};
pub use probes::{Probes, Subject};
use tospace_heap::{HeapError, HeapScheme, Identity};
use tospace_native::NativeFacts;
use tospace_protocol::Error;
use tospace_symbols::{ManagedFrames, Modules};

/// A runtime that was recognised in a target.
pub trait Runtime: Send + Sync {
    fn identity(&self) -> Identity;

    /// A new scheme for its heap, or why heap questions are refused.
    fn scheme(&self) -> Result<Box<dyn HeapScheme>, HeapError>;

    /// Names and steps over the frames of its generated code.
    fn frames(&self) -> Option<Arc<dyn ManagedFrames>> {
        None
    }

    /// Its own part in `check`, for a launched program whose heap has just come to exist. With `every_call`, native code
    /// is provoked on all its calls, and not ever more rarely.
    fn probes(&self, _every_call: bool) -> Result<Option<Box<dyn Probes>>, HeapError> {
        Ok(None)
    }

    /// What it knows of its native memory. Without this, only its heap's spaces are named.
    fn native(&self) -> Option<Arc<dyn NativeFacts>> {
        None
    }
}

type Detector = fn(&Arc<Modules>) -> Result<Option<Arc<dyn Runtime>>, HeapError>;

/// The runtimes that are recognised with no description.
const DETECTORS: &[Detector] = &[hotspot::detect, ocaml::detect];

/// The runtime in a target, if there is one that tospace knows or that `description` describes.
pub fn detect(modules: &Arc<Modules>, description: Option<&Path>) -> Result<Option<Arc<dyn Runtime>>, Error> {
    let described =
        description.map_or_else(|| described::detect(modules), |path| described::open(modules, path).map(Some))?;
    if described.is_some() {
        return Ok(described);
    }
    Ok(DETECTORS.iter().find_map(|detect| detect(modules).transpose()).transpose()?)
}
