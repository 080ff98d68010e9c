//! References, status, walks and verification over any moving heap.
//!
//! A runtime supplies facts through [`HeapScheme`] (collections) and [`HeapView`] (one snapshot).
//! Everything else here is written once, and names no runtime.

mod by_type;
mod count_ahead;
mod decoder;
mod error;
mod extents;
mod histogram;
mod holders;
mod libraries;
mod list;
mod locate;
mod names;
mod off_heap;
mod references;
mod roots;
mod scheme;
mod starts;
mod status;
mod tabulate;
pub mod toy;
mod trace;
mod tracker;
mod untyped;
mod value;
mod verify;
mod view;
pub mod walk;

pub use by_type::ByType;
pub use count_ahead::{CountAhead, Uncounted};
pub use decoder::*;
pub use error::HeapError;
pub use extents::vet_extents;
pub use histogram::{Counted, histogram, histogram_by, instances};
pub use holders::{Needle, holders};
pub use libraries::*;
pub use list::{MOST_LINKS, follow_list, follow_ring};
pub use locate::{Located, StartTable, locate, object_at};
pub use names::{base_name, object_name, suggest};
pub use off_heap::{Claim, Level, MallocBlocks, OffHeap};
pub use references::{
    Change, Changes, Checkpoint, FateSource, FormerOccupant, FoundObject, HandleFormat, HandleKey, Held, Owner,
    References, Totals,
};
pub use roots::{find_root, roots};
pub use scheme::*;
pub use starts::{Run, Starts};
pub use status::{mapping_name, read_object, status_at};
pub use tabulate::{HISTOGRAM_FORMAT, growth, tabulate};
pub use trace::{CHUNK, Marks, Trace, TraceRoots, trace};
pub use tracker::{Candidate, Cycle, Tracker};
pub use untyped::{LaidOutAs, Leads, UntypedCollections};
pub use value::{Field, Value};
pub use verify::verify;
pub use view::*;
pub use walk::{KNOWN_HEAD, Scanner, WalkHints};
