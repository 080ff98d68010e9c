//! A snapshot that is kept for comparing, in memory or in a file.

use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tospace_files::{read_stored, write_failed, write_private};
use tospace_protocol::{Address, Census, Error, ErrorKind, limits};
use tospace_symbols::Modules;
use tospace_target::AT_RANDOM;

use crate::diff::diff;

const FORMAT: &str = "tospace-native-baseline";
const VERSION: u64 = 1;

/// A snapshot, and whose it is.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Baseline {
    format: String,
    version: u64,
    process: Identity,
    /// Tells one run of the recorder from another, whose sites began from nothing again.
    tracking_run: Option<String>,
    pub snapshot: Census,
}

/// Enough to tell a process from another that has the same id, in a core too.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Identity {
    pid: u32,
    program: PathBuf,
    /// An address on the main stack, which the kernel picks anew for each program.
    stack: Address,
    /// In clock ticks since boot.
    started: Option<u64>,
}

impl Identity {
    /// `None` once the process has ended.
    pub fn of(modules: &Modules) -> Option<Self> {
        let target = modules.target();
        let stat = target.proc_dir().and_then(|_| procfs::process::Process::new(target.pid() as i32).ok()?.stat().ok());
        Some(Self {
            pid: target.pid(),
            program: modules.executable().map(|it| it.path().to_string_lossy().as_ref().into()).unwrap_or_default(),
            stack: Address(target.auxv(AT_RANDOM)?),
            started: stat.map(|stat| stat.starttime),
        })
    }

    fn is(&self, other: &Self) -> bool {
        // A core has no start time, and may hold the id from another PID namespace.
        let same_start = self.started.zip(other.started).is_none_or(|(a, b)| a == b && self.pid == other.pid);
        same_start && self.stack == other.stack
    }
}

impl Baseline {
    pub fn new(process: Identity, tracking_run: Option<String>, snapshot: Census) -> Self {
        Self { format: FORMAT.into(), version: VERSION, process, tracking_run, snapshot }
    }

    pub fn save(&self, path: &Path) -> Result<(), Error> {
        write_private(path, |file| {
            let mut out = BufWriter::new(file);
            let written = serde_json::to_writer(&mut out, self).map_err(std::io::Error::from);
            written.and_then(|()| writeln!(out)).and_then(|()| out.flush()).map_err(|cause| write_failed(path, &cause))
        })
    }

    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::parse(&read_stored(path, "baseline", limits::BASELINE_BYTES)?).map_err(|why| {
            let remedy = "make one with `tospace native baseline`";
            Error::new(ErrorKind::BadFile, format!("{} is not a usable baseline, as {why}: {remedy}", path.display()))
        })
    }

    fn parse(text: &str) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Heading {
            format: Option<String>,
            version: Option<u64>,
        }
        let heading: Heading = serde_json::from_str(text).map_err(|cause| format!("it is not whole JSON ({cause})"))?;
        match (heading.format.as_deref(), heading.version) {
            (Some(FORMAT), Some(VERSION)) => {
                serde_json::from_str(text).map_err(|cause| format!("it is damaged ({cause})"))
            }
            (Some(FORMAT), Some(other)) => {
                Err(format!("its format version is {other} and this tospace reads {VERSION}"))
            }
            _ => Err(format!("it lacks \"format\": \"{FORMAT}\" and a \"version\"")),
        }
    }

    /// This snapshot's fields as signed differences from an earlier one.
    pub fn since(self, earlier: &Self) -> Census {
        let mut before = earlier.snapshot.clone();
        let mut notes = Vec::new();
        if !self.process.is(&earlier.process) {
            let Identity { pid, program, .. } = &earlier.process;
            notes.push(format!("the baseline is of another process: {pid}, {}", program.display()));
        } else if earlier.tracking_run.is_some() && self.tracking_run != earlier.tracking_run {
            notes.push("the baseline's call sites are left out, as the tracking that found them has ended".into());
            (before.tracked, before.sites, before.region_sites, before.lost_records) = (None, None, None, 0);
            for category in &mut before.categories {
                (category.malloc, category.arena) = (None, None);
            }
        }
        // A version of tospace that could not walk the allocator saved its notes, and no `complete`.
        if before.malloc.complete == Some(false) || before.malloc.in_use.is_none() {
            notes.extend(before.notes.iter().map(|note| format!("in the baseline, {note}")));
        }
        let mut difference = diff(self.snapshot, &before);
        difference.notes.splice(0..0, notes);
        difference
    }
}

#[cfg(test)]
mod tests {
    use tospace_protocol::{Category, Site, Tally};

    use super::*;

    fn sample() -> Baseline {
        let malloc = Some(Tally { bytes: 4096, count: 2 });
        let snapshot = Census {
            rss: Some(123_456),
            categories: vec![Category { name: "code".into(), reserved: 8192, malloc, ..Category::default() }],
            sites: Some(vec![Site { bytes: 4096, count: 2, ..Site::default() }]),
            ..Census::default()
        };
        Baseline::new(Identity::default(), None, snapshot)
    }

    #[test]
    fn an_editor_may_add_a_mark_and_change_line_ends() {
        let text =
            format!("\u{feff}\r\n{}\r\n", serde_json::to_string_pretty(&sample()).unwrap().replace('\n', "\r\n"));
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        assert_eq!(Baseline::load(file.path()), Ok(sample()));
    }

    #[test]
    fn a_later_version_is_named() {
        let text = serde_json::to_string(&Baseline { version: 7, ..sample() }).unwrap();
        assert!(Baseline::parse(&text).unwrap_err().contains("version is 7"));
    }

    #[test]
    fn a_file_cut_anywhere_is_refused() {
        let whole = serde_json::to_string(&sample()).unwrap();
        assert!((0..whole.len()).all(|length| Baseline::parse(&whole[..length]).is_err()));
    }
}
