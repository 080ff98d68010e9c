//! Guards that resume stopped threads when they are dropped, so that no error path leaves one stopped.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::{Result, Tracer, Waker};
use crate::{Thread, ThreadId};

/// Keeps a pause, or the holds that [`Tracer::resume_but`] left. Any thread may own or drop it. Once the last one is
/// dropped, [`Tracer::wait`] is woken and resumes every thread. After a [`Tracer::resume`] it has no effect.
#[derive(Clone, Debug)]
#[must_use = "the threads are resumed when this is dropped"]
pub struct PauseGuard {
    _token: Arc<Token>,
}

#[derive(Debug)]
pub(super) struct Token(Waker);

impl Drop for Token {
    fn drop(&mut self) {
        self.0.wake();
    }
}

/// The tracer, while it holds one thread. The thread is released when this is dropped.
pub struct Held<'a> {
    tracer: &'a mut Tracer,
    pub thread: Thread,
}

impl Deref for Held<'_> {
    type Target = Tracer;

    fn deref(&self) -> &Tracer {
        self.tracer
    }
}

impl DerefMut for Held<'_> {
    fn deref_mut(&mut self) -> &mut Tracer {
        self.tracer
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        // It fails only if the process has gone, which the next wait reports.
        let _ = self.tracer.release(self.thread.id);
    }
}

impl Tracer {
    /// Ties the threads that are stopped now, and until the next [`resume`](Self::resume), to a guard.
    pub fn guard(&mut self) -> PauseGuard {
        let token = self.guarded.as_ref().and_then(|token| token.upgrade());
        let token = token.unwrap_or_else(|| Arc::new(Token(self.waker())));
        self.guarded = Some(Arc::downgrade(&token));
        PauseGuard { _token: token }
    }

    /// Stops one thread for as long as the result lives.
    pub fn held(&mut self, thread: ThreadId) -> Result<Held<'_>> {
        Ok(Held { thread: self.hold(thread)?, tracer: self })
    }

    pub(super) fn resume_if_unguarded(&mut self) -> Result<()> {
        if self.guarded.as_ref().is_some_and(|token| token.strong_count() == 0) { self.resume() } else { Ok(()) }
    }
}
