//! A live process, read without stopping it.

mod access;
pub(crate) mod files;
mod gather;
pub(crate) mod maps;
mod pagemap;
mod scan;
mod smaps;
mod status;

use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{fs, process};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub(crate) use access::refusal;
pub(crate) use maps::FileId;
pub use pagemap::Pagemap;
pub(crate) use scan::{Query, Run};
pub use smaps::{Footprint, footprints};
pub(crate) use status::Status;

use crate::{Address, MappedFile, Mapping, Memory, ProcessError, ReadError, Target, ThreadId};

/// A live process. Reading it neither stops nor traces it.
#[derive(Debug)]
pub struct Process {
    pid: u32,
    pidfd: OwnedFd,
    /// Whether its threads have other ids in a PID namespace of its own.
    has_inner_ids: bool,
    /// The thread through which memory is reached: the main one, until that exits before the others.
    memory_thread: AtomicU32,
    /// The file behind each mapping that was last listed, by its start.
    files: Mutex<FxHashMap<Address, maps::FileId>>,
}

impl Process {
    /// Checks that the process may be read. The id of any of its threads will do.
    pub fn open(id: u32) -> Result<Arc<Self>, ProcessError> {
        let status = Status::of(id).map_err(|_| ProcessError::NoSuchProcess(id))?;
        let pid = status.number("Tgid");
        if pid == process::id() {
            return Err(ProcessError::OwnProcess(id));
        }
        // SAFETY: the call takes no pointer.
        let pidfd = match Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) }) {
            Err(Errno::ESRCH) => return Err(ProcessError::NoSuchProcess(id)),
            outcome => outcome.map_err(ProcessError::system("watch the process, which takes Linux 5.3"))?,
        };
        // SAFETY: the descriptor is new, so nothing else owns it.
        let pidfd = unsafe { OwnedFd::from_raw_fd(pidfd as i32) };
        let has_inner_ids = status.numbers("NSpid").nth(1).is_some();
        let process = Self { pid, pidfd, has_inner_ids, memory_thread: AtomicU32::new(pid), files: Mutex::default() };
        match process.read_spans(&[RemoteIoVec { base: 0, len: 1 }], &mut [0]) {
            Ok(_) | Err(Errno::EFAULT) => Ok(Arc::new(process)),
            Err(Errno::ESRCH) if status.number("Kthread") == 1 => Err(ProcessError::KernelThread(pid)),
            Err(Errno::ESRCH) => Err(ProcessError::Exited(pid)),
            Err(Errno::EPERM | Errno::EACCES) => Err(refusal(pid, ThreadId(process.memory_thread.load(Relaxed)))),
            Err(errno) => Err(ProcessError::system("read the process's memory")(errno)),
        }
    }

    /// True once every thread has ended.
    pub fn has_exited(&self) -> bool {
        poll(&mut [PollFd::new(self.pidfd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    /// Its anonymous and shared memory, resident or in swap: about what a copy of it takes.
    pub fn private_bytes(&self) -> u64 {
        let Some(status) = self.memory_thread().and_then(|thread| Status::of(thread).ok()) else { return 0 };
        ["RssAnon", "RssShmem", "VmSwap", "HugetlbPages"]
            .iter()
            .map(|field| u64::from(status.number(field)) << 10)
            .sum()
    }

    pub(crate) fn auxiliary_vector(&self) -> Vec<(u64, u64)> {
        let bytes = self.directory().and_then(|directory| fs::read(directory.join("auxv"))).unwrap_or_default();
        let entries = bytes.as_chunks::<8>().0.as_chunks::<2>().0;
        entries.iter().map(|[key, value]| (u64::from_le_bytes(*key), u64::from_le_bytes(*value))).collect()
    }

    pub(crate) fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    /// Every thread that the kernel lists, ended ones too.
    pub(crate) fn tasks(&self) -> io::Result<Vec<ThreadId>> {
        let entries = fs::read_dir(format!("/proc/{}/task", self.pid))?;
        Ok(entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok().map(ThreadId)).collect())
    }

    /// The nanoseconds for which a thread has run, if the kernel counts them.
    pub(crate) fn run_time(&self, thread: ThreadId) -> Option<u64> {
        fs::read_to_string(format!("/proc/{}/task/{thread}/schedstat", self.pid)).ok()?.split(' ').next()?.parse().ok()
    }

    /// Whether a thread runs, or only lacks a processor.
    pub fn is_runnable(&self, thread: ThreadId) -> bool {
        Status::of(thread).is_ok_and(|status| status.text("State").starts_with('R'))
    }

    pub(crate) fn has_thread(&self, thread: ThreadId) -> bool {
        Path::new(&format!("/proc/{}/task/{thread}", self.pid)).exists()
    }

    /// An ending thread gives up its memory, and with it this link, some time before it is a zombie.
    fn has_memory(&self, thread: u32) -> bool {
        let link = fs::read_link(format!("/proc/{}/task/{thread}/exe", self.pid));
        !link.is_err_and(|error| error.kind() == io::ErrorKind::NotFound || error.raw_os_error() == Some(libc::ESRCH))
    }

    /// A thread that has not ended.
    pub(crate) fn memory_thread(&self) -> Option<u32> {
        let last = self.memory_thread.load(Relaxed);
        if self.has_memory(last) {
            return Some(last);
        }
        let next = self.tasks().ok()?.into_iter().find(|thread| self.has_memory(thread.0))?.0;
        self.memory_thread.store(next, Relaxed);
        Some(next)
    }

    pub(crate) fn directory(&self) -> io::Result<PathBuf> {
        let ended = || io::Error::new(io::ErrorKind::NotFound, ProcessError::Exited(self.pid));
        let thread = self.memory_thread().filter(|_| !self.has_exited()).ok_or_else(ended)?;
        Ok(format!("/proc/{thread}").into())
    }

    /// Gives the bytes read, which stop short at the first page that is not there.
    fn read_spans(&self, spans: &[RemoteIoVec], into: &mut [u8]) -> nix::Result<usize> {
        self.read_vectored(spans, &mut [IoSliceMut::new(into)])
    }

    pub(crate) fn read_vectored(&self, spans: &[RemoteIoVec], into: &mut [IoSliceMut<'_>]) -> nix::Result<usize> {
        let mut thread = self.memory_thread.load(Relaxed);
        loop {
            match process_vm_readv(Pid::from_raw(thread as i32), into, spans) {
                Err(Errno::ESRCH) => {
                    thread = self.memory_thread().filter(|&next| next != thread).ok_or(Errno::ESRCH)?
                }
                outcome => return outcome,
            }
        }
    }
}

impl Memory for Process {
    fn read(&self, mut address: Address, mut into: &mut [u8]) -> Result<(), ReadError> {
        while !into.is_empty() {
            let span = RemoteIoVec { base: address.0 as usize, len: into.len() };
            let read = self.read_spans(&[span], into).ok().filter(|&read| read > 0).ok_or(ReadError { address })?;
            address += read as u64;
            into = &mut into[read..];
        }
        Ok(())
    }

    fn gather(&self, addresses: &[Address], width: usize, into: &mut [u8]) -> Result<(), ReadError> {
        gather::gather(self, addresses, width, into)
    }
}

impl Target for Process {
    fn pid(&self) -> u32 {
        self.pid
    }

    fn is_live(&self) -> bool {
        true
    }

    fn proc_dir(&self) -> Option<PathBuf> {
        self.directory().ok()
    }

    fn mappings(&self) -> io::Result<Vec<Mapping>> {
        let listed = maps::read(&self.directory()?)?;
        let files = listed.iter().filter(|(mapping, _)| mapping.path.is_some());
        *self.files.lock() = files.map(|(mapping, id)| (mapping.range.start, *id)).collect();
        Ok(listed.into_iter().map(|(mapping, _)| mapping).collect())
    }

    fn populated(&self, mapping: &Mapping) -> Vec<Range<Address>> {
        // An untouched page of a private file holds the file's bytes. Reading one of shared memory would allocate it.
        let in_use = || Pagemap::open(&self.directory().ok()?).ok()?.in_use(&mapping.range).ok();
        (mapping.path.is_none() || mapping.shared).then(in_use).flatten().unwrap_or_else(|| vec![mapping.range.clone()])
    }

    fn open_mapped(&self, mapping: &Mapping) -> io::Result<MappedFile> {
        let Mapping { range, label, path, .. } = mapping;
        if label.as_deref() == Some("[vdso]") {
            return MappedFile::copy_of(self, range);
        }
        let id = self.files.lock().get(&range.start).copied();
        let (path, id) = path.as_deref().zip(id).ok_or(io::ErrorKind::NotFound)?;
        files::behind(&self.directory()?, mapping, path, id).ok_or_else(|| {
            let message = format!(
                "the {} that the target maps was deleted or replaced, or is not readable: run tospace as root to reach it",
                path.display()
            );
            io::Error::new(io::ErrorKind::NotFound, message)
        })
    }

    fn open_path(&self, path: &Path) -> io::Result<MappedFile> {
        files::by_path(&self.directory()?, path)
    }

    fn auxv(&self, key: u64) -> Option<u64> {
        self.auxiliary_vector().into_iter().find(|(found, _)| *found == key).map(|(_, value)| value)
    }

    fn thread_ids(&self) -> io::Result<Vec<ThreadId>> {
        let mut threads = self.tasks()?;
        threads.retain(|thread| thread.0 != self.pid || self.has_memory(thread.0));
        Ok(threads)
    }

    fn thread_name(&self, thread: ThreadId) -> Option<String> {
        let name = fs::read(format!("/proc/{}/task/{thread}/comm", self.pid)).ok()?;
        Some(String::from_utf8_lossy(name.strip_suffix(b"\n")?).into_owned())
    }

    fn inner_thread_id(&self, thread: ThreadId) -> u32 {
        let status = self.has_inner_ids.then(|| Status::of(thread).ok()).flatten();
        status.and_then(|status| status.numbers("NSpid").last()).unwrap_or(thread.0)
    }
}
