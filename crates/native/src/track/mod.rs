//! Tracking: the recorder's threads → staging → a snapshot with call sites.

mod application;
mod code;
mod drain;
mod hooked;
mod inject;
#[allow(dead_code, reason = "the recorder uses the rest")]
#[path = "../../recorder/layout.rs"]
mod layout;
mod patch;
mod regions;
mod report;
mod request;
mod sandbox;
mod signal_frames;
mod staging;
mod stub;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{self, Command};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant, SystemTime};

use nix::sys::memfd::{MFdFlags, memfd_create};
use parking_lot::Mutex;
use tospace_job::Job;
use tospace_protocol::{Census, Error, ErrorKind, TrackMode};
use tospace_symbols::Modules;
use tospace_target::{Process, SharedMemory};

use self::code::Code;
pub use self::code::Detect;
use self::drain::Drain;
use self::hooked::Hooked;
pub use self::inject::Injector;
use self::layout::{AREA_WORDS, CHILD, HAS_WORK, MODE, OWNER, PAGE_WORDS, PROCESS, STALLED, STATUS, mode, status};
pub use self::patch::Patches;
use self::report::{Reading, Totals};
use self::request::Request;
use crate::census::RECORDER_FILE;
use crate::facts::NativeFacts;

const RECORDER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/recorder.so"));
const MEMORY_FILE: MFdFlags = MFdFlags::MFD_CLOEXEC.union(MFdFlags::MFD_ALLOW_SEALING);
/// How often the rings are emptied when no thread asks for it.
const PASS_INTERVAL: Duration = Duration::from_millis(50);
/// The time between two polls for work grows with the time since there was any, between these bounds.
const POLL: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(1)];
const NICE: i32 = -15;
/// How long the worker spins after a reply, as the frames of one stack are asked for one by one.
const SPIN: Duration = Duration::from_micros(40);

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
    drain: Mutex<Option<Drain>>,
    /// Why the functions of a preloaded program could not be hooked.
    failure: Mutex<Option<String>>,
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

