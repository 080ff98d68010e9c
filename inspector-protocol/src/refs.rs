//! Handles, their history, watchpoints and the session statistics.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::{Address, ObjectStatus, Phase, params, results, words};

/// An opaque name for an object, which stays good while the collector moves it. It belongs to one client.
#[derive(
    Clone,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    serde::Serialize,
    serde::Deserialize,
    schemars::JsonSchema,
)]
pub struct Handle(#[schemars(with = "String")] pub compact_str::CompactString);

impl std::fmt::Display for Handle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&self.0)
    }
}

words! {
    /// A reference's state, which is finer than its status.
    pub enum RefState {
        #[default]
        Live,
        /// In from-space, not yet copied.
        From,
        /// A copy whose old place is unknown.
        To,
        /// A copy whose old place is known.
        FromTo,
        Forwarder,
        Dead,
        Lost,
    }
}

params! {
    pub struct HandlesParams {
        pub handles: Vec<Handle>,
    }

    /// Give `field` or `offset`.
    pub struct WatchParams {
        pub handle: Handle,
        pub field: Option<String>,
        pub offset: Option<i64>,
    }

    pub struct StatsParams {
        /// Adds the count of references in each state.
        #[serde(default)]
        pub verbose: bool,
    }
}

results! {
    pub struct Handles {
        /// Null where there is no object.
        pub handles: Vec<Option<Handle>>,
    }

    pub struct Refs {
        pub refs: Vec<Ref>,
    }

    pub struct Ref {
        pub handle: Handle,
        pub status: ObjectStatus,
        pub state: RefState,
        pub address: Option<Address>,
        #[serde(rename = "type")]
        pub type_name: Arc<str>,
        pub forwarded_from: Option<Address>,
        pub forwarded_to: Option<Address>,
        /// The older handle of the same object, where both copies of it got one.
        pub same_as: Option<Handle>,
        /// Why the status is `lost` or `unknown`.
        pub reason: Option<String>,
    }

    pub struct Histories {
        pub histories: Vec<History>,
    }

    pub struct History {
        pub handle: Handle,
        pub status: ObjectStatus,
        /// Oldest first. The object stayed where it was in the collections between two entries.
        pub entries: Vec<HistoryEntry>,
    }

    pub struct HistoryEntry {
        /// The collection that put the object here; for the first entry, the count when it was first held.
        pub gc: u64,
        /// Absent where the object died or was lost.
        pub address: Option<Address>,
        /// True if moves just before this entry are not on record.
        pub gap: bool,
    }

    /// What one collection did to this client's handles.
    pub struct Collected {
        pub gc: u64,
        pub moved: Vec<Move>,
        pub died: Vec<Handle>,
        pub lost: Vec<Handle>,
        /// Present if moves were left out because the client read too slowly: how many collections since the last
        /// notification got none. `ref.get` is still right.
        pub skipped: Option<u64>,
    }

    pub struct Move {
        pub handle: Handle,
        pub from: Address,
        pub to: Address,
    }

    pub struct Watch {
        pub handle: Handle,
        pub field: Option<String>,
        pub offset: i64,
        pub size: u64,
    }

    /// A watchpoint ended with its object.
    pub struct WatchEnded {
        #[serde(flatten)]
        pub watch: Watch,
        pub status: ObjectStatus,
    }

    pub struct Stats {
        /// The runtime and its collector.
        pub scheme: String,
        pub phase: Phase,
        pub gc_completed: u64,
        /// References in the maps.
        pub mapped: u64,
        /// Moves of held objects.
        pub forwarded: u64,
        /// Held objects found dead.
        pub collected: u64,
        /// Forwarders that ended with their analysis.
        pub forwarders_ended: u64,
        /// Held objects lost to a collection that went by unobserved.
        pub lost: u64,
        /// Hidden stops that are armed now.
        pub stops_armed: u64,
        /// Hidden stops taken so far.
        pub stops_taken: u64,
        pub spaces: Vec<SpaceStats>,
        /// With `verbose`: mapped references in each state.
        pub states: Option<BTreeMap<RefState, u64>>,
    }

    pub struct SpaceStats {
        pub name: Arc<str>,
        pub size: u64,
        pub used: u64,
        /// `used` over `size`, from 0 to 1.
        pub share: f64,
        /// Mapped references by status.
        pub mapped: BTreeMap<ObjectStatus, u64>,
    }
}
