//! Roots, holders, referrers, paths and retained sizes.

use std::sync::Arc;

use crate::{Address, params, results, words};

params! {
    pub struct RetainedParams {
        /// Absent or empty: the largest objects.
        pub addresses: Option<Vec<Address>>,
        pub limit: Option<u64>,
        pub gc: Option<u64>,
    }
}

words! {
    pub enum HolderKind {
        /// A field of a heap object.
        #[default]
        Field,
        Register,
        Stack,
        Global,
        Malloc,
        /// A word in some other mapping.
        Memory,
    }
}

results! {
    pub struct Roots {
        pub roots: Vec<Root>,
        pub complete: bool,
    }

    pub struct Root {
        /// Such as `static`, `stack`, `jni` or `global`.
        pub kind: Arc<str>,
        /// A static or global by name, or a thread and frame.
        pub name: Arc<str>,
        /// The object held.
        pub address: Address,
        /// Where the root's word is, unless in a register.
        pub slot: Option<Address>,
        pub thread: Option<u32>,
        /// True if the word was found by scanning, and may be no pointer.
        pub conservative: bool,
        /// True if the root does not keep its object alive.
        pub weak: bool,
    }

    pub struct Holders {
        pub holders: Vec<Holder>,
        pub complete: bool,
    }

    pub struct Holder {
        pub kind: HolderKind,
        /// Where the word is, unless in a register.
        pub slot: Option<Address>,
        /// The heap object or malloc block around the word.
        pub holder: Option<Address>,
        #[serde(rename = "type")]
        pub type_name: Option<Arc<str>>,
        /// The field, register, function, symbol or mapping.
        pub name: String,
        pub thread: Option<u32>,
    }

    pub struct Referrers {
        pub referrers: Vec<Link>,
        pub complete: bool,
    }

    /// An object, and the field by which it points onward.
    pub struct Link {
        pub address: Address,
        #[serde(rename = "type")]
        pub type_name: Arc<str>,
        /// Null on the last link of a path.
        #[serialize_always]
        pub field: Option<String>,
        /// In a path: this many links follow and are left out, as they repeat the ones before or the path is very long.
        pub repeats: Option<u64>,
    }

    pub struct RootPath {
        /// Null if nothing keeps the object alive.
        #[serialize_always]
        pub root: Option<Root>,
        /// From the root's object to the one asked about.
        pub path: Vec<Link>,
        pub complete: bool,
    }

    pub struct Retained {
        pub objects: Vec<RetainedObject>,
        /// With no addresses asked: retained bytes by type, largest first.
        pub types: Vec<RetainedType>,
        /// Bytes that the roots keep alive.
        pub reachable: u64,
        pub complete: bool,
    }

    pub struct RetainedObject {
        pub address: Address,
        #[serde(rename = "type")]
        pub type_name: Arc<str>,
        pub size: u64,
        /// The bytes that would be freed with this object.
        pub retained: u64,
        /// The nearest object of this list that dominates this one, which makes the list a tree.
        pub owner: Option<Address>,
        /// With no addresses asked: why an object that has no `owner` is alive.
        pub why: Option<RootPath>,
    }

    pub struct RetainedType {
        #[serde(rename = "type")]
        pub type_name: Arc<str>,
        pub count: u64,
        pub bytes: u64,
        pub retained: u64,
    }
}
