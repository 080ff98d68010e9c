//! Tracking: the recorder's threads → staging → a snapshot with call sites.

mod code;
mod drain;
mod inject;
#[allow(dead_code, reason = "the recorder uses the rest")]
#[path = "../../recorder/layout.rs"]
mod layout;
mod regions;
mod report;
mod staging;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{self, Command};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, SystemTime};

use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;
use tospace_job::Job;
use tospace_protocol::{Census, Error, ErrorKind, TrackMode};
use tospace_symbols::Modules;
use tospace_target::{Process, SharedMemory};

use self::code::Code;
use self::drain::Ledger;
pub use self::inject::Injector;
use self::layout::{
    AREA_WORDS, CHILD, DOORBELL, LIFE, MODE, OWNER, PAGE_WORDS, STALLED, STATUS, mode, question, status,
};
use self::report::{Extract, Reading};
use crate::census::RECORDER_FILE;
use crate::facts::NativeFacts;

const RECORDER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/recorder.so"));
const MEMORY_FILE: MFdFlags = MFdFlags::MFD_CLOEXEC.union(MFdFlags::MFD_ALLOW_SEALING);
/// How often the rings are emptied when no thread asks for it.
const ROUND: Duration = Duration::from_millis(50);

/// Finds the runtime in a program. The recorder may ask about its code before anyone else has looked.
pub type Detect = Arc<dyn Fn(&Arc<Modules>) -> Option<Arc<dyn NativeFacts>> + Send + Sync>;

/// One run of the recorder, and the worker that drains it. Dropping it switches the recorder off.
pub struct Recording {
    shared: Arc<Shared>,
    worker: Option<JoinHandle<()>>,
    /// The recorder's own file, for a preloaded program and those that it execs.
    library: Option<File>,
}

struct Shared {
    area: SharedMemory,
    detect: Detect,
    /// There is none until a preloaded program begins.
    ledger: Mutex<Option<Ledger>>,
    /// Taken as the program exited.
    last: Mutex<Option<Arc<Reading>>>,
    /// Whether the recorder has sampled, and whether it has been exact, in this run.
    sampled: AtomicBool,
    exact: AtomicBool,
    is_over: AtomicBool,
    began: SystemTime,
}

fn failed(cause: impl Into<io::Error>) -> Error {
    Error::new(ErrorKind::Io, format!("cannot share memory with the recorder: {}", cause.into()))
}

impl Recording {
    /// Makes a command load the recorder before its first allocation.
    pub fn preload(command: &mut Command, mode: TrackMode, detect: Detect) -> Result<Self, Error> {
        let create = || memfd_create(RECORDER_FILE, MEMORY_FILE).map(File::from).map_err(failed);
        let (area, mut library) = (create()?, create()?);
        library.write_all(RECORDER).map_err(failed)?;
        let [area_path, library_path] =
            [&area, &library].map(|it| format!("/proc/{}/fd/{}", process::id(), it.as_raw_fd()));

        let given =
            command.get_envs().find(|(name, _)| *name == "LD_PRELOAD").map(|(_, value)| value.map(OsString::from));
        let mut libraries = OsString::from(&library_path);
        if let Some(others) = given.unwrap_or_else(|| std::env::var_os("LD_PRELOAD")).filter(|it| !it.is_empty()) {
            libraries.extend([":".into(), others]);
        }
        command.env("LD_PRELOAD", libraries).env(layout::AREA_VARIABLE, format!("{area_path}:{library_path}"));

        let mut recording = Self::start(area, None, mode, detect)?;
        recording.shared.area.words()[layout::PARENT].store(process::id().into(), SeqCst);
        recording.library = Some(library);
        Ok(recording)
    }

    /// The worker owns the area before the recorder sees it, so the recorder learns of tospace's death at any moment.
    fn start(file: File, modules: Option<Arc<Modules>>, mode: TrackMode, detect: Detect) -> Result<Self, Error> {
        let ledger = Mutex::new(modules.map(|modules| Ledger::new(Code::new(modules, detect.clone()))));
        let (last, sampled, exact, is_over) = Default::default();
        let area = SharedMemory::new(file, AREA_WORDS).map_err(failed)?;
        let shared = Arc::new(Shared { area, detect, ledger, last, sampled, exact, is_over, began: SystemTime::now() });
        let (theirs, (started, has_started)) = (shared.clone(), mpsc::channel());
        let work = move || {
            let owned = theirs.area.owning(OWNER, || started.send(Ok(())).map(|()| theirs.work()));
            let _ = started.send(owned.map(drop));
        };
        let worker = thread::Builder::new().name("drain".into()).spawn(work).map_err(failed)?;
        let recording = Self { shared, worker: Some(worker), library: None };
        has_started.recv().map_err(io::Error::other).and_then(|owned| owned).map_err(failed)?;
        recording.set_mode(mode);
        Ok(recording)
    }

