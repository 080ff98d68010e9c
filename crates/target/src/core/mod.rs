//! A core file, from the kernel, from gcore or from [`Dump`](crate::Dump).

mod compressed;
mod contents;
mod error;
mod files;
pub(crate) mod headers;
pub(crate) mod notes;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use object::LittleEndian as LE;
use object::elf;
use object::read::elf::ProgramHeader;

use compressed::Format;
pub use compressed::open_expanded;
use contents::Contents;
pub use error::{CoreError, Flaw};
use files::{Image, Search};
use headers::{Header, Segment};
use notes::Notes;

use crate::arch::{PAGE, is_zero};
use crate::file_watch::FileWatch;
use crate::mapped_file::{locate, open_regular};
use crate::{Address, MappedFile, Mapping, Memory, ReadError, Target, Thread, ThreadId, holding};

/// The most that one read for [`Memory::gather`] covers.
const GATHER_SPAN: u64 = 256 << 10;

/// A process as a core file recorded it. A byte that the core lacks is never taken for zero.
#[derive(Debug)]
pub struct Core {
    contents: Contents,
    notes: Notes,
    threads: Vec<Thread>,
    mappings: Vec<Mapping>,
    /// In address order.
    images: Vec<Image>,
    search: Search,
    missing_bytes: u64,
    _watch: FileWatch,
}

impl Core {
    /// Files are looked for under `sysroot`, and then at their own paths. `executable` names the program outright.
    pub fn open(path: &Path, executable: Option<&Path>, sysroot: Option<&Path>) -> Result<Arc<Self>, CoreError> {
        let unreadable = |path: &Path| {
            let path = path.to_owned();
            |cause| CoreError::Io { path, cause }
        };
        if let Some(root) = sysroot {
            root.read_dir().map_err(unreadable(root))?;
        }
        let file = locate(path).and_then(open_regular).map_err(unreadable(path))?;
        let (mut core, loads) =
            Self::read(file, sysroot).map_err(|flaw| CoreError::Flawed { path: path.into(), flaw })?;
        if let Some(path) = executable {
            let file = MappedFile::open(path).map_err(unreadable(path))?;
            core.search.beside_executable = path.parent().map(Into::into);
            let program = core.auxv(libc::AT_ENTRY).and_then(|entry| core.image_at(Address(entry)));
            let adopted = program.map_or(Ok(()), |image| image.adopt(&core.contents, file));
            adopted.map_err(|reason| CoreError::WrongExecutable { path: path.into(), reason })?;
        }
        core.mappings = core.list_mappings(&loads);
        Ok(Arc::new(core))
    }

    fn read(mut file: File, sysroot: Option<&Path>) -> Result<(Self, Vec<Segment>), Flaw> {
        let search =
            Search { sysroot: sysroot.map(Into::into), beside_executable: None, written: file.metadata()?.modified()? };
        let start_of = |file: &File| {
            let mut start = vec![0; size_of::<Header>()];
            file.read_at(&mut start, 0).map(|read| start[..read].to_vec())
        };
        if let Some(format) = Format::of(&start_of(&file)?) {
            file = compressed::expand(file, format, &compressed::core_limit)?;
        }
        let _watch = FileWatch::of_contents(&file)?;
        let header = *headers::header(&start_of(&file)?)?;
        let mut segments = headers::segments(&file, &header)?;
        let length = file.metadata()?.len();
        let missing_bytes = headers::declared_length(&segments).saturating_sub(length);

        let mut notes = Notes::default();
        // Every writer makes one note segment. Following more would let a small file list its threads many times over.
        if let Some(segment) = segments.iter().find(|segment| segment.p_type(LE) == elf::PT_NOTE) {
            let (offset, declared) = segment.file_range(LE);
            let stored = declared.min(length.saturating_sub(offset));
            if stored > 0 {
                notes.read(&MappedFile::map_part(&file, offset, stored)?, stored == declared)?;
            }
        }
        notes.files.retain(|file| !file.range.is_empty());
        notes.files.sort_by_key(|file| file.range.start);
        let mut images = Image::group(&notes.files);
        for (start, copy) in notes.images.drain(..) {
            if let Ok(index) = images.binary_search_by_key(&start, |image| image.range.start) {
                images[index].carried = Some(copy);
            }
        }
        let mut threads = notes.threads.clone();
        for (thread, label) in threads.iter_mut().zip(notes.manifest.iter().flat_map(|manifest| &manifest.threads)) {
            thread.id = ThreadId(label.id);
        }

        segments.retain(|segment| segment.p_type(LE) == elf::PT_LOAD && segment.p_memsz(LE) > 0);
        segments.sort_by_key(|segment| segment.p_vaddr(LE));
        let contents = Contents::new(file, &segments, notes.manifest.is_some())?;
        // Only gcore writes sections. It calls reserved address space readable, and fills it with zeros.
        if header.e_shnum.get(LE) > 1 {
            for load in segments.iter_mut().filter(|load| load.p_flags(LE) == elf::PF_R) {
                let start = Address(load.p_vaddr(LE));
                let is_file = notes.files.binary_search_by_key(&start, |file| file.range.start).is_ok();
                if !is_file && contents.bytes(start, PAGE as usize).is_ok_and(|page| is_zero(&page)) {
                    load.p_flags.set(LE, elf::ProgramFlags(0));
                }
            }
        }
        Ok((Self { contents, notes, threads, mappings: Vec::new(), images, search, missing_bytes, _watch }, segments))
    }

