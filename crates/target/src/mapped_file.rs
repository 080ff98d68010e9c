//! A file's bytes, shared without copying.

use std::fmt;
use std::fs::{File, OpenOptions};
use std::io;
use std::ops::{Deref, Range};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use stable_deref_trait::{CloneStableDeref, StableDeref};

/// The bytes of a file, or of a part of one. Clones share them.
#[derive(Clone)]
pub struct MappedFile {
    owner: Arc<Owner>,
    range: Range<usize>,
}

enum Owner {
    Mapped(Mmap),
    Copied(Vec<u8>),
}

/// Opens a file to read. A path that the target supplied may name a pipe or a device, which must not be opened.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "not a regular file"));
    }
    OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(path)
}

impl MappedFile {
    /// Maps the regular file at `path`.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::map(&open_regular(path)?)
    }

    /// Maps all of an open file.
    pub fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the mapping is read-only, and its bytes are parsed as untrusted. Like the dynamic loader, we rely on
        // programs and libraries being replaced, not rewritten in place.
        let map = unsafe { Mmap::map(file) }?;
        Ok(Self { range: 0..map.len(), owner: Arc::new(Owner::Mapped(map)) })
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
            Owner::Mapped(map) => &map[self.range.clone()],
            Owner::Copied(bytes) => &bytes[self.range.clone()],
        }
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
