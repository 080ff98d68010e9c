//! What ends a tracer's sleep: a stop of a thread, the end of the process, Ctrl-Z, or a waker.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::signal::{SigSet, Signal};
use signal_hook::SigId;
use signal_hook::low_level::{pipe, unregister};

/// Ends a tracer's `wait` from another thread: the present one, or else the next.
#[derive(Clone, Debug)]
pub struct Waker(Arc<WriteEnd>);

#[derive(Debug)]
struct WriteEnd {
    socket: UnixStream,
    is_set: AtomicBool,
}

impl Waker {
    pub fn wake(&self) {
        if !self.0.is_set.swap(true, SeqCst) {
            // If the socket is full or closed, there is no sleep to end.
            let _ = (&self.0.socket).write(&[0]);
        }
    }
}

/// The kernel announces a stop only by SIGCHLD, which any of our threads may take. So the handler writes to the
/// self-pipe of every tracer.
pub(super) struct Wakeup {
    read_end: UnixStream,
    waker: Waker,
    handlers: Vec<SigId>,
}

impl Wakeup {
    pub fn new() -> io::Result<Self> {
        let (read_end, socket) = UnixStream::pair()?;
        read_end.set_nonblocking(true)?;
        socket.set_nonblocking(true)?;
        SigSet::from(Signal::SIGCHLD).thread_unblock()?;
        let signals = super::suspend::signals().chain([libc::SIGCHLD]);
        let handlers = signals.map(|signal| pipe::register(signal, socket.try_clone()?)).collect::<io::Result<_>>()?;
        Ok(Self { read_end, waker: Waker(Arc::new(WriteEnd { socket, is_set: AtomicBool::new(false) })), handlers })
    }

    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    pub fn take_wake(&self) -> bool {
        self.waker.0.is_set.swap(false, SeqCst)
    }

    /// Returns early at a write to the pipe, or when `pidfd` says that its process has ended. True in the latter case.
    pub fn sleep(&self, pidfd: Option<BorrowedFd<'_>>, limit: Duration) -> bool {
        let read_end = self.read_end.as_fd();
        let mut sources = [read_end, pidfd.unwrap_or(read_end)].map(|source| PollFd::new(source, PollFlags::POLLIN));
        let _ = ppoll(&mut sources, Some(limit.into()), None);
        let _ = (&self.read_end).read(&mut [0; 512]);
        pidfd.is_some() && sources[1].any() == Some(true)
    }
}

impl Drop for Wakeup {
    fn drop(&mut self) {
        for &handler in &self.handlers {
            unregister(handler);
        }
    }
}
