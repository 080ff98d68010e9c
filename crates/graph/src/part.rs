//! What one task of the walk copies of the graph: a word for each object and one for each pointer.

use tospace_heap::walk::{Batch, Entry};
use tospace_heap::{CellKind, EdgeKind, HeapError, Shape, Starts, TypeId};
use tospace_protocol::Address;

use crate::column::Stack;
use crate::ephemerons::Ephemerons;
use crate::{Label, Node, Stride};

/// Edges are gathered in a buffer of this length, which stays in the first-level cache.
const BUFFERED: usize = 1024;

/// An edge's [`Stride`] below the address that it leads to. No heap lies high enough to need those bits.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(crate) struct RawEdge(u64);

impl RawEdge {
    /// A damaged pointer that does not fit leads nowhere.
    #[inline(always)]
    fn new(target: Address, stride: u8) -> Self {
        let fits = target.0 >> (64 - Stride::BITS) == 0;
        Self(if fits { target.0 << Stride::BITS } else { 0 } | u64::from(stride))
    }

    #[inline(always)]
    pub fn target(self) -> Address {
        Address(self.0 >> Stride::BITS)
    }

    #[inline(always)]
    pub fn stride(self) -> u8 {
        self.0 as u8 % (1 << Stride::BITS)
    }
}

/// The nodes and edges of a stretch of the heap. Indices count from the part's own first.
pub(crate) struct Part {
    /// Each node's label and first edge.
    pub nodes: Stack<[u32; 2]>,
    pub edges: Stack<RawEdge>,
    pub aside: Aside,
    /// For the batch at hand: implicit edges, each with the index of its entry.
    implicit: Vec<(usize, Address)>,
    /// For the batch at hand: the edge after each entry's last, or 0 if it has none.
    ends: Vec<u32>,
}

/// What does not fit in the words.
pub(crate) struct Aside {
    pub starts: Starts,
    pub forwarders: Vec<(Address, Address)>,
    pub large: Vec<(Node, TypeId, u64)>,
    pub far: Vec<(u32, u64)>,
    pub soft: Vec<u32>,
    pub ephemerons: Ephemerons,
}

impl Aside {
    pub fn new(shape: Shape) -> Self {
        let (forwarders, large, far, soft, ephemerons) = Default::default();
        Self { starts: Starts::new(shape.alignment), forwarders, large, far, soft, ephemerons }
    }

    /// Adds that of a later part, which has so many nodes and edges before it.
    pub fn append(&mut self, later: Self, nodes: Node, edges: u32) {
        self.starts.append(later.starts);
        self.forwarders.extend(later.forwarders);
        self.large.extend(later.large.into_iter().map(|(node, type_id, size)| (nodes + node, type_id, size)));
        self.far.extend(later.far.into_iter().map(|(edge, offset)| (edges + edge, offset)));
        self.soft.extend(later.soft.into_iter().map(|edge| edges + edge));
        self.ephemerons.append(later.ephemerons, edges);
    }
}

impl Part {
    pub fn new(shape: Shape, expected_nodes: usize) -> Result<Self, HeapError> {
        let (nodes, edges) = (Stack::with_capacity(expected_nodes)?, Stack::with_capacity(expected_nodes * 3 / 2)?);
        Ok(Self { nodes, edges, aside: Aside::new(shape), implicit: Vec::new(), ends: Vec::new() })
    }

    pub fn add(&mut self, batch: &mut Batch) -> Result<(), HeapError> {
        let first_edge = self.edges.len() as u32;
        self.aside.starts.add(batch.entries, |kind| matches!(kind, CellKind::Object(_)));
        self.aside.forwarders.extend(batch.forwarders());
        self.add_edges(batch)?;
        self.add_nodes(batch.entries, batch.shape(), first_edge)
    }

    fn add_edges(&mut self, batch: &mut Batch) -> Result<(), HeapError> {
        batch.implicit_references(&mut self.implicit);
        self.ends.clear();
        self.ends.resize(batch.entries.len(), 0);
        let (width, aside) = (batch.shape().pointers.width, &mut self.aside);
        let mut adder = Adder {
            buffer: [RawEdge(0); BUFFERED],
            buffered: 0,
            count: self.edges.len() as u32,
            edges: &mut self.edges,
            outcome: Ok(()),
            ends: &mut self.ends,
            implicit: &self.implicit,
            next_implicit: 0,
        };
        let (mut last_index, mut last_slot) = (usize::MAX, Address::NULL);
        batch.pointers(
            #[inline(always)]
            |index, object, pointer| {
                if index >= adder.next_implicit {
                    adder.implicit_through(index);
                }
                let previous = if index == last_index { last_slot } else { object.address };
                (last_index, last_slot) = (index, pointer.slot);
                // A distance that is no whole number of slots gets high bits.
                let mut stride = pointer.slot.0.wrapping_sub(previous.0).rotate_right(width.trailing_zeros());
                if stride >= Stride::FAR.into() {
                    aside.far.push((adder.count, pointer.slot - object.address));
                    stride = Stride::FAR.into();
                }
                match pointer.kind {
                    EdgeKind::Strong => {}
                    EdgeKind::Soft => aside.soft.push(adder.count),
                    _ => aside.ephemerons.note(adder.count, pointer, width),
                }
                adder.push(index, RawEdge::new(pointer.value, stride as u8));
            },
        );
        adder.implicit_through(usize::MAX);
        adder.flush();
        adder.outcome
    }

    fn add_nodes(&mut self, entries: &[Entry], shape: Shape, mut first_edge: u32) -> Result<(), HeapError> {
        for (entry, &end) in entries.iter().zip(&self.ends) {
            let CellKind::Object(type_id) = entry.kind else { continue };
            let label = Label::pack(type_id, entry.size >> shape.alignment.trailing_zeros());
            if label == Label::LARGE {
                self.aside.large.push((self.nodes.len() as Node, type_id, entry.size));
            }
            self.nodes.push([label, first_edge])?;
            first_edge = first_edge.max(end);
        }
        Ok(())
    }
}

/// Appends the edges of one batch. An object's implicit ones come first.
struct Adder<'a> {
    buffer: [RawEdge; BUFFERED],
    buffered: usize,
    /// With those in the buffer. If it wraps, the graph is refused.
    count: u32,
    edges: &'a mut Stack<RawEdge>,
    outcome: Result<(), HeapError>,
    ends: &'a mut [u32],
    /// Those not yet added. No entry before `next_implicit` has one.
    implicit: &'a [(usize, Address)],
    next_implicit: usize,
}

impl Adder<'_> {
    #[inline(always)]
    fn push(&mut self, index: usize, edge: RawEdge) {
        self.buffer[self.buffered % BUFFERED] = edge;
        (self.buffered, self.count) = (self.buffered + 1, self.count.wrapping_add(1));
        self.ends[index] = self.count;
        if self.buffered == BUFFERED {
            self.flush();
        }
    }

    #[cold]
    fn flush(&mut self) {
        let buffered = &self.buffer[..std::mem::take(&mut self.buffered)];
        if self.outcome.is_ok() {
            self.outcome = self.edges.extend(buffered);
        }
    }

    #[inline(never)]
    fn implicit_through(&mut self, last: usize) {
        while let Some((&(index, target), rest)) = self.implicit.split_first().filter(|(it, _)| it.0 <= last) {
            self.implicit = rest;
            self.push(index, RawEdge::new(target, Stride::IMPLICIT));
        }
        self.next_implicit = self.implicit.first().map_or(usize::MAX, |it| it.0);
    }
}
