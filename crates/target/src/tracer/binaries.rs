//! The ELF files behind a target's code, as far as the tracer reads them.

use std::ops::Range;

use gimli::{BaseAddresses, EhFrame, EhFrameHdr, LittleEndian, UnwindSection};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Endianness, Object, ObjectSection, ObjectSymbol, elf};

use crate::{Address, MappedFile, Mapping, Process, Target};

/// A mapping of a file's code.
pub(super) struct Code {
    file: MappedFile,
    pub range: Range<Address>,
    file_offset: u64,
    /// What to add to an address in the file.
    bias: u64,
    /// The end of the code. The rest only fills up the last page.
    pub end: Address,
}

impl Code {
    pub fn of(process: &Process, mapping: &Mapping) -> Option<Self> {
        let is_code = mapping.executable && !mapping.writable && !mapping.shared && mapping.path.is_some();
        let file = is_code.then(|| process.open_mapped(mapping).ok())??;
        let parsed = ElfFile64::<Endianness>::parse(&*file).ok()?;
        let (endian, range) = (parsed.endian(), mapping.range.clone());
        let mapped_end = mapping.file_offset.checked_add(range.end - range.start)?;
        let mut segments = parsed.elf_program_headers().iter().filter(|it| it.p_type(endian) == elf::PT_LOAD);
        let segment =
            segments.rfind(|it| it.p_offset(endian) < mapped_end && it.p_flags(endian).contains(elf::PF_X))?;
        let start = range.start - mapping.file_offset + segment.p_offset(endian);
        let (bias, end) = ((start - segment.p_vaddr(endian)).0, start + segment.p_memsz(endian));
        Some(Self { file, range, file_offset: mapping.file_offset, bias, end })
    }

    fn parsed(&self) -> Option<ElfFile64<'_, Endianness>> {
        ElfFile64::parse(&*self.file).ok()
    }

    /// As much of `range` as the file has.
    pub fn bytes(&self, range: &Range<Address>) -> &[u8] {
        let start = (range.start - self.range.start).saturating_add(self.file_offset);
        let rest = self.file.get(start as usize..).unwrap_or_default();
        &rest[..rest.len().min((range.end - range.start) as usize)]
    }

    pub fn exported(&self, name: &str) -> Option<Address> {
        let file = self.parsed()?;
        let symbol = file.dynamic_symbols().find(|symbol| symbol.is_definition() && symbol.name() == Ok(name))?;
        Some(Address(symbol.address()) + self.bias)
    }

    /// The function that holds `address`, by its call frame information.
    pub fn function_around(&self, address: Address) -> Option<Range<Address>> {
        let file = self.parsed()?;
        let (index, frames) = (file.section_by_name(".eh_frame_hdr")?, file.section_by_name(".eh_frame")?);
        let bases = BaseAddresses::default().set_eh_frame_hdr(index.address()).set_eh_frame(frames.address());
        let index = EhFrameHdr::new(index.data().ok()?, LittleEndian).parse(&bases, 8).ok()?;
        let frames = EhFrame::new(frames.data().ok()?, LittleEndian);
        let entry =
            index.table()?.fde_for_address(&frames, &bases, (address - self.bias).0, EhFrame::cie_from_offset).ok()?;
        Some(Address(entry.initial_address()) + self.bias..Address(entry.end_address()) + self.bias)
    }
}
