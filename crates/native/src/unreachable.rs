//! The malloc blocks that nothing points to, by a conservative mark from all other memory.

use std::collections::BTreeMap;

use rangemap::RangeSet;
use tospace_job::{Interrupted, Job};
use tospace_protocol::{Tally, Unreachable};
use tospace_symbols::Modules;
use tospace_target::{Address, Mapping, PageCache, Registers, Target, Thread, holding, words_in};

use crate::census::RECORDER_FILE;
use crate::census::stacks::Stacks;
use crate::facts::Label;
use crate::malloc::{Blocks, Keep, Malloc, Sizes};
use crate::{PAGE, Span, length, overlap};

/// The most bytes in one read.
const WINDOW: u64 = 1 << 20;

/// `threads` are all of the target's, and are stopped. Gives `None` under an allocator that cannot be walked. What
/// makes the answer incomplete is added to `notes`.
pub fn unreachable_blocks(
    modules: &Modules,
    threads: &[Thread],
    notes: &mut Vec<String>,
    job: &Job,
) -> Result<Option<Unreachable>, Interrupted> {
    let target = &**modules.target();
    let mappings = target.mappings().unwrap_or_default();
    let malloc = Malloc::find(modules, &mappings);
    if malloc.refusal.is_some() {
        return Ok(None);
    }
    let blocks = malloc.blocks(modules, &mappings, Keep::All, job)?;
    let mut marker = Marker {
        target,
        blocks: &blocks,
        marked: vec![false; blocks.count()],
        pending: Vec::new(),
        pages: PageCache::keeping(64 << 20, target),
        unread: 0,
        job,
    };
    for block in blocks.internal.iter().filter_map(|&address| blocks.at(address)) {
        marker.marked[block.number] = true;
    }
    for Thread { registers, .. } in threads {
        registers.general.into_iter().chain([registers.thread_pointer.0]).for_each(|word| marker.mark(word));
    }
    let roots = roots(&mappings, &blocks, &Stacks::find(modules, &mappings, &malloc).labels, threads);
    for mapping in &mappings {
        for part in roots.overlapping(&mapping.range) {
            marker.scan_large(Mapping { range: overlap(part, &mapping.range), ..mapping.clone() })?;
            marker.drain()?;
        }
    }

    let (mut sizes, mut examples) = (Sizes::default(), BTreeMap::new());
    for block in blocks.in_use().filter(|block| !marker.marked[block.number]) {
        sizes.add(block.size, 1);
        examples.entry(Sizes::class(block.size)).or_insert(block.range.start);
    }
    let mut reasons = blocks.reasons.clone();
    if marker.unread > 0 {
        reasons.push(format!("{} bytes that may hold pointers to them cannot be read", marker.unread));
    }
    notes.extend(reasons.iter().map(|reason| format!("the unreachable blocks are uncertain: {reason}")));
    let (Tally { bytes, count }, examples) = (sizes.total(), examples.into_values().collect());
    Ok(Some(Unreachable { complete: reasons.is_empty(), bytes, count, sizes: sizes.classes(), examples }))
}

/// All memory that the program could have stored a pointer in, but for malloc's own.
fn roots(mappings: &[Mapping], blocks: &Blocks, stacks: &[Label], threads: &[Thread]) -> RangeSet<Address> {
    let may_hold_pointers = |it: &&Mapping| match &it.path {
        Some(path) => it.writable && !path.to_string_lossy().contains(RECORDER_FILE),
        // The kernel's own pages are `[vdso]`, `[vvar]` and the like.
        None => !it.label.as_deref().is_some_and(|label| label.starts_with("[v")),
    };
    let readable = mappings.iter().filter(|it| it.readable && !it.range.is_empty());
    let mut roots: RangeSet<_> = readable.filter(may_hold_pointers).map(|it| it.range.clone()).collect();
    // What lies below a stack pointer is left over from calls that have returned.
    let dead = threads.iter().filter_map(|thread| {
        let stack = holding(stacks, thread.registers.sp(), |stack| &stack.range)?;
        Some(stack.range.start..thread.registers.sp() - Registers::RED_ZONE)
    });
    dead.chain(blocks.owned.iter().cloned()).filter(|span| !span.is_empty()).for_each(|span| roots.remove(span));
    roots
}

struct Marker<'a> {
    target: &'a dyn Target,
    blocks: &'a Blocks,
    /// By block number.
    marked: Vec<bool>,
    /// Marked, and not yet scanned.
    pending: Vec<Span>,
    pages: PageCache<'a>,
    unread: u64,
    job: &'a Job,
}

impl Marker<'_> {
    /// A pointer to any byte of a block keeps it.
    #[inline]
    fn mark(&mut self, word: u64) {
        if let Some(block) = self.blocks.at(Address(word)).filter(|block| !block.is_free)
            && !std::mem::replace(&mut self.marked[block.number], true)
        {
            self.pending.push(block.range);
        }
    }

    fn drain(&mut self) -> Result<(), Interrupted> {
        while let Some(block) = self.pending.pop() {
            self.job.check()?;
            if length(&block) > PAGE {
                self.scan_large(Mapping { range: block, ..Mapping::default() })?;
                continue;
            }
            for offset in (0..length(&block) / 8).map(|index| index * 8) {
                match self.pages.word(block.start + offset) {
                    Ok(word) => self.mark(word),
                    Err(_) => self.unread += 8,
                }
            }
        }
        Ok(())
    }

    /// Skips the pages that were never touched, since reading them would cost the target page tables.
    fn scan_large(&mut self, mut mapping: Mapping) -> Result<(), Interrupted> {
        let span = Address(mapping.range.start.0.next_multiple_of(8))..mapping.range.end;
        mapping.range = Address(span.start.0 & !(PAGE - 1))..Address(span.end.0.next_multiple_of(PAGE));
        let is_small = length(&span) <= 16 * PAGE && !mapping.shared;
        let parts = if is_small { vec![span.clone()] } else { self.target.populated(&mapping) };
        let mut skipped: RangeSet<_> = Some(span.clone()).filter(|span| !span.is_empty()).into_iter().collect();
        for part in parts.iter().map(|part| overlap(part, &span)).filter(|part| !part.is_empty()) {
            for start in (part.start.0..part.end.0).step_by(WINDOW as usize).map(Address) {
                self.job.check()?;
                let wanted = (part.end - start).min(WINDOW);
                let bytes = self.target.bytes_up_to(start, wanted as usize);
                // In a process, what cannot be read is a device, or lies past the end of a file.
                self.unread += if self.target.is_live() { 0 } else { wanted - bytes.len() as u64 };
                words_in(&bytes).for_each(|word| self.mark(word));
            }
            skipped.remove(part);
        }
        // A core may lack a part, rather than know it to be zero.
        let is_lacking = |part: &&Span| !self.target.is_live() && self.target.u8(part.start).is_err();
        self.unread += skipped.iter().filter(is_lacking).map(length).sum::<u64>();
        Ok(())
    }
}
