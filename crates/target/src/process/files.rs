//! Finding the files that a process really maps.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};

use super::maps::{self, FileId};
use crate::{Address, MappedFile, Mapping};

/// Names a file without opening it, since opening a device or a FIFO can block or have effects.
fn locate(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_PATH).open(path)
}

/// The same under the process's root, from which its absolute symbolic links start too.
fn locate_in_root(proc_dir: &Path, path: &Path) -> io::Result<File> {
    let root = proc_dir.join("root");
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_IN_ROOT);
    match openat2(locate(&root)?, path, how) {
        // Older container profiles deny openat2, and it gives up when it races with a rename.
        Err(Errno::ENOSYS | Errno::EPERM | Errno::EAGAIN) => locate(&root.join(path.strip_prefix("/").unwrap_or(path))),
        outcome => Ok(outcome?.into()),
    }
}

fn map(located: File) -> io::Result<MappedFile> {
    if !located.metadata()?.is_file() {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a regular file"));
    }
    MappedFile::map(&File::open(format!("/proc/self/fd/{}", located.as_raw_fd()))?)
}

pub(super) fn by_path(proc_dir: &Path, path: &Path) -> io::Result<MappedFile> {
    map(locate_in_root(proc_dir, path)?)
}

/// `map_files` takes `CAP_SYS_ADMIN`. Without it, every other way to the file is tried, and checked against `id`.
pub(super) fn behind(proc_dir: &Path, mapping: &Mapping, path: &Path, id: FileId) -> Option<MappedFile> {
    let link = format!("map_files/{:x}-{:x}", mapping.range.start.0, mapping.range.end.0);
    let checked = |located: io::Result<File>| located.and_then(map).ok().filter(|file| identify(file) == Some(id));
    let held_open = || {
        let same_name = |link: &Path| {
            let named = fs::read_link(link).unwrap_or_default();
            named.as_os_str().as_encoded_bytes().starts_with(path.as_os_str().as_encoded_bytes())
        };
        let links = fs::read_dir(proc_dir.join("fd")).ok()?.flatten().map(|entry| entry.path());
        links.filter(|link| same_name(link)).find_map(|link| checked(locate(&link)))
    };
    (locate(&proc_dir.join(link)).and_then(map).ok())
        .or_else(|| checked(locate_in_root(proc_dir, path)))
        .or_else(|| checked(locate(&proc_dir.join("exe"))))
        .or_else(|| checked(locate(path)))
        .or_else(held_open)
}

/// What our own `maps` says of a file, which is what the target's says on every file system.
fn identify(file: &MappedFile) -> Option<FileId> {
    let start = Address(file.as_ptr() as u64);
    let own = maps::read(Path::new("/proc/self")).ok()?;
    own.into_iter().find_map(|(mapping, id)| mapping.range.contains(&start).then_some(id))
}
