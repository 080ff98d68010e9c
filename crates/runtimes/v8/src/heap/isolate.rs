//! The isolates of a process: the main thread's, and one for each worker.

use std::sync::Arc;

use tospace_heap::{HeapError, follow_list};
use tospace_target::{Address, Memory, Thread, ThreadId};

use super::page::Page;
use crate::binary::Binary;

/// An isolate's heap lies inside it, and no further in than this.
const ISOLATE_SIZE: u64 = 256 << 10;
/// Where `StackGuard` keeps the lowest address that JavaScript may use of its thread's stack.
const STACK_LIMIT: u64 = 16;
/// How far C++ goes below that limit.
const BELOW_LIMIT: u64 = 64 << 10;

/// Where things are in an `Isolate`.
#[derive(Clone, Copy, Debug)]
pub struct IsolateOffsets {
    pub roots: u64,
    pub heap: u64,
}

impl IsolateOffsets {
    /// `meta_map` and `mutable` are indices of roots: of the map of maps, and of an object in the isolate's own heap.
    pub fn find(
        binary: &Binary,
        memory: &dyn Memory,
        isolate: Address,
        meta_map: usize,
        mutable: usize,
    ) -> Option<Self> {
        let words = memory.words(isolate, 256 + meta_map.max(mutable)).ok()?;
        (0..256).find_map(|first| {
            let is_own_map = |map: u64| map % 8 == 1 && memory.u64(Address(map - 1)) == Ok(map);
            let object = Address(words[first + mutable]);
            let page = is_own_map(words[first + meta_map]).then(|| Page::around(binary, memory, object).ok())??;
            let heap = page.heap - isolate;
            (heap < ISOLATE_SIZE).then_some(Self { roots: 8 * first as u64, heap })
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Isolate {
    pub address: Address,
    pub heap: Address,
    pub roots: Address,
}

/// `Heap::gc_state_` and the counts beside it. Both counts rise as a collection starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Collections {
    pub state: u32,
    pub all: u32,
    pub full: u32,
}

impl Collections {
    pub fn is_under_way(self) -> bool {
        (1..=3).contains(&self.state)
    }

    pub fn is_scavenging(self) -> bool {
        self.state == 1
    }

    pub fn is_torn_down(self) -> bool {
        self.state > 3
    }
}

impl Isolate {
    pub fn at(address: Address, offsets: IsolateOffsets) -> Self {
        Self { address, heap: address + offsets.heap, roots: address + offsets.roots }
    }

    pub fn collections(&self, binary: &Binary, memory: &dyn Memory) -> Result<Collections, HeapError> {
        let mut fields = [0; 32];
        memory.read(self.heap + binary.gc_count - 28, &mut fields)?;
        let [state, full, all] = [0, 6, 7].map(|index| u32::from_le_bytes(fields.as_chunks().0[index]));
        if state > 4 || full > all {
            return Err(HeapError::Damaged {
                address: self.heap,
                what: "V8's counts of collections are impossible".into(),
            });
        }
        Ok(Collections { state, all, full })
    }

    /// The thread that runs its JavaScript: the one whose stack has the isolate's limit.
    pub fn thread(&self, memory: &dyn Memory, threads: &[Thread]) -> Option<ThreadId> {
        let floor = memory.pointer(self.address + STACK_LIMIT).ok()? - BELOW_LIMIT;
        let above = threads.iter().filter(|thread| thread.registers.sp() >= floor);
        above.min_by_key(|thread| thread.registers.sp()).map(|thread| thread.id)
    }
}

/// An isolate at one moment.
#[derive(Clone, Debug)]
pub struct Heap {
    /// `main`, or `worker` and the id of its thread.
    pub name: Arc<str>,
    pub isolate: Isolate,
    pub thread: ThreadId,
    pub collections: Collections,
}

/// The isolates that Node has registered with its platform, some of which may be starting or ending.
///
/// `NodePlatform` has a vtable, a mutex, and then an `unordered_map` from isolates, whose nodes form one list.
pub fn registered(binary: &Binary, memory: &dyn Memory) -> Result<Vec<Address>, HeapError> {
    const FIRST_NODE: u64 = 8 + 40 + 16;
    let platform = memory.pointer(binary.platform)?;
    let first = if platform.is_null() { platform } else { memory.pointer(platform + FIRST_NODE)? };
    let nodes = follow_list("Node's list of isolates", first, |node| memory.pointer(node))?;
    nodes.into_iter().map(|node| Ok(memory.pointer(node + 8)?)).collect()
}
