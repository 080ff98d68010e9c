//! What a walk reads from, and what it gathers.

use rangemap::RangeSet;
use tospace_job::Job;
use tospace_target::{Address, Mapping, Target};

use super::sizes::Sizes;
use crate::facts::{Label, category};
use crate::residency::Residency;
use crate::{Span, length, mapped_parts};

/// Which blocks a walk remembers one by one. It counts all of them.
pub(crate) enum Keep {
    None,
    All,
    /// The addresses are sorted.
    Near(Vec<Address>),
}

pub(crate) struct Context<'a> {
    pub memory: &'a dyn Target,
    pub mappings: &'a [Mapping],
    /// Memory with no file, accessible or not.
    pub anonymous: RangeSet<Address>,
    pub writable: RangeSet<Address>,
    /// Where to search for what no list leads to, in address order.
    pub unclaimed: Vec<Span>,
    pub residency: Option<&'a Residency>,
    keep: Keep,
    pub job: &'a Job,
}

impl<'a> Context<'a> {
    pub fn new(
        memory: &'a dyn Target,
        mappings: &'a [Mapping],
        unclaimed: Vec<Span>,
        residency: Option<&'a Residency>,
        keep: Keep,
        job: &'a Job,
    ) -> Self {
        let all = || mappings.iter().filter(|it| (it.path.is_none() || is_hugetlb(it)) && !it.range.is_empty());
        let anonymous = all().map(|it| it.range.clone()).collect();
        let writable = all().filter(|it| it.writable).map(|it| it.range.clone()).collect();
        Self { memory, mappings, anonymous, writable, unclaimed, residency, keep, job }
    }

    /// Whether a span that was read from the target lies wholly in anonymous memory.
    pub fn holds(&self, span: &Span) -> bool {
        !span.is_empty() && self.anonymous.get(&span.start).is_some_and(|run| span.end <= run.end)
    }

    /// In a core, every byte counts as resident.
    fn resident(&self, span: &Span) -> u64 {
        self.residency.map_or(length(span), |residency| residency.of(span))
    }

    fn accessible(&self, span: &Span) -> u64 {
        mapped_parts(self.mappings, span).filter(|part| part.1).map(|part| length(&part.0)).sum()
    }

    #[inline]
    fn keeps(&self, span: &Span) -> bool {
        match &self.keep {
            Keep::None => false,
            Keep::All => true,
            // A block of glibc's reaches one word past its chunk.
            Keep::Near(all) => all.get(all.partition_point(|&it| it < span.start)).is_some_and(|&it| it < span.end + 8),
        }
    }

    /// False if it is enough to know how many of the blocks in a span are free, which saves reading a free list.
    pub fn needs_positions(&self, span: &Span) -> bool {
        self.keeps(span) || self.resident(span) < length(span)
    }
}

/// The kernel shows anonymous huge pages as a file.
pub(super) fn is_hugetlb(mapping: &Mapping) -> bool {
    mapping.path.as_deref().is_some_and(|path| path.as_os_str() == "/anon_hugepage")
}

/// Where the program's bytes lie in the space that an allocator sets aside for a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Framing {
    /// From the start of that space to the program's first byte.
    pub offset: u8,
    /// How much less than the block's size the program may use.
    pub overhead: u8,
}

impl Framing {
    pub const NONE: Self = Self { offset: 0, overhead: 0 };
}

/// Consecutive blocks of one size and state.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub start: Address,
    pub size: u64,
    pub count: u64,
    pub framing: Framing,
    pub is_free: bool,
}

/// Why a part of a heap is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// It is not malloc's: the program moved the break itself.
    Foreign,
    Unreadable,
    Inconsistent,
}

/// The outcome of a walk.
pub(crate) struct Inventory<'a> {
    context: &'a Context<'a>,
    pub(super) framing: Framing,
    pub(super) runs: Vec<Run>,
    /// The program's first byte in each kept block that is in a run of used ones, and yet is free.
    pub(super) cached: Vec<Address>,
    /// Static data that points to free blocks, in a library whose other data may hold the program's pointers.
    pub(super) static_state: Vec<Span>,
    /// An address in each block that an allocator took for a cache of its own, and that keeps stale pointers.
    pub(super) internal: Vec<Address>,
    /// Heaps are `malloc in use` as a whole.
    pub regions: Vec<Label>,
    pub sizes: Sizes,
    /// Accessible bytes of the heaps that are in no block in use, and have not been given back.
    pub free: u64,
    /// Accessible bytes that have been given back.
    pub released: u64,
    pub free_resident: u64,
    pub flaws: Vec<(Span, Flaw)>,
    /// What else is missing, and why.
    pub omissions: Vec<String>,
    pub arenas: Option<u64>,
    /// Bytes in blocks that have a mapping of their own.
    pub mapped: Option<u64>,
    /// The part of those that the allocator counts, and that lies in regions with another name.
    pub mapped_elsewhere: u64,
}

