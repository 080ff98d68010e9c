//! Java's values and class library, from JDK 8 on.
//!
//! A source of Java objects, such as a JVM's heap or an HPROF file, implements [`Objects`]. A [`Reader`] over it gives
//! the engine's [`Libraries`](tospace_heap::Libraries), and an object's text.

mod class;
mod collections;
pub mod hprof;
mod libraries;
mod objects;
mod reader;
mod spelling;
#[cfg(test)]
mod tests;
mod text;
mod threads;
mod types;

use tospace_heap::HeapError;

pub use self::objects::Objects;
pub use self::reader::Reader;
pub use self::spelling::{quoted, value};
pub use self::threads::{OWNABLE_SYNCHRONIZER, ThreadFacts, VIRTUAL_THREAD};
pub use self::types::{Basic, Declared, descriptor_name, java_name};

type Result<T, E = HeapError> = std::result::Result<T, E>;
