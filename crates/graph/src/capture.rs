//! Copies the graph out of a snapshot in one walk. Addresses become numbers only after the target has resumed.

use std::mem::take;
use std::ops::ControlFlow;
use std::sync::Arc;

use tospace_job::Job;
use tospace_protocol::{Address, Completeness, Root, RootClass};
use tospace_target::own_memory::check_room;

use crate::column::Column;
use crate::ephemerons::Ephemerons;
use crate::numbering::Numbering;
use crate::{Graph, Label, NOWHERE, Node, Static, Stride, WEAK};
use tospace_heap::Starts;
use tospace_heap::walk::{Batch, Entry, walk};
use tospace_heap::{CellKind, EdgeKind, HeapError, HeapView, Shape, TypeId, Types};

/// Marks a weak pointer's value. No address of user space has this bit.
const WEAK_VALUE: u64 = 1 << 63;

/// A graph takes at least so many bytes for each object while it is made, and seldom more than twice the heap's size.
const LEAST_OBJECT_BYTES: u64 = 16;

/// What must be read from the snapshot. [`finish`](Self::finish) it after the target has resumed.
pub struct Capture {
    parts: Vec<Part>,
    roots: Vec<Root>,
    shape: Shape,
    types: Arc<dyn Types>,
    completeness: Completeness,
}

/// The nodes and edges of a stretch of the heap. Indices count from the part's own first.
struct Part {
    starts: Starts,
    forwarders: Vec<(Address, Address)>,

    /// For the batch at hand: implicit edges, each with the index of its entry.
    implicit: Vec<(usize, Address)>,
    tables: Tables,
}

#[derive(Default)]
struct Tables {
    labels: Vec<u32>,
    large: Vec<(Node, TypeId, u64)>,
    first: Vec<u32>,
    values: Vec<u64>,
    strides: Vec<u8>,
    far: Vec<(u32, u64)>,
    soft: Vec<u32>,
    ephemerons: Ephemerons,
}

impl Capture {
    /// Fails if the graph is sure not to fit in memory or in scratch files. Where room is short, it counts the objects.
    pub fn check_room(view: &dyn HeapView, job: &Job) -> Result<(), HeapError> {
        if check_room(view.used_bytes().saturating_mul(2) as usize).is_ok() {
            return Ok(());
        }
        let counted = tospace_heap::histogram(view, job);
        let objects: u64 = counted.iter().flat_map(|it| &it.types).map(|row| row.count as u64).sum();
        job.check()?;
        let bytes = objects * LEAST_OBJECT_BYTES;
        let refusal = |why| format!("a graph of {objects} objects needs over {} MiB, and {why}", bytes >> 20);
        check_room(bytes as usize).map_err(|why| HeapError::NoRoom(refusal(why)))
    }

    pub fn of(view: &dyn HeapView, job: &Job) -> Result<Self, HeapError> {
        Self::check_room(view, job)?;
        let (extents, shape) = (view.extents_with_pointers()?, view.shape());
        let visit = |part: &mut Part, batch: &mut Batch| {
            part.add(batch);
            ControlFlow::Continue(())
        };
        let read = || walk(view, extents, (job, "reading pointers"), || Part::new(shape), visit);
        let (walked, roots) = rayon::join(read, || view.roots());
        let (walked, roots) = (walked?, roots?);
        let (roots, completeness) = (roots.roots, walked.completeness.and(roots.completeness));
        Ok(Self { completeness, parts: walked.parts, roots, shape, types: view.types() })
    }

    pub fn finish(self) -> Result<Graph, HeapError> {
        let Self { parts, roots, shape, types, completeness } = self;
        let total = |length: fn(&Tables) -> usize| parts.iter().map(|part| length(&part.tables)).sum::<usize>();
        within(total(|tables| tables.labels.len()), WEAK - 2, "objects")?;
        within(total(|tables| tables.values.len()), u32::MAX, "pointers")?;

        let (mut starts, mut forwarders, mut large, mut far) = (Starts::new(shape.alignment), vec![], vec![], vec![]);
        let (mut nodes, mut edges, mut edges_before, mut all_tables) = (0, 0, Vec::new(), Vec::new());
        let (mut soft, mut ephemerons) = (Vec::new(), Ephemerons::default());
        for Part { starts: later, forwarders: forwarded, mut tables, .. } in parts {
            starts.append(later);
            forwarders.extend(forwarded);
            large.extend(tables.large.drain(..).map(|(node, type_id, size)| (nodes + node, type_id, size)));
            far.extend(tables.far.drain(..).map(|(edge, offset)| (edges + edge, offset)));
            soft.extend(tables.soft.drain(..).map(|edge| edges + edge));
            ephemerons.append(take(&mut tables.ephemerons), edges);
            edges_before.push(edges);
            (nodes, edges) = (nodes + tables.labels.len() as Node, edges + tables.values.len() as u32);
            all_tables.push(tables);
        }
        let tables = &mut all_tables[..];
        let mut graph = Graph {
            numbering: Numbering::new(starts, shape.alignment, shape.header_before)?,
            labels: Column::join(pieces(tables, |it| &mut it.labels), |_, label| label)?,
            first: Column::join(pieces(tables, |it| &mut it.first), |part, edge| edges_before[part] + edge)?,
            strides: Column::join(pieces(tables, |it| &mut it.strides), |_, stride| stride)?,
            targets: Column::zeroed(0)?,
            large,
            far,
            has_soft: vec![0; (nodes as usize).div_ceil(64)],
            soft,
            roots: Vec::new(),
            statics: Vec::new(),
            forwarders,
            alignment: shape.alignment,
            slot_width: shape.pointers.width.into(),
            header_before: shape.header_before,
            types,
            completeness,
            search: None.into(),
            ownership: None.into(),
        };
        graph.targets = Column::join(pieces(tables, |it| &mut it.values), |_, value| {
            let weak = if value & WEAK_VALUE == 0 { 0 } else { WEAK };
            graph.around(Address(value & !WEAK_VALUE)).map_or(NOWHERE, |node| node | weak)
        })?;
        for index in 0..graph.soft.len() {
            let node = graph.source(graph.soft[index] as usize) as usize;
            graph.has_soft[node / 64] |= 1 << (node % 64);
        }
        add_roots(&mut graph, roots);
        ephemerons.resolve(&mut graph)?;
        Ok(graph)
    }
}

