//! Loading the recorder into a running process.
//!
//! One thread is borrowed, and the others run on so that they can release their locks. It must be at a place where
//! `dlopen` may be called: in the program's own code, or asleep in the C library, with no frame of the loader, the
//! allocator or a signal handler beneath.

use std::fs::{self, File};
use std::io::{self, Write};
use std::sync::Arc;

use nix::libc;
use tospace_protocol::{Address, Error, ErrorKind, TrackParams};
use tospace_symbols::{ManagedFrames, Module, Modules, StackFrame, unwind};
use tospace_target::{Argument, CallStubs, Thread, ThreadId, Tracer};

use super::hooked::{Hooked, check_program, refusal};
use super::{Detect, MEMORY_FILE, RECORDER, Recording, failed, patch, sandbox};
use crate::census::RECORDER_FILE;
use crate::malloc::{is_libc, replacement};

/// The system calls that load and start the recorder. It makes none afterwards.
#[rustfmt::skip]
const SYSTEM_CALLS: &[i64] = &[
    libc::SYS_memfd_create, libc::SYS_openat, libc::SYS_read, libc::SYS_pread64, libc::SYS_pwrite64, libc::SYS_fstat,
    libc::SYS_newfstatat, libc::SYS_close, libc::SYS_mmap, libc::SYS_mprotect, libc::SYS_madvise, libc::SYS_munlock,
    libc::SYS_munmap, libc::SYS_mremap, libc::SYS_prlimit64, libc::SYS_futex, libc::SYS_rt_sigreturn,
];
/// Waits that a stop ends with `EINTR` if they have a timeout. A thread in one is the last choice.
const INTERRUPTED_WAITS: [i64; 6] = [
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_semtimedop,
    libc::SYS_io_getevents,
];

/// One attempt to start the recorder in a process.
pub struct Injector {
    modules: Arc<Modules>,
    frames: Option<Arc<dyn ManagedFrames>>,
    detect: Detect,
    params: TrackParams,
    libc: Arc<Module>,
    allocator: Option<Arc<Module>>,
    stubs: CallStubs,
}

impl Injector {
    /// Refuses a process that cannot take the recorder, without touching it.
    pub fn new(
        modules: Arc<Modules>,
        frames: Option<Arc<dyn ManagedFrames>>,
        detect: Detect,
        params: TrackParams,
    ) -> Result<Self, Error> {
        let libc = check_program(&modules)?;
        if let Some(cause) = libc.file_error() {
            return Err(refusal(&modules, &cause.to_string()));
        }
        if let Some(why) = sandbox::lack_of_address_space(&**modules.target()) {
            return Err(refusal(&modules, &why));
        }
        let stubs = libc
            .call_stubs(&**modules.target())
            .ok_or_else(|| refusal(&modules, "its C library lacks the code that a safe call needs"))?;
        let allocator = replacement(&modules.all(), false).map(|(_, module)| module);
        Ok(Self { modules, frames, detect, params, libc, allocator, stubs })
    }

    /// The threads to try in one round: those that sleep and will not notice, then those that run. Those whose wait a
    /// stop would end are left out for some rounds.
    pub fn candidates(&self, round: usize) -> Vec<ThreadId> {
        let rank = |thread: &ThreadId| {
            let state = fs::read_to_string(format!("/proc/{thread}/syscall")).unwrap_or_default();
            let call = state.split(' ').next().and_then(|number| number.parse().ok()).filter(|&call| call >= 0);
            call.map_or(1, |call| if INTERRUPTED_WAITS.contains(&call) { 2 } else { 0 })
        };
        let threads = self.modules.target().thread_ids().unwrap_or_default();
        let mut ranked: Vec<_> = threads.into_iter().map(|thread| (rank(&thread), thread)).collect();
        ranked.sort_unstable();
        let spared = round < 20 && ranked.first().is_some_and(|(rank, _)| *rank < 2);
        ranked.into_iter().filter(|(rank, _)| *rank < 2 || !spared).map(|(_, thread)| thread).collect()
    }

    /// `None` if the thread is not at a safe place just now.
    pub fn attempt(&self, tracer: &mut Tracer, id: ThreadId) -> Result<Option<Recording>, Error> {
        let trusted = tracer.trust_seccomp(self.params.trust_seccomp);
        let outcome = self.start(tracer, id);
        tracer.trust_seccomp(trusted);
        outcome
    }

