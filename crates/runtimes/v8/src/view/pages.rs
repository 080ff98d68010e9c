//! The spaces and extents of every isolate in a snapshot.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_heap::{Extent, HeapError, Parse, Role, Space, holding};
use tospace_protocol::Completeness;
use tospace_target::{Address, Registers, Snapshot};

use crate::heap::{self, Heap, MarkBits, Page, SpaceKind, Sweeping, allocation_areas};
use crate::layout::Layout;

const COLLECTING: Parse = Parse::Unknown("V8 is in the middle of a collection of this heap");
const SWEEPING: Parse = Parse::Unknown("V8's sweeper is clearing the mark bits of this page");
const INITIALISING: Parse = Parse::Unknown("a thread is initialising an object here");
/// How far below the allocation top a register is taken to point to an object that is being initialised.
const LAST_OBJECTS: u64 = 1024;

pub struct Pages {
    /// One for each page.
    pub spaces: Vec<Space>,
    pub extents: Vec<Extent>,
    /// The start of the one object of each large page, which may have been trimmed since.
    pub large: FxHashSet<Address>,
    pub unswept: FxHashMap<Address, MarkBits>,
    /// The index of each page's heap. Read-only pages have none.
    pub owners: FxHashMap<Address, usize>,
    pub completeness: Completeness,
}

impl Pages {
    /// `unsettled` gives the registers of a heap's thread, if that is not at a safe point.
    pub fn read(
        layout: &Layout,
        snapshot: &Snapshot,
        heaps: &[Heap],
        unsettled: impl Fn(&Heap) -> Option<Registers>,
    ) -> Result<Self, HeapError> {
        let (spaces, extents, large, unswept, owners) = Default::default();
        let mut pages = Self { spaces, extents, large, unswept, owners, completeness: Completeness::COMPLETE };
        for (index, heap) in heaps.iter().enumerate() {
            match pages.add(layout, snapshot, index, heap, unsettled(heap)) {
                Err(error) if index == 0 => return Err(error),
                Err(error) => {
                    pages.completeness.lack(format_args!("the heap of {} cannot be read: {error}", heap.name))
                }
                Ok(()) => {}
            }
        }
        pages.spaces.sort_by_key(|space| space.range.start);
        pages.spaces.dedup_by(|next, last| next.range.start < last.range.end);
        pages.extents.retain(|extent| !extent.range.is_empty());
        pages.extents.sort_by_key(|extent| extent.range.start);
        // Isolates share their read-only pages.
        pages.extents.dedup();
        Ok(pages)
    }

    fn add(
        &mut self,
        layout: &Layout,
        snapshot: &Snapshot,
        index: usize,
        heap: &Heap,
        registers: Option<Registers>,
    ) -> Result<(), HeapError> {
        let (binary, is_collecting) = (&*layout.binary, heap.collections.is_under_way());
        let holes = layout.hole_payloads(snapshot, &heap.isolate);
        let mut areas = if is_collecting { Vec::new() } else { allocation_areas(binary, snapshot, &heap.isolate)? };
        areas.sort_by_key(|area| area.start);
        for space in heap::spaces(binary, snapshot, &heap.isolate)? {
            let is_shared = space.kind == SpaceKind::ReadOnly;
            let name: Arc<str> = if index == 0 || is_shared {
                space.name.into()
            } else {
                format!("{} {}", heap.name, space.name).into()
            };
            for (end, page) in space.pages {
                let (first, whole) = (self.extents.len(), page.area.start..end);
                let mut role = Role::Settled;
                match space.kind {
                    SpaceKind::ReadOnly => self.around(whole, &holes, None),
                    _ if is_collecting => self.push(page.area.clone(), COLLECTING),
                    SpaceKind::From => role = Role::Vacated,
                    SpaceKind::Large => {
                        self.large.insert(page.area.start);
                        let is_fresh =
                            registers.is_some_and(|it| it.general.iter().any(|&word| whole.contains(&Address(word))));
                        self.push(whole, if is_fresh { Parse::OpenEnded } else { Parse::Whole });
                    }
                    SpaceKind::Paged | SpaceKind::To if self.marks(snapshot, &page)? => {
                        self.around(whole, &areas, registers)
                    }
                    SpaceKind::Paged | SpaceKind::To => self.push(whole, SWEEPING),
                }
                let extents =
                    self.extents[first..].iter().map(|extent| &extent.range).filter(|range| !range.is_empty());
                let (top, used) = extents
                    .fold((page.area.start, 0), |(_, used), range| (range.end, used + (range.end - range.start)));
                self.owners.extend((!is_shared).then_some((page.start(), index)));
                self.spaces.push(Space { name: name.clone(), range: page.area, top, used, role });
            }
        }
        Ok(())
    }

    fn push(&mut self, range: Range<Address>, parse: Parse) {
        self.extents.push(Extent { range, role: Role::Settled, parse });
    }

    /// Keeps the mark bits of a page that is not swept. False if they cannot be trusted.
    fn marks(&mut self, snapshot: &Snapshot, page: &Page) -> Result<bool, HeapError> {
        if page.sweeping == Sweeping::Done {
            return Ok(true);
        }
        let marks = page.marks(snapshot)?;
        let is_sound = !page.is_being_cleared(&marks, snapshot.threads());
        self.unswept.insert(page.start(), marks);
        Ok(is_sound)
    }

    /// The extents of a page on either side of the `areas` in it, which hold no cells.
    fn around(&mut self, page: Range<Address>, areas: &[Range<Address>], registers: Option<Registers>) {
        let mut start = page.start;
        for area in areas.iter().filter(|area| page.contains(&area.start)) {
            let top = area.start.max(start);
            let Some(registers) = registers else {
                self.push(start..top, Parse::Whole);
                start = area.end.clamp(top, page.end);
                continue;
            };
            // What lies below the top is then stale, and may well look like an object.
            let tagged = registers.general.iter().filter(|&&word| word % 8 == 1).map(|&word| Address(word - 1));
            let doubtful =
                tagged.filter(|object| ((top - LAST_OBJECTS).max(start)..top).contains(object)).min().unwrap_or(top);
            self.push(start..doubtful, Parse::OpenEnded);
            self.push(doubtful..top, INITIALISING);
            start = area.end.clamp(top, page.end);
        }
        self.push(start..page.end, Parse::Whole);
    }

    #[inline]
    pub fn holds(&self, address: Address) -> bool {
        holding(&self.spaces, address, |space| &space.range).is_some()
    }

    pub fn extent_end(&self, address: Address) -> Option<Address> {
        Some(holding(&self.extents, address, |extent| &extent.range)?.range.end)
    }
}
