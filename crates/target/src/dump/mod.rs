//! Writing a compact ELF core.
//!
//! The file holds its header, room for the table of segments, the notes, and the pages that are not zero. A table that
//! outgrows its room goes at the end instead.

mod plan;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::thread;

use crossbeam_channel::{Sender, bounded};
use object::elf::{self, SectionHeader64};
use object::{LittleEndian as LE, bytes_of, bytes_of_slice};

use crate::arch::{PAGE, is_zero};
use crate::core::headers::{Header, Segment, core_header, zeroed};
use crate::core::notes::{FileRange, Manifest, Notes, ThreadLabel};
use crate::{Address, MappedFile, Mapping, Target, Thread, ThreadId};
use plan::Run;
use tospace_job::{Interrupted, Job};

/// Small enough to stay in the processor's cache between its read and its write.
const CHUNK: usize = 512 << 10;
/// Keys of the auxiliary vector are below this.
const AUXV_KEYS: u64 = 64;

/// A program or library whose file a dump replaces.
#[derive(Clone, Debug)]
pub struct CarriedModule {
    pub range: Range<Address>,
    /// The parts that the loader made writable, even if only until it had relocated them.
    pub writable: Vec<Range<Address>>,
    /// An ELF file with the module's symbols and read-only data.
    pub image: MappedFile,
}

impl CarriedModule {
    fn is_constant(&self, range: &Range<Address>) -> bool {
        self.writable.iter().all(|writable| writable.end <= range.start || range.end <= writable.start)
    }
}

/// What a dump is made from. The target must not change while it is written.
pub struct Dump<'a> {
    pub target: &'a dyn Target,
    pub threads: &'a [Thread],
    pub modules: &'a [CarriedModule],
    /// Memory to keep even where it is a file's and is not resident: the heap.
    pub needed: &'a [Range<Address>],
}

/// What was written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Written {
    pub bytes: u64,
    /// False if some of the process's own memory could not be read.
    pub complete: bool,
}

/// Why a dump was not written.
#[derive(Debug, thiserror::Error)]
pub enum DumpError {
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Dump<'_> {
    /// Fills `file`, which is empty.
    pub fn write(&self, file: &File, job: &Job) -> Result<Written, DumpError> {
        let mappings = self.target.mappings()?;
        let runs = plan::runs(self, &mappings)?;
        let table_room = runs.len() + 1024;
        let notes_at = (size_of::<Header>() + table_room * size_of::<Segment>()) as u64;
        let notes = self.notes(&mappings).to_bytes();
        file.write_all_at(&notes, notes_at)?;

        let mut note_segment: Segment = zeroed();
        note_segment.p_type.set(LE, elf::PT_NOTE);
        note_segment.p_offset.set(LE, notes_at);
        note_segment.p_filesz.set(LE, notes.len() as u64);
        note_segment.p_align.set(LE, 4);
        let end = (notes_at + notes.len() as u64).next_multiple_of(PAGE);
        let mut layout = Layout { segments: vec![note_segment], end };
        let all_read = self.copy(&runs, &mut layout, file, job)?;
        let bytes = layout.finish(file, table_room)?;
        Ok(Written { bytes, complete: all_read && self.target.as_core().is_none_or(|core| core.missing_bytes() == 0) })
    }

    fn notes(&self, mappings: &[Mapping]) -> Notes {
        let target = self.target;
        let label = |thread: &Thread| ThreadLabel { id: thread.id.0, name: target.thread_name(thread.id) };
        let as_seen_inside = |thread: &Thread| Thread { id: ThreadId(target.inner_thread_id(thread.id)), ..*thread };
        let file =
            |it: &Mapping| Some(FileRange { range: it.range.clone(), offset: it.file_offset, path: it.path.clone()? });
        Notes {
            pid: target.pid(),
            name: target.thread_name(ThreadId(target.pid())).unwrap_or_default(),
            threads: self.threads.iter().map(as_seen_inside).collect(),
            auxv: (1..AUXV_KEYS).filter_map(|key| Some((key, target.auxv(key)?))).collect(),
            files: mappings.iter().filter_map(file).collect(),
            manifest: Some(Manifest::new(mappings, self.threads.iter().map(label).collect())),
            images: self.modules.iter().map(|module| (module.range.start, module.image.clone())).collect(),
        }
    }

