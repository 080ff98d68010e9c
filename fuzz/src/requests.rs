//! Framing, messages and params, and the methods that only read a core. An input is read both as a stream of frames and
//! as one message a line, since few changes leave a frame's length right.

use fastrand::Rng;
use serde_json::json;
use serde_json::value::RawValue;
use tospace_protocol::frame::{Frames, write_frame};
use tospace_protocol::message::Message;
use tospace_protocol::methods::{HeapFind, Method, Notification, Visitor, visit_all};
use tospace_protocol::{Client, ErrorKind, FindParams, decode};
use tospace_session::Session;

use crate::{Harness, Outcome, mutate, specimen};

/// The methods that are carried out. Those that name a process or a file only have their params parsed.
const HARMLESS: &str = "initialize target.pause target.resume target.stopAt target.threads target.backtrace memory.read \
    heap.state heap.statusAt heap.find heap.histogram heap.verify heap.roots heap.holders heap.referrers heap.pathToRoot \
    heap.retained ref.make ref.get ref.history ref.release object.read watch.add watch.remove session.stats \
    native.snapshot native.baselines native.drop";

pub struct Requests {
    session: Session,
    client: Client,
}

impl Requests {
    pub fn new() -> Self {
        let (session, client) = specimen::session();
        Self { session, client }
    }
}

struct ParseParams<'a> {
    method: &'a str,
    params: &'a RawValue,
}

impl Visitor for ParseParams<'_> {
    fn method<M: Method>(&mut self) {
        let _ = (self.method == M::NAME).then(|| decode::<M::Params>(self.params));
    }

    fn notification<N: Notification>(&mut self) {
        let _ = (self.method == N::NAME).then(|| decode::<N>(self.params));
    }
}

impl Harness for Requests {
    fn seeds(&self) -> Vec<Vec<u8>> {
        let wanted = FindParams { type_name: Some("Node".into()), hold: true, ..FindParams::default() };
        let found = self.client.call::<HeapFind>(wanted).unwrap();
        let (address, handles) = (found.addresses[2], found.handles.as_ref().unwrap());
        let requests = [
            ("initialize", json!({ "client": { "name": [1, null] } })),
            ("target.launch", json!({ "program": "a", "args": ["b"], "env": { "c": "d" }, "track": "exact" })),
            ("target.pause", json!({ "betweenCollections": true })),
            ("target.stopAt", json!({ "phases": ["analyzing"] })),
            ("target.backtrace", json!({ "thread": 7 })),
            ("memory.read", json!({ "address": address, "length": 8 })),
            ("heap.statusAt", json!({ "addresses": [address + 4, "0xffffffffffffffff"], "gc": found.gc })),
            ("heap.find", json!({ "type": "Node", "limit": 3, "hold": true })),
            ("heap.find", json!({ "root": "v" })),
            ("heap.holders", json!({ "address": address })),
            ("heap.pathToRoot", json!({ "address": address })),
            ("heap.retained", json!({ "addresses": [address], "limit": 2 })),
            ("heap.retained", json!({ "limit": 2 })),
            ("ref.make", json!({ "addresses": [address] })),
            ("ref.get", json!({ "handles": handles[..2] })),
            ("object.read", json!({ "address": address, "start": 1, "count": 2 })),
            ("watch.add", json!({ "handle": handles[0], "offset": 8 })),
            ("session.stats", json!({ "verbose": true })),
            ("$/cancelRequest", json!({ "id": 1 })),
        ];
        let bodies =
            requests.map(|(method, params)| format!("{}\n", json!({ "id": 1, "method": method, "params": params })));
        let mut stream = b"Content-Type: application/json\r\n".to_vec();
        bodies[..3].iter().for_each(|body| write_frame(&mut stream, body.as_bytes()).unwrap());
        bodies.into_iter().map(Vec::from).chain([stream]).collect()
    }

    fn damage(&self, input: &[u8], random: &mut Rng) -> Vec<u8> {
        mutate::text(input, random)
    }

    fn run(&self, input: &[u8]) -> Outcome {
        let frames: Vec<_> = Frames::new(input, 2048).flatten().collect();
        let bodies = frames.iter().map(Vec::as_slice).chain(input.split(|&byte| byte == b'\n'));
        let (mut client, mut outcome) = (None, Outcome::Refused);
        for message in bodies.flat_map(Message::parse) {
            let (Some(method), Some(params)) = (message.method, message.params) else { continue };
            visit_all(&mut ParseParams { method: &method, params: &params });
            outcome = outcome.max(Outcome::Flawed);
            if HARMLESS.split(' ').any(|name| name == method) {
                let client = client.get_or_insert_with(|| self.session.client().unwrap());
                match client.send(&method, &params).unwrap().wait() {
                    Ok(_) => outcome = Outcome::Sound,
                    Err(error) => assert!(!matches!(error.kind, ErrorKind::Internal | ErrorKind::Io), "{error}"),
                }
            }
        }
        outcome
    }
}
