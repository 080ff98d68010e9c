//! Spaces, status, instances, fields, histograms and verification.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use crate::{Address, Handle, answers, params, results, words};

words! {
    /// Where the collector is in its cycle.
    pub enum Phase {
        /// The runtime has no heap yet.
        Starting,
        #[default]
        Mutating,
        /// The collector is finding what lives; forwarders exist.
        Analyzing,
        /// The verdict is in, and the collector is freeing or sliding.
        Reclaiming,
    }

    pub enum ObjectStatus {
        /// Not yet found dead by the collector.
        Live,
        /// The old copy of a moved object.
        Forwarder,
        Dead,
        /// A collection that could have touched the object went by unobserved.
        Lost,
        #[default]
        Unknown,
    }

    pub enum MemoryStatus {
        Live,
        Free,
        Dead,
        /// Outside the heap.
        #[default]
        None,
    }

    pub enum FindingKind {
        #[default]
        BadHeader,
        BadSize,
        /// A pointer into from-space.
        StalePointer,
        /// A pointer into free memory.
        FreePointer,
        /// A pointer into the middle of an object.
        InteriorPointer,
        /// A pointer to nothing in the heap.
        WildPointer,
        /// A forwarder outside a collection.
        LeftoverForwarder,
        BadRoot,
        /// An old-to-young pointer that the card table or remembered set lacks.
        MissingBarrier,
        /// Native code used a value after a collection without having registered it.
        UnregisteredValue,
        /// Native code left a block's fields unset.
        UninitializedBlock,
        /// Native code used memory that the finaliser of a block which it had not registered had freed.
        UseAfterFinalize,
    }

    /// What a row of a histogram stands for.
    pub enum Grouping {
        #[default]
        Type,
        Loader,
        Package,
    }

    pub enum DumpFormat {
        #[default]
        Core,
        Hprof,
        Heapsnapshot,
        Parquet,
    }
}

params! {
    pub struct AddressesParams {
        pub addresses: Vec<Address>,
        /// The `gc` of the result that the addresses came from.
        pub gc: Option<u64>,
    }

    pub struct AddressParams {
        pub address: Address,
        pub gc: Option<u64>,
    }

    /// Give `type` or `root`.
    pub struct FindParams {
        #[serde(rename = "type")]
        pub type_name: Option<String>,
        /// With `type`: instances of its subtypes too. A type with no instance of its own stands for them anyway.
        #[serde(default)]
        pub subtypes: bool,
        /// With `type`: an expression over an instance's fields that must hold, such as `owner.name == "Ada"`.
        #[serde(rename = "where")]
        pub condition: Option<String>,
        /// With `type`: expressions over an instance's fields, whose values are given in `rows`.
        pub fields: Option<Vec<String>>,
        /// The name of a root or a path from one, such as `Shop.orders`: finds the object that it holds.
        pub root: Option<String>,
        pub limit: Option<u64>,
        /// Also makes handles, in the same pause.
        #[serde(default)]
        pub hold: bool,
        /// One of the `heaps` of `heap.state`, by its name or its thread. By default all are taken together.
        pub heap: Option<String>,
    }

    pub struct EvaluateParams {
        /// A path such as `App.CACHE["k"].tags`, or any other expression.
        pub expression: String,
        /// Names that the expression may use for held objects, such as `$1`.
        pub handles: Option<BTreeMap<String, Handle>>,
        /// The `gc` of the result that addresses in the expression came from.
        pub gc: Option<u64>,
    }

    /// Give `handle` or `address`.
    pub struct ReadObjectParams {
        pub handle: Option<Handle>,
        pub address: Option<Address>,
        pub gc: Option<u64>,
        /// The index of the first field or element, and of the first entry.
        pub start: Option<u64>,
        /// 100 unless given.
        pub count: Option<u64>,
    }

    pub struct HistogramParams {
        #[serde(default)]
        pub by: Grouping,
        /// Counts only what the roots keep alive, which takes the graph.
        #[serde(default)]
        pub reachable: bool,
        /// One of the `heaps` of `heap.state`, by its name or its thread. By default all count together.
        pub heap: Option<String>,
    }

    pub struct DumpParams {
        pub path: PathBuf,
        #[serde(default)]
        pub format: DumpFormat,
        /// Blanks strings, arrays and numbers, and keeps the graph.
        #[serde(default)]
        pub redact: bool,
    }
}

