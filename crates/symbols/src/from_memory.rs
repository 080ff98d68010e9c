//! What memory still holds of a library whose file is gone, as after an upgrade under a running program.

use gimli::{BaseAddresses, EhFrameHdr};
use object::elf::{self, Dyn64, ProgramHeader64, SectionHeader64, SectionType};
use object::read::elf::{Dyn, FileHeader, GnuHashTable, ProgramHeader};
use object::{LittleEndian as LE, from_bytes, slice_from_all_bytes};
use tospace_target::{Address, PAGE, Target};

use crate::elf::{Elf, Header};
use crate::portable::Image;

/// The most that is read of one table.
const TABLE_LIMIT: u64 = 256 << 20;

/// The loaded part of a file. Addresses are those in the file.
struct Loaded<'a> {
    target: &'a dyn Target,
    bias: u64,
    segments: &'a [ProgramHeader64<LE>],
    image: Image,
}

impl<'a> Loaded<'a> {
    fn segments(&self, kind: elf::ProgramType) -> impl Iterator<Item = (u64, u64)> + use<'a> {
        self.segments.iter().filter(move |it| it.p_type(LE) == kind).map(|it| (it.p_vaddr(LE), it.p_filesz(LE)))
    }

    /// With no `length`, up to the end of the segment.
    fn read(&self, address: u64, length: Option<u64>) -> Option<Vec<u8>> {
        let rest =
            self.segments(elf::PT_LOAD).find_map(|(start, size)| size.checked_sub(address.checked_sub(start)?))?;
        let length = Some(length.unwrap_or(rest)).filter(|&length| length <= rest.min(TABLE_LIMIT))?;
        self.target.bytes(Address(address) + self.bias, length as usize).ok()
    }

    /// Adds a section that links to the one before it.
    fn add(&mut self, name: &str, kind: SectionType, address: u64, contents: &[u8]) {
        let mut section = blank();
        section.sh_type.set(LE, kind);
        section.sh_addr.set(LE, address);
        section.sh_link.set(LE, self.image.sections.len() as u32 - 1);
        self.image.add(name.as_bytes(), section, Some(contents));
    }

    fn add_exported_symbols(&mut self) -> Option<()> {
        let (address, length) = self.segments(elf::PT_DYNAMIC).next()?;
        let dynamic = self.read(address, Some(length))?;
        let dynamic: &[Dyn64<LE>] = slice_from_all_bytes(&dynamic).ok()?;
        let value = |tag| dynamic.iter().find(|entry| entry.d_tag(LE) == tag).map(|entry| entry.d_val(LE));
        // glibc's loader adds the bias to these entries, and musl's does not.
        let place = |tag| value(tag).map(|value| value.checked_sub(self.bias).unwrap_or(value));
        let (strings, symbols, hash) = (place(elf::DT_STRTAB)?, place(elf::DT_SYMTAB)?, place(elf::DT_GNU_HASH)?);
        let table = self.read(hash, None)?;
        let count = GnuHashTable::<Header>::parse(LE, &table).ok()?.symbol_table_length(LE)?;
        let entries = self.read(symbols, Some(u64::from(count) * size_of::<elf::Sym64<LE>>() as u64))?;
        self.add(".dynstr", elf::SHT_STRTAB, strings, &self.read(strings, value(elf::DT_STRSZ))?);
        self.add(".dynsym", elf::SHT_DYNSYM, symbols, &entries);
        self.add(".gnu.hash", elf::SHT_GNU_HASH, hash, &table);
        Some(())
    }

    fn add_call_frames(&mut self) -> Option<()> {
        let (address, length) = self.segments(elf::PT_GNU_EH_FRAME).next()?;
        let index = self.read(address, Some(length))?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(address);
        let frames =
            EhFrameHdr::new(&index, gimli::LittleEndian).parse(&bases, 8).ok()?.eh_frame_ptr().direct().ok()?;
        self.add(".eh_frame", elf::SHT_PROGBITS, frames, &self.read(frames, None)?);
        self.add(".eh_frame_hdr", elf::SHT_PROGBITS, address, &index);
        Some(())
    }
}

fn blank() -> SectionHeader64<LE> {
    *from_bytes(&[0; size_of::<SectionHeader64<LE>>()]).expect("it has that size").0
}

/// An ELF file with the build id, exported symbols and call frame information of the module at `start`.
pub(crate) fn rebuild(target: &dyn Target, start: Address, bias: u64) -> Option<Elf> {
    let page = target.bytes(start, PAGE as usize).ok()?;
    let header = Header::parse(&*page).ok()?;
    let mut loaded = Loaded { target, bias, segments: header.program_headers(LE, &*page).ok()?, image: Image::new() };
    loaded.image.add(b"", blank(), Some(&[]));
    for (address, length) in loaded.segments(elf::PT_NOTE) {
        loaded.add(".note", elf::SHT_NOTE, address, &loaded.read(address, Some(length))?);
    }
    loaded.add_exported_symbols();
    loaded.add_call_frames();
    Some(Elf(loaded.image.finish(*header)?.into()))
}
