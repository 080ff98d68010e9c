//! Programs of GHC 9.0.2, threaded or not.

mod collector;
mod heap;
mod layout;
mod program;
mod scheme;
#[cfg(test)]
mod tests;
mod view;

use std::sync::Arc;

use tospace_heap::{HeapError, HeapScheme, Identity};
use tospace_native::{Facts, Label, NativeFacts, category};
use tospace_runtime::Runtime;
use tospace_symbols::{ManagedFrames, Module, Modules};

use self::layout::rts::VERSION;
use self::program::Program;
use self::program::image::Image;

struct Ghc {
    identity: Identity,
    /// Or why its heap is refused.
    program: Result<Arc<Program>, HeapError>,
}

pub fn detect(modules: &Arc<Modules>) -> Result<Option<Arc<dyn Runtime>>, HeapError> {
    let is_dynamic = modules.named("libHSrts").is_some();
    let Some(module) = modules.executable().filter(|module| is_dynamic || has_runtime(module)) else { return Ok(None) };
    let (name, version) = (module.name(), version(&module).unwrap_or("unknown".into()));
    let refuse = |why: &str| Err(HeapError::Unsupported(format!("{name} {why}")));
    let program = if is_dynamic {
        refuse("has GHC's runtime as a shared library, which lacks the collector's symbols: link it without -dynamic")
    } else if !module.has_symtab() {
        refuse("is a GHC program that was stripped: use a build that is not, or install its debug file")
    } else if version != VERSION {
        refuse(&format!("was built with GHC {version}, whose heap tospace does not know: build it with {VERSION}"))
    } else if module.symbol("CCS_MAIN").is_some() {
        refuse("was built for profiling, which changes the layout of every closure: build it without -prof")
    } else {
        Image::of(module.clone()).map(|image| Arc::new(Program::new(image, modules.clone())))
    };
    let collector = program.as_ref().ok().and_then(|program| program.collector().ok()).unwrap_or_default().into();
    Ok(Some(Arc::new(Ghc { identity: Identity { runtime: "ghc".into(), version, collector }, program })))
}

/// A program that is stripped still has the messages of its runtime.
fn has_runtime(module: &Module) -> bool {
    let mentions =
        |text: &[u8]| module.section(".rodata").is_some_and(|it| memchr::memmem::find(it.data, text).is_some());
    match module.has_symtab() {
        true => module.symbol("stg_TSO_info").is_some(),
        false => mentions(b"GHCRTS\0") && mentions(b"(GHC version %s for %s)"),
    }
}

/// The compiler signs each object file, and the linker gathers the signatures.
fn version(module: &Module) -> Option<String> {
    let mut signatures = module.section(".comment")?.data.split(|&byte| byte == 0);
    Some(String::from_utf8_lossy(signatures.find_map(|it| it.strip_prefix(b"GHC "))?).into())
}

impl Runtime for Ghc {
    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn scheme(&self) -> Result<Box<dyn HeapScheme>, HeapError> {
        Ok(Box::new(scheme::Scheme::new(self.program.clone()?, self.identity.clone())?))
    }

    fn frames(&self, modules: &Arc<Modules>) -> Option<Arc<dyn ManagedFrames>> {
        Some(self.program.as_ref().ok()?.over(modules.clone()))
    }

    fn describes_threads(&self) -> bool {
        self.program.is_ok()
    }

    fn native(&self) -> Option<Arc<dyn NativeFacts>> {
        Some(self.program.clone().ok()?)
    }
}

impl NativeFacts for Program {
    /// The runtime reserves a terabyte at its start, and takes all its megablocks from there.
    fn facts(&self) -> Facts {
        let reserved = self.address_space().into_iter().filter(|range| !range.is_empty());
        let labels = reserved.map(|range| Label::new(range, category::MANAGED_HEAP, "megablocks")).collect();
        Facts { labels, ..Facts::default() }
    }
}
