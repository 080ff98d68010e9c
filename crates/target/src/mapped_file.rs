//! A file's bytes, shared without copying.

use std::fmt;
use std::fs::File;
use std::io;
use std::ops::{Deref, Range};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use memmap2::{Mmap, MmapOptions};
use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use stable_deref_trait::{CloneStableDeref, StableDeref};

use crate::file_watch::FileWatch;
use crate::{Address, Memory, PAGE};

/// The bytes of a file, or of a part of one. Clones share them.
#[derive(Clone)]
pub struct MappedFile {
    owner: Arc<Owner>,
    range: Range<usize>,
}

enum Owner {
    /// The watches come first, so that they are dropped first.
    Mapped {
        _watches: Vec<FileWatch>,
        map: Mmap,
    },
    Copied(Vec<u8>),
}

/// Names a file without opening it, since opening a device or a FIFO can block or have effects.
pub(crate) fn locate(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH).open(path)
}

/// The same under `root`, from which absolute symbolic links start too.
pub(crate) fn locate_in(root: &Path, path: &Path) -> io::Result<File> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_IN_ROOT);
    match openat2(locate(root)?, path, how) {
        // Older container profiles deny openat2, and it gives up when it races with a rename.
        Err(Errno::ENOSYS | Errno::EPERM | Errno::EAGAIN) => locate(&root.join(path.strip_prefix("/").unwrap_or(path))),
        outcome => Ok(outcome?.into()),
    }
}

/// Opens a located file to read, if it is a regular one.
pub(crate) fn open_regular(located: File) -> io::Result<File> {
    if !located.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
    }
    File::open(format!("/proc/self/fd/{}", located.as_raw_fd()))
}

impl MappedFile {
    /// Maps the regular file at `path`.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::reopen(locate(path)?)
    }

    pub(crate) fn reopen(located: File) -> io::Result<Self> {
        let file = open_regular(located)?;
        Self::map_part(&file, 0, file.metadata()?.len())
    }

    /// An image that has no file, and is a few pages long: the vdso.
    pub(crate) fn copy_of(memory: &dyn Memory, range: &Range<Address>) -> io::Result<Self> {
        const LIMIT: u64 = 1 << 20;
        Ok(memory.bytes(range.start, LIMIT.min(range.end - range.start) as usize).map_err(io::Error::other)?.into())
    }

    /// The caller has checked that the file is that long.
    pub(crate) fn map_part(file: &File, offset: u64, length: u64) -> io::Result<Self> {
        Self::map(file, offset, length, Vec::new())
    }

    /// All of a file that is the target, of which any change is noticed.
    pub(crate) fn map_target(file: &File) -> io::Result<Self> {
        let watches = vec![FileWatch::of_contents(file)?];
        Self::map(file, 0, file.metadata()?.len(), watches)
    }

    fn map(file: &File, offset: u64, length: u64, mut watches: Vec<FileWatch>) -> io::Result<Self> {
        // SAFETY: the mapping is read-only, and its bytes are parsed as untrusted. Like the dynamic loader, we expect
        // files to be replaced, not rewritten in place. If one shrinks all the same, its watch deals with the fault.
        let map = unsafe { MmapOptions::new().offset(offset).len(length as usize).map(file) };
        // Callers take a file that cannot be mapped for one that is missing.
        if map.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::OutOfMemory) {
            tospace_job::interrupt_all_for_memory();
        }
        let map = map?;
        watches.push(FileWatch::of_mapping(file, &map));
        Ok(Self { range: 0..map.len(), owner: Arc::new(Owner::Mapped { _watches: watches, map }) })
    }

    /// Reads as a mapping would, but fails where that would raise SIGBUS, as in a file that has shrunk. Gives how many
    /// bytes were read, which is not zero.
    pub(crate) fn read_at(&self, offset: u64, into: &mut [u8]) -> Option<usize> {
        let Some(bytes) = self.get(offset as usize..).filter(|bytes| !bytes.is_empty()) else {
            // The rest of the last page is zero.
            let zeros = (self.len() as u64).next_multiple_of(PAGE).checked_sub(offset).filter(|&zeros| zeros > 0)?;
            let zeros = into.len().min(zeros as usize);
            into[..zeros].fill(0);
            return Some(zeros);
        };
        let span = RemoteIoVec { base: bytes.as_ptr() as usize, len: bytes.len().min(into.len()) };
        process_vm_readv(Pid::this(), &mut [io::IoSliceMut::new(into)], &[span]).ok().filter(|&read| read > 0)
    }

    /// `length` bytes at `offset`, if they are all there.
    pub fn slice(&self, offset: u64, length: u64) -> Option<Self> {
        let end = offset.checked_add(length).filter(|&end| end <= self.len() as u64)?;
        let start = self.range.start;
        Some(Self { owner: self.owner.clone(), range: start + offset as usize..start + end as usize })
    }
}

impl From<Vec<u8>> for MappedFile {
    fn from(bytes: Vec<u8>) -> Self {
        Self { range: 0..bytes.len(), owner: Arc::new(Owner::Copied(bytes)) }
    }
}

impl Deref for MappedFile {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &*self.owner {
            Owner::Mapped { map, .. } => &map[self.range.clone()],
            Owner::Copied(bytes) => &bytes[self.range.clone()],
        }
    }
}

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

// SAFETY: the bytes belong to the `Arc`'s owner, which is never changed, so they stay put when the handle moves.
unsafe impl StableDeref for MappedFile {}
// SAFETY: a clone has the same owner and range.
unsafe impl CloneStableDeref for MappedFile {}

impl fmt::Debug for MappedFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MappedFile({} bytes)", self.len())
    }
}
