//! The memory that a core's own file holds.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use nix::unistd::{Whence, lseek};
use object::LittleEndian as LE;
use object::read::elf::ProgramHeader;

use super::Flaw;
use super::headers::Segment;
use crate::arch::PAGE;
use crate::{Address, Memory, ReadError};

/// Known bytes: at an offset in the file, or else zeros.
#[derive(Debug)]
struct Piece {
    range: Range<Address>,
    offset: Option<u64>,
}

/// It is read with `pread`, not mapped: a walk of a mapped core would count the whole heap as tospace's own memory,
/// and a file that shrank would end tospace with SIGBUS.
#[derive(Debug)]
pub(super) struct Contents {
    file: File,
    /// In address order, and apart.
    pieces: Vec<Piece>,
}

/// A segment's addresses. The caller has checked that they do not wrap.
pub(super) fn span(segment: &Segment) -> Range<Address> {
    Address(segment.p_vaddr(LE))..Address(segment.p_vaddr(LE)) + segment.p_memsz(LE)
}

impl Contents {
    /// `loads` are in address order. `zero_filled` says that what they have beyond their bytes in the file is zero.
    pub fn new(file: File, loads: &[Segment], zero_filled: bool) -> Result<Self, Flaw> {
        let length = file.metadata()?.len();
        let (mut pieces, mut reached) = (Vec::new(), Address::NULL);
        for load in loads {
            let (Range { start, end }, (offset, stored)) = (span(load), load.file_range(LE));
            if start < reached || end < start || stored > end - start {
                return Err(Flaw::Damaged("its segments overlap, or hold more than their size"));
            }
            reached = end;
            pieces
                .push(Piece { range: start..start + stored.min(length.saturating_sub(offset)), offset: Some(offset) });
            pieces.extend(zero_filled.then(|| Piece { range: start + stored..end, offset: None }));
        }
        pieces.retain(|piece| !piece.range.is_empty());
        Ok(Self { file, pieces })
    }

    fn pieces_from(&self, address: Address) -> &[Piece] {
        &self.pieces[self.pieces.partition_point(|piece| piece.range.end <= address)..]
    }

    /// The first address at or after `address` whose byte is known.
    pub fn next_known(&self, address: Address) -> Option<Address> {
        self.pieces_from(address).first().map(|piece| piece.range.start.max(address))
    }

    /// The known parts of `range`, each with whether it is zero for sure, as a hole in the file is.
    pub fn known(&self, range: &Range<Address>) -> Vec<(Range<Address>, bool)> {
        let mut parts = Vec::new();
        for piece in self.pieces_from(range.start).iter().take_while(|piece| piece.range.start < range.end) {
            let (mut start, end) = (piece.range.start.max(range.start), piece.range.end.min(range.end));
            while start < end {
                let (length, zero) = match piece.offset {
                    Some(offset) => self.run_at(offset + (start - piece.range.start)),
                    None => (u64::MAX, true),
                };
                parts.push((start..start + length.min(end - start), zero));
                start += length.min(end - start);
            }
        }
        parts
    }

    /// How many bytes at `offset`, in whole pages, are a hole or may be data, and whether they are a hole.
    fn run_at(&self, offset: u64) -> (u64, bool) {
        let distance = |whence| lseek(&self.file, offset as i64, whence).map(|found| found as u64 - offset);
        match distance(Whence::SeekData) {
            Err(nix::Error::ENXIO) => (u64::MAX, true),
            Ok(hole) if hole >= PAGE => (hole - hole % PAGE, true),
            _ => (distance(Whence::SeekHole).map_or(u64::MAX, |data| data.max(1).next_multiple_of(PAGE)), false),
        }
    }
}

impl Memory for Contents {
    fn read(&self, mut address: Address, mut into: &mut [u8]) -> Result<(), ReadError> {
        while !into.is_empty() {
            let piece = self.pieces_from(address).first().filter(|piece| piece.range.start <= address);
            let piece = piece.ok_or(ReadError { address })?;
            let wanted = into.len().min((piece.range.end - address) as usize);
            let read = match piece.offset {
                Some(offset) => self.file.read_at(&mut into[..wanted], offset + (address - piece.range.start)).ok(),
                None => {
                    into[..wanted].fill(0);
                    Some(wanted)
                }
            };
            let read = read.filter(|&read| read > 0).ok_or(ReadError { address })?;
            address += read as u64;
            into = &mut into[read..];
        }
        Ok(())
    }
}
