//! The threads, descriptors and address space that requests need. A lack of them is reported here, by name, before it can
//! show as a panic or as a file that seems to be missing.

use std::io;
use std::os::fd::AsFd;

use crossbeam_channel::bounded;
use parking_lot::Mutex;
use rayon::ThreadBuilder;
use tospace_protocol::{Error, ErrorKind};
use tospace_target::own_memory::{check_limits, has_room_for_thread};

/// Enough to open a target, read its files on several threads, and write a dump.
const SPARE_DESCRIPTORS: usize = 16;
/// What the answer about one address or handle takes at most, from the walk to its JSON.
const ITEM_BYTES: usize = 512;

/// Fails unless there is room to answer about so many addresses or handles.
pub fn check_room_for_items(count: usize) -> Result<(), Error> {
    Ok(check_limits(count.saturating_mul(ITEM_BYTES))?)
}

/// Whether a frame can be read and parsed: its buffer may double, and its params are copied.
pub fn has_room_for_frame(length: usize) -> bool {
    check_limits(3 * length).is_ok()
}

/// Starts a thread. The error names the limits that can prevent it.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<std::thread::JoinHandle<T>, Error> {
    check_room_for_thread()?;
    // The caller must not take that room before the thread has used it.
    let (starting, started) = bounded::<()>(0);
    let run = move || {
        drop(starting);
        work()
    };
    let thread = std::thread::Builder::new().name(name.into()).spawn(run).map_err(no_thread)?;
    let _ = started.recv();
    Ok(thread)
}

pub fn check_room_for_thread() -> Result<(), Error> {
    if has_room_for_thread() { Ok(()) } else { Err(no_thread(io::ErrorKind::OutOfMemory.into())) }
}

pub fn no_thread(cause: io::Error) -> Error {
    let remedy = "raise `ulimit -u` or the cgroup's pids.max, or else `ulimit -v` or `ulimit -d` for its stack";
    Error::new(ErrorKind::LimitExceeded, format!("cannot start a thread ({cause}): {remedy}"))
}

pub fn no_descriptor(cause: io::Error) -> Error {
    Error::new(ErrorKind::LimitExceeded, format!("too few file descriptors are free ({cause}): raise `ulimit -n`"))
}

pub fn check_descriptors() -> Result<(), Error> {
    let copies = (0..SPARE_DESCRIPTORS).map(|_| io::stderr().as_fd().try_clone_to_owned());
    copies.collect::<io::Result<Vec<_>>>().map(drop).map_err(no_descriptor)
}

/// Starts rayon's pool with as many threads as can be had. Left to itself, it panics for good if one cannot start.
pub fn start_pool() -> Result<(), Error> {
    static IS_STARTED: Mutex<bool> = Mutex::new(false);
    let mut is_started = IS_STARTED.lock();
    if *is_started {
        return Ok(());
    }
    let asked = std::env::var("RAYON_NUM_THREADS").ok().and_then(|count| count.parse().ok()).filter(|&count| count > 0);
    let wanted = asked.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    let mut idle = Vec::new();
    while idle.len() < wanted {
        let (sender, receiver) = bounded::<ThreadBuilder>(1);
        match spawn("pool", move || receiver.recv().map(ThreadBuilder::run)) {
            Ok(_) => idle.push(sender),
            Err(error) if idle.is_empty() => return Err(error),
            // The target may count against the same limit, so half are given back.
            Err(_) => {
                idle.truncate(idle.len().div_ceil(2));
                break;
            }
        }
    }
    let run = |thread: ThreadBuilder| idle[thread.index()].send(thread).map_err(|_| io::ErrorKind::BrokenPipe.into());
    // It fails only if the program that embeds the session has started the pool.
    let _ = rayon::ThreadPoolBuilder::new().num_threads(idle.len()).spawn_handler(run).build_global();
    *is_started = true;
    Ok(())
}
