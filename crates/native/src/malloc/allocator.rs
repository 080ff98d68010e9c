//! What tospace needs from each allocator.

use tospace_job::Interrupted;

use super::inventory::{Context, Framing, Inventory};

/// An allocator whose static data was found.
pub(super) trait Allocator {
    fn framing(&self) -> Framing {
        Framing::NONE
    }

    /// Reports the allocator's regions, and accounts for each byte of its heaps once. The target may be running or
    /// damaged: bound every list, and report what cannot be parsed as a flaw.
    fn walk(&self, context: &Context, out: &mut Inventory) -> Result<(), Interrupted>;
}

/// An allocator, `None` if it has not been initialised, or why it cannot be walked.
pub(super) type Found = Result<Option<Box<dyn Allocator>>, String>;

/// Refuses a version whose structures have not been checked against its source.
pub(super) fn require_version(name: &str, found: Option<String>, known: &str) -> Result<(), String> {
    match found {
        Some(version) if version == known => Ok(()),
        Some(version) => Err(format!("this is {name} {version}, and tospace walks only {name} {known}")),
        None => Err(format!("the version of {name} is not in its file, and tospace walks only {name} {known}")),
    }
}
