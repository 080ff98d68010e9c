//! Finding the programs and libraries that a core's process had mapped, and proving that they are the same ones.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::SystemTime;

use object::LittleEndian as LE;
use object::elf;
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};

use super::contents::Contents;
use super::headers::{Header, Segment};
use super::notes::FileRange;
use crate::arch::PAGE;
use crate::mapped_file::{locate, locate_in};
use crate::{Address, MappedFile, Memory};

/// Where files are looked for.
#[derive(Debug)]
pub(super) struct Search {
    pub sysroot: Option<PathBuf>,
    /// The folder of the program that the user named, where its debug file and description may be.
    pub beside_executable: Option<PathBuf>,
    /// When the core was last written.
    pub written: SystemTime,
}

impl Search {
    /// The files that may be the one at `path`, each with whether it can be taken on weaker proof than a build id:
    /// the user named its folder, or it has not changed since the core was written.
    pub fn candidates(&self, path: &Path) -> impl Iterator<Item = (MappedFile, bool)> {
        let in_sysroot = self.sysroot.iter().flat_map(move |root| {
            let names = [Some(path), path.file_name().map(Path::new)].into_iter().flatten();
            names.filter_map(|name| Some((MappedFile::reopen(locate_in(root, name).ok()?).ok()?, true)))
        });
        let here = std::iter::once_with(move || {
            let located = locate(path).ok()?;
            let unchanged = located.metadata().ok()?.modified().ok()? <= self.written;
            Some((MappedFile::reopen(located).ok()?, unchanged))
        });
        let beside = self
            .beside_executable
            .iter()
            .filter_map(|folder| Some((MappedFile::open(&folder.join(path.file_name()?)).ok()?, false)));
        in_sysroot.chain(beside).chain(here.flatten())
    }
}

/// The mappings of one file, from the one that holds its start.
#[derive(Debug)]
pub(super) struct Image {
    pub range: Range<Address>,
    pub path: PathBuf,
    /// The portable copy in a dump.
    pub carried: Option<MappedFile>,
    pub found: OnceLock<Result<Found, String>>,
}

#[derive(Debug)]
pub(super) struct Found {
    pub file: MappedFile,
    /// The bytes that the process cannot have changed, by their address. Pages that were made read-only after
    /// relocation are not among them.
    constant: Vec<(Address, MappedFile)>,
}

impl Found {
    /// The constant bytes that start at `address`.
    pub fn constant_from(&self, address: Address) -> Option<&[u8]> {
        let mut rests = self.constant.iter().filter_map(|(start, bytes)| bytes.get((address - *start) as usize..));
        rests.find(|rest| !rest.is_empty())
    }
}

/// The `PT_LOAD` headers of the ELF file that starts with `bytes`.
fn loads(bytes: &[u8]) -> impl Iterator<Item = &Segment> {
    let segments = Header::parse(bytes).and_then(|header| header.program_headers(LE, bytes)).unwrap_or_default();
    segments.iter().filter(|segment| segment.p_type(LE) == elf::PT_LOAD)
}

/// Where the first page of the ELF file that starts with `bytes` is linked to be.
fn linked_at(bytes: &[u8]) -> u64 {
    loads(bytes).next().map_or(0, |first| first.p_vaddr(LE) & !(PAGE - 1))
}

fn build_id(bytes: &[u8]) -> Option<&[u8]> {
    let segments = Header::parse(bytes).ok()?.program_headers(LE, bytes).ok()?;
    let notes = segments.iter().filter_map(|segment| segment.notes(LE, bytes).ok()?).flatten().flatten();
    let mut ids = notes.filter(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID);
    ids.next().map(|note| note.desc())
}

impl Image {
    /// `files` are in address order.
    pub fn group(files: &[FileRange]) -> Vec<Self> {
        let mut images: Vec<Self> = Vec::new();
        for file in files {
            // A small library may map its first page once for each segment, and those mappings touch.
            let goes_on =
                |last: &&mut Self| last.path == file.path && (file.offset > 0 || last.range.end == file.range.start);
            if let Some(last) = images.last_mut().filter(goes_on) {
                last.range.end = file.range.end;
            } else if file.offset == 0 {
                let (range, path) = (file.range.clone(), file.path.clone());
                images.push(Self { range, path, carried: None, found: OnceLock::new() });
            }
        }
        images
    }

