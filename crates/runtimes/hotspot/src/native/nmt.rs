//! The counters of a JVM that runs with `-XX:NativeMemoryTracking`.

use tospace_native::{Counter, Facts, category};
use tospace_protocol::{Address, Tally};

use super::{JAVA_HEAP, SHARED_CLASSES};
use crate::vm::Vm;
use crate::{Result, damaged};

pub const THREADS: &str = "threads";
const MOST_CATEGORIES: u64 = 256;

/// NMT's names that are not simply put in lower case.
const NAMES: [(&str, &str); 8] = [
    ("Java Heap", JAVA_HEAP),
    ("Class", category::CLASSES),
    ("Thread", THREADS),
    ("Thread Stack", THREADS),
    ("GC", category::GC),
    ("GCCardSet", "GC card sets"),
    ("Arena Chunk", category::POOLED_CHUNKS),
    ("Shared class space", SHARED_CLASSES),
];

/// Each category has a counter for malloc and one for arenas, which both begin with a count and a size.
pub fn counters(vm: &Vm, facts: &mut Facts) -> Result<()> {
    let Some(summary) = vm.library.symbol("_ZN19MallocMemorySummary9_snapshotE") else { return Ok(()) };
    let words = vm.memory().words(summary.address, summary.size.min(1 << 16) as usize / 8)?;
    if words.iter().all(|&word| word == 0) {
        return Ok(());
    }
    let names = names(vm)?;
    let Some(stride @ 4..) = words.len().checked_div(names.len()) else {
        return Err(damaged(summary.address, "NMT has more names than counters"));
    };
    let tally = |words: &[u64]| Tally { bytes: words[1] as i64, count: words[0] as i64 };
    let rows: Vec<_> = words
        .chunks_exact(stride)
        .zip(&names)
        .map(|(row, name)| (name, tally(row), tally(&row[stride / 2..])))
        .collect();
    let in_arenas = rows.iter().fold(0i64, |sum, (.., arena)| sum.saturating_add(arena.bytes));
    for (name, mut malloc, arena) in rows {
        let category =
            NAMES.iter().find(|(theirs, _)| theirs == name).map_or_else(|| name.to_lowercase(), |it| it.1.into());
        if category == category::POOLED_CHUNKS {
            malloc.bytes = malloc.bytes.saturating_sub(in_arenas).max(0);
        }
        let [malloc, arena] = [malloc, arena].map(|tally| Some(tally).filter(|&it| it != Tally::default()));
        facts.counters.extend(malloc.or(arena).map(|_| Counter { category, malloc, arena }));
    }
    Ok(())
}

/// Newer JDKs keep each name for people after the constant's own.
fn names(vm: &Vm) -> Result<Vec<String>> {
    let tables = [("_ZN7NMTUtil8_stringsE", 2), ("_ZN7NMTUtil18_memory_type_namesE", 1)];
    let found = tables.iter().find_map(|&(name, stride)| Some((vm.library.symbol(name)?, stride)));
    let (table, stride) = found.ok_or_else(|| damaged(vm.library.range().start, "NMT's names are not here"))?;
    let pointers = vm.memory().words(table.address, (table.size / 8).min(2 * MOST_CATEGORIES) as usize)?;
    pointers.chunks_exact(stride).map(|row| Ok(vm.memory().c_string(Address(row[stride - 1]), 64)?)).collect()
}
