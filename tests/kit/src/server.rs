//! A client of `tospace serve` that shares no code with it.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};

use crate::{PATIENCE, eventually, tospace};

#[derive(Debug)]
pub struct RpcError {
    pub code: i64,
    pub kind: String,
    pub message: String,
}

enum Peer {
    Child(Child),
    Socket(UnixStream),
}

/// One connection. A server that it started is killed when it is dropped.
pub struct Server {
    peer: Peer,
    input: Box<dyn Write + Send>,
    frames: Receiver<Value>,
    notifications: VecDeque<Value>,
    last_id: u64,
    /// Frames that start like this are dropped unparsed.
    ignored: Arc<OnceLock<String>>,
}

impl Server {
    /// Starts `tospace serve` on stdio.
    pub fn start() -> Self {
        Self::spawn(&mut tospace(["serve"]))
    }

    /// Starts any command that speaks framed JSON on stdio.
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (input, output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        Self::over(Peer::Child(child), input, output)
    }

    /// Starts a server and attaches it.
    pub fn attached(pid: u32) -> Self {
        let mut server = Self::start();
        server.call("target.attach", json!({ "pid": pid }));
        server
    }

    /// Connects to `tospace serve --socket`, once that listens.
    pub fn connect(path: &Path) -> Self {
        let socket = eventually("the socket", || UnixStream::connect(path).ok());
        Self::over(Peer::Socket(socket.try_clone().unwrap()), socket.try_clone().unwrap(), socket)
    }

    fn over(peer: Peer, input: impl Write + Send + 'static, output: impl Read + Send + 'static) -> Self {
        let (sender, frames) = channel();
        let mut output = BufReader::new(output);
        let ignored = Arc::<OnceLock<String>>::default();
        let start = ignored.clone();
        std::thread::spawn(move || {
            let is_wanted = |body: &Vec<u8>| start.get().is_none_or(|start| !body.starts_with(start.as_bytes()));
            let mut bodies = std::iter::from_fn(|| read_frame(&mut output)).filter(is_wanted);
            bodies.try_for_each(|body| sender.send(serde_json::from_slice(&body).unwrap()).ok())
        });
        Self { peer, input: Box::new(input), frames, notifications: VecDeque::new(), last_id: 0, ignored }
    }

    /// The id of a server that this client started.
    pub fn pid(&self) -> u32 {
        match &self.peer {
            Peer::Child(child) => child.id(),
            Peer::Socket(_) => panic!("this client did not start its server"),
        }
    }

    /// Drops one kind of notification from now on, for a client that would get millions.
    pub fn ignore(&mut self, method: &str) {
        self.ignored.set(format!("{{\"jsonrpc\":\"2.0\",\"method\":\"{method}\"")).unwrap();
    }

    /// Sends bytes as they are.
    pub fn write(&mut self, bytes: &[u8]) {
        self.input.write_all(bytes).unwrap();
    }

    /// Sends one frame.
    pub fn write_frame(&mut self, body: &str) {
        self.write(format!("Content-Length: {}\r\n\r\n{body}", body.len()).as_bytes());
    }

    /// The next frame, whatever it is.
    #[track_caller]
    pub fn frame(&mut self) -> Value {
        self.frames.recv_timeout(PATIENCE).expect("the server sent nothing")
    }

    /// Sends a request without waiting, and gives its id.
    pub fn send(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        let request = json!({ "jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params });
        self.write_frame(&request.to_string());
        self.last_id
    }

    /// The next response. Notifications that come before it are kept.
    #[track_caller]
    pub fn response(&mut self) -> Result<Value, RpcError> {
        loop {
            let mut frame = self.frame();
            if frame.get("method").is_some() {
                self.notifications.push_back(frame);
            } else if let Some(error) = frame.get("error") {
                let text = |value: &Value| value.as_str().unwrap().to_owned();
                let (kind, message) = (text(&error["data"]["kind"]), text(&error["message"]));
                return Err(RpcError { code: error["code"].as_i64().unwrap(), kind, message });
            } else {
                return Ok(frame["result"].take());
            }
        }
    }

    #[track_caller]
    pub fn try_call(&mut self, method: &str, params: Value) -> Result<Value, RpcError> {
        self.send(method, params);
        self.response()
    }

    /// A request that must succeed.
    #[track_caller]
    pub fn call(&mut self, method: &str, params: Value) -> Value {
        match self.try_call(method, params) {
            Ok(result) => result,
            Err(error) => panic!("{method}: {error:?}"),
        }
    }

    /// A request that must fail.
    #[track_caller]
    pub fn refused(&mut self, method: &str, params: Value) -> RpcError {
        self.try_call(method, params).expect_err(method)
    }

    /// Waits for a notification, and gives its params.
    #[track_caller]
    pub fn notification(&mut self, method: &str) -> Value {
        loop {
            if let Some(index) = self.notifications.iter().position(|frame| frame["method"] == method) {
                return self.notifications.remove(index).unwrap()["params"].take();
            }
            let frame = self.frame();
            self.notifications.push_back(frame);
        }
    }

    /// Takes the params of the notifications that came before the last response.
    pub fn notified(&mut self, method: &str) -> Vec<Value> {
        let (taken, kept): (VecDeque<_>, _) = self.notifications.drain(..).partition(|frame| frame["method"] == method);
        self.notifications = kept;
        taken.into_iter().map(|mut frame| frame["params"].take()).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = match &mut self.peer {
            Peer::Child(child) => child.kill().and_then(|()| child.wait().map(drop)),
            Peer::Socket(socket) => socket.shutdown(Shutdown::Both),
        };
    }
}

fn read_frame(output: &mut impl BufRead) -> Option<Vec<u8>> {
    let mut header = String::new();
    while !header.ends_with("\r\n\r\n") {
        output.read_line(&mut header).ok().filter(|&read| read > 0)?;
    }
    let length = header.trim().strip_prefix("Content-Length: ").unwrap_or_else(|| panic!("not a header: {header:?}"));
    let mut body = vec![0; length.parse().unwrap()];
    output.read_exact(&mut body).ok()?;
    Some(body)
}
