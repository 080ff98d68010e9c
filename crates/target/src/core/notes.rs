//! A core's notes, read and written: threads, the auxiliary vector, mapped files, and a dump's own additions.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use object::LittleEndian as LE;
use object::elf::{self, NoteType};
use object::read::elf::NoteIterator;
use serde::{Deserialize, Serialize};

use super::Flaw;
use super::headers::Header;
use crate::arch::{PAGE, PRSTATUS_REGISTERS, PRSTATUS_SIZE};
use crate::{Address, MappedFile, Mapping, Registers, Thread, ThreadId, words_in};

const OWNER: &[u8] = b"TOSPACE";
/// A [`Manifest`] in JSON. The types are far from the kernel's, as gdb ignores the owner of those.
const NT_MANIFEST: NoteType = NoteType(0x7473_0001);
/// The address at which a module starts, then its portable copy.
const NT_IMAGE: NoteType = NoteType(0x7473_0002);
const FORMAT_VERSION: u64 = 1;

/// Offsets in the kernel's `elf_prstatus` and `elf_prpsinfo`.
const STATUS_PID: usize = 32;
const INFO_PID: usize = 24;
const INFO_NAME: Range<usize> = 40..56;
const INFO_ARGUMENTS: usize = 56;
const INFO_SIZE: usize = 136;

/// What a dump knows that the standard notes have no place for.
///
/// A core that has one leaves unknown bytes out of its segments altogether. The part of a segment that has no bytes in
/// the file is therefore zero, as ELF has it, where in a kernel's core it is unknown.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Manifest {
    version: u64,
    /// Without their paths, which need not be UTF-8 and are in `NT_FILE`.
    pub mappings: Vec<Mapping>,
    /// In the order of the `NT_PRSTATUS` notes, which hold the ids that the process itself saw.
    pub threads: Vec<ThreadLabel>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ThreadLabel {
    pub id: u32,
    pub name: Option<String>,
}

impl Manifest {
    pub fn new(mappings: &[Mapping], threads: Vec<ThreadLabel>) -> Self {
        let mappings = mappings.iter().map(|mapping| Mapping { path: None, ..mapping.clone() }).collect();
        Self { version: FORMAT_VERSION, mappings, threads }
    }

