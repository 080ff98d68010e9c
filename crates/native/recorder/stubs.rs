//! Executable memory near the hooked functions. tospace writes their stubs to it, through `/proc/PID/mem`.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use crate::area::Area;
use crate::layout::{CODE_TO_HOOK, MAX_STUB_REGIONS, STUB_REACH, STUB_REGION_BYTES, STUB_REGIONS};
use crate::sys::{self, Call};

/// They outlast a run, as the jumps to them do.
static REGIONS: [AtomicU64; MAX_STUB_REGIONS] = [const { AtomicU64::new(0) }; MAX_STUB_REGIONS];

/// Maps the regions that tospace needs, as far as it can, and lists all.
pub fn map_regions(area: Area) {
    let wanted = (0..MAX_STUB_REGIONS).map(|index| area.word(CODE_TO_HOOK + index).load(Relaxed));
    for code in wanted.take_while(|&code| code != 0) {
        let is_near = |region: u64| region.abs_diff(code) < STUB_REACH;
        if let Some(entry) = REGIONS.iter().find(|it| it.load(Relaxed) == 0 || is_near(it.load(Relaxed)))
            && entry.load(Relaxed) == 0
        {
            let around = (20..STUB_REACH.ilog2()).flat_map(|bit| [code.saturating_sub(1 << bit), code + (1 << bit)]);
            entry.store([0].into_iter().chain(around).find_map(|hint| map(hint, is_near)).unwrap_or(0), Relaxed);
        }
    }
    for (index, region) in REGIONS.iter().enumerate() {
        area.word(STUB_REGIONS + index).store(region.load(Relaxed), Relaxed);
    }
}

fn map(hint: u64, is_near: impl Fn(u64) -> bool) -> Option<u64> {
    let (protection, flags) = (sys::READ | sys::EXECUTE, sys::MAP_PRIVATE_ANONYMOUS);
    // SAFETY: a hint replaces no mapping, and only the new one is unmapped.
    unsafe {
        let start = Call::Mmap.checked([hint as usize, STUB_REGION_BYTES, protection, flags, usize::MAX]).ok()?;
        if !is_near(start as u64) {
            Call::Munmap.make([start, STUB_REGION_BYTES]);
            return None;
        }
        Some(start as u64)
    }
}
