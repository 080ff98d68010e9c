//! glibc's malloc, walked from outside with no symbols and no pause.

mod arena;
mod cached;
mod mapped;
mod walk;

use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;
use rayon::prelude::*;
use tospace_job::{Interrupted, Job};
use tospace_protocol::{SizeClass, Tally};
use tospace_symbols::{Module, Modules};
use tospace_target::{Address, Mapping, Memory, is_glibc};

use self::arena::Arenas;
use self::mapped::Ground;
use self::walk::{HEADER, Heap, Kind, Walker};
use crate::residency::Residency;
use crate::{Span, length, overlap};

pub(crate) const GLIBC: &str = "glibc";
/// A symbol that gives each allocator away.
const ALLOCATORS: [(&str, &str); 7] = [
    ("mi_malloc", "mimalloc"),
    ("mallctl", "jemalloc"),
    ("je_mallctl", "jemalloc"),
    ("_rjem_mallctl", "jemalloc"),
    ("tc_malloc", "tcmalloc"),
    ("__scudo_print_stats", "scudo"),
    ("__asan_init", "AddressSanitizer"),
];
/// The most initialised data that is searched for the main arena.
const MOST_DATA: u64 = 64 << 20;

/// The allocator of a process, and glibc's arenas if it has any.
pub(crate) struct Malloc<'a> {
    memory: &'a dyn Memory,
    pub allocator: String,
    arenas: Option<Arenas>,
    anonymous: RangeSet<Address>,
}

/// What a walk found.
#[derive(Debug, Default)]
pub(crate) struct Usage {
    pub arenas: usize,
    pub sizes: Sizes,
    pub free: u64,
    pub free_resident: u64,
    /// Where the heaps could not be parsed.
    pub unparsed: Vec<Span>,
    pub mapped: Vec<Span>,
    /// Bytes in mapped chunks that malloc counts and that were not found.
    pub mapped_elsewhere: u64,
    pub complete: bool,
}

impl<'a> Malloc<'a> {
    pub fn find(modules: &'a Modules, mappings: &[Mapping]) -> Self {
        let memory: &dyn Memory = &**modules.target();
        let all = modules.all();
        let libc = all.iter().find(|module| is_libc(module)).cloned();
        let arenas = libc.clone().or_else(|| modules.executable()).and_then(|home| {
            let data = mappings.iter().filter(|mapping| mapping.writable && mapping.path.is_some());
            let mut data = data.map(|mapping| overlap(&mapping.range, &home.range())).filter(|it| !it.is_empty());
            data.find_map(|span| Arenas::find(memory, &(span.start..span.end.min(span.start + MOST_DATA))))
        });
        let allocator = match replacement(&all, arenas.is_some()) {
            Some((name, _)) => name,
            None if libc.is_some() || arenas.is_some() => GLIBC.into(),
            None if modules.named("ld-musl").is_some() => "musl".into(),
            None => "unknown".into(),
        };
        let anonymous = mappings.iter().filter(|it| it.writable && it.path.is_none() && !it.range.is_empty());
        Self { memory, allocator, arenas, anonymous: anonymous.map(|it| it.range.clone()).collect() }
    }

    pub fn has_arenas(&self) -> bool {
        self.arenas.is_some()
    }

    /// What each heap has reserved, and whether it belongs to a secondary arena.
    pub fn heaps(&self) -> impl Iterator<Item = (Span, bool)> {
        self.arenas.iter().flat_map(|arenas| &arenas.heaps).map(|heap| (heap.reserved.clone(), heap.secondary))
    }

    /// Walks every heap. Mapped chunks are looked for in `unclaimed`, which is in address order.
    pub fn usage(&self, unclaimed: &[Span], residency: Option<&Residency>, job: &Job) -> Result<Usage, Interrupted> {
        let Some(arenas) = &self.arenas else { return Ok(Usage { complete: true, ..Usage::default() }) };
        let resident = |span: &Span| residency.map_or(length(span), |residency| residency.of(span));
        let walk = |heap: &Heap| {
            let (mut usage, mut caches) = (Usage::default(), Vec::new());
            Walker::new(self.memory, heap).run(job, |span, kind| match kind {
                Kind::Used => {
                    usage.sizes.add(span.end - span.start, 1);
                    if cached::cache_layout(span.end - span.start).is_some() {
                        caches.push(span);
                    }
                }
                Kind::Free => {
                    usage.free += length(&span);
                    usage.free_resident += resident(&span);
                }
                Kind::Unparsed => usage.unparsed.push(span),
            })?;
            Ok((usage, caches))
        };
        let parts: Vec<_> = arenas.heaps.par_iter().map(walk).collect::<Result<_, Interrupted>>()?;

        let mut usage = Usage { arenas: arenas.count, complete: arenas.complete, ..Usage::default() };
        let mut caches = Vec::new();
        for (part, candidates) in parts {
            usage.sizes.0.iter_mut().zip(part.sizes.0).for_each(|(sum, part)| *sum += part);
            usage.free += part.free;
            usage.free_resident += part.free_resident;
            usage.unparsed.extend(part.unparsed);
            caches.extend(candidates);
        }
        for chunk in cached::chunks(self.memory, arenas, &caches) {
            if usage.sizes.remove(length(&chunk)) {
                usage.free += length(&chunk);
                usage.free_resident += resident(&chunk);
            }
        }
        usage.mapped = self.mapped_chunks(arenas, unclaimed, residency);
        usage.mapped.iter().for_each(|chunk| usage.sizes.add(length(chunk), 1));
        let found = usage.mapped.iter().map(length).sum();
        usage.mapped_elsewhere = arenas.mapped_bytes.unwrap_or(0).saturating_sub(found);
        Ok(usage)
    }

