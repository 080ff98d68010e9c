//! Where the objects are: isolates, their spaces and their pages.

mod isolate;
mod page;
mod spaces;

pub use self::isolate::{Collections, Heap, Isolate, IsolateOffsets, registered};
pub use self::page::{Age, MarkBits, Page, Sweeping, age, page_of};
pub use self::spaces::{SpaceKind, allocation_areas, spaces};
