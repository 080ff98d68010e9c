//! Node.js, against what the program and V8's own snapshots say.

mod busy;
mod cores;
mod following;
mod graph;
mod leaks;
mod native;
mod reading;
mod shop;
mod snapshots;
