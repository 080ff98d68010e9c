//! Work that is repeated on a thread of its own, as a client of its own, for as long as the target lasts.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use crossbeam_channel::{Sender, bounded};
use parking_lot::Mutex;
use tospace_job::{Interrupted, Job};
use tospace_protocol::Error;
use tospace_target::own_memory::keep_reserve;

use crate::request::Request;
use crate::resources::spawn;

/// Dropping it cancels the step in hand, and waits for the thread.
pub struct Task {
    /// That of the latest step. There is none once the task is to end.
    job: Arc<Mutex<Option<Arc<Job>>>>,
    wake: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Task {
    /// `step` gives the time of the next one, if there is to be one.
    pub fn spawn(
        request: &Request,
        mut step: impl FnMut(&Request) -> Option<Instant> + Send + 'static,
    ) -> Result<Self, Error> {
        let (peer, target) = (request.peer.another()?, Arc::downgrade(&request.attachment()?));
        let (job, (wake, woken)) = (Arc::new(Mutex::new(Some(Arc::<Job>::default()))), bounded(1));
        let latest = job.clone();
        let thread = spawn("monitor", move || {
            // A job stays interrupted, so a step that ran out of memory or of pause must not pass its own on.
            let renew = || {
                latest.lock().as_mut().map(|job| {
                    *job = Arc::default();
                    job.clone()
                })
            };
            while let Some(request) = renew().map(|job| Request::new(&peer, job)) {
                keep_reserve();
                let is_same_target = request.attachment().is_ok_and(|now| Arc::as_ptr(&now) == target.as_ptr());
                let Some(due) = is_same_target.then(|| step(&request)).flatten() else { break };
                let _ = woken.recv_deadline(due);
            }
        })?;
        Ok(Self { job, wake, thread: Some(thread) })
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.job.lock().take().into_iter().for_each(|job| job.interrupt(Interrupted::Cancelled));
        let _ = self.wake.try_send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
