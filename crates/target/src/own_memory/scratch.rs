//! Unnamed files that stand in for memory. The kernel can write their pages out, and frees them when tospace ends.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use memmap2::MmapMut;
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::Resource;
use nix::sys::statfs::{FsType, TMPFS_MAGIC, statfs};

use super::budget::resource_limit;

const RAMFS_MAGIC: FsType = FsType(0x8584_58f6);
/// The target may write to the same disk. A tenth of it is left free, or this much if that is less.
const SPARE_DISK: u64 = 1 << 30;

/// A folder on a disk that has room for a file of this size.
pub(super) fn folder_for(bytes: usize) -> Option<&'static Path> {
    static FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| match std::env::var_os("TMPDIR") {
        Some(folder) if !folder.is_empty() => vec![folder.into()],
        _ => vec!["/var/tmp".into(), "/tmp".into()],
    });
    if is_past_file_limit(bytes) {
        return None;
    }
    let has_room = |folder: &&Path| {
        let is_writable = nix::unistd::access(*folder, nix::unistd::AccessFlags::W_OK).is_ok();
        statfs(*folder).is_ok_and(|disk| {
            let block = disk.block_size() as u64;
            let room = (disk.blocks_available() * block).saturating_sub((disk.blocks() * block / 10).min(SPARE_DISK));
            is_writable && ![TMPFS_MAGIC, RAMFS_MAGIC].contains(&disk.filesystem_type()) && bytes as u64 <= room
        })
    };
    FOLDERS.iter().map(PathBuf::as_path).find(has_room)
}

/// Zeroed bytes. The mapping needs no descriptor.
pub(super) fn map(bytes: usize) -> Option<MmapMut> {
    let file = tempfile::tempfile_in(folder_for(bytes)?).ok()?;
    // In a sparse file, a write to a full disk would raise SIGBUS.
    fallocate(&file, FallocateFlags::empty(), 0, bytes.try_into().ok()?).ok()?;
    // SAFETY: the file has no name, so nothing else changes it.
    unsafe { MmapMut::map_mut(&file) }.ok()
}

/// Zeroed bytes in a file that is only in memory. Like any shared mapping, it does not count under `RLIMIT_DATA`.
pub(super) fn map_in_memory(bytes: usize) -> Option<MmapMut> {
    if is_past_file_limit(bytes) {
        return None;
    }
    let file = File::from(memfd_create(c"tospace-scratch", MFdFlags::MFD_CLOEXEC).ok()?);
    file.set_len(bytes as u64).ok()?;
    // SAFETY: as above.
    unsafe { MmapMut::map_mut(&file) }.ok()
}

/// Passing that limit raises SIGXFSZ.
fn is_past_file_limit(bytes: usize) -> bool {
    resource_limit(Resource::RLIMIT_FSIZE).is_some_and(|limit| bytes as u64 > limit)
}
