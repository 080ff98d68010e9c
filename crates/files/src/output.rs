//! Writing files that hold a target's data.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::linkat;
use tospace_protocol::{Error, ErrorKind};

/// Writes a file that only its owner can read, and that appears at `path` whole or not at all.
///
/// `write` fills an unbuffered temporary file beside `path`. If it fails, what was at `path` is untouched.
pub fn write_private<T, E: Into<Error>>(
    path: &Path,
    write: impl FnOnce(&mut File) -> Result<T, E>,
) -> Result<T, Error> {
    let failed = |cause: io::Error| write_failed(path, &cause);
    if path.metadata().is_ok_and(|existing| !existing.is_file()) {
        return Err(failed(io::Error::other("it exists and is not a regular file")));
    }
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut drafts = tempfile::Builder::new();
    drafts.prefix(".tospace-");
    // A file with no name leaves nothing behind if tospace is killed. Not every file system can make one.
    let unnamed = File::options().read(true).write(true).mode(0o600).custom_flags(libc::O_TMPFILE).open(folder);
    let (value, draft) = match unnamed {
        Ok(mut file) => {
            let value = write(&mut file).map_err(Into::into)?;
            let own_link = format!("/proc/self/fd/{}", file.as_raw_fd());
            let link = |name: &Path| Ok(linkat(AT_FDCWD, &*own_link, AT_FDCWD, name, AtFlags::AT_SYMLINK_FOLLOW)?);
            (value, drafts.make_in(folder, link).map_err(failed)?.into_temp_path())
        }
        Err(cause) if cause.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            let mut named = drafts.tempfile_in(folder).map_err(failed)?;
            (write(named.as_file_mut()).map_err(Into::into)?, named.into_temp_path())
        }
        Err(cause) => return Err(failed(cause)),
    };
    draft.persist(path).map_err(|error| failed(error.error))?;
    Ok(value)
}

/// The error for a failed write to `path`.
pub fn write_failed(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot write {}: {cause}", path.display()))
}
