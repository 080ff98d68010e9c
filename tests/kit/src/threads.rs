//! What the kernel says of a process's threads.

use std::fs;

/// A field of every thread's status.
pub fn thread_statuses(pid: u32, field: &str) -> Vec<String> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).expect("the process is gone");
    let texts = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
    texts.map(|text| text.lines().find_map(|line| line.strip_prefix(field)).unwrap()[2..].to_owned()).collect()
}

/// How many threads have a tracer.
pub fn traced_threads(pid: u32) -> usize {
    thread_statuses(pid, "TracerPid").iter().filter(|tracer| *tracer != "0").count()
}

/// Whether a tracer has stopped every thread.
pub fn is_paused(pid: u32) -> bool {
    thread_statuses(pid, "State").iter().all(|state| state.starts_with('t'))
}

/// Whether a signal has stopped every thread.
pub fn is_suspended(pid: u32) -> bool {
    thread_statuses(pid, "State").iter().all(|state| state.starts_with('T'))
}

/// Whether a thread is waiting in a `read` of standard input.
pub fn awaits_input(pid: u32) -> bool {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).expect("the process is gone");
    let mut calls = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("syscall")).ok());
    calls.any(|call| call.starts_with("0 0x0 "))
}
