//! Why a core cannot be opened.

use std::io;
use std::path::PathBuf;

use tospace_protocol::{Error, ErrorKind, limits};

/// Why a core cannot be opened.
#[derive(Debug, thiserror::Error)]
pub enum CoreError {
    #[error("cannot read {}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("{} {flaw}", path.display())]
    Flawed { path: PathBuf, flaw: Flaw },
    #[error("{} is not the program of this core: {reason}", path.display())]
    WrongExecutable { path: PathBuf, reason: String },
}

/// What is wrong with a core's file, as the rest of a sentence that starts with its name.
#[derive(Debug, thiserror::Error)]
pub enum Flaw {
    #[error(
        "is not a core, nor a heap file that tospace knows: give an ELF core from the kernel, gcore or `tospace dump`, \
         or a runtime's own heap dump, plain or in gzip, zstd or lz4"
    )]
    NotElf,
    #[error("is a program or library, not a core: give a core, or the id of a running process")]
    NotCore,
    #[error("is not the core of an x86-64 process, which is all that tospace reads")]
    OtherMachine,
    #[error("is cut short inside its headers: check `ulimit -c` and the free space where it was written")]
    CutShort,
    #[error("is damaged: {0}")]
    Damaged(&'static str),
    #[error("is a dump in format {0}, which this tospace does not read: use the version that wrote it")]
    OtherVersion(u64),
    #[error("expands past the limit of {} GiB: decompress it first", limits::DECOMPRESSED_CORE_BYTES >> 30)]
    TooLarge,
    #[error("needs a zstd window past the limit of {} MiB: decompress it first, with `zstd -d --long=31`", .0 >> 20)]
    WindowTooLarge(u64),
    #[error("has more than the limit of {} segments", limits::CORE_SEGMENTS)]
    TooManySegments,
    #[error("cannot be decompressed: {0}")]
    Compression(io::Error),
    #[error("cannot be decompressed into the temporary folder ({0}): set TMPDIR to one with room")]
    Scratch(io::Error),
    #[error("cannot be read: {0}")]
    Io(#[from] io::Error),
}

impl From<CoreError> for Error {
    fn from(error: CoreError) -> Self {
        let kind = match &error {
            CoreError::Io { .. } | CoreError::Flawed { flaw: Flaw::Io(_) | Flaw::Scratch(_), .. } => ErrorKind::Io,
            CoreError::Flawed { flaw: Flaw::TooLarge | Flaw::WindowTooLarge(_) | Flaw::TooManySegments, .. } => {
                ErrorKind::LimitExceeded
            }
            CoreError::Flawed { .. } | CoreError::WrongExecutable { .. } => ErrorKind::BadCore,
        };
        Self::new(kind, error)
    }
}
