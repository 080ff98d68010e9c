//! What goes to one client. The engine only ever queues here, so a slow reader cannot hold the target.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tospace_protocol::frame::write_frame;
use tospace_protocol::message;
use tospace_protocol::methods::Notification;

/// The backlog past which a client is behind, counted in handles.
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

    /// Whether the client is so far behind that what it can do without should be dropped.
    pub fn is_behind(&self) -> bool {
        self.queue.lock().weight >= BACKLOG
    }

    pub fn notify<N: Notification>(&self, notification: N) {
        self.notify_later(0, move || notification);
    }

    /// Queues a notification about so many handles, which is built off this thread.
    pub fn notify_later<N: Notification>(&self, handles: usize, build: impl FnOnce() -> N + Send + 'static) {
        let (mut queue, weight) = (self.queue.lock(), handles + 8);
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

#[cfg(test)]
mod tests {
    use tospace_protocol::Collected;
    use tospace_protocol::frame::Frames;

    use super::*;

    #[test]
    fn notifications_go_before_the_answer_and_a_backlog_ends_when_they_are_written() {
        let (reader, writer) = io::pipe().unwrap();
        let outbox = Outbox::new(Box::new(writer));
        for gc in [1, 2] {
            assert!(!outbox.is_behind());
            outbox.notify_later(BACKLOG / 2, move || Collected { gc, ..Collected::default() });
        }
        assert!(outbox.is_behind());
        outbox.send(Some(br#"{"params":{"gc":3}}"#)).unwrap();
        assert!(!outbox.is_behind());
        drop(outbox);
        let gc = |body: Vec<u8>| serde_json::from_slice::<serde_json::Value>(&body).unwrap()["params"]["gc"].take();
        assert_eq!(Vec::from_iter(Frames::new(io::BufReader::new(reader), usize::MAX).flatten().map(gc)), [1, 2, 3]);
    }

    #[test]
    fn a_client_that_does_not_read_blocks_only_the_writer_and_shows_as_stalled() {
        let (reader, writer) = io::pipe().unwrap();
        let outbox = Outbox::new(Box::new(writer));
        std::thread::scope(|scope| {
            let sent = scope.spawn(|| outbox.send(Some(&[b' '; 1 << 20])));
            while outbox.stalled_for() < Duration::from_millis(20) {
                std::thread::sleep(Duration::from_millis(5));
            }
            outbox.notify(Collected::default());
            drop(reader);
            assert!(sent.join().unwrap().is_err());
        });
        // It returns at once, as the broken output has closed the outbox.
        outbox.pump();
    }
}