    fn list_mappings(&self, loads: &[Segment]) -> Vec<Mapping> {
        let with_flags = |range, flags: elf::ProgramFlags| Mapping {
            range,
            readable: flags.contains(elf::PF_R),
            writable: flags.contains(elf::PF_W),
            executable: flags.contains(elf::PF_X),
            ..Mapping::default()
        };
        let listed = match &self.notes.manifest {
            Some(manifest) => manifest.mappings.clone(),
            None => loads.iter().map(|load| with_flags(contents::span(load), load.p_flags(LE))).collect(),
        };
        let mut mappings: BTreeMap<_, _> = listed.into_iter().map(|mapping| (mapping.range.start, mapping)).collect();
        for file in &self.notes.files {
            // gcore has no segment for a mapping that it leaves out.
            let mapping = mappings.entry(file.range.start).or_insert_with(|| {
                let flags =
                    self.image_at(file.range.start).and_then(|it| it.flags_at(&self.contents, file.range.start));
                with_flags(file.range.clone(), flags.unwrap_or(elf::PF_R))
            });
            (mapping.path, mapping.file_offset) = (Some(file.path.clone()), file.offset);
        }
        for (key, label) in [(libc::AT_SYSINFO_EHDR, "[vdso]"), (libc::AT_RANDOM, "[stack]")] {
            let Some(address) = self.auxv(key).map(Address) else { continue };
            if let Some(mapping) = mappings.values_mut().find(|mapping| mapping.range.contains(&address)) {
                mapping.label = Some(label.into());
            }
        }
        let mut reached = Address::NULL;
        mappings.retain(|_, Mapping { range, .. }| {
            let apart = reached <= range.start && range.start < range.end;
            reached = if apart { range.end } else { reached };
            apart
        });
        mappings.into_values().collect()
    }

    /// The threads at the time of the dump. In a kernel's core the first is the one that took the signal.
    pub fn threads(&self) -> &[Thread] {
        &self.threads
    }

    /// How many bytes the file lacks at its end: none, unless it was cut short.
    pub fn missing_bytes(&self) -> u64 {
        self.missing_bytes
    }

    /// The portable copy that a dump holds of the module that starts at `start`.
    pub fn carried(&self, start: Address) -> Option<MappedFile> {
        self.image_at(start)?.carried.clone()
    }

    /// The parts of `range` that the file itself holds, each with whether it is zero for sure.
    pub(crate) fn known(&self, range: &Range<Address>) -> Vec<(Range<Address>, bool)> {
        self.contents.known(range)
    }

    /// The pages of a module that the core holds, and that its file does not give alike.
    pub(crate) fn changed(&self, range: &Range<Address>) -> Vec<Range<Address>> {
        let found = self.image_at(range.start).and_then(|image| image.resolve(&self.contents, &self.search).ok());
        let is_same = |page: &Range<Address>| {
            let expected = found.and_then(|found| found.constant_from(page.start));
            let expected = expected.map(|bytes| &bytes[..bytes.len().min((page.end - page.start) as usize)]);
            expected.is_some_and(|expected| self.contents.bytes(page.start, expected.len()).as_deref() == Ok(expected))
        };
        let pages = |(Range { start, end }, _): (Range<Address>, bool)| {
            (start.0..end.0)
                .step_by(PAGE as usize)
                .map(move |page| Address(page)..Address(page.saturating_add(PAGE)).min(end))
        };
        self.known(range).into_iter().flat_map(pages).filter(|page| !is_same(page)).collect()
    }