    fn start(&self, tracer: &mut Tracer, id: ThreadId) -> Result<Option<Recording>, Error> {
        if tracer.is_paused() {
            let threads = tracer.pause()?;
            let borrowed = threads.iter().find(|thread| tracer.can_call(thread.id));
            return match borrowed.filter(|_| threads.iter().all(|thread| self.holds_no_lock(tracer, thread))) {
                Some(borrowed) => self.load(tracer, borrowed.id).and_then(|it| self.hook(tracer, it)).map(Some),
                None => Err(refusal(&self.modules, "it is paused where a thread may hold a lock: resume it first")),
            };
        }
        let mut held = match tracer.held(id) {
            Err(tospace_target::ProcessError::NoSuchThread(_)) => return Ok(None),
            held => held?,
        };
        if !held.can_call(id) || !self.holds_no_lock(&held, &held.thread) {
            return Ok(None);
        }
        let recording = self.load(&mut held, id)?;
        drop(held);
        match self.hook(tracer, recording) {
            // A pause fails until the caller has taken the event of an earlier exec.
            Err(error) if error.kind == ErrorKind::TargetExited && !tracer.process().has_exited() => Ok(None),
            hooked => hooked.map(Some),
        }
    }

    fn hook(&self, tracer: &mut Tracer, recording: Recording) -> Result<Recording, Error> {
        let (hooked, words) = (Hooked::new(&self.modules, false), recording.shared.area.words());
        let patches = patch::write_stubs(&**self.modules.target(), words, &hooked.functions);
        let mut patches = patches.map_err(|why| refusal(&self.modules, &why))?;
        patches.swaps_contexts = super::signal_frames::imports_swapcontext(&self.modules);
        patches.apply_in_pause(tracer).map(|()| recording)
    }

    pub fn give_up(&self) -> Error {
        let why = "no thread came to a place where a library can be loaded safely: if it is stopped, send it SIGCONT, \
                   or else launch it under `tospace native track`";
        refusal(&self.modules, why)
    }

    fn holds_no_lock(&self, tracer: &Tracer, thread: &Thread) -> bool {
        let module = |frame: &StackFrame| self.modules.at(frame.site());
        let in_libc =
            |frame: &StackFrame| module(frame).is_some_and(|it| is_libc(&it) || it.name().starts_with("libpthread"));
        let may_hold_lock = |frame: &StackFrame| {
            let is_allocator =
                |module: &Arc<Module>| self.allocator.as_ref().is_some_and(|it| it.range() == module.range());
            let has_locks = |it: Arc<Module>| {
                it.name().starts_with("ld-") || it.name().contains(RECORDER_FILE) || is_allocator(&it)
            };
            in_libc(frame) || module(frame).is_some_and(has_locks)
        };
        // The C library's own locks are futexes that are waited for while they hold 2.
        let waits_for_lock = |call: u64| {
            let (operation, value) = (thread.registers.argument(1) as i32, thread.registers.argument(2) as i32);
            call == libc::SYS_futex as u64 && operation & !libc::FUTEX_PRIVATE_FLAG == libc::FUTEX_WAIT && value == 2
        };
        let is_parked = tracer.sleeping_in(thread.id).is_some_and(|call| !waits_for_lock(call));
        if !is_parked && self.libc.range().contains(&thread.registers.pc()) {
            return false;
        }
        let stack = unwind(&self.modules, thread, self.frames.as_deref());
        let mut frames = &stack.frames[stack.frames.iter().take_while(|frame| is_parked && in_libc(frame)).count()..];
        if let Some((_, inner)) = frames.split_last().filter(|(_, inner)| stack.complete && !inner.is_empty()) {
            // The C library starts every thread.
            frames = &inner[..inner.len() - inner.iter().rev().take_while(|frame| in_libc(frame)).count()];
        }
        !frames.iter().any(may_hold_lock)
    }