    /// The file's first page, as the process had it.
    fn head(&self, contents: &Contents) -> Option<Vec<u8>> {
        contents.bytes(self.range.start, PAGE as usize).ok()
    }

    /// The permissions with which the loader mapped `address`.
    pub fn flags_at(&self, contents: &Contents, address: Address) -> Option<elf::ProgramFlags> {
        let head = self.head(contents);
        let head = head.as_deref().or_else(|| Some(&self.found.get()?.as_ref().ok()?.file))?;
        let page = (address - self.range.start).wrapping_add(linked_at(head));
        let covering = loads(head).filter(|load| load.p_vaddr(LE) & !(PAGE - 1) <= page).last()?;
        (page < covering.p_vaddr(LE).saturating_add(covering.p_memsz(LE))).then(|| covering.p_flags(LE))
    }

    pub fn resolve(&self, contents: &Contents, search: &Search) -> Result<&Found, io::Error> {
        let found = self.found.get_or_init(|| {
            let mut why_not = "it is not on this machine".to_owned();
            for (file, vouched) in search.candidates(&self.path) {
                match self.verify(contents, file, vouched) {
                    Ok(found) => return Ok(found),
                    Err(reason) => why_not = format!("the one on this machine is not used, as {reason}"),
                }
            }
            self.portable(contents).ok_or_else(|| {
                let remedy = "give --sysroot a folder with the files of the machine that the core came from";
                format!("the core needs {}, and {why_not}: {remedy}", self.path.display())
            })
        });
        found.as_ref().map_err(|message| io::Error::new(io::ErrorKind::NotFound, message.clone()))
    }

    /// Takes a file that the user named, unless the core shows that it is another.
    pub fn adopt(&self, contents: &Contents, file: MappedFile) -> Result<(), String> {
        let found = match self.head(contents) {
            None if loads(&file).next().is_some() => self.whole(file),
            None => return Err("it is not an ELF program".into()),
            Some(_) => self.verify(contents, file, true)?,
        };
        self.found.get_or_init(|| Ok(found));
        Ok(())
    }

    fn verify(&self, contents: &Contents, file: MappedFile, vouched: bool) -> Result<Found, String> {
        let head = self.head(contents).ok_or("the core lacks the page that would identify it")?;
        if let Some(wanted) = build_id(&head) {
            let same = build_id(&file) == Some(wanted);
            return same
                .then(|| self.whole(file))
                .ok_or_else(|| format!("its build id is not {}", hex::encode(wanted)));
        }
        let found = self.whole(file);
        let mut compared = 0;
        for (start, bytes) in &found.constant {
            for (index, expected) in bytes.chunks(PAGE as usize).enumerate() {
                match contents.bytes(*start + index as u64 * PAGE, expected.len()) {
                    Ok(held) if held == expected => compared += held.len(),
                    Ok(_) => return Err("its contents differ from those in the core".into()),
                    Err(_) => {}
                }
            }
        }
        let total: usize = found.constant.iter().map(|(_, bytes)| bytes.len()).sum();
        // A dump's own copy is certain, where a file that was only partly compared is not.
        let proven = compared > 0 && (compared == total || vouched && self.carried.is_none());
        proven
            .then_some(found)
            .ok_or_else(|| "it has no build id, and may have changed since the core was written".into())
    }

    fn whole(&self, file: MappedFile) -> Found {
        let base = self.range.start - linked_at(&file);
        let read_only = loads(&file).filter(|load| !load.p_flags(LE).contains(elf::PF_W));
        let part = |load: &Segment| Some((base + load.p_vaddr(LE), file.slice(load.p_offset(LE), load.p_filesz(LE))?));
        Found { constant: read_only.filter_map(part).collect(), file }
    }

    fn portable(&self, contents: &Contents) -> Option<Found> {
        let file = self.carried.clone()?;
        let base = self.range.start - linked_at(&self.head(contents)?);
        let sections = Header::parse(&*file).ok()?.section_headers(LE, &*file).ok()?;
        let constant = sections.iter().filter_map(|section| {
            let (flags, (offset, length)) = (section.sh_flags(LE), section.file_range(LE)?);
            let read_only = flags.contains(elf::SHF_ALLOC) && !flags.contains(elf::SHF_WRITE);
            Some((base + section.sh_addr(LE), file.slice(offset, length).filter(|_| read_only)?))
        });
        Some(Found { constant: constant.collect(), file })
    }
}
