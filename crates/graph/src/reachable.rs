//! The histogram of what is reachable, by type and by the field that holds it.

use rustc_hash::FxHashMap;
use tospace_heap::{HeapError, TypeKind, tabulate};
use tospace_protocol::{Grouping, Histogram, OwnerSize, ReachableOwners};

use crate::analysis::{Analysis, TypeInfo};
use crate::owners::{OwnerTree, TOP};
use crate::path::Detail;

/// An object counts towards its holder if it retains this much, and one part in [`PARTS`] of the heap.
const MINIMUM: u64 = 16 << 10;
const PARTS: u64 = 1 << 14;

impl Analysis<'_> {
    pub fn reachable_bytes(&self) -> Result<u64, HeapError> {
        Ok(self.graph.ownership(self.job)?.retained(0))
    }

    /// `minimum` is that of an earlier histogram, so that an object which has not changed counts in both or in neither.
    pub fn histogram(&self, by: Grouping, minimum: Option<u64>) -> Result<Histogram, HeapError> {
        let ownership = self.graph.ownership(self.job)?;
        let own = MINIMUM.max(ownership.retained(0) / PARTS);
        let tree = OwnerTree::whole(self, &ownership, Some(minimum.map_or(own, |it| it.max(own / 16))))?;
        let (mut names, mut sums) = (vec![None; tree.owners.len()], FxHashMap::<String, (i64, i64)>::default());
        for id in TOP + 1..tree.owners.len() as u32 {
            let owner = tree.owner(id);
            if is_one_owner(tree.owner(owner.parent).info) {
                continue;
            }
            let Some(path) = self.path(ownership.tree.node[owner.rank as usize], Detail::Pattern)? else { continue };
            let at = path.outermost(path.steps.len() - 1);
            let is_entry = path.container(at).is_some();
            if is_entry || !(is_one_owner(owner.info) || owner.cells > 1 || owner.children.is_empty()) {
                continue;
            }
            let name = self.holder(&path, at).name;
            let mut above = std::iter::successors(Some(owner.parent), |&id| (id > TOP).then(|| tree.owner(id).parent));
            if !above.any(|id| names[id as usize].as_ref() == Some(&name)) {
                let (count, bytes) = sums.entry(name.clone()).or_default();
                (*count, *bytes) = (*count + 1, *bytes + owner.retained as i64);
            }
            names[id as usize] = Some(name);
        }
        let mut owners: Vec<_> =
            sums.into_iter().map(|(holder, (count, bytes))| OwnerSize { holder, count, bytes }).collect();
        owners.sort_by(|one, other| (other.bytes, &one.holder).cmp(&(one.bytes, &other.holder)));
        let totals = ownership.by_type.iter().map(|(type_id, totals)| (*type_id, totals.count, totals.bytes));
        let reachable = Some(ReachableOwners { minimum: tree.minimum, owners });
        Ok(tabulate(self.view, totals, by, reachable, self.graph.completeness()))
    }
}

/// Whether all its entries count towards its own holder. Those of a thread's map count towards their variables.
fn is_one_owner(info: TypeInfo) -> bool {
    info.is_container() && info.kind != TypeKind::ThreadLocalMap
}
