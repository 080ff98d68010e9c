//! Native memory that managed objects own.

use std::sync::Arc;

use crate::{Address, answers, results};

answers! {
    pub struct OffHeapOwners {
        /// Largest first. No byte counts in two.
        pub owners: Vec<NativeOwner>,
    }
}

results! {
    /// Objects of one type that are held in one way.
    pub struct NativeOwner {
        #[serde(rename = "type")]
        pub type_name: Arc<str>,
        /// The application's field, as `Type.field`, or else a root. In brackets if there is neither.
        pub holder: String,
        pub count: u64,
        /// Off the heap.
        pub bytes: u64,
        /// What the memory is, such as `direct buffer`, `pool` or `zlib stream`.
        pub kind: String,
        /// True if all that is known is that a word in each object points to a malloc block.
        pub likely: bool,
        /// False for garbage that has not been collected.
        pub reachable: bool,
        /// The part of `bytes` that they keep and do not use, such as what is free in a pool.
        pub unused: u64,
        /// The object that owns most.
        pub address: Address,
    }

    /// The native memory that reachable objects are known to own, without mapped files.
    pub struct OffHeapTotal {
        pub bytes: u64,
        /// Why some is left out.
        pub notes: Vec<String>,
    }
}
