//! The file's header and top-level records: names, stack traces, and where the heap's segments lie.

use std::borrow::Cow;
use std::ops::Range;

use rustc_hash::FxHashMap;
use tospace_java::hprof::tag;
use tospace_java::java_name;
use tospace_job::Job;
use tospace_protocol::{Completeness, Error, ErrorKind, Frame};
use tospace_target::MappedFile;

use crate::bad_file;
use crate::records::Cursor;

pub const MAGIC: &[u8] = b"JAVA PROFILE ";

/// The most that a class file allows a name.
const LONGEST_NAME: usize = u16::MAX as usize;

pub struct Outline {
    pub file: MappedFile,
    pub id_size: usize,
    /// The bodies of the heap's records, in the file's order.
    pub segments: Vec<Range<usize>>,
    pub is_cut_short: bool,
    pub notes: Vec<String>,
    strings: FxHashMap<u64, Range<usize>>,
    /// The ids of the classes' names, by their own ids and by their serial numbers.
    class_names: FxHashMap<u64, u64>,
    class_serials: FxHashMap<u32, u64>,
    /// The rest of each record, by its id or serial number.
    frames: FxHashMap<u64, Range<usize>>,
    traces: FxHashMap<u32, Range<usize>>,
}

/// The size of an id, and the header's own.
fn header(file: &[u8]) -> Result<(usize, usize), Error> {
    let mut cursor = Cursor { bytes: &file[MAGIC.len()..], id_size: 0 };
    let cut_short = || bad_file("is an HPROF file that is cut short inside its header");
    let unsupported = |message: &str| Err(Error::new(ErrorKind::Unsupported, message));
    match cursor.take(b"1.0.2\0".len()).ok_or_else(cut_short)? {
        b"1.0.1\0" | b"1.0.2\0" => {}
        b"1.0.3\0" => return unsupported("is in Android's variant of HPROF: convert it with the SDK's hprof-conv"),
        version if version.starts_with(b"1.0.1,") => {
            return unsupported("is the HPROF agent's text format, which has no values: run the agent with format=b");
        }
        _ => return unsupported("is of an HPROF version that tospace does not know: it reads 1.0.1 and 1.0.2"),
    }
    match cursor.u4().zip(cursor.take(8)).ok_or_else(cut_short)? {
        (size @ (4 | 8), _time) => Ok((size as usize, file.len() - cursor.bytes.len())),
        (size, _) => Err(bad_file(format_args!("is a damaged HPROF file: it gives its ids {size} bytes, not 4 or 8"))),
    }
}

impl Outline {
    pub fn read(file: MappedFile, job: &Job) -> Result<Self, Error> {
        let (id_size, start) = header(&file)?;
        let (segments, notes, strings, class_names, class_serials, frames, traces) = Default::default();
        let mut outline = Self {
            file: file.clone(),
            id_size,
            segments,
            is_cut_short: true,
            notes,
            strings,
            class_names,
            class_serials,
            frames,
            traces,
        };
        let mut cursor = Cursor { bytes: &file[start..], id_size };
        let has_end = matches!(file.last_chunk::<9>(), Some([tag::HEAP_DUMP_END, .., 0, 0, 0, 0]));
        while let (Some(tag), Some(_time), Some(length)) = (cursor.u1(), cursor.u4(), cursor.u4()) {
            job.check()?;
            let is_heap = matches!(tag, tag::HEAP_DUMP | tag::HEAP_DUMP_SEGMENT);
            // Up to JDK 13 a segment's length is filled in when the segment has been written.
            let length = if is_heap && length == 0 && !has_end { usize::MAX } else { length as usize };
            let (start, is_whole) = (file.len() - cursor.bytes.len(), length <= cursor.bytes.len());
            let body = start..start + length.min(cursor.bytes.len());
            cursor.take(body.len());
            if is_heap && !outline.is_cut_short {
                outline.notes.push("the file holds several heap dumps, of which this is the first".into());
                break;
            }
            outline.is_cut_short &= !(is_whole && matches!(tag, tag::HEAP_DUMP | tag::HEAP_DUMP_END));
            if is_heap {
                outline.segments.push(body);
            } else if is_whole {
                outline.add(tag, body);
            }
        }
        if outline.segments.is_empty() {
            return Err(bad_file(
                "is an HPROF file with no heap in it: it was cut short early, or holds only a profile",
            ));
        }
        Ok(outline)
    }

    /// A record that is too short for its kind leaves only a name or a frame unknown.
    fn add(&mut self, tag: u8, body: Range<usize>) -> Option<()> {
        let mut cursor = Cursor { bytes: &self.file[body.clone()], id_size: self.id_size };
        match tag {
            tag::UTF8 => _ = self.strings.insert(cursor.id()?, body.start + self.id_size..body.end),
            tag::LOAD_CLASS => {
                let (serial, id, _trace, name) = (cursor.u4()?, cursor.id()?, cursor.u4()?, cursor.id()?);
                self.class_names.insert(id, name);
                self.class_serials.insert(serial, name);
            }
            tag::FRAME => _ = self.frames.insert(cursor.id()?, body.start + self.id_size..body.end),
            tag::TRACE => _ = self.traces.insert(cursor.u4()?, body.start + 4..body.end),
            _ => {}
        }
        Some(())
    }

    pub fn cursor(&self, range: Range<usize>) -> Cursor<'_> {
        Cursor { bytes: &self.file[range], id_size: self.id_size }
    }

    pub fn completeness(&self) -> Completeness {
        let reason = || {
            format!(
                "the file is cut short after {} bytes, as by a full disk: objects are missing, and so may be the threads \
                 and other roots, which makes what they hold look unreachable",
                self.file.len()
            )
        };
        if self.is_cut_short { Completeness::lacking(reason()) } else { Completeness::COMPLETE }
    }

    pub fn string(&self, id: u64) -> Option<Cow<'_, str>> {
        let range = self.strings.get(&id).filter(|range| range.len() <= LONGEST_NAME)?;
        Some(simd_cesu8::mutf8::decode_lossy(&self.file[range.clone()]))
    }

    /// As in Java source.
    pub fn class_name(&self, id: u64) -> Option<String> {
        Some(java_name(&self.string(*self.class_names.get(&id)?)?))
    }

    /// The ids of a stack trace's frames, innermost first.
    pub fn trace(&self, serial: u32) -> Option<&[u8]> {
        let mut cursor = self.cursor(self.traces.get(&serial)?.clone());
        let (_thread, frames) = (cursor.u4()?, cursor.u4()?);
        cursor.take(frames as usize * self.id_size)
    }

    pub fn frame(&self, id: u64) -> Option<Frame> {
        let mut cursor = self.cursor(self.frames.get(&id)?.clone());
        let (method, _signature, file) = (self.string(cursor.id()?)?, cursor.id()?, self.string(cursor.id()?));
        let class = java_name(&self.string(*self.class_serials.get(&cursor.u4()?)?)?);
        Some(Frame {
            function: Some(format!("{class}.{method}")),
            file: file.filter(|file| file != "Unknown Source").map(Into::into),
            // The others mean that it is unknown, or that the method is compiled or native.
            line: cursor.u4().filter(|&line| line as i32 > 0),
            ..Frame::default()
        })
    }
}
