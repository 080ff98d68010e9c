//! Separate debug files, looked for where gdb looks. A file that belongs to another build is never used.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::Object;
use tospace_target::Target;

use crate::elf::Elf;

const DEBUG_ROOT: &str = "/usr/lib/debug";

/// The debug file of `elf`, which the target knows as `path`.
pub(crate) fn find(target: &dyn Target, path: &Path, elf: &Elf) -> Option<Elf> {
    let build_id = elf.build_id();
    build_id.and_then(|id| by_build_id(target, id)).or_else(|| {
        let (name, crc) = elf.parsed()?.gnu_debuglink().ok()??;
        let name = OsStr::from_bytes(name);
        let folder = path.parent()?;
        let mirrored = Path::new(DEBUG_ROOT).join(folder.strip_prefix("/").ok()?);
        let places = [folder.join(name), folder.join(".debug").join(name), mirrored.join(name)];
        places.iter().filter(|place| *place != path).filter_map(|place| open(target, place)).find(|candidate| {
            // The checksum costs a pass over the whole file, so build ids decide where both files have one.
            match build_id.zip(candidate.build_id()) {
                Some((ours, theirs)) => ours == theirs,
                None => crc32fast::hash(&candidate.0) == crc,
            }
        })
    })
}

/// The file into which `dwz` moved the DWARF that `elf` shares with other files.
pub(crate) fn supplement(target: &dyn Target, path: &Path, elf: &Elf) -> Option<Elf> {
    let (name, id) = elf.parsed()?.gnu_debugaltlink().ok()??;
    let named = open(target, &path.parent()?.join(OsStr::from_bytes(name)));
    named.filter(|candidate| candidate.build_id() == Some(id)).or_else(|| by_build_id(target, id))
}

fn by_build_id(target: &dyn Target, id: &[u8]) -> Option<Elf> {
    let (first, rest) = id.split_first()?;
    let path = PathBuf::from(format!("{DEBUG_ROOT}/.build-id/{first:02x}/{}.debug", hex::encode(rest)));
    open(target, &path).filter(|candidate| candidate.build_id() == Some(id))
}

fn open(target: &dyn Target, path: &Path) -> Option<Elf> {
    target.open_path(path).ok().map(Elf)
}
