//! The references that keep objects alive from outside the heap.

mod stacks;
mod statics;

use std::sync::Arc;

use tospace_heap::{HeapError, RootSet};
use tospace_protocol::{Address, Completeness, Root};

pub use self::stacks::ThreadRoots;
use crate::layout::WORD;
use crate::layout::fields::Basic;
use crate::view::{Parsability, View};
use crate::{Result, damaged};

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
/// A storage's block has this many slots, and then a bit for each that is in use.
const BLOCK_SLOTS: usize = 64;
const MOST_BLOCKS: u64 = 1 << 24;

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
        if let Ok(deleted) = vm.static_pointer("JNIHandles::_deleted_handle") {
            // JDK 8 keeps them in blocks, as it does a thread's, and puts one object in all that are deleted.
            let (handles, name) =
                (self.jni_handles(jni)?.into_iter().filter(|it| it.1 != deleted), "JNI Global".into());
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

    /// Each slot that is in use in a chain of `JNIHandleBlock`s, with the word in it.
    fn jni_handles(&self, mut block: Address) -> Result<Vec<(Address, Address)>> {
        let (vm, mut blocks, mut handles) = (&self.heap.vm, 0..1 << 20, Vec::new());
        let capacity = vm.constant("JNIHandleBlock::block_size_in_oops")?;
        while !block.is_null() && blocks.next().is_some() {
            let used = vm.int(block, "JNIHandleBlock::_top")?.min(capacity);
            let slots = (block.0..).step_by(8).zip(vm.memory().words(block, used as usize)?);
            // A deleted handle is null, or a link in the list of free ones.
            handles.extend(
                slots
                    .map(|(slot, word)| (Address(slot), Address(word)))
                    .filter(|it| self.heap.reserved.contains(&it.1)),
            );
            block = if used < capacity { Address::NULL } else { vm.pointer(block, "JNIHandleBlock::_next")? };
        }
        Ok(handles)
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

    /// An `OopStorage`, whose layout is not exported: its name, and then its array of blocks.
    fn add_storage(&self, kind: &str, storage: Address, roots: &mut Vec<Root>) -> Result<()> {
        let memory = self.heap.vm.memory();
        let (name, array) = (memory.c_string(memory.pointer(storage)?, 64)?.into(), memory.pointer(storage + WORD)?);
        let count = memory.u64(array + WORD)?;
        let unknown = || damaged(storage, format!("the handles of {name} are not where tospace expects them"));
        if count > MOST_BLOCKS {
            return Err(unknown());
        }
        for block in memory.words(array + 3 * WORD, count as usize)?.into_iter().map(Address) {
            let words = memory.words(block, BLOCK_SLOTS + 2)?;
            let (in_use, owner) = (words[BLOCK_SLOTS], words[BLOCK_SLOTS + 1]);
            if owner != storage.0 {
                return Err(unknown());
            }
            let handle = |index: usize| {
                let object = self.heap.classes.resolve(words[index])?;
                Some(root(kind, &name, object, Some(block + index as u64 * WORD)))
            };
            roots.extend((0..BLOCK_SLOTS).filter(|&index| in_use >> index & 1 == 1).filter_map(handle));
        }
        Ok(())
    }
}
