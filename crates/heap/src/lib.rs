//! References, status, walks, verification and graphs over any moving heap.
//!
//! A runtime supplies facts through [`HeapScheme`] (collections) and [`HeapView`] (one still moment).
//! Everything else here is written once, and names no runtime.

mod error;
mod scheme;
mod view;

pub use error::HeapError;
pub use scheme::*;
pub use view::*;
