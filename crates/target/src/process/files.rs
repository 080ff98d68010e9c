//! Finding the files that a process really maps.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use super::maps::{self, FileId};
use crate::mapped_file::{locate, locate_in};
use crate::{Address, MappedFile, Mapping};

pub(super) fn by_path(proc_dir: &Path, path: &Path) -> io::Result<MappedFile> {
    MappedFile::reopen(locate_in(&proc_dir.join("root"), path)?)
}

/// `map_files` takes `CAP_SYS_ADMIN`. Without it, every other way to the file is tried, and checked against `id`.
pub(crate) fn behind(proc_dir: &Path, mapping: &Mapping, path: &Path, id: FileId) -> Option<MappedFile> {
    let link = format!("map_files/{:x}-{:x}", mapping.range.start.0, mapping.range.end.0);
    let checked =
        |located: io::Result<File>| located.and_then(MappedFile::reopen).ok().filter(|file| identify(file) == Some(id));
    let held_open = || {
        let same_name = |link: &Path| {
            let named = fs::read_link(link).unwrap_or_default();
            named.as_os_str().as_encoded_bytes().starts_with(path.as_os_str().as_encoded_bytes())
        };
        let links = fs::read_dir(proc_dir.join("fd")).ok()?.flatten().map(|entry| entry.path());
        links.filter(|link| same_name(link)).find_map(|link| checked(locate(&link)))
    };
    (locate(&proc_dir.join(link)).and_then(MappedFile::reopen).ok())
        .or_else(|| checked(locate_in(&proc_dir.join("root"), path)))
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
