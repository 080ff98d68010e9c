//! Stock JVMs, through the shipped binary, against what each JVM says of itself.

mod counting;
mod following;
mod jvm;
mod phases;
mod reading;
mod services;
