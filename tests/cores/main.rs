//! Cores, dumps and backtraces, through the shipped binary.

mod backtraces;
mod corpse;
mod dumps;
mod files;
mod memory;
mod runtimes;
mod snapshots;
mod stored;
