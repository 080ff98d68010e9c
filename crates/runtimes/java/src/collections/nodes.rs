//! Collections that link their entries.

use tospace_heap::Object;

use super::{Visited, Visitor};
use crate::reader::damaged;
use crate::{Basic, Objects, Reader, Result};

/// A red-black tree of 2^31 nodes is no deeper.
const MOST_LEVELS: usize = 64;
/// The `hash` of a `ConcurrentHashMap`'s bucket that has moved to the next table, and of one that is a tree.
const MOVED: i64 = -1;
const TREE_BIN: i64 = -2;

impl<O: Objects> Reader<O> {
    /// The key and the value in a node; `None` if it holds no entry at present.
    pub(crate) fn node_entry(&self, node: &Object) -> Result<Option<(Option<u64>, u64)>> {
        let class = self.class(node.type_id)?;
        let reference = |name| {
            let field = class.library_field(name).filter(|field| field.basic == Basic::Reference);
            field.map(|field| self.objects.bits(node, field)).transpose()
        };
        if let Some(item) = reference("item")? {
            // In a `LinkedTransferQueue` a consumer waits in a node too, and on JDK 8 a spent node is its own item.
            let is_request = self.member(node, "isData")?.is_some_and(|(_, bits)| bits == 0);
            return Ok((item != 0 && item != node.address.0 && !is_request).then_some((None, item)));
        }
        let Some(value) = reference("value")?.or(reference("val")?) else { return Ok(None) };
        Ok(match (reference("key")?, reference("referent")?) {
            // The concurrent maps have no nulls: these nodes are headers, markers and removed entries.
            (Some(key), _) if (key == 0 || value == 0) && class.name.starts_with("java.util.concurrent.") => None,
            (Some(key), _) => Some((Some(key), value)),
            (None, None | Some(0)) => None,
            (None, Some(key)) => Some((Some(self.unmask(key, "java.util.WeakHashMap", "NULL_KEY")?), value)),
        })
    }

    /// Shows `each` the nodes from `first` on. One that links to itself ends the chain, as in the concurrent queues.
    pub(super) fn visit_chain(
        &self,
        first: Option<Object>,
        link: &str,
        each: &mut dyn FnMut(&Object) -> Visited,
    ) -> Visited {
        // Brent's method: a cycle comes back to the node at the last power of two.
        let (mut next, mut earlier, mut steps) = (first, None, 0u64);
        while let Some(node) = next {
            if earlier == next {
                return Err(damaged(node.address, "the nodes of a collection form a cycle, as after a race").into());
            }
            steps += 1;
            earlier = if steps.is_power_of_two() { next } else { earlier };
            each(&node)?;
            next = self.follow(&node, link)?.filter(|next| *next != node);
        }
        Ok(())
    }

    pub(super) fn visit_nodes(&self, first: Option<Object>, link: &str, each: Visitor<'_>) -> Visited {
        self.visit_chain(first, link, &mut |node| {
            self.node_entry(node)?.map_or(Ok(()), |(key, value)| each(key, value))
        })
    }

    pub(super) fn visit_queue(&self, queue: &Object, field: &str, each: Visitor<'_>) -> Visited {
        let mut first = self.follow(queue, field)?;
        if self.is_instance(queue, "java.util.concurrent.ConcurrentLinkedDeque") {
            // Its `head` may lag behind additions at the front.
            self.visit_chain(first, "prev", &mut |node| {
                first = Some(*node);
                Ok(())
            })?;
        }
        self.visit_nodes(first, "next", each)
    }

    pub(super) fn visit_tree(&self, map: &Object, each: Visitor<'_>) -> Visited {
        // The count is updated after a node is linked.
        let (mut left, mut next, mut above) = (self.count(map, "size")? + 1, self.follow(map, "root")?, Vec::new());
        while above.len() <= MOST_LEVELS {
            if let Some(node) = next {
                above.push(node);
                next = self.follow(&node, "left")?;
                continue;
            }
            let Some(node) = above.pop() else { return Ok(()) };
            let Some(fewer) = left.checked_sub(1) else { break };
            each(Some(self.reference(&node, "key")?), self.reference(&node, "value")?)?;
            (left, next) = (fewer, self.follow(&node, "right")?);
        }
        Err(damaged(map.address, "the nodes of a TreeMap form no tree, as after a race").into())
    }

    /// While the table grows, the entries of a bucket that has moved are in two buckets of the next table.
    pub(super) fn visit_concurrent_bucket(&self, bucket: u64, index: u64, buckets: u64, each: Visitor<'_>) -> Visited {
        let Some(node) = self.referent(bucket)? else { return Ok(()) };
        match self.integer(&node, "hash")? {
            MOVED => {
                // Each table is twice the last, which bounds the recursion.
                let table =
                    self.follow(&node, "nextTable")?.filter(|it| self.array(it).is_ok_and(|it| it.1 == 2 * buckets));
                let table =
                    table.ok_or_else(|| damaged(node.address, "a ConcurrentHashMap's next table is missing"))?;
                [index, index + buckets].into_iter().try_for_each(|index| {
                    let bucket = self.elements(&table, index..index + 1)?.pop().unwrap_or(0);
                    self.visit_concurrent_bucket(bucket, index, 2 * buckets, each)
                })
            }
            TREE_BIN => self.visit_nodes(self.follow(&node, "first")?, "next", each),
            _ => self.visit_nodes(Some(node), "next", each),
        }
    }
}