    fn mapped_chunks(&self, arenas: &Arenas, unclaimed: &[Span], residency: Option<&Residency>) -> Vec<Span> {
        let grounds = unclaimed.iter().flat_map(|span| {
            self.anonymous.overlapping(span).map(|run| Ground { starts: overlap(run, span), limit: run.end })
        });
        mapped::chunks(self.memory, &grounds.collect::<Vec<_>>(), residency, arenas.mapped_bytes)
    }
}

pub(crate) fn is_libc(module: &Module) -> bool {
    is_glibc(module.name())
}

/// The name and the module of an allocator that has taken the place of the C library's.
pub(crate) fn replacement(modules: &[Arc<Module>], glibc_is_used: bool) -> Option<(String, Arc<Module>)> {
    let mut providers = modules.iter().filter(|module| !is_libc(module) && module.exported("malloc").is_some());
    providers.find_map(|module| {
        let known = ALLOCATORS.iter().find(|(symbol, _)| module.exported(symbol).is_some());
        // Old loaders have a malloc of their own, and wrappers pass their calls on.
        let unknown = (!glibc_is_used && !module.name().starts_with("ld-")).then(|| module.name());
        Some((known.map(|(_, name)| *name).or(unknown)?.to_owned(), module.clone()))
    })
}

/// For each address, the malloc block in use around it: from the pointer that malloc returned to the end of what the
/// program may use. It costs one walk of the heaps that hold any of them. Only glibc's blocks are found.
pub fn malloc_blocks_around(
    modules: &Modules,
    addresses: &[Address],
    job: &Job,
) -> Result<Vec<Option<Range<Address>>>, Interrupted> {
    let malloc = Malloc::find(modules, &modules.target().mappings().unwrap_or_default());
    let Some(arenas) = &malloc.arenas else { return Ok(vec![None; addresses.len()]) };
    let mut sorted = addresses.to_vec();
    sorted.sort_unstable();
    let holds_any =
        |span: &Span| sorted.get(sorted.partition_point(|&it| it < span.start)).is_some_and(|&it| it < span.end);

    // A block may use the first word of the next header.
    let block = |chunk: &Span| chunk.start + HEADER..chunk.end + 8;
    let (mut blocks, mut caches) = (rangemap::RangeMap::new(), Vec::new());
    let mut elsewhere = malloc.anonymous.clone();
    let in_heaps = arenas.heaps.iter().any(|heap| holds_any(&heap.reserved));
    for heap in arenas.heaps.iter().filter(|heap| !heap.reserved.is_empty()) {
        elsewhere.remove(heap.reserved.clone());
        // A chunk may wait in the cache of a thread that belongs to another arena.
        if in_heaps {
            Walker::new(malloc.memory, heap).run(job, |chunk, kind| {
                if kind == Kind::Used && holds_any(&block(&chunk)) {
                    blocks.insert(block(&chunk), chunk.start);
                }
                if kind == Kind::Used && cached::cache_layout(length(&chunk)).is_some() {
                    caches.push(chunk);
                }
            })?;
        }
    }
    if !blocks.is_empty() {
        cached::chunks(malloc.memory, arenas, &caches).iter().for_each(|chunk| blocks.remove(block(chunk)));
    }
    let runs: Vec<_> = elsewhere.into_iter().filter(holds_any).collect();
    let residency = modules.target().proc_dir().filter(|_| !runs.is_empty()).and_then(|it| Residency::read(&it).ok());
    for chunk in malloc.mapped_chunks(arenas, &runs, residency.as_ref()) {
        blocks.insert(chunk.start + HEADER..chunk.end, chunk.start);
    }
    Ok(addresses.iter().map(|address| Some(blocks.get_key_value(address)?.0.clone())).collect())
}

/// A histogram with a class for each chunk size below 1 KiB, and eight for each doubling above.
#[derive(Debug)]
pub(crate) struct Sizes(Vec<Tally>);

impl Default for Sizes {
    fn default() -> Self {
        Self(vec![Tally::default(); Self::class(u64::MAX) + 1])
    }
}

impl Sizes {
    const EXACT: usize = 64;

    #[inline]
    fn class(size: u64) -> usize {
        if size < 1024 {
            return size as usize / 16;
        }
        let power = size.ilog2() as usize;
        Self::EXACT + (power - 10) * 8 + (size >> (power - 3)) as usize % 8
    }

    fn least(class: usize) -> u64 {
        match class.checked_sub(Self::EXACT) {
            None => class as u64 * 16,
            Some(step) => (8 + step as u64 % 8) << (step / 8 + 7),
        }
    }

    #[inline]
    fn add(&mut self, size: u64, count: i64) {
        self.0[Self::class(size)] += Tally { bytes: size as i64 * count, count };
    }

    /// False if the walk saw no such chunk, as can happen in a running process.
    fn remove(&mut self, size: u64) -> bool {
        let present = self.0[Self::class(size)].bytes >= size as i64;
        self.add(size, -i64::from(present));
        present
    }

    pub fn classes(&self) -> Vec<SizeClass> {
        let used = self.0.iter().enumerate().filter(|(_, tally)| tally.count > 0);
        let class = |(index, &Tally { bytes, count })| SizeClass {
            min: Self::least(index),
            max: Self::least(index + 1).saturating_sub(16),
            bytes,
            count,
        };
        used.map(class).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_lies_within_its_class() {
        for size in (32..70_000).step_by(16).chain([1 << 30, (1 << 40) - 16]) {
            let mut sizes = Sizes::default();
            sizes.add(size, 1);
            let class = sizes.classes()[0];
            assert!((class.min..=class.max).contains(&size), "{size} in {class:?}");
            assert!(class.max - class.min <= size / 8);
        }
    }
}
