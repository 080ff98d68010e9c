//! Node.js 20, 22, 24 and 26: the heaps of V8, with JavaScript's names.

mod binary;
mod collector;
mod frames;
mod heap;
mod interpreter;
mod layout;
mod native;
mod objects;
mod program;
mod view;

use std::sync::Arc;

use tospace_heap::{HeapError, HeapScheme, Identity};
use tospace_native::NativeFacts;
use tospace_runtime::Runtime;
use tospace_symbols::{ManagedFrames, Modules};

use self::binary::{Binary, GET_VERSION};
use self::frames::Frames;
use self::program::Program;

/// Every build of Node exports this, for native addons.
const NODE_MARKER: &str = "node_module_register";

struct Node {
    identity: Identity,
    /// Or why its heap is refused.
    program: Result<Arc<Program>, HeapError>,
}

pub fn detect(modules: &Arc<Modules>) -> Result<Option<Arc<dyn Runtime>>, HeapError> {
    let mut candidates = modules.named("libnode.so").into_iter().chain(modules.executable());
    let found = candidates
        .find_map(|module| Some((module.exported(NODE_MARKER).and(module.exported(GET_VERSION))?.address, module)));
    let Some((get_version, module)) = found else { return Ok(None) };
    let memory = &**modules.target();
    let v8 = binary::version(&module, memory, get_version);
    let binary = v8.clone().and_then(|v8| Binary::read(&module, memory, &v8));
    let version = match (&binary, &v8) {
        (Ok(binary), Ok(v8)) => format!("{} (V8 {v8})", binary.release.node),
        (_, Ok(v8)) => format!("(V8 {v8})"),
        (_, Err(_)) => String::new(),
    };
    let identity = Identity { runtime: "node".into(), version, collector: "scavenger and mark-compact".into() };
    let program = binary.map(|binary| Arc::new(Program::new(identity.clone(), modules.clone(), binary)));
    Ok(Some(Arc::new(Node { identity, program })))
}

impl Runtime for Node {
    fn identity(&self) -> Identity {
        self.identity.clone()
    }

    fn repeats_epoll(&self) -> bool {
        true
    }

    fn scheme(&self) -> Result<Box<dyn HeapScheme>, HeapError> {
        let program = self.program.clone()?;
        // Before the first pause. A failure comes up again there.
        let _ = program.layout();
        Ok(Box::new(collector::Scheme::new(program)))
    }

    fn native(&self) -> Option<Arc<dyn NativeFacts>> {
        Some(self.program.clone().ok()?)
    }

    fn frames(&self, modules: &Arc<Modules>) -> Option<Arc<dyn ManagedFrames>> {
        Some(Arc::new(Frames::new(self.program.as_ref().ok()?.layout().ok()??, modules.clone())))
    }
}
