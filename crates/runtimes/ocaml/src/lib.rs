//! Native executables of OCaml 4.13, 4.14 and 5.3.

mod collections;
mod collector;
mod layout;
mod native;
mod probes;
mod program;
mod scheme;
mod view;

use std::sync::Arc;

use tospace_heap::{HeapError, HeapScheme, Identity};
use tospace_native::NativeFacts;
use tospace_symbols::{ManagedFrames, Module, Modules};

use self::program::Program;
use tospace_runtime::{Probes, Runtime};

struct Ocaml {
    identity: Identity,
    /// Or why its heap is refused.
    program: Result<Arc<Program>, HeapError>,
}

pub fn detect(modules: &Arc<Modules>) -> Result<Option<Arc<dyn Runtime>>, HeapError> {
    let Some(module) = modules.executable().filter(|module| has_runtime(module)) else { return Ok(None) };
    let named = module.symbol("caml_alloc").is_some();
    let version = if named { layout::release::version(&module) } else { "unknown".into() };
    let identity = Identity { runtime: "ocaml".into(), version, collector: "generational".into() };
    let program = if !named {
        Err(program::stripped(&module, "caml_alloc"))
    } else if module.symbol("caml_start_program").is_none() {
        let name = module.name();
        Err(HeapError::Unsupported(format!("{name} runs OCaml bytecode: build the program with ocamlopt")))
    } else {
        Program::open(modules, module, identity.clone()).map(Arc::new)
    };
    Ok(Some(Arc::new(Ocaml { identity, program })))
}

/// A program that exports nothing and is stripped still has the messages of its runtime.
fn has_runtime(module: &Module) -> bool {
    let mentions =
        |text: &[u8]| module.section(".rodata").is_some_and(|it| memchr::memmem::find(it.data, text).is_some());
    match module.exported("caml_alloc") {
        Some(_) => true,
        None if module.has_symtab() => module.symbol("caml_alloc").is_some(),
        None => mentions(b"OCAMLRUNPARAM\0") && mentions(b"Fatal error: exception %s"),
    }
}

impl Runtime for Ocaml {
    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn scheme(&self) -> Result<Box<dyn HeapScheme>, HeapError> {
        Ok(Box::new(scheme::Scheme::new(self.program.clone()?)?))
    }

    fn frames(&self, modules: &Arc<Modules>) -> Option<Arc<dyn ManagedFrames>> {
        Some(self.program.as_ref().ok()?.over(modules.clone()))
    }

    fn probes(&self, every_call: bool) -> Result<Option<Box<dyn Probes>>, HeapError> {
        Ok(Some(Box::new(probes::StubProbes::new(self.program.clone()?, every_call)?)))
    }

    fn native(&self) -> Option<Arc<dyn NativeFacts>> {
        Some(self.program.clone().ok()?)
    }
}
