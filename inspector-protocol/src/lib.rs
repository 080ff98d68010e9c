//! Wire types, framing and a client for the tospace protocol: JSON-RPC 2.0 with `Content-Length` framing.
//!
//! The types here are also the vocabulary of the engine, so that an answer is built once and never converted.
//! Their doc comments become the descriptions in the OpenRPC document.

mod address;
mod at;
mod check;
mod client;
mod completeness;
mod error;
pub mod frame;
mod graph;
mod heap;
mod leaks;
pub mod limits;
pub mod message;
pub mod methods;
mod monitor;
mod native;
mod off_heap;
pub mod openrpc;
mod refs;
mod spelling;
mod target;
mod threads;
mod waste;

pub use address::{Address, ParseAddressError};
pub use check::*;
pub use client::{Client, Notice, Pending, Reply, decode};
pub use completeness::{Completeness, Gap};
pub use error::{Error, ErrorKind};
pub use graph::*;
pub use heap::*;
pub use leaks::*;
pub use monitor::*;
pub use native::*;
pub use off_heap::*;
pub use refs::*;
pub use spelling::{RootClass, named};
pub use target::*;
pub use threads::*;
pub use waste::*;

/// Rises only when a client written against an earlier value would break.
pub const PROTOCOL_VERSION: u32 = 1;

/// Declares params: camelCase, and a misspelt member is an error rather than a silent default.
macro_rules! params {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        $item
    )*};
}

/// Declares results and their parts: camelCase, and open to new members.
macro_rules! results {
    ($($item:item)*) => {$(
        #[serde_with::skip_serializing_none]
        #[derive(Clone, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "camelCase")]
        $item
    )*};
}

/// Declares results that read a heap. Each gets a [`Completeness`], as the members `complete` and `gaps`.
macro_rules! answers {
    ($($(#[$meta:meta])* pub struct $name:ident { $($members:tt)* })*) => {$(
        #[serde_with::skip_serializing_none]
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "camelCase")]
        $(#[$meta])*
        pub struct $name {
            $($members)*
            #[serde(flatten)]
            pub completeness: $crate::Completeness,
        }
    )*};
}

/// Declares closed sets of words: kebab-case on the wire, and printed the same way.
macro_rules! words {
    ($($(#[$meta:meta])* pub enum $name:ident $body:tt)*) => {$(
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(rename_all = "kebab-case")]
        $(#[$meta])*
        pub enum $name $body

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                serde::Serialize::serialize(self, f)
            }
        }
    )*};
}

pub(crate) use {answers, params, results, words};
