//! The dominator tree, by Semi-NCA (Georgiadis, Tarjan and Werneck), in 16 bytes a node and 8 a cross edge.
//!
//! Most objects have one referrer, which is their parent in the search. So no reverse graph is built: only edges that
//! are not in the search tree are kept. Everything past the search is indexed by *rank*, the order of first visit.
//! Rank 0 is a root above all roots.

use rayon::prelude::*;
use tospace_job::Job;

use crate::column::Column;
use crate::{Graph, Node, WEAK};
use tospace_heap::HeapError;

pub(crate) type Rank = u32;

/// Two numbers for each rank, which every stage uses for its own ends.
pub(crate) type Scratch = Column<[u32; 2]>;

const STAGE: &str = "finding dominators";
/// Steps between two reports of progress.
const STRIDE: usize = 1 << 16;

pub(crate) struct Dominators {
    /// The number of ranks, which is one more than that of reachable nodes.
    pub len: usize,
    /// The node of each rank but 0.
    pub node: Column<Node>,
    /// The immediate dominator of each rank, which is a lower one.
    pub idom: Column<Rank>,
}

impl Dominators {
    pub fn of(graph: &Graph, job: &Job) -> Result<(Self, Scratch), HeapError> {
        let size = graph.len() + 1;
        let (mut node, mut parent, mut scratch) =
            (Column::prefaulted(size)?, Column::prefaulted(size)?, Column::prefaulted(size)?);
        let (len, mut crossings) = search(graph, &mut node, &mut parent, &mut scratch, job)?;
        // The search's map from node to rank has served. Its place takes the map from rank to node.
        node.par_iter_mut().zip(&scratch[..len]).for_each(|(node, visit)| *node = visit[0]);
        crossings.par_sort_unstable_by_key(|crossing| std::cmp::Reverse(crossing.to));
        semidominators(&parent[..len], &mut scratch[..len], &mut crossings, job)?;
        nearest_common_ancestors(&mut parent[..len], &mut scratch[..len], &crossings, job)?;
        Ok((Self { len, node, idom: parent }, scratch))
    }
}

/// An edge that is not in the search tree.
#[derive(Clone, Copy)]
struct Crossing {
    to: Rank,
    /// Its source, and later the semidominator of `to`.
    from: Rank,
}

/// In place of the rank of a root's object, before and after its visit.
const UNVISITED_ROOT: Rank = Rank::MAX - 1;
const VISITED_ROOT: Rank = Rank::MAX;

/// Depth first. `visits` holds each rank's node and next edge, so `parent` is all the stack that is needed.
///
/// An edge to a root's object changes no dominator, and is left out. In some heaps those are half of all edges.
fn search(
    graph: &Graph,
    rank_of: &mut [Rank],
    parent: &mut [Rank],
    visits: &mut [[u32; 2]],
    job: &Job,
) -> Result<(usize, Vec<Crossing>), HeapError> {
    let (targets, mut len, mut crossings) = (&graph.targets[..], 1, Vec::new());
    graph.roots.iter().for_each(|&(root, _)| rank_of[root as usize] = UNVISITED_ROOT);
    for &(root, _) in &graph.roots {
        if std::mem::replace(&mut rank_of[root as usize], VISITED_ROOT) == VISITED_ROOT {
            continue;
        }
        (parent[len], visits[len][0]) = (0, root);
        // The rank at hand, and those of its edges that are left.
        let (mut at, mut edges) = (len as Rank, graph.edges(root));
        len += 1;
        while at != 0 {
            let Some(edge) = edges.next() else {
                at = parent[at as usize];
                let [node, edge] = visits[at as usize];
                edges = edge as usize..graph.edges(node).end;
                continue;
            };
            let target = targets[edge];
            if target >= WEAK {
                continue;
            }
            let to = rank_of[target as usize];
            if to == 0 {
                visits[at as usize][1] = edges.start as u32;
                (rank_of[target as usize], parent[len], visits[len][0]) = (len as Rank, at, target);
                (at, edges) = (len as Rank, graph.edges(target));
                len += 1;
                if len % STRIDE == 0 {
                    job.advance(STAGE, len as u64, 2 * graph.len() as u64)?;
                }
            } else if to < UNVISITED_ROOT && to != at && parent[to as usize] != at {
                // A loop, or a second edge from the parent, changes no dominator.
                crossings.push(Crossing { to, from: at });
            }
        }
    }
    Ok((len, crossings))
}

/// Leaves in the first crossing to each rank its semidominator. With no crossing, that is the parent.
///
/// `forest` holds, for each rank that is done, an ancestor and the least semidominator on the way up to it.
fn semidominators(
    parent: &[Rank],
    forest: &mut [[Rank; 2]],
    mut crossings: &mut [Crossing],
    job: &Job,
) -> Result<(), HeapError> {
    for rank in (1..parent.len()).rev() {
        let mut semi = parent[rank];
        let count = crossings.iter().take_while(|crossing| crossing.to as usize == rank).count();
        if let Some(own) = crossings.split_off_mut(..count).filter(|own| !own.is_empty()) {
            for crossing in own.iter() {
                let mut at = crossing.from;
                while at as usize > rank {
                    // Path halving, which needs no stack.
                    let [mut ancestor, mut least] = forest[at as usize];
                    if ancestor as usize > rank {
                        let above = forest[ancestor as usize];
                        [ancestor, least] = [above[0], least.min(above[1])];
                        forest[at as usize] = [ancestor, least];
                    }
                    (semi, at) = (semi.min(least), ancestor);
                }
                semi = semi.min(at);
            }
            own[0].from = semi;
        }
        forest[rank] = [parent[rank], semi];
        if rank % STRIDE == 0 {
            job.advance(STAGE, (2 * parent.len() - rank) as u64, 2 * parent.len() as u64)?;
        }
    }
    Ok(())
}

/// Turns each parent into the immediate dominator: its nearest dominator that is not below the semidominator.
///
/// Climbing one dominator at a time is quadratic on a long list whose items an array holds too. So `jumps` holds each
/// rank's depth and a skew-binary jump pointer (Myers), which make a climb logarithmic.
fn nearest_common_ancestors(
    idom: &mut [Rank],
    jumps: &mut [[u32; 2]],
    crossings: &[Crossing],
    job: &Job,
) -> Result<(), HeapError> {
    let mut semis = crossings.chunk_by(|one, next| one.to == next.to).rev().map(|own| own[0]).peekable();
    jumps[0] = [0, 0];
    for rank in 1..idom.len() {
        let mut at = idom[rank];
        if let Some(Crossing { from: semi, .. }) = semis.next_if(|crossing| crossing.to as usize == rank) {
            while at > semi {
                let jump = jumps[at as usize][1];
                at = if jump > semi { jump } else { idom[at as usize] };
            }
            idom[rank] = at;
        }
        let [depth, jump] = jumps[at as usize];
        let [jump_depth, far] = jumps[jump as usize];
        let is_even = depth - jump_depth == jump_depth - jumps[far as usize][0];
        jumps[rank] = [depth + 1, if is_even { far } else { at }];
        if rank % STRIDE == 0 {
            job.check()?;
        }
    }
    Ok(())
}
