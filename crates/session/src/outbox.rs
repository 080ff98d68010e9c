//! What goes to one client. The engine only ever queues here, so a slow reader cannot hold the target.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tospace_protocol::frame::write_frame;
use tospace_protocol::message;
use tospace_protocol::methods::Notification;

/// The backlog past which droppable notifications are dropped, counted in handles.
const BACKLOG: usize = 1 << 18;

/// Builds a frame's body, off the engine thread.
type Deferred = Box<dyn FnOnce() -> Option<Vec<u8>> + Send>;

#[derive(Default)]
struct Queue {
    frames: VecDeque<(usize, Deferred)>,
    weight: usize,
    closed: bool,
}

pub struct Outbox {
    queue: Mutex<Queue>,
    queued: Condvar,
    output: Mutex<Watched>,
    /// When the write that is under way last made progress.
    writing_since: Arc<Mutex<Option<Instant>>>,
}

/// An output that records how long each write has been waiting.
struct Watched {
    inner: Box<dyn Write + Send>,
    since: Arc<Mutex<Option<Instant>>>,
}

impl Write for Watched {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        *self.since.lock() = Some(Instant::now());
        let written = self.inner.write(&bytes[..bytes.len().min(256 << 10)]);
        *self.since.lock() = None;
        written
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl Outbox {
    pub fn new(inner: Box<dyn Write + Send>) -> Self {
        let since = Arc::default();
        let output = Mutex::new(Watched { inner, since: Arc::clone(&since) });
        Self { queue: Mutex::default(), queued: Condvar::new(), output, writing_since: since }
    }

    /// Queues a notification that must arrive.
    pub fn notify<N: Notification>(&self, notification: N) {
        self.push(&mut self.queue.lock(), 1, move || notification);
    }

    /// Queues a notification about `weight` handles, unless the client is too far behind. Says whether it did.
    pub fn offer<N: Notification>(&self, weight: usize, build: impl FnOnce() -> N + Send + 'static) -> bool {
        let mut queue = self.queue.lock();
        let has_room = queue.weight < BACKLOG;
        if has_room {
            self.push(&mut queue, weight + 8, build);
        }
        has_room
    }

    fn push<N: Notification>(&self, queue: &mut Queue, weight: usize, build: impl FnOnce() -> N + Send + 'static) {
        if !queue.closed {
            queue.weight += weight;
            queue.frames.push_back((weight, Box::new(move || message::request(None, N::NAME, &build()).ok())));
            self.queued.notify_one();
        }
    }

    /// Writes what was queued before now, then `body`. It blocks while the client does not read.
    pub fn send(&self, body: Option<&[u8]>) -> io::Result<()> {
        let mut output = self.output.lock();
        let frames = std::mem::take(&mut self.queue.lock().frames);
        let write_all = || {
            for (weight, build) in frames {
                build().map_or(Ok(()), |body| write_frame(&mut *output, &body))?;
                self.queue.lock().weight -= weight;
            }
            body.map_or(Ok(()), |body| write_frame(&mut *output, body))
        };
        write_all().inspect_err(|_| self.close())
    }

    /// Writes notifications as they are queued, until the outbox is closed or the output breaks.
    pub fn pump(&self) {
        loop {
            let mut queue = self.queue.lock();
            self.queued.wait_while(&mut queue, |queue| queue.frames.is_empty() && !queue.closed);
            if queue.closed {
                return;
            }
            drop(queue);
            let _ = self.send(None);
        }
    }

    pub fn close(&self) {
        self.queue.lock().closed = true;
        self.queued.notify_one();
    }

    /// How long the client has been taking nothing of what it is being sent.
    pub fn stalled_for(&self) -> Duration {
        self.writing_since.lock().map_or(Duration::ZERO, |since| since.elapsed())
    }
}
