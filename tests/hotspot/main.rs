//! Stock JVMs, through the shipped binary, against what each JVM says of itself.

mod concurrent;
mod counting;
mod following;
mod hprof;
mod jvm;
mod out_of_memory;
mod phases;
mod reading;
mod services;
mod unknown_release;
