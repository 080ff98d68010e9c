//! Which blocks hold closures, and how far each is filled.

use std::ops::Range;

use tospace_heap::{HeapError, Role, follow_list};
use tospace_protocol::Phase;
use tospace_target::{Address, Memory};

use super::GcState;
use crate::layout::rts::{
    BLOCK, FIRST_BLOCK, MEGABLOCK, NURSERY_SIZE, WORD, bdescr, capability, compact, generation, workspace,
};
use crate::program::Program;
use crate::program::closures::damaged;
use crate::program::stages::Stage;
use crate::program::state::Descriptor;

/// The size of `next_nursery`.
const NUMA_NODES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Use {
    Nursery,
    /// Closures that the collector has copied there.
    Small,
    /// One closure.
    Large,
    /// Byte arrays that never move, and that keep each other's memory.
    Pinned,
    /// One of those that is larger than a block.
    LargePinned,
    Compact,
}

/// One block, or several that were allocated as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Group {
    pub start: Address,
    /// No closure reaches past it.
    pub top: Address,
    pub end: Address,
    pub generation: u16,
    pub usage: Use,
    pub role: Role,
}

#[derive(Default)]
pub struct Blocks {
    /// Every megablock that has been used.
    pub range: Range<Address>,
    /// In address order.
    pub groups: Vec<Group>,
    /// For each block of the range, 1 plus the index of its group, or 0.
    index: Vec<u32>,
    /// For each block, the bytes in use if it is a group of small closures that is walked, or 0.
    pub walked: Vec<u16>,
    /// Whether the older generations must be traced too.
    pub traces_all: bool,
}

impl Blocks {
    pub fn read(program: &Program, gc_state: &GcState) -> Result<Self, HeapError> {
        let (reserved, end) = (program.address_space()?, program.pointer("mblock_high_watermark")?);
        let is_aligned = reserved.start.0.is_multiple_of(MEGABLOCK) && end.0.is_multiple_of(MEGABLOCK);
        if !is_aligned || end <= reserved.start || end > reserved.end || end - reserved.start > 1 << 40 {
            return Err(damaged(end, "it is not the end of the megablocks"));
        }
        let range = reserved.start..end;
        let mut lister =
            Lister { program, gc_state, range: range.clone(), table: None, groups: Vec::new(), traces_all: false };
        if gc_state.stage.changes_lists() {
            lister.by_descriptors()?
        } else {
            lister.by_lists()?
        }
        let Lister { mut groups, traces_all, .. } = lister;
        // A block that is moving from one list to another may be on both.
        groups.sort_unstable_by_key(|group| group.start);
        groups.dedup_by_key(|group| group.start);
        if let Some(pair) = groups.windows(2).find(|pair| pair[0].end > pair[1].start) {
            return Err(damaged(pair[1].start, "two groups of blocks overlap"));
        }
        let number = |address: Address| ((address - range.start) / BLOCK) as usize;
        let blocks = groups.last().map_or(0, |last| number(last.end));
        let (mut index, mut walked) = (vec![0; blocks], vec![0; blocks]);
        for (group, place) in groups.iter().zip(1..) {
            index[number(group.start)..number(group.end)].fill(place);
            if !traces_all && group.generation > 0 && group.usage == Use::Small && group.end - group.start == BLOCK {
                walked[number(group.start)] = (group.top - group.start) as u16;
            }
        }
        Ok(Self { range, groups, index, walked, traces_all })
    }

    /// The group around an address.
    #[inline]
    pub fn group(&self, address: Address) -> Option<&Group> {
        let place = *self.index.get(((address - self.range.start) / BLOCK) as usize)?;
        self.groups.get((place as usize).wrapping_sub(1))
    }

    /// The same, if a closure could be there.
    #[inline]
    pub fn in_use(&self, address: Address) -> Option<&Group> {
        self.group(address).filter(|group| address < group.top)
    }

    #[inline]
    pub fn is_traced(&self, group: &Group) -> bool {
        self.traces_all || group.generation == 0
    }
}

struct Lister<'a> {
    program: &'a Program,
    gc_state: &'a GcState,
    range: Range<Address>,
    /// The descriptors of one megablock, by its address. Neighbours on a list are mostly in the same one.
    table: Option<(Address, Vec<u8>)>,
    groups: Vec<Group>,
    traces_all: bool,
}

