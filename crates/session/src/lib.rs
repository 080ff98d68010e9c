//! One target and its clients: the tospace method table.
//!
//! One engine thread owns the tracing, the maps and the handles, and never waits for anything but the target. Each
//! client has a worker thread, which runs its requests in order, and asks the engine for pauses.

mod attachment;
mod connection;
mod engine;
mod methods;
mod outbox;
mod pause;
mod request;

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

pub use tospace_files::write_private;
use tospace_protocol::Client;

use crate::engine::EngineHandle;

/// The target is detached when the last clone is dropped and the last client has left.
#[derive(Clone)]
pub struct Session {
    engine: EngineHandle,
}

impl Session {
    pub fn new() -> io::Result<Self> {
        tospace_target::return_large_buffers();
        Ok(Self { engine: EngineHandle::spawn()? })
    }

    /// Serves one client until its input ends and its requests are answered, or its output breaks.
    /// Its pauses, handles and watchpoints end with it.
    pub fn serve(&self, input: impl Read + Send + 'static, output: impl Write + Send + 'static) -> io::Result<()> {
        connection::serve(self, input, Box::new(output))
    }

    /// A client in this process.
    pub fn client(&self) -> io::Result<Client> {
        let (near, far) = UnixStream::pair()?;
        let (session, input) = (self.clone(), far.try_clone()?);
        std::thread::Builder::new().name("worker".into()).spawn(move || session.serve(input, far))?;
        Client::over(near)
    }

    /// Detaches from the target now, whoever is connected. Call it before the process exits.
    pub fn detach(&self) {
        let _ = self.engine.call(|engine| {
            engine.detach();
            Ok(())
        });
    }
}
