//! A thread's request in a control block. The thread withdraws it if the reply is late.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::layout::{control, state};

pub(super) struct Request<'a> {
    block: &'a [AtomicU64],
    pub kind: u64,
    pub argument: u64,
}

impl<'a> Request<'a> {
    pub fn pending(words: &'a [AtomicU64], block: usize) -> Option<Self> {
        let block = &words[block..];
        let field = |index: usize| block[index].load(Relaxed);
        let is_pending = block[control::STATE].load(Acquire) != state::IDLE;
        is_pending.then(|| Self { block, kind: field(control::REQUEST), argument: field(control::ARGUMENT) })
    }

    /// True if the thread is still waiting. It then waits until the reply, or the death of the calling thread.
    pub fn hold_for_patching(&self) -> bool {
        self.block[control::STATE].compare_exchange(state::PENDING, state::PATCHING, SeqCst, SeqCst).is_ok()
    }

    /// Whether the thread has waited from the request until now.
    pub fn is_awaited(&self) -> bool {
        let field = |index: usize| self.block[index].load(SeqCst);
        field(control::STATE) == state::PENDING
            && [control::REQUEST, control::ARGUMENT].map(field) == [self.kind, self.argument]
    }

    pub fn reply(self, reply: u64) {
        self.block[control::REPLY].store(reply, Relaxed);
        self.block[control::STATE].store(state::IDLE, Release);
    }
}