impl Lister<'_> {
    fn memory(&self) -> &dyn Memory {
        self.program.memory()
    }

    /// `is_near` says that its neighbours are likely to be asked for next.
    fn descriptor(&mut self, place: Address, is_near: bool) -> Result<Descriptor, HeapError> {
        let (megablock, offset) = (place - place.0 % MEGABLOCK, place.0 % MEGABLOCK);
        if !self.range.contains(&place) || offset >= FIRST_BLOCK || !offset.is_multiple_of(bdescr::SIZE) {
            return Err(damaged(place, "a list of blocks leads here, where no descriptor is"));
        }
        if is_near && self.table.as_ref().is_none_or(|table| table.0 != megablock) {
            self.table = Some((megablock, self.memory().bytes(megablock, FIRST_BLOCK as usize)?));
        }
        match self.table.as_ref().filter(|table| table.0 == megablock) {
            Some((_, bytes)) => Ok(Descriptor::parse(&bytes[offset as usize..])),
            None => Descriptor::read(self.memory(), place),
        }
    }

    fn is_sound(&self, place: Address, block: &Descriptor) -> bool {
        let is_own = Descriptor::place(block.start) == place && block.start.0.is_multiple_of(BLOCK);
        is_own && block.blocks > 0 && block.end() <= self.range.end
    }

    fn add(&mut self, block: &Descriptor, usage: Option<Use>, top: Address) {
        let usage = usage.unwrap_or(match () {
            () if block.has(bdescr::COMPACT) => Use::Compact,
            () if block.has(bdescr::PINNED) && block.blocks > 1 => Use::LargePinned,
            () if block.has(bdescr::PINNED) => Use::Pinned,
            () if block.has(bdescr::LARGE) => Use::Large,
            () => Use::Small,
        });
        let GcState { stage, oldest, .. } = *self.gc_state;
        let is_spared = stage > Stage::Preparing && block.has(bdescr::EVACUATED);
        let is_condemned = stage.phase() == Phase::Analyzing && block.generation <= oldest && !is_spared;
        let role = if is_condemned { Role::Condemned } else { Role::Settled };
        // The dead closures of a swept block point anywhere, and a compact region is filled by the program.
        self.traces_all |= usage == Use::Compact || block.has(bdescr::SWEPT);
        self.groups.push(Group {
            start: block.start,
            top,
            end: block.end(),
            generation: block.generation,
            usage,
            role,
        });
    }

    /// Shows `each` the groups of a list, with the places of their descriptors.
    fn each_on(
        &mut self,
        first: Address,
        mut each: impl FnMut(&mut Self, Address, Descriptor),
    ) -> Result<(), HeapError> {
        let mut last = Address::NULL;
        let step = |place: Address| {
            let block =
                self.descriptor(place, std::mem::replace(&mut last, place).0 / MEGABLOCK == place.0 / MEGABLOCK)?;
            if !self.is_sound(place, &block) {
                return Err(damaged(place, "this block descriptor has impossible bounds"));
            }
            each(self, place, block);
            Ok(block.link)
        };
        follow_list("a list of blocks", first, step).map(drop)
    }

    fn add_filled(&mut self, block: &Descriptor, usage: Option<Use>) {
        self.add(block, usage, block.free.clamp(block.start, block.end()));
    }

    /// The link of a block that is being filled means nothing.
    fn add_one(&mut self, place: Address, usage: Option<Use>, is_filled: bool) -> Result<(), HeapError> {
        match self.descriptor(place, false)? {
            block if !self.is_sound(place, &block) => return Err(damaged(place, "it is no block descriptor")),
            block if is_filled => self.add_filled(&block, usage),
            block => self.add(&block, usage, block.end()),
        }
        Ok(())
    }

    fn add_list(&mut self, first: Address) -> Result<(), HeapError> {
        self.each_on(first, |lister, _, block| lister.add_filled(&block, None))
    }

    fn by_lists(&mut self) -> Result<(), HeapError> {
        let (program, capabilities) = (self.program, self.program.capabilities()?);
        let (memory, generations) = (program.memory(), program.generations()?);
        self.traces_all = generations.len() == 1;
        for (index, own) in (0..).zip(&generations) {
            self.add_list(own.pointer(generation::BLOCKS))?;
            self.add_list(own.pointer(generation::LARGE_OBJECTS))?;
            let mut regions = Vec::new();
            self.each_on(own.pointer(generation::COMPACT_OBJECTS), |_, _, block| regions.push(block.start))?;
            for first in regions {
                for block in follow_list("a compact region", first, |block| memory.pointer(block + compact::NEXT))? {
                    self.add_one(Descriptor::place(block), Some(Use::Compact), false)?;
                }
            }
            // Each of the collector's threads keeps the blocks that it has yet to fill.
            for gc_thread in memory.words(program.pointer("gc_threads")?, capabilities.len())? {
                let workspace = Address(gc_thread) + program.image.way.workspaces + index * workspace::SIZE;
                self.add_one(memory.pointer(workspace + workspace::TODO_BD)?, None, true)?;
                self.add_list(memory.pointer(workspace + workspace::SCAVD_LIST)?)?;
                self.add_list(memory.pointer(workspace + workspace::PART_LIST)?)?;
            }
        }
        for own in &capabilities {
            self.add_list(own.pointer(capability::PINNED_OBJECT_BLOCKS))?;
            if let Some(place) = Some(own.pointer(capability::PINNED_OBJECT_BLOCK)).filter(|place| !place.is_null()) {
                self.add_one(place, Some(Use::Pinned), true)?;
            }
        }
        // With `-n` there are more nurseries than capabilities, and those from `next_nursery` on are unused.
        let handed_out = memory.words(program.image.at("next_nursery"), NUMA_NODES)?.into_iter().max().unwrap_or(0);
        for index in 0..u64::from(program.count("n_nurseries")?) {
            let nursery = program.pointer("nurseries")? + index * NURSERY_SIZE;
            let user = capabilities.iter().find(|it| it.pointer(capability::NURSERY) == nursery);
            let current = user.map(|it| it.pointer(capability::CURRENT_NURSERY));
            self.add_nursery(memory.pointer(nursery)?, current, index < handed_out || user.is_some())?;
        }
        Ok(())
    }

    /// The blocks past the `current` one still say how full they were before the last collection.
    fn add_nursery(&mut self, first: Address, current: Option<Address>, mut is_used: bool) -> Result<(), HeapError> {
        self.each_on(first, |lister, place, block| {
            let running = lister.gc_state.mutators.iter().filter_map(|it| it.haskell).find(|it| it.nursery == place);
            let top = match running.map(|it| it.hp.map(|hp| hp + WORD)) {
                _ if !is_used => block.start,
                None => block.free,
                Some(Some(top)) if running.is_some_and(|it| it.is_changing_blocks) => {
                    if top <= block.end() {
                        top
                    } else {
                        block.start
                    }
                }
                // A heap check that fails has moved the allocation pointer past the block.
                Some(top) => top.filter(|&top| top >= block.start).map_or(block.end(), |top| top.max(block.free)),
            };
            lister.add(&block, Some(Use::Nursery), top.clamp(block.start, block.end()));
            is_used &= Some(place) != current;
        })
    }

    /// In a collection blocks are on no list, or on one in a thread's hands, and a copy may lie past `free`. So this takes
    /// every group that is not free, whole. The trace finds nothing in those that are the runtime's own.
    fn by_descriptors(&mut self) -> Result<(), HeapError> {
        let memory = self.program.memory();
        let returned = follow_list("the list of free megablocks", self.program.pointer("free_list_head")?, |node| {
            memory.pointer(node + WORD)
        })?;
        let bounds = |node: Address| memory.words(node + 2 * WORD, 2).map(|it| Address(it[0])..Address(it[0]) + it[1]);
        let returned = returned.into_iter().map(bounds).collect::<Result<Vec<_>, _>>()?;
        let mut start = self.range.start;
        while start < self.range.end {
            if start.0 % MEGABLOCK < FIRST_BLOCK {
                let megablock = start - start.0 % MEGABLOCK;
                start = returned.iter().find(|it| it.contains(&start)).map_or(megablock + FIRST_BLOCK, |it| it.end);
                continue;
            }
            let block = self.descriptor(Descriptor::place(start), true)?;
            start = match self.is_head(Descriptor::place(start), &block)? {
                false => start + BLOCK,
                // Nothing tells a stale count of free megablocks, so the next one is asked too.
                true if block.is_free() => block.end().min(Address(start.0.next_multiple_of(MEGABLOCK))),
                true => {
                    self.add(&block, None, block.end());
                    block.end()
                }
            };
        }
        self.traces_all = true;
        Ok(())
    }

    /// Whether a descriptor starts a group now. While the allocator splits a group, its head no longer covers the
    /// descriptors inside it, which are stale. But the last descriptor of a true group links to its first.
    fn is_head(&mut self, place: Address, block: &Descriptor) -> Result<bool, HeapError> {
        if !self.is_sound(place, block) {
            return Ok(false);
        }
        let (offset, bytes) = (block.start.0 % MEGABLOCK, block.blocks * BLOCK);
        if offset + bytes > MEGABLOCK || bytes == MEGABLOCK - FIRST_BLOCK {
            return Ok(offset == FIRST_BLOCK && block.end().0.is_multiple_of(MEGABLOCK));
        }
        let last = self.descriptor(Descriptor::place(block.end() - BLOCK), true)?;
        Ok(block.blocks == 1 || last.blocks == 0 && last.link == place)
    }
}
