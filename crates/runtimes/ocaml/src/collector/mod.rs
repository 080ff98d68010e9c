//! Where the collector is, and what each of its collections does to the references.

pub mod compaction;
pub mod position;
pub mod steps;
