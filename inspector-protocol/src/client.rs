//! A small blocking client.

use std::collections::HashMap;
use std::io::{self, BufReader};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use crate::frame::{Frames, write_frame};
use crate::message::{self, Message};
use crate::methods::{Method, Notification};
use crate::{CancelParams, Error, ErrorKind};

/// A result as the server wrote it.
pub type Reply = Result<Box<RawValue>, Error>;

/// `None` once the connection has ended.
type Waiting = Mutex<Option<HashMap<u64, Sender<Reply>>>>;

/// One connection, which threads may share. Dropping it ends the connection.
pub struct Client {
    stream: Mutex<UnixStream>,
    last_id: AtomicU64,
    waiting: Arc<Waiting>,
    notices: Receiver<Notice>,
}

/// A request that has been sent.
pub struct Pending {
    pub id: u64,
    /// Gives one reply, or disconnects if the server has gone.
    pub reply: Receiver<Reply>,
}

/// A notification from the server.
#[derive(Debug)]
pub struct Notice {
    pub method: String,
    pub params: Box<RawValue>,
}

impl Client {
    /// Connects to `tospace serve --socket`.
    pub fn connect(path: &Path) -> io::Result<Self> {
        Self::over(UnixStream::connect(path)?)
    }

    pub fn over(stream: UnixStream) -> io::Result<Self> {
        let waiting = Arc::new(Mutex::new(Some(HashMap::new())));
        let (notify, notices) = unbounded();
        let (input, routes) = (stream.try_clone()?, waiting.clone());
        std::thread::Builder::new().name("client".into()).spawn(move || route(input, &routes, &notify))?;
        Ok(Self { stream: Mutex::new(stream), last_id: AtomicU64::new(0), waiting, notices })
    }

    /// Sends a request, and waits for its result.
    pub fn call<M: Method>(&self, params: M::Params) -> Result<M::Result, Error> {
        decode(&self.send(M::NAME, &params)?.wait()?)
    }

    /// Sends a request without waiting. The server answers one client's requests in order.
    pub fn send(&self, method: &str, params: &(impl Serialize + ?Sized)) -> Result<Pending, Error> {
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        let body = message::request(Some(&id.into()), method, params)?;
        let (sender, reply) = bounded(1);
        self.waiting.lock().as_mut().ok_or_else(gone)?.insert(id, sender);
        self.write(&body)?;
        Ok(Pending { id, reply })
    }

    /// Asks that a request end early. It is still answered.
    pub fn cancel(&self, id: u64) -> Result<(), Error> {
        self.write(&message::request(None, CancelParams::NAME, &CancelParams { id: id.into() })?)
    }

    /// Notifications pile up here until they are taken. It disconnects when the server has gone.
    pub fn notices(&self) -> &Receiver<Notice> {
        &self.notices
    }

    fn write(&self, body: &[u8]) -> Result<(), Error> {
        write_frame(&mut *self.stream.lock(), body).map_err(|_| gone())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.stream.get_mut().shutdown(Shutdown::Both);
    }
}

impl Pending {
    pub fn wait(self) -> Reply {
        self.reply.recv().map_err(|_| gone())?
    }
}

impl Notice {
    /// The params, if this is an `N`.
    pub fn get<N: Notification>(&self) -> Option<N> {
        (self.method == N::NAME).then(|| decode(&self.params).ok()).flatten()
    }
}

/// Parses a result.
pub fn decode<T: DeserializeOwned>(json: &RawValue) -> Result<T, Error> {
    serde_json::from_str(json.get())
        .map_err(|error| Error::new(ErrorKind::Internal, format!("the server's answer is not understood: {error}")))
}

fn gone() -> Error {
    Error::new(ErrorKind::Io, "the connection to the tospace server has ended")
}

fn route(input: UnixStream, waiting: &Waiting, notify: &Sender<Notice>) {
    let frames = Frames::new(BufReader::with_capacity(64 << 10, input), usize::MAX);
    for message in frames.map_while(|frame| serde_json::from_slice::<Message>(&frame.ok()?).ok()) {
        if let (Some(method), Some(params)) = (message.method, message.params) {
            let _ = notify.send(Notice { method, params });
            continue;
        }
        let mut waiting = waiting.lock();
        let Some(waiting) = waiting.as_mut() else { break };
        // An error with a null id refuses a frame unread. Answers come in order, so it is the oldest request's.
        let id = message.id.and_then(|id| id.as_u64()).or_else(|| waiting.keys().min().copied());
        if let Some(sender) = id.and_then(|id| waiting.remove(&id)) {
            let _ = sender.send(message.result.ok_or_else(|| message.error.map_or_else(gone, Error::from)));
        }
    }
    *waiting.lock() = None;
}
