//! The room under `ulimit -v` and `ulimit -d`.
//!
//! Past `RLIMIT_AS` no mapping of any kind can be made, and Rust aborts where a vector cannot grow. So work is
//! interrupted while the large buffers can still double, which lets it reach its next check.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::resource::Resource::{self, RLIMIT_AS, RLIMIT_DATA};
use procfs::process::{Process, StatM};

use super::budget::{FLOOR, resource_limit};
use crate::PAGE;

/// The bytes in large buffers, whether in memory or in scratch files.
static MAPPED: AtomicUsize = AtomicUsize::new(0);

pub(super) fn add(bytes: usize) {
    MAPPED.fetch_add(bytes, Relaxed);
}

pub(super) fn remove(bytes: usize) {
    MAPPED.fetch_sub(bytes, Relaxed);
}

/// The bytes left under a limit, if it is set and they can be told.
fn left_under(resource: Resource, used_pages: fn(&StatM) -> u64) -> Option<u64> {
    let limit = resource_limit(resource)?;
    Some(limit.saturating_sub(used_pages(&Process::myself().ok()?.statm().ok()?) * PAGE))
}

/// Whether so many more bytes leave as much address space free as the large buffers will then take.
pub(super) fn has_address_space(bytes: usize) -> bool {
    let total = MAPPED.load(Relaxed).saturating_add(bytes);
    let has_room = |left| total.saturating_add(bytes) as u64 <= left;
    total <= FLOOR || left_under(RLIMIT_AS, |used| used.size).is_none_or(has_room)
}

/// Whether so many bytes of small blocks fit, which no scratch file can take.
pub(super) fn has_data_segment(bytes: usize) -> bool {
    bytes < FLOOR / 16 || left_under(RLIMIT_DATA, |used| used.data).is_none_or(|left| bytes as u64 <= left)
}

/// Whether a new thread's stack fits, with room to spare. The thread itself goes on to map a stack for signals, and the
/// standard library aborts if that fails.
pub fn has_room_for_thread() -> bool {
    const NEEDED: u64 = (2 << 20) + (512 << 10);
    let left = [left_under(RLIMIT_AS, |used| used.size), left_under(RLIMIT_DATA, |used| used.data)];
    left.into_iter().flatten().all(|left| left >= NEEDED)
}
