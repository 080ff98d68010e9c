//! Splitting the resident set into categories, by reading alone.

mod region_map;
pub(crate) mod stacks;

use std::collections::BTreeMap;

use tospace_job::Job;
use tospace_protocol::{Category, Census, Error, ErrorKind, MallocTotals};
use tospace_symbols::Modules;
use tospace_target::{Address, Mapping};

use self::region_map::{RegionMap, UNACCOUNTED};
use self::stacks::Stacks;
use crate::diff::merged;
use crate::facts::{Facts, Label, category};
use crate::malloc::{Context, Flaw, Inventory, Keep, Malloc};
use crate::residency::Residency;
use crate::{PAGE, length};

/// The name of the recorder's memory files, as the target's maps show it.
pub(crate) const RECORDER_FILE: &str = "tospace-recorder";
/// The loader maps memory for itself in small pieces, until there is a malloc.
const LARGEST_LOADER_AREA: u64 = 256 << 10;

/// Takes a snapshot with its region map. The target runs on meanwhile.
pub(crate) fn census(modules: &Modules, facts: Facts, job: &Job) -> Result<Census, Error> {
    let target = modules.target();
    let failed = |cause: std::io::Error| {
        let ended = target.is_live() && target.proc_dir().is_none();
        let kind = if ended { ErrorKind::TargetExited } else { ErrorKind::Io };
        Error::new(kind, format!("cannot read the mappings of process {}: {cause}", target.pid()))
    };
    modules.refresh();
    let mut mappings = target.mappings().map_err(failed)?;
    mappings.retain(|mapping| !mapping.range.is_empty() && mapping.range.end.0 <= i64::MAX as u64);
    let mut notes = facts.notes;

    let malloc = Malloc::find(modules, &mappings);
    let mut regions = RegionMap::new(&mappings);
    let Stacks { labels: stacks, loader_words } = Stacks::find(modules, &mappings, &malloc);
    for label in facts.labels.into_iter().chain(stacks).chain(images(modules, &mappings)) {
        regions.claim(label);
    }

    // Only now, since reading a library's data may have brought a page of it in.
    let residency = target.proc_dir().map(|dir| Residency::read(&dir)).transpose().map_err(failed)?;
    let residency = residency.as_ref();
    let context = Context::new(&**target, &mappings, regions.unclaimed(), residency, Keep::None, job);
    let mut inventory = malloc.walk(&context)?;
    for label in std::mem::take(&mut inventory.regions) {
        regions.claim(label);
    }
    for (span, flaw) in &inventory.flaws {
        let name = if *flaw == Flaw::Foreign { "the program's own sbrk" } else { "not parsed" };
        regions.unclaim(span, category::MALLOC_IN_USE, name);
    }

    for label in mappings.iter().filter_map(by_kernel).chain(facts.fallbacks) {
        regions.claim(label);
    }
    for range in regions.unclaimed() {
        if length(&range) <= LARGEST_LOADER_AREA && loader_words.iter().any(|word| range.contains(word)) {
            regions.claim(Label { range, category: category::LOADER.into(), name: None });
        }
    }

    let (map, mut categories) = regions.totals(residency, &facts.aliases);
    let unnamed = categories.remove(UNACCOUNTED).unwrap_or_default();
    split_malloc(&mut categories, &inventory);
    let mapped = categories.into_iter().map(|(name, figures)| Category { name, ..figures });
    let counted = facts.counters.into_iter().map(|counter| counter.category(residency.map(|_| 0)));
    let categories = merged(mapped.chain(counted));

    // What was read of a process that ended meanwhile is only part of it.
    target.mappings().map_err(failed)?;
    let rss = residency.map(|residency| residency.rss as i64);
    let named: i64 = categories.iter().filter_map(|category| category.resident).sum();
    Ok(Census {
        rss,
        unaccounted: rss.map(|rss| rss - named),
        unaccounted_reserved: Some(unnamed.reserved),
        unaccounted_committed: Some(unnamed.committed),
        swapped: residency.map(|residency| residency.swapped as i64),
        threads: target.thread_ids().map_err(failed)?.len() as i64,
        classes: facts.classes.map(|count| count as i64),
        malloc: malloc_totals(&malloc, &inventory, &mut notes),
        categories,
        map: Some(map),
        notes,
        ..Census::default()
    })
}

