//! Where answers and progress go.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;

use crossbeam_channel::{Sender, unbounded};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tospace_protocol::{Error, ErrorKind, Progress};

use crate::files::cannot;
use crate::signals::{self, Signal};
use crate::text::{Safe, size};

/// Bytes that may wait for a slow reader before more is refused.
const BACKLOG: usize = 256 << 20;

/// A frontend's display. No method but `flush` waits for the reader, because the target may be waiting for us.
pub trait Screen {
    fn print(&mut self, text: String) -> Result<(), Error>;

    /// Shows how far a request has come; `None` when it has ended.
    fn progress(&mut self, progress: Option<&Progress>);

    /// True if a person reads this as it comes, so that long lists should be cut short.
    fn is_watched(&self) -> bool;

    fn has_colour(&self) -> bool {
        false
    }

    /// Waits until all that was printed has been written.
    fn flush(&mut self) -> Result<(), Error> {
        Ok(())
    }
}

/// Writes on a thread of its own. When the reader goes away, the program is told to end.
pub struct Spool {
    queue: Sender<Vec<u8>>,
    waiting: Arc<AtomicUsize>,
    writer: JoinHandle<io::Result<()>>,
}

impl Spool {
    pub fn new(mut write: impl FnMut(&[u8]) -> io::Result<()> + Send + 'static) -> Result<Self, Error> {
        let (queue, chunks) = unbounded::<Vec<u8>>();
        let waiting = Arc::new(AtomicUsize::new(0));
        let left = waiting.clone();
        let writer = tospace_session::spawn("output", move || {
            let written = chunks.iter().try_for_each(|chunk| {
                left.fetch_sub(chunk.len(), Relaxed);
                write(&chunk)
            });
            written.inspect_err(|_| signals::send(Signal::OutputClosed))
        })?;
        Ok(Self { queue, waiting, writer })
    }

    pub fn push(&self, bytes: Vec<u8>) -> Result<(), Error> {
        if self.waiting.load(Relaxed) > BACKLOG {
            let message = format!("the reader is {} behind: send the output to a file", size(BACKLOG as u64));
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        self.waiting.fetch_add(bytes.len(), Relaxed);
        let _ = self.queue.send(bytes);
        Ok(())
    }

    pub fn finish(self) -> Result<(), Error> {
        drop(self.queue);
        match self.writer.join() {
            Ok(Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => Err(cannot("write the output")(error)),
            _ => Ok(()),
        }
    }
}

/// Standard output or standard error, with a progress bar if the latter is a terminal.
pub struct Terminal {
    stderr: bool,
    spool: Option<Spool>,
    bar: Option<ProgressBar>,
}

impl Terminal {
    pub fn stdout() -> Self {
        Self { stderr: false, spool: None, bar: None }
    }

    /// For a report on a launched program, which keeps standard output to itself.
    pub fn stderr() -> Self {
        Self { stderr: true, spool: None, bar: None }
    }
}

impl Screen for Terminal {
    fn print(&mut self, text: String) -> Result<(), Error> {
        let stderr = self.stderr;
        let write = move |bytes: &[u8]| match stderr {
            true => io::stderr().write_all(bytes),
            false => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        };
        let spool = self.spool.take().map_or_else(|| Spool::new(write), Ok)?;
        self.spool.insert(spool).push(text.into_bytes())
    }

    fn progress(&mut self, progress: Option<&Progress>) {
        let Some(progress) = progress.filter(|_| io::stderr().is_terminal()) else {
            self.bar = None;
            return;
        };
        let template = if progress.total > 0 { "{msg} {bar:30} {percent:>3}%" } else { "{msg} {spinner}" };
        let bar = self.bar.get_or_insert_with(|| ProgressBar::no_length().with_finish(ProgressFinish::AndClear));
        bar.set_style(ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar()));
        bar.set_message(Safe(&progress.stage).to_string());
        bar.set_length(progress.total);
        bar.set_position(progress.done);
    }

    fn is_watched(&self) -> bool {
        if self.stderr { io::stderr().is_terminal() } else { io::stdout().is_terminal() }
    }

    fn has_colour(&self) -> bool {
        if self.stderr { console::colors_enabled_stderr() } else { console::colors_enabled() }
    }

    fn flush(&mut self) -> Result<(), Error> {
        self.spool.take().map_or(Ok(()), Spool::finish)
    }
}

/// Tells the user something that is no part of the answer, on standard error.
pub fn remark(message: impl std::fmt::Display) {
    let mut stderr = io::stderr().lock();
    for (index, line) in message.to_string().lines().enumerate() {
        // A message that the protocol's clients see too may already begin with the name.
        let line = line
            .strip_prefix("tospace ")
            .filter(|rest| index == 0 && rest.starts_with(char::is_lowercase))
            .unwrap_or(line);
        let _ = writeln!(stderr, "{}{}", if index == 0 { "tospace: " } else { "  " }, Safe(line));
    }
}
