//! The JVM's own roots in JDK 8 and 11, which have them in C++ variables where later JDKs have storages of handles.

use rustc_hash::FxHashSet;
use tospace_heap::follow_list;
use tospace_protocol::{Address, Root};

use super::{kind, root};
use crate::Result;
use crate::layout::WORD;
use crate::view::View;
use crate::vm::uint_in;

/// Each is a reference or an array of them. Neither JDK has them all.
const VARIABLES: &[&str] = &[
    "_ZN8Universe8_mirrorsE",
    "_ZN8Universe28_the_empty_class_klass_arrayE",
    "_ZN8Universe18_the_null_sentinelE",
    "_ZN8Universe16_the_null_stringE",
    "_ZN8Universe20_the_min_jint_stringE",
    "_ZN8Universe30_out_of_memory_error_java_heapE",
    "_ZN8Universe30_out_of_memory_error_metaspaceE",
    "_ZN8Universe36_out_of_memory_error_class_metaspaceE",
    "_ZN8Universe31_out_of_memory_error_array_sizeE",
    "_ZN8Universe38_out_of_memory_error_gc_overhead_limitE",
    "_ZN8Universe36_out_of_memory_error_realloc_objectsE",
    "_ZN8Universe37_delayed_stack_overflow_error_messageE",
    "_ZN8Universe39_preallocated_out_of_memory_error_arrayE",
    "_ZN8Universe28_null_ptr_exception_instanceE",
    "_ZN8Universe30_arithmetic_exception_instanceE",
    "_ZN8Universe31_virtual_machine_error_instanceE",
    "_ZN8Universe18_main_thread_groupE",
    "_ZN8Universe20_system_thread_groupE",
    "_ZN8Universe13_vm_exceptionE",
    "_ZN8Universe36_allocation_context_notification_objE",
    "_ZN8Universe23_reference_pending_listE",
    "_ZN16SystemDictionary19_java_system_loaderE",
    "_ZN16SystemDictionary21_java_platform_loaderE",
    "_ZN16SystemDictionary23_system_loader_lock_objE",
    "_ZN10JNIHandles15_deleted_handleE",
];
const METHOD_TYPES: &str = "_ZN16SystemDictionary20_invoke_method_tableE";
/// The lists of memory pools and of their managers, each with the field that holds an item's MXBean.
const BEAN_LISTS: [(&str, &str); 2] = [
    ("_ZN13MemoryService11_pools_listE", "MemoryPool::_memory_pool_obj"),
    ("_ZN13MemoryService14_managers_listE", "MemoryManager::_memory_mgr_obj"),
];
/// Bounds an array among the variables, and the buckets of the table.
const MOST_WORDS: u64 = 1 << 16;

impl View {
    pub(super) fn add_vm_statics(&self, roots: &mut Vec<Root>) -> Result<()> {
        let (vm, mut slots) = (&self.heap.vm, self.method_type_slots()?);
        for symbol in vm.library.symbols_starting_with(VARIABLES) {
            slots.extend((0..(symbol.size / WORD).min(MOST_WORDS)).map(|index| symbol.address + index * WORD));
        }
        slots.extend(self.bean_slots()?);
        let name = "VM Global".into();
        for slot in slots {
            roots.extend(self.heap.classes.in_handle(slot)?.map(|object| root(kind::VM, &name, object, Some(slot))));
        }
        self.add_monitors(roots)
    }

    /// A pool's sensors are roots too, and its MXBean holds them.
    fn bean_slots(&self) -> Result<Vec<Address>> {
        let (vm, mut slots) = (&self.heap.vm, Vec::new());
        for (list, field) in BEAN_LISTS {
            let (list, offset) = (vm.memory().pointer(vm.symbol(list)?)?, vm.offset(field)?);
            let length = u64::from(vm.int(list, "GrowableArrayBase::_len")?).min(MOST_WORDS);
            let items = vm.memory().words(vm.pointer(list, "GrowableArray<int>::_data")?, length as usize)?;
            slots.extend(items.into_iter().map(|item| Address(item) + offset));
        }
        // Another update may have the field elsewhere.
        slots.retain(|&slot| vm.memory().pointer(slot).is_ok_and(|bean| self.heap.reserved.contains(&bean)));
        Ok(slots)
    }

    /// Adds the objects of inflated monitors that no other root holds, such as one that JNI has locked. A monitor that is
    /// idle is deflated before each collection, and keeps nothing alive.
    fn add_monitors(&self, roots: &mut Vec<Root>) -> Result<()> {
        let (vm, name) = (&self.heap.vm, "VM Monitor".into());
        // JDK 11 pads each to whole cache lines.
        let line = vm.constant("DEFAULT_CACHE_LINE_SIZE").map_or(WORD, u64::from).max(1);
        let stride = vm.size_of("ObjectMonitor")?.next_multiple_of(line);
        let count = u64::from(vm.constant("ObjectSynchronizer::_BLOCKSIZE")?).min(MOST_WORDS);
        let [object, owner, waiters, entering] =
            ["_object", "_owner", "_waiters", "_count"].map(|field| vm.offset(&format!("ObjectMonitor::{field}")));
        let (object, users) = (object?, [(owner?, 8), (waiters?, 4), (entering?, 4)]);
        let held = FxHashSet::from_iter(roots.iter().filter(|root| !root.weak).map(|root| root.address));
        let first = vm.static_pointer("ObjectSynchronizer::gBlockList")?;
        // The first monitor of a block only links it to the next.
        for block in follow_list("the blocks of monitors", first, |block| vm.pointer(block, "ObjectMonitor::FreeNext"))?
        {
            let bytes = vm.memory().bytes(block, (count * stride) as usize)?;
            for start in (1..count).map(|index| index * stride) {
                let is_busy = users.iter().any(|&(offset, width)| uint_in(&bytes, start + offset, width) != 0);
                let address = Address(uint_in(&bytes, start + object, 8));
                if is_busy && !address.is_null() && !held.contains(&address) {
                    roots.push(root(kind::VM, &name, address, Some(block + start + object)));
                }
            }
        }
        Ok(())
    }

    /// The table has its size and then its buckets. An entry's second word is the next, but for its lowest bit, and its
    /// sixth is a `MethodType` that the JVM has resolved.
    fn method_type_slots(&self) -> Result<Vec<Address>> {
        let (memory, mut slots) = (self.heap.vm.memory(), Vec::new());
        let table = memory.pointer(self.heap.vm.symbol(METHOD_TYPES)?)?;
        let size = u64::from(memory.u32(table)?).min(MOST_WORDS);
        for first in memory.words(memory.pointer(table + WORD)?, size as usize)? {
            let next = |entry: Address| memory.u64(entry + WORD).map(|link| Address(link & !1));
            slots
                .extend(follow_list("a bucket of method types", Address(first), next)?.iter().map(|&it| it + 5 * WORD));
        }
        Ok(slots)
    }
}
