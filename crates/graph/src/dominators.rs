//! The dominator tree, by Semi-NCA (Georgiadis, Tarjan and Werneck), in 16 bytes a node and 8 a cross edge.
//!
//! Most objects have one referrer, which is their parent in the search. So no reverse graph is built: only edges that
//! are not in the search tree are kept. Everything past the search is indexed by *rank*, the order of first visit.
//! Rank 0 is a root above all roots.

use rayon::prelude::*;
use tospace_job::Job;

use crate::column::{Column, Stack};
use crate::{Graph, Node, WEAK};
use tospace_heap::HeapError;

pub(crate) type Rank = u32;

/// Two numbers for each rank, which every stage uses for its own ends.
pub(crate) type Scratch = Column<[u32; 2]>;

const STAGE: &str = "finding dominators";
/// Steps between two reports of progress.
const STRIDE: usize = 1 << 16;
/// So many edges of an array are loaded into the cache at once.
const PREFETCHED: usize = 32;
/// A climb of more steps than this is worth jump pointers.
const SHORT_CLIMB: usize = if cfg!(test) { 2 } else { 16 };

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
        let (mut node, mut parent, mut scratch): (_, _, Scratch) =
            (Column::prefaulted(size)?, Column::prefaulted(size)?, Column::prefaulted(size)?);
        let (len, mut crossings) = search(graph, scratch.as_flattened_mut(), &mut node, &mut parent, job)?;
        let forest = &mut scratch[..len];
        forest.par_iter_mut().zip(&parent[..len]).with_min_len(STRIDE).for_each(|(it, &parent)| *it = [parent, 0]);
        let semis = semidominators(forest, &mut crossings, job)?;
        drop(crossings);
        nearest_common_ancestors(&mut parent[..len], forest, &semis, job)?;
        Ok((Self { len, node, idom: parent }, scratch))
    }
}

/// An edge that is not in the search tree.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Crossing {
    /// Its target, and later 1 plus the index of the crossing to that target before this one, or 0.
    to: Rank,
    from: Rank,
}

/// In place of the rank of a root's object, before and after its visit.
const UNVISITED_ROOT: Rank = Rank::MAX - 1;
const VISITED_ROOT: Rank = Rank::MAX;

/// Depth first. Fills `node` and `parent` by rank, and gives the number of ranks.
///
/// An edge to a root's object changes no dominator, and is left out. In some heaps those are half of all edges.
fn search(
    graph: &Graph,
    rank_of: &mut [Rank],
    node: &mut [Node],
    parent: &mut [Rank],
    job: &Job,
) -> Result<(usize, Stack<Crossing>), HeapError> {
    let (targets, mut len, mut crossings) = (&graph.targets[..], 1, Stack::with_capacity(graph.len() / 4)?);
    // The ranks that have edges left, each with the first of those and their end.
    let mut stack = Stack::<[u32; 3]>::with_capacity(1)?;
    graph.roots.iter().for_each(|&(root, _)| rank_of[root as usize] = UNVISITED_ROOT);
    for &(root, _) in &graph.roots {
        if std::mem::replace(&mut rank_of[root as usize], VISITED_ROOT) == VISITED_ROOT {
            continue;
        }
        (parent[len], node[len]) = (0, root);
        let (mut at, mut edges) = (len as Rank, graph.edges(root));
        len += 1;
        loop {
            let Some(edge) = edges.next() else {
                let Some([rank, next, end]) = stack.pop() else { break };
                (at, edges) = (rank, next as usize..end as usize);
                continue;
            };
            if edges.len() >= PREFETCHED && edge.is_multiple_of(PREFETCHED) {
                prefetch(graph, rank_of, &targets[edge..][..PREFETCHED]);
            }
            let target = targets[edge];
            if target >= WEAK {
                continue;
            }
            let to = rank_of[target as usize];
            if to == 0 {
                (rank_of[target as usize], parent[len], node[len]) = (len as Rank, at, target);
                let below = graph.edges(target);
                if !below.is_empty() {
                    if !edges.is_empty() {
                        stack.push([at, edges.start as u32, edges.end as u32])?;
                    }
                    (at, edges) = (len as Rank, below);
                }
                len += 1;
                if len % STRIDE == 0 {
                    job.advance(STAGE, len as u64, 2 * graph.len() as u64)?;
                }
            } else if to < UNVISITED_ROOT && to != at && parent[to as usize] != at {
                // A loop, or a second edge from the parent, changes no dominator.
                crossings.push(Crossing { to, from: at })?;
            }
        }
    }
    Ok((len, crossings))
}

