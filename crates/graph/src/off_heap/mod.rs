//! Native memory by the objects that own it, and the fields that hold those.

mod claims;
mod leaks;
mod likely;
mod retained;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;

use rustc_hash::{FxHashMap, FxHashSet};
use tospace_heap::{HeapError, Level};
use tospace_protocol::{NativeOwner, OffHeapOwners};

pub(crate) use self::claims::Share;
use self::claims::Shares;
pub(crate) use self::retained::{OffHeapSizes, if_any};
use crate::path::Detail;
use crate::{Analysis, Node};

/// Naming a holder costs a path, so only the largest of very many are named.
const MOST_HOLDERS: usize = 2000;
/// The holder of a pool.
const ALLOCATOR: &str = "(its allocator)";

/// Owners of one type and kind that have one holder.
struct OwnerGroup {
    row: NativeOwner,
    members: FxHashSet<Node>,
    /// The member that owns most, with how much.
    largest: (u64, Node),
}

impl Analysis<'_> {
    /// With `likely`, also the objects of which no more is known than that they point to a malloc block.
    pub fn native_owners(&self, likely: bool) -> Result<OffHeapOwners, HeapError> {
        let unsupported = || HeapError::Unsupported("this target has no native memory".into());
        let (runtime, malloc) = (self.view.off_heap(), self.malloc.ok_or_else(unsupported)?);
        // With the blocks at hand, the runtime counts whole ones.
        let (mut shares, heaps) = (Shares::none(), likely.then(|| malloc.heaps()));
        if let Some(runtime) = runtime.as_deref() {
            let nodes = self.graph.searching_beside(|| self.nodes_of_type(|type_id| runtime.may_own(type_id)));
            let nodes = nodes.into_iter().map(|node| Ok((node, self.is_reachable(node)?)));
            shares = self.shares((runtime, malloc), nodes.collect::<Result<Vec<_>, HeapError>>()?)?;
        }
        if let Some(heaps) = heaps {
            self.add_likely((runtime.as_deref(), malloc), &heaps, &mut shares)?;
        }
        let owners = self.owner_groups(&shares.all)?.into_iter().map(|group| group.row).collect();
        Ok(OffHeapOwners { owners, completeness: self.graph.completeness().and(shares.completeness) })
    }

    fn is_reachable(&self, node: Node) -> Result<bool, HeapError> {
        Ok(self.graph.search(|search| search.origin(self.graph, node, self.job))?.is_some())
    }

    /// Largest first.
    fn owner_groups(&self, shares: &[Share]) -> Result<Vec<OwnerGroup>, HeapError> {
        let (mut groups, mut own) = (FxHashMap::<_, OwnerGroup>::default(), FxHashMap::<Node, u64>::default());
        let (names, holders) = self.holders_of(shares)?;
        for (share, holder) in shares.iter().zip(holders) {
            let holder = match holder {
                _ if !share.is_reachable => "(garbage)",
                // Its parts point to it, and their holders are not to blame for the rest.
                _ if share.level == Level::Pool => ALLOCATOR,
                Some(index) => &names[index],
                None => "(others)",
            };
            let name = self.info_of(share.node).name;
            let group = groups.entry((name, holder, share.kind)).or_insert_with(|| {
                let row = NativeOwner {
                    type_name: self.spelled(name),
                    holder: holder.into(),
                    kind: share.kind.into(),
                    likely: share.kind == likely::KIND,
                    reachable: share.is_reachable,
                    ..NativeOwner::default()
                };
                OwnerGroup { row, members: FxHashSet::default(), largest: (0, share.node) }
            });
            let own = own.entry(share.node).or_default();
            *own += share.bytes;
            group.largest = group.largest.max((*own, share.node));
            group.members.insert(share.node);
            group.row.bytes += share.bytes;
            group.row.unused += share.unused;
        }
        let mut groups = Vec::from_iter(groups.into_values());
        for OwnerGroup { row, members, largest } in &mut groups {
            (row.count, row.address) = (members.len() as u64, self.graph.numbering.address(largest.1));
        }
        groups.sort_by_key(|group| (Reverse(group.row.bytes), group.largest.1));
        Ok(groups)
    }

    /// The names of holders, and an index of them for each share that has one.
    fn holders_of(&self, shares: &[Share]) -> Result<(Vec<String>, Vec<Option<usize>>), HeapError> {
        let mut shapes = Vec::new();
        self.each_shape(shares.iter().map(|share| Ok(share.node)), |_, shape| shapes.push(shape))?;
        let mut sums = FxHashMap::<_, (u64, Node)>::default();
        for (shape, share) in shapes.iter().zip(shares).filter_map(|(shape, share)| Some(((*shape)?, share))) {
            sums.entry(shape).or_insert((0, share.node)).0 += share.bytes;
        }
        let mut sums = Vec::from_iter(sums);
        sums.sort_unstable_by_key(|&(_, sum)| Reverse(sum));
        let (mut names, mut indices) = (Vec::new(), FxHashMap::default());
        for (shape, (_, example)) in sums.into_iter().take(MOST_HOLDERS) {
            let Some(path) = self.path(example, Detail::Pattern)? else { continue };
            indices.insert(shape, names.len());
            names.push(self.holder(&path, path.steps.len() - 1).name);
        }
        Ok((names, shapes.iter().map(|shape| indices.get(&(*shape)?).copied()).collect()))
    }
}
