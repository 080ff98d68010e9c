//! An ephemeron's edge is strong if its holder and all its keys are reachable without it, and weak if not.

use std::ops::Range;

use rustc_hash::FxHashMap;
use tospace_protocol::Address;

use crate::column::Column;
use crate::{Graph, NOWHERE, Node, WEAK};
use tospace_heap::walk::Pointer;
use tospace_heap::{EdgeKind, HeapError};

/// An object with more edges than this is scanned after all others, as what it holds is seldom needed.
const MANY_EDGES: usize = 4096;

#[derive(Default)]
pub(crate) struct Ephemerons {
    /// Each edge, with the addresses of its keys' slots.
    edges: Vec<(u32, Range<Address>)>,
    /// Every weak slot with its edge. The keys are among them.
    weak_slots: Vec<(Address, u32)>,
}

impl Ephemerons {
    #[cold]
    pub fn note(&mut self, edge: u32, pointer: Pointer, slot_width: u8) {
        match pointer.kind {
            EdgeKind::Weak => self.weak_slots.push((pointer.slot, edge)),
            EdgeKind::Ephemeron { first_key, keys } => {
                let start = pointer.slot.offset(i64::from(first_key) * i64::from(slot_width));
                self.edges.push((edge, start..start + u64::from(keys) * u64::from(slot_width)));
            }
            EdgeKind::Strong | EdgeKind::Soft => {}
        }
    }

    /// Adds those of a later part of the heap, whose edges count from `first_edge`.
    pub fn append(&mut self, later: Self, first_edge: u32) {
        self.edges.extend(later.edges.into_iter().map(|(edge, keys)| (first_edge + edge, keys)));
        self.weak_slots.extend(later.weak_slots.into_iter().map(|(slot, edge)| (slot, first_edge + edge)));
    }

    pub fn weak_edges(&self) -> impl Iterator<Item = u32> {
        self.weak_slots.iter().map(|&(_, edge)| edge)
    }

    /// Marks from the roots as a collector does, and makes weak the edges that it never gets to follow.
    /// It ends once it has followed them all, and else costs one pass over the reachable graph.
    pub fn resolve(mut self, graph: &mut Graph) -> Result<(), HeapError> {
        self.edges.retain(|&(edge, _)| graph.targets[edge as usize] != NOWHERE);
        if self.edges.is_empty() {
            return Ok(());
        }
        self.weak_slots.sort_unstable();
        // For each ephemeron, how many of its holder and its keys are yet to be marked; for each of those, who waits.
        let (mut unmarked, mut waiting) = (Vec::new(), FxHashMap::<Node, Vec<usize>>::default());
        let mut is_awaited = vec![0u64; graph.len().div_ceil(64)];
        for (index, (edge, keys)) in self.edges.iter().enumerate() {
            let [first, end] = [keys.start, keys.end].map(|at| self.weak_slots.partition_point(|it| it.0 < at));
            let keys = self.weak_slots[first..end].iter().map(|&(_, edge)| graph.targets[edge as usize]);
            unmarked.push(0);
            for node in keys.filter(|&key| key != NOWHERE).map(|key| key & !WEAK).chain([graph.source(*edge as usize)])
            {
                waiting.entry(node).or_default().push(index);
                is_awaited[node as usize / 64] |= 1 << (node % 64);
                unmarked[index] += 1;
            }
            graph.targets[*edge as usize] |= WEAK;
        }
        let mut marker = Marker { marks: vec![0; is_awaited.len()], stack: Column::zeroed(graph.len())?, depth: 0 };
        graph.roots.iter().for_each(|&(node, _)| marker.mark(node));
        let (mut deferred, mut unfollowed) = (Vec::<Range<usize>>::new(), self.edges.len());
        while unfollowed > 0 {
            let Some(node) = marker.pop() else {
                let Some(edges) = deferred.pop() else { break };
                graph.targets[edges].iter().for_each(|&target| marker.mark(target));
                continue;
            };
            match graph.edges(node) {
                edges if edges.len() > MANY_EDGES => deferred.push(edges),
                edges => graph.targets[edges].iter().for_each(|&target| marker.mark(target)),
            }
            if is_awaited[node as usize / 64] >> (node % 64) & 1 == 0 {
                continue;
            }
            for &index in &waiting[&node] {
                unmarked[index] -= 1;
                if unmarked[index] == 0 {
                    let target = &mut graph.targets[self.edges[index].0 as usize];
                    *target &= !WEAK;
                    marker.mark(*target);
                    unfollowed -= 1;
                }
            }
        }
        Ok(())
    }
}

struct Marker {
    marks: Vec<u64>,
    stack: Column<Node>,
    depth: usize,
}

impl Marker {
    #[inline]
    fn mark(&mut self, node: Node) {
        if node < WEAK && self.marks[node as usize / 64] >> (node % 64) & 1 == 0 {
            self.marks[node as usize / 64] |= 1 << (node % 64);
            self.stack[self.depth] = node;
            self.depth += 1;
        }
    }

    #[inline]
    fn pop(&mut self) -> Option<Node> {
        self.depth = self.depth.checked_sub(1)?;
        Some(self.stack[self.depth])
    }
}
