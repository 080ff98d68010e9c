//! The adapter's end of the stream: requests in; responses, events and the launched program's output out.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader};
use std::sync::Arc;

use crossbeam_channel::{Receiver, unbounded};
use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use tospace_protocol::frame::{Frames, write_frame};
use tospace_protocol::{Error, ErrorKind, Progress, limits};

use crate::context::Result;
use crate::files::{self, cannot};
use crate::output::{Screen, Spool};
use crate::signals::{self, Signal};

#[derive(serde::Deserialize)]
pub struct Request {
    pub seq: i64,
    pub command: String,
    pub arguments: Option<Map<String, Value>>,
}

#[derive(Default)]
struct State {
    /// `None` once the adapter has ended.
    spool: Option<Spool>,
    last_seq: i64,
    /// The request being served.
    serving: Option<i64>,
    /// Requests that wait their turn, and have not been cancelled.
    waiting: HashSet<i64>,
    /// What the command being evaluated has printed.
    printed: String,
    reports_progress: bool,
    progress_open: bool,
}

#[derive(Clone, Default)]
pub struct Wire(Arc<Mutex<State>>);

impl Wire {
    /// Takes over the standard streams. From then on, what is written to them reaches the editor as `output` events.
    pub fn open() -> Result<(Self, Receiver<Request>)> {
        let wire = Self::default();
        let (stdout, stderr) = (io::pipe().map_err(cannot("make a pipe"))?, io::pipe().map_err(cannot("make a pipe"))?);
        let (input, mut output) = (files::take_stdin()?, files::take_stdout(stdout.1)?);
        nix::unistd::dup2_stderr(stderr.1).map_err(cannot("take over standard error"))?;
        wire.0.lock().spool = Some(Spool::new(move |body| write_frame(&mut output, body))?);
        wire.clone().relay("stdout", stdout.0)?;
        wire.clone().relay("stderr", stderr.0)?;
        Ok((wire.clone(), wire.listen(input)?))
    }

    fn relay(self, category: &'static str, pipe: PipeReader) -> Result {
        let relay = move || {
            let mut pipe = BufReader::new(pipe);
            while let Ok(bytes @ [_, ..]) = pipe.fill_buf() {
                // Whole lines where there are any, so that no character is split.
                let length = bytes.iter().rposition(|&byte| byte == b'\n').map_or(bytes.len(), |last| last + 1);
                self.output(category, &String::from_utf8_lossy(&bytes[..length]));
                pipe.consume(length);
            }
        };
        tospace_session::spawn(category, relay).map(drop)
    }

    /// Reads ahead, so that a `cancel` reaches the request that it names.
    fn listen(self, input: File) -> Result<Receiver<Request>> {
        let (sender, requests) = unbounded();
        tospace_session::spawn("requests", move || {
            for frame in Frames::new(BufReader::new(input), limits::FRAME_BYTES) {
                let parsed =
                    |body: Vec<u8>| serde_json::from_slice::<Request>(&body).map_err(|error| error.to_string());
                match frame.map_err(|error| error.to_string()).and_then(parsed) {
                    Ok(request) => {
                        self.admit(&request);
                        let _ = sender.send(request);
                    }
                    Err(error) => self.output("important", &format!("a message is no DAP request: {error}\n")),
                }
            }
        })?;
        Ok(requests)
    }

    fn admit(&self, request: &Request) {
        let mut state = self.0.lock();
        state.waiting.insert(request.seq);
        if request.command == "disconnect" && state.serving.is_some() {
            signals::send(Signal::Interrupt);
        }
        let argument = |name| request.arguments.as_ref()?.get(name);
        let progress = || argument("progressId")?.as_str()?.parse().ok();
        let named = argument("requestId").and_then(Value::as_i64).or_else(progress);
        if let Some(seq) = named.filter(|_| request.command == "cancel") {
            state.waiting.remove(&seq);
            if state.serving == Some(seq) {
                signals::send(Signal::Interrupt);
            }
        }
    }

    /// Marks a request as the one being served, unless it has been cancelled.
    pub fn begin(&self, request: &Request) -> Result {
        let mut state = self.0.lock();
        state.serving = Some(request.seq);
        state.waiting.remove(&request.seq).then_some(()).ok_or_else(|| Error::new(ErrorKind::Cancelled, "cancelled"))
    }

    pub fn respond(&self, request: &Request, outcome: Result<Value>) {
        self.0.lock().serving = None;
        let mut response = json!({ "type": "response", "request_seq": request.seq, "command": request.command, "success": outcome.is_ok() });
        response["body"] = outcome.unwrap_or_else(|Error { kind, message }| {
            response["message"] = if kind == ErrorKind::Cancelled { "cancelled" } else { &message }.into();
            json!({ "error": { "id": -kind.code(), "format": message, "variables": { "kind": kind } } })
        });
        self.send(response);
    }

    pub fn event(&self, event: &str, body: Value) {
        let mut message = json!({ "type": "event", "event": event });
        message["body"] = body;
        self.send(message);
    }

    pub fn output(&self, category: &str, output: &str) {
        self.event("output", json!({ "category": category, "output": output }));
    }

    fn send(&self, mut message: Value) {
        omit_nulls(&mut message);
        let mut state = self.0.lock();
        state.last_seq += 1;
        message["seq"] = state.last_seq.into();
        if state.spool.as_ref().is_some_and(|spool| spool.push(message.to_string().into_bytes()).is_err()) {
            signals::send(Signal::Terminate);
        }
    }

    pub fn report_progress(&self, wanted: bool) {
        self.0.lock().reports_progress = wanted;
    }

    pub fn take_printed(&self) -> String {
        std::mem::take(&mut self.0.lock().printed)
    }
}

/// DAP has absent members where Rust has `None`. A custom request's result is the method's own, and is left alone.
fn omit_nulls(message: &mut Value) {
    fn omit(value: &mut Value) {
        match value {
            Value::Object(members) => members.retain(|name, member| {
                omit(member);
                !member.is_null() || name == "dataId"
            }),
            Value::Array(items) => items.iter_mut().for_each(omit),
            _ => {}
        }
    }
    if !message["command"].as_str().is_some_and(|command| command.contains('.')) {
        omit(message);
    }
}

impl Screen for Wire {
    fn print(&mut self, text: String) -> Result {
        self.0.lock().printed += &text;
        Ok(())
    }

    fn progress(&mut self, progress: Option<&Progress>) {
        let mut state = self.0.lock();
        let Some(seq) = state.serving.filter(|_| state.reports_progress) else { return };
        let (id, was_open) = (seq.to_string(), std::mem::replace(&mut state.progress_open, progress.is_some()));
        drop(state);
        if let Some(Progress { stage, done, total, .. }) = progress {
            let percentage = (100 * done.min(total)).checked_div(*total);
            if !was_open {
                let body = json!({ "progressId": id, "title": "tospace", "requestId": seq, "cancellable": true });
                self.event("progressStart", body);
            }
            self.event("progressUpdate", json!({ "progressId": id, "message": stage, "percentage": percentage }));
        } else if was_open {
            self.event("progressEnd", json!({ "progressId": id }));
        }
    }

    fn is_watched(&self) -> bool {
        true
    }

    fn flush(&mut self) -> Result {
        let spool = self.0.lock().spool.take();
        spool.map_or(Ok(()), Spool::finish)
    }
}