/// The programs and libraries: what they can write is `static data`, and the rest is `files`.
fn images(modules: &Modules, mappings: &[Mapping]) -> Vec<Label> {
    let part = |mapping: &Mapping| {
        let module = modules.at(mapping.range.start)?;
        // Other memory can lie between a module's segments. Only `.bss`, at its end, has no file.
        let later = mappings.iter().skip_while(|it| it.range.start < mapping.range.start);
        let mut rest = later.take_while(|it| it.range.start < module.range().end);
        if mapping.path.as_deref().map_or_else(|| rest.any(|it| it.path.is_some()), |path| path != module.path()) {
            return None;
        }
        let end = Address(module.range().end.0.checked_next_multiple_of(PAGE)?);
        let category = match mapping.writable {
            _ if module.name().contains(RECORDER_FILE) => category::TRACKING,
            true => category::STATIC_DATA,
            false => category::FILES,
        };
        Some(Label::new(mapping.range.start..mapping.range.end.min(end), category, module.path().to_string_lossy()))
    };
    mappings.iter().filter_map(part).collect()
}

/// What the kernel's own name for a mapping says.
fn by_kernel(mapping: &Mapping) -> Option<Label> {
    let range = mapping.range.clone();
    let Some(path) = mapping.path.as_deref().map(|path| path.to_string_lossy()) else {
        let label = mapping.label.as_deref()?;
        let given = label.strip_prefix("[anon:").and_then(|name| name.strip_suffix(']')).map(str::trim);
        return Some(Label::new(range, given.or(label.starts_with("[v").then_some(category::FILES))?, label));
    };
    let is_memory = ["/memfd:", "/SYSV", "/dev/zero", "/dev/shm/"].iter().any(|prefix| path.starts_with(prefix));
    let category = match is_memory {
        true if path.contains(RECORDER_FILE) => category::TRACKING,
        true => category::SHARED_MEMORY,
        false => category::FILES,
    };
    Some(Label::new(range, category, path))
}

/// The map shows whole heaps. What is free in them is a category of their own.
fn split_malloc(categories: &mut BTreeMap<String, Category>, inventory: &Inventory) {
    let Some(used) = categories.get_mut(category::MALLOC_IN_USE) else { return };
    let committed = ((inventory.free + inventory.released) as i64).min(used.committed);
    let resident = used.resident.map(|all| all.min(inventory.free_resident as i64));
    let reserved = used.reserved - used.committed + committed;
    used.reserved -= reserved;
    used.committed -= committed;
    used.resident = used.resident.zip(resident).map(|(all, free)| all - free);
    categories.insert(category::MALLOC_FREE.into(), Category { reserved, committed, resident, ..Category::default() });
}

fn malloc_totals(malloc: &Malloc, inventory: &Inventory, notes: &mut Vec<String>) -> MallocTotals {
    let allocator = malloc.name.clone();
    if let Some(refusal) = &malloc.refusal {
        notes.push(format!(
            "{refusal}, so malloc's bytes in use, free bytes and block sizes are unknown, and its memory is \
             unaccounted; tracking counts what is allocated from then on"
        ));
        return MallocTotals { allocator, complete: Some(false), ..MallocTotals::default() };
    }
    let (reasons, total) = (inventory.reasons(), inventory.sizes.total());
    notes.extend(reasons.iter().map(|reason| format!("malloc's figures are incomplete: {reason}")));
    MallocTotals {
        allocator,
        complete: Some(reasons.is_empty()),
        in_use: Some(total.bytes.saturating_add(inventory.mapped_elsewhere as i64)),
        free: Some(inventory.free_resident as i64),
        free_committed: Some(inventory.free as i64),
        blocks: Some(total.count),
        mapped: inventory.mapped.map(|bytes| bytes as i64),
        arenas: inventory.arenas.map(|count| count as i64),
        sizes: Some(inventory.sizes.classes()),
    }
}
