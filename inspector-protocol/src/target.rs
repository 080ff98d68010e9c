//! `initialize`, `target.*` and `memory.read`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::{Address, Phase, params, results, words};

params! {
    /// No params.
    pub struct Empty {}

    pub struct AttachParams {
        pub pid: u32,
        /// The path of a TOML description of the target's VM.
        pub description: Option<PathBuf>,
        /// The longest that the target may be paused at a time. Past it, the target is resumed.
        pub max_pause_ms: Option<u64>,
        /// Takes a seccomp filter of the target's that cannot be read to allow the system calls of stubs.
        #[serde(default)]
        pub trust_seccomp: bool,
    }

    pub struct LaunchParams {
        pub program: PathBuf,
        #[serde(default)]
        pub args: Vec<String>,
        /// Variables added to the server's environment.
        #[serde(default)]
        pub env: BTreeMap<String, String>,
        pub cwd: Option<PathBuf>,
        pub description: Option<PathBuf>,
        /// Preloads the native-memory recorder in this mode.
        pub track: Option<crate::TrackMode>,
    }

    pub struct OpenCoreParams {
        pub path: PathBuf,
        pub executable: Option<PathBuf>,
        /// A folder that holds the files of the machine that the core came from.
        pub sysroot: Option<PathBuf>,
        pub description: Option<PathBuf>,
    }

    pub struct PauseParams {
        /// Lets a collection that is under way end first, as a request does that pauses on its own account.
        #[serde(default)]
        pub between_collections: bool,
    }

    pub struct StopAtParams {
        /// Replaces the set of phases on entering which the target is paused for this client.
        pub phases: Vec<Phase>,
    }

    pub struct ThreadParams {
        pub thread: u32,
    }

    pub struct ReadMemoryParams {
        pub address: Address,
        pub length: u64,
        /// The `gc` of the result that the address came from. With it, the read takes a pause.
        pub gc: Option<u64>,
    }

    pub struct CancelParams {
        /// The id of the request to cancel.
        #[serde(deserialize_with = "crate::message::id")]
        pub id: serde_json::Value,
    }
}

words! {
    pub enum StopReason {
        /// The collector entered a phase named in `target.stopAt`.
        #[default]
        Phase,
        /// The program wrote a watched field.
        Watch,
    }
}

results! {
    /// A result with no members.
    pub struct Done {}

    pub struct SnapshotTaken {
        pub paused_ms: f64,
        pub capture: Option<CaptureInfo>,
    }

    pub struct Pauses {
        /// Those that this client holds, from `target.pause`, a launch and stops.
        pub held: u64,
    }

    /// Whatever a client says of itself is skipped.
    pub struct InitializeParams {}

    pub struct Initialized {
        pub protocol_version: u32,
        /// The version of tospace.
        pub version: String,
        /// The session's target, if it already has one.
        pub target: Option<TargetInfo>,
    }

    pub struct TargetInfo {
        /// 0 for a heap file.
        pub pid: u32,
        /// False for a core or a heap file.
        pub live: bool,
        /// The format of a heap file, such as `HPROF`.
        pub file: Option<String>,
        /// Null where no runtime is known.
        #[serialize_always]
        pub runtime: Option<String>,
        #[serialize_always]
        pub version: Option<String>,
        #[serialize_always]
        pub collector: Option<String>,
        pub capabilities: Capabilities,
    }

    pub struct Capabilities {
        /// Questions about the heap can be answered.
        pub heap: bool,
        /// Handles follow their objects through collections.
        pub follow: bool,
        /// How many watchpoints fit.
        pub watchpoints: u32,
        /// For each capability that is missing, why.
        pub missing: BTreeMap<String, String>,
    }

    pub struct Backtrace {
        /// Innermost first.
        pub frames: Vec<Frame>,
        /// False if the stack goes on past the last frame.
        pub complete: bool,
    }

    #[derive(Eq, PartialOrd, Ord, Hash)]
    pub struct Frame {
        pub pc: Option<Address>,
        pub function: Option<String>,
        pub module: Option<String>,
        pub file: Option<String>,
        pub line: Option<u32>,
    }

    pub struct MemoryBytes {
        pub hex: String,
    }

    /// The target is now paused for this client, until it calls `target.resume`.
    pub struct Stopped {
        pub reason: StopReason,
        pub thread: u32,
        pub phase: Option<Phase>,
        pub gc: Option<u64>,
        /// For `watch`: the watchpoint that was hit.
        pub watch: Option<crate::Watch>,
        /// For `watch`: the writer's stack.
        pub frames: Option<Vec<Frame>>,
    }

    pub struct Exited {
        /// The exit status, where tospace could learn it.
        pub status: Option<i32>,
        /// The signal that ended the process.
        pub signal: Option<i32>,
        /// True if the process lives on, and runs another program.
        pub exec: Option<bool>,
    }

    pub struct Progress {
        /// The id of the request.
        pub id: serde_json::Value,
        pub stage: String,
        pub done: u64,
        /// Zero if unknown.
        pub total: u64,
    }
}

