//! Shortest paths from the roots.

use tospace_job::Job;
use tospace_protocol::{Address, Link, RootPath};

use crate::column::Column;
use crate::{Graph, Node, WEAK};
use tospace_heap::HeapError;

/// A pattern of up to this many links is recognised when it repeats.
const LONGEST_PERIOD: usize = 8;
/// Fewer repeats than this are spelled out.
const FEWEST_FOLDED: usize = 16;
/// Past this, the middle of a path is left out even if it has no pattern.
const MOST_LINKS: usize = 1000;

/// A breadth-first search that goes only as far as it has been asked to.
///
/// It exhausts the exact roots before it takes the conservative ones, so a doubtful root is named only if it must be.
pub(crate) struct Search {
    /// For each node: 0 if not yet reached, [`WEAK`] plus the index of its root, or 1 plus the node that reached it.
    via: Column<u32>,
    queue: Column<Node>,
    head: usize,
    tail: usize,
    /// The roots that have been queued.
    roots: usize,
}

impl Search {
    fn new(nodes: usize) -> Result<Self, HeapError> {
        Ok(Self { via: Column::zeroed(nodes)?, queue: Column::zeroed(nodes)?, head: 0, tail: 0, roots: 0 })
    }

    #[inline]
    fn reach(&mut self, node: Node, via: u32) {
        if node < WEAK && self.via[node as usize] == 0 {
            self.via[node as usize] = via;
            self.queue[self.tail] = node;
            self.tail += 1;
        }
    }

    fn run_to(&mut self, graph: &Graph, goal: Node, job: &Job) -> Result<(), HeapError> {
        while self.via[goal as usize] == 0 {
            if self.head == self.tail {
                let rest = &graph.roots[self.roots..];
                let Some(alike) = rest.chunk_by(|one, next| one.1.conservative == next.1.conservative).next() else {
                    break;
                };
                for (node, _) in alike {
                    self.reach(*node, WEAK | self.roots as u32);
                    self.roots += 1;
                }
                continue;
            }
            if self.head.is_multiple_of(1 << 16) {
                job.advance("searching from the roots", self.head as u64, graph.len() as u64)?;
            }
            let node = self.queue[self.head];
            self.head += 1;
            graph.targets[graph.edges(node)].iter().for_each(|&target| self.reach(target, node + 1));
        }
        Ok(())
    }
}

impl Graph {
    /// A shortest path from a root to the object around `address`, through strong pointers.
    pub fn path_to_root(&self, address: Address, job: &Job) -> Result<RootPath, HeapError> {
        self.path_to(self.node(address)?, job)
    }

    pub(crate) fn path_to(&self, goal: Node, job: &Job) -> Result<RootPath, HeapError> {
        let mut search = self.search.lock();
        let search = match &mut *search {
            Some(search) => search,
            none => none.insert(Search::new(self.len())?),
        };
        search.run_to(self, goal, job)?;
        let before = |&node: &Node| Some(search.via[node as usize]).filter(|&via| via < WEAK)?.checked_sub(1);
        let mut nodes: Vec<_> = std::iter::successors(Some(goal), before).collect();
        nodes.reverse();
        let root = search.via[nodes[0] as usize].checked_sub(WEAK).map(|index| self.roots[index as usize].1.clone());
        let path = if root.is_some() { self.links(&nodes) } else { Vec::new() };
        Ok(RootPath { root, path, completeness: self.completeness() })
    }

    fn links(&self, nodes: &[Node]) -> Vec<Link> {
        let link = |(index, left_out): (usize, usize)| {
            let object = self.object(nodes[index]);
            let slot = nodes.get(index + 1).and_then(|&next| self.slots(nodes[index]).find(|slot| slot.0 == next));
            Link {
                address: object.address,
                type_name: self.types.name(object.type_id),
                field: slot.map(|(_, offset)| self.field_name(&object, offset)),
                repeats: (left_out > 0).then_some(left_out as u64),
            }
        };
        let alike = |one: usize, other: usize| self.type_and_size(nodes[one]).0 == self.type_and_size(nodes[other]).0;
        fold(nodes.len(), alike).into_iter().map(link).collect()
    }
}

/// The links of a path to show, each with the number that are left out after it. The first and last two always stay.
fn fold(length: usize, alike: impl Fn(usize, usize) -> bool) -> Vec<(usize, usize)> {
    let (mut shown, mut index) = (Vec::new(), 0);
    let tail = length.saturating_sub(2);
    while index < length {
        let repeats = |period: usize| (index + 1..tail).take_while(|&at| alike(at, at - period)).count();
        let mut runs = (1..=LONGEST_PERIOD.min(index + 1)).map(repeats);
        let mut left_out = runs.find(|&run| run >= FEWEST_FOLDED).unwrap_or(0);
        if shown.len() == MOST_LINKS / 2 {
            left_out = left_out.max((length - index).saturating_sub(MOST_LINKS / 2));
        }
        shown.push((index, left_out));
        index += 1 + left_out;
    }
    shown
}
