//! Roots, holders, referrers, paths and retained sizes.

use std::path::PathBuf;
use std::sync::Arc;

use crate::{Address, Error, ErrorKind, FindParams, Found, Handle, OffHeapTotal, answers, params, results, words};

params! {
    /// One object, by one of the first four members. With the last three, it is found in the pause that copies the graph.
    pub struct GraphParams {
        pub address: Option<Address>,
        pub handle: Option<Handle>,
        /// Its first instance; for `heap.pathToRoot`, all of them.
        #[serde(rename = "type")]
        pub type_name: Option<String>,
        pub root: Option<String>,
        pub gc: Option<u64>,
        /// One of the `heaps` of `heap.state`, by its name or its thread. By default all are taken together.
        pub heap: Option<String>,
    }

    /// With no objects named, the largest.
    pub struct RetainedParams {
        pub addresses: Option<Vec<Address>>,
        /// Their objects come after those of `addresses`.
        pub handles: Option<Vec<Handle>>,
        #[serde(rename = "type")]
        pub type_name: Option<String>,
        pub root: Option<String>,
        /// How many of the largest, or of the instances of `type`.
        pub limit: Option<u64>,
        /// How many rows `tree` has at most. Unless given, as many as the largest, or 20.
        pub rows: Option<u64>,
        /// Leaves the keys of maps out of paths.
        #[serde(default)]
        pub redact: bool,
        pub gc: Option<u64>,
        /// One of the `heaps` of `heap.state`, by its name or its thread. By default all are taken together.
        pub heap: Option<String>,
    }

    pub struct CompareParams {
        pub path: PathBuf,
        /// For a core, as in `target.openCore`.
        pub executable: Option<PathBuf>,
        pub sysroot: Option<PathBuf>,
        /// With a core: counts all objects, reachable or not.
        #[serde(default)]
        pub garbage: bool,
    }
}

impl From<GraphParams> for RetainedParams {
    fn from(GraphParams { address, handle, type_name, root, gc, heap }: GraphParams) -> Self {
        let (addresses, handles) = (address.map(|it| vec![it]), handle.map(|it| vec![it]));
        Self { addresses, handles, type_name, root, limit: Some(1), gc, heap, ..Self::default() }
    }
}

impl Found {
    /// The addresses that `search` found, or an error if there is none.
    pub fn some(self, search: &FindParams) -> Result<Vec<Address>, Error> {
        let searched =
            if self.completeness.is_complete() { "the heap" } else { "the part of the heap that could be searched" };
        let message = match &search.type_name {
            _ if !self.addresses.is_empty() => return Ok(self.addresses),
            Some(name) => format!("there is no instance of {name} in {searched}"),
            None => format!("{} holds no object", search.root.as_deref().unwrap_or_default()),
        };
        Err(Error::new(ErrorKind::NoObject, message))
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

answers! {
    pub struct Roots {
        pub roots: Vec<Root>,
    }

    pub struct Holders {
        pub holders: Vec<Holder>,
    }

    pub struct Referrers {
        pub referrers: Vec<Link>,
    }

    pub struct RootPath {
        /// Null if nothing keeps the object alive.
        #[serialize_always]
        pub root: Option<Root>,
        /// From the root's object to the one asked about.
        pub path: Vec<Link>,
        /// The path from its last static field or its root, such as `static Shop.orders["a"].lines[3]`.
        pub expression: Option<String>,
        /// For a type. `path` is then that of an instance with the commonest pattern.
        pub instances: Option<Instances>,
    }

    pub struct Retained {
        pub objects: Vec<RetainedObject>,
        /// With no addresses asked: retained bytes by type, largest first.
        pub types: Vec<RetainedType>,
        /// What the objects hold, or with none asked the roots, level by level. A row comes before those below it.
        pub tree: Vec<RetainedRow>,
        /// Bytes that the roots keep alive.
        pub reachable: u64,
        pub off_heap: Option<OffHeapTotal>,
    }
}

results! {
    pub struct Root {
        /// Such as `static`, `stack`, `jni` or `global`.
        pub kind: Arc<str>,
        /// A static or global by name, or a thread and frame. Text that the program made at run time is in quotes.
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

    pub struct Holder {
        pub kind: HolderKind,
        /// Where the word is, unless in a register.
        pub slot: Option<Address>,
        /// Where the word leads, if that is another place in the object than the address asked about.
        pub points_to: Option<Address>,
        /// The heap object or malloc block around the word.
        pub holder: Option<Address>,
        #[serde(rename = "type")]
        pub type_name: Option<Arc<str>>,
        /// The field, register, function, symbol or mapping.
        pub name: String,
        pub thread: Option<u32>,
    }

    /// An object, and the field by which it points onward.
    pub struct Link {
        pub address: Address,
        #[serde(rename = "type")]
        pub type_name: Arc<str>,
        /// The type that a class object stands for, or the name of a thread or a loader in quotes.
        pub name: Option<String>,
        /// Null on the last link of a path.
        #[serialize_always]
        pub field: Option<String>,
        /// On a collection whose internals follow: the entry that the path takes, such as `["a"]`, `[3]` or `[…]`.
        pub key: Option<String>,
        /// True on those internals.
        pub internal: Option<bool>,
        /// True if the field holds its object only until memory runs short, or a finalizer has run.
        pub soft: Option<bool>,
        /// In a path: this many links follow and are left out, as they repeat the ones before or the path is very long.
        pub repeats: Option<u64>,
    }

    pub struct Instances {
        pub count: u64,
        pub reachable: u64,
        /// Commonest first. The rarest of very many patterns are left out.
        pub paths: Vec<MergedPath>,
    }

    pub struct MergedPath {
        /// An expression with no keys, indices or names of threads.
        pub pattern: String,
        pub count: u64,
        /// The instances' own.
        pub bytes: u64,
        /// One of them.
        pub address: Address,
        pub soft: bool,
    }

    /// One object, or siblings of one type. A collection includes its internals, and the head of a list its cells.
    pub struct RetainedRow {
        /// 0 at the top.
        pub depth: u32,
        #[serde(rename = "type")]
        pub type_name: Arc<str>,
        /// As in a link.
        pub name: Option<String>,
        /// The field of the row above that holds them, if there is one.
        pub field: Option<String>,
        pub count: u64,
        pub retained: u64,
        /// The native memory that would be freed too, if there is any.
        pub off_heap: Option<u64>,
        /// The one that retains most.
        pub address: Address,
        /// At the top: the `expression` of its path, or the root that all of them have.
        pub why: Option<String>,
    }

    pub struct RetainedObject {
        pub address: Address,
        #[serde(rename = "type")]
        pub type_name: Arc<str>,
        /// As in a link.
        pub name: Option<String>,
        pub size: u64,
        /// The bytes that would be freed with this object.
        pub retained: u64,
        /// The native memory that would be freed too, if there is any.
        pub off_heap: Option<u64>,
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
        /// The native memory that the instances own themselves, if there is any.
        pub off_heap: Option<u64>,
    }
}
