//! Native memory. Figures are signed, because a diff has the shape of a snapshot.

use std::path::PathBuf;
use std::sync::Arc;

use crate::{Address, Frame, params, results, words};

words! {
    pub enum TrackMode {
        #[default]
        Sampled,
        Exact,
        Off,
    }

    pub enum NativeKind {
        #[default]
        Malloc,
        Stack,
        Symbol,
        /// A part of a program or library that no symbol covers.
        Module,
        /// A slot through which native code refers to an object, such as a JNI handle.
        Handle,
    }

    pub enum ProfileFormat {
        /// A gzipped `profile.proto`.
        #[default]
        Pprof,
        /// One line for each stack, outermost frame first, and then its bytes.
        Folded,
    }
}

params! {
    pub struct SnapshotParams {
        /// Adds the region map and call sites. The default while tracking.
        pub detail: Option<bool>,
        /// Adds the malloc blocks that nothing points to. The target is paused while all its memory is scanned.
        #[serde(default)]
        pub unreachable: bool,
    }

    pub struct TrackParams {
        #[serde(default)]
        pub mode: TrackMode,
        /// Goes ahead in a process whose seccomp filter cannot be shown to allow the recorder's system calls.
        #[serde(default)]
        pub trust_seccomp: bool,
    }

    /// Give `name`, to keep the baseline in the session, or `path`.
    pub struct BaselineParams {
        pub name: Option<String>,
        pub path: Option<PathBuf>,
        pub detail: Option<bool>,
    }

    /// Give `name` or `path`.
    pub struct DiffParams {
        pub name: Option<String>,
        pub path: Option<PathBuf>,
    }

    pub struct ExportParams {
        pub path: PathBuf,
        #[serde(default)]
        pub format: ProfileFormat,
    }

    pub struct NameParams {
        pub name: String,
    }
}

results! {
    pub struct Census {
        /// Null for a core.
        #[serialize_always]
        pub rss: Option<i64>,
        #[serialize_always]
        pub unaccounted: Option<i64>,
        /// The address space that has no name, and the part of it that may be accessed. A core has these too.
        pub unaccounted_reserved: Option<i64>,
        pub unaccounted_committed: Option<i64>,
        /// Bytes in swap, which `rss` leaves out.
        pub swapped: Option<i64>,
        pub threads: i64,
        #[serialize_always]
        pub classes: Option<i64>,
        pub malloc: MallocTotals,
        /// If it was asked for, and the allocator can be walked.
        pub unreachable: Option<Unreachable>,
        /// What the recorder has seen, while it runs.
        pub tracked: Option<Tracked>,
        pub lost_records: i64,
        pub categories: Vec<Category>,
        pub map: Option<Vec<Region>>,
        pub sites: Option<Vec<Site>>,
        pub region_sites: Option<Vec<RegionSite>>,
        /// What a reader must know about these figures.
        pub notes: Vec<String>,
    }

    pub struct MallocTotals {
        pub allocator: String,
        /// False if a part of the heap is left out. The notes say why.
        pub complete: Option<bool>,
        /// Blocks with their headers. Null under an allocator that cannot be walked.
        #[serialize_always]
        pub in_use: Option<i64>,
        /// Free but resident. In a core, all that is free.
        #[serialize_always]
        pub free: Option<i64>,
        /// All that is free and not yet given back, resident or not.
        pub free_committed: Option<i64>,
        pub blocks: Option<i64>,
        /// The part of `inUse` that has mappings of its own.
        pub mapped: Option<i64>,
        pub arenas: Option<i64>,
        /// Blocks in use, smallest first.
        pub sizes: Option<Vec<SizeClass>>,
    }

    /// The blocks in use that no chain of pointers leads to from a register, a stack or any memory outside malloc's.
    pub struct Unreachable {
        /// False if some memory could not be scanned. The notes say why.
        pub complete: bool,
        pub bytes: i64,
        pub count: i64,
        /// Smallest first.
        pub sizes: Vec<SizeClass>,
        /// One block of each of `sizes`.
        pub examples: Vec<Address>,
    }

    /// What an address outside the managed heap lies in.
    pub struct NativeLocation {
        pub kind: NativeKind,
        /// The allocator, thread, symbol or module, or the kind of handle.
        pub name: Option<String>,
        pub start: Address,
        pub offset: u64,
        /// For a malloc block, the bytes that the program may use.
        pub size: u64,
        /// For a malloc block. A freed block may have been merged with its free neighbours.
        pub free: Option<bool>,
        /// For a stack, unless its thread has ended, and for a local handle.
        pub thread: Option<u32>,
        /// For a handle. False if it was deleted, or its call has returned, and the slot has not been used again.
        pub valid: Option<bool>,
        /// For a valid handle, unless it is weak and its object has been collected.
        pub object: Option<Address>,
        #[serde(rename = "type")]
        pub type_name: Option<Arc<str>>,
    }

    /// Blocks whose size, with its header, is from `min` to `max`.
    #[derive(Copy)]
    pub struct SizeClass {
        pub min: u64,
        pub max: u64,
        pub bytes: i64,
        pub count: i64,
    }

    /// Live blocks that were allocated since tracking began, at the sizes asked for.
    pub struct Tracked {
        /// `sampled` if any figure is an estimate.
        pub mode: TrackMode,
        pub bytes: i64,
        pub count: i64,
        pub peak_bytes: i64,
    }

    pub struct Category {
        pub name: String,
        pub reserved: i64,
        pub committed: i64,
        #[serialize_always]
        pub resident: Option<i64>,
        pub regions: i64,
        pub malloc: Option<Tally>,
        pub arena: Option<Tally>,
    }

    #[derive(Copy)]
    pub struct Tally {
        pub bytes: i64,
        pub count: i64,
    }

    pub struct Region {
        pub start: Address,
        pub end: Address,
        pub category: String,
        pub committed: i64,
        pub resident: Option<i64>,
        pub name: Option<String>,
    }

    pub struct Site {
        pub category: String,
        pub bytes: i64,
        pub count: i64,
        /// Innermost first.
        pub frames: Vec<Frame>,
        /// The index in `frames` of the innermost that is of the application, and not of the system or the runtime.
        pub application_frame: Option<u32>,
    }

    pub struct RegionSite {
        pub category: String,
        pub reserved: i64,
        pub committed: i64,
        pub frames: Vec<Frame>,
        /// As in a site of blocks.
        pub application_frame: Option<u32>,
    }

    pub struct Tracking {
        pub mode: TrackMode,
        /// True if the recorder was running before this request.
        pub was_tracking: bool,
    }

    pub struct BaselineInfo {
        pub name: Option<String>,
        pub path: Option<PathBuf>,
        pub detail: bool,
        pub rss: Option<i64>,
    }

    pub struct Exported {
        pub path: PathBuf,
        pub sites: u64,
    }

    pub struct Baselines {
        pub baselines: Vec<BaselineInfo>,
    }
}

impl std::ops::AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.count = self.count.saturating_add(other.count);
    }
}
