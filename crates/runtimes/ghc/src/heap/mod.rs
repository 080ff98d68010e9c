//! Finding the closures of one snapshot.
//!
//! GHC's heap cannot simply be walked. An evaluated thunk or a shrunk array leaves slop behind it, which the runtime never
//! clears, and the nursery is full of both. So generation 0 is traced from the roots and the remembered set, as a minor
//! collection would. Older blocks were filled by the collector and have little slop, so they are walked.

pub mod blocks;
pub mod cells;
pub mod reach;
pub mod roots;
pub mod threads;

use tospace_target::Address;

use crate::layout::rts::forwardee;
use crate::program::stages::Stage;
use crate::program::threads::Mutator;

/// What the threads and the collector are in the middle of.
#[derive(Default)]
pub struct GcState {
    pub stage: Stage,
    /// The oldest generation of the collection under way.
    pub oldest: u16,
    pub is_compacting: bool,
    pub mutators: Vec<Mutator>,
}

impl GcState {
    /// Where a header says that the copy is. Between collections such a word is a pointer with the tag 1.
    #[inline]
    pub fn forwardee(&self, header: u64) -> Option<Address> {
        forwardee(header).filter(|_| self.stage.changes_lists())
    }
}
