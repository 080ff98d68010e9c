//! The references that keep objects alive from outside the heap.

mod handles;
mod stacks;
mod statics;

use std::sync::Arc;

use tospace_heap::{HeapError, RootSet};
use tospace_protocol::{Address, Completeness, Root};

pub use self::stacks::ThreadRoots;
use crate::Result;
use crate::layout::fields::Basic;
use crate::view::{Parsability, View};

/// The `kind` of each root.
pub mod kind {
    pub const STATIC: &str = "static";
    pub const CLASS: &str = "class";
    pub const THREAD: &str = "thread";
    pub const STACK: &str = "stack";
    pub const JNI_LOCAL: &str = "jni-local";
    pub const JNI: &str = "jni";
    pub const VM: &str = "vm";
}

const STORAGES: &str = "_ZN13OopStorageSet9_storagesE";
/// The strong storages come first in the JVM's list of them.
const STRONG_STORAGES: usize = 5;
const WEAK_STORAGES: usize = 10;

fn root(kind: &str, name: &Arc<str>, address: Address, slot: Option<Address>) -> Root {
    Root { kind: kind.into(), name: name.clone(), address, slot, ..Root::default() }
}

impl View {
    /// Of two roots that hold one object, the one that says more to a reader comes first.
    pub fn read_roots(&self) -> Result<RootSet> {
        if let Parsability::Unparsable(why) = self.parsability {
            return Err(HeapError::InCollection(why.into()));
        }
        let mut roots = Vec::new();
        for loader in &self.loaders()?.all {
            // The statics of a class that can be unloaded live only as long as it does.
            loader
                .klasses
                .iter()
                .try_for_each(|&klass| self.add_statics(klass, loader.holder.is_some(), &mut roots))?;
        }
        roots.extend(self.thread_roots()?.into_iter().flat_map(|thread| thread.roots).map(|(_, root)| root));
        let completeness = self.add_handles(&mut roots)?;
        roots.retain(|root| !root.weak || !self.is_untraced(root.address));
        Ok(RootSet { roots, completeness })
    }

    /// A class's static fields lie in its `java.lang.Class`.
    fn add_statics(&self, klass: Address, weak: bool, roots: &mut Vec<Root>) -> Result<()> {
        let (classes, memory) = (&self.heap.classes, self.heap.vm.memory());
        let Some(mirror) = classes.mirror(klass)? else { return Ok(()) };
        if memory.u32(mirror + classes.layout.mirror_references)? == 0 {
            return Ok(());
        }
        let (class, pointers) = (classes.read(klass)?, classes.layout.pointers);
        for field in classes.declared(klass, |field| field.is_static)?.iter().filter(|it| it.basic == Basic::Reference)
        {
            let slot = mirror + field.offset;
            if let Some(address) = classes.decode(memory.uint(slot, pointers.width.into())?) {
                let name = format!("{}.{}", class.name, field.name).into();
                roots.push(Root { weak, ..root(kind::STATIC, &name, address, Some(slot)) });
            }
        }
        Ok(())
    }

    /// Adds the handles of JNI, the JVM and the built-in loaders.
    pub fn add_handles(&self, roots: &mut Vec<Root>) -> Result<Completeness> {
        let vm = &self.heap.vm;
        let jni = vm.static_pointer("JNIHandles::_global_handles")?;
        if vm.static_pointer(handles::DELETED).is_ok() {
            // JDK 8 keeps them in blocks, as it does a thread's.
            let (handles, name) = (self.jni_handles(jni)?.into_iter(), "JNI Global".into());
            roots.extend(handles.map(|(slot, object)| root(kind::JNI, &name, object, Some(slot))));
        } else {
            self.add_storage(kind::JNI, jni, roots)?;
        }
        for loader in self.loaders()?.all.iter().filter(|loader| loader.holder.is_none()) {
            let name = if loader.object.is_some() { "a built-in class loader" } else { "the boot class loader" }.into();
            roots.extend(loader.handles.iter().map(|&(slot, object)| root(kind::CLASS, &name, object, Some(slot))));
        }
        let doubt = vm.unless_known("the roots in frames and in the JVM's own handles");
        if vm.has("Universe::_main_thread_group") && vm.library.has_symtab() {
            return self.add_vm_statics(roots).map(|()| doubt);
        }
        let Ok(storages) = vm.symbol(STORAGES) else {
            return Ok(Completeness::lacking(
                "the JVM's own handles cannot be found, as libjvm.so has no symbol table: install the JDK's debug symbols",
            ));
        };
        for storage in self.heap.vm.memory().words(storages, STRONG_STORAGES)?.into_iter().map(Address) {
            if storage != jni && !storage.is_null() {
                self.add_storage(kind::VM, storage, roots)?;
            }
        }
        Ok(doubt)
    }

    /// The objects in the JVM's weak handles, such as interned strings. They keep nothing alive, and are no roots.
    pub fn weak_handles(&self) -> Result<Vec<Address>> {
        let (vm, mut handles) = (&self.heap.vm, Vec::new());
        let storages = vm.memory().words(vm.symbol(STORAGES)?, STRONG_STORAGES + WEAK_STORAGES)?;
        for &storage in &storages[STRONG_STORAGES..] {
            // A JVM that was built without some service has fewer, and what follows them is no storage.
            let _ = self.add_storage(kind::VM, Address(storage), &mut handles);
        }
        Ok(handles.into_iter().map(|handle| handle.address).collect())
    }

    fn add_storage(&self, kind: &str, storage: Address, roots: &mut Vec<Root>) -> Result<()> {
        self.storage_slots(storage, &mut |name, slot| {
            let object = slot.is_taken.then(|| self.heap.classes.resolve(slot.word.0)).flatten();
            roots.extend(object.map(|object| root(kind, name, object, Some(slot.address))));
        })
    }
}
