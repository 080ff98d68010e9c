//! Splitting the resident set into categories, by reading alone.

mod atlas;
mod stacks;

use std::collections::BTreeMap;

use tospace_job::Job;
use tospace_protocol::{Category, Census, Error, ErrorKind, MallocTotals};
use tospace_symbols::Modules;
use tospace_target::{Address, Mapping};

use self::atlas::Atlas;
pub(crate) use self::atlas::mapped_parts;
use crate::diff::merged;
use crate::facts::{Facts, Label, category};
use crate::malloc::{GLIBC, Malloc, Usage};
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

    let mut atlas = Atlas::new(&mappings);
    let loader_words = stacks::loader_words(modules, &mappings);
    let stacks = stacks::stacks(modules, &mappings, &loader_words);
    for label in facts.labels.into_iter().chain(stacks).chain(images(modules, &mappings)) {
        atlas.claim(label);
    }

    let malloc = Malloc::find(modules, &mappings);
    for (span, secondary) in malloc.heaps() {
        atlas.claim(Label::new(span, category::MALLOC_IN_USE, if secondary { "arena" } else { "main arena" }));
    }
    // Only now, since reading the C library's data may have brought a page of it in.
    let residency = target.proc_dir().map(|dir| Residency::read(&dir)).transpose().map_err(failed)?;
    let residency = residency.as_ref();
    let usage = malloc.usage(&atlas.unclaimed(), residency, job)?;
    for chunk in &usage.mapped {
        atlas.claim(Label::new(chunk.clone(), category::MALLOC_IN_USE, "mapped chunk"));
    }
    usage.unparsed.iter().for_each(|span| atlas.disown(span, category::MALLOC_IN_USE));

    for label in mappings.iter().filter_map(by_kernel).chain(facts.fallbacks) {
        atlas.claim(label);
    }
    for range in atlas.unclaimed() {
        if length(&range) <= LARGEST_LOADER_AREA && loader_words.iter().any(|word| range.contains(word)) {
            atlas.claim(Label { range, category: category::LOADER.into(), name: None });
        }
    }

    let (map, mut categories) = atlas.survey(residency, &facts.aliases);
    split_malloc(&mut categories, &usage);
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
        swapped: residency.map(|residency| residency.swapped as i64),
        threads: target.thread_ids().map_err(failed)?.len() as i64,
        classes: facts.classes.map(|count| count as i64),
        malloc: malloc_totals(&malloc, &usage, &mappings, &mut notes),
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

/// The map shows whole heaps. Their free chunks are a category of their own.
fn split_malloc(categories: &mut BTreeMap<String, Category>, usage: &Usage) {
    let Some(used) = categories.get_mut(category::MALLOC_IN_USE) else { return };
    let committed = (usage.free as i64).min(used.committed);
    let resident = used.resident.map(|all| all.min(usage.free_resident as i64));
    let reserved = used.reserved - used.committed + committed;
    used.reserved -= reserved;
    used.committed -= committed;
    used.resident = used.resident.zip(resident).map(|(all, free)| all - free);
    categories.insert(category::MALLOC_FREE.into(), Category { reserved, committed, resident, ..Category::default() });
}

fn malloc_totals(malloc: &Malloc, usage: &Usage, mappings: &[Mapping], notes: &mut Vec<String>) -> MallocTotals {
    let allocator = malloc.allocator.clone();
    let has_break = mappings.iter().any(|mapping| mapping.label.as_deref() == Some("[heap]"));
    if allocator != GLIBC || (has_break && !malloc.has_arenas()) {
        let subject = match &*allocator {
            GLIBC => "glibc's arenas were not found".into(),
            "unknown" => "no known allocator was found".into(),
            name => format!("{name}'s heaps cannot be walked"),
        };
        notes.push(format!(
            "{subject}, so malloc's bytes in use, free bytes and block sizes are unknown, and its memory is \
             unaccounted; tracking counts what is allocated from then on"
        ));
        return MallocTotals { allocator, ..MallocTotals::default() };
    }
    let unparsed: u64 = usage.unparsed.iter().map(length).sum();
    if unparsed > 0 {
        notes.push(format!(
            "{unparsed} bytes of malloc's heaps, the first at {}, changed while they were read or are damaged, \
             and are unaccounted",
            usage.unparsed[0].start
        ));
    }
    if !usage.complete {
        notes.push("some of malloc's heaps could not be found, and are unaccounted".into());
    }
    let sizes = usage.sizes.classes();
    let elsewhere = usage.mapped_elsewhere.min(1 << 47) as i64;
    MallocTotals {
        allocator,
        in_use: Some(sizes.iter().map(|class| class.bytes).sum::<i64>() + elsewhere),
        free: Some(usage.free_resident as i64),
        free_committed: Some(usage.free as i64),
        blocks: Some(sizes.iter().map(|class| class.count).sum()),
        mapped: Some(usage.mapped.iter().map(length).sum::<u64>() as i64 + elsewhere),
        arenas: Some(usage.arenas as i64),
        sizes: Some(sizes),
    }
}
