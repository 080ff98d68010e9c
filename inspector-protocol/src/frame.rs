//! `Content-Length` framing, as in LSP and DAP.

use std::io::{self, BufRead, Read, Write};

use crate::{Error, ErrorKind};

const LENGTH_HEADER: &str = "content-length:";
const LINE_BYTES: u64 = 1024;

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("a frame of {length} bytes is over the limit of {limit}: split the request")]
    TooLarge { length: u64, limit: usize },
    #[error("{0:?} is not a frame header: start each message with \"Content-Length: BYTES\\r\\n\\r\\n\"")]
    BadHeader(String),
    #[error("there is no memory for a frame of {0} bytes: split the request, or raise `ulimit -v`")]
    NoRoom(u64),
    /// The only kind after which nothing more can be read.
    #[error("the connection broke: {0}")]
    Io(#[from] io::Error),
}

impl From<FrameError> for Error {
    fn from(error: FrameError) -> Self {
        let kind = match error {
            FrameError::TooLarge { .. } => ErrorKind::FrameTooLarge,
            FrameError::BadHeader(_) => ErrorKind::InvalidRequest,
            FrameError::NoRoom(_) => ErrorKind::LimitExceeded,
            FrameError::Io(_) => ErrorKind::Io,
        };
        Self::new(kind, error)
    }
}

/// The bodies of a stream's frames. It ends with the stream, or after an I/O error.
///
/// After a bad header or an oversized frame it skips to the next `Content-Length`, whether or not the promised body
/// ever comes. That cannot be mistaken in JSON, where a string holds no raw line break.
pub struct Frames<R> {
    input: R,
    limit: usize,
    has_room: fn(usize) -> bool,
    state: State,
}

#[derive(PartialEq)]
enum State {
    InStep,
    Skipping,
    Broken,
}

impl<R: BufRead> Frames<R> {
    pub fn new(input: R, limit: usize) -> Self {
        Self { input, limit, has_room: |_| true, state: State::InStep }
    }

    /// Also refuses a frame for whose length `has_room` is false.
    pub fn with_room_check(self, has_room: fn(usize) -> bool) -> Self {
        Self { has_room, ..self }
    }

    /// Appends up to a line; false at the end of the stream.
    fn read_line(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        Ok(self.input.by_ref().take(LINE_BYTES).read_until(b'\n', line)? > 0)
    }

    fn skip_to_length(&mut self) -> io::Result<Option<u64>> {
        let mut line = Vec::new();
        while self.read_line(&mut line)? {
            line.drain(..line.len().saturating_sub(64));
            if line.ends_with(b"\n") {
                let text = String::from_utf8_lossy(&line).to_ascii_lowercase();
                if let Some(length) = text.rsplit_once(LENGTH_HEADER).and_then(|(_, it)| it.trim().parse().ok()) {
                    return Ok(Some(length));
                }
                line.clear();
            }
        }
        Ok(None)
    }

    fn read_length(&mut self) -> Result<Option<u64>, FrameError> {
        let mut length = if self.state == State::Skipping { self.skip_to_length()? } else { None };
        let mut line = Vec::new();
        while self.read_line(&mut line)? {
            let text = String::from_utf8_lossy(&line);
            let bad = || FrameError::BadHeader(text.trim().chars().take(40).collect());
            let header = text.trim().to_ascii_lowercase();
            if let Some(value) = header.strip_prefix(LENGTH_HEADER) {
                length = Some(value.trim().parse().map_err(|_| bad())?);
            } else if header.is_empty() && length.is_some() {
                return Ok(length);
            } else if !header.is_empty() && !is_header(&header) {
                return Err(bad());
            }
            line.clear();
        }
        Ok(None)
    }

    fn read(&mut self) -> Result<Option<Vec<u8>>, FrameError> {
        let Some(length) = self.read_length()? else { return Ok(None) };
        if length > self.limit as u64 {
            return Err(FrameError::TooLarge { length, limit: self.limit });
        }
        if !(self.has_room)(length as usize) {
            return Err(FrameError::NoRoom(length));
        }
        // Memory follows the bytes that arrive, not the length that was promised.
        let mut body = Vec::with_capacity(length.min(1 << 20) as usize);
        if (self.input.by_ref().take(length).read_to_end(&mut body)? as u64) < length {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        Ok(Some(body))
    }
}

fn is_header(line: &str) -> bool {
    line.split_once(':').is_some_and(|(name, _)| name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-'))
}

impl<R: BufRead> Iterator for Frames<R> {
    type Item = Result<Vec<u8>, FrameError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.state == State::Broken {
            return None;
        }
        let frame = self.read();
        self.state = match frame {
            Ok(_) => State::InStep,
            Err(FrameError::Io(_)) => State::Broken,
            Err(_) => State::Skipping,
        };
        frame.transpose()
    }
}

/// Writes one frame, and flushes.
pub fn write_frame(output: &mut (impl Write + ?Sized), body: &[u8]) -> io::Result<()> {
    // The header goes out with the body's first part, so that a small frame wakes its reader once.
    let (first, rest) = body.split_at(body.len().min(16 << 10));
    output.write_all(&[format!("Content-Length: {}\r\n\r\n", body.len()).as_bytes(), first].concat())?;
    output.write_all(rest)?;
    output.flush()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read_all(bytes: &[u8]) -> Vec<Result<Vec<u8>, ErrorKind>> {
        Frames::new(bytes, 4096).map(|frame| frame.map_err(|error| Error::from(error).kind)).collect()
    }

    #[test]
    fn takes_other_headers_any_case_and_bare_line_feeds() {
        let stream = b"\r\ncontent-type: x\r\nCONTENT-LENGTH:2\n\n{}Content-Length: 1\r\nX-Y: z\r\n\r\n1";
        assert_eq!(read_all(stream), [Ok(b"{}".to_vec()), Ok(b"1".to_vec())]);
    }

    #[test]
    fn goes_on_after_an_oversized_frame_whether_or_not_its_body_comes() {
        for body in [0, 1020, 5000] {
            let stream = format!("Content-Length: 5000\r\n\r\n{}Content-Length: 2\r\n\r\n{{}}", "x".repeat(body));
            assert_eq!(read_all(stream.as_bytes()), [Err(ErrorKind::FrameTooLarge), Ok(b"{}".to_vec())]);
        }
    }

    #[test]
    fn names_json_that_has_no_header() {
        let stream = b"{\"id\":1}\nContent-Length: 2\r\n\r\n{}";
        assert_eq!(read_all(stream), [Err(ErrorKind::InvalidRequest), Ok(b"{}".to_vec())]);
    }

    #[test]
    fn a_body_cut_short_ends_the_stream() {
        assert_eq!(read_all(b"Content-Length: 9\r\n\r\n{}"), [Err(ErrorKind::Io)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_frame_after_any_line_of_noise_is_read(noise: Vec<u8>, body: Vec<u8>) {
            let mut stream = [&noise[..], b"\n"].concat();
            write_frame(&mut stream, &body).unwrap();
            prop_assert_eq!(read_all(&stream).pop(), Some(Ok(body)));
        }
    }
}
