//! Copied pages, packed densely however sparse they are in the process.

use std::io::IoSliceMut;
use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use nix::sys::uio::RemoteIoVec;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use tospace_job::{Interrupted, Job};

use crate::own_memory::Pages;
use crate::{Address, PAGE, Process};

const BLOCK_PAGES: u32 = 4096;
const BLOCK_BYTES: usize = BLOCK_PAGES as usize * PAGE as usize;
const TABLE_PAGES: u64 = 512;
const ABSENT: u32 = u32::MAX;
/// One system call reads this much, in at most `UIO_MAXIOV` pieces.
const BATCH_BYTES: usize = 2 << 20;
/// Less than this is not worth waking another thread for.
const PARALLEL_BYTES: usize = 4 << 20;

/// Consecutive pages of the process that are consecutive in one block too.
#[derive(Clone, Copy)]
struct Piece {
    start: Address,
    slot: u32,
    pages: u32,
}

impl Piece {
    fn bytes(&self) -> usize {
        self.pages as usize * PAGE as usize
    }
}

/// Threads write to disjoint parts of it at once, through `start`.
struct Block {
    start: AtomicPtr<u8>,
    _pages: Pages,
}

#[derive(Default)]
pub(super) struct Store {
    blocks: Vec<Block>,
    slots_used: u32,
    /// Each page's slot, by the number of its table and its place there.
    tables: FxHashMap<u64, Box<[u32; TABLE_PAGES as usize]>>,
}

impl Store {
    /// Makes room for so many more bytes, and faults it in, so that a pause need not.
    pub fn prepare(&mut self, bytes: u64) -> Result<(), Interrupted> {
        let end = u64::from(self.slots_used) + bytes.div_ceil(PAGE);
        self.grow(end)?;
        // SAFETY: each slot is in a block, and holds no page yet.
        let touch = |slot| unsafe { self.pointer(slot).write_volatile(0) };
        (self.slots_used..end as u32).into_par_iter().with_min_len(TABLE_PAGES as usize).for_each(touch);
        Ok(())
    }

    fn grow(&mut self, slots: u64) -> Result<(), Interrupted> {
        if slots >= ABSENT.into() {
            return Err(Interrupted::OutOfMemory);
        }
        while (self.blocks.len() as u64 * u64::from(BLOCK_PAGES)) < slots {
            let mut pages = Pages::<u8>::zeroed(BLOCK_BYTES)?;
            self.blocks.push(Block { start: pages.as_mut_ptr().into(), _pages: pages });
        }
        Ok(())
    }

    fn pointer(&self, slot: u32) -> *mut u8 {
        self.blocks[(slot / BLOCK_PAGES) as usize]
            .start
            .load(Relaxed)
            .wrapping_add((slot % BLOCK_PAGES) as usize * PAGE as usize)
    }

    /// Gives each page a slot, unless it has one.
    fn place(&mut self, ranges: &[Range<Address>]) -> Result<Vec<Piece>, Interrupted> {
        let mut pieces = Vec::<Piece>::new();
        for range in ranges {
            let (mut page, end) = (range.start.0 / PAGE, range.end.0 / PAGE);
            while page < end {
                let table =
                    self.tables.entry(page / TABLE_PAGES).or_insert_with(|| Box::new([ABSENT; TABLE_PAGES as usize]));
                for slot in table[(page % TABLE_PAGES) as usize..].iter_mut().take((end - page) as usize) {
                    if *slot == ABSENT {
                        *slot = self.slots_used;
                        self.slots_used = self.slots_used.saturating_add(1);
                    }
                    let start = Address(page * PAGE);
                    // A piece ends where a batch might, and so at the end of a block.
                    let follows = |last: &&mut Piece| {
                        (last.start + last.bytes() as u64, last.slot + last.pages) == (start, *slot)
                            && !(*slot as usize).is_multiple_of(BATCH_BYTES / PAGE as usize)
                    };
                    match pieces.last_mut().filter(follows) {
                        Some(last) => last.pages += 1,
                        None => pieces.push(Piece { start, slot: *slot, pages: 1 }),
                    }
                    page += 1;
                }
            }
        }
        self.grow(self.slots_used.into()).map(|()| pieces)
    }

    /// Copies whole pages, in ranges that are in order and disjoint. Gives those that could not be read.
    pub fn copy(
        &mut self,
        process: &Process,
        ranges: &[Range<Address>],
        job: &Job,
    ) -> Result<Vec<Range<Address>>, Interrupted> {
        assert!(ranges.is_sorted_by(|one, next| one.end <= next.start), "a page would be written by two threads");
        let pieces = self.place(ranges)?;
        let (mut batches, mut rest) = (Vec::new(), &pieces[..]);
        while !rest.is_empty() {
            let mut bytes = 0;
            let fits = |piece: &&Piece| {
                bytes += piece.bytes();
                bytes <= BATCH_BYTES
            };
            let (batch, later) = rest.split_at(rest.iter().take_while(fits).count());
            batches.push(batch);
            rest = later;
        }
        let read = |batch: &&[Piece]| job.check().map(|()| self.read_batch(process, batch));
        let failed: Result<Vec<_>, _> = if batches.len() * BATCH_BYTES <= PARALLEL_BYTES {
            batches.iter().map(read).collect()
        } else {
            batches.par_iter().map(read).collect()
        };
        failed.map(|failed| failed.concat())
    }

    fn read_batch(&self, process: &Process, batch: &[Piece]) -> Vec<Range<Address>> {
        let read = |pieces: &[Piece]| {
            let spans =
                Vec::from_iter(pieces.iter().map(|it| RemoteIoVec { base: it.start.0 as usize, len: it.bytes() }));
            // SAFETY: a piece lies in one block, no two pieces of a copy share a slot, and `copy` excludes readers.
            let slots = |it: &Piece| unsafe { slice::from_raw_parts_mut(self.pointer(it.slot), it.bytes()) };
            let mut slots = Vec::from_iter(pieces.iter().map(slots).map(IoSliceMut::new));
            process.read_vectored(&spans, &mut slots) == Ok(pieces.iter().map(Piece::bytes).sum())
        };
        if read(batch) {
            return Vec::new();
        }
        let pages = |it: &Piece| {
            let Piece { start, slot, pages } = *it;
            (0..pages).map(move |page| Piece { start: start + u64::from(page) * PAGE, slot: slot + page, pages: 1 })
        };
        batch.iter().flat_map(pages).filter(|&page| !read(&[page])).map(|page| page.start..page.start + PAGE).collect()
    }

    /// # Panics
    /// If one of the pages was never copied.
    pub fn read(&self, mut address: Address, mut into: &mut [u8]) {
        while !into.is_empty() {
            let (page, offset) = (address.0 / PAGE, (address.0 % PAGE) as usize);
            let slots = &self.tables[&(page / TABLE_PAGES)][(page % TABLE_PAGES) as usize..];
            let (first, wanted) = (slots[0], (offset + into.len()).div_ceil(PAGE as usize));
            let block_end = (first / BLOCK_PAGES + 1) * BLOCK_PAGES;
            let pages =
                slots.iter().zip(first..block_end).take(wanted).take_while(|(slot, next)| *slot == next).count();
            let (now, later) = into.split_at_mut(into.len().min(pages * PAGE as usize - offset));
            // SAFETY: these slots are consecutive in one block, and only `copy`, which excludes readers, writes to them.
            now.copy_from_slice(unsafe { slice::from_raw_parts(self.pointer(first).add(offset), now.len()) });
            address += now.len() as u64;
            into = later;
        }
    }
}
