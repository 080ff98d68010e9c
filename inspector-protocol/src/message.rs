//! JSON-RPC 2.0 messages.

use std::io::{self, Write};

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{Error, ErrorKind, limits};

/// Any message, with its payload not yet parsed.
#[derive(Debug, Deserialize)]
#[serde(expecting = "one JSON-RPC message, as an object")]
pub struct Message {
    /// `None` in a notification.
    #[serde(default, deserialize_with = "present")]
    pub id: Option<Value>,
    pub method: Option<String>,
    pub params: Option<Box<RawValue>>,
    pub result: Option<Box<RawValue>>,
    pub error: Option<WireError>,
}

/// Tells a null id from an absent one.
fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Value>, D::Error> {
    id(deserializer).map(Some)
}

/// Refuses an array or an object unparsed: as a `Value` it would take up to 36 times the memory of its text.
pub(crate) fn id<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Value, D::Error> {
    let text = Box::<RawValue>::deserialize(deserializer)?;
    if text.get().starts_with(['[', '{']) {
        return Err(de::Error::custom("an id is a string or a number"));
    }
    text.get().parse().map_err(de::Error::custom)
}

/// Whether valid JSON has more than `limit` arrays and objects within each other.
fn nests_past(limit: usize, json: &[u8]) -> bool {
    let (mut depth, mut in_string, mut escaped) = (0, false, false);
    let step = |&byte: &u8| {
        match (byte, in_string) {
            _ if std::mem::take(&mut escaped) => {}
            (b'\\', true) => escaped = true,
            (b'"', _) => in_string = !in_string,
            (b'[' | b'{', false) => depth += 1,
            (b']' | b'}', false) => depth -= 1,
            _ => {}
        }
        depth > limit
    };
    // A long list of addresses has two brackets, and is spared the slow scan.
    memchr::memchr2_iter(b'[', b'{', json).nth(limit).is_some() && json.iter().any(step)
}

impl Message {
    /// Parses what a client sent.
    pub fn parse(body: &[u8]) -> Result<Self, Error> {
        let invalid = |cause: &dyn std::fmt::Display| {
            Error::new(ErrorKind::InvalidRequest, format!("the frame is not a JSON-RPC message: {cause}"))
        };
        let is_json = || serde_json::from_slice::<de::IgnoredAny>(body);
        if body.trim_ascii_start().starts_with(b"[") && is_json().is_ok() {
            return Err(invalid(&"batches are not supported, so send one request a frame"));
        }
        let message = serde_json::from_slice(body).map_err(|error| match is_json() {
            Ok(_) => invalid(&error),
            Err(error) => Error::new(ErrorKind::ParseError, format!("the frame is not JSON: {error}")),
        })?;
        if nests_past(limits::NESTING, body) {
            let message = format!("the frame's JSON is nested past the limit of {} levels", limits::NESTING);
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        Ok(message)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WireError {
    code: i32,
    message: String,
    data: ErrorData,
}

#[derive(Debug, Serialize, Deserialize)]
struct ErrorData {
    kind: ErrorKind,
}

impl From<WireError> for Error {
    fn from(error: WireError) -> Self {
        Self { kind: error.data.kind, message: error.message }
    }
}

#[serde_with::skip_serializing_none]
#[derive(Serialize)]
struct Outgoing<'a, T: ?Sized> {
    jsonrpc: &'static str,
    id: Option<&'a Value>,
    method: Option<&'a str>,
    params: Option<&'a T>,
    result: Option<&'a T>,
    error: Option<WireError>,
}

impl<'a, T: Serialize + ?Sized> Outgoing<'a, T> {
    fn new(id: Option<&'a Value>) -> Self {
        Self { jsonrpc: "2.0", id, method: None, params: None, result: None, error: None }
    }

    /// Fails on a path that is not UTF-8, and for want of memory.
    fn encode(&self) -> Result<Vec<u8>, Error> {
        let mut body = Body(Vec::with_capacity(128));
        serde_json::to_writer(&mut body, self).map(|()| body.0).map_err(|error| {
            let kind = if error.is_io() { ErrorKind::LimitExceeded } else { ErrorKind::InvalidParams };
            Error::new(kind, error)
        })
    }
}

/// A buffer that fails where a vector would abort the process.
struct Body(Vec<u8>);

impl Write for Body {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        if self.0.capacity() - self.0.len() < bytes.len() {
            self.0.try_reserve(bytes.len())?;
        }
        self.0.extend_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The body of a request or, with no id, of a notification.
pub fn request(id: Option<&Value>, method: &str, params: &(impl Serialize + ?Sized)) -> Result<Vec<u8>, Error> {
    Outgoing { method: Some(method), params: Some(params), ..Outgoing::new(id) }.encode()
}

/// The body of a response.
pub fn success(id: &Value, result: &impl Serialize) -> Result<Vec<u8>, Error> {
    Outgoing { result: Some(result), ..Outgoing::new(Some(id)) }.encode()
}

/// The body of an error response.
pub fn failure(id: &Value, Error { kind, message }: Error) -> Vec<u8> {
    let error = WireError { code: kind.code(), message, data: ErrorData { kind } };
    Outgoing::<()> { error: Some(error), ..Outgoing::new(Some(id)) }.encode().expect("an error is plain text")
}
