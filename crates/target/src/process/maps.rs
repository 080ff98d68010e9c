//! `/proc/ID/maps`, parsed as bytes because paths need not be UTF-8.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use crate::{Address, Mapping};

/// A file's device and inode as `maps` prints them. On overlayfs and btrfs, `stat` gives other numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FileId {
    device: (u64, u64),
    inode: u64,
}

pub(crate) fn read(proc_dir: &Path) -> io::Result<Vec<(Mapping, FileId)>> {
    Ok(fs::read(proc_dir.join("maps"))?.split(|&byte| byte == b'\n').filter_map(parse).collect())
}

fn hex(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok()
}

/// The first column.
pub(super) fn range(text: &str) -> Option<Range<Address>> {
    let (start, end) = text.split_once('-')?;
    Some(Address(hex(start)?)..Address(hex(end)?))
}

fn parse(line: &[u8]) -> Option<(Mapping, FileId)> {
    let mut columns = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(columns.next()?).ok();
    let (span, modes, offset, device, inode) = (text()?, text()?, text()?, text()?, text()?);
    let (major, minor) = device.split_once(':')?;
    let name = columns.next().unwrap_or_default().trim_ascii_start();
    let is_file = name.starts_with(b"/");
    let mapping = Mapping {
        range: range(span)?,
        readable: modes.contains('r'),
        writable: modes.contains('w'),
        executable: modes.contains('x'),
        shared: modes.contains('s'),
        path: is_file.then(|| OsStr::from_bytes(name.strip_suffix(b" (deleted)").unwrap_or(name)).into()),
        file_offset: hex(offset)?,
        label: (!is_file && !name.is_empty()).then(|| String::from_utf8_lossy(name).into_owned()),
    };
    Some((mapping, FileId { device: (hex(major)?, hex(minor)?), inode: inode.parse().ok()? }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_spaces_and_odd_bytes_in_a_path() {
        let (mapping, _) = parse(b"1000-3000 r-xp 00002000 fe:01 77      /opt/my  app/\xff.so (deleted)").unwrap();
        assert_eq!(mapping.path.unwrap().as_os_str().as_bytes(), b"/opt/my  app/\xff.so");
        assert_eq!((mapping.range, mapping.file_offset), (Address(0x1000)..Address(0x3000), 0x2000));
        assert!(mapping.executable && !mapping.writable);
    }

    #[test]
    fn tells_labels_from_paths() {
        let label = |line| parse(line).unwrap().0.label;
        assert_eq!(label(b"1000-2000 rw-p 00000000 00:00 0    [heap]").as_deref(), Some("[heap]"));
        assert_eq!(label(b"1000-2000 rw-p 00000000 00:00 0 "), None);
    }
}