fn add_roots(graph: &mut Graph, roots: Vec<Root>) {
    for root in roots {
        // A word that was found by scanning is believed only if it is exactly an object's address.
        let node = if root.conservative { graph.numbering.at(root.address) } else { graph.around(root.address) };
        let Some(target) = node else { continue };
        if !root.weak {
            graph.roots.push((target, root));
        } else if let Some(class) = root.slot.and_then(|slot| graph.around(slot))
            && graph.targets[graph.edges(class)].contains(&target)
        {
            graph.statics.push(Static { class, target, root });
        }
    }
    graph.statics.sort_by_key(Static::edge);
    // Of the lasting roots, a handle says least about its object.
    graph.roots.sort_by_key(|(_, root)| (root.class(), !matches!(&*root.kind, "thread" | "class")));
    let [first, end] =
        [RootClass::Frame, RootClass::Conservative].map(|class| graph.roots.partition_point(|it| it.1.class() < class));
    graph.roots[first..end].reverse();
}

fn pieces<T>(parts: &mut [Tables], piece: fn(&mut Tables) -> &mut Vec<T>) -> Vec<Vec<T>> {
    parts.iter_mut().map(piece).map(take).collect()
}

fn within(count: usize, limit: u32, what: &str) -> Result<(), HeapError> {
    let message = || format!("the graph is limited to {limit} {what}");
    if count > limit as usize { Err(HeapError::Unsupported(message())) } else { Ok(()) }
}

impl Part {
    fn new(shape: Shape) -> Self {
        let (forwarders, implicit, tables) = Default::default();
        Self { starts: Starts::new(shape.alignment), forwarders, implicit, tables }
    }

    fn add(&mut self, batch: &mut Batch) {
        let (entries, shape) = (batch.entries, batch.shape());
        self.starts.add(entries, |kind| matches!(kind, CellKind::Object(_)));
        self.forwarders.extend(batch.forwarders());
        batch.implicit_references(&mut self.implicit);
        let mut adder =
            Adder { tables: &mut self.tables, shape, entries, implicit: &self.implicit, next: 0, offset: 0 };
        batch.pointers(|index, object, pointer| {
            adder.begin_through(index + 1);
            adder.slot(pointer.slot - object.address);
            let edge = adder.tables.values.len() as u32;
            match pointer.kind {
                EdgeKind::Strong => {}
                EdgeKind::Soft => adder.tables.soft.push(edge),
                _ => adder.tables.ephemerons.note(edge, pointer, shape.pointers.width),
            }
            adder.edge(pointer.value, pointer.kind == EdgeKind::Weak);
        });
        adder.begin_through(entries.len());
    }
}

/// Appends one batch to a part's tables.
struct Adder<'a> {
    tables: &'a mut Tables,
    shape: Shape,
    entries: &'a [Entry],
    /// Those of entries not yet begun.
    implicit: &'a [(usize, Address)],
    /// The first entry not yet begun.
    next: usize,
    /// The offset of the last slot of the object at hand.
    offset: u64,
}

impl Adder<'_> {
    /// Makes the nodes of the entries before `end`, each with its implicit edges.
    #[inline(always)]
    fn begin_through(&mut self, end: usize) {
        while self.next < end {
            let entry = self.entries[self.next];
            if let CellKind::Object(type_id) = entry.kind {
                let label = Label::pack(type_id, entry.size >> self.shape.alignment.trailing_zeros());
                if label == Label::LARGE {
                    self.tables.large.push((self.tables.labels.len() as Node, type_id, entry.size));
                }
                self.tables.labels.push(label);
                self.tables.first.push(self.tables.values.len() as u32);
                self.offset = 0;
            }
            while let Some((&(_, value), rest)) = self.implicit.split_first().filter(|(it, _)| it.0 == self.next) {
                self.implicit = rest;
                self.tables.strides.push(Stride::IMPLICIT);
                self.edge(value, false);
            }
            self.next += 1;
        }
    }

    #[inline]
    fn slot(&mut self, offset: u64) {
        let shift = self.shape.pointers.width.trailing_zeros();
        let distance = offset.wrapping_sub(std::mem::replace(&mut self.offset, offset));
        let stride = distance >> shift;
        if stride < Stride::FAR.into() && stride << shift == distance {
            self.tables.strides.push(stride as u8);
        } else {
            self.tables.far.push((self.tables.values.len() as u32, offset));
            self.tables.strides.push(Stride::FAR);
        }
    }

    /// A damaged value that has the mark of a weak one leads nowhere.
    #[inline]
    fn edge(&mut self, value: Address, weak: bool) {
        self.tables.values.push(value.0.min(!WEAK_VALUE) | if weak { WEAK_VALUE } else { 0 });
    }
}
