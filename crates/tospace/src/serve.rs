//! `tospace serve`: the protocol on stdio or on a Unix socket.

use std::fs;
use std::io::{self, ErrorKind::ConnectionRefused};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use crossbeam_channel::{bounded, select};
use nix::sys::stat::{Mode, umask};
use tospace_session::{Session, spawn};

use crate::commands::Command;
use crate::context::{Context, Result};
use crate::files::{self, cannot};
use crate::output::remark;
use crate::signals;
use crate::target::{TargetArgs, invalid};

/// Speak the protocol on stdio, or on a socket for several clients
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  ssh HOST tospace serve\n  tospace serve --socket /tmp/shop.sock 4242")]
pub struct Serve {
    #[command(flatten)]
    target: TargetArgs,
    /// Listen on a Unix socket that only its owner can use
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

impl Command for Serve {
    fn run(self, cx: &mut Context) -> Result {
        // Clients that connect while the target is being opened wait in the socket's queue.
        let socket = self.socket.as_deref().map(Socket::bind).transpose()?;
        cx.open(&self.target)?;
        let session = cx.session().ok_or_else(|| invalid("that socket has a server already: connect to it"))?.clone();
        let (running, ended) = bounded::<()>(0);
        if let Some(socket) = &socket {
            let listener = socket.listener.try_clone().map_err(cannot("listen"))?;
            spawn("accept", move || (accept(&listener, &session), running))?;
        } else {
            let (input, output) = (files::take_stdin()?, files::take_stdout(io::stderr())?);
            session.serve(input, output, move || drop(running))?;
        }
        select! {
            recv(ended) -> _ => {}
            recv(signals::received()) -> _ => {}
        }
        Ok(())
    }
}

fn accept(listener: &UnixListener, session: &Session) {
    for stream in listener.incoming() {
        let streams = stream.and_then(|stream| Ok((stream.try_clone()?, stream))).map_err(cannot("accept"));
        let served = streams.and_then(|(input, output)| session.serve(input, output, || {}));
        // Descriptors or threads ran out: some come back when a client leaves.
        if let Err(error) = served {
            remark(format_args!("cannot take a client: {error}"));
            std::thread::sleep(Duration::from_millis(100));
        }
    }
}

/// A listening socket, whose file is removed with it.
struct Socket {
    listener: UnixListener,
    path: PathBuf,
    inode: u64,
}

impl Socket {
    fn bind(path: &Path) -> Result<Self> {
        let bind = || {
            if let Ok(found) = fs::symlink_metadata(path) {
                if !found.file_type().is_socket() {
                    return Err(io::Error::other("something that is no socket is there; choose another path"));
                }
                match UnixStream::connect(path) {
                    Ok(_) => {
                        return Err(io::Error::other("a server is listening there; use it, or choose another path"));
                    }
                    Err(error) if error.kind() == ConnectionRefused => fs::remove_file(path)?,
                    Err(error) => return Err(error),
                }
            }
            // With a `chmod` afterwards, anyone could connect in between.
            let usual = umask(Mode::from_bits_truncate(0o177));
            let listener = UnixListener::bind(path);
            umask(usual);
            Ok(Self { listener: listener?, path: path.into(), inode: fs::metadata(path)?.ino() })
        };
        bind().map_err(cannot(format!("listen on {}", path.display())))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path).is_ok_and(|found| found.ino() == self.inode) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
