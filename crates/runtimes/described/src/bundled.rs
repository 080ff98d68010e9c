//! The descriptions that come with tospace.

use std::sync::Arc;

use tospace_heap::{HeapError, HeapScheme, Identity};
use tospace_runtime::Runtime;
use tospace_symbols::{Module, Modules};

use crate::Described;
use crate::description::Description;

const CHICKEN: &str = include_str!("../bundled/chicken.tospace.toml");
/// How the literal of `(chicken-version)` is encoded, for the release that is described.
const CHICKEN_5_3: &[u8] = b"\xfeB\0\0\x055.3.";

/// A VM that was recognised, and that its description does not fit.
struct Refused {
    runtime: &'static str,
    why: String,
}

impl Runtime for Refused {
    fn identity(&self) -> Identity {
        Identity { runtime: self.runtime.into(), ..Identity::default() }
    }

    fn scheme(&self) -> Result<Box<dyn HeapScheme>, HeapError> {
        Err(HeapError::Unsupported(self.why.clone()))
    }
}

/// The VM in a target, if tospace has its description.
pub fn detect_bundled(modules: &Arc<Modules>) -> Result<Option<Arc<dyn Runtime>>, HeapError> {
    let mut homes = modules.named("libchicken.so").into_iter().chain(modules.executable());
    Ok(homes.find(|module| module.symbol("C_rereclaim2").is_some()).map(|home| chicken(modules, home)))
}

fn chicken(modules: &Arc<Modules>, home: Arc<Module>) -> Arc<dyn Runtime> {
    let refused = |why: String| Arc::new(Refused { runtime: "CHICKEN", why });
    let name = home.name().to_owned();
    if home.section(".rodata").is_none_or(|it| memchr::memmem::find(it.data, CHICKEN_5_3).is_none()) {
        return refused(format!("tospace knows CHICKEN 5.3, and {name} is another release: give it a description"));
    }
    match Description::compile(CHICKEN, modules, Some(home)) {
        Ok(description) => Arc::new(Described { description: Arc::new(description), modules: modules.clone() }),
        Err(mistake) => refused(format!(
            "{name} lacks symbols of CHICKEN's collector: install its debug file, or build the program with \
             `csc -static` ({})",
            mistake.message
        )),
    }
}
