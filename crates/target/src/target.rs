//! What a live process and a core have in common.

use std::fmt;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::{Address, Core, MappedFile, Memory, ProcessCopy, Registers};

/// A kernel thread id, as tospace's own PID namespace sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ThreadId(pub u32);

impl fmt::Display for ThreadId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A stopped thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Thread {
    pub id: ThreadId,
    pub registers: Registers,
}

/// One range of the target's address space.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Mapping {
    pub range: Range<Address>,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
    /// The file as the target names it, without any ` (deleted)`. Read it through [`Target::open_mapped`].
    pub path: Option<PathBuf>,
    pub file_offset: u64,
    /// The kernel's name for a mapping that has no file, such as `[heap]`.
    pub label: Option<String>,
}

impl Mapping {
    /// The one of `mappings`, which are in address order, that holds `address`.
    pub fn holding(mappings: &[Self], address: Address) -> Option<&Self> {
        holding(mappings, address, |mapping| &mapping.range)
    }
}

/// The item of a sorted, disjoint list whose range holds `address`.
pub fn holding<T>(items: &[T], address: Address, range: impl Fn(&T) -> &Range<Address>) -> Option<&T> {
    items.get(items.partition_point(|item| range(item).end <= address)).filter(|item| range(item).start <= address)
}

/// Whether a file's name is that of glibc's main library, which had its version in it until 2.34.
pub fn is_glibc(name: &str) -> bool {
    name.starts_with("libc.so.6") || name.starts_with("libc-2.")
}

/// A live process or a core. Any thread may read it; only a tracer stops it.
pub trait Target: Memory {
    fn pid(&self) -> u32;

    /// False for a core.
    fn is_live(&self) -> bool;

    fn as_core(&self) -> Option<&Core> {
        None
    }

    fn as_copy(&self) -> Option<&ProcessCopy> {
        None
    }

    /// Where `/proc` describes a live target's memory. It is not `/proc/PID` once the main thread has exited.
    fn proc_dir(&self) -> Option<PathBuf> {
        None
    }

    /// The mappings now, in address order.
    fn mappings(&self) -> io::Result<Vec<Mapping>>;

    /// The parts of a mapping that are worth a scan. The rest was never touched, or a core lacks it.
    fn populated(&self, mapping: &Mapping) -> Vec<Range<Address>> {
        vec![mapping.range.clone()]
    }

    /// The file that is really behind a mapping, even if its path now names another one or none.
    fn open_mapped(&self, mapping: &Mapping) -> io::Result<MappedFile>;

    /// A file by its path on the target's file system: a separate debug file, say.
    fn open_path(&self, path: &Path) -> io::Result<MappedFile>;

    /// An entry of the auxiliary vector: `AT_ENTRY` is the program's entry point, `AT_BASE` the loader's base, and
    /// `AT_RANDOM` the address of some bytes on the main thread's stack.
    fn auxv(&self, key: u64) -> Option<u64>;

    fn thread_ids(&self) -> io::Result<Vec<ThreadId>>;

    fn thread_name(&self, thread: ThreadId) -> Option<String>;

    /// The id by which the target knows one of its threads, which differs in another PID namespace.
    fn inner_thread_id(&self, thread: ThreadId) -> u32 {
        thread.0
    }
}
