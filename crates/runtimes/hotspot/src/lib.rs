//! Stock HotSpot, read through the tables that it exports for its own debugger.

mod collectors;
mod dump;
mod frames;
mod heap_view;
mod hprof;
mod layout;
mod native;
mod objects;
mod off_heap;
mod remembered;
mod roots;
mod scheme;
mod threads;
mod view;
mod vm;

use std::sync::{Arc, OnceLock};

use tospace_heap::{HeapError, HeapScheme, Identity};
use tospace_native::NativeFacts;
use tospace_protocol::Address;
use tospace_symbols::{ManagedFrames, Module, Modules};

use self::frames::Frames;
use self::layout::classes::Classes;
use self::scheme::Scheme;
use self::vm::Vm;
use tospace_runtime::Runtime;

type Result<T, E = HeapError> = std::result::Result<T, E>;

fn damaged(address: Address, what: impl Into<String>) -> HeapError {
    HeapError::Damaged { address, what: what.into() }
}

pub fn detect(modules: &Arc<Modules>) -> Result<Option<Arc<dyn Runtime>>> {
    let hotspot = |library| HotSpot {
        modules: modules.clone(),
        library,
        vm: Arc::default(),
        collector: Arc::default(),
        direct: Arc::default(),
    };
    let library =
        modules.named("libjvm.so").filter(|it| it.file_error().is_some() || it.exported(vm::TABLES).is_some());
    Ok(library.map(|library| Arc::new(hotspot(library)) as _))
}

/// A process that has loaded `libjvm.so`.
#[derive(Clone)]
struct HotSpot {
    modules: Arc<Modules>,
    library: Arc<Module>,
    vm: Arc<OnceLock<Arc<Vm>>>,
    /// Kept, because the statistics name it after the process has ended.
    collector: Arc<OnceLock<&'static str>>,
    direct: Arc<native::DirectBuffers>,
}

impl HotSpot {
    /// The JVM's tables, or `None` while it is too young to have a heap.
    fn vm(&self) -> Result<Option<&Arc<Vm>>> {
        if self.vm.get().is_none()
            && let Some(vm) = Vm::read(&self.modules, &self.library)?
        {
            self.vm.get_or_init(|| Arc::new(vm));
        }
        Ok(self.vm.get())
    }
}

impl Runtime for HotSpot {
    fn identity(&self) -> Identity {
        let vm = self.vm().ok().flatten();
        Identity {
            runtime: "hotspot".into(),
            version: vm.and_then(|vm| vm.version().ok()).unwrap_or_else(|| "unknown".into()),
            collector: vm.map_or("unknown", |vm| self.collector.get_or_init(|| collectors::name(vm))).into(),
        }
    }

    fn repeats_epoll(&self) -> bool {
        true
    }

    fn scheme(&self) -> Result<Box<dyn HeapScheme>> {
        Ok(Box::new(Scheme::new(self.clone())?))
    }

    fn frames(&self, modules: &Arc<Modules>) -> Option<Arc<dyn ManagedFrames>> {
        let classes = Classes::new(&self.vm().ok()??.over(modules.clone())).ok()?;
        Some(Arc::new(Frames::new(&Arc::new(classes)).ok()?))
    }

    fn describes_threads(&self) -> bool {
        true
    }

    fn native(&self) -> Option<Arc<dyn NativeFacts>> {
        Some(Arc::new(native::Native::new(self.clone())))
    }
}
