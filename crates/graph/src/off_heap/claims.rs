//! Dividing native memory among the objects that claim it.

use std::ops::Range;

use rangemap::RangeSet;
use tospace_heap::{Claim, HeapError, Level, MallocBlocks, OffHeap};
use tospace_protocol::{Address, Completeness};

use crate::{Analysis, Node};

/// The bytes of one claim that no other has a better right to.
#[derive(Clone, Copy)]
pub(crate) struct Share {
    pub node: Node,
    pub kind: &'static str,
    pub level: Level,
    pub is_reachable: bool,
    pub bytes: u64,
    pub unused: u64,
}

pub(crate) struct Shares {
    pub all: Vec<Share>,
    /// All that is claimed.
    pub taken: RangeSet<Address>,
    pub completeness: Completeness,
}

impl Shares {
    pub fn none() -> Self {
        Self { all: Vec::new(), taken: RangeSet::new(), completeness: Completeness::COMPLETE }
    }

    /// Gives a node what is left of its claim.
    pub fn take(&mut self, node: Node, is_reachable: bool, claim: Claim) {
        let Claim { kind, range, level, unused, elsewhere } = claim;
        let bytes: u64 = self.taken.gaps(&range).map(|Range { start, end }| end - start).sum();
        if bytes > 0 {
            self.taken.insert(range);
            self.all.push(Share {
                node,
                kind,
                level,
                is_reachable,
                bytes: bytes + elsewhere,
                unused: unused.min(bytes),
            });
        }
    }
}

impl Analysis<'_> {
    /// The shares of `nodes`, each of which comes with whether it is reachable.
    pub(crate) fn shares(
        &self,
        (runtime, malloc): (&dyn OffHeap, &dyn MallocBlocks),
        nodes: impl IntoIterator<Item = (Node, bool)>,
    ) -> Result<Shares, HeapError> {
        let (mut shares, mut claims, mut own, mut failures) = (Shares::none(), Vec::new(), Vec::new(), None);
        for (node, is_reachable) in nodes {
            self.job.check()?;
            if let Err(error) = runtime.claims(&self.graph.object(node), malloc, &mut own) {
                failures.get_or_insert((0u64, error)).0 += 1;
            }
            let holds = |claim: &Claim| !claim.range.is_empty() && (is_reachable || claim.level != Level::Pool);
            claims.extend(own.drain(..).filter(holds).map(|claim| (node, is_reachable, claim)));
        }
        claims.sort_by_key(|(node, is_reachable, claim)| (claim.level, !is_reachable, claim.unused, *node));
        claims.into_iter().for_each(|(node, is_reachable, claim)| shares.take(node, is_reachable, claim));
        if let Some((count, first)) = failures {
            shares.completeness.lack(format_args!("what {count} objects own off the heap is not known: {first}"));
        }
        Ok(shares)
    }
}