    /// Whether the recorder took up the area, and sees all of the program's calls; if not, why.
    pub(crate) fn check(&self, modules: &Modules) -> Result<(), Error> {
        let words = self.shared.area.words();
        inject::check_program(modules)?;
        let why = match words[STATUS].load(SeqCst) {
            status::STARTED if words[layout::UNPATCHED].load(SeqCst) == 0 => return Ok(()),
            status::STARTED => "a security policy keeps the recorder from changing the tables of its libraries".into(),
            status::TAKEN => "another tospace is tracking it: ask that one, or end it".into(),
            0 => "its loader did not load the recorder, as happens in a set-user-ID program".into(),
            errno => format!("the recorder could not map its rings: {}", io::Error::from_raw_os_error(errno as i32)),
        };
        Err(inject::refusal(modules, &why))
    }

    pub(crate) fn set_mode(&self, mode: TrackMode) {
        let Shared { area, sampled, exact, .. } = &*self.shared;
        let is_exact = mode == TrackMode::Exact;
        sampled.fetch_or(!is_exact, Relaxed);
        // Blocks that were recorded exactly are not in the filter.
        let filtered = if exact.fetch_or(is_exact, Relaxed) { 0 } else { mode::FILTERED };
        area.words()[MODE].store(mode::ON | if is_exact { 0 } else { mode::SAMPLED | filtered }, SeqCst);
    }

    /// Whether the process lives on without the recorder, as after an exec that it could not follow.
    pub(crate) fn is_left_behind(&self, modules: &Modules) -> bool {
        let mappings = modules.target().mappings().unwrap_or_default();
        let is_ours = |path: &Path| path.to_string_lossy().contains(RECORDER_FILE);
        let has_ended = self.shared.last.lock().is_some();
        !has_ended && mappings.len() > 1 && !mappings.iter().any(|mapping| mapping.path.as_deref().is_some_and(is_ours))
    }

    /// Tells this run from any other.
    pub(crate) fn name(&self) -> String {
        let since = self.shared.began.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        format!("{:x}", since.as_nanos())
    }

    /// `runtime` replaces the one that the worker found.
    pub(crate) fn snapshot(&self, runtime: Option<Arc<dyn NativeFacts>>, job: &Job) -> Result<Census, Error> {
        let last = self.shared.last.lock().clone();
        last.map_or_else(|| self.shared.read(runtime, job), Ok)?.snapshot(job)
    }
}

impl Shared {
    fn work(&self) {
        let words = self.area.words();
        while !self.is_over.load(SeqCst) {
            words[DOORBELL].store(0, SeqCst);
            if let Some(question) = drain::asked(words, LIFE) {
                match question {
                    question::BEGINNING => self.begin(),
                    _ => *self.last.lock() = self.read(None, &Job::default()).ok(),
                }
                drain::answer(&self.area, LIFE);
            }
            self.ledger.lock().iter_mut().for_each(|ledger| ledger.drain(&self.area));
            // A store would take the line that every hook reads.
            if words[STALLED].load(Relaxed) != 0 {
                words[STALLED].store(0, Relaxed);
            }
            self.area.sleep_on(DOORBELL, ROUND);
        }
    }

    /// A preloaded program starts, or an exec has replaced the last one and all its memory.
    fn begin(&self) {
        let (words, mut ledger) = (self.area.words(), self.ledger.lock());
        self.area.discard(PAGE_WORDS..AREA_WORDS);
        for word in [layout::RINGS_USED, layout::LOST, layout::CUT, layout::NO_MORE_RULES] {
            words[word].store(0, SeqCst);
        }
        let process = Process::open(words[CHILD].load(SeqCst) as u32).ok();
        *ledger = process.map(|process| Ledger::new(Code::new(Modules::new(process), self.detect.clone())));
    }

    fn read(&self, runtime: Option<Arc<dyn NativeFacts>>, job: &Job) -> Result<Arc<Reading>, Error> {
        let mode = if self.sampled.load(Relaxed) { TrackMode::Sampled } else { TrackMode::Exact };
        let extract = self.ledger.lock().as_mut().map(|ledger| {
            ledger.code.runtime = runtime.or_else(|| ledger.code.runtime());
            ledger.drain(&self.area);
            Extract::of(ledger, self.area.words(), mode)
        });
        let unloaded = || Error::new(ErrorKind::Unsupported, "the program has not loaded the recorder");
        extract.ok_or_else(unloaded)?.with_census(job).map(Arc::new)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let Shared { area, is_over, .. } = &*self.shared;
        area.words()[MODE].store(0, SeqCst);
        is_over.store(true, SeqCst);
        area.words()[DOORBELL].store(1, SeqCst);
        area.wake(DOORBELL);
        if let Some(worker) = self.worker.take() {
            let _ = worker.join();
        }
        area.discard(PAGE_WORDS..AREA_WORDS);
    }
}
