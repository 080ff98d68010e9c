//! What the load barrier of a concurrent collector does: it turns a reference into its object's present address.

use tospace_heap::HeapError;
use tospace_protocol::Address;

use crate::Result;

/// The barrier as it stands in one snapshot. Unlike the JVM's, it moves nothing: an object that has not been copied yet
/// is at its old address.
pub trait LoadBarrier: Send + Sync {
    /// Where a reference in a field or a global handle leads, once it is decompressed. `None` for null.
    fn resolve(&self, reference: u64) -> Option<Address>;

    /// The same for a reference in a frame, which takes the colour of the frame unless it has its own. Null stays null.
    fn resolve_uncoloured(&self, address: Address, colour: u64) -> Address;

    /// The colours of the frames of a `JavaThread`.
    fn stack_colours(&self, _thread: Address) -> Result<StackColours> {
        Ok(StackColours::default())
    }

    /// Where the collector's tables say that an object which was at an address went.
    fn forwardee(&self, address: Address) -> Option<Address>;

    /// Whether objects can move before the count of collections changes.
    fn is_relocating(&self) -> bool;

    /// Why some reference could not be resolved, if that has happened.
    fn failure(&self) -> Option<&HeapError>;
}

/// ZGC brings a stack up to date frame by frame, from the innermost, so its parts are of different ages.
#[derive(Clone, Debug, Default)]
pub struct StackColours {
    /// Each colour, newest first, with the stack pointer of the outermost frame that has it. The last has all the rest.
    pub parts: Vec<(u64, Address)>,
    /// True if some thread is in the middle of a frame, whose references may then have either of two colours.
    pub is_changing: bool,
}

impl StackColours {
    /// The colours that the caller of a frame can have, given a place in that frame. Null gives those of the innermost
    /// frame, and of the thread's handles.
    pub fn beyond(&self, callee: Address) -> impl Iterator<Item = u64> {
        self.from(callee).take(if self.is_changing { usize::MAX } else { 1 })
    }

    /// The likeliest of those.
    pub fn of_caller(&self, callee: Address) -> u64 {
        self.beyond(callee).next().unwrap_or_default()
    }

    /// The colours that a word of the stack can have, in a frame whose start is not known.
    pub fn around(&self, slot: Address) -> impl Iterator<Item = u64> {
        let has_all = self.is_changing || self.parts.first().is_some_and(|&(_, limit)| slot >= limit);
        self.from(Address::NULL).take(if has_all { usize::MAX } else { 1 })
    }

    fn from(&self, callee: Address) -> impl Iterator<Item = u64> {
        let passed = self.parts.iter().take_while(|&&(_, limit)| callee >= limit && !self.is_changing).count();
        let parts = &self.parts[passed.min(self.parts.len().saturating_sub(1))..];
        parts.iter().map(|&(colour, _)| colour).chain(parts.is_empty().then_some(0))
    }
}
