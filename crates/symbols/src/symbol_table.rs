//! Looking names and addresses up in `.symtab` and `.dynsym`, in place.

use std::hash::BuildHasher;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};

use object::LittleEndian as LE;
use object::elf::{self, Sym64};
use object::read::elf::{SectionHeader, Sym};
use rustc_hash::FxBuildHasher;
use tospace_target::MappedFile;

use crate::elf::Elf;

/// Indexing the names costs about as much as this many scans, and most commands look up fewer.
const SCANS_BEFORE_INDEXING: u32 = 12;

pub(crate) type Entry = Sym64<LE>;

/// One symbol table. Addresses are the file's own.
pub(crate) struct SymbolTable {
    entries: MappedFile,
    strings: MappedFile,
    scans: AtomicU32,
    /// Each name's hash and the entry's index, sorted.
    by_name: OnceLock<Vec<(u32, u32)>>,
    /// Each entry's address and index, sorted, with the best name for an address last.
    by_address: OnceLock<Vec<(u64, u32)>>,
}

/// Whether the entry names a place in the loaded image.
fn is_placed(entry: &Entry) -> bool {
    !entry.is_undefined(LE)
        && !entry.is_absolute(LE)
        && entry.st_name(LE) != 0
        && matches!(entry.st_type(), elf::STT_FUNC | elf::STT_OBJECT | elf::STT_NOTYPE | elf::STT_GNU_IFUNC)
}

fn hash(name: &[u8]) -> u32 {
    FxBuildHasher.hash_one(name) as u32
}

/// An exported symbol, in its default version, by the GNU hash table.
pub(crate) fn exported<'a>(file: &'a Elf, name: &[u8]) -> Option<(&'a [u8], &'a Entry)> {
    let (data, sections) = (&*file.0, file.sections());
    let (table, link) = sections.gnu_hash(LE, data).ok()??;
    let symbols = sections.symbol_table_by_index(LE, data, link).ok()?;
    let versions = sections.versions(LE, data).ok()?.unwrap_or_default();
    let (_, entry) = table.find(LE, name, elf::gnu_hash(name), None, &symbols, &versions)?;
    is_placed(entry).then_some((symbols.symbol_name(LE, entry).ok()?, entry))
}

impl SymbolTable {
    pub fn new(file: &Elf, kind: elf::SectionType) -> Option<Self> {
        let sections = file.sections();
        let section = sections.iter().find(|section| section.sh_type(LE) == kind)?;
        Some(Self {
            entries: file.contents(section)?,
            strings: file.contents(sections.section(section.link(LE)).ok()?)?,
            scans: AtomicU32::new(0),
            by_name: OnceLock::new(),
            by_address: OnceLock::new(),
        })
    }

    fn entries(&self) -> &[Entry] {
        object::slice_from_all_bytes(&self.entries).unwrap_or_default()
    }

    pub fn placed(&self) -> impl DoubleEndedIterator<Item = (u32, &Entry)> {
        self.entries().iter().enumerate().filter(|(_, entry)| is_placed(entry)).map(|(at, entry)| (at as u32, entry))
    }

    pub fn name(&self, entry: &Entry) -> &[u8] {
        let rest = self.strings.get(entry.st_name(LE) as usize..).unwrap_or_default();
        &rest[..memchr::memchr(0, rest).unwrap_or(0)]
    }

    /// One pass, in which most names are ruled out by their first eight bytes.
    pub fn starting_with<'a>(&'a self, prefixes: &[&str]) -> Vec<&'a Entry> {
        let (strings, head) = (&*self.strings, |name: &[u8]| name.first_chunk().map(|it| u64::from_ne_bytes(*it)));
        let heads: Option<Vec<_>> = prefixes.iter().map(|prefix| head(prefix.as_bytes())).collect();
        let matches = |entry: &&Entry| {
            let name = strings.get(entry.st_name(LE) as usize..).unwrap_or_default();
            heads.as_ref().is_none_or(|heads| head(name).is_some_and(|head| heads.contains(&head)))
                && prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
        };
        self.entries().iter().filter(matches).filter(|entry| is_placed(entry)).collect()
    }

    /// The last entry of that name: a global one if there is any, as ELF puts the local ones first.
    pub fn named(&self, name: &[u8]) -> Option<&Entry> {
        let strings = &*self.strings;
        let matches = |entry: &&Entry| {
            let start = entry.st_name(LE) as usize;
            strings.get(start + name.len()) == Some(&0) && &strings[start..][..name.len()] == name
        };
        if self.by_name.get().is_none() && self.scans.fetch_add(1, Ordering::Relaxed) < SCANS_BEFORE_INDEXING {
            return self.entries().iter().rev().filter(matches).find(|entry| is_placed(entry));
        }
        let index = self.by_name.get_or_init(|| {
            let mut index: Vec<_> = self.placed().map(|(at, entry)| (hash(self.name(entry)), at)).collect();
            index.sort_unstable();
            index
        });
        let wanted = hash(name);
        let before = &index[..index.partition_point(|&(hash, _)| hash <= wanted)];
        let candidates = before.iter().rev().take_while(|&&(hash, _)| hash == wanted);
        candidates.map(|&(_, at)| &self.entries()[at as usize]).find(matches)
    }

    pub fn thread_local(&self, name: &[u8]) -> Option<&Entry> {
        let is_defined = |entry: &&Entry| entry.st_type() == elf::STT_TLS && !entry.is_undefined(LE);
        self.entries().iter().filter(is_defined).rfind(|entry| self.name(entry) == name)
    }

    /// The entry whose extent holds `address`, or failing that the label before it.
    pub fn at(&self, address: u64) -> Option<&Entry> {
        /// How many labels inside a sized symbol are looked past.
        const NESTED: usize = 16;
        let entries = self.entries();
        let index = self.by_address.get_or_init(|| {
            let mut index: Vec<_> = self.placed().map(|(at, entry)| (entry.st_value(LE), at)).collect();
            index.sort_unstable();
            for aliases in index.chunk_by_mut(|a, b| a.0 == b.0).filter(|aliases| aliases.len() > 1) {
                aliases.sort_by_key(|&(_, at)| {
                    let (entry, name) = (&entries[at as usize], self.name(&entries[at as usize]));
                    (!entry.is_local(), !name.starts_with(b"_"), std::cmp::Reverse(name.len()))
                });
            }
            index
        });
        let before = &index[..index.partition_point(|&(start, _)| start <= address)];
        let mut nearest = before.iter().rev().take(NESTED).map(|&(_, at)| &entries[at as usize]);
        let label = nearest.clone().next().filter(|entry| entry.st_size(LE) == 0);
        nearest.find(|entry| address - entry.st_value(LE) < entry.st_size(LE)).or(label)
    }
}
