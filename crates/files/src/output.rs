//! Writing files that hold a target's data.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::linkat;
use tempfile::TempPath;
use tospace_protocol::{Error, ErrorKind};

/// A file that only its owner can read, and that appears at its path whole or not at all.
pub struct Draft {
    pub file: File,
    path: PathBuf,
    /// Where the file is meanwhile, on a file system that cannot make one with no name.
    temporary: Option<TempPath>,
}

impl Draft {
    /// The file is unbuffered. Until it is kept, what is at `path` is untouched.
    pub fn new(path: &Path) -> Result<Self, Error> {
        let failed = |cause: io::Error| write_failed(path, &cause);
        if path.metadata().is_ok_and(|existing| !existing.is_file()) {
            return Err(failed(io::Error::other("it exists and is not a regular file")));
        }
        // A file with no name leaves nothing behind if tospace is killed.
        let unnamed =
            File::options().read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(folder(path));
        let (file, temporary) = match unnamed {
            Ok(file) => (file, None),
            Err(cause) if cause.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                let (file, temporary) = temporaries().tempfile_in(folder(path)).map_err(failed)?.into_parts();
                (file, Some(temporary))
            }
            Err(cause) => return Err(failed(cause)),
        };
        Ok(Self { file, path: path.into(), temporary })
    }

    /// Puts the file at its path.
    pub fn keep(self) -> Result<(), Error> {
        let failed = |cause: io::Error| write_failed(&self.path, &cause);
        let own_link = format!("/proc/self/fd/{}", self.file.as_raw_fd());
        let link =
            |name: &Path| io::Result::Ok(linkat(AT_FDCWD, &*own_link, AT_FDCWD, name, AtFlags::AT_SYMLINK_FOLLOW)?);
        let temporary = match self.temporary {
            Some(temporary) => temporary,
            None if link(&self.path).is_ok() => return Ok(()),
            // A link cannot replace a file, and a rename can.
            None => temporaries().make_in(folder(&self.path), link).map_err(failed)?.into_temp_path(),
        };
        temporary.persist(&self.path).map_err(|error| failed(error.error))
    }

    /// Keeps files that belong together. The earlier ones go first, so that their paths never hold some of each.
    pub fn keep_all(drafts: Vec<Self>) -> Result<(), Error> {
        for Self { path, .. } in &drafts {
            match std::fs::remove_file(path) {
                Err(cause) if cause.kind() != io::ErrorKind::NotFound => return Err(write_failed(path, &cause)),
                _ => {}
            }
        }
        drafts.into_iter().try_for_each(Self::keep)
    }
}

/// Not hidden, so that one which a kill leaves behind is seen.
fn temporaries() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("tospace-").suffix(".partial");
    builder
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Has `write` fill a [`Draft`], and keeps that if it succeeds.
pub fn write_private<T, E: Into<Error>>(
    path: &Path,
    write: impl FnOnce(&mut File) -> Result<T, E>,
) -> Result<T, Error> {
    let mut draft = Draft::new(path)?;
    let value = write(&mut draft.file).map_err(Into::into)?;
    draft.keep().map(|()| value)
}

/// The error for a failed write to `path`.
pub fn write_failed(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot write {}: {cause}", path.display()))
}
