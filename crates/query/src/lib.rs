//! Paths, conditions and the entries of collections, on any heap.

mod contents;
mod evaluate;
mod find;
mod modules;
mod names;
mod operators;

pub use contents::{Contents, add_entries};
pub use evaluate::{evaluate, find_root};
pub use find::{Search, find};
