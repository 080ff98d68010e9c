//! `check.run`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::{Address, Backtrace, Exited, Finding, answers, params, results, words};

params! {
    pub struct CheckParams {
        pub program: PathBuf,
        #[serde(default)]
        pub args: Vec<String>,
        #[serde(default)]
        pub env: BTreeMap<String, String>,
        pub description: Option<PathBuf>,
        /// Forces a collection on every call of a native stub, not ever more rarely.
        #[serde(default)]
        pub every_call: bool,
        /// A file that names findings to be set aside.
        pub suppressions: Option<PathBuf>,
        /// Patterns for the file names of the programs to check. With none, all are checked.
        #[serde(default)]
        pub only: Vec<String>,
        /// Leaves the processes that the program starts untraced.
        #[serde(default)]
        pub no_children: bool,
        /// Kills the program at the first finding that is not suppressed.
        #[serde(default)]
        pub fail_fast: bool,
    }
}

words! {
    pub enum Culprit {
        /// The damage was there when a collection began.
        #[default]
        Program,
        /// The heap was sound when the collection began.
        Collector,
    }
}

results! {
    /// A finding, as it was first seen.
    pub struct DistinctFinding {
        #[serde(flatten)]
        pub finding: Finding,
        /// The executable.
        pub program: PathBuf,
        /// How often it was seen.
        pub count: u64,
        /// Where a thread touched memory that it should not have.
        pub backtrace: Option<Backtrace>,
        /// The line of a file of suppressions that has set it aside, or that would.
        pub suppression: String,
    }

    /// A native function that the program's own code can call.
    pub struct Stub {
        pub name: String,
        /// The calls that were seen. A stub is watched ever more rarely, so there may have been more, unless this is 0.
        pub calls: u64,
        /// Those of the calls that were probed.
        pub probed: u64,
        /// True if it comes with the runtime.
        pub shipped: bool,
    }

    pub struct CheckedProgram {
        /// The executable.
        pub program: PathBuf,
        pub runtime: String,
        pub processes: u64,
        /// Collections that were verified.
        pub collections: u64,
    }

    /// A fault or an abort that killed a process that was being checked.
    pub struct Crash {
        /// The executable.
        pub program: PathBuf,
        pub signal: i32,
        /// The memory that could not be used, where the kernel says.
        pub address: Option<Address>,
        pub backtrace: Backtrace,
    }
}

answers! {
    pub struct Checked {
        /// That of the first of `programs`.
        pub runtime: String,
        pub findings: Vec<DistinctFinding>,
        pub suppressed: Vec<DistinctFinding>,
        /// The lines of the file of suppressions that matched nothing.
        pub unused_suppressions: Vec<String>,
        /// By name. Those of one name in several programs are one.
        pub stubs: Vec<Stub>,
        /// In the order in which they began.
        pub programs: Vec<CheckedProgram>,
        pub crashes: Vec<Crash>,
        /// Collections that were verified.
        pub collections: u64,
        /// How the program ended, unless tospace killed it.
        pub exit: Option<Exited>,
    }
}
