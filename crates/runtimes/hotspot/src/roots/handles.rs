//! The slots of handles: the blocks of an `OopStorage`, and chains of `JNIHandleBlock`s. A `jobject` points to one.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use tospace_heap::follow_list;
use tospace_protocol::{Address, NativeKind, NativeLocation};

use super::kind;
use crate::layout::WORD;
use crate::view::View;
use crate::{Result, damaged, threads};

/// A storage's block has this many slots, and then a bit for each that is in use.
const BLOCK_SLOTS: usize = 64;
const MOST_BLOCKS: u64 = 1 << 24;
/// The low bits of a `jobject` are 1 if it is weak and, since JDK 21, 2 if it is global.
const LARGEST_TAG: u64 = 2;
pub const DELETED: &str = "JNIHandles::_deleted_handle";

pub struct Slot {
    pub address: Address,
    pub word: Address,
    pub is_taken: bool,
}

impl View {
    /// Gives the name of an `OopStorage` with each of its slots. Its layout is not exported: its name, and then its
    /// array of blocks.
    pub(super) fn storage_slots(&self, storage: Address, each: &mut dyn FnMut(&Arc<str>, Slot)) -> Result<()> {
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
            for (index, &word) in (0..BLOCK_SLOTS as u64).zip(&words) {
                each(
                    &name,
                    Slot { address: block + index * WORD, word: Address(word), is_taken: in_use >> index & 1 == 1 },
                );
            }
        }
        Ok(())
    }

    /// The slots of a chain of `JNIHandleBlock`s, and of the chains that `PushLocalFrame` has put aside. The link to
    /// those is not exported, and is the second word after a first block's `_next`.
    fn chain_slots(&self, first: Address, with_spare_blocks: bool) -> Result<Vec<Slot>> {
        let (vm, memory, mut slots) = (&self.heap.vm, self.heap.vm.memory(), Vec::new());
        let capacity = u64::from(vm.constant("JNIHandleBlock::block_size_in_oops")?);
        let next = vm.offset("JNIHandleBlock::_next")?;
        for chain in follow_list("a stack of JNI frames", first, |it| memory.pointer(it + next + 2 * WORD))? {
            let mut used = capacity;
            follow_list("a list of JNI handles", chain, |block| -> Result<_> {
                // The blocks after one that is not full are spare, and keep the counts of an earlier call.
                used = if used < capacity { 0 } else { vm.int(block, "JNIHandleBlock::_top")?.into() };
                let slot =
                    |(index, word)| Slot { address: block + index * WORD, word: Address(word), is_taken: index < used };
                slots.extend((0..capacity).zip(memory.words(block, capacity as usize)?).map(slot));
                Ok(if used < capacity && !with_spare_blocks { Address::NULL } else { memory.pointer(block + next)? })
            })?;
        }
        Ok(slots)
    }

    /// Each of those that holds an object, with the word in it. A deleted one is null, or a link in the list of free ones,
    /// or in JDK 8 has an object that stands for that.
    pub(super) fn jni_handles(&self, first: Address) -> Result<Vec<(Address, Address)>> {
        let deleted = self.heap.vm.static_pointer(DELETED).ok();
        let holds = |it: &Slot| it.is_taken && self.heap.reserved.contains(&it.word) && Some(it.word) != deleted;
        Ok(self.chain_slots(first, false)?.into_iter().filter(holds).map(|it| (it.address, it.word)).collect())
    }

    /// For each address, the JNI handle that it is.
    pub fn jni_handles_at(&self, addresses: &[Address]) -> Result<Vec<Option<NativeLocation>>> {
        let slot_of = |address: &Address| (address.0 % WORD <= LARGEST_TAG).then(|| *address - address.0 % WORD);
        let mut found: FxHashMap<_, _> = addresses.iter().filter_map(slot_of).map(|slot| (slot, None)).collect();
        self.each_jni_slot(&mut |name, thread, start, held| {
            let Some(place) = found.get_mut(&start) else { return };
            let object = held.flatten();
            let type_name = object.and_then(|object| self.type_name_at(object));
            let (kind, name, valid) = (NativeKind::Handle, Some(name.into()), Some(held.is_some()));
            *place = Some(NativeLocation {
                kind,
                name,
                start,
                size: WORD,
                thread,
                valid,
                object,
                type_name,
                ..Default::default()
            });
        })?;
        let location = |address: &Address| {
            let location = found[&slot_of(address)?].clone()?;
            Some(NativeLocation { offset: *address - location.start, ..location })
        };
        Ok(addresses.iter().map(location).collect())
    }

    fn type_name_at(&self, object: Address) -> Option<Arc<str>> {
        let object = tospace_heap::Libraries::object_at(&self.java(), object)?;
        Some(self.heap.classes.by_id(object.type_id).name.clone())
    }

    /// Gives each slot's kind, thread and address and, if it is valid, its object. The last word on a slot stands.
    fn each_jni_slot(&self, each: &mut impl FnMut(&str, Option<u32>, Address, Option<Option<Address>>)) -> Result<()> {
        let (vm, classes) = (&self.heap.vm, &self.heap.classes);
        for (name, field) in [("JNI global", "_global_handles"), ("JNI weak global", "_weak_global_handles")] {
            let table = vm.static_pointer(&format!("JNIHandles::{field}"))?;
            let mut report = |slot: Slot, is_valid: bool| {
                each(name, None, slot.address, is_valid.then(|| classes.resolve(slot.word.0)))
            };
            // JDK 8 keeps them in chains too.
            if let Ok(deleted) = vm.static_pointer(DELETED) {
                for slot in self.chain_slots(table, true)? {
                    let is_reference = slot.word.is_null() || self.heap.reserved.contains(&slot.word);
                    let is_valid = slot.is_taken && slot.word != deleted && is_reference;
                    let is_valid = is_valid && (name != "JNI global" || !slot.word.is_null());
                    report(slot, is_valid);
                }
            } else {
                self.storage_slots(table, &mut |_, slot| {
                    let is_valid = slot.is_taken;
                    report(slot, is_valid);
                })?;
            }
        }
        let spare = vm.offset("JavaThread::_active_handles")? + WORD;
        let owners = threads::addresses(vm)?.into_iter().zip(self.java_threads()?);
        for ((owner, java), thread) in owners.zip(self.thread_roots()?) {
            let id = java.thread.map(|thread| thread.id.0);
            // The next field is the thread's list of blocks that it has finished with.
            let finished = self.chain_slots(vm.memory().pointer(owner + spare)?, true).unwrap_or_default();
            let chains =
                thread.handle_chains.iter().map(|&first| self.chain_slots(first, true)).collect::<Result<Vec<_>>>()?;
            finished.iter().chain(chains.iter().flatten()).for_each(|slot| each("JNI local", id, slot.address, None));
            for (_, root) in thread.roots.iter().filter(|(_, root)| &*root.kind == kind::JNI_LOCAL) {
                root.slot.into_iter().for_each(|slot| each("JNI local", id, slot, Some(Some(root.address))));
            }
        }
        Ok(())
    }
}
