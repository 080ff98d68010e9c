//! The dominator tree as a person reads it: large objects one by one, and the small ones beside them by type.
//!
//! The internals of a collection count as the collection, so that its entries are its children. Likewise the cells of
//! a list, or the nodes of a tree, count as the first of them. Building it is one pass over the ranks.

use rustc_hash::FxHashMap;
use tospace_heap::{ByType, HeapError, TypeKind};

use crate::analysis::{Analysis, NameId, TypeInfo};
use crate::column::Column;
use crate::dominators::Rank;
use crate::off_heap::OffHeapSizes;
use crate::retained::Ownership;

/// Unless told, an object is an owner if it retains one part in this many of the whole.
const PARTS: u64 = 2000;
/// An owner this deep has only groups below it.
const MOST_DEPTH: u32 = 200;
/// A group keeps from half this many samples to this many.
const MOST_SAMPLES: usize = 32;

/// An index of [`OwnerTree::owners`]. A parent's is lower than its children's.
pub(crate) type OwnerId = u32;
/// In place of the owner of a rank that is in a group, or below one, or outside the tree.
pub(crate) const CLOSED: OwnerId = 0;
/// Above all the others. It is no object.
pub(crate) const TOP: OwnerId = 1;

/// What an object retains on the heap, and off it.
type Held = (u64, u64);

#[derive(Default)]
pub(crate) struct Owner {
    pub parent: OwnerId,
    pub rank: Rank,
    pub info: TypeInfo,
    depth: u32,
    pub retained: u64,
    pub off_heap: u64,
    /// The cells of the list or tree that it heads; 1 if it heads none.
    pub cells: u64,
    pub children: Vec<OwnerId>,
    /// Indices of [`OwnerTree::groups`].
    pub groups: Vec<usize>,
}

/// The small children of one owner that have one type.
#[derive(Default)]
pub(crate) struct Group {
    pub name: NameId,
    pub count: u64,
    pub retained: u64,
    pub off_heap: u64,
    /// The member that retains most, on the heap and off it, with how much.
    pub largest: (u64, Rank),
    /// Every `stride`th member.
    pub samples: Vec<Rank>,
    stride: u64,
}

impl Group {
    #[inline]
    fn add(&mut self, rank: Rank, (retained, off_heap): Held) {
        if self.count & (self.stride - 1) == 0 {
            if self.samples.len() == MOST_SAMPLES {
                self.samples = self.samples.iter().copied().step_by(2).collect();
                self.stride *= 2;
            }
            self.samples.push(rank);
        }
        self.count += 1;
        self.retained += retained;
        self.off_heap += off_heap;
        if retained + off_heap > self.largest.0 {
            self.largest = (retained + off_heap, rank);
        }
    }
}

/// A type, and the group that its last instance joined.
#[derive(Clone, Copy)]
struct LastOfType {
    info: TypeInfo,
    owner: OwnerId,
    group: usize,
}

pub(crate) struct OwnerTree {
    pub owners: Vec<Owner>,
    pub groups: Vec<Group>,
    pub group_of: FxHashMap<(OwnerId, NameId), usize>,
    /// By rank: the owner that it is or counts as.
    pub labels: Column<OwnerId>,
    /// The least that an owner retains.
    pub minimum: u64,
    /// Or else the least that it retains off the heap.
    pub off_heap_minimum: u64,
    /// The one owner of all the finalizer nodes that only the roots dominate, as each is in two lists.
    finalizers: Option<OwnerId>,
}

impl OwnerTree {
    /// Of all that is reachable.
    pub fn whole(analysis: &Analysis, ownership: &Ownership, minimum: Option<u64>) -> Result<Self, HeapError> {
        Self::weighted(analysis, ownership, minimum, &OffHeapSizes::default())
    }

    /// The same, with owners also of what is large only off the heap.
    pub fn weighted(
        analysis: &Analysis,
        ownership: &Ownership,
        minimum: Option<u64>,
        off_heap: &OffHeapSizes,
    ) -> Result<Self, HeapError> {
        let total = ownership.retained(0);
        let mut tree = Self::new(ownership, (total, off_heap.at(0)), minimum.unwrap_or(total / PARTS))?;
        tree.labels[0] = TOP;
        tree.fill(analysis, ownership, off_heap, 1)
    }

    /// Of some ranks, none of which dominates another.
    pub fn below(
        analysis: &Analysis,
        ownership: &Ownership,
        tops: &[Rank],
        off_heap: &OffHeapSizes,
    ) -> Result<Self, HeapError> {
        let mut tops = tops.to_vec();
        tops.sort_unstable();
        tops.dedup();
        let total = tops.iter().map(|&rank| ownership.retained(rank as usize)).sum();
        let mut tree = Self::new(ownership, (total, tops.iter().map(|&rank| off_heap.at(rank)).sum()), total / PARTS)?;
        for &rank in &tops {
            let info = analysis.info_of(ownership.tree.node[rank as usize]);
            tree.labels[rank as usize] =
                tree.add_owner(TOP, rank, info, (ownership.retained(rank as usize), off_heap.at(rank)));
        }
        tree.fill(analysis, ownership, off_heap, tops.first().map_or(ownership.tree.len, |&first| first as usize))
    }