answers! {
    pub struct HeapState {
        pub phase: Phase,
        pub gc_started: u64,
        pub gc_completed: u64,
        pub spaces: Vec<SpaceInfo>,
        /// If threads have heaps of their own, as Node's workers do. The phase and the counts above are of them all.
        #[serde(default)]
        pub heaps: Vec<HeapInfo>,
        /// Where the collector's own structures are.
        pub descriptors: BTreeMap<String, Address>,
    }

    pub struct Statuses {
        pub statuses: Vec<AddressStatus>,
    }

    /// Reaching `limit` does not make it incomplete.
    pub struct Found {
        pub addresses: Vec<Address>,
        pub handles: Option<Vec<Handle>>,
        /// For each address, the values of the `fields` that were asked for.
        pub rows: Option<Vec<Vec<Field>>>,
    }

    pub struct Evaluated {
        pub value: Field,
    }

    pub struct Object {
        pub address: Address,
        #[serde(rename = "type")]
        pub type_name: Arc<str>,
        pub size: u64,
        /// The value as the runtime's language would print it, for strings, boxed values and the like.
        pub text: Option<String>,
        /// How many fields or elements there are in all.
        pub total: u64,
        pub fields: Vec<Field>,
        /// For a collection: how many entries it has in all.
        pub length: Option<u64>,
        /// For a collection: its entries, in the order of its own iterator.
        pub entries: Option<Vec<Entry>>,
        /// The name of that collection, if only the object's layout tells that it is one.
        pub laid_out_as: Option<String>,
    }

    pub struct Histogram {
        /// Of this result as a saved file.
        pub format_version: Option<u32>,
        /// True in the result of `heap.compare`.
        pub growth: Option<bool>,
        /// Present if each row's `type` is a loader or a package.
        pub by: Option<Grouping>,
        /// Most bytes first.
        pub types: Vec<TypeCount>,
        /// Present if only reachable objects were counted.
        pub reachable: Option<ReachableOwners>,
        /// What a reader must know about this runtime's counts.
        #[serde(default)]
        pub notes: Vec<String>,
    }

    pub struct Verified {
        pub findings: Vec<Finding>,
        pub objects: u64,
    }

    pub struct Dumped {
        pub path: PathBuf,
        pub format: DumpFormat,
        pub bytes: u64,
        pub paused_ms: f64,
        pub capture: Option<crate::CaptureInfo>,
    }
}

impl Found {
    pub fn at(addresses: Vec<Address>, completeness: crate::Completeness) -> Self {
        Self { addresses, handles: None, rows: None, completeness }
    }
}

