//! Native memory. Figures are signed, because a diff has the shape of a snapshot.

use std::path::PathBuf;

use crate::{Address, Frame, params, results, words};

words! {
    pub enum TrackMode {
        #[default]
        Sampled,
        Exact,
        Off,
    }
}

params! {
    pub struct SnapshotParams {
        /// Adds the region map and call sites. The default while tracking.
        pub detail: Option<bool>,
    }

    pub struct TrackParams {
        #[serde(default)]
        pub mode: TrackMode,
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

    pub struct NameParams {
        pub name: String,
    }
}

results! {
    pub struct Snapshot {
        /// Null for a core.
        #[serialize_always]
        pub rss: Option<i64>,
        #[serialize_always]
        pub unaccounted: Option<i64>,
        pub threads: i64,
        #[serialize_always]
        pub classes: Option<i64>,
        pub malloc: MallocTotals,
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
        /// Null under an allocator that cannot be walked.
        #[serialize_always]
        pub in_use: Option<i64>,
        #[serialize_always]
        pub free: Option<i64>,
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
        pub bytes: i64,
        pub count: i64,
        /// Innermost first.
        pub frames: Vec<Frame>,
    }

    pub struct RegionSite {
        pub reserved: i64,
        pub committed: i64,
        pub frames: Vec<Frame>,
    }

    pub struct Tracking {
        pub mode: TrackMode,
    }

    pub struct BaselineInfo {
        pub name: Option<String>,
        pub path: Option<PathBuf>,
        pub detail: bool,
        pub rss: Option<i64>,
    }

    pub struct Baselines {
        pub baselines: Vec<BaselineInfo>,
    }
}