/// Loads what a visit of each node starts with. In this loop the cache misses overlap; the search's branches keep them apart.
#[inline(never)]
fn prefetch(graph: &Graph, rank_of: &[Rank], nodes: &[Node]) {
    let word = |words: &[u32], index: u32| words.get(index as usize).copied().unwrap_or(0);
    let load = |&node: &Node| word(rank_of, node) ^ word(&graph.targets, word(&graph.first, node));
    std::hint::black_box(nodes.iter().map(load).fold(0, |sum, word| sum ^ word));
}

/// Each rank whose semidominator is not its parent, with that, from the last rank to the first.
///
/// `forest` holds an ancestor of each rank, at first its parent. Beside that is, until the rank is done, its last
/// crossing as in [`Crossing::to`]; and then how far below the ancestor the least semidominator on the way there is.
/// Both are 0 for a rank with no crossing, which so takes no work.
fn semidominators(
    forest: &mut [[u32; 2]],
    crossings: &mut [Crossing],
    job: &Job,
) -> Result<Stack<[Rank; 2]>, HeapError> {
    for (link, crossing) in (1..).zip(crossings.iter_mut()) {
        crossing.to = std::mem::replace(&mut forest[crossing.to as usize][1], link);
    }
    let mut semis = Stack::with_capacity(crossings.len().min(forest.len() / 4))?;
    for rank in (1..forest.len()).rev() {
        if rank % STRIDE == 0 {
            job.advance(STAGE, (2 * forest.len() - rank) as u64, 2 * forest.len() as u64)?;
        }
        let [parent, mut link] = forest[rank];
        if link == 0 {
            continue;
        }
        let mut semi = parent;
        while link != 0 {
            let Crossing { to: earlier, from: mut at } = crossings[link as usize - 1];
            while at as usize > rank {
                // Path halving, which needs no stack.
                let [mut ancestor, lead] = forest[at as usize];
                let mut least = ancestor - lead;
                if ancestor as usize > rank {
                    let [above, lead] = forest[ancestor as usize];
                    (ancestor, least) = (above, least.min(above - lead));
                    forest[at as usize] = [ancestor, ancestor - least];
                }
                (semi, at) = (semi.min(least), ancestor);
            }
            (semi, link) = (semi.min(at), earlier);
        }
        forest[rank][1] = parent - semi;
        if semi != parent {
            semis.push([rank as Rank, semi])?;
        }
    }
    Ok(semis)
}

/// Turns each parent into the immediate dominator: its nearest dominator that is not below the semidominator.
///
/// Climbing one dominator at a time is quadratic on a long list whose items an array holds too. So once a climb is long,
/// `jumps` gets each lower rank's depth and a skew-binary jump pointer (Myers), which make a climb logarithmic.
fn nearest_common_ancestors(
    idom: &mut [Rank],
    jumps: &mut [[u32; 2]],
    semis: &[[Rank; 2]],
    job: &Job,
) -> Result<(), HeapError> {
    let mut with_jumps = 1;
    jumps[0] = [0, 0];
    for (index, &[rank, semi]) in semis.iter().rev().enumerate() {
        let (mut at, mut steps) = (idom[rank as usize], 0);
        while at > semi {
            steps += 1;
            while steps > SHORT_CLIMB && with_jumps <= at as usize {
                let above = idom[with_jumps];
                let [depth, jump] = jumps[above as usize];
                let [jump_depth, far] = jumps[jump as usize];
                let is_even = depth - jump_depth == jump_depth - jumps[far as usize][0];
                jumps[with_jumps] = [depth + 1, if is_even { far } else { above }];
                with_jumps += 1;
            }
            let jump = if (at as usize) < with_jumps { jumps[at as usize][1] } else { 0 };
            at = if jump > semi { jump } else { idom[at as usize] };
        }
        idom[rank as usize] = at;
        if index % STRIDE == 0 {
            job.check()?;
        }
    }
    Ok(())
}
