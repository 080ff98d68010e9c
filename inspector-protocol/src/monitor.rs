//! Samples over time, and what grows in them.

use std::collections::BTreeMap;

use crate::{NativeOwner, OwnerSize, Tally, TypeCount, params, results, words};

words! {
    /// What a figure is of.
    pub enum SeriesKind {
        /// Such as the resident set. It has garbage in it, so it is never said to grow.
        #[default]
        Total,
        /// The resident bytes of a category of the census.
        Category,
        /// Blocks in use: all, or those that the runtime counts under a name.
        Malloc,
        /// All that is reachable.
        Live,
        /// The own bytes of a type's reachable instances.
        Type,
        /// What the collections and arrays in one field retain.
        Owner,
        /// The native memory of the reachable objects that one field holds.
        OffHeapOwner,
    }

    pub enum ThresholdKind {
        #[default]
        Heap,
        Memory,
    }
}

params! {
    pub struct MonitorParams {
        /// The time between samples. Unless given it is 10 s, or as much more as keeps the work to 1/200 of the time.
        pub every_ms: Option<u64>,
        /// The time between those that have `live`. Unless given, it keeps that work to 1/200 of the time, or with
        /// `everyMs` to 1/10.
        pub heap_every_ms: Option<u64>,
        /// No sample is begun after this time. A short one shortens the 10 s.
        pub for_ms: Option<u64>,
        /// For what is reachable. A percentage is of the runtime's limit.
        pub heap_threshold: Option<Threshold>,
        /// For what the target's cgroup uses, of its limit. With no limit, for the resident set.
        pub memory_threshold: Option<Threshold>,
    }

    /// Give one.
    #[derive(Copy)]
    pub struct Threshold {
        pub bytes: Option<u64>,
        pub percent: Option<f64>,
    }

    pub struct TrendsParams {
        /// Adds the figures over time.
        #[serde(default)]
        pub series: bool,
    }
}

results! {
    pub struct Sample {
        /// Seconds since 1970, and since the monitor started.
        pub time: f64,
        pub seconds: f64,
        pub rss: Option<i64>,
        pub swapped: Option<i64>,
        pub threads: Option<i64>,
        /// Resident bytes by category, `unaccounted` too.
        pub categories: BTreeMap<String, i64>,
        /// `inUse` and `free` of the census.
        pub malloc_in_use: Option<i64>,
        pub malloc_free: Option<i64>,
        /// What the runtime counts of malloc's blocks, such as `direct memory`.
        pub counted: BTreeMap<String, Tally>,
        pub collections: Option<u64>,
        /// With garbage.
        pub heap: Option<Usage>,
        /// If the target's cgroup has a limit. Page cache that the kernel can drop does not count.
        pub container: Option<Usage>,
        pub live: Option<LiveHeap>,
        pub paused_ms: f64,
        /// Why a part is missing or incomplete.
        pub notes: Vec<String>,
    }

    #[derive(Copy)]
    pub struct Usage {
        pub used: u64,
        pub limit: Option<u64>,
    }

    /// What the roots keep alive. Each list has its largest rows.
    pub struct LiveHeap {
        pub bytes: i64,
        pub objects: i64,
        pub types: Vec<TypeCount>,
        pub owners: Vec<OwnerSize>,
        pub off_heap_owners: Vec<NativeOwner>,
    }

    pub struct ThresholdPassed {
        pub kind: ThresholdKind,
        pub bytes: u64,
        pub threshold: u64,
    }

    pub struct Trends {
        /// What rises steadily, up to the last sample. Fastest first. One leak may show as its type, its owner and more.
        pub growing: Vec<Trend>,
        /// What has risen most, but not steadily, as in a warm-up.
        pub unsteady: Vec<Trend>,
        pub seconds: f64,
        pub samples: u64,
        /// Those with `live`.
        pub heap_samples: u64,
        pub series: Option<Vec<Series>>,
        /// What could not be judged, and why.
        pub notes: Vec<String>,
    }

    pub struct Trend {
        pub name: String,
        pub kind: SeriesKind,
        pub bytes_per_hour: i64,
        /// In the last sample.
        pub bytes: i64,
        /// The time that the rate is taken over.
        pub seconds: f64,
    }

    pub struct Series {
        pub name: String,
        pub kind: SeriesKind,
        pub points: Vec<Point>,
    }

    /// A run of samples.
    #[derive(Copy)]
    pub struct Point {
        /// The time of the lowest, since the monitor started.
        pub seconds: f64,
        pub low: i64,
        pub high: i64,
    }
}