    fn parse(json: &[u8]) -> Result<Self, Flaw> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let damaged = |_| Flaw::Damaged("its list of mappings cannot be parsed");
        match serde_json::from_slice::<Versioned>(json).map_err(damaged)?.version {
            FORMAT_VERSION => serde_json::from_slice(json).map_err(damaged),
            other => Err(Flaw::OtherVersion(other)),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct FileRange {
    pub range: Range<Address>,
    pub offset: u64,
    pub path: PathBuf,
}

#[derive(Debug, Default)]
pub(crate) struct Notes {
    pub pid: u32,
    pub name: String,
    pub threads: Vec<Thread>,
    pub auxv: Vec<(u64, u64)>,
    pub files: Vec<FileRange>,
    pub manifest: Option<Manifest>,
    pub images: Vec<(Address, MappedFile)>,
}

fn words(bytes: &[u8]) -> Vec<u64> {
    words_in(bytes).collect()
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().copied().map(u32::from_le_bytes)
}

impl Notes {
    /// Adds the notes of one segment. If it is not `whole`, its last note may be incomplete.
    pub fn read(&mut self, segment: &MappedFile, whole: bool) -> Result<(), Flaw> {
        let damaged = |_| Flaw::Damaged("its notes cannot be parsed");
        let mut notes = NoteIterator::<Header>::new(LE, 4, segment).map_err(damaged)?;
        while let Some(note) = notes.next().or_else(|error| if whole { Err(damaged(error)) } else { Ok(None) })? {
            let body = note.desc();
            let understood = match (note.name(), note.n_type(LE)) {
                (elf::ELF_NOTE_CORE, elf::NT_PRSTATUS) => thread(body).map(|thread| self.threads.push(thread)),
                (elf::ELF_NOTE_CORE, elf::NT_PRPSINFO) => self.read_process(body),
                (elf::ELF_NOTE_CORE, elf::NT_FILE) => files(body).map(|files| self.files = files),
                (elf::ELF_NOTE_CORE, elf::NT_AUXV) => {
                    self.auxv = words(body).as_chunks().0.iter().map(|&[key, value]| (key, value)).collect();
                    Some(())
                }
                (OWNER, NT_MANIFEST) => {
                    self.manifest = Some(Manifest::parse(body)?);
                    Some(())
                }
                (OWNER, NT_IMAGE) => image(segment, body).map(|image| self.images.push(image)),
                _ => Some(()),
            };
            understood.ok_or(Flaw::Damaged("one of its notes is too short for what it lists"))?;
        }
        Ok(())
    }

    fn read_process(&mut self, body: &[u8]) -> Option<()> {
        self.pid = u32_at(body, INFO_PID)?;
        self.name = String::from_utf8_lossy(body.get(INFO_NAME)?.split(|&byte| byte == 0).next()?).into_owned();
        Some(())
    }

    /// The bytes of a note segment, with the images last.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.images.iter().map(|(_, image)| image.len()).sum::<usize>() + (1 << 20));
        let mut add = |owner: &[u8], kind: NoteType, parts: &[&[u8]]| {
            let length: usize = parts.iter().map(|part| part.len()).sum();
            bytes.extend([owner.len() as u32 + 1, length as u32, kind.0].map(u32::to_le_bytes).as_flattened());
            for padded in [&[owner, &[0]][..], parts] {
                padded.iter().for_each(|part| bytes.extend_from_slice(part));
                bytes.resize(bytes.len().next_multiple_of(4), 0);
            }
        };

        let mut info = [0; INFO_SIZE];
        info[INFO_PID..][..4].copy_from_slice(&self.pid.to_le_bytes());
        let name = &self.name.as_bytes()[..self.name.len().min(INFO_NAME.len() - 1)];
        for start in [INFO_NAME.start, INFO_ARGUMENTS] {
            info[start..][..name.len()].copy_from_slice(name);
        }
        add(elf::ELF_NOTE_CORE, elf::NT_PRPSINFO, &[&info]);

        for thread in &self.threads {
            let mut status = [0; PRSTATUS_SIZE];
            status[STATUS_PID..][..4].copy_from_slice(&thread.id.0.to_le_bytes());
            let registers = word_bytes(thread.registers.to_saved());
            status[PRSTATUS_REGISTERS..][..registers.len()].copy_from_slice(&registers);
            add(elf::ELF_NOTE_CORE, elf::NT_PRSTATUS, &[&status]);
        }

        let auxv = self.auxv.iter().filter(|&&(key, _)| key != 0).chain(&[(0, 0)]);
        add(elf::ELF_NOTE_CORE, elf::NT_AUXV, &[&word_bytes(auxv.flat_map(|&(key, value)| [key, value]))]);

        let ranges = self.files.iter().flat_map(|file| [file.range.start.0, file.range.end.0, file.offset / PAGE]);
        let table = word_bytes([self.files.len() as u64, PAGE].into_iter().chain(ranges));
        let paths: Vec<_> = self.files.iter().flat_map(|file| [file.path.as_os_str().as_bytes(), &[0]]).collect();
        add(elf::ELF_NOTE_CORE, elf::NT_FILE, &[&table, &paths.concat()]);

        if let Some(manifest) = &self.manifest {
            add(OWNER, NT_MANIFEST, &[&serde_json::to_vec(manifest).expect("a manifest holds no path")]);
        }
        for (start, image) in &self.images {
            add(OWNER, NT_IMAGE, &[&start.0.to_le_bytes(), image]);
        }
        bytes
    }
}

fn word_bytes(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

fn thread(status: &[u8]) -> Option<Thread> {
    let registers = Registers::from_saved(words(status.get(PRSTATUS_REGISTERS..)?).first_chunk()?);
    Some(Thread { id: ThreadId(u32_at(status, STATUS_PID)?), registers })
}

fn files(body: &[u8]) -> Option<Vec<FileRange>> {
    let (counts, rest) = body.split_at_checked(16)?;
    let &[count, unit] = words(counts).first_chunk()?;
    let (table, paths) = rest.split_at_checked((count as usize).checked_mul(24)?)?;
    let mut paths = paths.split_inclusive(|&byte| byte == 0);
    let file = |&[start, end, offset]: &[u64; 3]| {
        let path = paths.next()?.strip_suffix(&[0])?;
        let path = OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).into();
        Some(FileRange { range: Address(start)..Address(end), offset: offset.checked_mul(unit)?, path })
    };
    words(table).as_chunks().0.iter().map(file).collect()
}

fn image(segment: &MappedFile, body: &[u8]) -> Option<(Address, MappedFile)> {
    let (start, image) = body.split_first_chunk()?;
    let offset = image.as_ptr().addr() - segment.as_ptr().addr();
    Some((Address(u64::from_le_bytes(*start)), segment.slice(offset as u64, image.len() as u64)?))
}
