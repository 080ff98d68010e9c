//! What a runtime says about its native memory.

use std::ops::Range;

use tospace_protocol::{Address, Category, Frame, Tally};
use tospace_symbols::FrameLayout;

/// The names of the categories that are not particular to one runtime.
pub mod category {
    pub const MANAGED_HEAP: &str = "managed heap";
    pub const CLASSES: &str = "classes";
    pub const THREAD_STACKS: &str = "thread stacks";
    pub const CODE: &str = "code";
    pub const GC: &str = "GC";
    pub const FILES: &str = "files";
    pub const STATIC_DATA: &str = "static data";
    pub const SHARED_MEMORY: &str = "shared memory";
    pub const LOADER: &str = "loader";
    pub const MALLOC_IN_USE: &str = "malloc in use";
    pub const MALLOC_FREE: &str = "malloc free";
    pub const MALLOC_METADATA: &str = "malloc metadata";
    pub const POOLED_CHUNKS: &str = "pooled free chunks";
    pub const TRACKING: &str = "tracking";
}

/// A runtime's knowledge of its own native memory.
pub trait NativeFacts: Send + Sync {
    /// Reads the runtime's tables. The target may be running, so bound every list, and leave out what cannot be read.
    fn facts(&self) -> Facts;

    /// The category of a tracked block that has no tag, from its stack, innermost frame first.
    fn categorize(&self, _frames: &[Frame]) -> Option<&'static str> {
        None
    }

    /// Whether one of its [`Facts::counters`] always has the blocks that are allocated under this stack.
    fn is_counted(&self, _frames: &[Frame]) -> bool {
        false
    }

    /// The category of the collected heap.
    fn heap_category(&self) -> &'static str {
        category::MANAGED_HEAP
    }

    /// Whether a frame is of the runtime or its standard library, and so no label for a call site.
    fn is_library_frame(&self, _frame: &Frame) -> bool {
        false
    }

    /// Lets the recorder's stacks go on through the code that the runtime generates. A runtime that is still
    /// starting is asked again.
    fn generated_code(&self) -> Option<&dyn GeneratedCode> {
        None
    }
}

/// The frames of code that belongs to no module, or has no call frame information. It is asked while the target runs.
pub trait GeneratedCode: Send + Sync {
    /// What a return address stands for; `None` if it is not the runtime's. The code must never be unmapped.
    fn returning_to(&self, pc: Address) -> Option<Generated>;

    /// The function that an interpreted frame runs, given the words at its `name_words`.
    fn interpreted(&self, _words: [u64; 2]) -> Option<Frame> {
        None
    }

    /// The function that a [`Generated::Movable`] frame runs. Its thread is waiting.
    fn running_in(&self, _frame_pointer: Address) -> Option<Frame> {
        None
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Generated {
    /// A frame that starts with the usual link to its caller's frame pointer, and that its contents name. Its
    /// caller's stack pointer, and the two words that name it, lie at these offsets from its frame pointer.
    Interpreted { caller_sp: i64, name_words: [i64; 2] },
    /// A linked frame whose function is an object that the collector may move, so it is read while its thread waits.
    /// Where functions share the return address, the word at offset `key` from the frame pointer tells them apart.
    /// `unread` stands for a function that could not be read.
    Movable { key: Option<i64>, unread: Frame },
    /// The functions, inlined ones first. If the layout has no size, the stack ends here.
    Compiled(Vec<Frame>, FrameLayout),
}

/// One reading of a runtime's tables.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Facts {
    /// Where two overlap, the earlier wins. They may lie inside malloc blocks, and need no alignment.
    pub labels: Vec<Label>,
    /// Like `labels`, but they apply only to memory that nothing else names.
    pub fallbacks: Vec<Label>,
    /// Further views of memory that is mapped elsewhere too. They commit nothing, though the kernel counts them in RSS.
    pub aliases: Vec<Range<Address>>,
    pub classes: Option<u64>,
    pub counters: Vec<Counter>,
    /// True if the counters have all the blocks that [`NativeFacts::categorize`] would put in a category.
    pub counts_own_malloc: bool,
    /// What a reader must know about these figures.
    pub notes: Vec<String>,
}

/// A range of addresses, reserved or in use, and what it is for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub range: Range<Address>,
    pub category: String,
    /// Shown in the region map.
    pub name: Option<String>,
}

impl Label {
    pub fn new(range: Range<Address>, category: &str, name: impl Into<String>) -> Self {
        Self { range, category: category.into(), name: Some(name.into()) }
    }
}

/// What the runtime itself has counted of one category's use of malloc.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Counter {
    pub category: String,
    pub malloc: Option<Tally>,
    pub arena: Option<Tally>,
}

impl Counter {
    pub(crate) fn category(self, resident: Option<i64>) -> Category {
        Category { name: self.category, resident, malloc: self.malloc, arena: self.arena, ..Category::default() }
    }
}
