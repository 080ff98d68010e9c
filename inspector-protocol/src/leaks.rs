//! The suspects of a leak, and class loaders.

use std::sync::Arc;

use crate::{Address, Link, OffHeapTotal, Root, TypeCount, answers, params, results, words};

/// What answers call the runtime's own class loader, which is no object.
pub const BUILT_IN_LOADER: &str = "the boot loader";

params! {
    pub struct LeaksParams {
        /// Leaves the keys of maps out of paths.
        #[serde(default)]
        pub redact: bool,
        /// One of the `heaps` of `heap.state`, by its name or its thread. By default all are taken together.
        pub heap: Option<String>,
    }
}

words! {
    pub enum SuspectKind {
        /// Entries of a collection or an array, or cells of a list.
        #[default]
        Collection,
        ThreadLocal,
        /// Loaders that were closed, or are copies of each other, and cannot be unloaded.
        ClassLoader,
        FinalizerQueue,
        /// What a local variable holds.
        Thread,
        /// Like objects that one field holds in many others.
        Group,
        Object,
    }
}

answers! {
    pub struct Leaks {
        /// Largest first. No byte counts in two.
        pub suspects: Vec<Suspect>,
        /// Bytes that the roots keep alive.
        pub reachable: u64,
        pub off_heap: Option<OffHeapTotal>,
    }

    pub struct Loaders {
        /// Most retained first.
        pub loaders: Vec<ClassLoader>,
        pub reachable: u64,
    }
}

results! {
    pub struct Suspect {
        pub kind: SuspectKind,
        /// One sentence: what accumulates, how much, in what, and held by which field.
        pub summary: String,
        pub retained: u64,
        /// Of the reachable bytes, from 0 to 1.
        pub share: f64,
        /// The native memory that it owns, if there is any.
        pub off_heap: Option<u64>,
        /// The collection, loader or other object; the largest, if there are several.
        pub address: Address,
        #[serde(rename = "type")]
        pub type_name: Arc<str>,
        /// The application's field, as `Type.field`, or else a root.
        pub holder: String,
        /// What accumulates, with the bytes that those objects retain.
        pub items: TypeCount,
        /// `root`, `path` and `expression` are those of `heap.pathToRoot` for `address`.
        pub root: Root,
        pub path: Vec<Link>,
        pub expression: String,
        /// The largest types of all that is retained, by their objects' own bytes.
        pub contents: Vec<TypeCount>,
    }

    pub struct ClassLoader {
        /// Absent, as `type` is, for the runtime's own loader.
        pub address: Option<Address>,
        #[serde(rename = "type")]
        pub type_name: Option<Arc<str>>,
        /// In quotes.
        pub name: Option<String>,
        pub classes: u64,
        /// The reachable instances of its classes.
        pub instances: u64,
        /// The own bytes of those instances.
        pub bytes: u64,
        /// What it, its classes and their instances dominate, less what those of another loader do below them.
        pub retained: u64,
        /// True if it has been closed, or its application stopped.
        pub closed: bool,
        /// False if the next collection of classes can unload it.
        pub reachable: bool,
        /// The `expression` of its path.
        pub why: Option<String>,
    }
}
