//! The part of a module's DWARF that names the code at an address.
//!
//! To decompress all of libc's, and to index its thousands of units, takes many times as long as the rest of a
//! backtrace. So `.debug_aranges` picks one unit, and `.debug_info` is decompressed only as far as that.

use std::io::{Cursor, Read};
use std::ops::Range;
use std::sync::OnceLock;

use flate2::bufread::ZlibDecoder;
use gimli::{DebugAranges, Dwarf, SectionId, constants};
use object::CompressionFormat;
use rustc_hash::FxHashMap;
use tospace_target::MappedFile;

use crate::Module;
use crate::elf::{Elf, Reader};

type Context = addr2line::Context<Reader>;

/// A `.debug_info` that is smaller, and that cannot be decompressed in part, is quicker to index whole.
const LARGE: u64 = 4 << 20;

/// The forms by which an entry refers to what another unit or another file has.
const OUTWARD: [constants::DwForm; 7] = [
    constants::DW_FORM_ref_addr,
    constants::DW_FORM_ref_sup4,
    constants::DW_FORM_ref_sup8,
    constants::DW_FORM_strp_sup,
    constants::DW_FORM_GNU_ref_alt,
    constants::DW_FORM_GNU_strp_alt,
    constants::DW_FORM_indirect,
];

pub(crate) struct LineTables {
    file: Elf,
    /// Ranges of code, sorted, each with the offset of its unit.
    ranges: Vec<(Range<u64>, usize)>,
    info: Option<Info>,
    /// All sections but `.debug_info` and `.debug_aranges`.
    rest: OnceLock<Dwarf<Reader>>,
    /// By offset. `None` for a unit that cannot be read by itself.
    units: FxHashMap<usize, Option<Context>>,
    whole: Option<Option<Context>>,
}

/// `.debug_info`.
enum Info {
    Whole(Reader),
    /// What has been decompressed so far, and the rest.
    Partial(Vec<u8>, Box<std::io::Take<ZlibDecoder<Cursor<MappedFile>>>>),
}

impl LineTables {
    pub fn new(file: Elf) -> Self {
        let (ranges, info) = (code_ranges(&file).unwrap_or_default(), None);
        Self { file, ranges, info, rest: OnceLock::new(), units: FxHashMap::default(), whole: None }
    }

    /// What knows an address of the module's file, if anything does.
    pub fn context(&mut self, module: &Module, address: u64) -> Option<&Context> {
        let before = &self.ranges[..self.ranges.partition_point(|(range, _)| range.start <= address)];
        let offset = before.last().filter(|(range, _)| range.contains(&address)).map(|&(_, offset)| offset);
        if let Some(offset) = offset.filter(|offset| self.whole.is_none() && !self.units.contains_key(offset)) {
            let context = self.unit_alone(offset);
            self.units.insert(offset, context);
        }
        // Not every compiler lists its units in `.debug_aranges`.
        let whole = || Context::from_arc_dwarf(module.load_dwarf()?.clone()).ok();
        let unit = offset.and_then(|offset| self.units.get(&offset)?.as_ref());
        unit.or_else(|| self.whole.get_or_insert_with(whole).as_ref())
    }

    fn unit_alone(&mut self, offset: usize) -> Option<Context> {
        let Self { file, info, rest, .. } = self;
        let info = match info {
            Some(info) => info,
            None => info.insert(Info::of(file)?),
        };
        let load_rest =
            || rest.get_or_init(|| file.dwarf_of(|id| id != SectionId::DebugInfo && id != SectionId::DebugAranges));
        let unit = std::thread::scope(|scope| {
            if rest.get().is_none() && matches!(info, Info::Partial(..)) {
                // Where no thread can be had, this one does the work afterwards.
                let _ = std::thread::Builder::new().spawn_scoped(scope, load_rest);
            }
            info.unit(offset)
        })?;
        let rest = load_rest();
        let dwarf = Dwarf {
            debug_info: unit.into(),
            debug_abbrev: rest.debug_abbrev.clone(),
            debug_addr: rest.debug_addr.clone(),
            debug_line: rest.debug_line.clone(),
            debug_line_str: rest.debug_line_str.clone(),
            debug_str: rest.debug_str.clone(),
            debug_str_offsets: rest.debug_str_offsets.clone(),
            ranges: rest.ranges.clone(),
            ..file.dwarf_of(|_| false)
        };
        is_self_contained(&dwarf).ok()?.then(|| Context::from_dwarf(dwarf).ok())?
    }
}

impl Info {
    fn of(file: &Elf) -> Option<Self> {
        let stored = file.stored(".debug_info")?;
        if stored.format != CompressionFormat::Zlib {
            return (stored.uncompressed_size >= LARGE).then(|| file.reader(".debug_info").map(Self::Whole))?;
        }
        let decoder = ZlibDecoder::new(Cursor::new(file.0.slice(stored.offset, stored.compressed_size)?));
        Some(Self::Partial(Vec::new(), Box::new(decoder.take(stored.uncompressed_size))))
    }

    /// The unit at an offset, if that is in the 32-bit format.
    fn unit(&mut self, offset: usize) -> Option<Reader> {
        let after_length = offset.checked_add(4)?;
        let length = u32::from_le_bytes(*self.bytes(offset..after_length)?.first_chunk()?);
        self.bytes(offset..after_length.checked_add(Some(length).filter(|&it| it != u32::MAX)? as usize)?)
    }

    fn bytes(&mut self, range: Range<usize>) -> Option<Reader> {
        match self {
            Self::Whole(all) => (range.end <= all.len()).then(|| all.range(range)),
            Self::Partial(so_far, decoder) => {
                decoder.take(range.end.saturating_sub(so_far.len()) as u64).read_to_end(so_far).ok()?;
                Some(Reader::new(so_far.get(range)?.to_vec().into(), gimli::LittleEndian))
            }
        }
    }
}

fn code_ranges(file: &Elf) -> Option<Vec<(Range<u64>, usize)>> {
    let (mut headers, mut ranges) = (DebugAranges::from(file.reader(".debug_aranges")?).headers(), Vec::new());
    while let Some(header) = headers.next().ok()? {
        let mut entries = header.entries();
        while let Ok(Some(entry)) = entries.next() {
            // Linkers leave the code that they have dropped at address 0.
            let gimli::Range { begin, end } = entry.range();
            ranges.extend((begin != 0 && begin < end).then_some((begin..end, header.debug_info_offset().0)));
        }
    }
    ranges.sort_by_key(|(range, _)| range.start);
    // Of the units that had a copy of one function, the first is the one whose code was kept.
    ranges.dedup_by_key(|(range, _)| range.start);
    Some(ranges)
}

/// Whether the only unit refers to no other, as it may after link-time optimisation or `dwz`.
fn is_self_contained(dwarf: &Dwarf<Reader>) -> gimli::Result<bool> {
    let Some(header) = dwarf.units().next()? else { return Ok(false) };
    let abbreviations = dwarf.abbreviations(&header)?;
    let mut entries = header.entries_raw(&abbreviations, None)?;
    while !entries.is_empty() {
        let Some(abbreviation) = entries.read_abbreviation()? else { continue };
        if abbreviation.attributes().iter().any(|attribute| OUTWARD.contains(&attribute.form())) {
            return Ok(false);
        }
        entries.skip_attributes(abbreviation.attributes())?;
    }
    Ok(true)
}
