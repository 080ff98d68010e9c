//! How GHC 9.0.2 lays out its data on x86-64, without profiling and with info tables next to the code.

pub mod info;
pub mod members;
pub mod rts;
pub mod z_encoding;
