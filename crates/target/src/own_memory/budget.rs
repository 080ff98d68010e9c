//! How much anonymous memory the large buffers may take. Small ones are not counted, but their resident size is
//! measured and taken off the budget.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use parking_lot::Mutex;
use procfs::{Current, Meminfo};

use crate::Cgroup;

/// This much is always allowed, so that a small question reads no limits and makes no file.
pub(super) const FLOOR: usize = 4 << 20;
/// A buffer this large leaves the last quarter of the budget to smaller ones, for which a file costs more.
const BULK: usize = 1 << 20;
/// The other processes in the cgroup change what is free.
const MEASURE_INTERVAL: Duration = Duration::from_millis(50);

static CHARGED: AtomicUsize = AtomicUsize::new(0);
static MAX_MEMORY: AtomicU64 = AtomicU64::new(u64::MAX);
/// Past this, tospace would break `--max-memory` or take what other processes need.
static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);
/// Past this, `RLIMIT_DATA` is near, which does not count scratch files.
static DATA_LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);
static MEASURED: Mutex<Option<Instant>> = Mutex::new(None);

/// Bounds the anonymous memory of this process.
pub fn set_max_memory(bytes: u64) {
    MAX_MEMORY.store(bytes, Relaxed);
    *MEASURED.lock() = None;
}

pub(super) fn has_max_memory() -> bool {
    MAX_MEMORY.load(Relaxed) != u64::MAX
}

/// Whether a buffer of this size would get anonymous memory now, and not a scratch file.
pub fn fits_in_memory(bytes: usize) -> bool {
    is_within(bytes, || {
        let limit = LIMIT.load(Relaxed).min(DATA_LIMIT.load(Relaxed));
        if bytes < BULK { limit } else { limit / 4 * 3 }
    })
}

/// Whether it may have anonymous memory if no scratch file can be made.
pub(super) fn allows(bytes: usize) -> bool {
    is_within(bytes, || LIMIT.load(Relaxed))
}

fn is_within(bytes: usize, limit: impl FnOnce() -> usize) -> bool {
    let wanted = CHARGED.load(Relaxed).saturating_add(bytes);
    wanted <= FLOOR || {
        measure();
        wanted <= limit()
    }
}

pub(super) fn charge(bytes: usize) {
    CHARGED.fetch_add(bytes, Relaxed);
}

pub(super) fn refund(bytes: usize) {
    CHARGED.fetch_sub(bytes, Relaxed);
}

pub(super) fn resource_limit(resource: Resource) -> Option<u64> {
    getrlimit(resource).ok().map(|(soft, _)| soft).filter(|&soft| soft != RLIM_INFINITY)
}

/// It allocates, and so may be entered again.
fn measure() {
    let Some(mut measured) = MEASURED.try_lock() else { return };
    if measured.is_some_and(|measured| measured.elapsed() < MEASURE_INTERVAL) {
        return;
    }
    *measured = Some(Instant::now());
    // With no descriptor to spare, the last figures stand.
    let Ok(status) = procfs::process::Process::myself().and_then(|process| process.status()) else { return };
    let (charged, resident) = (CHARGED.load(Relaxed) as u64, status.rssanon.unwrap_or(0) << 10);
    let machine = Meminfo::current().ok().and_then(|info| info.mem_available);
    let free = machine.into_iter().chain(Cgroup::own().free_bytes()).min().unwrap_or(u64::MAX);
    // Half of what would be free without tospace's buffers is left for the target to grow into.
    let share = free.saturating_add(resident.min(charged)) / 2;
    let asked = MAX_MEMORY.load(Relaxed).saturating_sub(resident.saturating_sub(charged));
    LIMIT.store(share.min(asked) as usize, Relaxed);
    let uncharged = (status.vmdata.unwrap_or(0) << 10).saturating_sub(charged);
    let data = resource_limit(Resource::RLIMIT_DATA).map(|limit| limit.saturating_sub(uncharged) / 4 * 3);
    DATA_LIMIT.store(data.unwrap_or(u64::MAX) as usize, Relaxed);
}
