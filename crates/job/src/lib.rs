//! Progress and interruption of long work.

use std::sync::OnceLock;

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
}

impl From<Interrupted> for Error {
    fn from(why: Interrupted) -> Self {
        let kind = match why {
            Interrupted::Cancelled => ErrorKind::Cancelled,
            Interrupted::PauseBudget => ErrorKind::PauseBudget,
        };
        Self::new(kind, why)
    }
}

type Report = dyn Fn(&str, u64, u64) + Send + Sync;

/// One request's link to whoever waits for it. The default reports to nobody.
#[derive(Default)]
pub struct Job {
    interrupted: OnceLock<Interrupted>,
    report: Option<Box<Report>>,
}

impl Job {
    /// `report` is given the stage, the work done and the total. It is called often, from any thread.
    pub fn new(report: impl Fn(&str, u64, u64) + Send + Sync + 'static) -> Self {
        Self { interrupted: OnceLock::new(), report: Some(Box::new(report)) }
    }

    /// The first reason stands.
    pub fn interrupt(&self, why: Interrupted) {
        self.interrupted.get_or_init(|| why);
    }

    pub fn check(&self) -> Result<(), Interrupted> {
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
