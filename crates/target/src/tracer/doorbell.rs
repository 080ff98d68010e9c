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
pub struct Waker(Arc<Button>);

#[derive(Debug)]
struct Button {
    socket: UnixStream,
    pressed: AtomicBool,
}

impl Waker {
    pub fn wake(&self) {
        if !self.0.pressed.swap(true, SeqCst) {
            // If the socket is full or closed, there is no sleep to end.
            let _ = (&self.0.socket).write(&[0]);
        }
    }
}

/// The kernel announces a stop only by SIGCHLD, which any of our threads may take. So every tracer's bell rings at each.
pub(super) struct Doorbell {
    bell: UnixStream,
    waker: Waker,
    handlers: Vec<SigId>,
}

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        let (bell, socket) = UnixStream::pair()?;
        bell.set_nonblocking(true)?;
        socket.set_nonblocking(true)?;
        SigSet::from(Signal::SIGCHLD).thread_unblock()?;
        let signals = super::suspend::signals().chain([libc::SIGCHLD]);
        let handlers = signals.map(|signal| pipe::register(signal, socket.try_clone()?)).collect::<io::Result<_>>()?;
        Ok(Self { bell, waker: Waker(Arc::new(Button { socket, pressed: AtomicBool::new(false) })), handlers })
    }

    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    pub fn take_wake(&self) -> bool {
        self.waker.0.pressed.swap(false, SeqCst)
    }

    /// Returns early at a ring, or when `pidfd` says that its process has ended. True in the latter case.
    pub fn sleep(&self, pidfd: Option<BorrowedFd<'_>>, limit: Duration) -> bool {
        let bell = self.bell.as_fd();
        let mut sources = [bell, pidfd.unwrap_or(bell)].map(|source| PollFd::new(source, PollFlags::POLLIN));
        let _ = ppoll(&mut sources, Some(limit.into()), None);
        let _ = (&self.bell).read(&mut [0; 512]);
        pidfd.is_some() && sources[1].any() == Some(true)
    }
}

impl Drop for Doorbell {
    fn drop(&mut self) {
        for &handler in &self.handlers {
            unregister(handler);
        }
    }
}
