//! `Process` and `Tracer` on a real process.

mod awkward;
mod copies;
mod injection;
mod killed;
mod launched;
mod pauses;
mod reading;
mod traps;
mod waits;