/// Tells the recorder what it needs to know before it starts in a program.
fn prepare(words: &[AtomicU64], modules: Arc<Modules>, follows_exec: bool, detect: &Detect) -> Drain {
    let hooked = Hooked::new(&modules, follows_exec);
    let clock = modules.named("[vdso]").and_then(|vdso| Some(vdso.exported("__vdso_clock_gettime")?.address.0));
    words[layout::CLOCK].store(clock.unwrap_or(0), SeqCst);
    let mut starts: Vec<_> = hooked.functions.iter().map(|function| function.module.range().start.0).collect();
    starts.dedup();
    let list = &words[layout::CODE_TO_HOOK..][..layout::MAX_STUB_REGIONS];
    list.iter().zip(starts.into_iter().chain([0])).for_each(|(word, start)| word.store(start, SeqCst));
    Drain::new(Code::new(modules, hooked, detect.clone()))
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
        let (failure, last, sampled, exact, is_over) = Default::default();
        let area = SharedMemory::new(file, AREA_WORDS).map_err(failed)?;
        let drain = Mutex::new(modules.map(|modules| prepare(area.words(), modules, false, &detect)));
        let shared =
            Arc::new(Shared { area, detect, drain, failure, last, sampled, exact, is_over, began: SystemTime::now() });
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

    /// Whether the recorder has mapped the area, and sees all of the program's calls; if not, why.
    pub(crate) fn check(&self, modules: &Modules) -> Result<(), Error> {
        let words = self.shared.area.words();
        hooked::check_program(modules)?;
        let why = match words[STATUS].load(SeqCst) {
            status::STARTED => match self.shared.failure.lock().clone() {
                Some(why) => why,
                None => return Ok(()),
            },
            status::TAKEN => "another tospace is tracking it: ask that one, or end it".into(),
            0 => "its loader did not load the recorder, as happens in a set-user-ID program".into(),
            errno => format!("the recorder could not map its rings: {}", io::Error::from_raw_os_error(errno as i32)),
        };
        Err(hooked::refusal(modules, &why))
    }

    pub(crate) fn set_mode(&self, mode: TrackMode) {
        let Shared { area, sampled, exact, .. } = &*self.shared;
        let is_exact = mode == TrackMode::Exact;
        sampled.fetch_or(!is_exact, Relaxed);
        // Blocks that were recorded exactly are not in the filter.
        let sampling = if exact.fetch_or(is_exact, Relaxed) { mode::SAMPLED_UNFILTERED } else { mode::SAMPLED };
        area.words()[MODE].store(if is_exact { mode::EXACT } else { sampling }, SeqCst);
    }

    /// Whether the process lives on without the recorder, as after an exec that it could not follow.
    pub(crate) fn is_left_behind(&self, modules: &Modules) -> bool {
        let mappings = modules.target().mappings().unwrap_or_default();
        let is_ours = |path: &Path| path.to_string_lossy().contains(RECORDER_FILE);
        let has_ended = self.shared.last.lock().is_some();
        !has_ended && mappings.len() > 1 && !mappings.iter().any(|mapping| mapping.path.as_deref().is_some_and(is_ours))
    }

    /// Apply them while this run lasts, so that no other tospace has begun to rely on the hooks.
    pub(crate) fn hook_removal(&self, modules: &Modules) -> Patches {
        patch::removal(&**modules.target(), self.shared.area.words())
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
        // Threads that wait for this one spin, and would take its share of the processors. It needs `CAP_SYS_NICE`.
        let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICE);
        let (words, mut last_work) = (self.area.words(), Instant::now());
        while !self.is_over.load(SeqCst) {
            let had_work = words[HAS_WORK].swap(0, SeqCst) != 0;
            if let Some(request) = Request::pending(words, PROCESS) {
                match request.kind {
                    layout::request::BEGIN => self.begin(),
                    layout::request::HOOK => *self.failure.lock() = self.hook_preloaded(&request).err(),
                    _ => *self.last.lock() = self.read(None, &Job::default()).ok(),
                }
                request.reply(0);
            }
            let has_replied = self.drain.lock().as_mut().is_some_and(|drain| drain.pass(&self.area));
            // A store would take the line that every hook reads.
            if words[STALLED].load(Relaxed) != 0 {
                words[STALLED].store(0, Relaxed);
            }
            let passed = Instant::now();
            last_work = if had_work { passed } else { last_work };
            while words[HAS_WORK].load(Relaxed) == 0 && passed.elapsed() < PASS_INTERVAL {
                if !has_replied || passed.elapsed() > SPIN {
                    self.area.sleep_on(HAS_WORK, (last_work.elapsed() / 16).clamp(POLL[0], POLL[1]));
                }
            }
        }
    }

    fn hook_preloaded(&self, request: &Request) -> Result<(), String> {
        let drain = self.drain.lock();
        let Code { modules, hooked, .. } = &drain.as_ref().ok_or("its memory cannot be read")?.code;
        patch::hook_unstarted(&**modules.target(), self.area.words(), &hooked.functions, request)
    }

    /// A preloaded program starts, or an exec has replaced the last one and all its memory.
    fn begin(&self) {
        let (words, mut drain) = (self.area.words(), self.drain.lock());
        self.area.discard(PAGE_WORDS..AREA_WORDS);
        for word in [layout::RINGS_USED, layout::LOST, layout::TRUNCATED, layout::NO_MORE_RULES] {
            words[word].store(0, SeqCst);
        }
        let process = Process::open(words[CHILD].load(SeqCst) as u32).ok();
        *drain = process.map(|process| prepare(words, Modules::new(process), true, &self.detect));
    }

    fn read(&self, runtime: Option<Arc<dyn NativeFacts>>, job: &Job) -> Result<Arc<Reading>, Error> {
        let mode = if self.sampled.load(Relaxed) { TrackMode::Sampled } else { TrackMode::Exact };
        let totals = self.drain.lock().as_mut().map(|drain| {
            drain.code.runtime = runtime.or_else(|| drain.code.runtime());
            drain.pass(&self.area);
            Totals::of(drain, self.area.words(), mode)
        });
        let unloaded = || Error::new(ErrorKind::Unsupported, "the program has not loaded the recorder");
        totals.ok_or_else(unloaded)?.with_census(job).map(Arc::new)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let Shared { area, is_over, .. } = &*self.shared;
        area.words()[MODE].store(mode::OFF, SeqCst);
        is_over.store(true, SeqCst);
        area.words()[HAS_WORK].store(1, SeqCst);
        area.wake(HAS_WORK);
        if let Some(worker) = self.worker.take() {
            let _ = worker.join();
        }
        area.discard(PAGE_WORDS..AREA_WORDS);
    }
}
