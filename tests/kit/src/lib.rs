//! Runtimes, subject programs and a protocol client for the tests and benchmarks.
//!
//! Nothing here uses tospace's own crates, so a test sees the product as a stranger does. Failures panic.

pub mod bench;
mod build;
mod cli;
mod cores;
pub mod ghc;
pub mod ocaml;
mod server;
pub mod services;
mod subject;
mod threads;
pub mod vms;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

pub use build::{built, cc, java, jdk_tool, output_of, runtime, tools};
pub use cli::{Run, binary, run, tospace};
pub use cores::dumpable;
pub use serde_json::{Value, json};
pub use server::{RpcError, Server};
pub use subject::Subject;
pub use tempfile::{TempDir, tempdir};
pub use threads::{awaits_input, is_paused, is_suspended, thread_statuses, traced_threads};

/// How long a test waits for anything. It only ends hangs, and measures nothing.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// A path in the checkout.
pub fn repo(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().join(path)
}

/// `few` in CI, and `all` under `scripts/soak`.
pub fn rounds(few: usize, all: usize) -> usize {
    if std::env::var_os("TOSPACE_SOAK").is_some() { all } else { few }
}

/// Waits until `ready` gives something.
pub fn eventually<T>(what: &str, mut ready: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = ready() {
            return value;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// An address as the protocol spells it.
pub fn hex(address: u64) -> String {
    format!("{address:#x}")
}

/// The number in a `0x…` string.
pub fn unhex(text: &str) -> u64 {
    let digits = text.strip_prefix("0x").unwrap_or_else(|| panic!("not an address: {text}"));
    u64::from_str_radix(digits, 16).unwrap()
}

/// The number in a JSON address.
pub fn address(value: &Value) -> u64 {
    unhex(value.as_str().unwrap_or_else(|| panic!("not an address: {value}")))
}

/// The items of a JSON array.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap_or_else(|| panic!("not an array: {value}"))
}