impl<'a> Inventory<'a> {
    pub(super) fn new(context: &'a Context<'a>) -> Self {
        Self {
            context,
            framing: Framing::NONE,
            runs: Vec::new(),
            cached: Vec::new(),
            static_state: Vec::new(),
            internal: Vec::new(),
            regions: Vec::new(),
            sizes: Sizes::default(),
            free: 0,
            released: 0,
            free_resident: 0,
            flaws: Vec::new(),
            omissions: Vec::new(),
            arenas: None,
            mapped: None,
            mapped_elsewhere: 0,
        }
    }

    /// Adds the blocks and flaws that another worker found.
    pub(super) fn merge(&mut self, part: Inventory) {
        self.runs.extend(part.runs);
        self.sizes.merge(part.sizes);
        self.free += part.free;
        self.free_resident += part.free_resident;
        self.flaws.extend(part.flaws);
    }

    /// Names a part of a heap, and joins it to the last if that ends here.
    pub(super) fn heap(&mut self, span: Span, name: &str) {
        match self.regions.last_mut() {
            Some(last) if last.range.end == span.start && last.name.as_deref() == Some(name) => {
                last.range.end = span.end;
            }
            _ => self.regions.push(Label::new(span, category::MALLOC_IN_USE, name)),
        }
    }

    pub(super) fn metadata(&mut self, span: Span, name: &str) {
        self.regions.push(Label::new(span, category::MALLOC_METADATA, name));
    }

    #[inline]
    pub(super) fn used(&mut self, start: Address, size: u64, count: u64) {
        self.sizes.add(size, count as i64);
        self.keep(start, size, count, false);
    }

    #[inline]
    pub(super) fn free(&mut self, start: Address, size: u64, count: u64) {
        self.free += size * count;
        self.free_resident += self.context.resident(&(start..start + size * count));
        self.keep(start, size, count, true);
    }

    /// Consecutive blocks of one size, each used or free.
    pub(super) fn slab(&mut self, start: Address, size: u64, count: u64, is_free: impl Fn(u64) -> bool) {
        let mut first = 0;
        while first < count {
            let state = is_free(first);
            let end = (first + 1..count).find(|&index| is_free(index) != state).unwrap_or(count);
            (if state { Self::free } else { Self::used })(self, start + first * size, size, end - first);
            first = end;
        }
    }

    /// A block that was reported as used waits in a cache.
    pub(super) fn cached(&mut self, start: Address, size: u64) {
        let span = start..start + size;
        if self.sizes.remove(size) {
            self.free += size;
            self.free_resident += self.context.resident(&span);
        }
        if self.context.keeps(&span) {
            self.cached.push(start + u64::from(self.framing.offset));
        }
    }

    /// Some resident blocks that were reported as used are free, and it is not known which.
    pub(super) fn free_somewhere(&mut self, size: u64, count: u64) {
        self.sizes.add(size, -(count as i64));
        self.free += size * count;
        self.free_resident += size * count;
    }

    /// Bytes of a heap that are not divided into blocks: padding, or the part of a slab that was never used.
    pub(super) fn slack(&mut self, span: Span) {
        if !span.is_empty() {
            self.free += length(&span);
            self.free_resident += self.context.resident(&span);
        }
    }

    /// Free pages, which may have been made inaccessible. If `released`, the kernel was told to drop them.
    pub(super) fn free_pages(&mut self, span: Span, released: bool) {
        let accessible = self.context.accessible(&span);
        *(if released { &mut self.released } else { &mut self.free }) += accessible;
        self.free_resident +=
            self.context.residency.map_or(if released { 0 } else { accessible }, |residency| residency.of(&span));
        self.keep(span.start, length(&span), 1, true);
    }

    #[inline]
    fn keep(&mut self, start: Address, size: u64, count: u64, is_free: bool) {
        if size == 0 || count == 0 || !self.context.keeps(&(start..start + size * count)) {
            return;
        }
        let framing = self.framing;
        match self.runs.last_mut() {
            Some(last)
                if (last.size, last.is_free, last.framing) == (size, is_free, framing)
                    && last.start + last.size * last.count == start =>
            {
                last.count += count;
            }
            _ => self.runs.push(Run { start, size, count, framing, is_free }),
        }
    }

    /// Why the figures are not those of the whole heap. Empty if they are.
    pub fn reasons(&self) -> Vec<String> {
        let causes = match self.context.memory.is_live() {
            true => ["were unmapped while they were read", "changed while they were read, or are damaged"],
            false => ["are not in the core", "are damaged, or were being changed when the core was written"],
        };
        let flaws = [Flaw::Unreadable, Flaw::Inconsistent].into_iter().zip(causes).filter_map(|(kind, cause)| {
            let spans = || self.flaws.iter().filter(move |flaw| flaw.1 == kind).map(|flaw| &flaw.0);
            let (first, bytes) = (spans().map(|span| span.start).min()?, spans().map(length).sum::<u64>());
            Some(format!("{bytes} bytes of malloc's heaps, the first at {first}, {cause}"))
        });
        flaws.chain(self.omissions.iter().cloned()).collect()
    }
}
