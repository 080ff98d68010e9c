//! `heap.waste`.

use std::sync::Arc;

use crate::{Address, answers, params, results, words};

words! {
    pub enum WasteKind {
        /// All but one of each set of equal strings.
        #[default]
        DuplicateStrings,
        /// All but one of each set of equal arrays of numbers, other than a string's.
        DuplicateArrays,
        /// Collections with no entry, and their arrays.
        EmptyCollections,
        /// The unused slots of collections that use less than a third of theirs.
        SparseCollections,
        /// Objects that hold one number each.
        Boxes,
    }
}

params! {
    pub struct WasteParams {
        /// Leaves out each `example`.
        #[serde(default)]
        pub redact: bool,
        /// One of the `heaps` of `heap.state`, by its name or its thread. By default all are taken together.
        pub heap: Option<String>,
    }
}

answers! {
    pub struct Waste {
        /// Of what is reachable, most bytes first.
        pub items: Vec<WasteItem>,
        /// Of all the items.
        pub bytes: u64,
    }
}

results! {
    pub struct WasteItem {
        pub kind: WasteKind,
        /// What could be saved.
        pub bytes: u64,
        pub count: u64,
        /// The application's nearest field, as `Type.field`, or else a static field or a root.
        pub holder: String,
        /// The object that stands for the largest part of `bytes`, and its type.
        pub address: Address,
        #[serde(rename = "type")]
        pub type_name: Arc<str>,
        /// For duplicates: that object's text.
        pub example: Option<String>,
    }
}
