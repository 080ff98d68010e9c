//! The files that tospace writes for users, and the ones that they keep and give back.

mod output;
mod stored;

pub use output::{Draft, write_failed, write_private};
pub use stored::read_stored;
