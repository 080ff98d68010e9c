//! Copies the graph out of a still heap, in two walks: one numbers the objects, and one reads their pointers.

use std::mem::take;
use std::ops::ControlFlow;
use std::sync::Arc;

use tospace_protocol::Address;
use tospace_target::Job;

use super::column::Column;
use super::numbering::Numbering;
use super::{Graph, Label, NOWHERE, Node, Stride, WEAK};
use crate::starts::Starts;
use crate::walk::{Batch, Entry, gaps, walk};
use crate::{CellKind, Extent, HeapError, HeapView, Parse, RootSet, Shape, TypeId, Types};

/// What must be read while the target stands still. [`finish`](Self::finish) it after the target has gone on.
pub struct Capture {
    numbering: Numbering,
    forwarders: Vec<(Address, Address)>,
    parts: Vec<Part>,
    roots: RootSet,
    shape: Shape,
    types: Arc<dyn Types>,
    complete: bool,
}

/// The nodes and edges of a stretch of the heap. Indices count from the part's own first.
#[derive(Default)]
struct Part {
    labels: Vec<u32>,
    large: Vec<(Node, TypeId, u64)>,
    first: Vec<u32>,
    targets: Vec<Node>,
    strides: Vec<u8>,
    far: Vec<(u32, u64)>,
    /// Edges into the heap that lead to no object's own address: interior pointers, forwarders and damage.
    inexact: Vec<(u32, Address, bool)>,
    /// For the batch at hand: implied edges, each with the index of its entry.
    implied: Vec<(usize, Address)>,
    unreadable: bool,
}

impl Capture {
    pub fn of(view: &dyn HeapView, job: &Job) -> Result<Self, HeapError> {
        let (extents, shape) = (view.extents()?, view.shape());
        if let Some(Parse::Rewriting(why)) =
            extents.iter().map(|extent| extent.parse).find(|parse| matches!(parse, Parse::Rewriting(_)))
        {
            return Err(HeapError::InCollection(why.into()));
        }
        let (numbering, forwarders, complete) = number(view, extents, job)?;
        let visit = |part: &mut Part, batch: &mut Batch| {
            part.add(batch, &numbering, extents);
            ControlFlow::Continue(())
        };
        let read = || walk(view, extents, (job, "reading pointers"), Part::default, visit);
        let (walked, roots) = rayon::join(read, || view.roots());
        let (parts, roots) = (walked?.parts, roots?);
        if parts.iter().map(|part| part.labels.len()).sum::<usize>() != numbering.len() {
            return Err(HeapError::Unsupported("the heap changed while it was read: another process writes it".into()));
        }
        let complete = complete && roots.complete && !parts.iter().any(|part| part.unreadable);
        Ok(Self { numbering, forwarders, parts, roots, shape, types: view.types(), complete })
    }

    pub fn finish(self) -> Result<Graph, HeapError> {
        let Self { numbering, forwarders, mut parts, roots, shape, types, complete } = self;
        let (mut large, mut far, mut inexact) = (Vec::new(), Vec::new(), Vec::new());
        let (mut nodes, mut edges, mut edges_before) = (0, 0u32, Vec::new());
        for part in &mut parts {
            edges_before.push(edges);
            let after = u32::try_from(part.targets.len()).ok().and_then(|count| edges.checked_add(count));
            let after = after.ok_or_else(|| too_many("pointers", u32::MAX))?;
            large.extend(part.large.drain(..).map(|(node, type_id, size)| (nodes + node, type_id, size)));
            far.extend(part.far.drain(..).map(|(edge, offset)| (edges + edge, offset)));
            inexact.extend(part.inexact.drain(..).map(|(edge, value, weak)| (edges + edge, value, weak)));
            (nodes, edges) = (nodes + part.labels.len() as Node, after);
        }
        let mut pieces = |piece: fn(&mut Part) -> &mut Vec<u32>| parts.iter_mut().map(piece).map(take).collect();
        let mut graph = Graph {
            labels: Column::join(pieces(|part| &mut part.labels), |_, label| label)?,
            first: Column::join(pieces(|part| &mut part.first), |part, edge| edges_before[part] + edge)?,
            targets: Column::join(pieces(|part| &mut part.targets), |_, target| target)?,
            strides: Column::join(parts.into_iter().map(|part| part.strides).collect(), |_, stride| stride)?,
            numbering,
            large,
            far,
            roots: Vec::new(),
            forwarders,
            alignment: shape.alignment,
            slot_width: shape.pointers.width.into(),
            header_before: shape.header_before,
            types,
            complete,
            search: None.into(),
            ownership: None.into(),
        };
        for (edge, value, weak) in inexact {
            graph.targets[edge as usize] = graph.around(value).map_or(NOWHERE, |node| target(node, weak));
        }
        // A word that was found by scanning is believed only if it is exactly an object's address.
        let strong = roots.roots.into_iter().filter(|root| !root.weak).filter_map(|root| {
            let node = if root.conservative { graph.numbering.at(root.address) } else { graph.around(root.address) };
            Some((node?, root))
        });
        graph.roots = strong.collect();
        graph.roots.sort_by_key(|(_, root)| root.conservative);
        Ok(graph)
    }
}

