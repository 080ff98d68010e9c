//! A core's file header and program headers.

use std::fs::File;
use std::os::unix::fs::FileExt;

use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, Pod};
use tospace_protocol::limits;

use super::Flaw;
use crate::arch::MACHINE;

pub(crate) type Header = FileHeader64<LE>;
pub(crate) type Segment = ProgramHeader64<LE>;

/// The header at the start of `bytes`, if it is that of a core which tospace can read.
pub(super) fn header(bytes: &[u8]) -> Result<&Header, Flaw> {
    if !bytes.starts_with(&elf::ELFMAG) {
        return Err(Flaw::NotElf);
    }
    let (header, _) = object::from_bytes::<Header>(bytes).map_err(|()| Flaw::CutShort)?;
    if !header.is_supported() || !header.is_little_endian() || header.e_machine(LE) != MACHINE {
        Err(Flaw::OtherMachine)
    } else if header.e_type(LE) != elf::ET_CORE {
        Err(Flaw::NotCore)
    } else if usize::from(header.e_phentsize(LE)) != size_of::<Segment>() || header.e_phnum(LE) == 0 {
        Err(Flaw::Damaged("it has no table of segments"))
    } else {
        Ok(header)
    }
}

pub(super) fn segments(file: &File, header: &Header) -> Result<Vec<Segment>, Flaw> {
    let table = header.e_phoff(LE);
    let count = match header.e_phnum(LE) {
        // The true count is in a section header at the very end. The kernel puts the notes straight after the table,
        // which gives the count of a core that lost its end.
        elf::PN_XNUM => match records::<SectionHeader64<LE>>(file, header.e_shoff(LE), 1) {
            Ok(sections) => sections[0].sh_info.get(LE) as usize,
            Err(_) => {
                records::<Segment>(file, table, 1)?[0].p_offset(LE).saturating_sub(table) as usize
                    / size_of::<Segment>()
            }
        },
        count => count.into(),
    };
    if count > limits::CORE_SEGMENTS {
        return Err(Flaw::TooManySegments);
    }
    records(file, table, count)
}

/// Where the last of the segments' bytes should end.
pub(super) fn declared_length(segments: &[Segment]) -> u64 {
    let stored = segments.iter().filter(|segment| segment.p_filesz(LE) > 0);
    stored.map(|segment| segment.p_offset(LE).saturating_add(segment.p_filesz(LE))).max().unwrap_or(0)
}

fn records<T: Pod>(file: &File, offset: u64, count: usize) -> Result<Vec<T>, Flaw> {
    let length = count * size_of::<T>();
    if offset.saturating_add(length as u64) > file.metadata()?.len() {
        return Err(Flaw::CutShort);
    }
    let mut records = vec![zeroed(); count];
    file.read_exact_at(object::bytes_of_slice_mut(&mut records), offset)?;
    Ok(records)
}

/// The header of a core whose table of segments follows it.
pub(crate) fn core_header() -> Header {
    let mut header: Header = zeroed();
    header.e_ident.magic = elf::ELFMAG;
    header.e_ident.class = elf::ELFCLASS64;
    header.e_ident.data = elf::ELFDATA2LSB;
    header.e_ident.version = elf::EV_CURRENT;
    header.e_type.set(LE, elf::ET_CORE);
    header.e_machine.set(LE, MACHINE);
    header.e_version.set(LE, 1);
    header.e_ehsize.set(LE, size_of::<Header>() as u16);
    header.e_phoff.set(LE, size_of::<Header>() as u64);
    header.e_phentsize.set(LE, size_of::<Segment>() as u16);
    header
}

pub(crate) fn zeroed<T: Pod>() -> T {
    *object::from_bytes(&[0; 64]).expect("ELF's headers take at most 64 bytes").0
}
