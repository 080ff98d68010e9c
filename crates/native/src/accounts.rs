//! One target's native memory: snapshots, named baselines, and the recorder if it runs.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use tospace_job::Job;
use tospace_protocol::{BaselineInfo, Census, Error, ErrorKind, ExportParams, Exported, TrackMode};
use tospace_symbols::Modules;

use crate::baseline::{Baseline, Identity};
use crate::census::census;
use crate::facts::NativeFacts;
use crate::track::{Patches, Recording};

type Runtime = Option<Arc<dyn NativeFacts>>;

const MOST_BASELINES: usize = 1000;

/// Where a baseline is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kept {
    Named(String),
    File(PathBuf),
}

/// Any worker may use it. Nothing here stops the target.
pub struct Accounts {
    modules: Arc<Modules>,
    /// As it was last seen.
    identity: Mutex<Identity>,
    baselines: Mutex<BTreeMap<String, Arc<Baseline>>>,
    recording: RwLock<Option<Recording>>,
}

impl Accounts {
    /// Reads nothing yet.
    pub fn new(modules: Arc<Modules>) -> Self {
        let (identity, baselines, recording) = Default::default();
        Self { modules, identity, baselines, recording }
    }

    pub fn is_tracking(&self) -> bool {
        self.recording.read().is_some()
    }

    /// Changes the mode of tracking. If it is not under way, `start` begins it. To end it, `unhook` is given the
    /// writes that restore the hooked functions. True if it was under way.
    pub fn track(
        &self,
        mode: TrackMode,
        start: impl FnOnce() -> Result<Recording, Error>,
        unhook: impl FnOnce(Patches),
    ) -> Result<bool, Error> {
        let mut recording = self.recording.write();
        recording.take_if(|recording| recording.is_left_behind(&self.modules));
        let was_tracking = recording.is_some();
        match (&*recording, mode) {
            (Some(running), TrackMode::Off) => {
                unhook(running.hook_removal(&self.modules));
                *recording = None;
            }
            (None, TrackMode::Off) => {}
            (Some(running), _) => running.set_mode(mode),
            (None, _) => *recording = Some(start()?),
        }
        Ok(was_tracking)
    }

    /// Takes over the recording of a program that was launched with it, and has come to its entry point.
    pub fn adopt(&self, recording: Recording) -> Result<(), Error> {
        recording.check(&self.modules).map(|()| *self.recording.write() = Some(recording))
    }

    /// Detail is the default while tracking.
    pub fn snapshot(&self, runtime: Runtime, detail: Option<bool>, job: &Job) -> Result<Census, Error> {
        Ok(self.freeze(runtime, detail, job)?.snapshot)
    }

    fn freeze(&self, runtime: Runtime, detail: Option<bool>, job: &Job) -> Result<Baseline, Error> {
        let held = self.recording.read();
        let recording = held.as_ref().filter(|recording| !recording.is_left_behind(&self.modules));
        let mut snapshot = match recording {
            Some(recording) => recording.snapshot(runtime, job)?,
            None => census(&self.modules, runtime.map(|runtime| runtime.facts()).unwrap_or_default(), job)?,
        };
        if held.is_some() && recording.is_none() {
            snapshot.notes.push("the process has run another program, which ended the tracking of its memory".into());
        }
        if !detail.unwrap_or(recording.is_some()) {
            (snapshot.map, snapshot.sites, snapshot.region_sites) = (None, None, None);
        }
        let mut identity = self.identity.lock();
        *identity = Identity::of(&self.modules).unwrap_or_else(|| identity.clone());
        Ok(Baseline::new(identity.clone(), recording.map(Recording::name), snapshot))
    }

    /// A baseline of the same name, or at the same path, is replaced.
    pub fn baseline(
        &self,
        runtime: Runtime,
        kept: Kept,
        detail: Option<bool>,
        job: &Job,
    ) -> Result<BaselineInfo, Error> {
        let baseline = self.freeze(runtime, detail, job)?;
        let info = describe(kept.clone(), &baseline);
        match kept {
            Kept::File(path) => baseline.save(&path)?,
            Kept::Named(name) => {
                let mut baselines = self.baselines.lock();
                if baselines.len() >= MOST_BASELINES && !baselines.contains_key(&name) {
                    let message =
                        format!("a session keeps at most {MOST_BASELINES} baselines: drop some, or give a path");
                    return Err(Error::new(ErrorKind::LimitExceeded, message));
                }
                baselines.insert(name, Arc::new(baseline));
            }
        }
        Ok(info)
    }

    pub fn diff(&self, runtime: Runtime, kept: Kept, job: &Job) -> Result<Census, Error> {
        let earlier = match kept {
            Kept::File(path) => Arc::new(Baseline::load(&path)?),
            Kept::Named(name) => {
                let found = self.baselines.lock().get(&name).cloned();
                found.ok_or_else(|| self.unknown(&name))?
            }
        };
        let detail = earlier.snapshot.map.is_some().then_some(true);
        Ok(self.freeze(runtime, detail, job)?.since(&earlier))
    }

    pub fn baselines(&self) -> Vec<BaselineInfo> {
        self.baselines.lock().iter().map(|(name, baseline)| describe(Kept::Named(name.clone()), baseline)).collect()
    }

    pub fn drop_baseline(&self, name: &str) -> Result<(), Error> {
        let dropped = self.baselines.lock().remove(name);
        dropped.map(drop).ok_or_else(|| self.unknown(name))
    }

    pub fn export(&self, runtime: Runtime, params: ExportParams, job: &Job) -> Result<Exported, Error> {
        let untracked =
            || Error::new(ErrorKind::Unsupported, "call sites are known only while tracking: call native.track");
        let snapshot = self.recording.read().as_ref().ok_or_else(untracked)?.snapshot(runtime, job)?;
        let sites = crate::export::write(&snapshot, params.format, &params.path)?;
        Ok(Exported { path: params.path, sites })
    }

    fn unknown(&self, name: &str) -> Error {
        let known: Vec<_> = self.baselines.lock().keys().take(20).cloned().collect();
        Error::new(
            ErrorKind::UnknownBaseline,
            format!("there is no baseline named {name:?}: this session has {known:?}"),
        )
    }
}

fn describe(kept: Kept, baseline: &Baseline) -> BaselineInfo {
    let (name, path) = match kept {
        Kept::Named(name) => (Some(name), None),
        Kept::File(path) => (None, Some(path)),
    };
    BaselineInfo { name, path, detail: baseline.snapshot.map.is_some(), rss: baseline.snapshot.rss }
}
