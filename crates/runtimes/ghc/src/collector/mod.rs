//! Following collections: which steps are due, and what becomes of each closure.

pub mod compaction;
pub mod fates;
pub mod steps;
