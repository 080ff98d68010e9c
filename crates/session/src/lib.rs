//! One target and its clients: the tospace method table.
//!
//! One engine thread owns the tracing, the maps and the handles, and never waits for anything but the target. Each
//! client has a worker thread, which runs its requests in order, and asks the engine for pauses.

mod attachment;
mod capture;
mod connection;
mod engine;
mod heap_file;
mod methods;
mod outbox;
mod pause;
mod request;
mod resources;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

pub use tospace_files::write_private;
use tospace_protocol::{Client, Error};

use crate::engine::EngineHandle;
pub use crate::resources::spawn;
use crate::resources::{check_descriptors, check_room_for_thread, no_descriptor, no_thread};

/// The target is detached when the last clone is dropped and the last client has left.
#[derive(Clone)]
pub struct Session {
    engine: EngineHandle,
}

impl Session {
    pub fn new() -> Result<Self, Error> {
        tospace_target::own_memory::tune_malloc();
        Ok(Self { engine: EngineHandle::spawn()? })
    }

    /// Serves one client until its input ends and its requests are answered, or its output breaks. Its pauses, handles
    /// and watchpoints end with it, and then `on_end` is called. A client that cannot be served is told why.
    pub fn serve(
        &self,
        input: impl Read + Send + 'static,
        output: impl Write + Send + 'static,
        on_end: impl FnOnce() + Send + 'static,
    ) -> Result<(), Error> {
        connection::start(self, input, Box::new(output), on_end)
    }

    /// A client in this process.
    pub fn client(&self) -> Result<Client, Error> {
        check_descriptors()?;
        let (near, far) = UnixStream::pair().map_err(no_descriptor)?;
        // Its thread starts first, as the server's leave room to spare and a request does not.
        check_room_for_thread()?;
        let client = Client::over(near).map_err(no_thread)?;
        self.serve(far.try_clone().map_err(no_descriptor)?, far, || {})?;
        Ok(client)
    }

    /// Detaches from the target now, whoever is connected. Call it before the process exits.
    pub fn detach(&self) {
        let _ = self.engine.call(|engine| {
            engine.detach();
            Ok(())
        });
    }
}