type Numbered = (Numbering, Vec<(Address, Address)>, bool);

/// The first walk. It also gives each forwarder's copy, and whether every extent parsed.
fn number(view: &dyn HeapView, extents: &[Extent], job: &Job) -> Result<Numbered, HeapError> {
    let shape = view.shape();
    let begin = || (Starts::new(shape.alignment), Vec::new());
    let walked = walk(view, extents, (job, "numbering objects"), begin, |(starts, forwarders), batch| {
        starts.add(batch.entries, |kind| matches!(kind, CellKind::Object(_)));
        for entry in batch.entries.iter().filter(|entry| matches!(entry.kind, CellKind::Forwarder(_))) {
            forwarders.extend(batch.forwardee(entry).map(|copy| (entry.start + shape.header_before, copy)));
        }
        ControlFlow::Continue(())
    })?;
    let (mut starts, mut forwarders) = begin();
    for (later, mut forwarded) in walked.parts {
        starts.append(later);
        forwarders.append(&mut forwarded);
    }
    let words = starts.runs.iter().flat_map(|run| &run.words);
    if words.map(|word| u64::from(word.count_ones())).sum::<u64>() > u64::from(WEAK - 2) {
        return Err(too_many("objects", WEAK - 2));
    }
    let numbering = Numbering::new(starts, shape.alignment, shape.header_before)?;
    Ok((numbering, forwarders, gaps(&walked.unparsed).is_empty()))
}

fn too_many(what: &str, limit: u32) -> HeapError {
    HeapError::Unsupported(format!("the graph is limited to {limit} {what}: dump this heap as HPROF instead"))
}

#[inline]
fn target(node: Node, weak: bool) -> Node {
    if weak { node | WEAK } else { node }
}

impl Part {
    fn add(&mut self, batch: &mut Batch, numbering: &Numbering, extents: &[Extent]) {
        let (entries, shape) = (batch.entries, batch.shape());
        let mut implied = take(&mut self.implied);
        batch.implied(&mut implied);
        let mut adder = Adder { part: self, numbering, extents, shape, entries, implied: &implied, next: 0, offset: 0 };
        let read = batch.pointers(|index, object, pointer| {
            adder.begin_through(index + 1);
            adder.slot(pointer.slot - object.address);
            adder.edge(pointer.value, pointer.weak);
        });
        adder.begin_through(entries.len());
        self.unreadable |= read.is_err();
        self.implied = implied;
    }
}

/// Appends one batch to a part.
struct Adder<'a> {
    part: &'a mut Part,
    numbering: &'a Numbering,
    extents: &'a [Extent],
    shape: Shape,
    entries: &'a [Entry],
    /// Those of entries not yet begun.
    implied: &'a [(usize, Address)],
    /// The first entry not yet begun.
    next: usize,
    /// The offset of the last slot of the object at hand.
    offset: u64,
}

impl Adder<'_> {
    /// Makes the nodes of the entries before `end`, each with its implied edges.
    #[inline]
    fn begin_through(&mut self, end: usize) {
        while self.next < end {
            let entry = self.entries[self.next];
            if let CellKind::Object(type_id) = entry.kind {
                let label = Label::pack(type_id, entry.size >> self.shape.alignment.trailing_zeros());
                if label == Label::LARGE {
                    self.part.large.push((self.part.labels.len() as Node, type_id, entry.size));
                }
                self.part.labels.push(label);
                self.part.first.push(self.part.targets.len() as u32);
                self.offset = 0;
            }
            while let Some((&(_, value), rest)) = self.implied.split_first().filter(|(it, _)| it.0 == self.next) {
                self.implied = rest;
                self.part.strides.push(Stride::IMPLIED);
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
            self.part.strides.push(stride as u8);
        } else {
            self.part.far.push((self.part.targets.len() as u32, offset));
            self.part.strides.push(Stride::FAR);
        }
    }

    #[inline]
    fn edge(&mut self, value: Address, weak: bool) {
        let node = self.numbering.at(value);
        if node.is_none() {
            let extent = self.extents.get(self.extents.partition_point(|extent| extent.range.end <= value));
            if extent.is_some_and(|extent| extent.range.contains(&value)) {
                self.part.inexact.push((self.part.targets.len() as u32, value, weak));
            }
        }
        self.part.targets.push(node.map_or(NOWHERE, |node| target(node, weak)));
    }
}