    /// The target makes both memory files itself, so no path need be visible to another user or in a container.
    fn load(&self, tracer: &mut Tracer, thread: ThreadId) -> Result<Recording, Error> {
        if !tracer.survives(thread, SYSTEM_CALLS) {
            let why = "its seccomp filter may end it for a system call of the recorder's: if you know that it does not, \
                       pass --trust-seccomp";
            return Err(refusal(&self.modules, why));
        }
        let mut call =
            |function: Address, arguments: &[Argument]| tracer.call(thread, &self.stubs, function, arguments);
        let function = |name: &str| {
            let found = self.libc.exported(name).map(|symbol| symbol.address);
            found.ok_or_else(|| refusal(&self.modules, &format!("its C library has no {name}")))
        };
        let syscall = function("syscall")?;
        let close = |descriptor: u64| [Argument::Number(libc::SYS_close as u64), Argument::Number(descriptor)];
        let create = [
            Argument::Number(libc::SYS_memfd_create as u64),
            Argument::Text(RECORDER_FILE),
            Argument::Number(MEMORY_FILE.bits().into()),
        ];
        let created = |results: Vec<i64>| {
            let result = results.first().copied().unwrap_or(-i64::from(libc::ENOSYS));
            u64::try_from(result).map_err(|_| failed(io::Error::from_raw_os_error(-result as i32)))
        };

        if self.entry().is_none() {
            // Before 2.34 `dlopen` is in a library of its own, which the program may lack.
            let (dlopen, flags) = match function("dlopen") {
                Ok(dlopen) => (dlopen, libc::RTLD_NOW as u64),
                Err(_) => (function("__libc_dlopen_mode")?, libc::RTLD_NOW as u64 | 1 << 31),
            };
            let descriptor = created(call(syscall, &create)?)?;
            // The loader knows a library by its path, so this spelling must be one that the program will never use.
            let path = format!("/proc/{}/fd/./{descriptor}", self.modules.target().inner_thread_id(thread));
            let written = reach(thread, descriptor).and_then(|mut file| file.write_all(RECORDER)).map_err(failed);
            let loaded = written.and_then(|()| Ok(call(dlopen, &[Argument::Text(&path), Argument::Number(flags)])?));
            self.modules.refresh();
            let entry = self.entry();
            call(syscall, &close(descriptor))?;
            let failure = loaded?.into_iter().rfind(|result| (-4095..0).contains(result));
            if entry.is_none() {
                let cause = failure.map(|errno| format!(" ({})", io::Error::from_raw_os_error(-errno as i32)));
                return Err(refusal(
                    &self.modules,
                    &format!("its loader refused the recorder{}", cause.unwrap_or_default()),
                ));
            }
        }
        let other_version = || refusal(&self.modules, "it holds the recorder of another version of tospace");
        let entry = self.entry().flatten().ok_or_else(other_version)?;
        let descriptor = created(call(syscall, &create)?)?;
        let modules = Modules::new(self.modules.target().clone());
        let start = |file| Recording::start(file, Some(modules), self.params.mode, self.detect.clone());
        let recording = reach(thread, descriptor).map_err(failed).and_then(start);
        match recording {
            Ok(_) => call(entry, &[Argument::Number(descriptor)])?,
            Err(_) => call(syscall, &close(descriptor))?,
        };
        recording.and_then(|recording| recording.check(&self.modules).map(|()| recording))
    }

    /// If a recorder is loaded: its entry point, if it is this very one. Its file is gone, so its code is compared.
    fn entry(&self) -> Option<Option<Address>> {
        use object::{Object, ObjectSection, ObjectSymbol};
        let loaded = self.modules.all().into_iter().find(|module| module.name().contains(RECORDER_FILE))?;
        let find = || {
            let file = object::read::elf::ElfFile64::<object::LittleEndian>::parse(RECORDER).ok()?;
            let (text, base) = (file.section_by_name(".text")?, Address(loaded.bias()));
            let code = self.modules.target().bytes(base + text.address(), text.size() as usize).ok()?;
            let entry = file.dynamic_symbols().find(|symbol| symbol.name() == Ok("tospace_start"))?;
            (code == text.data().ok()?).then(|| base + entry.address())
        };
        Some(find())
    }
}

/// Opens a memory file that the target has just made. Another of its threads could have put something else there.
fn reach(thread: ThreadId, descriptor: u64) -> io::Result<File> {
    let file = File::options().read(true).write(true).open(format!("/proc/{thread}/fd/{descriptor}"))?;
    let name = fs::read_link(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file)))?;
    let is_ours = name.to_string_lossy().starts_with(&format!("/memfd:{RECORDER_FILE}")) && file.metadata()?.len() == 0;
    is_ours.then_some(file).ok_or_else(|| io::Error::other("the target put another file in its place"))
}
