//! One moment of a target, as a value.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use crate::page_cache::SharedPages;
use crate::{Address, Core, MappedFile, Mapping, Memory, ProcessCopy, ReadError, Target, Thread, ThreadId};

/// The memory, threads and mappings of one moment. Whatever reads a heap reads it through one of these.
///
/// A snapshot of a stopped process reads the process itself, so whoever resumes that must [`expire`](Self::expire) the
/// snapshot first. Any other source does not change, and its snapshot never expires.
pub struct Snapshot {
    source: Arc<dyn Target>,
    threads: Vec<Thread>,
    mappings: OnceLock<Vec<Mapping>>,
    /// For a process or a core, where a read is a system call, and one of a word costs about as much as one of a page.
    pages: Option<SharedPages>,
    expired: AtomicBool,
}

impl Snapshot {
    /// `threads` are all of the source's, and none of them runs.
    pub fn new(source: Arc<dyn Target>, threads: Vec<Thread>) -> Arc<Self> {
        let pages = (source.is_live() || source.as_core().is_some()).then(SharedPages::default);
        Arc::new(Self { source, threads, mappings: OnceLock::new(), pages, expired: AtomicBool::new(false) })
    }

    pub fn threads(&self) -> &[Thread] {
        &self.threads
    }

    /// The same memory with no cache, for bytes that are read once, as the heap's own are.
    pub fn uncached(&self) -> &dyn Memory {
        &*self.source
    }

    /// The process is about to run. From now on, reads give its memory as it is then.
    pub fn expire(&self) {
        self.expired.store(true, Ordering::SeqCst);
    }

    /// Whatever was read while this was false is of the one moment.
    pub fn is_expired(&self) -> bool {
        self.expired.load(Ordering::SeqCst)
    }
}

impl Memory for Snapshot {
    fn read(&self, address: Address, into: &mut [u8]) -> Result<(), ReadError> {
        match &self.pages {
            Some(pages) if !self.is_expired() && !self.as_copy().is_some_and(|copy| copy.holds(address)) => {
                pages.read(&*self.source, address, into)
            }
            _ => self.source.read(address, into),
        }
    }

    fn gather(&self, addresses: &[Address], width: usize, into: &mut [u8]) -> Result<(), ReadError> {
        self.source.gather(addresses, width, into)
    }
}

impl Target for Snapshot {
    fn pid(&self) -> u32 {
        self.source.pid()
    }

    fn is_live(&self) -> bool {
        self.source.is_live()
    }

    fn as_core(&self) -> Option<&Core> {
        self.source.as_core()
    }

    fn as_copy(&self) -> Option<&ProcessCopy> {
        self.source.as_copy()
    }

    fn proc_dir(&self) -> Option<PathBuf> {
        self.source.proc_dir()
    }

    fn mappings(&self) -> io::Result<Vec<Mapping>> {
        match self.mappings.get() {
            Some(mappings) => Ok(mappings.clone()),
            None => self.source.mappings().map(|mappings| self.mappings.get_or_init(|| mappings).clone()),
        }
    }

    fn populated(&self, mapping: &Mapping) -> Vec<Range<Address>> {
        self.source.populated(mapping)
    }

    fn open_mapped(&self, mapping: &Mapping) -> io::Result<MappedFile> {
        self.source.open_mapped(mapping)
    }

    fn open_path(&self, path: &Path) -> io::Result<MappedFile> {
        self.source.open_path(path)
    }

    fn auxv(&self, key: u64) -> Option<u64> {
        self.source.auxv(key)
    }

    fn thread_ids(&self) -> io::Result<Vec<ThreadId>> {
        Ok(self.threads.iter().map(|thread| thread.id).collect())
    }

    fn thread_name(&self, thread: ThreadId) -> Option<String> {
        self.source.thread_name(thread)
    }

    fn inner_thread_id(&self, thread: ThreadId) -> u32 {
        self.source.inner_thread_id(thread)
    }
}
