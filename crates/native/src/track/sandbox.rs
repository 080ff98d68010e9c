//! The limits that a process runs under, as far as they concern the recorder.

use std::fs;

use procfs::process::{LimitValue, Process};
use tospace_target::Target;

use super::layout::{FEW_RINGS, ring_start};

/// The recorder may take no more than this part of the address space that a process has left.
const SHARE_OF_ADDRESS_SPACE: u64 = 10;

/// The seccomp mode and the count of filters. A filter is never removed, so while these stay, the filters do.
#[derive(PartialEq, Eq)]
pub(super) struct State(Vec<Vec<u8>>);

impl State {
    /// `None` unless all threads have the same.
    pub fn of(target: &dyn Target) -> Option<Self> {
        let mut states = target.thread_ids().ok()?.into_iter().filter_map(|thread| {
            let status = fs::read(format!("/proc/{thread}/status")).ok()?;
            let lines = status.split(|&byte| byte == b'\n').filter(|line| line.starts_with(b"Seccomp"));
            Some(Self(lines.map(Vec::from).collect()))
        });
        let first = states.next()?;
        states.all(|state| state == first).then_some(first)
    }
}

/// Why the recorder would bring a process too near to its `ulimit -v`, if it would.
pub(super) fn lack_of_address_space(target: &dyn Target) -> Option<String> {
    let process = Process::new_with_root(target.proc_dir()?).ok()?;
    let LimitValue::Value(limit) = process.limits().ok()?.max_address_space.soft_limit else { return None };
    let (left, needed) = (limit.saturating_sub(process.stat().ok()?.vsize), ring_start(FEW_RINGS) as u64 * 8);
    (left < needed * SHARE_OF_ADDRESS_SPACE).then(|| {
        let (left, needed) = (left >> 20, needed.div_ceil(1 << 20));
        format!("it has only {left} MiB of address space left under `ulimit -v`, and the recorder would take {needed}")
    })
}