    /// Reads on this thread while another writes. Says whether all private, writable memory could be read.
    fn copy(&self, runs: &[Run], layout: &mut Layout, file: &File, job: &Job) -> Result<bool, DumpError> {
        const BUFFERS: usize = 4;
        let (to_writer, filled) = bounded::<(Vec<u8>, usize)>(BUFFERS);
        let (to_reader, emptied) = bounded(BUFFERS);
        (1..BUFFERS).try_for_each(|_| to_reader.send(vec![0; CHUNK])).map_err(io::Error::other)?;
        let mut offset = layout.end;
        let write_all = move || {
            for (buffer, length) in filled {
                file.write_all_at(&buffer[..length], offset)?;
                offset += length as u64;
                // The reader closes the channel when it is done.
                let _ = to_reader.send(buffer);
            }
            io::Result::Ok(())
        };
        // Taking the sender by value closes the channel however the reading ends.
        let mut read_all = |to_writer: Sender<_>| {
            let total = runs.iter().filter(|run| !run.zero).map(|run| run.range.end - run.range.start).sum();
            let (mut done, mut complete) = (0, true);
            let (mut buffer, mut used) = (vec![0; CHUNK], 0);
            for run in runs {
                let Range { mut start, end } = run.range;
                if run.zero {
                    layout.add(run.mapping, start..end, false);
                    continue;
                }
                while start < end {
                    job.advance("dump", done, total)?;
                    let wanted = (CHUNK - used).min((end - start) as usize);
                    let outcome = self.target.read(start, &mut buffer[used..][..wanted]);
                    let read = outcome.map_or_else(|error| (error.address - start) as usize, |()| wanted);
                    used += layout.add_pages(run.mapping, start, &mut buffer[used..][..read]);
                    let skipped = if outcome.is_ok() { 0 } else { PAGE.min(end - start - read as u64) };
                    complete &= outcome.is_ok() || run.mapping.shared || !run.mapping.writable;
                    start += read as u64 + skipped;
                    done += read as u64 + skipped;
                    if CHUNK - used < CHUNK / 4 {
                        // If the writer has ended, its error is the one to give.
                        let Ok(next) = emptied.recv() else { return Ok(false) };
                        let _ = to_writer.send((std::mem::replace(&mut buffer, next), std::mem::take(&mut used)));
                    }
                }
            }
            let _ = to_writer.send((buffer, used));
            Ok(complete)
        };
        thread::scope(|scope| {
            let writer = thread::Builder::new().spawn_scoped(scope, write_all)?;
            let outcome = read_all(to_writer);
            writer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            outcome
        })
    }
}

/// The segments so far, and where the next bytes go.
struct Layout {
    segments: Vec<Segment>,
    end: u64,
}

impl Layout {
    /// Adds the pages in `bytes`, and moves those that are not zero to its front. Gives their length.
    fn add_pages(&mut self, mapping: &Mapping, start: Address, bytes: &mut [u8]) -> usize {
        let mut kept = 0;
        for at in (0..bytes.len()).step_by(PAGE as usize) {
            let page = at..bytes.len().min(at + PAGE as usize);
            // gdb would fill a gap in a file's mapping from the file.
            let stored = mapping.path.is_some() || !is_zero(&bytes[page.clone()]);
            self.add(mapping, start + page.start as u64..start + page.end as u64, stored);
            if stored {
                if kept < at {
                    bytes.copy_within(page.clone(), kept);
                }
                kept += page.len();
            }
        }
        kept
    }

    /// Adds bytes that are `stored` next in the file, or else are zero.
    fn add(&mut self, mapping: &Mapping, range: Range<Address>, stored: bool) {
        let goes_on = self.segments[1..].last().is_some_and(|last| {
            let (size, in_file) = (last.p_memsz.get(LE), last.p_filesz.get(LE));
            let adjacent = Address(last.p_vaddr.get(LE)) + size == range.start && range.start != mapping.range.start;
            adjacent && (!stored || in_file == size)
        });
        if !goes_on {
            let granted = [(mapping.writable, elf::PF_W), (mapping.executable, elf::PF_X)];
            let flags = granted.into_iter().filter(|it| it.0).fold(elf::PF_R, |all, (_, flag)| all | flag);
            let mut segment: Segment = zeroed();
            segment.p_type.set(LE, elf::PT_LOAD);
            segment.p_flags.set(LE, flags);
            segment.p_offset.set(LE, self.end);
            segment.p_vaddr.set(LE, range.start.0);
            segment.p_align.set(LE, 1);
            self.segments.push(segment);
        }
        let (length, last) = (range.end - range.start, self.segments.len() - 1);
        let segment = &mut self.segments[last];
        segment.p_memsz.set(LE, segment.p_memsz.get(LE) + length);
        if stored {
            segment.p_filesz.set(LE, segment.p_filesz.get(LE) + length);
            self.end += length;
        }
    }

    /// Writes the headers, and gives the file's length.
    fn finish(mut self, file: &File, table_room: usize) -> io::Result<u64> {
        let mut append = |bytes: &[u8]| {
            let at = self.end;
            self.end += bytes.len() as u64;
            file.write_all_at(bytes, at).map(|()| at)
        };
        let mut header = core_header();
        let (table, count) = (bytes_of_slice(&self.segments), self.segments.len());
        if count <= table_room {
            file.write_all_at(table, header.e_phoff.get(LE))?;
        } else {
            header.e_phoff.set(LE, append(table)?);
        }
        header.e_phnum.set(LE, count.min(elf::PN_XNUM.into()) as u16);
        if count >= elf::PN_XNUM.into() {
            let mut section: SectionHeader64<LE> = zeroed();
            section.sh_size.set(LE, 1);
            section.sh_info.set(LE, count as u32);
            header.e_shoff.set(LE, append(bytes_of(&section))?);
            header.e_shentsize.set(LE, size_of_val(&section) as u16);
            header.e_shnum.set(LE, 1);
        }
        file.write_all_at(bytes_of(&header), 0)?;
        file.set_len(self.end)?;
        Ok(self.end)
    }
}
