//! An isolate's spaces, and the pages of each.

use std::ops::Range;

use tospace_heap::{HeapError, follow_list};
use tospace_target::{Address, Memory};

use super::isolate::Isolate;
use super::page::{Page, damaged};
use crate::binary::Binary;
use crate::interpreter::{Cpu, Hook, Interpreter};

/// The pointers to its spaces are among so many words at the start of a `Heap`.
const HEAP_WORDS: usize = 80;
/// A space's list of pages: the first, and then the last.
const FIRST_PAGE: u64 = 40;
/// The read-only space has a vector of pages instead.
const READ_ONLY_PAGES: u64 = 72;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpaceKind {
    Paged,
    Large,
    ReadOnly,
    To,
    From,
}

pub struct Space {
    /// As `v8.getHeapSpaceStatistics` has it.
    pub name: &'static str,
    pub kind: SpaceKind,
    /// Each after the end of its objects.
    pub pages: Vec<(Address, Page)>,
}

fn unsupported(option: &str) -> HeapError {
    HeapError::Unsupported(format!("tospace does not read a heap that V8 runs with {option}: start Node without it"))
}

pub fn spaces(binary: &Binary, memory: &dyn Memory, isolate: &Isolate) -> Result<Vec<Space>, HeapError> {
    let (mut spaces, mut seen) = (Vec::new(), Vec::new());
    for address in memory.words(isolate.heap, HEAP_WORDS)?.into_iter().map(Address) {
        let is_pointer = address.0.is_multiple_of(8) && address.0 >= 1 << 16 && !seen.contains(&address);
        let Some(class) = is_pointer.then(|| binary.spaces.get(&memory.u64(address).ok()?)).flatten() else { continue };
        seen.push(address);
        let (name, kind) = match &**class {
            "OldSpace" => ("old_space", SpaceKind::Paged),
            "CodeSpace" => ("code_space", SpaceKind::Paged),
            "TrustedSpace" => ("trusted_space", SpaceKind::Paged),
            "OldLargeObjectSpace" => ("large_object_space", SpaceKind::Large),
            "NewLargeObjectSpace" => ("new_large_object_space", SpaceKind::Large),
            "CodeLargeObjectSpace" => ("code_large_object_space", SpaceKind::Large),
            "TrustedLargeObjectSpace" => ("trusted_large_object_space", SpaceKind::Large),
            "ReadOnlySpace" | "SharedReadOnlySpace" => {
                spaces.push(read_only(binary, memory, address)?);
                continue;
            }
            "SemiSpaceNewSpace" => {
                spaces.extend(semispaces(binary, memory, address)?);
                continue;
            }
            "PagedNewSpace" => return Err(unsupported("--minor-ms or --minor-mc")),
            "StickySpace" => return Err(unsupported("--sticky-mark-bits")),
            _ => return Err(unsupported("a shared heap (--harmony-struct, --shared-string-table)")),
        };
        let pages = pages(binary, memory, address)?.into_iter().map(|page| (page.area.end, page)).collect();
        spaces.push(Space { name, kind, pages });
    }
    let has = |kind| spaces.iter().any(|space| space.kind == kind);
    if ![SpaceKind::Paged, SpaceKind::Large, SpaceKind::ReadOnly, SpaceKind::To].into_iter().all(has) {
        return Err(HeapError::Damaged { address: isolate.heap, what: "V8's heap lacks some of its spaces".into() });
    }
    Ok(spaces)
}

fn pages(binary: &Binary, memory: &dyn Memory, space: Address) -> Result<Vec<Page>, HeapError> {
    let mut pages = Vec::new();
    follow_list("a space's list of pages", memory.pointer(space + FIRST_PAGE)?, |record| {
        let page = Page::read(binary, memory, record)?;
        let next = if page.owner == space { page.next } else { return Err(damaged(record)) };
        pages.push(page);
        Ok(next)
    })?;
    Ok(pages)
}

fn read_only(binary: &Binary, memory: &dyn Memory, space: Address) -> Result<Space, HeapError> {
    let (first, end) = (memory.pointer(space + READ_ONLY_PAGES)?, memory.pointer(space + READ_ONLY_PAGES + 8)?);
    let page = |record| {
        let page = Page::read(binary, memory, Address(record))?;
        let end = page.high_water_mark.clamp(page.area.start, page.area.end);
        Ok((end, page))
    };
    let pages = memory.words(first, ((end - first) / 8).min(1024) as usize)?.into_iter().map(page);
    Ok(Space { name: "read_only_space", kind: SpaceKind::ReadOnly, pages: pages.collect::<Result<_, HeapError>>()? })
}

/// The new space embeds to-space and from-space, and the allocation top follows them.
fn semispaces(binary: &Binary, memory: &dyn Memory, space: Address) -> Result<[Space; 2], HeapError> {
    let words = memory.words(space, 128)?;
    let is_half = |index: &usize| binary.spaces.get(&words[*index]).is_some_and(|class| &**class == "SemiSpace");
    let [to, from] = Vec::from_iter((0..80).filter(is_half).take(2))[..] else {
        return Err(HeapError::Damaged { address: space, what: "V8's new space lacks its two halves".into() });
    };
    let half = |index: usize| pages(binary, memory, space + 8 * index as u64);
    let to_pages = half(to)?;
    let past_list = words.get(to + FIRST_PAGE as usize / 8 + 2..from).unwrap_or_default();
    let current = to_pages.iter().position(|page| past_list.contains(&page.record.0));
    let end = |(index, page): (usize, Page)| {
        let end = match current {
            // Node 20 keeps the top in the allocation area alone, which then reaches to the end of the page.
            Some(current) if index == current && binary.release.node > 20 => {
                let mut after = words.iter().skip(2 * from - to).take(5).map(|&word| Address(word));
                after.find(|top| (page.area.start..=page.area.end).contains(top)).ok_or_else(|| damaged(page.record))?
            }
            Some(current) if index <= current => page.area.end,
            _ => page.area.start,
        };
        Ok((end, page))
    };
    let to_pages = to_pages.into_iter().enumerate().map(end).collect::<Result<_, HeapError>>()?;
    let from_pages = half(from)?.into_iter().map(|page| (page.area.start, page)).collect();
    Ok([
        Space { name: "new_space", kind: SpaceKind::To, pages: to_pages },
        Space { name: "new_space (from)", kind: SpaceKind::From, pages: from_pages },
    ])
}

/// The unused part of every thread's linear allocation areas: what V8 would fill to make its heap iterable.
pub fn allocation_areas(
    binary: &Binary,
    memory: &dyn Memory,
    isolate: &Isolate,
) -> Result<Vec<Range<Address>>, HeapError> {
    let (mut areas, functions) = (Vec::new(), &binary.functions);
    let note_filler = |cpu: &mut Cpu, function| {
        if !functions.create_filler.contains(&Address(function)) {
            return Ok(Hook::Enter);
        }
        let top = Address(cpu.argument(1));
        areas.push(top..top + u64::from(cpu.argument(2) as u32));
        Ok(Hook::Skip)
    };
    Interpreter::new(&binary.image, memory)
        .call_with(functions.make_iterable, &[isolate.heap.0], 1 << 20, note_filler)
        .map_err(|fault| fault.explain("find the allocation areas"))?;
    Ok(areas)
}
