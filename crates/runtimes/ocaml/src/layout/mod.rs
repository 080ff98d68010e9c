//! How OCaml lays out its blocks, lists and code, by release.

pub mod amd64;
pub mod block;
pub mod lists;
pub mod names;
pub mod release;
