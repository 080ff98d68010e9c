//! The `PAGEMAP_SCAN` request of Linux 6.7, which lists pages by their state and can write-protect them.

use std::ops::Range;
use std::os::fd::AsRawFd;

use linux_raw_sys::general::{PM_SCAN_WP_MATCHING, page_region, pm_scan_arg};
use nix::errno::Errno;

use super::Pagemap;
use crate::Address;

const PAGEMAP_SCAN: libc::Ioctl = libc::_IOWR::<pm_scan_arg>(b'f' as u32, 16);

/// Which pages a scan lists. The masks are of `PAGE_IS_*`.
#[derive(Clone, Copy, Default)]
pub(crate) struct Query {
    pub all_of: u32,
    pub any_of: u32,
    pub none_of: u32,
    /// The states that tell one run from the next.
    pub reported: u32,
    /// Write-protects the pages that it lists, and skips mappings that are not registered for that.
    pub protects: bool,
}

/// Pages that are alike in the states that were asked for.
pub(crate) type Run = (Range<Address>, u32);

impl Pagemap {
    /// Adds to `runs`, in address order. After a failure, pages may have been protected that are not listed.
    pub(crate) fn scan(&self, range: &Range<Address>, query: Query, runs: &mut Vec<Run>) -> nix::Result<()> {
        // The kernel's own buffer has 512 entries. A scan that fills more can misreport where it ended.
        let mut found = [page_region { start: 0, end: 0, categories: 0 }; 256];
        let mut start = range.start.0;
        while start < range.end.0 {
            let mut request = pm_scan_arg {
                size: size_of::<pm_scan_arg>() as u64,
                flags: if query.protects { PM_SCAN_WP_MATCHING.into() } else { 0 },
                start,
                end: range.end.0,
                walk_end: 0,
                vec: found.as_mut_ptr() as u64,
                vec_len: found.len() as u64,
                max_pages: 0,
                category_inverted: query.none_of.into(),
                category_mask: (query.all_of | query.none_of).into(),
                category_anyof_mask: query.any_of.into(),
                return_mask: query.reported.into(),
            };
            // SAFETY: the kernel writes to the request, and to at most `vec_len` entries of `found`.
            let count = Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), PAGEMAP_SCAN, &mut request) })? as usize;
            runs.extend(found[..count].iter().map(|it| (Address(it.start)..Address(it.end), it.categories as u32)));
            if request.walk_end <= start {
                return Err(Errno::ESRCH);
            }
            start = request.walk_end;
        }
        Ok(())
    }
}