results! {
    pub struct HeapInfo {
        /// `main`, or such as `worker 4251`.
        pub name: Arc<str>,
        pub thread: u32,
        pub collections: u64,
        /// Bytes in use, garbage and free blocks included.
        pub used: u64,
    }

    pub struct SpaceInfo {
        pub name: Arc<str>,
        pub start: Address,
        /// The allocation mark. Where a space fills downwards, the used part lies above it.
        pub top: Address,
        pub end: Address,
        /// Bytes in use.
        pub used: u64,
    }

    pub struct AddressStatus {
        pub address: Address,
        pub object: ObjectStatus,
        pub memory: MemoryStatus,
        /// The space, or outside the heap the mapping.
        pub space: Option<Arc<str>>,
        /// The address of the object around `address`.
        pub origin: Option<Address>,
        /// From `origin`; negative in a header that precedes it.
        pub offset: Option<i64>,
        pub field: Option<String>,
        #[serde(rename = "type")]
        pub type_name: Option<Arc<str>>,
        pub size: Option<u64>,
        /// Where a forwarder's object is now.
        pub forwarded_to: Option<Address>,
        /// Where `address` leads, if it is a coloured pointer. The other members then describe that place.
        pub decoded_to: Option<Address>,
        /// Where `address` leads, read as a forwarding word.
        pub forwarding_word_to: Option<Address>,
        /// Where a forwarding word that survives in dead memory leads. It is evidence, not proof.
        pub stale_forwarding_to: Option<Address>,
        /// How far `address` is into the old copy that has that word, unless it is at its start.
        pub stale_offset: Option<u64>,
        /// The held object that once had this address, or else lay around it.
        pub was: Option<Was>,
        /// Outside the heap: the malloc block, stack or symbol.
        pub native: Option<crate::NativeLocation>,
        /// Why `object` is `unknown`.
        pub reason: Option<String>,
    }

    pub struct Was {
        pub handle: Handle,
        /// How far the address was into the object, unless it was at its start.
        pub offset: Option<u64>,
        /// The collection in which the object left.
        pub gc: u64,
        /// Where it is now; absent if it is dead or lost.
        pub address: Option<Address>,
    }

    pub struct Entry {
        /// In a map.
        pub key: Option<Field>,
        pub value: Field,
    }

    /// An entry of a collection, and the value of an expression, have no `offset` or `size`: both are 0.
    pub struct Field {
        /// `[3]` for an element.
        pub name: String,
        pub offset: i64,
        pub size: u64,
        /// A pointer is an address or null. An integer past 2^53, or a float that is not finite, is a string.
        pub value: serde_json::Value,
        /// True if `value` is a pointer to an object, or null in its place.
        pub pointer: bool,
        /// The type of the object pointed to, else the field's own.
        #[serde(rename = "type")]
        pub type_name: Option<Arc<str>>,
        /// The `text` of the object pointed to, cut short.
        pub text: Option<String>,
    }

    /// In `heap.compare`, `count` and `bytes` are signed differences.
    pub struct TypeCount {
        #[serde(rename = "type")]
        pub type_name: Arc<str>,
        pub count: i64,
        pub bytes: i64,
        /// The class loader, in a histogram by loader or where several define a type of this name.
        pub loader: Option<Address>,
        pub loader_name: Option<Arc<str>>,
    }

    pub struct ReachableOwners {
        /// A collection or an array counts if it retains this many bytes.
        pub minimum: u64,
        /// Most bytes first. One may hold another, and both then count its bytes.
        pub owners: Vec<OwnerSize>,
    }

    /// What the collections and arrays that one field holds retain. In `heap.compare` the figures are differences.
    pub struct OwnerSize {
        /// The application's field, as `Type.field`, or else a root.
        pub holder: String,
        pub count: i64,
        pub bytes: i64,
    }

    pub struct Finding {
        pub kind: FindingKind,
        /// The object that holds the bad word; for a root, the root's own slot.
        pub holder: Option<Address>,
        pub holder_type: Option<Arc<str>>,
        pub offset: Option<i64>,
        /// The field's name, or the root's.
        pub field: Option<String>,
        pub value: Option<Address>,
        /// The last sound object before the holder.
        pub neighbour: Option<Address>,
        pub message: String,
        /// From `check.run`: who did it.
        pub culprit: Option<crate::Culprit>,
        /// From `check.run`: the native function at fault.
        pub function: Option<String>,
        pub file: Option<String>,
        pub line: Option<u32>,
        /// How to mend it.
        pub remedy: Option<String>,
    }
}

impl TypeCount {
    pub fn new(type_name: Arc<str>, count: u64, bytes: u64) -> Self {
        Self { type_name, count: count as i64, bytes: bytes as i64, ..Self::default() }
    }
}
