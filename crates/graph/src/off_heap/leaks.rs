//! Suspects that take little of the heap, and own much outside it.

use bytesize::ByteSize;
use indicatif::HumanCount;
use tospace_heap::{HeapError, Level};
use tospace_protocol::{Suspect, SuspectKind, TypeCount};

use super::{ALLOCATOR, OwnerGroup, Share};
use crate::analysis::Analysis;
use crate::path::Detail;
use crate::retained::Ownership;

/// Such a suspect owns this many bytes, and one part in [`PARTS`] of all that is reachable, on the heap and off it.
const LEAST: u64 = 16 << 20;
const PARTS: u64 = 10;

impl Analysis<'_> {
    /// Of the `shares` that are in no other suspect. `off_heap` is the sum of all.
    pub(crate) fn off_heap_suspects(
        &self,
        ownership: &Ownership,
        mut shares: Vec<Share>,
        off_heap: u64,
    ) -> Result<Vec<Suspect>, HeapError> {
        let reachable = ownership.retained(0);
        let least = LEAST.max(reachable.saturating_add(off_heap) / PARTS);
        // What a pool has not handed out is nobody's leak.
        shares.iter_mut().filter(|share| share.level == Level::Pool).for_each(|share| share.bytes -= share.unused);
        if shares.iter().map(|share| share.bytes).sum::<u64>() < least {
            return Ok(Vec::new());
        }
        let groups = self.owner_groups(&shares)?;
        let suspect = |OwnerGroup { row, members, largest }| {
            let path = self.path(largest.1, Detail::Instance)?.expect("an owner is reachable");
            let own = members.iter().map(|&node| self.graph.type_and_size(node).1).sum();
            // The owners' own bytes, as what they retain may count in another suspect.
            let items = TypeCount::new(row.type_name.clone(), row.count, own);
            let (count, amount) = (HumanCount(row.count), ByteSize(row.bytes).display().iec());
            let kind = match row.count {
                1 => SuspectKind::Object,
                _ if path.container(path.steps.len() - 1).is_some() => SuspectKind::Collection,
                _ => SuspectKind::Group,
            };
            let summary = match &*row.holder {
                ALLOCATOR => format!(
                    "{amount} off the heap was taken from {count} {} and is in no reachable buffer: buffers were dropped \
                     without being released, or the pool's caches have it",
                    row.type_name
                ),
                holder => format!("{count} {} ({amount} off the heap) held by {holder}", row.type_name),
            };
            Ok(Suspect {
                kind,
                summary,
                retained: own,
                share: own as f64 / reachable as f64,
                off_heap: Some(row.bytes),
                address: row.address,
                type_name: row.type_name,
                holder: row.holder,
                contents: vec![items.clone()],
                items,
                expression: path.expression(),
                path: path.links(),
                root: path.root,
            })
        };
        groups.into_iter().take_while(|group| group.row.bytes >= least).map(suspect).collect()
    }
}
