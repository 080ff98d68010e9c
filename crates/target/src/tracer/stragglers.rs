//! Threads that a tracer could not let go before it was dropped. ptrace detaches only from a thread that has stopped,
//! and one that is stuck in the kernel stops later; a main thread that has exited is reported with the whole process.

use std::cell::RefCell;

use nix::unistd::gettid;

use super::ptrace::{self, Report, Request};
use crate::ThreadId;
use crate::process::Status;

thread_local! {
    static STRAGGLERS: RefCell<Vec<ThreadId>> = const { RefCell::new(Vec::new()) };
}

fn is_ours(thread: ThreadId) -> bool {
    Status::of(thread).is_ok_and(|status| status.number("TracerPid") == gettid().as_raw() as u32)
}

pub(super) fn leave(threads: impl IntoIterator<Item = ThreadId>) {
    STRAGGLERS.with_borrow_mut(|left| left.extend(threads.into_iter().filter(|&thread| is_ours(thread))));
}

/// Hands some back to a new tracer.
pub(super) fn take(is_wanted: impl Fn(ThreadId) -> bool) -> Vec<ThreadId> {
    STRAGGLERS.with_borrow_mut(|left| left.extract_if(.., |thread| is_wanted(*thread) && is_ours(*thread)).collect())
}

/// Lets go of what this thread's earlier tracers had to leave, and says whether any is left. While one is, the thread
/// must call this now and then, or end.
pub fn release_stragglers() -> bool {
    STRAGGLERS.with_borrow_mut(|left| {
        left.retain(|&thread| {
            match ptrace::peek(Some(thread)) {
                Some((_, Report::Stopped { signal, event })) => detach(thread, signal, event),
                Some(_) => ptrace::reap(thread),
                None => {}
            }
            is_ours(thread)
        });
        !left.is_empty()
    })
}

/// From any stop, with the signal that it holds.
pub(super) fn detach(thread: ThreadId, signal: libc::c_int, event: libc::c_int) {
    let _ = Request::Detach.send(thread, if event == 0 { signal } else { 0 });
}
