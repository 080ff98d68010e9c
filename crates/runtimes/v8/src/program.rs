//! One process of Node, and what has been derived of its V8.

use std::sync::{Arc, OnceLock};

use tospace_heap::{HeapError, Identity};
use tospace_symbols::Modules;
use tospace_target::Address;

use crate::binary::Binary;
use crate::heap::registered;
use crate::layout::Layout;
use crate::objects::Sources;

pub struct Program {
    pub identity: Identity,
    pub modules: Arc<Modules>,
    pub binary: Arc<Binary>,
    /// `v8::Context::Enter`, which first runs when the main heap has come to exist.
    pub started: Option<Address>,
    /// For the frames of the running process.
    pub sources: Sources,
    layout: OnceLock<Arc<Layout>>,
}

impl Program {
    pub fn new(identity: Identity, modules: Arc<Modules>, binary: Binary) -> Self {
        let started = binary.module.exported("_ZN2v87Context5EnterEv").map(|symbol| symbol.address);
        Self {
            identity,
            modules,
            binary: Arc::new(binary),
            started,
            sources: Sources::default(),
            layout: OnceLock::new(),
        }
    }

    /// `None` while no isolate has a heap.
    pub fn layout(&self) -> Result<Option<Arc<Layout>>, HeapError> {
        if self.layout.get().is_none() {
            let memory = &**self.modules.target();
            if let Some(layout) = Layout::derive(&self.binary, memory, &registered(&self.binary, memory)?)? {
                self.layout.get_or_init(|| Arc::new(layout));
            }
        }
        Ok(self.layout.get().cloned())
    }
}
