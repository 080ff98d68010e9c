//! What differs between the V8 of one Node release and the next, and is the same in all builds of each.
//!
//! Offsets are in bytes from an object's untagged start. Those of pages are checked against every page that is read.

/// A page's record: `MemoryChunk` up to Node 22, and from 24 on the metadata that the page points to.
#[derive(Clone, Copy, Debug)]
pub struct PageRecord {
    /// Where a page has the pointer to its record. `None` if the record starts the page.
    pub pointer: Option<u64>,
    pub flags: u64,
    pub heap: usize,
    pub area_start: usize,
    pub area_end: usize,
    pub owner: usize,
    pub high_water_mark: usize,
    pub next: usize,
    pub sweeping: usize,
    /// `ConcurrentSweepingState::kInProgress`.
    pub being_swept: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct Release {
    pub node: u32,
    pub v8: (u32, u32),
    pub page: PageRecord,
    /// The `SkipRoot` bits of the stack, weak roots and the conservative stack.
    pub skipped_roots: u64,
    /// The indices in `ObjectVisitor`'s vtable of `VisitProtectedPointer`, and of `VisitJSDispatchTableEntry`.
    pub visit_protected: &'static [u64],
    pub visit_dispatch_entry: Option<u64>,
    /// `FUNCTION_SCOPE`, which `MODULE_SCOPE` follows.
    pub function_scope: u64,
}

const INLINE_RECORD: PageRecord = PageRecord {
    pointer: None,
    flags: 0,
    heap: 24,
    area_start: 32,
    area_end: 40,
    owner: 72,
    high_water_mark: 64,
    next: 264,
    sweeping: 240,
    being_swept: 2,
};

const SEPARATE_RECORD: PageRecord = PageRecord {
    pointer: Some(8),
    heap: 64,
    area_start: 72,
    area_end: 56,
    owner: 80,
    high_water_mark: 40,
    being_swept: 3,
    ..INLINE_RECORD
};

const NODE_22: Release = Release {
    node: 22,
    v8: (12, 4),
    page: INLINE_RECORD,
    skipped_roots: 1 << 4 | 1 << 7 | 1 << 8,
    visit_protected: &[17],
    visit_dispatch_entry: None,
    function_scope: 2,
};

const NODE_24: Release = Release {
    node: 24,
    v8: (13, 6),
    page: SEPARATE_RECORD,
    visit_protected: &[18, 19],
    visit_dispatch_entry: Some(21),
    function_scope: 4,
    ..NODE_22
};

pub const RELEASES: [Release; 4] = [
    Release {
        node: 20,
        v8: (11, 3),
        page: PageRecord {
            flags: 8,
            heap: 16,
            area_start: 24,
            area_end: 32,
            owner: 64,
            high_water_mark: 56,
            sweeping: 224,
            ..INLINE_RECORD
        },
        skipped_roots: 1 << 3 | 1 << 6 | 1 << 7,
        visit_protected: &[],
        ..NODE_22
    },
    NODE_22,
    NODE_24,
    Release { node: 26, v8: (14, 6), page: PageRecord { next: 256, sweeping: 248, ..SEPARATE_RECORD }, ..NODE_24 },
];
