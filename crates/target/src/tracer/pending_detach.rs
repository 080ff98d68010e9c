//! Threads that a tracer could not let go before it was dropped. ptrace detaches only from a thread that has stopped,
//! and one that is stuck in the kernel stops later; a main thread that has exited is reported with the whole process.

use std::cell::RefCell;

use nix::unistd::gettid;

use super::ptrace::{self, Report, Request};
use super::restart::preserve_wait;
use crate::process::Status;
use crate::{Process, ThreadId};

thread_local! {
    static PENDING: RefCell<Vec<ThreadId>> = const { RefCell::new(Vec::new()) };
}

fn is_ours(thread: ThreadId) -> bool {
    Status::of(thread).is_ok_and(|status| status.number("TracerPid") == gettid().as_raw() as u32)
}

pub(super) fn add(threads: impl IntoIterator<Item = ThreadId>) {
    PENDING.with_borrow_mut(|left| left.extend(threads.into_iter().filter(|&thread| is_ours(thread))));
}

/// Hands some back to a new tracer.
pub(super) fn take(is_wanted: impl Fn(ThreadId) -> bool) -> Vec<ThreadId> {
    PENDING.with_borrow_mut(|left| left.extract_if(.., |thread| is_wanted(*thread) && is_ours(*thread)).collect())
}

/// Lets go of what this thread's earlier tracers had to leave, and says whether any is left. While one is, the thread
/// must call this now and then, or end.
pub fn detach_pending() -> bool {
    PENDING.with_borrow_mut(|left| {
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
    if let (Ok(context), Ok(process)) = (ptrace::context(thread), Process::open(thread.0)) {
        preserve_wait(thread, context, &*process, &mut Default::default());
    }
    let _ = Request::Detach.send(thread, if event == 0 { signal } else { 0 });
}
