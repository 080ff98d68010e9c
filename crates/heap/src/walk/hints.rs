//! What a decoder may add to make the walker faster, or surer of where cells resume after damage.

use tospace_protocol::Address;

use super::scan::{scan_cells, scan_implicit};
use super::{CONVINCING_RUN, Entry, Scanned, Window};
use crate::{Decoder, HeapError, TypeId};

/// The bytes from a cell's start that [`WalkHints::known_object`] is shown.
pub const KNOWN_HEAD: usize = 40;

/// Every default is right for every heap.
pub trait WalkHints {
    /// The type and size of a usual object, where the caches alone can tell, and stray bytes seldom pass for one.
    /// It must agree with [`Decoder::cell`], and the size must be aligned, above zero and below 2^56.
    ///
    /// With it the walker follows several runs of cells at once, and so hides the wait for each size. That pays if
    /// nearly every cell is answered here, with no branch on its type.
    #[inline]
    fn known_object(&self, _start: Address, _head: &[u8; KNOWN_HEAD]) -> Option<(TypeId, u64)> {
        None
    }

    /// Whether all objects of a type have the same slots. The walker then asks for them once.
    fn has_fixed_slots(&mut self, _type_id: TypeId) -> bool {
        false
    }

    /// A word with none of these bits set is as [`Shape::pointers`](crate::Shape::pointers) says, so the walker does not
    /// ask [`Decoder::edge`] about it.
    fn bits_to_decode(&self) -> u64 {
        u64::MAX
    }

    /// The start of a cell at or shortly before `address`, in its extent, if the runtime's own tables know of one.
    fn cell_before(&self, _address: Address) -> Option<Address> {
        None
    }

    /// So many cells in a row are surely real ones. Past damage the walker resumes at such a run, so two faults that
    /// lie closer than this are taken for one.
    fn convincing_run(&self) -> usize {
        CONVINCING_RUN
    }

    /// So many at the start of such a run may be false ones that lead into the true cells. They are left unparsed.
    fn doubtful_cells(&self) -> usize {
        0
    }
}

/// A decoder with the walker's inner loops compiled into it. Every [`Decoder`] that has [`WalkHints`] is one.
pub trait Scanner: Decoder + WalkHints {
    /// Parses cells that start in `from..until`: at least one, if the window has its head.
    fn scan_cells(&mut self, window: &Window, from: Address, until: Address, into: &mut [Entry]) -> Scanned;

    /// The implicit references of each entry, with its index. It goes on past a failure, and gives the first.
    fn scan_implicit(
        &mut self,
        window: &Window,
        entries: &[Entry],
        into: &mut Vec<(usize, Address)>,
    ) -> Result<(), HeapError>;
}

impl<D: Decoder + WalkHints> Scanner for D {
    fn scan_cells(&mut self, window: &Window, from: Address, until: Address, into: &mut [Entry]) -> Scanned {
        scan_cells(self, window, from, until, into)
    }

    fn scan_implicit(
        &mut self,
        window: &Window,
        entries: &[Entry],
        into: &mut Vec<(usize, Address)>,
    ) -> Result<(), HeapError> {
        scan_implicit(self, window, entries, into)
    }
}
