//! Notices that a file has changed while it is open, so that nothing read from it afterwards is believed.
//!
//! A read of a mapping past the end of its file raises SIGBUS. The handler puts zeros there, and interrupts every job.

use std::ffi::c_void;
use std::fs::{self, File};
use std::io;
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::SystemTime;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use slotmap::{DefaultKey, SlotMap};
use tospace_protocol::{Error, ErrorKind};

use crate::PAGE;

/// The file is watched until this is dropped.
#[derive(Debug)]
pub(crate) struct FileWatch(DefaultKey);

struct Watched {
    path: PathBuf,
    has_changed: bool,
    by: Evidence,
}

enum Evidence {
    /// A fault at one of these addresses.
    Fault(Range<usize>),
    /// Another length or time of modification than these. It shows a file that was written again, too.
    Metadata(File, (u64, SystemTime)),
}

/// Nothing reads a mapped file while it holds the lock, so the handler can take it.
fn watched() -> MutexGuard<'static, SlotMap<DefaultKey, Watched>> {
    static WATCHED: OnceLock<Mutex<SlotMap<DefaultKey, Watched>>> = OnceLock::new();
    WATCHED.get_or_init(Mutex::default).lock().unwrap_or_else(PoisonError::into_inner)
}

/// The action that SIGBUS had.
static PREVIOUS: OnceLock<Option<SigAction>> = OnceLock::new();

impl FileWatch {
    /// Drop it before the mapping.
    pub fn of_mapping(file: &File, mapping: &[u8]) -> Self {
        let Range { start, end } = mapping.as_ptr_range();
        let watch = Self::new(file, Evidence::Fault(start as usize..end as usize));
        let flags = SaFlags::SA_SIGINFO | SaFlags::SA_ONSTACK;
        let action = SigAction::new(SigHandler::SigAction(on_bus_error), flags, SigSet::empty());
        // SAFETY: the handler makes only system calls, and takes a lock that the faulting thread does not hold.
        PREVIOUS.get_or_init(|| unsafe { sigaction(Signal::SIGBUS, &action) }.ok());
        watch
    }

    /// It keeps a descriptor, and costs each check a system call, so it is for the file that is the target.
    pub fn of_contents(file: &File) -> io::Result<Self> {
        Ok(Self::new(file, Evidence::Metadata(file.try_clone()?, version(file)?)))
    }

    fn new(file: &File, by: Evidence) -> Self {
        let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap_or_default();
        Self(watched().insert(Watched { path, has_changed: false, by }))
    }
}

impl Drop for FileWatch {
    fn drop(&mut self) {
        watched().remove(self.0);
    }
}

fn version(file: &File) -> io::Result<(u64, SystemTime)> {
    file.metadata().and_then(|metadata| Ok((metadata.len(), metadata.modified()?)))
}

/// Fails for as long as a file that has changed is open.
pub fn check_open_files() -> Result<(), Error> {
    for file in watched().values_mut() {
        file.has_changed |=
            matches!(&file.by, Evidence::Metadata(it, then) if version(it).is_ok_and(|now| now != *then));
        if file.has_changed {
            let remedy = "detach, and open the target again when the file is whole";
            let message = format!("{} was cut short or written to while it was open: {remedy}", file.path.display());
            return Err(Error::new(ErrorKind::BadFile, message));
        }
    }
    Ok(())
}

extern "C" fn on_bus_error(_signal: libc::c_int, info: *mut libc::siginfo_t, _context: *mut c_void) {
    // SAFETY: the kernel passes the signal's information, which has an address if a fault raised it.
    let address = unsafe { ((*info).si_code > 0).then(|| (*info).si_addr() as usize) };
    if !address.is_some_and(replace_by_zeros)
        && let Some(Some(previous)) = PREVIOUS.get()
    {
        // SAFETY: it was the action before. It is taken when the instruction faults again.
        let _ = unsafe { sigaction(Signal::SIGBUS, previous) };
    }
}

/// Replaces a watched mapping from the page of `address` on.
fn replace_by_zeros(address: usize) -> bool {
    let start = address - address % PAGE as usize;
    watched().values_mut().any(|file| {
        let Evidence::Fault(range) = &file.by else { return false };
        let Some(length) = range.contains(&address).then(|| NonZero::new(range.end - start)).flatten() else {
            return false;
        };
        file.has_changed = true;
        tospace_job::interrupt_all_for_truncation();
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_FIXED | MapFlags::MAP_NORESERVE;
        // SAFETY: these pages are the mapping's own, which is only read, and whose bytes are parsed as untrusted.
        unsafe { mmap_anonymous(NonZero::new(start), length, ProtFlags::PROT_READ, flags) }.is_ok()
    })
}
