//! `check.run`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::{Exited, Finding, answers, params, words};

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

answers! {
    pub struct Checked {
        pub runtime: String,
        pub findings: Vec<Finding>,
        /// Collections that were verified.
        pub collections: u64,
        /// How the program ended, unless it was stopped at a finding.
        pub exit: Option<Exited>,
    }
}
