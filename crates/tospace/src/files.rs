//! Files and descriptors.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::unistd::{dup2_stdin, dup2_stdout};
use tospace_protocol::{Error, ErrorKind};

/// Makes an error of the form "cannot DOING: CAUSE".
pub fn cannot<E: std::fmt::Display>(doing: impl std::fmt::Display) -> impl FnOnce(E) -> Error {
    move |cause| Error::new(ErrorKind::Io, format!("cannot {doing}: {cause}"))
}

/// Parses a path argument. A server behind a socket has another working directory.
pub fn absolute(text: &str) -> io::Result<PathBuf> {
    std::path::absolute(text)
}

/// Writes a file that only its owner can read. A failure leaves the old file whole.
pub fn write(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    write_with_mode(path, bytes, None)
}

/// The same, for a file that any user can read.
pub fn write_public(path: &Path, bytes: &[u8]) -> Result<(), Error> {
    write_with_mode(path, bytes, Some(0o644))
}

fn write_with_mode(path: &Path, bytes: &[u8], mode: Option<u32>) -> Result<(), Error> {
    let failed = || cannot(format!("write {}", path.display()));
    // A pipe or a device, such as /dev/stderr, cannot be replaced.
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return fs::write(path, bytes).map_err(failed());
    }
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    tospace_session::write_private(&path, |file| {
        let permitted = mode.map_or(Ok(()), |mode| file.set_permissions(fs::Permissions::from_mode(mode)));
        permitted.and_then(|()| file.write_all(bytes)).map_err(failed())
    })
}

/// Refuses a path that [`write`] would, before long work is spent on it.
pub fn check_writable(path: &Path) -> Result<(), Error> {
    let check = || match fs::metadata(path) {
        Ok(found) if found.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        Ok(found) if !found.is_file() => Ok(()),
        _ => tempfile::tempfile_in(std::path::absolute(path)?.parent().unwrap_or(path)).map(drop),
    };
    check().map_err(cannot(format!("write {}", path.display())))
}

/// Moves standard input to a descriptor that no child inherits, and leaves an empty input in its place.
pub fn take_stdin() -> Result<File, Error> {
    let take = || -> io::Result<File> {
        let input = io::stdin().as_fd().try_clone_to_owned()?;
        dup2_stdin(File::open("/dev/null")?)?;
        Ok(input.into())
    };
    take().map_err(cannot("take over standard input"))
}

/// Moves standard output to a descriptor that no child inherits, and leaves `replacement` in its place.
pub fn take_stdout(replacement: impl AsFd) -> Result<File, Error> {
    let take = || -> io::Result<File> {
        let output = io::stdout().as_fd().try_clone_to_owned()?;
        dup2_stdout(replacement)?;
        Ok(output.into())
    };
    take().map_err(cannot("take over standard output"))
}