impl Frame {
    /// The function, or else the module or the address.
    pub fn name(&self) -> String {
        let module = || self.module.as_ref().map(|module| format!("[{module}]"));
        self.function.clone().or_else(module).unwrap_or_else(|| self.pc.unwrap_or_default().to_string())
    }
}

/// A result that was taken from one moment of the target.
#[derive(Clone, Debug, Default, PartialEq, serde::Serialize, schemars::JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "{T}At")]
pub struct At<T> {
    #[serde(flatten)]
    pub answer: T,
    /// Pass it back to be refused if objects may have moved since. Between collections it is the count of those
    /// started, and in the middle of one it is a [`Stamp`].
    #[serde(flatten, serialize_with = "Stamp::serialize_value")]
    #[schemars(with = "Stamp")]
    pub gc: u64,
    /// How long this request paused the target; zero if it was paused already, or needed no pause.
    pub paused_ms: f64,
    /// For a question about the whole heap of a running process.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capture: Option<CaptureInfo>,
}

results! {
    /// How a snapshot of a running process was taken.
    pub struct CaptureInfo {
        pub method: CaptureMethod,
        /// Why no method with a shorter pause was used, if there might have been one.
        pub reason: Option<String>,
    }
}

words! {
    pub enum CaptureMethod {
        /// The process was stopped while it was read.
        #[default]
        Pause,
        /// Most objects were counted while it ran.
        CountAhead,
        /// Most of its memory was copied while it ran.
        PreCopy,
        /// It was stopped while its memory was copied.
        Copy,
    }
}

/// The moment for which an answer's addresses are good.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, schemars::JsonSchema)]
pub struct Stamp {
    /// The count of collections started. Pass it back to be refused if objects may have moved since.
    pub gc: u64,
    /// Only in the middle of a collection, where objects move and the count stays the same. Pass this back as `gc`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stamp: Option<u64>,
}

impl Stamp {
    /// A stamp has the count in its low bits, and stays below 2^53.
    const COUNT_BITS: u32 = 36;
    pub const MOMENTS: u64 = 99_999;

    /// `moment` tells apart the pauses within one collection. It is from 1 to [`Self::MOMENTS`].
    pub fn join(count: u64, moment: u64) -> u64 {
        count | moment << Self::COUNT_BITS
    }

    /// The count and the moment, which is 0 between collections.
    pub fn split(value: u64) -> (u64, u64) {
        (value & ((1 << Self::COUNT_BITS) - 1), value >> Self::COUNT_BITS)
    }

    /// What follows an address in text: `@17` after 17 collections, and `@17_4711` at one moment within the 17th.
    pub fn suffix(value: u64) -> String {
        match Self::split(value) {
            (count, 0) => format!("@{count}"),
            (count, moment) => format!("@{count}_{moment}"),
        }
    }

    /// Reads a [`suffix`](Self::suffix) without its `@`.
    pub fn parse(text: &str) -> Result<u64, &'static str> {
        let (count, moment) = text.split_once('_').unwrap_or((text, "0"));
        let count = count.parse::<u64>().ok().filter(|count| count >> Self::COUNT_BITS == 0);
        let moment = moment.parse().ok().filter(|&moment| moment <= Self::MOMENTS);
        count
            .zip(moment)
            .map(|(count, moment)| Self::join(count, moment))
            .ok_or("a count of collections must follow the @")
    }

    /// If a text starts with an address that has a suffix: the text without the suffix, and what that says.
    pub fn take_from(text: &str) -> Result<Option<(String, u64)>, &'static str> {
        let Some((address, rest)) = text.split_once('@').filter(|it| it.0.parse::<Address>().is_ok()) else {
            return Ok(None);
        };
        let (stamp, rest) =
            rest.split_at(rest.find(|it: char| !it.is_alphanumeric() && it != '_').unwrap_or(rest.len()));
        Ok(Some((format!("{address}{rest}"), Self::parse(stamp)?)))
    }

    /// The one moment that some addresses say they are from.
    pub fn common(values: impl IntoIterator<Item = u64>) -> Result<Option<u64>, crate::Error> {
        let mut values = values.into_iter();
        let first = values.next();
        if values.any(|value| Some(value) != first) {
            let message = "these addresses are from different collections, so some are stale: find them again";
            return Err(crate::Error::new(crate::ErrorKind::StaleGc, message));
        }
        Ok(first)
    }

    fn serialize_value<S: serde::Serializer>(&value: &u64, serializer: S) -> Result<S::Ok, S::Error> {
        let (gc, moment) = Self::split(value);
        serde::Serialize::serialize(&Self { gc, stamp: (moment > 0).then_some(value) }, serializer)
    }
}

impl<T> At<T> {
    /// Another answer about the same moment.
    pub fn try_map<U>(self, change: impl FnOnce(T) -> Result<U, crate::Error>) -> Result<At<U>, crate::Error> {
        Ok(At { answer: change(self.answer)?, gc: self.gc, paused_ms: self.paused_ms, capture: self.capture })
    }
}

impl<T> std::ops::Deref for At<T> {
    type Target = T;
    fn deref(&self) -> &T {
        &self.answer
    }
}
