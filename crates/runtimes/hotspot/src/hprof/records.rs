//! HPROF's records: big-endian numbers, with identifiers of eight bytes.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

pub use tospace_java::hprof::{dump, tag, type_tag};
use tospace_protocol::{Error, ErrorKind};

#[derive(Default)]
pub struct Buffer(pub Vec<u8>);

impl Buffer {
    #[inline]
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }

    #[inline]
    pub fn u1(&mut self, number: u8) -> &mut Self {
        self.bytes(&[number])
    }

    pub fn u2(&mut self, number: u16) -> &mut Self {
        self.bytes(&number.to_be_bytes())
    }

    #[inline]
    pub fn u4(&mut self, number: u32) -> &mut Self {
        self.bytes(&number.to_be_bytes())
    }

    #[inline]
    pub fn id(&mut self, number: u64) -> &mut Self {
        self.bytes(&number.to_be_bytes())
    }

    /// The low `width` bytes of a number.
    #[inline]
    pub fn uint(&mut self, number: u64, width: usize) {
        // A store of fixed size and a truncation beat a copy of variable size.
        let end = self.0.len() + width;
        self.id(number << (64 - 8 * width)).0.truncate(end);
    }

    /// The start of a top-level record.
    pub fn header(&mut self, tag: u8, length: u32) -> &mut Self {
        self.u1(tag).u4(0).u4(length)
    }

    /// A small top-level record.
    pub fn record(&mut self, tag: u8, fill: impl FnOnce(&mut Self)) {
        let mut body = Self::default();
        fill(&mut body);
        self.header(tag, body.0.len() as u32).bytes(&body.0);
    }
}

/// The file, to which any thread may add.
pub struct Output<'a> {
    file: &'a File,
    length: AtomicU64,
}

impl<'a> Output<'a> {
    pub fn new(file: &'a File) -> Result<Self, Error> {
        let (output, mut header) = (Self { file, length: AtomicU64::new(0) }, Buffer::default());
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        output.append(header.bytes(b"JAVA PROFILE 1.0.2\0").u4(8).id(now.as_millis() as u64))?;
        Ok(output)
    }

    /// Sets bytes aside for [`write_at`](Self::write_at), and gives their position.
    pub fn reserve(&self, bytes: u64) -> u64 {
        self.length.fetch_add(bytes, Relaxed)
    }

    pub fn write_at(&self, position: u64, buffer: &Buffer) -> Result<(), Error> {
        let failed = |error| Error::new(ErrorKind::Io, format!("cannot write the HPROF file: {error}"));
        self.file.write_all_at(&buffer.0, position).map_err(failed)
    }

    pub fn append(&self, buffer: &Buffer) -> Result<(), Error> {
        self.write_at(self.reserve(buffer.0.len() as u64), buffer)
    }

    /// Writes what is in `body` as one segment, and empties it.
    pub fn segment(&self, body: &mut Buffer) -> Result<(), Error> {
        if !body.0.is_empty() {
            let mut header = Buffer::default();
            let header_bytes = header.header(tag::HEAP_DUMP_SEGMENT, body.0.len() as u32).0.len() as u64;
            let position = self.reserve(header_bytes + body.0.len() as u64);
            self.write_at(position, &header)?;
            self.write_at(position + header_bytes, body)?;
            body.0.clear();
        }
        Ok(())
    }
}
