//! Progress and interruption of long work.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tospace_protocol::{Error, ErrorKind};

/// Why long work must end early.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Interrupted {
    #[error("the request was cancelled")]
    Cancelled,
    #[error(
        "the pause budget ran out, so the target was resumed before the answer was ready: raise --max-pause, or ask a core"
    )]
    PauseBudget,
    #[error(
        "tospace is out of memory: set TMPDIR to a folder on a disk with room for scratch files, raise --max-memory, \
         the cgroup's limit or `ulimit -v`, or ask a core on another machine"
    )]
    OutOfMemory,
    #[error("a file was cut short while tospace was reading it: open it again when it is whole")]
    FileTruncated,
}

/// How often memory has run out.
static SHORTAGES: AtomicU64 = AtomicU64::new(0);
/// How often a mapped file was found to have shrunk.
static TRUNCATIONS: AtomicU64 = AtomicU64::new(0);

/// Interrupts every job that exists now. It does not allocate.
pub fn interrupt_all_for_memory() {
    SHORTAGES.fetch_add(1, Relaxed);
}

/// The same for a mapped file that has shrunk. It is async-signal-safe.
pub fn interrupt_all_for_truncation() {
    TRUNCATIONS.fetch_add(1, Relaxed);
}

impl From<Interrupted> for Error {
    fn from(why: Interrupted) -> Self {
        let kind = match why {
            Interrupted::Cancelled => ErrorKind::Cancelled,
            Interrupted::PauseBudget => ErrorKind::PauseBudget,
            Interrupted::OutOfMemory => ErrorKind::LimitExceeded,
            Interrupted::FileTruncated => ErrorKind::BadFile,
        };
        Self::new(kind, why)
    }
}

type Report = dyn Fn(&str, u64, u64) + Send + Sync;

/// One request's link to whoever waits for it. The default reports to nobody.
pub struct Job {
    /// The counts when the job was made.
    shortages: u64,
    truncations: u64,
    interrupted: OnceLock<Interrupted>,
    report: Option<Box<Report>>,
}

impl Default for Job {
    fn default() -> Self {
        let (shortages, truncations) = (SHORTAGES.load(Relaxed), TRUNCATIONS.load(Relaxed));
        Self { shortages, truncations, interrupted: OnceLock::new(), report: None }
    }
}

impl Job {
    /// `report` is given the stage, the work done and the total. It is called often, from any thread.
    pub fn new(report: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        Self { report: Some(Box::new(report)), ..Self::default() }
    }

    /// The first reason stands.
    pub fn interrupt(&self, why: Interrupted) {
        self.interrupted.get_or_init(|| why);
    }

    pub fn check(&self) -> Result<(), Interrupted> {
        if SHORTAGES.load(Relaxed) != self.shortages {
            self.interrupt(Interrupted::OutOfMemory);
        }
        if TRUNCATIONS.load(Relaxed) != self.truncations {
            self.interrupt(Interrupted::FileTruncated);
        }
        self.interrupted.get().map_or(Ok(()), |&why| Err(why))
    }

    /// Reports progress, and says whether to go on. Call it about once per millisecond of work.
    pub fn advance(&self, stage: &str, done: u64, total: u64) -> Result<(), Interrupted> {
        if let Some(report) = &self.report {
            report(stage, done, total);
        }
        self.check()
    }
}
