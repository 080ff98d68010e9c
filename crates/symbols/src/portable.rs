//! A small copy of a module's file, for a dump to carry.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use object::elf::{self, SectionHeader64};
use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian as LE, bytes_of, bytes_of_slice};

use crate::elf::{Elf, Header};

/// Larger read-only data is carried only for a module that tospace has read by its symbols.
const INCIDENTAL_DATA: u64 = 512 << 10;

/// What of a module has been asked for, apart from backtraces. A dump's reader will ask for the same.
#[derive(Default)]
pub(crate) struct Needs {
    pub data: AtomicBool,
    pub dwarf: AtomicBool,
    pub code: AtomicBool,
}

/// An ELF file with the sections of `file` that tospace reads, so without initial values, and as a rule without code
/// or relocations. What only `debug_file` has is merged in. It has no program headers.
pub(crate) fn copy(file: &Elf, debug_file: Option<&Elf>, needs: &Needs) -> Option<Vec<u8>> {
    let header = *Header::parse(&*file.0).ok()?;
    let mut image = Image::new();
    let with_dwarf = needs.dwarf.load(Relaxed);
    let with_data = with_dwarf || needs.data.load(Relaxed);
    let wanted = |name: &[u8]| match dwarf_part(name) {
        None | Some(b"frame") => true,
        Some(part) => with_dwarf && ![&b"loc"[..], b"pub", b"mac"].iter().any(|unused| part.starts_with(unused)),
    };

    // Sections that overlap are damage, and could make the copy thousands of times the size of the file.
    let overlaps = |file: &Elf| {
        let stored = file.sections().iter().filter_map(|section| file.contents(section)).map(|bytes| bytes.len());
        stored.sum::<usize>() > 2 * file.0.len()
    };
    if overlaps(file) || debug_file.is_some_and(overlaps) {
        return None;
    }

    // Sections keep their indices, by which they refer to each other.
    for (name, section) in named_sections(file) {
        let is_code = section.sh_flags(LE).contains(elf::SHF_EXECINSTR) || section.sh_type(LE) == elf::SHT_RELA;
        let is_bulk = name.starts_with(b".rodata") && !with_data && section.sh_size(LE) > INCIDENTAL_DATA;
        let kept = wanted(name) && (!is_code || needs.code.load(Relaxed)) && !is_bulk && !name.starts_with(b".data");
        image.add(name, *section, file.contents(section).filter(|_| kept).as_deref());
    }
    if let Some(debug) = debug_file {
        let lacks_dwarf = !file.has_dwarf();
        for (name, section) in
            named_sections(debug).filter(|(name, _)| lacks_dwarf && dwarf_part(name).is_some() && wanted(name))
        {
            image.add(name, *section, debug.contents(section).as_deref());
        }
        if let Some(mut symbols) = debug.section(".symtab").copied().filter(|_| file.section(".symtab").is_none()) {
            let strings = debug.sections().section(symbols.link(LE)).ok()?;
            symbols.sh_link.set(LE, image.add(b".strtab", *strings, debug.contents(strings).as_deref()).into());
            image.add(b".symtab", symbols, debug.contents(&symbols).as_deref());
        }
    }

    image.finish(header)
}

/// What follows `.debug_` in the name of a DWARF section.
fn dwarf_part(name: &[u8]) -> Option<&[u8]> {
    name.strip_prefix(b".debug_").or_else(|| name.strip_prefix(b".zdebug_"))
}

/// The contents of a section with `SHF_COMPRESSED`.
fn compress(contents: &[u8]) -> Option<Vec<u8>> {
    let header = [u64::from(elf::ELFCOMPRESS_ZLIB.0), contents.len() as u64, 1].map(u64::to_le_bytes).concat();
    let mut encoder = ZlibEncoder::new(header, Compression::fast());
    encoder.write_all(contents).and_then(|()| encoder.finish()).ok()
}

fn named_sections(file: &Elf) -> impl Iterator<Item = (&[u8], &SectionHeader64<LE>)> {
    let table = file.sections();
    table.iter().map(move |section| (table.section_name(LE, section).unwrap_or_default(), section))
}

/// An ELF file of sections alone, as it is put together.
pub(crate) struct Image {
    bytes: Vec<u8>,
    names: Vec<u8>,
    pub sections: Vec<SectionHeader64<LE>>,
}

impl Image {
    pub fn new() -> Self {
        Self { bytes: vec![0; size_of::<Header>()], names: vec![0], sections: Vec::new() }
    }

    pub fn finish(mut self, mut header: Header) -> Option<Vec<u8>> {
        let mut name_table = *self.sections.first()?;
        name_table.sh_type.set(LE, elf::SHT_STRTAB);
        let names = self.names.clone();
        header.e_shstrndx.set(LE, elf::SymbolSection(self.add(b"", name_table, Some(&names))));
        header.e_shnum.set(LE, self.sections.len().try_into().ok()?);
        header.e_shoff.set(LE, self.bytes.len() as u64);
        header.e_phoff.set(LE, 0);
        header.e_phnum.set(LE, 0);
        self.bytes[..size_of::<Header>()].copy_from_slice(bytes_of(&header));
        self.bytes.extend(bytes_of_slice(&self.sections));
        Some(self.bytes)
    }

    /// Gives the section's index.
    pub fn add(&mut self, name: &[u8], mut section: SectionHeader64<LE>, contents: Option<&[u8]>) -> u16 {
        section.sh_name.set(LE, if name.is_empty() { 0 } else { self.names.len() as u32 });
        self.names.extend(name.iter().chain(&[0]));
        section.sh_offset.set(LE, self.bytes.len() as u64);
        // DWARF is never resident, and can outweigh all the memory of a small process.
        let plain_dwarf = name.starts_with(b".debug_") && !section.sh_flags(LE).contains(elf::SHF_COMPRESSED);
        let compressed = contents.filter(|_| plain_dwarf).and_then(compress);
        if compressed.is_some() {
            section.sh_flags.set(LE, section.sh_flags(LE) | elf::SHF_COMPRESSED);
        }
        match compressed.as_deref().or(contents) {
            Some(contents) => {
                section.sh_size.set(LE, contents.len() as u64);
                self.bytes.extend(contents);
                self.bytes.resize(self.bytes.len().next_multiple_of(8), 0);
            }
            None => section.sh_type.set(LE, elf::SHT_NOBITS),
        }
        self.sections.push(section);
        (self.sections.len() - 1) as u16
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_whose_sections_overlap_is_not_copied() {
        let own = Elf(tospace_target::MappedFile::open("/proc/self/exe".as_ref()).unwrap());
        let file_with = |repeats: usize| {
            let mut image = Image::new();
            image.add(b"", *own.sections().iter().next().unwrap(), Some(&[]));
            image.add(b".rodata", *own.section(".rodata").unwrap(), Some(&[1; 4096]));
            image.sections.extend([image.sections[1]].repeat(repeats));
            Elf(image.finish(*Header::parse(&*own.0).unwrap()).unwrap().into())
        };
        let copied = [0, 1000].map(|repeats| copy(&file_with(repeats), None, &Needs::default()).is_some());
        assert_eq!(copied, [true, false]);
    }
}
