//! Expanding a compressed core or heap file into a sparse temporary file that has no name.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use object::LittleEndian as LE;
use object::read::elf::FileHeader;
use ruzstd::decoding::StreamingDecoder;
use ruzstd::decoding::errors::{FrameDecoderError, ReadFrameHeaderError};
use tospace_protocol::limits::DECOMPRESSED_CORE_BYTES as LIMIT;

use super::{CoreError, Flaw, headers};
use crate::MappedFile;
use crate::arch::{PAGE, is_zero};
use crate::mapped_file::{locate, open_regular};

/// Holds a table of 65,534 segments, so that a core's size is known from its first block.
const BLOCK: usize = 4 << 20;

type Input = BufReader<File>;
/// Gives the most that a stream may hold, by its first block, or refuses it.
type Limit<'a> = &'a dyn Fn(&[u8]) -> Result<u64, Flaw>;

#[derive(Clone, Copy)]
pub(super) enum Format {
    Gzip,
    Zstd,
    Lz4,
}

impl Format {
    pub fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [0x04, 0x22, 0x4d, 0x18, ..] => Some(Self::Lz4),
            _ => None,
        }
    }
}

/// A file's bytes, expanded if they are compressed. `None` if `is_wanted` declines their start.
pub fn open_expanded(path: &Path, is_wanted: impl Fn(&[u8]) -> bool) -> Result<Option<MappedFile>, CoreError> {
    let file = locate(path).and_then(open_regular).map_err(|cause| CoreError::Io { path: path.into(), cause })?;
    let limit = |start: &[u8]| if is_wanted(start) { Ok(LIMIT) } else { Err(Flaw::NotElf) };
    let open = || {
        let mut start = [0; PAGE as usize];
        let length = file.read_at(&mut start, 0)?;
        let file = match Format::of(&start[..length]) {
            Some(format) => expand(file, format, &limit)?,
            None => limit(&start[..length]).map(|_| file)?,
        };
        Ok(MappedFile::map_target(&file)?)
    };
    match open() {
        Err(Flaw::NotElf) => Ok(None),
        opened => opened.map(Some).map_err(|flaw| CoreError::Flawed { path: path.into(), flaw }),
    }
}

/// A stream that ends early gives a file that is cut short. One that fails its checksum is refused.
pub(super) fn expand(file: File, format: Format, limit_of: Limit) -> Result<File, Flaw> {
    let file_out = tempfile::tempfile().map_err(Flaw::Scratch)?;
    let mut output = Output { file: file_out, block: Vec::with_capacity(BLOCK), written: 0, limit: LIMIT, limit_of };
    let mut input = BufReader::with_capacity(1 << 16, file);
    while !input.fill_buf()?.is_empty() {
        let outcome = match format {
            Format::Gzip => output.take_all(flate2::bufread::GzDecoder::new(&mut input)),
            Format::Lz4 => output.take_all(lz4_flex::frame::FrameDecoder::new(&mut input)),
            Format::Zstd => zstd_frame(&mut input, &mut output),
        };
        match outcome {
            Err(Flaw::Compression(cause)) if cause.kind() == io::ErrorKind::UnexpectedEof => break,
            outcome => outcome?,
        }
    }
    output.flush()?;
    output.file.set_len(output.written).map_err(Flaw::Scratch)?;
    Ok(output.file)
}

fn zstd_frame(input: &mut Input, output: &mut Output) -> Result<(), Flaw> {
    let mut decoder = match StreamingDecoder::new(&mut *input) {
        Err(FrameDecoderError::ReadFrameHeaderError(ReadFrameHeaderError::SkipFrame { length, .. })) => {
            return Ok(input.seek_relative(length.into())?);
        }
        Err(FrameDecoderError::WindowSizeTooBig { max, .. }) => return Err(Flaw::WindowTooLarge(max)),
        decoder => decoder.map_err(|cause| Flaw::Compression(io::Error::other(cause)))?,
    };
    let outcome = output.take_all(&mut decoder);
    let frame = decoder.into_frame_decoder();
    match outcome {
        // The decoder's errors do not tell the end of the input from other faults.
        Err(Flaw::Compression(_)) if input.fill_buf()?.is_empty() => Ok(()),
        Ok(()) if frame.get_checksum_from_data().is_some_and(|sum| Some(sum) != frame.get_calculated_checksum()) => {
            Err(Flaw::Compression(io::Error::other("its checksum is wrong")))
        }
        outcome => outcome,
    }
}

struct Output<'a> {
    file: File,
    block: Vec<u8>,
    written: u64,
    /// The most that the stream may hold, which the core's own headers lower.
    limit: u64,
    limit_of: Limit<'a>,
}

impl Output<'_> {
    fn take_all(&mut self, mut decoder: impl Read) -> Result<(), Flaw> {
        loop {
            let room = (BLOCK - self.block.len()) as u64;
            decoder.by_ref().take(room).read_to_end(&mut self.block).map_err(Flaw::Compression)?;
            if self.block.len() < BLOCK {
                return Ok(());
            }
            self.flush()?;
        }
    }

    fn flush(&mut self) -> Result<(), Flaw> {
        let is_first = self.written == 0;
        let pages: Vec<_> = self.block.chunks(PAGE as usize).map(|page| (is_zero(page), page.len())).collect();
        let mut rest = &self.block[..];
        for run in pages.chunk_by(|a, b| a.0 == b.0) {
            let (bytes, later) = rest.split_at(run.iter().map(|&(_, length)| length).sum());
            if !run[0].0 {
                self.file.write_all_at(bytes, self.written).map_err(Flaw::Scratch)?;
            }
            self.written += bytes.len() as u64;
            rest = later;
        }
        if is_first {
            self.limit = (self.limit_of)(&self.block)?;
        }
        self.block.clear();
        match self.written > self.limit {
            true if self.limit < LIMIT => Err(Flaw::Damaged("it goes on far past the end that its headers give")),
            true => Err(Flaw::TooLarge),
            false => Ok(()),
        }
    }
}

/// The most that a core with this first block may hold.
pub(super) fn core_limit(block: &[u8]) -> Result<u64, Flaw> {
    let header = headers::header(block)?;
    let tables = header.e_phoff(LE).max(header.e_shoff(LE));
    let segments = header.program_headers(LE, block).ok();
    let declared = segments.map_or(0, headers::declared_length).max(tables);
    if declared > LIMIT {
        return Err(Flaw::TooLarge);
    }
    // gcore ends with a section header for each segment.
    Ok(if segments.is_some() { LIMIT.min(declared + 2 * BLOCK as u64) } else { LIMIT })
}
