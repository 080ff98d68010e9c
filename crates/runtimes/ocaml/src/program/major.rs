//! The parts of the major heap: chunks in OCaml 4, and pools and large blocks in OCaml 5.

use std::ops::Range;

use tospace_heap::HeapError;
use tospace_target::Address;

use super::Program;
use super::domain::Domain;
use crate::layout::block::{Header, WORD};
use crate::layout::lists::follow;
use crate::layout::release::{Series, v4, v5};

/// From `caml/sizeclasses.h`: the words of a cell in each class of pool.
const CELL_WORDS: [u64; 32] = [
    1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 17, 19, 22, 25, 28, 32, 33, 37, 42, 47, 53, 59, 65, 73, 81, 89, 99, 108,
    118, 128,
];
const POOL_BYTES: u64 = 4096 * WORD;
const POOL_HEADER: u64 = 4 * WORD;
const LARGE_HEADER: u64 = 2 * WORD;
/// In `pool_freelist`: the pools that are free, and the lists of what ended domains left behind.
const FREE_POOLS: u64 = 40;
const ORPHANS: u64 = 112;
/// In a domain's part of the heap: the words of its pools, their peak, and the words of the blocks in them.
const STATISTICS: u64 = 1056;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Static,
    Minor,
    Chunk,
    /// Each block has a cell of this many bytes, which it may not fill.
    Pool(u64),
    FreePool,
    Large,
}

/// Memory that holds blocks in one way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Part {
    pub kind: Kind,
    pub range: Range<Address>,
    pub cells: Range<Address>,
}

impl Part {
    pub fn filled(kind: Kind, range: Range<Address>) -> Self {
        Self { kind, cells: range.clone(), range }
    }
}

/// OCaml 4's chunks, in the order of the runtime's list.
pub fn chunks(program: &Program) -> Result<Vec<Range<Address>>, HeapError> {
    // A chunk's size and link lie in a head just before it.
    let size_at = if program.series == Series::V4_13 { 32 } else { 40 };
    let mut chunks = Vec::new();
    follow(Address(program.read("caml_heap_start")?), |chunk| {
        let head = program.memory().words(chunk - size_at, 2)?;
        chunks.push(chunk..chunk + head[0]);
        Ok(Address(head[1]))
    })?;
    Ok(chunks)
}

/// How much of the chunks or pools holds blocks. The runtime counts that only for all of them together.
pub fn share_in_use(program: &Program, domains: &[Domain]) -> Result<f64, HeapError> {
    let (mut used, mut all) = (0.0, 0.0);
    for domain in domains.iter().filter(|domain| domain.running) {
        if program.series.is_multicore() {
            let statistics = program.memory().words(domain.pointer(v5::SHARED_HEAP) + STATISTICS, 3)?;
            (used, all) = (used + statistics[2] as f64, all + statistics[0] as f64);
        } else {
            all = domain.word(v4::HEAP_WORDS) as f64;
            used = all - program.read("caml_fl_cur_wsz")? as f64;
        }
    }
    Ok((used / all.max(1.0)).clamp(0.0, 1.0))
}

/// Every part, in no order. In OCaml 5 it costs a read for each pool and large block.
pub fn parts(program: &Program, domains: &[Domain]) -> Result<Vec<Part>, HeapError> {
    if !program.series.is_multicore() {
        return Ok(chunks(program)?.into_iter().map(|chunk| Part::filled(Kind::Chunk, chunk)).collect());
    }
    let (memory, global) = (program.memory(), program.at("pool_freelist")?);
    // Each table is some sets of lists of pools, a list for each class, and then lists of large blocks.
    let heaps = domains.iter().map(|domain| domain.pointer(v5::SHARED_HEAP)).filter(|heap| !heap.is_null());
    let mut parts = Vec::new();
    for (table, sets, larges) in heaps.map(|heap| (heap, 4, 2)).chain([(global + ORPHANS, 2, 1)]) {
        let lists = memory.words(table, sets * CELL_WORDS.len() + larges)?;
        let (pools, larges) = lists.split_at(sets * CELL_WORDS.len());
        for (&first, words) in pools.iter().zip(CELL_WORDS.iter().cycle()) {
            let (cell, pools) = (words * WORD, follow(Address(first), |pool| memory.pointer(pool))?);
            parts.extend(pools.into_iter().map(|pool| {
                let (end, count) = (pool + POOL_BYTES, (POOL_BYTES - POOL_HEADER) / cell);
                Part { kind: Kind::Pool(cell), range: pool..end, cells: end - count * cell..end }
            }));
        }
        for &first in larges {
            follow(Address(first), |large| {
                let (head, start) = (memory.words(large, 3)?, large + LARGE_HEADER);
                parts.push(Part::filled(Kind::Large, start..start + Header(head[2]).bytes()));
                Ok(Address(head[1]))
            })?;
        }
    }
    // A compaction unmaps these one by one, before it empties their list.
    let free = follow(memory.pointer(global + FREE_POOLS)?, |pool| memory.pointer(pool)).unwrap_or_default();
    parts.extend(free.into_iter().map(|it| Part { kind: Kind::FreePool, range: it..it + POOL_BYTES, cells: it..it }));
    Ok(parts)
}