    fn image_at(&self, address: Address) -> Option<&Image> {
        holding(&self.images, address, |image| &image.range)
    }

    /// The bytes from `address` on that a verified file gives, as far as the core lacks them.
    fn constant_bytes(&self, address: Address) -> Option<&[u8]> {
        let mapping = Mapping::holding(&self.mappings, address).filter(|it| it.path.is_some() && !it.writable)?;
        let found = self.image_at(address)?.resolve(&self.contents, &self.search).ok()?;
        let rest = found.constant_from(address)?;
        let end = self.contents.next_known(address).map_or(mapping.range.end, |next| next.min(mapping.range.end));
        Some(&rest[..rest.len().min((end - address) as usize)]).filter(|rest| !rest.is_empty())
    }

    fn label(&self, thread: ThreadId) -> Option<(usize, &notes::ThreadLabel)> {
        self.notes.manifest.as_ref()?.threads.iter().enumerate().find(|(_, label)| label.id == thread.0)
    }
}

impl Memory for Core {
    fn read(&self, mut address: Address, mut into: &mut [u8]) -> Result<(), ReadError> {
        while let Err(gap) = self.contents.read(address, into) {
            into = &mut into[(gap.address - address) as usize..];
            let bytes = self.constant_bytes(gap.address).ok_or(gap)?;
            let length = bytes.len().min(into.len());
            into[..length].copy_from_slice(&bytes[..length]);
            (address, into) = (gap.address + length as u64, &mut into[length..]);
        }
        Ok(())
    }

    fn gather(&self, addresses: &[Address], width: usize, into: &mut [u8]) -> Result<(), ReadError> {
        let (mut parts, mut span) = (into.chunks_exact_mut(width.max(1)), Vec::new());
        // Skipping less than a page costs more than copying it.
        let neighbours = addresses.chunk_by(|a, b| a <= b && *b - *a < PAGE && a.0 / GATHER_SPAN == b.0 / GATHER_SPAN);
        for group in neighbours {
            let first = group[0];
            span.resize((group[group.len() - 1] - first) as usize + width, 0);
            let is_whole = group.len() > 1 && self.read(first, &mut span).is_ok();
            for (&address, part) in group.iter().zip(&mut parts) {
                match is_whole {
                    true => part.copy_from_slice(&span[(address - first) as usize..][..width]),
                    false => self.read(address, part)?,
                }
            }
        }
        Ok(())
    }
}

impl Target for Core {
    fn pid(&self) -> u32 {
        self.notes.pid
    }

    fn is_live(&self) -> bool {
        false
    }

    fn as_core(&self) -> Option<&Core> {
        Some(self)
    }

    fn mappings(&self) -> io::Result<Vec<Mapping>> {
        Ok(self.mappings.clone())
    }

    fn populated(&self, mapping: &Mapping) -> Vec<Range<Address>> {
        self.known(&mapping.range).into_iter().filter_map(|(part, zero)| (!zero).then_some(part)).collect()
    }

    fn open_mapped(&self, mapping: &Mapping) -> io::Result<MappedFile> {
        if mapping.label.as_deref() == Some("[vdso]") {
            return MappedFile::copy_of(self, &mapping.range);
        }
        let image = self.image_at(mapping.range.start).ok_or(io::ErrorKind::NotFound)?;
        Ok(image.resolve(&self.contents, &self.search)?.file.clone())
    }

    fn open_path(&self, path: &Path) -> io::Result<MappedFile> {
        Ok(self.search.candidates(path).next().ok_or(io::ErrorKind::NotFound)?.0)
    }

    fn auxv(&self, key: u64) -> Option<u64> {
        self.notes.auxv.iter().find(|&&(found, _)| found == key).map(|&(_, value)| value)
    }

    fn thread_ids(&self) -> io::Result<Vec<ThreadId>> {
        Ok(self.threads.iter().map(|thread| thread.id).collect())
    }

    fn thread_name(&self, thread: ThreadId) -> Option<String> {
        match self.label(thread) {
            Some((_, label)) => label.name.clone(),
            None => (thread.0 == self.notes.pid).then(|| self.notes.name.clone()),
        }
    }

    fn inner_thread_id(&self, thread: ThreadId) -> u32 {
        self.label(thread).and_then(|(index, _)| self.notes.threads.get(index)).map_or(thread.0, |inner| inner.id.0)
    }
}
