//! Copies the graph out of a snapshot in one walk. Addresses become numbers only after the target has resumed.

use std::ops::ControlFlow;
use std::sync::Arc;

use rayon::prelude::*;
use tospace_job::Job;
use tospace_protocol::{Completeness, Root, RootClass};
use tospace_target::own_memory::check_room;

use crate::column::Column;
use crate::numbering::Numbering;
use crate::part::{Aside, Part};
use crate::{Graph, NOWHERE, Static, WEAK};
use tospace_heap::walk::{Batch, walk};
use tospace_heap::{HeapError, HeapView, Shape, Types};

/// A part's first room is for one object in so many bytes of the heap: there are some 32 parts, and 32 bytes to an object.
const HEAP_BYTES_A_NODE: u64 = 32 * 32;
/// Edges that one worker numbers at a time. One array may have most of them.
const CHUNK: usize = 1 << 18;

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
        let expected_nodes = (view.used_bytes() / HEAP_BYTES_A_NODE) as usize;
        // A part that fails ends the walk, and so is the last.
        let visit = |part: &mut Result<Part, HeapError>, batch: &mut Batch| {
            if let Ok(Err(error)) = part.as_mut().map(|part| part.add(batch)) {
                *part = Err(error);
            }
            if part.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        };
        let read = || walk(view, extents, (job, "reading pointers"), || Part::new(shape, expected_nodes), visit);
        let (walked, roots) = rayon::join(read, || view.roots());
        let (walked, roots) = (walked?, roots?);
        let (roots, completeness) = (roots.roots, walked.completeness.and(roots.completeness));
        let parts = walked.parts.into_iter().collect::<Result<_, _>>()?;
        Ok(Self { completeness, parts, roots, shape, types: view.types() })
    }

    pub fn finish(self) -> Result<Graph, HeapError> {
        let Self { parts, roots, shape, types, completeness } = self;
        within(parts.iter().map(|part| part.nodes.len()).sum(), WEAK - 2, "objects")?;
        within(parts.iter().map(|part| part.edges.len()).sum(), u32::MAX, "pointers")?;

        let (mut aside, mut node_parts, mut edge_parts) = (Aside::new(shape), Vec::new(), Vec::new());
        let (mut nodes, mut edges) = (0, 0);
        for part in parts {
            aside.append(part.aside, nodes as u32, edges as u32);
            let edges_before = edges as u32;
            (nodes, edges) = (nodes + part.nodes.len(), edges + part.edges.len());
            node_parts.push((part.nodes, edges_before));
            edge_parts.push(part.edges);
        }
        let Aside { starts, forwarders, large, far, soft, ephemerons } = aside;

        // Each part is freed as soon as it is copied.
        let (mut labels, mut first) = (Column::zeroed(nodes)?, Column::zeroed(nodes)?);
        let lengths = || node_parts.iter().map(|(nodes, _)| nodes.len());
        let places = (labels.parts(lengths()), first.parts(lengths()), node_parts);
        let join = || {
            places.into_par_iter().for_each(|(labels, first, (part, edges_before))| {
                for ((label, first), node) in labels.iter_mut().zip(first).zip(&*part) {
                    [*label, *first] = [node[0], edges_before + node[1]];
                }
            });
        };
        let (numbering, ()) = rayon::join(|| Numbering::new(starts, shape.alignment, shape.header_before), join);
        let mut graph = Graph {
            numbering: numbering?,
            labels,
            first,
            strides: Column::zeroed(0)?,
            targets: Column::zeroed(0)?,
            large,
            far,
            has_soft: vec![0; nodes.div_ceil(64)],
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

        let (mut targets, mut strides) = (Column::zeroed(edges)?, Column::zeroed(edges)?);
        let lengths = || edge_parts.iter().map(|part| part.len());
        let places = (targets.parts(lengths()), strides.parts(lengths()), edge_parts);
        places.into_par_iter().with_max_len(1).for_each(|(targets, strides, part)| {
            let chunks = (targets.par_chunks_mut(CHUNK), strides.par_chunks_mut(CHUNK), part.par_chunks(CHUNK));
            chunks.into_par_iter().for_each(|(targets, strides, edges)| {
                for ((target, stride), edge) in targets.iter_mut().zip(strides).zip(edges) {
                    (*target, *stride) = (graph.around(edge.target()).unwrap_or(NOWHERE), edge.stride());
                }
            });
        });
        ephemerons.weak_edges().for_each(|edge| targets[edge as usize] |= WEAK);
        (graph.targets, graph.strides) = (targets, strides);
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

fn within(count: usize, limit: u32, what: &str) -> Result<(), HeapError> {
    let message = || format!("the graph is limited to {limit} {what}");
    if count > limit as usize { Err(HeapError::Unsupported(message())) } else { Ok(()) }
}
