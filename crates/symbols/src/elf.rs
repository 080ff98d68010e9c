//! One ELF file, parsed on demand.

use gimli::SectionId;
use object::elf::{FileHeader64, SectionHeader64};
use object::read::elf::{ElfFile64, FileHeader, SectionHeader, SectionTable};
use object::{CompressedFileRange, CompressionFormat, LittleEndian as LE, Object, ObjectSection};
use tospace_target::MappedFile;

/// gimli's view of a section. It owns a share of the file, so it has no lifetime.
pub type Reader = gimli::EndianReader<gimli::LittleEndian, MappedFile>;

pub(crate) type Header = FileHeader64<LE>;

/// The most that one compressed section may expand to.
const SECTION_LIMIT: u64 = 4 << 30;

/// A 64-bit little-endian ELF file. Damaged parts read as absent.
#[derive(Clone, Debug)]
pub(crate) struct Elf(pub MappedFile);

impl Elf {
    pub fn sections(&self) -> SectionTable<'_, Header> {
        Header::parse(&*self.0).and_then(|header| header.sections(LE, &*self.0)).unwrap_or_default()
    }

    pub fn section(&self, name: &str) -> Option<&SectionHeader64<LE>> {
        self.sections().section_by_name(LE, name.as_bytes()).map(|(_, section)| section)
    }

    /// A section's bytes as they are in the file.
    pub fn contents(&self, section: &SectionHeader64<LE>) -> Option<MappedFile> {
        let (offset, length) = section.file_range(LE)?;
        self.0.slice(offset, length)
    }

    pub fn parsed(&self) -> Option<ElfFile64<'_, LE>> {
        ElfFile64::parse(&*self.0).ok()
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.parsed()?.build_id().ok()?
    }

    pub fn has_dwarf(&self) -> bool {
        [".debug_info", ".zdebug_info"].iter().any(|name| self.section(name).and_then(|it| self.contents(it)).is_some())
    }

    /// A section as it is stored, which may be under the name that GNU tools give a compressed one.
    pub fn stored(&self, name: &str) -> Option<CompressedFileRange> {
        let file = self.parsed()?;
        let gnu_compressed = || file.section_by_name(&name.replacen(".debug_", ".zdebug_", 1));
        let section = file.section_by_name(name).or_else(gnu_compressed)?;
        section.compressed_file_range().ok().filter(|stored| stored.uncompressed_size <= SECTION_LIMIT)
    }

    /// A section's bytes, decompressed if need be.
    pub fn reader(&self, name: &str) -> Option<Reader> {
        let stored = self.stored(name)?;
        let bytes = match stored.format {
            CompressionFormat::None => self.0.slice(stored.offset, stored.compressed_size)?,
            _ => stored.data(&*self.0).ok()?.decompress().ok()?.into_owned().into(),
        };
        Some(Reader::new(bytes, gimli::LittleEndian))
    }

    pub fn dwarf(&self) -> gimli::Dwarf<Reader> {
        self.dwarf_of(|_| true)
    }

    /// Some of the sections. Location lists are never among them: they are large, and nothing here reads them.
    pub fn dwarf_of(&self, is_wanted: impl Fn(SectionId) -> bool) -> gimli::Dwarf<Reader> {
        let empty = Reader::new(Vec::new().into(), gimli::LittleEndian);
        let Ok(dwarf) = gimli::Dwarf::load(|id| {
            let is_wanted = is_wanted(id) && !matches!(id, SectionId::DebugLoc | SectionId::DebugLocLists);
            let section = is_wanted.then(|| self.reader(id.name())).flatten();
            Ok::<_, std::convert::Infallible>(section.unwrap_or_else(|| empty.clone()))
        });
        dwarf
    }
}
