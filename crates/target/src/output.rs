//! Writing files that hold a target's data.

use std::fs::File;
use std::io;
use std::path::Path;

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
    folder.metadata().map_err(failed)?;
    let mut draft = tempfile::Builder::new().prefix(".tospace-").tempfile_in(folder).map_err(failed)?;
    let value = write(draft.as_file_mut()).map_err(Into::into)?;
    draft.persist(path).map_err(|error| failed(error.error))?;
    Ok(value)
}

/// The error for a failed write to `path`.
pub fn write_failed(path: &Path, cause: &dyn std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format!("cannot write {}: {cause}", path.display()))
}