    fn new(ownership: &Ownership, (retained, off_heap): Held, minimum: u64) -> Result<Self, HeapError> {
        let (owners, labels) = (
            vec![Owner::default(), Owner { retained, off_heap, ..Owner::default() }],
            Column::zeroed(ownership.tree.len)?,
        );
        let (groups, group_of, off_heap_minimum) =
            (Vec::new(), FxHashMap::default(), minimum.max(off_heap / PARTS).max(1));
        Ok(Self { owners, groups, group_of, labels, minimum, off_heap_minimum, finalizers: None })
    }

    pub fn owner(&self, id: OwnerId) -> &Owner {
        &self.owners[id as usize]
    }

    fn add_owner(&mut self, parent: OwnerId, rank: Rank, info: TypeInfo, (retained, off_heap): Held) -> OwnerId {
        let (id, depth) = (self.owners.len() as OwnerId, self.owner(parent).depth + 1);
        self.owners[parent as usize].children.push(id);
        self.owners.push(Owner { parent, rank, info, depth, retained, off_heap, cells: 1, ..Owner::default() });
        id
    }

    fn fill(
        mut self,
        analysis: &Analysis,
        ownership: &Ownership,
        off_heap: &OffHeapSizes,
        first: usize,
    ) -> Result<Self, HeapError> {
        let (idom, node) = (&ownership.tree.idom[..], &ownership.tree.node[..]);
        let mut column = std::mem::replace(&mut self.labels, Column::zeroed(0)?);
        let labels = &mut column[..];
        // Most ranks are like the last one of their type, and many have the same dominator as the last one.
        let (mut types, mut last_above) = (ByType::<Option<LastOfType>>::default(), (0, TypeInfo::default()));
        let mut off_heap_at = off_heap.in_order();
        for rank in first..labels.len() {
            if rank.is_multiple_of(1 << 18) {
                analysis.job.advance("grouping by type", rank as u64, labels.len() as u64)?;
            }
            let above = idom[rank] as usize;
            let parent = labels[above];
            if parent == CLOSED {
                continue;
            }
            let (type_id, retained) = (analysis.graph.type_and_size(node[rank]).0, ownership.retained(rank));
            let first_of_type = || LastOfType { info: analysis.info(type_id), owner: CLOSED, group: 0 };
            let last = types.slot(type_id).get_or_insert_with(first_of_type);
            let (info, owner) = (last.info, &mut self.owners[parent as usize]);
            let info_above = || {
                if last_above.0 != above {
                    last_above = (above, analysis.info_of(node[above]));
                }
                last_above.1
            };
            let is_cell = parent != TOP
                && matches!(info.kind, TypeKind::Other | TypeKind::String | TypeKind::Finalizer)
                && !owner.info.is_container()
                && (info.name == owner.info.name || ownership.is_nested(rank));
            let held = (retained, off_heap_at(rank as Rank));
            labels[rank] = if is_cell {
                owner.cells += u64::from(info.name == owner.info.name);
                parent
            } else if owner.info.is_container() && info.is_internal(info_above) {
                parent
            } else if parent == TOP && info.kind == TypeKind::Finalizer {
                self.add_finalizer(rank as Rank, info, held)
            } else if (retained >= self.minimum || held.1 >= self.off_heap_minimum) && owner.depth < MOST_DEPTH {
                self.add_owner(parent, rank as Rank, info, held)
            } else {
                if last.owner != parent {
                    (last.owner, last.group) = (parent, self.group(parent, info.name));
                }
                self.groups[last.group].add(rank as Rank, held);
                continue;
            };
        }
        Ok(Self { labels: column, ..self })
    }

    fn add_finalizer(&mut self, rank: Rank, info: TypeInfo, held: Held) -> OwnerId {
        let Some(id) = self.finalizers else {
            let id = self.add_owner(TOP, rank, info, held);
            return *self.finalizers.insert(id);
        };
        let owner = &mut self.owners[id as usize];
        (owner.cells, owner.retained, owner.off_heap) =
            (owner.cells + 1, owner.retained + held.0, owner.off_heap + held.1);
        id
    }

    /// An index of [`Self::groups`].
    fn group(&mut self, owner: OwnerId, name: NameId) -> usize {
        *self.group_of.entry((owner, name)).or_insert_with(|| {
            self.owners[owner as usize].groups.push(self.groups.len());
            self.groups.push(Group { name, stride: 1, ..Group::default() });
            self.groups.len() - 1
        })
    }
}

impl Ownership {
    /// Labels each rank after its dominator, whose label `label` is given. Rank 0 has the label 0.
    #[inline]
    pub(crate) fn label_downwards(
        &self,
        analysis: &Analysis,
        mut label: impl FnMut(usize, u32) -> u32,
    ) -> Result<(), HeapError> {
        let mut column = Column::<u32>::prefaulted(self.tree.len)?;
        let (labels, idom) = (&mut column[..], &self.tree.idom[..]);
        for rank in 1..labels.len() {
            if rank.is_multiple_of(1 << 18) {
                analysis.job.advance("adding up what is held", rank as u64, labels.len() as u64)?;
            }
            labels[rank] = label(rank, labels[idom[rank] as usize]);
        }
        Ok(())
    }
}
